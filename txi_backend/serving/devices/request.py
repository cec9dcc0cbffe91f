"""Which GPUs the settings ask for, and how chosen GPUs reach a container or a child process."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.serving.devices.layout import is_spread, layout_of
from txi_backend.serving.devices.rocm import KFD
from txi_backend.serving.facts import Gpu, Inventory, Placement

_ID = re.compile(r"[0-9]{1,4}(:[0-9]{1,2})?|(GPU|MIG)-[\w/-]+", re.IGNORECASE)


@dataclass(frozen=True)
class Ask:
    """What one setting asks for: all GPUs, a number of them, or some by id. `setting` is how the user wrote it."""

    setting: str
    every: bool = False
    count: int | None = None
    ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class GpuRequest:
    gpus: Ask | None
    device_ids: Ask | None
    devices: tuple[str, ...]
    render_nodes: tuple[str, ...]
    """The render nodes in `devices`. `/dev/dri` stands for all of them."""
    kfd: bool
    """Whether `devices` has /dev/kfd."""
    amd: bool
    cpu: bool
    needed: int
    """How many GPUs the shards of all replicas need."""
    replicas: int
    spread: bool
    """Whether the settings ask for shards or stages. On the CPU, only `engine_args` may."""


def read_request(config: ServerConfig) -> GpuRequest:
    devices = tuple(config.devices or ())
    paths = [_paths(device) for device in devices]
    nodes = map(_render_node, devices)
    kfd = any(KFD in pair for pair in paths)
    gpus, device_ids = _ask("gpus", config.gpus), _ask("device_ids", config.device_ids)
    none = gpus is not None and gpus.count == 0
    if none and (config.device in ("cuda", "rocm") or kfd):
        raise InputError(
            f"gpus 0 is a count and means the CPU, but {'devices' if kfd else 'device'} asks for a GPU; "
            "for the first GPU use --device-ids 0"
        )
    if config.device == "cpu" and kfd:
        raise InputError(f"device is cpu, but devices has {KFD}, which asks for an AMD GPU; drop one of them")
    return GpuRequest(
        gpus=gpus,
        device_ids=device_ids,
        devices=devices,
        render_nodes=tuple(dict.fromkeys(filter(None, nodes))),
        kfd=kfd,
        amd=kfd or config.device == "rocm",
        cpu=none or config.device == "cpu",
        needed=layout_of(config).gpus * config.replicas_on_host,
        replicas=config.replicas_on_host,
        spread=is_spread(config),
    )


def with_nodes(request: GpuRequest, nodes: Sequence[str | None]) -> GpuRequest:
    """The request of a replica that gets only these render nodes."""
    devices = tuple(device for device in request.devices if _render_node(device) in ("", *nodes))
    return replace(request, devices=devices, render_nodes=tuple(node for node in request.render_nodes if node in nodes))


def _render_node(device: str) -> str:
    return next((path for path in _paths(device) if re.fullmatch(r"/dev/dri(/renderD\d+)?", path)), "")


def _paths(device: str) -> list[str]:
    parts = device.split(":")
    if not device.startswith("/") or len(parts) > 3:
        raise InputError(f"devices: {device!r} is not HOST_PATH[:CONTAINER_PATH[:MODE]]; to name a GPU use gpus")
    return [part.rstrip("/") for part in parts[:2]]


def _ask(field: str, value: int | str | None) -> Ask | None:
    if value is None:
        return None
    setting = f"{field} {value!r}"
    if isinstance(value, int):
        return Ask(setting, count=value)
    # Docker's command line needs quotes inside the argument, as in '"device=0,1"'.
    text = re.sub(r"""["']""", "", value).strip()
    if text.lower() in ("all", "count=all", "count=-1", "device=all"):
        return Ask(setting, every=True)
    if field == "gpus" and (count := re.fullmatch(r"count=([0-9]{1,4})", text)):
        return Ask(setting, count=int(count[1]))
    ids = tuple(part.strip() for part in text.removeprefix("device=").split(","))
    if not all(map(_ID.fullmatch, ids)):
        forms = "all, a count such as 2, or ids such as device=0,1" if field == "gpus" else "ids such as 0,1"
        raise InputError(f"{setting} cannot be read; give {forms}. An id is an index, a UUID or a MIG GPU:INSTANCE")
    if len(set(ids)) < len(ids):
        raise InputError(f"{setting} names a GPU twice; name each once")
    return Ask(setting, ids=ids)


def on_cpu(request: GpuRequest) -> Placement:
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "")
    return Placement(devices=request.devices, process_env=hidden)


def on_gpus(request: GpuRequest, gpus: Sequence[Gpu], inventory: Inventory) -> Placement:
    if gpus[0].vendor == "amd":
        return _on_amd(request, gpus, inventory)
    # Indices differ for a daemon outside this process's cgroup, and for CUDA, which has its own order. UUIDs do not.
    ids = tuple(gpu.uuid or str(_host_index(gpu)) + ("" if gpu.mig is None else f":{gpu.mig}") for gpu in gpus)
    env = {"CUDA_VISIBLE_DEVICES": ",".join(ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return Placement("nvidia", tuple(gpus), len(gpus), request_ids=ids, devices=request.devices, process_env=env)


def on_given_nodes(request: GpuRequest) -> Placement:
    """The placement for AMD device nodes that match no GPU that txi knows."""
    unknown = not request.render_nodes or "/dev/dri" in request.render_nodes
    count = request.needed if unknown else len(request.render_nodes)
    return Placement("amd", count=count, devices=(*_kfd(request), *request.devices))


def _on_amd(request: GpuRequest, gpus: Sequence[Gpu], inventory: Inventory) -> Placement:
    on_host = [_host_index(gpu) for gpu in gpus]
    if "/dev/dri" in request.render_nodes:
        # The container gets every node, so only a variable can keep it off the GPUs that were not chosen.
        inside = on_host
        plain = not inventory.notes and on_host == list(range(sum(gpu.vendor == "amd" for gpu in inventory.gpus)))
    else:
        # The container numbers its GPUs in the kernel's order, whatever the order of `devices`.
        inside = [sorted(on_host).index(index) for index in on_host]
        plain = inside == sorted(inside)
    nodes = () if request.render_nodes else tuple(gpu.render_node for gpu in gpus if gpu.render_node)
    # Some engines read only CUDA's variable, or require both to be equal. But it would also select any NVIDIA GPUs.
    mixed = any(gpu.vendor == "nvidia" for gpu in inventory.gpus)
    return Placement(
        "amd",
        tuple(gpus),
        len(gpus),
        devices=(*_kfd(request), *nodes, *request.devices),
        groups=tuple(dict.fromkeys(group for gpu in gpus for group in gpu.groups)),
        container_env={} if plain else {"HIP_VISIBLE_DEVICES": _listed(inside)},
        process_env={
            "HIP_VISIBLE_DEVICES": _listed(on_host),
            "CUDA_VISIBLE_DEVICES": "" if mixed else _listed(on_host),
        },
    )


def _kfd(request: GpuRequest) -> tuple[str, ...]:
    return () if request.kfd else (KFD,)


def _host_index(gpu: Gpu) -> int:
    return gpu.index if gpu.host_index is None else gpu.host_index


def _listed(indices: Sequence[int]) -> str:
    return ",".join(map(str, indices))
