"""What a benchmark must show before it passes: its mix of turns, enough requests, and a warm server."""

import json
import random

import numpy as np
import pytest

from tests.support.runs import write_run
from tests.support.scripted import Scripted
from txi_backend import benchmark, benchmark_matrix
from txi_backend.config.run import RunConfig
from txi_backend.measuring.figures import distributions
from txi_backend.measuring.figures.distributions import Gaps, Values
from txi_backend.measuring.load.schedule import Phase, Progress
from txi_backend.measuring.load.stages import StopRule, is_warm, stage_length
from txi_backend.measuring.rebuild import rebuild
from txi_backend.measuring.store.folder import load_report
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import ClientFacts, slo_verdict
from txi_backend.measuring.summary import pool, summarize
from txi_backend.measuring.wording import verdict

TALKS = RunConfig(server={"model": "m"}, slo="latency.p50<1s", load={"users": 8})
EIGHT = [1 / 8] * 8


def turns_of(counts):
    turns = [turn for turn, count in enumerate(counts, 1) for _ in range(count)]
    return [Record(0, k, k, k, None, None, k + 0.5, 8, 2, None, None, turn=turn) for k, turn in enumerate(turns)]


def stage_of(counts, shares):
    return summarize(StageLoad(users=8), turns_of(counts), ClientFacts(turn_shares=shares), TALKS)


@pytest.mark.parametrize(
    ("counts", "shares", "met"),
    [
        ([100], EIGHT, None),
        ([5], EIGHT, None),
        ([20] * 7, EIGHT, None),
        ([0] + [20] * 7, EIGHT, None),
        ([100, 4, 2], [0.7, 0.2, 0.1], None),
        ([15, 12, 13, 9, 14, 11, 16, 10], EIGHT, True),
        ([8, 3], [0.6, 0.3, 0.05, 0.03, 0.02], True),
        ([100], [1.0], True),
    ],
)
def test_a_window_without_the_mix_of_turns_gets_no_verdict(counts, shares, met):
    assert slo_verdict([stage_of(counts, shares)]) is met


def test_stages_that_have_the_mix_only_together_are_judged_together():
    halves = [10] * 4, [0] * 4 + [10] * 4
    stages = [stage_of(counts, EIGHT) for counts in halves]
    assert slo_verdict(stages) is None
    assert slo_verdict([pool(stages, [record for counts in halves for record in turns_of(counts)], TALKS)])


def test_a_count_that_reaches_only_the_first_turns_of_a_file_does_not_pass(tmp_path):
    dataset = tmp_path / "chats.jsonl"
    dataset.write_text("".join(json.dumps({"turns": [f"a{k}", "b", "c"]}) + "\n" for k in range(9)))
    with Scripted(api="openai") as server:
        report = benchmark(server.url, dataset=dataset, users=6, requests=6, output_tokens=2, warmup=0)
    assert report.stages[0].client.turn_shares == pytest.approx([1 / 3] * 3, abs=0.001)
    assert report.valid and not report.passed and "Turns 2 and later are 67%" in verdict(report).detail


def test_the_opening_waits_for_users_who_think_for_long():
    rule = StopRule(stage_length(TALKS.load, StageLoad(users=8), None), TALKS.load, 8, think_s=200)
    assert [rule.phase(Progress(), at_s) for at_s in (600, 1000)] == [Phase.OPENING, Phase.MEASURING]


def test_the_saved_report_says_whether_it_passed(tmp_path):
    for name, count in ("few", 5), ("enough", 299):
        folder = write_run(tmp_path / name, [(1, [1] * count)], slo=["ttft.p99<1s"])
        assert json.loads((folder / "report.json").read_text())["passed"] is (name == "enough")


@pytest.mark.parametrize(
    ("slow", "sent"), [((), 12), ((0,), 13), ((2, 3, 5, 6, 8, 9), 22), (range(11), 23), (range(0, 999, 5), 60)]
)
def test_a_warm_up_lasts_until_the_server_is_warm_within_a_limit(slow, sent):
    paces_s = [0.25 if number in slow else 0.025 for number in range(99)]
    assert next(count for count in range(1, 99) if is_warm(paces_s[:count])) == sent


def test_a_resume_keeps_the_seed_that_was_drawn(tmp_path):
    with Scripted(api="tei") as server:
        config = {"server": {"url": server.url}, "workload": {"input_tokens": 4}, "load": {"requests": 2}}
        [first] = benchmark_matrix(config, out=tmp_path)
        saved = (tmp_path / "config.yaml").read_text()
        for stages in 1, 2:
            cut = first.to_dict() | {"complete": False, "stages": first.to_dict()["stages"][:stages]}
            (tmp_path / "report.json").write_text(json.dumps(cut))
            [resumed] = benchmark_matrix(config, out=tmp_path, resume=True)
            assert resumed.complete and resumed.seed_drawn and resumed.config == first.config
            assert (tmp_path / "config.yaml").read_text() == saved


def test_many_values_give_the_same_statistics_as_few(monkeypatch):
    monkeypatch.setattr(distributions, "_MANY", 100)
    rng = random.Random(1)
    streams = [[int(rng.lognormvariate(10, 2)) for _ in range(40)] for _ in range(10)]
    gaps, everything = Gaps(), np.array(streams) / 1000
    assert [gaps.add([stream]) for stream in streams] == list(map(max, streams))
    for values in gaps, Values(everything.flat):
        assert values.statistic("mean") == pytest.approx(everything.mean())
        assert values.statistic("p99") == pytest.approx(np.percentile(everything, 99))


def test_a_rebuild_shows_its_progress(tmp_path):
    shown, folder = [], write_run(tmp_path, [(8, [1] * 600)])
    assert rebuild(folder, lambda _, done, total: shown.append((done, total))) == load_report(folder)
    assert len(shown) > 1 and shown[-1] == (600, 600)
