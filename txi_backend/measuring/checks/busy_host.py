"""Warns where other processes took the CPU that the server needed."""

from collections.abc import Sequence
from statistics import fmean

from txi_backend.core.types import Notice
from txi_backend.measuring.store.records import Sample

_BUSY_PERCENT = 85
"""Below this use of all cores, there was CPU time to spare, whoever used the rest."""
_OTHERS_SHARE = 0.25
"""The share of all cores that other processes must use. The kernel's networking and Docker's proxy use less."""
_FEWEST_SAMPLES = 3


def busy_host(samples: Sequence[Sample]) -> Notice | None:
    """A warning if the CPU was nearly full, with much of it used by others, for a third of a stage's samples.

    A sample without the server's own CPU use proves nothing, since a server given by URL may run on this machine.
    """
    known, crowded = 0, []
    for sample in samples:
        busy, cores, client = (sample.host.get(key) for key in ("cpu_percent", "cores", "client_cpu_percent"))
        server = sample.server.get("cpu_percent")
        if busy is None or cores is None or client is None or server is None:
            continue
        known += 1
        others = (busy * cores - client - server) / 100
        if busy >= _BUSY_PERCENT and others >= _OTHERS_SHARE * cores:
            crowded.append((others, server / 100, cores))
    if len(crowded) < max(_FEWEST_SAMPLES, known / 3):
        return None
    others, server, cores = map(fmean, zip(*crowded, strict=True))
    message = (
        f"This machine's CPU was nearly full for {len(crowded) / known:.0%} of the stage: other processes used "
        f"{others:.1f} of its {cores:.0f} cores, and the server used {server:.1f}. The server may be faster than "
        "these figures show. Measure again when the machine is quiet."
    )
    return Notice("busy_host", message)
