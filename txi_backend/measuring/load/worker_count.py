"""How many processes send a stage's load if the user does not say: as many as it needs, and the machine can spare."""

import os
import resource
from contextlib import suppress
from math import ceil, inf
from pathlib import Path
from typing import NamedTuple

from txi_backend.config.run import DEFAULT_TURNS, LoadConfig, WorkloadConfig
from txi_backend.config.spreads import Spread, parse_lengths, parse_think_time
from txi_backend.measuring.load.schedule import Progress
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.workloads.survey import Survey

_REQUEST_S, _CHUNK_S = 300e-6, 10e-6
"""The client's CPU time for one request, and for each chunk of its stream, on a slow core."""
_AIM = 0.5
"""The share of its core that a worker should use. Much above it, tokens wait to be read."""
BUSY = 0.75
_PEAK = 3
"""How many times its mean rate a trace is taken to reach."""
_FEWEST_SLOTS = 8
"""Per worker. Fewer requests hardly wait for each other, however busy they keep it."""
_MOST_WORKERS = 32
_WORKER_BYTES = 400_000_000


class Pace(NamedTuple):
    """What a request is like. Until one has been seen, it is taken for a stream of 100 tokens per second."""

    latency_s: float = 2.5
    chunks: float = 250

    def after(self, progress: Progress) -> "Pace":
        """The pace that a stage or a warm-up showed, if any of its requests succeeded."""
        succeeded = progress.done - progress.failed
        return (
            Pace(max(progress.latency_us / succeeded / 1e6, 1e-4), progress.chunks / succeeded) if succeeded else self
        )


def needed_workers(
    stage: StageLoad, load: LoadConfig, config: WorkloadConfig, trace: Survey | None, pace: Pace, too_few: int = 0
) -> int:
    """The workers for a stage. `too_few` is a number of workers that were `BUSY` in the stage before."""
    think_s, turns = mean_of(parse_think_time(config.think_time or 0)), mean_turns(config)
    rate = stage.rate or inf
    if load.replay and trace and trace.end_s > trace.start_s:
        rate = _PEAK * load.replay * trace.summary.requests / (trace.end_s - trace.start_s)
    slots = min(stage.concurrency or inf, stage.users or inf, (not load.duration and load.requests) or inf, 1e6)
    per_s = min(rate * turns, slots / pace.latency_s, (stage.users or inf) / (pace.latency_s + think_s))
    needed = max(ceil(per_s * (_REQUEST_S + pace.chunks * _CHUNK_S) / _AIM), 2 * too_few)
    return max(min(needed, int(slots / _FEWEST_SLOTS)), 1)


def mean_turns(config: WorkloadConfig) -> float:
    """The turns of an average conversation. A file's are not known yet, and are taken to be the default."""
    return mean_of(parse_lengths(DEFAULT_TURNS if config.turns == "all" else config.turns or 1))


def mean_of(values: Spread[int] | Spread[float]) -> float:
    return values.mean or (values.low + values.high) / 2


def spare_workers() -> int:
    """Half of the cores that this process may use, since the server may need the others, as far as memory allows."""
    import psutil

    cores = min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _quota("cpu.max")
    )
    memory = min(psutil.virtual_memory().available, _quota("memory.max"))
    return max(int(min(cores / 2, memory / 2 / _WORKER_BYTES, _MOST_WORKERS)), 1)


def memory_limit(processes: int) -> float:
    """The most bytes that so many processes could have here, if nothing else ran."""
    each = resource.getrlimit(resource.RLIMIT_AS)[0]
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(whole, _quota("memory.max"), inf if each == resource.RLIM_INFINITY else each * processes)


def _quota(name: str, root: Path = Path("/")) -> float:
    """The tightest limit on this process's control group and those above it: cores for `cpu.max`, or else bytes."""
    limits = [inf]
    with suppress(OSError):
        group = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # It holds "max" if there is no limit.
                amount, *period = map(int, (root / "sys/fs/cgroup" / folder / name).read_text().split())
                limits.append(amount / period[0] if period else amount)
    return min(limits)
