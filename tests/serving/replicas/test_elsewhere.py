"""Replicas on a node of a real Slurm, and on another machine's Docker."""

import json
import os

import pytest

from tests.support import need, txi, wait_for
from tests.support.offhost import generate, succeeded
from tests.support.slurm import jobs, slurm
from txi_backend.serving import router
from txi_backend.serving.listing import find_endpoint


def check_endpoint(stand, settings):
    row = json.loads(succeeded(txi("up", *stand.args(replicas=2, **settings), "--no-api-key", "--json")).stdout)
    assert all(generate(row["url"]) for _ in range(2))
    assert json.loads(txi("ps", "--json").stdout)["healthy_replicas"] == 2
    server = find_endpoint("tiny")
    assert all(server.routed_requests()) and sum(bool(generate(member.url)) for member in server.members()) == 2
    wait_for(lambda: txi("logs", "tiny").stdout.count("Args {") == 2)
    succeeded(txi("down", "tiny"))
    assert stand.servers() == []
    wait_for(lambda: not stand.processes())


@pytest.mark.slurm
def test_replicas_share_one_job(on_slurm, routed):
    check_endpoint(on_slurm, routed(on_slurm))
    assert jobs() == []


@pytest.mark.slurm
def test_the_exported_script_runs_replicas_and_the_router_from_images(on_slurm, routed):
    options = [*on_slurm.args(replicas=2, **routed(on_slurm)), "--no-api-key", "--port", 8731]
    succeeded(txi("export", *options, "--set", "server.slurm.time=10:00", "--format", "sbatch", "--out", "serve.sh"))
    job = slurm("sbatch", "--parsable", "serve.sh")
    try:
        url = f"http://{wait_for(lambda: jobs('%N', 'running'))[0]}:8731"
        wait_for(lambda: [replica.is_healthy for replica in router.status(url) or ()] == [True, True])
        assert generate(url) and generate(url) and [replica.requests for replica in router.status(url)] == [1, 1]
    finally:
        slurm("scancel", "--batch", "--signal=TERM", job)
    wait_for(lambda: not jobs() and not on_slurm.servers())


@pytest.mark.remote
def test_replicas_on_another_machine_are_reached_through_one_tunnel(request, routed):
    need(os.environ.get("TXI_TEST_SSH_DAEMON"), "no remote daemon; run under .ci/with-remote-docker")
    stand = request.getfixturevalue("in_docker")
    check_endpoint(stand, routed(stand))
