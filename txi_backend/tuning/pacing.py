"""Divides the launches and the time between the search and the confirmation, from what the trials so far took."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import Literal, NamedTuple

from txi_backend.config.run import RunConfig
from txi_backend.measuring.search import Search
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.confirmation import FEWEST_PAIRS, MOST_PAIRS, challenger, pairs_of, winner_of
from txi_backend.tuning.proposals import MARGIN, Proposal, leaders, propose
from txi_backend.tuning.space import CLIENT_BATCH, Space

_FEWEST_TO_CONFIRM, _FEWEST_FOR_ALL_PAIRS = 8, 16
"""How many launches a tune must be able to afford before its search makes way for a confirmation, or a full one."""
_TRIALS_PER_BUDGET = 10
_AHEAD, _PRECISION = 1.1, 1.035

Ending = Literal["search", "budget", "launches"]


@dataclass(frozen=True)
class Allowance:
    """What a tune has to spend, and has spent."""

    budget_s: float = inf
    left_s: float = inf
    launches: int = 0
    max_launches: float = inf


class Order(NamedTuple):
    """Which set-up to try next, and with how much time."""

    proposal: Proposal
    confirms: bool
    limit_s: float
    """When it is cut off."""
    allowance_s: float
    """How long it may measure before it settles for a rough answer."""
    extends: bool = False


def next_order(
    space: Space, trials: Sequence[TuneTrial], means: Allowance, *, searching: bool
) -> Order | Ending | None:
    """The next trial. If the search is over this returns why, and is then asked again, not `searching`, until None."""
    launched = [trial for trial in trials if trial.outcome != "pruned"]
    whole = [trial.seconds for trial in launched if trial.outcome != "crashed" and not trial.cut_short]
    # The first trial searches from nothing, and may have downloaded the model. Later ones are shorter.
    cost_s = median(whole[1:]) if whole[1:] else 0.6 * sum(whole)
    by_count = means.max_launches - means.launches
    by_time = means.left_s / cost_s if cost_s else inf if means.left_s > 0 else 0
    if not searching:
        if means.left_s <= 0 or by_count < 1:
            return None
        affordable = min(by_count, by_time)
        return _confirming(trials, means, affordable) or _extending(trials, means, affordable)
    if not (proposal := propose(space, trials)):
        return "search"
    kept = _launches_to_keep(trials, min(means.max_launches, len(launched) + by_time))
    if not proposal.pruned and by_count < kept + 1:
        return "launches"
    if means.left_s <= 0 or (not proposal.pruned and by_time < kept + 0.8):
        return "budget"
    limit_s = means.left_s - kept * cost_s * 0.8
    if whole:  # One slow pull or start must leave time for the others.
        limit_s = min(limit_s, max(4 * cost_s, means.budget_s / 3))
    allowance_s = means.budget_s / _TRIALS_PER_BUDGET * (1 if whole else 2)
    return Order(proposal, False, limit_s, min(allowance_s, limit_s / 2))


def _launches_to_keep(trials: Sequence[TuneTrial], total: float) -> int:
    """How many of the `total` launches the search leaves for the end. A short tune keeps none for a confirmation."""
    if (leader := challenger(trials)) and total >= _FEWEST_TO_CONFIRM:
        wanted = MOST_PAIRS if total >= _FEWEST_FOR_ALL_PAIRS else FEWEST_PAIRS
        return 2 * max(wanted - len(pairs_of(trials, leader)), 0)
    return int(total >= 3 and bool(_not_shown(trials)))


def _not_shown(trials: Sequence[TuneTrial]) -> TuneTrial | None:
    """The winner, if none of its launches showed that the SLO holds and it has not been launched for just that."""
    if not (best := winner_of(trials)):
        return None
    return None if any(each.shown or each.extends for each in trials if each.settings == best.settings) else best


def _confirming(trials: Sequence[TuneTrial], means: Allowance, affordable: float) -> Order | None:
    """The next of the alternating launches. How many there are depends on the means, and never on their results."""
    if not (leader := challenger(trials)) or any(trial.confirms and trial.outcome == "pruned" for trial in trials):
        return None
    done, last = len(pairs_of(trials, leader)), trials[-1]
    half_done = last.confirms and not (last.settings or last.cut_short)
    if done >= MOST_PAIRS or (not half_done and (affordable < 1.6 or means.launches + 2 > means.max_launches)):
        return None
    why = f"It confirms the {'best set-up' if half_done else 'default'} in a fresh launch."
    to_come = max(min(2 * (MOST_PAIRS - done) - half_done, affordable), 1 if half_done else 2)
    limit_s = means.left_s if half_done else 0.6 * means.left_s
    return Order(Proposal(leader.settings if half_done else {}, why), True, limit_s, 0.5 * means.left_s / to_come)


def _extending(trials: Sequence[TuneTrial], means: Allowance, affordable: float) -> Order | None:
    if affordable < 0.8 or not (best := _not_shown(trials)):
        return None
    why = "It holds the best set-up's capacity for longer, to show that the SLO is met."
    return Order(Proposal(best.settings, why), True, means.left_s, 0.6 * means.left_s, extends=True)


def search_for(trial: TuneTrial, trials: Sequence[TuneTrial], run: RunConfig, batch_size: int) -> Search:
    """Where a trial's search starts, and what it must beat."""
    by = run.load.search_by
    given: list[float | None] = getattr(run.load, by) or [None]
    cold = given[0] or (2 if by == "rate" or not trial.gpus else 16)
    chain = leaders(trials)
    own = [each for each in trials if each.settings == trial.settings and each.capacity]
    if trial.confirms and own:
        return Search(getattr(own[-1].capacity, by), missed=getattr(own[-1].missed_at, by, 0), precision=_PRECISION)
    known = [each for each in (*trials, *chain[-1:]) if each.capacity]
    if not known:  # After a set-up that missed the SLO even when idle, the first question is whether this one does.
        return Search(min(cold, 1) if chain else cold, precision=_PRECISION)
    last = known[-1]
    scale = max(trial.gpus, 1) / max(last.gpus, 1)
    scale *= last.settings.get(CLIENT_BATCH, batch_size) / trial.settings.get(CLIENT_BATCH, batch_size)
    # A winner needs more load than the leader's capacity, and a loser shows there as well.
    to_beat = (chain[-1].score or 0) * MARGIN if chain and trial.settings else 0
    return Search(getattr(last.capacity, by) * scale * _AHEAD, to_beat=to_beat, precision=_PRECISION)
