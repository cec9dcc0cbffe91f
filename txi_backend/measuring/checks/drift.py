"""Finds out whether a server's speed changed between two stages at one load."""

from math import log, sqrt

from txi_backend.measuring.checks.validity import JITTER_MS
from txi_backend.measuring.store.results import Stage

_FACTOR = 1.5
_P90_SIGMAS = 1.28


def slowdown(before: Stage, after: Stage) -> float | None:
    """How many times as long a request took in the later stage, or None if it took about as long."""
    first, second = before.latency_ms, after.latency_ms
    if not (first and second and first.p50 and second.p50 and before.valid and after.valid):
        return None
    if not (before.representative and after.representative) or abs(second.p50 - first.p50) < JITTER_MS:
        return None
    ratio = second.p50 / first.p50
    # A short stage may have drawn longer or shorter requests.
    lengths = [
        (b / after.requests.ok) / (a / before.requests.ok)
        for a, b in ((before.tokens.input, after.tokens.input), (before.tokens.output, after.tokens.output))
        if a and b
    ]
    explained = max([1.0, *lengths]) if ratio > 1 else min([1.0, *lengths])
    spread = max(log(stats.p90 / stats.p50) for stats in (first, second)) / _P90_SIGMAS
    chance = 3 * spread * sqrt(1 / before.requests.ok + 1 / after.requests.ok)
    return ratio if abs(log(ratio)) - abs(log(explained)) >= max(log(_FACTOR), chance) else None
