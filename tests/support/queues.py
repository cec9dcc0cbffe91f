"""Records of textbook queues in simulated time. Each server takes due times, and gives first-token and end times."""

import heapq
from itertools import accumulate

from txi_backend.measuring.store.records import Record

TOKENS = 32


def arrivals(rng, rate, count, shape=1.0):
    """`shape` is 1 for Poisson, less for bursty, and None for constant gaps."""
    gaps = (rng.gammavariate(shape, 1 / (shape * rate)) if shape else 1 / rate for _ in range(count - 1))
    return list(accumulate(gaps, initial=0.0))


def in_turn(dues, services_s, slots=1):
    """A server with so many slots, which queues the other requests."""
    free = [0.0] * slots
    for due, service_s in zip(dues, services_s, strict=True):
        start = max(heapq.heappop(free), due)
        heapq.heappush(free, start + service_s)
        yield start + service_s / TOKENS, start + service_s


def all_at_once(dues, alone_s, most_per_s):
    """A server that takes every request, and whose steps get longer with each that is open."""
    times, running, now, coming = [[0, 0] for _ in dues], {}, 0.0, 0
    while running or coming < len(dues):
        now = now if running else max(now, dues[coming])
        while coming < len(dues) and dues[coming] <= now:
            running[coming], coming = 0, coming + 1
        now += (alone_s + len(running) / most_per_s) / TOKENS
        for k in list(running):
            running[k] += 1
            times[k][running[k] > 1] = now
            if running[k] == TOKENS:
                del running[k]
    return times


def records_of(dues, times, streamed=True):
    return [
        Record(0, k, due, due, first if streamed else None, done if streamed else None, done, 8, TOKENS, None, None)
        for k, (due, (first, done)) in enumerate(zip(dues, times, strict=True))
    ]
