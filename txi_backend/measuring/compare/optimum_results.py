"""Reads the benchmark_report.json of optimum-benchmark."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from txi_backend.core.display import flatten
from txi_backend.core.text import text_of
from txi_backend.measuring.compare.intervals import Estimate, of_series
from txi_backend.measuring.compare.serving_results import positive
from txi_backend.measuring.compare.sides import (
    STATISTICS,
    Measured,
    Side,
)
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Method

OPTIMUM = "optimum-benchmark"


def optimum_side(path: Path, result: dict[str, Any]) -> Side:
    report, config = result.get("report", result), result.get("config")
    if config is None and (beside := path.with_name("benchmark_config.json")).is_file():
        config = json.loads(text_of(beside.read_bytes(), beside))
    settings = dict(flatten(config or {}))
    generates = "forward" not in report

    def part(call: str, name: str) -> dict[str, Any]:
        return (report.get(call) or {}).get(name) or {}

    figures = {}
    for name, call in ("ttft_ms", "prefill"), ("latency_ms", "generate" if generates else "forward"):
        latency = part(call, "latency")
        values = np.asarray(latency.get("values") or [], dtype=float) * 1000
        values = values[values != 0]  # A call that took no time did not run.
        for statistic, percentile in STATISTICS.items():
            if len(values) and np.isfinite(values).all():
                figures[f"{name}.{statistic}"] = replace(of_series(values, percentile), size=len(values))
            elif seconds := positive(latency.get(statistic)):
                figures[f"{name}.{statistic}"] = Estimate(seconds * 1000)
    name, call = ("output_tokens_per_s", "decode") if generates else ("inputs_per_s", "forward")
    if pace := positive(part(call, "throughput").get("value")):
        figures[f"throughput.{name}"] = Estimate(pace)
    batch = positive(settings.get("scenario.input_shapes.batch_size"))
    setup = {key.replace("backend.", "server.", 1): value for key, value in settings.items() if key != "backend.name"}
    method: Method = "steady" if settings.get("environment.txi_method") == "steady" else "burst"
    valid = bool(figures) and settings.get("environment.txi_valid") is not False
    stage = Measured(StageLoad(int(batch)) if batch else None, figures, valid, method)
    return Side(OPTIMUM, generates, setup, [stage])
