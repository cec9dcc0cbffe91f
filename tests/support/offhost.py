"""What the tests of clusters and of remote daemons share."""

import json
import os
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.serving.models.conftest import Hub
from tests.support.models import model_folder

TOKEN = "hf_granted"
PACKAGES = str(Path(psutil.__file__).parents[1])
"""The folder of installed packages. A pod mounts it for those that its image lacks."""


@contextmanager
def gated_hub(folder, monkeypatch, *, reachable):
    """A Hub with the gated acme/tiny, for txi commands. Only when `reachable` can the other machine reach it too."""
    address = os.environ["TXI_TEST_OWN_ADDRESS"] if reachable else "127.0.0.1"

    class Placed(Hub):
        def server_bind(self):
            self.server_address = (address, 0)
            self.socket.bind(self.server_address)

    hub = Placed(folder / "hub")
    model_folder(hub.root / "acme" / "tiny")
    hub.gated.add("acme/tiny")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("HF_ENDPOINT", f"http://{address}:{hub.socket.getsockname()[1]}")
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "own cache"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", address)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()


def weights_here():
    return list(Path(os.environ["HF_HUB_CACHE"]).rglob("*.safetensors"))


def generate(url, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(f"{url}/generate", b'{"inputs":"a","parameters":{"max_new_tokens":1}}', headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return json.load(reply)["generated_text"]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done
