"""The part of Hydra that benchmark configs use: a defaults list and sweeper parameters. OmegaConf interpolates.

Hydra itself needs the schemas and plugins of the tool that the files were written for, and reads only UTF-8.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from txi_backend.config.reading import Tree, overlaid, parse_value, read_file, read_text
from txi_backend.core.display import value_at
from txi_backend.errors import InputError

_SCHEMAS = ("benchmark", "experiment", "inference_config")
_GROUPS = ("backend", "scenario", "launcher", "benchmark")
_DEEPEST = 20
_MOST_JOBS = 1000
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|\[[^\]]*\]|\{[^}]*\}|[^,])+""")


class HydraRun:
    """One run's config, which remembers what was read from it. Only what is read is interpolated, as in Hydra."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._taken: set[str] = set()
        self._config: DictConfig | None = None

    def take(self, name: str, default: Any = None) -> Any:
        """The value at a dotted name, or the default if it is absent or null."""
        self._taken.add(name)
        value = value_at(self.tree, name)
        if "${" in str(value) or "???" in str(value):
            self._taken.update(_REFERENCE.findall(str(value)))
            value = self._resolved(name)
        return default if value is None else value

    def keys(self, name: str) -> list[str]:
        section = value_at(self.tree, name) or {}
        if not isinstance(section, dict):
            raise InputError(f"{name} must hold keys and values, not a {type(section).__name__}; check its indentation")
        return [str(key) for key in section]

    def has(self, name: str) -> bool:
        return value_at(self.tree, name) is not None

    def left(self, under: str = "") -> Iterator[str]:
        """The names that have a value and were never read. A whole unread section counts as one name."""
        for key, value in (value_at(self.tree, under) if under else self.tree).items():
            name = f"{under}.{key}" if under else str(key)
            if isinstance(value, dict) and name not in self._taken and self._entered(name):
                yield from self.left(name)
            elif name not in self._taken and value is not False and value not in (None, {}, []):
                yield name

    def _entered(self, name: str) -> bool:
        return any(taken.startswith(f"{name}.") for taken in self._taken)

    def _resolved(self, name: str) -> Any:
        try:
            if self._config is None:
                self._config = OmegaConf.create(self.tree, flags={"allow_objects": True})
            value = OmegaConf.select(self._config, name, throw_on_missing=True)
            return (
                OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                if OmegaConf.is_config(value)
                else value
            )
        except MissingMandatoryValue:
            raise InputError(f"{name} is ???, a required value; write one, or give it with --set") from None
        except (OmegaConfBaseException, RecursionError) as error:
            reason = str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"cannot work out {name}: {reason}; set what it refers to, or write the value itself. "
                "${hydra.*} and ${now:*} exist only under Hydra"
            ) from None


def jobs(path: Path, overrides: Mapping[str, Any]) -> list[HydraRun]:
    """One run per point of the sweep. An override pins a swept parameter."""
    tree = _composed(path, path.parent, {}, ())
    sweeper = HydraRun(tree)
    params = tree["hydra"]["sweeper"].pop("params") if sweeper.keys("hydra.sweeper.params") else {}
    axes = {str(name).lstrip("+"): _swept(str(name), values) for name, values in params.items()}
    axes = {f"{name}.name" if name in _GROUPS else name: values for name, values in axes.items()}
    axes |= {name: [value] for name, value in overrides.items()}
    if (count := math.prod(map(len, axes.values()))) > _MOST_JOBS:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {_MOST_JOBS:,}; split it")
    return [
        HydraRun(overlaid(tree, dict(zip(axes, point, strict=True)))) for point in itertools.product(*axes.values())
    ]


def _swept(name: str, given: object) -> list[Any]:
    if not isinstance(given, str):
        return [given]
    values: list[Any] = []
    if match := re.fullmatch(r"range\((\d{1,9})(?:,(\d{1,9})(?:,([1-9]\d*))?)?\)", "".join(given.split())):
        values = list(range(*(int(number) for number in match.groups() if number))[: _MOST_JOBS + 1])
    elif (call := re.fullmatch(r"(\w+)\((.*)\)", given.strip(), re.DOTALL)) is None or call[1] == "choice":
        values = [parse_value(item.strip()) for item in _ITEM.findall(call[2] if call else given) if item.strip()]
    if not values:
        raise InputError(f"cannot read the sweep of {name}; write its values as a,b,c or range(START,STOP,STEP)")
    return values


def _composed(path: Path, root: Path, choices: dict[str, Any], trail: tuple[Path, ...]) -> Tree:
    """The file merged with its defaults list. `choices` are the including files' overrides, which beat its own."""
    if path.resolve() in trail or len(trail) > _DEEPEST:
        raise InputError(f"{path.name} includes itself; remove it from a defaults list")
    own, trail = read_file(path), (*trail, path.resolve())
    entries = own.pop("defaults", None) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
        raise InputError(f"defaults in {path.name} must be a list of file names and `group: option` pairs")
    pairs = [pair for entry in entries for pair in (entry.items() if isinstance(entry, dict) else [("", entry)])]
    pairs = [(str(key).split(), option) for key, option in pairs]
    for words, option in pairs:
        if "override" in words:
            choices.setdefault(words[-1].lstrip("/"), option)

    # Hydra walks the list backwards, so that a later file's override reaches an earlier file's group.
    layers = [] if "_self_" in entries else [own]
    for words, option in reversed(pairs):
        group = words[-1].lstrip("/") if words else ""
        if not words:
            layers.append(own if option == "_self_" else _included(option, path, root, choices, trail))
        elif "override" not in words and not group.startswith("hydra/") and (option := choices.get(group, option)):
            if (file := _file(root / group, str(option))).is_file():
                layers.append(_packaged(file, root, choices, trail))
            elif group in _GROUPS:
                layers.append({group: {"name": option}})
            elif "optional" not in words:
                raise InputError(f"defaults in {path.name} names {file}, which does not exist; copy it there")
    tree: Tree = {}
    for layer in reversed(layers):
        tree = _merged(tree, layer)
    return tree


def _included(name: str, by: Path, root: Path, choices: dict[str, Any], trail: tuple[Path, ...]) -> Tree:
    file = _file(root if name.startswith("/") else by.parent, name.lstrip("/"))
    if file.is_file():
        same_package = file.parent == by.parent
        return (_composed if same_package else _packaged)(file, root, choices, trail)
    if by.parent != root and by.parent.name in _GROUPS:  # A group's file extends one of the group's schemas.
        return {"name": name.rpartition("/")[2]}
    if name in _SCHEMAS:
        return {}
    raise InputError(f"defaults in {by.name} names {file}, which does not exist; copy it there with the config")


def _packaged(file: Path, root: Path, choices: dict[str, Any], trail: tuple[Path, ...]) -> Tree:
    """The tree of a file in a group's folder, under that group's key unless its header names another."""
    tree = _composed(file, root, choices, trail)
    header = re.search(r"^#\s*@package\s+(\S+)", read_text(file), re.MULTILINE)
    folders = Path(os.path.relpath(file.parent, root)).parts
    package = header[1] if header else ".".join(name for name in folders if name != "..")
    return tree if package in ("", "_global_") else overlaid({}, {package: tree})


def _file(folder: Path, name: str) -> Path:
    return folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")


def _merged(under: Tree, over: Tree) -> Tree:
    tree = dict(under)
    for name, value in over.items():
        both = isinstance(value, dict) and isinstance(tree.get(name), dict)
        if both or value is not None or not isinstance(tree.get(name), dict):  # A bare `backend:` adds nothing.
            tree[name] = _merged(tree[name], value) if both else value
    return tree
