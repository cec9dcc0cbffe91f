format: 1
server:
  url: http://127.0.0.1:39511
workload:
  input_tokens: 8
  output_tokens: 3
  no_stream: true
  seed: 1416921916
load:
  concurrency:
  - 2
  requests: 4
