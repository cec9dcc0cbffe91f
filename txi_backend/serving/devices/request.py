"""What the settings ask for, in one shape, before any host is considered."""

import re
from dataclasses import dataclass

from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.serving.devices.rocm import KFD

_ID = re.compile(r"[0-9]{1,4}(:[0-9]{1,2})?|(GPU|MIG)-[\w/-]+", re.IGNORECASE)


@dataclass(frozen=True)
class Ask:
    """All GPUs, a count of them or some by id. `setting` is how the user wrote it."""

    setting: str
    every: bool = False
    count: int | None = None
    ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    gpus: Ask | None
    device_ids: Ask | None
    devices: tuple[str, ...]
    render_nodes: tuple[str, ...]
    """Those among `devices`; `/dev/dri` stands for all."""
    kfd: bool
    """Whether `devices` has /dev/kfd."""
    amd: bool
    cpu: bool
    needed: int
    """How many GPUs the shards need."""


def read_request(config: ServerConfig) -> Request:
    devices = tuple(config.devices or ())
    paths = [_paths(device) for device in devices]
    nodes = [next((path for path in pair if re.fullmatch(r"/dev/dri(/renderD\d+)?", path)), "") for pair in paths]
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
    return Request(
        gpus=gpus,
        device_ids=device_ids,
        devices=devices,
        render_nodes=tuple(dict.fromkeys(filter(None, nodes))),
        kfd=kfd,
        amd=kfd or config.device == "rocm",
        cpu=none or config.device == "cpu",
        needed=(config.num_shard or (2 if config.sharded else 1)) * (config.pipeline_parallel or 1),
    )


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
