"""The CPU's cores, and how replicas that run on the CPU share them out."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from txi_backend.serving.devices import sysfs
from txi_backend.serving.facts import Core

THREAD_COUNTS = ("OMP_NUM_THREADS", "LLAMA_ARG_THREADS")
"""Without these, PyTorch and llama.cpp may start a thread for every core of the machine, wherever they are confined."""


def usable_cores(root: Path = Path("/")) -> tuple[Core, ...]:
    """The cores that this thread may use, socket by socket. It is empty on a system that does not say."""
    cores = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        socket, siblings = sysfs.number(folder / "physical_package_id"), sysfs.text(folder / "thread_siblings_list")
        cores[socket or 0, siblings or str(cpu)].append(cpu)
    return tuple(tuple(cpus) for _, cpus in sorted(cores.items(), key=lambda item: (item[0][0], item[1])))


@contextmanager
def confined_to(cpus: Sequence[int]) -> Iterator[None]:
    """Keep this thread on these CPUs for the block, so that a process that it starts inherits them."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
