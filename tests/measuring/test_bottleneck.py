"""The rules that name a stage's bottleneck."""

import pytest

from txi_backend.core.types import Notice
from txi_backend.measuring.checks.bottleneck import advise, name_bottleneck, share_bottleneck
from txi_backend.measuring.store.records import Sample, StageLoad
from txi_backend.measuring.store.results import (
    CacheShares,
    ClientFacts,
    Report,
    Requests,
    ServerFacts,
    Stage,
    Stats,
    Tokens,
)

BUSY_HOST = {"cpu_percent": 99, "cores": 8}


def stats(p50, mean=None):
    return Stats(mean or p50, p50, p50, p50, p50, p50)


def engine(queue, batches, kv=None, preemptions=(None,) * 6, **others):
    readings = zip(batches * (6 // len(batches)), preemptions, strict=True)
    return [
        Sample(
            0,
            time,
            engine={"queue_size": queue, "batch_size": batch, "kv_cache_use": kv, "preemptions": count},
            **others,
        )
        for time, (batch, count) in enumerate(readings, 1)
    ]


def named(samples, output=1000, server=None, settings=None, **fields):
    fields = {"client": ClientFacts(peak_in_flight=64, window_s=(1, 6))} | fields
    stage = Stage(StageLoad(64), 5, Requests(ok=50), tokens=Tokens(output=output), **fields)
    name_bottleneck(stage, samples)
    advise(Report(config={"server": settings}, server=server or ServerFacts("sglang", gpus=1), stages=[stage]))
    return stage


@pytest.mark.parametrize(
    ("samples", "fields", "cause", "evidence", "advice"),
    [
        (engine(48, [16], 0.1), {}, "batch_limit", "stayed at 16 while about 48 waited", "max_batch_size"),
        (engine(4, [256, 254, 256]), {}, "batch_limit", "stayed at 256", "max_batch_size"),
        (engine(20, [44], 0.99), {}, "kv_cache", "99% full", "kv_cache_dtype"),
        (engine(20, [4], 0.82), {}, "kv_cache", "no room for another", "gpu_memory_fraction"),
        (engine(0, [64], 0.97, [None, None, 2, 2, 5, 9]), {}, "kv_cache", "9 times", "kv_cache_dtype"),
        (engine(0, [64], 0.7), {"cache": CacheShares(0.3, 0.8)}, "kv_cache", "30%", "kv_cache_dtype"),
        (engine(20, [30, 44, 37], 0.1), {}, "prefill", "20 waited for prefill", "max_batch_tokens"),
        ([], {"itl_ms": stats(8, 18), "tpot_ms": stats(18)}, "prefill", "8.0 ms but 18.0 ms", "max_batch_tokens"),
        (engine(0, [2]), {"ttft_ms": stats(900), "latency_ms": stats(1000)}, "prefill", "90%", "fp8"),
        (engine(0, [8], server={"cpu_percent": 760}, host=BUSY_HOST), {}, "server_cpu", "7.6 of", "cores"),
        (
            engine(9, [4], server={"cpu_percent": 760}, host=BUSY_HOST),
            {"output": None},
            "server_cpu",
            "7.6",
            "--batch-size",
        ),
        (engine(0, [8], server={"cpu_percent": 170}, gpus=[{"use_percent": 17}]), {}, "server_cpu", "17%", "cores"),
        (engine(48, [16]), {"client": ClientFacts(socket_limit=900)}, "client", "900 open", "--workers"),
        (
            [],
            {"client": ClientFacts(0.98, stats(40)), "warnings": [Notice("client_saturated", "")]},
            "client",
            "98% of a core",
            "--workers",
        ),
    ],
)
def test_a_bottleneck_is_named_with_its_evidence_and_the_next_thing_to_try(samples, fields, cause, evidence, advice):
    stage = named(samples, **fields)
    assert stage.limited_by == cause
    assert evidence in stage.limit_evidence
    assert advice in stage.limit_advice
    assert ("--batch-size" in stage.limit_advice) == (not stage.tokens.output)


FULL_BATCH, FULL_CACHE, PREFILL = engine(48, [16]), engine(20, [44], 0.99), engine(20, [30, 44, 37], 0.1)
H100, A100, MI250 = ([{"arch": arch}] for arch in ("9.0", "8.0", "gfx90a"))


@pytest.mark.parametrize(
    ("samples", "server", "settings", "word", "advised"),
    [
        (PREFILL, ServerFacts("llamacpp", gpus=0), {}, "fp8", False),
        (PREFILL, ServerFacts("llamacpp"), {"url": "http://h"}, "fp8", False),
        (PREFILL, ServerFacts("vllm", gpus=0), {}, "fp8", False),
        (PREFILL, ServerFacts("vllm", runtime="docker", gpus=0), {"name": "chat"}, "fp8", False),
        (PREFILL, ServerFacts("trtllm", gpus=1, devices=H100), {}, "fp8", False),
        (PREFILL, ServerFacts("vllm", gpus=1, devices=A100), {}, "fp8", False),
        (PREFILL, ServerFacts("vllm", gpus=1, devices=H100), {"quantize": "awq"}, "fp8", False),
        (PREFILL, ServerFacts("vllm", gpus=1, devices=H100), {}, "fp8", True),
        (PREFILL, ServerFacts(), {"url": "http://h"}, "server.", False),
        (FULL_BATCH, ServerFacts("tei", gpus=0), {"max_batch_size": 16}, "max_batch", False),
        (FULL_BATCH, ServerFacts("tei", gpus=1), {}, "max_batch_size", False),
        (FULL_BATCH, ServerFacts("tei", gpus=1), {"max_batch_size": 16}, "max_batch_size", True),
        (FULL_BATCH, ServerFacts("tgi", gpus=1), {}, "max_batch_size", False),
        (FULL_BATCH, ServerFacts("vllm"), {"url": "http://h"}, "the engine's own flags", True),
        (FULL_CACHE, ServerFacts("vllm", gpus=1), {}, "gpu_memory_fraction", False),
        (FULL_CACHE, ServerFacts("tgi", gpus=1), {}, "gpu_memory_fraction", False),
        (FULL_CACHE, ServerFacts("vllm", gpus=1), {"gpu_memory_fraction": 0.7}, "gpu_memory_fraction", True),
        (FULL_CACHE, ServerFacts("vllm", gpus=1), {"gpu_memory_fraction": 1.0}, "gpu_memory_fraction", False),
        (FULL_CACHE, ServerFacts("vllm", gpus=1), {"kv_cache_dtype": "fp8"}, "kv_cache_dtype", False),
        (FULL_CACHE, ServerFacts("vllm", gpus=1, devices=MI250), {}, "kv_cache_dtype", False),
        (FULL_CACHE, ServerFacts("vllm", gpus=0), {}, "shards", False),
        (FULL_CACHE, ServerFacts("llamacpp", gpus=0), {}, "kv_cache_dtype", True),
    ],
)
def test_only_what_the_server_can_use_is_advised(samples, server, settings, word, advised):
    advice = named(samples, None if server.engine == "tei" else 1000, server, settings).limit_advice
    assert advice.startswith("Try ") and (word in advice) == advised


@pytest.mark.parametrize(
    "samples",
    [
        [],
        engine(0, [64], 0.5, [7] * 6),
        engine(20, [30, 44, 37]),
        engine(0, [8], 0.7, [0, 350] * 3),
        engine(0, [8], 0.03, [0, 0, 0, 350, 350, 350]),
        engine(0, [8], server={"cpu_percent": 100}, host=BUSY_HOST),
        engine(0, [8], server={"cpu_percent": 100}, gpus=[{"use_percent": 95}]),
        [
            Sample(0, time, engine={"queue_size": 48 * (time < 1), "batch_size": 16})
            for time in (0, 0.2, 0.4, 0.6, 2, 3)
        ],
    ],
    ids=[
        "no readings",
        "old preemptions",
        "a queue of unknown cause",
        "two replicas",
        "another replica",
        "others' CPU",
        "a busy GPU",
        "the opening",
    ],
)
def test_nothing_is_named_where_the_readings_show_nothing(samples):
    stage = named(samples, itl_ms=stats(10, 11), tpot_ms=stats(11), ttft_ms=stats(100), latency_ms=stats(1000))
    assert (stage.limited_by, stage.limit_evidence, stage.limit_advice) == (None, None, None)


def test_a_short_queue_at_a_fixed_concurrency_is_no_batch_limit():
    readings = [(2, 53), (0, 55), (2, 53), (3, 52), (2, 53), (2, 53)]
    samples = [Sample(0, time, engine={"queue_size": q, "batch_size": b}) for time, (q, b) in enumerate(readings, 1)]
    assert named(samples).limited_by is None


def test_pooled_stages_have_the_bottleneck_of_most_of_their_time():
    stages, pooled = (
        [named(engine(20, [44], 0.99)), named(engine(48, [16])), named(engine(48, [16]))],
        Stage(StageLoad(64)),
    )
    share_bottleneck(pooled, stages)
    assert (pooled.limited_by, pooled.limit_evidence) == ("batch_limit", stages[1].limit_evidence)
