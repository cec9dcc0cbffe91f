"""Shows a history in a terminal, as a page, as Markdown or as CSV."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from txi_backend.core.display import counted, number, printable, setting
from txi_backend.measuring import wording
from txi_backend.measuring.compare.change_points import FEWEST_RUNS, LEAST_MOVE, STEADY
from txi_backend.measuring.compare.history import History, Point, Trend
from txi_backend.measuring.reports import markdown
from txi_backend.measuring.reports.comparison import metric_label
from txi_backend.measuring.reports.document import write_document
from txi_backend.measuring.reports.exports import csv_text
from txi_backend.measuring.reports.tables import Table, filled, from_columns
from txi_backend.measuring.reports.terminal import print_labelled, print_table, print_verdict
from txi_backend.measuring.wording import Verdict


def print_history(history: History, console: Console) -> None:
    for trend in history.trends:
        print_table(_table(trend), console)
        console.print()
        for verdict in _verdicts(trend):
            print_verdict(verdict, console)
    print_labelled("note", history.notes, "yellow", console)


def history_markdown(history: History) -> str:
    blocks = []
    for trend in history.trends:
        blocks += [f"## {markdown.text(_title(trend))}", *map(markdown.verdict, _verdicts(trend))]
        blocks.append(markdown.table(_table(trend, "Runs")))
    return markdown.joined([*blocks, markdown.bullets("Note: ", history.notes)])


def history_csv(history: History) -> str:
    figures = list(dict.fromkeys(figure for trend in history.trends for figure in trend.figures))
    rows: list[list[Any]] = [["setup", "load", "started_at", "label", "status", *figures, "moved", "changed", "folder"]]
    for trend in history.trends:
        for run in trend.runs:
            values, moved = map(run.figures.get, figures), " ".join(shift.figure for shift in run.moved)
            place = [trend.name, _load(trend), run.started_at, run.label, run.status]
            rows.append([*place, *values, moved, "; ".join(_changes(run)), run.folder])
    return csv_text(rows)


def write_history_page(history: History, out: Path) -> None:
    """The trends in which something moved come first."""
    trends = sorted(history.trends, key=lambda trend: not any(run.moved for run in trend.runs))
    runs = {run.folder: run for trend in trends for run in trend.runs}.values()
    names = list(dict.fromkeys(trend.name for trend in trends))
    subject = names[0] if len(names) == 1 else counted(len(names), "set-up")
    write_document(
        out,
        "history.html",
        script="history.js",
        data={"trends": list(map(_chart_data, trends))},
        title=f"{counted(len(runs), 'run')} of {subject}",
        started=max(run.started_at for run in runs),
        trends=[(_title(trend), list(_verdicts(trend)), _table(trend, "Runs")) for trend in trends],
        notes=history.notes,
    )


def _chart_data(trend: Trend) -> dict[str, Any]:
    charts = [
        {
            "title": metric_label(figure),
            "values": [run.figures.get(figure) for run in trend.runs],
            "moves": [
                {"at": index, "worse": shift.worse}
                for index, run in enumerate(trend.runs)
                for shift in run.moved
                if shift.figure == figure
            ],
        }
        for figure in trend.figures
    ]
    days = [run.started_at[5:10] for run in trend.runs]
    return {"days": days, "names": [printable(_run_name(run)) for run in trend.runs], "charts": charts}


def _load(trend: Trend) -> str:
    return wording.load_phrase(trend.load) if trend.load else "its capacity"


def _title(trend: Trend) -> str:
    return f"{trend.name}, at {_load(trend)}" if trend.figures else trend.name


def _date(run: Point) -> str:
    return run.started_at[:16].replace("T", " ") or "unknown"


def _run_name(run: Point) -> str:
    return f"{run.label} ({_date(run)})" if run.label else f"the run of {_date(run)}"


def _table(trend: Trend, title: str | None = None) -> Table:
    runs = trend.runs
    words = {"Date (UTC)": list(map(_date, runs))} | filled({"Label": [run.label or "-" for run in runs]})
    figures = {
        metric_label(figure).replace(" ", "\n", 1): [number(run.figures.get(figure)) for run in runs]
        for figure in trend.figures
    }
    moved = [("worse" if any(shift.worse for shift in run.moved) else "better") if run.moved else "" for run in runs]
    last = {"Status": [run.status for run in runs], "Moved": moved}
    return from_columns(title or _title(trend), words | figures | last, text_columns=len(words))


def _changes(run: Point) -> list[str]:
    return [f"{found.setting} from {setting(found.a)} to {setting(found.b)}" for found in run.changed]


def _verdicts(trend: Trend) -> Iterator[Verdict]:
    """One for each run at which a figure moved or the set-up changed, and then those about the whole series."""
    valid = [run for run in trend.runs if run.figures]
    for run in trend.runs:
        if run.changed and all(shift.gradual for shift in run.moved):  # The verdict on a step names the changes.
            yield Verdict("warn", f"The set-up changed at {_run_name(run)}", f"{'; '.join(_changes(run))}.")
        if run.moved:
            yield _about_move(run, is_last=run is valid[-1])
    if len(valid) < FEWEST_RUNS:
        detail = f"It takes {FEWEST_RUNS} valid runs to tell a move from noise, and this set-up has {len(valid)}."
        yield Verdict("warn", "Too few runs", detail)
    elif trend.noisy:
        ranges = " ".join(_range_of(figure, valid) for figure in trend.noisy)
        advice = f"A move of {STEADY:.0%} can be neither shown nor ruled out; that takes longer runs, or more of them."
        yield Verdict("warn", "Too noisy to tell", f"{ranges} {advice}")
    elif not any(run.moved for run in valid):
        detail = f"Over {len(valid)} valid runs, no figure shifted by {LEAST_MOVE:.0%} or more beyond its noise."
        yield Verdict("good", "Nothing moved", detail)
    if not (newest := trend.runs[-1]).figures:
        yield Verdict("bad", "The newest run has no figures", f"`txi report {newest.folder}` says why.")


def _range_of(figure: str, runs: list[Point]) -> str:
    values = [run.figures[figure] for run in runs if figure in run.figures]
    ends = f"the newest run is {values[-1] / values[0] - 1:+.0%} against the first"
    return f"{metric_label(figure)} lies between {number(min(values))} and {number(max(values))}, and {ends}."


def _about_move(run: Point, *, is_last: bool) -> Verdict:
    moves = [
        f"{metric_label(shift.figure)} went from {number(shift.before)} to {number(shift.after)} "
        f"({shift.after / shift.before - 1:+.0%}){', gradually' * shift.gradual}."
        for shift in run.moved
    ]
    worse, changes = any(shift.worse for shift in run.moved), _changes(run)
    headline = "Worse" if worse else "Better"
    if all(shift.gradual for shift in run.moved):
        return Verdict("bad" if worse else "good", f"{headline} over the whole series", " ".join(moves))
    cause = f"The set-up changed then: {'; '.join(changes)}."
    moves.append(cause if changes else "Nothing that txi records changed in the set-up then.")
    moves += ["Only this one run shows it so far."] * is_last
    return Verdict("bad" if worse else "good", f"{headline} from {_run_name(run)}", " ".join(moves))
