"""After three times the load, the SLO holds again in a stated time, and the overload was queued or refused."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil, sqrt
from statistics import fmean

from msgspec import structs

from txi_backend.config.slo import Objective
from txi_backend.core.display import counted
from txi_backend.core.metrics import PER_REQUEST
from txi_backend.measuring.store.records import CONTEXT_FULL, Record
from txi_backend.measuring.wording import load_phrase
from txi_backend.protocols.servers import wire_facts
from txi_backend.stressing.findings import (
    SEE_LOG,
    Decided,
    Finding,
    allowed_errors,
    check_failures,
    is_refusal,
    latency_s,
    span,
    succeeded,
)
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual

TIMES = 3
SPIKE_S, RECOVERY_S, HOLD_S = 5.0, 30.0, 4.0
"""Each is longer for a server whose requests take long."""
QUEUE_LIMIT = "server.max_concurrent_requests"
_FEWEST = 8


@dataclass(frozen=True)
class Limit:
    """An objective, as the share of requests that may exceed a value. For a limit on the mean, the share is None."""

    metric: str
    value_ms: float
    share: float | None

    def excess(self, record: Record) -> float:
        """How much of a request is over the limit, from 0 to 1. For a mean, its value as a share of the limit."""
        if self.metric == "itl":
            values = [gap / 1000 for gap in record.gaps_us] or [0]
        else:
            values = [PER_REQUEST[self.metric](record, record.due_s) or 0]
        return fmean(values) / self.value_ms if self.share is None else fmean(v > self.value_ms for v in values)

    def allows(self, excess: float, count: int) -> bool:
        """A short window may have as many more requests over the limit as chance would often give it."""
        if self.share is None:
            return excess <= count
        return excess <= count * self.share + sqrt(count * self.share * (1 - self.share)) + 0.5 * bool(self.share)


def limits_of(objectives: Sequence[Objective], before: Sequence[Record]) -> tuple[list[Limit], bool]:
    """The limits that must hold again, and whether they did hold `before`.

    A load at the server's capacity is over a limit as often as it is under it, so a near miss before the spike is
    allowed after it too. Without an SLO, latency must come back to twice what it was.
    """
    limits, held = [], True
    for each in (objective for objective in objectives if objective.statistic):
        name = str(each.statistic)
        share = None if name == "mean" else 0.0 if name == "max" else 1 - float(name[1:]) / 100
        limit = Limit(each.metric, each.limit, share)
        seen = fmean(map(limit.excess, before)) if before else 0
        if seen > (1.2 if share is None else share + 0.15):
            held = False
        elif share is None:
            limit = replace(limit, value_ms=each.limit * max(seen, 1))
        else:
            limit = replace(limit, share=max(share, seen))
        limits.append(limit)
    if limits or not before:
        return limits, held
    latencies = sorted(map(latency_s, before))
    return [Limit("latency", 2000 * latencies[len(latencies) * 9 // 10] + 50, 0.1)], held


def recovered_at(
    records: Sequence[Record], limits: Sequence[Limit], errors: float, since_s: float, until_s: float, hold_s: float
) -> float | None:
    """When the first request was due from which the limits held for `hold_s`, among those due between two times."""
    due = sorted((r for r in records if since_s <= r.due_s <= until_s and r.error != CONTEXT_FULL), key=_due_s)
    times = [record.due_s for record in due]
    failures = [0, *accumulate(bool(record.error) for record in due)]
    sums = [[0.0, *accumulate(0 if r.error else limit.excess(r) for r in due)] for limit in limits]
    for first, record in enumerate(due):
        end = max(bisect_left(times, record.due_s + hold_s), first + _FEWEST)
        if end > len(due) or record.due_s + hold_s > until_s:
            return None
        if record.error or failures[end] - failures[first] > errors * (end - first):
            continue
        pairs = list(zip(limits, sums, strict=True))
        begins_well = all(
            total[first + 1] - total[first] <= (1 if each.share is None else 0.5) for each, total in pairs
        )
        if begins_well and all(each.allows(total[end] - total[first], end - first) for each, total in pairs):
            return record.due_s
    return None


def all_ended_until(records: Sequence[Record]) -> float:
    """The time up to which every request that was due has ended. Their ids count up as they are sent."""
    until_s = 0.0
    for place, record in enumerate(sorted(records, key=lambda record: record.id)):
        if record.id != place:
            break
        until_s = record.due_s
    return until_s


def _due_s(record: Record) -> float:
    return record.due_s


def queue_limit(usual: Usual, replicas: int) -> int:
    """A limit for each replica that the usual load does not reach, so that what was measured still holds."""
    most = max(usual.most_open, usual.open + 4 * sqrt(usual.open)) / replicas
    inputs = max(record.inputs for record in usual.records)
    return ceil(1.25 * most + 2) * inputs


def play(rig: Rig, usual: Usual) -> Finding:
    load, run, latency = usual.load, rig.run, usual.latency_s
    more = {name: value * (TIMES - 1) for name in ("concurrency", "rate", "users") if (value := getattr(load, name))}
    spike_s, recovery_s = max(SPIKE_S, 2 * latency), max(RECOVERY_S, 4 * latency)
    if load.rate:  # New requests keep coming, so a queue shrinks only by what the server has to spare.
        recovery_s = max(recovery_s, min(10 * latency, 3 * RECOVERY_S))
    hold_s, errors = max(HOLD_S, latency), allowed_errors(run)
    limits, held_before = limits_of(run.objectives, usual.records)
    goal = "the SLO" if any(objective.statistic for objective in run.objectives) else "twice the usual latency"
    # A request that is still open after this long is over any limit that the usual ones keep.
    settling_s = 1.5 * max(map(latency_s, usual.records)) + 0.5

    rig.show("A spike")
    start_more, base = rig.second_driver(), rig.start(load)
    rig.wait(max(latency, 1))
    extra = start_more(structs.replace(load, **more))
    began_s = rig.now()
    rig.patience_s *= 2
    rig.wait(spike_s)
    extra.stop_sending()
    ended_s = rig.now()

    def back_at(until_s: float) -> float | None:
        at_s = recovered_at(base.records, limits, errors, ended_s, until_s, hold_s)
        return at_s if at_s is not None and at_s - ended_s <= max(recovery_s, 2 / usual.per_s) else None

    rig.patience_s /= 2
    longest_s = recovery_s + max(hold_s, 1.5 * _FEWEST / usual.per_s) + settling_s
    rig.wait(longest_s, lambda: base.is_over or back_at(all_ended_until(base.records)) is not None, every_s=0.5)
    watched_s = max(rig.now() - settling_s, all_ended_until(base.records))
    if back_at(watched_s) is None:
        rig.hang_up(base)
        rig.hang_up(extra)
    for flow in (base, extra):
        flow.stop_sending()
    for flow in (base, extra):
        rig.finish(flow, "After the spike", usual.token_s)

    sent = [*extra.records, *(record for record in base.records if record.done_s >= began_s and record.due_s < ended_s)]
    refused, limit = sum(map(is_refusal, sent)), queue_limit(usual, len(rig.server.replicas) or 1)
    settings = {QUEUE_LIMIT: limit} if wire_facts(rig.target.engine).limits_queue and not refused else {}
    mend = f"Set {QUEUE_LIMIT} to {limit}" if settings else f"Admit at most {limit} requests at once in a gateway"
    mend += ", so that overload is refused and not queued; or add replicas."
    opening = f"{span(spike_s)} at {TIMES} times {load_phrase(load)}"
    try:
        check_failures([record for record in sent if not is_refusal(record)], errors, f"In {opening}", mend)
    except Decided as decided:
        return decided.finding._replace(settings=settings)
    worst_s = max(map(latency_s, succeeded(sent)), default=0)
    told = f"In {opening}, requests took up to {span(worst_s)}, and {refused or 'none'} of {len(sent):,} were refused."
    if (at_s := back_at(watched_s)) is not None:
        back = f"It was back within {goal} after {span(at_s - ended_s)}"
        asked, _ = limits_of(run.objectives, ())
        near = " It narrowly missed the SLO before the spike too, and may by as much after it."
        return Finding(True, f"{told} {back}, of {span(recovery_s)} allowed.{near * bool(asked and asked != limits)}")
    after = [record for record in base.records if record.due_s >= ended_s]
    if len(after) < _FEWEST and not any(record.error for record in after) and load.rate:
        return Finding(None, f"{told} Only {counted(len(after), 'request')} followed it.", "Give it a higher load.")
    if not held_before:
        return Finding(False, f"It misses the SLO at {load_phrase(load)}, with a spike or without.", "Lower the load.")
    evidence = f"{told} It was still not back within {goal} after {span(recovery_s)}."
    if load.rate and not refused:
        return Finding(False, evidence, mend, settings)
    return Finding(False, evidence, f"The spike left it slower than it was. {mend if settings else SEE_LOG}", settings)
