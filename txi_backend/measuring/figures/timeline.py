"""Finds when the server fell silent, when the client paused, and whether requests came in waves."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, pairwise
from math import ceil, inf, trunc
from typing import NamedTuple

from txi_backend.measuring.store.records import Record

_SLICES_PER_S = 20
_FLOWING_S = 0.5
_SLICES_PER_WAVE = 10


class Silence(NamedTuple):
    """A period in which requests were waiting or failing, and no part of a successful reply arrived."""

    start_s: float
    end_s: float
    failures: int

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class Activity:
    """When requests were open and when they were being answered. It takes unmeasured requests too, in any order."""

    def __init__(self) -> None:
        self.first_due_s, self.last_success_s, self.last_end_s = inf, -inf, -inf
        # Per slice of time: how many requests opened and closed, and how many answers began and ended.
        self._opened: Counter[int] = Counter()
        self._closed: Counter[int] = Counter()
        self._began: Counter[int] = Counter()
        self._ended: Counter[int] = Counter()
        self._last_answered_due_s = -inf
        self._failures: list[tuple[float, float, bool]] = []
        """When each failed request was due and ended, and whether it could not even connect."""

    def add(self, succeeded: list[Record], failed: list[Record], longest_gap_us: float = inf) -> None:
        """`longest_gap_us` is a bound on the gaps in the streams, which spares looking through each of them."""
        if not (ended := succeeded + failed):
            return
        ends_s = [r.done_s for r in ended]
        self.first_due_s = min(self.first_due_s, *[r.due_s for r in ended])
        self.last_end_s = max(self.last_end_s, *ends_s)
        self.last_success_s = max([self.last_success_s, *ends_s[: len(succeeded)]])
        self._opened.update(_slices([r.due_s if r.sent_s is None else r.sent_s for r in ended]))
        self._closed.update(_slices(ends_s))
        self._last_answered_due_s = max([self._last_answered_due_s, *(r.due_s for r in succeeded)])
        self._failures += [(r.due_s, r.done_s, r.sent_s is None) for r in failed]
        firsts_s, lasts_s, may_pause = [], [], longest_gap_us > _FLOWING_S * 1e6
        for r in succeeded:
            first_s = r.done_s if r.first_token_s is None else r.first_token_s
            if may_pause and r.done_s - first_s > _FLOWING_S and max(r.gaps_us, default=0) > _FLOWING_S * 1e6:
                # A stream with a long gap counts as answered only at the moments when its chunks arrived.
                chunks_s = [first_s + offset / 1e6 for offset in accumulate(r.gaps_us, initial=0)]
                firsts_s += chunks_s
                lasts_s += chunks_s
            else:
                firsts_s.append(first_s)
                lasts_s.append(r.done_s)
        self._began.update(_slices(firsts_s))
        self._ended.update(_slices(lasts_s))

    def failures_at_the_end(self) -> tuple[int, int]:
        """How many requests failed after the last success, and how many of those could not even connect.

        A request that later ones overtook was lost by itself, and does not show that the server had stopped.
        """
        after = self._last_answered_due_s, self.last_success_s
        refused = [refused for due_s, end_s, refused in self._failures if due_s >= after[0] and end_s > after[1]]
        return len(refused), sum(refused)

    def longest_silence(self, from_s: float, until_s: float) -> Silence | None:
        """The longest silence in a period. Time with no open request counts only if the requests around it failed."""
        longest, since, waiting, answered = (0, 0), None, 0, 0
        changes = {*self._opened, *self._began, *(last + 1 for last in [*self._closed, *self._ended])}
        for at, following in pairwise(sorted(changes)):
            waiting += self._opened[at] - self._closed[at - 1]
            answered += self._began[at] - self._ended[at - 1]
            if answered:
                since = None
            elif waiting and from_s < following / _SLICES_PER_S and at / _SLICES_PER_S < until_s:
                since = at if since is None else since
                longest = max(longest, (following - since, following))
        if not longest[0]:
            return None
        start_s, end_s = (longest[1] - longest[0]) / _SLICES_PER_S, longest[1] / _SLICES_PER_S
        # A request that fails frees its slot, and the next reply may begin within the same slice.
        failures = sum(start_s < time_s < end_s + 1 / _SLICES_PER_S for _, time_s, _ in self._failures)
        return Silence(start_s, end_s, failures)


def _slices(times_s: list[float]) -> list[int]:
    return [trunc(time_s * _SLICES_PER_S) for time_s in times_s]


def in_waves(sends_s: Iterable[float], latency_s: float, concurrency: int) -> bool:
    """Whether most requests were sent within a quarter of the time. Waves would recur once per `latency_s`."""
    times = sorted(sends_s)
    if concurrency < 4 or len(times) < concurrency or latency_s < 0.05:
        return False
    width_s = latency_s / _SLICES_PER_WAVE
    slices = max((times[-1] - times[0]) / width_s, len(times) / concurrency * _SLICES_PER_WAVE)
    busiest = Counter(int((time_s - times[0]) / width_s) for time_s in times).most_common(ceil(slices / 4))
    # A few slots bunch up by chance more easily than many.
    return sum(count for _, count in busiest) >= (0.75 if concurrency >= 16 else 0.95) * len(times)


class Pauses:
    """The periods in which the client did not run. The pauses of several workers may overlap."""

    def __init__(self, spans_s: Iterable[tuple[float, float]]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start_s, end_s in sorted(spans_s):
            if self._ends and start_s <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end_s)
            else:
                self._starts.append(start_s)
                self._ends.append(end_s)
        self._before = list(accumulate((b - a for a, b in zip(self._starts, self._ends, strict=True)), initial=0.0))

    def within(self, start_s: float, end_s: float) -> float:
        """The seconds of pause between two moments."""
        return self._until(end_s) - self._until(start_s)

    def _until(self, time_s: float) -> float:
        count = bisect_right(self._starts, time_s)
        return self._before[count] - max(self._ends[count - 1] - time_s, 0) if count else 0.0
