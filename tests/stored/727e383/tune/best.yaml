# The best set-up that `txi tune` found. Serve it with `txi up -c`.
format: 1
server:
  model: tiny
  engine: tgi
  runtime: process
  environment:
  - SCRIPTED=--ttft-ms 150
  max_concurrent_requests: 512
workload:
  input_tokens: 8
  output_tokens: 3
  seed: 7
load:
  concurrency:
  - 6
  requests: 6
  burst: true
  search: true
slo:
- ttft.p50<5s
