"""Reads the engine's metrics and this machine while a stage runs. Each probe has a thread, so none delays another."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from txi_backend.core.concurrency import map_in_threads
from txi_backend.core.http import NoAnswer, get, request_headers
from txi_backend.core.types import Target
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import grouped
from txi_backend.protocols import prometheus
from txi_backend.protocols.servers import wire_facts

Probes = Mapping[str, Callable[[], Any]]
"""Functions that take a reading, keyed by the field of `Sample` that each one fills."""

_LAST_SAMPLE_WAIT_S = 1.0
Reading = dict[str, float | None]
_NOT_ENGINE = ("routed", "requests", "cpu_percent", "memory_bytes")
_COMBINED: dict[str, Callable[[list[float]], float]] = {
    "kv_cache_use": max,
    "process_start_s": max,
    "accepted_length": fmean,
}


@contextmanager
def sampling(
    probes: Probes, stage: int, interval_s: float = 0.5, zero_s: Callable[[], float] = lambda: 0.0
) -> Iterator[list[Sample]]:
    """Take samples while the block runs. The list is filled when the block ends, however it ends.

    `zero_s` then gives the monotonic time from which samples count their seconds, or 0 for the block's start.
    Entering the block does not wait. Leaving it waits at most a second, and not at all for a probe that was slow.
    """
    samples: list[Sample] = []
    start_s, stop = time.monotonic(), threading.Event()
    readings: list[tuple[float, float, str, Any]] = []  # Each has a tick, a monotonic time, a field and a value.
    slow: dict[str, bool] = {}

    def read(field: str, tick: float) -> None:
        began_s = time.monotonic()
        with suppress(Exception):  # A failed reading must not end the run.
            if value := probes[field]():
                readings.append((tick, began_s, field, value))
        slow[field] = time.monotonic() - began_s > _LAST_SAMPLE_WAIT_S * 0.8

    def follow(field: str) -> None:
        """Call a probe at the start, at every tick at which it is not still busy, and once more when stopped."""
        tick = 0
        while True:
            read(field, tick)
            tick = max(tick + 1, math.ceil((time.monotonic() - start_s) / interval_s))
            if stop.wait(start_s + tick * interval_s - time.monotonic()):
                return read(field, math.inf)

    threads = {f: threading.Thread(target=follow, args=[f], name=f"txi-sample-{f}", daemon=True) for f in probes}
    try:
        for thread in threads.values():
            thread.start()
        yield samples
    finally:
        stop.set()
        deadline = time.monotonic() + _LAST_SAMPLE_WAIT_S
        for field, thread in threads.items():
            if thread.is_alive() and not slow.get(field):
                thread.join(max(deadline - time.monotonic(), 0))
        for _, group in itertools.groupby(sorted(readings, key=lambda row: row[:2]), key=lambda row: row[0]):
            _, times_s, fields, values = zip(*group, strict=True)
            time_s = round(times_s[0] - (zero_s() or start_s), 4)
            samples.append(sample := Sample(stage, time_s, **dict(zip(fields, values, strict=True))))
            if sample.replicas:
                sample.engine = _total(sample.replicas)


def _total(replicas: Sequence[Reading]) -> Reading:
    """A fleet's engines as one. It is empty if some replica did not answer, since its counters would seem to fall."""
    engines = [{key: v for key, v in each.items() if key not in _NOT_ENGINE and v is not None} for each in replicas]
    values = grouped(pair for engine in engines for pair in engine.items()) if all(engines) else {}
    return {key: _COMBINED.get(key, sum)(column) for key, column in values.items()}


def replicas_probe(
    engines: Sequence[Callable[[], Reading]],
    processes: Sequence[Callable[[], Reading]],
    routed: Callable[[], Sequence[int] | None],
) -> Callable[[], list[Reading]]:
    """A probe that reads `Sample.replicas`, from each replica's probes and the router's counts."""

    def probe() -> list[Reading]:
        counts: Sequence[int | None] = routed() or [None] * len(engines)
        pairs = list(zip(engines, processes, strict=True))
        readings = map_in_threads(lambda pair: pair[0]() | pair[1](), pairs, len(pairs))
        return [reading | {"routed": count} for reading, count in zip(readings, counts, strict=True)]

    return probe


def engine_probe(
    target: Target, headers: Mapping[str, str] | None = None, timeout_s: float = 2.0, *, count_requests: bool = False
) -> Callable[[], Reading]:
    """A probe that reads `Sample.engine` from the server's Prometheus page."""
    url = target.url + wire_facts(target.engine).metrics_path + target.query
    sent = request_headers(target.api_key, headers or {})
    offered = one_process = True
    before: tuple[float, float] | None = None

    def probe() -> Reading:
        nonlocal offered, one_process, before
        status, page = 0, b""
        if offered:
            with suppress(NoAnswer):
                status, page = get(url, sent, timeout_s, prometheus.PAGE_BYTES)
        if status in (401, 403, 404, 405, 429, 501):
            offered = False  # Asking again would only add to the server's load and log, or use up the load's quota.
        if status != 200:
            return prometheus.figures({})
        series = prometheus.read_series(page)
        reading = {**prometheus.figures(series), **prometheus.context(series)}
        if count_requests:
            reading["requests"] = prometheus.requests_served(series)
        # TEI has no gauge for its batch size, so this is the mean of the batches since the last reading.
        inputs, batches = prometheus.tei_batches(page, series)
        if before and inputs < before[0]:  # Replicas answer in turn, or the server has restarted.
            one_process = False
        if before and one_process and batches > before[1] and reading["batch_size"] is None:
            reading["batch_size"] = (inputs - before[0]) / (batches - before[1])
        before = inputs, batches
        return reading

    return probe


def host_probe() -> Callable[[], Reading]:
    """A probe that reads `Sample.host`. CPU use is since the previous reading, which psutil tracks only per thread."""
    import psutil

    def cpu_seconds() -> tuple[float, float]:
        times = psutil.cpu_times()._asdict()
        idle = times["idle"] + times.get("iowait", 0)
        return sum(value for name, value in times.items() if not name.startswith("guest")), idle

    def client_seconds() -> dict[int, float]:
        used = {os.getpid(): time.process_time()}
        for pid in _load_workers():
            with suppress(psutil.Error):
                used[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        return used

    before, client_before, cores = None, client_seconds(), psutil.cpu_count() or 1
    sees_workers = Path("/proc/thread-self/children").exists()
    with suppress(OSError):
        before = cpu_seconds()

    def probe() -> Reading:
        nonlocal before, client_before
        now, client_now, memory = cpu_seconds(), client_seconds(), psutil.virtual_memory()
        total, idle = (now[0] - before[0], now[1] - before[1]) if before else (0, 0)
        client = sum(seconds - client_before.get(pid, 0) for pid, seconds in client_now.items())
        before, client_before = now, client_now
        # The kernel counts in hundredths of a second, so a shorter span says nothing.
        percent = min(max(100 * (1 - idle / total), 0), 100) if total >= 0.05 else None
        return {
            "cpu_percent": percent,
            "memory_bytes": memory.total - memory.available,
            "cores": cores,
            "client_cpu_percent": None if percent is None or not sees_workers else 100 * cores * client / total,
        }

    return probe


def _load_workers() -> list[int]:
    """The children of this process that send load. A server that runs as a process is a child too, and is left out."""
    workers = []
    for children in Path("/proc/self/task").glob("*/children"):  # psutil would read every process of the machine.
        with suppress(OSError):
            for pid in children.read_text().split():
                if b"\0txi_backend.measuring.load." in Path(f"/proc/{pid}/cmdline").read_bytes():
                    workers.append(int(pid))
    return workers
