"""How much of a GPU's memory an engine gives to the weights and the KV cache, and the settings that change it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from txi_backend.config.server import ServerConfig
from txi_backend.core.display import show_bytes
from txi_backend.serving.facts import Gpu

Flags = Mapping[str, str | None]

_GIB = 2**30


@dataclass(frozen=True)
class EngineMemory:
    """How an engine uses a GPU's memory. The shares are from each engine's source.

    Only vLLM's overhead was measured, with version 0.26 on an H200 and a model of 7.4 billion parameters. `overhead.py`
    adds what larger models and layouts need.
    """

    share: float = 1
    """The share of the whole GPU that the engine uses if gpu_memory_fraction is not set."""
    own_share: Callable[[ServerConfig, Gpu, int], float] | None = None
    """For an engine that works out its share itself: that share, given the settings, a GPU and the number of GPUs."""
    largest_share: float = 1
    """The most that it may use, depending on its version and the GPU. A model is refused only if this is too little."""
    fraction_scale: float = 1
    """The engine multiplies gpu_memory_fraction by this."""
    cache_share: float | None = None
    """If set, gpu_memory_fraction is the cache's share of what the weights leave free, and this is its default."""
    overhead_gib: float = 0.5
    """What it needs on each GPU, within its share, for activations and its libraries."""
    graphs_gib: float = 0
    """What CUDA graphs add to that."""
    shares_activations: bool = True
    """Its activations come out of its share, so that a model with large ones gets a smaller cache."""
    must_hold: Literal["context", "max_total_tokens", "nothing"] = "nothing"
    """The engine exits at start-up unless its cache holds one request of this length."""
    frees_windows: bool = True
    """It drops the tokens that have left a sliding window."""


_SETTING_BY_FLAG = {
    **dict.fromkeys(("max-model-len", "context-length", "max-seq-len", "max-total-tokens"), "max_total_tokens"),
    **dict.fromkeys(("gpu-memory-utilization", "mem-fraction-static", "cuda-memory-fraction"), "gpu_memory_fraction"),
    "kv-cache-free-gpu-memory-fraction": "gpu_memory_fraction",
    **dict.fromkeys(("quantization", "quantize"), "quantize"),
    **dict.fromkeys(("kv-cache-dtype", "cache-type-k"), "kv_cache_dtype"),
    "dtype": "dtype",
    "chunked-prefill-size": "max_batch_tokens",
    "max-running-requests": "max_batch_size",
}
_UNMODELLED = re.compile(r"(?<!kv-)offload|kv-cache-memory|context-parallel|hf-overrides")
_DATA_PARALLEL = re.compile(r"data-parallel|dp-size")


@dataclass(frozen=True)
class Budget:
    """The memory for the weights and the cache, in bytes, over all the GPUs. Each GPU counts as the fullest one."""

    free: int
    usable: int
    """What is left of the engine's share after its overhead."""
    best_case: int
    """The same with the engine's largest share, and with no more than the engine's own overhead."""
    cache_share: float
    arithmetic: str

    def cache_room(self, weights: int) -> int:
        return int((self.usable - weights) * self.cache_share)


def memory_budget(
    config: ServerConfig, engine: EngineMemory, gpus: Sequence[Gpu], count: int, extra: int = 0
) -> Budget | None:
    """Return the budget on `count` GPUs like `gpus`, or None if their memory is not known. `extra` is more overhead."""
    sizes = [(gpu.memory_bytes, gpu.used_bytes or 0) for gpu in gpus if gpu.memory_bytes]
    if not sizes or len(sizes) < len(gpus):
        return None
    fraction = config.gpu_memory_fraction
    share, largest, cache_share = engine.share, engine.largest_share, 1.0
    if engine.cache_share:
        cache_share = fraction or engine.cache_share
    elif fraction:
        share = largest = fraction * engine.fraction_scale
    if engine.own_share:
        share = min(engine.own_share(config, gpu, count) for gpu in gpus)
    overhead = int((engine.overhead_gib + (0 if config.cuda_graphs == "0" else engine.graphs_gib)) * _GIB)

    def within(share: float) -> int:
        return max(0, min(min(total - used, int(total * share)) for total, used in sizes))

    usable, best_case = max(0, within(share) - overhead - extra) * count, max(0, within(largest) - overhead) * count
    arithmetic = (
        f"{count} x ({show_bytes(within(share))} free{f' within a share of {share:.0%}' if share < 1 else ''}"
        f" - {show_bytes(overhead + extra)} of overhead) = {show_bytes(usable)}"
    )
    return Budget(within(1) * count, usable, best_case, cache_share, arithmetic)


def flag_name(flag: str) -> str:
    """A flag without its leading dashes, in one spelling: engines take `--max_num_seqs` for `--max-num-seqs`."""
    return flag.lstrip("-").replace("_", "-")


def with_flags(config: ServerConfig, flags: Flags) -> tuple[ServerConfig, list[str]]:
    """Apply the engine's flags to the settings. Also return the flags whose effect on memory is not known here."""
    update: dict[str, Any] = {}
    unknown = []
    for flag, value in flags.items():
        name = flag_name(flag)
        if name in ("enforce-eager", "disable-decode-cuda-graph"):
            update["cuda_graphs"] = "0"
        elif _UNMODELLED.search(name) or (_DATA_PARALLEL.search(name) and not config.data_parallel):
            unknown.append(flag)
        elif setting := _SETTING_BY_FLAG.get(name):
            try:
                update[setting] = getattr(ServerConfig.model_validate({"model": "any", setting: value}), setting)
            except ValueError:  # The engine may know more values: with a length of `auto`, vLLM picks one that fits.
                unknown.append(flag)
    return config.model_copy(update=update), unknown
