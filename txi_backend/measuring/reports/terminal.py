"""Draws reports, rankings, tables and verdicts for a terminal. Strings reach rich only as `Text`, never as markup."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from txi_backend.core.display import printable
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import rank
from txi_backend.measuring.reports import tables
from txi_backend.measuring.reports.decision import Decision, decide
from txi_backend.measuring.reports.tune_decision import decide_tune, tune_runs
from txi_backend.measuring.sizing import sizing_verdict
from txi_backend.measuring.store.naming import full_name
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import TuneResult

_TONES = {"good": "green", "warn": "yellow", "bad": "red"}
_LEAST_WORDS_WIDTH = 14
_CELL_STYLES = {
    "met": "green",
    "better": "green",
    "unproven": "yellow",
    "overloaded": "red",
    "missed": "red",
    "invalid": "red",
    "worse": "red",
}


def print_report(report: Report, console: Console) -> None:
    if report.variant:
        console.print(Text("\n" + printable(full_name(report.variant)), "bold"))
    console.print(Text(printable(wording.title(report)), "bold"))
    for table in tables.report_tables(report):
        print_table(table, console)
    console.print()
    for line in tables.footnotes(report):
        console.print(Text(printable(line), "dim"))
    print_labelled("warning", wording.warnings(report), "yellow", console)
    print_verdict(wording.verdict(report), console)
    if report.sizing:
        print_verdict(sizing_verdict(report.sizing), console)


def print_ranking(reports: Sequence[Report], console: Console, folders: Sequence[Path] = ()) -> None:
    _print_decision(decide(reports, rank(reports, folders)), console)


def print_tune(folder: Path, result: TuneResult, console: Console) -> None:
    _print_decision(decide_tune(folder, result, tune_runs(folder, result)), console)


def _print_decision(decision: Decision, console: Console) -> None:
    """A terminal is read from its end, so the choice and its commands come last."""
    console.print(Text("\n" + printable(decision.title), "bold"))
    for table in [*decision.reasons, *filter(None, (choice.ranking for choice in decision.choices))]:
        print_table(table, console)
    console.print()
    print_labelled("note", [doubt.summary for doubt in decision.minor_doubts], "dim", console)
    for choice in decision.choices:
        print_labelled("warning", [doubt.summary for doubt in choice.doubts], "yellow", console)
        console.print()
        print_verdict(choice.verdict, console)
        if choice.remarks:
            console.print(Text(printable(" ".join(choice.remarks)), "dim"))
        if choice.sizing:
            print_verdict(sizing_verdict(choice.sizing), console)
        for purpose, command in choice.commands.items():
            console.print(Text.assemble((f"{purpose}:\n  ", "bold"), printable(command)), soft_wrap=True)


def print_verdict(verdict: wording.Verdict, console: Console) -> None:
    headline = Text(printable(verdict.headline) + ("," if verdict.runs_on else "."), f"bold {_TONES[verdict.tone]}")
    console.print(Text.assemble(headline, " ", printable(verdict.detail)))


def print_labelled(label: str, lines: Iterable[str], style: str, console: Console) -> None:
    for line in lines:
        console.print(Text.assemble((f"{label}: ", style), printable(line)))


def print_table(table: tables.Table, console: Console) -> None:
    """Only words wrap. Where the figures leave them too little room, the table goes on below with its other columns."""
    console.print(Text("\n" + printable(table.title), "bold cyan"))
    cells = [[printable(cell) for cell in column] for column in zip(table.header, *table.rows, strict=True)]
    widths = [max(cell_len(line) for cell in column for line in cell.split("\n")) + 2 for column in cells]
    words = list(range(min(table.text_columns, len(cells))))
    room = console.width + 2 - sum(min(widths[index], _LEAST_WORDS_WIDTH) for index in words)
    parts: list[list[int]] = [[]]
    for index in range(len(words), len(cells)):
        if parts[-1] and sum(widths[each] for each in (*parts[-1], index)) > room:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index in (*words, *part):
            figures = index in part
            drawn.add_column(
                Text(cells[index][0]), justify="right" if figures else "left", overflow="fold", no_wrap=figures
            )
        for row in list(zip(*cells, strict=True))[1:]:
            drawn.add_row(*(Text(row[index], _CELL_STYLES.get(row[index], "")) for index in (*words, *part)))
        console.print(drawn, new_line_start=part is not parts[0])
