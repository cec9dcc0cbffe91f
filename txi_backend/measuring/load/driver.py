"""Drives one server through a run's stages. The load runs on a thread of its own; the caller's thread watches it."""

import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from txi_backend.config.run import LoadConfig, WorkloadConfig
from txi_backend.config.secrets import is_secret_name, remember
from txi_backend.config.values import Notice, Reporter, Target
from txi_backend.errors import InputError
from txi_backend.measuring.distributions import Values
from txi_backend.measuring.load.alarm import now_us
from txi_backend.measuring.load.plan import ENDLESS, Plan, split
from txi_backend.measuring.load.pool import connection_limit
from txi_backend.measuring.load.runner import Outcome, Runner
from txi_backend.measuring.load.stages import Extent, Reading, extent, is_stable, stage_loads
from txi_backend.measuring.load.supply import Prepared, Supply, preparer
from txi_backend.measuring.load.workers import Workers
from txi_backend.measuring.records import StageLoad
from txi_backend.measuring.results import ClientFacts
from txi_backend.protocols.bodies import Sampling, check_sampling, takes_ignore_eos

if TYPE_CHECKING:
    from txi_backend.measuring.workloads.workload import Workload

_WATCH_S = 0.25
_SWITCH_S = 0.0002
_MOST_AHEAD_CONNECTIONS = 1024


class Driver:
    """Raises `InputError` at once for a setting that this server, or this machine, cannot honour."""

    def __init__(
        self,
        target: Target,
        workload: "Workload",
        config: WorkloadConfig,
        load: LoadConfig,
        reporter: Reporter,
        alive: Callable[[], bool] = lambda: True,
    ) -> None:
        sampling = Sampling(
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            seed=config.seed,
            ignore_eos=config.ignore_eos,
            eos_token_id=config.eos_token_id,
            beam_width=config.beam_width,
            extra_body=config.extra_body,
        )
        check_sampling(target, workload.api, not config.no_stream, sampling)
        self.warnings = list(_unheeded(target, config))
        self._target, self._workload, self._load, self._reporter, self._alive = target, workload, load, reporter, alive
        self._seed = random.randrange(2**31) if config.seed is None else config.seed
        self._secrets = [value for name, value in config.headers.items() if is_secret_name(name)]
        self._secrets += [target.api_key] if target.api_key else []
        remember(*self._secrets)
        stream = not config.no_stream
        self._prepare = preparer(target, workload.api, stream, sampling, config.headers, config.save_outputs)
        self._supply = Supply(self._requests())
        self._latency_s = 0.1  # Of the last stage. It sizes what the next one prepares.
        self._stopped = False
        self._running: Runner | Workers | None = None
        for stage in stage_loads(load):
            self._slots(stage, extent(load, stage, workload.size).at_most, load.workers)

    def warm_up(self) -> None:
        """One request unless `warmup` says otherwise, at the first stage's concurrency. Nothing is recorded."""
        count = 1 if self._load.warmup is None else self._load.warmup
        if not count:
            return
        slots = min(count, stage_loads(self._load)[0].concurrency or 8, connection_limit(count))
        plan = Plan(
            url=self._target.url,
            stage=-1,
            slots=slots,
            at_least=count,
            at_most=count,
            until_s=0,
            timeout_s=self._load.request_timeout,
            connections=slots,
            ahead=count,
        )
        outcome, _ = self._watch(Runner(plan, self._supply), "warm-up", Extent(count, count, 0), None)
        if outcome.last_error and not self._stopped:
            self.warnings.append(Notice("warmup_failed", f"A warm-up request failed: {outcome.last_error}"))

    def stop(self) -> None:
        """End the running stage, and every later one, at once. Safe from a signal handler or another thread."""
        self._stopped = True
        if running := self._running:
            running.stop()

    def run(
        self,
        index: int,
        stage: StageLoad,
        records_path: Path,
        outputs_path: Path | None = None,
        *,
        start_at: float | None = None,
    ) -> ClientFacts:
        """Run one stage, appending its records. They count seconds from `start_at`, a Unix time, where it is given."""
        load = self._load
        span = extent(load, stage, self._workload.size)
        plan = self._plan(index, stage, span, records_path, outputs_path)
        supply = self._supply
        if load.replay:
            supply = Supply(self._prepare(prompt, index > 0) for prompt in self._workload.trace())
        else:
            self._workload.take(span.at_most)  # Draws nothing, but does now what tokenizing those prompts may need.
        plans = split(plan, load.workers)
        # Connections opened much earlier would be closed as idle.
        while start_at and not self._stopped and start_at - time.time() > 4:
            time.sleep(0.05)
        runner = Workers(plans, supply) if len(plans) > 1 else Runner(plan, supply)
        wave = (1 if plan.paced else plan.slots) if load.until_stable else None
        outcome, settled = self._watch(runner, _label(stage, load), span, start_at, wave)
        lags = Values(lag / 1000 for lag in outcome.lags_us).stats()
        return ClientFacts(outcome.cpu_share, lags, outcome.peak_in_flight, outcome.reused_prompts, settled)

    def _requests(self) -> Iterator[Prepared]:
        while True:
            reused = self._workload.reused
            (prompt,) = self._workload.take(1)
            yield self._prepare(prompt, self._workload.reused > reused)

    def _slots(self, stage: StageLoad, most: int, workers: int) -> int:
        wanted = min(stage.concurrency or ENDLESS, most)
        limit = connection_limit(ceil(wanted / workers)) * workers
        if wanted > limit and not (stage.rate or self._load.replay):
            raise InputError(
                f"{wanted} open requests need as many sockets, and the limit on open files allows {limit}; "
                "raise it with `ulimit -n`, add --workers, or lower --concurrency"
            )
        return min(wanted, limit)

    def _plan(self, index: int, stage: StageLoad, span: Extent, records: Path, outputs: Path | None) -> Plan:
        load = self._load
        slots = self._slots(stage, span.at_most, load.workers)
        connections = slots
        if stage.rate or load.replay:
            expected = ceil(1.5 * (stage.rate or 0) * self._latency_s) + 8
            connections = min(slots, expected, _MOST_AHEAD_CONNECTIONS * load.workers)
        seconds = min(span.until_s, 1.5) if span.enough < ENDLESS else span.until_s
        expected = ceil(1.2 * seconds * (stage.rate or slots / self._latency_s)) + connections
        return Plan(
            url=self._target.url,
            stage=index,
            slots=slots,
            at_least=span.at_least,
            at_most=span.at_most,
            until_s=span.until_s,
            timeout_s=load.request_timeout,
            connections=connections,
            ahead=min(max(span.at_least, expected), span.at_most),
            rate=stage.rate,
            burstiness={"poisson": 1.0, "bursty": load.burstiness}.get(load.arrival),
            replay=load.replay,
            seed=hash((self._seed, index)),
            records_path=str(records.absolute()),
            outputs_path=str(outputs.absolute()) if outputs else None,
            secrets=self._secrets,
        )

    def _watch(
        self, runner: Runner | Workers, label: str, span: Extent, start_at: float | None, wave: int | None = None
    ) -> tuple[Outcome, bool | None]:
        """Also gives whether the figures settled; None unless a `wave` of requests is given to judge that by."""
        result: Future[Outcome] = Future()

        def run() -> None:
            try:
                result.set_result(runner.run(lambda: start_at))
            except BaseException as error:
                result.set_exception(error)

        self._running = runner
        if self._stopped:
            runner.stop()
        readings, settled = [Reading()], None if wave is None else False
        thread = threading.Thread(target=run, name="txi-load", daemon=True)
        # Progress bars and samplers share the interpreter, and by default could hold it for 5 ms at a time.
        switch_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_S)
        thread.start()
        try:
            while not _ends_within(result, _WATCH_S):
                if not self._alive():
                    self.stop()
                elapsed = max(now_us() - runner.started, 0) / 1e6 if runner.started else 0.0
                if wave and not settled:
                    readings.append(Reading(elapsed, runner.done, runner.latency_us / 1e6))
                    settled = is_stable(readings, wave)
                if settled or (runner.done >= span.enough and elapsed >= 1):
                    runner.finish()
                self._reporter.progress(label, *_progress(span, runner.done, elapsed))
        finally:
            runner.stop()
            _ends_within(result, 30)
            sys.setswitchinterval(switch_s)
            self._running = None
        total = _progress(span, 0, 0)[1]
        self._reporter.progress(label, total, total)
        if runner.done:
            self._latency_s = max(runner.latency_us / runner.done / 1e6, 1e-4)
        return result.result(0), settled


def _ends_within(result: Future[Outcome], seconds: float) -> bool:
    try:
        result.exception(seconds)
    except TimeoutError:
        return False
    return True


def _progress(span: Extent, done: int, elapsed: float) -> tuple[float, float]:
    """In requests for a stage that has a count, and otherwise in percent."""
    if span.at_least == span.at_most < ENDLESS:
        return done, span.at_most
    share = max(elapsed / span.until_s if span.until_s else 0, done / min(span.at_most, span.enough))
    return round(99 * min(share, 1)), 100


def _label(stage: StageLoad, load: LoadConfig) -> str:
    pace = f"{stage.rate:g} requests/s" if stage.rate else "replay" if load.replay else ""
    cap = f"concurrency {stage.concurrency}" if stage.concurrency else ""
    return ", ".join(filter(None, (pace, cap))) or "all at once"


def _unheeded(target: Target, config: WorkloadConfig) -> Iterator[Notice]:
    if target.job != "generate":
        return
    if (config.top_p or config.top_k) and not config.temperature:
        yield Notice("sampling_ignored", "top_p and top_k do nothing at temperature 0; set temperature to sample.")
    # It is on by default, and then `short_replies` says so where it mattered.
    if config.ignore_eos and "ignore_eos" in config.model_fields_set and not takes_ignore_eos(target):
        name = target.engine or "This server"
        yield Notice("ignore_eos_unsupported", f"{name} takes no ignore_eos in a request, so replies may end early.")
