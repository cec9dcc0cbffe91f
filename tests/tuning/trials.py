"""Made-up trials."""

from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.tune_result import TuneTrial

FP8, KV, WIDE = {"server.quantize": "fp8"}, {"server.kv_cache_dtype": "fp8"}, {"server.max_batch_size": 1024}


def trial(settings, score=None, **fields):
    figures = {"capacity": StageLoad(16), "throughput": score, "score": score, "shown": True} if score else {}
    return TuneTrial(settings, engine="vllm", **figures | fields)


def fresh(settings, *pairs, **fields):
    return [
        trial(own, score, confirms=True, **fields)
        for pair in pairs
        for own, score in zip(({}, settings), pair, strict=True)
    ]
