"""The command line: the engine's flags, with the user's `engine_args` after them."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from txi_backend.config.secrets import mask_args
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft, Engine


def to_flags(engine_args: Mapping[str, Any] | Sequence[str], engine: Engine) -> list[str]:
    """A list as it is. From a mapping: true is a bare switch, false and null are nothing, and 0 is a value."""
    if not isinstance(engine_args, Mapping):
        return list(engine_args)
    words = []
    for key, value in engine_args.items():
        name, dot, rest = key.partition(".")
        flag = key if key.startswith("-") else f"--{name.replace('_', engine.word_separator)}{dot}{rest}"
        if isinstance(value, bool) and flag not in engine.valued_switches:
            words += [flag] * value
        elif isinstance(value, list | tuple):
            items = [_text(item) for item in value]
            if items:
                words += [flag, engine.list_separator.join(items)] if engine.list_separator else [flag, *items]
        elif value is not None:
            words += [flag, _text(value)]
    return words


def flag_values(engine_args: Mapping[str, Any] | Sequence[str], engine: Engine) -> dict[str, str]:
    found = {}
    for word, following in pairwise([*to_flags(engine_args, engine), ""]):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            found[engine.aliases.get(name, name)] = value if equals else following
    return found


def command_line(draft: Draft, engine: Engine, engine_args: Mapping[str, Any] | Sequence[str]) -> tuple[str, ...]:
    """`engine_args` replace txi's automatic flags, and may not contradict a setting."""
    extra = to_flags(engine_args, engine)
    theirs = set(map(_identity, draft.theirs))
    if "api-key" in theirs:
        raise InputError("An API key in engine_args would lock txi out of the server. Give it as api_key.")
    for flag, setting in draft.owners.items():
        if _identity(flag) in theirs:
            raise InputError(f"engine_args has {flag}, but txi sets that from {setting}. Drop one of the two.")
    words = list(draft.positional)
    for flag, value in draft.flags.items():
        if _identity(flag) in theirs:
            draft.reasons[flag] = f"engine_args replaces txi's own {' '.join(filter(None, (flag, value)))}."
        else:
            words += [flag] if value is None else [flag, value]
    if engine.splits_arguments and draft.in_container:
        for word, shown in zip(extra, mask_args(extra), strict=True):
            if re.search(r"\s", word):
                raise InputError(
                    f"{engine.title}'s images split arguments at spaces, which would break {shown!r}. "
                    "Give it in environment, under the flag's name in upper case."
                )
    return (*words, *extra)


def _identity(flag: str) -> str:
    """The same for every spelling of a flag, and for its negation."""
    return flag.replace("_", "-").removeprefix("--").removeprefix("no-")


def _text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, bool | dict | list) else str(value)
