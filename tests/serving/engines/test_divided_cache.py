"""llama.cpp with a cache for each slot, which the user asked for."""

from tests.serving.engines.cases import GGUF, model, planned, value
from txi_backend.core.types import Demand

_SIZES = {"block_count": 4, "embedding_length": 1024, "attention.head_count": 16, "context_length": 8192}
_HEADER = {"general.architecture": "llama"} | {f"llama.{name}": size for name, size in _SIZES.items()}


def _launch(*words):
    gguf = model(weights="gguf", path=GGUF.path, files=GGUF.files, configs={"gguf": _HEADER}, sizes={"q4.gguf": 2**30})
    return planned(of=gguf, demand=Demand(16, total_tokens=40), engine_args=["--no-kv-unified", *words])


def test_a_slot_is_not_cut_to_the_workloads_length():
    launch = _launch()
    assert launch.context_tokens == int(value(launch, "--ctx-size")) // 16 >= 2048


def test_the_users_cache_is_divided_among_the_slots():
    assert _launch("-c", "16384").context_tokens == 1024
