"""Reads a language model's settings under one set of names, and tells what kind of attention each layer has.

Configs nest the language model in different places and name the same size in different ways. GGUF metadata has names
of its own. Everything else in this package reads the result of `language_config`.
"""

from collections.abc import Mapping
from contextlib import suppress
from math import ceil
from typing import Any, Literal

Config = Mapping[str, Any]
LayerKind = Literal["full", "window", "recurrent", "both", "none"]
"""Full attention, attention over a window, a fixed-size state (Mamba, linear attention), full attention beside such a
state, or a layer that only has a feed-forward block."""

CONFIG_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError)
"""What arithmetic on a config raises if a size is missing or is not a number."""

_MAIN_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_OTHER_NAMES = {
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_decoder_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("multi_query_group_num", "num_kv_heads", "n_head_kv"),
    "head_dim": ("attention_head_dim", "kv_channels", "d_kv"),
    "intermediate_size": ("ffn_hidden_size", "hidden_dim"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "max_seq_len"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("top_k_experts", "experts_per_token", "num_experts_per_token", "moe_top_k", "moe_k"),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "n_shared_experts": ("num_shared_experts",),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "layer_types": ("layers_block_type", "hybrid_override_pattern"),
    "mamba_num_heads": ("mamba_n_heads",),
    "ssm_state_size": ("mamba_d_state", "state_size"),
    "n_groups": ("mamba_n_groups",),
    "conv_kernel": ("mamba_d_conv", "linear_conv_kernel_dim"),
    "expand": ("mamba_expand",),
    "dtype": ("torch_dtype",),
    "num_nextn_predict_layers": ("mtp_num_hidden_layers", "num_mtp_modules"),
}
_GGUF_NAMES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "v_head_dim": "attention.value_length",
    "swa_head_dim": "attention.key_length_swa",
    "swa_v_head_dim": "attention.value_length_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "intermediate_size": "feed_forward_length",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "full_attention_interval": "full_attention_interval",
    "ssm_state_size": "ssm.state_size",
    "mamba_d_ssm": "ssm.inner_size",
    "n_groups": "ssm.group_count",
    "conv_kernel": "ssm.conv_kernel",
    "num_nextn_predict_layers": "nextn_predict_layers",
}
_LAYER_SIZES = (
    *("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim", "sliding_window"),
    *("intermediate_size", "moe_intermediate_size", "num_experts", "num_experts_per_tok"),
)
"""The sizes that may be a list, with a value for each layer."""
# A nested config leaves out the values that equal transformers' defaults.
_DEFAULTS: dict[str, Config] = {
    "llama": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 32000,
    },
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
    },
}
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gpt_oss": 2, "gpt-oss": 2, "cohere2": 4, "olmo3": 4, "llama4_text": 4}
_FULL_ATTENTION_EVERY |= {"gemma3": 6, "gemma3_text": 6, "gemma4_text": 6}
_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "G", "*"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "L"), "window"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "recurrent"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "none"),
    "hybrid": "both",
}


def language_config(configs: Mapping[str, Config]) -> Config:
    """Return the language model's settings from `ModelInfo.configs`, without null values, under Llama's names."""
    if gguf := configs.get("gguf"):
        return _with_layer_sizes(_from_gguf(gguf))
    config = _without_nulls(configs.get("config.json", {}))
    for key in _NESTS:
        if isinstance(nested := config.get(key), dict):
            config = {**config, **_DEFAULTS.get(str(nested.get("model_type")), {}), **_without_nulls(nested)}
    for name, others in _OTHER_NAMES.items():
        if name not in config and (other := next((other for other in others if other in config), None)):
            config[name] = config[other]
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        config["num_key_value_heads"] = 1
    if isinstance(config.get("layer_types"), list | str):
        config.setdefault("num_hidden_layers", len(config["layer_types"]))
        if isinstance(rates := config.get("compress_rates"), dict):  # Transformers saves DeepSeek V4's ratios by kind.
            config.setdefault("compress_ratios", [rates.get(str(name), 0) for name in config["layer_types"]])
    if "linear_num_heads" in config and "linear_head_dim" in config:  # And it saves Kimi Linear's sizes unnested.
        config.setdefault(
            "linear_attn_config", {"num_heads": config["linear_num_heads"], "head_dim": config["linear_head_dim"]}
        )
    return _with_layer_sizes(config)


def expert_count(config: Config) -> int:
    """Return the routed experts of one layer, or 0 for a dense model."""
    count = config.get("num_experts")
    return count if type(count) is int and count > 1 else 0


def mtp_layers(config: Config) -> int:
    """Return the layers of the model's head for multi-token prediction. Qwen3-Next has one, and does not say so."""
    count = config.get("num_nextn_predict_layers", int(config.get("model_type") == "qwen3_next"))
    return count if type(count) is int and count > 0 else 0


def layer_config(config: Config, layer: int) -> Config:
    """Return the settings with this layer's own sizes. Where layers differ, the model's size is the largest one."""
    return {**config, **own} if (own := config.get("layer_sizes", {}).get(layer)) else config


def _with_layer_sizes(config: dict[str, Any]) -> Config:
    """Gather the ways of stating a size for each layer under `layer_sizes`. What is not understood stays in place."""
    count, sizes = config.get("num_hidden_layers"), dict[int, dict[str, Any]]()
    for name in _LAYER_SIZES:
        values = config.get(f"{name}_per_layer", config.get(name))
        with suppress(*CONFIG_ERRORS):
            if isinstance(values, list) and count and len(values) >= count:
                numbers = [int(value or 0) for value in values[:count]]
                config[name] = max(numbers)
                for layer, number in enumerate(numbers):
                    sizes.setdefault(layer, {})[name] = number
    with suppress(*CONFIG_ERRORS):
        stated = {int(layer): _without_nulls(own) for layer, own in config["per_layer_config"].items()}
        if not any(
            "skip" in own for own in stated.values()
        ):  # Each model names the parts that it skips in its own way.
            sizes |= {layer: sizes.get(layer, {}) | own for layer, own in stated.items()}
            del config["per_layer_config"]
    with suppress(*CONFIG_ERRORS):
        sizes |= dict(enumerate([_block_sizes(config, block) for block in config["block_configs"]]))
        del config["block_configs"]
    if any("num_attention_heads" in own for own in sizes.values()) and "head_dim" not in config:
        with suppress(*CONFIG_ERRORS):  # A layer with fewer heads does not have larger ones.
            config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    return {**config, "layer_sizes": sizes}


def _block_sizes(config: Config, block: Config) -> dict[str, int]:
    """Return the sizes of one layer of a DeciLM model, such as Llama Nemotron. A part that it lacks has size 0."""
    attention, ffn, sizes = block["attention"], block["ffn"], {"num_key_value_heads": 0, "intermediate_size": 0}
    if not (attention["no_op"] or attention.get("replace_with_linear")):
        sizes["num_key_value_heads"] = config["num_attention_heads"] // attention["n_heads_in_group"]
    if not (ffn["no_op"] or ffn.get("replace_with_linear")):
        inner = ffn.get("intermediate_size") or ceil(int(2 * ffn["ffn_mult"] * config["hidden_size"] / 3) / 256) * 256
        sizes["intermediate_size"] = inner
    return sizes


def config_fault(config: Config) -> str:
    """Say why the sizes of a `language_config` could not be used, in words that follow "the config"."""
    for name in (*_MAIN_SIZES, "num_key_value_heads", "head_dim", "intermediate_size", "num_experts"):
        if name in config and not (type(config[name]) is int and config[name] >= 0):
            return f"has {config[name]!r:.40} for {name}, and not one whole number"
    missing = [name for name in _MAIN_SIZES if name not in config]
    return (
        f"lacks {', '.join(missing)}"
        if missing
        else f"has a layout that txi does not know ({config.get('model_type')})"
    )


def layer_kinds(config: Config) -> list[LayerKind]:
    """Return the kind of each layer. Raises one of `CONFIG_ERRORS` if the config does not say."""
    if not 0 < config["num_hidden_layers"] <= 10_000:
        raise ValueError
    return [_layer_kind(layer_config(config, layer), layer) for layer in range(config["num_hidden_layers"])]


def _layer_kind(config: Config, layer: int) -> LayerKind:
    if names := config.get("layer_types"):
        kind = _KINDS.get(names[layer % len(names)], "full")
        return kind if kind != "window" or window_size(config) else "full"
    if config.get("layer_sizes", {}).get(layer, {}).get("num_key_value_heads") == 0:
        # Each layer of Nemotron-H is a single block, so one with a feed-forward block has no state.
        is_plain = str(config.get("model_type")).startswith("nemotron_h") and config.get("intermediate_size")
        return "recurrent" if config.get("attention_or_state") and not is_plain else "none"
    if (attending := _attention_layers(config)) is not None:
        return "full" if layer in attending else "recurrent"
    if "ssm_state_size" in config and not config.get("attention_or_state"):
        return "both" if "num_attention_heads" in config else "recurrent"
    return "window" if window_size(config) and _slides(config, layer) else "full"


def unknown_layer_types(config: Config) -> list[str]:
    """Return the kinds of layer that the config names and `layer_kinds` only takes for full attention."""
    return sorted({str(name) for name in config.get("layer_types") or ()} - _KINDS.keys())


def window_size(config: Config) -> int:
    """Return how many tokens a sliding-window or chunked layer attends to, or 0 if the model has no such layers."""
    if config.get("use_sliding_window") is False:
        return 0
    return int(config.get("sliding_window") or config.get("attention_chunk_size") or 0)


def attention_heads(config: Config, kind: LayerKind = "full") -> tuple[int, int, int]:
    """Return a layer's number of query heads, its number of key-value heads, and the size of one head."""
    heads, is_gemma = config["num_attention_heads"], str(config.get("model_type")).startswith("gemma")
    kv_heads = config.get("num_key_value_heads", heads)
    size = config.get("head_dim") or (256 if is_gemma else config["hidden_size"] // heads)
    if kind == "window":
        heads, size = config.get("swa_num_attention_heads", heads), config.get("swa_head_dim", size)
        kv_heads = config.get("swa_num_key_value_heads", kv_heads)
    else:
        kv_heads, size = config.get("num_global_key_value_heads", kv_heads), config.get("global_head_dim", size)
    if not all(type(count) is int and count > 0 for count in (heads, kv_heads, size)):
        raise ValueError
    return heads, kv_heads, size


def mamba_inner_size(config: Config) -> int:
    if "mamba_head_dim" in config:
        return int(config["mamba_num_heads"] * config["mamba_head_dim"])
    return int(config.get("mamba_d_ssm") or config.get("expand", 2) * config["hidden_size"])


def _attention_layers(config: Config) -> list[int] | range | None:
    """Return the layers of a hybrid model that have attention. Each family lists them in its own way."""
    layers = config["num_hidden_layers"]
    if every := config.get("full_attention_interval"):
        return range(every - 1, layers, every)
    if every := config.get("attn_layer_period"):
        return range(config.get("attn_layer_offset", 0), layers, every)
    if linear := config.get("linear_attn_config"):
        return [number - 1 for number in linear["full_attn_layers"]]
    if flags := config.get("attn_type_list"):
        return [layer for layer, attends in enumerate(flags) if attends]
    return config.get("attn_layer_indices") or config.get("full_attn_idxs")


def _slides(config: Config, layer: int) -> bool:
    pattern = config.get("sliding_window_pattern") or config.get("hybrid_layer_pattern")
    pattern = pattern or _FULL_ATTENTION_EVERY.get(config.get("model_type", ""))
    if isinstance(pattern, int):
        return bool((layer + 1) % pattern)
    if pattern:
        return pattern[layer % len(pattern)] in (1, "L")
    return bool(layer >= config.get("max_window_layers", 0))


def _from_gguf(metadata: Config) -> dict[str, Any]:
    kind = metadata.get("general.architecture")
    config = _without_nulls({name: metadata.get(f"{kind}.{key}") for name, key in _GGUF_NAMES.items()})
    if isinstance(per_layer := config.get("num_key_value_heads"), list) and not all(per_layer):
        config["attention_or_state"] = kind != "deci"  # A layer with 0 heads is recurrent, or in DeciLM is left out.
    with suppress(*CONFIG_ERRORS):  # The layers for speculative decoding come last, and have no cache either.
        uncached = config.get("num_kv_shared_layers", 0) + metadata.get(f"{kind}.nextn_predict_layers", 0)
        config["num_kv_shared_layers"] = int(uncached)
    if "sliding_window_pattern" not in config and kind not in _FULL_ATTENTION_EVERY:
        config.pop("sliding_window", None)  # llama.cpp uses the window only where it knows which layers have one.
    return {"vocab_size": 0, **config, "model_type": kind}


def _without_nulls(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
