# Which embedding model and batch size give the most within 500 ms? Runs on a CPU:
#   txi bench -c examples/matrix.yaml
server:
  engine: builtin
workload:
  input_tokens: 32
load:
  concurrency: [1, 2, 4, 8]
  duration: 3s
slo:
  - latency.p90<500ms
matrix:
  server.model: [sentence-transformers/all-MiniLM-L6-v2, sentence-transformers/all-MiniLM-L12-v2]
  workload.batch_size: [1, 8]
