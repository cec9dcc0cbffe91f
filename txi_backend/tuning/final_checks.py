"""What the winner goes through once it is known: the fleet that a target needs, and a short stress test."""

from functools import partial
from math import ceil, inf
from pathlib import Path

from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.types import Reporter
from txi_backend.errors import TxiError
from txi_backend.measuring.store.results import Report, Sizing
from txi_backend.measuring.store.stress_result import StressResult
from txi_backend.measuring.store.tune_result import Setup, TuneTrial
from txi_backend.running.sizing import size_fleet
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.stressing.winner import stress_winner
from txi_backend.tuning import schedule
from txi_backend.tuning.planner import server_of
from txi_backend.tuning.saving import winning_trial
from txi_backend.tuning.scheduler import Scheduler
from txi_backend.tuning.state import TuneState
from txi_backend.tuning.trial_runner import Calls

_MOST_FLEETS = 3


class FinalChecks:
    def __init__(self, state: TuneState, scheduler: Scheduler) -> None:
        self._state, self._scheduler, self._result = state, scheduler, state.result
        self._max_launches = state.limits.max_launches or inf

    def run(self) -> None:
        """Make those for which the budget has room, on GPUs that nothing else is using."""
        state, result, budget = self._state, self._result, self._state.budget
        state.save()
        if budget.signal or budget.left_s <= 0 or not ((best := result.best) and best.shown):
            return
        deadline, trial = budget.deadline.within(budget.left_s), winning_trial(result)
        try:
            if result.sizing and trial.number in state.reports and self._max_launches - result.launches >= _MOST_FLEETS:
                fits = result.sizing.gpus <= len(state.planner.pool.ids)
                if (gpus := self._free_gpus(result.sizing.gpus if fits else 0, deadline)) is not None:
                    ids = gpus if fits else state.planner.pool.ids  # It then only says why that fleet is not run.
                    self._perform(self._run_fleet(best, result.sizing, state.reports[trial.number], ids), deadline)
            stress_s = schedule.stress_test_s(result, schedule.pace_of(state.ended()))
            if stress_s and result.launches < self._max_launches and deadline.left_s >= 0.8 * stress_s:
                needed = state.planner.gpus_for(best.settings)
                if (gpus := self._free_gpus(needed, deadline)) is not None:
                    self._perform(self._stress(best, trial, gpus[:needed]), deadline)
        except Stopped:
            pass  # The verdict says what was not shown.
        except TxiError as error:
            state.display.say_once(f"The winner's last checks could not run: {error}")

    def _free_gpus(self, needed: int, deadline: Deadline) -> tuple[str, ...] | None:
        """The pool's free GPUs, or None if there are too few."""
        free = self._scheduler.wait_for_gpus(needed, deadline)
        return tuple(free) if len(free) >= needed else None

    def _perform(self, calls: Calls, deadline: Deadline) -> None:
        self._state.workers.start(self._state.new_task(self._state.planner.pool.ids, deadline), calls)
        self._state.wait_for_all()

    def _run_fleet(self, best: Setup, sizing: Sizing, report: Report, gpus: tuple[str, ...]) -> Calls:
        planner = self._state.planner
        folder = self._state.root / best.folder if planner.testbed.keeps_runs and best.folder else None
        needed = planner.gpus_for(best.settings)
        variant = planner.plan(best.settings, gpus[:needed] if len(gpus) >= needed else None).variant
        run = Trial(variant, folder, report, kept=bool(self._result.folder))
        tested: Sizing | None = yield partial(_size_fleet, run, gpus if planner.pool.gpu else ())
        if tested:
            self._result.launches += tested.replicas - sizing.replicas + tested.confirmed
            tested.folder = tested.folder and f"{best.folder}/{tested.folder}"
            self._state.writer.tested_fleet = tested

    def _stress(self, best: Setup, trial: TuneTrial, gpus: tuple[str, ...]) -> Calls:
        state, result = self._state, self._result
        folder = state.root / "stress" if state.planner.testbed.keeps_runs else None
        server = server_of(state.planner.variant(best.settings))  # A queue limit that the user set stays fixed.
        may_limit = result.launches + 1 < self._max_launches and not server.max_concurrent_requests
        most_open = ceil(trial.in_flight / server.replicas) if may_limit else None
        found = yield partial(_stress, state.writer.as_deployed(best, trial, gpus), folder, most_open)
        found.timeline, found.stages = [], []  # Its own folder has them.
        result.stress, result.stressed, result.launches = found, best.settings, result.launches + found.launches


def _stress(
    variant: Variant,
    folder: Path | None,
    most_open: int | None,
    servers: Servers,
    deadline: Deadline,
    reporter: Reporter,
) -> StressResult:
    reporter.say("The winner goes through a short stress test, as best.yaml will serve it.")
    with servers:
        return stress_winner(variant, servers, folder, deadline, reporter, most_open)


def _size_fleet(
    run: Trial, ids: tuple[str, ...], servers: Servers, deadline: Deadline, reporter: Reporter
) -> Sizing | None:
    with servers:
        return size_fleet(run, servers, deadline, reporter, device_ids=ids)
