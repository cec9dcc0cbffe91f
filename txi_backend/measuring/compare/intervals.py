"""Estimates with confidence intervals for requests that are not independent, and `judge`, the test of "is B better".

A stage is cut into consecutive sections, each much longer than its autocorrelation time, and a figure's spread between
sections gives its variance. Variances are relative to the figure, so each interval is an interval for a ratio.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, inf, log, pi, sqrt, tan
from statistics import fmean
from typing import Literal

import numpy as np

from txi_backend.measuring.compare.series import Column

Finding = Literal["better", "worse", "inconclusive"]

MIN_REQUESTS = 8
DRIFT = 0.02
"""The least half-width of an interval. Runs drift apart in ways that no single run can show."""
STALL_COST = 0.05
"""Any machine pauses now and then, so a stall that costs less than this share of a figure is not held against B."""
_STALL_VARIANCE_RATIO = 9
_MAX_HALF_WIDTH = log(1000)
_SECTIONS = (12, 30)
_AUTOCORRELATION_TIMES_PER_SECTION = 4
_TAIL_REQUESTS = 5
_TAIL_SECTIONS = 3


@dataclass(frozen=True)
class Estimate:
    """A figure with its uncertainty. `freedom` is the variance's degrees of freedom."""

    value: float
    variance: float | None = None
    """The variance of the value's logarithm, or None if the data cannot show it."""
    freedom: float = inf
    repeats: int = 1
    lag: float = 0.0
    """The share of the value that the client's own lag may account for."""
    size: float = 1.0
    """Its weight among repeats: the seconds behind a throughput, or the requests behind any other figure."""


@dataclass(frozen=True)
class Judgement:
    """The result of `judge`. `low` and `high` bound `b / a - 1`, and are None if the data allow no interval."""

    verdict: Finding = "inconclusive"
    low: float | None = None
    high: float | None = None
    stalled: bool = False
    """Whether B is worse only because a stall was held against it."""


def t_quantile(probability: float, freedom: float) -> float:
    """A quantile of Student's t distribution, for a probability over 0.5."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is a power of its cosine.
    freedom = min(freedom, 1000.0)
    angles = np.linspace(0, pi / 2, 4001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return sqrt(freedom) * tan(np.interp(2 * probability - 1, np.append(0, mass / mass[-1]), angles))


def autocorrelation_time(values: Column) -> float:
    """How many consecutive values are worth one independent value (the integrated autocorrelation time)."""
    # Ranks are used so that one stall cannot hide the dependence among the other values.
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    power = np.abs(np.fft.rfft(ranks - ranks.mean(), 2 * len(values))) ** 2
    covariance = np.fft.irfft(power)[: len(values)]
    if covariance[0] <= 0:
        return 1.0
    return max(1.0, 2 * float(covariance[: np.argmax(covariance <= 0)].sum() / covariance[0]) - 1)


def _sections(values: Column) -> tuple[int, float]:
    """The number of sections, and the factor that makes up for the dependence that remains between them."""
    span = autocorrelation_time(values)
    count = min(len(values), int(np.clip(len(values) / (_AUTOCORRELATION_TIMES_PER_SECTION * span), *_SECTIONS)))
    # The share by which sections of this length understate the variance of a first-order autoregression.
    understated = (span - 1 / span) / 2 * count / len(values)
    return count, 1 / (1 - min(understated, 0.75))


def _variance_of_mean(parts: Sequence[float], widening: float) -> float:
    return widening * float(np.var(parts, ddof=1)) / len(parts)


def of_series(values: Column, percentile: float | None = None) -> Estimate:
    """The mean or a percentile of values in the order in which their requests were sent."""
    value = float(values.mean() if percentile is None else np.percentile(values, percentile))
    if value <= 0 or len(values) < max(MIN_REQUESTS, _TAIL_REQUESTS * 100 / (100 - (percentile or 0))):
        return Estimate(value)
    count, widening = _sections(values)
    averaged = values / value if percentile is None else values > value
    parts = [float(part.mean()) for part in np.array_split(averaged, count)]
    variance = _variance_of_mean(parts, widening)
    if percentile is not None:
        # One stall delays every open request. A tail made of one or two stalls does not predict the next run's.
        if 0 < np.count_nonzero(parts) < _TAIL_SECTIONS:
            return Estimate(value)
        # Woodruff's method: carry the uncertainty of the share of requests above the value over to the value.
        share = percentile / 100
        half_width = 2 * sqrt(max(variance, share * (1 - share) / len(values)))
        shares = np.clip([share - half_width, share + half_width], 0, 1)
        low, high = np.quantile(values, shares)
        variance = float((high - low) / value / (shares[1] - shares[0]) * half_width / 2) ** 2
    return Estimate(value, variance, count - 1)


def of_throughput(
    value: float, sent: Column, done: Column, work: Column, scheduled: bool, window: tuple[float, float] | None = None
) -> Estimate:
    """Estimate a throughput from slices of time. Each request's work is spread out, so that waves add no noise."""
    if window:
        inside = (done > window[0]) & (sent < window[1])
        sent, done, work = sent[inside], done[inside], work[inside]
    if len(sent) < MIN_REQUESTS or not work.any():
        return Estimate(value)
    durations = np.maximum(done - sent, 1e-9)
    count, widening = _sections(durations)
    start, end = window or (float(sent.min()), float(done.max()))
    edges = np.linspace(start, end, count + 1)
    parts = np.diff([work @ np.clip((edge - sent) / durations, 0, 1) for edge in edges])
    variance = _variance_of_mean(list(parts / parts.mean()), widening)
    # The number of requests that a rate sends is random too, so the variance is at least that of a Poisson count.
    return Estimate(value, max(variance, 1 / len(sent)) if scheduled else variance, count - 1)


def pooled(repeats: Sequence[Estimate]) -> Estimate:
    """The mean of repeats, weighted by size. Where they differ by more than their noise explains, the excess counts."""
    count, size = len(repeats), sum(repeat.size for repeat in repeats)
    if count == 1:
        return repeats[0]
    weights = [repeat.size / size for repeat in repeats]
    value = fmean([repeat.value for repeat in repeats], weights)
    if value <= 0:
        return Estimate(value, repeats=count, size=size)
    # The mean's variance is this share of one repeat's: 1 / count when the sizes are equal.
    squares = [weight**2 for weight in weights]
    share = sum(squares)
    between = fmean([(repeat.value / value - 1) ** 2 for repeat in repeats], weights) / (1 - share)
    known = [repeat.variance for repeat in repeats if repeat.variance is not None]
    lag = fmean([repeat.lag for repeat in repeats], weights)
    if len(known) < count:
        return Estimate(value, between * share, count - 1, count, lag, size)
    within = fmean(known, squares)
    parts = [(within, sum(repeat.freedom for repeat in repeats)), (max(0.0, between - within), count - 1)]
    return Estimate(value, max(between, within) * share, _freedom(parts), count, lag, size)


def _freedom(parts: Sequence[tuple[float, float]]) -> float:
    """Welch and Satterthwaite's degrees of freedom for a sum of variances."""
    squares = sum(part**2 / freedom for part, freedom in parts)
    return sum(part for part, _ in parts) ** 2 / squares if squares else inf


def _half_width(a: Estimate, b: Estimate, risk: float, least: float) -> float:
    """The half-width of the interval for log(b / a). A client that lagged more on one side widens it."""
    if a.variance is None or b.variance is None:
        return inf
    freedom = _freedom([(a.variance, a.freedom), (b.variance, b.freedom)])
    sampling_error = t_quantile(1 - risk / 2, freedom) * sqrt(a.variance + b.variance)
    return max(sampling_error, log(1 + least)) + abs(a.lag - b.lag)


def _without_stalls(a: Sequence[Estimate], b: Sequence[Estimate]) -> Estimate | None:
    """B's estimate with A's variance for each repeat that is far more uneven than A's, or None if there is none."""
    if any(repeat.variance is None for repeat in (*a, *b)):
        return None

    def usual(repeat: Estimate) -> float:
        """A's greatest variance, scaled up if this repeat is shorter and so varies more by nature."""
        return max((other.variance or 0) * max(1, other.size / repeat.size) for other in a)

    even = [repeat for repeat in b if (repeat.variance or 0) <= _STALL_VARIANCE_RATIO * usual(repeat)]
    if len(even) == len(b):
        return None
    value = pooled(even or b).value
    return pooled([repeat if repeat in even else replace(repeat, value=value, variance=usual(repeat)) for repeat in b])


def judge(
    a: Sequence[Estimate], b: Sequence[Estimate], risk: float, *, lower_is_better: bool, blame_stalls: bool = False
) -> Judgement:
    """Whether B is better than A in one figure, given each side's repeats. The interval misses with chance `risk`.

    A stall makes a stage both worse and more uneven, and so widens the interval that should show it. With
    `blame_stalls`, unevenness that only B has does not count in B's favour. It never makes B `better`.
    """
    before, after = pooled(a), pooled(b)
    if min(before.value, after.value) <= 0:
        return Judgement()
    direction = 1 if lower_is_better else -1
    harm = direction * log(after.value / before.value)
    half_width = favourable_width = _half_width(before, after, risk, DRIFT)
    even = _without_stalls(a, b) if blame_stalls and 0 < harm <= half_width else None
    if even and (narrower := _half_width(before, even, risk, STALL_COST)) < harm:
        favourable_width = narrower
    if favourable_width >= _MAX_HALF_WIDTH:
        return Judgement()
    least, most = harm - favourable_width, harm + min(half_width, _MAX_HALF_WIDTH)
    low, high = sorted(exp(direction * bound) - 1 for bound in (least, most))
    verdict: Finding = "worse" if least > 0 else "better" if most < 0 else "inconclusive"
    return Judgement(verdict, low, high, stalled=favourable_width < half_width)
