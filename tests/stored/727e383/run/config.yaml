format: 1
server:
  model: tiny
  task: text-generation
  engine: tgi
  runtime: process
  environment:
  - SCRIPTED=--ttft-ms 150
workload:
  input_tokens: 8
  output_tokens: 3
  seed: 7
load:
  concurrency:
  - 1
  - 2
  requests: 6
  workers: 1
slo:
- ttft.p50<5s
- error_rate<50%
