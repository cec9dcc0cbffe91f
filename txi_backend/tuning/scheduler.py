"""Chooses which of the proposed launches begins next, and on which GPUs."""

from txi_backend.core.deadline import Deadline
from txi_backend.tuning.ordering import Ordering, Proposal
from txi_backend.tuning.space import Candidate, settings_of
from txi_backend.tuning.state import LONGEST_WAIT_S, LOOK_AGAIN_S, TuneState

_BACKFILL = 0.3
"""While the best launch waits for GPUs, the free ones go to another if it has this share of its value."""


class Scheduler:
    def __init__(self, state: TuneState, ordering: Ordering) -> None:
        self._state, self._ordering = state, ordering
        self.refused: set[Candidate] = set()
        """The candidates that cannot be planned."""
        self._proposed_at: object = None
        self._blocked_since: float | None = None

    def proposals(self) -> list[Proposal]:
        """The launches that are worth making, by their value for the GPUs that they take."""
        state, ordering = self._state, self._ordering
        running = [state.space.candidate_of(trial.settings) for trial in state.running()]
        counts = len(state.result.trials), len(running), len(self.refused), len(state.fetcher.failed)
        if counts != self._proposed_at:
            usual_gpus = max(len(state.planner.pool.ids) / state.at_once, 1)
            weighed = (
                each._replace(value=ordering.for_its_gpus(each, state.predictions.gpus(each.candidate) / usual_gpus))
                for each in ordering.proposals(state.ended(), running, self.refused)
                if each.candidate.isdisjoint(state.fetcher.failed)
            )
            self._proposed_at, state.proposals = counts, sorted(weighed, key=lambda each: -each.value)
        return state.proposals

    def next_launch(self, proposals: list[Proposal]) -> tuple[Proposal, list[str]] | None:
        """The best of them that can begin now, with its GPUs."""
        state = self._state
        ready = [each for each in proposals if state.fetcher.is_ready(each.candidate)]
        if len(state.workers.open) >= state.at_once or not ready:
            return None
        if state.limits.max_launches and ready[0] is not proposals[0]:
            return None  # A launch that is counted is not spent on the second best.
        free, size = self._free_gpus(), len(state.planner.pool.ids)
        patient = state.workers.open or not self._has_waited_long()
        for proposal in (each for each in ready if each.value >= _BACKFILL * ready[0].value or not patient):
            if size and len(free) < state.predictions.gpus(proposal.candidate) <= size:
                continue
            needed = state.planner.gpus_for(settings_of(proposal.candidate))
            if needed <= len(free) or needed > size:  # The plan refuses what the whole pool cannot hold.
                self._blocked_since = None
                return proposal, free[:needed]
        return None

    def wait_for_gpus(self, needed: int, deadline: Deadline) -> list[str]:
        """The free GPUs, once there are that many or it is of no use to wait longer."""
        self._blocked_since = None
        while len(free := self._free_gpus()) < needed and not (deadline.passed or self._has_waited_long()):
            self._state.wait()
        return free

    def _free_gpus(self) -> list[str]:
        planner = self._state.planner
        held = {each for task in self._state.workers.open for each in task.gpus}
        if len(held) == len(planner.pool.ids):
            return []
        return [each for each in planner.pool.usable(planner.server, planner.testbed) if each not in held]

    def _has_waited_long(self) -> bool:
        """Whether nothing has run for a while, because something else holds the GPUs."""
        now_s = self._state.budget.elapsed_s
        if self._blocked_since is None:
            self._blocked_since = now_s
        elif (waited_s := now_s - self._blocked_since) > 5 * LOOK_AGAIN_S:
            self._state.display.say_once("Waiting for the GPUs, which something else is using.")
            return waited_s > LONGEST_WAIT_S
        return False
