"""The precisions that a tune may try on a GPU: 8 bits at load, or a quantized checkpoint of the model's owner."""

from collections.abc import Callable, Iterator
from typing import Any

from txi_backend.serving.engines.knobs import Candidate, Knob, Situation, choice
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models.quantization import Quantization, stored_quantization

_AT_LOAD = "fp8_at_load"
_FASTEST_FIRST = ("nvfp4", "mxfp4", "fp8_static", _AT_LOAD, "fp8_dynamic", "fp8_block", "int4")
"""Narrower arithmetic comes first, then fewer scales to apply. 4-bit integers compute in 16 bits, so they come last."""


def runs_fp8(situation: Situation) -> bool:
    """NVIDIA's GPUs from Ampere on run FP8 weights, even without FP8 arithmetic."""
    return situation.has_capability(8.0) or situation.is_amd("gfx942", "gfx950", "gfx1200", "gfx1201")


def _suits_gpu(scheme: str, situation: Situation) -> bool:
    """4-bit floats are offered only where the GPU computes in them."""
    if scheme == "nvfp4":
        return situation.has_capability(10.0)
    if scheme == "mxfp4":
        return situation.has_capability(10.0) or situation.is_amd("gfx950")
    return runs_fp8(situation) if scheme.startswith("fp8") else situation.placement.vendor is not None


def precision_knobs(
    situation: Situation,
    *,
    quantizes: bool = True,
    takes_name: bool = True,
    loads: Callable[[Quantization], bool] = lambda stored: True,
) -> Iterator[Knob]:
    """`loads` rules out formats that the engine's catalog allows. An engine that takes no name answers to any."""
    found: list[tuple[str, Candidate]] = []
    for checkpoint in situation.checkpoints:
        stored = stored_quantization(checkpoint.configs)
        if stored and stored.scheme and _suits_gpu(stored.scheme, situation) and loads(stored):
            found.append((stored.scheme, Candidate(_served_from(checkpoint, situation, takes_name), model=checkpoint)))
    if quantizes and runs_fp8(situation) and not situation.model.quantization:
        found.append((_AT_LOAD, Candidate({"quantize": "fp8"})))
    found.sort(key=lambda pair: _FASTEST_FIRST.index(pair[0]))
    yield Knob("weights", "precision", tuple(candidate for _, candidate in found))
    if runs_fp8(situation):
        yield choice("kv_cache", "precision", {"kv_cache_dtype": "fp8"})


def _served_from(checkpoint: ModelInfo, situation: Situation, takes_name: bool) -> dict[str, Any]:
    """Clients go on sending the name that they used for the model."""
    named = {"served_name": situation.model.name} if takes_name and not situation.config.served_name else {}
    return {"model": checkpoint.name, "revision": checkpoint.revision, **named}
