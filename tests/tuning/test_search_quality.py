"""The tuner on tables that it was not developed on: the given one with its engines exchanged or a precision ruined.

What it hands over is read back from best.yaml, and looked up in the table.
"""

from pathlib import Path
from statistics import fmean

import pytest

from benchmarks.simulator.rig import MODEL_CONFIG
from benchmarks.tuning.__main__ import rotated, share_reached
from benchmarks.tuning.surface import Case, Curve, Key, Row, read_cases
from txi_backend.tuning.run import TuneOptions

SURFACE = Path(__file__).parents[3] / "shared/truth/surface.csv"


@pytest.mark.parametrize("latency_s", [7.9, 4.0])
def test_a_server_of_the_table_keeps_the_limits_up_to_its_goodput_and_no_further(latency_s):
    curve = Curve(100, latency_s, 256, 500, 30, 0.4, 2048)
    kept = [each for each in map(curve.at, range(1, 300)) if each.ttft_ms < 500 and each.tpot_ms < 30]
    assert 256 * max(each.requests_per_s for each in kept) == pytest.approx(100 * 256 / latency_s, rel=0.01)
    assert curve.goodput() == pytest.approx(100 * 256 / latency_s) and len(kept) < 120


@pytest.mark.slow
def test_it_finds_a_best_that_the_roofline_speaks_against():
    """Here a second shard triples the goodput per GPU on one engine, and lower precision only costs."""
    case = Case("odd", "h100", "chat", 1024, 256, 500, 30, MODEL_CONFIG)
    for engine in ("vllm", "sglang", "trtllm"):
        for tp in (1, 2, 4, 8):
            for weights in ("bf16", "fp8", "fp8_static", "fp8_block"):
                for cache in ("bf16", "fp8"):
                    goodput = (9000 if (engine, tp) == ("sglang", 2) else 3000) * 0.7 ** (weights + cache).count("fp8")
                    case.rows[Key(engine, tp, 1, 1, weights, cache)] = Row(goodput, goodput, goodput * tp * 0.03, 8192)
    assert share_reached(case, "txi", 0, TuneOptions("1h", parallel=8)) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.skipif(not SURFACE.exists(), reason="the table is another project's, and is read in place")
@pytest.mark.parametrize(("turns", "damaged", "least"), [(1, (), 0.85), (2, ("kv_cache",), 0.7)])
def test_it_comes_near_the_best_of_a_changed_table(turns, damaged, least):
    """A ruined 8-bit cache costs the first launches, which all have it. docs/tune.md gives the figures."""
    options = TuneOptions("30m", parallel=8)
    shares = [share_reached(rotated(case, turns), "txi", 77, options, damaged) for case in read_cases(SURFACE)]
    assert min(shares) > 0 and fmean(shares) >= least
