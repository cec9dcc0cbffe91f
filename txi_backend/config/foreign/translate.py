"""Turns a config file of optimum-benchmark or llama-stack into txi's sections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from txi_backend.config.foreign import hydra, llama_stack, optimum
from txi_backend.config.reading import Tree, overlaid, own_format
from txi_backend.core.types import Notice
from txi_backend.errors import InputError

_OPTIMUM_SECTIONS = ("backend.", "scenario.", "launcher.", "benchmark.")

_MINIMUMS = ("load.requests", "load.duration", "load.stop_at")
_GPUS = ("server.device_ids", "server.gpus", "server.devices")
_DISPLACED = {
    "load.requests": _MINIMUMS,
    "load.duration": _MINIMUMS,
    "load.until_stable": ("load.stop_at",),
    "load.rate": ("load.concurrency",),
    "load.replay": ("load.concurrency", *_MINIMUMS),
    "load.search": ("load.concurrency",),
    "workload.dataset": ("workload.input_tokens",),
    **dict.fromkeys(_GPUS, ("server.device", *_GPUS)),
}
"""For each setting on the command line, the translated settings that are dropped because they would override it."""


def translate(
    path: Path, settings: Mapping[str, Any], *, is_optimum: bool
) -> tuple[Tree, dict[str, Any], tuple[Notice, ...]]:
    """The file's sections, the `settings` that are still to be laid over them, and any warnings.

    `settings` are the command line's, by dotted name. Those with optimum-benchmark's names are applied here.
    """
    theirs = {name: value for name, value in settings.items() if is_optimum and name.startswith(_OPTIMUM_SECTIONS)}
    ours = {name: value for name, value in settings.items() if name not in theirs}
    runs, idle = [], []
    try:
        for job in hydra.jobs(path, theirs):
            run, unused = optimum.translate(job) if is_optimum else llama_stack.translate(job, path.parent)
            runs.append(_without_displaced(run, ours))
            idle += unused
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    tree = _as_tree(runs, path, attached=bool(ours.keys() & {"server.url", "server.name"}))
    message = f"These keys of {path.name} have no meaning in txi, and were left out: {', '.join(dict.fromkeys(idle))}."
    return tree, ours, (Notice("ignored_setting", message),) if idle else ()


def _without_displaced(run: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    displaced = {name for given, value in settings.items() if value is not None for name in _DISPLACED.get(given, ())}
    if settings.get("server.device") == "cpu":
        displaced.update(_GPUS)
    return {name: value for name, value in run.items() if name not in displaced and name not in settings}


def _as_tree(runs: list[dict[str, Any]], path: Path, *, attached: bool) -> Tree:
    """The settings that the runs share, and the rest as a matrix of cases, since one swept key can set several."""
    trees = [own_format(overlaid({}, run), path) for run in runs]
    runs = [{f"{part}.{key}": value for part in tree for key, value in tree[part].items()} for tree in trees]
    names = dict.fromkeys(name for run in runs for name in run if not (attached and name.startswith("server.")))
    varied = [name for name in names if any(run.get(name) != runs[0].get(name) for run in runs)]
    tree = overlaid({}, {name: value for name, value in runs[0].items() if name not in varied})
    if varied:
        tree["matrix"] = {"cases": [{name: run[name] for name in varied if name in run} for run in runs]}
    return tree
