"""Divides the time and the launches between the search and the confirmation, by what trials have taken. It is pure.

The search runs trials side by side. The confirmation runs them alone: the default and the leader in turn, or only the
leader if the budget does not allow that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import Literal, NamedTuple

from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.stressing.winner import seconds_needed
from txi_backend.tuning.confirmation import FEWEST_PAIRS, MOST_PAIRS, challenger, pairs_of, winner_of
from txi_backend.tuning.space import Settings

_FEWEST_TO_CONFIRM, _FEWEST_FOR_ALL_PAIRS = 4, 10
"""How many set-ups the search must still hold for it to make way for a confirmation, or for a full one."""
_ROUNDS_TO_CONFIRM, _ROUNDS_FOR_ALL_PAIRS = 2.5, 6
"""The same in trials one after another, since later ones learn from earlier ones."""
_UNCHECKED, _DECIDING_LATENCIES = 0.92, 3
"""Until one has shown it, a full trial takes this share of a screening, as it checks no answers, and a long stage."""
_MARGIN = 1.1
_HURRIED = 0.75
"""A trial is begun if this share of its usual time is left, since it can then settle for fewer stages."""
_LEAST_TRIALS, _FEWEST_LAUNCHES = 3, 9
"""A budget of fewer trials or launches than these keeps nothing back for the winner's final checks."""
_STRESS_SHARE = 1 / 3
"""The most of the budget that the search gives up for the stress test. It may still get what the search leaves."""
_LONG_PROMPTS, _LONG_PROMPTS_S = 8, 150.0
"""It also leaves time for so many prompts of the whole context, up to so many seconds. A confirmation may take it."""

Ending = Literal["search", "budget", "launches"]


@dataclass(frozen=True)
class BudgetStatus:
    """What a tune has to spend, and has spent."""

    total_s: float = inf
    left_s: float = inf
    launches: int = 0
    max_launches: float = inf
    parallelism: float = 1
    """How many trials usually run at once."""
    spent_s: float = 0


class Pace(NamedTuple):
    """How long a trial takes, from its launch to the removal of its server. All are 0 until one has ended."""

    screening_s: float
    full_s: float
    startup_s: float = 0
    latency_s: float = 0
    """How long a request takes at the capacity."""


class Confirmation(NamedTuple):
    """A launch that runs alone, after the search."""

    settings: Settings
    why: str
    limit_s: float
    allowance_s: float
    """How long it may measure before it settles for a rough answer."""
    extends: bool = False


def pace_of(trials: Sequence[TuneTrial]) -> Pace:
    whole = [trial for trial in trials if trial.outcome in ("measured", "rejected") and not trial.cut_short]
    short = [trial.seconds - trial.fetch_s for trial in whole if not (trial.confirms or trial.repeats)]
    full = [trial.seconds - trial.fetch_s for trial in whole if trial.confirms]
    usual_s = median(short or full or [0])
    latency_s = median([t.in_flight / t.requests_per_s for t in whole if t.requests_per_s] or [0])
    full_s = _MARGIN * median(full) if full else _UNCHECKED * usual_s + _DECIDING_LATENCIES * latency_s
    return Pace(usual_s, full_s, median([trial.startup_s for trial in whole] or [0]), latency_s)


def stress_test_s(result: TuneResult, pace: Pace) -> float:
    """About how long the winner's stress test takes, or 0 if it has passed one."""
    return 0 if result.stress and result.stress.passed else pace.startup_s + seconds_needed(pace.latency_s)


def reserved_for_final_checks(result: TuneResult, gpus: int, budget_s: float, max_launches: float) -> tuple[float, int]:
    """The time and the launches to leave for the winner's fleet, if that many GPUs hold it, and for its stress test."""
    pace = pace_of(result.trials)
    if max_launches < _FEWEST_LAUNCHES or budget_s < _LEAST_TRIALS * pace.screening_s:
        return 0, 0
    fleet_s = pace.full_s if result.sizing and 0 < result.sizing.gpus <= gpus else 0
    # At a rate near its capacity, a server seldom works off a spike, and is launched again with a queue limit.
    launches = 2 if any(trial.capacity and trial.capacity.rate for trial in result.trials) else 1
    stress_s = stress_test_s(result, pace)
    affordable = min(launches, int(_STRESS_SHARE * budget_s / stress_s)) if stress_s else 0
    return fleet_s + affordable * stress_s, launches


def confirming_launches(trials: Sequence[TuneTrial], budget: BudgetStatus) -> int:
    """How many launches the search leaves for the confirmation."""
    pace = pace_of(trials)
    done = sum(trial.outcome != "pruned" and not trial.confirms for trial in trials)
    rounds_done = budget.spent_s / pace.screening_s if pace.screening_s else 0

    def leaves(kept: int, setups: int, rounds: float) -> bool:
        """Whether the search would hold that many set-ups and rounds in all."""
        more = (budget.left_s - kept * pace.full_s) / pace.screening_s if pace.screening_s else inf
        by_count = budget.max_launches - budget.launches - kept
        total = done + min(more * budget.parallelism, by_count)
        return more > -0.5 and by_count >= 0 and total >= setups and rounds_done + more >= rounds

    if (leader := challenger(trials)) or not pace.screening_s:
        made = len(pairs_of(trials, leader)) if leader else 0
        if leaves(2 * (MOST_PAIRS - made), _FEWEST_FOR_ALL_PAIRS, _ROUNDS_FOR_ALL_PAIRS):
            return 2 * (MOST_PAIRS - made)
        if made < FEWEST_PAIRS and leaves(2 * (FEWEST_PAIRS - made), _FEWEST_TO_CONFIRM, _ROUNDS_TO_CONFIRM):
            return 2 * (FEWEST_PAIRS - made)
    return int((budget.parallelism > 1 or bool(_not_shown(trials))) and leaves(1, 2, 1))


def search_time_s(trials: Sequence[TuneTrial], budget: BudgetStatus) -> float:
    """How long the search may go on."""
    longest_s = median([trial.longest_prompt_s for trial in trials if trial.longest_prompt_s] or [0])
    prompts_s = min(_LONG_PROMPTS * longest_s, _LONG_PROMPTS_S, budget.total_s / 10)
    return budget.left_s - confirming_launches(trials, budget) * pace_of(trials).full_s - prompts_s


def what_ends_the_search(trials: Sequence[TuneTrial], budget: BudgetStatus) -> Ending | None:
    """`launches` or `budget` if no further trial of the search fits."""
    if budget.max_launches - budget.launches <= confirming_launches(trials, budget):
        return "launches"
    return "budget" if search_time_s(trials, budget) <= _HURRIED * pace_of(trials).screening_s else None


def trial_limit_s(trials: Sequence[TuneTrial], budget: BudgetStatus) -> float:
    """When a trial of the search that begins now is cut off. One slow start must leave time for the others."""
    usual_s = pace_of(trials).screening_s
    limit_s = min(budget.left_s, search_time_s(trials, budget) + (1 - _HURRIED) * usual_s)
    return min(limit_s, max(4 * usual_s, budget.total_s / 3)) if usual_s else limit_s


def first_stage_s(trials: Sequence[TuneTrial]) -> float:
    """How long a screening's first stage may take: longer than all the load of a usual trial."""
    pace = pace_of(trials)
    return max(1.5 * (pace.screening_s - pace.startup_s), 60) if pace.screening_s else inf


def next_confirmation(trials: Sequence[TuneTrial], budget: BudgetStatus) -> Confirmation | None:
    """The next launch after the search. How many there are depends on the budget, and never on their results."""
    full_s, by_count = pace_of(trials).full_s, budget.max_launches - budget.launches
    affordable = min(by_count, budget.left_s / full_s if full_s else inf)
    if budget.left_s <= 0 or by_count < 1 or any(trial.confirms and trial.outcome == "pruned" for trial in trials):
        return None
    if leader := challenger(trials):
        made, last = len(pairs_of(trials, leader)), trials[-1]
        half_made = last.confirms and not (last.settings or last.cut_short or last.extends)
        if made < MOST_PAIRS and (half_made or (affordable >= 2 * _HURRIED and by_count >= 2)):
            # The leader's launch comes second, and must not go short.
            limit_s = budget.left_s / (1 if half_made else 2)
            side = "leader" if half_made else "default"
            to_come = max(min(2 * (MOST_PAIRS - made) - half_made, affordable), 1)
            why = f"The {side} runs alone in a fresh launch, to confirm the gain."
            return Confirmation(leader.settings if half_made else {}, why, limit_s, 0.5 * budget.left_s / to_come)
    if affordable >= _HURRIED**2 and (best := _not_shown(trials, in_full=True)):
        why = "The winner runs alone, to show its capacity."
        return Confirmation(best.settings, why, budget.left_s, 0.6 * budget.left_s, extends=True)
    return None


def _not_shown(trials: Sequence[TuneTrial], *, in_full: bool = False) -> TuneTrial | None:
    """The winner, unless a launch of it alone showed that the SLO holds, or was made for just that.

    With `in_full`, a screening does not count.
    """
    if not (best := winner_of(trials)):
        return None
    own = [trial for trial in trials if trial.settings == best.settings]
    if own[-1].confirms and not (own[-1].score or own[-1].estimate or own[-1].extends or own[-1].cut_short):
        return best  # It missed the SLO at every load, whatever earlier launches showed.
    enough = (t.extends or (t.shown and t.alone and (t.confirms or t.repeats or not in_full)) for t in own)
    return None if any(enough) else best


def setups_within(budget_s: float, pace: Pace, parallelism: float) -> int:
    """About how many set-ups a budget holds."""
    rounds = (budget_s - _confirmation_s(budget_s, pace, parallelism)) / pace.screening_s
    return max(int(int(rounds + 1 - _HURRIED) * parallelism), 1)


def budget_for(setups: int, pace: Pace, parallelism: float) -> float:
    """About how long it takes to try that many set-ups and to confirm the gain."""
    return max(setups / parallelism, _ROUNDS_TO_CONFIRM) * pace.screening_s + 2 * FEWEST_PAIRS * pace.full_s


def _confirmation_s(budget_s: float, pace: Pace, parallelism: float) -> float:
    confirms = budget_s >= budget_for(_FEWEST_TO_CONFIRM, pace, parallelism)
    return pace.full_s * (2 * FEWEST_PAIRS if confirms else parallelism > 1)
