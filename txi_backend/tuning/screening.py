"""Chooses a trial's stages, and reads its figures from them.

A screening ends as soon as it shows about where the capacity is. Only a finalist's search goes on to find it exactly.
"""

from dataclasses import dataclass
from math import inf, sqrt

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import parse_objective
from txi_backend.measuring.compare.ranking import throughput_of
from txi_backend.measuring.levels import Bracket, Level, levels_of
from txi_backend.measuring.search import Search, bounds, load_at
from txi_backend.measuring.steps import Step
from txi_backend.measuring.store.results import Report, Stage, requests_per_s
from txi_backend.measuring.store.tune_result import TuneTrial

SCREENING_PRECISION, FINALIST_PRECISION, FULL_PRECISION = 1.15, 1.1, 1.05
_NEAR = 0.88
"""A load that uses this share of the SLO is near enough to the capacity to estimate it."""
_ELASTICITY = 0.7
"""Near the capacity, a latency that is 1% longer buys about this many percent of throughput."""
_FINE_LOAD = 10
"""Below this many requests or users, one more or less is too large a step to estimate across."""
_FAR = 3
"""At this many times a load that held, a server may do less than at its capacity."""
_LIGHT_RATE = 1 / 16


@dataclass(frozen=True)
class Screening:
    """The `Loads` of a tune's trial."""

    search: Search
    full: bool = False
    """Whether it finds the whole capacity."""
    proves: bool = False
    """Whether a set-up that may win goes on until its load is shown to meet the SLO."""
    begins_light: bool = False
    """Whether it first measures the lightest load, to show how the set-up's speed changes with the load."""
    reserve_s: float = 0
    """The time to leave for checking the answers."""

    def next_step(self, report: Report, run: RunConfig, spent_s: float = 0, left_s: float = inf) -> Step | None:
        step, count = self._wanted(report, run, spent_s, left_s), len(report.stages)
        # Another stage takes about as long as the others did. One that is cut off would show nothing.
        return None if count and spent_s / count + self.reserve_s > left_s else step

    def conclude(self, report: Report, run: RunConfig) -> None:
        self.search.conclude(report, run)

    def burst(self, report: Report, run: RunConfig) -> int:
        return self.search.burst(report, run)

    def _wanted(self, report: Report, run: RunConfig, spent_s: float, left_s: float) -> Step | None:
        search, found = self.search, self.search.bracket(report, run)
        start = min(search.start or 1, bounds(run)[1])
        light = max(start * _LIGHT_RATE, bounds(run)[0]) if run.load.search_by == "rate" else 1
        if self.begins_light and start >= 2 * light and len(report.stages) < 2 and not found.high:
            return Step(load_at(run, start if report.stages else light), brief=True)
        if self.full:
            return search.next_step(report, run, spent_s, left_s)
        if not _is_near(found, run):
            step = search.next_step(report, run, spent_s, left_s)
            if not step or step.needed is None:
                return step
        best = found.best
        if not best or best.is_shown or best.score < search.to_beat:
            return None
        step = search.proving_step(best, run, spent_s, left_s)
        return step if step and (self.proves or step.held_s) else None  # A rate that was not held may not last.


def _is_near(found: Bracket, run: RunConfig) -> bool:
    """Whether a load nearly reached the limit, or a higher one that missed it gave hardly more."""
    best, low, high = found
    if not (low and best is low and _is_fine(low, run)):
        return False
    if high and high.pooled.valid and high.value <= _FAR * low.value:
        return low.slo_use >= _NEAR or low.score <= high.score <= SCREENING_PRECISION * low.score
    return low.slo_use >= _NEAR


def _is_fine(level: Level, run: RunConfig) -> bool:
    return run.load.search_by == "rate" or level.value >= _FINE_LOAD


def estimate_of(found: Bracket, run: RunConfig) -> float | None:
    """The likely score at the SLO's limit, from the loads that were measured near it."""
    best, low, high = found
    if not (best and low):
        lighter = high and high.pooled.valid and high.value > bounds(run)[0]
        return high.score / min(max(high.slo_use, 1.03), 2) ** _ELASTICITY if high and lighter else None
    if best is not low or (high and not _is_fine(low, run) and high.value - low.value <= 1):
        return best.score
    if found.crossing() is not None and (between := found.estimate()):
        return between[1]
    if low.slo_use >= _NEAR and _is_fine(low, run):
        return float(min(low.score / low.slo_use**_ELASTICITY, found.ceiling))
    most = min(found.ceiling, SCREENING_PRECISION * best.score, max(high.score, best.score)) if high else best.score
    return sqrt(best.score * most)


def note_findings(into: TuneTrial, search: Search, report: Report, run: RunConfig) -> Stage | None:
    """Fill in the trial's figures. Returns the stage that its capacity rests on, or else the nearest miss."""
    found = best, low, high = search.bracket(report, run)
    into.context_tokens, into.estimate = report.server.context_tokens, estimate_of(found, run) or None
    into.ceiling = found.ceiling if found.ceiling < inf else None
    into.dropped = min(found.ceiling, into.estimate or inf) < search.to_beat
    causes = (level.pooled.limited_by for level in (high, low, best) if level)
    into.limited_by = next(filter(None, causes), None)
    levels = [level for level in levels_of(report, run) if level.pooled.valid]
    into.ms_per_token = sorted((level.value, ms) for level in levels if (ms := _ms_per_token(level.pooled)))
    paces = [each for level in levels if (each := _s_per_input_token(level.pooled))]
    into.longest_prompt_s = min(paces) * into.context_tokens if paces and into.context_tokens else None
    if high:
        checks = ((parse_objective(check.objective), check.value or 0) for check in high.pooled.slo)
        into.slo_use = high.slo_use
        into.tightest_metric = max(checks, key=lambda pair: pair[0].share_used(pair[1]))[0].metric
    if shown := best or high:
        into.accepted_length = shown.pooled.figure("speculation.accepted_length")
    if not best:
        return high.pooled if high else None
    into.score, into.capacity, into.throughput = best.score, best.load, throughput_of(best.pooled)
    into.shown, into.missed_at = best.is_shown, high.load if high and best is low else None
    into.requests_per_s = requests_per_s(best.pooled)
    inputs = (best.pooled.throughput.inputs_per_s or 0) / (best.pooled.throughput.requests_per_s or 1)
    into.in_flight = best.peak_in_flight * max(round(inputs), 1)
    return best.pooled


def _s_per_input_token(stage: Stage) -> float | None:
    wait, tokens = stage.ttft_ms or stage.latency_ms, stage.tokens.input
    return wait.p50 / 1000 * stage.requests.ok / tokens if wait and tokens else None


def _ms_per_token(stage: Stage) -> float | None:
    tokens = stage.tokens.output
    return stage.latency_ms.mean * stage.requests.ok / tokens if stage.latency_ms and tokens else None
