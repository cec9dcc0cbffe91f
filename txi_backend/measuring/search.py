"""Finds the highest load that meets the SLO: bracket it, bisect the bracket, then run the answer again."""

from collections.abc import Callable
from typing import Literal

from txi_backend.config.values import Notice
from txi_backend.measuring.records import StageLoad
from txi_backend.measuring.results import Stage

MAX_STAGES = 24
BOUNDS = {"concurrency": (1, 16384), "rate": (1 / 16, 65536)}
_GROWTH = 4
_PRECISION = 1.06
_SHORTFALL = 0.05


def search(
    by: Literal["concurrency", "rate"],
    start: StageLoad | None,
    run: Callable[[StageLoad], Stage],
    warn: Callable[[Notice], None] = lambda notice: None,
) -> StageLoad | None:
    """The capacity, or None if no load meets the SLO. `warn` hears when the answer is only a lower bound."""
    cap = start.concurrency if start else None

    def as_load(level: float) -> StageLoad:
        return StageLoad(cap, float(level)) if by == "rate" else StageLoad(int(level))

    first = (start and getattr(start, by)) or 1
    bounds = min(BOUNDS[by][0], first), max(BOUNDS[by][1], first)
    outcomes: dict[float, list[bool]] = {}
    stages: list[Stage] = []
    level: float | None = first
    while level is not None and len(stages) < MAX_STAGES:
        stage = run(as_load(level))
        stages.append(stage)
        passed = stage.valid and all(check.met for check in stage.slo) and (by != "rate" or _keeps_up(stage, stages))
        if passed and by == "concurrency" and 0 < (sent := stage.requests.ok + stage.requests.failed) < level:
            # So few requests cannot have been this many at once.
            level, bounds = sent, (bounds[0], sent)
        outcomes.setdefault(level, []).append(passed)
        level = _next_level(outcomes, bounds, by == "concurrency", hurry=len(stages) >= MAX_STAGES - 3)

    low, high = _bracket(outcomes)
    if low is None:
        return None
    if high is None:
        advice = "the capacity may be higher" + ("; raise --requests" if bounds[1] < BOUNDS[by][1] else "")
        warn(Notice("search_bound", f"The search went no further than {by} {low:g}, which met the SLO: {advice}."))
    elif level is not None or not _close(low, high, by == "concurrency"):
        advice = "the results vary between stages; lengthen them with --duration"
        warn(Notice("search_unsettled", f"The search ended between {by} {low:g} and {high:g}: {advice}."))
    elif not any(stage.valid for stage in stages if stage.load == as_load(high)):
        advice = "its warnings say whether the server or the client gave out"
        warn(Notice("search_invalid_above", f"The search ended on an invalid stage at {by} {high:g}; {advice}."))
    return as_load(low)


def _bracket(outcomes: dict[float, list[bool]]) -> tuple[float | None, float | None]:
    """The lowest level that fails, and the highest below it that passes. A level passes if most of its runs did."""
    high = min((level for level, runs in outcomes.items() if 2 * sum(runs) <= len(runs)), default=None)
    return max((level for level in outcomes if high is None or level < high), default=None), high


def _close(low: float, high: float, whole: bool) -> bool:
    return high <= low * _PRECISION or (whole and high - low <= 1)


def _next_level(
    outcomes: dict[float, list[bool]], bounds: tuple[float, float], whole: bool, hurry: bool
) -> float | None:
    """None when the search is over. In a hurry, the stages left go to confirming what is known."""

    def rounded(level: float) -> float:
        return min(max(round(level) if whole else float(f"{level:.3g}"), bounds[0]), bounds[1])

    for level, runs in outcomes.items():
        if 2 * sum(runs) == len(runs):
            return level
    low, high = _bracket(outcomes)
    if low is None:
        lowest = min(outcomes)
        if lowest > bounds[0]:
            return rounded(lowest / _GROWTH)
        return lowest if len(outcomes[lowest]) < 2 else None
    if not hurry and high is None and low < bounds[1]:
        return rounded(low * _GROWTH)
    if not hurry and high is not None and not _close(low, high, whole):
        return rounded((low * high) ** 0.5)
    if len(outcomes[low]) < 2:
        return low
    # One hiccup must not cap the answer: a failure that no failure just above it bears out is run again.
    if high and len(outcomes[high]) < 2 and not any(high < level <= high * _PRECISION for level in outcomes):
        return high
    return None


def _keeps_up(stage: Stage, stages: list[Stage]) -> bool:
    """False when replies came slower than the rate, and took longer than at a lower rate as a backlog would make them.

    Either sign alone misleads: random arrivals can fall short of their rate, and batching slows replies.
    """
    rate, duration_s = stage.load.rate, stage.duration_s
    if not (rate and duration_s and stage.latency_ms):
        return False
    answered = stage.requests.ok + stage.requests.failed
    lighter = [other.latency_ms for other in stages if other.latency_ms and (other.load.rate or 0) < rate]
    if not lighter:
        # Only a shortfall beyond chance can tell. A wrong no is undone once a lighter stage has run.
        expected = rate * (duration_s - stage.latency_ms.p50 / 1000)
        return answered >= expected - max(_SHORTFALL * expected, 2 * answered**0.5)
    # The last replies arrive after the last request, however idle the server.
    expected = rate * (duration_s - min(latency.p90 for latency in lighter) / 1000)
    # A backlog that grows steadily ends at twice its mean.
    mean_ms = (stage.latency_from_due_ms or stage.latency_ms).mean
    backlog_s = 2 * (mean_ms - min(latency.mean for latency in lighter)) / 1000
    return answered >= (1 - _SHORTFALL) * expected or backlog_s <= _SHORTFALL * duration_s
