"""Turns the user's settings, `engine_args` and `environment` into a server's command line and variables."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from txi_backend.config.server import ServerConfig
from txi_backend.core.secrets import is_secret_name, mask_args, mask_value, remember_within
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.devices.discovery import VISIBILITY_VARIABLES
from txi_backend.serving.engines.base import Draft, Engine
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models.budget import flag_name
from txi_backend.serving.runtimes import RUNTIMES

HANDLED_ELSEWHERE = frozenset(
    {"model", "task", "revision", "no_weights", "model_kwargs"}  # the model's source
    | {"engine", "runtime", "image", "engine_args", "environment", "host", "ports", "sharded", "check_fit"}  # the plan
    | {"device", "device_ids", "gpus", "devices", "host_root", "busy_gpu"}  # the choice of GPUs
    | {"connection_timeout", "first_request_timeout", "replicas", "routing", "router_image"}  # the launch
)
"""Every other field of ServerConfig, a new one included, has to be taken from the draft."""

_ESSENTIAL = (
    *("dtype", "pooling", "quantize", "kv_cache_dtype", "served_name", "speculation"),
    *("num_shard", "pipeline_parallel", "data_parallel", "expert_parallel"),
)
"""Without these the user would get another model or server, or one that clients cannot name."""

_ASKS_NOTHING: dict[str, object] = {
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "api_key": False,
    "expert_parallel": False,
}
_ASKS_NOTHING |= dict.fromkeys(("num_shard", "pipeline_parallel", "data_parallel"), 1)
_CONTAINER_ONLY = ("shm_size", "memory_limit", "volumes")
_HONOURED_KWARGS = ("trust_remote_code", "torch_dtype", "dtype", "revision")
_REPEATABLE = ("--middleware",)
"""Flags whose values add up, so that those in `engine_args` do not replace txi's."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def with_model_kwargs(config: ServerConfig) -> ServerConfig:
    """The config with those `model_kwargs` that are settings under another name moved to their fields."""
    update: dict[str, Any] = {"trust_remote_code": config.remote_code or None}
    if given := config.model_kwargs.get("dtype") or config.model_kwargs.get("torch_dtype"):
        dtype = str(given).removeprefix("torch.")
        if dtype not in ("auto", "float16", "bfloat16", "float32"):
            raise InputError(f"model_kwargs names the dtype {dtype}. Use float16, bfloat16 or float32.")
        if dtype != "auto":
            if config.dtype not in (None, "auto", dtype):
                raise InputError(f"dtype is {config.dtype}, but model_kwargs says {dtype}. Drop one of them.")
            update["dtype"] = dtype
    return config.model_copy(update=update)


def given_settings(config: ServerConfig, model: ModelInfo) -> dict[str, Any]:
    """What the user asked of the engine and the runtime."""
    if config.pooling and model.job != "embed":
        raise InputError(f"pooling applies only to embeddings, and {model.name} does {model.task}. Drop pooling.")
    settings = {
        name: value
        for name, field in ServerConfig.model_fields.items()
        if name not in HANDLED_ELSEWHERE
        and (value := getattr(config, name)) != field.get_default(call_default_factory=True)
        and value != _ASKS_NOTHING.get(name)
    }
    return settings | {f"model_kwargs.{key}": "" for key in config.model_kwargs if key not in _HONOURED_KWARGS}


def settle_leftovers(draft: Draft) -> None:
    """Refuse or warn about each setting that no one took."""
    for name, value in draft.settings.items():
        if name == "api_key":
            raise InputError(
                f"{draft.title} has no API key. Keep it on 127.0.0.1, or set api_key to false to publish it open."
            )
        if name in _ESSENTIAL:
            raise InputError(f"{name} is {value}, which {draft.title} cannot honour. Drop it, or use another engine.")
        # What an engine lacks is already off.
        if value is False or (name == "speculate" and value == 0):
            continue
        if name in _CONTAINER_ONLY and draft.in_container:
            reason = "this runtime sets no limits on memory"
        elif name in _CONTAINER_ONLY:
            reason = "the server runs as a process, not in a container"
        elif name in RUNTIMES:
            reason = f"the runtime is not {name}"
        else:
            reason = f"{draft.title} has no such setting"
        draft.warnings.append(Notice("ignored_setting", f"{name} has no effect: {reason}."))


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
    """`engine_args` replace txi's automatic flags, and may not contradict a setting.

    A flag that takes a value is left out if they set it to false, which suits an older program that lacks it.
    """
    extra = to_flags(engine_args, engine)
    if draft.is_replaced("--api-key"):
        raise InputError("An API key in engine_args would lock txi out of the server. Give it as api_key.")
    for flag, setting in draft.owners.items():
        if draft.is_replaced(flag):
            raise InputError(f"engine_args has {flag}, but txi sets that from {setting}. Drop one of the two.")
    words = list(draft.positional)
    pairs = engine_args.items() if isinstance(engine_args, Mapping) else ()
    unwanted = {flag_name(key) for key, value in pairs if value is False}
    for flag, value in draft.flags.items():
        if flag in _REPEATABLE:
            words += [flag, str(value)]
        elif flag_name(flag) in unwanted and value is not None and flag not in draft.owners:
            draft.reasons[flag] = f"engine_args leaves out txi's own {flag} {value}."
        elif draft.is_replaced(flag):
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


def _text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, bool | dict | list) else str(value)


def variable_values(entries: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables in `environment` that have a value, of their own or from the host."""
    pairs = (entry.partition("=") for entry in entries)
    return {name: given if equals else environ[name] for name, equals, given in pairs if equals or name in environ}


def forward_variables(
    entries: Sequence[str], environ: Mapping[str, str], engine: Engine, draft: Draft
) -> dict[str, str]:
    """Put the user's variables over the draft's, and return the secret ones instead."""
    secrets = {}
    for position, entry in enumerate(entries, 1):
        name, equals, given = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in given:
            raise InputError(f"Entry {position} of environment is not a variable. Write NAME or NAME=value.")
        value = given if equals else environ.get(name)
        if name in VISIBILITY_VARIABLES:
            twice = f"{name} is not forwarded: txi chooses the GPUs, and a second mask would hide them. Use device_ids."
            draft.warnings.append(Notice("ignored_setting", twice))
        elif value is None:
            draft.warnings.append(Notice("ignored_setting", f"environment names {name}, which is not set."))
        elif name == engine.key_variable:
            raise InputError(f"{name} in environment would lock txi out of the server. Give the key as api_key.")
        elif name in draft.owners:
            raise InputError(
                f"environment has {name}, but txi sets that from {draft.owners[name]}. Drop one of the two."
            )
        elif is_secret_name(name) or mask_value(value) != value:
            remember_within({"environment": {name: value}})
            draft.env.pop(name, None)
            secrets[name] = value
        else:
            draft.env[name] = value
            draft.reasons.pop(name, None)
    return secrets


def not_inherited(environ: Mapping[str, str], engine: Engine) -> tuple[str, ...]:
    """The host's variables that would change a process's GPUs or flags."""
    return tuple(
        sorted(name for name in environ if name in VISIBILITY_VARIABLES or re.fullmatch(engine.reads_env, name))
    )
