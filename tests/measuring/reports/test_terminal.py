import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from tests.support.runs import HOSTILE, write_matrix, write_run
from txi_backend.config.run import RunConfig
from txi_backend.core.display import number, printable
from txi_backend.core.types import Notice
from txi_backend.measuring.compare.changes import compare
from txi_backend.measuring.compare.ranking import conclusion, rank
from txi_backend.measuring.figures.resources import resources
from txi_backend.measuring.reports.comparison import print_comparison
from txi_backend.measuring.reports.exports import export
from txi_backend.measuring.reports.terminal import print_ranking, print_report
from txi_backend.measuring.store.folder import load_report
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import ClientFacts, Report, Startup, WorkloadFacts
from txi_backend.measuring.summary import summarize


def shown(show, value, width=80):
    console = Console(file=io.StringIO(), width=width)
    show(value, console)
    return console.file.getvalue()


def rows(text, first):
    return [line.split() for line in text.splitlines() if line.split()[:1] == [first]]


def test_the_kv_caches_peak_use_is_shown_beside_peak_gpu_memory(tmp_path):
    report = load_report(write_run(tmp_path))
    gpus = [{"id": "0", "memory_bytes": 130 * 2**30}]
    samples = [Sample(0, at, gpus, engine={"kv_cache_use": use}) for at, use in enumerate([0.01, 0.125, None, 0.0])]
    stage = replace(report.stages[0], resources=resources(samples, report.stages[0], None))
    assert ["c=1", "130.0", "GiB", "12.5%"] in rows(shown(print_report, replace(report, stages=[stage])), "c=1")


def test_a_generation_run_shows_figures_slo_goodput_and_cost(tmp_path):
    report = load_report(write_run(tmp_path, slo=["ttft.p99<150ms"], load={"price_per_hour": 1.8}))
    text = shown(print_report, report)
    assert rows(text, "c=1")[:4] == [
        ["c=1", "3.60", "20", "0", "5.56", "178", "50.0"],
        ["c=1", "100", "100", "10.0", "10.0", "10.0", "10.0", "180", "180"],
        ["c=1", "100", "ms", "5.56", "unproven"],
        [
            "c=1",
            "16.0",
            "GiB",
            "2.0",
            "GiB",
            f"{report.stages[0].resources.joules_per_token:.2f}",
            "$10.0",
            "server's",
            "CPU",
        ],
    ]
    assert rows(text, "c=8")[2] == ["c=8", "200", "ms", "0", "missed"]
    assert "SLO missed at some loads. ttft.p99<150ms does not hold at concurrency 8." in text


def test_an_embedding_run_has_no_token_latencies(tmp_path):
    text = shown(print_report, load_report(write_run(tmp_path, job="embed")))
    assert rows(text, "c=1")[0] == ["c=1", "3.60", "20", "0", "5.56", "22.2", "711"]
    assert "TTFT" not in text


def test_what_is_undefined_is_a_dash(tmp_path):
    text = shown(print_report, load_report(write_run(tmp_path, fail_every=1)))
    assert rows(text, "c=1")[1] == ["c=1", "invalid", *"--------"]
    assert "Errors at c=8: 80 overloaded" in text


def test_large_figures_stay_whole_at_80_columns(tmp_path):
    report = load_report(write_run(tmp_path, [(1024, [1000] * 4)] * 2))
    assert ["c=1024", "#2", *["100,000"] * 2, *["10,000"] * 4, *["180,000"] * 2] in rows(
        shown(print_report, report), "c=1024"
    )


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"capacity": StageLoad(8), "slo": ["ttft.p50<1s"]}, "Capacity: concurrency 8."),
        ({"slo": ["ttft.p50<1s"]}, "SLO met."),
        ({"complete": False}, "Incomplete."),
        ({"stages": [], "error": "no such image"}, "Failed. no such image"),
        ({}, "Valid. 100 of 100 requests succeeded."),
    ],
)
def test_the_verdict_comes_last(tmp_path, fields, line):
    assert shown(print_report, load_report(write_run(tmp_path, **fields))).splitlines()[-1].startswith(line)


def test_a_short_run_within_its_limits_does_not_pass_and_says_what_it_would_take(tmp_path):
    report = load_report(write_run(tmp_path, [(1, [1] * 3)], slo=["ttft.p99<1s"]))
    text = " ".join(shown(print_report, report).split())
    assert (report.slo_met, report.passed) == (None, False)
    assert "SLO unproven." in text and "299 requests" in text and "SLO met" not in text


def test_a_kind_of_warning_is_said_once(tmp_path):
    text = shown(print_report, load_report(write_run(tmp_path)), width=200)
    (line,) = [line for line in text.splitlines() if "too few" in line]
    assert line.startswith("warning: c=1: 20 requests")
    assert line.endswith("(Likewise at c=8.)")


def test_m10_a_rate_shows_latency_from_the_due_time_too():
    records = [Record(0, n, n / 10, n / 2, None, None, (n + 1) / 2, 8, None, None, None) for n in range(8)]
    stage = summarize(StageLoad(1, 10), records, ClientFacts(), RunConfig(server={"model": "m"}))
    _, from_send, from_due = rows(shown(print_report, Report(stages=[stage])), "10/s")
    assert (from_send[-1], from_due[-1]) == ("500", f"{stage.latency_from_due_ms.p99:,.0f}")


def test_hostile_text_stays_text(tmp_path):
    bad = write_run(tmp_path / "a", model=HOSTILE, warnings=[Notice("x", HOSTILE)])
    reports = [load_report(bad), load_report(write_run(tmp_path / "b", [], error=HOSTILE))]
    comparison = compare(bad, write_run(tmp_path / "c"))
    for show, value in (print_report, reports[0]), (print_ranking, reports), (print_comparison, comparison):
        text = shown(show, value, width=400)
        assert "[red]b[/] [c](x) \\x1b[2J" in text
        assert "\x1b" not in text


def test_printable_spells_out_controls_and_masks_secrets():
    assert printable(f"é\tb\r\n\x9b\r\u202e\udc80 hf_{'a' * 30}") == "é\tb\n\\x9b\\r\\u202e\\udc80 ***"


def test_the_ranking_names_the_best_within_the_slo_and_lists_failures(tmp_path):
    text = shown(print_ranking, [load_report(folder) for folder in write_matrix(tmp_path)])
    assert [rows(text, place)[0][1:3] for place in "12-"] == [
        ["quantize=fp8", "8"],
        ["quantize=none", "8"],
        ["quantize=awq", "32"],
    ]
    assert "quantize=gptq is not ranked: tgi exited with code 1: CUDA out of memory" in text
    assert "Best within the SLO: quantize=fp8, which holds 8 concurrent requests" in text


def test_an_invalid_stage_is_never_ranked(tmp_path):
    spoiled = load_report(write_run(tmp_path / "a", [(8, [0.1] * 80)], model="fast", fail_every=2))
    partly = load_report(write_run(tmp_path / "b", model="partly"))
    partly.valid = partly.stages[1].valid = False
    ranking = rank([spoiled, partly])
    assert [(entry.label, entry.stages[0].load) for entry in ranking.groups[0].entries] == [("partly", StageLoad(1))]
    assert [label for label, _ in ranking.unranked] == ["fast"]


def test_repeats_are_pooled_and_must_all_meet_the_slo(tmp_path):
    stages = [(1, [1] * 10), (1, [0.5] * 10), (8, [1] * 80), (8, [2] * 80)]
    best = rank([load_report(write_run(tmp_path, stages, slo=["ttft.p99<150ms"]))]).groups[0].best
    assert best.pace == pytest.approx(20 * 9 / (1.8 + 0.9))


def test_no_variant_is_best_when_all_miss_the_slo(tmp_path):
    reports = [load_report(write_run(tmp_path / name, slo=["ttft.p99<1ms"])) for name in "ab"]
    assert "No variant met the SLO" in shown(print_ranking, reports)


def test_jobs_are_ranked_apart_and_unlike_workloads_are_pointed_out(tmp_path):
    reports = [load_report(write_run(tmp_path / str(i), job=job)) for i, job in enumerate(["embed", "generate"] * 2)]
    reports[3].config["workload"]["output_tokens"] = 512
    ranking = rank(reports)
    assert [(group.unit, len(group.entries)) for group in ranking.groups] == [("inputs/s", 2), ("output tokens/s", 2)]
    assert "different jobs" in ranking.notes[0]
    assert "output_tokens" in ranking.notes[1]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([[(1, [1])], [(1, [4.775])]], "may be noise"),
        ([[(1, [1] * 50)], [(1, [1.01] * 50)]], "may be noise"),
        ([[(1, [1, 3] * 5)], [(1, [1.2, 3.6] * 5)]], "may be noise"),
        ([[(1, [0.7] * 50), (1, [1.3] * 50)], [(1, [1.1] * 50)]], "may be noise"),
        ([[(1, [1, 3] * 500)], [(1, [1.2, 3.6] * 500)]], "20% ahead of the next"),
    ],
    ids=["one request", "one percent", "scattered", "repeats disagree", "clear"],
)
def test_a_lead_is_claimed_only_beyond_noise(tmp_path, stages, words):
    reports = [load_report(write_run(tmp_path / str(index), own)) for index, own in enumerate(stages)]
    text = shown(print_ranking, reports, width=200)
    assert words in text
    assert ("ahead" in text) == ("ahead" in words)


@pytest.mark.parametrize(("repeats", "words"), [(1, "may be noise"), (3, "20% ahead of the next")])
def test_runs_without_records_show_a_lead_by_their_repeats(tmp_path, repeats, words):
    runs = [write_run(tmp_path / str(factor), [(1, [factor] * 50)] * repeats) for factor in (1, 1.2)]
    assert words in shown(print_ranking, [replace(load_report(run), folder=None) for run in runs], width=400)


def test_the_ranking_reads_the_records_of_runs_that_were_moved(tmp_path):
    runs = [write_run(tmp_path / "a", [(1, [factor] * 50)]).rename(tmp_path / str(factor)) for factor in (1, 1.2)]
    assert "20% ahead" in conclusion(rank([load_report(run) for run in runs], runs).groups[0]).detail


def test_equal_set_ups_are_claimed_only_between_runs_of_txi(tmp_path):
    run, theirs = write_run(tmp_path / "a"), tmp_path / "vllm.json"
    theirs.write_text(export("vllm", [run]))
    assert "The set-ups are the same." in shown(print_comparison, compare(run, run))
    assert "No recorded setting differs." in shown(print_comparison, compare(theirs, theirs))


def test_unlike_gpus_are_pointed_out(tmp_path):
    reports = [load_report(write_run(tmp_path / name)) for name in "ab"]
    reports[0].server.devices, reports[1].server.devices = [{"name": "H100"}], [{"name": "H100"}] * 2
    assert "different GPUs" in rank(reports).notes[0]


def test_small_figures_and_counts_read_naturally(tmp_path):
    fields = {"startup_s": Startup(0.000416, None, 0.0127, 12.0), "workload": WorkloadFacts(1, 16.0, 16, 7.5, 9)}
    text = shown(print_report, load_report(write_run(tmp_path, [(1, [1])], variant={"server.dtype": "x"}, **fields)))
    assert text.split()[0] == "dtype=x"
    assert "Start-up: start 0.01 s, ready 12.00 s" in text
    assert "input 16, output 7.50 on average (max 9)" in text
    assert "1 requests" not in text
    assert number(6.67e-05) == "0.0000667"


def test_a_miss_names_only_the_limit_that_broke(tmp_path):
    text = shown(print_report, load_report(write_run(tmp_path, slo=["error_rate<1%", "ttft.p99<150ms"])), width=200)
    assert text.splitlines()[-1] == "SLO missed at some loads. ttft.p99<150ms does not hold at concurrency 8."
