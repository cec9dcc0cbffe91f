"""Endpoints on a real cluster, and how they end when nobody is left to end them."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support import signal_all, txi, wait_for
from tests.support.offhost import PACKAGES, TOKEN, gated_hub, generate, succeeded, weights_here
from txi_backend.serving.images import image_tag

pytestmark = pytest.mark.kubernetes


def test_an_endpoint_is_used_and_removed_from_shells_that_name_no_cluster(cluster):
    done = succeeded(txi("up", *cluster.args(environment=["ODD=$(FAULT) $$"]), "--api-key", "sesame-street"))
    url, elsewhere = done.stdout.strip(), {"KUBECONFIG": "/nonexistent"}
    assert generate(url, "sesame-street") and f".{cluster.user}.svc:80" in done.stderr
    row = json.loads(txi("ps", "--json", env=elsewhere).stdout)
    assert (row["name"], row["url"], row["state"], row["runtime"]) == ("tiny", url, "running", "kubernetes")
    log = txi("logs", "tiny", env=elsewhere).stdout
    assert "Args" in log and "sesame-street" not in log + json.dumps(cluster.get("jobs,pods,services"))
    [pod] = cluster.get("pods")
    inside = cluster.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", 'echo "$ODD"; cat /txi/*/*/config.json')
    assert inside.startswith("$(FAULT) $$\n") and (cluster.model / "config.json").read_text() in inside

    load = ["--requests", 2, "--concurrency", 1, "--json"]
    assert json.loads(succeeded(txi("bench", "--name", "tiny", *load, env=elsewhere)).stdout)["valid"]
    another_machine = {"TXI_STATE": str(Path("other").absolute())}
    assert txi("ps", "--json", env=another_machine).stdout == ""
    found = json.loads(txi("ps", "--json", env=another_machine | {"TXI_CLUSTER": f"test/{cluster.user}"}).stdout)
    assert (found["state"], ".svc:" in found["url"]) == ("running", True)
    forward = cluster.spawn("forward", "tiny")
    assert generate(forward.stdout.readline().strip(), "sesame-street")

    succeeded(txi("down", "tiny", env=elsewhere))
    assert cluster.get("pods") == []
    forward.communicate(timeout=60)
    cluster.emptied()
    wait_for(lambda: not cluster.processes())
    assert not [file for folder in ("clusters", "keys", "forwards") for file in Path("state", folder).glob("*")]


def test_another_machine_replaces_an_endpoint_but_not_with_one_that_must_fail(cluster):
    def up(machine, *args, **settings):
        return txi(
            "up", *cluster.args(**settings), "--replace", *args, env={"TXI_STATE": str(Path(machine).absolute())}
        )

    succeeded(up("first"))
    [old] = cluster.get("pods")
    refused = up("second", "--idle-timeout", "1h", replicas=2)
    assert (refused.returncode, "several replicas" in refused.stderr) == (2, True), refused.stderr
    assert [pod["metadata"]["uid"] for pod in cluster.get("pods")] == [old["metadata"]["uid"]]
    assert "Removed the old" in succeeded(up("third", engine_args={"hf-token": "let-$(me)-in"})).stderr
    [pod] = cluster.get("pods")
    commands = cluster.kubectl("exec", pod["metadata"]["name"], "--", "cat", "/proc/1/cmdline")
    assert "--hf-token\0let-$(me)-in" in commands and "(me)-in" not in json.dumps(cluster.get("jobs,pods"))


def test_the_cluster_enforces_the_ttl_after_every_process_of_txi_is_killed(cluster):
    began = time.monotonic()
    succeeded(txi("up", *cluster.args(), "--api-key", "sesame-street", "--ttl", "1h"))
    cluster.clean_up()
    assert {name.partition("/")[0] for name in cluster.servers()} == {"Job", "Pod", "Service", "Secret"}
    [job] = [job for job in cluster.get("jobs") if "activeDeadlineSeconds" in job["spec"]]
    assert job["spec"]["activeDeadlineSeconds"] == pytest.approx(3600, abs=time.monotonic() - began + 1)
    hour_later = json.dumps({"spec": {"activeDeadlineSeconds": 1}})
    cluster.kubectl("patch", "job", job["metadata"]["name"], "--type=merge", "-p", hour_later)
    cluster.emptied()


def test_a_commands_server_lives_while_it_is_renewed_and_then_the_cluster_ends_it(cluster, monkeypatch):
    monkeypatch.setenv("TXI_GRACE_SECONDS", "12")
    command = cluster.spawn("run", *cluster.args(), "--", "sh", "-c", "sleep 14; echo $TXI_URL; exec sleep 600")
    assert generate(command.stdout.readline().strip())
    signal_all(cluster.processes(), signal.SIGSTOP)  # A closed laptop.
    cluster.emptied()


def test_the_cluster_enforces_the_idle_timeout(cluster):
    url = succeeded(txi("up", *cluster.args(), "--idle-timeout", "6s", "--ttl", "none")).stdout.strip()
    began = time.monotonic()
    while time.monotonic() - began < 14:
        last = time.monotonic()
        assert generate(url)
        time.sleep(0.5)
    cluster.clean_up()
    cluster.emptied()
    assert time.monotonic() - last >= 6


def test_the_pod_downloads_a_gated_model_into_a_claim_and_the_server_gets_no_token(cluster, tmp_path, monkeypatch):
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": cluster.user}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(tmp_path / "node")}}
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}}
    (tmp_path / "node").mkdir()
    for kind, name, spec in (("PersistentVolume", cluster.user, volume), ("PersistentVolumeClaim", "models", claim)):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        cluster.kubectl("create", "-f", "-", text=json.dumps(manifest))
    with gated_hub(tmp_path, monkeypatch, reachable=True):
        succeeded(txi("check", *cluster.args(model="acme/tiny", kubernetes={"cache_claim": "models"}), "--out", "out"))
    [weights] = (tmp_path / "node").glob("hub/models--acme--tiny/snapshots/*/model.safetensors")
    assert weights.read_bytes() == (tmp_path / "hub/acme/tiny/model.safetensors").read_bytes()
    assert weights_here() == [] and "token: None" in Path("out/server.log").read_text()


def test_a_model_that_the_pod_cannot_download_is_uploaded(cluster, tmp_path, monkeypatch):
    with gated_hub(tmp_path, monkeypatch, reachable=False):
        args = cluster.args(model="acme/tiny", kubernetes={"cache_path": str(tmp_path / "node")})
        done = succeeded(txi("run", *args, "--", sys.executable, "-c", ""))
    assert "goes through this machine" in done.stderr and TOKEN not in done.stderr
    [weights] = (tmp_path / "node").glob("hub/models--acme--tiny/snapshots/*/model.safetensors")
    assert weights.read_bytes() == (tmp_path / "hub/acme/tiny/model.safetensors").read_bytes()


def test_txi_in_a_pod_uses_that_pods_service_account(cluster):
    paths = {"site": PACKAGES, "tiny": str(cluster.model)}  # The image lacks the official client.
    container = {
        "name": "txi",
        "image": image_tag("client"),
        "args": ["check", *cluster.args(model="/tiny")],
        "env": [{"name": "PYTHONPATH", "value": "/site"}],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in paths],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]
    spec = {"serviceAccountName": "txi", "restartPolicy": "Never", "containers": [container], "volumes": volumes}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "user"}, "spec": spec}
    cluster.kubectl("create", "-f", "-", text=json.dumps(pod))

    def phase():
        return cluster.kubectl("get", "pod", "user", "-o", "jsonpath={.status.phase}")

    wait_for(lambda: time.sleep(1) or phase() in ("Succeeded", "Failed"), timeout=200)
    log = cluster.kubectl("logs", "user")
    assert phase() == "Succeeded" and f"namespace {cluster.user}." in log, log


def test_the_printed_manifests_run_as_they_are(cluster, tmp_path, monkeypatch):
    with gated_hub(tmp_path, monkeypatch, reachable=True):
        printed = succeeded(txi("plan", *cluster.args(model="acme/tiny"), "--format", "kubernetes")).stdout
        values = [f"--from-literal={name}={os.environ[name]}" for name in ("HF_TOKEN", "HF_ENDPOINT")]
        cluster.kubectl("create", "secret", "generic", printed.split()[4], *values)
        cluster.kubectl("apply", "-f", "-", text=printed)
        wait_for(lambda: any(job["status"].get("ready") for job in cluster.get("jobs")), timeout=120)
    assert TOKEN not in printed
