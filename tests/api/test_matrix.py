"""A matrix on launched servers: one start a server, failures recorded, and resumption."""

import gc
import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support import txi, wait_for
from tests.support.models import model_folder
from tests.support.scripted import Scripted
from txi_backend import benchmark, benchmark_matrix
from txi_backend.measuring.load.driver import Driver
from txi_backend.running import server_groups, trial
from txi_backend.running.server_groups import plan_servers
from txi_backend.running.variants import expand

QUICK = ["--requests", 4, "--concurrency", 2, "--output-tokens", 4]


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*/report.json"))]


@pytest.mark.slow
def test_each_server_starts_once_and_one_that_fails_does_not_stop_the_rest(in_process):
    environments = '["FAULT=crash"],["SCRIPTED=--ttft-ms 300"],["SCRIPTED=--ttft-ms 1"]'
    args = [
        *in_process.args(),
        *QUICK,
        "--vary",
        "workload.input_tokens=8,16",
        "--vary",
        f"server.environment={environments}",
    ]
    planned = [json.loads(line) for line in txi("plan", *args, "--json").stdout.splitlines()]
    assert [len(plan["variants"]) for plan in planned] == [2, 2, 2]

    done = txi("bench", *args, "--out", "all", "--slo", "latency.p50<1m", "--requests", 5)
    assert (done.returncode, done.stderr.count("Starting tgi")) == (3, 3)
    assert [(report["valid"], "Likely cause" in (report["error"] or "")) for report in reports("all")] == [
        *[(False, True)] * 2,
        *[(True, False)] * 4,
    ]
    assert "--ttft-ms 1" in done.stdout.partition("Fastest, but not checked")[2].splitlines()[0]
    assert Path("all/report.html").exists() and not Path("all/best.yaml").exists() and in_process.servers() == []


@pytest.mark.slow
def test_a_killed_matrix_resumes_without_repeating_finished_stages(in_process):
    args = [
        *in_process.args(),
        "--duration",
        "0.4s",
        "--concurrency",
        "1,2,3",
        "--vary",
        "server.dtype=float16,bfloat16",
    ]
    command = in_process.spawn("bench", *args)
    [folder] = wait_for(lambda: list(Path().glob("txi-runs/*")))
    wait_for(lambda: len(saved := reports(folder)) == 2 and saved[1]["stages"])
    command.kill()
    command.communicate()
    before = reports(folder)
    assert [report["complete"] for report in before] == [True, False]
    records = sorted(folder.glob("*/requests.jsonl"))[1]
    with records.open("a") as file:
        file.write('{"stage": 2, "id": 0, "du')

    done = txi("bench", *args, "--resume")
    after = reports(folder)
    assert (done.returncode, done.stderr.count("Starting tgi")) == (0, 1), done.stderr
    assert after[0] == before[0]
    assert after[1]["stages"][: len(before[1]["stages"])] == before[1]["stages"]
    assert [stage["load"]["concurrency"] for stage in after[1]["stages"]] == [1, 2, 3]
    counted = Counter(json.loads(line)["stage"] for line in records.read_text().splitlines())
    assert counted == {index: sum(stage["requests"].values()) for index, stage in enumerate(after[1]["stages"])}

    changed = txi("bench", *args, "--input-tokens", 9, "--resume", "--out", folder)
    assert (changed.returncode, "another config" in changed.stderr, reports(folder)) == (2, True, after)


def test_from_python_a_matrix_stays_in_memory(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "txi_backend")
    monkeypatch.chdir(tmp_path)
    with Scripted() as server:
        config = {"server": {"url": server.url}, "load": {"requests": 2, "concurrency": 1, "repeats": 2}}
        found = benchmark_matrix(config | {"matrix": {"workload": {"output_tokens": [2, 5]}}})
    assert [[(stage.repeat, stage.tokens.output) for stage in report.stages] for report in found] == [
        [(0, 4), (1, 4)],
        [(0, 10), (1, 10)],
    ]
    assert list(tmp_path.iterdir()) == []
    assert "2 variants on 1 server" in caplog.messages


@pytest.mark.slow
def test_a_search_reports_the_capacity_although_it_overloads_the_server():
    with Scripted(max_concurrent_requests=6, ttft_ms=300) as server:
        # The scripted server writes a stream's head before it counts the request, and so can admit one too many.
        load = {"no_stream": True, "duration": 0.1, "output_tokens": 1, "warmup": 0}
        report = benchmark(server.url, search=True, slo="error_rate<1%", **load)
    assert (report.capacity.concurrency, report.passed) == (6, True)
    assert not all(stage.valid for stage in report.stages)


def test_a_run_that_is_still_going_cannot_be_resumed(in_process):
    args = ["bench", *in_process.args(), "--duration", "10m", "--out", "run"]
    command = in_process.spawn(*args)
    wait_for(in_process.servers)
    second = txi(*args, "--resume")
    assert (second.returncode, "still writing" in second.stderr) == (2, True)
    command.terminate()
    command.communicate(timeout=30)


def test_variants_have_their_own_start_and_leave_little_behind(tmp_path, monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(trial, "_now", lambda: f"{next(ticks):02}")
    with Scripted() as server:
        config = {"server": {"url": server.url}, "load": {"requests": 1, "concurrency": 1, "warmup": 0}}
        found = benchmark_matrix(config | {"matrix": {"workload.output_tokens": [1, 2, 3]}}, out=tmp_path)
    assert [report.started_at for report in found] == ["03", "04", "05"]  # The first three ticks are of the planning.
    assert sum(type(thing) is Driver for thing in gc.get_objects()) <= 1
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 500_000


def test_each_engine_of_a_matrix_looks_at_the_model_itself(in_process, tmp_path, monkeypatch):
    seen, inspect = [], server_groups.inspect_model
    monkeypatch.setattr(server_groups, "inspect_model", lambda *args: seen.append(args[0].engine) or inspect(*args))
    matrix = {"server.engine": ["vllm", "llamacpp"], "server.max_batch_size": [1, 2]}
    plan_servers(expand({"server": {"model": model_folder(tmp_path / "both"), "runtime": "process"}, "matrix": matrix}))
    assert seen == ["vllm", "llamacpp"]
