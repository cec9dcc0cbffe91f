import random
import re
from pathlib import Path

import msgspec
import numpy
import pytest

from txi_backend.config.run import RunConfig
from txi_backend.errors import InputError
from txi_backend.measuring import audit
from txi_backend.measuring.distributions import Gaps, Values
from txi_backend.measuring.metrics import read_records, summarize, workload_facts
from txi_backend.measuring.records import Record, StageLoad
from txi_backend.measuring.results import ClientFacts, Stats, WorkloadFacts


def record(k, ttft=0.1, error=None, stage=0):
    return Record(stage, k, k, k, k + ttft, k + ttft + 0.4, k + 1, 10, 5, "length", error, gaps_us=[100_000] * 4)


def summary(records, client=None, slo=()):
    config = RunConfig(server={"url": "http://127.0.0.1:1"}, slo=list(slo))
    return summarize(StageLoad(1), records, client or ClientFacts(), config)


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
    assert [(check.value, check.met) for check in stage.slo] == [(100, True), (500, False), (100, True), (0, True)]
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
    assert [[r.id for r in read_records(path, stage)] for stage in (None, 1, 10, 0)] == [[0, 1], [0], [1], []]
    path.write_bytes(b"{\n" + lines)
    with pytest.raises(InputError, match="line 1"):
        list(read_records(path))


def test_every_warning_code_is_documented():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    codes = {*re.findall(r'Notice\(\s*"(\w+)"', Path(audit.__file__).read_text()), *audit.INVALIDATING}
    assert len(codes) > 10 and [code for code in codes if f"`{code}`" not in page] == []
