import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.runs import HOSTILE, write_matrix, write_run
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.rebuild import rebuild
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.results import Report, Throughput


def test_default_folders_name_the_model_and_settings_and_never_collide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: files.create_folder(None, "acme/llm", {"server.quantize": "fp8"}), range(8)))
    assert len(set(made)) == 8
    assert all(folder.parent.name == "txi-runs" and "-llm-quantize-fp8" in folder.name for folder in made)


@pytest.mark.parametrize("model", [HOSTILE, "../..", "é" * 500, "x" * 500, ""])
def test_any_model_name_gives_one_tame_folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    folder = files.create_folder(None, model, {"server.api_key": "sesame", "load.rate": [1, 2]})
    assert folder.resolve().parent == tmp_path / "txi-runs"
    assert all(character.isalnum() or character in "-._" for character in folder.name)
    assert "sesame" not in folder.name


def test_out_takes_a_missing_or_empty_folder_once(tmp_path):
    for out in tmp_path / "a" / "b", tmp_path / "a":
        assert files.create_folder(out, "m", {}) == out
        with pytest.raises(InputError, match="already holds a run"):
            files.create_folder(out, "m", {})


@pytest.mark.parametrize("existing", ["report.json", "config.yaml", "server.log"])
def test_out_never_overwrites(tmp_path, existing):
    file = tmp_path / existing
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    for out in tmp_path, file, file / "below":
        with pytest.raises(InputError, match="give --out a new"):
            files.create_folder(out, "m", {})
    assert file.read_text() == "mine"


def test_out_is_never_a_matrixs_folder(tmp_path):
    (tmp_path / "variant").mkdir()
    files.save_report(tmp_path / "variant", Report())
    with pytest.raises(InputError, match="already holds a run"):
        files.create_folder(tmp_path, "m", {})


def test_a_saved_report_loads_and_holds_no_secret(tmp_path):
    files.save_report(tmp_path, Report(config={"server": {"api_key": "sesame"}}, error=f"bad hf_{'a' * 30}"))
    assert files.load_report(tmp_path) == Report(config={"server": {"api_key": "***"}}, error="bad ***")
    assert [path.name for path in tmp_path.iterdir()] == [files.REPORT]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2, "stages": 3}', "has format 2.*upgrade"),
        (b'{"format": 1, "stages": [{"lo', "cut short"),
        (b"", "cut short"),
        (b"\xff\xfe", "not JSON"),
        (b'{"name": "other"}', "not a txi report"),
        (b"[]", "not a txi report"),
        (b'{"format": 1, "stages": 3}', "not a txi report"),
    ],
)
def test_a_bad_report_is_explained(tmp_path, content, message):
    (tmp_path / files.REPORT).write_bytes(content)
    with pytest.raises(InputError, match=message):
        files.load_report(tmp_path)


def test_runs_are_found_once_each(tmp_path):
    runs = write_matrix(tmp_path)
    assert [run.name for run in runs] == ["awq", "fp8", "gptq", "none"]
    assert files.find_runs([runs[1] / files.REPORT, tmp_path]) == [runs[1], runs[0], *runs[2:]]
    with pytest.raises(InputError, match="does not exist"):
        files.find_runs([tmp_path / "other"])
    with pytest.raises(InputError, match="is not a run"):
        files.find_runs([runs[0] / files.RECORDS])


def test_a_torn_sample_is_left_out(tmp_path):
    before = files.read_samples(write_run(tmp_path, load={"price_per_hour": 2}))
    with (tmp_path / files.SAMPLES).open("a") as file:
        file.write('{"stage": 1, "ti')
    assert before
    assert files.read_samples(tmp_path) == before


def test_rebuild_restores_figures_and_keeps_what_records_cannot_give(tmp_path):
    stages = [(1, [1] * 20), (1, [2] * 20)]
    saved = files.load_report(write_run(tmp_path, stages, slo=["ttft.p99<150ms"], load={"price_per_hour": 2}))
    saved.stages[1].warnings.append(Notice("gpu_hot", "the GPU was hot"))
    files.save_report(tmp_path, saved)
    damaged = files.load_report(tmp_path)
    damaged.slo_met, damaged.workload.requests = True, 0
    for stage in damaged.stages:
        stage.ttft_ms, stage.throughput, stage.resources.energy_j = None, Throughput(), None
    damaged.pooled = []
    files.save_report(tmp_path, damaged)
    assert rebuild(tmp_path) == saved


def test_rebuild_ignores_a_stage_that_a_crash_cut_short(tmp_path):
    saved = files.load_report(write_run(tmp_path))
    line = json.loads((tmp_path / files.RECORDS).read_text().splitlines()[0])
    with (tmp_path / files.RECORDS).open("a") as file:
        file.write(json.dumps(line | {"stage": 2}) + '\n{"stage": 2, "i')
    assert rebuild(tmp_path) == saved


def test_rebuild_refuses_records_that_are_not_all_there(tmp_path):
    records = write_run(tmp_path / "a") / files.RECORDS
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:30]))
    with pytest.raises(InputError, match="holds 10 of stage 1's 80 requests"):
        rebuild(tmp_path / "a")


def test_a_report_kept_without_its_records_opens_as_saved_and_says_so(tmp_path):
    shutil.copy(write_run(tmp_path / "a") / files.REPORT, tmp_path)
    report = rebuild(tmp_path)
    assert report.stages == files.load_report(tmp_path).stages
    assert [notice.code for notice in report.warnings] == ["no_records"]
