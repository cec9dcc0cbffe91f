"""The data behind the charts. Records are binned as they stream by, so neither size nor memory grows with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from txi_backend.config.slo import parse_objective
from txi_backend.measuring.records import Record, Sample
from txi_backend.measuring.reports import tables, wording
from txi_backend.measuring.reports.folder import read_samples
from txi_backend.measuring.reports.series import Series, Values, series, stage_records
from txi_backend.measuring.results import Report, Stage

NAMES = {"ttft": "Time to first token", "tpot": "Time per output token", "itl": "Inter-token gap", "latency": "Latency"}
DISTRIBUTED = ("ttft", "tpot", "latency")
PERCENTILES = [0, 0.5, 1, *range(2, 99, 2), 99, 99.5, 99.9, 100]

_CHUNK = 4096
_STEP = 0.002
"""A latency bin's relative width. The bins reach from a microsecond to a day."""
_BINS = 12600
_GIB = 2**30


@dataclass
class Binned:
    """One stage: a histogram for each latency, and sums for each slice of time."""

    edges: Values
    histograms: dict[str, Values] = field(default_factory=dict)
    sums: dict[str, Values] = field(default_factory=dict)

    def add(self, chunk: Series, pace_field: str) -> None:
        for metric in DISTRIBUTED:
            if len(values := chunk.defined(f"{metric}_ms")):
                bins = np.minimum(np.log(np.maximum(values * 1000, 1)) / _STEP, _BINS - 1).astype(int)
                self.histograms[metric] = self.histograms.get(metric, np.zeros(1)) + np.bincount(bins, minlength=_BINS)
        ok = ~np.isnan(chunk.latency_ms)
        sent, lives = chunk.sent_s[ok], np.maximum(chunk.latency_ms[ok] / 1000, 1e-9)
        # The share of each request's life that falls in each slice.
        shares = np.diff(np.clip((self.edges[:, None] - sent) / lives, 0, 1), axis=0)
        work = {"output_tokens_per_s": chunk.output_tokens, "inputs_per_s": chunk.inputs}.get(pace_field, ok * 1.0)
        found = {"work": shares @ np.nan_to_num(work[ok]), "open_s": shares @ lives}
        found["failed"] = np.histogram(chunk.sent_s[chunk.succeeded == 0], self.edges)[0]
        for metric in ("ttft", "latency"):
            values = getattr(chunk, f"{metric}_ms")
            known = ~np.isnan(values)
            found[metric] = np.histogram(chunk.sent_s[known], self.edges, weights=values[known])[0]
            found[f"{metric}_count"] = np.histogram(chunk.sent_s[known], self.edges)[0]
        self.sums = {name: self.sums.get(name, 0) + values for name, values in found.items()}


def bin_stages(folder: Path, report: Report, slices: int) -> dict[int, Binned]:
    """`slices` is the whole run's allowance."""
    pace_field, binned = wording.pace_unit([report])[0], {}
    for index, records in stage_records(folder, len(report.stages)):
        stage = report.stages[index]
        count = max(4, min(slices // len(report.stages), 120, stage.requests.ok + stage.requests.failed))
        for chunk in map(series, _chunks(records)):
            if index not in binned:
                # A stage's duration runs from its first send, which random arrivals put after its start.
                first = chunk.sent_s[0] if len(chunk.sent_s) else 0
                binned[index] = Binned(first + np.linspace(0, stage.duration_s or 1e-3, count + 1))
            binned[index].add(chunk, pace_field)
    return binned


def _chunks(records: Iterator[Record]) -> Iterator[list[Record]]:
    while chunk := list(islice(records, _CHUNK)):
        yield chunk


def _short(values: Any) -> list[float | None]:
    return [None if value is None or np.isnan(value) else float(f"{value:.5g}") for value in values]


def distributions(stages: Sequence[Binned]) -> dict[str, list[float | None]]:
    """Each latency at `PERCENTILES`, over these stages together."""
    found = {}
    for metric in DISTRIBUTED:
        if histograms := [stage.histograms[metric] for stage in stages if metric in stage.histograms]:
            seen = np.cumsum(np.sum(histograms, axis=0))
            bins = np.searchsorted(seen, np.maximum(np.array(PERCENTILES) / 100 * seen[-1], 1))
            found[metric] = _short(np.exp((bins + 0.5) * _STEP) / 1000)
    return found


def curves(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """Throughput against each latency that an SLO limits, and against p99 of the others. The runs share one job."""
    texts = dict.fromkeys(check.objective for report in reports for stage in report.stages for check in stage.slo)
    limited = [objective for objective in map(parse_objective, texts) if objective.statistic]
    shown: dict[tuple[str, str | None], list[float]] = {}
    for objective in limited:
        shown.setdefault((objective.metric, objective.statistic), []).append(objective.limit)
    shown |= {(metric, "p99"): [] for metric in DISTRIBUTED if all(o.metric != metric for o in limited)}
    if wording.job(reports[0]) != "generate":
        shown.setdefault(("latency", "p50"), [])
    pace_field, unit = wording.pace_unit(reports)
    charts = []
    for (metric, statistic), limits in shown.items():
        lines = [_curve(report, pace_field, metric, statistic) for report in reports]
        if any(lines):
            charts.append({"title": f"{NAMES[metric]}, {statistic} (ms)", "unit": unit, "slo": limits, "lines": lines})
    return charts


def _curve(report: Report, pace_field: str, metric: str, statistic: str | None) -> list[dict[str, Any]]:
    def latency(stage: Stage) -> float | None:
        for check in stage.slo:
            objective = parse_objective(check.objective)
            if (objective.metric, objective.statistic) == (metric, statistic):
                return check.value
        return getattr(getattr(stage, f"{metric}_ms"), statistic or "", None)

    points = []
    for stage in sorted(report.stages, key=lambda s: (s.load.rate or 0, s.load.concurrency or np.inf)):
        x, y = _short([getattr(stage.throughput, pace_field), latency(stage)])
        if x is not None and y is not None:
            points.append(
                {"x": x, "y": y, "load": wording.load_label(stage.load), "status": wording.stage_status(stage)}
            )
    return points


def _over_gpus(key: str, combine: Callable[[list[float]], float], scale: float = 1) -> Callable[[Sample], float | None]:
    def read(sample: Sample) -> float | None:
        values = [value for gpu in sample.gpus if isinstance(value := gpu.get(key), int | float)]
        return combine(values) * scale if values else None

    return read


def _reading(part: str, key: str, scale: float = 1) -> Callable[[Sample], float | None]:
    return lambda sample: None if (value := getattr(sample, part).get(key)) is None else value * scale


_READINGS = {
    ("Requests", "engine queue"): _reading("engine", "queue_size"),
    ("Requests", "engine batch"): _reading("engine", "batch_size"),
    ("Use (%)", "GPU"): _over_gpus("use_percent", fmean),
    ("Use (%)", "KV cache"): _reading("engine", "kv_cache_use", 100),
    ("Use (%)", "host CPU"): _reading("host", "cpu_percent"),
    ("Memory (GiB)", "GPU"): _over_gpus("memory_bytes", sum, 1 / _GIB),
    ("Memory (GiB)", "server"): _reading("server", "memory_bytes", 1 / _GIB),
    ("GPU power (W)", "total"): _over_gpus("power_w", sum),
    ("GPU temperature (°C)", "hottest"): _over_gpus("temperature_c", max),
    ("Server CPU (cores)", "server"): _reading("server", "cpu_percent", 0.01),
}


def timeline(folder: Path, report: Report, binned: dict[int, Binned]) -> dict[str, Any]:
    """The stages end to end, without the pauses between them. Each line is a list of pieces, a piece a stage."""
    samples: dict[int, list[Sample]] = {}
    for sample in read_samples(folder):
        samples.setdefault(sample.stage, []).append(sample)
    pace, labels = wording.pace_unit([report])[1].capitalize(), wording.stage_labels(report)
    order = [pace, "Mean latency (ms)", "Requests", "Failures/s", *(panel for panel, _ in _READINGS)]
    panels: dict[str, dict[str, list[dict[str, Any]]]] = {panel: {} for panel in order}
    bands, start = [], 0.0
    for index, stage in binned.items():
        offsets, sums = stage.edges - stage.edges[0], stage.sums
        width = offsets[1]
        with np.errstate(invalid="ignore", divide="ignore"):
            lines = {
                (pace, "throughput"): sums["work"] / width,
                ("Mean latency (ms)", "whole request"): sums["latency"] / sums["latency_count"],
                ("Mean latency (ms)", "first token"): sums["ttft"] / sums["ttft_count"],
                ("Requests", "open"): sums["open_s"] / width,
            }
            if any(other.requests.failed for other in report.stages):
                lines["Failures/s", "failed"] = sums["failed"] / width
            taken = samples.get(index, [])
            times = np.clip([sample.time_s for sample in taken], stage.edges[0], stage.edges[-1])
            for name, read in _READINGS.items() if taken else ():
                values = np.array([read(sample) for sample in taken], dtype=float)
                known = ~np.isnan(values)
                totals = np.histogram(times[known], stage.edges, weights=values[known])[0]
                lines[name] = totals / np.histogram(times[known], stage.edges)[0]
        middles = start + offsets[:-1] + width / 2
        for (panel, line), values in lines.items():
            if (known := ~np.isnan(values)).any():
                panels[panel].setdefault(line, []).append({"x": _short(middles[known]), "y": _short(values[known])})
        bands.append({"label": labels[index], "from": start, "to": start + float(offsets[-1])})
        start += float(offsets[-1])
    return {"bands": bands, "panels": {panel: lines for panel, lines in panels.items() if lines}}


def startup(reports: Sequence[Report]) -> dict[str, list[float | None]]:
    """Each step's seconds, a value a run."""
    steps = [tables.startup_steps(report) for report in reports]
    names = [name.replace("_", " ") for name in reports[0].startup_s.__struct_fields__]
    return {name: _short(run.get(name) for run in steps) for name in names if any(name in run for run in steps)}
