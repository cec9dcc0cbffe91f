"""Works out which servers the variants need, and plans their launches."""

from dataclasses import dataclass, replace

from txi_backend.config.given import check_for_task, task_settings_used
from txi_backend.config.server import ServerConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.types import Reporter, Say
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.workloads.tokenizer import find_tokenizer
from txi_backend.running.variants import Variant, by_server, demand_of
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.launch import Launch, explained_args
from txi_backend.serving.lifecycle import planned, prefetch
from txi_backend.serving.models.sources import inspect_model
from txi_backend.serving.plan.elsewhere import plan_assumed
from txi_backend.serving.runtimes import exporter_of, traits_for

_MODEL_FIELDS = {"model", "engine", "task", "revision", "tokenizer", "no_weights", "model_kwargs"}
_MODEL_FIELDS |= {"speculation", "speculate"}
"""The settings that decide what a look at the model finds. Engines read different files of one model."""


@dataclass(frozen=True)
class ServerGroup:
    """One server and the variants that it serves. A server that already runs has neither a launch nor an error."""

    variants: list[Variant]
    launch: Launch | None = None
    error: TxiError | None = None


def plan_servers(variants: list[Variant], form: str | None = None, assume_gpu: str | None = None) -> list[ServerGroup]:
    """Plan every launch without starting any. A format of export, such as `compose`, decides the runtime.

    With `assume_gpu`, such as `h100:2`, the plans are for a host with those GPUs and not for this machine.
    """
    models: dict[str, ModelInfo] = {}
    groups, inspected = [], []
    used: set[str] = set()
    for shared in by_server(variants):
        config = shared[0].run.server
        if not isinstance(config, ServerConfig):
            groups.append(ServerGroup(shared))
            continue
        if form and (exporter := exporter_of(form)):
            config = config.model_copy(update={"runtime": exporter.name})
        key = config.model_dump_json(include=_MODEL_FIELDS)
        try:
            model = models[key] = models.get(key) or inspect_model(config, cache_dir())
        except TxiError as error:
            groups.append(_failed(shared, error))
            continue
        inspected.append((config, model, shared))
        used.update(*(task_settings_used(variant.run, model.job) for variant in shared))
    for config, model, shared in inspected:
        marked = [replace(each, used_in_matrix=frozenset(used)) for each in shared]
        groups += _plan_server(config, model, marked, assume_gpu)
    return sorted(groups, key=lambda group: group.variants[0].number)


def export_servers(groups: list[ServerGroup], form: str, warn: Say) -> str:
    """The planned launches as a Docker command, a Compose file or manifests. Empty if `form` is none of these."""
    if not (exporter := exporter_of(form)):
        return ""
    if not all(group.launch or group.error for group in groups):
        raise InputError("that server already runs, so there is no launch to export; name a model")
    runtime, launches = exporter.load(), [group.launch for group in groups if group.launch]
    for launch in launches:
        for notice in launch.warnings:
            warn(notice.message)
        for variable in explained_args(launch):
            if variable.startswith("TXI_ARGUMENT"):
                warn(f"The export holds no secret, so it needs {variable}.")
        if not all(transfer.repo and runtime.export_downloads_model for transfer in launch.transfers):
            warn("txi itself brings this model to the other machine, which an export cannot do.")
    if launches:
        warn(
            "This export carries the limits of the benchmark that was planned. For a server to keep, use `txi export`."
        )
    return runtime.export(form, launches) if launches else ""


def with_needs(variant: Variant) -> Variant:
    """The variant with its model and demand, which are looked up if it was not planned. Nothing is downloaded."""
    config = variant.run.server
    if variant.refusal:
        raise variant.refusal
    if not isinstance(config, ServerConfig):
        return variant
    model = variant.model or inspect_model(config, cache_dir())
    check_for_task(run := variant.run_for(model.job), model.job)
    demand = None if variant.is_deployed else variant.demand or demand_of([run], model.job)
    return replace(variant, model=model, demand=demand)


def _plan_server(
    config: ServerConfig, model: ModelInfo, variants: list[Variant], assume_gpu: str | None
) -> list[ServerGroup]:
    """The group that this server can serve, and a failed group for each variant that does not suit the model."""
    suited, refused, notices = [], [], list(variants[0].notices)
    for variant in variants:
        try:
            notices += check_for_task(variant.run_for(model.job), model.job)
            suited.append(variant)
        except InputError as error:
            refused.append(_failed([variant], error))
    if not suited:
        return refused
    try:
        demand = demand_of([variant.run_for(model.job) for variant in suited], model.job)
        suited = [replace(variant, model=model, demand=demand) for variant in suited]
        launch = (
            planned(config, demand, model) if assume_gpu is None else plan_assumed(config, assume_gpu, model, demand)
        )
    except TxiError as error:
        return [_failed(suited, error), *refused]
    return [ServerGroup(suited, replace(launch, warnings=(*dict.fromkeys(notices), *launch.warnings))), *refused]


def _failed(variants: list[Variant], error: TxiError) -> ServerGroup:
    """A group that cannot be planned. Only bad input is final: a busy GPU, say, may be free when its turn comes."""
    refusal = error if isinstance(error, InputError) else None
    return ServerGroup([replace(variant, refusal=refusal) for variant in variants], error=error)


def check_parallel(variants: list[Variant], parallel: int) -> None:
    """Refuse to run servers at the same time unless a scheduler keeps them apart."""
    if parallel == 1:
        return
    servers = [variant.run.server for variant in variants]
    if not all(isinstance(server, ServerConfig) and traits_for(server).scheduled for server in servers):
        raise InputError(
            "--parallel needs --runtime kubernetes, or --runtime slurm outside a job: "
            "on one machine, variants would disturb each other"
        )


def fetch_for(variant: Variant, reporter: Reporter) -> tuple[Variant, Launch]:
    """Fetch all that the variant needs, so that it can run offline. Returns it with its model, and its launch."""
    variant = with_needs(variant)
    assert isinstance(variant.run.server, ServerConfig)
    launch = prefetch(variant.run.server, reporter, variant.demand, variant.model)
    if tokenizer := variant.run.workload.tokenizer:
        find_tokenizer(tokenizer, None, "")
    return replace(variant, model=launch.model), launch
