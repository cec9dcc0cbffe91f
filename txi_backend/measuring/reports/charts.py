"""Computes the data for the page's charts, as values that can be encoded as JSON.

Records are binned as they are read, so that neither the page's size nor memory use grows with them. NumPy is not used,
because importing it would take longer than writing the page of a short run.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from math import ceil, exp, floor, inf, log
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from txi_backend.config.slo import Objective, parse_objective
from txi_backend.core.metrics import METRICS, PER_REQUEST
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import RankedRun
from txi_backend.measuring.reports import tables
from txi_backend.measuring.sizing import with_replicas
from txi_backend.measuring.store.folder import read_samples, stage_records
from txi_backend.measuring.store.records import Record, Sample
from txi_backend.measuring.store.results import Report, Sizing, Stage, Startup, grouped

_TIMELINE_METRICS = {"latency": "whole request", "ttft": "first token"}
"""The metrics whose means the timeline draws, with the names of their lines."""

_STEP = 0.002
"""The relative width of a histogram's bins."""
_OPENING_RECORDS = 4096
_MOST_DRAWN, _FEWEST_DRAWN = 100_000, 1000
_MOST_FLEET_SIZES = 200
_GIB = 2**30
PERCENTILES = [0, 0.5, 1, *range(2, 99, 2), 99, 99.5, 99.9, 100]

Figure = Callable[[Stage], float | None]


class Means:
    """A mean for each slice of time."""

    def __init__(self, slices: int) -> None:
        self._totals, self._counts = [0.0] * slices, [0] * slices

    def add(self, at: float, value: float) -> None:
        self._totals[int(at)] += value
        self._counts[int(at)] += 1

    def values(self) -> list[float | None]:
        return [total / count if count else None for total, count in zip(self._totals, self._counts, strict=True)]


class TimeAverage:
    """A quantity such as the number of open requests, averaged over each slice of time. Only its changes are stored."""

    def __init__(self, slices: int) -> None:
        self._changes = [0.0] * (slices + 1)

    def add(self, start: float, end: float, height: float) -> None:
        for at, change in (start, height), (end, -height):
            self._changes[int(at)] += change * (1 - at % 1)
            self._changes[int(at) + 1] += change * (at % 1)

    def values(self) -> list[float | None]:
        return [max(round(level, 6), 0.0) for level in accumulate(self._changes[:-1])]


class Binned:
    """One stage, binned. `pace` is the field of `Throughput` to draw. A request's work is spread over its duration.

    Each request that succeeded stands for `weight` of them.
    """

    def __init__(self, records: Iterator[Record], stage: Stage, slices: int, pace: str, weight: int = 1) -> None:
        self._weight = weight
        # A stage's duration runs from its first measured send, which is later than its start.
        opening, duration_s = list(islice(records, _OPENING_RECORDS)), stage.duration_s
        sends = (record.sent_s for record in opening if record.sent_s is not None)
        self._start_s = stage.client.window_s[0] if stage.client.window_s else min(sends, default=0.0)
        self.slices, self.width_s, self._pace = slices, (duration_s or 1e-3) / slices, pace
        self.work, self.open, self.failures = TimeAverage(slices), TimeAverage(slices), [0] * slices
        self.means = {name: Means(slices) for name in _TIMELINE_METRICS}
        self.histograms: dict[str, Counter[int]] = {name: Counter() for name in PER_REQUEST}
        for record in chain(opening, records):
            self._add(record)
        for name, histogram in self.histograms.items():
            if weight > 1 and (longest := stage.figure(f"{METRICS[name].field}.max")):  # A sample may lack it.
                histogram[_bin(longest)] += 1

    def position(self, time_s: float) -> float:
        """The position of a moment in slices, clamped to the stage."""
        return min(max((time_s - self._start_s) / self.width_s, 0.0), self.slices - 1e-9)

    def covers(self, time_s: float) -> bool:
        return 0 <= time_s - self._start_s <= self.slices * self.width_s

    def _add(self, record: Record) -> None:
        sent_s = record.due_s if record.sent_s is None else record.sent_s
        start, end = self.position(sent_s), self.position(record.done_s)
        if record.sent_s is not None:
            self.open.add(start, end, 1 if record.error else self._weight)
        if record.error:
            self.failures[int(end)] += record.error != "cancelled"
            return
        work = {"output_tokens_per_s": record.output_tokens, "inputs_per_s": record.inputs}.get(self._pace, 1)
        if work and end > start:
            self.work.add(start, end, self._weight * work / (record.done_s - sent_s))
        if not record.measured:
            return
        for name, value_of in PER_REQUEST.items():
            if (value := value_of(record, sent_s)) is not None:
                self.histograms[name][_bin(value)] += 1
                if name in self.means:
                    self.means[name].add(start, value)


def _bin(value: float) -> int:
    return floor(log(max(value, 1e-3)) / _STEP)


def bin_stages(folder: Path, report: Report, slices: int) -> dict[int, Binned]:
    """Bin each stage's records. `slices` is the number of time slices for the whole run."""
    pace_field, binned = wording.pace_unit([report])[0], {}
    # One step for the whole file. A search's short stages must keep enough of their own.
    sizes = [stage.requests.ended for stage in report.stages]
    one_in = max(min(sum(sizes) // _MOST_DRAWN, min(sizes, default=0) // _FEWEST_DRAWN), 1)
    for index, records in stage_records(folder, len(report.stages), one_in):
        stage = report.stages[index]
        count = max(4, min(slices // len(report.stages), 120, stage.requests.ok + stage.requests.failed))
        binned[index] = Binned(records, stage, count, pace_field, one_in)
    return binned


def _short(values: Iterable[float | None]) -> list[float | None]:
    return [None if value is None else float(f"{value:.5g}") for value in values]


def distributions(stages: Sequence[Binned]) -> dict[str, list[float | None]]:
    """Each metric at `PERCENTILES`, over these stages together. A metric that no request has is left out."""
    found = {}
    for name in PER_REQUEST:
        counts: Counter[int] = sum((stage.histograms[name] for stage in stages), Counter())
        if bins := sorted(counts):
            seen = list(accumulate(counts[number] for number in bins))
            found[name] = _short(exp((bins[bisect_left(seen, p / 100 * seen[-1])] + 0.5) * _STEP) for p in PERCENTILES)
    return found


def curves(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """Charts of throughput against each statistic in an SLO, and p99 of other metrics. The runs must share one job."""
    texts = dict.fromkeys(check.objective for report in reports for stage in report.stages for check in stage.slo)
    limited = [objective for objective in map(parse_objective, texts) if objective.statistic]
    shown = grouped(((objective.metric, objective.statistic), objective.limit) for objective in limited)
    shown |= {(metric, "p99"): [] for metric in PER_REQUEST if all(o.metric != metric for o in limited)}
    if wording.job(reports[0]) != "generate":
        shown.setdefault(("latency", "p50"), [])
    pace_field, unit = wording.pace_unit(reports)
    charts = []
    for (metric, statistic), limits in shown.items():
        latency = partial(tables.limited_value, objective=Objective("", metric, statistic, inf, False))
        lines = [_curve(report, attrgetter(f"throughput.{pace_field}"), latency) for report in reports]
        if any(lines):
            title, y_unit = f"{METRICS[metric].title}, {statistic}", METRICS[metric].unit
            charts.append(
                {"title": f"{title} ({y_unit})", "unit": unit, "y_unit": y_unit, "slo": limits, "lines": lines}
            )
    return charts


def _curve(report: Report, x_of: Figure, y_of: Figure) -> list[dict[str, Any]]:
    """A run's points from the lightest load to the heaviest. The repeats of a load are one point."""
    points, judged = [], report.judged()
    for load in sorted(judged, key=wording.load_order):
        for stage in judged[load]:
            x, y = _short([x_of(stage), y_of(stage)])
            if x is not None and y is not None:
                points.append({"x": x, "y": y, "load": wording.load_label(load), "status": wording.stage_status(stage)})
    return points


def frontier(reports: Sequence[Report], runs: list[int], winner: RankedRun | None) -> dict[str, Any] | None:
    """Output tokens/s per GPU against tokens/s per user, for these runs, and the valid points that no other beats.

    A user's speed is 1,000 over the median TPOT in ms. If some run's GPUs are unknown, throughput is per server.
    """
    per_gpu = all(wording.gpu_count(reports[run]) for run in runs)

    def line(report: Report) -> list[dict[str, Any]]:
        gpus = wording.gpu_count(report) if per_gpu else 1
        return _curve(
            report,
            lambda stage: 1000 / stage.tpot_ms.p50 if stage.tpot_ms and stage.tpot_ms.p50 else None,
            lambda stage: (pace := stage.throughput.output_tokens_per_s) and pace / gpus,
        )

    lines, chosen = {run: line(reports[run]) for run in runs}, None
    best: list[dict[str, float]] = []
    valid = [(point["x"], point["y"]) for points in lines.values() for point in points if point["status"] != "invalid"]
    if not valid:
        return None
    for x, y in sorted(valid, reverse=True):
        if not best or y > best[-1]["y"]:
            best.append({"x": x, "y": y})
    for run, points in lines.items():
        if winner and reports[run] is winner.report:
            chosen = next((point for point in points if point["load"] == wording.load_label(winner.load)), None)
    unit = f"output tokens/s per {'GPU' if per_gpu else 'server'}"
    return {"runs": runs, "lines": list(lines.values()), "best": best[::-1], "chosen": chosen, "unit": unit}


def fleet_sizes(sizing: Sizing) -> dict[str, Any]:
    """The GPUs, or else the replicas, and the cost that each amount of traffic needs, up to twice the target's."""
    most = 2 * sizing.replicas + 1
    fleets = [with_replicas(sizing, count) for count in range(1, most + 1, ceil(most / _MOST_FLEET_SIZES))]
    return {
        "unit": sizing.unit,
        "counted": "GPUs" if sizing.gpus else "Replicas",
        "traffic": [fleet.replicas * sizing.capacity_per_replica for fleet in fleets],
        "counts": [fleet.gpus or fleet.replicas for fleet in fleets],
        "costs": None if sizing.cost_per_hour is None else [fleet.cost_per_hour for fleet in fleets],
        "target": {"traffic": sizing.target, "counts": sizing.gpus or sizing.replicas, "costs": sizing.cost_per_hour},
    }


def by_turn(stage: Stage) -> dict[str, Any]:
    """A stage's median TTFT, and the percentage of its input that was cached and could have been, for each turn."""
    turns = stage.turns
    return {
        "turns": [turn.turn for turn in turns],
        "ttft": _short(turn.ttft_ms.p50 if turn.ttft_ms else None for turn in turns),
        "cached": _short(turn.cached_share and 100 * turn.cached_share for turn in turns),
        "ideal": _short(turn.ideal_share and 100 * turn.ideal_share for turn in turns),
    }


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
    """The stages end to end, without the pauses between them. Each line is a list with one piece per stage."""
    samples = read_samples(folder)
    pace, labels = wording.pace_unit([report])[1].capitalize(), wording.stage_labels(report)
    order = [pace, "Mean latency (ms)", "Requests", "Failures/s", *(panel for panel, _ in _READINGS)]
    panels: dict[str, dict[str, list[dict[str, Any]]]] = {panel: {} for panel in order}
    bands, start = [], 0.0
    for index, stage in binned.items():
        lines = {
            (pace, "throughput"): stage.work.values(),
            **{("Mean latency (ms)", line): stage.means[name].values() for name, line in _TIMELINE_METRICS.items()},
            ("Requests", "open"): stage.open.values(),
        }
        if any(other.requests.failed for other in report.stages):
            lines["Failures/s", "failed"] = [count / stage.width_s for count in stage.failures]
        taken = [sample for sample in samples if sample.stage == index]
        steady = report.stages[index].requests.unmeasured
        for name, read in _READINGS.items():
            means = Means(stage.slices)
            for sample in taken:
                if (value := read(sample)) is not None and (stage.covers(sample.time_s) or not steady):
                    means.add(stage.position(sample.time_s), value)
            lines[name] = means.values()
        for (panel, line), values in lines.items():
            if points := {start + (n + 0.5) * stage.width_s: y for n, y in enumerate(values) if y is not None}:
                panels[panel].setdefault(line, []).append({"x": _short(points), "y": _short(points.values())})
        bands.append({"label": labels[index], "from": start, "to": (start := start + stage.slices * stage.width_s)})
    return {"bands": bands, "panels": {panel: lines for panel, lines in panels.items() if lines}}


def startup(reports: Sequence[Report]) -> dict[str, list[float | None]]:
    """The seconds of each start-up step, with one value per run."""
    steps = [tables.startup_steps(report) for report in reports]
    names = [name.replace("_", " ") for name in Startup.__struct_fields__]
    return {name: _short(run.get(name) for run in steps) for name in names if any(name in run for run in steps)}
