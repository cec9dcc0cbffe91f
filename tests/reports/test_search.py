import heapq
import random

import pytest

from tests.support.scripted import Scripted
from txi_backend.client.detect import detect
from txi_backend.config.run import RunConfig
from txi_backend.config.values import Reporter
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.metrics import read_records, summarize
from txi_backend.measuring.records import Record, StageLoad
from txi_backend.measuring.results import ClientFacts, Requests, SloCheck, Stage
from txi_backend.measuring.search import BOUNDS, MAX_STAGES, search
from txi_backend.measuring.workloads.workload import open_workload


def searched(meets, start=None, valid=lambda concurrency: True):
    """The answer, the concurrencies tried and the warnings. `meets` takes a concurrency and the stage's number."""
    tried, notices = [], []

    def run(load):
        tried.append(load.concurrency)
        check = SloCheck("ttft.p99<1s", 1, meets(load.concurrency, len(tried)))
        return Stage(load, slo=[check], valid=valid(load.concurrency))

    found = search("concurrency", start, run, notices.append)
    return found and found.concurrency, tried, [notice.code for notice in notices]


@pytest.mark.parametrize("start", [None, StageLoad(50)])
def test_every_capacity_is_found_in_few_stages_and_confirmed(start):
    for slots in range(1, 1000):
        found, tried, codes = searched(lambda concurrency, _, slots=slots: concurrency <= slots, start)
        assert slots / 1.06 <= found <= slots
        assert tried.count(found) == 2
        assert len(tried) <= 13
        assert not codes


@pytest.mark.parametrize("slots", [1, 6, 40, 300])
@pytest.mark.parametrize("odd", range(1, 12))
def test_one_stage_that_goes_the_wrong_way_does_not_move_the_answer(slots, odd):
    found, _, _ = searched(lambda concurrency, number: (concurrency <= slots) != (number == odd))
    assert slots * 0.88 <= found <= slots


def test_erratic_results_end_in_bounded_stages_on_a_load_that_passed():
    for seed in range(200):
        rng, passed = random.Random(seed), set()

        def meets(concurrency, _, rng=rng, passed=passed):
            return rng.random() < 0.6 and not passed.add(concurrency)

        found, tried, codes = searched(meets)
        assert len(tried) <= MAX_STAGES
        assert found is None or (found in passed and (codes or tried.count(found) >= 2))


def test_no_load_may_meet_the_slo():
    assert searched(lambda *_: False, StageLoad(16)) == (None, [16, 4, 1, 1], [])


def test_the_caller_hears_when_the_ceiling_is_the_searchs_own():
    found, _, codes = searched(lambda *_: True)
    assert (found, codes) == (BOUNDS["concurrency"][1], ["search_bound"])


def test_stages_with_too_few_requests_to_fill_the_concurrency_bound_the_answer():
    notices = []
    found = search("concurrency", None, lambda load: Stage(load, requests=Requests(ok=100)), notices.append)
    assert found == StageLoad(100)
    assert "raise --requests" in notices[0].message


def test_an_invalid_stage_does_not_count_as_met():
    found, _, codes = searched(lambda *_: True, valid=lambda concurrency: concurrency <= 10)
    assert (found, codes) == (10, ["search_invalid_above"])


def queue(load, config, rng, slots, service_s, duration_s=60):
    """A stage of random arrivals at a server with so many slots."""
    free, records, due = [0.0] * slots, [], 0.0
    while due < duration_s:
        done = max(heapq.heappop(free), due) + service_s * rng.uniform(0.5, 1.5)
        heapq.heappush(free, done)
        records.append(Record(0, len(records), due, due, None, None, done, 8, None, None, None))
        due += rng.expovariate(load.rate)
    return summarize(load, records, ClientFacts(), config)


@pytest.mark.parametrize(("slots", "service_s"), [(4, 0.1), (100, 3)])
@pytest.mark.parametrize("start", [1, 60])
def test_a_rate_that_builds_a_backlog_is_not_capacity_however_lax_the_slo(slots, service_s, start):
    config, rng = RunConfig(server={"model": "m"}, slo="latency.p99<1h"), random.Random(1)
    found = search("rate", StageLoad(500, start), lambda load: queue(load, config, rng, slots, service_s))
    assert found.rate == pytest.approx(slots / service_s, rel=0.1)
    assert found.concurrency == 500


def test_a_real_server_is_found_within_10_percent_of_its_slots(tmp_path):
    # A request that waits for a slot takes twice as long, which leaves 150 ms either way for a busy machine.
    slots, records, stages = 12, tmp_path / "requests.jsonl", []
    with Scripted(api="tei", ttft_ms=300, slots=slots) as server:
        config = RunConfig(server={"url": server.url}, workload={"input_tokens": 4}, slo="latency.max<450ms")
        target = detect(server.url)
        workload = open_workload(config.workload, target, None, Reporter())

        def run(load):
            amount = config.load.model_copy(update={"requests": load.concurrency})
            client = Driver(target, workload, config.workload, amount, Reporter()).run(len(stages), load, records)
            stages.append(summarize(load, read_records(records, len(stages)), client, config))
            return stages[-1]

        assert search("concurrency", None, run).concurrency == pytest.approx(slots, rel=0.1)
