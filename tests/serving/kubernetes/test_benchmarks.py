"""The load runs inside a real cluster, and its records come back."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support import GENERATOR, need, txi, wait_for
from tests.support.offhost import PACKAGES, lines_of, succeeded

pytestmark = pytest.mark.kubernetes


def most_at_once(records):
    return max(sum(other["sent_s"] <= one["sent_s"] < other["done_s"] for other in records) for one in records)


def test_a_real_model_from_a_filled_cache_is_benchmarked_by_two_pods(cluster, images, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    try:
        snapshot = Path(snapshot_download(GENERATOR, local_files_only=True, allow_patterns=["model.safetensors"]))
    except OSError:
        need(False, f"{GENERATOR} is not in the cache, and the cluster has no network to fetch it")
    shutil.copytree(snapshot, tmp_path / "node" / "hub" / snapshot.relative_to(snapshot.parents[2]))
    settings = {
        "model": GENERATOR,
        "engine": "builtin",
        "image": images["builtin"],
        "volumes": [f"{PACKAGES}:/site:ro"],
        "environment": ["PYTHONPATH=/site"],
        "kubernetes": {"cache_path": str(tmp_path / "node")},
    }
    load = ["--pods", 2, "--concurrency", 4, "--requests", 8, "--input-tokens", 16, "--output-tokens", 4]
    done = succeeded(txi("bench", *cluster.args(**settings), *load, "--out", "run", "--json", timeout=280))
    report, records = json.loads(done.stdout), lines_of("run/requests.jsonl")
    [stage] = report["stages"]
    assert (report["valid"], report["server"]["runtime"], stage["requests"]["ok"]) == (True, "kubernetes", 8)
    assert (stage["tokens"]["input"], stage["tokens"]["output"], "Uploading" in done.stderr) == (128, 32, False)
    assert len({record["id"] for record in records}) == 8 and most_at_once(records) == 4
    slowest = max(record["first_token_s"] - record["sent_s"] for record in records)
    assert stage["ttft_ms"]["max"] == pytest.approx(1000 * slowest, abs=0.01)
    started = [event["involvedObject"]["name"] for event in cluster.get("events") if event["reason"] == "Started"]
    assert len({name for name in started if "-load-" in name}) == 2
    cluster.emptied()


def test_pods_share_a_dataset_and_one_schedule_across_replicas(cluster):
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": f"row {n}"}) + "\n" for n in range(24)))
    load = ["--pods", 2, "--workers", 2, "--rate", 20, "--set", "load.arrival=constant", "--requests", 24]
    rest = ["--warmup", 0, "--dataset", "rows.jsonl", "--output-tokens", 2, "--set", "workload.save_outputs=true"]
    args = [*cluster.args(replicas=2), "--api-key", "sesame-street"]
    said = txi("bench", *args, *load, *rest, "--out", "run").stderr
    records = lines_of("run/requests.jsonl")
    assert [record["error"] for record in records] == [None] * 24, said
    assert sorted(record["due_s"] for record in records) == pytest.approx([n / 20 for n in range(24)], abs=1e-4)
    sent = Path("run/outputs.jsonl").read_text()
    assert [sent.count(f'"row {n}"') for n in range(24)] == [1] * 24
    assert Path("run/server.log").read_text().count("==> ") == 2
    assert not [path for path in Path("run").iterdir() if "sesame-street" in path.read_text()]
    cluster.emptied()


def test_pods_hold_conversations_whose_history_grows(cluster):
    load = ["--pods", 2, "--users", 4, "--turns", 3, "--requests", 24, "--input-tokens", 8, "--output-tokens", 4]
    done = succeeded(txi("bench", *cluster.args(), *load, "--out", "run", "--json"))
    [stage] = json.loads(done.stdout)["stages"]
    lengths = [turn["mean_input_tokens"] for turn in stage["turns"]]
    assert stage["load"]["users"] == 4 and len(lengths) == 3 and lengths[0] < lengths[1] < lengths[2]
    assert len({(record["session"], record["turn"]) for record in lines_of("run/requests.jsonl")}) == 24
    cluster.emptied()


def test_an_interrupt_brings_the_finished_requests_back(cluster):
    load = ["--pods", 2, "--concurrency", "1,3", "--requests", 400, "--output-tokens", 2, "--out", "run"]
    command = cluster.spawn("bench", *cluster.args(scripted="--ttft-ms 100"), *load)

    wait_for(lambda: Path("run/config.yaml").exists() or command.poll() is not None, timeout=200)
    [server] = cluster.get("pods", "-l", "txi/role=server")
    proxy = f"/api/v1/namespaces/{cluster.user}/pods/{server['metadata']['name']}:80/proxy/metrics"
    wait_for(lambda: int(cluster.kubectl("get", "--raw", proxy).split()[1]) > 6)
    os.kill(command.pid, signal.SIGINT)
    said = command.communicate(timeout=100)[1]
    [stage] = json.loads(Path("run/report.json").read_text())["stages"]
    assert (command.returncode, stage["valid"]) == (130, False), said
    assert 3 <= stage["requests"]["ok"] < 400
    cluster.emptied()


def test_parallel_variants_run_at_once_and_one_without_a_gpu_waits_its_turn(cluster):
    cluster.give_node("amd.com/gpu", 2)
    config = {
        "server": cluster.config(device="rocm", gpus=1),
        "load": {"concurrency": 1, "requests": 2},
        "matrix": {"server.max_batch_size": [1, 2, 3]},
    }
    Path("matrix.json").write_text(json.dumps(config))
    done = succeeded(txi("bench", "-c", "matrix.json", "--parallel", 3, "--out", "run", "--json", timeout=280))
    assert [json.loads(line)["stages"][0]["requests"]["ok"] for line in done.stdout.splitlines()] == [2, 2, 2]
    assert "Waiting for an earlier variant to end" in done.stderr and "Insufficient amd.com/gpu" in done.stderr
    cluster.emptied()
