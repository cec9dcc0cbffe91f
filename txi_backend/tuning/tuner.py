"""The loop of a tune: keep the GPUs busy with the most valuable launches, then confirm the leader alone."""

from bisect import insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path

from txi_backend.core.deadline import Deadline, Stopped, stoppable
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial, save_tune
from txi_backend.serving.plan.tunable import identity
from txi_backend.tuning import schedule
from txi_backend.tuning.attempt import Attempts, Calls, remove_server
from txi_backend.tuning.budget import Budget
from txi_backend.tuning.candidates import Planned
from txi_backend.tuning.display import Display
from txi_backend.tuning.failures import ACCIDENTS, note_failure
from txi_backend.tuning.fetching import Fetcher
from txi_backend.tuning.finishing import Finishing
from txi_backend.tuning.folder import discard_if_unused, earlier_reports, open_trial
from txi_backend.tuning.guesses import Guesses
from txi_backend.tuning.handover import Handover
from txi_backend.tuning.lanes import Lane, Lanes
from txi_backend.tuning.offers import Offers
from txi_backend.tuning.options import CLIENT_BATCH, Picks, Settings, Space, settings_of
from txi_backend.tuning.ordering import Guess, Ordering, Proposal, why_tried
from txi_backend.tuning.resuming import reopen
from txi_backend.tuning.standings import counted

_BACKFILL = 0.3
"""While the best launch waits for GPUs, the free ones go to another if it has this share of its value."""
_LOOK_AGAIN_S, _LONGEST_WAIT_S = 1.0, 60.0
_SCREENING_SHARE = 0.15
"""After measuring for this share of the budget, a trial of the search settles for a rough answer."""


@dataclass(frozen=True)
class Limits:
    tolerance: float
    max_launches: int | None = None
    parallel: int | None = None


class Tuner:
    def __init__(
        self,
        offers: Offers,
        result: TuneResult,
        root: Path,
        budget: Budget,
        reporter: Reporter,
        limits: Limits,
        ordering: Callable[[Space, Guess], Ordering] = Ordering,
    ) -> None:
        self._candidates, self._space = candidates, space = offers.candidates, offers.space
        self._result, self._root, self._budget, self._limits = result, root, budget, limits
        reopen(result.trials, candidates, space)
        self._earlier = max((trial.number for trial in result.trials), default=0)
        self._number, self._earlier_s = self._earlier, result.elapsed_s
        self._guesses = guesses = Guesses(candidates, space)
        self._ordering, self._lanes = ordering(space, guesses.score), Lanes(candidates.testbed)
        self._display = Display(reporter, result, budget, {*candidates.baseline.launch.notes})
        self._fetcher, self._handover = Fetcher(offers, candidates.testbed, reporter), Handover(offers, root, reporter)
        self._attempts = Attempts(
            result, root, space, guesses, limits.tolerance, candidates.exact, self._ended, self._running
        )
        self._attempts.reports = earlier_reports(root, result.trials)
        self._finishing = Finishing(candidates, result, root, self._handover)
        self._at_once = candidates.pool.trials_at_once(limits.parallel)[0]
        self._refused: set[Picks] = set()
        self._launched: dict[Hashable, Picks] = {}
        """The set-up of each launch so far, by what makes two launches the same."""
        self._retried: list[tuple[Settings, bool]] = []
        self._proposed: tuple[object, list[Proposal]] = None, []
        self._blocked_since: float | None = None

    def run(self) -> None:
        result, budget = self._result, self._budget
        try:
            self._search()
            self._fetcher.close()  # The last launches have the machine to themselves.
            while not budget.signal and (closing := schedule.next_closing(self._ended(), self._means())):
                self._confirm(closing)
            self._finish()
        finally:
            self._fetcher.close()
            self._lanes.close()
            if budget.signal:
                result.ended_by, result.signal = "interrupt", budget.signal
            self._proposals()
            self._save()

    def _search(self) -> None:
        while True:
            ending = "budget" if self._budget.signal else self._fill_lanes()
            if ending and not self._lanes.open:
                self._result.ended_by = ending
                return
            self._wait()

    def _fill_lanes(self) -> schedule.Ending | None:
        """Begin as many trials as there is room for. Returns why there will be no more, if that is so for now."""
        while proposals := self._proposals():
            trials, means = self._ended(), self._means()
            if ending := schedule.what_ends_the_search(trials, means):
                return ending
            ahead = (each.picks for each in proposals[: self._at_once + 1])
            self._fetcher.fetch_for(ahead, self._budget.deadline)
            if len(self._lanes.open) >= self._at_once or not (chosen := self._fitting(proposals)):
                return None
            proposal, gpus = chosen
            trial = self._new_trial(proposal)
            limit_s = schedule.trial_limit_s(trials, means)
            self._begin(trial, gpus, limit_s, min(means.budget_s * _SCREENING_SHARE, limit_s / 2))
        return "search"

    def _proposals(self) -> list[Proposal]:
        """The launches that are worth making, by their value for the GPUs that they take."""
        running = [self._space.picks_of(trial.settings) for trial in self._running()]
        state = len(self._result.trials), len(running), len(self._refused), len(self._fetcher.failed)
        if state != self._proposed[0]:
            found = self._ordering.proposals(self._ended(), running, self._refused)
            lane_gpus = max(len(self._candidates.pool.ids) / self._at_once, 1)
            weighed = (
                each._replace(value=self._ordering.for_its_gpus(each, self._guesses.gpus(each.picks) / lane_gpus))
                for each in found
                if each.picks.isdisjoint(self._fetcher.failed)
            )
            self._proposed = state, sorted(weighed, key=lambda each: -each.value)
        return self._proposed[1]

    def _fitting(self, proposals: list[Proposal]) -> tuple[Proposal, list[str]] | None:
        """The best of them that can begin now, with its GPUs."""
        ready = [each for each in proposals if self._fetcher.is_ready(each.picks)]
        if not ready or (self._limits.max_launches and ready[0] is not proposals[0]):
            return None  # A launch that is counted is not spent on the second best.
        free, size = self._free_gpus(), len(self._candidates.pool.ids)
        patient = self._lanes.open or not self._has_waited_long()
        for proposal in (each for each in ready if each.value >= _BACKFILL * ready[0].value or not patient):
            if size and len(free) < self._guesses.gpus(proposal.picks) <= size:
                continue
            needed = self._candidates.gpus_for(settings_of(proposal.picks))
            if needed <= len(free) or needed > size:  # The plan refuses what the whole pool cannot hold.
                self._blocked_since = None
                return proposal, free[:needed]
        return None

    def _free_gpus(self) -> list[str]:
        held = {each for lane in self._lanes.open for each in lane.gpus}
        pool = self._candidates.pool
        if len(held) == len(pool.ids):
            return []
        return [each for each in pool.usable(self._candidates.server, self._candidates.testbed) if each not in held]

    def _has_waited_long(self) -> bool:
        """Whether nothing has run for a while, because something else holds the GPUs."""
        if self._blocked_since is None:
            self._blocked_since = self._budget.elapsed_s
        elif (waited_s := self._budget.elapsed_s - self._blocked_since) > 5 * _LOOK_AGAIN_S:
            self._display.say_once("Waiting for the GPUs, which something else is using.")
            return waited_s > _LONGEST_WAIT_S
        return False

    def _wait(self) -> None:
        testbed, fetching = self._candidates.testbed, self._fetcher.worker
        look_again_s = _LOOK_AGAIN_S if self._display.is_live or not self._lanes.open else _LONGEST_WAIT_S
        if self._lanes.wait([fetching] if fetching else [], Deadline(now=testbed.now).within(look_again_s)) and (
            failure := self._fetcher.finish()
        ):
            self._result.warnings.append(failure)
            self._display.warn_once(failure)
        self._display.draw(self._lanes.open)

    def _confirm(self, closing: schedule.Closing) -> None:
        needed, ends = self._candidates.gpus_for(closing.settings), self._budget.deadline.within(closing.limit_s)
        while len(free := self._free_gpus()) < needed and not (ends.passed or self._has_waited_long()):
            self._wait()
        self._number, self._blocked_since = self._number + 1, None
        trial = TuneTrial(closing.settings, why=closing.why, number=self._number, confirms=True)
        trial.extends = closing.extends
        if len(free) < needed:
            trial.outcome, trial.crash, trial.reason = "pruned", "busy_gpu", "Something else was using its GPUs."
            return self._record(trial)
        self._begin(trial, free[:needed], ends.left_s, closing.allowance_s)
        while self._lanes.open:
            self._wait()

    def _finish(self) -> None:
        self._save()
        if self._budget.signal or self._budget.left_s <= 0:
            return
        lane = Lane(self._candidates.pool.ids, self._budget.deadline.within(self._budget.left_s), Reporter())
        lane.reporter = self._display.reporter_for(lane)
        try:
            pace, most = schedule.pace_of(self._ended()), self._limits.max_launches or inf
            self._lanes.start(lane, self._finishing.calls(self._attempts.reports, pace, most, lane.deadline))
            while self._lanes.open:
                self._wait()
        except Stopped:
            pass  # The verdict says what was not shown.
        except TxiError as error:
            self._display.say_once(f"The winner's last checks could not run: {error}")

    def _new_trial(self, proposal: Proposal) -> TuneTrial:
        why = why_tried(self._space, proposal, self._ended(), self._running())
        self._number += 1
        return TuneTrial(settings_of(proposal.picks), why=why, number=self._number, repeats=proposal.repeats)

    def _begin(self, trial: TuneTrial, gpus: list[str], limit_s: float, allowance_s: float) -> None:
        deadline = self._budget.deadline.within(limit_s)
        if planned := self._plan(trial, gpus, deadline):
            self._result.launches += 1
            lane = Lane(tuple(gpus), deadline, Reporter())
            lane.reporter = self._display.reporter_for(lane)
            self._lanes.start(lane, self._serve(lane, trial, planned, allowance_s))

    def _plan(self, trial: TuneTrial, gpus: list[str], deadline: Deadline) -> Planned | None:
        """The trial's launch, unless the plan refuses it or it is an earlier launch under other settings."""
        picks, candidates = self._space.picks_of(trial.settings), self._candidates
        ids = gpus if len(gpus) == candidates.gpus_for(trial.settings) else None
        try:
            planned = stoppable(partial(candidates.plan, trial.settings, ids), deadline.watching(Reporter()))
            same = self._launched.setdefault((identity(planned.launch), planned.variant.run.workload.batch_size), picks)
            if same == picks or trial.confirms:
                return planned
            raise InputError(f"It is the same launch as {self._display.name_of(settings_of(same))}")
        except Stopped:
            self._note_cut_short(trial)
        except TxiError as error:
            note_failure(trial, error, was_ready=False)
        told = (self._space.picks_of(each.settings) for each in self._ended())
        is_asked = not picks or any(option.given for option in picks.difference(*told))
        if is_asked or trial.confirms or trial.crash or trial.cut_short:
            self._record(trial)
        else:  # Many of txi's own combinations cannot run, and the user need not hear of each.
            self._number -= 1
        if not (trial.retried or trial.cut_short):
            self._refused.add(picks)
        return None

    def _serve(self, lane: Lane, trial: TuneTrial, planned: Planned, allowance_s: float) -> Calls:
        """The calls for one launch: its trial, any that differ only in the client's batch size, and its removal."""
        following: tuple[TuneTrial, Planned] | None = trial, planned
        while following:
            yield from self._try(lane, *following, allowance_s)
            following = self._on_same_server(following[0], lane)
        lane.status, began = "stopping", self._budget.elapsed_s
        try:
            yield remove_server
        except TxiError as error:
            self._display.say_once(str(error))
        self._budget.removal_s = max(self._budget.removal_s, min(self._budget.elapsed_s - began, 60))

    def _try(self, lane: Lane, trial: TuneTrial, planned: Planned, allowance_s: float) -> Calls:
        candidates, began = self._candidates, self._budget.elapsed_s
        trial.engine, trial.gpus, trial.resolved = planned.launch.engine, planned.gpus, planned.resolved()
        trial.started_s, trial.pool_share = self._earlier_s + began, self._handover.share_filled(trial.gpus)
        trial.alone = not (others := self._running())
        for other in others:
            other.alone = False
        lane.trial, error = trial, None
        root = self._root if candidates.testbed.keeps_runs else None
        run = open_trial(root, planned.variant, trial, kept=bool(self._result.folder))
        self._display.began(lane, planned.launch.notes)
        if root:
            save_tune(root, self._result)  # The launch counts even if this process is killed.
        try:
            yield from self._attempts.calls(trial, run, allowance_s)
        except Stopped:
            discard_if_unused(run, trial)
            self._note_cut_short(trial)
        except TxiError as failure:
            report = self._attempts.reports.get(trial.number)
            note_failure(trial, error := failure, was_ready=bool(report and report.startup_s.ready is not None))
        lane.trial, trial.seconds = None, self._budget.elapsed_s - began
        is_first = not any(each.engine and not each.retried for each in self._result.trials)
        self._record(trial)
        if isinstance(error, InputError) and is_first and not trial.settings:
            raise error  # What is wrong with the workload or the options is wrong for every set-up.

    def _on_same_server(self, last: TuneTrial, lane: Lane) -> tuple[TuneTrial, Planned] | None:
        if not self._candidates.largest_batch or last.confirms or last.crash or last.cut_short or self._budget.signal:
            return None
        trials, means, proposals = self._ended(), self._means(), self._proposals()
        if not proposals or proposals[0].repeats or schedule.what_ends_the_search(trials, means) == "budget":
            return None
        if _server_of(settings_of(proposals[0].picks)) != _server_of(last.settings):
            return None
        trial, lane.deadline = self._new_trial(proposals[0]), self._budget.deadline
        lane.deadline = lane.deadline.within(schedule.trial_limit_s(trials, means))
        planned = self._plan(trial, list(lane.gpus), lane.deadline)
        return (trial, planned) if planned else None

    def _note_cut_short(self, trial: TuneTrial) -> None:
        report = self._attempts.reports.get(trial.number)
        trial.cut_short, trial.shown = True, False  # Its server may have been about to fail.
        trial.outcome = "measured" if report and report.stages else "pruned"
        trial.reason = f"{'An interrupt' if self._budget.signal else 'The budget'} cut it short. {trial.reason}".strip()

    def _record(self, trial: TuneTrial) -> None:
        """Add the trial to the result, however it ended."""
        crowded = trial.limited_by == "client" and not trial.alone and trial.outcome == "measured"
        if (crowded or trial.crash in ACCIDENTS) and (trial.settings, trial.confirms) not in self._retried:
            self._retried.append((trial.settings, trial.confirms))
            trial.retried, trial.is_reference = True, False
            trial.reason += " That says nothing of the set-up, so it gets another try."
        if crowded and self._at_once > (fewer := max((len(self._running()) + 1) // 2, 1)):
            self._at_once = fewer
            self._display.say_once(f"The trials were short of cores, so at most {fewer} will run at once from now on.")
        trial.reason = mask(trial.reason)
        insort(self._result.trials, trial, key=lambda each: each.number)
        self._display.ended(trial, self._ended())
        self._display.forecast(self._ended(), self._means(), self._space)
        self._save(writes=self._candidates.testbed.keeps_runs)  # Simulated time has nothing to lose meanwhile.

    def _ended(self) -> list[TuneTrial]:
        """The trials that count. One that an earlier attempt cut short is tried again."""
        return [t for t in counted(self._result.trials) if not (t.cut_short and t.number <= self._earlier)]

    def _running(self) -> list[TuneTrial]:
        return [lane.trial for lane in self._lanes.open if lane.trial]

    def _means(self) -> schedule.Means:
        budget, size = self._budget, len(self._candidates.pool.ids)
        taken = [trial.gpus for trial in (*self._result.trials, *self._running()) if trial.gpus]
        lanes = min(self._at_once, max(size * len(taken) / sum(taken), 1)) if taken else self._at_once
        most, spent_s = self._limits.max_launches or inf, self._earlier_s + budget.elapsed_s
        kept_s, kept = self._finishing.kept(schedule.pace_of(self._result.trials), budget.seconds, most)
        left_s = budget.left_s - kept_s
        return schedule.Means(budget.seconds, left_s, self._result.launches, most - kept, lanes, spent_s)

    def _save(self, *, writes: bool = True) -> None:
        self._result.elapsed_s = self._earlier_s + self._budget.elapsed_s
        self._handover.conclude(self._result, [each.picks for each in self._proposed[1] if not each.repeats])
        if writes:
            self._handover.save(self._result)


def _server_of(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != CLIENT_BATCH}
