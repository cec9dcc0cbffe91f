"""What `txi export` writes for Kubernetes serves a request, with the built-in server and a gated model from a Hub."""

import socket

import pytest

from tests.support import txi, wait_for
from tests.support.offhost import PACKAGES, TOKEN, gated_hub, generate, succeeded
from txi_backend import ServerConfig
from txi_backend.core.http import get
from txi_backend.core.types import Reporter
from txi_backend.serving.lifecycle import launched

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


def test_each_pod_is_a_member_and_the_cluster_accepts_an_export_with_a_router(cluster):
    with launched(ServerConfig(**cluster.config(replicas=2)), Reporter()) as running:
        first, second = members = running.server.members()
        assert [member.name for member in members] == sorted(pod["metadata"]["name"] for pod in cluster.get("pods"))
        assert generate(second.url) and (first.exit(), second.exit()) == (None, None)
        counts = [get(f"{member.url}/metrics", {}, 60)[1].split()[1] for member in members]
        assert counts == [b"0", b"1"]
    text = succeeded(txi("export", *cluster.args(replicas=2, runtime="docker"), "--format", "kubernetes")).stdout
    assert cluster.kubectl("apply", "--dry-run=server", "-f", "-", text=text).count("created") == 4
