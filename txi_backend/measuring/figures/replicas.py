"""What each replica of a fleet did in a stage, from the readings that were taken of it alone."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec.structs import replace

from txi_backend.measuring.figures.counters import growth
from txi_backend.measuring.figures.resources import measured_samples
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Replica, Stage


def replica_figures(stage: Stage, samples: Sequence[Sample]) -> list[Replica]:
    read = [sample for sample in samples if sample.replicas]
    count = len(read[0].replicas) if read else 0
    return [_replica(stage, read, index, count) for index in range(count)]


def _replica(stage: Stage, samples: Sequence[Sample], index: int, count: int) -> Replica:
    own = []
    for sample in samples:
        each = len(sample.gpus) // count if len(sample.gpus) % count == 0 else 0
        own.append(replace(sample, engine=sample.replicas[index], gpus=sample.gpus[index * each : (index + 1) * each]))
    # The router counts what it sent. Behind a Kubernetes Service, only the engine counts.
    routed = [value for sample in own if (value := sample.engine.get("routed")) is not None]
    requests = routed[-1] - routed[0] if routed[1:] else growth(own).get("requests")
    window = measured_samples(stage, own) if stage.method == "steady" else own
    grown = growth(window)
    lookups = grown["prefix_cache_lookups"]
    return Replica(
        requests=None if requests is None else round(requests),
        hit_share=min(grown["prefix_cache_hits"] / lookups, 1.0) if lookups else None,
        batch_size=_mean(sample.engine.get("batch_size") for sample in window),
        queue_size=_mean(sample.engine.get("queue_size") for sample in window),
        cpu_percent=_mean(sample.engine.get("cpu_percent") for sample in window),
        gpu_percent=_mean(gpu.get("use_percent") for sample in window for gpu in sample.gpus),
    )


def pooled_replicas(stages: Sequence[Stage]) -> list[Replica]:
    """Requests add up, and the other figures are means, weighted by the stages' durations."""
    read = [stage for stage in stages if stage.replicas]
    pooled = []
    for parts in zip(*(stage.replicas for stage in read), strict=False):
        counts = [part.requests for part in parts if part.requests is not None]
        pooled.append(replica := Replica(sum(counts) if counts else None))
        for name in Replica.__struct_fields__[1:]:
            pairs = [(getattr(part, name), stage.duration_s) for part, stage in zip(parts, read, strict=True)]
            if known := [pair for pair in pairs if pair[0] is not None and pair[1]]:
                setattr(replica, name, fmean(*zip(*known, strict=True)))
    return pooled


def _mean(values: Iterable[object]) -> float | None:
    numbers = [value for value in values if isinstance(value, int | float)]
    return fmean(numbers) if numbers else None
