"""Starts the built-in server as its users do."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import requests

from tests.support import need, wait_for

COMMAND = [sys.executable, "-m", "txi_backend.builtin"]


def need_pytorch():
    need(find_spec("torch") and find_spec("transformers"), "PyTorch is missing: install the builtin extra")


@cache
def download(model):
    try:
        folder = huggingface_hub.snapshot_download(
            model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["onnx/*", "openvino/*"]
        )
    except OSError as error:
        need(False, f"{model} cannot be downloaded ({type(error).__name__})")
    return Path(folder)


class Server:
    def __init__(self, process, log, key):
        self.process, self.log = process, log
        self.headers = {"authorization": f"Bearer {key}"} if key else {}

    @cached_property
    def url(self):
        """Waits for the start, so that several servers and the reference model can load side by side."""

        def listening():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Listening on (\S+)\n", self.log.read_text())

        return wait_for(listening, timeout=280)[1]

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=120)

    def post(self, path, body, stream=False):
        return requests.post(self.url + path, json=body, headers=self.headers, stream=stream, timeout=240)

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0


@contextmanager
def running(folder, *flags, key=None):
    need_pytorch()
    log = folder / "server.log"
    env = os.environ | {"API_KEY": key or ""}
    with log.open("w") as output:
        process = subprocess.Popen([*COMMAND, "--port", "0", *map(str, flags)], stdout=output, stderr=output, env=env)
    try:
        yield Server(process, log, key)
    finally:
        process.kill()
        process.wait()
