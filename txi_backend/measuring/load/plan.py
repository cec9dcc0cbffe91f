"""What one process does in one stage, as plain data. No clock and no socket, so a slow server cannot stretch it."""

import random
from collections.abc import Iterator
from itertools import accumulate, count, islice

from msgspec import Struct
from msgspec.structs import replace

ENDLESS = 2**62


class Plan(Struct, frozen=True, kw_only=True):
    """Sends `at_least` requests, then more until `until_s` has passed or `at_most` have gone."""

    url: str
    stage: int
    slots: int
    """The most requests open at once. Without a rate or a replay, that many are kept open."""
    at_least: int
    at_most: int
    until_s: float
    timeout_s: float
    connections: int
    """Opened before the clock starts."""
    ahead: int
    """Requests built before the clock starts."""
    rate: float | None = None
    burstiness: float | None = 1.0
    """The gamma shape of the gaps between arrivals: 1 is Poisson, and None is a constant gap."""
    replay: float | None = None
    seed: int = 0
    worker: int = 0
    workers: int = 1
    records_path: str | None = None
    outputs_path: str | None = None
    secrets: list[str] = []

    @property
    def paced(self) -> bool:
        return bool(self.rate or self.replay)


def arrivals(plan: Plan) -> Iterator[float]:
    """Seconds at which this worker's requests are due. Workers take turns, so together they keep the one schedule."""
    rate, shape = plan.rate or 1.0, plan.burstiness
    times: Iterator[float]
    if shape is None:
        times = (k / rate for k in count())
    else:
        rng = random.Random(plan.seed)
        times = accumulate((rng.gammavariate(shape, 1 / (shape * rate)) for _ in count()), initial=0.0)
    return islice(times, plan.worker, None, plan.workers)


def split(plan: Plan, workers: int) -> list[Plan]:
    """A plan for each worker; fewer than asked where some would have nothing to do."""
    workers = min(workers, plan.slots, plan.at_most)
    slots = [len(range(k, plan.slots, workers)) for k in range(workers)]

    def share(total: int, k: int) -> int:
        if plan.paced:
            return len(range(k, total, workers))
        # In step with the slots, or the worker with fewer would finish last, at a lower concurrency.
        return total * sum(slots[: k + 1]) // plan.slots - total * sum(slots[:k]) // plan.slots

    return [
        replace(
            plan,
            worker=k,
            workers=workers,
            slots=slots[k],
            at_least=share(plan.at_least, k),
            at_most=share(plan.at_most, k),
            connections=share(plan.connections, k),
            ahead=share(plan.ahead, k),
        )
        for k in range(workers)
    ]
