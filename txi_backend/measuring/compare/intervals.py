"""Estimates and confidence intervals for figures whose requests are not independent. No I/O.

A stage is cut into consecutive sections, each much longer than the series' memory, and the figure's spread between
sections gives its variance. Variances are relative to the figure, so an interval is one on a ratio.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf, log, pi, sqrt, tan
from statistics import fmean, variance

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

MIN_REQUESTS = 8
DRIFT = 0.02
"""Runs drift apart in ways that none can see from inside, so no interval reaches less far than this."""
_SECTIONS = (12, 30)
_MEMORIES_A_SECTION = 4
_TAIL_REQUESTS = 5
_TAIL_SECTIONS = 3


@dataclass(frozen=True)
class Estimate:
    value: float
    variance: float | None = None
    """Of the value's logarithm; None when the data cannot tell."""
    freedom: float = inf
    repeats: int = 1
    lag: float = 0.0
    """The share of the value that the client's own lag may account for."""


def t_quantile(probability: float, freedom: float) -> float:
    """Student's t, for a probability over 0.5. With t = sqrt(freedom) tan(a), a's density is a cosine's power."""
    freedom = min(freedom, 1000.0)
    angles = np.linspace(0, pi / 2, 4001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return sqrt(freedom) * tan(np.interp(2 * probability - 1, np.append(0, mass / mass[-1]), angles))


def memory(values: Values) -> float:
    """How many consecutive values are worth one independent value: the integrated autocorrelation time."""
    # On ranks, so that one stall cannot drown the dependence among the rest.
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    power = np.abs(np.fft.rfft(ranks - ranks.mean(), 2 * len(values))) ** 2
    covariance = np.fft.irfft(power)[: len(values)]
    if covariance[0] <= 0:
        return 1.0
    return max(1.0, 2 * float(covariance[: np.argmax(covariance <= 0)].sum() / covariance[0]) - 1)


def _sections(values: Values) -> tuple[int, float]:
    """How many to cut, and the factor that makes up for the dependence left between neighbours."""
    span = memory(values)
    count = min(len(values), int(np.clip(len(values) / (_MEMORIES_A_SECTION * span), *_SECTIONS)))
    # The share by which sections of this length understate the variance of a first-order autoregression.
    understated = (span - 1 / span) / 2 * count / len(values)
    return count, 1 / (1 - min(understated, 0.75))


def _variance_of_mean(parts: Sequence[float], widening: float) -> float:
    return widening * float(np.var(parts, ddof=1)) / len(parts)


def of_series(values: Values, percentile: float | None = None) -> Estimate:
    """The mean or a percentile of values in the order in which their requests were sent."""
    value = float(values.mean() if percentile is None else np.percentile(values, percentile))
    if value <= 0 or len(values) < max(MIN_REQUESTS, _TAIL_REQUESTS * 100 / (100 - (percentile or 0))):
        return Estimate(value)
    count, widening = _sections(values)
    averaged = values / value if percentile is None else values > value
    parts = [float(part.mean()) for part in np.array_split(averaged, count)]
    doubt = _variance_of_mean(parts, widening)
    if percentile is not None:
        # One stall delays every open request. A tail that is one or two such events says nothing of the next run's.
        if 0 < np.count_nonzero(parts) < _TAIL_SECTIONS:
            return Estimate(value)
        # Woodruff's method: the doubt about the share of requests above the value, carried over to the value.
        share = percentile / 100
        reach = 2 * sqrt(max(doubt, share * (1 - share) / len(values)))
        shares = np.clip([share - reach, share + reach], 0, 1)
        low, high = np.quantile(values, shares)
        doubt = float((high - low) / value / (shares[1] - shares[0]) * reach / 2) ** 2
    return Estimate(value, doubt, count - 1)


def of_throughput(value: float, sent: Values, done: Values, work: Values, scheduled: bool) -> Estimate:
    """Sections are slices of time. A request's work is spread over its life, so that replies in waves add no noise."""
    if len(sent) < MIN_REQUESTS or not work.any():
        return Estimate(value)
    lives = np.maximum(done - sent, 1e-9)
    count, widening = _sections(lives)
    edges = np.linspace(sent.min(), done.max(), count + 1)
    parts = np.diff([work @ np.clip((edge - sent) / lives, 0, 1) for edge in edges])
    doubt = _variance_of_mean(list(parts / parts.mean()), widening)
    # Spreading hides the chance in how many requests a rate sends, so a Poisson count's variance is the floor.
    return Estimate(value, max(doubt, 1 / len(sent)) if scheduled else doubt, count - 1)


def pooled(repeats: Sequence[Estimate]) -> Estimate:
    """The mean of repeats. Where they differ by more than their own noise explains, the excess counts as well."""
    count, value = len(repeats), fmean(repeat.value for repeat in repeats)
    if count == 1:
        return repeats[0]
    if value <= 0:
        return Estimate(value, repeats=count)
    between = variance([repeat.value / value for repeat in repeats])
    known = [repeat.variance for repeat in repeats if repeat.variance is not None]
    lag = fmean(repeat.lag for repeat in repeats)
    if len(known) < count:
        return Estimate(value, between / count, count - 1, count, lag)
    within = fmean(known)
    parts = [(within, sum(repeat.freedom for repeat in repeats)), (max(0.0, between - within), count - 1)]
    return Estimate(value, max(between, within) / count, _freedom(parts), count, lag)


def _freedom(parts: Sequence[tuple[float, float]]) -> float:
    """Welch and Satterthwaite's degrees of freedom for a sum of variances."""
    doubt = sum(part**2 / freedom for part, freedom in parts)
    return sum(part for part, _ in parts) ** 2 / doubt if doubt else inf


def change_interval(a: Estimate, b: Estimate, risk: float) -> tuple[float, float] | None:
    """Bounds on `b / a - 1` that miss it with probability `risk`. A client that lagged more on one side widens them."""
    if a.variance is None or b.variance is None or min(a.value, b.value) <= 0:
        return None
    freedom = _freedom([(a.variance, a.freedom), (b.variance, b.freedom)])
    reach = max(t_quantile(1 - risk / 2, freedom) * sqrt(a.variance + b.variance), log(1 + DRIFT))
    reach += abs(a.lag - b.lag)
    ratio = b.value / a.value
    return (ratio * exp(-reach) - 1, ratio * exp(reach) - 1) if reach < log(1000) else None
