"""After three times the load, the SLO holds again in a stated time, and the overload was queued or refused."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import ceil, sqrt

from msgspec import structs

from txi_backend.config.server import ServerConfig
from txi_backend.core.display import counted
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
from txi_backend.stressing.limits import Limit, limits_of
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual, most_open

TIMES = 3
SPIKE_S, RECOVERY_S, HOLD_S = 5.0, 30.0, 4.0
"""Each is longer for a server whose requests take long."""
QUEUE_LIMIT = "server.max_concurrent_requests"
_FEWEST = 8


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
    by_chance = usual.open + 4 * sqrt(usual.open) if usual.load.rate or usual.load.users else 0
    return with_room(max(usual.most_open, by_chance) / replicas)


def with_room(most_open: float) -> int:
    return ceil(1.25 * most_open + 2)


def _mending(rig: Rig, usual: Usual, sent: Sequence[Record]) -> tuple[str | None, dict[str, int]]:
    """The advice and the setting of a queue limit, if one would have kept any of the spike's requests out."""
    server, facts, replicas = rig.run.server, wire_facts(rig.target.engine), len(rig.server.replicas) or 1
    limit = queue_limit(usual, replicas)
    if most_open([record for record in sent if not is_refusal(record)]) <= limit * replicas:
        return None, {}
    purpose = "so that overload is refused and not queued; or add replicas."
    if not (facts.limits_queue or (isinstance(server, ServerConfig) and server.may_have_router)):
        return f"Admit at most {limit * replicas:,} requests at once in a gateway, {purpose}", {}
    limit *= max(record.inputs for record in usual.records) if facts.limits_queue else 1  # Engines count inputs.
    return f"Set {QUEUE_LIMIT} to {limit}, {purpose}", {QUEUE_LIMIT: limit}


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
    refused, (mend, settings) = sum(map(is_refusal, sent)), _mending(rig, usual, sent)
    opening = f"{span(spike_s)} at {TIMES} times {load_phrase(load)}"
    try:
        check_failures([record for record in sent if not is_refusal(record)], errors, f"In {opening}", mend or SEE_LOG)
    except Decided as decided:
        return decided.finding._replace(settings=settings)
    worst_s = max(map(latency_s, succeeded(sent)), default=0)
    count = f"{refused:,}" if refused else "none"
    told = f"In {opening}, requests took up to {span(worst_s)}, and {count} of {len(sent):,} were refused."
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
    if load.rate and mend:
        return Finding(False, evidence, mend, settings)
    return Finding(False, evidence, f"The spike left it slower than it was. {mend or SEE_LOG}", settings)
