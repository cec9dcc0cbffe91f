"""Sends known traffic through a LiteLLM proxy to the simulator, and saves what the proxy and the application log."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.simulator.rig import BIN

HERE = Path(__file__).resolve().parent
START_S = 240
_SETTINGS = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command: list, port: int, path: str, log: Path, **options) -> Iterator[str]:
    """Run a server on loopback until the block ends. Yields its URL once `path` answers."""
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_S
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as server,
    ):
        try:
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), urllib.request.urlopen(url + path, timeout=5):
                    break
                time.sleep(0.5)
            else:
                sys.exit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            yield url
        finally:
            server.terminate()


def simulator(folder: Path):
    port = free_port()
    command = [BIN / "vllm", "serve", "simulated", "--port", port, "--enable-prompt-tokens-details"]
    return serving([sys.executable, *command, "--max-model-len", 8192], port, "/health", folder / "simulator.log")


def record(venv: Path, folder: Path, seconds: float) -> None:
    environment = os.environ | _SETTINGS | {"LOG_FOLDER": str(folder), "PYTHONPATH": str(HERE)}
    with simulator(folder) as backend:
        models = {"chat": "simulated", "other": "another"}
        config = {
            "model_list": [
                {"model_name": name, "litellm_params": {"model": f"hosted_vllm/{model}", "api_base": f"{backend}/v1"}}
                for name, model in models.items()
            ],
            "litellm_settings": {
                "callbacks": "gateway_logger.logger",
                "cache": True,
                "cache_params": {"type": "local", "mode": "default_off"},
            },
            "router_settings": {"num_retries": 0, "disable_cooldowns": True},
            "general_settings": {"store_prompts_in_spend_logs": True, "master_key": "sk-local"},
        }
        (folder / "litellm.yaml").write_text(json.dumps(config))
        port = free_port()
        command = [venv / "bin/litellm", "-c", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port]
        with serving(command, port, "/health/liveliness", folder / "litellm.log", env=environment) as gateway:
            application = [venv / "bin/python", HERE / "application.py", f"{gateway}/v1", folder, str(seconds)]
            subprocess.run(application, env=environment, check=True, timeout=seconds + START_S)
            time.sleep(2)  # The proxy logs a call after it has answered.


def prometheus(target: str, folder: Path):
    """A Prometheus that scrapes this URL every second."""
    scrape = {"job_name": "engine", "static_configs": [{"targets": [target.removeprefix("http://")]}]}
    (folder / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]})
    )
    port = free_port()
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/prometheus"]
    command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
    return serving(command, port, "/-/ready", folder / "prometheus.log")
