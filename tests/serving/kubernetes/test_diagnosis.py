"""Each way in which a real cluster does not run a server gets its own diagnosis, long before the start-up timeout."""

import json
import re
import time

import pytest

from tests.support import command_of, txi, wait_for
from tests.support.offhost import succeeded

pytestmark = pytest.mark.kubernetes


def refused(cluster, pattern, *args, **settings):
    done = txi("check", *cluster.args(*args, **settings))
    assert done.returncode == 3 and re.search(pattern, done.stderr.partition("error:")[2], re.DOTALL), done.stderr
    cluster.emptied()


def test_a_gpu_request_is_diagnosed_without_that_capacity_and_scheduled_with_it(cluster):
    refused(cluster, r"unschedulable.*Insufficient nvidia.com/gpu.*device plugin", gpus=2)
    cluster.give_node("nvidia.com/gpu", 2)
    succeeded(txi("up", *cluster.args(gpus=2, shm_size="256m")))
    [pod] = cluster.get("pods")
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert "256M" in cluster.kubectl("exec", pod["metadata"]["name"], "--", "df", "-h", "/dev/shm")
    succeeded(txi("down", "--all"))
    cluster.give_node("nvidia.com/gpu", 0)


@pytest.mark.parametrize(
    ("pattern", "fault", "settings"),
    [
        (r"exited with code 1.*Likely cause:[^\n]*GPU.*CUDA out of memory", "crash", {}),
        (r"code 137.*Likely cause:[^\n]*host memory", "oom", {"memory_limit": "64m"}),
        # The kubelet retries a registry that refuses connections, so this fails only at the start-up timeout.
        (r"could not pull 127.0.0.1:1/no:1.*pull_secrets", "", {"image": "127.0.0.1:1/no:1", "connection_timeout": 40}),
        (r"lacks txi-client:old.*push.*client_image", "", {"kubernetes": {"client_image": "txi-client:old"}}),
    ],
    ids=["crash", "oom", "pull", "own image"],
)
def test_a_pod_that_fails_is_diagnosed_and_removed(cluster, pattern, fault, settings):
    refused(cluster, pattern, fault, **settings)


def test_a_pod_that_is_evicted_while_it_loads_is_not_blamed_on_the_download(cluster):
    command = cluster.spawn("check", *cluster.args("silent"))
    wait_for(
        lambda: [pod["status"]["phase"] for pod in cluster.get("pods")] == ["Running"] or time.sleep(0.5), timeout=90
    )
    name = cluster.get("pods")[0]["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    cluster.kubectl(
        "create", "--raw", f"/api/v1/namespaces/{cluster.user}/pods/{name}/eviction", "-f", "-", text=eviction
    )
    said = command.communicate(timeout=90)[1]
    assert (command.returncode, "took the pod away (EvictionByEvictionAPI)" in said) == (3, True), said


def test_missing_rights_are_named_before_anything_is_made(cluster):
    cluster.kubectl("patch", "role", "txi", "--type=json", "-p", '[{"op": "remove", "path": "/rules/0/verbs/3"}]')
    refused(cluster, r"forbidden.*may not delete jobs\.")
    refused(cluster, r"forbidden.*docs/runtimes.md", kubernetes={"namespace": "default"})


def test_a_policy_that_forbids_the_pod_is_quoted(cluster):
    cluster.kubectl("label", "namespace", cluster.user, "pod-security.kubernetes.io/enforce=baseline")
    refused(cluster, r"forbids the pod.*hostPath", kubernetes={"cache_path": "/tmp/never"})


def test_an_endpoint_that_crashes_later_keeps_its_log(cluster):
    succeeded(txi("up", *cluster.args(environment=[f"TXI_USER={cluster.user}"])))
    [server] = [process for process in cluster.processes() if "/faulty.py" in command_of(process)]
    server.kill()  # The node is this machine.
    wait_for(lambda: any(job["status"].get("failed") for job in cluster.get("jobs")))
    assert json.loads(txi("ps", "--json").stdout)["state"] == "exited"
    assert "Args" in txi("logs", "tiny").stdout
