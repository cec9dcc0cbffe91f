"""Whether a soak's latency or memory rises beyond its noise. A series is a figure's values in the order of time."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import sqrt
from statistics import median
from typing import NamedTuple

WARM_UP_SHARE = 0.15
_BLOCKS = 5
_LEAST_BYTES, _LEAST_SHARE = 1e6, 0.002


class Trend(NamedTuple):
    """A series as the medians of equal parts, and how far chance moves such a median."""

    levels: list[float]
    noise: float

    @property
    def first(self) -> float:
        return self.levels[0]

    @property
    def last(self) -> float:
        return self.levels[-1]


def trend_of(values: Sequence[float], parts: int = _BLOCKS, skipped: float = WARM_UP_SHARE) -> Trend | None:
    """None for too few values. The noise comes from the steps between neighbours, less the usual step."""
    values = values[int(skipped * len(values)) :]
    if len(values) < 2 * parts:
        return None
    edges = [len(values) * part // parts for part in range(parts + 1)]
    steps = [after - before for before, after in pairwise(values)]
    usual_step = median(steps)
    scatter = median(abs(step - usual_step) for step in steps)
    return Trend([median(values[start:end]) for start, end in pairwise(edges)], 2 * scatter / sqrt(len(values) / parts))


def is_slower(trend: Trend, value: float, share: float, least: float) -> bool:
    """Whether a latency is above the trend's start by more than the noise, by that share, and by `least`."""
    return value - trend.first > max(3 * trend.noise, share * trend.first, least)


def slows_down(trend: Trend, share: float, least: float) -> bool:
    """Whether it ends slower than it began, and not only for a moment."""
    return is_slower(trend, trend.last, share, least) and min(trend.levels[-2:]) > max(trend.levels[:2])


def runs_away(trend: Trend) -> bool:
    """Whether it rose all the time, to twice its start, as behind a queue that only grows."""
    return trend.last > 2 * trend.first and all(before < after for before, after in pairwise(trend.levels))


def least_growth(memory: Trend) -> float:
    """By how many bytes one level must exceed the one before, for that to be more than noise."""
    return max(3 * memory.noise, _LEAST_BYTES, _LEAST_SHARE * memory.last)


def still_grows(memory: Trend) -> bool:
    """Whether memory, as three levels, grew in its last part too, and had not begun to level off."""
    early, late = (after - before for before, after in pairwise(memory.levels))
    return late > least_growth(memory) and late >= 0.5 * early


def longest_pause(memory: Sequence[float]) -> float:
    """The longest share of the time in which memory made under a twentieth of its growth, after the warm-up."""
    peaks = list(accumulate(memory[int(WARM_UP_SHARE * len(memory)) :], max))
    little = (peaks[-1] - peaks[0]) / 20
    return max(bisect_right(peaks, peak + little) - place for place, peak in enumerate(peaks)) / len(memory)


def leaks(repeated: Trend, expected_bytes: float) -> bool:
    """Whether memory kept growing while the same few prompts were repeated, which would fill no cache.

    `expected_bytes` is the growth from the first level to the last at the pace that new prompts had.
    """
    steps = [after - before for before, after in pairwise(repeated.levels)]
    return (
        sum(steps) > max(0.5 * expected_bytes, 3 * repeated.noise, _LEAST_BYTES / 4)
        and min(steps) > 0.1 * expected_bytes
    )
