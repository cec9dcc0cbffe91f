"""How much the engine's counters grew during a stage. Readings of different processes are never subtracted.

Behind a load balancer each reading may come from another replica, and a server that restarts counts from 0 again.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import grouped

_COUNTERS = (
    "prefix_cache_hits",
    "prefix_cache_lookups",
    "preemptions",
    "work",
    "speculation_steps",
    "accepted_tokens",
    "requests",
)
_OF_INPUT_TOKENS = ("prefix_cache_hits", "prefix_cache_lookups")


def growth(samples: Sequence[Sample], most_tokens: float = float("inf")) -> Counter[str]:
    """The growth of each counter that was read twice from one process, summed over the processes.

    Readings that state the same start time, or none, are one process's unless a counter falls between them, or grows
    by more than `most_tokens`, the most input that the run can have sent. Then none of them is used.
    """
    read = [sample for sample in samples if any(value is not None for value in sample.engine.values())]
    total: Counter[str] = Counter()
    for readings in grouped(((s.stage, s.engine.get("process_start_s")), s.engine) for s in read).values():
        # An engine lists a counter only after its first use, so one that is absent from a reading is 0.
        counts = {
            key: [reading.get(key) or 0 for reading in readings]
            for key in _COUNTERS
            if readings[1:] and any(reading.get(key) is not None for reading in readings)
        }
        grown = {key: values[-1] - values[0] for key, values in counts.items()}
        fell = any(after < before for values in counts.values() for before, after in pairwise(values))
        if not fell and all(grown.get(key, 0) <= most_tokens for key in _OF_INPUT_TOKENS):
            total.update(grown)
    return total
