"""Computes a stage's memory, energy, cost and cache hits from the samples that were taken during it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import inf

from txi_backend.measuring.figures.counters import growth
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Resources, Stage


def resources(samples: Sequence[Sample], stage: Stage, price_per_hour: float | None) -> Resources:
    """The memory, energy and cost of a stage, from the samples of that stage alone."""
    gpu_memory = [_total(gpu.get("memory_bytes") for gpu in sample.gpus) for sample in samples]
    cards = dict.fromkeys(gpu.get("id") for sample in samples for gpu in sample.gpus)
    energy_j = _total(_energy_j(samples, card, stage.client.window_s) for card in cards)
    tokens: float | None = stage.tokens.output or stage.tokens.input
    if stage.method == "steady":  # Count all tokens that arrived in the window, measured or not.
        pace = stage.throughput.output_tokens_per_s or stage.throughput.input_tokens_per_s
        tokens = (pace or 0) * (stage.duration_s or 0)
    cost = None
    if price_per_hour is not None and stage.duration_s and tokens:
        cost = price_per_hour * stage.duration_s / 3600 / tokens * 1e6
    kv_cache_use = [use for sample in samples if (use := sample.engine.get("kv_cache_use")) is not None]
    return Resources(
        peak_gpu_memory_bytes=_peak(gpu_memory),
        peak_server_memory_bytes=_peak(sample.server.get("memory_bytes") for sample in samples),
        energy_j=energy_j,
        joules_per_token=energy_j / tokens if energy_j is not None and tokens else None,
        cost_per_million_tokens=cost,
        peak_kv_cache_use=max(kv_cache_use, default=None),
    )


def most_input_tokens(stage: Stage) -> float:
    """A generous bound on the prompt tokens that the stage sent, measured or not. A greater count is not its own."""
    sent = stage.requests.ended + stage.requests.cancelled
    return 3 * sent * stage.tokens.input / stage.requests.ok if stage.tokens.input and stage.requests.ok else inf


def measured_samples(stage: Stage, samples: Sequence[Sample]) -> list[Sample]:
    start_s, end_s = stage.client.window_s or (0, inf)
    return [sample for sample in samples if start_s <= sample.time_s <= end_s]


def add_cache_hits(stage: Stage, samples: Sequence[Sample]) -> None:
    """Take the stage's hit share from the engine's metrics, if its replies count no cached tokens."""
    if stage.cache.hit_share is not None or not stage.tokens.input:
        return
    # The opening of a steady stage brings histories into the cache, and those misses are not measured.
    steady = stage.method == "steady"
    grown = growth(measured_samples(stage, samples) if steady else samples, most_input_tokens(stage))
    if grown["prefix_cache_lookups"]:
        stage.cache.hit_share = min(grown["prefix_cache_hits"] / grown["prefix_cache_lookups"], 1.0)
    elif "prefix_cache_hits" in grown and not grown["prefix_cache_hits"] and grown["work"]:
        stage.cache.hit_share = 0.0  # An engine whose cache is off looks nothing up.
    elif grown["prefix_cache_hits"] and not steady:
        stage.cache.hit_share = min(grown["prefix_cache_hits"] / stage.tokens.input, 1.0)


def pool_cache_hits(pooled: Stage, stages: Sequence[Stage]) -> None:
    """Give a pooled stage the hit share that its stages took from the engine's metrics."""
    known = [(s.cache.hit_share, s.tokens.input) for s in stages if s.cache.hit_share is not None and s.tokens.input]
    if known and pooled.cache.hit_share is None:
        pooled.cache.hit_share = sum(share * tokens for share, tokens in known) / sum(tokens for _, tokens in known)


def _energy_j(samples: Sequence[Sample], card: object, window_s: tuple[float, float] | None) -> float | None:
    """One GPU's energy inside the window, or from the first sample to the last if the run has no window."""

    def intervals(key: str) -> Iterable[tuple[tuple[float, float], tuple[float, float]]]:
        rows = ((sample.time_s, gpu.get(key)) for sample in samples for gpu in sample.gpus if gpu.get("id") == card)
        return pairwise((time_s, value) for time_s, value in rows if isinstance(value, int | float))

    steps = [(t0, t1, after - before) for (t0, before), (t1, after) in intervals("energy_j")]
    # The counter moves in steps, and a very short stage may see none. It restarts with the driver.
    if not any(joules for _, _, joules in steps) or any(joules < 0 for _, _, joules in steps):
        steps = [(t0, t1, (t1 - t0) * (w0 + w1) / 2) for (t0, w0), (t1, w1) in intervals("power_w")]
    if window_s is None:
        return _total(joules for _, _, joules in steps)
    start_s, end_s = window_s
    inside = [(min(t1, end_s) - max(t0, start_s), joules / (t1 - t0)) for t0, t1, joules in steps if t1 > t0]
    covered_s = sum(seconds for seconds, _ in inside if seconds > 0)
    joules = sum(seconds * watts for seconds, watts in inside if seconds > 0)
    return joules / covered_s * (end_s - start_s) if covered_s else None


def _total(values: Iterable[float | str | None]) -> float | None:
    """The sum, or None if a part is missing, since the sum would then be too small."""
    parts = list(values)
    numbers = [part for part in parts if isinstance(part, int | float)]
    return sum(numbers) if parts and len(numbers) == len(parts) else None


def _peak(values: Iterable[float | None]) -> int | None:
    return max((int(value) for value in values if value is not None), default=None)
