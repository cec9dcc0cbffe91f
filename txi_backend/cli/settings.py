"""Turns the command line into config settings. Flags win over --set, which wins over the config file."""

from typing import Any

from txi_backend.cli.options import Given
from txi_backend.cli.output import say
from txi_backend.config.loading import LoadedConfig, load_config
from txi_backend.config.reading import parse_assignment, parse_value
from txi_backend.config.run import RunConfig
from txi_backend.core.secrets import is_secret_name
from txi_backend.errors import InputError
from txi_backend.running.variants import Variant, expand


def variants_of(given: Given) -> list[Variant]:
    """The variants of the config that the command line describes."""
    return expand(*loaded_config(given))


def loaded_config(given: Given) -> LoadedConfig:
    settings = command_line(given)
    axes = dict(map(_axis, settings.pop("matrix"))) if "matrix" in given.flags else {}
    return load_config(given.config, settings, axes, say)


def deployed_run(given: Given) -> RunConfig:
    """The config for a command that starts one server, with all that the config's workload needs of it."""
    from txi_backend.api.deployment import deployed

    return deployed(single_run(given), given.config)


def single_run(given: Given) -> RunConfig:
    """The config for a command that uses one server."""
    variants = variants_of(given)
    if any(variant.run.server != variants[0].run.server for variant in variants):
        raise InputError("this command takes one server, but the config's matrix has several; pin it with --set")
    for notice in variants[0].notices:
        say(f"warning: {notice.message}")
    return variants[0].run


def command_line(given: Given) -> dict[str, Any]:
    """The settings that MODEL, --set and the flags give, by dotted config key."""
    settings: dict[str, Any] = {}
    for text in given.assignments:
        name, value = parse_assignment(text, "--set")
        literal = (is_secret_name(name.rpartition(".")[2]) and value not in ("false", "null")) or ".headers." in name
        settings[name] = value if literal else parse_value(value)
    settings |= given.flags
    if given.model:
        settings["server.model"] = given.model
    if str(given.flags.get("server.gpus")).isdecimal():  # As for Docker, a bare number is a count.
        settings["server.gpus"] = int(settings["server.gpus"])
    if "workload.extra_body" in given.flags:
        settings["workload.extra_body"] = parse_value(settings["workload.extra_body"])
    if "load.search_by" in given.flags:
        settings["load.search"] = True
    if "workload.headers" in given.flags:
        for header in settings.pop("workload.headers"):
            name, colon, value = header.partition(":")
            if not colon:
                raise InputError("--header takes 'NAME: VALUE'")
            settings[f"workload.headers.{name.strip()}"] = value.strip()
    return settings


def _axis(text: str) -> tuple[str, list[Any]]:
    name, values = parse_assignment(text, "--vary")
    if any(mark in values for mark in "[{'\""):
        return name, parse_value(f"[{values}]")
    return name, [parse_value(value.strip()) for value in values.split(",")]
