"""Chooses the GPUs for a launch. A GPU that was asked for but is unavailable is an error, never a run on the CPU."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Notice
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.devices.discovery import matching
from txi_backend.serving.devices.request import Ask, GpuRequest, on_cpu, on_given_nodes, on_gpus, read_request
from txi_backend.serving.facts import Gpu, Inventory, Placement

_GIB = 2**30


def select(
    config: ServerConfig, inventory: Inventory, claimed: frozenset[str] = frozenset(), *, own_devices: bool = True
) -> Placement:
    """Choose GPUs by `devices`, else by `gpus`, else by `device_ids`. With none of these settings, take idle GPUs.

    Without `own_devices`, the server is not handed device nodes: it opens the host's, with this user's rights.
    """
    request = read_request(config)
    if request.cpu:
        return _checked(request, on_cpu(request), _overruled(request, []))
    pool = [gpu for gpu in inventory.gpus if gpu.vendor == "amd" or not request.amd]
    if inventory.problems and not request.amd and all(gpu.integrated for gpu in pool):
        pool = []  # An integrated GPU must not stand in for the card whose driver is broken.
    ask = request.gpus or request.device_ids
    warnings: list[Notice] = []
    given = _given_nodes(request, pool)
    if given:
        gpus = given
    elif (request.amd and request.render_nodes) or (request.kfd and not pool and not ask):
        if not own_devices:
            raise InputError(
                "devices names no GPU of this host, and only a container can be handed other nodes; "
                f"use --device-ids, or runtime docker.{_listing(pool, inventory)}"
            )
        return _checked(request, on_given_nodes(request), _overruled(request, []))
    elif ask is None and config.device is None and all(gpu.integrated for gpu in pool) and not request.kfd:
        return _cpu_by_default(request, inventory)
    elif not pool:
        _refuse_missing(ask.setting if ask else f"device {config.device}", request, inventory)
    else:
        gpus = _asked(ask, request, pool, inventory, claimed) if ask else _idle(request, pool, inventory, claimed)
        if not (ask and ask.ids):
            warnings += _passed_over(ask, request, gpus, pool, inventory)
    warnings += _overruled(request, gpus, pool, by_devices=bool(given)) + _check_usable(
        config, gpus, claimed, own_devices
    )
    return _checked(request, on_gpus(request, gpus, inventory), warnings)


def spelled_out(config: ServerConfig, *, scheduled: bool = False) -> Placement:
    """The placement from the settings alone, for a cluster or a remote daemon. If they name no GPU, it is the CPU."""
    request = read_request(config)
    ask = request.gpus or request.device_ids
    if request.cpu or not (ask or config.device or request.kfd):
        return _checked(request, on_cpu(request), _overruled(request, []))
    if request.amd and request.render_nodes:
        return _checked(request, on_given_nodes(request), _overruled(request, []))
    warnings = []
    if request.gpus and request.device_ids:
        ids = request.device_ids.ids
        if request.gpus.count == len(ids):
            ask = request.device_ids
        elif request.gpus.ids != ids:
            warnings.append(_ignored(request.device_ids, request.gpus.setting))
    count = (ask and (ask.count or len(ask.ids))) or request.needed
    if not request.amd:
        ids = () if ask is None else ("all",) if ask.every else ask.ids
        return _checked(request, Placement("nvidia", count=count, request_ids=ids, devices=request.devices), warnings)
    if scheduled:  # The scheduler picks the nodes.
        return _checked(request, Placement("amd", count=count, devices=request.devices), warnings)
    # Only that host knows which render node is which GPU, so hand over all of them and let HIP choose.
    placement = on_given_nodes(replace(request, devices=(*request.devices, "/dev/dri")))
    visible = ",".join((ask and ask.ids) or map(str, range(count)))
    env = {} if ask and ask.every else {"HIP_VISIBLE_DEVICES": visible}
    return _checked(request, replace(placement, count=count, container_env=env), warnings)


def describe(gpu: Gpu) -> str:
    """Describe a GPU for the user. The PCI address is included because rocm-smi numbers GPUs differently."""
    memory = gpu.memory_bytes and f"{gpu.memory_bytes / _GIB:.0f} GiB"
    facts = (gpu.name, memory, "assumed" if gpu.assumed else f"PCI {gpu.pci_address or 'unknown'}", gpu.render_node)
    return f"GPU {gpu.number} ({', '.join(fact for fact in facts if fact)})"


def gpu_json(gpu: Gpu) -> dict[str, Any]:
    keys = ("index", "vendor", "name", "arch", "uuid", "pci_address", "render_node", "memory_bytes")
    return {key: getattr(gpu, key) for key in keys} | ({} if gpu.mig is None else {"mig": gpu.mig})


def is_idle(gpu: Gpu, claimed: frozenset[str] = frozenset()) -> bool:
    """Whether the GPU is unclaimed and its memory use is small or unknown. A driver or a desktop always uses some."""
    little = min(max((gpu.memory_bytes or 0) / 10, _GIB), 4 * _GIB)
    return gpu.key not in claimed and (gpu.used_bytes or 0) <= little


def _given_nodes(request: GpuRequest, pool: Sequence[Gpu]) -> list[Gpu]:
    amd = [gpu for gpu in pool if gpu.vendor == "amd"]
    if "/dev/dri" in request.render_nodes:
        return _preferred(amd) if request.amd or len(amd) == len(pool) else []
    return [gpu for node in request.render_nodes for gpu in amd if gpu.render_node == node]


def _preferred(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The discrete GPUs, or the integrated ones if there are no others."""
    return [gpu for gpu in gpus if not gpu.integrated] or list(gpus)


def _by_vendor(gpus: Sequence[Gpu]) -> list[list[Gpu]]:
    """The GPUs grouped by vendor, since a server can use only one. NVIDIA comes first, as in Docker's --gpus."""
    return [group for vendor in ("nvidia", "amd") if (group := [gpu for gpu in gpus if gpu.vendor == vendor])]


def _asked(ask: Ask, request: GpuRequest, pool: list[Gpu], inventory: Inventory, claimed: frozenset[str]) -> list[Gpu]:
    if ask.ids:
        return _named(ask, pool, inventory)
    groups = _by_vendor(_preferred(pool))
    if ask.count is None:
        return groups[0]
    if request.device_ids and len(request.device_ids.ids) == ask.count:
        return _named(request.device_ids, pool, inventory)
    choices = [_least_busy(group, ask.count, claimed) for group in groups if len(group) >= ask.count]
    if not choices:
        raise InputError(
            f"{ask.setting} is a count, and more GPUs than one server can have here. Lower it, or name GPUs with "
            f"--device-ids.{_listing(pool, inventory)}"
        )
    return min(choices, key=lambda gpus: sum(not is_idle(gpu, claimed) for gpu in gpus))


def _named(ask: Ask, pool: list[Gpu], inventory: Inventory) -> list[Gpu]:
    gpus = []
    for name in ask.ids:
        found = matching(name, _by_vendor(pool)[0] if name.isdecimal() else pool)
        if not found:
            raise InputError(f"{ask.setting}: there is no GPU {name}. Name one of these.{_listing(pool, inventory)}")
        if len(found) > 1:
            raise InputError(f"{ask.setting}: {name} fits several GPUs. Name one of these.{_lines(found)}")
        gpus += found
    if len(set(gpus)) < len(gpus):
        raise InputError(f"{ask.setting} names a GPU twice; name each once")
    if len(_by_vendor(gpus)) > 1:
        raise InputError(f"{ask.setting} names NVIDIA and AMD GPUs, and one server cannot use both; keep to one vendor")
    return gpus


def _idle(request: GpuRequest, pool: list[Gpu], inventory: Inventory, claimed: frozenset[str]) -> list[Gpu]:
    # Shards cannot talk to each other across MIG instances.
    usable = [gpu for gpu in _preferred(pool) if gpu.mig is None or request.needed == request.replicas]
    groups = [group for group in _by_vendor(usable) if len(group) >= request.needed]
    if not groups:
        most = max(map(len, _by_vendor(usable)), default=0)
        raise InputError(f"{_too_few(request, most)}{_listing(pool, inventory)}")
    for group in groups:
        gpus = _least_busy(group, request.needed, claimed)
        if all(is_idle(gpu, claimed) for gpu in gpus):
            return gpus
    busy = "".join(f"\n  {_why_busy(gpu, claimed)}" for gpu in usable if not is_idle(gpu, claimed))
    shortage = "No GPU is idle" if request.needed == 1 else f"Fewer than {request.needed} GPUs are idle"
    raise LaunchError(
        f"{shortage}. Wait, share one by naming it with --device-ids, or use --device cpu.{busy}", cause="busy_gpu"
    )


def _least_busy(gpus: Sequence[Gpu], count: int, claimed: frozenset[str]) -> list[Gpu]:
    """The `count` least busy GPUs, in the host's order."""
    ranked = sorted(gpus, key=lambda gpu: (not is_idle(gpu, claimed), gpu.key in claimed, bool(gpu.holders)))
    return [gpu for gpu in gpus if gpu in ranked[:count]]


def _cpu_by_default(request: GpuRequest, inventory: Inventory) -> Placement:
    if inventory.problems:
        raise LaunchError(f"{' '.join(inventory.problems)} To run on the CPU instead, use --device cpu.")
    reasons = [*inventory.notes]
    reasons += [f"{describe(gpu)} is integrated; --device-ids {gpu.index} takes it." for gpu in inventory.gpus]
    warnings = [Notice("gpu_unused", f"Running on the CPU. {' '.join(reasons)}")] if reasons else []
    return _checked(request, on_cpu(request), warnings)


def _refuse_missing(setting: str, request: GpuRequest, inventory: Inventory) -> NoReturn:
    missing = f"{setting} asks for a GPU, but no {'AMD ' if request.amd else ''}GPU"
    if inventory.problems:
        raise LaunchError(f"{missing} can be used. {' '.join(inventory.problems)}")
    raise InputError(
        f"{missing} was found. `txi doctor` shows what this host has; to run on the CPU, drop that setting and use "
        f"--device cpu.{_listing(inventory.gpus, inventory)}"
    )


def _passed_over(
    ask: Ask | None, request: GpuRequest, gpus: list[Gpu], pool: list[Gpu], inventory: Inventory
) -> list[Notice]:
    """A warning about GPUs that txi left out, although the user may have expected to get them."""
    reasons = [problem for problem in inventory.problems if all(problem != gpu.denied for gpu in inventory.gpus)]
    if ask and ask.every:
        for gpu in pool:
            if gpu not in gpus:
                why = "is integrated" if gpu.integrated else "is another vendor's (see --device rocm)"
                reasons.append(f"{describe(gpu)} {why}, and is left out.")
    return [Notice("gpu_unused", " ".join(reasons))] if reasons else []


def _overruled(
    request: GpuRequest, gpus: list[Gpu], pool: Sequence[Gpu] = (), by_devices: bool = False
) -> list[Notice]:
    """A warning for each overridden setting that asked for something other than `gpus`."""

    def agrees(ask: Ask) -> bool:
        same_vendor = [gpu for gpu in pool if gpus and gpu.vendor == gpus[0].vendor]
        if ask.ids:
            found = [matching(name, same_vendor) for name in ask.ids]
            return all(found) and {gpu for some in found for gpu in some} == set(gpus)
        return ask.count == len(gpus) or (ask.every and bool(gpus) and gpus == _preferred(same_vendor))

    if by_devices or (request.amd and request.render_nodes):
        winner, losers = "devices", [request.gpus, request.device_ids]
    elif request.gpus:
        winner, losers = request.gpus.setting, [request.device_ids]
    else:
        return []
    return [_ignored(ask, winner) for ask in losers if ask and not agrees(ask)]


def _ignored(ask: Ask, winner: str) -> Notice:
    return Notice("ignored_setting", f"{ask.setting} is ignored, because {winner} wins over it; drop one of them.")


def _check_usable(config: ServerConfig, gpus: list[Gpu], claimed: frozenset[str], own_devices: bool) -> list[Notice]:
    busy = [_why_busy(gpu, claimed) for gpu in gpus if not is_idle(gpu, claimed)]
    if busy and config.busy_gpu == "error":
        advice = "Wait, name another GPU, or set busy_gpu to warn to share it."
        raise LaunchError(f"{' '.join(busy)} {advice}", cause="busy_gpu")
    warnings = [Notice("gpu_busy", f"{use} The model may not fit, and timings may suffer.") for use in busy]
    if denied := next((gpu.denied for gpu in gpus if gpu.denied), None):
        if not own_devices:
            raise LaunchError(denied)
        warnings.append(Notice("gpu_access", denied))
    if len(gpus) > config.replicas and any(gpu.mig is not None for gpu in gpus):
        warnings.append(Notice("gpu_mig", "Few servers can use a MIG instance with another GPU; name just one."))
    return warnings


def _checked(request: GpuRequest, placement: Placement, warnings: list[Notice]) -> Placement:
    if request.needed > max(placement.count, 1) and (placement.vendor or request.spread):
        raise InputError(_too_few(request, placement.count) + _lines(placement.gpus))
    return replace(placement, warnings=tuple(warnings))


def _too_few(request: GpuRequest, count: int) -> str:
    if request.replicas > 1:
        each = request.needed // request.replicas
        return (
            f"{request.replicas} replicas need {request.needed} GPUs, {each} each, and would have {count} in all. "
            f"Lower --replicas{' or the shards' * (each > 1)}, or give them more GPUs."
        )
    return (
        f"There are more shards than GPUs: the shards need {request.needed}, and the server would have {count}. "
        "Lower num_shard, pipeline_parallel, data_parallel, expert_parallel or the parallel sizes in engine_args, "
        "drop sharded, or give it more GPUs."
    )


def _why_busy(gpu: Gpu, claimed: frozenset[str]) -> str:
    uses = ["is held by another txi launch (see `txi ps`)"] if gpu.key in claimed else []
    if not is_idle(gpu):
        holders = ", ".join(gpu.holders) or "a process that this user cannot see"
        uses.append(f"has {(gpu.used_bytes or 0) / _GIB:.1f} GiB in use by {holders}")
    return f"{describe(gpu)} {' and '.join(uses)}."


def _listing(gpus: Iterable[Gpu], inventory: Inventory) -> str:
    return _lines(gpus) + "".join(f"\n{line}" for line in (*inventory.problems, *inventory.notes))


def _lines(gpus: Iterable[Gpu]) -> str:
    return "".join(f"\n  {describe(gpu)} {gpu.uuid or ''}".rstrip() for gpu in gpus)
