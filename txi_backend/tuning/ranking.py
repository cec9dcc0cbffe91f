"""Ranks the set-ups by their measurements alone, and names the leader. A change leads only beyond the noise."""

from collections.abc import Sequence
from math import exp, log, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

from txi_backend.measuring.store.results import grouped
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.space import Settings, key_of

USUAL_NOISE = 0.05
"""How much two launches of one set-up are taken to differ, until repeated launches show it. It counts as one."""
LEAST_GAIN = 0.02
_WORTH_CONFIRMING = 0.2
"""A lead of this size stands whatever the noise seems to be, since the confirmation will test it."""
_RISK = 0.1
"""How often one of several changes without any effect may seem to have one."""


class Ranked(NamedTuple):
    """A set-up with its launches of the search."""

    settings: Settings
    launches: list[TuneTrial]
    level: float
    """The mean logarithm of their figures."""

    @property
    def score(self) -> float:
        return exp(self.level)

    @property
    def may_win(self) -> bool:
        return any(trial.score and trial.answers != "unchecked" for trial in self.launches)

    @property
    def trial(self) -> TuneTrial:
        """The launch that stands for it: the last of those that showed the most."""
        return max(reversed(self.launches), key=lambda t: (bool(t.score and t.answers != "unchecked"), t.shown))


def counted(trials: Sequence[TuneTrial]) -> list[TuneTrial]:
    """The trials that were not set aside. The default comes first, even if a resume had to try it again."""
    kept = (trial for trial in trials if not trial.retried)
    return sorted(kept, key=lambda trial: bool(trial.settings or trial.confirms))


def figure_of(trial: TuneTrial) -> float:
    """What set-ups are compared by: the score at the capacity, less the share of the GPUs that replicas leave idle."""
    return (trial.estimate or trial.score or 0) * trial.pool_share


def ranking_of(trials: Sequence[TuneTrial]) -> list[Ranked]:
    """The set-ups that have a figure and failed in no launch, the fastest first."""
    failed = {key_of(trial.settings) for trial in trials if trial.outcome in ("crashed", "rejected")}
    sound = (t for t in trials if t.outcome == "measured" and figure_of(t) and not (t.confirms or t.cut_short))
    found = [
        Ranked(launches[0].settings, launches, fmean(log(figure_of(trial)) for trial in launches))
        for key, launches in grouped((key_of(trial.settings), trial) for trial in sound).items()
        if key not in failed
    ]
    return sorted(found, key=lambda each: -each.level)


def noise_of(ranked: Sequence[Ranked]) -> float:
    """The standard deviation between launches of one set-up, as a share."""
    squares = sum((log(figure_of(trial)) - each.level) ** 2 for each in ranked for trial in each.launches)
    return sqrt((USUAL_NOISE**2 + squares) / (1 + sum(len(each.launches) - 1 for each in ranked)))


def error_of(one: Ranked, other: Ranked, noise: float) -> float:
    """The standard error of the difference between their levels."""
    return noise * sqrt(1 / len(one.launches) + 1 / len(other.launches))


def is_part_of(simpler: Settings, settings: Settings) -> bool:
    return len(simpler) < len(settings) and simpler.items() <= settings.items()


def is_oversized(trial: TuneTrial, other: TuneTrial) -> bool:
    """Whether the other's smaller servers meet the target with fewer GPUs in all, whichever does more per GPU."""
    return other.gpus < trial.gpus and 0 < other.target_gpus < trial.target_gpus


def leader_of(ranked: Sequence[Ranked]) -> Ranked | None:
    """The fastest set-up, or the one with the fewest of its changes that cannot be told from it."""
    able = [each for each in ranked if each.may_win]
    able = [each for each in able if not any(is_oversized(each.trial, other.trial) for other in able)]
    if not able:
        return None
    top, noise = able[0], noise_of(ranked)

    def is_as_good(simpler: Ranked) -> bool:
        # The top is the luckiest of the set-ups that were tried like it, so each of them raises the bar.
        alike = sum(is_part_of(simpler.settings, s.settings) and len(s.settings) <= len(top.settings) for s in ranked)
        bar = NormalDist().inv_cdf(1 - _RISK / alike) * error_of(top, simpler, noise)
        return top.level - simpler.level < min(max(bar, LEAST_GAIN), _WORTH_CONFIRMING)

    level = (each for each in able if is_part_of(each.settings, top.settings) and is_as_good(each))
    return min(level, key=lambda each: len(each.settings), default=top)


def steps_to(winner: Ranked, ranked: Sequence[Ranked]) -> list[Ranked]:
    """Measured set-ups that lead up to the winner, each with more of its changes than the one before."""
    parts = [each for each in ranked if is_part_of(each.settings, winner.settings)]
    nearest = max(parts, key=lambda each: len(each.settings), default=None)
    return [*steps_to(nearest, parts), winner] if nearest else [winner]
