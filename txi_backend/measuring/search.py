"""Finds the highest load that meets the SLO. Each step follows from the report so far, so a search can be resumed.

Short stages bracket the answer and narrow the bracket. The loads on both sides of it then run again, until they
have enough requests for the SLO and a rate has been held for long enough. A load is judged by all of its stages
together. At the end an early load runs again, to see whether the server is still as fast as it was.
"""

from dataclasses import dataclass
from math import log, sqrt
from typing import NamedTuple

from msgspec import UNSET

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import parse_objective
from txi_backend.core.types import Notice
from txi_backend.measuring.checks.backlog import lacking_hold_s
from txi_backend.measuring.checks.drift import slowdown
from txi_backend.measuring.load.stages import DECIDING_S, method, most_needed
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, Stage, slo_verdict
from txi_backend.measuring.wording import why_unproven

MOST_LOADS = 20
BOUNDS = {"concurrency": (1, 16384), "rate": (1 / 16, 65536), "users": (1, 131072)}
_MOST_STAGES_PER_LOAD = 100
_GROWTH = 4
_PRECISION = 1.06
_OUTWEIGHING_S = 120.0
WARNINGS = ("capacity_not_shown", "speed_changed", "search_bound", "search_unsettled", "search_invalid_above")


class Step(NamedTuple):
    load: StageLoad
    needed: int | None = None
    """How many more requests the SLO needs at a load that decides the search. It is None in a load's first stage."""
    held_s: float = 0.0
    """How long the stage must last to show that no queue grows."""


@dataclass(frozen=True)
class _Level:
    """One concurrency, rate or number of users, with the stages that ran at it."""

    value: float
    stages: list[Stage]
    pooled: Stage


def next_step(report: Report, run: RunConfig) -> Step | None:
    """The next stage to run, or None when the search is over."""
    levels, (least, most) = levels_of(report, run), bounds(run)
    if not levels:
        return Step(load_at(run, _start(run)))
    low, high = _bracket(levels, run)
    if _is_unsteady(levels):
        return None
    value = None
    if high and not low and high.value > least:
        value = high.value / _GROWTH
    elif low and not high and low.value < most:
        # Latency grows about as fast as the load at most, so a load near its limit is not far from the answer.
        value = low.value * min(max(1.3 / max(strain(low.pooled), 0.01), 2), _GROWTH)
    elif low and high and not _is_close(low, high, run):
        value = _between(low, high, levels, run)
    if value and len(levels) < MOST_LOADS:
        return Step(load_at(run, min(max(value, least), most)))
    for level in filter(None, (low, high)):
        if _needs_more(level, run):
            return deciding_step(level.pooled, level.stages, run)
    return _control_step(report, levels, low) if low else None


def deciding_step(judged: Stage, stages: list[Stage], run: RunConfig) -> Step:
    """The stage that gives a load what it lacks to be shown. `judged` pools its stages so far."""
    needed = most_needed(run.objectives)
    if holds(judged, stages, run):
        return Step(judged.load, max(needed - judged.requests.ok, 0), lacking_hold_s(stages))
    if len(stages) > 1 and all(holds(stage, [stage], run) for stage in stages[1:]):
        # Only the first stage missed, as when an engine compiles for a new batch size. More requests can outweigh it.
        affordable = _OUTWEIGHING_S * (judged.throughput.requests_per_s or 0)
        needed = max(needed, round(min(needed * stages[0].requests.ok / 2, affordable)))
    return Step(judged.load, max(needed - judged.requests.ok, 0))


def _comparable(levels: list[_Level]) -> list[_Level]:
    """The levels whose latency should be the same in every stage. Near the highest rate, it varies by chance."""
    top = max((level.value for level in levels if slo_verdict([level.pooled]) is not False), default=0)
    return [
        level for level in levels if level.stages[0].valid and (not level.pooled.load.rate or level.value <= top / 2)
    ]


def _changes(levels: list[_Level]) -> list[tuple[_Level, float]]:
    """The levels whose last stage was slower or faster than their first, with the ratio of the latencies."""
    found = [(level, slowdown(level.stages[0], level.stages[-1])) for level in _comparable(levels)]
    return [(level, ratio) for level, ratio in found if ratio]


def _is_unsteady(levels: list[_Level]) -> bool:
    """Whether two loads show the same change of speed. One alone may have met a hiccup."""
    slower = [ratio > 1 for _, ratio in _changes(levels)]
    return max(slower.count(True), slower.count(False)) > 1


def _control_step(report: Report, levels: list[_Level], low: _Level) -> Step | None:
    """Run the earliest load again. If a speed has changed, so do the next one and the would-be capacity."""
    last = {stage.load: index for index, stage in enumerate(report.stages)}
    early = _comparable(levels)[:2]
    if early and len(early[0].stages) == 1:
        return Step(early[0].pooled.load)
    if early and any(level is early[0] for level, _ in _changes(levels)):
        stale = (level.pooled.load for level in [*early[1:], low])
        return next((Step(load) for load in stale if last[load] < last[early[0].pooled.load]), None)
    return None


def lowest_miss(report: Report, run: RunConfig) -> StageLoad | None:
    high = _bracket(levels_of(report, run), run)[1]
    return high.pooled.load if high else None


def answer(report: Report, run: RunConfig) -> tuple[StageLoad | None, Notice | None]:
    """The capacity, or None if no load is shown to meet the SLO, and a warning if the answer is in doubt."""
    by, levels = run.load.search_by, levels_of(report, run)
    low, high = _bracket(levels, run)
    changes = " and ".join(f"{ratio:.2g} times as long at {by} {level.value:g}" for level, ratio in _changes(levels))
    changed = f"The server's speed changed during the search: later requests took {changes}."
    if _is_unsteady(levels):
        advice = "Look for other load on it or for throttling, raise --warmup if it was cold, and search again."
        return None, Notice("speed_changed", f"{changed} {advice}")
    if low is None:
        return None, None
    if not is_shown(low.pooled, low.stages, run):
        why = why_unproven([low.pooled]) or (
            f"No stage held it for {lacking_hold_s(low.stages):.0f} s, which it takes to see whether a queue grows."
        )
        return None, Notice("capacity_not_shown", f"The highest {by} that kept the limits is {low.value:g}. {why}")
    notice = None
    if high is None:
        advice = "the capacity may be higher" + ("; raise --requests" if bounds(run)[1] < BOUNDS[by][1] else "")
        message = f"The search went no further than {by} {low.value:g}, which met the SLO: {advice}."
        notice = Notice("search_bound", message)
    elif not _is_close(low, high, run):
        advice = "the results vary between stages; lengthen them with --duration"
        notice = Notice(
            "search_unsettled", f"The search ended between {by} {low.value:g} and {high.value:g}: {advice}."
        )
    elif not high.pooled.valid:
        advice = "its warnings say whether the server or the client reached its limit"
        notice = Notice(
            "search_invalid_above", f"The search ended on an invalid stage at {by} {high.value:g}; {advice}."
        )
    elif changes:
        notice = Notice("speed_changed", f"{changed} No other load showed that, so it may have been brief.")
    return low.pooled.load, notice


def levels_of(report: Report, run: RunConfig) -> list[_Level]:
    """The levels so far, in the order in which they were first tried."""
    judged = report.judged()
    return [
        _Level(getattr(load, run.load.search_by), stages, judged[load][-1]) for load, stages in report.by_load().items()
    ]


def _start(run: RunConfig) -> float:
    given: list[float | None] = getattr(run.load, run.load.search_by) or [None]
    return given[0] or 1


def bounds(run: RunConfig) -> tuple[float, float]:
    least, most = BOUNDS[run.load.search_by]
    if run.load.search_by != "rate" and method(run.load) == "burst" and run.load.stop_at == "first":
        most = min(most, run.load.requests or most)  # A stage cannot open more requests than it sends.
    return min(least, _start(run)), max(most, _start(run))


def load_at(run: RunConfig, value: float) -> StageLoad:
    if run.load.search_by == "concurrency":
        return StageLoad(round(value))
    cap = (run.load.concurrency or [None])[0]
    if run.load.search_by == "users":
        return StageLoad(cap, users=round(value))
    rate = value if value in bounds(run) or value == _start(run) else float(f"{value:.3g}")
    users = run.load.users[0] if run.load.users else None
    return StageLoad(cap, float(rate), users, True if run.workload.turns else UNSET)


def holds(judged: Stage, stages: list[Stage], run: RunConfig) -> bool:
    """Whether the measured values keep the limits, however few requests they rest on. `judged` pools the stages."""
    return judged.valid and slo_verdict([judged]) is not False


def is_shown(judged: Stage, stages: list[Stage], run: RunConfig) -> bool:
    """Whether a load is proven to hold: by enough requests and, at a rate, by one stage that was long enough."""
    return holds(judged, stages, run) and bool(slo_verdict([judged])) and not lacking_hold_s(stages)


def _bracket(levels: list[_Level], run: RunConfig) -> tuple[_Level | None, _Level | None]:
    """The two levels around the answer: the highest one below the first failure, and that failure."""
    ordered = sorted(levels, key=lambda level: level.value)
    failing = next((k for k, level in enumerate(ordered) if not holds(level.pooled, level.stages, run)), len(ordered))
    return ordered[failing - 1] if failing else None, ordered[failing] if failing < len(ordered) else None


def _is_close(low: _Level, high: _Level, run: RunConfig) -> bool:
    return high.value <= low.value * _PRECISION or (run.load.search_by != "rate" and high.value - low.value <= 1)


def strain(stage: Stage) -> float:
    """The largest measured value as a share of its limit."""
    return max((parse_objective(c.objective).strain(c.value) for c in stage.slo if c.value is not None), default=0.0)


def _between(low: _Level, high: _Level, levels: list[_Level], run: RunConfig) -> float:
    """The next load: where a line through two levels crosses the limit, or halfway if that has stopped helping."""
    below, above = strain(low.pooled), strain(high.pooled)
    one_sided = len({level.value <= low.value for level in levels[-2:]}) == 1
    share = log(below) / log(below / above) if 0 < below < 1 < above < 3 and not one_sided else 0.5
    ratio = high.value / low.value
    margin = min(_PRECISION - 0.015, sqrt(ratio))
    value: float = min(max(low.value * ratio**share, low.value * margin), high.value / margin)
    return min(max(value, low.value + 1), high.value - 1) if run.load.search_by != "rate" else value


def _needs_more(level: _Level, run: RunConfig) -> bool:
    count = len(level.stages)
    if count < max(2, run.load.repeats):
        return True
    if holds(level.pooled, level.stages, run):
        spent_s = sum(stage.duration_s or 0 for stage in level.stages)
        shown = is_shown(level.pooled, level.stages, run)
        in_reach = level.pooled.requests.ok * DECIDING_S >= most_needed(run.objectives) * spent_s
        return not shown and in_reach and spent_s < DECIDING_S and count < _MOST_STAGES_PER_LOAD
    # One bad stage must not cap the answer. It stays in the pooled figures, but more requests may outweigh it.
    return count < 4 and 2 * sum(holds(stage, [stage], run) for stage in level.stages) >= count
