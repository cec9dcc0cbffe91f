"""An endpoint that is told to stop gets the time to finish its requests, however it was started and ended."""

import re
from pathlib import Path

import pytest

from tests.serving.lifecycle.test_endpoints import up
from tests.support import txi, wait_for
from tests.support.slurm import jobs, slurm

pytestmark = pytest.mark.slow


def test_txi_down_lets_the_server_drain(stand):
    up(stand, fault="drains")
    follower = stand.spawn("logs", "-f", "tiny")
    follower.stdout.readline()
    assert txi("down", "tiny", timeout=100).returncode == 0
    assert "drained" in follower.communicate(timeout=30)[0]
    assert stand.servers() == []


def test_an_endpoint_drains_when_its_time_is_up(in_process):
    up(in_process, "--ttl", "15s", fault="drains")
    assert "drained" in in_process.spawn("logs", "-f", "tiny").communicate(timeout=100)[0]
    wait_for(lambda: not in_process.servers())


@pytest.mark.slurm
def test_an_endpoint_in_a_job_drains(on_slurm):
    up(on_slurm, fault="drains")
    follower = on_slurm.spawn("logs", "-f", "tiny")
    follower.stdout.readline()
    assert txi("down", "tiny", timeout=100).returncode == 0
    assert "drained" in follower.communicate(timeout=30)[0]


@pytest.mark.slurm
def test_an_exported_script_passes_sigterm_on_and_waits(on_slurm):
    args = [word for word in on_slurm.args("drains") if "server.runtime" not in word]
    assert txi("export", *args, "--format", "sbatch", "--port", 8124, "--out", "serve.sh").returncode == 0
    job = slurm("sbatch", "--parsable", "serve.sh")
    log = Path(f"slurm-{job}.out")
    try:
        wait_for(lambda: log.exists() and "listening" in log.read_text())
        slurm(*re.search("scancel .*", log.read_text())[0].split())
        wait_for(lambda: not jobs())
    finally:
        slurm("scancel", job)
    assert "drained" in log.read_text()
