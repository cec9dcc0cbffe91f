import json

import msgspec
import numpy as np
import pytest

from tests.support.runs import closed_loop, slowness, write_run
from txi_backend.errors import InputError
from txi_backend.measuring.compare.changes import Difference, compare
from txi_backend.measuring.compare.intervals import (
    Estimate,
    autocorrelation_time,
    judge,
    of_throughput,
    pooled,
    t_quantile,
)
from txi_backend.measuring.compare.series import series
from txi_backend.measuring.compare.sides import with_uncertainty
from txi_backend.measuring.reports.comparison import gate_verdict
from txi_backend.measuring.reports.exports import export
from txi_backend.measuring.reports.foreign import optimum_results, vllm_results
from txi_backend.measuring.store.folder import RECORDS, REPORT, load_report, save_report
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import Stats, WorkloadFacts


def noisy(folder, seed, slowdown=1.0, requests=300, repeats=1, drift=0.0, **settings):
    """`drift` is the spread between whole repeats, which no repeat can see from inside."""
    rng = np.random.default_rng(seed)
    factors = [slowdown * np.exp(drift * rng.normal()) * slowness(rng, requests) for _ in range(repeats)]
    return write_run(folder, [(4, stage) for stage in factors], **settings)


def by_metric(comparison):
    return {change.metric: change for change in comparison.changes}


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baselines")
    return [noisy(folder / str(seed), seed, requests=500) for seed in range(100)]


@pytest.mark.slow
def test_at_most_5_false_alarms_in_100_pairs_over_all_metrics(baselines, tmp_path):
    pairs = [compare(a, noisy(tmp_path / a.name, 1000 + int(a.name), requests=500)) for a in baselines]
    assert sum(comparison.verdict != "inconclusive" for comparison in pairs) <= 5


@pytest.mark.slow
def test_the_5_percent_gate_catches_at_least_90_of_100_slowdowns_of_10_percent(baselines, tmp_path):
    pairs = [compare(a, noisy(tmp_path / a.name, 2000 + int(a.name), 1.1, requests=500)) for a in baselines]
    assert sum(bool(comparison.regressions(0.05)) for comparison in pairs) >= 90


def test_the_simulated_requests_are_far_from_independent():
    rng = np.random.default_rng(0)
    assert autocorrelation_time(slowness(rng, 50_000)) == pytest.approx((1 + 0.8) / (1 - 0.8), rel=0.15)
    assert autocorrelation_time(rng.normal(size=50_000)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("probability", "freedom", "tabled"),
    [(0.975, 1, 12.706), (0.995, 4, 4.604), (0.9995, 10, 4.587), (0.975, 1e9, 1.96)],
)
def test_t_quantiles_match_the_tables(probability, freedom, tabled):
    assert t_quantile(probability, freedom) == pytest.approx(tabled, rel=0.002)


@pytest.mark.slow
def test_repeats_reveal_drift_that_single_runs_mistake_for_a_change(tmp_path):
    def alarms(repeats):
        runs = [noisy(tmp_path / f"{repeats}-{n}", n, requests=100, repeats=repeats, drift=0.25) for n in range(40)]
        return sum(compare(a, b).verdict != "inconclusive" for a, b in zip(runs[::2], runs[1::2], strict=True))

    assert alarms(repeats=5) <= 1
    assert alarms(repeats=1) >= 5


def test_a_change_has_a_direction_an_interval_and_a_gate(tmp_path):
    a, b = noisy(tmp_path / "a", 1, requests=2000), noisy(tmp_path / "b", 2, 1.25, requests=2000, model="acme/big")
    comparison = compare(a, b)
    changes = by_metric(comparison)
    assert comparison.differences == [Difference("server.model", "acme/llm", "acme/big")]
    assert changes["latency_ms.p99"].low < 0.25 < changes["latency_ms.p99"].high
    assert changes["throughput.output_tokens_per_s"].low < -0.2 < changes["throughput.output_tokens_per_s"].high
    assert {change.verdict for change in comparison.changes} == {"worse"}
    assert not comparison.regressions(0.4)
    assert {change.verdict for change in compare(b, a).changes} == {"better"}
    assert not compare(b, a).regressions(0)
    assert json.loads(msgspec.json.encode(comparison))["verdict"] == "worse"


def test_too_few_requests_give_no_interval(tmp_path):
    assert by_metric(compare(noisy(tmp_path / "a", 1), noisy(tmp_path / "b", 2)))["ttft_ms.p99"].low is None
    comparison = compare(noisy(tmp_path / "c", 1, requests=5), noisy(tmp_path / "d", 2, 2, requests=5))
    assert {(change.low, change.verdict) for change in comparison.changes} == {(None, "inconclusive")}


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_steady_server_is_not_blamed_for_one_percent(tmp_path, repeats):
    runs = [write_run(tmp_path / str(factor), [(1, [factor] * 50)] * repeats) for factor in (1, 1.01, 1.03)]
    assert [compare(runs[0], run).verdict for run in runs] == ["inconclusive", "inconclusive", "worse"]


def test_one_stall_is_no_evidence_of_a_worse_tail(tmp_path):
    def p99(name, stalled):
        factors = slowness(np.random.default_rng(1), 500, correlation=0, spread=0.01)
        factors[stalled] += np.linspace(0.5, 0.6, len(stalled))
        return by_metric(compare(a, write_run(tmp_path / name, [(4, factors)])))["latency_ms.p99"].verdict

    a = write_run(tmp_path / "a", [(4, slowness(np.random.default_rng(0), 500, correlation=0, spread=0.01))])
    assert [p99("once", range(200, 212)), p99("often", range(0, 500, 20))] == ["inconclusive", "worse"]


def stalled(seed, requests=70, stalls=(), seconds=1.0):
    """At concurrency 4, a stall delays the four requests that are open. Without one, 70 requests take 3.2 s."""
    factors = slowness(np.random.default_rng(seed), requests, spread=0.02)
    for first in stalls:
        factors[first : first + 4] += seconds / 0.18
    return 4, factors


@pytest.mark.parametrize(
    "stages",
    [
        [stalled(2, stalls=[32])],
        [stalled(2, stalls=[0])],
        [stalled(2, stalls=[64])],
        [stalled(2, stalls=[12, 48], seconds=0.5)],
        [stalled(2, stalls=[32], seconds=10)],
        [stalled(2, stalls=range(20, 40, 4), seconds=0.2)],
        [stalled(2), stalled(3, stalls=[32])],
        [stalled(2), stalled(3, stalls=[32]), stalled(4)],
    ],
    ids=["middle", "start", "end", "twice", "long", "slow spell", "one of two repeats", "one of three repeats"],
)
def test_a_stall_does_not_hide_behind_the_interval_that_it_widens(tmp_path, stages):
    a = write_run(tmp_path / "a", [stalled(10 + repeat) for repeat in range(len(stages))])
    comparison = compare(a, b := write_run(tmp_path / "b", stages))
    assert gate_verdict(comparison, 0.05).headline == "Regression"
    assert any("B stalled" in note for note in comparison.notes)
    assert by_metric(compare(b, a))["throughput.output_tokens_per_s"].verdict == "inconclusive"


@pytest.mark.parametrize(
    ("a", "b"),
    [(stalled(1), stalled(2, stalls=[32], seconds=0.1)), (stalled(1, stalls=[20]), stalled(2, stalls=[12, 48]))],
    ids=["short pause", "both stall"],
)
def test_a_short_pause_or_one_that_the_baseline_shares_is_no_regression(tmp_path, a, b):
    assert compare(write_run(tmp_path / "a", [a]), write_run(tmp_path / "b", [b])).verdict == "inconclusive"


def test_a_pass_names_a_loss_that_it_could_not_tell_from_chance(tmp_path):
    a, b = write_run(tmp_path / "a", [(1, [1, 3, 2] * 4)]), write_run(tmp_path / "b", [(1, [1.2, 3.6, 2.4] * 4)])
    gate = gate_verdict(compare(a, b), 0.05)
    assert (gate.tone, "changed by +20.0%, which may be chance" in gate.detail) == ("warn", True)


def test_a_shorter_run_is_not_taken_for_one_that_stalled():
    long, short = Estimate(100, 0.01**2, 29, size=2000), Estimate(115, 0.1**2, 11, size=20)
    assert judge([long], [short], 0.002, lower_is_better=True, blame_stalls=True).verdict == "inconclusive"


def test_all_stages_at_a_load_are_pooled_by_their_length(tmp_path):
    a = write_run(tmp_path / "a", [(1, [1] * 100)])
    b = write_run(tmp_path / "b", [(1, [1] * 90), (2, [1] * 20), (1, [3] * 10)], slo=["ttft.p50<200ms"])
    changes = by_metric(compare(a, b))
    assert changes["ttft_ms.mean"].b == pytest.approx(120)
    assert changes["throughput.output_tokens_per_s"].change == pytest.approx(1 / 1.2 - 1)
    assert pooled([Estimate(1, 0.03, 11)] * 3).variance == pytest.approx(0.01)


def test_a_percentile_of_repeats_is_that_of_all_their_requests(tmp_path):
    run = write_run(tmp_path, [(1, [1] * 60), (1, [1] * 60), (1, [4] * 60)])
    (median,) = [change for change in compare(run, run).changes if change.metric == "ttft_ms.p50"]
    assert median.a == pytest.approx(100)  # The mean of the three medians is 200.


def test_the_method_is_a_difference_and_a_setting_that_an_older_run_lacks_is_none(tmp_path):
    report = load_report(old := write_run(tmp_path / "old"))
    del report.config["load"]["burst"], report.config["server"]["engine"], report.config["slo"]
    save_report(old, report)
    report = load_report(new := write_run(tmp_path / "new"))
    assert compare(old, new).differences == []
    for stage in report.stages:
        stage.method = "steady"
    save_report(new, report)
    comparison = compare(old, new)
    assert comparison.differences == [Difference("load.method", "burst", "steady")]
    assert any("--burst" in note for note in comparison.notes)
    (tmp_path / "export.json").write_text(json.dumps(next(vllm_results(new, report))))
    assert "load.method" not in [found.setting for found in compare(new, tmp_path / "export.json").differences]


def test_requests_that_were_not_measured_are_in_no_interval_or_export(tmp_path):
    def results():
        return compare(a, b).changes, *vllm_results(b, load_report(b)), *optimum_results(b, load_report(b))

    a, b = noisy(tmp_path / "a", 1), noisy(tmp_path / "b", 2)
    before = results()
    opening = [msgspec.structs.replace(record, measured=False) for record in closed_loop(0, 4, [30] * 8)]
    with (b / RECORDS).open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(opening))
    assert results() == before


def test_throughput_in_a_window_is_as_even_as_the_work_of_all_requests():
    """Eight slots, out of phase, each with requests of 2 s. The measured ones alone would seem to ramp up and down."""
    records = [
        Record(0, 0, sent, sent, sent + 0.1, sent + 2, sent + 2, 8, 9, "length", None, measured=4 <= sent < 10)
        for sent in np.arange(0, 14, 0.25).tolist()
    ]
    name = "throughput.output_tokens_per_s"
    estimate = with_uncertainty({name: 36}, series(records), StageLoad(8), (4, 10))[name]
    assert estimate.variance == pytest.approx(0, abs=1e-12)


def test_the_server_is_not_blamed_for_the_lag_of_the_client(tmp_path):
    def verdict(lag_ms, median_ms):
        report = load_report(b := write_run(tmp_path / f"{lag_ms}-{median_ms}", [(1, [1.06] * 50)]))
        report.stages[0].client.loop_lag_ms = Stats(lag_ms, median_ms, *[lag_ms] * 4)
        save_report(b, report)
        return compare(a, b).verdict

    a = write_run(tmp_path / "a", [(1, [1] * 50)])
    assert [verdict(0.1, 0.1), verdict(10, 10)] == ["worse", "inconclusive"]
    assert verdict(10, 0.1) == "worse"  # Rare long lags cannot have moved a median.


def test_the_gate_says_what_it_could_not_rule_out(tmp_path):
    def gate(name, stages):
        return gate_verdict(compare(*(write_run(tmp_path / f"{name}{side}", stages) for side in "ab")), 0.05)

    assert gate("steady", [(1, [1] * 50)]).tone == "good"
    assert gate("short", [(1, [1] * 3)]).tone == "bad"
    partly, wide = gate("partly", [(1, [1] * 50), (2, [1] * 3)]), gate("wide", [(1, [1, 3, 2] * 4)])
    assert (partly.tone, "Nothing was judged at concurrency 2" in partly.detail) == ("warn", True)
    assert (wide.tone, "too wide" in wide.detail) == ("warn", True)


def test_drawn_seeds_are_no_difference_unless_they_drew_other_lengths(tmp_path):
    def run(seed, drawn, length=32):
        config = {"workload": {"seed": seed}}
        return write_run(tmp_path / str(seed), config=config, seed_drawn=drawn, workload=WorkloadFacts(100, length))

    alike = compare(a := run(1, True), run(2, True))
    assert (alike.differences, [note for note in alike.notes if "--seed" in note]) == ([], [])
    assert compare(run(3, False), run(4, False)).differences == [Difference("workload.seed", 3, 4)]
    assert "32 input tokens in A and 40 in B" in compare(a, run(5, True, 40)).notes[-1]


def test_the_latencies_of_vllms_rust_client_give_intervals(tmp_path):
    seconds = 0.27 * slowness(np.random.default_rng(2), 300)
    result = {"completed": 300, "failed": 0, "max_concurrency": 4, "request_rate": "inf", "request_throughput": 15}
    result |= {"input_sequence_throughput": 60, "mean_e2el_ms": 1000 * seconds.mean(), "latencies": list(seconds)}
    (tmp_path / "b.json").write_text(json.dumps(result | {"queue_times": list(seconds.cumsum() / 4)}))
    changes = by_metric(compare(noisy(tmp_path / "a", 1, job="embed"), tmp_path / "b.json"))
    assert (changes["latency_ms.mean"].verdict, changes["throughput.inputs_per_s"].b) == ("worse", 60)


def test_a_run_is_not_taken_for_an_export_that_lies_in_it(tmp_path):
    (noisy(tmp_path, 1) / "benchmark_report.json").write_text(export("optimum", [tmp_path]))
    assert "tpot_ms.mean" in by_metric(compare(tmp_path, tmp_path))


def test_throughput_at_a_rate_is_no_surer_than_the_count_of_its_arrivals():
    sent = np.linspace(0, 100, 100)
    paced, looped = (of_throughput(1, sent, sent + 1, np.ones(100), scheduled) for scheduled in (True, False))
    assert looped.variance < paced.variance == 1 / 100


def test_more_failures_are_worse(tmp_path):
    b = noisy(tmp_path / "b", 2, fail_every=5, load={"max_error_rate": 0.5})
    change = by_metric(compare(noisy(tmp_path / "a", 1), b))["success_rate"]
    assert (change.change, change.verdict) == (pytest.approx(-0.2), "worse")


@pytest.mark.parametrize("fault", [{"fail_every": 2}, {"stages": [(1, [1] * 20)], "complete": False}])
def test_a_spoiled_or_unfinished_candidate_never_passes_the_gate(tmp_path, fault):
    comparison = compare(write_run(tmp_path / "a"), write_run(tmp_path / "b", **fault))
    assert {change.metric for change in comparison.regressions(1)} == {"valid"}


def test_runs_without_records_are_compared_without_intervals(tmp_path):
    copy = (write_run(tmp_path / "b") / REPORT).rename(tmp_path / "baseline.json")
    comparison = compare(write_run(tmp_path / "a") / REPORT, copy)
    assert {(change.change, change.low) for change in comparison.changes} == {(0, None)}
    assert "has no records" in comparison.notes[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": [(2, [1] * 9), (3, [1] * 9)]}, "no load is in both.*concurrency 8; B: concurrency 2"),
        ({"job": "embed"}, "only one of .* generates text"),
        ({"stages": [], "error": "no such image"}, r"measured nothing \(no such image\)"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        compare(write_run(tmp_path / "a"), write_run(tmp_path / "b", **settings))
    with pytest.raises(InputError, match="holds 2 runs"):
        compare(tmp_path, tmp_path / "a")


def vllm_result(seed, slowdown=1.0, detailed=False):
    factors = slowdown * slowness(np.random.default_rng(seed), 400)
    result = {"model_id": "acme/llm", "request_rate": "inf", "max_concurrency": 4, "num_prompts": 400, "completed": 400}
    result |= {"request_throughput": 22 / factors.mean(), "output_throughput": 200 / factors.mean()}
    result |= {"mean_ttft_ms": 100 * factors.mean(), "mean_tpot_ms": 10 * factors.mean(), "request_goodput:": None}
    if detailed:
        result |= {"ttfts": list(0.1 * factors), "itls": [[0.01 * factor] * 8 for factor in factors]}
        result |= {"output_lens": [9] * 400, "errors": [""] * 400}
    return json.dumps(result)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (vllm_result(2, 1.3), "inconclusive"),
        (vllm_result(2, 1.3, detailed=True), "worse"),
        ("\n".join(vllm_result(seed, 1.3) for seed in range(4)), "worse"),
    ],
    ids=["summary", "detailed", "appended"],
)
def test_vllm_results_are_judged_where_they_show_their_spread(tmp_path, text, verdict):
    (tmp_path / "b.json").write_text(text)
    comparison = compare(noisy(tmp_path / "a", 1), tmp_path / "b.json")
    change = by_metric(comparison)["tpot_ms.mean"]
    assert (change.change, change.verdict) == (pytest.approx(0.3, abs=0.06), verdict)
    assert any("only a role" in note for note in comparison.notes)
    assert comparison.differences[0] == Difference("tool", "txi", "vllm bench serve")


def test_optimum_is_judged_only_where_definitions_agree(tmp_path):
    factors = 2 * slowness(np.random.default_rng(2), 300)
    report = {
        "load": {"latency": None},
        "generate": {"latency": {"unit": "s", "values": list(0.18 * factors)}},
        "prefill": {"latency": {"unit": "s", "values": list(0.1 * factors)}},
        "decode": {"latency": None, "throughput": {"unit": "tokens/s", "value": 70.0}},
    }
    (tmp_path / "benchmark_report.json").write_text(json.dumps(report, indent=4))
    a = noisy(tmp_path / "a", 1)
    comparison = compare(a, tmp_path)
    changes = by_metric(comparison)
    assert (changes["latency_ms.mean"].verdict, changes["ttft_ms.mean"].verdict) == ("worse", "inconclusive")
    assert changes["throughput.output_tokens_per_s"].b == 70
    assert all(any(words in note for note in comparison.notes) for words in ("does not stream", "not state its load"))
    (tmp_path / "benchmark_config.json").write_text('{"scenario": {"input_shapes": {"batch_size": 4}}}', "utf-16")
    assert not any("not state its load" in note for note in compare(a, tmp_path).notes)


@pytest.mark.parametrize("job", ["generate", "embed"])
@pytest.mark.parametrize("format", ["vllm", "optimum"])
def test_an_export_reads_back_with_the_same_latencies(tmp_path, format, job):
    run = noisy(tmp_path / "a", 1, job=job)
    (tmp_path / "b.json").write_text(export(format, [run]))
    changes = [change.change for change in compare(run, tmp_path / "b.json").changes if "_ms" in change.metric]
    assert len(changes) >= 3
    assert changes == pytest.approx([0] * len(changes), abs=0.005)


@pytest.mark.parametrize(
    "content",
    [b"", b"[1]", b"3", b'{"a": 1}', b'{"completed": 3, "req', b"\xff", b'{"forward": 3}', b'{"report": null}'],
)
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "b.json").write_bytes(content)
    with pytest.raises(InputError, match=r"b\.json .*give a txi run"):
        compare(tmp_path / "b.json", tmp_path / "b.json")
