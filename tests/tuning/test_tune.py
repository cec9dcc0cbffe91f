"""`txi tune` as a user runs it, on the simulator. Short stages and loose limits keep it quick."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import TXI, txi, wait_for
from txi_backend import InputError, load_report, tune

LOAD = ["--slo", "ttft.p50<150ms", "--input-tokens", "60", "--output-tokens", "6-10", "--duration", "1.2s"]
OUT = ["--concurrency", "12", "--budget", "3m", "--out", "tuned"]


def saved():
    return json.loads(Path("tuned/tune.json").read_text())


def launches():
    return Path("launches").read_text().splitlines() if Path("launches").exists() else []


def servers():
    commands = (" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if " serve " in command and str(Path.cwd()) in command]


@pytest.mark.slow
def test_it_lifts_a_limit_rejects_damage_and_hands_over_a_file(rig):
    server = rig(default_max_num_seqs=4, quantization={"fp8": [1, 3, 0.5]})
    fixed = ["--set", "server.max_batch_tokens=2048", "--set", "server.kv_cache_dtype=auto"]
    fixed += ["--set", "server.environment=[VLLM_ROCM_USE_AITER=0]"]
    fixed += ["--set", "server.engine_args.attention_backend=TRITON_ATTN"]
    done = txi("tune", *server, *LOAD, *OUT, *fixed, "--max-launches", 3, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result == saved() and len(launches()) == 3 and not servers()
    default, lossy, lifted = result["trials"]
    assert (default["settings"], default["limited_by"]) == ({}, "batch_limit")
    assert lossy["outcome"] == "rejected" and "answers are different" in lossy["reason"]
    assert list(lifted["settings"]) == ["server.max_batch_size"] and result["best"]["settings"] == lifted["settings"]
    assert result["gain"]["value"] > 0.5 and result["gain"]["low"] is None and not result["confirmed"]
    assert "Nothing needs to be downloaded" in done.stderr and "txi up -c tuned/best.yaml" in done.stderr

    best = yaml.safe_load(Path("tuned/best.yaml").read_text())["server"]
    assert best["max_batch_tokens"] == 2048 and "quantize" not in best
    planned = txi("plan", "-c", "tuned/best.yaml").stdout
    assert f"--max-num-seqs {best['max_batch_size']}" in planned
    assert "answers are different" in Path("tuned/report.html").read_text()
    assert "answers are different" in txi("report", "tuned", "--format", "markdown").stdout


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far_and_resume_goes_on(rig):
    command = ["tune", *rig(default_max_num_seqs=4), *LOAD, *OUT, "--exact"]
    with subprocess.Popen([*TXI, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: len(launches()) == 2, timeout=120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert saved()["ended_by"] == "interrupt" and saved()["best"]["settings"] == {} and not servers()
    assert Path("tuned/best.yaml").exists()
    assert "--resume" in txi(*command).stderr and "another config" in txi(*command, "--seed", 1, "--resume").stderr

    assert txi(*command, "--resume", "--max-launches", 3).returncode == 0
    assert len(launches()) == 3 and [bool(trial["settings"]) for trial in saved()["trials"]] == [False, True, True]
    assert not any("quantization" in line or "kv-cache-dtype" in line for line in launches())


@pytest.mark.slow
def test_a_tune_that_was_stopped_in_its_first_trial_resumes_and_shows_no_secret(rig):
    case = "matrix.cases=[{server.environment: [MY_API_KEY=sesame-street]}]"
    command = ["tune", *rig(default_max_num_seqs=4), *LOAD, *OUT, "--exact", "--set", case]
    with subprocess.Popen([*TXI, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any(load_report(file).stages for file in Path("tuned").glob("01-*/report.json")))
        process.send_signal(signal.SIGINT)
    assert saved()["best"] and saved()["trials"][0]["cut_short"]
    done = txi(*command, "--resume", "--max-launches", 3)
    assert done.returncode == 0 and "MY_API_KEY" in done.stderr, done.stderr
    written = [file.read_text() for file in Path("tuned").rglob("*") if file.is_file()]
    assert not any("sesame-street" in text for text in (done.stdout, done.stderr, *written))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs a limit"),
        ([*LOAD, "--objective", "cost"], "--price-per-hour"),
        ([*LOAD, "--budget", "soon"], "soon"),
        ([*LOAD, "--vary", "workload.input_tokens=8,16"], "cannot vary workload.input_tokens"),
        ([*LOAD, "--url", "http://127.0.0.1:9"], "launches its own servers"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_any_launch(rig, options, message):
    done = txi("tune", *rig(), *options)
    assert done.returncode == 2 and message in done.stderr and not launches() and not Path("txi-runs").exists()


def test_python_cannot_resume_without_a_folder():
    with pytest.raises(InputError, match="resume needs `out`"):
        tune("acme/llm", slo="ttft.p50<1s", resume=True)
