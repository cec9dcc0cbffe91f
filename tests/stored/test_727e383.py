"""What commit 727e383 stored opens in every later release. Never edit or remake 727e383/: fix the code instead.

Each folder is `txi bench -c NAME.yaml --out NAME` or the like on the scripted engine, but for `matrix`, which is
`--vary server.url=A,B --verify` on two test servers. `entry.json` holds the lease of `txi up -c server.yaml --name
stored`. Paths were made relative and the machine's id blank. The pages and the matrix's answers.json are left out.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from tests.stored.test_fb4370b import holds
from tests.support import txi
from txi_backend.answers.storage import load_recording
from txi_backend.config.loading import load_config
from txi_backend.config.run import LoadConfig
from txi_backend.core.warning_table import Effect
from txi_backend.measuring.compare.changes import compare
from txi_backend.measuring.compare.history import read_history
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.rebuild import rebuild
from txi_backend.measuring.reports.exports import FORMATS, export
from txi_backend.measuring.store.folder import load_report, read_records, read_samples
from txi_backend.measuring.store.tune_result import load_tune
from txi_backend.measuring.wording import load_phrase
from txi_backend.running.variants import check_variants, expand
from txi_backend.serving.lease import Lease, identify
from txi_backend.serving.runtimes.process_tree import SERVER_MARK

STORED = Path(__file__).with_name("727e383")
RUNS = sorted(file.parent for file in STORED.rglob("report.json"))
every_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: str(run.relative_to(STORED)))


def saved(file):
    return json.loads(file.read_text())


def as_json(value):
    return json.loads(msgspec.json.encode(value))


@pytest.fixture
def copied(in_process):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return in_process


@every_run
def test_every_field_of_a_run_is_read(run):
    assert holds(as_json(load_report(run).to_dict()), saved(run / "report.json"))
    for name, read in ("requests", read_records(run / "requests.jsonl")), ("samples", read_samples(run)):
        lines = [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]
        assert lines and holds(as_json(list(read)), lines)


@every_run
def test_the_records_give_the_same_figures_verdict_and_warnings(run):
    old, new = saved(run / "report.json"), as_json(rebuild(run).to_dict())
    for before, after in zip(old["stages"] + old["pooled"], new["stages"] + new["pooled"], strict=True):
        del before["tpot_ms"]  # It was too low where the first tokens came together, and is now computed rightly.
        assert sorted(each["code"] for each in before.pop("warnings")) == sorted(w["code"] for w in after["warnings"])
    assert holds(new, old)


def test_a_warning_under_a_former_code_shows_once_and_has_its_effect(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    file = tmp_path / "run/report.json"
    file.write_text(file.read_text().replace('"truncated_input"', '"input_over_limit"'))
    for stage in rebuild(file.parent).stages:
        [notice] = [notice for notice in stage.warnings if "fewer input tokens" in notice.message]
        assert (notice.code, notice.effect) == ("input_over_limit", Effect.SKEWS)


@pytest.mark.parametrize("format", FORMATS)
def test_each_kind_of_run_exports(format):
    for name in "run", "search", "conversations", "replay":
        assert ("prefill" if format == "optimum" else "tiny") in export(format, [STORED / name])


def test_runs_are_compared_and_have_a_history():
    assert {change.load.concurrency for change in compare(STORED / "run", STORED / "search").changes} == {2}
    history = read_history([STORED])
    assert sum(len(trend.runs) for trend in history.trends) == 7 and "is a tune" in history.notes[0]


def test_a_replay_is_called_one_wherever_its_load_is_named():
    comparison, history = compare(STORED / "replay", STORED / "replay"), read_history([STORED / "replay"])
    loads = {change.load for change in comparison.changes} | {trend.load for trend in history.trends}
    assert [load_phrase(load) for load in loads] == ["2 times the trace's pace"]
    assert list(loads) == stage_loads(LoadConfig(replay=2))


def test_a_tune_keeps_its_fields_and_its_verdict():
    old, tune = saved(STORED / "tune/tune.json"), load_tune(STORED / "tune")
    assert holds(as_json(tune.to_dict()), old)
    assert tune.passed and [trial.number for trial in tune.trials] == [1, 2, 3]
    assert load_recording(STORED / "tune/reference.json").answers


@pytest.mark.parametrize(
    ("name", "said"), [("search", "Capacity: "), ("matrix", "Its answers differ"), ("tune", "txi up -c tune/best.yaml")]
)
def test_it_is_reported(copied, name, said):
    done = txi("report", name)
    assert said in " ".join(done.stdout.split()), done.stdout + done.stderr
    assert Path(name, "report.html").exists()


def test_every_config_opens(monkeypatch):
    monkeypatch.chdir(STORED)
    for file in sorted(STORED.rglob("*.yaml")):
        check_variants(variants := expand(*load_config(file)))
        assert variants and not variants[0].notices, file


@pytest.mark.slow
def test_a_run_is_repeated_and_resumed(copied):
    old = saved(STORED / "run/report.json")
    again = txi("bench", "-c", "run/config.yaml", "--set=server.environment=[SCRIPTED=]", "--out", "again", "--json")
    assert [stage["tokens"] for stage in json.loads(again.stdout)["stages"]] == [s["tokens"] for s in old["stages"]]
    Path("run/report.json").write_text(json.dumps(old | {"complete": False, "stages": old["stages"][:1]}))
    first, second = json.loads(txi("bench", "-c", "run.yaml", "--out", "run", "--resume", "--json").stdout)["stages"]
    assert holds(first, old["stages"][0]) and (second["load"]["concurrency"], second["requests"]["ok"]) == (2, 6)


def test_its_endpoint_is_listed_and_taken_down(copied):
    entry = saved(STORED / "entry.json")
    assert holds(as_json(msgspec.convert(entry["lease"], Lease)), entry["lease"])
    # Only who runs it, as which process, and until when are brought to the present.
    token = entry["lease"]["token"]
    environment = os.environ | {SERVER_MARK: token}
    with subprocess.Popen(["sleep", "60"], env=environment, start_new_session=True) as server:
        entry["process"] = as_json(identify(server.pid))
        entry["lease"] |= {"user": copied.user, "expires_at": time.time() + 60}
        folder = Path(os.environ["TXI_STATE"], "processes", socket.gethostname(), token)
        folder.mkdir(parents=True)
        (folder / "entry.json").write_text(json.dumps(entry))
        try:
            listed = json.loads(txi("ps", "--json").stdout)
            assert (listed["name"], listed["model"]) == ("stored", "tiny")
            assert txi("down", "stored").returncode == 0 and server.wait(30) and not folder.exists()
        finally:
            server.kill()


@pytest.mark.slow
def test_a_tune_is_resumed(copied):
    old = load_tune(STORED / "tune")
    done = txi("tune", "-c", "tune.yaml", "--out", "tune", "--resume", "--max-launches", old.launches + 1, "--json")
    new = json.loads(done.stdout or "{}")
    assert done.returncode == 0 and new["launches"] == old.launches + 1, done.stderr
    assert [trial["folder"] for trial in new["trials"][:3]] == [trial.folder for trial in old.trials]
