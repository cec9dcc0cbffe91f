"""Chooses the loads at which one set-up is measured. It is pure, like `proposals.py`.

A benchmark's search finds the highest load. This one needs only the highest score, and knows the score to beat. So it
starts from the leader's capacity, stops where more load gives no more throughput, and gives up on a set-up as soon as
it cannot win.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log, sqrt
from typing import NamedTuple

from txi_backend.measuring.store.tune_result import TuneTrial

_MOST_LEVELS = 12
_GROWTH = (1.15, 4)
_PRECISION, _HURRIED_PRECISION = 1.035, 1.15
_FLAT = 0.08
"""The slope of log(score) over log(load) below which more load only lengthens the queue."""
_AIM = 0.98


class LoadLevel(NamedTuple):
    """What was measured at one load."""

    load: float
    score: float
    holds: bool
    strain: float
    """The largest measured value as a share of its limit in the SLO."""
    firm: bool = True
    """Whether it has been measured for long enough to be an answer."""
    valid: bool = True


@dataclass(frozen=True)
class Aim:
    start: float
    to_beat: float = 0
    least: float = 1
    most: float = 16384
    closed: bool = True
    """Whether the load is a whole number of requests or users, and not a rate."""
    missed: float = 0
    """The load at which an earlier launch of the same set-up first missed the SLO, which is the next to try."""


class Bracket(NamedTuple):
    best: LoadLevel | None
    """The level with the best score among those below the first failure."""
    low: LoadLevel | None
    high: LoadLevel | None
    """The first failure, and before it the highest level below that."""

    @property
    def ceiling(self) -> float:
        """The most that any load could score within the SLO. A score grows at most as fast as the load."""
        low, high = self.low, self.high
        if not high:
            return inf
        if not low:
            return high.score if high.valid and high.score else inf
        most = low.score * high.load / low.load
        # Far beyond its capacity a server may do less than at it, so only a near failure bounds the score.
        if high.valid and high.load <= 1.5 * low.load:
            most = min(most, high.score)
        return max(most, self.best.score if self.best else 0)


def bracket(levels: Sequence[LoadLevel]) -> Bracket:
    ordered = sorted(levels)
    count = next((place for place, level in enumerate(ordered) if not level.holds), len(ordered))
    held = ordered[:count]
    top = max((level.score for level in held), default=0)
    best = next((level for level in held if level.score >= 0.99 * top), None)  # Of equals, the one with less queue.
    return Bracket(best, held[-1] if held else None, ordered[count] if count < len(ordered) else None)


def next_load(levels: Sequence[LoadLevel], aim: Aim, *, hurry: bool = False) -> float | None:
    """The next load to measure, which may be an earlier one again, or None at the end. `levels` are in their order."""
    if not levels:
        return _allowed(aim.start, aim)
    found = bracket(levels)
    if found.ceiling < aim.to_beat:
        return None
    load = _explore(levels, found, aim, _HURRIED_PRECISION if hurry else _PRECISION)
    if load and len(levels) < _MOST_LEVELS and _allowed(load, aim) not in (level.load for level in levels):
        return _allowed(load, aim)
    best = found.best
    return best.load if best and not best.firm and best.score >= aim.to_beat and not hurry else None


def note_levels(into: TuneTrial, levels: Sequence[LoadLevel], to_beat: float) -> None:
    """Fill in what follows from the levels alone."""
    found = bracket(levels)
    into.score = found.best.score if found.best else None
    into.ceiling = found.ceiling if found.ceiling < inf else None
    into.strain = found.high.strain if found.high else None
    into.dropped = found.ceiling < to_beat


def _allowed(load: float, aim: Aim) -> float:
    load = min(max(load, aim.least), aim.most)
    return round(load) if aim.closed else float(f"{load:.3g}")


def _explore(levels: Sequence[LoadLevel], found: Bracket, aim: Aim, precision: float) -> float | None:
    best, low, high = found
    if high and not (low and best):
        lower = high.load * min(max(0.9 / high.strain if high.strain > 1 else 0.5, 1 / _GROWTH[1]), 0.85)
        return min(lower, high.load - 1) if aim.closed else lower
    if not (low and best):
        return None
    under = max((level for level in levels if level.load * 1.25 <= low.load), default=None)
    if under and aim.closed and _slope(under.score, low.score, under, low) < _FLAT:
        return None
    if not high and aim.missed > low.load:
        return aim.missed
    if not high:
        slope = min(max(_slope(under.strain, low.strain, under, low), 0.2), 2) if under else 0.8
        growth = min(max((1.03 / max(low.strain, 0.01)) ** (1 / slope), _GROWTH[0]), _GROWTH[1])
        return max(low.load * growth, low.load + aim.closed)
    if found.ceiling <= best.score * precision:
        return None
    one_sided = len(levels) > 2 and len({level.holds for level in levels[-2:]}) == 1
    smooth = 0 < low.strain < 1 < high.strain < 3 and not one_sided
    share = log(_AIM / low.strain) / log(high.strain / low.strain) if smooth else 0.5
    ratio = high.load / low.load
    margin = min(1.03, sqrt(ratio))
    load: float = min(max(low.load * ratio**share, low.load * margin), high.load / margin)
    return min(max(load, low.load + 1), high.load - 1) if aim.closed else load


def _slope(before: float, after: float, lower: LoadLevel, upper: LoadLevel) -> float:
    return log(after / before) / log(upper.load / lower.load) if before > 0 and after > 0 else 1
