"""Measures what the router costs, in front of two servers with exact timing.

    python -m benchmarks --part router

The router has one core to itself. The servers and `txi bench` share the other, also in the runs without a router.
Tokens are paced, so each one is a write of its own, as from a real engine. nginx and vllm-router are measured too, if
they are on PATH. Exits 1 if txi's router adds 2 ms to the median time to first token, or carries under 50,000 tokens/s.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.client import DEADLINE_S, PACED, QUIET
from txi_backend.core.http import NoAnswer, get
from txi_backend.serving import router
from txi_backend.serving.runtimes.process import free_port

MOST_ADDED_MS, FEWEST_TOKENS_PER_S = 2, 50_000
LOADS = {
    "short": "--input-tokens 128 --output-tokens 4 --rate 40 --arrival constant --requests 120",
    "long": "--input-tokens 8000 --output-tokens 4 --rate 20 --arrival constant --requests 60",
    "streams": "--input-tokens 128 --output-tokens 128 --concurrency 800 --duration 6s",
}
_NGINX = """daemon off; pid nginx.pid; error_log stderr; worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream replicas {{ least_conn; {servers} }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{ proxy_pass http://replicas; proxy_http_version 1.1; proxy_buffering off; }}
  }}
}}
"""


def haproxy(port, addresses, folder):
    return [*router.wrapper("auto", f"127.0.0.1:{port}", router.Pool(addresses), "/health", 1), router.PROGRAM]


def nginx(port, addresses, folder):
    servers = " ".join(f"server {address};" for address in addresses)
    (folder / "nginx.conf").write_text(_NGINX.format(port=port, servers=servers))
    return ["nginx", "-p", folder, "-c", "nginx.conf"]


def vllm_router(port, addresses, folder):
    own = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    return ["vllm-router", *own.split(), "--log-level", "error", "--worker-urls", *(f"http://{a}" for a in addresses)]


@contextmanager
def running(core, command, folder):
    env = {**os.environ, **QUIET, "TXI_SCRATCH": str(folder)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "env": env}
    with subprocess.Popen(["taskset", "-c", core, *map(str, command)], **options) as process:
        try:
            yield process
        finally:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                with suppress(psutil.Error):
                    each.kill()


def wait_until_ready(url):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(NoAnswer):
            if get(f"{url}/v1/models", {}, 5)[0] == 200:
                return
        time.sleep(0.1)
    sys.exit(f"{url} did not become ready")


def cpu_seconds(process):
    root = psutil.Process(process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (root, *root.children(recursive=True)))


def measure(args, command_of):
    """The stage of each load, and the microseconds of CPU that the router took for each token of the streams."""
    shared, own = args.cores
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [stack.enter_context(running(shared, [args.metronome, *PACED.split()], folder)) for _ in range(2)]
        addresses = [server.stdout.readline().split("//")[-1].strip() for server in servers]
        url, front, stages = f"http://{addresses[0]}", None, {}
        if command_of:
            port = free_port()
            front = stack.enter_context(running(own, command_of(port, addresses, folder), folder))
            wait_until_ready(url := f"http://127.0.0.1:{port}")
        for name, load in LOADS.items():
            words = [sys.executable, "-m", "txi_backend", "bench", "--json", "--url", url, "--out", folder / name]
            words += ["--api", "chat", "--workers", "1", "--tokenizer", args.tokenizer, *load.split()]
            before = cpu_seconds(front) if front else 0
            done = subprocess.run(
                ["taskset", "-c", shared, *words], capture_output=True, env={**os.environ, **QUIET}, timeout=DEADLINE_S
            )
            if not done.stdout or (stage := json.loads(done.stdout)["stages"][0])["requests"]["failed"]:
                sys.exit(f"the load {name} failed:\n{done.stderr.decode()[-3000:]}")
            stages[name] = stage
        tokens = sum(json.loads(get(f"http://{address}/truth", {}, 5)[1])["tokens"] for address in addresses)
        return stages, (cpu_seconds(front) - before) / tokens * 1e6 if front else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metronome", required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--cores", nargs=2, required=True)
    args = parser.parse_args()
    peers = {name: command for name, command in (("nginx", nginx), ("vllm-router", vllm_router)) if shutil.which(name)}
    print("| Router | Added to TTFT, 128 tokens | With 8,000 tokens | Tokens/s, 800 streams | Its CPU per token |")
    print("|---|---|---|---|---|")
    direct, passed = None, False
    for name, command_of in {"none": None, "HAProxy": haproxy, **peers}.items():
        stages, cpu_us = measure(args, command_of)
        direct = direct or stages
        added = [stages[load]["ttft_ms"]["p50"] - direct[load]["ttft_ms"]["p50"] for load in ("short", "long")]
        rate = stages["streams"]["throughput"]["output_tokens_per_s"]
        cells = [name, *(f"{ms:.2f} ms" for ms in added), f"{rate:,.0f}", f"{cpu_us:.1f} us" if cpu_us else ""]
        print(f"| {' | '.join(cells)} |", flush=True)
        if command_of is haproxy:
            passed = max(added) < MOST_ADDED_MS and rate >= FEWEST_TOKENS_PER_S
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
