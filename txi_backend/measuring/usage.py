"""What a stage used, derived from its samples. Pure. A sum with a part missing is None, not too small."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from txi_backend.config.values import Notice
from txi_backend.measuring.records import Sample
from txi_backend.measuring.results import Resources, Stage


def resources(samples: Sequence[Sample], stage: Stage, price_per_hour: float | None) -> Resources:
    """`samples` are this stage's alone."""
    gpu_memory = [_total(gpu.get("memory_bytes") for gpu in sample.gpus) for sample in samples]
    cards = dict.fromkeys(gpu.get("id") for sample in samples for gpu in sample.gpus)
    energy_j = _total(_energy_j(samples, card) for card in cards)
    tokens = stage.tokens.output or stage.tokens.input
    cost = None
    if price_per_hour is not None and stage.duration_s and tokens:
        cost = price_per_hour * stage.duration_s / 3600 / tokens * 1e6
    return Resources(
        peak_gpu_memory_bytes=_peak(gpu_memory),
        peak_server_memory_bytes=_peak(sample.server.get("memory_bytes") for sample in samples),
        energy_j=energy_j,
        joules_per_token=energy_j / tokens if energy_j is not None and tokens else None,
        cost_per_million_tokens=cost,
    )


def sample_warnings(samples: Sequence[Sample]) -> list[Notice]:
    """Only hits during a stage count: not those of the warm-up, nor of the server's earlier life."""
    read = [sample for sample in samples if any(value is not None for value in sample.engine.values())]
    # A series appears with its first use, so on a page that was read, absent is 0.
    hits = sum(
        max((after.engine.get("prefix_cache_hits") or 0) - (before.engine.get("prefix_cache_hits") or 0), 0)
        for before, after in pairwise(read)
        if before.stage == after.stage
    )
    if not hits:
        return []
    message = (
        f"The engine's metrics show {hits:,.0f} prompt tokens served from its prefix cache, which shortens TTFT. "
        "If real traffic shares no prefixes, set server.prefix_caching to false."
    )
    return [Notice("prefix_cache_hits", message)]


def _energy_j(samples: Sequence[Sample], card: object) -> float | None:
    def series(key: str) -> list[tuple[float, float]]:
        rows = ((sample.time_s, gpu.get(key)) for sample in samples for gpu in sample.gpus if gpu.get("id") == card)
        return [(time_s, value) for time_s, value in rows if isinstance(value, int | float)]

    steps = [after - before for (_, before), (_, after) in pairwise(series("energy_j"))]
    # The counter moves in steps, and a very short stage may see none. It restarts with the driver.
    if any(steps) and min(steps) >= 0:
        return sum(steps)
    return _total((t1 - t0) * (w0 + w1) / 2 for (t0, w0), (t1, w1) in pairwise(series("power_w")))


def _total(values: Iterable[float | str | None]) -> float | None:
    parts = list(values)
    numbers = [part for part in parts if isinstance(part, int | float)]
    return sum(numbers) if parts and len(numbers) == len(parts) else None


def _peak(values: Iterable[float | None]) -> int | None:
    return max((int(value) for value in values if value is not None), default=None)
