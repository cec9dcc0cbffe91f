"""The search, on stages that are made from records in simulated time."""

import heapq
import random

import pytest

from tests.measuring.load.bench import measure, prepare
from tests.support.scripted import Scripted
from txi_backend import benchmark
from txi_backend.config.run import RunConfig
from txi_backend.measuring.compare.ranking import rank
from txi_backend.measuring.levels import holds, levels_of
from txi_backend.measuring.search import BOUNDS, MOST_LOADS, Search
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import ClientFacts, Report
from txi_backend.measuring.summary import judge, pool, summarize
from txi_backend.measuring.wording import verdict


def search(config, make_stage):
    """`make_stage` takes a step and its number, and gives the records and the client's facts."""
    report, records = Report(config=config.model_dump(mode="json")), {}
    while step := Search().next_step(report, config):
        made, client = make_stage(step, len(report.stages))
        records.setdefault(step.load, []).extend(made)
        report.stages.append(summarize(step.load, made, client, config))
        if len(stages := report.by_load()[step.load]) > 1:
            others = [stage for stage in report.pooled if stage.load != step.load]
            report.pooled = [*others, pool(stages, records[step.load], config)]
    Search().conclude(report, config)
    report.complete = True
    judge(report, config)
    return report


def searched(latency_s, slo="latency.p90<1s", count=None, error=lambda concurrency: None, **load):
    """`latency_s` takes the concurrency, the stage's number and the request's."""

    def make_stage(step, number):
        level, records, now = step.load.concurrency, [], 0.0
        for k in range(count or (4 if step.needed is None else max(step.needed, 30))):
            done = now + latency_s(level, number, k)
            records.append(Record(number, k, now, now, None, None, done, 8, None, None, error(level)))
            now = done
        return records, ClientFacts()

    return search(RunConfig(server={"model": "m"}, slo=slo, load={"search": True, **load}), make_stage)


def tried(report):
    return [stage.load.concurrency for stage in report.stages]


def codes(report):
    return [notice.code for notice in report.warnings]


@pytest.mark.parametrize("start", [None, 50])
@pytest.mark.parametrize("shape", ["cliff", "slope"])
def test_every_capacity_is_found_in_few_stages_and_confirmed(shape, start):
    for slots in [*range(1, 20), *range(20, 1000, 37)]:

        def latency_s(level, *_, slots=slots):
            return 0.2 + 0.8 * level / (slots + 0.5) if shape == "slope" else 0.5 if level <= slots else 1.5

        report = searched(latency_s, concurrency=start)
        assert slots / 1.1 <= report.capacity.concurrency <= slots
        assert report.judged()[report.capacity][0].requests.ok >= 29
        assert len(report.stages) <= (14 if shape == "slope" else 17)
        assert report.slo_met and not codes(report)


@pytest.mark.parametrize("slots", [1, 6, 40, 300])
@pytest.mark.parametrize("odd", range(10))
def test_a_hiccup_does_not_move_the_answer(slots, odd):
    report = searched(lambda level, number, k: 2 if level > slots or (number == odd and k < 4) else 0.5)
    assert slots * 0.88 <= report.capacity.concurrency <= slots


def test_the_answer_meets_the_slo_over_all_of_its_runs_however_erratic_they_are():
    found = 0
    for seed in range(40):
        slow = random.Random(seed).choices([0, 0, 0, 1, 9], k=1000)
        report = searched(lambda level, number, k, slow=slow: 2 if k < slow[number] or level > 500 else 0.5)
        assert len(report.by_load()) <= MOST_LOADS
        if report.capacity:
            found += 1
            runs = [(slow[n], s.requests.ok) for n, s in enumerate(report.stages) if s.load == report.capacity]
            total = sum(count for _, count in runs)
            assert sum(map(min, runs)) <= 0.1 * total + 1
            assert rank([report]).groups[0].best.stages[0].requests.ok == total
    assert found > 20


def test_no_load_may_meet_the_slo():
    report = searched(lambda *_: 2, concurrency=16)
    assert (report.capacity, report.slo_met, tried(report)) == (None, False, [16, 7, 3, 1, 1])


def test_a_fixed_count_is_repeated_until_the_percentile_is_shown():
    report = searched(lambda level, *_: 0.5 if level <= 4 else 2, "latency.p99<1s", count=50, requests=50)
    assert report.capacity == StageLoad(4) and tried(report).count(4) == 6


def test_a_capacity_that_too_few_requests_show_is_not_claimed():
    report = searched(lambda level, *_: 30 if level <= 4 else 90, "latency.p99<60s", count=7, requests=7)
    assert (report.capacity, report.passed, codes(report)) == (None, False, ["capacity_not_shown"])
    assert "It takes 299 requests" in report.warnings[0].message


def test_a_load_at_which_the_server_cuts_its_inputs_is_not_repeated_in_vain():
    def make_stage(step, number):
        took, asked = step.load.concurrency / 10.5, {"asked_input_tokens": 3000, "asked_output_tokens": 4}
        times = [(k * took, k * took, None, None, (k + 1) * took) for k in range(40)]
        records = [Record(number, k, *at, 100, 4, "length", None, **asked) for k, at in enumerate(times)]
        return records, ClientFacts()

    report = search(RunConfig(server={"model": "m"}, slo="latency.p90<1s", load={"search": True}), make_stage)
    assert report.capacity is None and "less_work" in codes(report.stages[0])
    assert max(map(len, report.by_load().values())) <= 2


def test_repeats_are_the_least_runs_at_the_deciding_loads():
    report = searched(lambda level, *_: 0.5 if level <= 4 else 2, repeats=3)
    assert (tried(report).count(4), tried(report).count(5)) == (3, 3)


def test_the_caller_hears_when_the_ceiling_is_the_searchs_own():
    report = searched(lambda *_: 0.1)
    assert (report.capacity.concurrency, codes(report)) == (BOUNDS["concurrency"][1], ["search_bound"])


def test_a_burst_with_too_few_requests_to_fill_the_concurrency_bounds_the_answer():
    report = searched(lambda *_: 0.1, requests=100, burst=True)
    assert report.capacity == StageLoad(100) and "raise --requests" in report.warnings[0].message


def test_an_invalid_stage_does_not_count_as_met():
    report = searched(lambda *_: 0.1, error=lambda level: "overloaded" if level > 10 else None)
    assert (report.capacity.concurrency, codes(report)) == (10, ["search_invalid_above"])
    assert verdict(report).headline == "Capacity: at least concurrency 10"


def test_an_open_bracket_is_stated_as_a_range(monkeypatch):
    assert verdict(searched(lambda *_: 0.1)).headline == "Capacity: at least concurrency 16384"
    monkeypatch.setattr("txi_backend.measuring.search.MOST_LOADS", 5)
    found = verdict(searched(lambda level, *_: 0.1 if level < 200 else 2))
    assert found.headline == "Capacity: at least concurrency 128, and less than concurrency 512"
    assert "No load between these two was tried" in found.detail


@pytest.mark.parametrize("factor", [2, 0.5])
@pytest.mark.parametrize("moment", range(1, 6))  # The search has six stages.
def test_a_change_of_speed_is_noticed_and_gives_no_false_capacity(factor, moment):
    report = searched(lambda level, number, _: (0.1 + level / 45) * (factor if number >= moment else 1))
    assert codes(report) == ["speed_changed"] and "speed changed" in report.warnings[0].message
    if moment == 1:  # Only the first stage ran at the old speed, and the answer does not rest on it.
        assert report.capacity.concurrency == pytest.approx(45 * (1 / factor - 0.1), rel=0.07)
    else:
        assert (report.capacity, report.passed, verdict(report).headline) == (None, False, "Capacity unproven")


def test_a_slow_start_at_a_new_load_is_outweighed():
    def latency_s(level, number, k):
        return 0.1 if level > 8 else 0.05 if number == 0 and k < 2 else 0.001

    report = searched(latency_s, "latency.p99<20ms", concurrency=8)
    assert report.capacity == StageLoad(8)


def test_a_rate_that_only_short_stages_kept_is_held_before_it_is_a_capacity():
    config = RunConfig(server={"model": "m"}, slo="latency.p90<500ms", load={"search": True, "rate": 50})
    rng = random.Random(1)
    report = search(config, lambda step, _: queue(step, rng, 4, 0.074, "steady", max(step.held_s, 2)))
    assert 45 < report.capacity.rate < 55.5
    assert max(stage.duration_s for stage in report.by_load()[report.capacity]) >= 8


def queue(step, rng, slots, service_s, method, seconds=60):
    """Random arrivals at a server with so many slots."""
    window = (3 * service_s, seconds + 3 * service_s) if method == "steady" else (0, seconds)
    free, records, due = [0.0] * slots, [], 0.0
    while due < window[1]:
        done = max(heapq.heappop(free), due) + service_s * rng.uniform(0.5, 1.5)
        heapq.heappush(free, done)
        records.append(Record(0, len(records), due, due, None, None, done, 8, None, None, None))
        records[-1].measured = due >= window[0]
        due += rng.expovariate(step.load.rate)
    return records, ClientFacts(method=method, window_s=window)


@pytest.mark.parametrize(("slots", "service_s"), [(4, 0.1), (100, 3)])
@pytest.mark.parametrize("start", [1, 60])
@pytest.mark.parametrize("method", ["steady", "burst"])
@pytest.mark.slow
def test_a_rate_that_builds_a_backlog_is_not_capacity_however_lax_the_slo(slots, service_s, start, method):
    load = {"search": True, "search_by": "rate", "rate": start, "concurrency": 500}
    config, rng = RunConfig(server={"model": "m"}, slo="latency.p99<1h", load=load), random.Random(1)
    found = search(config, lambda step, _: queue(step, rng, slots, service_s, method)).capacity
    assert found.rate == pytest.approx(slots / service_s, rel=0.1)
    assert found.concurrency == 500


@pytest.mark.slow
def test_a_real_server_is_found_within_its_slots():
    # Beyond its slots the server refuses requests, so a busy machine does not move the answer.
    with Scripted(api="tei", ttft_ms=100, max_concurrent_requests=3) as server:
        report = benchmark(server.url, input_tokens=4, search=True, duration=0.2, slo="latency.p50<5s")
    assert report.capacity == StageLoad(3) and report.slo_met


@pytest.mark.slow
def test_a_search_leaves_a_rate_that_swamps_the_server_before_its_queue_is_long(tmp_path):
    # Ten seconds of this rate are 1,000 requests, of which the server does 50 a second.
    with Scripted(ttft_ms=20, itl_ms=0, slots=1) as server:
        load = {"search": True, "search_by": "rate", "rate": 100, "duration": 10}
        result = measure(*prepare(server.url, slo=["latency.p10<100ms"], **load), tmp_path)
    assert result.stage.requests.ok and not holds(result.stage) and len(result.records) < 700


@pytest.mark.parametrize(("limit", "score"), [("1s", 10), ("1ms", 5)])
def test_a_rate_that_holds_is_scored_by_that_rate_and_not_by_the_luck_of_its_arrivals(limit, score):
    config = RunConfig(server={"model": "m"}, slo=f"latency.p50<{limit}", load={"search": True, "search_by": "rate"})
    records = [Record(0, k, k / 5, k / 5, None, None, k / 5 + 0.2, 8, None, None, None) for k in range(10)]
    report = Report(stages=[summarize(StageLoad(rate=10), records, ClientFacts(), config)])
    [level] = levels_of(report, config, lambda stage: stage.throughput.requests_per_s)
    assert level.score == pytest.approx(score)


def test_a_search_cancels_only_the_streams_that_closed_a_stage():
    with Scripted(ttft_ms=20, itl_ms=20) as server:
        load = {"concurrency": 4, "duration": 0.1, "output_tokens": 12, "warmup": 1}
        report = benchmark(server.url, search=True, slo="latency.p50<1ms", **load)
    first = report.stages[0]
    assert first.requests.cancelled and not first.requests.failed and first.requests.ok >= 4
    assert first.tokens.output == 12 * first.requests.ok


def test_a_load_that_only_queues_shows_where_the_queue_begins():
    # Beyond its 24 slots, the server's latency grows in proportion to the load.
    report = searched(lambda level, *_: 0.9 * max(level / 24, 1), concurrency=4, slo="latency.p90<1100ms")
    assert 29 / 1.1 <= report.capacity.concurrency <= 29 and len(report.by_load()) <= 5
