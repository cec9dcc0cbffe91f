"""Reads the result files of `vllm bench serve` and optimum-benchmark."""

import json
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from txi_backend.errors import InputError
from txi_backend.measuring.compare.intervals import Estimate, of_series
from txi_backend.measuring.compare.sides import STATISTICS, SUCCESS, Measured, Side, with_uncertainty
from txi_backend.measuring.records import Record, StageLoad
from txi_backend.measuring.reports import wording
from txi_backend.measuring.reports.series import Series, series

VLLM = "vllm bench serve"
OPTIMUM = "optimum-benchmark"

DEFINITIONS = {
    VLLM: [
        "vLLM's Python client ends TTFT at the first chunk, even one with only a role; txi ends it at the first token.",
        "vLLM's latency (e2el) ends at the last chunk and txi's at the end of the reply. TPOT is the same in both.",
    ],
    OPTIMUM: [
        "optimum-benchmark does not stream: its TTFT here is `prefill`, a separate call for one token, and it has no "
        "TPOT.",
        "optimum-benchmark times a whole batch of parallel requests, with the same input each time, which a prefix "
        "cache speeds up; txi times each request.",
        "optimum-benchmark's throughput is the volume asked for over the mean latency, less prefill for tokens; txi "
        "and vLLM divide what the server produced by the stage's duration.",
    ],
}
"""Said when a tool's file is compared with another tool's."""

_KINDS = "a txi run, a result of `vllm bench serve --save-result`, or optimum-benchmark's benchmark_report.json"
_OPTIMUM_CALLS = ("generate", "prefill", "decode", "forward")


def read_peer(path: Path) -> Side:
    try:
        text = path.read_text(encoding="utf-8-sig")
        results = _objects(text)
        if results and all("completed" in result and "request_throughput" in result for result in results):
            return _vllm(path, results)
        if results and any(call in results[0].get("report", results[0]) for call in _OPTIMUM_CALLS):
            if len(results) > 1:
                raise InputError(f"{path} holds {len(results)} results without their loads; keep one line of it")
            return _optimum(path, results[0])
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; give {_KINDS}") from None
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise InputError(f"{path} is damaged or of another kind ({error}); give {_KINDS}") from None
    raise InputError(f"{path} is not a result that txi knows; give {_KINDS}")


def _objects(text: str) -> list[dict[str, Any]]:
    """One JSON object, or several in a row."""
    found, rest = [], text.strip()
    while rest:
        value, end = json.JSONDecoder().raw_decode(rest)
        found.append(value)
        rest = rest[end:].lstrip()
    return found


def _number(value: Any) -> float | None:
    """These tools write 0 for what they could not measure, and "inf" for no rate."""
    return float(value) if value is not None and isfinite(float(value)) and float(value) > 0 else None


def _vllm(path: Path, results: list[dict[str, Any]]) -> Side:
    if len({str((result.get("model_id"), result.get("backend"))) for result in results}) > 1:
        raise InputError(f"{path} mixes results of several models or backends; keep the lines of one")
    stages = []
    for result in results:
        ok = int(result["completed"])
        sent = ok + int(result["failed"]) if "failed" in result else int(result.get("num_prompts") or ok)
        values = {
            "throughput.output_tokens_per_s": _number(result.get("output_throughput")),
            "throughput.inputs_per_s": _number(result.get("input_sequence_throughput")),
            "throughput.requests_per_s": _number(result["request_throughput"]),
            SUCCESS: ok / sent if sent else None,
        }
        for ours, theirs in ("ttft", "ttft"), ("tpot", "tpot"), ("latency", "e2el"):
            for statistic in STATISTICS:
                name = "median" if statistic == "p50" else statistic
                values[f"{ours}_ms.{statistic}"] = _number(result.get(f"{name}_{theirs}_ms"))
        cap = _number(result.get("max_concurrency"))
        load = StageLoad(int(cap) if cap else None, _number(result.get("request_rate")))
        figures = with_uncertainty(values, _vllm_requests(result), load)
        if "start_times" not in result:
            figures |= {name: Estimate(e.value) for name, e in figures.items() if name.startswith("throughput")}
        stages.append(Measured(load, figures, valid=ok > 0))
    first = results[0]
    setup = {"server.model": first.get("model_id"), "load.requests": first.get("num_prompts")}
    advice = f"{path} lacks times per request, which intervals need: add --save-detailed, or append repeats."
    generates, repeated = "output_throughput" in first, len({stage.load for stage in stages}) < len(stages)
    notes = [] if repeated or first.get("ttfts" if generates else "latencies") else [advice]
    totals = {name: _number(first.get(f"total_{name}_tokens")) for name in ("input", "output")}
    lengths = {name: total and total / max(1, int(first["completed"])) for name, total in totals.items()}
    return Side(VLLM, generates, setup, stages, notes=notes, lengths=lengths)


def _vllm_requests(result: dict[str, Any]) -> Series | None:
    if not all(result.get(key) for key in ("ttfts", "itls", "output_lens")):
        # The Rust client keeps these two in every file. Under a cap alone, a request's wait is its start.
        if result.get("failed") or not result.get("latencies"):
            return None
        waits = None if _number(result.get("request_rate")) else result.get("queue_times")
        timed = zip(waits or range(len(result["latencies"])), result["latencies"], strict=True)
        return series(Record(0, 0, sent, sent, None, None, sent + s, None, None, None, None) for sent, s in timed)
    count = len(result["ttfts"])
    starts, errors = result.get("start_times") or range(count), result.get("errors") or [""] * count
    records = []
    for sent, ttft, gaps, tokens, error in zip(
        starts, result["ttfts"], result["itls"], result["output_lens"], errors, strict=True
    ):
        first, last = sent + ttft, sent + ttft + sum(gaps)
        records.append(Record(0, 0, sent, sent, first, last, last, None, tokens, None, "failed" if error else None))
    return series(records)


def _optimum(path: Path, result: dict[str, Any]) -> Side:
    report, config = result.get("report", result), result.get("config")
    if config is None and (beside := path.with_name("benchmark_config.json")).is_file():
        config = json.loads(beside.read_text(encoding="utf-8-sig"))
    settings = dict(wording.flatten(config or {}))
    generates = "forward" not in report

    def part(call: str, name: str) -> dict[str, Any]:
        return (report.get(call) or {}).get(name) or {}

    figures = {}
    for name, call in ("ttft_ms", "prefill"), ("latency_ms", "generate" if generates else "forward"):
        latency = part(call, "latency")
        values = np.asarray(latency.get("values") or [], dtype=float) * 1000
        for statistic, percentile in STATISTICS.items():
            if len(values) and np.isfinite(values).all():
                figures[f"{name}.{statistic}"] = of_series(values, percentile)
            elif seconds := _number(latency.get(statistic)):
                figures[f"{name}.{statistic}"] = Estimate(seconds * 1000)
    name, call = ("output_tokens_per_s", "decode") if generates else ("inputs_per_s", "forward")
    if pace := _number(part(call, "throughput").get("value")):
        figures[f"throughput.{name}"] = Estimate(pace)
    batch = _number(settings.get("scenario.input_shapes.batch_size"))
    setup = {key.replace("backend.", "server.", 1): value for key, value in settings.items() if key != "backend.name"}
    return Side(OPTIMUM, generates, setup, [Measured(StageLoad(int(batch)) if batch else None, figures)])
