"""Names what limits a stage, from the readings taken during it. `txi tune` chooses its next set-up by `REMEDIES`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from txi_backend.core.display import counted
from txi_backend.measuring.checks.balance import imbalance
from txi_backend.measuring.figures.counters import growth
from txi_backend.measuring.figures.resources import measured_samples, most_input_tokens
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Bottleneck, Report, Stage


class Setup(NamedTuple):
    """What is known of a server, to tell which remedies it can use. `gpus` is None if that is unknown."""

    generates: bool
    engine: str | None = None
    gpus: int | None = None
    devices: Sequence[Mapping[str, Any]] = ()
    settings: Mapping[str, Any] = {}
    """The config's `server` section."""

    def gpu_engine(self, *names: str) -> bool:
        """Whether it is one of these engines, and not known to run on a CPU."""
        return self.engine in names and self.gpus != 0

    def has_gpu_among(self, archs: tuple[str, ...]) -> bool:
        return any(str(gpu.get("arch")).startswith(archs) for gpu in self.devices)

    def lacks(self, setting: str) -> bool:
        return self.settings.get(setting) in (None, "auto", "float16", "bfloat16", "f16", "bf16")


class Remedy(NamedTuple):
    """A setting that may ease a bottleneck. `direction` is 1 to raise it, -1 to lower it, and 0 for a choice."""

    setting: str
    direction: int
    advice: str
    applies: Callable[[Setup], bool] = lambda setup: True


def _batches_freely(setup: Setup) -> bool:
    return not (setup.engine == "tei" and setup.gpus == 0)  # On a CPU, TEI sets a batch size of its own.


def _has_batch_limit(setup: Setup) -> bool:
    """TGI and TEI limit a batch only by its tokens, unless they are given a size."""
    return _batches_freely(setup) and not (setup.engine in ("tgi", "tei") and setup.lacks("max_batch_size"))


def _has_step_limit(setup: Setup) -> bool:
    return setup.generates and setup.engine is not None


def _takes_8_bit_cache(setup: Setup) -> bool:
    fp8 = setup.gpu_engine("tgi", "vllm", "sglang", "trtllm") and not setup.has_gpu_among(_WITHOUT_FP8)
    return (fp8 or setup.engine == "llamacpp") and setup.lacks("kv_cache_dtype")


def _has_memory_to_spare(setup: Setup) -> bool:
    """TGI and vLLM take all free memory unless they are given a share."""
    if (share := setup.settings.get("gpu_memory_fraction")) is None:
        return setup.gpu_engine("sglang", "trtllm")
    return setup.gpus != 0 and share < _MOST_MEMORY


def _quantizes(setup: Setup) -> bool:
    return setup.gpu_engine("tgi", "vllm", "sglang") and setup.lacks("quantize")


def _computes_in_fp8(setup: Setup) -> bool:
    """Only GPUs that multiply in FP8 prefill faster with it."""
    return _quantizes(setup) and not setup.has_gpu_among(_WITHOUT_FP8 + _AMPERE)


BOTTLENECKS: dict[Bottleneck, str] = {
    "batch_limit": "the batch limit",
    "kv_cache": "the KV cache",
    "prefill": "prefill",
    "server_cpu": "the server's CPU",
    "client": "the client",
    "router": "the router",
    "imbalance": "uneven replicas",
}
REMEDIES: dict[Bottleneck, tuple[Remedy, ...]] = {
    "batch_limit": (
        Remedy("server.max_batch_size", 1, "a higher server.max_batch_size", _has_batch_limit),
        Remedy(
            "server.max_batch_tokens",
            1,
            "a higher server.max_batch_tokens",
            lambda setup: not setup.generates and _batches_freely(setup),
        ),
    ),
    "kv_cache": (
        Remedy("server.kv_cache_dtype", 0, "an 8-bit server.kv_cache_dtype", _takes_8_bit_cache),
        Remedy("server.gpu_memory_fraction", 1, "a higher server.gpu_memory_fraction", _has_memory_to_spare),
        Remedy("server.quantize", 0, "quantized weights", _quantizes),
        Remedy("server.num_shard", 1, "more shards", lambda setup: setup.gpu_engine("tgi", "vllm", "sglang", "trtllm")),
    ),
    "prefill": (
        Remedy("server.max_batch_tokens", 1, "a higher server.max_batch_tokens for TTFT", _has_step_limit),
        Remedy("server.max_batch_tokens", -1, "a lower one for TPOT", _has_step_limit),
        Remedy("server.quantize", 0, "fp8 weights", _computes_in_fp8),
    ),
    "server_cpu": (
        Remedy("workload.batch_size", 1, "a higher --batch-size", lambda setup: not setup.generates),
        Remedy("server.device", 0, "more or faster cores for the server"),
    ),
    "router": (Remedy("server.replicas", -1, "several endpoints, each with fewer replicas and a router of its own"),),
    "imbalance": (
        Remedy("server.routing", 0, "--routing least-busy", lambda setup: setup.settings.get("routing") == "auto"),
    ),
    "client": (
        Remedy("load.workers", 1, "more --workers"),
        Remedy("workload.batch_size", 1, "a higher --batch-size", lambda setup: not setup.generates),
        Remedy("server.url", 0, "sending the load from another machine"),
    ),
}
_LAST_RESORT: dict[Bottleneck, str] = {
    "batch_limit": "more replicas, or faster hardware",
    "kv_cache": "more memory for the cache, or more replicas",
    "prefill": "more replicas, or faster hardware",
    "imbalance": "finding the slow replica in the server's log",
}

_MOST_MEMORY = 0.95
_WITHOUT_FP8 = ("6.", "7.", "gfx90", "gfx10", "gfx11")
_AMPERE = ("8.0", "8.6", "8.7")
_FEWEST_SAMPLES = 2
_FULL = 0.9
_FULL_KV = 0.95
_IDLE_GPU_PERCENT = 60
_QUEUED_SHARE = 0.5
_FLAT_SHARE = 0.6
_LOST_HITS = 0.2


def name_bottleneck(stage: Stage, samples: Sequence[Sample]) -> None:
    """Set the stage's `limited_by`, with the evidence, if its readings show a bottleneck."""
    findings = _findings(stage, measured_samples(stage, samples), bool(stage.tokens.output))
    if stage.requests.ok and (found := next(findings, None)):
        stage.limited_by, stage.limit_evidence = found


def advise(report: Report) -> None:
    """Give each stage that has a bottleneck the remedies that the report's server can use."""
    server, settings = report.server, report.config.get("server") or {}
    gpus = len(server.devices) or None if server.gpus is None else server.gpus
    for stage in [*report.stages, *report.pooled]:
        if stage.limited_by:
            setup = Setup(bool(stage.tokens.output), server.engine, gpus, server.devices, settings)
            usable = [remedy.advice for remedy in REMEDIES[stage.limited_by] if remedy.applies(setup)]
            *others, last = usable or [_LAST_RESORT[stage.limited_by]]
            advice = ", ".join([*others, f"or {last}"]) if others else last
            if settings.get("url") and "server." in advice:  # txi cannot set these on a server that it did not start.
                advice += ", by the engine's own flags"
            stage.limit_advice = f"Try {advice}."


def share_bottleneck(pooled: Stage, stages: Sequence[Stage]) -> None:
    """Give a pooled stage the bottleneck that most of its measured time had."""
    times = {stage.limited_by: 0.0 for stage in stages}
    for stage in stages:
        times[stage.limited_by] += stage.duration_s or 0
    usual = max(stages, key=lambda stage: (times[stage.limited_by], stage.duration_s or 0))
    pooled.limited_by, pooled.limit_evidence = usual.limited_by, usual.limit_evidence


def _findings(stage: Stage, samples: Sequence[Sample], generates: bool) -> Iterator[tuple[Bottleneck, str]]:
    """Each bottleneck that shows, with its evidence. A cause comes before the ones that it would also make appear."""
    read = [sample for sample in samples if sample.engine.get("queue_size") is not None]
    queued = [sample for sample in read if sample.engine["queue_size"]]
    if len(queued) < max(_FEWEST_SAMPLES, _QUEUED_SHARE * len(read)):
        queued = []
    found: list[tuple[Bottleneck, str | None]] = [
        ("client", _client(stage)),
        ("router", _router(samples)),
        ("imbalance", imbalance(stage)),
        ("kv_cache", _kv_cache(stage, samples, queued)),
        # An encoder's batch on a CPU is as slow as its inputs one by one, so a larger one would not help.
        ("server_cpu", None if generates else _server_cpu(samples)),
        ("batch_limit", _batch_limit(samples, queued)),
        ("server_cpu", _server_cpu(samples)),
        ("prefill", _prefill(stage, queued, unqueued=bool(read) and not queued) if generates else None),
    ]
    return ((name, evidence) for name, evidence in found if evidence)


def _engine(samples: Sequence[Sample], key: str) -> list[float]:
    return [value for sample in samples if (value := sample.engine.get(key)) is not None]


def _waiting(queued: Sequence[Sample]) -> str:
    return f"about {median(_engine(queued, 'queue_size')):,.0f} waited"


def _client(stage: Stage) -> str | None:
    client = stage.client
    if client.socket_limit:
        return f"The limit on open files allowed the client only {client.socket_limit} open requests."
    codes, used = {notice.code for notice in stage.warnings}, client.cpu_share or 0
    if client.loop_lag_ms and ("client_lag" in codes or ("client_saturated" in codes and used >= _FULL)):
        return f"The client used {used:.0%} of a core, and ran up to {client.loop_lag_ms.max:,.0f} ms late."
    return None


def _router(samples: Sequence[Sample]) -> str | None:
    used = [percent / 100 for sample in samples if (percent := sample.router.get("cpu_percent")) is not None]
    threads = max((sample.router.get("threads") or 0 for sample in samples), default=0)
    if len(used) >= _FEWEST_SAMPLES and median(used) >= _FULL * threads:
        return f"The router kept {median(used):.1f} of its {threads:.0f} threads busy."
    return None


def _kv_cache(stage: Stage, samples: Sequence[Sample], queued: Sequence[Sample]) -> str | None:
    uses = _engine(samples, "kv_cache_use")
    # A cache that was never seen half full preempted nothing, so such a count is another replica's.
    crowded = max(uses, default=0) >= 0.5
    if crowded and (preempted := growth(samples, most_input_tokens(stage))["preemptions"]):
        times = counted(round(preempted), "time")
        return f"The KV cache was up to {max(uses):.0%} full, and the engine preempted a request {times}."
    # Where the cache holds only a few requests, it is full long before it reads 100%.
    pairs = ((sample.engine.get("kv_cache_use") or 0, sample.engine.get("batch_size") or 100) for sample in queued)
    full = [use for use, running in pairs if use + use / running >= _FULL_KV]
    if queued and 2 * len(full) >= len(queued):
        return f"The KV cache was {median(full):.0%} full, with no room for another request, while {_waiting(queued)}."
    hits, ideal = (stage.cache.hit_share, stage.cache.ideal_share) if stage.cache else (None, None)
    if hits and ideal and ideal - hits >= _LOST_HITS and crowded:
        return f"The prefix cache served {hits:.0%} of the input tokens, where a larger one would serve {ideal:.0%}."
    return None


def _batch_limit(samples: Sequence[Sample], queued: Sequence[Sample]) -> str | None:
    """A batch that stays at one size while requests wait has reached a limit. One that is short of time varies."""
    sizes = _engine(queued, "batch_size")
    if len(sizes) < _FEWEST_SAMPLES or not (top := max(_engine(samples, "batch_size"))):
        return None
    # At a fixed concurrency, a short queue alone keeps the batch nearly level.
    slack = min(0.02 * top, median(_engine(queued, "queue_size")) / 4)
    if sum(size >= top - slack for size in sizes) < _FLAT_SHARE * len(sizes):
        return None
    uses = _engine(queued, "kv_cache_use")
    room = f", and the KV cache was only {max(uses):.0%} full" if uses else ""
    return f"The batch stayed at {top:,.0f} while {_waiting(queued)}{room}."


def _server_cpu(samples: Sequence[Sample]) -> str | None:
    used = [percent / 100 for sample in samples if (percent := sample.server.get("cpu_percent")) is not None]
    if len(used) < _FEWEST_SAMPLES:
        return None
    gpus = [use for sample in samples for gpu in sample.gpus if isinstance(use := gpu.get("use_percent"), int | float)]
    replicas = max(1, *(len(sample.replicas) for sample in samples))
    if gpus and fmean(gpus) < _IDLE_GPU_PERCENT and median(used) >= _FULL * replicas:
        return f"The server kept {median(used):.1f} cores busy, and its GPUs only {fmean(gpus):.0f}% of the time."
    cores = max(sample.host.get("cores") or 0 for sample in samples)
    busy = [percent / 100 for sample in samples if (percent := sample.host.get("cpu_percent")) is not None]
    if busy and median(busy) >= _FULL and median(used) >= 0.7 * cores:
        return f"The server used {median(used):.1f} of this machine's {cores:.0f} cores, and none was idle."
    return None


def _prefill(stage: Stage, queued: Sequence[Sample], *, unqueued: bool) -> str | None:
    """`unqueued` says that the queue was read, and was mostly empty."""
    uses = _engine(queued, "kv_cache_use")
    if uses and _engine(queued, "batch_size"):
        return f"The batch had room and the KV cache was {median(uses):.0%} full, yet {_waiting(queued)} for prefill."
    # A step that only decodes is the usual gap between tokens. What the mean has beyond it is other requests' prefill.
    gaps, crowded = stage.itl_ms, (stage.client.peak_in_flight or 0) > 1
    if gaps and stage.tpot_ms and crowded and gaps.p50 >= 1 and min(gaps.mean, stage.tpot_ms.mean) >= 1.6 * gaps.p50:
        return (
            f"A token usually took {gaps.p50:,.1f} ms but {gaps.mean:,.1f} ms on average, as when replies wait for "
            "other requests' prefill."
        )
    first, whole = stage.ttft_ms, stage.latency_ms
    if first and whole and unqueued and (share := first.mean / (whole.mean or 1)) >= 0.5:
        return f"The first token took {share:.0%} of a request's time, although requests seldom waited in the queue."
    return None
