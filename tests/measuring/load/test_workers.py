"""Workers as processes and as pods. A pod is the real worker program, with a clock of its own, behind a TCP socket."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from tests.support import command_of
from tests.support.scripted import Scripted
from txi_backend import __version__
from txi_backend.config.run import LoadConfig, WorkloadConfig
from txi_backend.core.channel import WAITING, Channel
from txi_backend.core.types import Reporter, Target
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring.load import coordinator
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.workloads.workload import open_workload
from txi_backend.serving.runtimes.process import free_port

POD = """
import sys, time
from txi_backend.core import channel
from txi_backend.measuring.load.worker import serve
channel.POD_PORT, true_time = int(sys.argv[1]), time.time
time.time = lambda: true_time() + float(sys.argv[2])
serve()
"""


def start_pods(stack, clocks_s):
    started = []
    for ahead_s in clocks_s:
        port = free_port()
        command = [sys.executable, "-c", POD, str(port), str(ahead_s)]
        pod = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(pod.kill)
        started.append((pod, port))
    for pod, port in started:
        assert pod.stdout.readline().strip() == WAITING
        channel = stack.enter_context(closing(Channel(socket.create_connection(("127.0.0.1", port)), 60)))
        assert channel.receive(str) == __version__
        yield channel


@contextmanager
def driving(server, workload, load, pod_clocks_s=(), skipped=0):
    target, config = Target(server.url, "tgi", "generate", "scripted"), WorkloadConfig(output_tokens=1, **workload)
    opened = open_workload(config, target, None, Reporter())
    with ExitStack() as stack:
        pods = list(start_pods(stack, pod_clocks_s))
        with closing(Driver(target, opened, config, load, Reporter(), skipped=skipped, pods=pods)) as driver:
            yield driver


def prompts(server):
    return [call.json["inputs"] for call in server.calls]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def our_workers():
    return [child for child in psutil.Process().children() if "load.worker" in " ".join(command_of(child))]


def test_a_seed_gives_the_same_prompts_for_any_number_of_workers(tmp_path):
    sent = []
    for workers in (1, 3):
        load = LoadConfig(concurrency="4,1,5", requests=7, workers=workers)
        with Scripted() as server, driving(server, {"seed": 5, "input_tokens": "4-9"}, load, skipped=3) as driver:
            driver.warm_up()
            used = [driver.run(k, stage, tmp_path / "r").prompts_used for k, stage in enumerate(stage_loads(load))]
        assert used == [11, 18, 25] and not our_workers()
        sent.append(sorted(prompts(server)))
    assert sent[0] == sent[1] and len(set(sent[0])) == 22


def test_pods_with_several_processes_send_each_row_once_and_hand_back_their_files(tmp_path):
    dataset, load = tmp_path / "rows.txt", LoadConfig(concurrency="5,2", requests=11, workers=2)
    dataset.write_text("".join(f"row {n}\n" for n in range(40)))
    with Scripted() as server, driving(server, {"dataset": dataset, "save_outputs": True}, load, [0, 0]) as driver:
        dataset.unlink()
        driver.warm_up()
        for index, stage in enumerate(stage_loads(load)):
            driver.run(index, stage, tmp_path / "records", tmp_path / "outputs")
    rows = [int(line["input"][0].split()[1]) for line in lines(tmp_path / "outputs")]
    assert (sorted(rows[:11]), sorted(rows[11:])) == (list(range(1, 12)), list(range(12, 23)))
    assert len({(record["stage"], record["id"]) for record in lines(tmp_path / "records")}) == 22


def test_pods_with_different_clocks_replay_one_trace_with_its_shared_prefixes(tmp_path):
    trace, load = tmp_path / "trace.jsonl", LoadConfig(replay=1)
    rows = [{"timestamp": 50 * n, "input_length": 600, "hash_ids": [0, n + 1]} for n in range(4)]
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    scripted = Scripted(max_input_tokens=2000, max_total_tokens=4000)
    with scripted as server, driving(server, {"dataset": trace}, load, [-1000, 1000]) as driver:
        driver.warm_up()
        for index in range(2):
            driver.run(index, stage_loads(load)[0], tmp_path / "records")
    first = sorted(record["due_s"] for record in lines(tmp_path / "records") if record["stage"] == 0)
    assert first == pytest.approx([0, 0.05, 0.1, 0.15], abs=1e-4)
    starts = [" ".join(prompt.split()[:512]) for prompt in prompts(server)]
    assert (len(set(starts[1:5])), len(set(starts[5:])), len(set(starts)), len(set(prompts(server)))) == (1, 1, 3, 9)


@pytest.mark.parametrize(
    ("pod_clocks_s", "fault", "said"),
    [((), signal.SIGKILL, "a load worker died"), ([0, 0], signal.SIGSTOP, "load pod broke .*silent")],
)
def test_a_lost_worker_stops_the_others_and_their_records_are_kept(tmp_path, monkeypatch, pod_clocks_s, fault, said):
    load = LoadConfig(concurrency=2, duration=60, burst=True, workers=1 if pod_clocks_s else 2)

    def script(call):
        if call.number == 10:
            monkeypatch.setattr(coordinator, "SILENCE_S", 1.5 if fault == signal.SIGSTOP else 60)
            os.kill(victim, fault)

    with Scripted(script) as server, driving(server, {}, load, pod_clocks_s) as driver:
        victim = our_workers()[0].pid
        with pytest.raises(TxiError, match=said):
            driver.run(0, stage_loads(load)[0], tmp_path / "records")
    assert any(record["error"] is None for record in lines(tmp_path / "records"))


def test_a_pod_refuses_a_dataset_whose_images_it_does_not_have(tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "What is this?", "image": "a.png"}')
    refused = pytest.raises(LaunchError, match=r"cannot run this workload: .*a\.png is missing")
    with Scripted() as server, refused, driving(server, {"dataset": tmp_path / "rows.jsonl"}, LoadConfig(), [0]):
        pass
