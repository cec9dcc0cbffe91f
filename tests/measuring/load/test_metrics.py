import random

import msgspec
import numpy
import pytest

from txi_backend.config.run import RunConfig
from txi_backend.core.metrics import METRICS
from txi_backend.errors import InputError
from txi_backend.measuring.figures.distributions import Gaps, Values
from txi_backend.measuring.figures.lengths import workload_facts
from txi_backend.measuring.store.folder import read_records
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import ClientFacts, Stats, WorkloadFacts
from txi_backend.measuring.summary import summarize


def record(k, ttft=0.1, error=None, stage=0):
    return Record(stage, k, k, k, k + ttft, k + ttft + 0.4, k + 1, 10, 5, "length", error, gaps_us=[100_000] * 4)


def summary(records, client=None, slo=()):
    config = RunConfig(server={"url": "http://127.0.0.1:1"}, slo=list(slo))
    return summarize(StageLoad(1), records, client or ClientFacts(), config)


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_each_metric_has_its_field_and_its_own_slo(metric):
    stage = summary([record(k) for k in range(3)], slo=[f"{metric.name}.max<9999{metric.unit}"])
    assert stage.slo[0].value == getattr(stage, metric.field).max > 0


def test_percentiles_are_numpys():
    gaps = random.Random(1).choices(range(50), k=333)
    expected = (numpy.mean(gaps), *numpy.percentile(gaps, [50, 90, 95, 99, 100]))
    for values in (Values(gaps), Gaps(gap * 1000 for gap in gaps)):
        assert msgspec.structs.astuple(values.stats()) == pytest.approx(expected, abs=1e-5)


def test_a_clean_stage_has_its_figures_and_no_warning():
    stage = summary(map(record, range(100)))
    assert (stage.ttft_ms.p50, stage.tpot_ms.p50, stage.itl_ms.p50, stage.latency_ms.p50) == (100, 100, 100, 1000)
    assert msgspec.structs.astuple(stage.throughput) == (1, 1, 10, 5) and not stage.warnings
    assert workload_facts([record(0), record(1, error="timeout")]) == WorkloadFacts(1, 10, 10, 5, 5, 15, 15)


def test_an_empty_stage_is_invalid_and_all_none():
    stage = summary([], slo=["ttft.p99<1s"])
    assert not stage.valid and not stage.slo[0].met
    assert stage.duration_s is stage.throughput.requests_per_s is stage.tokens.input is stage.goodput_per_s is None


@pytest.mark.parametrize(
    ("error", "count", "valid"), [("timeout", 1, True), ("timeout", 2, False), ("cancelled", 50, True)]
)
def test_over_one_percent_of_failures_is_invalid(error, count, valid):
    assert summary(record(k, error=error if k < count else None) for k in range(100)).valid == valid


def test_goodput_counts_the_requests_within_every_limit():
    records = [record(k, ttft=0.5 if k < 3 else 0.1) for k in range(10)]
    stage = summary(records, slo=["ttft.p50<200ms", "ttft.p99.9<200ms", "itl.p99<1s", "error_rate<1%"])
    assert [(check.value, check.met) for check in stage.slo] == [(100, True), (500, False), (100, False), (0, False)]
    assert [check.needed for check in stage.slo] == [None, None, 299, 100]
    assert stage.goodput_per_s == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("cpu", "lag_ms", "ttft", "codes"),
    [(0.02, 8, 0.4, []), (0.02, 4, 0.01, []), (1, 2, 0.1, ["client_saturated"]), (1, 4, 0.01, ["client_lag"])],
)
def test_only_lag_that_matters_is_flagged(cpu, lag_ms, ttft, codes):
    stage = summary((record(k, ttft) for k in range(100)), ClientFacts(cpu, Stats(*[lag_ms] * 6)))
    assert [notice.code for notice in stage.warnings] == codes and stage.valid == ("client_lag" not in codes)


def test_a_torn_last_line_is_passed_over_and_another_bad_one_is_named(tmp_path):
    path, lines = tmp_path / "r", msgspec.json.Encoder().encode_lines([record(0, stage=1), record(1, stage=10)])
    path.write_bytes(lines + lines[:30])
    assert [[r.id for r in read_records(path, *stages)] for stages in ([], [1], [10], [0])] == [[0, 1], [0], [1], []]
    path.write_bytes(b"{\n" + lines)
    with pytest.raises(InputError, match="line 1"):
        list(read_records(path))


@pytest.mark.parametrize(("statistic", "needed"), [("p50", 5), ("p90", 29), ("p95", 59), ("p99", 299), ("p99.9", 2995)])
def test_a_percentile_is_met_only_with_enough_requests(statistic, needed):
    short, enough = (summary(map(record, range(n)), slo=[f"ttft.{statistic}<1s"]) for n in (needed - 1, needed))
    assert (short.slo[0].met, short.slo[0].missed, short.slo[0].needed) == (False, False, needed)
    assert f"needs {needed}" in short.warnings[-1].message
    assert (enough.slo[0].met, enough.slo[0].needed) == (True, None)


@pytest.mark.parametrize(
    ("changes", "code", "valid"),
    [
        ({"output_tokens": 50, "gaps_us": [8000] * 49}, "long_replies", True),
        ({"output_tokens": 50}, "impossible_counts", False),
        ({"output_tokens": 2, "asked_output_tokens": 50, "gaps_us": [8000] * 49}, "impossible_counts", False),
        ({"input_tokens": 500}, "doubtful_counts", True),
        ({"input_tokens": 12800}, "impossible_counts", False),
        ({"last_token_s": None, "gaps_us": []}, "buffered_stream", True),
    ],
)
def test_counts_are_held_against_what_was_asked_for_and_what_came(changes, code, valid):
    asked = {"asked_input_tokens": 128, "input_tokens": 128, "asked_output_tokens": 5}
    stage = summary(msgspec.structs.replace(record(k), **asked | changes) for k in range(100))
    assert code in [notice.code for notice in stage.warnings] and stage.valid == valid


@pytest.mark.parametrize(("pause", "valid"), [((50.05, 50.7), False), ((50.75, 50.8), True)])
def test_a_pause_of_the_client_that_shapes_a_percentile_is_invalid(pause, valid):
    client = ClientFacts(0.01, Stats(1, 0, 0, 0, 1, 650), pauses_s=[pause])
    stage = summary((record(k, 0.6 if k == 50 else 0.1) for k in range(30, 80)), client)
    assert stage.valid == valid and (valid or "TTFT p99" in stage.warnings[0].message)


@pytest.mark.parametrize(
    ("cached", "prefix_caching", "warned"),
    [(None, None, True), (None, False, False), (0, None, False), (8, None, True)],
)
def test_repeated_prompts_warn_only_where_a_cache_may_have_served_them(cached, prefix_caching, warned):
    records = [msgspec.structs.replace(record(k), cached_tokens=cached) for k in range(100)]
    config = RunConfig(server={"url": "http://127.0.0.1:1"})
    stage = summarize(StageLoad(1), records, ClientFacts(reused_prompts=50), config, prefix_caching)
    assert [notice.code for notice in stage.warnings] == ["prefix_cache"] * warned


@pytest.mark.parametrize(("limit", "needed"), [("error_rate<1%", 100), ("error_rate<0.1%", 1000), ("errors<20%", 5)])
def test_a_limit_on_a_share_needs_enough_requests(limit, needed):
    [few], [enough] = (summary(map(record, range(count)), slo=[limit]).slo for count in (needed - 1, needed))
    assert (few.met, few.needed, enough.met) == (False, needed, True)


@pytest.mark.parametrize(
    ("asked", "workload", "shown"),
    [
        ((10, 5), {}, True),
        ((10, 200), {}, False),
        ((2000, 5), {}, False),
        ((10, 200), {"ignore_eos": False}, True),
        ((10, 200), {"extra_body": {"stop": ["."]}}, True),
    ],
)
def test_a_server_that_did_a_fraction_of_the_work_does_not_show_the_slo(asked, workload, shown):
    config = RunConfig(server={"url": "http://127.0.0.1:1"}, slo=["latency.p50<9s"], workload=workload)
    lengths = {"asked_input_tokens": asked[0], "asked_output_tokens": asked[1]}
    records = [msgspec.structs.replace(record(k), **lengths) for k in range(10)]
    assert summarize(StageLoad(1), records, ClientFacts(), config).representative == shown


@pytest.fixture
def client_lag_is_ignored():
    """These tests set the client's lag themselves, and need it judged."""
