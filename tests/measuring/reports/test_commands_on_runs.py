"""`txi report` and `txi compare`, as a user runs them."""

import json

import pytest

from tests.support import txi
from tests.support.runs import write_run
from txi_backend.cli.reports import report
from txi_backend.errors import InputError
from txi_backend.measuring.store import folder as files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != files.PAGE}


@pytest.mark.parametrize("form", ["html", "markdown", "csv", "json", "vllm"])
def test_every_form_is_rebuilt_from_the_records_and_leaves_the_run_alone(tmp_path, form):
    run = write_run(tmp_path / "run", [(1, [1.23] * 20)])
    saved = files.load_report(run)
    saved.stages[0].ttft_ms.p99 = 777.0
    files.save_report(run, saved)
    before = contents(run)
    report([run], form, tmp_path / "out")
    (text,) = [path.read_text().partition("<script>")[0] for path in (tmp_path / "out").iterdir()]
    assert "123" in text
    assert not any(f"{mark}777" in text for mark in ">,: ")
    assert contents(run) == before


def test_a_run_whose_page_cannot_be_written_still_prints(tmp_path):
    (write_run(tmp_path) / files.PAGE).mkdir()  # Unlike a read-only mode, this stops root too.
    done = txi("report", tmp_path)
    assert (done.returncode, "Valid. 100 of 100" in done.stdout, "warning: cannot write" in done.stderr) == (
        0,
        True,
        True,
    )
    with pytest.raises(InputError, match="cannot write"):
        report([tmp_path], "html")


@pytest.mark.parametrize("name", [files.REPORT, files.RECORDS])
def test_an_export_never_replaces_the_run(tmp_path, name):
    before = contents(write_run(tmp_path))
    with pytest.raises(InputError, match="is part of the run"):
        report([tmp_path], "csv", tmp_path / name)
    assert contents(tmp_path) == before


def test_other_tools_get_a_file_a_stage(tmp_path):
    def written(form, *runs):
        report(list(runs), form, out := tmp_path / f"{form}-{len(runs)}-{runs[0].name}")
        return {str(path.relative_to(out)): json.loads(path.read_text()) for path in sorted(out.rglob("*.json"))}

    one, two = write_run(tmp_path / "one", [(4, [1] * 20)]), write_run(tmp_path / "two")
    assert list(written("optimum", one)) == ["benchmark.json", "benchmark_config.json", "benchmark_report.json"]
    assert list(written("vllm", two)) == ["01-concurrency-1.json", "02-concurrency-8.json"]
    assert len(written("vllm", two, write_run(tmp_path / "elsewhere/two"))) == 4
    both = written("optimum", one, two)["two-02-concurrency-8/benchmark.json"]
    assert both["config"]["scenario"]["input_shapes"] == {"batch_size": 8, "sequence_length": 32}
    assert both["report"]["generate"]["latency"]["count"] == 80
    with pytest.raises(InputError, match="give --out a folder"):
        report([two], "optimum", tmp_path / "benchmark_report.json")


def test_a_gate_that_could_judge_nothing_fails(tmp_path):
    runs = [write_run(tmp_path / name, [(1, [1] * 3)]) for name in "ab"]
    done = txi("compare", *runs, "--fail-on-regression", "5%", "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "inconclusive")
    assert "Nothing was judged" in done.stderr
