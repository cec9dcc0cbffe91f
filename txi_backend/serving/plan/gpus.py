"""The GPUs that a launch takes, and how the model is spread over them."""

from dataclasses import replace

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.devices import selection
from txi_backend.serving.devices.layout import is_spread, layout_of, with_parallel_sizes
from txi_backend.serving.engines.base import Draft, Engine, Hardware
from txi_backend.serving.facts import Host, Placement
from txi_backend.serving.runtimes import Traits


def place(config: ServerConfig, host: Host, runtime: Traits, portable: bool = False) -> Placement:
    if portable and not host.inventory.gpus:  # It is meant for another machine, which has what the config asks for.
        return selection.spelled_out(config, scheduled=runtime.scheduled)
    in_vm = runtime.uses_daemon and host.daemon and host.daemon.in_vm
    if (host.assumed or portable) and runtime.scheduled:  # The scheduler needs only the number of such GPUs.
        placement = replace(selection.select(config, host.inventory), request_ids=(), devices=())
    elif not runtime.sees_gpus or (in_vm and not host.inventory.gpus):
        placement = selection.spelled_out(config, scheduled=runtime.scheduled)
    else:
        placement = selection.select(config, host.inventory, host.claimed, own_devices=runtime.own_devices)
    if in_vm and placement.vendor:
        raise InputError(
            "Docker Desktop runs containers in a VM that has no GPU. Use Docker Engine (`docker context use default`), "
            "another machine's through DOCKER_HOST, --runtime process, or --device cpu."
        )
    return placement


def with_layout(config: ServerConfig, placement: Placement) -> ServerConfig:
    """The config in which the sizes in `engine_args` count as settings. On the CPU they only pass to the engine."""
    return with_parallel_sizes(config) if placement.vendor else config


def refuse_shards(config: ServerConfig, engine: Engine) -> None:
    if not engine.multi_gpu and is_spread(config):
        raise InputError(
            f"Cannot shard: {engine.title} uses one GPU. "
            "Drop num_shard, sharded, pipeline_parallel, data_parallel and expert_parallel, or use --engine vllm."
        )


def hardware_of(host: Host, placement: Placement) -> Hardware:
    archs = frozenset(gpu.arch for gpu in placement.gpus if gpu.arch)
    driver_cuda = next((gpu.driver_cuda for gpu in placement.gpus if gpu.driver_cuda), None)
    return Hardware(host.arch, placement.vendor, archs, driver_cuda)


def count_shards(config: ServerConfig, engine: Engine, placement: Placement) -> int:
    """The number of shards: `num_shard`, or by default one per GPU of a pipeline stage and a data-parallel rank."""
    if config.num_shard:
        return config.num_shard
    if not engine.multi_gpu or config.sharded is False or placement.vendor is None:
        return 1
    layout = layout_of(config)
    if placement.count % (groups := layout.stages * layout.copies):
        parts = "pipeline stages" if layout.copies == 1 else "parallel ranks"
        raise InputError(f"{placement.count} GPUs do not divide into {groups} {parts}. Set num_shard.")
    return max(placement.count // groups, layout.least_shards)


def explain(config: ServerConfig, runtime: Traits, placement: Placement, draft: Draft) -> None:
    """Note which GPUs the launch takes, and warn about any that would stay unused."""
    if placement.vendor is None:
        draft.notes.append("It runs on the CPU.")
        if not runtime.sees_gpus and config.device is None and config.gpus is None:
            advice = "Running on the CPU: txi cannot see the other machine's GPUs. Ask for some with --gpus 1."
            draft.warnings.append(Notice("gpu_unused", advice))
        return
    named = config.device_ids is not None or config.gpus is not None or config.devices
    is_alone = config.replicas_on_host == 1  # Otherwise each replica's GPUs have a note.
    for gpu in placement.gpus if is_alone else ():
        draft.notes.append(f"It takes {selection.describe(gpu)}{'' if named else ', which is idle'}.")
    if is_alone and not placement.gpus:
        draft.notes.append(f"It asks for {draft.hardware} that txi cannot see, and assumes {placement.count}.")
    if draft.demand and any(gpu.shares_power for gpu in placement.gpus):
        shared = (
            "An MI250 reports the power of both of its GPUs on the first, and none on the second. "
            "Power and energy are right only if the server has both GPUs of each card."
        )
        draft.warnings.append(Notice("gpu_power_shared", shared))
    if draft.shards > 1 and not config.num_shard:
        whose = "chosen" if is_alone else "of each replica"
        draft.notes.append(f"num_shard is {draft.shards}, to use the {placement.count} GPUs {whose}.")
    layout = layout_of(config)
    if (used := draft.shards * layout.stages * layout.copies) < placement.count:
        idle = f"The launch holds {placement.count} GPUs, but {draft.title} uses only {used}. Name fewer in device_ids."
        if not placement.count % used and not (runtime.scheduled and runtime.own_network):
            held = placement.count * config.replicas
            idle = f"The launch holds {held} GPUs, but {draft.title} uses only {used * config.replicas}. "
            idle += f"Use them all with --replicas {held // used}, or name fewer in device_ids."
        draft.warnings.append(Notice("gpu_unused", idle))
