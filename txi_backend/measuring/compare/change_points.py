"""Finds where a figure moved in a series of runs, given only its values. The noise is that between the runs.

A series is fitted with the best 1, 2, ... steps, and with a steady drift. Each fit gets the chance that noise alone
would fit as well, times the number of such fits that there were to choose from. The least likely fit wins, if it is
unlikely enough. The test does not depend on the size of the noise, so it holds for steady and for shared machines.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import comb, exp, lgamma, log, log1p

import numpy as np

from txi_backend.measuring.compare.intervals import t_quantile
from txi_backend.measuring.compare.series import Column

FEWEST_RUNS = 4
LEAST_MOVE = 0.05
"""A smaller move is not marked, however steady the runs are."""
STEADY = 0.1
"""A figure is steady only if its runs rule out a move of this size."""
RISK = 0.03
"""The most that the chance of a false alarm can be, over all the figures of a history."""
_MOST_STEPS = 12
_LEAST_T = 3.5
_TWINS = 0.95


@dataclass(frozen=True)
class Move:
    """The level changed from `before` to `after`: at the value with the index `at`, or gradually up to there."""

    at: int
    before: float
    after: float
    gradual: bool = False


def independent_count(figures: Sequence[Column]) -> int:
    """How many of these series move on their own. A slower machine moves all figures at once, which is one test."""
    distinct: list[Column] = []
    for values in figures:
        shape = np.nan_to_num(np.log(values) - np.nanmean(np.log(values)))
        if (length := np.linalg.norm(shape)) > 1e-9 and all(abs(shape / length @ other) < _TWINS for other in distinct):
            distinct.append(shape / length)
    return max(1, len(distinct))


def find_moves(values: Column, risk: float = RISK, least_noise: float = 0.002) -> list[Move]:
    """The moves in a series of positive values, with NaN for a gap. One run that stands out and no more is no move."""
    known = np.flatnonzero(~np.isnan(values))
    if len(known) < FEWEST_RUNS:
        return []
    surprise, moves = min(_fits(np.log(values[known]), least_noise), key=lambda fit: fit[0], default=(0.0, []))
    if surprise > log(risk):
        return []
    for away, back in pairwise(moves):
        if back.at == away.at + 1 and (away.after > away.before) != (back.after > back.before):
            return find_moves(np.where(np.arange(len(values)) == known[away.at], np.nan, values), risk, least_noise)
    return [replace(move, at=int(known[move.at])) for move in moves]


def is_steady(values: Column) -> bool:
    """Whether a series rules out a move of `STEADY`, which is more than that no move was found in it.

    The 90% interval of its drift must lie within that, and so must the step between the means on both sides of any run.
    """
    logs = np.log(values[~np.isnan(values)])
    if (count := len(logs)) < FEWEST_RUNS:
        return bool(count < 2 or np.ptp(logs) < log1p(STEADY))
    places = np.linspace(-0.5, 0.5, count)
    drift = places @ logs / (places @ places)
    error = np.sqrt(np.sum((logs - logs.mean() - drift * places) ** 2) / (count - 2) / (places @ places))
    step = max(abs(logs[cut:].mean() - logs[:cut].mean()) for cut in range(1, count))
    return bool(max(step, abs(drift) + t_quantile(0.95, count - 2) * error) < log1p(STEADY))


def _fits(logs: Column, least_noise: float) -> Iterator[tuple[float, list[Move]]]:
    """Each fit whose moves are large enough, after the logarithm of its chance. The fits share the risk unequally."""
    count, least = len(logs), log1p(LEAST_MOVE)
    total = float(np.sum((logs - logs.mean()) ** 2))

    def chance(fitted: Column, terms: int) -> tuple[float, float]:
        freedom = count - 1 - terms
        left = max(float(np.sum((logs - fitted) ** 2)), freedom * least_noise**2)
        return _log_beta_share(min(left / total, 0.999), freedom / 2, terms / 2), (left / freedom) ** 0.5

    line = np.polyval(np.polyfit(np.arange(count), logs, 1), np.arange(count)).astype(np.float64)
    if abs(line[-1] - line[0]) >= least:
        yield chance(line, 1)[0] - log(0.2), [Move(count - 1, exp(line[0]), exp(line[-1]), gradual=True)]
    for cuts in _best_cuts(logs, min(_MOST_STEPS, count - 3)):
        parts = np.split(logs, cuts)
        levels, sizes = np.array([part.mean() for part in parts]), np.array(list(map(len, parts)))
        if (jumps := np.abs(np.diff(levels))).min() < least:
            continue
        by_noise, noise = chance(np.repeat(levels, sizes), len(cuts))
        if np.all(jumps >= _LEAST_T * noise * np.sqrt(1 / sizes[1:] + 1 / sizes[:-1])):
            share = 0.7 if len(cuts) == 1 else 0.1 / 2 ** (len(cuts) - 1)
            moves = [Move(at, exp(old), exp(new)) for at, (old, new) in zip(cuts, pairwise(levels), strict=True)]
            yield by_noise + log(comb(count - 1, len(cuts))) - log(share), moves


def _best_cuts(values: Column, most: int) -> Iterator[list[int]]:
    """For 1 to `most` steps, the places that leave the least sum of squares, by dynamic programming."""
    sums, ends = np.append(0, np.cumsum(values - values.mean())), np.arange(len(values) + 1)
    lengths = ends - ends[:, None]
    explained = np.where(lengths > 0, (sums - sums[:, None]) ** 2 / np.maximum(lengths, 1), -np.inf)
    best, cuts = explained[0], [list[int]() for _ in ends]
    for _ in range(most):
        options = best[:, None] + explained
        best, cuts = options.max(axis=0), [[*cuts[start], int(start)] for start in options.argmax(axis=0)]
        yield cuts[-1]


def _log_beta_share(x: float, a: float, b: float) -> float:
    """The logarithm of the regularized incomplete beta function, which gives an F test's p-value, by its series."""
    steps = np.arange(5000)
    series = float(np.logaddexp.reduce(np.append(0, np.cumsum(np.log(x * (a + b + steps) / (a + 1 + steps))))))
    return a * log(x) + b * log1p(-x) - log(a) - lgamma(a) - lgamma(b) + lgamma(a + b) + series
