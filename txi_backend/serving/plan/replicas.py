"""Divides a host's GPUs, cores and ports among replicas, and puts the router in front of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from txi_backend.config.server import ServerConfig
from txi_backend.core.display import counted
from txi_backend.core.types import Demand, Notice
from txi_backend.errors import InputError
from txi_backend.protocols.servers import wire_facts
from txi_backend.serving import router
from txi_backend.serving.devices import selection
from txi_backend.serving.devices.cores import THREAD_COUNTS
from txi_backend.serving.devices.request import on_gpus, read_request, with_nodes
from txi_backend.serving.facts import Gpu, Host, Placement
from txi_backend.serving.launch import Launch
from txi_backend.serving.plan import gpus
from txi_backend.serving.plan.network import published
from txi_backend.serving.runtimes import Traits

_CLOSEST_FIRST: tuple[Callable[[Gpu], Hashable], ...] = (
    lambda gpu: gpu.pci_address,  # Partitions of one card.
    lambda gpu: gpu.link_group,
    lambda gpu: gpu.numa_node,
    lambda gpu: True,
)


@dataclass(frozen=True)
class Share:
    """One server's part of the host."""

    placement: Placement
    address: str
    port: int
    spare_port: int


def whole_host(config: ServerConfig, host: Host, runtime: Traits, own_port: int, placement: Placement) -> Share:
    """The share of a server that needs no router. `own_port` is where its engine listens in a container."""
    if runtime.own_network:
        return Share(placement, "0.0.0.0", own_port, host.spare_port)
    address, port = published(config)
    return Share(placement, address, port or host.free_port, host.spare_port)


def router_limit(config: ServerConfig, engine: str) -> int | None:
    """The limit on open requests that a router must keep for this engine."""
    is_routers = config.may_have_router and not wire_facts(engine).limits_queue
    return config.max_concurrent_requests if is_routers else None


def divide(config: ServerConfig, host: Host, runtime: Traits, portable: bool) -> list[Share]:
    """Replicas in containers share the router's network, so they need ports of their own just as processes do."""
    whole = gpus.place(config, host, runtime, portable)
    shares_of = _gpu_shares if whole.vendor else _cpu_shares
    parts = shares_of(config, host, runtime, whole) if config.replicas > 1 else [whole]
    ports: Sequence[int] = host.replica_ports
    if runtime.own_network or not ports:  # Exports on one machine differ in their published port, and so in these.
        first = router.PORT + 1 if runtime.own_network else 10000 + (published(config)[1] or 0) % 79 * 256
        ports = range(first, first + 20 * config.replicas, 10)  # SGLang also takes a run of ports above its own.
    address = "0.0.0.0" if runtime.own_network else "127.0.0.1"
    return [Share(part, address, ports[2 * at], ports[2 * at + 1]) for at, part in enumerate(parts)]


def demand_of_one(demand: Demand | None, replicas: int) -> Demand | None:
    """Conversations stay on their replicas, so one makes room for twice its share of the open requests."""
    if not (demand and demand.concurrency):
        return demand
    return replace(demand, concurrency=min(demand.concurrency, 2 * math.ceil(demand.concurrency / replicas)))


def gpus_of_each(count: int, replicas: int) -> int:
    each, over = divmod(count, replicas)
    if over:
        raise InputError(
            f"{count} GPUs do not divide among {replicas} replicas. "
            f"Choose {each * replicas} or {(each + 1) * replicas} GPUs, or another number of replicas."
        )
    return each


def _gpu_shares(config: ServerConfig, host: Host, runtime: Traits, whole: Placement) -> list[Placement]:
    request, replicas = read_request(config), config.replicas
    ask = request.gpus or request.device_ids
    if not whole.gpus and ((ask and ask.every) or "/dev/dri" in request.render_nodes):
        raise InputError("txi cannot see that machine's GPUs, so it cannot divide all of them. Say how many: --gpus N.")
    each = gpus_of_each(whole.count, replicas)
    starts = range(0, whole.count, each)
    if runtime.scheduled:  # The job's GPUs are divided when it has them.
        return [replace(whole, gpus=whole.gpus[at : at + each], count=each, request_ids=()) for at in starts]
    if whole.gpus:
        pool = whole.gpus
        is_named = request.render_nodes or request.device_ids or (ask and ask.count is None)
        idle = [gpu for gpu in host.inventory.gpus if selection.is_idle(gpu, host.claimed) and _is_like(gpu, pool[0])]
        groups = best_linked(idle if not is_named and set(pool) <= set(idle) else pool, each)[:replicas]
        groups.sort(key=lambda group: group[0].index)
        requests = [with_nodes(request, [gpu.render_node for gpu in group]) for group in groups]
        parts = [on_gpus(own, group, host.inventory) for own, group in zip(requests, groups, strict=True)]
    elif request.amd and request.render_nodes:
        nodes = [with_nodes(request, request.render_nodes[at : at + each]) for at in starts]
        parts = [selection.spelled_out(_alone(config, devices=list(own.devices))) for own in nodes]
    else:  # Docker answers a count with the first GPUs every time, so each replica names its own.
        named = whole.request_ids or (ask.ids if ask else ())
        ids = named or tuple(map(str, range(whole.count)))
        parts = [selection.spelled_out(_alone(config, device_ids=",".join(ids[at : at + each]))) for at in starts]
    return [replace(part, warnings=whole.warnings) for part in parts]


def _alone(config: ServerConfig, **choice: object) -> ServerConfig:
    return config.model_copy(update={"replicas": 1, "gpus": None, "device_ids": None, **choice})


def _is_like(gpu: Gpu, other: Gpu) -> bool:
    return (gpu.name, gpu.memory_bytes, gpu.denied) == (other.name, other.memory_bytes, other.denied)


def best_linked(pool: Sequence[Gpu], size: int) -> list[list[Gpu]]:
    """The GPUs in groups of this size, with the most closely linked groups first."""
    if size == 1:
        return [[gpu] for gpu in pool]
    groups: list[list[Gpu]] = []
    for place_of in _CLOSEST_FIRST:
        places = defaultdict(list)
        for gpu in pool:
            if (place := place_of(gpu)) is not None:
                places[place].append(gpu)
        groups += [near[at : at + size] for near in places.values() for at in range(0, len(near) - size + 1, size)]
        pool = [gpu for gpu in pool if not any(gpu in group for group in groups)]
    return groups


def _cpu_shares(config: ServerConfig, host: Host, runtime: Traits, whole: Placement) -> list[Placement]:
    replicas, daemon = config.replicas, host.daemon if runtime.uses_daemon else None
    if runtime.scheduled or runtime.submits:
        return [whole] * replicas
    each = len(host.cores) // replicas
    threads = dict.fromkeys(THREAD_COUNTS, str(max(each, 1))) if host.cores else {}
    part = replace(whole, container_env=threads, process_env={**whole.process_env, **threads})
    if not host.cores or (daemon and daemon.in_vm):
        reason = "txi cannot see the cores of their machine"
    elif not each:
        reason = f"there {'is' if len(host.cores) == 1 else 'are'} only {len(host.cores)}"
    elif daemon and daemon.rootless:
        reason = "a rootless container engine cannot confine them"
    else:
        cores = [host.cores[at * each : (at + 1) * each] for at in range(replicas)]
        return [replace(part, cpus=tuple(sorted(cpu for core in own for cpu in core))) for own in cores]
    shared = Notice("cores_shared", f"The {replicas} replicas share cores and slow each other down: {reason}.")
    return [replace(part, warnings=(*whole.warnings, shared))] * replicas


def without_router(launch: Launch, config: ServerConfig) -> Launch:
    """The launch of one server or of a cluster's pods, with a word on the settings that mean something else there."""
    notes, warnings = list(launch.notes), list(launch.warnings)
    given = " and ".join(["routing"] * (config.routing != "auto") + ["router_image"] * bool(config.router_image))
    if config.replicas > 1 and launch.gpu_count:
        notes.append(f"Each of the {config.replicas} pods takes {counted(launch.placement.count, 'GPU')}.")
    if given and config.replicas > 1:
        unused = f"Without a router, {given} can have no effect: the cluster's Service spreads the connections."
        warnings.append(Notice("ignored_setting", unused))
    elif given:
        notes.append(f"One server needs no router, and so no {given}.")
    return replace(launch, notes=tuple(notes), warnings=tuple(warnings))


def with_router(members: Sequence[Launch], config: ServerConfig, host: Host, runtime: Traits) -> Launch:
    """The launch of the whole endpoint. Only the router is published."""
    first = members[0]
    port = router.PORT if runtime.own_network else first.publish_port or host.free_port
    listen = f"{'0.0.0.0' if runtime.own_network else first.publish_host}:{port}"
    pool = router.Pool([f"127.0.0.1:{member.port}" for member in members], admits=router_limit(config, first.engine))
    front = runtime.load().adapt(front_of(first, config, runtime, listen, pool), config, host)
    how = (
        "keeps a conversation on its replica, and sends other requests"
        if config.routing == "auto"
        else "sends requests"
    )
    notes = [f"{len(members)} replicas run behind HAProxy, which {how} to the least busy."]
    notes += [f"Replica {n} takes {share}." for n, member in enumerate(members, 1) if (share := _share_of(member))]
    limit = f"{first.engine} has no queue limit, so HAProxy refuses more than {pool.admits} open requests for it."
    notes = notes * (len(members) > 1) + [limit] * bool(pool.admits)
    return replace(
        first,
        routing=config.routing,
        front=front,
        members=tuple(replace(m, replicas=1, publish_host="127.0.0.1", publish_port=None) for m in members),
        notes=(*notes, *first.notes),
        warnings=tuple(dict.fromkeys(notice for member in members for notice in member.warnings)),
    )


def front_of(member: Launch, config: ServerConfig, runtime: Traits, listen: str, pool: router.Pool) -> Launch:
    """The router's launch. It has none of the replicas' secrets, files or devices."""
    if config.router_image and not runtime.uses_image:
        raise InputError("router_image is set, but the replicas run as processes, and so does the router. Drop it.")
    return Launch(
        engine=router.PROGRAM,
        runtime=member.runtime,
        model=member.model,
        dialect=member.dialect,
        image=config.router_image or router.IMAGE if runtime.uses_image else None,
        program=(router.PROGRAM,),
        args=(),
        port=int(listen.rpartition(":")[2]),
        wrapper=router.wrapper(config.routing, listen, pool, member.health_path, member.drain_s),
        admits=pool.admits,
        drain_s=member.drain_s,
        publish_host=member.publish_host,
        publish_port=member.publish_port,
        health_path=member.health_path,
        folders=member.folders,
        runtime_config=member.runtime_config,
    )


def _share_of(member: Launch) -> str:
    placement = member.placement
    if placement.cpus:
        return f"CPU {','.join(map(str, placement.cpus))}"
    if placement.vendor and not placement.gpus:
        return counted(placement.count, "GPU")
    return ", ".join(map(selection.describe, placement.gpus))
