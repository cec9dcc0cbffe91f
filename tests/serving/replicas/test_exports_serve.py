"""The exported Compose file and batch script serve, without txi."""

import os
import re
import signal
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from tests.support import command_of, signal_all, txi, wait_for
from txi_backend.serving import router
from txi_backend.serving.runtimes.process import free_port

BODY = {"inputs": "hello", "parameters": {"max_new_tokens": 2}}


def answers(url):
    try:
        return requests.post(f"{url}/generate", json=BODY, timeout=60).status_code
    except requests.ConnectionError:
        return None


def all_healthy(url):
    return [replica.is_healthy for replica in router.status(url) or ()] == [True, True]


@pytest.mark.docker
def test_the_compose_file_serves_and_still_does_after_a_replica_is_killed(in_docker, routed, compose):
    name, port = f"test-{uuid.uuid4().hex[:12]}", free_port()
    options = [*in_docker.args(replicas=2, **routed(in_docker)), "--port", port, "--name", name]
    assert txi("export", *options, "--out", "compose.yaml").returncode == 0
    project, url = [*compose.split(), "-p", name], f"http://127.0.0.1:{port}"
    try:
        subprocess.run([*project, "up", "--detach"], check=True, timeout=200)
        wait_for(lambda: all_healthy(url))
        assert [answers(url) for _ in range(4)] == [200] * 4
        assert [replica.requests for replica in router.status(url)] == [2, 2]
        subprocess.run([*project, "kill", f"{name}-replica-1"], check=True, timeout=60)
        assert [answers(url) for _ in range(4)] == [200] * 4
        check = yaml.safe_load(Path("compose.yaml").read_text())["services"][name]["healthcheck"]["test"][1]
        subprocess.run([*project, "exec", "-T", name, "sh", "-c", check], check=True, timeout=60)
        subprocess.run([*project, "start", f"{name}-replica-1"], check=True, timeout=60)
        wait_for(lambda: all_healthy(url))
    finally:
        subprocess.run([*project, "down", "--volumes"], check=True, timeout=200)


def engines_of(job):
    return [p for p in psutil.Process(job.pid).children() if "--port" in command_of(p) and p.name() != "bash"]


@pytest.fixture
def batch_job(in_process, routed, tmp_path):
    """Runs the exported script with Bash, as a job that Slurm gave four GPUs."""
    port = free_port()
    settings = {"replicas": 2, "gpus": 4, "slurm": {"container": "none", "time": "1:00:00"}, **routed(in_process)}

    def start(fault, before=""):
        options = [*in_process.args(fault, "--itl-ms 100", **settings), "--port", port, "--no-api-key"]
        done = txi("export", *options, "--format", "sbatch")
        assert re.search("^#SBATCH --gres=gpu:4$", done.stdout, re.MULTILINE), done.stderr
        env = {**os.environ, "SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "4,5,6,7", "TMPDIR": str(tmp_path)}
        job = subprocess.Popen(["bash", "-c", before + done.stdout], env=env, stdout=subprocess.PIPE, text=True)
        return job, f"http://127.0.0.1:{port}"

    return start


@pytest.mark.slow
def test_the_batch_script_divides_its_gpus_outlives_a_replica_and_drains(batch_job):
    job, url = batch_job("")
    wait_for(lambda: all_healthy(url))
    engines = engines_of(job)
    assert sorted(p.environ()["CUDA_VISIBLE_DEVICES"] for p in engines) == ["4,5", "6,7"]
    assert "All 2 replicas are ready.\n" in iter(job.stdout.readline, "")
    signal_all(engines[:1], signal.SIGKILL)
    body = BODY | {"parameters": {"max_new_tokens": 25}}
    with requests.post(
        f"{url}/generate_stream", json=body, headers={"Connection": "close"}, stream=True, timeout=60
    ) as reply:
        job.terminate()
        assert reply.text.count("data:") == 25
    assert (job.wait(60), any(p.is_running() for p in engines)) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize("is_ready", [False, *[True] * 6])
def test_the_batch_script_stops_its_parts_whatever_it_is_doing_at_the_signal(batch_job, is_ready):
    """Without its pauses, the script is in the middle of a check at the signal, and each time at another place."""
    job, _ = batch_job("" if is_ready else "unhealthy", 'sleep() { [ "$1" != 1 ] && command sleep "$1" || echo on; }\n')
    assert ("All 2 replicas are ready.\n" if is_ready else "on\n") in iter(job.stdout.readline, "")
    wait_for(lambda: job.stdout.readline() and len(engines_of(job)) == 2)
    engines = engines_of(job)
    job.terminate()
    job.communicate(timeout=60)
    assert (job.returncode, any(p.is_running() for p in engines)) == (0, False)


@pytest.mark.slow
def test_the_batch_script_ends_when_a_replica_fails_to_start(batch_job):
    job, url = batch_job("crash")
    assert (job.wait(60), router.status(url)) == (1, None)
