"""Every replica of a fleet is measured."""

import json
import re
from pathlib import Path

import pytest

from tests.support import wait_for
from tests.support.router import haproxy
from txi_backend.config.run import RunConfig
from txi_backend.measuring.sampling import sampling
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import ClientFacts
from txi_backend.measuring.summary import pool, summarize

RUN = RunConfig(server={"model": "m"})
RECORDS = [Record(0, k, k, k, None, None, k + 1, 8, None, None, None) for k in range(4)]


def stage_with(counts, counter="routed", load=16, router_percent=20):
    def sample(time_s):
        cache = [{"prefix_cache_lookups": 10 * time_s, "prefix_cache_hits": k * time_s} for k in range(len(counts))]
        replicas = [{counter: 7 + count * time_s / 2} | own for count, own in zip(counts, cache, strict=True)]
        gpus = [{"use_percent": 10 * k} for k in range(2 * len(counts))]
        return Sample(0, time_s, gpus, replicas=replicas, router={"cpu_percent": router_percent, "threads": 2})

    return summarize(StageLoad(load), RECORDS, ClientFacts(), RUN, samples=[sample(time_s) for time_s in range(3)])


@pytest.mark.parametrize("counter", ["routed", "requests"])
def test_each_replica_has_its_requests_hits_and_gpus(counter):
    stage = stage_with([100, 120], counter)
    assert [(r.requests, r.hit_share, r.gpu_percent) for r in stage.replicas] == [(100, 0, 5), (120, 0.1, 25)]
    assert [(r.requests, r.hit_share) for r in pool([stage, stage], RECORDS, RUN).replicas] == [(200, 0), (240, 0.1)]


@pytest.mark.parametrize(
    ("counts", "load", "uneven"),
    [
        ([442, 1, 0, 0], 16, True),
        ([150, 150, 150, 10], 16, True),
        ([120, 100, 90, 95], 16, False),
        ([7, 1, 3, 1], 16, False),  # That may be chance.
        ([442, 1, 0, 0], 1, False),  # One request at a time needs one replica.
    ],
)
def test_uneven_replicas_are_named_as_the_bottleneck(counts, load, uneven):
    stage = stage_with(counts, load=load)
    assert (stage.limited_by == "imbalance") == ("uneven_replicas" in {n.code for n in stage.warnings}) == uneven


def test_a_router_that_uses_all_its_threads_is_the_bottleneck():
    assert stage_with([100, 100], router_percent=190).limited_by == "router"


@pytest.mark.parametrize(
    ("second", "total"),
    [({"queue_size": 2, "kv_cache_use": 0.9}, {"queue_size": 3, "kv_cache_use": 0.9}), ({"queue_size": None}, {})],
)
def test_the_engines_readings_add_up_unless_one_is_missing(second, total):
    readings = [{"queue_size": 1, "kv_cache_use": 0.2, "routed": 5}, second | {"routed": 6}]
    with sampling({"replicas": lambda: readings}, 0) as samples:
        pass
    assert samples[0].engine == total


@pytest.mark.slow
def test_replicas_share_the_load_and_the_death_of_one_makes_the_benchmark_invalid(in_process):
    haproxy()
    load = ["--concurrency", 4, "--duration", "1s", "--output-tokens", 4, "--out", "run"]
    command = in_process.spawn("bench", *in_process.args(), "--replicas", 2, *load, "--repeats", 600)
    saved = Path("run/report.json")
    first = wait_for(lambda: saved.exists() and json.loads(saved.read_text())["stages"], timeout=120)[0]
    counts = [replica["requests"] for replica in first["replicas"]]
    assert len(counts) == 2 and min(counts) > 0 and sum(counts) == pytest.approx(sum(first["requests"].values()), abs=8)
    next(process for process in in_process.processes() if "--port" in process.cmdline()).kill()
    command.communicate(timeout=120)
    report = json.loads(saved.read_text())
    assert (command.returncode, report["valid"], report["server"]["replicas"]) == (3, False, 2)
    assert report["error"].startswith("replica ") and in_process.servers() == []


@pytest.mark.slow
def test_a_replica_that_hangs_is_named_although_its_requests_are_within_the_error_rate(in_process):
    haproxy()
    load = ["--concurrency", 2, "--duration", "0.5s", "--output-tokens", 1, "--request-timeout", "5s", "--out", "run"]
    command = in_process.spawn(
        "bench", *in_process.args(), "--replicas", 2, *load, "--repeats", 600, "--max-error-rate", 0.9
    )
    saved = Path("run/report.json")
    wait_for(lambda: saved.exists() and json.loads(saved.read_text())["stages"], timeout=120)
    next(process for process in in_process.processes() if "--port" in process.cmdline()).suspend()
    command.communicate(timeout=120)
    report = json.loads(saved.read_text())
    assert (command.returncode, report["valid"], report["stages"][-1]["valid"]) == (3, False, False)
    assert re.match(r"replica \d stopped answering", report["error"]) and in_process.servers() == []
