"""Estimates whether a model and its load fit the chosen GPUs. This is pure arithmetic, done before any download.

A launch is refused only if it cannot work even in the best case. One that probably fails gets a warning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from txi_backend.config.server import ServerConfig
from txi_backend.core.display import show_bytes
from txi_backend.core.types import Demand, Notice
from txi_backend.serving.facts import Gpu, ModelInfo, Placement
from txi_backend.serving.models.budget import Budget, EngineMemory, Flags, memory_budget, with_flags
from txi_backend.serving.models.cards import find_card
from txi_backend.serving.models.kv_cache import KvCache, cache_bits, kv_cache
from txi_backend.serving.models.layers import Config, config_fault, language_config
from txi_backend.serving.models.overhead import Overhead, model_overhead
from txi_backend.serving.models.quantization import stored_quantization
from txi_backend.serving.models.weights import FLOAT_BYTES, Weights, is_quantized, size_weights

_SHORT_REQUEST = 2048
_TEMPLATE_TOKENS = 512
"""Room for what a chat template adds to the load's longest request."""
_DOUBT = 0.6
"""A doubtful size is taken to be at least this share of its estimate."""
_SAFE_SHARE = 0.95
"""The room for the cache is an estimate, so a context is sized for this share of it."""
_HOST_SHARE = 0.5
"""On a CPU, the cache may take this share of the memory that the weights leave."""
_BUFFER_BYTES = 2**29
"""On a GPU, a long context also needs larger buffers for attention."""
_FEWER_RANKS = "Each data-parallel rank holds its own weights. Lower data_parallel, and raise num_shard."
_OVERRIDE = "To try anyway, pass --no-check-fit (check_fit: false)."


@dataclass(frozen=True)
class Fit:
    lines: tuple[str, ...] = ()
    """The arithmetic, for the user."""
    warnings: tuple[Notice, ...] = ()
    refusal: str | None = None
    """Why the model should not be launched. The caller applies `check_fit`."""
    weights: Weights | None = None
    cache: KvCache | None = None
    room_bytes: int | None = None
    """What the engine has left for the cache. It is negative if the weights do not fit, and None without GPU sizes."""
    shorter_context: int | None = None
    """If the model's whole context does not fit but the load does, the longest that fits, to launch with instead."""
    tokens_per_s_bound: float | None = None
    """The most tokens per second that memory bandwidth allows one stream. None if a GPU is not a known card."""
    draft_bytes: int = 0
    """The weights of a draft model. Its layers are among those of `cache`."""
    ranks: int = 1
    """The data-parallel ranks. `room_bytes` is their sum, and a request stays on one of them."""
    is_marginal: bool = False
    """So little is left that servers of such models have run out of memory."""

    @property
    def loaded_bytes(self) -> int:
        """The weights on all GPUs together. Each rank has its own copy of all but the experts."""
        size, shared = (self.weights.size_bytes, self.weights.expert_bytes) if self.weights else (0, 0)
        return shared + (size - shared + self.draft_bytes) * self.ranks

    @property
    def rank_room(self) -> int:
        """The most that one request's cache can take."""
        return (self.room_bytes or 0) // self.ranks

    @property
    def kv_tokens(self) -> int | None:
        """How many tokens the cache holds, if every token takes the same space."""
        if self.room_bytes is None or not self.cache or not self.cache.is_uniform:
            return None
        return max(0, self.room_bytes) // self.cache.bytes_per_token

    def requests(self, tokens: int) -> int | None:
        """Return how many requests of this length, with their replies, the cache holds at once."""
        if self.room_bytes is None or not self.cache:
            return None
        return max(0, self.rank_room) // self.cache.request_bytes(tokens) * self.ranks


def estimate(
    config: ServerConfig,
    engine: EngineMemory,
    model: ModelInfo,
    placement: Placement,
    demand: Demand | None = None,
    flags: Flags | None = None,
) -> Fit:
    """Estimate the fit on an engine. `flags` are the engine's own, which may override the config's settings."""
    config, unknown_flags = with_flags(config, flags or {})
    groups = (config.pipeline_parallel or 1) * (config.data_parallel or 1)
    shards = config.num_shard or (1 if config.sharded is False else max(1, placement.count // groups))
    fit = _sizes(config, engine, model, shards, on_gpu=placement.vendor is not None)
    if model.draft_model:
        own = config.model_copy(update={"quantize": None})
        fit = _with_draft(fit, _sizes(own, engine, model.draft_model, shards, on_gpu=placement.vendor is not None))
    if not placement.vendor:
        return fit
    fit = replace(fit, ranks=config.data_parallel or 1)
    gpus, overhead = placement.gpus[: shards * groups], Overhead({})
    if fit.weights and gpus:
        splits = 1 if config.expert_parallel else shards * fit.ranks
        overhead = model_overhead(model, fit.weights, gpus, splits, with_activations=engine.shares_activations)
    # Without experts to share, each data-parallel rank runs as a server of its own would.
    alone = config if fit.weights and fit.weights.expert_bytes else config.model_copy(update={"data_parallel": None})
    budget = memory_budget(alone, engine, gpus, shards * groups, sum(overhead.parts.values()))
    if fit.weights and budget:
        weights = fit.weights
        if parts := [f"{show_bytes(size)} for {purpose}" for purpose, size in overhead.parts.items()]:
            fit = _noted(fit, f"Overhead on each GPU, beside the engine's own: {', '.join(parts)}")
        fit = _check_weights(fit, weights, budget, config, model, shards)
        if fit.cache and not fit.refusal and not fit.warnings:
            fit = _check_cache(fit, fit.cache, budget, config, engine, model, demand)
            fit = _check_margin(fit, overhead, len(gpus))
    elif fit.weights:
        fit = _noted(fit, "GPU memory: unknown, so nothing was checked against it")
    if unknown_flags and budget:
        caveat = f"The estimate does not allow for {', '.join(unknown_flags)} in engine_args."
        doubted = _warned(fit, "may_not_fit", f"{fit.refusal} {caveat}") if fit.refusal else _noted(fit, caveat)
        fit = replace(doubted, refusal=None, shorter_context=None)
    if not config.speculates and (bound := _stream_bound(fit, placement.gpus, shards * fit.ranks)):
        speed = f"Speed: memory bandwidth bounds one stream at {bound:,.0f} tokens/s. This is not a prediction."
        fit = _noted(replace(fit, tokens_per_s_bound=bound), speed)
    problems = [problem for problem in (_uneven_heads(model, shards), fit.refusal) if problem]
    return replace(fit, refusal=" ".join(problems + [_OVERRIDE] * config.check_fit)) if problems else fit


def room_for_context(fit: Fit, host_memory: int | None) -> int | None:
    """The longest request for which the cache has room on the GPUs, or in `host_memory` on a CPU. None if unknown."""
    if host_memory and fit.weights:
        room = int((host_memory - fit.loaded_bytes) * _HOST_SHARE)
    else:
        room = fit.rank_room - _BUFFER_BYTES
    return max(_safe_length(fit.cache, room), _SHORT_REQUEST) if fit.cache and room > 0 else None


def _safe_length(cache: KvCache, room: int) -> int:
    return cache.longest_request(int(room * _SAFE_SHARE)) // 256 * 256


def can_shard(model: ModelInfo, shards: int) -> bool:
    """Whether the attention heads divide among the shards. With fewer key-value heads, engines copy them."""
    heads, kv_heads = _heads(language_config(model.configs)) or (shards, shards)
    return heads % shards == 0 and (kv_heads % shards == 0 or shards % kv_heads == 0)


def context_length(model: ModelInfo) -> int | None:
    length = language_config(model.configs).get("max_position_embeddings")
    return length if type(length) is int and length > 0 else None


def _sizes(config: ServerConfig, engine: EngineMemory, model: ModelInfo, shards: int, *, on_gpu: bool) -> Fit:
    settings = language_config(model.configs)
    # On a GPU, engines load even a float32 checkpoint in 16 bits unless told otherwise. So does llama.cpp's cache.
    default = 2 if on_gpu or model.weights == "gguf" else FLOAT_BYTES.get(str(settings.get("dtype")), 4)
    width = FLOAT_BYTES.get(config.dtype or "", default)
    if weights := size_weights(model, width, config.quantize):
        lines = [f"Weights: {weights.arithmetic}", *filter(None, [weights.doubt])]
    else:
        lines = [f"There is no memory estimate: txi found no weight files, and the config {config_fault(settings)}."]
    if model.job != "generate":
        return Fit(tuple(lines), weights=weights)
    cache = kv_cache(settings, _cache_width(config, model, width), shards, frees_windows=engine.frees_windows)
    lines += cache.lines() if cache else [f"KV cache: unknown, because the config {config_fault(settings)}"]
    return Fit(tuple(lines), weights=weights, cache=cache)


def _with_draft(fit: Fit, draft: Fit) -> Fit:
    """A draft model is loaded beside the model, and keeps a cache of its own for every request."""
    cache = fit.cache
    if cache and draft.cache:
        state = cache.state_bytes + draft.cache.state_bytes
        cache = replace(cache, groups=cache.groups + draft.cache.groups, state_bytes=state)
    lines = (*fit.lines, *(f"Draft model: {line}" for line in draft.lines))
    return replace(fit, lines=lines, cache=cache, draft_bytes=draft.weights.size_bytes if draft.weights else 0)


def _cache_width(config: ServerConfig, model: ModelInfo, width: int) -> float:
    stored = stored_quantization(model.configs)
    bits = cache_bits(config.kv_cache_dtype or "") or (stored.kv_bits if stored else None)
    return bits / 8 if bits else width


def _check_weights(
    fit: Fit, weights: Weights, budget: Budget, config: ServerConfig, model: ModelInfo, shards: int
) -> Fit:
    size, gpus = fit.loaded_bytes, shards * (config.pipeline_parallel or 1) * fit.ranks
    if fit.ranks > 1:
        fit = _noted(fit, f"Weights of {fit.ranks} data-parallel ranks, which share any experts: {show_bytes(size)}")
    fit = _noted(replace(fit, room_bytes=budget.cache_room(size)), f"GPU memory: {budget.arithmetic}")
    if size <= budget.usable:
        share = f" x {budget.cache_share:g} for the cache" if budget.cache_share < 1 else ""
        difference = f"{show_bytes(budget.usable)} - {show_bytes(size)}"
        left = f"Left: {f'({difference}){share}' if share else difference} = {show_bytes(budget.cache_room(size))}"
        return _noted(fit, f"{left}, room for about {fit.kv_tokens:,} tokens of KV cache" if fit.kv_tokens else left)
    problem = (
        f"The weights of {model.name} need {show_bytes(size)}, but the engine can use about "
        f"{show_bytes(budget.usable)} of the {show_bytes(budget.free)} free on the chosen GPU{'s' * (gpus > 1)}."
    )
    if model.weights == "gguf":
        return _warned(fit, "may_not_fit", f"{problem} Layers that stay on the CPU will be slow.")
    advice = _advice(config, model, size, budget.usable, shards) if fit.ranks == 1 else _FEWER_RANKS
    problem = " ".join(filter(None, (problem, weights.doubt, advice)))
    if size * (_DOUBT if weights.doubt else 1) > budget.best_case:
        return replace(fit, refusal=problem)
    return _warned(fit, "may_not_fit", problem)


def _check_cache(
    fit: Fit,
    cache: KvCache,
    budget: Budget,
    config: ServerConfig,
    engine: EngineMemory,
    model: ModelInfo,
    demand: Demand | None,
) -> Fit:
    """Check that the cache holds one request of the length that the engine will allow, and then the whole load."""
    room, must_hold = fit.rank_room, engine.must_hold
    load_tokens = demand.total_tokens if demand else None
    required = config.max_total_tokens if must_hold != "nothing" else None
    required = required or (context_length(model) if must_hold == "context" else None)
    length = required or config.max_total_tokens or load_tokens or _SHORT_REQUEST
    if (needed := cache.request_bytes(length)) <= room:
        return _check_load(fit, config, model, demand)
    longest = cache.longest_request(room)
    problem = (
        f"One request of {length:,} tokens needs {show_bytes(needed)} of KV cache, but about {show_bytes(room)} is "
        f"left after the weights, which is enough for {longest:,} tokens."
    )
    remedy = "add shards, quantize, or set kv_cache_dtype: fp8"
    if not required:
        return _warned(fit, "tight_fit", f"{problem} Use shorter requests or a lower max_total_tokens, {remedy}.")
    least = load_tokens + _TEMPLATE_TOKENS if load_tokens else _SHORT_REQUEST
    if not config.max_total_tokens and least <= longest:
        fit = replace(fit, shorter_context=max(least, _safe_length(cache, room)))
    problem += f" The engine does not start without room for one such request. Lower max_total_tokens, {remedy}."
    is_sure = fit.weights and not fit.weights.doubt and not cache.doubt
    if is_sure and needed > room + (budget.best_case - budget.usable) // fit.ranks:
        return replace(fit, refusal=problem)
    return _warned(fit, "tight_fit", problem)


def _check_margin(fit: Fit, overhead: Overhead, gpus: int) -> Fit:
    left = (fit.room_bytes or 0) // gpus
    fit = replace(fit, is_marginal=left < overhead.doubt_bytes)
    if not fit.is_marginal or fit.refusal or any(notice.code == "tight_fit" for notice in fit.warnings):
        return fit
    return _warned(
        fit,
        "tight_fit",
        f"About {show_bytes(left)} is left on each GPU for the KV cache, but servers of models with such experts have "
        f"needed up to {show_bytes(overhead.doubt_bytes)} more than this estimate. If it runs out of memory, add "
        "shards, lower max_batch_size or max_batch_tokens, or set cuda_graphs: 0.",
    )


def _check_load(fit: Fit, config: ServerConfig, model: ModelInfo, demand: Demand | None) -> Fit:
    load_tokens = demand.total_tokens if demand else None
    tokens = load_tokens or config.max_total_tokens or min(_SHORT_REQUEST, context_length(model) or _SHORT_REQUEST)
    count = fit.requests(tokens) or 0
    fit = _noted(fit, f"Requests: about {count:,} fit at once, with {tokens:,} tokens each")
    wanted = demand.concurrency * demand.batch_size if demand and demand.concurrency and load_tokens else 0
    if min(wanted, config.max_batch_size or wanted) <= count:
        return fit
    return _warned(
        fit,
        "load_exceeds_kv_cache",
        f"The load keeps {wanted:,} requests of up to {tokens:,} tokens open, but the KV cache holds about {count:,}. "
        "The engine will queue or preempt the others, or fail if it reserves their memory at start-up. "
        "Lower the concurrency, add shards, quantize, or use an 8-bit kv_cache_dtype.",
    )


def _stream_bound(fit: Fit, gpus: Sequence[Gpu], shards: int) -> float | None:
    """Divide the bandwidth by the active weights, which are read once per token unless decoding is speculative.

    Shards read their parts at the same time, but pipeline stages take turns, so only shards multiply the bandwidth.
    """
    cards = [card for gpu in gpus if gpu.mig is None and (card := find_card(gpu.name, gpu.memory_bytes))]
    if not cards or len(cards) < len(gpus) or not fit.cache or not fit.weights or not fit.weights.active_bytes:
        return None
    return round(min(card.bandwidth_gb_s for card in cards) * 1e9 * shards / fit.weights.active_bytes, 1)


def _advice(config: ServerConfig, model: ModelInfo, size: int, usable: int, shards: int) -> str:
    """Suggest changes with which the weights fit and leave a twentieth of the memory for the cache."""
    room, ways = usable * 0.95, []
    if model.job == "generate":  # Embedding servers neither shard nor quantize.
        counts = (count for count in range(1, 65) if size <= room / shards * count and can_shard(model, count))
        if count := next(counts, None):
            ways.append(f"num_shard: {count}, on {count * (config.pipeline_parallel or 1)} such GPUs")
        smaller = {"fp8": "8-bit weights (quantize: fp8)", "awq": "a 4-bit checkpoint (AWQ or GPTQ)"}
        for method, how in ({} if is_quantized(model) else smaller).items():
            if (quantized := size_weights(model, 2, method)) and quantized.size_bytes <= room:
                ways.append(f"{how}, about {show_bytes(quantized.size_bytes)}")
                break
    if config.dtype == "float32" and size / 2 <= room:
        ways.append(f"dtype: float16, about {show_bytes(size / 2)}")
    if not ways:
        return "Choose a smaller model, or GPUs with more free memory."
    return f"It would fit with {', or with '.join(ways)}."


def _heads(config: Config) -> tuple[int, int] | None:
    """Return the numbers of query and key-value heads. Nearly all architectures name them alike."""
    heads = config.get("num_attention_heads", 0)
    kv_heads = config.get("num_key_value_heads") or heads
    return (heads, kv_heads) if all(type(count) is int and count > 0 for count in (heads, kv_heads)) else None


def _uneven_heads(model: ModelInfo, shards: int) -> str | None:
    heads = _heads(language_config(model.configs))
    if not heads or model.weights == "gguf" or can_shard(model, shards):  # llama.cpp splits rows, not heads.
        return None
    counts = ", ".join(str(count) for count in range(1, 17) if can_shard(model, count))
    return (
        f"{model.name} has {heads[0]} attention heads ({heads[1]} for keys and values), which do not divide among "
        f"{shards} shards. Set num_shard to one of {counts}."
    )


def _noted(fit: Fit, line: str) -> Fit:
    return replace(fit, lines=(*fit.lines, line))


def _warned(fit: Fit, code: str, message: str) -> Fit:
    return replace(fit, warnings=(*fit.warnings, Notice(code, message)))
