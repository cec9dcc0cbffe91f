"""Reads config files and `--set` values into plain data, and lays one over the other."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from txi_backend.config.server import SPECULATION_METHODS
from txi_backend.core.display import value_at
from txi_backend.core.text import text_of
from txi_backend.errors import InputError

Tree = dict[str, Any]

FORMAT = 1
LARGEST_BYTES = 1 << 20
_LARGEST_VALUES = 100_000
_ODD_SPACE = re.compile(
    r"""^[ \t-]*+(?:["']?[\w.-]++["']? *(?:(?=\s+[:=])|[:=] *+(?:[^\s"'#]++ *+(?=[^\S\n]*+(?:#|$)))?))?"""
    r"[\xa0\u2000-\u200b\u202f\u3000]",
    re.MULTILINE,
)
"""A space that no format takes for one, in a line's indentation, around its key, or after a value of one word."""
_PATHS = ("server.model", "server.model.merge", "server.tokenizer", "workload.dataset", "workload.tokenizer")


def read_text(path: Path) -> str:
    """The text of a config file, which may be in UTF-8 with or without a BOM, UTF-16, or Windows-1252."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}; check the path") from None
    if len(data) > LARGEST_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a config; if it holds prompts, use --dataset")
    return text_of(data, path)


def read_file(path: Path) -> Tree:
    """The data of a YAML, JSON or TOML file, by its suffix. Errors never quote a line, which may hold a secret."""
    text, suffix = read_text(path), path.suffix.lower()
    if odd := _ODD_SPACE.search(text):
        line, name = text.count("\n", 0, odd.end()) + 1, unicodedata.name(odd[0][-1]).lower()
        raise InputError(
            f"{path}, line {line}: a {name} (U+{ord(odd[0][-1]):04X}) stands where a plain space belongs, as often "
            "in text that is copied from a web page; retype the spaces there"
        )
    try:
        if suffix == ".toml":
            tree: Any = tomllib.loads(text)
        else:
            tree = json.loads(text, object_pairs_hook=_unique) if suffix == ".json" else _load_yaml(text, path)
        _check_size(tree)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}; fix the file") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a config; check that it is the right file") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no settings; a config starts like `server: {{model: NAME}}`")
    return {str(name): value for name, value in tree.items()}


def _load_yaml(text: str, name: object) -> Any:
    from txi_backend.config.yaml_text import load_yaml  # Its library is slow to import, and most commands need none.

    return load_yaml(text, name)


def _unique(pairs: list[tuple[str, Any]]) -> Tree:
    tree: Tree = {}
    for name, value in pairs:
        if name in tree:
            raise ValueError(f"{name!r} is given twice")
        tree[name] = value
    return tree


def _check_size(tree: object) -> None:
    """Refuse a huge tree. A few lines of YAML aliases can stand for billions of values, or for a cycle."""
    pending = [tree]
    for _ in range(_LARGEST_VALUES):
        if not pending:
            return
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise ValueError(f"it holds more than {_LARGEST_VALUES:,} values")


def own_format(tree: Tree, path: Path) -> Tree:
    """The sections of a txi config file. A relative path means the file beside the config, where there is one."""
    tree = {name: value for name, value in tree.items() if value is not None}
    if (version := tree.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {version!r}, and this txi reads {FORMAT}; upgrade txi-backend")
    for dotted, value in possible_paths(tree).items():
        if value and len(value) < 255 and (path.parent / value).exists():
            tree = overlaid(tree, {dotted: str(path.parent / value)})
    return tree


def possible_paths(tree: Tree) -> dict[str, str]:
    """The settings that may name a file or a folder. An image does only if its name says so."""
    is_file = str(value_at(tree, "server.image")).endswith((".sif", ".sqsh"))
    names: tuple[str, ...] = (*_PATHS, "server.image") if is_file else _PATHS
    if value_at(tree, "server.speculation") not in SPECULATION_METHODS:
        names = (*names, "server.speculation")
    return {dotted: value for dotted in names if isinstance(value := value_at(tree, dotted), str)}


def parse_value(text: str) -> Any:
    """A value typed on the command line, read as YAML would. Only brackets make a list or a mapping."""
    try:
        value = _load_yaml(text, "the value")
    except (InputError, ValueError, RecursionError):
        if text.startswith(("[", "{")):
            raise InputError(
                "a value that starts with a bracket must be valid YAML or JSON; check its quotes"
            ) from None
        return text
    structured = text.startswith(("[", "{", "'", '"'))
    return value if structured or not (isinstance(value, str | list | dict) or "#" in text) else text


def parse_assignment(text: str, flag: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not all(name.strip().split(".")):
        raise InputError(f"{flag} takes NAME=VALUE, such as {flag} server.dtype=bfloat16")
    return name.strip(), value


def overlaid(tree: Tree, settings: Mapping[str, Any]) -> Tree:
    """A copy of the tree with values set by dotted name."""
    tree = dict(tree)
    for dotted, value in settings.items():
        *parents, last = dotted.split(".")
        branch = tree
        for name in parents:
            if isinstance(inner := branch.get(name), list):
                raise InputError(f"cannot set {dotted}, because {name} is a list; set the whole list")
            branch[name] = dict(inner) if isinstance(inner, dict) else {}
            branch = branch[name]
        branch[last] = value
    return tree
