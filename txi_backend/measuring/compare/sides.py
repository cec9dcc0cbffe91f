"""One side of a comparison: its set-up, and each stage's figures with their uncertainty."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from txi_backend.config.run import RunConfig
from txi_backend.core.display import flatten
from txi_backend.core.metrics import METRICS, PER_REQUEST
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.compare.intervals import Estimate, Judgement, judge, of_series, of_throughput, pooled
from txi_backend.measuring.compare.series import Column, Series, series
from txi_backend.measuring.store.folder import REPORT, find_runs, load_report, stage_records
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Method, Report, Stage

THROUGHPUTS = [f"throughput.{name}" for name in ("output_tokens_per_s", "inputs_per_s", "requests_per_s")]
STATISTICS = {"mean": None, "p50": 50, "p99": 99}
PER_REQUEST_FIGURES = [f"{METRICS[name].field}.{statistic}" for name in PER_REQUEST for statistic in STATISTICS]
SUCCESS = "success_rate"
RISK = 0.02
"""The chance that any interval of a comparison or a ranking misses. It is divided equally among them."""
_HURT_BY_STALLS = [*THROUGHPUTS, "latency_ms.mean"]
"""A stall moves these by its share of the stage. Mean TTFT would be moved far more by a pause that costs little."""


@dataclass(frozen=True)
class Measured:
    """One stage's figures, keyed by their dotted names in report.json. `load` is None if a file does not state it."""

    load: StageLoad | None
    figures: dict[str, Estimate]
    valid: bool = True
    method: Method = "burst"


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
    valid: bool = True
    searched: bool = False
    error: str = ""
    """Why it is not complete, if it is not."""


def with_uncertainty(
    values: dict[str, float | None], requests: Series | None, load: StageLoad, window: tuple[float, float] | None = None
) -> dict[str, Estimate]:
    """The stated figures, each with the variance that the requests behind it show."""
    figures = {name: Estimate(value) for name, value in values.items() if value is not None}
    if requests is None:
        return figures
    # In a window, throughput includes the work of requests that were not measured themselves.
    working = [requests.unmeasured, requests] if window and requests.unmeasured else [requests]
    for name, stated in figures.items():
        group, _, part = name.partition(".")
        if group == "throughput":
            rows = np.concatenate([_work(each, part) for each in working])
            sent, done, work = rows[np.argsort(rows[:, 0], kind="stable")].T
            figures[name] = of_throughput(stated.value, sent, done, work, bool(load.rate), window)
        elif len(column := requests.defined("succeeded" if name == SUCCESS else group)):
            figures[name] = replace(of_series(column, STATISTICS.get(part)), value=stated.value)
    return figures


def _work(requests: Series, throughput: str) -> Column:
    """A row per successful request: when it was sent, when it ended, and what it adds to that throughput."""
    amount = {"output_tokens_per_s": "output_tokens", "inputs_per_s": "inputs"}.get(throughput, "succeeded")
    sent_s, latency_s = requests["sent_s"], requests["latency_ms"] / 1000
    return np.column_stack([sent_s, sent_s + latency_s, np.nan_to_num(requests[amount])])[~np.isnan(latency_s)]


def with_sizes(figures: dict[str, Estimate], requests: int, duration_s: float | None) -> dict[str, Estimate]:
    """Give each figure its weight among repeats. Stages at one load may differ in length, as a search's do."""
    return {
        name: replace(estimate, size=(duration_s if name in THROUGHPUTS else requests) or 1)
        for name, estimate in figures.items()
    }


def measure(stage: Stage, requests: Series | None) -> Measured:
    """A stage's figures with their uncertainty. Without its requests, only repeats can give an interval."""
    figures = with_uncertainty(_stated(stage), requests, stage.load, stage.client.window_s)
    figures = with_sizes(figures, stage.requests.ok + stage.requests.failed, stage.duration_s)
    return Measured(stage.load, _with_lag(figures, stage), stage.valid, stage.method)


def judge_figure(name: str, a: list[Measured], b: list[Measured], tests: int) -> Judgement:
    """Whether B is better than A in one figure, given each side's stages at one load. It is one of `tests` tests."""
    repeats_a, repeats_b = ([stage.figures[name] for stage in side] for side in (a, b))
    lower, stalls = name in PER_REQUEST_FIGURES, name in _HURT_BY_STALLS
    return judge(repeats_a, repeats_b, RISK / tests, lower_is_better=lower, blame_stalls=stalls)


def _use_pooled_percentiles(repeats: list[Measured], together: Stage) -> None:
    """Scale each percentile of the repeats so that their mean is the percentile of all their requests together."""
    for name in PER_REQUEST_FIGURES:
        estimates = [repeat.figures[name] for repeat in repeats if name in repeat.figures]
        if name.endswith(".mean") or len(estimates) < max(len(repeats), 1):
            continue
        if (value := together.figure(name)) and (mean := pooled(estimates).value):
            for repeat, estimate in zip(repeats, estimates, strict=True):
                repeat.figures[name] = replace(estimate, value=estimate.value * value / mean)


def read_run(path: Path) -> Side:
    # A report.json that was renamed is read without records.
    runs = [path] if path.is_file() and path.name != REPORT else find_runs([path])
    if len(runs) > 1:
        raise InputError(f"{path} holds {len(runs)} runs; name one of them, such as {runs[0]}")
    report = load_report(runs[0])
    recorded = {
        index: measure(report.stages[index], series(records))
        for index, records in stage_records(runs[0], len(report.stages))
    }
    notes = [] if recorded else [f"{path} has no records, so only its repeats can give an interval."]
    if not report.complete:
        notes.append(f"{path} stopped before its end.")
    stages = [recorded.get(index) or measure(stage, None) for index, stage in enumerate(report.stages)]
    for together in report.pooled:
        _use_pooled_percentiles([stage for stage in stages if stage.load == together.load], together)
    if not report.valid and all(stage.valid for stage in stages):
        stages = [replace(stage, valid=False) for stage in stages]
    return replace(side_of(report), stages=stages, notes=notes)


def side_of(report: Report) -> Side:
    """What a report shows without its records."""
    generates, stages = wording.job(report) == "generate", [measure(stage, None) for stage in report.stages]
    lengths = {"input": report.workload.avg_isl, "output": report.workload.avg_osl}
    setup = _setup(report)
    side = Side("txi", generates, setup, stages, report.complete, report.capacity, [], lengths, report.seed_drawn)
    error = (report.error or "it was stopped").partition("\n")[0]
    return replace(side, valid=report.valid, searched=wording.searched(report), error=error)


def config_side(report: Report) -> Side:
    """Only what was asked for, which is all that a run shows whose server never started."""
    asked = {name: value for name, value in flatten(_with_defaults(report.config)) if name != "label"}
    return replace(side_of(report), setup=asked, stages=[])


def _with_lag(figures: dict[str, Estimate], stage: Stage) -> dict[str, Estimate]:
    """Add the share of each figure that may be lag. A client that waits for a CPU reads its clock late."""
    if not (lag := stage.client.loop_lag_ms) or not stage.latency_ms:
        return figures
    whole = stage.latency_ms.mean
    spans = {"throughput": whole, "tpot_ms": whole - (stage.ttft_ms.mean if stage.ttft_ms else 0)}

    def share(name: str) -> float:
        group, _, statistic = name.partition(".")
        span, late_ms = spans.get(group, figures[name].value), float(getattr(lag, statistic, lag.mean))
        is_time = group == "throughput" or group.endswith("_ms")
        return min(1, late_ms / span) if is_time and span > 0 else 0

    return {name: replace(estimate, lag=share(name)) for name, estimate in figures.items()}


def _stated(stage: Stage) -> dict[str, float | None]:
    # Failures count outside the measured window too, so successes must.
    ok = stage.requests.ok + stage.requests.unmeasured
    success = ok / (ok + stage.requests.failed) if ok or stage.requests.failed else None
    return {**{name: stage.figure(name) for name in THROUGHPUTS + PER_REQUEST_FIGURES}, SUCCESS: success}


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in defaults, so that a run saved before a setting existed equals one that leaves it at its default."""
    defaults = RunConfig.model_validate({"server": {"model": "unknown"}}).model_dump(mode="json")
    sections = {
        name: defaults[name] | given
        for name, given in config.items()
        if isinstance(given, dict) and isinstance(defaults.get(name), dict)
    }
    return defaults | config | sections


def _setup(report: Report) -> dict[str, Any]:
    saved = report.to_dict()
    setup = dict(flatten({**_with_defaults(saved["config"]), "host": saved["host"]}))
    # What ran replaces what was asked for, since `auto` says nothing and one image tag may have two digests.
    setup |= {
        f"server.{name}": value
        for name, value in saved["server"].items()
        if value and name not in ("url", "tokens_per_s_bound", "gpus", "on_this_host", "raised_limits")
    }
    for name in ("label", "host.job"):  # These differ in every run.
        setup.pop(name, None)
    setup["load.workers"] = setup.get("load.workers") or max((s.client.workers or 1 for s in report.stages), default=1)
    if report.server.devices:
        setup["server.devices"] = [f"{gpu.get('name')} at {gpu.get('pci_address')}" for gpu in report.server.devices]
    return setup
