"""Checks on a config that is about to be run. A saved report is spared them, so that it always opens."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from txi_backend.config.base import parse_given_share
from txi_backend.config.limits import check_limits
from txi_backend.config.presets import PRESETS
from txi_backend.config.run import RunConfig, WorkloadConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.secrets import MASK, masked_settings
from txi_backend.core.types import Notice, TaskKind
from txi_backend.errors import InputError

TOLERANCE = 0.05
"""How far agreement may lie below the noise floor, unless the user says otherwise."""

_GENERATION_ONLY = ("output_tokens", "temperature", "top_p", "top_k", "eos_token_id", "beam_width")
_ONLY_FOR_GENERATORS = {*_GENERATION_ONLY, "api", "no_stream", "ignore_eos"}
_NEEDLESS = {"no_stream": "--no-stream", "ignore_eos": "--no-ignore-eos"}
"""Switches that ask for what a model that generates nothing does anyway."""


class Unused(NamedTuple):
    """A setting that will have no effect."""

    key: str
    message: str
    misleading: bool = True
    """Whether the run would measure something other than what was asked for. That is an error, and not a warning."""

    @property
    def notice(self) -> Notice:
        return Notice("ignored_setting", self.message)


def given_run(tree: dict[str, Any]) -> RunConfig:
    """The run that these sections describe. Refuses a setting that would be misread or could not work."""
    run = RunConfig(**tree)
    check_limits(run)
    load, server = run.load, run.server
    if masked := next(masked_settings(tree), None):
        how = "--header" if masked.startswith("workload.headers.") else f"--set {masked}=VALUE, or in the file"
        raise InputError(f"{masked} holds {MASK}, since it was masked when it was saved; give it again with {how}")
    if isinstance(tree.get("load"), dict) and "max_error_rate" in tree["load"]:
        parse_given_share(tree["load"]["max_error_rate"], "max_error_rate")
    for objective in run.objectives:
        if objective.metric == "error_rate":
            parse_given_share(objective.text.partition("<")[2].removeprefix("="), "the SLO on error_rate")
    if load.search and load.rate and load.search_by != "rate":
        raise InputError(f"a search by {load.search_by} sends at no fixed rate; drop --rate, or use --search-by rate")
    if load.pods > 1 and not (server.runtime == "kubernetes" if isinstance(server, ServerConfig) else server.name):
        raise InputError("--pods needs --runtime kubernetes; on one machine, use --workers")
    return run


def read_tolerance(tolerance: float | str | None) -> float:
    return TOLERANCE if tolerance is None else parse_given_share(tolerance, "the tolerance")


def unused_settings(run: RunConfig) -> Iterator[Unused]:
    """The load settings that will have no effect, whatever the server."""
    load = run.load
    given, changed = load.model_fields_set, load.model_dump(exclude_defaults=True).keys()
    for name, values in (("concurrency", load.concurrency), ("rate", load.rate), ("users", load.users)):
        if load.search and values and len(values) > 1:
            rest = ", ".join("unlimited" if value is None else f"{value:g}" for value in values[1:])
            first = "number of users" if name == "users" else name
            message = f"A search takes only the first {first} and chooses its own loads, so it does not use {rest}."
            yield Unused(f"load.{name}", message, misleading=False)
    if "search_by" in changed and not load.search:
        yield Unused("load.search_by", "search_by has no effect without a search; add --search, or drop search_by.")
    for name in () if load.search else changed & {"target_rate", "target_users"}:
        flag = f"--{name.replace('_', '-')}"
        yield Unused(f"load.{name}", f"{flag} sizes a fleet from a capacity; add --search, or drop {flag}.")
    if "arrival" in given and not (load.rate or (load.search and load.search_by == "rate")):
        advice = "drop it, since --replay sets the times" if load.replay else "add --rate, or drop --arrival"
        yield Unused("load.arrival", f"--arrival has no effect without a rate; {advice}.", "arrival" in changed)
    if "burstiness" in given and load.arrival != "bursty":
        message = f"--burstiness has no effect on {load.arrival} arrivals; add --arrival bursty, or drop --burstiness."
        yield Unused("load.burstiness", message, "burstiness" in changed)
    if run.workload.think_time and run.workload.turns == 1 and (load.rate or load.replay):
        message = "--think-time has no effect on conversations of one turn that arrive on a schedule; raise --turns."
        yield Unused("workload.think_time", message)
    if "stop_at" in changed and load.until_stable:
        yield Unused("load.stop_at", "stop_at has no effect with --until-stable; drop one of them.")
    elif "stop_at" in changed and not (load.requests and load.duration):
        message = "stop_at has no effect without both --requests and --duration; give both, or drop stop_at."
        yield Unused("load.stop_at", message)


def task_settings_used(run: RunConfig, kind: TaskKind) -> set[str]:
    """The given workload settings that this kind of model uses and the other kind would not."""
    usable = _ONLY_FOR_GENERATORS if kind == "generate" else {"batch_size"}
    return usable & run.workload.model_dump(exclude_defaults=True).keys()


def for_task(run: RunConfig, kind: TaskKind, used_by_others: Collection[str] = ()) -> RunConfig:
    """The run without the settings that are meant for the other kind of model: in a matrix, or with `any_task`."""
    spare = {*used_by_others, *(("output_tokens", "temperature") if run.workload.any_task else ())}
    spare &= {"batch_size"} if kind == "generate" else _ONLY_FOR_GENERATORS
    if run.workload.api != "chat":  # Every kind of model has the other routes.
        spare.discard("api")
    workload = run.workload.model_copy(update={name: WorkloadConfig.model_fields[name].default for name in spare})
    return run.model_copy(update={"workload": workload})


def check_for_task(run: RunConfig, kind: TaskKind) -> tuple[Notice, ...]:
    """Refuse settings that this kind of model cannot use, and return a warning for each that is only needless."""
    workload, why = run.workload, f"the server's job is to {kind}"
    if run.preset and (kind == "generate") != bool(PRESETS[run.preset].unstreamed_slo):
        fit = [name for name, preset in PRESETS.items() if (kind == "generate") == bool(preset.unstreamed_slo)]
        raise InputError(f"{why}, which the preset {run.preset} is not for; use --preset {' or '.join(fit)}")
    for objective in run.objectives:
        if objective.streamed and (kind != "generate" or workload.no_stream):
            reason = "--no-stream asks for whole replies" if kind == "generate" else why
            raise InputError(f"{objective.text} needs streamed tokens, but {reason}; put the limit on latency instead")
    if kind == "generate":
        if (size := workload.batch_size or 1) > 1:
            raise InputError(
                f"batch_size is {size}, but a generation request holds one prompt and the server forms its "
                f"own batches; drop --batch-size, and use --concurrency {size} instead"
            )
        return ()
    if workload.turns:
        raise InputError(f"{why}, so it holds no conversations; use --concurrency in place of --users and --turns")
    changed = workload.model_dump(exclude_defaults=True)
    if changed.get("beam_width") == 1:
        del changed["beam_width"]
    if flags := [f"--{name.replace('_', '-')}" for name in _GENERATION_ONLY if name in changed]:
        need = "" if flags == ["--output-tokens"] else ", and sampling settings need a generation model"
        raise InputError(f"{why}, so it generates no tokens{need}; drop {' and '.join(flags)}")
    if workload.api == "chat":
        raise InputError(f"{why}, so it has no chat route; drop --api")
    needless = [flag for name, flag in _NEEDLESS.items() if name in changed]
    return tuple(Notice("ignored_setting", f"{flag} has no effect, since {why}.") for flag in needless)
