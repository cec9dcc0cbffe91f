"""What a GPU holds beside the weights and the KV cache, for a given model.

The padding follows from the engines' source. The other sizes are round figures from public start-up logs of vLLM and
SGLang, with which `python -m benchmarks.fit` compares them. They lower the estimate, but never refuse a launch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log2

from txi_backend.serving.facts import Gpu, ModelInfo
from txi_backend.serving.models.layers import language_config
from txi_backend.serving.models.quantization import stored_quantization
from txi_backend.serving.models.shapes import shape_of
from txi_backend.serving.models.weights import Weights

_GIB = 2**30
_LINK_GIB = 0.75
"""The buffers through which GPUs exchange activations grow by this with each doubling of their number."""
_VISION_GIB = 1.25
"""An engine keeps room to run the vision encoder on its largest image."""
_EXPERTS_GIB = 5
"""Each token is copied to several experts, in workspaces that the CUDA graphs keep too."""
_SMALL_EXPERTS, _LARGE_EXPERTS = 32e9, 80e9
"""The parameters of the experts between which that need rises from nothing to its full size."""
_REPACKED_SHARE = 0.25
"""4-bit experts may grow by this when they are repacked for a GPU that cannot compute in 4 bits."""


@dataclass(frozen=True)
class Overhead:
    """Bytes on each GPU."""

    parts: dict[str, int]
    """By what they are for."""
    doubt_bytes: int = 0
    """How much more some servers have needed."""


def model_overhead(
    model: ModelInfo, weights: Weights, gpus: Sequence[Gpu], splits: int, *, with_activations: bool
) -> Overhead:
    """`splits` is how many parts each expert is cut into. Some engines keep activations outside their share."""
    if model.weights == "gguf":
        return Overhead({})
    config, count = language_config(model.configs), len(gpus)
    shape, stored = shape_of(config), stored_quantization(model.configs)
    size = ((shape.experts if shape else 0) - _SMALL_EXPERTS) / (_LARGE_EXPERTS - _SMALL_EXPERTS)
    workspace = min(max(size, 0), 1) * _EXPERTS_GIB * _GIB
    parts, doubt = {"links between GPUs": _LINK_GIB * log2(count) * _GIB}, 2 * workspace
    if with_activations:
        parts |= {"the experts' workspace": workspace, "images": _VISION_GIB * _GIB * ("vision_config" in config)}
    if weights.expert_bytes and stored and (stored.scheme == "mxfp4" or stored.expert_bits):
        inner = ceil((config.get("moe_intermediate_size") or config["intermediate_size"]) / splits)
        growth = _padded(config["hidden_size"], 256) * _padded(inner, 128) - 1
        parts["padding of 4-bit experts"] = growth * weights.expert_bytes / count
        doubt += 0 if all(map(_computes_in_fp4, gpus)) else _REPACKED_SHARE * weights.expert_bytes / count
    return Overhead({name: int(size) for name, size in parts.items() if size}, int(doubt))


def _padded(size: int, tile: int) -> float:
    """By what factor a matrix's side grows when a kernel rounds it up to whole tiles."""
    return ceil(size / tile) * tile / size


def _computes_in_fp4(gpu: Gpu) -> bool:
    return gpu.arch == "gfx950" or (gpu.vendor == "nvidia" and float(gpu.arch or 0) >= 10)
