"""Steers one trial's stages by `capacity.py`, and reads the trial's figures from its report."""

import time
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import parse_objective
from txi_backend.core.concurrency import deferred
from txi_backend.measuring import search
from txi_backend.measuring.checks.backlog import lacking_hold_s
from txi_backend.measuring.checks.validity import CUT_SHORT
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.store.results import Report, Stage
from txi_backend.measuring.store.tune_result import Goal, TuneTrial
from txi_backend.running.trial import Trial
from txi_backend.tuning.capacity import Aim, LoadLevel, bracket, next_load, note_levels

_MOST_STAGES_PER_LOAD, _MOST_COUNTED_STAGES = 5, 100
"""With --requests, a stage cannot grow to what the SLO needs, so it takes more of them."""
_HOLD_MARGIN = 1.25


def throughput_of(stage: Stage) -> float:
    return stage.throughput.output_tokens_per_s or stage.throughput.inputs_per_s or stage.throughput.requests_per_s or 0


def score_of(stage: Stage, goal: Goal, gpus: int) -> float:
    """The figure that a tune raises. It is 0 where it could not be measured."""
    if goal == "throughput":
        return throughput_of(stage) / max(gpus, 1)
    spent = stage.resources.cost_per_million_tokens if goal == "cost" else stage.resources.joules_per_token
    return 1 / spent if spent else 0


class Guide:
    """The trial may measure for `allowance_s` before it settles for a rough answer, and is cut off at `ends_at`."""

    def __init__(self, trial: Trial, goal: Goal, gpus: int, aim: Aim, allowance_s: float, ends_at: float) -> None:
        self._trial, self._goal, self._gpus, self._allowance_s, self._ends_at = trial, goal, gpus, allowance_s, ends_at
        least, most = search.bounds(trial.run)
        self._aim = replace(aim, least=least, most=most, closed=trial.run.load.search_by != "rate")
        self._stages: dict[float, Stage] = {}
        self.burst_error: str | None = None

    def steps(self, run: RunConfig, driver: Driver) -> Iterator[search.Step]:
        """The stages to run. A set-up that may win then gets a burst, since a steady load never fills a whole step."""
        until, doubted = time.monotonic() + self._allowance_s, set[float]()
        while True:
            levels, left_s = self.levels(), until - time.monotonic()
            failure = bracket(levels).high
            if failure and failure.load not in doubted and _blames_client(self._stages[failure.load]):
                doubted.add(failure.load)  # One pause of this machine must not cap the answer.
                yield search.Step(search.load_at(run, failure.load))
                continue
            value = next_load(levels, self._aim, hurry=left_s <= 0) or self._unheld_rate(levels)
            if value is None:
                break
            if not (earlier := self._stages.get(value)):
                yield search.Step(search.load_at(run, value))
                continue
            step = search.deciding_step(earlier, self._at(earlier), run)
            if step.held_s * _HOLD_MARGIN > self._ends_at - time.monotonic():
                break
            affordable = int((earlier.throughput.requests_per_s or 0) * left_s)
            yield step._replace(needed=max(min(step.needed or 0, affordable), 0))
        best = bracket(self.levels()).best
        if best and best.score >= self._aim.to_beat and (count := self._in_flight(best.load)) > 1:
            with deferred(driver.stop):
                self.burst_error = driver.try_requests(count, at_once=True)

    def _unheld_rate(self, levels: list[LoadLevel]) -> float | None:
        """The best rate, if it may win and was never held for long. Even a hurry holds it, since it may not last."""
        best = bracket(levels).best
        unheld = best and not best.firm and lacking_hold_s(self._at(self._stages[best.load]))
        return best.load if best and unheld and best.score >= self._aim.to_beat else None

    def _at(self, judged: Stage) -> list[Stage]:
        return _whole(self._trial.report).by_load()[judged.load]

    def levels(self) -> list[LoadLevel]:
        """What the stages so far show at each load, without a stage that was cut short."""
        run, levels = self._trial.run, []
        for level in search.levels_of(_whole(self._trial.report), run):
            sound = level.pooled.valid or not any(map(_blames_client, level.stages))
            stage = self._stages[level.value] = level.pooled if sound else level.stages[-1]
            repeated = len(level.stages) >= max(2, run.load.repeats)
            most = _MOST_COUNTED_STAGES if run.load.requests else _MOST_STAGES_PER_LOAD
            firm = repeated and (search.is_shown(stage, level.stages, run) or len(level.stages) >= most)
            score, holds = score_of(stage, self._goal, self._gpus), search.holds(stage, level.stages, run)
            levels.append(LoadLevel(level.value, score, holds, search.strain(stage), firm, stage.valid))
        return levels

    def read(self, into: TuneTrial) -> Stage | None:
        """Fill in the trial's figures. Returns the stage that its capacity rests on, or else the nearest miss."""
        levels = self.levels()
        found = bracket(levels)
        best, low, high = (level and self._stages[level.load] for level in found)
        note_levels(into, levels, self._aim.to_beat)
        into.context_tokens = self._trial.report.server.context_tokens
        if high:
            checks = ((parse_objective(check.objective), check.value or 0) for check in high.slo)
            into.strained = max(checks, key=lambda pair: pair[0].strain(pair[1]))[0].metric
        into.limited_by = next((stage.limited_by for stage in (high, low, best) if stage and stage.limited_by), None)
        if best and found.best:
            into.capacity, into.throughput = best.load, throughput_of(best)
            into.shown = search.is_shown(best, self._at(best), self._trial.run)
            into.missed_at = high.load if high and best is low else None
            inputs = (best.throughput.inputs_per_s or 0) / (best.throughput.requests_per_s or 1)
            into.in_flight = self._in_flight(found.best.load) * max(round(inputs), 1)
        return best or high

    def _in_flight(self, value: float) -> int:
        load = self._stages[value].load
        return max(stage.client.peak_in_flight or 0 for stage in self._trial.report.stages if stage.load == load)


def _blames_client(stage: Stage) -> bool:
    return not stage.valid and any(notice.code == "client_lag" for notice in stage.warnings)


def _whole(report: Report) -> Report:
    cut = [stage for stage in report.stages if any(notice.code == CUT_SHORT.code for notice in stage.warnings)]
    stages = [stage for stage in report.stages if stage not in cut]
    pooled = [stage for stage in report.pooled if all(stage.load != other.load for other in cut)]
    return msgspec.structs.replace(report, stages=stages, pooled=pooled)
