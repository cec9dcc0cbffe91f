"""Builds one config from a file and the settings that are laid over it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from txi_backend.config.reading import Tree, overlaid, own_format, read_file
from txi_backend.config.run import LoadConfig, WorkloadConfig
from txi_backend.config.server import AttachConfig
from txi_backend.config.upgrade import is_of_a_run, upgrade_config
from txi_backend.core.types import Notice, Say

LLAMA_STACK_KEYS = {"inference_config", "model_inference_config", "impl_config", "impl_type"}
OPTIMUM_KEYS = {"defaults", "backend"}
_AT_THE_TOP = ("preset", "label")


class LoadedConfig(NamedTuple):
    tree: Tree
    """The sections in txi's own format, not yet validated."""
    notices: tuple[Notice, ...] = ()


def load_config(
    file: Path | None,
    overrides: Mapping[str, Any] | None = None,
    axes: Mapping[str, list[Any]] | None = None,
    say: Say = lambda line: None,
) -> LoadedConfig:
    """Read a file of txi's or of another tool's, and lay `overrides` and more `axes` of a matrix over it.

    Both are keyed by dotted names. The file's top-level keys tell which tool it was written for.
    """
    overrides, axes = dict(overrides or {}), axes or {}
    tree, notices = read_file(file) if file else {}, tuple[Notice, ...]()
    is_foreign = "server" not in tree and bool(tree.keys() & (LLAMA_STACK_KEYS | OPTIMUM_KEYS))
    is_saved = file and ("format" in tree or is_of_a_run(file))
    if file and is_foreign:
        from txi_backend.config.foreign.translate import translate

        tree, overrides, notices = translate(file, overrides, is_optimum=not tree.keys() & LLAMA_STACK_KEYS)
    elif file:
        tree = _for_load(own_format(tree, file), {*overrides, *axes}, overrides)

    if overrides.keys() & {"server.url", "server.name"} and isinstance(server := tree.pop("server", None), dict):
        kept = {"api_key", "task", *(["connection_timeout"] if "url" in server else [])}
        tree["server"] = {key: server[key] for key in server.keys() & kept}
        if server.keys() - AttachConfig.model_fields.keys():
            say(f"The launch settings in {file} are not used, since the server already runs.")
    tree = overlaid(tree, overrides)
    if isinstance(matrix := tree.get("matrix") or {}, dict):
        tree["matrix"] = _pinned(matrix, overrides, axes)
    if file and is_saved:
        tree, notices = upgrade_config(tree, file, overrides)
    return LoadedConfig(tree, notices)


def _for_load(tree: Tree, given: set[str], overrides: Mapping[str, Any]) -> Tree:
    """A file's sections for the load that is asked for. Its section `search` is added to `load` only in a search.

    Imported traffic is replayed, or searched by its rate, unless the command line names another kind of load.
    """
    if not isinstance(search := tree.get("search"), dict) or not isinstance(load := tree.get("load", {}), dict):
        return tree
    tree = {name: section for name, section in tree.items() if name != "search"}
    searches = overrides.get("load.search", load.get("search"))
    dropped = {"replay"} if searches or "load.rate" in given else set()
    if searches:
        load = load | search
        by_users = "load.target_users" in given and "load.search_by" not in given
        if by_users or overrides.get("load.search_by", "rate") != "rate":
            dropped |= {"search_by", "rate", "arrival", "burstiness"}
        dropped |= {"target_rate"} if "load.target_users" in given else set()
        dropped |= {"burstiness"} if overrides.get("load.arrival", "bursty") != "bursty" else set()
        dropped |= {"slo"} if "preset" in {*given, *tree} else set()
    return tree | {"load": {name: value for name, value in load.items() if name not in dropped}}


def _pinned(matrix: Tree, overrides: Mapping[str, Any], axes: Mapping[str, list[Any]]) -> Tree:
    """The matrix with the new axes. An override pins a setting that the file varies."""
    matrix = {name: values for name, values in matrix.items() if name not in overrides}
    if isinstance(cases := matrix.get("cases"), list) and all(isinstance(case, dict) for case in cases):
        matrix["cases"] = [{name: case[name] for name in case if name not in {*overrides, *axes}} for case in cases]
    return matrix | dict(axes)


class _Keywords(WorkloadConfig):
    """Lets a misspelt keyword be matched against the load's names too."""

    other_names = (*LoadConfig.model_fields, *_AT_THE_TOP)


def sections_of(keywords: Mapping[str, Any]) -> Tree:
    """Sort keyword arguments into the `workload` and `load` sections. A preset and a label stay at the top."""
    load = {name: value for name, value in keywords.items() if name in LoadConfig.model_fields}
    workload = {name: value for name, value in keywords.items() if name not in {*load, *_AT_THE_TOP}}
    _Keywords(**workload)
    return {"workload": workload, "load": load} | {name: keywords[name] for name in _AT_THE_TOP if name in keywords}
