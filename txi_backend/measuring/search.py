"""The capacity search, of a benchmark and of a tune: finds the highest load that meets the SLO.

Short stages bracket the answer and narrow the bracket. The loads on both sides of it then run again, until they
have enough requests for the SLO and a rate has been held for long enough. A load is judged by all of its stages
together. At the end an early load runs again, to see whether the server is still as fast as it was.
"""

from dataclasses import dataclass
from itertools import takewhile
from math import ceil, floor, inf, log, sqrt

from msgspec import UNSET

from txi_backend.config.run import RunConfig
from txi_backend.core.types import Notice
from txi_backend.measuring.checks.backlog import lacking_hold_s
from txi_backend.measuring.checks.sample_size import DEFAULT_S
from txi_backend.measuring.levels import (
    Bracket,
    Level,
    Score,
    bracket,
    comparable,
    holds,
    is_unsteady,
    levels_of,
    reaching_limit,
    speed_changes,
)
from txi_backend.measuring.load.stages import DECIDING_S, method, most_needed
from txi_backend.measuring.steps import Step
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, Stage
from txi_backend.measuring.wording import why_unproven

MOST_LOADS = 20
BOUNDS = {"concurrency": (1, 16384), "rate": (1 / 16, 65536), "users": (1, 131072)}
_MOST_STAGES_PER_LOAD = 100
_LEAST_GROWTH, _MOST_GROWTH = 1.15, 4
_LIGHT, _MOST_GROWTH_WHILE_LIGHT = 4, 8
"""Up to this many requests or users, a server is nearly idle, and the load may grow faster."""
_HURRIED_PRECISION = 1.15
_FLAT = 0.08
"""The slope of log(score) over log(load) below which more load only lengthens the queue."""
_OUTWEIGHING_S = 120.0
_AT_THE_LIMIT, _NEAR_MISS = 0.96, 1.03
"""Shares of the SLO's limit."""
_HOLD_MARGIN = 1.25


@dataclass(frozen=True)
class Search:
    """Chooses a search's stages. Without arguments, it is that of `txi bench --search`."""

    start: float | None = None
    """The first load, in place of the config's."""
    missed: float = 0
    """A load at which an earlier launch of this server missed the SLO, which is the next to try."""
    precision: float = 1.1
    """The search narrows the answer down to this factor."""
    score: Score | None = None
    """Look for the load with the best score, as a tune does, and not for the highest.

    The search then ends where more load gains nothing, repeats only the best load, and follows it with a burst, since a
    steady load never fills a whole step of the engine. Changes of speed are left to the tune's fresh launches.
    """
    to_beat: float = 0
    """The search is given up as soon as no load can reach this score."""
    allowance_s: float = inf
    """After measuring for this long, it settles for a rough answer."""

    def bracket(self, report: Report, run: RunConfig) -> Bracket:
        return self._bracket(levels_of(report, run, self.score))

    def next_step(self, report: Report, run: RunConfig, spent_s: float = 0, left_s: float = inf) -> Step | None:
        if not (levels := levels_of(report, run, self.score)):
            return Step(load_at(run, _within_bounds(self.start or _start(run), run)), brief=True)
        found = best, low, high = self._bracket(levels)
        if high and _blames_client(high) and _needs_more(high, run):  # A pause of this machine must not cap the answer.
            return Step(high.load, brief=True)
        if found.ceiling < self.to_beat or (not self.score and is_unsteady(levels)):
            return None
        value = self._next_value(levels, found, run, hurry=spent_s >= self.allowance_s)
        if value and len(levels) < MOST_LOADS:
            load = load_at(run, _within_bounds(value, run))
            if all(load != level.load for level in levels):
                # If this load holds, it is the answer, so it gets a deciding stage at once.
                closes = low and high and high.value <= value * self.precision and not (self.score or load.rate)
                return Step(load, most_needed(run.objectives)) if closes else Step(load, brief=True)
        if self.score:
            return self.proving_step(best, run, spent_s, left_s) if best else None
        for level in filter(None, (low, None if _is_foreseen(found, run) else high)):
            if _needs_more(level, run):
                return _deciding_step(level, run)
        return _control_step(report, levels, low) if low else None

    def proving_step(self, best: Level, run: RunConfig, spent_s: float, left_s: float) -> Step | None:
        """The stage that the best load still needs, if it may win and there is time."""
        may_win = best.score >= self.to_beat and _needs_more(best, run)
        return _affordable(best, run, self.allowance_s - spent_s, left_s) if may_win else None

    def conclude(self, report: Report, run: RunConfig) -> None:
        """Set the capacity, unless no load is shown to meet the SLO, and warn if the answer is in doubt."""
        levels = levels_of(report, run, self.score)
        found = best, low, high = self._bracket(levels)
        unsteady = not self.score and is_unsteady(levels)
        report.capacity = best.load if best and best.is_shown and not unsteady else None
        report.capacity_below = high.load if high and best is low else None
        if doubt := self._doubt(levels, found, run):
            report.warnings.append(doubt)

    def burst(self, report: Report, run: RunConfig) -> int:
        if not self.score:
            return 0
        best = self.bracket(report, run).best
        return max(best.peak_in_flight if best and best.score >= self.to_beat else 0, 1)

    def _bracket(self, levels: list[Level]) -> Bracket:
        return bracket(levels, alike=0.99 if self.score else 1)  # Of equal scores, the one with less queue.

    def _next_value(self, levels: list[Level], found: Bracket, run: RunConfig, *, hurry: bool) -> float | None:
        """The next load that widens or narrows the bracket, or None if it is narrow enough."""
        best, low, high = found
        whole = run.load.search_by != "rate"
        # Each step that ends on the same side as the one before lengthens the next.
        streak = len(list(takewhile(lambda level: level.holds == levels[-1].holds, reversed(levels))))
        if not (low and best):
            assert high
            least = _LEAST_GROWTH ** (2 ** (streak - 1))
            lower = high.value / min(max(high.slo_use / 0.9 if high.slo_use > 1 else 2, least), _MOST_GROWTH)
            return max(min(lower, high.value - 1), 1) if whole else lower
        below = [level for level in levels if level.value * 1.25 <= low.value]
        under = max(below, key=lambda level: level.value, default=None)
        if under and whole and _slope(under.score, low.score, under, low) < _FLAT:
            return None
        if not high:
            if self.missed > low.value:
                return self.missed
            is_light = whole and low.value <= _LIGHT and low.slo_use < 0.9
            aim = reaching_limit(under, low) if under else inf if is_light else low.value / max(low.slo_use, 0.01)
            most = _MOST_GROWTH_WHILE_LIGHT if is_light and under else _MOST_GROWTH
            near = sum(
                level.value > low.value / 1.5 for level in levels
            )  # A limit that keeps receding gets longer steps.
            growth = min(max(sqrt(self.precision) * aim / low.value, _LEAST_GROWTH ** max(near - 2, 1)), most)
            return float(max(low.value * growth, low.value + whole))
        precision = max(self.precision, _HURRIED_PRECISION * hurry)
        if _is_narrow(found, precision, run):
            return None
        # Aim just below the limit, so that one step of the search's precision then closes the bracket.
        middle, crossing = sqrt(low.value * high.value), max(found.crossing() or 0, high.without_queue or 0)
        is_near = 1 <= high.slo_use < _NEAR_MISS
        margin = min(precision ** (0.95 * (1 if is_near else 2 ** (streak - 1))), middle / low.value)
        lowest, highest = low.value * margin, high.value / margin
        if whole:
            lowest, highest = max(floor(lowest), low.value + 1), min(ceil(highest), high.value - 1)
        return float(min(max(crossing / sqrt(precision) if crossing > low.value else middle, lowest), highest))

    def _doubt(self, levels: list[Level], found: Bracket, run: RunConfig) -> Notice | None:
        by, (best, low, high) = run.load.search_by, found
        changes = [f"{ratio:.2g} times as long at {by} {level.value:g}" for level, ratio in speed_changes(levels)]
        changed = f"The server's speed changed during the search: later requests took {' and '.join(changes)}."
        if not self.score and is_unsteady(levels):
            advice = "Look for other load on it or for throttling, raise --warmup if it was cold, and search again."
            return Notice("speed_changed", f"{changed} {advice}")
        if best and not best.is_shown:
            why = why_unproven([best.pooled]) or (
                f"No stage held it for {lacking_hold_s(best.stages):.0f} s, "
                "which it takes to see whether a queue grows."
            )
            return Notice("capacity_not_shown", f"The highest {by} that kept the limits is {best.value:g}. {why}")
        if self.score or not low:  # A search for a score ends early on purpose.
            return None
        if not high:
            advice = "the capacity may be higher" + ("; raise --requests" if bounds(run)[1] < BOUNDS[by][1] else "")
            message = f"The search went no further than {by} {low.value:g}, which met the SLO: {advice}."
            return Notice("search_bound", message)
        if not _is_narrow(found, self.precision, run):
            advice = "the results vary between stages; lengthen them with --duration"
            return Notice(
                "search_unsettled", f"The search ended between {by} {low.value:g} and {high.value:g}: {advice}."
            )
        if not high.pooled.valid:
            advice = "its warnings say whether the server or the client reached its limit"
            return Notice(
                "search_invalid_above", f"The search ended on an invalid stage at {by} {high.value:g}; {advice}."
            )
        if changes:
            return Notice("speed_changed", f"{changed} No other load showed that, so it may have been brief.")
        return None


def _is_narrow(found: Bracket, precision: float, run: RunConfig) -> bool:
    best, low, high = found
    assert best and low and high
    return found.ceiling <= best.score * precision or (run.load.search_by != "rate" and high.value - low.value <= 1)


def _slope(before: float, after: float, lower: Level, upper: Level) -> float:
    return log(after / before) / log(upper.value / lower.value) if before > 0 and after > 0 else 1


def _blames_client(level: Level) -> bool:
    notices = (notice for stage in level.stages for notice in stage.warnings)
    return not level.pooled.valid and any(notice.code == "client_lag" for notice in notices)


def _is_foreseen(found: Bracket, run: RunConfig) -> bool:
    """Whether the miss needs no second stage, since it was narrow, and the load below it all but missed too."""
    _, low, high = found
    return bool(low and high and run.load.repeats == 1 and low.slo_use > _AT_THE_LIMIT and 1 <= high.slo_use < 1.1)


def _is_thorough(stage: Stage) -> bool:
    """Whether a stage measured as much as a deciding one does, so that its load needs no other."""
    seconds, latency_s = stage.duration_s or 0, stage.latency_ms.mean / 1000 if stage.latency_ms else inf
    return not stage.load.rate and seconds >= 2 * latency_s and (stage.requests.ok >= 100 or seconds >= DEFAULT_S)


def _needs_more(level: Level, run: RunConfig) -> bool:
    count = len(level.stages)
    is_clear = _is_thorough(level.stages[0]) and level.pooled.valid and level.slo_use < _NEAR_MISS
    if count < max(1 if is_clear else 2, run.load.repeats):
        return True
    if level.holds:
        if all(any(notice.code == "less_work" for notice in stage.warnings) for stage in level.stages):
            return False  # The server cuts its work short, so no number of requests could show the SLO.
        spent_s = sum(stage.duration_s or 0 for stage in level.stages)
        in_reach = level.pooled.requests.ok * DECIDING_S >= most_needed(run.objectives) * spent_s
        return not level.is_shown and in_reach and spent_s < DECIDING_S and count < _MOST_STAGES_PER_LOAD
    if 1 <= level.slo_use < _NEAR_MISS and level.pooled.requests.ok >= most_needed(run.objectives):
        return False  # It is at the limit, where more requests would only toss the coin again.
    # One bad stage must not cap the answer. It stays in the pooled figures, but more requests may outweigh it.
    return count < 4 and 2 * sum(map(holds, level.stages)) >= count


def _deciding_step(level: Level, run: RunConfig) -> Step:
    """The stage that gives a load what it lacks to be shown."""
    needed, stages, pooled = most_needed(run.objectives), level.stages, level.pooled
    if level.holds:
        return Step(level.load, max(needed - pooled.requests.ok, 0), lacking_hold_s(stages))
    if len(stages) == 1:  # A second miss settles it.
        return Step(level.load, brief=True)
    if all(map(holds, stages[1:])) and not 1 <= level.slo_use < 1.5:
        # Only the first stage missed, by far, as when an engine compiles for a new size. More requests outweigh it.
        affordable = _OUTWEIGHING_S * (pooled.throughput.requests_per_s or 0)
        needed = max(needed, round(min(needed * stages[0].requests.ok / 2, affordable)))
    return Step(level.load, max(needed - pooled.requests.ok, 0))


def _affordable(level: Level, run: RunConfig, allowed_s: float, left_s: float) -> Step | None:
    """The deciding step, as far as there is time. A rate is held even beyond the allowance, since it may not last."""
    step = _deciding_step(level, run)
    if step.held_s * _HOLD_MARGIN > left_s or (allowed_s <= 0 and not step.held_s):
        return None
    most = (level.pooled.throughput.requests_per_s or 0) * allowed_s if allowed_s < inf else inf
    return step._replace(needed=int(max(min(step.needed or 0, most), 0)))


def _control_step(report: Report, levels: list[Level], low: Level) -> Step | None:
    """Run the earliest load again. If a speed has changed, so do the next one and the would-be capacity."""
    last = {stage.load: index for index, stage in enumerate(report.stages)}
    early = comparable(levels)[:2]
    if early and len(early[0].stages) == 1:
        return Step(early[0].load, brief=True)
    if early and any(level is early[0] for level, _ in speed_changes(levels)):
        stale = (level.load for level in [*early[1:], low])
        return next((Step(load) for load in stale if last[load] < last[early[0].load]), None)
    return None


def _start(run: RunConfig) -> float:
    given: list[float | None] = getattr(run.load, run.load.search_by) or [None]
    return given[0] or 1


def bounds(run: RunConfig) -> tuple[float, float]:
    least, most = BOUNDS[run.load.search_by]
    if run.load.search_by != "rate" and method(run.load) == "burst" and run.load.stop_at == "first":
        most = min(most, run.load.requests or most)  # A stage cannot open more requests than it sends.
    return min(least, _start(run)), max(most, _start(run))


def _within_bounds(value: float, run: RunConfig) -> float:
    least, most = bounds(run)
    return min(max(value, least), most)


def load_at(run: RunConfig, value: float) -> StageLoad:
    """The load with this concurrency, rate or number of users, whichever the config searches by."""
    if run.load.search_by == "concurrency":
        return StageLoad(round(value))
    cap = (run.load.concurrency or [None])[0]
    if run.load.search_by == "users":
        return StageLoad(cap, users=round(value))
    rate = value if value in bounds(run) or value == _start(run) else float(f"{value:.3g}")
    users = run.load.users[0] if run.load.users else None
    return StageLoad(cap, float(rate), users, True if run.workload.turns else UNSET)
