"""A model's size, worked out from its config alone.

Counts are those of the loaded model: tied weights count once, and buffers (masks, position ids) not at all. That is
why they can differ from the size of the checkpoint.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Shape:
    parameters: int
    embeddings: int
    """Those of the parameters that are in the embeddings and the output head, which quantizers leave alone."""
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    latent_size: int | None = None
    """Values cached a layer and token by latent attention, in place of keys and values for each head."""


def shape_of(config: Config) -> Shape | None:
    """None for an architecture that is not known here, or a config that lacks one of its sizes."""
    try:
        shape = _FAMILIES[config["model_type"]]({key: value for key, value in config.items() if value is not None})
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    return shape if isinstance(shape.parameters, int) and min(shape.parameters, shape.kv_heads) > 0 else None


def _class(config: Config) -> str:
    return str((config.get("architectures") or [""])[0])


def _labels(config: Config) -> int:
    return len(config.get("id2label", ())) or int(config.get("num_labels", 2))


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _decoder_head(config: Config, hidden: int, *, tied: bool) -> int:
    name = _class(config)
    if name.endswith("ForSequenceClassification"):
        return hidden * _labels(config)
    headless = name.endswith("Model") and not name.endswith("LMHeadModel")
    return 0 if headless or config.get("tie_word_embeddings", tied) else int(config["vocab_size"] * hidden)


def _llama(config: Config) -> Shape:
    """Llama and the many that vary it: biases, extra norms, experts, latent attention."""
    kind, hidden, layers = config["model_type"], config["hidden_size"], config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim", 256 if kind.startswith("gemma") else hidden // heads)
    queries, keys, latent = heads * head_size, kv_heads * head_size, None
    attention = 2 * hidden * (queries + keys)
    if kind.startswith("qwen2"):
        attention += queries + 2 * keys
    elif config.get("attention_bias"):
        attention += queries + 2 * keys + hidden
    if kind.startswith(("qwen3", "gemma3")):
        attention += 2 * head_size
    if kind == "olmo2":
        attention += queries + keys
    if kind.startswith("deepseek"):
        attention, latent = _latent_attention(config), config["kv_lora_rank"] + config["qk_rope_head_dim"]
    norms = (4 if kind in ("gemma2", "gemma3_text") else 2) * hidden
    embeddings = config["vocab_size"] * hidden
    embeddings += _decoder_head(config, hidden, tied=kind.startswith("gemma") or kind == "smollm3")
    feed_forward = sum(_feed_forward(config, layer) for layer in range(layers))
    total = embeddings + layers * (attention + norms) + feed_forward + hidden
    return Shape(total, embeddings, layers, heads, kv_heads, head_size, latent)


def _latent_attention(config: Config) -> int:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    width, query_rank = heads * (plain + rotary), config.get("q_lora_rank")
    queries = query_rank * (hidden + 1 + width) if query_rank else hidden * width
    return int(queries + hidden * (rank + rotary) + rank * (1 + heads * (plain + value)) + heads * value * hidden)


def _feed_forward(config: Config, layer: int) -> int:
    kind, hidden = config["model_type"], config["hidden_size"]
    experts = next(
        (config[key] for key in ("num_local_experts", "num_experts", "n_routed_experts") if key in config), 0
    )
    dense = (
        layer < config.get("first_k_dense_replace", 0)
        or layer in config.get("mlp_only_layers", ())
        or (layer + 1) % config.get("decoder_sparse_step", 1)
    )
    if dense or not experts:
        inner = config["intermediate_size"]
        return int(3 * hidden * inner + (2 * inner + hidden if config.get("mlp_bias") else 0))
    expert = 3 * hidden * config["intermediate_size" if kind == "mixtral" else "moe_intermediate_size"]
    shared = expert * config.get("n_shared_experts", 0)
    if kind == "qwen2_moe":
        shared = 3 * hidden * config["shared_expert_intermediate_size"] + hidden
    return int(experts * (expert + hidden) + shared)


def _block(hidden: int, inner: int) -> int:
    """The original transformer's layer: attention, feed-forward and two norms, all with biases."""
    return 4 * _linear(hidden, hidden) + _linear(hidden, inner) + _linear(inner, hidden) + 4 * hidden


def _gpt2(config: Config) -> Shape:
    hidden, layers, heads = config["n_embd"], config["n_layer"], config["n_head"]
    embeddings = (config["vocab_size"] + config["n_positions"]) * hidden + _decoder_head(config, hidden, tied=True)
    total = embeddings + layers * _block(hidden, config.get("n_inner", 4 * hidden)) + 2 * hidden
    return Shape(total, embeddings, layers, heads, heads, hidden // heads)


def _gpt_neox(config: Config) -> Shape:
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    embeddings = config["vocab_size"] * hidden + _decoder_head(config, hidden, tied=False)
    total = embeddings + layers * _block(hidden, config["intermediate_size"]) + 2 * hidden
    return Shape(total, embeddings, layers, heads, heads, hidden // heads)


def _bert(config: Config) -> Shape:
    kind, name = config["model_type"], _class(config)
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if kind == "distilbert":
        keys = ("dim", "hidden_dim", "n_layers", "n_heads")
    hidden, inner, layers, heads = (config[key] for key in keys)
    segments = 0 if kind in ("distilbert", "mpnet") else config.get("type_vocab_size", 2)
    embeddings = (config["vocab_size"] + config["max_position_embeddings"] + segments) * hidden
    total = embeddings + 2 * hidden + layers * _block(hidden, inner)
    if kind == "mpnet":
        total += config.get("relative_attention_num_buckets", 32) * heads
    if name.endswith("ForSequenceClassification"):
        total += _linear(hidden, hidden) + _linear(hidden, _labels(config))
    elif name.endswith("ForMaskedLM"):
        total += _linear(hidden, hidden) + 2 * hidden + config["vocab_size"]
    elif kind != "distilbert":
        total += _linear(hidden, hidden)
    return Shape(total, embeddings, layers, heads, heads, hidden // heads)


def _t5(config: Config) -> Shape:
    hidden, heads, head_size = config["d_model"], config["num_heads"], config["d_kv"]
    attention = 4 * hidden * heads * head_size + hidden
    feed_forward = (3 if "gated" in config.get("feed_forward_proj", "") else 2) * hidden * config["d_ff"] + hidden
    stack = config.get("relative_attention_num_buckets", 32) * heads + hidden
    embeddings = config["vocab_size"] * hidden + _decoder_head(config, hidden, tied=True)
    total = embeddings + stack + config["num_layers"] * (attention + feed_forward)
    layers = config.get("num_decoder_layers", config["num_layers"])
    if not _class(config).endswith("EncoderModel"):
        total += stack + layers * (2 * attention + feed_forward)
    return Shape(total, embeddings, layers, heads, heads, head_size)


_FAMILIES: dict[str, Callable[[Config], Shape]] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3", "granite", "smollm3", "olmo2"), _llama),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"), _llama),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _llama),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"), _bert),
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "t5": _t5,
}
ARCHITECTURES = tuple(_FAMILIES)
