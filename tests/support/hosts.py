"""Hosts with GPUs, without the hardware: inventories as values, and ROCm machines as folders for `host_root`."""

from txi_backend.serving.facts import Gpu, Inventory

GIB = 2**30


def nvidia_gpu(index=0, **facts):
    """An idle H100, unless `facts` say otherwise."""
    usual = {
        "name": "NVIDIA H100 80GB HBM3",
        "arch": "9.0",
        "uuid": f"GPU-{index:02x}c0ffee-0000-4000-8000-000000000000",
        "pci_address": f"0000:{0x10 + index:02x}:00.0",
        "render_node": None,
        "memory_bytes": 80 * GIB,
        "used_bytes": 0,
    }
    return Gpu(index, "nvidia", **usual | facts)


def amd_gpu(index=0, **facts):
    """An idle MI300X, unless `facts` say otherwise."""
    usual = {
        "name": "AMD Instinct MI300X",
        "arch": "gfx942",
        "uuid": f"GPU-{0xA0 + index:016x}",
        "pci_address": f"0000:{0x80 + index:02x}:00.0",
        "render_node": f"/dev/dri/renderD{128 + 8 * index}",
        "memory_bytes": 192 * GIB,
        "used_bytes": 0,
        "groups": ("109",),
    }
    return Gpu(index, "amd", **usual | facts)


def inventory(nvidia=0, amd=0, **facts):
    return Inventory((*(nvidia_gpu(i, **facts) for i in range(nvidia)), *(amd_gpu(i, **facts) for i in range(amd))))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def rocm_host(root, cards=1):
    """Make `root` an AMD machine. `cards` is a count, or for each card, in KFD order, a dict for `_add_card`."""
    write(root, {"dev/kfd": ""})
    _add_node(root, {"cpu_cores_count": 64, "simd_count": 0})
    for number, card in enumerate([{}] * cards if isinstance(cards, int) else cards):
        _add_card(root, **{"minor": 128 + 8 * number, "bus": 0x80 + number, "unique_id": 0xA0 + number} | card)
    return root


def hold(root, gpu_node, pid, size, name="python"):
    """A process takes memory on the GPU that is KFD node `gpu_node`; the first GPU is node 1."""
    write(root, {f"sys/class/kfd/kfd/proc/{pid}/vram_{1000 + gpu_node}": size, f"proc/{pid}/comm": name})


def _add_card(root, minor, bus, unique_id, gfx=90402, memory=192 * GIB, used=0, partitions=1, files=None):
    """`files` go in the card's PCI folder, such as `{"hwmon/hwmon3/power1_input": 300_000_000}`."""
    card = root / f"sys/bus/pci/devices/0000:{bus:02x}:00.0"
    write(card, {"vendor": "0x1002", "class": "0x120000", "mem_info_vram_total": memory, "mem_info_vram_used": used})
    write(card, files or {})
    for part in range(partitions):
        write(root, {f"dev/dri/renderD{minor + part}": ""})
        drm = root / f"sys/class/drm/renderD{minor + part}"
        drm.mkdir(parents=True)
        if part == 0:
            (drm / "device").symlink_to(card)
        node = {"simd_count": 304, "gfx_target_version": gfx, "drm_render_minor": minor + part, "domain": 0}
        _add_node(root, node | {"location_id": bus << 8 | part, "unique_id": unique_id})


def _add_node(root, properties):
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    number = len(list(nodes.glob("*")))
    lines = "\n".join(f"{key} {value}" for key, value in properties.items())
    write(nodes / str(number), {"properties": lines, "gpu_id": number and 1000 + number})
