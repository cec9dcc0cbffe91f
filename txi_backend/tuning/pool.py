"""The GPUs that a tune may use, and how many trials may share them at once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from txi_backend.config.server import ServerConfig
from txi_backend.core.display import counted
from txi_backend.core.types import Notice
from txi_backend.running.testbed import Testbed
from txi_backend.serving.devices.request import read_request
from txi_backend.serving.devices.selection import select
from txi_backend.serving.facts import Gpu, Inventory
from txi_backend.serving.plan.network import published
from txi_backend.serving.runtimes import traits_for
from txi_backend.tuning.space import Settings

NAMING_GPUS = ("gpus", "device_ids")
_GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_CORES_PER_TRIAL = 3
"""One each for the load, the server's HTTP front and its scheduler."""


@dataclass(frozen=True)
class Pool:
    """A pool without ids is not divided: each trial gets what the config says, as on a CPU."""

    ids: tuple[str, ...] = ()
    gpu: Gpu | None = None
    """One of them, if txi can see them. They are all of its kind."""
    asked: bool = False
    """Whether the user gave them, by count or by id."""
    named: bool = False
    """Whether the user gave their ids."""
    shared: frozenset[str] = frozenset()
    """Those that the user gave although something else was using them."""
    scheduled: bool = False
    """Whether a cluster hands them out, pod by pod."""
    warnings: tuple[Notice, ...] = ()
    port: int | None = None
    """The port that the user gave, which only one server at a time can have."""

    def placed(self, ids: Sequence[str]) -> Settings:
        """The setting that puts a trial on these GPUs."""
        if not self.ids:
            return {}
        return {"server.device_ids": ",".join(ids)} if self.gpu or self.named else {"server.gpus": len(ids)}

    def deployed(self, gpus: int, servers: int) -> Settings:
        """The setting that gives each of these servers that many GPUs, here or on another host."""
        if self.named and not self.scheduled and gpus * servers <= len(self.ids):
            return {"server.device_ids": ",".join(self.ids[: gpus * servers])}
        return {"server.gpus": gpus if self.scheduled else gpus * servers} if self.ids else {}

    def share_filled(self, gpus: int) -> float:
        """The share of the pool that servers of this size can fill."""
        return 1 - len(self.ids) % gpus / len(self.ids) if 0 < gpus <= len(self.ids) else 1.0

    def trials_at_once(self, parallel: int | None) -> tuple[int, str]:
        """How many trials may run side by side, and a sentence that says so."""
        count, cores = len(self.ids), _cores()
        if not count:
            reason = ", since they would share the same hardware" if (parallel or 1) > 1 else ""
            return 1, f"Trials run one at a time{reason}."
        if self.port and count > 1 and not self.scheduled:
            return 1, f"Trials run one at a time, since each would take port {self.port}. Drop it to run several."
        most = min(count if self.gpu or self.named or self.scheduled else 1, parallel or cores // _CORES_PER_TRIAL)
        which = f" ({', '.join(self.ids)})" if self.gpu else ""
        pace = f"up to {most} trials at once" if most > 1 else "one trial at a time"
        if not parallel and cores // _CORES_PER_TRIAL < count > 1:
            pace += f", since each needs {_CORES_PER_TRIAL} cores and this machine has {cores} (--parallel sets more)"
        return max(most, 1), f"It uses {counted(count, 'GPU')}{which}, and runs {pace}."

    def usable(self, config: ServerConfig, testbed: Testbed) -> list[str]:
        """The ids that nothing else is using now. A driver may take a moment to free a removed server's memory."""
        if not self.gpu:
            return list(self.ids)
        free = {gpu.number for gpu in testbed.idle_gpus(config)} | self.shared
        return [each for each in self.ids if each in free]


def pool_for(config: ServerConfig, testbed: Testbed) -> Pool:
    """The GPUs of `gpus` or `device_ids`, or else the idle ones that are like the one that a benchmark would take."""
    request, runtime = read_request(config), traits_for(config)
    ask = request.gpus or request.device_ids
    if request.cpu or request.render_nodes or runtime.submits:  # A batch job makes its own pool, on its node.
        return Pool()
    if any(entry.partition("=")[0] in _GPU_MASKS for entry in config.environment):
        return Pool()  # It would put every trial on the same GPUs, whichever the trial was given.
    named, port = bool(ask and ask.ids), published(config)[1]
    if not (runtime.sees_gpus and (present := tuple(testbed.gpus(config)))):
        ids = (ask.ids or tuple(map(str, range(ask.count or 0)))) if ask else ()
        return Pool(ids, asked=bool(ids), named=named, scheduled=runtime.scheduled, port=port)
    idle = testbed.idle_gpus(config)
    busy = frozenset(gpu.key for gpu in present) - {gpu.key for gpu in idle}
    if not (chosen := select(config, Inventory(present), busy).gpus):
        return Pool()
    first = chosen[0]
    offered = chosen if ask else idle
    gpus = [gpu for gpu in offered if (gpu.name, gpu.memory_bytes) == (first.name, first.memory_bytes)]
    warnings = []
    if ask and (others := [gpu.number for gpu in offered if gpu not in gpus]):
        message = f"The tune leaves out GPU {', '.join(others)}: trials can be compared only on GPUs of one kind."
        warnings.append(Notice("gpu_unused", message))
    shared = frozenset(gpu.number for gpu in gpus if gpu.key in busy)
    return Pool(tuple(gpu.number for gpu in gpus), first, bool(ask), named, shared, warnings=tuple(warnings), port=port)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
