"""Computes a stage's figures from the tally of its records. An undefined figure is None, never 0."""

from typing import Any

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import VALID_SHARE, Objective
from txi_backend.core.metrics import METRICS
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import (
    Requests,
    SloCheck,
    Stage,
    Throughput,
    Tokens,
)


def stage_figures(
    load: StageLoad, tally: Tally, duration_s: float | None, throughput: Throughput, config: RunConfig
) -> Stage:
    objectives, pace = config.objectives, throughput.requests_per_s
    statistics: dict[str, Any] = {METRICS[name].field: values.stats() for name, values in tally.metrics.items()}
    statistics |= {METRICS[name].due_field: values.stats() for name, values in tally.from_due.items()}
    requests = Requests(tally.ok, tally.errors.total(), tally.cancelled, tally.unmeasured)
    stage = Stage(
        load=load,
        duration_s=duration_s,
        requests=requests,
        errors=dict(tally.errors.most_common()),
        tokens=Tokens(**tally.tokens),
        throughput=throughput,
        send_lag_ms=tally.send_lag.stats(),
        slo=[_check(objective, tally, requests) for objective in objectives],
        goodput_per_s=pace * tally.good / tally.ok if objectives and pace is not None and tally.ok else None,
        replies=tally.checks.figures(),
        **statistics,
    )
    if tally.turns:
        tally.turns.fill(stage)
    elif stage.tokens.cached is not None and stage.tokens.input:
        stage.cache.hit_share = min(stage.tokens.cached / stage.tokens.input, 1.0)
    return stage


def _check(objective: Objective, tally: Tally, requests: Requests) -> SloCheck:
    """Check one objective. It is not met if its metric was not measured, or if too few requests show that it holds."""
    if objective.metric == VALID_SHARE:
        value, count = tally.checks.least_share(), requests.ok
    elif objective.statistic is None:
        value, count = tally.error_rate, requests.ended
    else:
        values = {**tally.metrics, **tally.from_due}[objective.metric]
        value, count = values.statistic(objective.statistic), min(len(values), tally.ok)
    if value is None or not objective.allows(value):
        return SloCheck(objective.text, value, False)
    needed = objective.requests_needed
    return SloCheck(objective.text, value, count >= needed, None if count >= needed else needed)
