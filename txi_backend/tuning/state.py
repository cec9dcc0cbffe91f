"""What the parts of a running tune share: its trials so far, its workers, and what is left of its budget."""

from bisect import insort
from dataclasses import dataclass
from math import inf
from pathlib import Path

from txi_backend.core.deadline import Deadline
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.tuning import schedule
from txi_backend.tuning.budget import Budget
from txi_backend.tuning.display import Display
from txi_backend.tuning.failures import ACCIDENTS
from txi_backend.tuning.fetching import Fetcher
from txi_backend.tuning.folder import earlier_reports
from txi_backend.tuning.ordering import Proposal
from txi_backend.tuning.predictions import Predictions
from txi_backend.tuning.ranking import counted
from txi_backend.tuning.resuming import reopen
from txi_backend.tuning.saving import ResultWriter
from txi_backend.tuning.space import Settings
from txi_backend.tuning.space_builder import SpaceBuilder
from txi_backend.tuning.workers import Task, WorkerPool

LOOK_AGAIN_S, LONGEST_WAIT_S = 1.0, 60.0


@dataclass(frozen=True)
class Limits:
    tolerance: float
    max_launches: int | None = None
    parallel: int | None = None


class TuneState:
    def __init__(
        self, builder: SpaceBuilder, result: TuneResult, root: Path, budget: Budget, reporter: Reporter, limits: Limits
    ) -> None:
        self.planner, self.space = planner, space = builder.planner, builder.space
        self.result, self.root, self.budget, self.limits = result, root, budget, limits
        reopen(result.trials, planner, space)
        self.reports = earlier_reports(root, result.trials)
        """By the trials' numbers."""
        self.last_number = self._resumed_after = max((trial.number for trial in result.trials), default=0)
        self._earlier_s = result.elapsed_s
        self.predictions, self.workers = Predictions(planner, space), WorkerPool(planner.testbed)
        self.display = Display(reporter, result, budget, {*planner.baseline.launch.notes})
        self.fetcher, self.writer = Fetcher(builder, planner.testbed, reporter), ResultWriter(builder, root, reporter)
        self.at_once = planner.pool.trials_at_once(limits.parallel)[0]
        self.proposals: list[Proposal] = []
        """The launches that were last found to be worth making."""
        self._retried: list[tuple[Settings, bool]] = []

    @property
    def elapsed_s(self) -> float:
        """The time that the tune has taken, with that before a resume."""
        return self._earlier_s + self.budget.elapsed_s

    def ended(self) -> list[TuneTrial]:
        """The trials that count. One that was cut short before a resume is tried again."""
        return [t for t in counted(self.result.trials) if not (t.cut_short and t.number <= self._resumed_after)]

    def running(self) -> list[TuneTrial]:
        return [task.trial for task in self.workers.open if task.trial]

    def budget_status(self) -> schedule.BudgetStatus:
        """What the search and the confirmation may spend. The rest is for the winner's final checks."""
        budget, result, size = self.budget, self.result, len(self.planner.pool.ids)
        taken = [trial.gpus for trial in (*result.trials, *self.running()) if trial.gpus]
        parallelism = min(self.at_once, max(size * len(taken) / sum(taken), 1)) if taken else self.at_once
        most = self.limits.max_launches or inf
        reserved_s, reserved = schedule.reserved_for_final_checks(result, size, budget.seconds, most)
        return schedule.BudgetStatus(
            budget.seconds, budget.left_s - reserved_s, result.launches, most - reserved, parallelism, self.elapsed_s
        )

    def new_task(self, gpus: tuple[str, ...], deadline: Deadline) -> Task:
        task = Task(gpus, deadline, Reporter())
        task.reporter = self.display.reporter_for(task)
        return task

    def wait(self) -> None:
        """Wait until a worker's call or a download ends, or until it is time to look at the GPUs again."""
        fetching = [self.fetcher.worker] if self.fetcher.worker else []
        seconds = LOOK_AGAIN_S if self.display.is_live or not self.workers.open else LONGEST_WAIT_S
        fetched = self.workers.wait(fetching, Deadline(now=self.planner.testbed.now).within(seconds))
        if fetched and (failure := self.fetcher.finish()):
            self.result.warnings.append(failure)
            self.display.warn_once(failure)
        self.display.draw(self.workers.open)

    def wait_for_all(self) -> None:
        while self.workers.open:
            self.wait()

    def record(self, trial: TuneTrial) -> None:
        """Add the trial to the result, however it ended."""
        crowded = trial.limited_by == "client" and not trial.alone and trial.outcome == "measured"
        if (crowded or trial.crash in ACCIDENTS) and (trial.settings, trial.confirms) not in self._retried:
            self._retried.append((trial.settings, trial.confirms))
            trial.retried, trial.is_reference = True, False
            trial.reason += " That says nothing of the set-up, so it gets another try."
        if crowded and self.at_once > (fewer := max((len(self.running()) + 1) // 2, 1)):
            self.at_once = fewer
            self.display.say_once(f"The trials were short of cores, so at most {fewer} will run at once from now on.")
        trial.reason = mask(trial.reason)
        insort(self.result.trials, trial, key=lambda each: each.number)
        self.display.ended(trial, self.ended())
        self.display.forecast(self.ended(), self.budget_status(), self.space)
        self.save(writes=self.planner.testbed.keeps_runs)  # Simulated time has nothing to lose meanwhile.

    def save(self, *, writes: bool = True) -> None:
        self.result.elapsed_s = self.elapsed_s
        self.writer.conclude(self.result, [each.candidate for each in self.proposals if not each.repeats])
        if writes:
            self.writer.save(self.result)
