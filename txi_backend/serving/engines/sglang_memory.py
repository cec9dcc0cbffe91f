"""How SGLang divides a GPU's memory, by the formulas in its source."""

from collections.abc import Sequence

from txi_backend.config.server import ServerConfig
from txi_backend.serving.facts import Gpu
from txi_backend.serving.models.budget import EngineMemory

_MIB = 2**20


def default_limits(gpus: Sequence[Gpu], count: int) -> tuple[int, int]:
    """The tokens of a prefill step and the largest batch with a CUDA graph. An unknown GPU is taken to have 80 GiB."""
    gib = min((gpu.memory_bytes / 2**30 for gpu in gpus if gpu.memory_bytes), default=80)
    if gib < 20:
        return 2048, 8
    if gib < 60:
        return 4096, 128 if count < 4 else 160
    return (8192, 256 if count < 4 else 512) if gib < 160 else (16384, 512)


def default_fraction(gpu: Gpu, count: int, config: ServerConfig | None = None) -> float:
    """What SGLang leaves for the weights and the cache, after its reserve for activations and CUDA graphs."""
    step, batch = default_limits([gpu], count)
    if config:
        step, batch = config.max_batch_tokens or step, config.max_batch_size or batch
    reserve_mib = 512 + 1.5 * max(step, 2048) + 128 * count
    if not (config and config.cuda_graphs == "0"):
        prefill_graphs = 42 + step // 512 if step > 4096 else 34 + step // 256
        reserve_mib += 2 * batch + 8 * prefill_graphs
        if config and (ranks := config.data_parallel or 1) > 1:  # Each graph is padded to the batches of all ranks.
            reserve_mib += batch * ranks * (4.5 if batch > 300 else 3)
    total_mib = (gpu.memory_bytes or _MIB) / _MIB
    return max(0, round(1 - max(reserve_mib, 10240 if total_mib > 61440 else 0) / total_mib, 3))


def _share(config: ServerConfig, gpu: Gpu, count: int) -> float:
    fraction = config.gpu_memory_fraction or default_fraction(gpu, count, config)
    # Its attention on ROCm keeps a part for itself, even of a given fraction, unless the context is short.
    is_long = not config.max_total_tokens or config.max_total_tokens > 8192
    return fraction * 0.85 if gpu.vendor == "amd" and is_long else fraction


MEMORY = EngineMemory(own_share=_share, largest_share=0.95, shares_activations=False)
"""Its activations and CUDA graphs are outside its share, but its libraries are within it."""
