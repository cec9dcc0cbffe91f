"""Runs the scenarios in turn on one trial. After a failure the server is launched anew, so that it spoils no other."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

from txi_backend.config.server import ServerConfig
from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError
from txi_backend.measuring.store.stress_result import Scenario, StressResult
from txi_backend.running.measure import LiveLoad, open_load
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.stressing import cancel, context, soak, spike, stopping
from txi_backend.stressing.findings import SEE_LOG, Decided, Finding, span
from txi_backend.stressing.folder import save_stress
from txi_backend.stressing.load import announcement, load_of, with_one_load
from txi_backend.stressing.rig import Log, Rig
from txi_backend.stressing.usual import Usual, measure_usual

SCENARIOS = ("context", "spike", "cancel", "soak", "drain", "failover")
TOTAL_S = 280.0
"""How long a test may take. Of its launches only `_LAUNCHES_S` count, and a soak of a given duration comes on top."""
_LAUNCHES_S = 60.0
_RESERVED_S = {"context": 20, "spike": 45, "soak": 50, "cancel": 20, "failover": 15, "drain": 15}
"""The scenarios in the order in which they run, with the seconds that the earlier ones must leave to each.

The many clients of `cancel` may use up a rate limit, so it is the last one that a server at a URL gets.
"""
_SHORTEST_SOAK_S = 20.0


def run_stress(
    variant: Variant,
    servers: Servers,
    folder: Path | None,
    deadline: Deadline,
    reporter: Reporter,
    *,
    only: Sequence[str] = SCENARIOS,
    soak_s: float | None = None,
    is_short: bool = False,
    kept: bool = True,
    is_enough: Callable[[Scenario], bool] = lambda scenario: False,
    finished: Callable[[StressResult], None] = lambda result: None,
) -> StressResult:
    """Launch the variant's server as `txi up` would, or attach to it, and put it through the scenarios.

    The short form hangs up only once, and does not pass unless it had the time for the longest prompt. It stops after
    a scenario that `is_enough`. The result is saved and shown to `finished` however this ends. It raises `LaunchError`
    if the server never starts.
    """
    test = _Test(variant, servers, folder, deadline, reporter, soak_s, is_short=is_short)
    result, names = test.result, [name for name in _RESERVED_S if name in only]
    try:
        for index, name in enumerate(names):
            scenario = test.next(name, names[index:])
            result.scenarios.append(scenario)
            reporter.say(f"{name}: {scenario.outcome}")
            if is_enough(scenario):
                break
    except LaunchError as error:
        result.error = mask(str(error))
        test.trial.fail(error)
        raise
    finally:
        test.close()
        unrun = names[len(result.scenarios) :]
        why = "The server did not start." if result.error else "The test ended before this was judged."
        result.scenarios += [Scenario(name, None, why) for name in unrun]
        result.scenarios.sort(key=lambda scenario: SCENARIOS.index(scenario.name))
        conclude(result, is_whole=not (unrun or test.was_cut_short))
        if folder:
            result.folder = str(folder) if kept else None
            save_stress(folder, result, test.trial, test.log)
        finished(result)
    return result


def conclude(result: StressResult, *, is_whole: bool = True) -> None:
    """Set the result's verdict from its scenarios."""
    by_outcome = {
        outcome: names
        for outcome in ("failed", "passed", "skipped")
        if (names := [scenario.name for scenario in result.scenarios if scenario.outcome == outcome])
    }
    result.passed = is_whole and "passed" in by_outcome and "failed" not in by_outcome
    result.summary = " ".join(f"{outcome.capitalize()}: {', '.join(names)}." for outcome, names in by_outcome.items())
    if not (result.passed or result.failed):
        result.summary = f"{'No scenario could be judged' if is_whole else 'The test did not finish'}. {result.summary}"


def _whole_reply_tokens(rig: Rig, usual: Usual) -> int:
    longest = max(record.output_tokens or 0 for record in usual.records)
    return 0 if any(rig.is_cut(record, longest) for record in usual.records) else longest


class _Test:
    def __init__(
        self,
        variant: Variant,
        servers: Servers,
        folder: Path | None,
        deadline: Deadline,
        reporter: Reporter,
        soak_s: float | None,
        *,
        is_short: bool,
    ) -> None:
        self._is_short = is_short
        self._plays: dict[str, Callable[[Rig, Usual], Finding]] = {
            "context": context.play,
            "spike": spike.play,
            "cancel": partial(cancel.play, is_short=is_short),
            "soak": self._soak,
            "failover": stopping.failover,
            "drain": stopping.drain,
        }
        self._given, run = variant.run, with_one_load(variant.run, reporter)
        self.trial = Trial(replace(variant, run=run, demand=None, is_deployed=True), folder, kept=False)
        self.result = StressResult(
            slo=run.slo, server=self.trial.report.server, started_at=self.trial.report.started_at
        )
        self.log = Log(deadline.now())
        self._servers, self._deadline, self._reporter, self._soak_s = servers, deadline, reporter, soak_s
        self._launches = isinstance(run.server, ServerConfig)
        self._left_s, self._launches_s = TOTAL_S + 2 * (soak_s or 0), _LAUNCHES_S
        self._open = ExitStack()
        self._load: LiveLoad | None = None
        self._usual: Usual | None = None
        self._spoiled_by: str | None = None
        """The scenario that may have left the server in a bad state."""
        self._hopeless: str | None = None
        """Why no further scenario can be judged."""
        self.was_cut_short = False
        """Whether a scenario was lost to the clock or to the server's state, either of which may hide a fault."""

    def close(self) -> None:
        self._load = None
        self._open.close()

    def next(self, name: str, remaining: Sequence[str]) -> Scenario:
        """Run the first of the remaining scenarios."""
        if skipped := self._ruled_out(name):
            return skipped
        if self._hopeless:
            return self._lost(name, self._hopeless)
        now = self._deadline.now
        late = partial(self._lost, name, "The time ran out.", f"Run it alone, with --only {name}.")
        if self._left_s <= 0 or self._deadline.passed:
            return late()
        if self._spoiled_by and self._launches:
            self.close()
            self._servers.close()
            self._spoiled_by = None
        began, earlier = now(), self._servers.current
        try:
            server = self._servers.switch_to(self.trial.variant, self._deadline, self._reporter)
        except Stopped:
            return late()
        except LaunchError as error:
            if not self.result.launches:
                raise
            self._hopeless = f"The server did not start again: {mask(str(error)).splitlines()[0]}"
            return Scenario(name, False, self._hopeless, SEE_LOG)
        self.result.launches += self._launches and (server is not earlier or not self.result.launches)
        self.result.server = server.facts
        counted_s = min(now() - began, self._launches_s)
        self._left_s, self._launches_s, began = self._left_s - counted_s, self._launches_s - counted_s, now()
        deadline = self._deadline.within(self._left_s)
        try:
            scenario = server.stress(name, partial(self._play, name, remaining, deadline), deadline)
        except Stopped:
            scenario, self._spoiled_by = late(), name
        scenario.start_s, scenario.seconds = round(began - self.log.zero, 3), round(now() - began, 3)
        self._left_s -= scenario.seconds
        self.was_cut_short |= self._is_short and context.lacked_time(scenario)
        # If it is not known whether the server noticed the hang-ups, it may still be working on those replies.
        if scenario.passed is False or (name == "cancel" and not scenario.passed and server.job == "generate"):
            self._spoiled_by = name
        return scenario

    def _ruled_out(self, name: str) -> Scenario | None:
        if name in ("drain", "failover") and not self._launches:
            return Scenario(name, None, "txi signals only servers that it launched itself.")
        if name == "failover" and getattr(self.trial.run.server, "replicas", 1) < 2:
            return Scenario(name, None, "There is only one replica.", "Give --replicas 2 or more.")
        return None

    def _lost(self, name: str, why: str, advice: str | None = None) -> Scenario:
        self.was_cut_short = True
        return Scenario(name, None, why, advice)

    def _play(self, name: str, remaining: Sequence[str], deadline: Deadline, server: ReadyServer) -> Scenario:
        load = self._load or self._begin(server, remaining)
        later = [each for each in remaining[1:] if not self._ruled_out(each)]
        own_s = deadline.left_s - sum(_RESERVED_S[each] for each in later)
        if name == "cancel" and self._usual:  # Its further rounds must not take the time of slow replies.
            own_s -= 3 * self._usual.latency_s * len(later)
        planned_s = max(own_s, min(deadline.left_s / len(remaining), _RESERVED_S[name] if name == "cancel" else inf))
        with Rig(load, self.log, deadline, planned_s, self._reporter) as rig:
            rig.expects_exit = name == "drain"  # The failover before it may have killed a replica.
            try:
                try:
                    usual = self._usual_now(rig, name)
                    rig.patience_s, rig.rest_s = usual.patience_s, usual.latency_s
                    rig.whole_reply_tokens = _whole_reply_tokens(rig, usual)
                    with nullcontext() if name == "soak" else rig.sampled():
                        found = self._plays[name](rig, usual)
                except Decided as decided:
                    found = decided.finding
                rig.check_alive(grace_s=found.passed is False)
            except LaunchError as error:
                diagnosis, _, advice = str(error).partition("\n")
                found = Finding(False, f"The server died. {diagnosis}", advice.strip().partition("\n")[0] or SEE_LOG)
        if not self._usual:
            self._hopeless = f"The server was not seen to bear its usual load; see {name}."
        return Scenario(
            name, found.passed, mask(found.evidence), found.advice and mask(found.advice), {**found.settings}
        )

    def _begin(self, server: ReadyServer, remaining: Sequence[str]) -> LiveLoad:
        """Open the trial's workload for a new server."""
        quiet = replace(self._reporter, progress=lambda label, done, total: None)
        self._open.enter_context(self.trial.attempt(server.facts, server.startup, server.log))
        load = self._load = self._open.enter_context(open_load(server, self.trial, self._deadline, quiet))
        if not self.result.load:
            self.result.load = load_of(self._given, load.driver.workload)
            self._reporter.say(announcement(self.result.load, server.facts, remaining, self._soak_s))
        return load

    def _usual_now(self, rig: Rig, name: str) -> Usual:
        """The usual figures. A server that txi cannot launch anew must show that it is back at them."""
        assert self.result.load
        if not self._usual:
            with rig.sampled():
                self._usual = measure_usual(rig, self.result.load)
        elif self._spoiled_by:
            since = f"The server has not been itself since {self._spoiled_by}"
            advice = f"Restart it, and run this alone with --only {name}."
            try:
                with rig.sampled():
                    latency_s = measure_usual(rig, self.result.load).latency_s
            except Decided as decided:
                self._hopeless, self.was_cut_short = f"{since}. {decided.finding.evidence}", True
                raise Decided(None, self._hopeless, advice) from None
            if latency_s > 2 * self._usual.latency_s + 0.05:
                self.was_cut_short = True
                raise Decided(
                    None, f"{since}: requests take {span(latency_s)}, not {span(self._usual.latency_s)}.", advice
                )
            self._spoiled_by = None
        return self._usual

    def _soak(self, rig: Rig, usual: Usual) -> Finding:
        # It leaves time to run again after a suspicion, unless it would then be too short itself.
        shortest_s = min(_SHORTEST_SOAK_S, rig.left_s - 2 * usual.latency_s)
        seconds = self._soak_s or min(soak.DEFAULT_S, max(0.6 * rig.left_s - 2 * usual.latency_s, shortest_s))
        if seconds < _SHORTEST_SOAK_S and not self._soak_s:
            self.was_cut_short = True
            return Finding(None, "The other scenarios left too little time.", "Give it its own with --duration.")
        found = soak.play(rig, usual, seconds)
        self.was_cut_short |= found.passed is None and not self._soak_s and seconds < soak.DEFAULT_S
        return found
