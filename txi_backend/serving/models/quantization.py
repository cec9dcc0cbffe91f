"""Reads how a checkpoint is quantized, from config.json or from the file that a quantization tool left beside it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from txi_backend.serving.models.layers import Config, language_config

SIDECARS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""The files in which NVIDIA's Model Optimizer, AutoGPTQ and AutoAWQ state their settings."""

Scheme = Literal["nvfp4", "mxfp4", "fp8_static", "fp8_dynamic", "fp8_block", "int4"]
"""FP8 has scales for its activations that were calibrated, or are found for each token, or it has one per block."""

_BLOCK_FORMATS = {"nvfp4": 4.5, "modelopt_fp4": 4.5, "mxfp4": 4.25, "mxfp6": 6.25, "mxfp8": 8.25}
"""Bits per weight, with the scale that each block of weights shares."""
_NAMED_SCHEMES: dict[str, Scheme] = {
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "fp8": "fp8_static",
    "fp8_per_channel_per_token": "fp8_dynamic",
    "fp8_pb_wo": "fp8_block",
}
"""By the method, or by the algorithm that Model Optimizer names."""


@dataclass(frozen=True)
class Quantization:
    method: str
    """The format as engines name it, such as `fp8`, `awq`, `compressed-tensors` or `modelopt_fp4`."""
    bits: float | None
    """Bits per quantized weight, with its share of the scales. None if the width is not stated or is mixed."""
    expert_bits: float | None = None
    """The same for the routed experts, if they have a width of their own."""
    keeps_attention: bool = False
    keeps_dense: bool = False
    """These two say that the attention blocks, or the feed-forward blocks beside the experts, are not quantized."""
    kv_bits: int | None = None
    """The width of the KV cache that the checkpoint asks for."""
    scheme: Scheme | None = None
    """Which kernels it needs, whatever tool wrote it. None for any other than the common ones."""


def stored_quantization(configs: Mapping[str, Config]) -> Quantization | None:
    """Return the quantization that `ModelInfo.configs` state, or None if they state none."""
    config = language_config(configs)
    sidecar = next((configs[file] for file in SIDECARS if configs.get(file)), {})
    settings: dict[str, Any] = {}
    for source in (sidecar, sidecar.get("quantization"), *map(config.get, ("quantization", "compression_config"))):
        settings |= source if isinstance(source, dict) else {}
    if isinstance(stated := config.get("quantization_config"), dict):
        settings |= stated
    if not (method := _method(settings, config)):
        return None
    lists = (settings.get(key) for key in ("ignore", "exclude", "exclude_modules", "modules_to_not_convert"))
    kept = [str(name) for names in lists if isinstance(names, list) for name in names if "vis" not in str(name)]
    kv_scheme = f"{settings.get('kv_cache_quant_algo')} {_number(settings.get('kv_cache_scheme'), 'num_bits')}"
    return Quantization(
        method,
        _bits(settings, method),
        expert_bits=_BLOCK_FORMATS["mxfp4"] if config.get("expert_dtype") == "fp4" else None,
        keeps_attention=any(re.search(r"self_attn[.*]*$", name) for name in kept),
        keeps_dense=any(re.search(r"shared_experts?[.*]*$", name) for name in kept),
        kv_bits=8 if "8" in kv_scheme else None,
        scheme=_scheme(settings, method),
    )


def named_bits(name: str) -> float | None:
    """Return the bits per weight that a format's name implies, as `fp8`, `W4A16` and `bitsandbytes-nf4` do."""
    name = name.lower()
    if known := next((bits for word, bits in _BLOCK_FORMATS.items() if word in name), None):
        return known
    if width := re.search(r"(?:w|int|fp|nf|float)(\d)(?!\d)", name):
        return int(width[1])
    return {"eetq": 8, "bitsandbytes": 8, "awq": 4.16, "awq_marlin": 4.16}.get(name)


def _method(settings: Config, config: Config) -> str | None:
    method, algorithm = str(settings.get("quant_method") or "").lower(), str(settings.get("quant_algo") or "").lower()
    if algorithm and method in ("", "modelopt"):
        return "modelopt_fp4" if "fp4" in algorithm else "modelopt_mixed" if "mixed" in algorithm else "modelopt"
    if method:
        return method
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "w_bit" in settings:
        return "awq"
    return None if "bits" not in settings else "mlx" if "quantization" in config else "gptq"


def _scheme(settings: Config, method: str) -> Scheme | None:
    if method == "fp8":
        is_static = settings.get("activation_scheme") == "static"
        return "fp8_block" if settings.get("weight_block_size") else "fp8_static" if is_static else "fp8_dynamic"
    if method in ("awq", "gptq"):
        return "int4" if int(_bits(settings, method) or 0) == 4 else None
    if known := _NAMED_SCHEMES.get(str(settings.get("quant_algo") or method).lower()):
        return known
    groups = _groups(settings)
    if len(groups) != 1 or method.startswith("modelopt"):
        return None
    weights, inputs = _weights_of(groups[0]), groups[0].get("input_activations") or groups[0].get("input_tensors")
    bits = int(_scheme_bits(weights) or 0)
    if not str(weights.get("dtype") or weights.get("type")).startswith("f"):
        return "int4" if bits == 4 else None
    if bits == 4:
        return "nvfp4" if weights.get("group_size") == 16 else "mxfp4"
    if bits != 8 or weights.get("group_size"):
        return None
    is_static = isinstance(inputs, dict) and not (inputs.get("dynamic") or inputs.get("is_dynamic"))
    return "fp8_block" if weights.get("strategy") == "block" else "fp8_static" if is_static else "fp8_dynamic"


def _groups(settings: Config) -> list[Config]:
    """Return the groups of layers whose weights compressed-tensors or Quark quantized alike."""
    groups = settings.get("config_groups") or {"quark": settings.get("global_quant_config")}
    listed = groups.values() if isinstance(groups, dict) else ()
    return [group for group in listed if isinstance(group, dict) and _weights_of(group)]


def _weights_of(group: Config) -> Config:
    weights = group.get("weights") or group.get("weight")
    return weights if isinstance(weights, dict) else {}


def _bits(settings: Config, method: str) -> float | None:
    if settings.get("load_in_4bit"):
        return 4.13 if settings.get("bnb_4bit_use_double_quant") else 4.5
    if "quant_algo" in settings:
        return named_bits(str(settings["quant_algo"]))
    schemes = [_weights_of(group) for group in _groups(settings)]
    widths = {_scheme_bits(scheme) for scheme in schemes or [settings]}
    return None if len(widths) > 1 else widths.pop() or named_bits(f"{method}{settings.get('quant_type') or ''}")


def _scheme_bits(scheme: Config) -> float | None:
    """Add to a stated width the scale that each group of weights shares: 8 bits for floats, and 16 for integers."""
    stated = _number(scheme, "num_bits", "bits", "w_bit", "weight_bits", "nbits")
    kind = str(scheme.get("dtype") or scheme.get("weights") or scheme.get("type"))
    if not (bits := stated or named_bits(kind)):
        return None
    group = _number(scheme, "group_size", "q_group_size")
    return bits + (8 if kind.startswith("f") else 16) / group if group else bits


def _number(settings: object, *keys: str) -> float | None:
    values = (settings.get(key) for key in keys) if isinstance(settings, dict) else ()
    return next((value for value in values if isinstance(value, int | float) and 0 < value < 1e6), None)
