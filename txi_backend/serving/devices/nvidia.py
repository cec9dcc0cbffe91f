"""Finds NVIDIA GPUs through NVML. Any single query may be unsupported (MIG, WSL, unified memory) and give None."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from txi_backend.serving.devices import sysfs
from txi_backend.serving.facts import Gpu, Inventory

PCI_VENDOR = "0x10de"


def ask(function: str, *args: object) -> Any:
    """Call an NVML function. Return None if it fails, or if this version of the binding lacks it."""
    import pynvml

    try:
        return getattr(pynvml, function)(*args) if hasattr(pynvml, function) else None
    except pynvml.NVMLError:
        return None


def used_bytes(handle: object, *, with_reserved: bool) -> int | None:
    """The GPU's memory in use. `with_reserved` adds what the driver keeps for itself, which no server can have."""
    import pynvml

    # Version 2 of the query leaves out the reserve. Drivers before 510 have only version 1.
    memory = None if with_reserved else ask("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    memory = memory or ask("nvmlDeviceGetMemoryInfo", handle)
    # On a GH200 or GB200 the GPU's memory is a NUMA node, which the system also uses as a cache that it gives back.
    is_numa_node = ask("nvmlDeviceGetNumaNodeId", handle) not in (None, -1)
    if is_numa_node or not memory:
        held = [process.usedGpuMemory for process in ask("nvmlDeviceGetComputeRunningProcesses", handle) or ()]
        if None not in held and (held or memory):
            return int(sum(held))
    return memory.used if memory else None


@contextmanager
def session() -> Iterator[int]:
    """Keep NVML open for the block. Yield the error code of its initialization, which is 0 on success."""
    import pynvml

    try:
        pynvml.nvmlInit()
        code = 0
    except pynvml.NVMLError as error:
        code = error.value
    try:
        yield code
    finally:
        if not code:
            ask("nvmlShutdown")


def discover(root: Path) -> Inventory:
    """The GPUs in NVML order, before any visibility variable. A MIG card is listed as its instances."""
    try:
        # This is far cheaper than importing the binding only to learn that there is no driver.
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        if not (root / "dev/nvidiactl").exists():
            return Inventory()
        problem = (
            "The NVIDIA driver is loaded but libnvidia-ml.so.1 cannot be loaded; install the driver's utilities "
            "(nvidia-smi must work), or in a container add `utility` to NVIDIA_DRIVER_CAPABILITIES."
        )
        return Inventory(problems=(problem,))
    with session() as code:
        return _not_started(root, code) if code else _listed(root)


def _not_started(root: Path, code: int) -> Inventory:
    import pynvml

    # Many images carry the library whether or not the machine has a card.
    if code == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not sysfs.pci_gpus(root, PCI_VENDOR):
        return Inventory()
    remedy = {
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "reboot, to load the driver that was installed",
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load or reinstall the driver, or in a container add --gpus",
        pynvml.NVML_ERROR_NO_PERMISSION: "give this user access to /dev/nvidia*",
    }.get(code, "run nvidia-smi to see why")
    return Inventory(problems=(f"NVIDIA's driver does not answer ({pynvml.NVMLError(code)}); {remedy}.",))


def _listed(root: Path) -> Inventory:
    import pynvml

    count = ask("nvmlDeviceGetCount")
    if count is None:
        return Inventory(problems=("NVIDIA's driver cannot list its GPUs; run nvidia-smi to see why.",))
    gpus: list[Gpu] = []
    problems: list[str] = []
    hidden = 0
    leaders: dict[int, object] = {}  # The first card of each group that NVLink joins.
    for number in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                hidden += 1  # A cgroup hides it, as under Slurm, so CUDA does not count it either.
            else:
                problems.append(f"NVIDIA GPU {number} does not answer ({error}); check nvidia-smi and the kernel log.")
            continue
        group = next((first for first, other in leaders.items() if _has_nvlink(handle, other)), number)
        leaders.setdefault(group, handle)
        card = _card(number - hidden, handle)
        numa_node = sysfs.number(root / f"sys/bus/pci/devices/{card.pci_address}/numa_node")
        card = replace(card, link_group=group, numa_node=numa_node)
        if not (ask("nvmlDeviceGetMigMode", handle) or [0])[0]:
            gpus.append(_with_details(root, card, handle))
            continue
        slots = range(ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
        found = [(slot, ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)) for slot in slots]
        instances = [_with_details(root, replace(card, mig=slot), each) for slot, each in found if each is not None]
        if not instances:
            problems.append(f"NVIDIA GPU {number} is in MIG mode with no instance; create one with nvidia-smi mig.")
        gpus += instances
    if hidden and hidden == count:
        problems.append("This user may open no NVIDIA GPU; get access to /dev/nvidia*, or under Slurm ask for --gres.")
    return Inventory(tuple(gpus), tuple(problems))


def _has_nvlink(handle: object, other: object) -> bool:
    import pynvml

    status = ask("nvmlDeviceGetP2PStatus", handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def _card(index: int, handle: object) -> Gpu:
    capability, pci = ask("nvmlDeviceGetCudaComputeCapability", handle), ask("nvmlDeviceGetPciInfo", handle)
    arch = capability and "{}.{}".format(*capability)
    address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    cuda = ask("nvmlSystemGetCudaDriverVersion")  # 12080 means 12.8.
    driver = (cuda // 1000, cuda % 1000 // 10) if cuda else None
    return Gpu(index, "nvidia", "NVIDIA GPU", arch, None, address, None, None, host_index=index, driver_cuda=driver)


def _with_details(root: Path, gpu: Gpu, handle: object) -> Gpu:
    """Add the name, UUID, memory and processes, which a MIG instance does not share with its card."""
    memory = ask("nvmlDeviceGetMemoryInfo", handle)
    processes = ask("nvmlDeviceGetComputeRunningProcesses", handle) or []
    return replace(
        gpu,
        name=ask("nvmlDeviceGetName", handle) or gpu.name,
        uuid=ask("nvmlDeviceGetUUID", handle),
        memory_bytes=memory.total if memory else None,
        used_bytes=used_bytes(handle, with_reserved=True),
        holders=tuple(sysfs.holder(root, process.pid, process.usedGpuMemory) for process in processes),
    )
