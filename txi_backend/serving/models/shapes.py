"""Counts a model's parameters from its config alone.

The counts are those of the loaded model. Tied weights count once. Buffers (masks, position ids) and the layers that
only speculative decoding uses do not count, so a checkpoint's files can be a little larger.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from txi_backend.serving.models.layers import (
    CONFIG_ERRORS,
    Config,
    LayerKind,
    attention_heads,
    layer_config,
    layer_kinds,
    mamba_inner_size,
)


@dataclass(frozen=True)
class Shape:
    """A model's parameters by part, because quantization and expert routing treat the parts differently."""

    embeddings: int
    """The embeddings and the output head."""
    attention: int
    """The attention and recurrent blocks."""
    dense: int
    """The feed-forward blocks that every token passes through, with the routers and norms."""
    experts: int = 0
    """The routed experts."""
    expert_share: float = 1
    """The share of the routed experts that one token uses."""
    vision: int = 0
    """The vision encoder, roughly."""
    lookup: int = 0
    """The part of `embeddings` of which a token reads only one row."""
    is_guess: bool = False
    """The architecture is not known here, and was counted as a standard decoder."""

    @property
    def parameters(self) -> int:
        return self.embeddings + self.attention + self.dense + self.experts + self.vision


def shape_of(config: Config) -> Shape | None:
    """Count the parameters of a `language_config`. Returns None if it lacks a size that is needed."""
    return _counted(json.dumps(config, default=dict))


@lru_cache(maxsize=32)
def _counted(text: str) -> Shape | None:
    """A tune sizes the same model for hundreds of set-ups."""
    config = json.loads(text)
    # JSON has turned the layers' numbers into text.
    config["layer_sizes"] = {int(layer): own for layer, own in config.get("layer_sizes", {}).items()}
    try:
        shape = _FAMILIES.get(_family(config), _decoder)(config)
        return shape if isinstance(shape.parameters, int) and shape.parameters > 0 else None
    except CONFIG_ERRORS:
        return None


def _family(config: Config) -> str:
    """Return the model type. Some models have a type of their own, but load with a known family's class."""
    kind = str(config.get("model_type"))
    if kind in _FAMILIES:
        return kind
    stem = _class(config).partition("For")[0].lower()
    return next((known for known in _FAMILIES if known.replace("_", "") == stem), kind)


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


def _decoder(config: Config) -> Shape:
    """Count Llama or one of its many variations: biases, extra norms, experts, latent or linear attention."""
    family, hidden, kinds = _family(config), config["hidden_size"], layer_kinds(config)
    table = config["vocab_size"] * hidden
    head = _decoder_head(config, hidden, tied=family.startswith(("gemma", "cohere")) or family == "smollm3")
    layer_inputs = config.get("hidden_size_per_layer_input", 0) * len(kinds)  # Small Gemmas embed a token per layer.
    per_layer = layer_inputs * config.get("vocab_size_per_layer_input", 0)
    blocks = [_feed_forward(layer_config(config, layer), layer) for layer in range(len(kinds))]
    norms = (4 if family.startswith(("gemma2", "gemma3", "gemma4")) else 2) * hidden
    if family == "nemotron_h":  # Each of its layers is a single block.
        blocks, norms = [block for block, kind in zip(blocks, kinds, strict=True) if kind == "none"], hidden
    return Shape(
        embeddings=table + head + per_layer,
        attention=sum(_mixer(layer_config(config, layer), kind) for layer, kind in enumerate(kinds)),
        dense=sum(dense for dense, _ in blocks) + len(kinds) * norms + hidden + 3 * hidden * layer_inputs,
        experts=sum(experts for _, experts in blocks),
        expert_share=min(1, config.get("num_experts_per_tok", 1) / (config.get("num_experts") or 1)),
        vision=_vision(config.get("vision_config", {})),
        lookup=(table if head else 0) + per_layer,
        is_guess=family not in _FAMILIES,
    )


def _mixer(config: Config, kind: LayerKind) -> int:
    recurrent = _recurrent(config) if kind in ("recurrent", "both") else 0
    return recurrent + (0 if kind in ("recurrent", "none") else _attention(config, kind))


def _attention(config: Config, kind: LayerKind) -> int:
    if "kv_lora_rank" in config:
        return _latent_attention(config)
    family, hidden = _family(config), config["hidden_size"]
    heads, kv_heads, head_size = attention_heads(config, kind)
    queries, keys = heads * head_size, kv_heads * head_size
    if "o_lora_rank" in config:  # DeepSeek V4 factors its projections. Its small compressors are left out.
        outputs = config["o_lora_rank"] * (queries + config["o_groups"] * hidden)
        return int(config["q_lora_rank"] * (hidden + queries) + hidden * keys + outputs)
    count = 2 * hidden * (queries + keys)
    if config.get("attn_output_gate", family.startswith(("qwen3_next", "qwen3_5"))):
        count += hidden * queries
    if config.get("attention_k_eq_v") and kind == "full":
        count -= hidden * keys
    if family.startswith("qwen2"):
        count += queries + 2 * keys
    elif config.get("attention_bias"):
        count += queries + 2 * keys + hidden
    if family.startswith(("qwen3", "gemma3", "gemma4")):
        count += 2 * head_size
    if family.startswith(("olmo2", "olmo3")):
        count += queries + keys
    return int(count)


def _latent_attention(config: Config) -> int:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    width, query_rank = heads * (plain + rotary), config.get("q_lora_rank")
    queries = query_rank * (hidden + 1 + width) if query_rank else hidden * width
    index = config.get("index_head_dim", 0) * (hidden + config.get("index_n_heads", 0) * (query_rank or 0))
    keys_and_values = hidden * (rank + rotary) + rank * (1 + heads * (plain + value))
    return int(queries + index + keys_and_values + heads * value * hidden)


def _recurrent(config: Config) -> int:
    """Count the projections of a gated delta or Mamba block. Any other kind is taken to be four square matrices."""
    hidden = config["hidden_size"]
    if heads := config.get("linear_num_value_heads"):
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return int(hidden * (2 * keys + 3 * heads * config["linear_value_head_dim"] + 2 * heads))
    if size := config.get("ssm_state_size"):
        selection = 2 * config.get("n_groups", 1) * size + config.get("mamba_num_heads", 0)
        return int(hidden * (3 * mamba_inner_size(config) + selection))
    return int(4 * hidden * hidden)


def _feed_forward(config: Config, layer: int) -> tuple[int, int]:
    """Return the parameters of a layer's feed-forward block that every token uses, and those of its routed experts."""
    family, hidden = _family(config), config["hidden_size"]
    matrices = 2 if family in _UNGATED else 3
    if not _has_experts(config, layer):
        inner = config.get("intermediate_size_mlp") or config["intermediate_size"]
        return matrices * hidden * inner + (2 * inner + hidden if config.get("mlp_bias") else 0), 0
    experts, inner = config["num_experts"], config.get("moe_intermediate_size") or config["intermediate_size"]
    shared = config.get("shared_expert_intermediate_size") or inner * config.get("n_shared_experts", 0)
    if family in ("llama4_text", "gemma4_text"):  # An ordinary block runs beside the experts.
        shared = config["intermediate_size"]
    latent = config.get("moe_latent_size", 0)  # The experts work in a narrower space, between two projections.
    always = (matrices * shared + experts + 2 * latent + (family == "qwen2_moe")) * hidden
    return always, experts * matrices * (latent or hidden) * inner


def _has_experts(config: Config, layer: int) -> bool:
    names, flags = config.get("layer_types") or [""], config.get("moe_layer_freq")
    step = config.get("decoder_sparse_step") or config.get("interleave_moe_layer_step", 1)
    return not (
        config.get("num_experts", 0) < 2
        or layer < config.get("first_k_dense_replace", 0)
        or layer in config.get("mlp_only_layers", ())
        or (layer + 1) % step
        or (layer - config.get("expert_layer_offset", 0)) % config.get("expert_layer_period", 1)
        or names[layer % len(names)] in ("-", "mlp")
        or (isinstance(flags, list) and not flags[layer])
        or config.get("mlp_layer_types", [""] * (layer + 1))[layer] == "dense"
    )


def _vision(config: Config) -> int:
    """Count a vision encoder as a plain transformer. It is small, so one that states no sizes counts as 0."""
    config = {key.removeprefix("vt_"): value for key, value in config.items() if value}
    hidden = config.get("embed_dim") or config.get("hidden_size", 0)
    layers = config.get("depth") or config.get("num_hidden_layers", 0)
    return int(layers * _block(hidden, config.get("intermediate_size", 4 * hidden)))


def _block(hidden: int, inner: int) -> int:
    """Count a layer of the original transformer: attention, feed-forward and two norms, all with biases."""
    return 4 * _linear(hidden, hidden) + _linear(hidden, inner) + _linear(inner, hidden) + 4 * hidden


def _gpt(config: Config) -> Shape:
    hidden, is_gpt2 = config["hidden_size"], _family(config) == "gpt2"
    inputs = (config["vocab_size"] + (config["n_positions"] if is_gpt2 else 0)) * hidden
    head = _decoder_head(config, hidden, tied=is_gpt2)
    inner = config.get("n_inner", 4 * hidden) if is_gpt2 else config["intermediate_size"]
    blocks = config["num_hidden_layers"] * _block(hidden, inner) + 2 * hidden
    return Shape(inputs + head, 0, blocks, lookup=inputs if head else 0)


def _bert(config: Config) -> Shape:
    family, name, hidden = _family(config), _class(config), config["hidden_size"]
    segments = 0 if family in ("distilbert", "mpnet") else config.get("type_vocab_size", 2)
    embeddings = (config["vocab_size"] + config["max_position_embeddings"] + segments) * hidden
    rest = 2 * hidden + config["num_hidden_layers"] * _block(hidden, config["intermediate_size"])
    if family == "mpnet":
        rest += config.get("relative_attention_num_buckets", 32) * config["num_attention_heads"]
    if name.endswith("ForSequenceClassification"):
        rest += _linear(hidden, hidden) + _linear(hidden, _labels(config))
    elif name.endswith("ForMaskedLM"):
        rest += _linear(hidden, hidden) + 2 * hidden + config["vocab_size"]
    elif family != "distilbert":
        rest += _linear(hidden, hidden)
    return Shape(embeddings, 0, rest)


def _t5(config: Config) -> Shape:
    hidden, heads = config["d_model"], config["num_heads"]
    attention = 4 * hidden * heads * config["d_kv"] + hidden
    feed_forward = (3 if "gated" in config.get("feed_forward_proj", "") else 2) * hidden * config["d_ff"] + hidden
    stack = config.get("relative_attention_num_buckets", 32) * heads + hidden
    embeddings = config["vocab_size"] * hidden + _decoder_head(config, hidden, tied=True)
    rest = stack + config["num_layers"] * (attention + feed_forward)
    if not _class(config).endswith("EncoderModel"):
        rest += stack + config["num_hidden_layers"] * (2 * attention + feed_forward)
    return Shape(embeddings, 0, rest)


_UNGATED = ("nemotron", "nemotron_h", "starcoder2", "phi", "apertus", "arcee")
_DECODERS = (
    *("llama", "llama4_text", "mistral", "ministral3", "mixtral", "phi3", "granite", "smollm3", "olmo2", "olmo3"),
    *("qwen2", "qwen2_moe", "qwen2_5_vl_text", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("qwen3_vl_text", "qwen3_vl_moe_text", "gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "minimax_m2"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4", "glm4_moe", "glm_moe_dsa", "cohere2"),
    *_UNGATED,
)
_FAMILIES: dict[str, Callable[[Config], Shape]] = {
    **dict.fromkeys(_DECODERS, _decoder),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"), _bert),
    **dict.fromkeys(("gpt2", "gpt_neox"), _gpt),
    "t5": _t5,
}
ARCHITECTURES = tuple(_FAMILIES)
