"""Works out which servers the variants need, plans their launches, and keeps one running while variants share it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from txi_backend.config.given import check_for_task, task_settings_used
from txi_backend.config.server import ServerConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.types import Reporter, Say
from txi_backend.errors import InputError, TxiError
from txi_backend.running.ready_server import ReadyServer, connected
from txi_backend.running.variants import Variant, by_server, demand_of

if TYPE_CHECKING:
    from txi_backend.serving.facts import ModelInfo
    from txi_backend.serving.launch import Launch
    from txi_backend.serving.runtimes import Traits

_MODEL_FIELDS = {"model", "engine", "task", "revision", "tokenizer", "no_weights", "model_kwargs"}
_MODEL_FIELDS |= {"speculation", "speculate"}
"""The settings that decide what a look at the model finds. Engines read different files of one model."""


@dataclass(frozen=True)
class ServerGroup:
    """One server and the variants that it serves. A server that already runs has neither a launch nor an error."""

    variants: list[Variant]
    launch: "Launch | None" = None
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
        if form and (exporter := _exporter(form)):
            config = config.model_copy(update={"runtime": exporter.name})
        key = config.model_dump_json(include=_MODEL_FIELDS)
        try:
            model = models[key] = models.get(key) or _inspect(config)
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
    from txi_backend.serving.launch import explained_args

    if not (exporter := _exporter(form)):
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


def _exporter(form: str) -> "Traits | None":
    from txi_backend.serving.runtimes import exporter_of

    return exporter_of(form)


def with_needs(variant: Variant) -> Variant:
    """The variant with its model and demand, which are looked up if it was not planned. Nothing is downloaded."""
    config = variant.run.server
    if variant.refusal:
        raise variant.refusal
    if not isinstance(config, ServerConfig):
        return variant
    model = variant.model or _inspect(config)
    check_for_task(run := variant.run_for(model.job), model.job)
    return replace(variant, model=model, demand=variant.demand or demand_of([run], model.job))


def _inspect(config: ServerConfig) -> "ModelInfo":
    from txi_backend.serving.models.sources import inspect_model

    return inspect_model(config, cache_dir())


def _plan_server(
    config: ServerConfig, model: "ModelInfo", variants: list[Variant], assume_gpu: str | None
) -> list[ServerGroup]:
    """The group that this server can serve, and a failed group for each variant that does not suit the model."""
    from txi_backend.serving.lifecycle import planned
    from txi_backend.serving.plan.elsewhere import plan_assumed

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
    from txi_backend.serving.runtimes import traits_for

    servers = [variant.run.server for variant in variants]
    if not all(isinstance(server, ServerConfig) and traits_for(server).scheduled for server in servers):
        raise InputError(
            "--parallel needs --runtime kubernetes, or --runtime slurm outside a job: "
            "on one machine, variants would disturb each other"
        )


class CurrentServer(ExitStack):
    """The one server that the runner uses at a time. A launched server is removed when the block ends."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter
        self._needs: object = None
        self._server: ReadyServer | TxiError | None = None

    def switch_to(self, variant: Variant) -> ReadyServer:
        """The variant's server, which starts only if the last variant needed another. Raises why it did not start."""
        config, headers = variant.run.server, variant.run.workload.headers
        needs = (config, variant.demand if isinstance(config, ServerConfig) else headers)
        if self._server is None or needs != self._needs:
            self.close()
            self._needs = needs
            try:
                server = connected(config, self._reporter, headers=headers, demand=variant.demand, model=variant.model)
                self._server = self.enter_context(server)
            except TxiError as error:
                self._server = error
        if isinstance(self._server, TxiError):
            raise self._server
        return self._server

    def discard_dead(self) -> None:
        """Remove a server that died, so that the next variant starts a new one. A failed start is not tried again."""
        if isinstance(self._server, ReadyServer):
            self._server = None
            self.close()
