"""Whole tunes on a simulator that misbehaves, and the rules for failures on their own."""

import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from tests.support import txi
from tests.support.hosts import rocm_host
from tests.support.runs import write_run
from txi_backend import LaunchError, TxiError, tune
from txi_backend.config.loading import load_config
from txi_backend.measuring.checks.validity import CUT_SHORT
from txi_backend.measuring.store.folder import RECORDS, load_report
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.running.hangs import Silence
from txi_backend.running.live import LIVE
from txi_backend.serving.diagnosis import diagnose
from txi_backend.tuning import run
from txi_backend.tuning.failures import note_failure
from txi_backend.tuning.planner import Planner
from txi_backend.tuning.resuming import reopen
from txi_backend.tuning.space_builder import SpaceBuilder

LOAD = ["--input-tokens", 64, "--output-tokens", 8, "--concurrency", 8, "--duration", "0.2s", "--warmup", 1]


@pytest.fixture
def faulty(rig, tmp_path, monkeypatch):
    """Returns a function that tunes a simulator with these faults, and gives the exit code and tune.json."""
    program = Path(__file__).with_name("faulty_vllm.py")
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nPYTHONPATH={program.parents[2]} exec {sys.executable} {program} "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def tuned(faults, *options):
        monkeypatch.setenv("SIMULATOR_FAULTS", faults)
        words = [*rig(default_max_num_seqs=2), *LOAD, "--slo", "latency.p50<250ms", "--out", "tuned", "--json"]
        done = txi("tune", *words, *options)
        return done.returncode, json.loads(done.stdout)

    return tuned


@pytest.mark.slow
def test_a_set_up_that_cuts_inputs_is_rejected(faulty):
    code, result = faulty("cuts_inputs", "--exact", "--vary", "server.max_batch_tokens=512", "--max-launches", 2)
    default, cutting = result["trials"]
    assert (default["settings"], default["outcome"]) == ({}, "measured")
    assert cutting["outcome"] == "rejected" and "cut inputs" in cutting["reason"]
    assert (code, result["best"]["settings"]) == (0, {})


@pytest.mark.slow
def test_a_server_that_hangs_has_crashed(faulty):
    code, result = faulty("hangs ignores_sigterm", "--exact", "--max-launches", 1, "--request-timeout", "2s")
    assert (code, result["best"], result["trials"][0]["crash"]) == (3, None, "load")


@pytest.mark.parametrize(("silent_s", "hung"), [(0.1, False), (600, True)])
@pytest.mark.parametrize("in_a_stage", [False, True])
def test_a_long_silence_when_the_budget_ends_is_a_hang(tmp_path, in_a_stage, silent_s, hung):
    report = load_report(write_run(tmp_path))
    if in_a_stage:
        report.stages[-1].warnings.append(CUT_SHORT)
        waiting = Record(len(report.stages) - 1, 0, 0, 0, None, None, silent_s, None, None, None, "cancelled")
        (tmp_path / RECORDS).write_bytes(msgspec.json.encode(waiting) + b"\n")
    silence = Silence(iter([0, 0 if in_a_stage else silent_s]).__next__)
    with pytest.raises(LaunchError, match="It hung") if hung else nullcontext():
        silence.check(SimpleNamespace(report=report, folder=tmp_path))


@pytest.mark.parametrize(
    ("log", "outcome", "crash"),
    [
        ("ValueError: No available memory for the cache blocks.", "crashed", "kv_cache"),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "crashed", "kv_cache"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "crashed", "memory"),
        ("ValueError: Free memory on startup is less than desired GPU memory utilization", "pruned", "busy_gpu"),
        ("error: unrecognized arguments: --fast", "crashed", "start"),
        ("OSError: [Errno 98] Address already in use", "crashed", "unknown"),
        ("OSError: [Errno 5] Input/output error", "crashed", "unknown"),
    ],
)
def test_a_failed_start_is_classed_by_its_cause(log, outcome, crash):
    note_failure(entry := TuneTrial(), LaunchError("", cause=diagnose("vllm", 1, False, log).kind), was_ready=False)
    assert (entry.outcome, entry.crash) == (outcome, crash)


def planner_on(rig, gpus=1, **settings):
    model = rig()[0]
    server = {"model": model, "engine": "vllm", "runtime": "process", "host_root": str(rocm_host(Path("gpus"), gpus))}
    given = {f"server.{name}": value for name, value in server.items()}
    return Planner(load_config(None, given | {"slo": ["ttft.p95<1s"]} | settings), LIVE, exact=False)


def test_the_price_follows_the_number_of_gpus(rig):
    planner = planner_on(rig, 4, **{"load.price_per_hour": 3})
    plans = [planner.plan(settings) for settings in ({}, {"server.num_shard": 2}, {"server.num_shard": 4})]
    assert [planned.variant.run.load.price_per_hour for planned in plans] == [3, 6, 12]
    assert planner.plan({"server.num_shard": 2, "load.price_per_hour": 5}).variant.run.load.price_per_hour == 5


@pytest.mark.parametrize(
    "case",
    [
        {"server.environment": ["MY_API_KEY=sesame-street"]},
        {"server.engine_args.hf_token": "sesame-street"},
        {"server.engine_args": ["--hf-token", "sesame-street"]},
    ],
)
def test_a_resume_puts_back_the_secret_of_a_stored_set_up(rig, case):
    stored = json.dumps(TuneResult(trials=[TuneTrial(case | {"server.quantize": "fp8"})]).to_dict())
    [trial] = msgspec.json.decode(stored, type=TuneResult).trials
    planner = planner_on(rig, **{"matrix.cases": [case]})
    reopen([trial], planner, SpaceBuilder(planner).space)
    assert "sesame" not in stored and trial.settings == case | {"server.quantize": "fp8"}


def test_the_budget_covers_reading_the_dataset(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "Planner", lambda *given, **options: time.sleep(60))
    with pytest.raises(TxiError, match="ended while the dataset and the model were being read"):
        tune("acme/llm", slo="ttft.p50<1s", budget=0.2, out=tmp_path / "tuned")
    assert not (tmp_path / "tuned").exists()
