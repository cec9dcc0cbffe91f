import csv
import json

import msgspec
import numpy as np
import pytest

from tests.support import txi
from tests.support.runs import HOSTILE, write_nights, write_run
from tests.support.scripted import Scripted
from txi_backend.measuring.compare.change_points import find_moves, is_steady
from txi_backend.measuring.compare.history import read_history
from txi_backend.measuring.reports.over_time import history_markdown
from txi_backend.measuring.store.folder import load_report, save_report
from txi_backend.measuring.store.records import StageLoad


def noisy(seed, count=20, noise=0.02):
    return np.exp(np.random.default_rng(seed).normal(0, noise, count))


def moved(folder):
    return [run.label for trend in read_history([folder]).trends for run in trend.runs if run.moved]


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
@pytest.mark.parametrize("count", [5, 12, 40])
@pytest.mark.slow
def test_100_flat_series_raise_at_most_5_alarms(count, noise):
    assert sum(bool(find_moves(noisy(seed, count, noise))) for seed in range(100)) <= 5


def test_a_step_of_10_percent_is_marked_at_its_run():
    found = [find_moves(noisy(seed) * np.where(np.arange(20) >= 12, 1.1, 1)) for seed in range(100)]
    assert sum([move.at for move in moves] == [12] for moves in found) >= 90


def test_one_bad_night_is_no_move_and_a_drift_is_one():
    assert find_moves(noisy(1) * np.where(np.arange(20) == 7, 1.5, 1)) == []
    assert [move.gradual for move in find_moves(noisy(1, noise=0.005) * np.linspace(1, 1.3, 20))] == [True]


def test_the_move_is_told_with_what_changed_in_every_format(tmp_path):
    write_nights(tmp_path)
    assert moved(tmp_path) == ["night 7"]
    text = " ".join(txi("history", tmp_path).stdout.split())
    assert "Worse from night 7" in text and "server.version from 3.3.6 to 3.3.7" in text and "label" not in text
    assert "Worse from night 7" in txi("history", tmp_path, "--format", "markdown").stdout
    rows = list(csv.DictReader(txi("history", tmp_path, "--format", "csv").stdout.splitlines()))
    assert [row["label"] for row in rows] == [f"night {night}" for night in range(1, 11)]
    assert [bool(row["moved"]) for row in rows] == [bool(row["changed"]) for row in rows] == [n == 6 for n in range(10)]
    shift = json.loads(txi("history", tmp_path, "--json").stdout)["trends"][0]["runs"][6]["moved"][0]
    assert shift["worse"] and shift["after"] / shift["before"] == pytest.approx(1 / 1.1, abs=0.02)


def test_set_ups_and_loads_are_kept_apart_and_nothing_is_lost(tmp_path):
    write_nights(tmp_path, step=1)
    write_run(tmp_path / "other", model="acme/other")
    write_run(tmp_path / "failed", [], complete=False, valid=False, error="boom", started_at="2027-01-01T00:00:00")
    (write_run(tmp_path / "torn") / "report.json").write_text("{")
    history = read_history([tmp_path])
    sizes = {(trend.name, trend.load.concurrency): len(trend.runs) for trend in history.trends}
    assert sizes == {("acme/llm", 4): 11, ("acme/other", 1): 1, ("acme/other", 8): 1}
    assert moved(tmp_path) == [] and "cut short" in history.notes[0]
    text = txi("history", tmp_path).stdout
    assert all(words in text for words in ("Nothing moved", "Too few runs", "The newest run has no figures"))


def test_searches_are_followed_at_their_capacity(tmp_path):
    for night, capacity in enumerate([64] * 5 + [48] * 4):
        search = {"slo": ["ttft.p50<1s"], "load": {"search": True}, "capacity": StageLoad(capacity), "slo_met": True}
        write_run(tmp_path / str(night), [(capacity, [1] * 200)], label=str(night), **search)
    [trend] = read_history([tmp_path]).trends
    assert trend.load is None and trend.runs[5].moved[0].figure == "capacity" and moved(tmp_path) == ["5"]


def test_a_named_variant_keeps_its_history_when_its_settings_change(tmp_path):
    for night in range(6):
        variant = {"name": "prod", "server.max_batch_size": 8 if night < 4 else 4}
        stages = [(4, [1 if night < 4 else 1.5] * 20)]
        write_run(tmp_path / str(night) / "01", stages, variant=variant, label=str(night), slo=["ttft.p75<1s"])
    [trend] = read_history([tmp_path]).trends
    assert moved(tmp_path) == ["4"] and trend.runs[4].figures["ttft_ms.p75"] == pytest.approx(150)


def test_users_text_stays_text(tmp_path):
    for folder in write_nights(tmp_path):
        save_report(folder, msgspec.structs.replace(load_report(folder), label=HOSTILE))
    text, markdown, table = (txi("history", tmp_path, "--format", form).stdout for form in ("text", "markdown", "csv"))
    assert "\x1b" not in text + markdown + table and "<img" not in markdown
    assert next(csv.DictReader(table.splitlines()))["label"].startswith("'=")


def test_a_label_marks_the_run_and_is_no_part_of_its_config(tmp_path):
    with Scripted() as server:
        command = ["bench", "--url", server.url, "--requests", 4, "--concurrency", 1, "--out", tmp_path]
        assert txi(*command, "--label", "1e5").returncode == 0
        assert txi(*command, "--label", "later", "--resume").returncode == 0
    assert load_report(tmp_path).label == "1e5" and "label" not in (tmp_path / "config.yaml").read_text()


def test_bad_paths_are_refused_and_no_run_is_overwritten(tmp_path):
    assert "no run was found" in txi("history", tmp_path).stderr
    assert "does not exist" in txi("history", tmp_path / "absent").stderr
    report = write_run(tmp_path / "run") / "report.json"
    assert "would be lost" in txi("history", tmp_path, "--json", "--out", report).stderr
    assert "would hold html" in txi("history", tmp_path, "--out", tmp_path / "runs.csv").stderr


def told(folder, factors, **fields_by_night):
    for night, factor in enumerate(factors):
        fields = {"label": f"night {night}", **fields_by_night.get(f"night{night}", {})}
        write_run(folder / str(night), [(4, [factor] * 20)] if factor else [], **fields)
    return history_markdown(read_history([folder]))


@pytest.mark.parametrize(
    "factors", [[1, 1.35, 1.2, 1.6], [1.6, 1.2, 1.35, 1], [1, 1.4, 0.8, 1.3, 0.9, 1], [1, 1.1, 1, 1.3]]
)
def test_noisy_runs_are_never_called_steady(tmp_path, factors):
    text = told(tmp_path, factors)
    assert "Too noisy to tell" in text and "Nothing moved" not in text


def test_quiet_runs_are_called_steady():
    assert sum(is_steady(noisy(seed, 10, 0.015)) for seed in range(100)) >= 95


@pytest.mark.parametrize("factors", [[1, 1], [1, 1, 1, 1], [1, 1.35, 1.2, 1.6], [1, 1.1, 1.21, 1.33, 1.46, 1.61]])
def test_a_change_of_set_up_is_listed_whatever_the_figures_do(tmp_path, factors):
    change = {f"night{len(factors) - 1}": {"host": {"cores": 4}}}
    assert "host.cores from" in told(tmp_path, factors, **change)


def test_the_change_before_a_failed_start_is_listed_and_nothing_else(tmp_path):
    told(
        tmp_path, [1, None], night1={"complete": False, "config": {"server": {"model": "acme/llm", "quantize": "fp8"}}}
    )
    assert [found.setting for found in read_history([tmp_path]).trends[0].runs[1].changed] == ["server.quantize"]
