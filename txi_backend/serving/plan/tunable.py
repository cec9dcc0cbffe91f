"""What `txi tune` may change about a planned server, and whether two plans start the same one."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil

from txi_backend.config.deployed import as_settings
from txi_backend.config.server import ServerConfig
from txi_backend.serving.devices.layout import Layout, layout_of
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.base import Engine
from txi_backend.serving.engines.knobs import KINDS, Knob, Situation
from txi_backend.serving.engines.support import Level
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.budget import flag_name
from txi_backend.serving.models.fit import estimate
from txi_backend.serving.models.layers import language_config
from txi_backend.serving.plan.command import flag_values

_OFFLOAD_SHARE = 0.5
"""The share of the host's memory that the KV caches of all GPUs together may overflow into."""
_LAYOUT_SETTINGS = ("num_shard", "sharded", "pipeline_parallel", "data_parallel", "expert_parallel")
_ADDRESSES = ("port", "master-port", "shard-uds-path")


def knobs_for(
    config: ServerConfig, launch: Launch, gpus: int = 1, checkpoints: Sequence[ModelInfo] = ()
) -> tuple[Knob, ...]:
    """The knobs of the launch's engine, by their kind, without any candidate that would change what the user set.

    `config` is the user's own, `gpus` the most that one server may take, and `checkpoints` is from `find_checkpoints`.
    """
    engine = ENGINES[launch.engine]
    situation = Situation(
        config,
        launch.model,
        launch.placement,
        most_gpus=gpus,
        checkpoints=tuple(each for each in checkpoints if _loads(engine, each, config, launch)),
        sized=launch.sized,
        in_image=bool(launch.image),
        offload_gib=_offload_gib(config, engine, launch, gpus),
    )
    given, knobs = set(_given(config, engine)), []
    for knob in sorted(engine.knobs(situation), key=lambda knob: KINDS.index(knob.kind)):
        free = tuple(each for each in knob.candidates if given.isdisjoint(each.settings))
        if len(free) > (knob.kind == "layout"):
            knobs.append(replace(knob, candidates=free))
    return tuple(knobs)


def overrides(config: ServerConfig, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of some candidates by their names in a config. Flags and variables join the user's own."""
    prefix = "environment."
    variables = [f"{name.removeprefix(prefix)}={value}" for name, value in settings.items() if name.startswith(prefix)]
    others = {name: value for name, value in settings.items() if not name.startswith(prefix)}
    if isinstance(config.engine_args, list):  # A list reaches the engine as it is written.
        others = {_dashed(name): value for name, value in others.items()}
    merged = as_settings(others, config.engine_args)
    merged |= {"environment": [*config.environment, *variables]} if variables else {}
    return {f"server.{name}": value for name, value in merged.items()}


def identity(launch: Launch) -> Hashable:
    """Equal for launches of the same server, whatever their ports and GPUs, and whatever defaults they spell out."""
    engine, model, placement = ENGINES[launch.engine], launch.model, launch.placement
    defaults = {"--dtype": language_config(model.configs).get("dtype"), **engine.defaults(model, placement)}
    if defaults["--dtype"] == "float32":  # Most engines load such a model in 16 bits, unless they are told otherwise.
        del defaults["--dtype"]
    usual = {(flag_name(name), _plain(value)) for name, value in defaults.items()}
    ignored = {*placement.process_env, *placement.container_env, engine.key_variable}
    variables = {name: value for name, value in {**launch.env, **launch.secret_env}.items() if name not in ignored}
    said = {(flag_name(name), _plain(value)) for name, value in (*_flags(launch.args, engine), *variables.items())}
    return (
        (launch.engine, launch.runtime, launch.image, launch.replicas, launch.shm_size, launch.memory_limit),
        launch.front and launch.front.admits,
        tuple((str(each.path), each.revision) for each in model.parts),
        (placement.vendor, placement.count, tuple(sorted(gpu.name for gpu in placement.gpus))),
        frozenset(pair for pair in said - usual if pair[0] not in _ADDRESSES),
        frozenset(launch.mounts),
        frozenset(launch.overlay.files.items() if launch.overlay else ()),
    )


def _dashed(setting: str) -> str:
    field, dot, flag = setting.partition(".")
    return field + dot + flag_name(flag)


def _flags(args: Sequence[str], engine: Engine) -> list[tuple[str, str]]:
    """Each flag with all the words that follow it. Those before the first flag have an empty name."""
    groups = [[""]]
    for word in args:
        if re.match(r"--?[A-Za-z]", word):
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return [(engine.aliases.get(name, name), " ".join(words)) for name, *words in groups]


def _plain(value: object) -> str | float:
    return float(text) if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text := str(value)) else text


def _given(config: ServerConfig, engine: Engine) -> Iterator[str]:
    """The settings that the user gave, as candidates name them. Every config has a model, which may be quantized."""
    yield from (name for name in config.model_fields_set - {"model"} if getattr(config, name) is not None)
    yield from (f"environment.{entry.partition('=')[0]}" for entry in config.environment)
    yield from (f"engine_args.{flag_name(flag).replace('-', '_')}" for flag in flag_values(config.engine_args, engine))
    if config.quantize or config.no_weights:
        yield "model"
    if layout_of(config) != Layout() or any(getattr(config, name) is not None for name in _LAYOUT_SETTINGS):
        yield from _LAYOUT_SETTINGS


def _loads(engine: Engine, checkpoint: ModelInfo, config: ServerConfig, launch: Launch) -> bool:
    """Whether the engine supports the checkpoint as well as it does the model itself."""

    def level(model: ModelInfo) -> Level:
        return engine.support(model, launch.placement.vendor, config.remote_code).level if engine.support else Level(0)

    return checkpoint.weights in engine.weights and level(checkpoint) <= min(level(launch.model), Level.UNCERTAIN)


def _offload_gib(config: ServerConfig, engine: Engine, launch: Launch, gpus: int) -> int:
    """Up to four times a GPU's cache. Engines keep a copy of what the GPU holds there, so less than that is useless."""
    if launch.transfers or not launch.placement.gpus or config.prefix_caching is False or config.memory_limit:
        return 0
    on_gpu = (estimate(config, engine.memory, launch.model, launch.placement).room_bytes or 0) / launch.placement.count
    room = min(psutil.virtual_memory().total * _OFFLOAD_SHARE / gpus, 4 * on_gpu)
    return int(room / 2**30) if room > on_gpu > 0 else 0
