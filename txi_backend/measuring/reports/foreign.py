"""Writes stages in the result formats of `vllm bench serve` and optimum-benchmark, for dashboards that read those."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np

from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import TASK_KINDS
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.compare.series import Column, Series, series
from txi_backend.measuring.store.folder import RECORDS, read_records, stage_records
from txi_backend.measuring.store.results import Report, Stage


def _stages(folder: Path, report: Report) -> list[tuple[Stage, Series]]:
    if report.stages and not (folder / RECORDS).is_file():
        raise InputError(f"{folder} has no {RECORDS}, which this layout needs; export markdown, csv or json instead")
    found = {index: series(records) for index, records in stage_records(folder, len(report.stages))}
    return [(stage, found.get(index, series([]))) for index, stage in enumerate(report.stages)]


def _gap_deviation_ms(folder: Path, stage: int) -> float | None:
    measured = (record for record in read_records(folder / RECORDS, stage) if record.measured and not record.error)
    counts = Counter(gap_us for record in measured for gap_us in record.gaps_us)
    return sqrt(np.cov(list(counts), fweights=list(counts.values()), ddof=0)) / 1000 if counts else None


def vllm_results(folder: Path, report: Report) -> Iterator[dict[str, Any]]:
    generates, load = wording.job(report) == "generate", report.config.get("load") or {}
    shapes = {"constant": "inf", "bursty": load.get("burstiness")}
    for index, (stage, requests) in enumerate(_stages(folder, report)):
        pace = stage.throughput
        token_rates = [rate for rate in (pace.input_tokens_per_s, pace.output_tokens_per_s) if rate is not None]
        result = {
            "date": report.started_at and datetime.fromisoformat(report.started_at).strftime("%Y%m%d-%H%M%S"),
            "backend": report.server.engine or "openai",
            "endpoint_type": report.server.engine or "openai",
            "label": wording.run_labels([report])[0] if report.variant else None,
            "model_id": wording.model_name(report),
            "tokenizer_id": (report.config.get("workload") or {}).get("tokenizer") or wording.model_name(report),
            "num_prompts": stage.requests.ok + stage.requests.failed,
            "request_rate": stage.load.rate or "inf",
            "burstiness": shapes.get(load.get("arrival", ""), 1.0),
            "max_concurrency": stage.load.concurrency,
            "duration": stage.duration_s,
            "completed": stage.requests.ok,
            "failed": stage.requests.failed,
            "total_input_tokens": stage.tokens.input,
            "request_throughput": pace.requests_per_s,
            "request_goodput": stage.goodput_per_s,
            "total_token_throughput": sum(token_rates) if token_rates else None,
            "max_concurrent_requests": stage.client.peak_in_flight,
            "txi_valid": stage.valid,
            "txi_method": stage.method,
        }
        names = {"e2el": "latency_ms"}
        if generates:
            result |= {"total_output_tokens": stage.tokens.output, "output_throughput": pace.output_tokens_per_s}
            names = {"ttft": "ttft_ms", "tpot": "tpot_ms", "itl": "itl_ms", **names}
        for theirs, ours in names.items():
            stats = getattr(stage, ours)
            for prefix in ("mean", "median", "p90", "p95", "p99"):
                result[f"{prefix}_{theirs}_ms"] = stats and getattr(stats, "p50" if prefix == "median" else prefix)
            if theirs == "itl":
                result["std_itl_ms"] = _gap_deviation_ms(folder, index)
            else:
                result[f"std_{theirs}_ms"] = stats and float(requests.defined(ours).std())
        yield mask_tree(result)


def optimum_results(folder: Path, report: Report) -> Iterator[dict[str, Any]]:
    startup = report.startup_s
    loading = [seconds for seconds in (startup.start, startup.ready) if seconds is not None]
    first = np.array([] if startup.first_request is None else [startup.first_request])
    for stage, requests in _stages(folder, report):
        latency, pace = requests.defined("latency_ms") / 1000, stage.throughput
        result = {"load_model": _call(np.array([sum(loading)] if loading else []))}
        if wording.job(report) != "generate":
            yield result | {"first_forward": _call(first), "forward": _call(latency, stage, pace.inputs_per_s)}
            continue
        streamed = ~np.isnan(requests["ttft_ms"])
        prefill = requests["ttft_ms"][streamed] / 1000
        decode = requests["latency_ms"][streamed] / 1000 - prefill
        # optimum-benchmark divides a batch's volume by each phase's mean time. Here a batch is the open requests.
        batch = (pace.requests_per_s or 0) * latency.mean() if len(latency) else 0
        decoded = np.nansum(requests["output_tokens"][streamed] - 1)
        yield result | {
            "first_generate": _call(first),
            "generate": _call(latency, stage, pace.requests_per_s),
            "prefill": _call(prefill, stage, batch / prefill.mean() if prefill.any() else None),
            "decode": _call(decode, stage, batch * decoded / decode.sum() if decode.any() else None, "tokens/s"),
        }


def optimum_config(report: Report, stage: Stage) -> dict[str, Any]:
    """The contents of benchmark_config.json, by which a dashboard tells results apart. Batch size is concurrency."""
    server, workload, job = report.config.get("server") or {}, report.workload, wording.job(report)
    backend = {"name": "py-txi", "model": wording.model_name(report), "no_weights": bool(server.get("no_weights"))}
    backend["task"] = server.get("task") or next(task for task, known in TASK_KINDS.items() if known == job)
    backend["device"] = "cuda" if report.server.devices else "cpu" if report.server.runtime else None
    backend |= {name: server.get(name) for name in ("device_ids", "dtype", "quantize", "num_shard")}
    batch = None if stage.load.rate else stage.load.concurrency
    shapes = {"batch_size": batch, "sequence_length": workload.avg_isl and round(workload.avg_isl)}
    tokens = round(workload.avg_osl) if workload.avg_osl and job == "generate" else None
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens} if tokens else {}
    own = {"engine": report.server.engine, "load": wording.load_label(stage.load), "valid": stage.valid}
    own["method"] = stage.method
    config = {
        "name": f"{wording.run_labels([report])[0]} {wording.load_label(stage.load)}",
        "backend": backend | {"image": report.server.image},
        "scenario": {"name": "inference", "input_shapes": shapes, "generate_kwargs": lengths},
        "launcher": {"name": "process"},
        "environment": {
            **{name: report.host.get(name) for name in ("cpu", "machine")},
            "cpu_count": report.host.get("cores"),
            "gpu": [gpu.get("name") for gpu in report.server.devices],
            "gpu_count": len(report.server.devices),
            **{f"txi_{name}": value for name, value in own.items()},
        },
    }
    return dict(mask_tree(config))


def _call(seconds: Column, stage: Stage | None = None, pace: float | None = None, unit: str = "samples/s") -> Any:
    latency = memory = None
    if len(seconds):
        mean, deviation = float(seconds.mean()), float(seconds.std())
        latency = {"unit": "s", "values": seconds.tolist(), "count": len(seconds), "total": float(seconds.sum())}
        latency |= {"mean": mean, **{f"p{p}": float(np.percentile(seconds, p)) for p in (50, 90, 95, 99)}}
        latency |= {"stdev": deviation, "stdev_": 100 * deviation / mean if mean else 0.0}
    if stage and any(peaks := (stage.resources.peak_server_memory_bytes, stage.resources.peak_gpu_memory_bytes)):
        ram, vram = (None if peak is None else peak / 1e6 for peak in peaks)
        memory = {"unit": "MB", "max_ram": ram, "max_global_vram": vram}
        memory |= dict.fromkeys(["max_process_vram", "max_reserved", "max_allocated"])
    throughput = None if pace is None else {"unit": unit, "value": float(pace)}
    return {"memory": memory, "latency": latency, "throughput": throughput, "energy": None, "efficiency": None}
