"""`verify`, which tells whether two servers give the same answers. Those that txi launches run in turn."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from txi_backend.answers.checker import Subject, concurrency_of, judge_candidate, judge_reference, record_reference
from txi_backend.answers.recording import Recording
from txi_backend.answers.stored import check_savable, is_stored, load_answers, save_answers
from txi_backend.api.serve import LOGGING, Server
from txi_backend.config.given import TOLERANCE, check_for_task, read_tolerance
from txi_backend.config.loading import load_config, sections_of
from txi_backend.config.run import LoadConfig, RunConfig, WorkloadConfig
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.types import Reporter, TaskKind
from txi_backend.errors import InputError
from txi_backend.measuring.store.verification import FEWEST_PROBES, PROBES, RANDOM_WEIGHTS, Verification
from txi_backend.measuring.workloads.workload import check_workload
from txi_backend.running.listed_dataset import with_dataset_file
from txi_backend.running.ready_server import ReadyServer, connected
from txi_backend.running.server_groups import with_needs
from txi_backend.running.variants import Variant, expand
from txi_backend.serving.listing import list_endpoints

Side = Server | ServerConfig | AttachConfig | str | os.PathLike[str]
MOST_PROBES = 2000
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_ADDRESS = re.compile(r"\w+://|(localhost|[\w-]+(\.[\w-]+)+|\[[\w:]+\]):\d+(/|$)")
_SETTINGS = {
    *(f"workload.{name}" for name in ("dataset", "input_tokens", "output_tokens", "batch_size", "api", "extra_body")),
    *(
        "workload.headers",
        "workload.no_stream",
        "workload.ignore_eos",
        "workload.seed",
        "load.concurrency",
        "load.request_timeout",
    ),
}
"""The settings outside the `server` section that shape the probes."""


def verify(
    reference: Side,
    candidate: Side | None = None,
    *,
    save: str | os.PathLike[str] | None = None,
    tolerance: float | str = TOLERANCE,
    probes: int | None = None,
    api_key: str | None = None,
    **settings: Any,
) -> Verification:
    """Compare two servers' answers. Each is from `serve`, or is a URL, an endpoint's name, a config or a model.

    `save` keeps the reference's answers in a file, and needs no candidate. That file can later be the reference.
    `settings` are `dataset`, `input_tokens`, `output_tokens`, `batch_size`, `api`, `extra_body`, `headers`,
    `no_stream`, `ignore_eos`, `seed`, `concurrency` and `request_timeout`. Different answers are returned, with
    `passed` false; a server that fails to start raises `LaunchError`.
    """
    with with_dataset_file(settings, None) as settings:
        sections = sections_of(settings)
        given = {f"{name}.{key}": value for name in ("workload", "load") for key, value in sections.pop(name).items()}
        given |= sections | ({"server.api_key": api_key} if api_key else {})
        file = None if save is None else Path(save)
        return compare_sides(reference, candidate, given, LOGGING, tolerance=tolerance, probes=probes, save=file)


@dataclass(frozen=True)
class _Resolved:
    """The reference or the candidate. `running` is its server if txi need not launch one."""

    variant: Variant
    running: ReadyServer | None = None

    @property
    def job(self) -> TaskKind:
        if self.running:
            return self.running.target.job
        assert self.variant.model
        return self.variant.model.job

    @property
    def has_random_weights(self) -> bool:
        config = self.variant.run.server
        return self.running.has_random_weights if self.running else getattr(config, "no_weights", False)


def compare_sides(
    reference: Side,
    candidate: Side | None,
    settings: Mapping[str, Any],
    reporter: Reporter,
    *,
    tolerance: float | str | None,
    probes: int | None,
    save: Path | None = None,
) -> Verification:
    """`settings` are by dotted name, and apply to both sides. What is sure to fail is refused before any launch."""
    share = read_tolerance(tolerance)
    if probes is not None and (type(probes) is not int or not FEWEST_PROBES <= probes <= MOST_PROBES):
        raise InputError(f"probes is {probes!r}; give a number from {FEWEST_PROBES} to {MOST_PROBES:,}")
    for name in settings:
        if not name.startswith("server.") and ".".join(name.split(".")[:2]) not in _SETTINGS:
            raise InputError(f"{name} has no effect on a comparison of answers, which is always greedy; drop it")
    if _stored_file(candidate):
        raise InputError(f"{candidate} holds stored answers, which can only be the reference; put it first")
    if file := _stored_file(reference):
        if candidate is None or save or probes or "workload.seed" in settings:
            raise InputError(f"{file} already holds its probes; give a candidate, and no --save, --probes or --seed")
        return _compare_with_file(file, candidate, settings, reporter, share)
    if candidate is None and not save:
        raise InputError("give a candidate to compare with, or keep the reference's answers with --save FILE")
    if save:
        check_savable(save)
    sides = [reference] if candidate is None else [reference, candidate]
    runs = _runs_of(sides, settings, reporter)
    # One workload serves both: the reference's, unless only the candidate's config has one.
    source = next((run for run in runs if _states_length(run.workload)), runs[0])
    check_workload(source.workload)
    resolved = [_resolve(side, _with_workload(run, source), reporter) for side, run in zip(sides, runs, strict=True)]
    first, second = resolved[0], resolved[-1]
    if first.job != second.job:
        raise InputError(f"the reference is there to {first.job} and the candidate to {second.job}; set --task")
    check_for_task(first.variant.run_for(first.job), first.job)
    if first.has_random_weights or second.has_random_weights:
        return Verification(reason=RANDOM_WEIGHTS, tolerance=share, job=first.job)

    with _serving(first, "reference", reporter) as server:
        any_length = not _states_length(source.workload)
        usable = _within(server, second, any_length)
        recording = record_reference(
            usable, first.variant.run, reporter, probes=probes or PROBES, any_length=any_length, quotes=True
        )
    if not recording.probes:
        return Verification(reason=recording.problem or "", tolerance=share, job=first.job)
    if save:
        own = judge_reference(recording, share)
        done = f"{'Replaced' if save.exists() else 'Saved'} the answers in {save}"
        if own.passed:
            save_answers(save, recording, server.facts.model or server.target.model, first.variant.run.workload)
        reporter.say(done if own.passed else "No candidate could pass, so nothing was saved.")
        if candidate is None or not own.passed:
            return own
    return _judge(recording, second, reporter, share)


def _compare_with_file(
    file: Path, candidate: Side, settings: Mapping[str, Any], reporter: Reporter, tolerance: float
) -> Verification:
    [run] = _runs_of([candidate], settings, reporter)
    stored, recording, workload = load_answers(file, run.workload)
    load = run.load
    if not (load.concurrency or load.users or load.rate or load.search):
        load = load.model_copy(update={"concurrency": [recording.concurrency]})
    side = _resolve(
        candidate, _with_workload(run, run.model_copy(update={"workload": workload, "load": load})), reporter
    )
    if side.job != stored.job:
        kinds = f"the answers in {file} are from a model that is there to {stored.job}, and the candidate to {side.job}"
        raise InputError(f"{kinds}; give the file of this model, or set --task")
    if side.has_random_weights:
        return Verification(reason=RANDOM_WEIGHTS, tolerance=tolerance, job=side.job)
    reporter.say(f"The reference: the answers of {stored.model}, saved on {stored.saved_at.partition('T')[0]}")
    return _judge(recording, side, reporter, tolerance)


def _judge(recording: Recording, side: _Resolved, reporter: Reporter, tolerance: float) -> Verification:
    with _serving(side, "candidate", reporter) as server:
        return judge_candidate(recording, server.subject, side.variant.run, reporter, tolerance=tolerance, quotes=True)


def _stored_file(side: Side | None) -> Path | None:
    return Path(side) if isinstance(side, str | os.PathLike) and is_stored(side) else None


def _runs_of(sides: list[Side], settings: Mapping[str, Any], reporter: Reporter) -> list[RunConfig]:
    runs = [_run_of(side, settings, reporter) for side in sides]
    idle = [name for name in settings if not _suits_running(name)]
    if idle and not any(isinstance(run.server, ServerConfig) for run in runs):
        who = "both servers already run" if len(runs) > 1 else "the server already runs"
        raise InputError(f"{who}, so {idle[0]} has no effect; drop it")
    if "load.concurrency" in settings:  # It stands in place of a config's search, rate or users.
        kept = {"concurrency", "request_timeout"}
        runs = [run.model_copy(update={"load": LoadConfig(**run.load.model_dump(include=kept))}) for run in runs]
    return runs


def _suits_running(name: str) -> bool:
    return not name.startswith("server.") or name.split(".")[1] in AttachConfig.model_fields


def _states_length(workload: WorkloadConfig) -> bool:
    return bool(workload.dataset or workload.input_tokens or workload.output_tokens or workload.turns)


def _run_of(side: Side, settings: Mapping[str, Any], reporter: Reporter) -> RunConfig:
    """The config that a side stands for, with the settings that suit it."""
    file, server = None, side._ready.config if isinstance(side, Server) else side
    if isinstance(server, ServerConfig | AttachConfig):
        own = {name: value for name, value in settings.items() if not name.startswith("server.")}
        return expand(load_config(None, own).tree | {"server": server})[0].run
    if not isinstance(server, str | os.PathLike) or not (text := os.fspath(server).strip()):
        raise InputError(f"expected a URL, an endpoint's name, a config file or a model, not {side!r}")
    named: dict[str, Any] = {}
    if _ADDRESS.match(text):
        named = {"server.url": text}
    elif text.lower().endswith(_CONFIG_SUFFIXES):
        file = Path(text)
    else:
        named = {"server.name" if isinstance(side, str) and _is_endpoint(text) else "server.model": text}
    written = load_config(file).tree.get("server") if file else {name.partition(".")[2]: text for name in named}
    if isinstance(written, dict) and written.keys() & {"url", "name"}:
        settings = {name: value for name, value in settings.items() if _suits_running(name)}
    variants = expand(*load_config(file, {**settings, **named}, say=reporter.say))
    if any(variant.run.server != variants[0].run.server for variant in variants):
        raise InputError(f"{text} has a matrix of several servers; compare those with `txi bench -c FILE --verify`")
    for notice in variants[0].notices:
        reporter.warn(notice)
    return variants[0].run


def _is_endpoint(text: str) -> bool:
    return "/" not in text and any(server.lease.name == text for server in list_endpoints())


def _with_workload(run: RunConfig, source: RunConfig) -> RunConfig:
    """The run under the source's workload and load. Headers and extra fields belong to a server, and stay its own."""
    own = {"headers": run.workload.headers, "extra_body": run.workload.extra_body}
    return run.model_copy(update={"workload": source.workload.model_copy(update=own), "load": source.load})


def _resolve(side: Side, run: RunConfig, reporter: Reporter) -> _Resolved:
    """Reach a server that runs, or look at the model of one that txi will launch."""
    variant = Variant({}, run)
    if isinstance(side, Server):
        return _Resolved(variant, side._ready)
    if isinstance(run.server, AttachConfig):
        with connected(run.server, reporter, headers=run.workload.headers) as server:
            return _Resolved(variant, server)
    try:
        variant = with_needs(variant)
    except InputError as error:
        if side == run.server.model and "/" not in str(side) and not Path(str(side)).exists():
            raise InputError(f"{side!r} is none of your endpoints (see `txi ps`), and as a model: {error}") from None
        raise
    assert variant.demand
    # The server runs as it would be deployed: with the model's sampling defaults, and the engine's prefix cache.
    length = variant.demand.total_tokens if _states_length(run.workload) else None
    demand = replace(variant.demand, concurrency=concurrency_of(run), total_tokens=length, measures=False)
    return _Resolved(replace(variant, demand=replace(demand, ignore_eos=False, shared_prefixes=True)))


def _within(reference: ReadyServer, candidate: _Resolved, any_length: bool) -> Subject:
    """The reference, held to the candidate's routes, and to its lengths unless the user asked for a length."""
    ours = reference.target
    theirs = candidate.running.target if candidate.running else candidate.variant.run.server
    shared: dict[str, Any] = {"chat_only": ours.chat_only or getattr(theirs, "chat_only", False)}
    for name in ("max_input_tokens", "max_total_tokens") if any_length else ():
        shared[name] = min(filter(None, (getattr(ours, name), getattr(theirs, name, None))), default=None)
    return replace(reference.subject, target=replace(ours, **shared))


@contextmanager
def _serving(side: _Resolved, role: str, reporter: Reporter) -> Iterator[ReadyServer]:
    variant = side.variant
    reporter.say(f"The {role}: {variant.run.server.model_name}")
    if side.running:
        yield side.running
        return
    with connected(variant.run.server, reporter, demand=variant.demand, model=variant.model) as server:
        yield server
