"""A config's server as it is deployed: for `txi up`, `run` and `check`, and as an export that runs without txi."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from txi_backend.config.given import for_task
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.display import counted
from txi_backend.core.types import Demand, Reporter, TaskKind
from txi_backend.errors import InputError
from txi_backend.measuring.reports.deploy import is_best, open_inputs
from txi_backend.measuring.store.folder import CONFIG, load_report
from txi_backend.measuring.store.results import Report
from txi_backend.running.variants import demand_of
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.launch import Launch, explained_args, make_workspace
from txi_backend.serving.lease import default_name
from txi_backend.serving.models.cards import find_card
from txi_backend.serving.plan.elsewhere import Traffic, plan_lasting, sized_for
from txi_backend.serving.runtimes import RUNTIMES, Traits, exporter_of

_NAME = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
"""What a Kubernetes Service may be called, which is stricter than the other formats."""


def deployed(run: RunConfig, source: Path | None) -> RunConfig:
    """The run whose server has all that its workload and load need. `source` is the config's file."""
    if isinstance(run.server, ServerConfig) and (traffic := _traffic(run, source)):
        return run.model_copy(update={"server": sized_for(run.server, traffic)})
    return run


def _traffic(run: RunConfig, source: Path | None) -> Traffic | None:
    """What the config says of its traffic. None if it has only a server."""
    if not (run.preset or run.workload.model_fields_set or run.load.model_fields_set):
        return None
    if (dataset := run.workload.dataset) and not Path(dataset).exists():
        if source and is_best(source):  # It holds what its workload needed.
            return None
        raise InputError(
            f"the server's launch depends on the workload, whose dataset {dataset} is not here. Bring that file, or "
            "remove the config's workload and load for a server without what they need"
        )
    report = _report_beside(source)

    def demand(job: TaskKind) -> Demand:
        return replace(demand_of([for_task(run, job)], job), measures=False)

    return Traffic(demand, open_inputs(report) if report else 0)


def _report_beside(source: Path | None) -> Report | None:
    if source and source.name == CONFIG:
        with suppress(InputError):
            return load_report(source.parent)
    return None


def export_server(
    run: RunConfig,
    form: str,
    reporter: Reporter,
    *,
    name: str | None = None,
    assume_gpu: str | None = None,
    source: Path | None = None,
) -> str:
    """The server in this format. `source` is the config's file; if a run saved it, that run's GPUs are assumed."""
    if not (runtime := exporter_of(form)):
        formats = ", ".join(known for traits in RUNTIMES.values() for known in traits.formats)
        raise InputError(f"there is no format {form!r}; use one of {formats}")
    if not isinstance(config := run.server, ServerConfig):
        raise InputError("txi did not launch that config's server, so it cannot export it; name a model")
    if name is not None and not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a deployment; use up to 63 small letters, digits and inner dashes")
    if assume_gpu is None and (assume_gpu := _gpus_of_run(config, source)):
        reporter.say(f"This machine has no GPU, so the export is for the run's: --assume-gpu {assume_gpu}")
    launch = plan_lasting(config, runtime, assume_gpu, _traffic(run, source))
    for notice in launch.warnings:
        reporter.warn(notice)
    make_workspace(launch)
    stem = default_name(config.served_name or config.model_name)
    name = name or (stem if _NAME.fullmatch(stem) else f"model-{stem}")
    text = runtime.load().deployment(form, launch, name)
    _explain(launch, runtime, name, config.served_name, reporter)
    return text


def _gpus_of_run(config: ServerConfig, source: Path | None) -> str | None:
    """The GPUs of the run that saved this config, as `--assume-gpu` takes them. None if this machine has its own."""
    report = _report_beside(source)
    gpus = report.server.devices if report and config.device != "cpu" and config.gpus != 0 else []
    if gpus and not discover(config.host_root, {}).gpus and not (config.device_ids or config.gpus):
        card = find_card(str(gpus[0].get("name")))
        return f"{card.key}:{len(gpus)}" if card else None
    return None


def _explain(launch: Launch, runtime: Traits, name: str, served_name: str | None, reporter: Reporter) -> None:
    """Say where clients reach the server, and which variables it needs."""
    is_service = runtime.scheduled and runtime.own_network
    place = f"the Service {name}" if is_service else "its node" if runtime.scheduled else launch.publish_host
    model = repr(served_name) if served_name else f"{launch.model.name!r}, unless --served-name gives another"
    reporter.say(
        f"Clients reach {launch.engine} at {place}, on port {launch.publish_port}. The model's name is {model}."
    )
    needed = [*launch.secret_env, *explained_args(launch)]
    if launch.front:
        reporter.say(f"That is HAProxy, in front of {counted(launch.replicas, 'replica')}.")
    if runtime.submits and launch.api_key:
        reporter.say("The job takes its API key from API_KEY. Without one, it makes a key and saves it beside its log.")
        needed = [key for key in needed if launch.secret_env.get(key) != launch.api_key]
    origin = f"the Secret {name}" if is_service else "the environment"
    if needed:
        reporter.say(f"It does not start without these from {origin}: {', '.join(needed)}.")
    if launch.optional_env:
        reporter.say(f"It takes these from {origin}, if they are there: {', '.join(launch.optional_env)}.")
