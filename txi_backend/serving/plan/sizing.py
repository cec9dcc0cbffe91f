"""Works out which GPUs a model needs, at each precision. This is `txi fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from txi_backend.config.server import ServerConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.base import Engine
from txi_backend.serving.facts import Gpu, ModelInfo, Placement
from txi_backend.serving.models.cards import CARDS, assumed_gpus, find_card
from txi_backend.serving.models.fit import can_shard, context_length, estimate
from txi_backend.serving.models.kv_cache import cache_bits
from txi_backend.serving.models.sources import inspect_model
from txi_backend.serving.models.weights import is_quantized
from txi_backend.serving.plan.advice import USUAL_TOKENS, gpus_per_replica
from txi_backend.serving.plan.choice import able_engines

_COUNTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Candidate:
    """One kind of GPU at one precision. If the model does not fit, `gpus` and the fields after it are None."""

    gpu: str
    memory_bytes: int | None
    bandwidth_gb_s: int | None
    tflops: float | None
    """The card's peak in FP8 for that precision, if it has FP8 arithmetic, and otherwise in 16 bits."""
    precision: str
    weight_bytes: int = 0
    gpus: int | None = None
    num_shard: int | None = None
    pipeline_parallel: int | None = None
    requests: int | None = None
    """How many requests of `Sizing.tokens` fit at once. None if the model has no KV cache, or one of unknown size."""
    longest_request_tokens: int | None = None
    tokens_per_s_bound: float | None = None
    """The most that memory bandwidth allows one stream. It is a bound, not a prediction."""
    replicas: int | None = None
    """How many replicas these GPUs would hold with memory to spare, if that is more than one."""
    is_marginal: bool = False
    """So little is left that servers of such models have run out of memory."""


@dataclass(frozen=True)
class Sizing:
    model: str
    task: str
    engine: str
    parameters: int | None
    context_tokens: int | None
    tokens: int
    concurrency: int
    notes: tuple[str, ...]
    """The sizes of the weights and the cache, and what is not known about them."""
    warnings: tuple[Notice, ...]
    setups: tuple[Candidate, ...]


def size_model(
    config: ServerConfig, gpus: Sequence[str] = (), tokens: int | None = None, concurrency: int = 1
) -> Sizing:
    """Find the fewest GPUs that hold `concurrency` requests of `tokens` tokens, for each kind of GPU and precision.

    `gpus` are texts for `assumed_gpus`, by default every known card. A text with a count allows only that count.
    """
    candidates = {text: assumed_gpus(text) for text in gpus or [card.key for card in CARDS]}
    if config.kv_cache_dtype not in (None, "auto") and not cache_bits(str(config.kv_cache_dtype)):
        raise InputError(f"txi does not know the KV cache type {config.kv_cache_dtype!r}. Use one like fp8 or q8_0.")
    model = inspect_model(config, cache_dir())
    engine = _engine(config, model)
    config = config.model_copy(update={"engine": engine.name, "data_parallel": None})  # It chooses the layout itself.
    context = context_length(model)
    if tokens and context and tokens > context:
        raise InputError(f"{model.name} takes at most {context:,} tokens per request. Lower --tokens.")
    is_given = tokens is not None
    tokens = tokens or min(USUAL_TOKENS, context or USUAL_TOKENS)
    sizes = estimate(config, engine.memory, model, Placement("nvidia", count=1))
    if not sizes.weights:
        raise InputError(f"{sizes.lines[0]} Repair config.json, or name a copy of the model that has its weights.")
    warnings = [notice for notice in model.warnings if notice.code != "missing_weights"]
    if not sizes.cache and (concurrency > 1 or is_given):
        reason = "the size of the KV cache is unknown" if model.job == "generate" else "this model has no KV cache"
        warnings.append(Notice("ignored_setting", f"--tokens and --concurrency have no effect, because {reason}."))
    setups = []
    for text, assumed in candidates.items():
        counts = [len(assumed)] if ":" in text else _COUNTS if engine.multi_gpu else [1]
        for precision, quantize in _precisions(config, model, assumed[0]).items():
            quantized = config.model_copy(update={"quantize": quantize})
            setups.append(_fewest(quantized, model, assumed[0], counts, precision, tokens, concurrency))
    if marginal := [f"{each.gpus} x {each.gpu} ({each.precision})" for each in setups if each.is_marginal]:
        problem = "Models with such experts often need more memory than the estimate, and little is left on"
        warnings.append(Notice("tight_fit", f"{problem} {', '.join(marginal)}. Be ready to use more GPUs."))
    return Sizing(
        model=model.name,
        task=model.task,
        engine=engine.name,
        parameters=sizes.weights.parameters,
        context_tokens=context,
        tokens=tokens,
        concurrency=concurrency,
        notes=tuple(line for line in sizes.lines if not line.startswith("GPU memory")),
        warnings=tuple(warnings),
        setups=tuple(setups),
    )


def _engine(config: ServerConfig, model: ModelInfo) -> Engine:
    """Return the named engine, or else vLLM, or else the first that takes such weights for this task."""
    able = [engine.name for engine in able_engines(model)]
    if config.engine == "auto":
        return ENGINES["vllm" if "vllm" in able or not able else able[0]]
    if config.engine not in able:
        title = ENGINES[config.engine].title
        raise InputError(f"{title} cannot serve {model.task} from {model.weights} weights. Leave out --engine.")
    return ENGINES[config.engine]


def _precisions(config: ServerConfig, model: ModelInfo, gpu: Gpu) -> dict[str, str | None]:
    """Return the precisions to try, each with the value of quantize that gives its size."""
    if is_quantized(model):
        return {model.quantization or "as stored": None}
    if model.job != "generate":
        return {"16-bit": None}
    card = find_card(gpu.name)
    # NVIDIA's older cards run FP8 weights with 16-bit arithmetic. AMD's do not.
    fp8 = {} if card and card.vendor == "amd" and not card.tflops_8 else {"fp8": "fp8"}
    return {"16-bit": None, **fp8, "4-bit": "awq"}


def _fewest(
    config: ServerConfig, model: ModelInfo, gpu: Gpu, counts: Sequence[int], precision: str, tokens: int, wanted: int
) -> Candidate:
    if card := find_card(gpu.name):
        tflops = (card.tflops_8 if "fp8" in precision else None) or card.tflops_16
        setup = Candidate(card.key, gpu.memory_bytes, card.bandwidth_gb_s, tflops, precision)
    else:
        setup = Candidate(f"{(gpu.memory_bytes or 0) / 2**30:g}g", gpu.memory_bytes, None, None, precision)
    for count in counts:
        # Shards stay within one machine of eight GPUs. The other GPUs, and those that cannot be shards, are stages.
        shards = max(part for part in range(1, 9) if count % part == 0 and can_shard(model, part))
        shards = 1 if model.weights == "gguf" else shards
        spread = config.model_copy(update={"num_shard": shards, "pipeline_parallel": count // shards})
        fit = estimate(spread, ENGINES[config.engine].memory, model, Placement(gpu.vendor, (gpu,) * count, count))
        setup, room = replace(setup, weight_bytes=fit.weights.size_bytes if fit.weights else 0), fit.room_bytes or 0
        if room > 0 and ((requests := fit.requests(tokens)) is None or requests >= wanted):
            longest = fit.cache.longest_request(room) if fit.cache else None
            placement = Placement(gpu.vendor, (gpu,) * count, count)
            each = gpus_per_replica(config, ENGINES[config.engine], model, placement, tokens, wanted)
            return replace(
                setup,
                replicas=each and count // each,
                gpus=count,
                num_shard=shards,
                pipeline_parallel=count // shards,
                requests=requests,
                longest_request_tokens=longest and min(longest, context_length(model) or longest),
                tokens_per_s_bound=fit.tokens_per_s_bound,
                is_marginal=fit.is_marginal,
            )
    return setup
