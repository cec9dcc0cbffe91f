format: 1
server:
  model: tiny
  task: text-generation
  engine: tgi
  runtime: process
  environment:
  - SCRIPTED=--ttft-ms 150
workload:
  dataset: trace.jsonl
  seed: 7
load:
  replay: 2.0
