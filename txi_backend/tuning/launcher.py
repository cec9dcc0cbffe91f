"""Plans a chosen launch and gives it to a worker, which starts its server, runs its trials and removes it."""

from collections.abc import Hashable
from functools import partial

from txi_backend.core.deadline import Deadline, Stopped, stoppable
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.store.tune_result import TuneTrial, save_tune
from txi_backend.serving.plan.tunable import identity
from txi_backend.tuning import schedule
from txi_backend.tuning.failures import note_failure
from txi_backend.tuning.folder import discard_if_unused, open_trial
from txi_backend.tuning.ordering import Proposal, why_tried
from txi_backend.tuning.planner import Planned
from txi_backend.tuning.scheduler import Scheduler
from txi_backend.tuning.space import CLIENT_BATCH, Candidate, Settings, settings_of
from txi_backend.tuning.state import TuneState
from txi_backend.tuning.trial_runner import Calls, TrialRunner, remove_server
from txi_backend.tuning.workers import Task

_SCREENING_SHARE = 0.15
"""After measuring for this share of the budget, a trial of the search settles for a rough answer."""


class Launcher:
    def __init__(self, state: TuneState, scheduler: Scheduler) -> None:
        self._state, self._scheduler = state, scheduler
        self._runner = TrialRunner(
            state.result,
            state.root,
            state.space,
            state.predictions,
            state.limits.tolerance,
            state.planner.exact,
            state.ended,
            state.running,
            state.reports,
        )
        self._launched: dict[Hashable, Candidate] = {}
        """The candidate of each launch so far, by what makes two launches the same."""

    def screen(self, proposal: Proposal, gpus: list[str]) -> None:
        """Begin a trial of the search."""
        status = self._state.budget_status()
        limit_s = schedule.trial_limit_s(self._state.ended(), status)
        self._begin(self._new_trial(proposal), gpus, limit_s, min(status.total_s * _SCREENING_SHARE, limit_s / 2))

    def confirm(self, launch: schedule.Confirmation) -> None:
        """Begin a trial that runs alone."""
        state = self._state
        needed, ends = state.planner.gpus_for(launch.settings), state.budget.deadline.within(launch.limit_s)
        free = self._scheduler.wait_for_gpus(needed, ends)
        state.last_number += 1
        trial = TuneTrial(launch.settings, why=launch.why, number=state.last_number, confirms=True)
        trial.extends = launch.extends
        if len(free) < needed:
            trial.outcome, trial.crash, trial.reason = "pruned", "busy_gpu", "Something else was using its GPUs."
            return state.record(trial)
        self._begin(trial, free[:needed], ends.left_s, launch.allowance_s)

    def _new_trial(self, proposal: Proposal) -> TuneTrial:
        state = self._state
        why = why_tried(state.space, proposal, state.ended(), state.running())
        state.last_number += 1
        return TuneTrial(settings_of(proposal.candidate), why=why, number=state.last_number, repeats=proposal.repeats)

    def _begin(self, trial: TuneTrial, gpus: list[str], limit_s: float, allowance_s: float) -> None:
        state = self._state
        deadline = state.budget.deadline.within(limit_s)
        if planned := self._plan(trial, gpus, deadline):
            state.result.launches += 1
            task = state.new_task(tuple(gpus), deadline)
            state.workers.start(task, self._serve(task, trial, planned, allowance_s))

    def _plan(self, trial: TuneTrial, gpus: list[str], deadline: Deadline) -> Planned | None:
        """The trial's launch, unless the plan refuses it or it is an earlier launch under other settings."""
        state, planner = self._state, self._state.planner
        candidate = state.space.candidate_of(trial.settings)
        ids = gpus if len(gpus) == planner.gpus_for(trial.settings) else None
        try:
            planned = stoppable(partial(planner.plan, trial.settings, ids), deadline.watching(Reporter()))
            key = identity(planned.launch), planned.variant.run.workload.batch_size
            same = self._launched.setdefault(key, candidate)
            if same == candidate or trial.confirms:
                return planned
            raise InputError(f"It is the same launch as {state.display.name_of(settings_of(same))}")
        except Stopped:
            self._note_cut_short(trial)
        except TxiError as error:
            note_failure(trial, error, was_ready=False)
        told = (state.space.candidate_of(each.settings) for each in state.ended())
        is_asked = not candidate or any(option.given for option in candidate.difference(*told))
        if is_asked or trial.confirms or trial.crash or trial.cut_short:
            state.record(trial)
        else:  # Many of txi's own combinations cannot run, and the user need not hear of each.
            state.last_number -= 1
        if not (trial.retried or trial.cut_short):
            self._scheduler.refused.add(candidate)
        return None

    def _serve(self, task: Task, trial: TuneTrial, planned: Planned, allowance_s: float) -> Calls:
        """The calls for one launch: its trial, any that differ only in the client's batch size, and its removal."""
        budget = self._state.budget
        following: tuple[TuneTrial, Planned] | None = trial, planned
        while following:
            yield from self._try(task, *following, allowance_s)
            following = self._on_same_server(following[0], task)
        task.status, began = "stopping", budget.elapsed_s
        try:
            yield remove_server
        except TxiError as error:
            self._state.display.say_once(str(error))
        budget.removal_s = max(budget.removal_s, min(budget.elapsed_s - began, 60))

    def _try(self, task: Task, trial: TuneTrial, planned: Planned, allowance_s: float) -> Calls:
        state, result, began = self._state, self._state.result, self._state.elapsed_s
        trial.engine, trial.gpus, trial.resolved = planned.launch.engine, planned.gpus, planned.resolved()
        trial.started_s, trial.pool_share = began, state.writer.share_filled(trial.gpus)
        trial.alone = not (others := state.running())
        for other in others:
            other.alone = False
        task.trial, error = trial, None
        root = state.root if state.planner.testbed.keeps_runs else None
        run = open_trial(root, planned.variant, trial, kept=bool(result.folder))
        state.display.began(task, planned.launch.notes)
        if root:
            save_tune(root, result)  # The launch counts even if this process is killed.
        try:
            yield from self._runner.calls(trial, run, allowance_s)
        except Stopped:
            discard_if_unused(run, trial)
            self._note_cut_short(trial)
        except TxiError as failure:
            report = state.reports.get(trial.number)
            note_failure(trial, error := failure, was_ready=bool(report and report.startup_s.ready is not None))
        task.trial, trial.seconds = None, state.elapsed_s - began
        trial.target_gpus = state.writer.gpus_for_target(trial)
        is_first = not any(each.engine and not each.retried for each in result.trials)
        state.record(trial)
        if isinstance(error, InputError) and is_first and not trial.settings:
            raise error  # What is wrong with the workload or the options is wrong for every set-up.

    def _on_same_server(self, last: TuneTrial, task: Task) -> tuple[TuneTrial, Planned] | None:
        state = self._state
        if not state.planner.largest_batch or last.confirms or last.crash or last.cut_short or state.budget.signal:
            return None
        trials, status, proposals = state.ended(), state.budget_status(), self._scheduler.proposals()
        if not proposals or proposals[0].repeats or schedule.what_ends_the_search(trials, status) == "budget":
            return None
        if _server_of(settings_of(proposals[0].candidate)) != _server_of(last.settings):
            return None
        trial = self._new_trial(proposals[0])
        task.deadline = state.budget.deadline.within(schedule.trial_limit_s(trials, status))
        planned = self._plan(trial, list(task.gpus), task.deadline)
        return (trial, planned) if planned else None

    def _note_cut_short(self, trial: TuneTrial) -> None:
        report = self._state.reports.get(trial.number)
        trial.cut_short, trial.shown = True, False  # Its server may have been about to fail.
        trial.outcome = "measured" if report and report.stages else "pruned"
        cause = "An interrupt" if self._state.budget.signal else "The budget"
        trial.reason = f"{cause} cut it short. {trial.reason}".strip()


def _server_of(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != CLIENT_BATCH}
