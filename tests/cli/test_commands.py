"""The command against a server that already runs, and what it does before any launch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import txi
from tests.support.hosts import rocm_host
from tests.support.models import model_folder
from tests.support.scripted import Scripted, response
from txi_backend import InputError, LaunchError, benchmark

QUICK = ["--requests", 4, "--concurrency", 2, "--input-tokens", 8]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


def test_import_and_help_load_nothing_heavy():
    script = (
        "import sys, txi_backend\nfrom txi_backend.cli import main\nsys.argv = ['txi', '--help']\n"
        "try: main()\nfinally: print(sorted({'docker', 'numpy', 'torch', 'huggingface_hub'} & sys.modules.keys()))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "bench" in printed and printed.endswith("[]\n")


@pytest.mark.parametrize(
    ("api", "job"), [("tgi", "generate"), ("openai", "generate"), ("tei", "embed"), ("tei", "rerank")]
)
def test_l12_a_url_run_detects_its_server_and_needs_no_daemon(api, job):
    with Scripted(api=api, job=job if api == "tei" else "embed") as server:
        done = txi("bench", "--url", server.url, *QUICK, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["server"]["job"], report["stages"][0]["requests"]["ok"]) == (0, job, 4)
    assert Path(report["folder"]).parent == Path("txi-runs")


def test_a_run_never_overwrites_another_and_can_be_rebuilt_exported_and_compared():
    with Scripted() as server:
        codes = [txi("bench", "--url", server.url, *QUICK, "--out", out).returncode for out in "aab"]
    assert codes == [0, 2, 0]
    assert (
        json.loads(txi("report", "a", "--json").stdout)["stages"]
        == json.loads(Path("a/report.json").read_text())["stages"]
    )
    assert len(txi("report", "a", "b", "--format", "csv").stdout.splitlines()) == 3
    assert json.loads(txi("compare", "a", "b", "--json").stdout)


def test_failures_and_a_missed_slo_exit_1():
    with Scripted(lambda call: [response(b"no", 500)] if call.number % 2 else None) as server:
        args = ["bench", "--url", server.url, *QUICK, "--warmup", 0]
        assert (txi(*args).returncode, txi(*args, "--max-error-rate", "60%").returncode) == (1, 0)
    with Scripted(ttft_ms=20) as server:
        done = txi("bench", "--url", server.url, *QUICK, "--slo", "ttft.p50<10ms", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["valid"], report["slo_met"]) == (1, True, False)


def test_the_key_for_a_url_comes_from_the_environment():
    with Scripted(api_key="open-sesame") as server:
        assert txi("check", "--url", server.url).returncode != 0
        assert txi("check", "--url", server.url, env={"TXI_API_KEY": "open-sesame"}).returncode == 0


def test_a_url_that_does_not_answer_exits_3_and_leaves_no_folder():
    done = txi("bench", "--url", "http://127.0.0.1:1", "--json")
    assert (done.returncode, done.stdout, list(Path().glob("txi-runs/*"))) == (3, "", [])
    with pytest.raises(LaunchError):
        benchmark("http://127.0.0.1:1")


def test_a_misspelt_argument_of_benchmark_is_matched_against_all_its_names():
    with pytest.raises(InputError, match="did you mean 'concurrency'"):
        benchmark("http://127.0.0.1:1", concurency=2)


def test_a_bad_dataset_is_refused_before_any_launch(tmp_path):
    done = txi("bench", model_folder(tmp_path / "m"), "--dataset", "absent.jsonl")
    assert (done.returncode, "absent.jsonl" in done.stderr) == (2, True)


def test_doctor_and_plan_read_an_amd_host(tmp_path):
    rocm_host(tmp_path / "host", 2)
    doctor = json.loads(txi("doctor", "--host-root", "host", "--json").stdout)
    assert [(gpu["index"], gpu["vendor"]) for gpu in doctor["gpus"]] == [(0, "amd"), (1, "amd")]
    plan = json.loads(
        txi("plan", model_folder(tmp_path / "m"), "--host-root", "host", "--device-ids", 1, "--json").stdout
    )
    assert plan["devices"] == ["/dev/kfd", doctor["gpus"][1]["render_node"]]
    assert plan["image"].endswith("-rocm")
