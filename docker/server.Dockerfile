# The built-in server. Build it with `txi image build`, or from a checkout: docker build -f docker/server.Dockerfile .
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# For builds behind a proxy or a mirror. None of them is set in the image.
ARG PIP_CERT
ARG SSL_CERT_FILE
ARG PIP_INDEX_URL
ARG UV_DEFAULT_INDEX
# A value of uv's --torch-backend (cpu, cu128, ...), or "default" for the ordinary index, whose PyTorch is a CUDA build.
ARG TORCH_BACKEND=cpu

ENV PATH=/opt/txi/bin:$PATH VIRTUAL_ENV=/opt/txi

# Dependencies come first, so that a source change does not reinstall them. The pattern makes the bundle optional.
# Triton (1 GB, with CUDA builds) needs a compiler that the image lacks.
# The import leaves bytecode for what a start needs: a user other than root could not write it later.
COPY pyproject.toml ca-bundle.cr[t] /src/
RUN python3 -m venv /opt/txi \
 && pip install --no-cache-dir uv \
 && if [ "$TORCH_BACKEND" != default ]; then export UV_TORCH_BACKEND="$TORCH_BACKEND"; fi \
 && UV_HTTP_TIMEOUT=300 uv pip install --no-cache hatchling --requirement /src/pyproject.toml --extra builtin \
 && uv pip uninstall triton \
 && python -c "import starlette.applications, uvicorn; from transformers import AutoTokenizer, BertModel, LlamaForCausalLM" \
 && mkdir --mode 1777 /data

COPY . /src/
RUN uv pip install --no-cache --no-deps --no-build-isolation /src

# USER and HOME let any uid run it: PyTorch looks up the user's name, and transformers writes remote code to a cache.
ENV PORT=80 HF_HOME=/data HF_MODULES_CACHE=/tmp/modules HOME=/tmp USER=txi
EXPOSE 80
ENTRYPOINT ["python", "-m", "txi_backend.builtin", "--hostname", "0.0.0.0"]
