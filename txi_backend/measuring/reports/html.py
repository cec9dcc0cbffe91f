"""Writes the self-contained page of a run, a matrix or a tune."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from txi_backend.config.run import LoadConfig, WorkloadConfig
from txi_backend.config.server import ServerConfig
from txi_backend.config.slo import parse_objective
from txi_backend.core.display import flatten, number, printable, setting, show_bytes
from txi_backend.core.metrics import METRICS
from txi_backend.core.secrets import mask_tree
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import Group, rank
from txi_backend.measuring.reports import charts, tables
from txi_backend.measuring.reports.decision import Decision, decide
from txi_backend.measuring.reports.document import write_document
from txi_backend.measuring.reports.tune_decision import decide_tune, tune_runs
from txi_backend.measuring.sizing import sizing_verdict
from txi_backend.measuring.store.folder import LOG, PAGE, load_report, repeat_command
from txi_backend.measuring.store.naming import described
from txi_backend.measuring.store.results import Report, grouped
from txi_backend.measuring.store.tune_result import TuneResult

_SLICES_PER_PAGE = 6000
_SLICES_PER_RUN = 400
_LOG_BYTES = 16_000


def write_page(folders: Sequence[Path], out: Path, reports: Sequence[Report] = (), *, in_matrix: bool = False) -> None:
    """Write the page of these runs to `out`. If `reports` are given, one per folder, they replace the saved ones.

    A page `in_matrix` shares one copy of plotly's script with the other variants, in the folder above its own.
    """
    if not folders:
        raise InputError("there is no run to show; give a folder that `txi bench` wrote")
    reports = list(reports or map(load_report, folders))
    ranking, labels = rank(reports, folders), wording.run_labels(reports)
    decision = decide(reports, ranking) if len(reports) > 1 else None
    _write(out, folders, reports, labels, ranking.groups, decision, kind="benchmark report", in_matrix=in_matrix)


def write_tune_page(folder: Path, result: TuneResult, out: Path | None = None) -> None:
    """Write the page of the tune in this folder, by default into the folder."""
    runs = tune_runs(folder, result)
    decision, groups = decide_tune(folder, result, runs), [runs.group] if runs.group else []
    _write(out or folder / PAGE, runs.folders, runs.reports, runs.labels, groups, decision, kind="tune")


def _write(
    out: Path,
    folders: Sequence[Path],
    reports: list[Report],
    labels: list[str],
    groups: list[Group],
    decision: Decision | None,
    **context: Any,
) -> None:
    """Without a `decision`, the page is that of a single run."""
    winner = groups[0].entries[0].report if groups else None
    sizing = decision.choices[0].sizing if decision else reports[0].sizing
    data = _chart_data(folders, reports, list(map(printable, labels)), groups, single=not decision)
    write_document(
        out,
        "report.html",
        script="report.js",
        data=data | {"sizing": sizing and charts.fleet_sizes(sizing)},
        sizing=sizing and sizing_verdict(sizing),
        title=decision.title if decision else wording.title(reports[0]),
        started=min((report.started_at for report in reports if report.started_at), default=""),
        decision=decision,
        tiles=[] if decision or not groups else _tiles(groups[0]),
        runs=[_run(*run) for run in zip(folders, reports, labels, strict=True)],
        first=next((index for index, report in enumerate(reports) if report is winner), None),
        **context,
    )


def _chart_data(
    folders: Sequence[Path], reports: list[Report], labels: list[str], groups: list[Group], *, single: bool
) -> dict[str, Any]:
    best = {id(entry.report): entry.load for group in groups for entry in group.entries}
    timelines, spreads, turns = [], [], []
    for index, (folder, report) in enumerate(zip(folders, reports, strict=True)):
        binned = charts.bin_stages(folder, report, min(_SLICES_PER_RUN, _SLICES_PER_PAGE // len(reports)))
        timelines.append(charts.timeline(folder, report, binned))
        loads = [best[id(report)]] if id(report) in best else []
        for load in sorted(report.by_load(), key=wording.load_order) if single else loads:
            line = {"run": index, "load": wording.load_label(load)}
            values = charts.distributions([binned[i] for i in binned if report.stages[i].load == load])
            spreads += [line | {"values": values}] if values else []
            turns += [line | charts.by_turn(stage)] if (stage := tables.turn_stages(report).get(load)) else []
    # A tune ranks each set-up once, and its other launches would only repeat that set-up's line.
    drawn = [i for i, r in enumerate(reports) if any(s.requests.ok for s in r.stages) and (single or id(r) in best)]
    jobs = grouped((wording.job(reports[index]), index) for index in drawn)
    winners = [group.best for group in groups if group.best and group.job == "generate"]
    return {
        "single": single,
        "labels": labels,
        "frontier": None if single else charts.frontier(reports, jobs.get("generate", []), next(iter(winners), None)),
        "curves": [{"runs": runs, "charts": charts.curves([reports[i] for i in runs])} for runs in jobs.values()],
        "metrics": {name: {"title": metric.title, "unit": metric.unit} for name, metric in METRICS.items()},
        "percentiles": charts.PERCENTILES,
        "distributions": spreads,
        "turns": turns,
        "timelines": timelines,
        "startup": charts.startup(reports),
    }


def _tiles(group: Group) -> list[tuple[str, str, str]]:
    """A single run's headline figures, at its best load: value, unit and caption. They include what its SLO limits."""
    entry, stage = group.entries[0], group.entries[0].stages[0]
    tiles = [(number(entry.pace), "", f"{group.unit} at {wording.load_phrase(entry.load)}")]
    limited = [parse_objective(check.objective) for check in stage.slo]
    usual = map(parse_objective, ["ttft.p99<1s", "tpot.p50<1s", "latency.p99<1s"])
    shown = {
        (o.metric, o.statistic): o
        for o in [*limited, *usual]
        if o in limited or all(o.metric != n.metric for n in limited)
    }
    for objective in shown.values():
        if (metric := METRICS.get(objective.metric)) and (value := tables.limited_value(stage, objective)) is not None:
            tiles.append((number(value), metric.unit, f"{metric.title.lower()}, {objective.statistic}"))
    if stage.cache.ideal_share and stage.cache.hit_share is not None:
        caption = f"of the input was cached; the ideal is {tables.share(stage.cache.ideal_share)}"
        tiles.append((tables.share(stage.cache.hit_share), "", caption))
    if stage.speculation:
        tiles.append((number(stage.speculation.accepted_length), "", "tokens accepted per step of speculation"))
    if entry.cost is not None:
        tiles.append((wording.dollars(entry.cost), "", f"per million {wording.priced_tokens(entry.report)}"))
    if (joules := entry.figure("resources.joules_per_token")) is not None:
        tiles.append((number(joules), "J", "energy per token"))
    return tiles


def _run(folder: Path, report: Report, label: str) -> dict[str, Any]:
    saved = mask_tree(report.to_dict())
    gpus = [f"{gpu.get('name')} at {gpu.get('pci_address')}" for gpu in saved["server"].pop("devices")]
    sections = {"Server": {**saved["server"], "GPUs": "\n".join(gpus)}}
    sections["Host"] = {
        key.removesuffix("_bytes"): show_bytes(value) if key.endswith("_bytes") else value
        for key, value in saved["host"].items()
    }
    sections["Config"] = _chosen(saved["config"])
    setup = {
        name: [(key, setting(value)) for key, value in flatten(tree) if value not in (None, "", [])]
        for name, tree in sections.items()
    }
    return {
        "label": label,
        "verdict": wording.verdict(report),
        "settings": described(report.variant),
        "warnings": wording.warnings(report),
        "tables": tables.report_tables(report),
        "footnotes": tables.footnotes(report),
        "setup": {name: rows for name, rows in setup.items() if rows},
        "command": repeat_command(folder),
        "log": _log_tail(folder / LOG),
    }


def _chosen(config: dict[str, Any]) -> dict[str, Any]:
    """The config without the settings that are at their defaults, which would bury the rest."""
    chosen = dict(config)
    for section, kind in ("server", ServerConfig), ("workload", WorkloadConfig), ("load", LoadConfig):
        defaults = {name: str(field.default) for name, field in kind.model_fields.items()}
        chosen[section] = {k: v for k, v in (config.get(section) or {}).items() if str(v) != defaults.get(k)}
    return chosen


def _log_tail(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        cut = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    # A partial first line could hold the end of a secret, which the mask would not recognise.
    return text.partition("\n")[2] if cut else text
