"""Exports runs for other programs: as Markdown, CSV or JSON, or in the formats of two other benchmark tools."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.core.display import printable, setting
from txi_backend.core.metrics import METRICS
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import Progress
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import rank
from txi_backend.measuring.rebuild import rebuild
from txi_backend.measuring.reports import markdown, tables
from txi_backend.measuring.reports.decision import decide
from txi_backend.measuring.reports.foreign import optimum_config, optimum_results, vllm_results
from txi_backend.measuring.reports.tune_decision import decide_tune, tune_runs
from txi_backend.measuring.sizing import sizing_verdict
from txi_backend.measuring.store.folder import folder_name, repeat_command
from txi_backend.measuring.store.results import Report, Requests, Resources, Stats, Throughput, Tokens, slo_verdict
from txi_backend.measuring.store.tune_result import load_tune

Runs = Sequence[tuple[Path, Report]]

_NAMES = {"markdown": "report.md", "csv": "report.csv", "json": "reports.jsonl"}
_LAYOUTS = {"optimum": optimum_results, "vllm": vllm_results}
_NOTHING = "no stage was measured, so there is nothing to export; `txi report` shows why"

_GROUPS: dict[str, type[msgspec.Struct]] = {
    "requests": Requests,
    "tokens": Tokens,
    "throughput": Throughput,
    **dict.fromkeys(["ttft_ms", "tpot_ms", "itl_ms", "latency_ms", "send_lag_ms"], Stats),
    **dict.fromkeys(["ttft_from_due_ms", "latency_from_due_ms"], Stats),
    "resources": Resources,
}
_ADDED = ["requests.unmeasured", "method"]
"""The CSV's columns keep their places, for readers that count them. These go last, followed by any other metric."""


def export(format: str, folders: Sequence[Path], progress: Progress = lambda *_: None) -> str:
    """The runs, rebuilt from their records, in one of `FORMATS`. The JSON formats hold one object per line."""
    if format not in FORMATS:
        raise InputError(f"{format!r} is not an export format; choose from {', '.join(FORMATS)}")
    return FORMATS[format]([(folder, rebuild(folder, progress)) for folder in folders])


def export_files(format: str, folders: Sequence[Path], progress: Progress = lambda *_: None) -> dict[str, str]:
    """An export's files, keyed by relative path. The other tools' formats hold one stage per file."""
    if format in _NAMES:
        return {_NAMES[format]: export(format, folders, progress)}
    reports, files = [rebuild(folder, progress) for folder in folders], {}
    if not (stages := sum(len(report.stages) for report in reports)):
        raise InputError(_NOTHING)
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    for run, folder, report in zip(names, folders, reports, strict=True):
        for number, (stage, result) in enumerate(zip(report.stages, _LAYOUTS[format](folder, report), strict=True), 1):
            load = {name: value for name, value in msgspec.structs.asdict(stage.load).items() if value}
            name = (f"{run}-" if len(folders) > 1 else "") + folder_name(f"{number:02}", load)
            if format == "vllm":
                files[f"{name}.json"] = result
            else:
                config, stem = optimum_config(report, stage), f"{name}/benchmark" if stages > 1 else "benchmark"
                files[f"{stem}_report.json"] = result
                files[f"{stem}_config.json"] = config
                files[f"{stem}.json"] = {"config": config, "report": result}
    return {path: _json_lines([content]) for path, content in files.items()}


def _json_lines(objects: Iterable[dict[str, Any]]) -> str:
    lines = [msgspec.json.encode(value).decode() + "\n" for value in objects]
    if not lines:
        raise InputError(_NOTHING)
    return "".join(lines)


def _markdown(runs: Runs) -> str:
    blocks, reports = [], [report for _, report in runs]
    if len(runs) > 1:
        blocks += markdown.decision(decide(reports, rank(reports, [folder for folder, _ in runs])))
    for label, (folder, report) in zip(wording.run_labels(reports), runs, strict=True):
        blocks += [f"### {markdown.text(label)}"] if len(runs) > 1 else []
        blocks.append(
            markdown.text(wording.title(report)) if len(runs) > 1 else f"## {markdown.text(wording.title(report))}"
        )
        blocks += [markdown.verdict(wording.verdict(report)), markdown.bullets("Warning: ", wording.warnings(report))]
        blocks += [markdown.verdict(sizing_verdict(report.sizing))] if report.sizing else []
        blocks += map(markdown.table, tables.report_tables(report))
        blocks += [markdown.bullets("", tables.footnotes(report)), markdown.code(repeat_command(folder))]
    return markdown.joined(blocks)


def tune_markdown(root: Path) -> str:
    result = load_tune(root)
    return markdown.joined(markdown.decision(decide_tune(root, result, tune_runs(root, result))))


def _cell(value: Any) -> Any:
    """A CSV cell. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it even in quotes."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = " ".join(printable(value).split())
    return f"'{text}" if text.startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


def _csv(runs: Runs) -> str:
    reports = [report for _, report in runs]
    varied = list(dict.fromkeys(name for report in reports for name in report.variant))
    figures = ["load.concurrency", "load.rate", "repeat", "duration_s", "goodput_per_s"]
    figures += [f"{group}.{name}" for group, kind in _GROUPS.items() for name in kind.__struct_fields__]
    figures = [name for name in figures if name not in _ADDED] + _ADDED
    fields = [metric.field for metric in METRICS.values()] + [m.due_field for m in METRICS.values() if m.from_start]
    figures += [f"{field}.{name}" for field in fields if field not in _GROUPS for name in Stats.__struct_fields__]
    figures += ["replies.checked", "replies.valid_share"] * any(s.replies for r in reports for s in r.stages)
    header = ["run", "model", "engine", "job", *varied, "error", "stage", "valid", "slo_met", "warnings", *figures]
    # A varied setting may share its name with a figure, as `load.rate` does.
    header[4 : 4 + len(varied)] = [f"variant.{name}" for name in varied]
    rows: list[list[Any]] = [header]
    for label, report in zip(wording.run_labels(reports, short=False), reports, strict=True):
        run: list[Any] = [label, wording.model_name(report), report.server.engine, report.server.job]
        run += [setting(report.variant[name]) if name in report.variant else None for name in varied]
        run.append(report.error)
        for index, stage in enumerate(report.stages):
            met = slo_verdict([stage]) if stage.slo else None
            codes = " ".join(dict.fromkeys(notice.code for notice in report.warnings + stage.warnings))
            rows.append([*run, index, stage.valid, met, codes, *(stage.figure(name) for name in figures)])
        if not report.stages:
            rows.append(run + [None] * (len(header) - len(run)))
    return csv_text(rows)


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
    return out.getvalue()


FORMATS: dict[str, Callable[[Runs], str]] = {
    "markdown": _markdown,
    "csv": _csv,
    "json": lambda runs: _json_lines(mask_tree(report.to_dict()) for _, report in runs),
    "optimum": lambda runs: _json_lines(result for run in runs for result in optimum_results(*run)),
    "vllm": lambda runs: _json_lines(result for run in runs for result in vllm_results(*run)),
}
