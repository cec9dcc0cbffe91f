"""An SLO as limits on single requests, by which a few seconds of load can be judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean

from txi_backend.config.slo import Objective
from txi_backend.core.metrics import PER_REQUEST
from txi_backend.measuring.store.records import Record
from txi_backend.stressing.findings import latency_s

FAR = 1.5
"""A request that takes this many times its limit has missed it by far."""


@dataclass(frozen=True)
class Limit:
    """An objective, as the share of requests that may exceed a value. For a limit on the mean, the share is None."""

    metric: str
    value_ms: float
    share: float | None

    def excess(self, record: Record) -> float:
        """How much of a request is over the limit, from 0 to 1. For a mean, its value as a share of the limit."""
        if self.metric == "itl":
            values = [gap / 1000 for gap in record.gaps_us] or [0]
        else:
            values = [PER_REQUEST[self.metric](record, record.due_s) or 0]
        return fmean(values) / self.value_ms if self.share is None else fmean(v > self.value_ms for v in values)

    def allows(self, excess: float, count: int) -> bool:
        """A short window may have as many more requests over the limit as chance would often give it."""
        if self.share is None:
            return excess <= count
        return excess <= count * self.share + sqrt(count * self.share * (1 - self.share)) + 0.5 * bool(self.share)

    @property
    def far(self) -> "Limit":
        """The limit that a load at the server's capacity still keeps, although it often misses this one."""
        return replace(self, value_ms=FAR * self.value_ms)


def limit_of(objective: Objective) -> Limit:
    name = str(objective.statistic)
    share = None if name == "mean" else 0.0 if name == "max" else 1 - float(name[1:]) / 100
    return Limit(objective.metric, objective.limit, share)


def limits_of(objectives: Sequence[Objective], before: Sequence[Record]) -> tuple[list[Limit], bool]:
    """The limits that must hold again after a spike, and whether they did hold `before`.

    A load at the server's capacity is over a limit as often as it is under it, so a near miss before the spike is
    allowed after it too. Without an SLO, latency must come back to twice what it was.
    """
    limits, held = [], True
    for limit in (limit_of(objective) for objective in objectives if objective.statistic):
        seen = fmean(map(limit.excess, before)) if before else 0
        is_far = not limit.far.allows(sum(map(limit.far.excess, before)), len(before))
        if is_far or seen > (1.2 if limit.share is None else limit.share + 0.15):
            held = False
        elif limit.share is None:
            limit = replace(limit, value_ms=limit.value_ms * max(seen, 1))
        else:
            limit = replace(limit, share=max(limit.share, seen))
        limits.append(limit)
    if limits or not before:
        return limits, held
    latencies = sorted(map(latency_s, before))
    return [Limit("latency", 2000 * latencies[len(latencies) * 9 // 10] + 50, 0.1)], held
