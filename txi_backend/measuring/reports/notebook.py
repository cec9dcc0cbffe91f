"""A report in a notebook: as a short line, as HTML, and as a pandas frame."""

from pathlib import Path
from typing import Any

import msgspec

from txi_backend.core.display import counted, flatten, printable, setting
from txi_backend.core.metrics import METRICS, PER_REQUEST
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.reports import tables
from txi_backend.measuring.reports.document import render
from txi_backend.measuring.store.folder import RECORDS, read_records
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import Report, slo_verdict


def short_repr(report: Report) -> str:
    parts = [wording.title(report), report.label, counted(len(report.stages), "stage")]
    return printable(f"<Report: {', '.join(filter(None, parts))}. {wording.verdict(report).headline}>")


def html_repr(report: Report) -> str:
    parts = {"warnings": wording.warnings(report), "tables": tables.report_tables(report)}
    return render("notebook.html", title=wording.title(report), verdict=wording.verdict(report), **parts)


def to_frame(report: Report, rows: str, folder: Path | None) -> Any:
    if rows not in ("stages", "requests"):
        raise InputError(f"a frame has a row per 'stages' or per 'requests', and not {rows!r}")
    try:
        import pandas
    except ImportError:
        raise InputError("to_frame needs pandas; run `pip install 'txi-backend[pandas]'`") from None
    run = {"model": wording.model_name(report), "engine": report.server.engine, "label": report.label}
    run |= {"started_at": report.started_at} | {f"variant.{name}": setting(v) for name, v in report.variant.items()}
    loads = [dict(flatten({"load": msgspec.to_builtins(stage.load)})) for stage in report.stages]
    if rows == "stages":
        table = [
            run | {"stage": index, "slo_met": slo_verdict([stage]) if stage.slo else None} | _columns(stage)
            for index, stage in enumerate(report.stages)
        ]
    elif folder and (folder / RECORDS).is_file():
        records = (record for record in read_records(folder / RECORDS) if 0 <= record.stage < len(loads))
        table = [run | loads[record.stage] | _columns(record) | _latencies(record) for record in records]
    else:
        raise InputError("this run's requests are not on disk; run it with `out`, or load it from its whole folder")
    return pandas.DataFrame(table)


def _columns(value: msgspec.Struct) -> dict[str, Any]:
    return dict(flatten(msgspec.to_builtins(value)))


def _latencies(record: Record) -> dict[str, float | None]:
    sent_s = None if record.error else record.sent_s
    return {METRICS[name].field: None if sent_s is None else of(record, sent_s) for name, of in PER_REQUEST.items()}
