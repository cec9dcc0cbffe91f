"""Finds the settings with which a server that is planned without a load gets the flags that a load gave it."""

from collections.abc import Callable
from pathlib import Path

from txi_backend.serving.engines.base import Draft

_ROUNDS = 3


def settings_for(wanted: Draft, plain: Callable[[dict[str, int | str]], Draft]) -> dict[str, int | str]:
    """`plain` describes the server without a load and with some more settings. Those that make it `wanted` result.

    The flags are compared, so whatever an engine derives from a load is kept without the engine saying so.
    """
    chosen: dict[str, int | str] = {}
    for _ in range(_ROUNDS):  # One setting may change what the engine chooses for another.
        has = plain(chosen)
        missing = dict(
            _setting(wanted, flag)
            for flag, value in wanted.flags.items()
            if not (wanted.is_replaced(flag) or has.is_replaced(flag)) and has.flags.get(flag, False) != value
        )
        if not missing:
            break
        # Settings come before flags, which may follow from them.
        chosen |= {name: value for name, value in missing.items() if "." not in name} or missing
    return chosen | _name_of(wanted)


def _setting(draft: Draft, flag: str) -> tuple[str, int | str]:
    """The setting that gives a flag its value. txi's own limits take only numbers."""
    value, in_engine_args = draft.flags[flag], f"engine_args.{flag.removeprefix('--')}"
    if value and value.isdecimal():
        return draft.mapped.get(flag, in_engine_args), int(value)
    return in_engine_args, True if value is None else value


def _name_of(draft: Draft) -> dict[str, int | str]:
    """A saved config names a local model by its whole path, so the name that clients used has to be kept beside it."""
    flag = next((flag for flag, setting in draft.mapped.items() if setting == "served_name"), None)
    is_relative = draft.model.source == "folder" and not Path(draft.model.name).is_absolute()
    if flag and is_relative and flag not in draft.owners and not draft.is_replaced(flag):
        return {"served_name": str(draft.flags[flag])}
    return {}
