"""Finds out whether the requests of a stage were spread evenly over a fleet's replicas."""

from collections.abc import Iterator
from math import inf, sqrt

from txi_backend.core.types import Notice
from txi_backend.measuring.store.results import Stage

_MOST_SHARE, _LEAST_SHARE = 1.5, 0.5


def imbalance(stage: Stage) -> str | None:
    """A sentence if some replica got far more or far fewer requests than its share, beyond what chance explains."""
    counts = [replica.requests for replica in stage.replicas if replica.requests is not None]
    # A light load cannot keep every replica busy, and needs no balance.
    if len(counts) < max(len(stage.replicas), 2) or (stage.load.most_open or inf) < 2 * len(counts):
        return None
    share = sum(counts) / len(counts)
    chance = 3 * sqrt(share)
    if max(counts) <= max(_MOST_SHARE * share, share + chance) and min(counts) >= min(
        _LEAST_SHARE * share, share - chance
    ):
        return None
    return (
        f"Of {sum(counts):,} requests to {len(counts)} replicas, replica {counts.index(max(counts)) + 1} got "
        f"{max(counts):,}, and replica {counts.index(min(counts)) + 1} only {min(counts):,}."
    )


def uneven_replicas(stage: Stage) -> Iterator[Notice]:
    if evidence := imbalance(stage):
        advice = "See in the log whether one of them is slow, or try --routing least-busy."
        yield Notice("uneven_replicas", f"{evidence} {advice}")
