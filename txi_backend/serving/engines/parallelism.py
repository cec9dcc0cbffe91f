"""Expert and data parallelism: the settings as every engine reads them, and the layouts that a tune may try.

A server takes `num_shard` x `data_parallel` x `pipeline_parallel` GPUs. In a model with experts the data-parallel
ranks each have the attention layers, and share one copy of the experts.
"""

from typing import NamedTuple

from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft
from txi_backend.serving.engines.knobs import Candidate, Knob, Situation
from txi_backend.serving.models.fit import can_shard
from txi_backend.serving.models.layers import expert_count, language_config


class Ranks(NamedTuple):
    shards: int
    data: int
    experts: int
    """Among how many GPUs whole experts are divided. With 1, every expert is sharded like the other layers."""
    has_experts: bool

    @property
    def gpus(self) -> int:
        """The GPUs of one pipeline stage."""
        return self.shards * self.data


def take_ranks(draft: Draft) -> Ranks:
    """Take `num_shard`, `data_parallel` and `expert_parallel`, and refuse what no engine can run."""
    shards, data = draft.take("num_shard") or 1, draft.take("data_parallel") or 1
    count = expert_count(language_config(draft.model.configs))
    if not (asked := draft.take("expert_parallel")):
        return Ranks(shards, data, 1, bool(count))
    gpus = shards * data
    experts = gpus if asked is True else asked
    if not count:
        raise InputError(f"{draft.model.name} has no experts. Drop expert_parallel, and use num_shard or replicas.")
    if gpus == 1 or gpus % experts:
        raise InputError(
            f"expert_parallel needs {'several' if asked is True else f'a multiple of {asked}'} GPUs, and num_shard x "
            f"data_parallel is {gpus}. Change one of those two, or drop expert_parallel."
        )
    if count % experts:
        raise InputError(
            f"The {count} experts of {draft.model.name} do not divide among {experts} GPUs. "
            "Use another number of GPUs, or drop expert_parallel."
        )
    return Ranks(shards, data, experts, True)


def gpu_counts(situation: Situation) -> list[int]:
    """The sizes of server that are worth trying: powers of two, and those whose replicas fill the GPUs."""
    most = situation.most_gpus
    if not situation.placement.vendor or any(gpu.mig is not None for gpu in situation.placement.gpus):
        return []
    return [count for count in range(1, most + 1) if count.bit_count() == 1 or most % count == 0]


def layout_knob(situation: Situation, *, splits_experts: bool = True) -> Knob:
    """Every layout by rising size. Data parallelism without experts is left out, since replicas do the same."""
    experts = expert_count(language_config(situation.model.configs)) if splits_experts else 0
    candidates = []
    for count in gpu_counts(situation):
        sharded = [{"num_shard": count}] if can_shard(situation.model, count) else []
        spread = [*sharded, {"num_shard": 1, "data_parallel": count}] if experts and experts % count == 0 else []
        layouts = sharded + [each | {"expert_parallel": True} for each in spread if count > 1]
        candidates += [Candidate(settings, gpus=count) for settings in layouts]
    return Knob("layout", "layout", tuple(candidates))
