"""Decides from a stage's records whether its queue grows without end, and how long a rate must be held to show it.

A wait that rises is not enough. Random arrivals bunch up on a healthy server too, and a server that batches slows down
for several latencies before it settles. What tells them apart is how much each further open request adds to the wait.
That time is the inverse of the most that the server can do, so the queue settles only if it is shorter than the gap
between arrivals. The rate is known, so the luck of one stage's arrivals has little part in that test.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, compress, pairwise
from math import sqrt
from statistics import fmean, median, pstdev
from typing import NamedTuple

from txi_backend.config.run import LoadConfig
from txi_backend.core.types import Notice
from txi_backend.measuring.figures.distributions import in_order
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import Stage

_LONGEST_HOLD_S = 300.0
_LEAST_HOLD_S, _HOLD_LATENCIES = 10.0, 10
_HOLD_ARRIVALS, _ARRIVALS_S = 300, 60.0
_SAMPLED = 900
_FEWEST = 10
_LEAST_RISE = 0.015
"""Seconds of wait per second of load. A server that is 2% short of its rate exceeds it."""
_LEAST_REQUESTS = 3
_FULL = 0.98


def hold_s(rate: float, latency_s: float) -> float:
    """How long a rate must last without a break before a queue that did not grow means that it holds."""
    return min(
        max(_LEAST_HOLD_S, _HOLD_LATENCIES * latency_s, min(_HOLD_ARRIVALS / rate, _ARRIVALS_S)), _LONGEST_HOLD_S
    )


def lacking_hold_s(stages: Sequence[Stage]) -> float:
    """How long one more stage at this load must last to show that it holds. It is 0 if one of them has shown that.

    Short stages do not add up, since the queue is empty again at the start of each. Without a rate, it cannot grow.
    """
    wanted = []
    for stage in stages:
        if not (stage.load.rate and stage.latency_from_due_ms):
            continue
        wanted.append(hold_s(stage.load.rate, stage.latency_from_due_ms.mean / 1000))
        if (stage.duration_s or 0) >= 0.8 * wanted[-1]:
            return 0.0
    return wanted[-1] if wanted else 0.0


class _Wait(NamedTuple):
    due_s: float
    exposed_s: float
    """Until when other open requests lengthened it. In a queue, only those that came before it do."""
    length_s: float


class Backlog:
    """When the requests of a stage with a rate or a replay fell due, began to be answered, and ended."""

    def __init__(self, load: LoadConfig) -> None:
        self._least_requests = _LEAST_REQUESTS / (min(load.burstiness, 1) if load.arrival == "bursty" else 1)
        self._searching = load.search
        self._due, self._first, self._done = array("d"), array("d"), array("d")
        self._tokens, self._is_first = array("q"), array("b")
        self._last_measured_s = 0.0

    def watch(self, records: Iterable[Record]) -> Iterator[Record]:
        """Pass the records on, and note their times. A request that was never sent has waited until it was dropped."""
        due, first, done = self._due.append, self._first.append, self._done.append
        tokens, is_first = self._tokens.append, self._is_first.append
        for r in records:
            if not r.error or (r.error == "cancelled" and r.sent_s is None):
                due(r.due_s)
                first(r.first_token_s or r.done_s)
                done(r.done_s)
                tokens(-1 if r.error else r.output_tokens or 0)
                is_first(r.turn in (None, 1))
                if r.due_s > self._last_measured_s and (r.measured or r.error):
                    self._last_measured_s = r.due_s
            yield r

    def span_s(self) -> float:
        """The time from the first arrival to the last."""
        return max(self._due) - min(self._due) if self._due else 0.0

    def growth(self, rate: float | None, *, first_turns: bool = False) -> float | None:
        """By how many seconds the wait grows in each second, or None if the queue settles.

        `rate` is in requests per second, and None stands for the records' own mean. With `first_turns`, the other
        turns are left out, and the rate is that of conversations.
        """
        columns: Sequence[Sequence[float]] = self._due, self._first, self._done, self._tokens
        if first_turns:
            columns = [list(compress(column, self._is_first)) for column in columns]
        due, first, done, tokens = columns
        if len(due) < _FEWEST or not (span_s := self.span_s()):
            return None
        rate, last_s = rate or (len(due) - 1) / span_s, max(due)
        # After a backlog was dropped, the load goes on with an empty queue.
        until_s = self._last_measured_s if min(tokens) < 0 else last_s
        sample = [k for k in range(0, len(due), len(due) // _SAMPLED + 1) if tokens[k] >= 0 and due[k] <= until_s]
        if len(sample) < _FEWEST:
            return None
        usual = fmean(tokens[k] for k in sample)

        def whole_s(k: int) -> float:
            """Its latency, had its reply been of the usual length."""
            scale = (usual - 1) / (tokens[k] - 1) if tokens[k] > 1 else 1
            return first[k] - due[k] + (done[k] - first[k]) * scale

        # A server may queue requests before their first token, or take them all and slow down. Those that it slowed
        # down count only if they ended under load.
        queued = [_Wait(due[k], due[k], first[k] - due[k]) for k in sample]
        slowed = [_Wait(due[k], done[k], whole_s(k)) for k in sample if done[k] <= until_s]
        arrived, least_s = _Count(due), self._least_requests / rate
        views = [(waits, ends) for waits, ends in ((queued, first), (slowed, done)) if len(waits) >= _FEWEST]
        queues = [_Queue(waits, arrived, ends, rate, least_s, 0 if self._searching else 1.2) for waits, ends in views]
        if seen := next(filter(None, (queue.seen_growth() for queue in queues)), None):
            return seen
        # Random arrivals can fall short of their rate for a while, and so spare a server that cannot keep up with it.
        # A search must not settle on such a rate. Elsewhere, the doubt counts for the server.
        demand = next(filter(None, (queue.demand() for queue in queues)), 0)
        margin = 0.0 if self._searching else max(0.1, 1.2 / sqrt(len(sample)))
        return demand - 1 if demand > 1 + margin else None


def queue_growth(stage: Stage, backlog: Backlog) -> float | None:
    rate, shares = stage.load.rate, stage.client.turn_shares
    if not stage.conversations:
        return backlog.growth(rate)
    # Under a cap on users, conversations queue before their first turn.
    at_the_door = backlog.growth(rate, first_turns=True) if stage.load.users else None
    return at_the_door or backlog.growth(rate / shares[0] if rate and shares else None)


def growing_queue(stage: Stage, load: LoadConfig) -> Iterator[Notice]:
    if growth := stage.queue_growth:
        cap = stage.load.most_open
        capped = cap and (stage.load.users or (stage.client.peak_in_flight or 0) >= cap)
        yield Notice(
            "queue_grows",
            f"The server cannot keep up: the wait grows by about {growth * 1000:,.0f} ms each second, so a longer "
            "stage would have higher latencies. "
            + ("Lower --replay" if load.replay else "Lower the rate")
            + (f", or raise the cap of {cap}." if capped else "."),
        )


def too_brief(stage: Stage, backlog: Backlog) -> Iterator[Notice]:
    """A counted stage may have sent all its requests before a queue could show."""
    rate, latency, span_s = stage.load.rate, stage.latency_ms, backlog.span_s()
    if rate and latency and stage.method == "burst" and not stage.queue_growth and span_s < 2 * latency.p50 / 1000:
        yield Notice(
            "rate_too_brief",
            f"All requests fell due within {span_s:.2g} s, and each took about {latency.p50 / 1000:.2g} s, so the "
            "server never had to keep up with this rate. Raise --requests, or give --duration in its place.",
        )


class _Queue:
    """A sample of a stage's waits, in the order of their arrival. `dues` and `ends` are the edges of all of them.

    `caution` is the number of standard errors that count for the server.
    """

    def __init__(
        self, waits: list[_Wait], dues: "_Count", ends: Sequence[float], rate: float, least_s: float, caution: float
    ) -> None:
        self._caution = caution
        self._arrived, self._left, self._rate, self._least_s = dues, _Count(ends), rate, least_s
        waits.sort()
        # Until the first request has ended, open requests only fill the server's free slots.
        self._waits = waits[min(bisect_left(waits, (min(ends),)), len(waits) // 4) :]

    def seen_growth(self) -> float | None:
        """How fast the wait rose from the first third of the arrivals to the last, unless it would settle."""
        early, late = _thirds(self._waits)
        apart_s = median(w.due_s for w in late) - median(w.due_s for w in early)
        if apart_s <= 0 or self._demand(early, late, apart_s) < _FULL or _is_one_step(self._waits):
            return None
        return _rise_s(early, late) / apart_s

    def demand(self) -> float:
        """Like `_demand`, from the requests that met the most others and those that met the fewest."""
        calm, crowded = _thirds(sorted(self._waits, key=lambda wait: self._open(wait.due_s, wait.due_s)))
        demand = self._demand(calm, crowded, self._waits[-1].due_s - self._waits[0].due_s)
        return 0.0 if _is_one_step(self._waits) else demand

    def _demand(self, short: list[_Wait], long: list[_Wait], span_s: float) -> float:
        """The rate as a share of the most that the server can do. It is 0 if the waits differ too little to tell."""
        if _rise_s(short, long) < max(_LEAST_RISE * span_s, self._least_s) or not _is_longer(long, short):
            return 0.0
        counts = [[self._open(w.due_s, w.exposed_s) for w in part] for part in (short, long)]
        fewer, more = map(fmean, counts)
        each_s = (fmean(w.length_s for w in long) - fmean(w.length_s for w in short)) / max(more - fewer, 1e-9)
        if more <= max(fewer, 0) or each_s <= 0:
            return 0.0
        # Where the work per request varies, a few of them may all have been long by chance.
        scatter = pstdev(w.length_s / each_s - count for w, count in zip(long, counts[1], strict=True)) / sqrt(more)
        return self._rate * each_s * (1 - min(self._caution * scatter / sqrt(len(long)), 0.2))

    def _open(self, start_s: float, end_s: float) -> float:
        return self._arrived.mean(start_s, end_s) - self._left.mean(start_s, end_s)


def _thirds(waits: list[_Wait]) -> tuple[list[_Wait], list[_Wait]]:
    return waits[: len(waits) // 3], waits[-(len(waits) // 3) :]


def _rise_s(short: list[_Wait], long: list[_Wait]) -> float:
    return median(wait.length_s for wait in long) - median(wait.length_s for wait in short)


def _is_one_step(waits: list[_Wait]) -> bool:
    """Whether the waits rose all at once, as on a server that became slower and still keeps up."""
    edges = [len(waits) * k // 7 for k in range(8)]
    levels = [median(wait.length_s for wait in waits[start:end]) for start, end in pairwise(edges)]
    return max(after - before for before, after in pairwise(levels)) > 0.85 * (max(levels) - min(levels))


def _is_longer(late: list[_Wait], early: list[_Wait]) -> bool:
    """Whether a late wait is longer than an early one in most pairs, and in more of them than chance explains."""
    lengths = sorted(wait.length_s for wait in early)
    share = fmean(bisect_left(lengths, wait.length_s) for wait in late) / len(early)
    return share >= min(max(0.8, 0.5 + 3 * sqrt(1 / (6 * len(early)))), 1)


class _Count:
    """How many of some moments have passed, as time goes on."""

    def __init__(self, moments_s: Iterable[float]) -> None:
        self._moments = in_order(array("d", moments_s))
        self._sums = array("d", accumulate(self._moments, initial=0.0))

    def mean(self, start_s: float, end_s: float) -> float:
        before, through = bisect_right(self._moments, start_s), bisect_right(self._moments, end_s)
        if through == before:
            return before
        return before + ((through - before) * end_s - (self._sums[through] - self._sums[before])) / (end_s - start_s)
