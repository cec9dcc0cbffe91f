"""Replicas as one endpoint, on real runtimes behind a real HAProxy."""

import json
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import requests

from tests.support import command_of, signal_all, txi, wait_for
from tests.support.hosts import rocm_host
from tests.support.owners import check_kills
from txi_backend import LaunchError, ServerConfig, serve
from txi_backend.core.types import Reporter
from txi_backend.serving import doctor, router
from txi_backend.serving.devices.cores import usable_cores
from txi_backend.serving.lifecycle import launched, planned
from txi_backend.serving.listing import find_endpoint
from txi_backend.serving.readiness import died

BODY = {"inputs": "hello", "parameters": {"max_new_tokens": 2}}


def generate(url, key=None, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return requests.post(f"{url}/generate", json=BODY | body, headers=headers, timeout=60).status_code


def engines(stand):
    """The engines' own processes, in the order of their ports. Containers' processes are on this machine too."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = command_of(process)
            if "python" in process.name() and "--port" in words and process.environ().get("OWNER") == stand.user:
                found[int(words[words.index("--port") + 1])] = process
    return found


def marked(stand):
    return {"environment": [f"OWNER={stand.user}"]}


def test_replicas_are_one_endpoint_that_outlives_one_of_them(stand, routed):
    settings = {"replicas": 2, **routed(stand), **marked(stand)}
    done = txi("up", *stand.args(**settings), "--api-key=sesame-street", "--json")
    assert done.returncode == 0, done.stderr
    url = json.loads(done.stdout)["url"]
    [row] = map(json.loads, txi("ps", "--json").stdout.splitlines())
    assert (row["url"], row["state"], row["replicas"], row["healthy_replicas"]) == (url, "running", 2, 2)
    if stand.runtime == "docker":
        ports = [port for each in stand.containers() for port in each["Ports"] if port.get("PublicPort")]
        assert {port["PrivatePort"] for port in ports} == {router.PORT}

    server = find_endpoint("tiny")
    before = server.routed_requests()
    assert [generate(url, "sesame-street") for _ in range(4)] == [200] * 4
    assert [now - then for now, then in zip(server.routed_requests(), before, strict=True)] == [2, 2]
    for each in (url, *(member.url for member in server.members())):
        assert (generate(each), generate(each, "sesame-street")) == (401, 200)
    first, second = engines(stand).values()
    if len(usable_cores()) > 1:
        assert not set(first.cpu_affinity()) & set(second.cpu_affinity())

    second.kill()
    wait_for(server.dead_part)
    assert [generate(url, "sesame-street") for _ in range(4)] == [200] * 4
    assert (server.exit(), sum(member.exit() is None for member in server.members())) == (None, 1)
    wait_for(lambda: "running (1 of 2 replicas)" in txi("ps").stdout)
    log = txi("logs", "tiny").stdout
    assert f"txi: {server.dead_part()[0].title} has exited" in log
    assert (log.count("Args {"), "==> the router <==" in log, "sesame" in log) == (2, True, False)

    assert txi("down", "tiny").returncode == 0
    assert stand.servers() == []
    wait_for(lambda: not stand.processes())


def test_one_failed_start_leaves_none(in_process, routed, tmp_path):
    program = tmp_path / "text-generation-launcher"
    second_fails = f'mkdir "{tmp_path}/first" 2>/dev/null || export FAULT=crash\nexec'
    program.write_text(program.read_text().replace("exec", second_fails))
    config = ServerConfig(**in_process.config(replicas=2, **routed(in_process)))
    with pytest.raises(LaunchError, match=r"(?s)replica \d of tgi exited.*out of memory"), serve(config):
        pass
    assert in_process.servers() == []


def test_open_requests_finish_at_down_and_a_dead_router_is_named(in_process, routed):
    settings = {"replicas": 2, **routed(in_process)}
    url = json.loads(txi("up", *in_process.args(scripted="--itl-ms 100", **settings), "--json").stdout)["url"]
    body = BODY | {"parameters": {"max_new_tokens": 15}}
    with requests.post(
        f"{url}/generate_stream", json=body, headers={"Connection": "close"}, stream=True, timeout=60
    ) as reply:
        assert txi("down", "tiny").returncode == 0
        assert reply.text.count("data:") == 15

    with launched(ServerConfig(**in_process.config(**settings)), Reporter()) as running:
        signal_all([p for p in in_process.processes() if p.name() == "haproxy"], signal.SIGKILL)
        wait_for(running.server.exit)
        assert str(died(*running.server.dead_part(), "just now")).startswith("the router exited with code 137")
    assert in_process.servers() == []


def test_a_missing_router_is_named_before_anything_starts(in_process, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(router, "FOLDERS", str(tmp_path))
    config = ServerConfig(**in_process.config(replicas=2))
    with pytest.raises(LaunchError, match="apt-get install haproxy"), serve(config):
        pass
    [finding] = [each for each in doctor.examine(tmp_path)[1] if each.name == "router"]
    assert finding.status == "warn" and "apt-get install haproxy" in finding.fix


def test_the_idle_timeout_watches_every_replica(in_process, routed):
    from txi_backend.serving.readiness import idleness, member_urls

    with launched(ServerConfig(**in_process.config(replicas=2, **routed(in_process))), Reporter()) as running:
        idle_for, urls = idleness(None), member_urls(running.server)
        idle_for(urls)
        time.sleep(0.05)
        began = time.monotonic()
        assert idle_for(urls) >= 0.05
        assert generate(urls[1]) == 200
        assert idle_for(urls) <= time.monotonic() - began


def rocm_settings(folder):
    """Four AMD GPUs, whose device nodes a real daemon can map because each is the null device."""
    rocm_host(folder, 4)
    nodes = [f"/dev/dri/renderD{128 + 8 * number}" for number in range(4)]
    devices = [f"/dev/null:{node}" for node in ("/dev/kfd", *nodes)]
    return {"replicas": 4, "host_root": str(folder), "devices": devices}, nodes


@pytest.mark.docker
def test_four_replicas_on_a_rocm_host_each_get_their_own_render_node(in_docker, routed, tmp_path):
    settings, nodes = rocm_settings(tmp_path / "host")
    config = ServerConfig(**in_docker.config(**settings, **routed(in_docker)))
    with launched(config, Reporter()) as running:
        log = b"".join(running.server.logs()).decode().splitlines()
        assert [line for line in log if line.startswith("devices:")] == [f"devices: {[n, '/dev/kfd']}" for n in nodes]
        assert [member.gpus for member in running.server.members()] == [(node,) for node in nodes]
        with pytest.raises(LaunchError, match="No GPU is idle"):
            planned(ServerConfig(**in_docker.config(host_root=settings["host_root"])))
    assert in_docker.servers() == []


@pytest.mark.slow
def test_sigkill_at_random_moments_leaves_neither_replica_nor_router(stand, routed, tmp_path):
    """TXI_TEST_KILLS=10 repeats each kill so many times."""
    settings = rocm_settings(tmp_path / "host")[0] if stand.runtime == "docker" else {"replicas": 2}
    signals = [signal.SIGKILL] * int(os.environ.get("TXI_TEST_KILLS", "1"))
    check_kills(stand, stand.config(**settings, **routed(stand)), signals)
