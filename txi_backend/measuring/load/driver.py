"""Drives one server through a run's stages. The load runs on a thread of its own; the caller's thread watches it."""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from math import ceil
from pathlib import Path

from msgspec.structs import replace

from txi_backend.config.run import LoadConfig, WorkloadConfig
from txi_backend.config.slo import Objective
from txi_backend.core.channel import Channel
from txi_backend.core.concurrency import in_thread
from txi_backend.core.metrics import PER_REQUEST
from txi_backend.core.secrets import is_secret_name, remember, remembered
from txi_backend.core.types import Notice, Reporter, Target
from txi_backend.errors import InputError
from txi_backend.measuring.figures.distributions import Values
from txi_backend.measuring.load.coordinator import Coordinator, SharedStage, WorkerSetup
from txi_backend.measuring.load.mix import turn_shares
from txi_backend.measuring.load.pool import connection_limit
from txi_backend.measuring.load.quota import Quota
from txi_backend.measuring.load.request_queue import sampling_of
from txi_backend.measuring.load.runner import SWITCH_INTERVAL_S, Outcome, Runner
from txi_backend.measuring.load.schedule import ENDLESS, Phase, Progress, StageSpec
from txi_backend.measuring.load.sender import Sender, open_sender
from txi_backend.measuring.load.stages import (
    OPENING_S,
    WARMING_S,
    StageLength,
    StopRule,
    is_warm,
    method,
    search_length,
    stage_length,
    stage_loads,
)
from txi_backend.measuring.load.timing import now_us
from txi_backend.measuring.load.users import UserSender
from txi_backend.measuring.load.worker_count import BUSY, Pace, needed_workers, spare_workers
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import ClientFacts
from txi_backend.measuring.wording import load_phrase
from txi_backend.measuring.workloads.conversations import Conversations
from txi_backend.measuring.workloads.workload import Workload, constrains_output
from txi_backend.protocols.fields import constrains, ignored
from txi_backend.protocols.requests import check_sampling
from txi_backend.protocols.servers import wire_facts

_WATCH_S, _SHOW_S = 0.05, 0.25
_MOST_AHEAD_CONNECTIONS = 1024
_FEWEST_RATE_SOCKETS = 32
_MOST_PAUSES = 100


class Driver:
    """Runs stages against one server, from this process or through workers. Close it to end the workers.

    It raises `InputError` at once for a setting that the server or this machine cannot honour. `skipped` is the number
    of prompts that an earlier attempt at this run has used. `pods` are channels to the pods that send the load, if
    there are any. Each pod runs `load.workers` processes, and `target.url` must then be the server's URL for pods.
    """

    def __init__(
        self,
        target: Target,
        workload: Workload,
        config: WorkloadConfig,
        load: LoadConfig,
        reporter: Reporter,
        skipped: int = 0,
        pods: Sequence[Channel] = (),
    ) -> None:
        check_sampling(target, workload.api, not config.no_stream, sampling_of(config))
        self._workers, self._grows = (load.workers or 1) * (len(pods) or 1), not (load.workers or pods)
        self._config, self._pace, self._cpu_share = config, Pace(), 0.0
        self.warnings = list(_ineffective_settings(target, workload.api, config))
        self._target, self.workload, self._load, self._reporter = target, workload, load, reporter
        self._seed = random.randrange(2**31) if config.seed is None else config.seed
        remember(*(value for name, value in config.headers.items() if is_secret_name(name)), target.api_key)
        self._streams = not config.no_stream and target.job == "generate"
        self.started_s = 0.0
        """When the last stage's clock began, on the monotonic clock."""
        self._latency_s = 0.1  # The last stage's mean, which decides how much the next one prepares.
        self._stopped = False
        self._quota = Quota(reporter, lambda: self._stopped)
        self._running: Runner | SharedStage | None = None
        self._talks = workload if isinstance(workload, Conversations) else None
        self._rows = None if self._talks else workload.size  # A conversation that is held again is like a new one.
        # A replay is its own mix.
        self._turn_shares = turn_shares(self._talks) if self._talks and not load.replay else []
        self._chunk_s = 0.0
        if self._talks and load.replay:
            self._talks.by_start()  # It refuses a file without times.
        for stage in stage_loads(load):
            self._slots(stage, stage_length(load, stage, self._rows))
        self._sender = self._open_sender(skipped, pods)

    def _open_sender(self, position: int, pods: Sequence[Channel] = ()) -> Sender | UserSender | Coordinator:
        target, workload, config = self._target, self.workload, self._config
        if self._workers == 1 and not pods:
            return open_sender(target, workload, config, position)
        setup = WorkerSetup(
            target=target,
            config=config.model_dump_json(exclude_unset=True, exclude={"dataset", "tokenizer"}),
            dataset=str(config.dataset) if config.dataset else None,
            survey=workload.survey,
            tokenizer=workload.tokenizer.to_str() if workload.tokenizer else None,
            seed=workload.seed,
            position=position,
            secrets=list(remembered()),
            workers=self._workers,
            numbers=list(range(self._workers)),
        )
        return Coordinator(setup, self._reporter, pods)

    def _add_workers(self, stage: StageLoad) -> None:
        """Start more workers, if their number is txi's to choose and this stage needs more than there are."""
        if not self._grows:
            return
        busy = self._workers if self._cpu_share > BUSY else 0
        needed = needed_workers(stage, self._load, self._config, self.workload.survey, self._pace, busy)
        if needed > self._workers and (count := min(needed, spare_workers())) > self._workers:
            self._reporter.say(f"Sending the load from {count} processes; --workers sets another number")
            position, self._workers = self._sender.position, count
            self.close()
            self._sender = self._open_sender(position)

    def close(self) -> None:
        if isinstance(self._sender, Coordinator):
            self._sender.close()

    def warm_up(self, *, judged: bool = False) -> None:
        """Send the warm-up requests, which are not recorded.

        By default that is one. Before stages that are `judged`, more follow one by one until the server is warm.
        """
        count = 1 if self._load.warmup is None else self._load.warmup
        until = time.monotonic() + WARMING_S
        error = self.try_requests(count) if count else None
        if judged and self._load.warmup is None and not self._load.replay:
            # The stages must not run out of a small dataset's rows because of it.
            most = self._rows // 10 if self._rows and not self._load.search else ENDLESS
            paces_s = [self._chunk_s]
            while not (error or self._stopped or is_warm(paces_s)) and len(paces_s) < most and time.monotonic() < until:
                error = self.try_requests(1)
                paces_s.append(self._chunk_s)
        if error and not self._stopped:
            self.warnings.append(Notice("warmup_failed", f"A warm-up request failed: {error}"))

    def try_requests(self, count: int, *, at_once: bool = False) -> str | None:
        """Send requests without recording them, and return the last error, if any. A rate limit is waited out."""
        self.wait_for_quota()
        errors = [self._send_unrecorded(count, at_once=at_once)]
        self._quota.wait(lambda: errors.append(self._send_unrecorded(1)), confirm=True)
        return errors[-1]

    def wait_for_quota(self) -> None:
        """Let a rate limit that the last requests met pass, so that it is not counted against the next load."""
        self._quota.wait(lambda: self._send_unrecorded(1))

    def _send_unrecorded(self, count: int, *, at_once: bool = False) -> str | None:
        most_open = count if at_once else stage_loads(self._load)[0].most_open or 8
        slots = min(count, most_open, connection_limit(count))
        spec = StageSpec(
            url=self._target.url,
            stage=-1,
            slots=slots,
            at_least=count,
            at_most=count,
            until_s=0,
            timeout_s=self._load.request_timeout,
            connections=slots,
            ahead=count,
            users=slots if self._talks else 0,
        )
        rule = StopRule(StageLength(count, count, 0), self._load, slots)
        return self._watch(spec, "warm-up", rule).last_error

    def stop(self) -> None:
        """End the running stage, and every later one, at once. Safe from a signal handler or another thread."""
        self._stopped = True
        if running := self._running:
            running.advance(Phase.STOPPED)

    def run(
        self,
        index: int,
        stage: StageLoad,
        records_path: Path,
        outputs_path: Path | None = None,
        objectives: Sequence[Objective] = (),
        needed: int | None = None,
        held_s: float = 0.0,
        *,
        brief: bool = False,
        rule: StopRule | None = None,
        rest_s: float = 0.0,
    ) -> ClientFacts:
        """Run one stage, and append its records. `needed`, `held_s` and `brief` are explained in `search_length`.

        With a `rule`, the caller decides how long the stage is. `rest_s` is as in `StageSpec`.
        """
        load = self._load
        self._add_workers(stage)
        if rule:
            length = rule.length
        elif load.search:
            length = search_length(load, stage, self._latency_s, needed, held_s, brief=brief)
        else:
            turns = ceil(1 / self._turn_shares[0] - 0.1) if self._turn_shares else 1
            length = stage_length(load, stage, self._rows, objectives, self._latency_s, turns)
        open_ended = load.search or length.needed < ENDLESS
        searched = [objective for objective in objectives if open_ended and objective.metric in PER_REQUEST]
        spec = self._spec(index, stage, length, records_path, outputs_path)
        spec = replace(spec, limits=[(objective.metric, objective.limit) for objective in searched], rest_s=rest_s)
        think_s = self._talks.mean_think_s if self._talks else 0
        rule = rule or StopRule(length, load, 1 if spec.paced else spec.slots, searched, self._latency_s, think_s)
        outcome = self._watch(spec, load_phrase(stage), rule)
        self._cpu_share = outcome.cpu_share or 0.0
        longest = sorted(outcome.pauses_s, key=lambda pause: pause[0] - pause[1])[:_MOST_PAUSES]
        held_back = outcome.peak_in_flight >= spec.slots < min(stage.most_open or ENDLESS, spec.most_sent)
        return ClientFacts(
            cpu_share=outcome.cpu_share,
            loop_lag_ms=Values(lag / 1000 for lag in outcome.lags_us).stats(),
            peak_in_flight=outcome.peak_in_flight,
            reused_prompts=outcome.reused_prompts,
            settled=rule.settled,
            method=method(load),
            window_s=outcome.window_s,
            pauses_s=sorted(longest),
            socket_limit=spec.slots if held_back else None,
            prompts_used=self._sender.position,
            workers=min(self._workers, spec.slots, spec.at_most),
            turn_shares=self._turn_shares,
        )

    def _slots(self, stage: StageLoad, length: StageLength) -> int:
        """The most requests that may be open. A rate is refused only where the limit on open files is far too low."""
        load = self._load
        wanted = min(stage.most_open or ENDLESS, ENDLESS if method(load) == "steady" else length.at_most)
        limit = connection_limit(ceil(wanted / self._workers)) * self._workers
        sparse = stage.rate or load.replay or (self._talks and self._talks.mean_think_s)
        needed = min(wanted, _FEWEST_RATE_SOCKETS) if sparse else wanted
        if needed > limit:
            raise InputError(
                f"this load needs {needed} sockets or more, and the limit on open files allows {limit}; "
                "raise it with `ulimit -n`, add --workers, or lower " + ("--users" if stage.users else "--concurrency")
            )
        return min(wanted, limit)

    def _spec(
        self, index: int, stage: StageLoad, length: StageLength, records: Path, outputs: Path | None
    ) -> StageSpec:
        load = self._load
        slots = self._slots(stage, length)
        # With a single slot, the load is steady from the first request, and needs no opening or closing.
        steady = method(load) == "steady" and bool((stage.users or slots) > 1 or stage.rate)
        connections = slots
        if stage.rate or load.replay:
            expected = ceil(1.5 * (stage.rate or 0) * self._latency_s) + 8
            connections = min(slots, expected, _MOST_AHEAD_CONNECTIONS * self._workers)
        elif self._talks and (think_s := self._talks.mean_think_s):
            expected = ceil(1.5 * (stage.users or 1) * self._latency_s / (self._latency_s + think_s)) + 8
            connections = min(slots, expected)
        seconds = max(length.least_s, 1.5) if length.needed < ENDLESS else length.until_s
        expected = ceil(1.2 * seconds * (stage.rate or slots / self._latency_s)) + connections
        return StageSpec(
            url=self._target.url,
            stage=index,
            slots=slots,
            at_least=length.at_least,
            at_most=length.at_most,
            until_s=length.until_s,
            timeout_s=load.request_timeout,
            connections=connections,
            ahead=min(max(length.at_least, expected), length.at_most) + 2 * connections * steady,
            steady=steady,
            fresh_only=steady and not load.requests and length.at_most < ENDLESS,
            # A server sees at once that a stream is cancelled. At a rate, the last requests show whether a queue grew.
            drains=not (load.search and steady and self._streams) or bool(stage.rate),
            # When streaming, the first reply's tokens pace the ramp, and this only bounds it. Otherwise this paces it.
            ramp_s=min(max(20 * self._latency_s, 5.0) if self._streams else self._latency_s, 0.8 * OPENING_S),
            rate=stage.rate,
            burstiness={"poisson": 1.0, "bursty": load.burstiness}.get(load.arrival),
            replay=load.replay,
            users=(stage.users or ENDLESS) if self._talks else 0,
            latency_s=self._latency_s,
            staggered=not load.burst,
            seed=hash((self._seed, index)),
            records_path=str(records.absolute()),
            outputs_path=str(outputs.absolute()) if outputs else None,
        )

    def _watch(self, spec: StageSpec, label: str, rule: StopRule) -> Outcome:
        """Run a stage on another thread, while this one shows its progress and moves it from phase to phase."""
        runner = self._sender.open_stage(spec, self._sender.position)
        self._running = runner
        if self._stopped:
            runner.advance(Phase.STOPPED)
        switch_s, shown_at = sys.getswitchinterval(), time.monotonic()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        result = in_thread(lambda: runner.run(lambda: None), "txi-load")
        try:
            while wait([result], _WATCH_S).not_done:
                if runner.started:
                    runner.advance(rule.phase(runner.progress, max(now_us() - runner.started, 0) / 1e6))
                if time.monotonic() - shown_at >= _SHOW_S:
                    shown_at = time.monotonic()
                    self._reporter.progress(label, *_progress_bar(rule, runner.progress))
        finally:
            runner.advance(Phase.STOPPED)
            wait([result], 30)
            sys.setswitchinterval(switch_s)
            self._running, self.started_s = None, runner.started / 1e6
        total = _progress_bar(rule, runner.progress)[1]
        self._reporter.progress(label, total, total)
        # The latency of a swamped server would make the next stage begin with a queue of its own.
        if (succeeded := runner.progress.done - runner.progress.failed) and not rule.is_swamped:
            self._latency_s = max(runner.progress.latency_us / succeeded / 1e6, 1e-4)
            self._chunk_s = runner.progress.latency_us / (succeeded + runner.progress.chunks) / 1e6
        self._pace = self._pace.after(runner.progress)
        outcome = result.result(0)
        self._quota.note(outcome.limit_s, served=bool(succeeded))
        return outcome


def _progress_bar(rule: StopRule, progress: Progress) -> tuple[float, float]:
    """How much is done, and the total: in requests for a stage that has a count, and otherwise in percent."""
    length = rule.length
    if length.at_least == length.at_most < ENDLESS:
        return min(progress.done, progress.measured), length.at_most
    if not length.until_s:  # A replay of conversations, any of which may end early.
        return progress.done, progress.measured + 1
    enough = max(progress.measured / max(length.enough, 1), rule.measured_s / length.enough_s)
    early = min(progress.measured / length.needed, rule.measured_s / length.least_s, enough)
    return round(99 * min(max(early, rule.measured_s / length.until_s, progress.measured / length.at_most), 1)), 100


def _ineffective_settings(target: Target, api: str, config: WorkloadConfig) -> Iterator[Notice]:
    """Warnings about request settings that will have no effect on this server."""
    if target.job != "generate":
        return
    if names := ignored(target, api, config.extra_body):
        message = f"TGI ignores {', '.join(names)} on the {api} route; drop it from extra_body, or use another api."
        yield Notice("ignored_setting", message)
    if (config.top_p or config.top_k) and not config.temperature:
        yield Notice("ignored_setting", "top_p and top_k do nothing at temperature 0; set temperature to sample.")
    # ignore_eos is on by default. Unless the user asked for it, the `short_replies` warning is enough.
    if not (config.ignore_eos and "ignore_eos" in config.model_fields_set):
        return
    if constrains(config.extra_body) or constrains_output(config):
        reason = "A reply that follows a schema, a grammar or tools must be allowed to end"
        yield Notice("ignored_setting", f"{reason}, so such requests are sent without ignore_eos.")
    elif not wire_facts(target.engine).takes_ignore_eos:
        name = target.engine or "This server"
        yield Notice("ignored_setting", f"{name} takes no ignore_eos in a request, so replies may end early.")
