"""Which stages a run has, and when each one stops sending."""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from txi_backend.config.run import LoadConfig
from txi_backend.measuring.load.plan import ENDLESS
from txi_backend.measuring.records import StageLoad

DEFAULT_CONCURRENCIES = (1, 8)
# A CPU that gives 19 tokens/s needs 3.4 s for a default request. Six seconds of sending, and the wait for what is
# then open, keep the warm-up and both default stages near 45 s.
DEFAULT_S = 6.0
DEFAULT_RATE_S = 10.0
STABLE_LIMIT_S = 300.0
STABLE_WITHIN = 0.05


class Extent(NamedTuple):
    """As in `Plan`. `enough` finished requests end the stage early, once it has run for a second."""

    at_least: int
    at_most: int
    until_s: float
    enough: int = ENDLESS


class Reading(NamedTuple):
    """Running totals at one moment of a stage."""

    time_s: float = 0.0
    done: int = 0
    latency_s: float = 0.0


def stage_loads(load: LoadConfig) -> list[StageLoad]:
    """Every concurrency with every rate."""
    usual = [None] if load.rate or load.replay else DEFAULT_CONCURRENCIES
    rates: list[float | None] = [*load.rate] if load.rate else [None]
    return [StageLoad(cap, rate) for cap in load.concurrency or usual for rate in rates]


def extent(load: LoadConfig, stage: StageLoad, rows: int | None) -> Extent:
    """`rows` is a dataset's size."""
    wave = 1 if stage.rate or load.replay else stage.concurrency or load.requests or 1
    most = load.requests or ENDLESS
    if load.until_stable:
        return Extent(min(wave, most), most, load.duration or STABLE_LIMIT_S)
    if load.requests and load.duration and load.stop_at == "both":
        return Extent(load.requests, ENDLESS, load.duration)
    if load.duration:
        return Extent(min(wave, most), most, load.duration)
    if load.requests or load.replay:
        most = load.requests or rows or ENDLESS
        return Extent(most, most, 0.0)
    most = max(rows, wave) if rows else ENDLESS
    if stage.rate:
        return Extent(wave, most, DEFAULT_RATE_S)
    return Extent(wave, most, DEFAULT_S, ENDLESS if rows else max(100, 4 * wave))


def is_stable(readings: list[Reading], wave: int) -> bool:
    """Whether the mean latency agrees over the last three quarters of the time so far.

    At a fixed concurrency that fixes the throughput too, and at a fixed rate it shows that no queue is growing.
    """
    elapsed = readings[-1].time_s
    if elapsed < 2:
        return False
    marks = [readings[bisect_left(readings, elapsed * k / 4, key=lambda r: r.time_s)] for k in (1, 2, 3, 4)]
    if any(b.done - a.done < max(10, wave) for a, b in pairwise(marks)):
        return False
    means = [(b.latency_s - a.latency_s) / (b.done - a.done) for a, b in pairwise(marks)]
    return max(means) - min(means) <= STABLE_WITHIN * max(means)
