"""A stage as plain data, its arrival times, and each worker's share. None of it depends on the server's speed."""

import random
from collections.abc import Collection, Iterator
from enum import IntEnum
from itertools import accumulate, count, islice, zip_longest

from msgspec import Struct
from msgspec.structs import replace

ENDLESS = 2**62


class Phase(IntEnum):
    """The parts of a stage, in order. A burst stage goes straight from measuring to draining."""

    OPENING = 0
    """The load comes up, and nothing is measured yet."""
    MEASURING = 1
    CLOSING = 2
    """The load stays on until every measured request has ended."""
    DRAINING = 3
    """Nothing more is sent, and what is open may finish."""
    STOPPED = 4
    """What is open is cancelled."""


class Progress(Struct):
    """Running totals of a stage, of one worker or of all."""

    ready_for: Phase = Phase.OPENING
    """The phase that may begin, as far as these workers are concerned."""
    done: int = 0
    failed: int = 0
    latency_us: int = 0
    """The summed latency of the requests that succeeded."""
    measured: int = 0
    """Measured requests that were sent."""
    judged: int = 0
    """Measured requests that succeeded, and so were compared with the stage's limits."""
    chunks: int = 0
    """Chunks after each stream's first."""
    open: int = 0
    late: int = 0
    """At a rate, how many requests are open, and how many of them are already sure to take twice a limit."""
    over: list[int] = []


def total_progress(parts: Collection[Progress]) -> Progress:
    sums = {name: sum(getattr(part, name) for part in parts) for name in Progress.__struct_fields__[1:-1]}
    over = [sum(counts) for counts in zip_longest(*(part.over for part in parts), fillvalue=0)]
    return Progress(min((part.ready_for for part in parts), default=Phase.OPENING), over=over, **sums)


class StageSpec(Struct, frozen=True, kw_only=True):
    """What a stage, or one worker's share of it, sends.

    It measures `at_least` requests, and then more until `until_s` has passed or `at_most` have been sent.
    """

    url: str
    stage: int
    slots: int
    """The most requests open at once. Without a rate or a replay, that many are kept open."""
    at_least: int
    at_most: int
    until_s: float
    timeout_s: float
    connections: int
    """How many connections are opened before the clock starts."""
    ahead: int
    """How many requests are built before the clock starts."""
    steady: bool = False
    """Whether requests that are not measured open and close the stage, so that the measured ones meet its full load."""
    fresh_only: bool = False
    """Whether measuring ends where a dataset would start over, because the opening has used some of its rows."""
    drains: bool = True
    """If false, the requests that only closed a steady stage are cancelled as soon as the measured ones have ended."""
    ramp_s: float = 0.0
    """The longest that a steady stage takes to bring up its slots."""
    limits: list[tuple[str, float]] = []
    """Metrics with their limits in milliseconds. `Progress.over` counts the measured requests that exceed each."""
    rate: float | None = None
    burstiness: float | None = 1.0
    """The gamma shape of the gaps between arrivals: 1 is Poisson, and None is a constant gap."""
    replay: float | None = None
    users: int = 0
    """How many conversations are alive; with a rate or a replay, the most that may be. 0 without conversations."""
    latency_s: float = 0.0
    """How long a request is expected to take."""
    rest_s: float = 0.0
    """Without a rate, how long a slot or a user waits after a failure, which comes back sooner than a reply would."""
    staggered: bool = False
    """Whether a burst of conversations spreads its first turns over their think time."""
    seed: int = 0
    worker: int = 0
    workers: int = 1
    records_path: str | None = None
    outputs_path: str | None = None

    @property
    def most_sent(self) -> int:
        return ENDLESS if self.steady else self.at_most

    @property
    def paced(self) -> bool:
        return bool(self.rate or self.replay)

    def round_size(self, workers: int) -> int:
        """How many requests are dealt to the workers, in turn, before the dealing starts again at the first worker.

        At a fixed concurrency it is one per slot. Otherwise a worker with fewer slots would finish last, and alone.
        """
        return workers if self.paced else self.slots


def arrivals(spec: StageSpec) -> Iterator[float]:
    """Seconds at which this worker's requests are due. Workers take turns on one shared schedule."""
    rate, shape = spec.rate or 1.0, spec.burstiness
    times: Iterator[float]
    if shape is None:
        times = (k / rate for k in count())
    else:
        rng = random.Random(spec.seed)
        times = accumulate((rng.gammavariate(shape, 1 / (shape * rate)) for _ in count()), initial=0.0)
    return islice(times, spec.worker, None, spec.workers)


def split(spec: StageSpec, workers: int) -> list[StageSpec]:
    """Each worker's share of a stage. Workers that would have nothing to do get none."""
    workers = min(workers, spec.slots, spec.at_most)
    size = spec.round_size(workers)

    def share(total: int, k: int) -> int:
        rounds, rest = divmod(total, size)
        return rounds * len(range(k, size, workers)) + len(range(k, rest, workers))

    return [
        replace(
            spec,
            worker=k,
            workers=workers,
            slots=share(spec.slots, k),
            users=share(spec.users, k),
            at_least=share(spec.at_least, k),
            at_most=share(spec.at_most, k),
            connections=share(spec.connections, k),
            ahead=share(spec.ahead, k),
        )
        for k in range(workers)
    ]
