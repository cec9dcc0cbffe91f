"""The signs by which a server shows that it is working on long replies: its metrics, and the speed of short ones."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

from txi_backend.core.display import counted
from txi_backend.measuring.store.records import Record
from txi_backend.stressing.findings import (
    latency_s,
    met_rate_limit,
    span,
)
from txi_backend.stressing.gauges import Gauges, gauge_reader
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual

IDLE_S, _PROBE_TOKENS = 0.7, 8
SHOWS = 2.5
"""How many times as long a probe must take for a slowdown to be more than noise."""


class Signs(NamedTuple):
    """What can be seen of the server's work at one moment."""

    probe_s: float
    """How long a few short requests took. It is infinite if they did not all succeed in time."""
    held: float | None = None
    """How many requests the engine says that it has."""
    works: bool | None = None
    """Whether its counters rose while txi sent nothing."""
    cache: float | None = None
    """The share of its KV cache that is in use."""
    is_limited: bool = False
    """Whether a rate limit turned a short request away, which says nothing of the server's work."""


@dataclass(frozen=True)
class Contrast:
    """The signs of the idle server, and those while `streams` long replies were open."""

    idle: Signs
    busy: Signs
    streams: int
    stale: int = 0
    """How many requests the engine may go on showing after they have ended."""

    @property
    def in_metrics(self) -> bool:
        """Other people's requests would blur the metrics, so they count only if the server was idle."""
        was_idle = self.idle.held is not None and self.idle.held <= self.stale and not self.idle.works
        return was_idle and (self.busy.held or 0) > self.stale + 1

    @property
    def in_speed(self) -> bool:
        return self.busy.probe_s >= SHOWS * self.idle.probe_s + 0.05

    def remains(self, now: Signs) -> str | None:
        """What still shows the replies, as the end of a sentence."""
        if self.in_metrics and now.held is None:
            return "its metrics no longer answered"
        if self.in_metrics and (now.held or 0) > self.stale:
            doing = "still generated for" if now.works else "still held"
            return f"it {doing} {counted(now.held or 0, 'request')}"
        if self.in_metrics and now.works:
            return "its counters of tokens still rose"
        if self.in_metrics and self._keeps_cache(now):
            return f"{now.cache:.2%} of its KV cache was still in use, against {self.idle.cache:.2%} before them"
        slowdown = SHOWS if self.in_metrics else min(sqrt(self.busy.probe_s / self.idle.probe_s), SHOWS)
        if now.probe_s > slowdown * self.idle.probe_s + 0.05:
            took = "were not served" if now.probe_s == inf else f"took {span(now.probe_s)}"
            return f"short requests {took}, which had taken {span(self.idle.probe_s)}"
        return None

    def _keeps_cache(self, now: Signs) -> bool:
        """A gauge that is not near 0 on the idle server also counts what a prefix cache may keep, and tells nothing."""
        if self.idle.cache is None or self.busy.cache is None or now.cache is None or self.stale:
            return False
        taken = self.busy.cache - self.idle.cache
        return taken > 10 * self.idle.cache and now.cache - self.idle.cache > taken / 4


def probe_count(usual: Usual) -> int:
    return min(max(usual.open, 2), 32)


def send_probes(rig: Rig, usual: Usual, timeout_s: float) -> list[Record]:
    return rig.send([rig.prompt(2, _PROBE_TOKENS) for _ in range(probe_count(usual))], timeout_s)


def looker(rig: Rig, usual: Usual) -> Callable[..., Signs]:
    """A function that reads the signs. With `watch`, it takes a moment to see whether the engine's counters rise."""
    read = gauge_reader(rig.server)

    def look(timeout_s: float, watch: bool = True) -> Signs:
        gauges, works = Gauges() if watch else read(), None
        records = send_probes(rig, usual, timeout_s)
        probe_s = max(inf if record.error else latency_s(record) for record in records)
        if watch:
            rig.wait(IDLE_S / 3)
            if (first := read()).work is not None:
                rig.wait(IDLE_S * 2 / 3)
            gauges = read()
            works = None if gauges.work is None or first.work is None else gauges.work > first.work
        return Signs(probe_s, gauges.held, works, gauges.cache, any(map(met_rate_limit, records)))

    return look
