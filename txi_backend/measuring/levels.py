"""What a search's stages show so far: each load that was tried, and the two between which the capacity lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log
from typing import NamedTuple

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import parse_objective
from txi_backend.measuring.checks.backlog import lacking_hold_s
from txi_backend.measuring.checks.drift import slowdown
from txi_backend.measuring.checks.validity import CUT_SHORT
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, Stage, requests_per_s, slo_verdict

Score = Callable[[Stage], float]
"""A figure of a stage of which more is better, and which grows at most as fast as the load."""


@dataclass(frozen=True)
class Level:
    """One concurrency, rate or number of users. It is judged by `pooled`, the figures of all its stages together."""

    value: float
    stages: list[Stage]
    pooled: Stage
    score: float

    @property
    def load(self) -> StageLoad:
        return self.pooled.load

    @cached_property
    def holds(self) -> bool:
        return holds(self.pooled)

    @property
    def is_shown(self) -> bool:
        """Whether it is proven to hold: by enough requests and, at a rate, by one stage that was long enough."""
        return self.holds and bool(slo_verdict([self.pooled])) and not lacking_hold_s(self.stages)

    @property
    def luck_factor(self) -> float:
        """What turns its measured throughput into that of its rate, since by chance more or fewer requests arrive.

        It is 1 without a rate, and for a load that the server did not keep up with.
        """
        offered, arrived = requests_per_s(self.pooled), self.pooled.throughput.requests_per_s
        return offered / arrived if offered and arrived and self.holds else 1.0

    @cached_property
    def slo_use(self) -> float:
        """The largest measured value as a share of its limit in the SLO: 1 is at the limit."""
        checks = (check for check in self.pooled.slo if check.value is not None)
        return max((parse_objective(check.objective).share_used(check.value or 0) for check in checks), default=0.0)

    @property
    def without_queue(self) -> float | None:
        """If it missed only by waiting, the concurrency that would not wait that long, by Little's law.

        A full server's throughput no longer changes, so its latency falls in proportion to the open requests.
        """
        missed = [(parse_objective(check.objective), check.value) for check in self.pooled.slo if check.missed]
        waits = [value - each.limit for each, value in missed if value and each.metric in ("ttft", "latency")]
        latency = self.pooled.latency_ms
        if self.load.rate or self.load.users or not (latency and waits) or len(waits) < len(missed):
            return None
        return self.value * (1 - max(waits) / latency.p95) if max(waits) < latency.p95 else None

    @property
    def peak_in_flight(self) -> int:
        return max(stage.client.peak_in_flight or 0 for stage in self.stages)


class Bracket(NamedTuple):
    """`high` is the lowest load that failed, and `low` the highest below it. `best` scores most, up to `low`."""

    best: Level | None
    low: Level | None
    high: Level | None

    @property
    def ceiling(self) -> float:
        """The most that any load could score within the SLO."""
        best, low, high = self
        if not high:
            return inf
        if not (low and best):
            return high.score if high.pooled.valid and high.score else inf
        most = low.score * high.value / low.value
        # Far beyond its capacity a server may do less than at it, so only a near failure bounds the score.
        if high.pooled.valid and high.value <= 1.5 * low.value:
            most = min(most, high.score)
        return max(most, best.score)

    def crossing(self) -> float | None:
        """The load at which a line from `low` to `high` reaches the SLO's limit.

        It is None if the SLO is missed by too much for a line to mean anything, or for another reason than its limits.
        """
        if self.low and self.high and 0 < self.low.slo_use < 1 < self.high.slo_use < 3:
            return reaching_limit(self.low, self.high)
        return None

    def estimate(self) -> tuple[float, float] | None:
        """The likely load and score at the SLO's limit, from the loads on both sides. Neither was measured."""
        best, low, high = self
        if not (best and low):
            return None
        if best is not low or not (high and high.score > low.score > 0) or not (value := self.crossing()):
            return best.value, best.score
        share = log(value / low.value) / log(high.value / low.value)
        return value, low.score * (high.score / low.score) ** share


def reaching_limit(lower: Level, upper: Level) -> float:
    """Where a line through two levels reaches the SLO's limit. Latency is about a constant plus a cost per request."""
    slope = (upper.slo_use - lower.slo_use) / (upper.value - lower.value)
    return upper.value + (1 - upper.slo_use) / slope if slope > 0 else inf


def holds(stage: Stage) -> bool:
    """Whether the measured values keep the limits, however few requests they rest on."""
    return stage.valid and slo_verdict([stage]) is not False


def is_cut_short(stage: Stage) -> bool:
    return any(notice.code == CUT_SHORT.code for notice in stage.warnings)


def levels_of(report: Report, run: RunConfig, score: Score | None = None) -> list[Level]:
    """The levels in the order of their first stages, less any stage that was cut short. By default, load is score."""
    levels, judged = [], report.judged()
    for load, every in report.by_load().items():
        if stages := [stage for stage in every if not is_cut_short(stage)]:
            pooled = judged[load][-1] if len(stages) == len(every) else stages[-1]
            value = getattr(load, run.load.search_by)
            level = Level(value, stages, pooled, value)
            levels.append(replace(level, score=score(pooled) * level.luck_factor) if score else level)
    return levels


def bracket(levels: Sequence[Level], *, alike: float = 1.0) -> Bracket:
    """Scores within the share `alike` of the highest count as equal, and the lowest of their loads is the best."""
    ordered = sorted(levels, key=lambda level: level.value)
    count = next((place for place, level in enumerate(ordered) if not level.holds), len(ordered))
    held = ordered[:count]
    top = max((level.score for level in held), default=0)
    best = next((level for level in held if level.score >= alike * top), None)
    return Bracket(best, held[-1] if held else None, ordered[count] if count < len(ordered) else None)


def comparable(levels: list[Level]) -> list[Level]:
    """The levels whose latency should be the same in every stage. Near the highest rate, it varies by chance."""
    top = max((level.value for level in levels if slo_verdict([level.pooled]) is not False), default=0)
    return [level for level in levels if level.stages[0].valid and (not level.load.rate or level.value <= top / 2)]


def speed_changes(levels: list[Level]) -> list[tuple[Level, float]]:
    """The levels whose last stage was slower or faster than their first, with the ratio of the latencies."""
    found = [(level, slowdown(level.stages[0], level.stages[-1])) for level in comparable(levels)]
    return [(level, ratio) for level, ratio in found if ratio]


def is_unsteady(levels: list[Level]) -> bool:
    """Whether two loads show the same change of speed. One alone may have met a hiccup."""
    slower = [ratio > 1 for _, ratio in speed_changes(levels)]
    return max(slower.count(True), slower.count(False)) > 1
