"""Whether a queue grows, on textbook queues in simulated time."""

import random

import pytest
from msgspec.structs import replace

from tests.support.queues import all_at_once, arrivals, in_turn, records_of
from txi_backend.config.run import RunConfig
from txi_backend.measuring.checks.backlog import hold_s
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import ClientFacts, Report, slo_verdict
from txi_backend.measuring.summary import judge, summarize
from txi_backend.measuring.wording import verdict

MOST_PER_S = 20
SERVERS = {
    "one at a time": lambda rng, dues: in_turn(dues, [0.05] * len(dues)),
    "eight slots": lambda rng, dues: in_turn(dues, [rng.uniform(0.2, 0.6) for _ in dues], slots=8),
    "slows down": lambda rng, dues: all_at_once(dues, 0.2, MOST_PER_S),
}


def stage_of(records, rate, slo=("latency.p50<1h",), load=None, client=None, workload=None, **settings):
    settings = settings or {"rate": rate}
    config = RunConfig(server={"model": "m"}, slo=list(slo), load=settings, workload=workload or {})
    stage = summarize(load or StageLoad(rate=rate), records, client or ClientFacts(), config)
    report = Report(config=config.model_dump(mode="json"), stages=[stage], complete=True)
    judge(report, config)
    return stage, report


def grows(server, share, seed, count=200, shape=1.0, streamed=True):
    rng = random.Random(seed)
    dues = arrivals(rng, share * MOST_PER_S, count, shape)
    return bool(stage_of(records_of(dues, SERVERS[server](rng, dues), streamed), share * MOST_PER_S)[0].queue_growth)


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("streamed", [True, False])
def test_random_arrivals_tell_a_busy_server_from_an_overloaded_one(server, streamed):
    assert sum(grows(server, 0.8, seed, streamed=streamed) for seed in range(15)) <= 1
    assert sum(grows(server, 1.3, seed, streamed=streamed) for seed in range(6)) >= 5


@pytest.mark.parametrize("server", SERVERS)
def test_constant_arrivals_show_an_overload_of_a_fifth(server):
    assert grows(server, 1.2, 0, shape=None) and not grows(server, 0.8, 0, shape=None)


def test_a_server_that_is_still_filling_its_batch_is_not_overloaded():
    dues = arrivals(None, 16, 200, None)
    times = all_at_once(dues, 1.0, MOST_PER_S)
    assert times[120][1] - dues[120] > 1.5 * (times[0][1] - dues[0])
    assert not stage_of(records_of(dues, times), 16)[0].queue_growth


def test_a_server_that_became_slower_once_and_keeps_up_is_not_overloaded():
    dues = arrivals(None, 20, 200, None)
    times = in_turn(dues, [0.1 if due < 5 else 1.0 for due in dues], slots=999)
    assert not stage_of(records_of(dues, times), 20)[0].queue_growth


def overloaded(rate=28, count=112):
    dues = arrivals(None, rate, count, None)
    return records_of(dues, in_turn(dues, [0.05] * count))


def test_a_growing_queue_misses_an_slo_whose_limits_it_keeps_and_fails_without_one():
    stage, report = stage_of(overloaded(), 28)
    assert stage.queue_growth == pytest.approx(0.4, rel=0.05) and stage.slo[0].met
    assert (report.slo_met, report.passed) == (False, False)
    assert verdict(report).detail == "The queue keeps growing at 28 requests/s."
    _, report = stage_of(overloaded(), 28, slo=())
    assert (report.slo_met, report.passed, verdict(report).headline) == (None, False, "Overloaded")


def test_a_queue_before_the_cap_counts_although_its_end_was_never_sent():
    sent = [replace(r, sent_s=r.done_s - 0.05) for r in overloaded()]
    dropped = {"sent_s": None, "first_token_s": None, "done_s": 4.0, "error": "cancelled"}
    records = [r if r.sent_s < 4 else replace(r, **dropped) for r in sent]
    stage, _ = stage_of(records, 28, load=StageLoad(1, 28), client=ClientFacts(peak_in_flight=1))
    assert "raise the cap of 1" in next(notice.message for notice in stage.warnings if notice.code == "queue_grows")


def test_a_replay_is_judged_by_its_own_pace_and_is_called_a_replay():
    _, report = stage_of(overloaded(), None, load=StageLoad(replay=2), replay=2, workload={"dataset": __file__})
    assert verdict(report).detail == "The queue keeps growing at 2 times the trace's pace."


@pytest.mark.parametrize(("requests_per_s", "met"), [(16, True), (28, False)])
def test_a_rate_of_conversations_counts_all_their_turns(requests_per_s, met):
    records = [replace(r, turn=r.id % 4 + 1) for r in overloaded(requests_per_s)]
    rate, client = requests_per_s / 4, ClientFacts(turn_shares=[0.25] * 4)
    stage, _ = stage_of(records, rate, load=StageLoad(None, rate, None, True), client=client, workload={"turns": 4})
    assert slo_verdict([stage]) is met


def test_requests_that_all_fell_due_before_any_could_queue_prove_no_rate():
    dues = arrivals(None, 1000, 60, None)
    _, report = stage_of(records_of(dues, all_at_once(dues, 0.2, MOST_PER_S), streamed=False), 1000)
    assert (report.slo_met, report.passed) == (None, False)
    assert "never had to keep up" in verdict(report).detail


@pytest.mark.parametrize(
    ("rate", "latency_s", "seconds"), [(100, 0.1, 10), (100, 3, 30), (10, 0.1, 30), (1, 0.1, 60), (1, 100, 300)]
)
def test_the_hold_follows_the_latency_and_the_rate(rate, latency_s, seconds):
    assert hold_s(rate, latency_s) == seconds
