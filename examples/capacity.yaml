# How many users can two GPUs hold within the SLO, and at what cost, with and without fp8?
#   txi plan -c examples/capacity.yaml     shows the launches and whether they fit
#   txi bench -c examples/capacity.yaml
server:
  model: Qwen/Qwen2.5-7B-Instruct
  device_ids: 0,1
workload:
  input_tokens: lognormal:800,400
  output_tokens: 100-300
load:
  search: true
  duration: 30s
  price_per_hour: 8
slo:
  - ttft.p99<500ms
  - tpot.p50<30ms
  - error_rate<0.1%
matrix:
  server.quantize: [null, fp8]
