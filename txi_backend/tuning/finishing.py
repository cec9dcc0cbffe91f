"""What the winner goes through once it is known: the fleet that a target needs, and a short stress test."""

from functools import partial
from pathlib import Path

from txi_backend.core.deadline import Deadline
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.results import Report, Sizing
from txi_backend.measuring.store.stress_result import StressResult
from txi_backend.measuring.store.tune_result import Setup, TuneResult, TuneTrial
from txi_backend.running.sizing import size_fleet
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.stressing.winner import seconds_needed, stress_winner
from txi_backend.tuning.attempt import Calls
from txi_backend.tuning.candidates import Candidates
from txi_backend.tuning.handover import Handover, winning_trial
from txi_backend.tuning.schedule import Pace

_MOST_FLEETS = 3
_LEAST_TRIALS = 5
"""A budget of fewer trials than this goes to the search alone."""
_STRESS_SHARE = 0.2
"""The most of the budget that the search gives up for the stress test. It may still get what the search leaves."""
_FEWEST_LAUNCHES = 9
"""With fewer launches, none is kept for it."""


class Finishing:
    def __init__(self, candidates: Candidates, result: TuneResult, root: Path, handover: Handover) -> None:
        self._candidates, self._result, self._root, self._handover = candidates, result, root, handover

    def kept(self, pace: Pace, budget_s: float, max_launches: float) -> tuple[float, int]:
        """The time and the launches to leave for it."""
        sizing = self._result.sizing
        if max_launches < _FEWEST_LAUNCHES or budget_s < _LEAST_TRIALS * pace.screening_s:
            return 0, 0
        fleet_s = pace.full_s if sizing and 0 < sizing.gpus <= len(self._candidates.pool.ids) else 0
        stress_s = self._stress_s(pace)
        return fleet_s + (stress_s if stress_s <= _STRESS_SHARE * budget_s else 0), 1

    def calls(self, reports: dict[int, Report], pace: Pace, max_launches: float, deadline: Deadline) -> Calls:
        result = self._result
        if not ((best := result.best) and best.shown):
            return
        trial = winning_trial(result)
        if result.sizing and trial.number in reports and max_launches - result.launches >= _MOST_FLEETS:
            yield from self._run_fleet(best, result.sizing, reports[trial.number])
        has_room = result.launches < max_launches and deadline.left_s >= 0.8 * self._stress_s(pace)
        if has_room and not (result.stress and result.stress.passed):
            yield from self._stress(best, trial, may_launch_again=result.launches + 1 < max_launches)

    def _stress_s(self, pace: Pace) -> float:
        if self._result.stress and self._result.stress.passed:
            return 0
        return pace.startup_s + seconds_needed(pace.latency_s)

    def _run_fleet(self, best: Setup, sizing: Sizing, report: Report) -> Calls:
        candidates = self._candidates
        folder = self._root / best.folder if candidates.testbed.keeps_runs and best.folder else None
        run = Trial(candidates.plan(best.settings).variant, folder, report, kept=bool(self._result.folder))
        tested: Sizing | None = yield partial(_size_fleet, run, candidates.pool.ids if candidates.pool.gpu else ())
        if tested:
            self._result.launches += tested.replicas - sizing.replicas + tested.confirmed
            tested.folder = tested.folder and f"{best.folder}/{tested.folder}"
            self._handover.tested_fleet = tested

    def _stress(self, best: Setup, trial: TuneTrial, *, may_launch_again: bool) -> Calls:
        candidates, result = self._candidates, self._result
        free = candidates.pool.usable(candidates.server, candidates.testbed)
        gpus = [*dict.fromkeys((*free, *candidates.pool.ids))][: candidates.gpus_for(best.settings)]
        folder = self._root / "stress" if candidates.testbed.keeps_runs else None
        found = yield partial(_stress, self._handover.as_deployed(best, trial, gpus), folder, may_launch_again)
        found.timeline, found.stages = [], []  # Its own folder has them.
        result.stress, result.stressed, result.launches = found, best.settings, result.launches + found.launches


def _stress(
    variant: Variant, folder: Path | None, again: bool, servers: Servers, deadline: Deadline, reporter: Reporter
) -> StressResult:
    reporter.say("The winner goes through a short stress test, as best.yaml will serve it.")
    with servers:
        return stress_winner(variant, servers, folder, deadline, reporter, again)


def _size_fleet(
    run: Trial, ids: tuple[str, ...], servers: Servers, deadline: Deadline, reporter: Reporter
) -> Sizing | None:
    with servers:
        return size_fleet(run, servers, deadline, reporter, device_ids=ids)
