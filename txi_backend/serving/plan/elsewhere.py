"""Plans for another machine or a later time: for `txi plan --assume-gpu`, and for a server that is deployed."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from txi_backend.config.deployed import for_deployment, with_chosen
from txi_backend.config.server import ServerConfig
from txi_backend.core.display import show_bytes
from txi_backend.core.files import cache_dir
from txi_backend.core.secrets import is_secret_name
from txi_backend.core.types import Demand, Notice, TaskKind
from txi_backend.errors import InputError
from txi_backend.serving import router
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.devices.layout import layout_of
from txi_backend.serving.devices.request import read_request, with_nodes
from txi_backend.serving.facts import Daemon, Host, Inventory, ModelInfo
from txi_backend.serving.images import is_ours
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.cards import assumed_gpus, find_card
from txi_backend.serving.models.sources import inspect_model
from txi_backend.serving.plan import plan
from txi_backend.serving.plan.network import published, with_api_key
from txi_backend.serving.plan.replicas import front_of, gpus_of_each, router_limit
from txi_backend.serving.runtimes import Traits, observe, traits_of

PORT = 8000
_OF_THE_ROUTER: dict[str, object] = {"routing": "auto", "router_image": None}
"""The router's settings as the plan of a pod needs them."""
_DOWNLOAD_BYTES_PER_S = 10e6
"""A slow link, so that no health check ends a server that is still downloading its model."""


def plan_assumed(
    config: ServerConfig, text: str, model: ModelInfo, demand: Demand | None = None, *, portable: bool = False
) -> Launch:
    """Return the launch on a Linux host that has Docker and the idle GPUs of `text`, such as `h100:2`.

    It takes all of them, unless the config selects GPUs or sets the number of shards.
    """
    gpus, request = assumed_gpus(text), read_request(config)
    if request.cpu or (request.amd and gpus[0].vendor != "amd"):
        asked = "the CPU" if request.cpu else "an AMD GPU"
        raise InputError(f"--assume-gpu is {text}, but device, devices or gpus asks for {asked}. Drop one of them.")
    if not (request.gpus or request.device_ids or request.render_nodes or _has_shards(config)):
        config = config.model_copy(update={"gpus": len(gpus)})
    card = find_card(gpus[0].name)
    arch = "arm64" if card and card.key == "gh200" else "amd64"  # A GH200 comes with its own Arm CPU.
    daemon = Daemon(address="", version="", arch=arch, nvidia_runtime=True)
    host = Host(Inventory(gpus), arch, daemon, dict(os.environ), cache_dir(), free_port=8000, spare_port=8001)
    launch = plan(with_api_key(config, for_benchmark=bool(demand)), host, model, demand, portable=portable)

    kind = f"{gpus[0].name} ({show_bytes(gpus[0].memory_bytes or 0)})"
    message = f"The hardware is assumed: {len(gpus)} x {kind}, idle, on an {arch} Linux host."
    if not card:
        message += " A size stands for an NVIDIA GPU of unknown generation, so the image may not suit it."
    message += f" Paths {'and device nodes ' if launch.placement.devices else ''}may differ on a real one."
    return replace(launch, warnings=(*launch.warnings, Notice("assumed_hardware", message)))


class Traffic(NamedTuple):
    """What a config's workload and load ask of a server that is deployed."""

    demand: Callable[[TaskKind], Demand]
    open_inputs: int = 0
    """The most inputs that were open at once, if it has been measured."""


def sized_for(config: ServerConfig, traffic: Traffic) -> ServerConfig:
    """The config with all that a benchmark of this traffic would get on this machine."""
    host, _ = observe(config)
    model = inspect_model(config, cache_dir())
    launch = plan(with_api_key(config), _idle(host, host.inventory), model, traffic.demand(model.job))
    return _with_needs(config, launch, traffic)


def _with_needs(config: ServerConfig, launch: Launch, traffic: Traffic) -> ServerConfig:
    return with_chosen(config, for_deployment(launch.sized, traffic.open_inputs))


def _idle(host: Host, inventory: Inventory) -> Host:
    """The server starts later, so a GPU that is in use now, perhaps by the one that it replaces, counts as idle."""
    idle = tuple(replace(gpu, used_bytes=0, holders=()) for gpu in inventory.gpus)
    return replace(host, inventory=replace(inventory, gpus=idle))


def plan_lasting(
    config: ServerConfig, runtime: Traits, assume_gpu: str | None = None, traffic: Traffic | None = None
) -> Launch:
    """Plan for this runtime, whichever the config names, with the GPUs of this machine or those of `assume_gpu`."""
    uses_gpus_here, given = traits_of(config.runtime).sees_gpus, config
    is_service = runtime.scheduled and runtime.own_network
    if needs_router := is_service and config.replicas_on_host > 1:  # It was measured behind one.
        config = _of_one_pod(config, assume_gpu)
    elif not is_service and config.replicas > config.replicas_on_host:
        config = _of_all_pods(config)
    config = with_api_key(config.model_copy(update={"runtime": runtime.name}))
    address, port = published(config)
    port = port or PORT
    model = inspect_model(config.model_copy(update={"no_weights": False}), cache_dir())
    if model.source == "merge" and not model.path.is_dir():
        raise InputError("the models are not merged yet, and an export cannot do that. Run `txi check` on them first.")
    by_name = [entry for entry in config.environment if "=" not in entry]
    settings = {
        "no_weights": False,
        "environment": _environment(config, model),
        **({"host": None, "ports": None} if is_service else {"host": address, "ports": {"80/tcp": port}}),
    }
    lasting = config.model_copy(update=settings)
    if assume_gpu is not None:
        planned = partial(plan_assumed, text=assume_gpu, model=model, portable=runtime.portable)
    else:
        host, _ = observe(lasting)
        inventory = discover(config.host_root, os.environ) if is_service and uses_gpus_here else host.inventory
        planned = partial(plan, host=_idle(host, inventory), model=model, portable=runtime.portable)
    if traffic:
        lasting = _with_needs(lasting, planned(lasting, demand=traffic.demand(model.job)), traffic)
    launch = planned(lasting)
    if limit := router_limit(given, launch.engine) if is_service else None:
        launch = planned(lasting.model_copy(update=_OF_THE_ROUTER | {"max_concurrent_requests": None}))
    launch = replace(launch, publish_port=port, warnings=(*launch.warnings, *_doubts(config, launch, runtime)))
    launch = _from_environment(launch, by_name)
    launch = _portable(launch, config) if runtime.portable else launch
    if needs_router or limit:
        pool = router.Pool([f"replicas:{launch.port}"], admits=limit)  # The deployment gives them their name.
        front = front_of(launch, given, runtime, f"0.0.0.0:{router.PORT}", pool)
        launch = replace(launch, front=front, routing=given.routing)
    return launch


def _of_one_pod(config: ServerConfig, assume_gpu: str | None) -> ServerConfig:
    """The config for Kubernetes, whose GPUs are those of one replica. Fewer GPUs than replicas can only mean that."""
    request = read_request(config)
    ask = request.gpus or request.device_ids
    present = assumed_gpus(assume_gpu) if assume_gpu else discover(config.host_root, os.environ).gpus
    if (ask and ask.every) or "/dev/dri" in request.render_nodes:
        total = len(present)
    elif ask or request.render_nodes:
        total = len(request.render_nodes) or (ask.count or len(ask.ids) if ask else 0)
    else:
        total = len(present) if assume_gpu and not _has_shards(config) else 0
    update = {**_OF_THE_ROUTER}
    if total >= config.replicas:
        update |= {"gpus": gpus_of_each(total, config.replicas), "device_ids": None}
        update |= {"devices": list(with_nodes(request, ()).devices) or None}
    return config.model_copy(update=update)


def _of_all_pods(config: ServerConfig) -> ServerConfig:
    """A config for Kubernetes as one for a single host, whose GPUs are those of all replicas."""
    request = read_request(config)
    each = (ask := request.gpus or request.device_ids) and (ask.count or len(ask.ids))
    return config.model_copy(update={"gpus": each * config.replicas, "device_ids": None}) if each else config


def _has_shards(config: ServerConfig) -> bool:
    return bool(layout_of(config).shards or config.sharded is False)


def _environment(config: ServerConfig, model: ModelInfo) -> list[str]:
    """The config's variables, none of them unset, and the Hub in which the model was found if it is another one."""
    names = {entry.partition("=")[0] for entry in config.environment}
    is_on_hub = any(each.source == "hub" for each in model.parts)
    hub = os.environ.get("HF_ENDPOINT") if is_on_hub and "HF_ENDPOINT" not in names else None
    entries = [entry if "=" in entry or entry in os.environ else f"{entry}=" for entry in config.environment]
    return [*entries, f"HF_ENDPOINT={hub}"] if hub else entries


def _from_environment(launch: Launch, names: list[str]) -> Launch:
    """The launch without this machine's values of the variables that the config only names."""
    plain = [name for name in names if name in launch.env and not is_secret_name(name)]
    env = {name: value for name, value in launch.env.items() if name not in plain}
    members = tuple(_from_environment(member, names) for member in launch.members)
    return replace(launch, env=env, optional_env=tuple(plain), members=members)


def _portable(launch: Launch, config: ServerConfig) -> Launch:
    """The launch with what its own download needs, and without the ids of GPUs that the config does not name."""
    downloads = [model for model in launch.model.parts if model.source == "hub"]
    download_s = sum(size for model in downloads for size in model.sizes.values()) / _DOWNLOAD_BYTES_PER_S
    token = ("HF_TOKEN",) if downloads and "HF_TOKEN" not in launch.secret_env else ()
    request = read_request(config)
    is_named = any(ask and (ask.ids or ask.every) for ask in (request.gpus, request.device_ids))
    placement = launch.placement if is_named else replace(launch.placement, request_ids=())
    if not is_named and config.replicas_on_host > 1 and launch.placement.request_ids:
        # A count would give every replica the first GPUs.
        numbers = tuple(gpu.number for gpu in placement.gpus)
        placement = replace(placement, request_ids=numbers or launch.placement.request_ids)
    return replace(
        launch,
        placement=placement,
        members=tuple(_portable(member, config) for member in launch.members),
        optional_env=(*launch.optional_env, *token),
        startup_timeout_s=config.connection_timeout + download_s,
    )


def _doubts(config: ServerConfig, launch: Launch, runtime: Traits) -> list[Notice]:
    """Where the export differs from what was measured, or needs something from this machine."""
    doubts = []
    if config.no_weights:
        real = "no_weights is left out: the export serves the model's real weights."
        doubts.append(Notice("ignored_setting", real))
    paths = [mount.source for mount in launch.mounts if mount.source.startswith("/")]
    if (
        runtime.portable
        and any(each.source != "hub" for each in (launch.model, launch.model.draft_model) if each)
        and paths
    ):
        where = "every node" if runtime.scheduled else "the machine that runs it"
        advice = "Put it on the Hub for an export that runs anywhere."
        doubts.append(Notice("not_portable", f"The model is local, so {where} needs {', '.join(paths)}. {advice}"))
    if launch.image and is_ours(launch.image):
        advice = "Build it there with `txi image build`, or push it to a registry and name it with --image."
        doubts.append(Notice("not_portable", f"{launch.image} is in no registry. {advice}"))
    is_said = any(notice.code == "gpu_unused" for notice in launch.warnings)
    if not (launch.placement.vendor or is_said) and config.device is None and config.gpus is None:
        advice = "For GPUs that are not here, add --assume-gpu, as in h100:2. If the CPU is meant, add --device cpu."
        doubts.append(Notice("gpu_unused", f"The export runs on the CPU. {advice}"))
    return doubts
