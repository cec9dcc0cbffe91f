"""Puts the runs of each set-up in order of time, and marks those at which a figure moved."""

from collections.abc import Iterator, Sequence
from math import nan
from pathlib import Path

import numpy as np
from msgspec import Struct

from txi_backend.config.slo import parse_objective
from txi_backend.core.metrics import METRICS
from txi_backend.core.own_files import is_tune
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.compare.change_points import RISK, find_moves, independent_count, is_steady
from txi_backend.measuring.compare.changes import Difference, differences
from txi_backend.measuring.compare.ranking import rank
from txi_backend.measuring.compare.sides import config_side, side_of
from txi_backend.measuring.store.folder import load_report, report_files
from txi_backend.measuring.store.naming import lasting_names
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, Stage, Stats, grouped
from txi_backend.measuring.store.tune_result import TUNE

CAPACITY = "capacity"


class Shift(Struct):
    """A figure's move from one level to another. A gradual one is listed at the last run."""

    figure: str
    before: float
    after: float
    worse: bool
    gradual: bool


class Point(Struct):
    """One run. `figures` is empty if it is not valid."""

    folder: str
    started_at: str
    label: str | None
    status: str
    figures: dict[str, float]
    changed: list[Difference] = []
    """What differs in the set-up from the last run before it that measured anything."""
    moved: list[Shift] = []


class Trend(Struct):
    """The runs of one model and variant at one load. The load is None for searches, each taken at its capacity."""

    name: str
    load: StageLoad | None
    figures: list[str]
    runs: list[Point]
    noisy: list[str] = []
    """The figures in which no move was found, but which vary too much to rule one out."""


class History(Struct):
    trends: list[Trend]
    notes: list[str]


def read_history(paths: Sequence[Path]) -> History:
    """The history of all the runs in these folders. Each is a run, or holds runs or matrices."""
    notes: list[str] = []
    runs = sorted(_reports(paths, notes), key=lambda run: run[1].started_at or "")
    if not runs:
        raise InputError(" ".join(["no run was found; give a folder of runs, such as txi-runs.", *notes]))
    variants: dict[Path, str] = {}
    for siblings in grouped((folder.parent, (folder, report)) for folder, report in runs).values():
        names = lasting_names([report.variant for _, report in siblings])
        variants |= {folder: name for (folder, _), name in zip(siblings, names, strict=True)}
    setups = grouped((_name(report, variants[folder]), (folder, report)) for folder, report in runs)
    trends = [trend for name, own in setups.items() for trend in _trends(name, own)]
    columns = [
        [np.array([run.figures.get(figure) or nan for run in trend.runs]) for figure in trend.figures]
        for trend in trends
    ]
    tests = sum(independent_count([values for values in own if not np.isnan(values).all()]) for own in columns)
    for trend, own in zip(trends, columns, strict=True):
        for figure, values in zip(trend.figures, own, strict=True):
            # A capacity is a whole number, so a small one moves in large steps by chance.
            coarse = 0.3 / np.nanmedian(values) if figure == CAPACITY and np.nanmax(values) % 1 == 0 else 0
            moves = find_moves(values, RISK / tests, max(0.002, float(coarse)))
            trend.noisy += [] if moves or is_steady(values) else [figure]
            for move in moves:
                worse = (move.after > move.before) == (figure != CAPACITY and not figure.startswith("throughput"))
                trend.runs[move.at].moved.append(Shift(figure, move.before, move.after, worse, move.gradual))
    return History(trends, notes)


def _reports(paths: Sequence[Path], notes: list[str]) -> Iterator[tuple[Path, Report]]:
    """One damaged report must not hide the others, so it only gets a note."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = report_files(path)
        notes += [] if found else [f"{path} holds no run."]
        files |= {file.resolve(): file for file in found}
    tunes = {above for above in {file.parent.parent for file in files.values()} if is_tune(above / TUNE)}
    notes += [f"{tune} is a tune, whose trials are left out." for tune in sorted(tunes)]
    for file in files.values():
        try:
            yield from [] if file.parent.parent in tunes else [(file.parent, load_report(file))]
        except InputError as error:
            notes.append(f"Left out: {error}.")


def _name(report: Report, variant: str) -> str:
    """By the model that was asked for, since a server that never started has told none."""
    server = report.config.get("server") or {}
    model = server["model"] if isinstance(server.get("model"), str) else wording.model_name(report)
    return f"{model} ({variant})" if report.variant else model


def _trends(name: str, runs: list[tuple[Path, Report]]) -> Iterator[Trend]:
    """One trend per load. A run that measured nothing is shown in each, so that a failed night is not lost."""
    loads = [[None] if wording.searched(report) else list(report.by_load()) for _, report in runs]
    for load in dict.fromkeys([load for own in loads for load in own] or [None]):
        own = [run for run, its in zip(runs, loads, strict=True) if load in its or not (its and run[1].complete)]
        figures = list(dict.fromkeys(figure for _, report in own for figure in _figure_names(report)))
        points: list[Point] = []
        last: Report | None = None
        for folder, report in own:
            stage = _stage(report, load)
            values = {figure: _value(stage, figure, load) for figure in figures} if stage and stage.valid else {}
            status = wording.stage_status(stage) if stage else "no capacity" if report.complete else "failed"
            known = {figure: value for figure, value in values.items() if value}
            changed = _changed(last, report) if last else []
            points.append(Point(str(folder), report.started_at or "", report.label, status, known, changed))
            last = report if report.stages else last
        yield Trend(name, load, [figure for figure in figures if any(figure in p.figures for p in points)], points)


def _changed(last: Report, report: Report) -> list[Difference]:
    if report.stages:
        return differences(side_of(last), side_of(report))
    # Its config lacks the values that txi fills in once a server answers.
    return [found for found in differences(config_side(last), config_side(report)) if found.b is not None]


def _stage(report: Report, load: StageLoad | None) -> Stage | None:
    if load:
        return report.judged().get(load, [None])[-1]
    groups = rank([report]).groups if wording.searched(report) and report.capacity else []
    return groups[0].entries[0].stages[-1] if groups else None


def _figure_names(report: Report) -> Iterator[str]:
    """The throughput, the medians, and each statistic that the SLO limits."""
    if not report.stages:
        return
    yield from (CAPACITY, f"throughput.{wording.pace_unit([report])[0]}")
    streamed = any(stage.ttft_ms for stage in report.stages)
    yield from ("ttft_ms.p50", "tpot_ms.p50") if streamed else ("latency_ms.p50",)
    yield from filter(None, map(_limited, report.config.get("slo") or []))


def _limited(limit: str) -> str | None:
    objective = parse_objective(limit)
    return f"{METRICS[objective.metric].field}.{objective.statistic}" if objective.metric in METRICS else None


def _value(stage: Stage, figure: str, load: StageLoad | None) -> float | None:
    if figure == CAPACITY:
        return None if load else stage.load.rate or stage.load.users or stage.load.concurrency
    if figure.startswith("throughput") or figure.partition(".")[2] in Stats.__struct_fields__:
        return stage.figure(figure)
    return next((check.value for check in stage.slo if _limited(check.objective) == figure), None)
