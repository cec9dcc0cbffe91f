"""`run_trial`: sharing a server, going on, deadlines, and workers, in simulated time and as child processes."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support import wait_for
from tests.support.models import model_folder
from tests.support.scripted import Scripted
from tests.support.simulated import FormulaTestbed
from txi_backend import LaunchError
from txi_backend.answers.checker import AnswerCheck
from txi_backend.core.deadline import Deadline, Stopped, stoppable
from txi_backend.core.types import Reporter
from txi_backend.measuring.search import Search
from txi_backend.measuring.steps import Sweep
from txi_backend.running.live import LIVE
from txi_backend.running.runner import run_trial
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import expand


@pytest.fixture
def searching(tmp_path):
    """Returns a function that makes a trial with these server settings, for a simulated testbed."""
    model, rest = model_folder(tmp_path / "model"), {"load": {"search": True}, "slo": "tpot.p95<30ms"}
    return lambda **server: Trial(expand({"server": {"model": model, "engine": "vllm", **server}, **rest})[0], None)


def test_trials_share_a_server_and_a_second_call_goes_on(searching):
    testbed, first = FormulaTestbed(), searching()
    with Servers(testbed) as servers:
        given = servers, Deadline(now=testbed.now), Reporter()
        stages = len(run_trial(first, Search(), *given).stages)
        report = run_trial(first, None, *given, AnswerCheck(Path("unused")))
        assert (len(report.stages), report.verification.verdict, report.passed) == (stages, "same", True)
        assert 75 <= report.capacity.concurrency < 80
        run_trial(searching(), Search(), *given)
        assert len(testbed.launches) == 1
        run_trial(searching(dtype="float16"), Search(), *given)
        assert len(testbed.launches) == 2


@pytest.mark.parametrize(("seconds", "stages"), [(60, 0), (128, 2)])
def test_a_deadline_ends_a_trial_and_another_call_finishes_it(searching, seconds, stages):
    testbed, trial = FormulaTestbed(), searching()
    with Servers(testbed) as servers:
        report = run_trial(trial, Search(), servers, Deadline(seconds, now=testbed.now), Reporter())
        assert (trial.stopped, trial.error, report.complete, len(report.stages)) == (True, None, False, stages)
        assert run_trial(trial, Search(), servers, Deadline(now=testbed.now), Reporter()).passed
        assert all(stage.valid for stage in report.stages)


def test_simulated_workers_run_side_by_side_and_can_be_stopped(searching):
    testbed, order = FormulaTestbed(), []
    forever, workers = Deadline(now=testbed.now), [testbed.open_worker() for _ in range(3)]
    for number, worker in enumerate(workers):
        reporter = Reporter(stage=lambda stage, number=number: order.append(number))
        worker.start(partial(run_trial, searching(), Search()), forever, reporter)
    assert testbed.wait(workers, forever.within(130)) == [] and testbed.now() == 130 and order[:3] == [0, 1, 2]
    workers[2].stop()
    assert testbed.wait(workers, forever) == workers[2:] and testbed.now() == 130 and not workers[2].result().complete
    testbed.wait(workers[:1], forever)
    ended = testbed.now()
    testbed.wait(workers[1:2], forever)
    assert testbed.now() == ended and workers[0].result().passed and workers[1].result().passed


def test_a_call_that_blocks_is_left_when_the_flag_is_set():
    deadline, never = Deadline(), threading.Event()
    with pytest.raises(Stopped):
        stoppable(lambda: (deadline.stop.set(), never.wait(60)), deadline.watching(Reporter()))
    never.set()


def trial_in(folder, tree):
    folder.mkdir()
    (folder / "requests.jsonl").touch()
    return Trial(expand(tree)[0], folder, kept=False)


def test_a_child_process_streams_its_stages_stops_when_told_and_tells_of_its_death(tmp_path):
    worker, seen = LIVE.open_worker(), []
    try:
        with Scripted() as server:
            tree = {"server": {"url": server.url}, "workload": {"output_tokens": 2}}
            trial = trial_in(tmp_path / "short", tree | {"load": {"requests": 2, "concurrency": [1, 2]}})
            worker.start(partial(run_trial, trial, Sweep()), Deadline(), Reporter(stage=seen.append))
            assert LIVE.wait([worker], Deadline().within(120)) == [worker]
            assert worker.result().stages == seen and [stage.requests.ok for stage in seen] == [2, 2]

            trial = trial_in(tmp_path / "long", tree | {"load": {"duration": "10m", "concurrency": 1, "warmup": 0}})
            stopping = replace(Reporter(), progress=lambda *_: worker.stop())
            worker.start(partial(run_trial, trial, Sweep()), Deadline(), stopping)
            assert LIVE.wait([worker], Deadline().within(120)) == [worker]
            assert not worker.result().complete and not worker.result().stages[0].valid

        worker.start(exit_at_once, Deadline(), Reporter())
        LIVE.wait([worker], Deadline().within(120))
        with pytest.raises(LaunchError, match="died with code 9"):
            worker.result()
    finally:
        worker.close()


def exit_at_once(servers, deadline, reporter):
    os._exit(9)


PARENT = """
import json
from tests.running.test_trials import *
worker = LIVE.open_worker()
tree = {"server": json.loads(sys.argv[1]), "load": {"duration": "10m", "concurrency": 1}}
trial = trial_in(Path("run").absolute(), tree)
worker.start(partial(run_trial, trial, Sweep()), Deadline(), Reporter())
LIVE.wait([worker], Deadline())
"""


@pytest.mark.slow
def test_the_child_and_its_server_go_when_the_parent_is_killed(in_process):
    server = in_process.config()
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "-c", PARENT, json.dumps(server, default=str)], env=env) as parent:
        try:
            wait_for(lambda: Path("run/config.yaml").exists() and in_process.servers(), timeout=120)
            children = psutil.Process(parent.pid).children()
        finally:
            parent.send_signal(signal.SIGKILL)
    assert children
    wait_for(lambda: not in_process.servers() and not any(map(is_alive, children)), timeout=60)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
