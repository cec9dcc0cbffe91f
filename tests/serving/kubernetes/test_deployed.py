"""What `txi export` writes for Kubernetes serves a request, with the built-in server and a gated model from a Hub."""

import socket

import pytest

from tests.support import txi, wait_for
from tests.support.offhost import PACKAGES, TOKEN, gated_hub, generate, succeeded

pytestmark = pytest.mark.kubernetes


def accepts(*address):
    with socket.socket() as connection:
        connection.settimeout(5)
        return connection.connect_ex(address) == 0


def test_a_deployment_answers_through_its_service_and_is_not_txis_to_remove(cluster, images, tmp_path, monkeypatch):
    settings = {
        "model": "acme/tiny",
        "engine": "builtin",
        "image": images["builtin"],
        "volumes": [f"{PACKAGES}:/site:ro"],
        "environment": ["PYTHONPATH=/site"],
        "api_key": "never-written",
    }
    with gated_hub(tmp_path, monkeypatch, reachable=True):
        text = succeeded(txi("export", *cluster.args(**settings), "--format", "kubernetes", "--name", "chat")).stdout
        secrets = [f"--from-literal=HF_TOKEN={TOKEN}", "--from-literal=API_KEY=in-the-secret"]
        cluster.kubectl("create", "secret", "generic", "chat", *secrets)
        cluster.kubectl("apply", "-f", "-", text=text)
        cluster.kubectl("rollout", "status", "deployment/chat", "--timeout=110s")
    succeeded(txi("down", "--all"))
    [service] = cluster.get("services")
    address = service["spec"]["clusterIP"]
    wait_for(lambda: accepts(address, 8000))  # kube-proxy routes a Service some time after its pod is ready.
    url = f"http://{address}:8000"
    assert isinstance(generate(url, "in-the-secret"), str)
    with pytest.raises(OSError, match="401"):
        generate(url)
