format: 1
server:
  model: tiny
  task: text-generation
  engine: tgi
  runtime: process
  environment:
  - SCRIPTED=--ttft-ms 20
  dtype: float16
  max_total_tokens: 256
workload:
  input_tokens: 8
  output_tokens: 3
  seed: 913491999
  save_outputs: true
load:
  concurrency:
  - 1
  - 2
  requests: 10
  warmup: 1
  price_per_hour: 2.0
slo:
- ttft.p99<30s
- error_rate<1%
