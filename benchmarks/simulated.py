"""A testbed in simulated time, on which txi's real runner and tuner run in a moment.

A subclass says what its servers would do: see `SimulatedTestbed.launch` and `SimulatedServer.stage`. Launches are
planned by txi's own planner, for assumed GPUs. Nothing is written for a trial.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from msgspec import structs

from txi_backend.answers.checker import AnswerCheck
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.config.slo import VALID_SHARE
from txi_backend.core.deadline import Deadline
from txi_backend.core.metrics import METRICS
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import LaunchError
from txi_backend.measuring.steps import Step
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import (
    ClientFacts,
    Requests,
    Resources,
    ServerFacts,
    SloCheck,
    Stage,
    Startup,
    Stats,
    Throughput,
    Tokens,
)
from txi_backend.measuring.store.stress_result import Scenario
from txi_backend.measuring.store.verification import Verification
from txi_backend.running.server_groups import ServerGroup, plan_servers
from txi_backend.running.testbed import Call, Downloads, Servers
from txi_backend.running.trial import Trial, mark_cut_short
from txi_backend.running.variants import Variant
from txi_backend.serving.facts import Gpu, ModelInfo
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.cards import assumed_gpus


class SimulatedServer(ABC):
    startup_s, removal_s = 120.0, 3.0
    failure: LaunchError | None = None
    """If set, the launch fails with it after `startup_s`."""
    request_s, burst_s = 1.0, 1.0
    """How long a warm-up and a burst take."""

    @abstractmethod
    def stage(self, run: RunConfig, step: Step) -> tuple[Stage, float]:
        """The stage's figures, from `stage_of`, and how long it takes in all. It raises `LaunchError` for a crash."""

    def answers(self) -> tuple[Verification, float]:
        """Its answers against the reference's, and how long their check takes."""
        return Verification("same", agreement=1.0), 20.0

    def stress(self, name: str) -> tuple[Scenario, float]:
        """How a scenario of a stress test ends, and how long it takes."""
        return Scenario(name, True, "Simulated."), 20.0

    def burst(self, count: int) -> str | None:
        """The error of that many requests at once, if any."""
        return None


class SimulatedTestbed(ABC):
    keeps_runs = False

    def __init__(self, gpus: str = "h100:8") -> None:
        self._gpus, self.time = gpus, 0.0
        self._workers: list[_Worker] = []

    @abstractmethod
    def launch(self, variant: Variant, launch: Launch) -> SimulatedServer:
        """A new server for this plan. It may also raise `LaunchError` at once."""

    def now(self) -> float:
        return self.time

    def sleep(self, seconds: float, deadline: Deadline) -> None:
        until = deadline.within(seconds)
        if isinstance(worker := threading.current_thread(), _Thread):
            worker.pause(until)
        else:
            self._run_workers(until, ())
        deadline.check()

    def plan(self, variants: list[Variant]) -> list[ServerGroup]:
        """A config that names no GPUs gets as few as its layout takes, as it would on a real host."""
        return plan_servers(variants, assume_gpu=self._gpus if _names_gpus(variants[0]) else self._one_gpu)

    @property
    def _one_gpu(self) -> str:
        return self._gpus.partition(":")[0]

    def gpus(self, config: ServerConfig) -> Sequence[Gpu]:
        return assumed_gpus(self._gpus)

    def idle_gpus(self, config: ServerConfig) -> Sequence[Gpu]:
        return self.gpus(config)

    def checkpoints(self, model: ModelInfo) -> tuple[tuple[ModelInfo, ...], tuple[Notice, ...]]:
        return (), ()

    def downloads(self, config: ServerConfig, launch: Launch) -> Downloads:
        return Downloads()

    def prefetch(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> None:
        deadline.check()

    @contextmanager
    def serve(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> Iterator["_Server"]:
        [group] = self.plan([variant])
        if not (launch := group.launch):
            raise group.error or LaunchError("a simulated testbed has no servers that already run")
        server = self.launch(variant, launch)
        try:
            self.sleep(server.startup_s, deadline)
            if server.failure:
                raise server.failure
            yield _Server(self, server, launch)
        finally:
            self.sleep(server.removal_s, Deadline(now=self.now))

    def open_worker(self) -> "_Worker":
        self._workers.append(worker := _Worker(self))
        return worker

    def wait(self, workers: Sequence[Any], deadline: Deadline) -> list[Any]:
        if workers:
            self._run_workers(deadline, workers)
        return [worker for worker in workers if not worker.thread]

    def _run_workers(self, until: Deadline, awaited: Sequence["_Worker"]) -> None:
        """Let the workers take turns, each when its sleep is over, until the deadline or the end of an awaited one."""
        while all(worker.thread for worker in awaited):
            threads = [worker.thread for worker in self._workers if worker.thread]
            first = min(threads, key=lambda thread: thread.wakes.left_s, default=None)
            if not first or first.wakes.left_s > until.left_s:
                self.time = max(self.time, until.at) if until.left_s else self.time
                return
            self.time = max(self.time, first.wakes.at) if first.wakes.left_s else self.time
            first.resume()


def _names_gpus(variant: Variant) -> bool:
    names = ("gpus", "device_ids", "num_shard", "data_parallel", "pipeline_parallel")
    server = variant.run.server
    return any(getattr(server, name, None) for name in names) or getattr(server, "replicas", 1) > 1


class _Thread(threading.Thread):
    """Runs only between `resume` and its next `pause`, so that one thread at a time has the clock."""

    def __init__(self, target: Any, wakes: Deadline) -> None:
        super().__init__(daemon=True)
        self._work, self.wakes = target, wakes
        self._turn, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self) -> None:
        self._turn.acquire()
        try:
            self._work()
        finally:
            self._paused.release()

    def resume(self) -> None:
        self._turn.release()
        self._paused.acquire()

    def pause(self, until: Deadline) -> None:
        self.wakes = until
        self._paused.release()
        self._turn.acquire()


class _EitherFlag(threading.Event):
    """A worker's own stop flag, which is also set when its caller's is."""

    def __init__(self, other: threading.Event) -> None:
        super().__init__()
        self._other = other

    def is_set(self) -> bool:
        return super().is_set() or self._other.is_set()


class _Worker:
    def __init__(self, testbed: SimulatedTestbed) -> None:
        self._testbed, self._servers, self._deadline = testbed, Servers(testbed), Deadline()
        self.thread: _Thread | None = None
        self._value: Any = None
        self._error: BaseException | None = None

    def start(self, call: Call, deadline: Deadline, reporter: Reporter) -> None:
        assert not self.thread, "a worker makes one call at a time"
        self._deadline, self._error = replace(deadline, stop=_EitherFlag(deadline.stop)), None

        def work() -> None:
            try:
                self._value = call(self._servers, self._deadline, reporter)
            except BaseException as error:
                self._error = error
            self.thread = None

        self.thread = _Thread(work, self._deadline.within(0))

    def stop(self) -> None:
        self._deadline.stop.set()

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._value

    def close(self) -> None:
        self.stop()
        self._testbed.wait([self], Deadline(now=self._testbed.now))
        self._servers.close()


class _Server:
    """A `SimulatedServer` as the runner sees it."""

    def __init__(self, testbed: SimulatedTestbed, server: SimulatedServer, launch: Launch) -> None:
        self.testbed, self.simulated, self.job = testbed, server, launch.model.job
        self.startup = Startup(ready=server.startup_s)
        self.facts = ServerFacts(
            launch.engine, model=launch.model.name, job=self.job, gpus=launch.gpu_count, replicas=launch.replicas
        )
        self.facts.context_tokens, self.facts.raised_limits = launch.context_tokens, {**launch.sized}

    @contextmanager
    def open_load(self, trial: Trial, deadline: Deadline, reporter: Reporter) -> Iterator["_Load"]:
        trial.begin(run := trial.variant.run_for(self.job), ())
        yield _Load(run, trial, self, deadline)

    def check_answers(self, check: AnswerCheck, run: RunConfig, deadline: Deadline, reporter: Reporter) -> Verification:
        found, seconds = self.simulated.answers()
        self.testbed.sleep(seconds * (1 + check.is_reference), deadline)  # A reference answers twice.
        return Verification("same", agreement=1.0, is_reference=True) if check.is_reference else found

    def check_responsive(self, when: str, timeout_s: float, deadline: Deadline, *, grace_s: float = 0) -> None:
        self.testbed.sleep(grace_s, deadline)

    def stress(self, name: str, play: object, deadline: Deadline) -> Scenario:
        found, seconds = self.simulated.stress(name)
        self.testbed.sleep(seconds, deadline)
        return found

    def log(self) -> list[str]:
        return []


@dataclass
class _Load:
    run: RunConfig
    trial: Trial
    server: _Server
    deadline: Deadline

    def warm_up(self) -> None:
        self.server.testbed.sleep(self.server.simulated.request_s, self.deadline)

    def try_requests(self, count: int, *, at_once: bool = False) -> str | None:
        self.server.testbed.sleep(self.server.simulated.burst_s, self.deadline)
        return self.server.simulated.burst(count)

    def measure(self, step: Step) -> Stage:
        report = self.trial.report
        self.deadline.check()
        stage, seconds = self.server.simulated.stage(self.run, step)
        report.stages.append(stage)
        try:
            self.server.testbed.sleep(seconds, self.deadline)
        except BaseException:
            mark_cut_short(stage)
            raise
        if len(stages := report.by_load()[stage.load]) > 1:
            report.pooled = [*(each for each in report.pooled if each.load != stage.load), _pooled(stages, self.run)]
        return stage


def stage_of(
    run: RunConfig,
    load: StageLoad,
    duration_s: float,
    requests_per_s: float,
    input_tokens: float,
    output_tokens: float,
    **metrics_ms: float | Stats,
) -> Stage:
    """A valid stage that measured for `duration_s`, with its SLO checked.

    `metrics_ms` are `ttft`, `tpot`, `itl` and `latency`. A plain number stands for every statistic of that metric.
    """
    count = max(round(duration_s * requests_per_s), 1)
    inputs, outputs = round(count * input_tokens), round(count * output_tokens) or None
    paces = (requests_per_s, requests_per_s, requests_per_s * input_tokens, requests_per_s * output_tokens or None)
    stage = Stage(load, duration_s, Requests(count), {}, Tokens(inputs, outputs, inputs, outputs), Throughput(*paces))
    for name, value in metrics_ms.items():
        metric, stats = METRICS[name], value if isinstance(value, Stats) else Stats(*[value] * 6)
        for field in (metric.field, *[metric.due_field] * metric.from_start):
            setattr(stage, field, stats)
    in_flight = load.concurrency or round(requests_per_s * (stage.latency_ms.mean if stage.latency_ms else 0) / 1000)
    stage.valid, stage.method, stage.client = True, "steady", ClientFacts(peak_in_flight=in_flight, method="steady")
    if price := run.load.price_per_hour:
        stage.resources = Resources(cost_per_million_tokens=price / 3600 / (paces[3] or paces[2]) * 1e6)
    stage.slo = _checks(stage, run)
    return stage


def _checks(stage: Stage, run: RunConfig) -> list[SloCheck]:
    checks = []
    for objective in run.objectives:
        value: float = objective.metric == VALID_SHARE
        if objective.statistic:
            stats = getattr(stage, METRICS[objective.metric].field)
            value = getattr(stats, objective.statistic, stats.p99)
        needed = objective.requests_needed if stage.requests.ok < objective.requests_needed else None
        kept = objective.allows(value)
        checks.append(SloCheck(objective.text, value, kept and not needed, needed if kept else None))
    return checks


def _pooled(stages: list[Stage], run: RunConfig) -> Stage:
    """There are no records to pool, so each figure is the stages' mean, weighted by their durations."""
    weights = [stage.duration_s or 0 for stage in stages]

    def mean(name: str) -> Any:
        parts = [getattr(stage, name) for stage in stages]
        columns = zip(*map(structs.astuple, parts), strict=True) if parts[0] else ()
        return parts[0] and type(parts[0])(*(None if None in each else fmean(each, weights) for each in columns))

    names = ["throughput", "resources", *(name for name in Stage.__struct_fields__ if name.endswith("_ms"))]
    pooled = structs.replace(stages[-1], **{name: mean(name) for name in names}, duration_s=sum(weights))
    pooled.requests = Requests(sum(stage.requests.ok for stage in stages))
    pooled.slo = _checks(pooled, run)
    return pooled
