"""Predicts a set-up's capacity from the GPU's bandwidth and arithmetic. It knows nothing of engines.

The prediction orders the launches and gives each its first load. It is often off by half, so no result rests on it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from txi_backend.config.server import ServerConfig
from txi_backend.config.slo import Objective
from txi_backend.serving.facts import Gpu, ModelInfo
from txi_backend.serving.models.cards import find_card
from txi_backend.serving.models.fit import Fit
from txi_backend.serving.models.layers import language_config
from txi_backend.serving.models.shapes import shape_of

_USUAL_CARD = (2000.0, 400.0, 800.0)
"""GB/s and the TFLOPS in 16 and 8 bits of a GPU that is not in the table."""
_BANDWIDTH_USED, _ARITHMETIC_USED = 0.75, 0.55
_FP8_USED = 0.8
"""Scaling the values costs some of what 8-bit arithmetic gains."""
_LINK_SHARE = 1 / 16
"""The bandwidth between GPUs as a share of that of their memory. Faster cards come with faster links."""
_LAYER_S, _EXCHANGE_S = 30e-6, 20e-6
"""What each layer costs however small the batch, and what it adds if it exchanges values between GPUs."""
_MOST_OPEN = 2048
_LEAST_SHARE = 0.1


class Traffic(NamedTuple):
    """A typical request, in tokens."""

    new_tokens: float
    """The input that is not in the prefix cache."""
    input_tokens: float
    output_tokens: float


class Prediction(NamedTuple):
    tokens_per_s: float
    """Output tokens per second and GPU."""
    concurrency: float
    latency_s: float


def predict(
    config: ServerConfig, model: ModelInfo, gpu: Gpu, gpus: int, fit: Fit, traffic: Traffic, slo: Sequence[Objective]
) -> Prediction | None:
    """The capacity of one server on `gpus` such GPUs, or None if the model's sizes are unknown."""
    settings = language_config(model.configs)
    shape, weights, cache = shape_of(settings), fit.weights, fit.cache
    layers, width = settings.get("num_hidden_layers"), settings.get("hidden_size")
    if not (shape and weights and cache and isinstance(layers, int) and isinstance(width, int)):
        return None
    bytes_per_s, flops_16, flops = _speeds(gpu, str(config.quantize or model.quantization or ""))
    copies = config.data_parallel or 1
    shards = gpus / copies
    new, inputs, outputs = traffic
    per_parameter = weights.size_bytes / shape.parameters
    shared = shape.parameters - shape.experts - shape.lookup - shape.vision
    context = inputs + outputs / 2

    # Each open request adds one output token to a round, and its share of the prompts that arrive meanwhile.
    tokens = 1 + new / outputs
    compute_s = 2 * (shared + shape.experts * shape.expert_share) * tokens / flops
    compute_s += 2 * layers * width * inputs * (new / outputs) / flops_16
    sent = 8 * (shards - 1) + (8 * (copies - 1) if config.expert_parallel else 0)
    link_s = tokens * layers * width * sent / (bytes_per_s / _BANDWIDTH_USED * _LINK_SHARE)
    each_s = (compute_s + link_s + cache.request_bytes(round(context)) / bytes_per_s) / gpus
    fixed_s = layers * (_LAYER_S + _EXCHANGE_S * (gpus > 1))

    def round_s(open_requests: float) -> float:
        touched = 1 - (1 - shape.expert_share) ** (open_requests * tokens)
        read = per_parameter * (shared * copies + shape.experts * touched)
        return float(fixed_s + read / bytes_per_s / gpus + open_requests * each_s)

    limit_s = _token_limit_s(slo, outputs)
    room = fit.requests(round(inputs + outputs))
    low, high = 1.0, float(min(_MOST_OPEN if room is None else max(room, 1), _MOST_OPEN))
    for _ in range(12):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if round_s(middle) <= limit_s else (low, middle)
    pace_s = round_s(low)
    return Prediction(low / pace_s / gpus * max(min(limit_s / pace_s, 1), _LEAST_SHARE), low, pace_s * outputs)


def _speeds(gpu: Gpu, quantization: str) -> tuple[float, float, float]:
    """Bytes per second, and operations per second in 16 bits and in the weights' precision."""
    card = find_card(gpu.name, gpu.memory_bytes)
    bandwidth, slow, fast = (card.bandwidth_gb_s, card.tflops_16, card.tflops_8) if card else _USUAL_CARD
    in_8_bits = fast and any(word in quantization for word in ("fp8", "nvfp4", "modelopt", "compressed"))
    own = fast * _FP8_USED if fast and in_8_bits else slow
    return bandwidth * 1e9 * _BANDWIDTH_USED, slow * 1e12 * _ARITHMETIC_USED, own * 1e12 * _ARITHMETIC_USED


def _token_limit_s(slo: Sequence[Objective], outputs: float) -> float:
    """The time per output token that the SLO allows. Without such a limit, the cache's room alone ends the batch."""
    per_token = {"tpot": 1, "itl": 1, "latency": outputs}
    limits = (each.limit / 1000 / per_token[each.metric] for each in slo if each.metric in per_token)
    return min(limits, default=float("inf"))
