# txi alone, without PyTorch. Build it with `txi image build client`, or: docker build -f docker/client.Dockerfile .
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# For builds behind a proxy or a mirror. None of them is set in the image.
ARG PIP_CERT
ARG SSL_CERT_FILE
ARG PIP_INDEX_URL
ARG UV_DEFAULT_INDEX

ENV PATH=/opt/txi/bin:$PATH VIRTUAL_ENV=/opt/txi

# Dependencies come first, so that a source change does not reinstall them. The pattern makes the bundle optional.
COPY pyproject.toml ca-bundle.cr[t] /src/
RUN python3 -m venv /opt/txi \
 && pip install --no-cache-dir uv \
 && UV_HTTP_TIMEOUT=300 uv pip install --no-cache --compile-bytecode hatchling --requirement /src/pyproject.toml \
 && mkdir --mode 1777 /out

COPY . /src/
RUN uv pip install --no-cache --no-deps --no-build-isolation /src

# Any uid can write its caches and its run folders.
ENV HOME=/tmp USER=txi
WORKDIR /out
ENTRYPOINT ["txi"]
