"""The real testbed: this machine's clock, and servers that txi launches or reaches."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from txi_backend.answers.checker import AnswerCheck, check_answers
from txi_backend.client.calls import first_request
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.deadline import CHECK_S, Deadline, stoppable
from txi_backend.core.types import Notice, Reporter, TaskKind
from txi_backend.errors import LaunchError, RequestError
from txi_backend.measuring.store.results import ServerFacts, Startup
from txi_backend.measuring.store.stress_result import Scenario
from txi_backend.measuring.store.verification import Verification
from txi_backend.running.measure import open_load
from txi_backend.running.ready_server import ReadyServer, connected
from txi_backend.running.server_groups import ServerGroup, fetch_for, plan_servers
from txi_backend.running.testbed import Downloads, Load, Server, Worker
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.running.workers import ChildProcess, wait_for_any
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.devices.selection import is_idle
from txi_backend.serving.facts import Gpu, ModelInfo
from txi_backend.serving.launch import Launch
from txi_backend.serving.lifecycle import image_to_pull, model_to_download
from txi_backend.serving.models.checkpoints import find_checkpoints
from txi_backend.serving.runtimes import observe


class LiveTestbed:
    keeps_runs = True

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float, deadline: Deadline) -> None:
        until = deadline.within(seconds)
        while left_s := until.left_s:
            time.sleep(min(left_s, CHECK_S))
        deadline.check()

    def plan(self, variants: list[Variant]) -> list[ServerGroup]:
        return plan_servers(variants)

    def gpus(self, config: ServerConfig) -> Sequence[Gpu]:
        return discover(config.host_root, os.environ).gpus

    def idle_gpus(self, config: ServerConfig) -> Sequence[Gpu]:
        host, runtimes = observe(config)
        leased = (server for runtime in runtimes.values() for server in runtime.instances() if server.lease.gpus)
        held = frozenset(key for server in leased if server.exit() is None for key in server.lease.gpus)
        return [gpu for gpu in host.inventory.gpus if is_idle(gpu, held)]

    def checkpoints(self, model: ModelInfo) -> tuple[tuple[ModelInfo, ...], tuple[Notice, ...]]:
        return find_checkpoints(model)

    def downloads(self, config: ServerConfig, launch: Launch) -> Downloads:
        return Downloads(model_to_download(launch), image_to_pull(config, launch))

    def prefetch(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> None:
        fetch_for(variant, deadline.watching(reporter))

    @contextmanager
    def serve(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> Iterator[Server]:
        run, watched = variant.run, deadline.watching(reporter)
        watched.check()
        headers = run.workload.headers
        with connected(run.server, watched, headers=headers, demand=variant.demand, model=variant.model) as ready:
            yield LiveServer(ready)

    def open_worker(self) -> Worker:
        return ChildProcess(self)

    def wait(self, workers: Sequence[Worker], deadline: Deadline) -> list[Worker]:
        return [*wait_for_any([worker for worker in workers if isinstance(worker, ChildProcess)], deadline)]


LIVE = LiveTestbed()


@dataclass(frozen=True)
class LiveServer:
    ready: ReadyServer

    @property
    def facts(self) -> ServerFacts:
        return self.ready.facts

    @property
    def startup(self) -> Startup:
        return self.ready.startup

    @property
    def job(self) -> TaskKind:
        return self.ready.target.job

    def open_load(self, trial: Trial, deadline: Deadline, reporter: Reporter) -> AbstractContextManager[Load]:
        return open_load(self.ready, trial, deadline, reporter)

    def check_answers(self, check: AnswerCheck, run: RunConfig, deadline: Deadline, reporter: Reporter) -> Verification:
        found = check_answers(check, self.ready.subject, run, deadline.watching(reporter))
        if not found.passed and self.ready.instance:  # A server that hung has crashed, whatever it answered before.
            self.check_responsive("while its answers were checked", run.load.request_timeout, deadline)
        return found

    def check_responsive(self, when: str, timeout_s: float, deadline: Deadline, *, grace_s: float = 0) -> None:
        self.ready.check_alive(when, grace_s)
        try:
            stoppable(partial(first_request, self.ready.target, timeout_s), deadline.watching(Reporter()))
        except RequestError as error:
            self.ready.check_alive(when, grace_s=1)
            raise LaunchError(f"It stopped answering {when}: {error}") from None

    def stress(self, name: str, play: Callable[[ReadyServer], Scenario], deadline: Deadline) -> Scenario:
        return play(self.ready)

    def log(self) -> Iterator[str]:
        return self.ready.log()
