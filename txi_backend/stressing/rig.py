"""What a scenario works with: a server, flows of requests to it, and waits that notice when it dies or hangs."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf

from txi_backend.client.calls import first_request
from txi_backend.config.run import LoadConfig, WorkloadConfig
from txi_backend.core.deadline import Deadline, stoppable
from txi_backend.core.display import counted
from txi_backend.core.http import NoAnswer, get, request_headers
from txi_backend.core.types import Reporter
from txi_backend.errors import RequestError
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.sampling import sampling
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.stress_result import SentStage
from txi_backend.measuring.workloads.listed import Listed
from txi_backend.measuring.workloads.workload import build_workload
from txi_backend.protocols import prometheus
from txi_backend.protocols.fields import constrains, needs_chat
from txi_backend.protocols.requests import Prompt
from txi_backend.protocols.servers import wire_facts
from txi_backend.running.instruments import open_probes
from txi_backend.running.measure import LiveLoad
from txi_backend.stressing.findings import SEE_LOG, Decided, is_cut, span
from txi_backend.stressing.flow import Flow
from txi_backend.stressing.timeline import Timeline

PATIENCE_S = 15.0
"""The least silence after which a server is taken to hang."""
_POLL_S, _EXIT_CHECK_S, _LAST_CHANCE_S, _PAGE_S = 0.05, 0.5, 5.0, 2.0
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens", "ignore_eos", "stop")


@dataclass
class Log:
    """What a stress test keeps of all its launches."""

    zero: float = field(default_factory=time.monotonic)
    timeline: Timeline = field(default_factory=Timeline)
    stages: list[SentStage] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)


class Rig(ExitStack):
    """Its block's end hangs up on whatever is still open. `left_s` is what the scenario should plan with."""

    def __init__(self, load: LiveLoad, log: Log, deadline: Deadline, seconds: float, reporter: Reporter) -> None:
        super().__init__()
        self.run, self.server, self.target, self.log = load.run, load.server, load.server.target, log
        self._load, self._deadline, self._reporter = load, deadline, deadline.watching(reporter)
        self._planned = deadline.within(seconds)
        self._flows: list[Flow] = []
        self._heard: tuple[int, float] = 0, self.now()
        self._checked_s = 0.0
        self._states_memory: bool | None = None
        self.patience_s = PATIENCE_S
        self.rest_s = 0.1
        """How long a client waits after a failure. At the usual latency, refusals do not raise the rate of requests."""
        self.whole_reply_tokens = 0
        """How long the usual load's replies get. It is 0 if a cut reply cannot be told from a whole one."""
        self.expects_exit = False
        """Whether the scenario itself ends the server, or a replica."""
        self._doing: tuple[str, float, float | None] = "", 0, None
        """The progress bar's label, and when that step began and how long it takes."""

    def now(self) -> float:
        return time.monotonic() - self.log.zero

    @property
    def left_s(self) -> float:
        return self._planned.left_s

    def show(self, label: str, seconds: float | None = None) -> None:
        self._doing = label, self.now(), seconds

    def start(self, load: StageLoad) -> Flow:
        """Start the user's workload at this load."""
        return self._start(self._load.driver, load, None)

    def second_driver(self, **changes: object) -> Callable[[StageLoad], Flow]:
        """Prepare other prompts of the user's workload, which can be sent beside the first. It outlasts a replica."""
        first, seed = self._load.driver.workload, random.SystemRandom().randrange(2**31)
        config = self.run.workload.model_copy(update={"seed": seed, **changes})
        build = partial(build_workload, config, self.target, first.tokenizer, seed, Reporter(), first.survey)
        workload, load = stoppable(build, self._reporter), self.run.load.model_copy(update={"pods": 1})
        skipped = (workload.size or 0) // 2
        driver = self.enter_context(closing(Driver(self.target, workload, config, load, Reporter(), skipped=skipped)))
        return lambda load: self._start(driver, load, None)

    def prompt(self, words: int, output_tokens: int, ending: str = "") -> Prompt:
        """A prompt that no cache holds. Its length in any tokenizer grows in step with `words`."""
        text = " ".join(random.SystemRandom().choices("0123456789", k=6)) + " the" * words + ending
        if self.target.job == "generate":
            return Prompt((text,), output_tokens=output_tokens)
        return Prompt(("the", text) if self.target.job == "rerank" else (text,))

    def start_listed(
        self, prompts: Sequence[Prompt], timeout_s: float, load: StageLoad | None = None, *, no_stream: bool = False
    ) -> Flow:
        """Send these prompts at once; or with a `load`, again and again. They are streamed only if the workload is."""
        given = self.run.workload
        extra = {} if constrains(given.extra_body) or needs_chat(given.extra_body) else given.extra_body
        extra = {name: value for name, value in extra.items() if name not in _LENGTH_FIELDS}
        config = WorkloadConfig().model_copy(
            update={"headers": given.headers, "no_stream": no_stream or given.no_stream, "extra_body": extra}
        )
        limits = LoadConfig(burst=not load, workers=1, request_timeout=timeout_s)
        driver = Driver(self.target, Listed(prompts, self._load.driver.workload.api), config, limits, Reporter())
        return self._start(driver, load or StageLoad(len(prompts)), None if load else len(prompts))

    def send(self, prompts: Sequence[Prompt], timeout_s: float) -> list[Record]:
        """Send these prompts at once, and return their records in the same order."""
        flow = self.start_listed(prompts, timeout_s)
        self.wait(inf, lambda: flow.is_over)
        return sorted(flow.records, key=lambda record: record.id)

    def _start(self, driver: Driver, load: StageLoad, count: int | None) -> Flow:
        index = next(self.log.numbers)
        gaps = bool(count) or any(objective.metric == "itl" for objective in self.run.objectives)
        file = self._load.folder / f".stage-{index}.jsonl"
        flow = Flow(driver, index, load, count, file, self.log.zero, keeps_gaps=gaps, rest_s=self.rest_s)
        self._flows.append(flow)
        self.callback(self._hang_up_all)  # This keeps no flow in memory after its end.
        self.wait(inf, lambda: flow.start_s is not None or flow.is_over)
        return flow

    def hang_up(self, flow: Flow) -> None:
        flow.hang_up()
        self._read()
        if flow in self._flows:  # It is still preparing its prompts, and will send none.
            self._put_away(flow)

    def _hang_up_all(self) -> None:
        with ExitStack() as each:
            for flow in self._flows:
                each.callback(self.hang_up, flow)

    def finish(self, flow: Flow, when: str, token_s: float = 0) -> None:
        """Let the flow's open requests end, and fail if some never do. `token_s` is a usual reply's time per token."""
        flow.stop_sending()
        self._heard = self._heard[0], self.now()
        self.wait(inf, lambda: flow.is_over or self._silent_s() > self.patience_s)
        if flow.is_over:
            return
        self.hang_up(flow)
        left = [record for record in flow.records if record.error == "cancelled" and record.sent_s is not None]
        if stuck := [record for record in left if is_stuck(record, self.patience_s, token_s)]:
            what = f"{when}, {counted(len(stuck), 'request')} got nothing for {span(self.patience_s)} or more"
            raise Decided(False, f"{what}, and never ended.", SEE_LOG)

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False, every_s: float = _POLL_S) -> bool:
        """Wait for so long, or `until` something, and return whether that came. A hang fails the scenario."""
        end_s = self.now() + seconds
        while True:
            self._read()
            if self.now() - self._checked_s >= _EXIT_CHECK_S:
                self.check_alive()
            if until():
                return True
            if (now := self.now()) >= end_s:
                return False
            label, since_s, total_s = self._doing
            self._reporter.progress(label, min(now - since_s, total_s or inf), total_s)
            if self._silent_s() > self.patience_s and any(f.is_sending and not f.is_counted for f in self._flows):
                self._check_answers()
            time.sleep(min(every_s, end_s - now))

    def check_alive(self, grace_s: float = 0) -> None:
        self._checked_s = self.now()
        if not self.expects_exit:
            self.server.check_alive("under this scenario", grace_s)

    def _read(self) -> None:
        for flow in [*self._flows]:
            try:
                flow.read(self.log.timeline.add_record if flow.is_counted else self._note_reply)
            finally:
                if flow.is_over:
                    self._put_away(flow)

    def _note_reply(self, record: Record) -> None:
        """A server that sheds its load by ending replies early has failed those requests."""
        if self.is_cut(record, self.whole_reply_tokens):
            got = f"{record.output_tokens:,} of {record.asked_output_tokens:,} tokens"
            record.error, record.message = "truncated", f"its reply ended after {got}, with no error"
        self.log.timeline.add_record(record)

    def is_cut(self, record: Record, whole_tokens: int) -> bool:
        given, facts = self.run.workload, wire_facts(self.target.engine)
        is_forced = facts.takes_ignore_eos and given.ignore_eos and not (given.dataset or given.extra_body)
        return is_cut(record, whole_tokens, self.server.facts.context_tokens, is_forced=is_forced)

    def _put_away(self, flow: Flow) -> None:
        self._flows.remove(flow)
        flow.move_to(self._load.folder / files.RECORDS)
        self.log.stages.append(SentStage(flow.index, flow.load, flow.start_s or self.now()))

    def _silent_s(self) -> float:
        done = sum(flow.done + 1 for flow in self._flows)
        if done != self._heard[0]:
            self._heard = done, self.now()
        return self.now() - self._heard[1]

    def _check_answers(self) -> None:
        """A light load is silent too, so the smallest request decides."""
        try:
            stoppable(partial(first_request, self.target, _LAST_CHANCE_S), self._reporter)
        except RequestError:
            if (silent_s := self._silent_s()) > self.patience_s:
                raise self.hung(f"No request ended for {span(silent_s)}") from None
        self._heard = self._heard[0], self.now()

    def hung(self, what: str) -> Decided:
        """The failure of a server that does not answer. `what` is a sentence without its full stop."""
        self.check_alive(grace_s=1)
        path = self.server.instance.lease.health_path if self.server.instance else "/health"
        if self.page(path) is None:
            return Decided(False, f"The server hangs. {what}.", SEE_LOG)
        advice = f"{SEE_LOG} A liveness probe on {path} would not restart it; use one that sends a real request."
        return Decided(False, f"The server hangs, while {path} still answers. {what}.", advice)

    def page(self, path: str) -> bytes | None:
        """What the server has at this path, if anything."""
        target = self.target
        with suppress(NoAnswer):
            headers = request_headers(target.api_key, dict(target.headers))
            status, page = get(target.url + path + target.query, headers, _PAGE_S, prometheus.PAGE_BYTES)
            return page if status == 200 else None
        return None

    @contextmanager
    def sampled(self, interval_s: float = 1) -> Iterator[list[Sample]]:
        """Read the server while the block runs. The list is filled when it ends."""
        samples: list[Sample] = []
        try:
            with open_probes(self.server) as probes:
                every = {"server": self._memory_in_metrics, **probes}
                with sampling(every, -1, interval_s, lambda: self.log.zero) as samples:
                    yield samples
        finally:
            files.append_samples(self._load.folder, samples)
            for sample in samples:
                self.log.timeline.add_sample(sample)

    def _memory_in_metrics(self) -> dict[str, float | None]:
        """The only reading of memory that a server which txi did not start may offer."""
        page = (self._states_memory is not False and self.page(wire_facts(self.target.engine).metrics_path)) or b""
        found = list(prometheus.samples(page.decode(errors="replace"), "process_resident_memory_bytes"))
        self._states_memory = self._states_memory or bool(found)
        return {"memory_bytes": sum(value for *_, value in found)} if found else {}


def is_stuck(record: Record, patience_s: float, token_s: float) -> bool:
    """Whether a request that txi gave up on had been silent for too long. A reply that is not streamed gets longer."""
    if record.last_token_s is not None:
        return record.done_s - record.last_token_s >= patience_s
    return record.done_s - (record.sent_s or 0) >= max(patience_s, 3 * token_s * (record.asked_output_tokens or 0))
