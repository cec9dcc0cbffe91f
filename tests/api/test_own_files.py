"""txi changes or deletes only what it provably wrote, and never discards records."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support import txi
from tests.support.runs import write_run
from tests.support.scripted import Scripted
from txi_backend import InputError, LaunchError, TxiError, benchmark, benchmark_matrix
from txi_backend.cli import saved_runs
from txi_backend.cli.app import app
from txi_backend.measuring.compare.changes import compare_all
from txi_backend.measuring.compare.history import read_history
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.tune_result import TuneResult, save_tune
from txi_backend.running import runner
from txi_backend.serving.runtimes.process import free_port

MINE = '{"prompt": "Name a fish"}\n'
MATRIX = {"matrix": {"workload.output_tokens": [2, 3]}}


@pytest.fixture(scope="module")
def url():
    with Scripted() as server:
        yield server.url


def config(url):
    return {"server": {"url": url}, "load": {"requests": 2, "concurrency": [1, 2], "warmup": 0}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(folder):
    """As if the second stage had been under way."""
    saved = json.loads((folder / files.REPORT).read_text())
    (folder / files.REPORT).write_text(json.dumps(saved | {"complete": False, "stages": saved["stages"][:1]}))


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", [*files.STORED, files.PAGE])
def test_a_users_file_with_the_name_of_a_runs_file_is_left_alone(url, tmp_path, name, resume):
    (tmp_path / name).write_text(MINE)
    with pytest.raises(InputError):
        benchmark_matrix(config(url), out=tmp_path, resume=resume)
    assert contents(tmp_path) == {tmp_path / name: MINE.encode()}


@pytest.mark.parametrize("name", [files.PAGE, f"02-output_tokens-3/{files.RECORDS}"])
def test_a_matrix_checks_every_folder_before_it_writes_one(url, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(MINE)
    with pytest.raises(InputError):
        benchmark_matrix(config(url) | MATRIX, out=tmp_path, resume=True)
    assert contents(tmp_path) == {tmp_path / name: MINE.encode()}


def test_a_resumed_matrix_keeps_a_dataset_beside_its_runs(url, tmp_path):
    (tmp_path / files.RECORDS).write_text(MINE)
    assert all(report.complete for report in benchmark_matrix(config(url) | MATRIX, out=tmp_path, resume=True))
    assert (tmp_path / files.RECORDS).read_text() == MINE


def test_a_file_that_the_user_put_in_a_run_is_not_cut(url, tmp_path):
    benchmark_matrix(config(url), out=tmp_path)
    interrupt(tmp_path)
    (tmp_path / files.OUTPUTS).write_text(MINE)
    assert benchmark_matrix(config(url), out=tmp_path, resume=True)[0].complete
    assert (tmp_path / files.OUTPUTS).read_text() == MINE

    interrupt(tmp_path)
    (tmp_path / files.RECORDS).write_text(MINE)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="not a file that txi wrote"):
        benchmark_matrix(config(url), out=tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_resuming_without_a_server_loses_nothing(tmp_path):
    with Scripted() as server:
        benchmark_matrix(config(server.url), out=tmp_path)
    interrupt(tmp_path)
    before = contents(tmp_path)
    [report] = benchmark_matrix(config(server.url), out=tmp_path, resume=True)
    assert report.error and len(report.stages) == 1 and report.server.url == server.url
    for name in (files.RECORDS, files.CONFIG):
        assert (tmp_path / name).read_bytes() == before[tmp_path / name]


def test_a_run_that_never_began_removes_only_a_folder_that_it_made(tmp_path):
    for out in (tmp_path / "new", tmp_path):
        with pytest.raises(LaunchError):
            benchmark(f"http://127.0.0.1:{free_port()}", out=out)
        assert list(tmp_path.iterdir()) == []


def test_records_are_kept_when_the_first_stage_fails_before_it_is_summarized(url, tmp_path, monkeypatch):
    measure = runner._measure

    def dying(trial, *rest):
        measure(trial, *rest)
        trial.report.stages, trial.report.complete = [], False
        raise TxiError("a load worker died")

    monkeypatch.setattr(runner, "_measure", dying)
    with pytest.raises(TxiError, match="worker died"):
        benchmark(url, out=tmp_path / "run", requests=2, concurrency=1, warmup=0)
    assert len((tmp_path / "run" / files.RECORDS).read_text().splitlines()) == 2
    assert not files.load_report(tmp_path / "run").passed


def test_report_does_not_replace_a_page_that_txi_did_not_write(url, tmp_path):
    benchmark_matrix(config(url), out=tmp_path / "run")
    Path(tmp_path, files.PAGE).write_text(MINE)
    done = txi("report", tmp_path, "--format", "html")
    assert (done.returncode, "not a page that txi wrote" in done.stderr) == (2, True)
    assert Path(tmp_path, files.PAGE).read_text() == MINE


@pytest.mark.parametrize("content", ['{"learning_rate": 0.1}', '{"format": 1, "model": "x"}', "[1]", "notes", ""])
def test_a_users_json_hides_no_run(tmp_path, content):
    runs = [write_run(tmp_path / name, [(1, [1] * 10)], variant={"name": name}) for name in "ab"]
    (tmp_path / "coverage").mkdir()
    for name in ("tune.json", "report.json", "coverage/report.json"):
        (tmp_path / name).write_text(content)
    history = read_history([tmp_path])
    assert (len(history.trends), history.notes) == (2, [])
    assert files.find_runs([tmp_path]) == runs and saved_runs.tune_folder([tmp_path], None) is None
    assert len(files.load_reports(tmp_path)) == len(compare_all(tmp_path, tmp_path)) == 2
    with pytest.raises(InputError):
        files.load_report(tmp_path)


def test_a_tune_is_known_even_when_cut_short_or_reordered(tmp_path):
    save_tune(tmp_path, TuneResult())
    text = (tmp_path / "tune.json").read_text()
    for content in (text, text[:80], json.dumps(json.loads(text), sort_keys=True)):
        (tmp_path / "tune.json").write_text(content)
        assert saved_runs.tune_folder([tmp_path], None) == tmp_path


def test_a_users_report_in_a_folder_below_blocks_neither_a_run_nor_its_resume(url, tmp_path):
    (tmp_path / "coverage").mkdir()
    (tmp_path / "coverage" / files.REPORT).write_text(MINE)
    assert all(benchmark_matrix(config(url), out=tmp_path, resume=resume)[0].complete for resume in (False, True))
    interrupt(tmp_path)
    (tmp_path / files.CONFIG).write_text(MINE)
    with pytest.raises(InputError, match="not a file that txi wrote"):
        benchmark_matrix(config(url), out=tmp_path, resume=True)


@pytest.mark.parametrize(
    "command",
    [("report", form) for form in ("markdown", "csv", "json", "optimum", "vllm")]
    + [("history", form) for form in ("html", "markdown", "csv", "json")],
    ids="-".join,
)
def test_an_export_into_a_folder_replaces_only_an_earlier_export(tmp_path, command):
    run, out = write_run(tmp_path / "run", [(1, [1] * 10)]), tmp_path / "out"
    words = [command[0], str(run), "--format", command[1], "--out", str(out)]
    assert [CliRunner().invoke(app, words).exit_code for _ in range(2)] == [0, 0]
    for path in contents(out):
        path.write_text(MINE)
    assert CliRunner().invoke(app, words).exit_code
    assert set(contents(out).values()) == {MINE.encode()}
