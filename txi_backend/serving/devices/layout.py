"""How a server is spread over its GPUs, by its settings and by the engines' own flags in `engine_args`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError

# vLLM's, SGLang's and TensorRT-LLM's spellings, with dashes for underscores.
_MEANINGS = {
    **dict.fromkeys(("tensor-parallel-size", "tp-size", "tp"), "num_shard"),
    **dict.fromkeys(("pipeline-parallel-size", "pp-size", "pp"), "pipeline_parallel"),
    **dict.fromkeys(("data-parallel-size", "dp-size", "dp"), "data"),
    **dict.fromkeys(("data-parallel-size-local", "dpl"), "local_data"),
    **dict.fromkeys(("data-parallel-rank", "dpn"), "one_rank"),
    **dict.fromkeys(("prefill-context-parallel-size", "pcp", "context-parallel-size", "cp-size"), "context"),
    **dict.fromkeys(("attention-data-parallel-size", "attn-dp-size"), "attention_data"),
    "enable-dp-attention": "data_within_shards",
    "nnodes": "nodes",
}
_SETTINGS = ("num_shard", "pipeline_parallel")


@dataclass(frozen=True)
class Layout:
    shards: int | None = None
    """None if txi may choose."""
    least_shards: int = 1
    stages: int = 1
    copies: int = 1
    """How many sets of shards and stages the server runs, for data or context parallelism."""

    @property
    def gpus(self) -> int:
        """The fewest GPUs that it needs."""
        return (self.shards or self.least_shards) * self.stages * self.copies


def layout_of(config: ServerConfig) -> Layout:
    sizes = _sizes(config)
    for name in _SETTINGS:
        stated = 1 if name == "num_shard" and config.sharded is False else getattr(config, name)
        if stated and sizes.get(name, stated) != stated:
            raise InputError(
                f"engine_args sets {name} to {sizes[name]}, and the config to {stated}. Drop one of the two."
            )
    if config.data_parallel and sizes.keys() & {"data", "attention_data"}:
        raise InputError("engine_args has a data-parallel size, and the config has data_parallel. Drop one of the two.")
    data = 1 if "one_rank" in sizes else sizes.get("local_data") or sizes.get("data", config.data_parallel or 1)
    experts = 2 if config.expert_parallel is True else config.expert_parallel or 1
    within = data if "data_within_shards" in sizes else 1  # SGLang then divides the shards among the data ranks.
    return Layout(
        shards=config.num_shard or sizes.get("num_shard"),
        least_shards=max(2 if config.sharded else 1, within, sizes.get("attention_data", 1), ceil(experts / data)),
        stages=config.pipeline_parallel or sizes.get("pipeline_parallel", 1),
        copies=data // within * sizes.get("context", 1),
    )


def is_spread(config: ServerConfig) -> bool:
    """Whether its settings ask for several GPUs. Sizes in `engine_args` may be meant for a CPU's sockets."""
    sizes = (config.num_shard, config.pipeline_parallel, config.data_parallel)
    return bool(config.sharded or config.expert_parallel) or any(size and size > 1 for size in sizes)


def with_parallel_sizes(config: ServerConfig) -> ServerConfig:
    """The config with the tensor and pipeline sizes of `engine_args` moved to their settings."""
    moved = {name: size for name, size in _sizes(config).items() if name in _SETTINGS}
    gone = {place for meaning, _, places in _flags(config) if meaning in moved for place in places}
    if isinstance(args := config.engine_args, Mapping):
        rest: Any = {key: value for key, value in args.items() if key not in gone}
    else:
        rest = [word for place, word in enumerate(args) if place not in gone]
    return config.model_copy(update={**moved, "engine_args": rest})


def _sizes(config: ServerConfig) -> dict[str, int]:
    """The sizes that `engine_args` states. Those of a server that spans machines say nothing about this one's GPUs."""
    sizes = {}
    for meaning, value, _ in _flags(config):
        if meaning in ("one_rank", "data_within_shards"):
            sizes[meaning] = 1
        elif value.isdecimal() and 0 < int(value[:9]) <= 4096:
            sizes[meaning] = int(value)
        elif (meaning, value) != ("local_data", "0"):
            raise InputError(f"engine_args has {value!r:.40} for a parallel size. Give a whole number from 1 to 4096.")
    return sizes if sizes.get("nodes", 1) == 1 else {}


def _flags(config: ServerConfig) -> Iterator[tuple[str, str, tuple[int | str, ...]]]:
    """The meaning and the value of each flag about parallelism, with its key or its places in `engine_args`."""
    if isinstance(args := config.engine_args, Mapping):
        for key, value in args.items():
            if (meaning := _meaning(key)) and value is not None and value is not False:
                yield meaning, str(value), (key,)
        return
    for place, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if word.startswith("-") and (meaning := _meaning(flag)):
            following = "".join(args[place + 1 : place + 2])
            yield (meaning, value, (place,)) if equals else (meaning, following, (place, place + 1))


def _meaning(flag: str) -> str | None:
    return _MEANINGS.get(flag.lstrip("-").replace("_", "-"))
