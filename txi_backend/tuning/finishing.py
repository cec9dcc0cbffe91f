"""What the winner goes through once it is known: the fleet that a target needs is run at that target."""

from functools import partial
from pathlib import Path

from txi_backend.core.deadline import Deadline
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.results import Report, Sizing
from txi_backend.measuring.store.tune_result import TuneResult
from txi_backend.running.sizing import size_fleet
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.tuning.attempt import Calls
from txi_backend.tuning.candidates import Candidates
from txi_backend.tuning.handover import Handover, winning_trial
from txi_backend.tuning.schedule import Pace

_MOST_FLEETS = 3
_LEAST_TRIALS = 5
"""A budget of fewer trials than this goes to the search alone."""


class Finishing:
    def __init__(self, candidates: Candidates, result: TuneResult, root: Path, handover: Handover) -> None:
        self._candidates, self._result, self._root, self._handover = candidates, result, root, handover

    def kept_s(self, pace: Pace, budget_s: float) -> float:
        """The time to leave for it."""
        sizing = self._result.sizing
        fits = sizing and 0 < sizing.gpus <= len(self._candidates.pool.ids)
        return pace.screening_s if fits and budget_s >= _LEAST_TRIALS * pace.screening_s else 0

    def calls(self, reports: dict[int, Report], max_launches: float) -> Calls:
        result, candidates = self._result, self._candidates
        if not ((best := result.best) and (sizing := result.sizing) and best.shown):
            return
        number = winning_trial(result).number
        if number not in reports or max_launches - result.launches < _MOST_FLEETS:
            return
        folder = self._root / best.folder if candidates.testbed.keeps_runs and best.folder else None
        run = Trial(candidates.plan(best.settings).variant, folder, reports[number], kept=bool(result.folder))
        tested: Sizing | None = yield partial(_size_fleet, run, candidates.pool.ids if candidates.pool.gpu else ())
        if tested:
            result.launches += tested.replicas - sizing.replicas + tested.confirmed
            tested.folder = tested.folder and f"{best.folder}/{tested.folder}"
            self._handover.tested_fleet = tested


def _size_fleet(
    run: Trial, ids: tuple[str, ...], servers: Servers, deadline: Deadline, reporter: Reporter
) -> Sizing | None:
    with servers:
        return size_fleet(run, servers, deadline, reporter, device_ids=ids)
