"""Compares the leader with the default, from launches that alternate after the search. It is pure.

The search picks the luckiest of many launches, and one launch cannot show how much the next will differ. So only fresh
launches count, each as one sample, and the interval is Student's for the logarithms of their scores.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import exp, hypot, log, sqrt
from statistics import fmean, variance
from typing import NamedTuple

from txi_backend.measuring.compare.intervals import DRIFT, t_quantile
from txi_backend.measuring.store.tune_result import Gain, TuneTrial
from txi_backend.tuning.ranking import leader_of, ranking_of
from txi_backend.tuning.space import key_of

FEWEST_PAIRS, MOST_PAIRS = 2, 3
"""However often a tune is resumed, it tests a leader at most twice, and each errs in its favour 2.5% of the time."""
_RISK = 0.05
_STRICTER = 4
"""Each leader that was tested before divides the risk by this, so that trying one after another gains little."""
_WORTH_A_TRY = 0.1
"""A set-up that seems this much better is still handed over without the proof, and the verdict says so."""
_WIDEST_GAP = 0.15


class Comparison(NamedTuple):
    before: list[TuneTrial]
    after: list[TuneTrial]
    """The launches of each side that met the SLO at some load: fresh ones, or else those of the search."""
    pairs: int
    gain: Gain
    """It is empty if a fresh launch of the leader missed the SLO even at the lowest load."""

    @property
    def confirmed(self) -> bool:
        return self.gain.low is not None and self.gain.low > 0

    @property
    def keeps_default(self) -> bool:
        return not self.confirmed and (self.gain.value or 0) < _WORTH_A_TRY


def _contest(trials: Sequence[TuneTrial]) -> tuple[TuneTrial | None, TuneTrial | None]:
    """The search's trials of the default and of the leader."""
    ranked = ranking_of(trials)
    default, leader = next((each for each in ranked if not each.settings and each.may_win), None), leader_of(ranked)
    return default and default.trial, leader and leader.trial


def challenger(trials: Sequence[TuneTrial]) -> TuneTrial | None:
    """The leader, if it is another set-up than the default and both have a score to compare."""
    default, leader = _contest(trials)
    return leader if default and leader and leader.settings else None


def winner_of(trials: Sequence[TuneTrial]) -> TuneTrial | None:
    """The search's trial of the set-up to hand over: the leader, unless it cannot be told from the default."""
    default, leader = _contest(trials)
    return (
        default if default and leader and leader.settings and compare(trials, default, leader).keeps_default else leader
    )


def pairs_of(trials: Sequence[TuneTrial], leader: TuneTrial) -> list[tuple[TuneTrial, TuneTrial]]:
    """Each fresh launch of the default that one of this set-up followed. A resume never starts the count again."""
    fresh = [trial for trial in trials if trial.confirms and trial.outcome == "measured" and not trial.cut_short]
    return [(a, b) for a, b in pairwise(fresh) if not a.settings and b.settings == leader.settings][:MOST_PAIRS]


def compare(trials: Sequence[TuneTrial], default: TuneTrial, leader: TuneTrial) -> Comparison:
    pairs = pairs_of(trials, leader)
    before = [trial for trial, _ in pairs if trial.score] or [default]
    after = [trial for _, trial in pairs if trial.score] or [leader]
    # A launch that missed the SLO, and had no time to try a lighter load, has only an estimate.
    hurried = [trial.estimate or 0 for _, trial in pairs if not trial.score]
    if not all(hurried):
        return Comparison(before, after, len(pairs), Gain())
    # A screening may have stopped some way below the capacity, so its estimate is the fairer figure.
    a, b = ([log((not t.confirms and t.estimate) or t.score or 0) for t in side] for side in (before, after))
    b += [min(log(estimate), *b) for estimate in hurried]
    change = fmean(b) - fmean(a)
    gain = Gain(exp(change) - 1)
    if min(len(before), len(after)) >= FEWEST_PAIRS:
        others = (trial for trial in trials if trial.settings not in ({}, leader.settings) and trial.confirms)
        rivals = {key_of(trial.settings): trial for trial in others}.values()
        risk = _RISK / _STRICTER ** sum(len(pairs_of(trials, rival)) >= FEWEST_PAIRS for rival in rivals)
        freedom = len(a) + len(b) - 2
        spread = sqrt(((len(a) - 1) * variance(a) + (len(b) - 1) * variance(b)) / freedom)
        chance = t_quantile(1 - risk / 2, freedom) * spread * sqrt(1 / len(a) + 1 / len(b))
        # Launches of one side tend to stop at the same load, so what their searches left open does not average out.
        down, up = (max(hypot(chance, fmean(map(_gap, side))), log(1 + DRIFT)) for side in (before, after))
        gain.low, gain.high = exp(change - down) - 1, exp(change + up) - 1
    return Comparison(before, after, len(pairs), gain)


def _gap(trial: TuneTrial) -> float:
    """The logarithm of the factor by which a finer search might have raised the launch's score."""
    held, missed = (
        load and not load.rate and (load.users or load.concurrency) for load in (trial.capacity, trial.missed_at)
    )
    if not (trial.score and trial.ceiling) or (held and missed == held + 1):
        return 0
    return min(log(max(trial.ceiling / trial.score, 1)), _WIDEST_GAP)
