"""Reads a set-up's figures from the report of its trial."""

from math import inf

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import parse_objective
from txi_backend.measuring.compare.ranking import throughput_of
from txi_backend.measuring.search import Search
from txi_backend.measuring.store.results import Report, Stage
from txi_backend.measuring.store.tune_result import TuneTrial


def note_findings(into: TuneTrial, search: Search, report: Report, run: RunConfig) -> Stage | None:
    """Fill in the trial's figures. Returns the stage that its capacity rests on, or else the nearest miss."""
    found = best, low, high = search.bracket(report, run)
    into.context_tokens = report.server.context_tokens
    into.ceiling, into.dropped = found.ceiling if found.ceiling < inf else None, found.ceiling < search.to_beat
    into.limited_by = next(
        (each.pooled.limited_by for each in (high, low, best) if each and each.pooled.limited_by), None
    )
    if high:
        checks = ((parse_objective(check.objective), check.value or 0) for check in high.pooled.slo)
        into.slo_use = high.slo_use
        into.tightest_metric = max(checks, key=lambda pair: pair[0].share_used(pair[1]))[0].metric
    if not best:
        return high.pooled if high else None
    into.score, into.capacity, into.throughput = best.score, best.load, throughput_of(best.pooled)
    into.shown, into.missed_at = best.is_shown, high.load if high and best is low else None
    inputs = (best.pooled.throughput.inputs_per_s or 0) / (best.pooled.throughput.requests_per_s or 1)
    into.in_flight = best.peak_in_flight * max(round(inputs), 1)
    return best.pooled
