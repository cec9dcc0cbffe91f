"""Sizes a model's weights in memory: from its files if it has any, and otherwise from its config."""

from dataclasses import dataclass, replace

from txi_backend.core.display import show_bytes
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models.layers import Config, language_config
from txi_backend.serving.models.local import is_weights
from txi_backend.serving.models.quantization import Quantization, named_bits, stored_quantization
from txi_backend.serving.models.shapes import Shape, shape_of

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "F32": 4, "F16": 2, "BF16": 2}
"""By the names that configs and safetensors headers use."""

_ASSUMED_BITS = 4
"""The usual width of a format that does not state one. It errs on the side of not refusing a model."""
_GUESS_MARGIN = 1.15
"""The count of an unknown architecture is believed if the files are at most this many times as large."""


@dataclass(frozen=True)
class Weights:
    size_bytes: int
    arithmetic: str
    parameters: int | None = None
    active_bytes: int | None = None
    """What the GPUs read to generate one token: only the experts that it is routed to, and no vision encoder."""
    doubt: str | None = None
    """Why the size may be far off, as a sentence."""
    expert_bytes: int = 0
    """The routed experts, of which data-parallel ranks share one copy."""


def size_weights(model: ModelInfo, width: int, quantize: str | None = None) -> Weights | None:
    """Size the weights as loaded with `width` bytes per value, and quantized while loading if `quantize` is given.

    Returns None if there are no weight files and the config lacks the sizes.
    """
    config = language_config(model.configs)
    shape, stored = shape_of(config), stored_quantization(model.configs)
    asked = Quantization(quantize, named_bits(quantize)) if quantize and not is_quantized(model) else None
    quantization = stored or asked
    files = sum(size for file, size in model.sizes.items() if is_weights(file))
    # Files with less than one bit per parameter only stand in for the weights, as Git LFS pointers do.
    if files and (model.weights == "gguf" or not shape or 8 * files >= shape.parameters):
        weights = _from_files(model, config, shape, files, width, asked)
    elif shape:
        weights = _from_shape(config, shape, width, quantization)
    else:
        return None
    if not shape or config.get("is_encoder_decoder"):
        return weights
    counted = _bytes(shape, width, quantization)
    if shape.is_guess and model.weights != "gguf" and weights.size_bytes > _GUESS_MARGIN * counted:
        return weights  # The files hold something else, perhaps experts, of which a token reads an unknown part.
    active = replace(
        shape, embeddings=shape.embeddings - shape.lookup, experts=int(shape.experts * shape.expert_share), vision=0
    )
    share = _bytes(active, width, quantization) / counted
    in_experts = _bytes(Shape(0, 0, 0, shape.experts), width, quantization) / counted
    size = weights.size_bytes
    return replace(weights, active_bytes=int(size * share), expert_bytes=int(size * in_experts))


def is_quantized(model: ModelInfo) -> bool:
    """Whether the files are loaded as they are stored, so that neither dtype nor quantize changes their size."""
    is_packed = model.stored_dtype is not None and model.stored_dtype not in FLOAT_BYTES
    return is_packed or model.weights in ("gguf", "tensorrt") or stored_quantization(model.configs) is not None


def _from_files(
    model: ModelInfo, config: Config, shape: Shape | None, files: int, width: int, asked: Quantization | None
) -> Weights:
    counted = shape.parameters if shape and not shape.is_guess and model.weights != "gguf" else None
    plain = Weights(files, f"{show_bytes(files)}, the size of the checkpoint's files", counted)
    if is_quantized(model):
        return plain
    stored_width = FLOAT_BYTES.get(model.stored_dtype or "")
    if not stored_width:  # There is no safetensors header to say.
        stored_width = (4 if files > 3 * counted else 2) if counted else FLOAT_BYTES.get(str(config.get("dtype")), 2)
    values = files // stored_width
    if asked:
        kept = min(values, shape.embeddings + shape.vision) if shape else 0
        return replace(_from_shape(config, Shape(kept, 0, values - kept), width, asked), parameters=counted)
    if stored_width == width:
        return plain
    conversion = f"{show_bytes(files)} of files x {width} bytes per value in memory / {stored_width} on disk"
    return Weights(values * width, f"{conversion} = {show_bytes(values * width)}", counted)


def _from_shape(config: Config, shape: Shape, width: int, quantization: Quantization | None) -> Weights:
    size, doubt = _bytes(shape, width, quantization), None
    terms = [
        f"{count:,} parameters x {f'{width} bytes' if bits == 8 * width else f'{bits:.3g} bits'}"
        for bits, count in _by_width(shape, width, quantization).items()
    ]
    if quantization and not quantization.bits:
        doubt = f"txi cannot tell the width of {quantization.method} weights, and assumes {_ASSUMED_BITS} bits."
    if "audio_config" in config:
        doubt = "txi found no weight files, and does not count the model's audio encoder."
    if shape.is_guess:
        doubt = (
            f"txi does not know the architecture ({config.get('model_type')}) and found no weight files, "
            "so it counts the model as a standard decoder, which may be far off."
        )
    return Weights(size, f"{' + '.join(terms)} = {show_bytes(size)}", shape.parameters, doubt=doubt)


def _bytes(shape: Shape, width: int, quantization: Quantization | None) -> int:
    return int(sum(bits * count for bits, count in _by_width(shape, width, quantization).items()) // 8)


def _by_width(shape: Shape, width: int, quantization: Quantization | None) -> dict[float, int]:
    """Return how many parameters take each number of bits. Embeddings and vision encoders are never quantized."""
    if not quantization:
        return {8 * width: shape.parameters}
    bits, plain = quantization.bits or _ASSUMED_BITS, 8 * width
    counts: dict[float, int] = {}
    for part_bits, count in (
        (quantization.expert_bits or bits, shape.experts),
        (plain if quantization.keeps_dense else bits, shape.dense),
        (plain if quantization.keeps_attention else bits, shape.attention),
        (plain, shape.embeddings + shape.vision),
    ):
        if count:
            counts[part_bits] = counts.get(part_bits, 0) + count
    return counts
