"""Token lengths and think times. Each is a number, a range or a distribution, always with explicit bounds."""

import random
import re
from dataclasses import dataclass
from math import log
from typing import Any, Generic, TypeVar

from txi_backend.config.base import parse_duration
from txi_backend.errors import InputError

_LENGTH_FORMS = "128, 64-256, normal:MEAN,SD[,MIN,MAX] or lognormal:MEAN,SD[,MIN,MAX]"


_TIME_FORMS = "5s, 2s-8s, exponential:MEAN, normal:MEAN,SD[,MIN,MAX] or lognormal:MEAN,SD[,MIN,MAX]"
_LONGEST_S = 86400.0

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Spread(Generic[Number]):
    """A distribution. Every draw lies in `low..high`, both included, and is a whole number if they are."""

    low: Number
    high: Number
    shape: str = "uniform"
    mean: float = 0.0
    sd: float = 0.0

    def draw(self, rng: random.Random) -> Number:
        low, high = self.low, self.high
        if low == high and self.shape == "uniform":
            return low
        if self.shape == "uniform":
            return rng.randint(low, int(high)) if isinstance(low, int) else rng.uniform(low, high)
        if self.shape == "exponential":
            value = rng.expovariate(1 / self.mean)
        elif self.shape == "normal":
            value = rng.gauss(self.mean, self.sd)
        else:
            variance = log(1 + (self.sd / self.mean) ** 2)
            value = rng.lognormvariate(log(self.mean) - variance / 2, variance**0.5)
        return min(max(round(value) if isinstance(low, int) else value, low), high)


def parse_lengths(value: int | str) -> Spread[int]:
    """Read a number, a range or a distribution. One without bounds is cut four standard deviations from its mean."""
    text = str(value).replace(" ", "").lower()
    lengths = None
    if match := re.fullmatch(r"(\d{1,30})(?:(?:-|\.\.|:)(\d{1,30}))?", text):
        lengths = Spread(int(match[1]), int(match[2] or match[1]))
    elif match := re.fullmatch(r"(log)?normal:(\d{1,30}(?:\.\d*)?),(\d{1,30}(?:\.\d*)?)(?:,(\d+),(\d+))?", text):
        mean, sd = float(match[2]), float(match[3])
        low, high = (int(match[4]), int(match[5])) if match[4] else (max(1, round(mean - 4 * sd)), round(mean + 4 * sd))
        if low <= mean <= high:
            lengths = Spread(low, high, "lognormal" if match[1] else "normal", mean, sd)
    if lengths is None or not 1 <= lengths.low <= lengths.high:
        raise InputError(f"{value!r} is not a token length of 1 or more; write {_LENGTH_FORMS}")
    return lengths


def parse_think_time(value: Any) -> Spread[float]:
    """Read a duration, a range or a distribution. One without bounds is cut four standard deviations from its mean."""
    shape, _, rest = str(value).replace(" ", "").lower().rpartition(":")
    found = None
    try:
        if not shape:
            ends = re.split(r"(?<!e)-|\.\.", rest, maxsplit=1)
            if len(ends) == 2 and re.fullmatch(r"[\d.]+", ends[0]):  # In 200-800ms, both ends have the unit.
                ends[0] += ends[1].lstrip("0123456789.") if re.fullmatch(r"[\d.]+[a-z]+", ends[1]) else ""
            found = Spread(parse_duration(ends[0]), parse_duration(ends[-1]))
        else:
            mean, *others = map(parse_duration, rest.split(","))
            if shape in ("exponential", "exp") and not others and mean > 0:
                found = Spread(0.0, 10 * mean, "exponential", mean, mean)
            elif shape in ("normal", "lognormal") and len(others) in (1, 3) and mean > 0 <= others[0]:
                low, high = others[1:] or (max(mean - 4 * others[0], 0.0), mean + 4 * others[0])
                found = Spread(low, high, shape, mean, others[0]) if low <= mean <= high else None
    except InputError:
        pass
    if found is None or not 0 <= found.low <= found.high <= _LONGEST_S:
        raise InputError(f"{value!r} is not a think time of up to a day; write {_TIME_FORMS}")
    return found
