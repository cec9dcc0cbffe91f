"""Tells when replicas would probably serve more requests than one server with more shards."""

from dataclasses import replace

from txi_backend.config.server import ServerConfig
from txi_backend.core.display import counted
from txi_backend.serving.engines.base import Engine
from txi_backend.serving.facts import ModelInfo, Placement
from txi_backend.serving.models.fit import can_shard, estimate

USUAL_TOKENS = 4096
TRADE = "Replicas usually serve more requests, and shards make each reply faster."


def gpus_per_replica(
    config: ServerConfig, engine: Engine, model: ModelInfo, placement: Placement, tokens: int, concurrency: int
) -> int | None:
    """The fewest of these GPUs on which a replica is not short of memory. None if it takes them all.

    Each replica has its own copy of the weights, so it needs as much again for its cache, and room for its load.
    """
    for each in range(1, len(placement.gpus) // 2 + 1):
        if placement.count % each or not can_shard(model, each):
            continue
        layout = {"num_shard": each, "pipeline_parallel": None, "data_parallel": None, "expert_parallel": None}
        own = replace(placement, gpus=placement.gpus[:each], count=each)
        fit = estimate(config.model_copy(update=layout), engine.memory, model, own)
        if fit.refusal or fit.shorter_context or fit.warnings or not fit.weights or not fit.room_bytes:
            continue
        if not fit.cache and model.job != "generate":
            return each
        held = (fit.requests(tokens) or 0) * (placement.count // each)
        if fit.room_bytes >= fit.weights.size_bytes and held >= concurrency:
            return each
    return None


def replica_note(config: ServerConfig, each: int, placement: Placement) -> str:
    """The note for a plan whose servers could each have only `each` GPUs."""
    count = placement.count * config.replicas
    options = f"--gpus {count if config.replicas == config.replicas_on_host else each} --replicas {count // each}"
    without = f", without num_shard {config.num_shard}" if config.num_shard else ""
    return f"The model fits well on {counted(each, 'GPU')}. {TRADE} Try {options}{without}, or let `txi tune` choose."
