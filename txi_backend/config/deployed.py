"""A measured server's settings as they are deployed. Every best.yaml, `txi up` and export gets them from here."""

from collections.abc import Mapping
from typing import Any

from txi_backend.config.server import ServerConfig

Chosen = Mapping[str, int | str]
"""The settings that txi chose for a launch. A flag without a setting of its own is `engine_args.NAME`."""

UNCAPPED = 65536
"""How many requests a server admits while it is measured under a load that has no cap."""
_ADMITTED, _FEWEST_ADMITTED, _HEADROOM = "max_concurrent_requests", 512, 4


def for_deployment(chosen: Chosen, open_inputs: int) -> dict[str, int | str]:
    """The chosen settings, less the endless queue of a search. `open_inputs` is the most that the load had open."""
    bounded = {_ADMITTED: max(_FEWEST_ADMITTED, _HEADROOM * open_inputs)} if chosen.get(_ADMITTED) == UNCAPPED else {}
    return {**chosen, **bounded}


def as_settings(chosen: Chosen, engine_args: Mapping[str, Any] | list[str]) -> dict[str, Any]:
    """The chosen settings by their fields' names. Flags join the user's `engine_args`, in the form that those have."""
    settings: dict[str, Any] = {name: value for name, value in chosen.items() if "." not in name}
    flags = {name.removeprefix("engine_args."): value for name, value in chosen.items() if name not in settings}
    if flags and isinstance(engine_args, list):
        words = (word for name, value in flags.items() for word in (f"--{name}", value) if word is not True)
        settings["engine_args"] = [*engine_args, *map(str, words)]
    elif flags:
        settings["engine_args"] = {**engine_args, **flags}  # type: ignore[dict-item]
    return settings


def with_chosen(config: ServerConfig, chosen: Chosen) -> ServerConfig:
    return config.model_copy(update=as_settings(chosen, config.engine_args))


def best_settings(chosen: Chosen, engine_args: Mapping[str, Any] | list[str], open_inputs: int) -> dict[str, Any]:
    """What a best.yaml lays over the winner's config, by dotted name. Random weights only served the search."""
    settings = as_settings(for_deployment(chosen, open_inputs), engine_args) | {"no_weights": False}
    return {f"server.{name}": value for name, value in settings.items()}
