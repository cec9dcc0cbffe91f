"""Computes exact statistics in little memory. Percentiles interpolate between two ranks, as NumPy's do.

NumPy itself is imported only for many values, since that takes longer than all the statistics of a short run.
"""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from math import fsum
from typing import Any

from txi_backend.measuring.store.results import Stats

_MANY = 200_000
_SHORT_GAP_US = 2**18


class Distribution(ABC):
    """A collection of values. Add all of them before asking for a statistic."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def mean(self) -> float: ...

    @abstractmethod
    def ranked(self, rank: int) -> float: ...

    def statistic(self, name: str) -> float | None:
        """Return the `mean`, the `max` or a percentile such as `p99.9`, or None if there are no values."""
        if not (count := len(self)):
            return None
        if name == "mean":
            return round(self.mean(), 6)
        rank, part = divmod((count - 1) * (1.0 if name == "max" else float(name[1:]) / 100), 1)
        low = self.ranked(int(rank))
        return round(low + part * (self.ranked(int(rank) + 1) - low) if part else low, 6)

    def stats(self) -> Stats | None:
        return Stats(*(self.statistic(name) or 0.0 for name in Stats.__struct_fields__)) if len(self) else None


class Values(Distribution):
    """Stores every value, in eight bytes each."""

    def __init__(self, values: Iterable[float] = ()) -> None:
        self._values = array("d", values)
        self._sorted = False

    def add(self, values: Iterable[float | None]) -> list[float]:
        """Add the values that are not None, and return them."""
        self._values.fromlist(known := [value for value in values if value is not None])
        return known

    def __len__(self) -> int:
        return len(self._values)

    def mean(self) -> float:
        return fsum(self._values) / len(self._values)

    def ranked(self, rank: int) -> float:
        if not self._sorted:
            self._values, self._sorted = in_order(self._values), True
        return self._values[rank]


def in_order(values: "array[float]") -> "array[float]":
    """A sorted copy."""
    if len(values) < _MANY:
        return array("d", sorted(values))
    import numpy as np

    np.frombuffer(copy := values[:]).sort()
    return copy


class Gaps(Distribution):
    """Takes gaps in microseconds and returns milliseconds. Most gaps recur, so it stores a count of each."""

    def __init__(self, gaps_us: Iterable[int] = ()) -> None:
        self._counts, self._added = Counter(gaps_us), 0
        self._short: Any = None
        """Once there are many gaps, a NumPy array with the count of each short one."""
        self._gaps: list[int] = []
        self._ranks: list[int] = []

    def add(self, streams: Iterable[list[int]]) -> int:
        """Add the gaps of some streams, and return the longest of them."""
        latest = array("Q")
        for gaps_us in streams:
            try:
                latest.fromlist(gaps_us)
            except OverflowError:  # No clock gives such a gap, but an edited file may.
                self._counts.update(gaps_us)
        self._added += len(latest)
        if self._added < _MANY or not latest:
            self._counts.update(latest)
            return max(latest, default=0)
        import numpy as np

        gaps = np.frombuffer(latest, np.uint64)
        if (longest := int(gaps.max())) >= _SHORT_GAP_US:
            self._counts.update(gaps[gaps >= _SHORT_GAP_US].tolist())
            gaps = gaps[gaps < _SHORT_GAP_US]
        if self._short is None:
            self._short = np.zeros(_SHORT_GAP_US, np.int64)
        np.add.at(self._short, gaps.view(np.int64), 1)
        return longest

    def _counted(self) -> Counter[int]:
        if self._short is not None:
            self._counts.update({gap: count for gap, count in enumerate(self._short.tolist()) if count})
            self._short = None
        return self._counts

    def __len__(self) -> int:
        return self._counted().total()

    def mean(self) -> float:
        return sum(gap * count for gap, count in self._counted().items()) / len(self) / 1000

    def ranked(self, rank: int) -> float:
        if not self._gaps:
            self._gaps = sorted(self._counted())
            self._ranks = list(accumulate(self._counts[gap] for gap in self._gaps))
        return self._gaps[bisect_right(self._ranks, rank)] / 1000
