"""A matrix's winner did the same work as the other variants, and its answers were checked if they may differ."""

import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from tests.support.runs import closed_loop, write_matrix, write_run
from txi_backend import load_report
from txi_backend.config.run import RunConfig
from txi_backend.measuring.compare.ranking import conclusion, rank
from txi_backend.measuring.reports.decision import decide
from txi_backend.measuring.reports.terminal import print_ranking
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import ClientFacts, Report, ServerFacts
from txi_backend.measuring.store.verification import Verification
from txi_backend.measuring.summary import judge, summarize


def run(name, slowness=1, every=1, *, job="generate", workload=None, slo=(), all_records=None, **changed):
    """A run of 400 requests that were read and answered in full, but for `changed` in one of `every`."""
    config = RunConfig(server={"model": "acme/llm"}, workload=workload or {}, slo=list(slo))
    asked = {"asked_input_tokens": 32, "asked_output_tokens": 9} if job == "generate" else {"asked_input_tokens": 128}
    records = [replace(each, **asked | (all_records or {})) for each in closed_loop(0, 4, [slowness] * 400, job)]
    records = [replace(each, **changed) if place % every == 0 else each for place, each in enumerate(records)]
    variant = name if isinstance(name, dict) else {"name": name}
    report = Report(config=config.model_dump(mode="json"), server=ServerFacts(job=job), complete=True, variant=variant)
    report.stages = [summarize(StageLoad(4), records, ClientFacts(), config)]
    judge(report, config)
    return report


def winner(*reports):
    best = rank(reports).groups[0].best
    return best and best.label


@pytest.mark.parametrize("first", [True, False], ids=["as the first variant", "as a later one"])
@pytest.mark.parametrize(
    ("both", "fault", "words"),
    [
        ({}, {"input_tokens": 12}, "cut inputs"),
        ({}, {"input_tokens": 12, "every": 50}, "cut inputs"),
        ({"job": "embed"}, {"input_tokens": 64}, "cut inputs"),
        ({"all_records": {"input_tokens": 24}}, {"input_tokens": 12}, "cut inputs further"),
        ({"all_records": {"asked_input_tokens": None}}, {"input_tokens": 12}, "cut inputs"),
        ({}, {"output_tokens": 6, "finish_reason": "stop"}, "shortened replies"),
        ({}, {"output_tokens": 5, "every": 10}, "shortened replies"),
        ({}, {"error": "server_error", "every": 150}, "failed 3 of 400"),
    ],
)
def test_a_variant_that_did_less_is_not_ranked(both, fault, words, first):
    sound, quick = run("sound", **both), run("quick", 0.3, **both, **fault)
    ranking = rank([quick, sound] if first else [sound, quick])
    if first and "failed" in words:  # Another variant's 400 requests may have missed three bad rows by chance.
        assert ranking.groups[0].best.label == "quick"
    else:
        assert ranking.groups[0].best.label == "sound" and words in dict(ranking.unranked)["quick"]


@pytest.mark.parametrize(
    "shared",
    [{"input_tokens": 12}, {"output_tokens": 6}, {"error": "invalid_request", "every": 150}],
    ids=["the model's context", "replies that end", "bad rows"],
)
def test_a_shortfall_that_all_variants_share_rules_out_none(shared):
    assert winner(run("slow", **shared), run("quick", 0.3, **shared)) == "quick"


def test_replies_that_end_by_themselves_are_held_to_the_first_variant():
    free = {"workload": {"ignore_eos": False}, "all_records": {"asked_output_tokens": 13}}
    assert winner(run("first", **free), run("terse", 0.1, output_tokens=5, **free)) == "first"
    assert winner(run("first", 0.3, **free), run("runs on", output_tokens=13, **free)) == "first"


def test_failures_that_the_slo_allows_do_not_count():
    allowed = {"slo": ["error_rate<2%"]}
    assert winner(run("sound", **allowed), run("quick", 0.3, 150, error="server_error", **allowed)) == "quick"


@pytest.mark.parametrize(
    "key", ["model", "quantize", "dtype", "kv_cache_dtype", "revision", "engine_args.cache_type_k", "environment"]
)
def test_other_answers_win_only_once_checked(key):
    plain, other = run({f"server.{key}": "acme/llm" if key == "model" else None}), run({f"server.{key}": "x"}, 0.3)
    [choice] = decide([plain, other], rank([plain, other])).choices
    assert winner(plain, other) is None and not choice.commands
    assert choice.verdict.headline.startswith("Fastest, but not checked") and "--verify" in choice.verdict.detail
    other.verification = Verification("close")
    assert winner(plain, other)


def test_the_model_as_it_is_wins_without_a_check_and_a_failed_rival_is_no_check():
    assert winner(run({"server.quantize": "fp8"}), run({"server.quantize": None}, 0.3)) == "default"
    assert winner(run({"server.num_shard": 1}), run({"server.num_shard": 2}, 0.3)) == "num_shard=2"
    crashed = replace(run({"server.quantize": None}), error="out of memory", complete=False)
    assert winner(crashed, run({"server.quantize": "fp8"})) is None


def test_a_variant_that_a_resume_left_unchecked_is_not_ranked():
    first = replace(run("first"), verification=Verification("same", is_reference=True))
    assert winner(first, run("later", 0.3)) == "first"


@pytest.mark.parametrize(("missed", "is_range"), [(16, True), (9, False)])
def test_a_wide_step_to_the_first_miss_is_stated_as_a_range(tmp_path, missed, is_range):
    report = load_report(write_run(tmp_path, [(8, [1] * 80), (missed, [3] * 80)], slo=["ttft.p50<200ms"]))
    report.server.context_tokens = 8192
    detail = conclusion(rank([report]).groups[0]).detail
    assert ("between concurrency 8 and concurrency 16" in detail) == is_range and "up to 8,192 tokens" in detail


def test_no_width_of_the_terminal_cuts_a_figure(tmp_path):
    reports = [load_report(folder) for folder in write_matrix(tmp_path)]
    for report in reports:
        report.variant = report.variant | {"name": f"a rather long name for {report.variant['server.quantize']}"}
        report.server.gpus = 2

    def figures(width):
        print_ranking(reports, console := Console(file=io.StringIO(), width=width))
        table = console.file.getvalue().partition("warning:")[0]
        return sorted(word for word in table.split() if word[0] == "$" or (word[0].isdigit() and len(word) > 1))

    whole = figures(300)
    assert sum(word[0] == "$" for word in whole) == 3
    assert all(figures(width) == whole for width in (50, 80, 100, 110, 120))
