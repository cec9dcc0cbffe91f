"""Sizes what a server keeps for each request: keys and values for attention layers, and a state for recurrent ones."""

import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from math import ceil

from txi_backend.core.display import show_bytes
from txi_backend.serving.models.layers import (
    CONFIG_ERRORS,
    Config,
    LayerKind,
    attention_heads,
    layer_config,
    layer_kinds,
    mamba_inner_size,
    unknown_layer_types,
    window_size,
)

_LONGEST = 1 << 30
_GGUF_BITS = {"q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}


@dataclass(frozen=True)
class LayerGroup:
    """Attention layers that cache the same amount."""

    bytes_per_token: int
    window: int | None
    """The most tokens that these layers keep, or None if they keep all."""
    arithmetic: str


@dataclass(frozen=True)
class KvCache:
    """A model's cache. The sizes are sums over all shards."""

    groups: tuple[LayerGroup, ...]
    state_bytes: int = 0
    """The recurrent layers' state for one request, whatever its length."""
    doubt: str | None = None
    """Why the sizes may be wrong, as a sentence."""

    @property
    def bytes_per_token(self) -> int:
        return sum(group.bytes_per_token for group in self.groups)

    @property
    def is_uniform(self) -> bool:
        """Whether every token takes the same space, so that the room can be given in tokens."""
        return bool(self.groups) and not self.state_bytes and not any(group.window for group in self.groups)

    def request_bytes(self, tokens: int) -> int:
        held = sum(group.bytes_per_token * min(tokens, group.window or tokens) for group in self.groups)
        return held + self.state_bytes

    def longest_request(self, room: int) -> int:
        """Return the length in tokens of the longest request that fits in `room` bytes."""
        return bisect_right(range(1, _LONGEST), room, key=self.request_bytes)

    def lines(self) -> list[str]:
        lines = [
            f"KV cache: {group.arithmetic} = {show_bytes(group.bytes_per_token)} per token"
            + (f", for the last {group.window:,} tokens" if group.window else "")
            for group in self.groups
        ]
        if self.state_bytes:
            lines.append(f"Recurrent state: {show_bytes(self.state_bytes)} per request")
        return [*lines, self.doubt] if self.doubt else lines


def kv_cache(config: Config, width: float, shards: int = 1, *, frees_windows: bool = True) -> KvCache | None:
    """Size the cache for values of `width` bytes. Returns None if the config lacks a size that is needed.

    An engine that does not free the tokens that have left a sliding window needs as much as for full attention.
    """
    try:
        if "compress_ratios" in config:
            return _compressed(config, width, shards)
        kinds = layer_kinds(config)
        kinds = kinds[: len(kinds) - config.get("num_kv_shared_layers", 0)]  # Those read an earlier layer's cache.
        counts = Counter(kinds)
        alike: dict[LayerGroup, list[tuple[Config, LayerKind]]] = {}
        for layer, kind in sorted(enumerate(kinds), key=lambda pair: pair[1] == "window"):
            if kind in ("full", "both", "window"):
                own = layer_config(config, layer)
                key = _group(own, kind, 1, width, shards, frees_windows)
                alike.setdefault(key, []).append((own, kind))
        groups = tuple(_group(*layers[0], len(layers), width, shards, frees_windows) for layers in alike.values())
        recurrent = counts["recurrent"] + counts["both"]
        state = int(recurrent * _state_bytes(config)) if recurrent else 0
    except CONFIG_ERRORS:
        return None
    doubt = None
    if recurrent and not state:
        doubt = f"txi cannot size the state of the {recurrent} recurrent layers, and leaves it out."
    if unknown := unknown_layer_types(config):
        doubt = f"txi counts the {', '.join(unknown):.80} layers as full attention, so the KV cache may be smaller."
    if "block_configs" in config or "per_layer_config" in config:
        doubt = "This model's layers differ in size, and txi counts them as equal, so the KV cache's size is rough."
    return KvCache(groups, state, doubt) if groups or state else None


def cache_bits(dtype: str) -> float | None:
    """Return the bits per value of a kv_cache_dtype such as `fp8_e4m3`, or None if its name states none."""
    bits = re.search(r"(?<!\d)(4|8|16|32)(?!\d)", dtype)
    return _GGUF_BITS.get(dtype.lower(), int(bits[0]) if bits else None)


def _group(config: Config, kind: LayerKind, layers: int, width: float, shards: int, frees_windows: bool) -> LayerGroup:
    if "kv_lora_rank" in config:  # Latent attention caches one vector per token, and every shard has a copy.
        latent = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        size, factors = latent * shards * width, f"{layers} layers x {latent} latent values{_copies(shards)}"
    else:
        _, kv_heads, head_size = attention_heads(config, kind)
        kv_heads = max(kv_heads, shards)  # With fewer heads than shards, engines copy them.
        value_size = (kind == "window" and config.get("swa_v_head_dim")) or config.get("v_head_dim", head_size)
        head_size = (head_size + value_size) // 2
        size = 2 * kv_heads * head_size * width
        factors = f"2 x {layers} layers x {kv_heads} KV heads x {head_size} values"
    factors += f" x {width:g} byte{'s' * (width != 1)}"
    if "kv_lora_rank" in config and (index := config.get("index_head_dim")):  # Sparse attention's index is 8-bit.
        size, factors = size + index * shards, f"{factors} + {index} bytes per layer and shard for the index"
    window = window_size(config) if kind == "window" and frees_windows else None
    return LayerGroup(ceil(layers * size), window, factors)


def _compressed(config: Config, width: float, shards: int) -> KvCache:
    """DeepSeek V4 keeps a short window in full, and one vector for every few of the older tokens."""
    layers, size = config["num_hidden_layers"], config["head_dim"]
    ratios = [ratio for ratio in config["compress_ratios"][:layers] if ratio]
    values = ceil(sum(size / ratio for ratio in ratios) + ratios.count(4) * config["index_head_dim"] / 4)
    factors = f"{_copies(shards)} x {width:g} byte{'s' * (width != 1)}"
    older = LayerGroup(ceil(values * shards * width), None, f"{values:,} compressed values{factors}")
    recent = LayerGroup(
        ceil(layers * size * shards * width), window_size(config), f"{layers} layers x {size} values{factors}"
    )
    return KvCache((older, recent), doubt="Engines pack this model's cache in their own ways, so its size is rough.")


def _copies(shards: int) -> str:
    return f" x {shards} shards" if shards > 1 else ""


def _state_bytes(config: Config) -> int:
    """Return the size of one recurrent layer's state with its convolution's inputs, or 0 if it is not known."""
    if heads := config.get("linear_num_value_heads"):
        key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
        state = heads * key_size * value_size
        channels = 2 * config["linear_num_key_heads"] * key_size + heads * value_size
    elif linear := config.get("linear_attn_config"):
        inner = linear["num_heads"] * linear["head_dim"]
        state, channels = inner * linear["head_dim"], 3 * inner
    elif size := config.get("ssm_state_size"):
        inner = mamba_inner_size(config)
        state, channels = inner * size, inner + 2 * config.get("n_groups", 0) * size
    else:
        return 0
    is_float32 = "float32" in (config.get("mamba_ssm_dtype"), config.get("mamba_ssm_cache_dtype"))
    return int(state * (4 if is_float32 else 2) + channels * (config.get("conv_kernel", 4) - 1) * 2)
