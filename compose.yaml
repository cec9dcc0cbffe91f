# A generation endpoint on 127.0.0.1:8080 and an embedding endpoint on 127.0.0.1:8081, from the built-in server:
#
#   docker compose up --wait
#
# The real engines, on 8090 (TGI) and 8091 (TEI). Naming the services leaves the two above down:
#
#   docker compose --profile nvidia up --wait tgi-nvidia tei-nvidia
#   docker compose --profile rocm up --wait tgi-rocm tei-cpu
#
# Variables choose the models (TXI_GENERATION_MODEL, TXI_EMBEDDING_MODEL), the ports (TXI_GENERATION_PORT, TXI_EMBEDDING_PORT,
# TXI_TGI_PORT, TXI_TEI_PORT; 0 picks a free one), the image (TXI_IMAGE), the GPU (TXI_GPU, TXI_RENDER_NODE) and TGI's share of
# it (TXI_TGI_MEMORY). To use your own cache: TXI_MODELS=~/.cache/huggingface/hub TXI_MODELS_MODE=ro HF_HUB_OFFLINE=1.
# TEI publishes no ROCm image, so the rocm profile runs it on the CPU.

x-endpoint: &endpoint
  init: true
  stop_grace_period: 150s
  volumes:
    - ${TXI_MODELS:-models}:/data/hub:${TXI_MODELS_MODE:-rw}
  environment:
    HF_HOME: /data
    HUGGINGFACE_HUB_CACHE: /data/hub
    HF_HUB_OFFLINE:
    HF_TOKEN:

x-health: &health
  interval: 5s
  timeout: 30s
  start_period: 15m

x-builtin: &builtin
  <<: *endpoint
  image: ${TXI_IMAGE:-txi-builtin:0.2.0}
  pull_policy: never
  build:
    context: .
    dockerfile: docker/server.Dockerfile
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1'); c.request('GET', '/health'); assert c.getresponse().status == 200"]

x-engine: &engine
  <<: *endpoint
  healthcheck:
    <<: *health
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1/health"]

x-tgi: &tgi
  <<: *engine
  command: --model-id ${TXI_GENERATION_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --hostname 0.0.0.0 --port 80 --num-shard 1 --cuda-memory-fraction ${TXI_TGI_MEMORY:-0.7} --usage-stats off
  shm_size: 1g
  ports: ["127.0.0.1:${TXI_TGI_PORT:-8090}:80"]

x-tei: &tei
  <<: *engine
  command: --model-id ${TXI_EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2} --hostname 0.0.0.0 --port 80
  ports: ["127.0.0.1:${TXI_TEI_PORT:-8091}:80"]

x-nvidia: &nvidia
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${TXI_GPU:-0}"]
          capabilities: [gpu]

services:
  generation:
    <<: *builtin
    command: --model-id ${TXI_GENERATION_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    ports: ["127.0.0.1:${TXI_GENERATION_PORT:-8080}:80"]

  embedding:
    <<: *builtin
    command: --model-id ${TXI_EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
    ports: ["127.0.0.1:${TXI_EMBEDDING_PORT:-8081}:80"]

  tgi-nvidia:
    <<: *tgi
    profiles: [nvidia]
    image: ghcr.io/huggingface/text-generation-inference:3.3.7
    deploy: *nvidia

  tei-nvidia:
    <<: *tei
    profiles: [nvidia]
    image: ghcr.io/huggingface/text-embeddings-inference:cuda-1.9.3
    deploy: *nvidia

  tgi-rocm:
    <<: *tgi
    profiles: [rocm]
    image: ghcr.io/huggingface/text-generation-inference:3.3.7-rocm
    devices: [/dev/kfd, "${TXI_RENDER_NODE:-/dev/dri}"]
    group_add: [video]

  # TEI publishes no ROCm image, so beside TGI on an AMD GPU it runs on the CPU.
  tei-cpu:
    <<: *tei
    profiles: [rocm]
    image: ghcr.io/huggingface/text-embeddings-inference:cpu-1.9.3

volumes:
  models:
