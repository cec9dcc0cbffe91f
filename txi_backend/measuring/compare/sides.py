"""One side of a comparison: its set-up, and each stage's figures with their uncertainty."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from txi_backend.errors import InputError
from txi_backend.measuring.compare.intervals import Estimate, of_series, of_throughput
from txi_backend.measuring.records import StageLoad
from txi_backend.measuring.reports import wording
from txi_backend.measuring.reports.folder import REPORT, find_runs, load_report, stage_records
from txi_backend.measuring.reports.series import Series, series
from txi_backend.measuring.reports.tables import figure
from txi_backend.measuring.results import Report, Stage

THROUGHPUTS = [f"throughput.{name}" for name in ("output_tokens_per_s", "inputs_per_s", "requests_per_s")]
STATISTICS = {"mean": None, "p50": 50, "p99": 99}
LATENCIES = [f"{name}.{statistic}" for name in ("ttft_ms", "tpot_ms", "latency_ms") for statistic in STATISTICS]
SUCCESS = "success_rate"


@dataclass(frozen=True)
class Measured:
    """One stage. Figures go by their dotted names in report.json; the load is None where a file does not state it."""

    load: StageLoad | None
    figures: dict[str, Estimate]
    valid: bool = True


@dataclass(frozen=True)
class Side:
    tool: str
    generates: bool
    setup: dict[str, Any]
    stages: list[Measured]
    complete: bool = True
    capacity: StageLoad | None = None
    notes: list[str] = field(default_factory=list)
    lengths: dict[str, float | None] = field(default_factory=dict)
    """The mean `input` and `output` tokens of a request."""
    seed_drawn: bool = False


def with_uncertainty(values: dict[str, float | None], requests: Series | None, load: StageLoad) -> dict[str, Estimate]:
    """The stated figures, each with the variance that the requests behind it show."""
    figures = {name: Estimate(value) for name, value in values.items() if value is not None}
    if requests is None:
        return figures
    ok = ~np.isnan(requests.latency_ms)
    sent = requests.sent_s[ok]
    for name, stated in figures.items():
        group, _, part = name.partition(".")
        if group == "throughput":
            amounts = {"output_tokens_per_s": requests.output_tokens, "inputs_per_s": requests.inputs}
            work = np.nan_to_num(amounts.get(part, requests.succeeded)[ok])
            done = sent + requests.latency_ms[ok] / 1000
            figures[name] = of_throughput(stated.value, sent, done, work, scheduled=bool(load.rate))
        elif len(column := requests.defined("succeeded" if name == SUCCESS else group)):
            figures[name] = replace(of_series(column, STATISTICS.get(part)), value=stated.value)
    return figures


def read_run(path: Path) -> Side:
    # A report.json that was copied or renamed has left its records behind.
    runs = [path] if path.is_file() and path.name != REPORT else find_runs([path])
    if len(runs) > 1:
        raise InputError(f"{path} holds {len(runs)} runs; name one of them, such as {runs[0]}")
    report = load_report(runs[0])
    if not report.stages:
        reason = (report.error or "it was stopped").partition("\n")[0]
        raise InputError(f"{path} measured nothing ({reason}); repeat that run")
    figures = {
        index: with_uncertainty(_stated(report.stages[index]), series(records), report.stages[index].load)
        for index, records in stage_records(runs[0], len(report.stages))
    }
    notes = [] if figures else [f"{path} has no records, so only its repeats can give an interval."]
    if not report.complete:
        notes.append(f"{path} stopped before its end.")
    spoiled = not report.valid and all(stage.valid for stage in report.stages)
    stages = [
        Measured(stage.load, _with_lag(figures.get(index) or _bare(stage), stage), stage.valid and not spoiled)
        for index, stage in enumerate(report.stages)
    ]
    generates = wording.job(report) == "generate"
    lengths = {"input": report.workload.avg_isl, "output": report.workload.avg_osl}
    setup = _setup(report)
    return Side("txi", generates, setup, stages, report.complete, report.capacity, notes, lengths, report.seed_drawn)


def _with_lag(figures: dict[str, Estimate], stage: Stage) -> dict[str, Estimate]:
    """A client that waits for a CPU reads its clock late, by about the lag of its loop."""
    if not (lag := stage.client.loop_lag_ms) or not stage.latency_ms:
        return figures
    whole = stage.latency_ms.mean
    spans = {"throughput": whole, "tpot_ms": whole - (stage.ttft_ms.mean if stage.ttft_ms else 0)}

    def share(name: str) -> float:
        group, _, statistic = name.partition(".")
        span, late_ms = spans.get(group, figures[name].value), float(getattr(lag, statistic, lag.mean))
        return min(1, late_ms / span) if name != SUCCESS and span > 0 else 0

    return {name: replace(estimate, lag=share(name)) for name, estimate in figures.items()}


def _bare(stage: Stage) -> dict[str, Estimate]:
    return with_uncertainty(_stated(stage), None, stage.load)


def _stated(stage: Stage) -> dict[str, float | None]:
    sent = stage.requests.ok + stage.requests.failed
    success = stage.requests.ok / sent if sent else None
    return {**{name: figure(stage, name) for name in THROUGHPUTS + LATENCIES}, SUCCESS: success}


def _setup(report: Report) -> dict[str, Any]:
    saved = report.to_dict()
    setup = dict(wording.flatten({**saved["config"], "host": saved["host"]}))
    # What ran outranks what was asked for: `auto` says nothing, and two runs of one tag may differ in digest.
    setup |= {f"server.{name}": value for name, value in saved["server"].items() if value and name != "url"}
    if report.server.devices:
        setup["server.devices"] = [f"{gpu.get('name')} at {gpu.get('pci_address')}" for gpu in report.server.devices]
    return setup
