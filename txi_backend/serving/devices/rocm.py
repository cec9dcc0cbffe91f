"""Finds AMD GPUs in the kernel's KFD topology. Its nodes are in HIP's order, which the files in /dev/dri are not."""

import errno
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from txi_backend.serving.devices import sysfs
from txi_backend.serving.facts import Gpu, Inventory

KFD = "/dev/kfd"
PCI_VENDOR = "0x1002"
_INTEGRATED = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx1150"}
_MI250_PCI_IDS = ("0x7408", "0x740c")


def discover(root: Path) -> Inventory:
    """The GPUs in HIP order, before any visibility variable."""
    folders = sysfs.numbered(root / "sys/class/kfd/kfd/topology/nodes")
    every = [(folder, sysfs.properties(folder / "properties")) for folder in folders]
    nodes = [(folder, node) for folder, node in every if node.get("simd_count")]
    partitions = Counter(_pci_address(root, node) for _, node in nodes)
    # Like ROCm, skip the GPUs that a device cgroup hides, so later ones move down. EACCES does not hide a GPU.
    reachable = [
        (folder, node) for folder, node in nodes if _open_error(root, _render_node(node)) in (None, errno.EACCES)
    ]
    gpus = [_gpu(root, index, folder, node, partitions) for index, (folder, node) in enumerate(reachable)]
    hidden = len(nodes) - len(gpus) + sum(not node for _, node in every)
    if gpus and _open_error(root, KFD) not in (None, errno.EACCES):
        problem = f"This host has AMD GPUs but {KFD} is missing or blocked; in a container, add --device {KFD}."
        if all(gpu.integrated for gpu in gpus):
            return Inventory(notes=(problem,))
        return Inventory(problems=(problem,))
    note = f"The device nodes of {hidden} AMD GPUs are hidden from this process; in a container, pass them in."
    problems = dict.fromkeys(gpu.denied for gpu in gpus if gpu.denied and not gpu.integrated)
    return Inventory(tuple(gpus), tuple(problems), (note,) if hidden else ())


def card_folder(root: Path, gpu: Gpu) -> Path:
    """The folder with the card's readings. A partition's render node belongs to a platform device that has none."""
    own = root / "sys/class/drm" / Path(gpu.render_node or "").name / "device"
    card = root / f"sys/bus/pci/devices/{gpu.pci_address}"
    return card if sysfs.text(card / "mem_info_vram_total") else own


def _gpu(root: Path, index: int, folder: Path, node: dict[str, int], partitions: Counter[str | None]) -> Gpu:
    version, address, render_node = node.get("gfx_target_version"), _pci_address(root, node), _render_node(node)
    arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
    uuid = f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None
    gpu = Gpu(index, "amd", f"AMD {arch or 'GPU'}", arch, uuid, address, render_node, None, host_index=index)

    card, shares = card_folder(root, gpu), partitions[address] if address else 1
    total, used = sysfs.number(card / "mem_info_vram_total"), sysfs.number(card / "mem_info_vram_used")
    bank = sysfs.properties(folder / "mem_banks/0/properties").get("size_in_bytes")
    processes, gpu_id = root / "sys/class/kfd/kfd/proc", sysfs.number(folder / "gpu_id")
    held = {int(path.name): sysfs.number(path / f"vram_{gpu_id}") or 0 for path in sysfs.numbered(processes)}
    if shares > 1:
        # The card's figures cover all of its partitions: one busy partition must not make the others look busy.
        total = bank or (total and total // shares)
        used = sum(held.values()) if held else used and used // shares
    total = total or bank or None

    paths = (KFD, render_node)
    groups = dict.fromkeys(gid for path in paths if (gid := sysfs.group(root / path[1:])))
    denied = None
    if any(_open_error(root, path) == errno.EACCES for path in paths):
        denied = (
            f"This user may not open {KFD} or the render nodes, so only a root daemon's containers can use the AMD "
            f"GPUs; join their group (id {', '.join(groups)}, usually `render`) and log in again."
        )
    return replace(
        gpu,
        name=sysfs.text(card / "product_name") or gpu.name,
        memory_bytes=total,
        used_bytes=(sum(held.values()) or None) if used is None else used,
        holders=tuple(sysfs.holder(root, pid, size) for pid, size in held.items() if size),
        integrated=arch in _INTEGRATED or (total is not None and total <= 2**30),
        groups=tuple(groups),
        denied=denied,
        shares_power=sysfs.text(card / "device") in _MI250_PCI_IDS,
        link_group=node.get("hive_id") or None,
        numa_node=sysfs.number(card / "numa_node"),
    )


def _render_node(node: dict[str, int]) -> str:
    return f"/dev/dri/renderD{node.get('drm_render_minor')}"


def _pci_address(root: Path, node: dict[str, int]) -> str | None:
    device = (root / f"sys/class/drm/renderD{node.get('drm_render_minor')}/device").resolve().name
    if re.fullmatch(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", device):
        return device
    if (location := node.get("location_id")) is None:
        return None
    # The function bits hold the partition's number, not a PCI function.
    return f"{node.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.0"


def _open_error(root: Path, device: str) -> int | None:
    """The errno from opening a device, or None on success. Only opening it shows whether a cgroup denies access."""
    try:
        os.close(os.open(root / device[1:], os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno
    return None
