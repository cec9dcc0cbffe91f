"""The loop of a tune: take the next order, run its trial, judge the report, and save the best so far."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

from txi_backend.core.deadline import Deadline, Stopped, stoppable
from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice, Reporter
from txi_backend.core.warning_table import Subject
from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.measuring.compare.ranking import score_of
from txi_backend.measuring.store.best_file import replace_best
from txi_backend.measuring.store.tune_result import BEST, TuneResult, TuneTrial, save_tune
from txi_backend.running.runner import run_trial
from txi_backend.running.testbed import Servers, Testbed
from txi_backend.running.trial import Trial
from txi_backend.tuning import progress
from txi_backend.tuning.budget import Budget
from txi_backend.tuning.candidates import Candidates, Planned
from txi_backend.tuning.checks import check_work, needed_check, note_answers
from txi_backend.tuning.failures import ACCIDENTS, failure_of, note_failure
from txi_backend.tuning.findings import note_findings
from txi_backend.tuning.folder import discard_if_unused, earlier_reports, open_trial, save_best_setup
from txi_backend.tuning.pacing import Allowance, Order, next_order, search_for
from txi_backend.tuning.proposals import to_search_by, untried
from txi_backend.tuning.resuming import reopen
from txi_backend.tuning.space import CLIENT_BATCH, SHARDS, Settings
from txi_backend.tuning.winner import decide, doubts

_GPU_RELEASE_S = 15


class Tuner:
    def __init__(
        self,
        candidates: Candidates,
        result: TuneResult,
        root: Path,
        testbed: Testbed,
        budget: Budget,
        reporter: Reporter,
        max_launches: int | None,
        tolerance: float,
    ) -> None:
        self._candidates, self._result, self._root, self._budget = candidates, result, root, budget
        self._reporter, self._max_launches, self._tolerance = reporter, max_launches or inf, tolerance
        reopen(result.trials, candidates)
        self._earlier, self._earlier_s = len(result.trials), result.elapsed_s
        self._reports = earlier_reports(root, result.trials)
        self._testbed, self._servers = testbed, Servers(testbed)
        self._running: tuple[Settings, Planned] | None = None
        """The server's settings and the plan of the launch that is up."""
        self._retried: list[tuple[Settings, bool]] = []
        self._searching = True
        self._said = {*candidates.baseline.launch.notes}
        self._quiet = Reporter(
            self._say_once,
            lambda label, done, total: reporter.progress(f"    {label}", done, total),
            lambda notice: self._say_once(notice.message, notice),
        )

    def run(self) -> None:
        result, budget = self._result, self._budget
        try:
            while order := self._next_order():
                trial = TuneTrial(order.proposal.settings, why=order.proposal.why, number=len(result.trials) + 1)
                trial.confirms, trial.extends = order.confirms, order.extends
                began, error = budget.elapsed_s, None
                try:
                    self._try(trial, order, budget.deadline.within(order.limit_s))
                except Stopped:
                    self._note_cut_short(trial)
                except TxiError as failure:
                    note_failure(trial, error := failure, was_ready=self._was_ready(trial))
                self._record(trial, budget.elapsed_s - began)
                if isinstance(error, InputError) and self._is_first_launch(trial):
                    raise error  # What is wrong with the workload or the options is wrong for every set-up.
        finally:
            self._servers.close()
            if budget.signal:
                result.ended_by, result.signal = "interrupt", budget.signal
            self._save()

    def _try(self, trial: TuneTrial, order: Order, deadline: Deadline) -> None:
        """Launch the set-up, search for its capacity, and check its work and its answers."""
        if order.proposal.pruned:
            raise InputError(order.proposal.pruned)
        run = self._open(trial, self._plan(trial, deadline))
        score = partial(score_of, goal=self._result.objective, gpus=trial.gpus)
        search = search_for(trial, self._trials, run.run, self._candidates.batch_size)
        search = replace(search, score=score, allowance_s=order.allowance_s)
        report = self._reports[trial.number] = run_trial(run, search, self._servers, deadline, self._quiet)
        stage = note_findings(trial, search, report, run.run)
        trial.reason, trial.burst_error = progress.finding(trial, stage, self._result.throughput_unit), run.burst_error
        _raise_if_unfinished(run, trial)
        if self._result.objective == "energy" and trial.capacity and not trial.score:
            raise InputError("--objective energy needs power readings, and these GPUs give none; use throughput")
        space, earlier = self._candidates.space, self._trials
        check_work(trial, earlier, self._reports, space)
        limits = {"tolerance": self._tolerance, "seconds": order.allowance_s / 4}
        if trial.outcome == "measured" and (
            check := needed_check(trial, earlier, report, space, root=self._root, **limits)
        ):
            run_trial(run, None, self._servers, deadline, self._quiet, check)
            _raise_if_unfinished(run, trial)
            assert report.verification
            note_answers(trial, report.verification, earlier, exact=self._candidates.exact)

    @property
    def _trials(self) -> list[TuneTrial]:
        return to_search_by(self._result.trials, self._earlier)

    def _next_order(self) -> Order | None:
        budget, result = self._budget, self._result
        if budget.signal:
            return None
        means = Allowance(budget.seconds, budget.left_s, result.launches, self._max_launches)
        order = next_order(self._candidates.space, self._trials, means, searching=self._searching)
        if not isinstance(order, str):
            return order
        result.ended_by, self._searching = order, False
        return self._next_order()

    def _plan(self, trial: TuneTrial, deadline: Deadline) -> Planned:
        """The set-up's launch. Only a change of the client's batch size keeps the server that is up."""
        server = {key: value for key, value in trial.settings.items() if key != CLIENT_BATCH}
        if self._running and self._running[0] == server and self._servers.current and not trial.confirms:
            return self._candidates.serving(self._running[1], trial.settings)
        began, self._running = self._budget.elapsed_s, None
        self._servers.close()
        self._budget.removal_s = max(self._budget.removal_s, min(self._budget.elapsed_s - began, 60))
        self._running = server, self._plan_when_free(trial, deadline)
        self._result.launches += 1
        return self._running[1]

    def _plan_when_free(self, trial: TuneTrial, deadline: Deadline) -> Planned:
        """A driver may take a moment to free the last server's memory."""
        patience = deadline.within(_GPU_RELEASE_S)
        if self._result.trials and self._result.trials[-1].crash == "busy_gpu":
            self._testbed.sleep(_GPU_RELEASE_S / 5, deadline)
        while True:
            try:
                return stoppable(partial(self._candidates.plan, trial.settings), deadline.watching(self._quiet))
            except LaunchError as error:
                self._say_once(f"Waiting. {progress.sentence(error)}")
                with suppress(Stopped):
                    self._testbed.sleep(1, deadline)
                # No set-up can run while the default's own GPUs are busy, so then only the deadline ends the wait.
                if deadline.passed or (patience.passed and (error.cause != "busy_gpu" or SHARDS in trial.settings)):
                    raise

    def _open(self, trial: TuneTrial, planned: Planned) -> Trial:
        trial.engine, trial.gpus, trial.resolved = planned.launch.engine, planned.gpus, planned.resolved()
        self._said.update(planned.launch.notes)
        left = progress.minutes(self._budget.seconds - self._budget.elapsed_s)
        self._reporter.say(f"[{trial.number}] {progress.label(trial.settings)} ({left} left). {trial.why}")
        root = self._root if self._testbed.keeps_runs else None
        run = open_trial(root, planned.variant, trial, kept=bool(self._result.folder))
        self._save()  # The launch counts even if this process is killed.
        return run

    def _was_ready(self, trial: TuneTrial) -> bool:
        return trial.number in self._reports and self._reports[trial.number].startup_s.ready is not None

    def _is_first_launch(self, trial: TuneTrial) -> bool:
        return bool(trial.engine) and not any(each.engine and not each.retried for each in self._result.trials[:-1])

    def _note_cut_short(self, trial: TuneTrial) -> None:
        report, cause = self._reports.get(trial.number), "An interrupt" if self._budget.signal else "The budget"
        trial.cut_short, trial.shown = True, False  # Its server may have been about to fail.
        trial.outcome = "measured" if report and report.stages else "pruned"
        trial.reason = f"{cause} cut it short. {trial.reason}".strip()

    def _record(self, trial: TuneTrial, seconds: float) -> None:
        """Add the trial to the result, however it ended."""
        if trial.crash or trial.cut_short:
            self._running = None
        if trial.crash in ACCIDENTS and (trial.settings, trial.confirms) not in self._retried:
            self._retried.append((trial.settings, trial.confirms))
            trial.retried = True
            trial.reason += " That says nothing of the set-up, so it gets another try."
        trial.seconds, trial.reason = seconds, mask(trial.reason)
        self._result.trials.append(trial)
        for line in progress.outcome_lines(trial, self._trials, self._result.score_unit):
            self._reporter.say(line)
        self._save()

    def _save(self) -> None:
        result = self._result
        result.elapsed_s = self._earlier_s + self._budget.elapsed_s
        result.untried = untried(self._candidates.space, self._trials)
        decide(result)
        result.warnings, moved = [n for n in result.warnings if n.subject not in (Subject.WINNER, Subject.SEARCH)], None
        if best := result.best:
            winner = next(trial for trial in result.trials if trial.folder == best.folder)
            result.warnings += doubts(winner)
            moved = save_best_setup(self._root, self._candidates, best, winner)
        elif result.trials:
            moved = replace_best(self._root, None)
        if moved:
            self._reporter.say(f"The earlier {BEST} may hold your own edits, so it is kept as {moved}.")
        save_tune(self._root, result)

    def _say_once(self, line: str, notice: Notice | None = None) -> None:
        """Every launch repeats the notes and warnings of the first, which would bury the progress."""
        if line not in self._said:
            self._said.add(line)
            self._reporter.warn(notice) if notice else self._reporter.say(f"    {line}")


def _raise_if_unfinished(run: Trial, trial: TuneTrial) -> None:
    discard_if_unused(run, trial)
    if error := failure_of(run):
        raise error
    if run.stopped:
        raise Stopped
