server:
  model: tiny
  engine: tgi
  runtime: process
  dtype: float16
  max_total_tokens: 256
  environment: ["SCRIPTED=--ttft-ms 20"]
workload:
  input_tokens: 8
  output_tokens: 3
  save_outputs: true
load:
  concurrency: [1, 2]
  requests: 10
  warmup: 1
  price_per_hour: 2
slo:
  - ttft.p99<30s
  - error_rate<1%
