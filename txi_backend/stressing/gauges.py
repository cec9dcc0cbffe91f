"""What an engine's metrics say of its work at one moment, over all replicas."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from txi_backend.core.concurrency import map_in_threads
from txi_backend.measuring.sampling import engine_probe
from txi_backend.running.ready_server import ReadyServer


class Gauges(NamedTuple):
    """Each is None unless every replica states it."""

    held: float | None = None
    """How many requests it runs and queues."""
    work: float | None = None
    """A counter that rises while it computes."""
    cache: float | None = None
    """The share of its KV cache that is in use."""


def engine_requests(reading: dict[str, float | None]) -> float | None:
    """How many requests an engine says that it runs and queues."""
    counts = [count for name in ("batch_size", "queue_size") if (count := reading.get(name)) is not None]
    return sum(counts) if counts else None


def gauge_reader(server: ReadyServer) -> Callable[[], Gauges]:
    urls = [member.url for member in server.replicas] or [server.target.url]
    engines = [engine_probe(replace(server.target, url=url), dict(server.target.headers)) for url in urls]

    def read() -> Gauges:
        readings = map_in_threads(lambda probe: probe(), engines, len(engines))
        rows = [(engine_requests(each), each.get("work"), each.get("kv_cache_use")) for each in readings]
        held, work, cache = (None if None in column else sum(column) for column in zip(*rows, strict=True))
        return Gauges(held, work, cache and cache / len(engines))

    return read
