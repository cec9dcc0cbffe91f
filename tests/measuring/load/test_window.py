"""The measured window and the rule that ends it, on records and counts alone. Nothing here reads a clock."""

import pytest

from txi_backend.config.run import RunConfig
from txi_backend.measuring.figures.resources import resources
from txi_backend.measuring.load.schedule import Phase, Progress
from txi_backend.measuring.load.stages import StopRule, method, search_length, stage_length
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import ClientFacts
from txi_backend.measuring.summary import pool, summarize

SLOTS, TOKENS = 16, 10


def config(slo=(), **load):
    return RunConfig(server={"url": "http://127.0.0.1:1"}, load=load, slo=list(slo))


def loop(window, *, spread=True, ttft=lambda sent, slot: 0.1, streamed=True):
    """Sixteen slots for ten seconds. Each request takes a second, so 160 tokens arrive per second."""
    records = []
    for wave in range(10):
        for slot in range(SLOTS):
            sent = wave + slot / SLOTS * spread
            first, done = sent + ttft(sent, slot), sent + 1
            times = (first, done) if streamed else (None, None)
            gaps = [round((done - first) / (TOKENS - 1) * 1e6)] * (TOKENS - 1) * streamed
            record = Record(0, len(records), sent, sent, *times, done, 100, TOKENS, "length", None, gaps_us=gaps)
            record.measured = not window or window[0] <= sent < window[1]
            records.append(record)
    return records


def steady(records, window):
    return summarize(StageLoad(SLOTS), records, ClientFacts(method="steady", window_s=window), config())


def codes(stage):
    return {notice.code for notice in stage.warnings} - {"few_samples"}


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("window", [(2, 8), (1.5, 2.75), (3.0625, 3.5625)])
def test_throughput_counts_what_arrives_in_the_window(window, streamed):
    stage = steady(loop(window, streamed=streamed), window)
    assert stage.duration_s == window[1] - window[0]
    assert stage.requests.ok == SLOTS * stage.duration_s == 160 - stage.requests.unmeasured
    pace = stage.throughput
    assert (pace.requests_per_s, pace.input_tokens_per_s, pace.output_tokens_per_s) == pytest.approx(
        (16, 1600, 160), rel=0.02
    )
    assert stage.valid and not codes(stage)


def test_tokens_count_when_they_arrive_and_not_when_their_request_ends():
    # All 16 replies end inside this window, but only their last five tokens arrive in it.
    window = (2.55, 3.05)
    assert steady(loop(window, spread=False), window).throughput.output_tokens_per_s == pytest.approx(16 * 5 / 0.5)


def test_latencies_are_those_of_the_measured_requests():
    stage = steady(loop((2, 8), ttft=lambda sent, slot: 0.1 if 2 <= sent < 8 else 0.9), (2, 8))
    assert stage.ttft_ms.max == pytest.approx(100)


def test_failures_outside_the_window_count():
    records = loop((2, 8))
    for record in records[:4]:
        record.error = "server_error"
    stage = steady(records, (2, 8))
    assert (stage.requests.ok, stage.requests.failed, stage.valid) == (96, 4, False)


def test_a_long_closing_does_not_dilute_the_error_rate():
    records = loop((2, 3))
    records[40].error = "timeout"
    stage = steady(records, (2, 3))
    assert (stage.requests.failed, stage.requests.ended, stage.valid) == (1, 160, False)


def test_quick_failures_do_not_end_a_stage_whose_successes_are_still_open():
    run = config(requests=300, max_error_rate="50%")
    rule = StopRule(stage_length(run.load, StageLoad(64), None), run.load, 64)
    assert rule.phase(Progress(Phase.MEASURING, done=31, failed=31, measured=95), 1.5) is Phase.MEASURING


def test_waves_in_the_window_are_named():
    assert codes(steady(loop((2, 8), spread=False), (2, 8))) == {"waves"}


@pytest.mark.parametrize(
    ("spread", "ttft", "load", "warned"),
    [
        (True, lambda sent, slot: 0.1 + 0.04 * slot * (sent < 1), {}, True),
        (False, lambda sent, slot: 0.1 + 0.04 * slot, {}, True),
        (False, lambda sent, slot: 0.1 + 0.04 * slot, {"burst": True}, False),
        (False, lambda sent, slot: 0.1, {}, False),
    ],
    ids=["first wave", "every wave", "on purpose", "harmless"],
)
def test_a_burst_is_named_where_it_shapes_a_percentile(spread, ttft, load, warned):
    stage = summarize(StageLoad(SLOTS), loop(None, spread=spread, ttft=ttft), ClientFacts(), config(**load))
    assert codes(stage) == ({"opening_burst"} if warned else set())


@pytest.mark.parametrize("counter", [True, False])
def test_energy_and_cost_cover_the_window(counter):
    watts = [100] * 2 + [400] * 7 + [100] * 2
    gpus = [{"id": "0", "power_w": w, "energy_j": sum(watts[:t]) if counter else None} for t, w in enumerate(watts)]
    used = resources([Sample(0, t, [gpu]) for t, gpu in enumerate(gpus)], steady(loop((2, 8)), (2, 8)), 3.6)
    assert (used.energy_j, used.joules_per_token, used.cost_per_million_tokens) == pytest.approx((2400, 2.5, 6.25))


def test_a_pool_is_judged_by_all_its_requests():
    run, client = config(["ttft.p95<500ms"]), ClientFacts(method="steady", window_s=(2, 8))
    good, bad = loop((2, 8)), loop((2, 8), ttft=lambda sent, slot: 0.9 if slot < 4 else 0.1)
    stages = [summarize(StageLoad(SLOTS), records, client, run) for records in (good, good, bad)]
    pooled = pool(stages, good + good + bad, run)
    assert [stage.slo[0].met for stage in (*stages, pooled)] == [True, True, False, False]
    assert (pooled.requests.ok, pooled.duration_s) == (288, 18)
    assert pooled.throughput.output_tokens_per_s == pytest.approx(160, rel=0.02)


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ({}, "steady"),
        ({"duration": 5}, "steady"),
        ({"rate": 5}, "steady"),
        ({"requests": 9, "search": True}, "steady"),
        ({"requests": 9}, "burst"),
        ({"duration": 5, "warmup": 0}, "burst"),
        ({"burst": True}, "burst"),
    ],
)
def test_the_method_follows_from_the_load(load, expected):
    assert method(config(["latency.p50<1s"], **load).load) == expected


def measured_s(run, per_s, length, over_share=0.0):
    """How long a stage measures, on a server that ends so many requests per second."""
    rule = StopRule(length, run.load, 8, run.objectives)
    for tenth in range(int(length.until_s * 10)):
        n = 1 + int(per_s * tenth / 10)
        progress = Progress(Phase.MEASURING, done=n, measured=n, judged=n, over=[int(n * over_share)])
        if rule.phase(progress, tenth / 10) is Phase.CLOSING:
            return tenth / 10
    return length.until_s


@pytest.mark.parametrize(
    ("per_s", "slo", "seconds"),
    [
        (1000, (), 1),
        (10, (), 10),
        (1, (), 20),
        (10, ["ttft.p99<1s"], 30),
        (1, ["ttft.p99<1s"], 298),
        (0.1, ["ttft.p99<1s"], 60),
    ],
)
def test_a_default_stage_lasts_as_long_as_its_figures_need_within_a_bound(per_s, slo, seconds):
    run = config(slo)
    length = stage_length(run.load, StageLoad(8), None, run.objectives)
    assert measured_s(run, per_s, length) == pytest.approx(seconds, abs=0.3)


def test_a_default_stage_does_not_go_on_for_an_slo_that_it_has_missed_by_far():
    run = config(["ttft.p99<1s"])
    length = stage_length(run.load, StageLoad(8), None, run.objectives)
    assert measured_s(run, 1, length, over_share=0.5) == pytest.approx(60, abs=0.3)


@pytest.mark.parametrize(
    ("needed", "over_share", "seconds"),
    [(None, 0, 1), (59, 0, 5), (59, 0.05, 15), (59, 0.9, 0.5), (2000, 0, 100)],
    ids=["first look", "clear", "close", "hopeless", "much needed"],
)
def test_a_search_lengthens_a_deciding_stage_and_ends_a_hopeless_one(needed, over_share, seconds):
    run = config(["ttft.p95<1s"], search=True)
    length = search_length(run.load, StageLoad(8), 0.4, needed)
    assert measured_s(run, 20, length, over_share) == pytest.approx(seconds, abs=0.3)


def test_a_stage_ends_when_nothing_succeeds_any_more():
    run = config(duration=600)
    rule = StopRule(stage_length(run.load, StageLoad(8), None), run.load, 8)
    phases = [rule.phase(Progress(Phase.MEASURING, 100 + 50 * t, 50 * t, measured=100), 5 + t / 2) for t in range(3)]
    assert phases == [Phase.MEASURING, Phase.MEASURING, Phase.DRAINING]
