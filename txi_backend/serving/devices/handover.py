"""How chosen GPUs reach a container or a child process. A container renumbers its GPUs from 0."""

from collections.abc import Sequence

from txi_backend.serving.devices.request import Request
from txi_backend.serving.devices.rocm import KFD
from txi_backend.serving.facts import Gpu, Inventory, Placement


def on_cpu(request: Request) -> Placement:
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "")
    return Placement(devices=request.devices, process_env=hidden)


def on_gpus(request: Request, gpus: Sequence[Gpu], inventory: Inventory) -> Placement:
    if gpus[0].vendor == "amd":
        return _on_amd(request, gpus, inventory)
    # Only a UUID means the same to a daemon outside this process's cgroup, and to CUDA, which has its own order.
    ids = tuple(gpu.uuid or str(_host_index(gpu)) + ("" if gpu.mig is None else f":{gpu.mig}") for gpu in gpus)
    env = {"CUDA_VISIBLE_DEVICES": ",".join(ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return Placement("nvidia", tuple(gpus), len(gpus), request_ids=ids, devices=request.devices, process_env=env)


def on_given_nodes(request: Request) -> Placement:
    """AMD device nodes that match no GPU that txi knows."""
    unknown = not request.render_nodes or "/dev/dri" in request.render_nodes
    count = request.needed if unknown else len(request.render_nodes)
    return Placement("amd", count=count, devices=(*_kfd(request), *request.devices))


def _on_amd(request: Request, gpus: Sequence[Gpu], inventory: Inventory) -> Placement:
    on_host = [_host_index(gpu) for gpu in gpus]
    if "/dev/dri" in request.render_nodes:
        # The container gets every node, so only a variable can keep it off the GPUs that were not chosen.
        inside = on_host
        plain = not inventory.notes and on_host == list(range(sum(gpu.vendor == "amd" for gpu in inventory.gpus)))
    else:
        # It counts them in the kernel's order, whatever the order of `devices`.
        inside = [sorted(on_host).index(index) for index in on_host]
        plain = inside == sorted(inside)
    nodes = () if request.render_nodes else tuple(gpu.render_node for gpu in gpus if gpu.render_node)
    # Some engines read only CUDA's variable and want both equal. Where NVIDIA GPUs exist, it would select those.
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


def _kfd(request: Request) -> tuple[str, ...]:
    return () if request.kfd else (KFD,)


def _host_index(gpu: Gpu) -> int:
    return gpu.index if gpu.host_index is None else gpu.host_index


def _listed(indices: Sequence[int]) -> str:
    return ",".join(map(str, indices))
