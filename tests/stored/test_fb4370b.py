"""What commit fb4370b stored opens in every later release. Never edit or remake format-1/: fix the code instead.

`run` is `txi bench -c given.yaml --out run` on the scripted engine and the stand-in NVML, with its model's path made
relative and its page left out.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.support import txi
from txi_backend.config.reading import own_format, read_file
from txi_backend.config.run import RunConfig
from txi_backend.config.saving import fingerprint
from txi_backend.measuring.rebuild import rebuild
from txi_backend.measuring.reports.exports import FORMATS, export
from txi_backend.measuring.store.folder import load_report, read_records, read_samples
from txi_backend.running.variants import expand

STORED = Path(__file__).with_name("format-1")
SAVED = json.loads((STORED / "run/report.json").read_text())


def holds(new, old):
    """Whether every value of `old` is in `new`, which may have gained fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == pytest.approx(old) if isinstance(old, float) else new == old


@pytest.fixture
def copied(in_process):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def test_every_field_is_read():
    run = STORED / "run"
    assert holds(load_report(run).to_dict(), SAVED)
    assert holds(RunConfig(**SAVED["config"]).model_dump(mode="json"), SAVED["config"])
    for name, read in ("requests", read_records(run / "requests.jsonl")), ("samples", read_samples(run)):
        lines = [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]
        assert lines and holds(json.loads(msgspec.json.encode(list(read))), lines)


def test_a_resume_would_go_on_after_the_prompts_that_were_sent():
    assert [stage.client.prompts_used for stage in load_report(STORED / "run").stages] == [11, 21]


def test_the_records_give_the_same_figures():
    stages = [{name: value for name, value in stage.items() if name != "warnings"} for stage in SAVED["stages"]]
    assert holds(rebuild(STORED / "run").to_dict(), SAVED | {"stages": stages})


@pytest.mark.parametrize("format", FORMATS)
def test_it_exports(format):
    assert len(export(format, [STORED / "run"]).splitlines()) >= (1 if format == "json" else 2)


@pytest.mark.parametrize("name", ["matrix.toml", "url.json"])
def test_configs_mean_the_same_runs(name):
    variants = expand(own_format(read_file(STORED / name), STORED / name))
    assert [fingerprint(v.run) for v in variants] == json.loads((STORED / "fingerprints.json").read_text())[name]


def test_it_is_reported_repeated_and_compared(copied):
    assert "SLO met" in txi("report", "run").stdout
    assert "NVIDIA H100" in Path("run/report.html").read_text()
    again = txi("bench", "-c", "run/config.yaml", "--out", "again", "--json")
    assert [stage["tokens"] for stage in json.loads(again.stdout)["stages"]] == [s["tokens"] for s in SAVED["stages"]]
    comparison = json.loads(txi("compare", "run", "again", "--json").stdout)
    assert {change["load"]["concurrency"] for change in comparison["changes"]} == {1, 2}
    assert not [
        found for found in comparison["differences"] if found["setting"].startswith(("workload", "load", "slo"))
    ]


def test_it_is_resumed(copied):
    Path("run/report.json").write_text(json.dumps(SAVED | {"complete": False, "stages": SAVED["stages"][:1]}))
    done = txi("bench", "-c", "given.yaml", "--out", "run", "--resume", "--json")
    assert done.returncode == 1 and "SLO unproven" in done.stderr, done.stderr  # Ten new requests prove no p99.
    first, second = json.loads(done.stdout)["stages"]
    assert holds(first, SAVED["stages"][0])
    assert (second["load"]["concurrency"], second["requests"]["ok"]) == (2, 10)
