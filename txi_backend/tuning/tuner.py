"""The loop of a tune. Each call of `run_variants` is one launch, fed by a generator while set-ups can share it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from pathlib import Path

from txi_backend.api.run import run_variants
from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice, Reporter
from txi_backend.core.warning_table import Subject
from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.measuring.store.best_file import replace_best
from txi_backend.measuring.store.tune_result import BEST, TuneResult, TuneTrial, save_tune
from txi_backend.running.folder import ResultsFolder
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.tuning import progress
from txi_backend.tuning.answer_check import AnswerCheck
from txi_backend.tuning.candidates import Candidates, Planned
from txi_backend.tuning.capacity import Aim
from txi_backend.tuning.clock import Clock, Stopped
from txi_backend.tuning.failures import ACCIDENTS, check_responsive, failure_of, hang_of, note_failure
from txi_backend.tuning.folder import discard_if_unused, open_trial, save_best
from txi_backend.tuning.guide import Guide
from txi_backend.tuning.pacing import Allowance, NextTrial, aim_for, next_turn
from txi_backend.tuning.proposals import to_search_by, untried
from txi_backend.tuning.resuming import reopen
from txi_backend.tuning.space import CLIENT_BATCH, SHARDS, Settings
from txi_backend.tuning.winner import decide, doubts
from txi_backend.tuning.work_check import check_work

_GPU_RELEASE_S = 15


@dataclass
class _Underway:
    entry: TuneTrial
    turn: NextTrial
    began: float
    trial: Trial | None = None
    guide: Guide | None = None


class Tuner:
    def __init__(
        self,
        candidates: Candidates,
        result: TuneResult,
        root: Path,
        clock: Clock,
        reporter: Reporter,
        max_launches: int | None,
        tolerance: float,
    ) -> None:
        self._candidates, self._result, self._root, self._clock = candidates, result, root, clock
        self._reporter, self._max_launches, self._earlier_s = reporter, max_launches or inf, result.elapsed_s
        reopen(result.trials, candidates)
        self._earlier = len(result.trials)
        self._retried: list[tuple[Settings, bool]] = []
        self._progressed: tuple[object, float] = None, time.monotonic()
        """The last step of progress, and when it came."""
        self._quiet_s = 0.0
        self._said = {*candidates.baseline.launch.notes}
        self._quiet = Reporter(self._say_once, self._progress, lambda notice: self._say_once(notice.message, notice))
        self._answers = AnswerCheck(candidates.space, root, self._quiet, tolerance, exact=candidates.exact)
        self._results = ResultsFolder(root, kept=bool(result.folder))
        self._underway: _Underway | None = None
        self._searching = True
        self._concluded_at = inf

    @property
    def _trials(self) -> list[TuneTrial]:
        return to_search_by(self._result.trials, self._earlier)

    def run(self) -> None:
        clock, result = self._clock, self._result
        try:
            while turn := self._next_turn():
                try:
                    run_variants(self._variants(turn), self._results, self._quiet, self._ended, after_load=self._check)
                except Stopped:
                    self._conclude(cut_short=True)
                finally:
                    clock.disarm()
                    clock.removal_s = max(clock.removal_s, min(time.monotonic() - self._concluded_at, 60))
            if clock.signal:
                result.ended_by, result.signal = "interrupt", clock.signal
        finally:
            self._save()

    def _next_turn(self) -> NextTrial | None:
        clock, result = self._clock, self._result
        if clock.signal:
            return None
        means = Allowance(clock.budget_s, clock.left_s, result.launches, self._max_launches)
        turn = next_turn(self._candidates.space, self._trials, means, searching=self._searching)
        if not isinstance(turn, str):
            return turn
        result.ended_by, self._searching = turn, False
        return self._next_turn()

    def _variants(self, first: NextTrial) -> Iterator[Variant]:
        """The variants for one launch. Only a change of the client's batch size keeps the server."""
        turn: NextTrial | None = first
        planned = None
        while turn:
            entry = TuneTrial(settings=turn.proposal.settings, why=turn.proposal.why, confirms=turn.confirms)
            entry.extends, entry.number = turn.extends, len(self._result.trials) + 1
            underway = self._underway = _Underway(entry, turn, time.monotonic())
            self._concluded_at = inf
            self._clock.arm(turn.limit_s)
            try:
                if turn.proposal.pruned:
                    raise InputError(turn.proposal.pruned)
                is_launch, planned = not planned, self._plan(entry, planned)
            except TxiError as error:
                note_failure(entry, error, was_ready=False)
                self._conclude()
                return
            self._result.launches += is_launch
            trial = self._open(underway, planned)
            yield trial.variant
            self._conclude()
            turn = None if trial.error or entry.outcome == "crashed" else self._next_turn()
            if turn and (turn.confirms or _server_of(turn.proposal.settings) != _server_of(entry.settings)):
                return

    def _plan(self, entry: TuneTrial, running: Planned | None) -> Planned:
        """The set-up's launch, once its GPUs are free. A driver may take a moment to free the last server's memory."""
        if running:
            return self._candidates.serving(running, entry.settings)
        deadline = time.monotonic() + _GPU_RELEASE_S
        if self._result.trials and self._result.trials[-1].crash == "busy_gpu":
            time.sleep(_GPU_RELEASE_S / 5)
        while True:
            try:
                planned = self._candidates.plan(entry.settings)
            except LaunchError as error:
                note_failure(entry, error, was_ready=False)  # This stands if the trial's time ends the wait.
                # No set-up can run while the default's own GPUs are busy, so then only that ends it.
                if time.monotonic() > deadline and (error.cause != "busy_gpu" or SHARDS in entry.settings):
                    raise
                self._say_once(f"Waiting. {entry.reason}")
                time.sleep(1)
            else:
                entry.outcome, entry.reason, entry.crash = "measured", "", None
                return planned

    def _open(self, underway: _Underway, planned: Planned) -> Trial:
        entry, number = underway.entry, underway.entry.number
        entry.engine, entry.gpus, entry.resolved = planned.launch.engine, planned.gpus, planned.resolved()
        self._said.update(planned.launch.notes)
        left = progress.minutes(self._clock.budget_s - self._clock.elapsed_s)
        self._reporter.say(f"[{number}] {progress.label(entry.settings)} ({left} left). {entry.why}")
        trial = underway.trial = open_trial(self._root, number, planned.variant, entry, kept=self._results.kept)
        allowance_s, ends_at = underway.turn.allowance_s, underway.began + underway.turn.limit_s
        underway.guide = Guide(trial, self._result.objective, entry.gpus, self._aim(entry), allowance_s, ends_at)
        trial.steer = underway.guide.steps
        self._results.trials[:] = [trial]
        self._save()  # The launch counts even if this process is killed.
        return trial

    def _aim(self, entry: TuneTrial) -> Aim:
        run = self._candidates.baseline.variant.run
        by, batch = run.load.search_by, self._candidates.batch_size
        given: list[float | None] = getattr(run.load, by) or [None]
        cold = given[0] or (2 if by == "rate" or not entry.gpus else 16)
        return aim_for(entry, self._trials, by, cold, batch)

    def _ended(self, trial: Trial) -> None:
        self._clock.disarm()
        self._quiet_s = time.monotonic() - self._progressed[1]

    def _check(self, trial: Trial, server: ReadyServer) -> None:
        """After the load, while the server is up: did it survive, do all the work, and give the reference's answers?"""
        assert self._underway and self._underway.guide
        entry, guide = self._underway.entry, self._underway.guide
        guide.read(entry)
        report = trial.report  # A tune's search ends sooner than a benchmark's, on purpose.
        report.capacity, report.capacity_below = entry.capacity if entry.shown else None, entry.missed_at
        own = ("search_", "capacity_") if entry.shown else "search_"
        report.warnings = [notice for notice in report.warnings if not notice.code.startswith(own)]
        self._progressed, timeout_s = (None, time.monotonic()), trial.run.load.request_timeout
        if guide.burst_error:
            time.sleep(1)  # Connections break a moment before the runtime sees the exit.
            check_responsive(server, "when as many requests as its capacity came at once", timeout_s)
            entry.burst_error = guide.burst_error
        if self._result.objective == "energy" and entry.capacity and not entry.score:
            raise InputError("--objective energy needs power readings, and these GPUs give none; use throughput")
        check_work(entry, report, self._trials, self._candidates.space, self._root)
        if entry.outcome == "measured":
            self._answers.check(entry, trial, server, self._trials, self._underway.turn.allowance_s / 4)
        check_responsive(server, "after its load", timeout_s)

    def _conclude(self, *, cut_short: bool = False) -> None:
        """Add the trial under way to the result, however it ended."""
        self._clock.disarm()
        underway, self._underway = self._underway, None
        if not underway:
            return
        entry, trial, result = underway.entry, underway.trial, self._result
        if trial and underway.guide:
            found = progress.finding(entry, underway.guide.read(entry), result.throughput_unit)
            entry.reason = entry.reason or found
            if error := failure_of(trial) or (cut_short and hang_of(trial, self._quiet_s)):
                note_failure(entry, error, was_ready=trial.report.startup_s.ready is not None)
            discard_if_unused(trial, entry)
        if cut_short and entry.outcome == "measured":
            cause = "An interrupt" if self._clock.signal else "The budget"
            entry.cut_short, entry.shown = True, False  # Its server may have been about to fail.
            entry.outcome = "measured" if trial and trial.report.stages else "pruned"
            entry.reason = f"{cause} cut it short. {entry.reason}".strip()
        if entry.crash in ACCIDENTS and (entry.settings, entry.confirms) not in self._retried:
            self._retried.append((entry.settings, entry.confirms))
            entry.retried, entry.reason = (
                True,
                f"{entry.reason} That says nothing of the set-up, so it gets another try.",
            )
        entry.seconds, entry.reason = time.monotonic() - underway.began, mask(entry.reason)
        result.trials.append(entry)
        self._show(entry, launched=bool(trial))
        self._save()
        self._concluded_at = time.monotonic()
        # What is wrong with the workload or the options is wrong for every set-up.
        ran_before = any(each.folder and not each.retried for each in result.trials[:-1])
        if trial and isinstance(trial.error, InputError) and not ran_before:
            raise trial.error

    def _show(self, entry: TuneTrial, *, launched: bool) -> None:
        say = self._reporter.say
        if not launched:
            say(f"[{len(self._result.trials)}] {progress.label(entry.settings)}")
        outcome = "" if entry.outcome == "measured" else f"{entry.outcome.capitalize()}: "
        judged = entry.outcome == "measured" and entry.answers and not entry.confirms
        say(
            f"    {outcome}{entry.reason}"
            + (f" Its answers are {'close' if entry.answers == 'close' else 'the same'}." if judged else "")
        )
        if launched and not entry.confirms and (line := progress.standing(self._trials, self._result.score_unit)):
            say(f"    {line}")

    def _save(self) -> None:
        result = self._result
        result.elapsed_s = self._earlier_s + self._clock.elapsed_s
        result.untried = untried(self._candidates.space, self._trials)
        decide(result)
        result.warnings, moved = [n for n in result.warnings if n.subject not in (Subject.WINNER, Subject.SEARCH)], None
        if best := result.best:
            winner = next(trial for trial in result.trials if trial.folder == best.folder)
            result.warnings += doubts(winner)
            moved = save_best(self._root, self._candidates, best, winner)
        elif result.trials:
            moved = replace_best(self._root, None)
        if moved:
            self._reporter.say(f"The earlier {BEST} may hold your own edits, so it is kept as {moved}.")
        save_tune(self._root, result)

    def _say_once(self, line: str, notice: Notice | None = None) -> None:
        """Every launch repeats the notes and warnings of the first, which would bury the progress."""
        if line not in self._said and not line.startswith("Starting "):
            self._said.add(line)
            self._reporter.warn(notice) if notice else self._reporter.say(line)

    def _progress(self, label: str, done: float, total: float | None) -> None:
        self._clock.check()
        if self._progressed[0] != (label, done):
            self._progressed = (label, done), time.monotonic()
        self._reporter.progress(f"    {label}", done, total)


def _server_of(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != CLIENT_BATCH}
