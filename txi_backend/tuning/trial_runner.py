"""One trial from its launch to its verdict, as the calls that its worker makes and the decisions between them."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from txi_backend.answers.checker import AnswerCheck
from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.compare.ranking import score_of
from txi_backend.measuring.search import Search
from txi_backend.measuring.steps import Loads
from txi_backend.measuring.store.results import Report, Stage
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.running.runner import run_trial
from txi_backend.running.testbed import Call, Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.tuning import wording
from txi_backend.tuning.checks import check_work, needed_check, note_answers
from txi_backend.tuning.failures import failure_of
from txi_backend.tuning.folder import discard_if_unused
from txi_backend.tuning.predictions import Predictions
from txi_backend.tuning.ranking import leader_of, ranking_of
from txi_backend.tuning.schedule import first_stage_s
from txi_backend.tuning.screening import (
    FINALIST_PRECISION,
    FULL_PRECISION,
    SCREENING_PRECISION,
    Screening,
    note_findings,
)
from txi_backend.tuning.space import SearchSpace, needs_check
from txi_backend.tuning.speculation import bound_estimate

Calls = Generator[Call | None, Any, None]
"""It yields each call for its worker and gets the result back, or yields None to wait for other trials."""
_MAY_LEAD = 0.88
"""A set-up that cannot reach this share of the leader's score is given up."""
_RECORDING_SHARE, _CHECKING_SHARE = 1 / 40, 1 / 60
"""The shares of the budget that recording the reference's answers may take, and that a trial leaves for its check."""
_MOST_CHECKING_S = 60
_FAR_TOO_SLOW = 4.0


@dataclass
class TrialRunner:
    """What the trials of a tune share. `ended` and `running` give the other trials as they are at that moment."""

    result: TuneResult
    root: Path
    space: SearchSpace
    predictions: Predictions
    tolerance: float
    exact: bool
    ended: Callable[[], list[TuneTrial]]
    running: Callable[[], Sequence[TuneTrial]]
    reports: dict[int, Report]
    """By the trials' numbers."""

    def calls(self, trial: TuneTrial, run: Trial, allowance_s: float) -> Calls:
        """Raises `Stopped` if the trial's time ends, and `TxiError` if its server fails."""
        yield partial(_launch, run.variant)
        loads = self._loads(trial, allowance_s)  # Other trials may have ended while this server started.
        patience_s = first_stage_s(self.ended()) if loads.search.to_beat else inf
        run, too_slow = yield partial(_screen, run, loads, patience_s)
        report = self.reports[trial.number] = run.report
        stage = note_findings(trial, loads.search, report, run.run)
        trial.fetch_s = (report.startup_s.download or 0) + (report.startup_s.pull or 0)
        trial.startup_s = (report.startup_s.start or 0) + (report.startup_s.ready or 0)
        trial.reason, trial.burst_error = wording.finding(trial, stage, self.result), run.burst_error
        if too_slow and not run.error:
            trial.dropped, trial.slo_use = True, _FAR_TOO_SLOW
            trial.reason = f"It was stopped after {wording.minutes(patience_s)} in its first stage, as far too slow."
            return
        _raise_if_unfinished(run, trial)
        if self.result.objective == "energy" and trial.capacity and not trial.score:
            raise InputError("--objective energy needs power readings, and these GPUs give none; use throughput")
        while self._awaits_reference(trial):
            yield None
        bound_estimate(trial, self.ended())
        check_work(trial, self.ended(), self.reports, self.space)
        if trial.outcome != "measured":
            return
        limits = {"tolerance": self.tolerance, "seconds": (self.result.budget_s or 0) * _RECORDING_SHARE}
        if check := needed_check(trial, self.ended(), report, self.space, root=self.root, **limits):
            run = yield partial(_check, run, check)
            _raise_if_unfinished(run, trial)
            assert run.report.verification
            note_answers(trial, run.report.verification, self.ended(), exact=self.exact)

    def _loads(self, trial: TuneTrial, allowance_s: float) -> Screening:
        ended, full = self.ended(), trial.confirms or trial.repeats
        leader = leader_of(ranking_of(ended))
        to_beat = leader.score * _MAY_LEAD / trial.pool_share if leader and trial.settings and not full else 0
        own = [each for each in ended if each.settings == trial.settings and each.missed_at]
        by = self.predictions.search_by
        search = Search(
            self.predictions.first_load(self.space.candidate_of(trial.settings), ended),
            missed=getattr(own[-1].missed_at, by) if own else 0,
            precision=FULL_PRECISION if trial.confirms else FINALIST_PRECISION if full else SCREENING_PRECISION,
            score=partial(score_of, goal=self.result.objective, gpus=trial.gpus),
            to_beat=to_beat,
            allowance_s=allowance_s,
        )
        speculates = any(option.kind == "speculation" for option in self.space.options())
        reserve_s = min((self.result.budget_s or 0) * _CHECKING_SHARE, _MOST_CHECKING_S)
        return Screening(search, full, trial.alone, speculates and not full, reserve_s)

    def _awaits_reference(self, trial: TuneTrial) -> bool:
        """Whether the set-up that this one's work and answers will be compared with is still running."""
        candidate_of = self.space.candidate_of

        def rank(each: TuneTrial) -> tuple[bool, int]:
            return needs_check(candidate_of(each.settings)), each.number

        if any(each.is_reference for each in self.ended()):
            return False
        return any(not rank(each)[0] and rank(each) < rank(trial) for each in self.running())


def _launch(variant: Variant, servers: Servers, deadline: Deadline, reporter: Reporter) -> None:
    with suppress(TxiError):  # The servers keep the error, and the trial's run reports it.
        servers.switch_to(variant, deadline, reporter)


def _screen(
    run: Trial, loads: Loads, patience_s: float, servers: Servers, deadline: Deadline, reporter: Reporter
) -> tuple[Trial, bool]:
    """Run the stages. Also returns whether the first did not end within `patience_s`."""
    first = _MovableDeadline(deadline.within(patience_s).at, deadline.stop, deadline.now)

    def stage(ended: Stage) -> None:
        first.move_to(deadline.at)
        reporter.stage(ended)

    run_trial(run, loads, servers, first, replace(reporter, stage=stage))
    return run, run.stopped and not deadline.passed


class _MovableDeadline(Deadline):
    """The end of the first stage, until that has ended in time. The load keeps this one object for all stages."""

    def move_to(self, at: float) -> None:
        object.__setattr__(self, "at", at)


def _check(run: Trial, check: AnswerCheck, servers: Servers, deadline: Deadline, reporter: Reporter) -> Trial:
    run_trial(run, None, servers, deadline, reporter, check)
    return run


def remove_server(servers: Servers, deadline: Deadline, reporter: Reporter) -> None:
    servers.close()


def _raise_if_unfinished(run: Trial, trial: TuneTrial) -> None:
    discard_if_unused(run, trial)
    if error := failure_of(run):
        raise error
    if run.stopped:
        raise Stopped
