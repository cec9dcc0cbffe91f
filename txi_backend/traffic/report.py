"""Shows imported traffic in a terminal and on a page."""

from datetime import UTC, datetime
from pathlib import Path

import msgspec
from rich.console import Console
from rich.text import Text

from txi_backend.core.display import DASH, amount, counted, number, printable
from txi_backend.measuring.reports.document import write_document
from txi_backend.measuring.reports.tables import Table, share
from txi_backend.measuring.reports.terminal import print_labelled, print_table
from txi_backend.traffic.description import Distribution, Traffic
from txi_backend.traffic.window import show_duration, show_time


def print_traffic(traffic: Traffic, console: Console) -> None:
    console.print(Text(printable(_title(traffic)), "bold"))
    for line in _summary(traffic):
        console.print(Text(printable(line)))
    console.print()
    for value, unit, caption in _figures(traffic):
        console.print(Text.assemble((f"{value:>8}", "bold"), f" {unit} {caption}".replace("  ", " ")))
    print_table(_table(traffic), console)
    console.print()
    print_labelled("note", traffic.notes, "yellow", console)


def write_page(out: Path, traffic: Traffic) -> None:
    write_document(
        out,
        "traffic.html",
        script="traffic.js",
        data=msgspec.to_builtins(traffic),
        title=_title(traffic),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        summary=_summary(traffic),
        tiles=_figures(traffic),
        table=_table(traffic),
        notes=traffic.notes,
    )


def _title(traffic: Traffic) -> str:
    return f"Traffic to {traffic.model}" if traffic.model else "Traffic"


def _is_all(traffic: Traffic) -> bool:
    return traffic.window.duration_s == traffic.duration_s


def _summary(traffic: Traffic) -> list[str]:
    window, start_s = traffic.window, traffic.started_at or 0
    span = f" in {show_duration(traffic.duration_s)}" if traffic.duration_s else ""
    since = f" from {show_time(start_s)}" if start_s else ""
    lines = [f"{counted(traffic.requests, 'request')}{span}{since}. Source: {traffic.source}."]
    if reasons := [f"{count:,} {reason}" for reason, count in traffic.left_out_by_reason.items()]:
        lines.append(f"Left out: {'; '.join(reasons)}.")
    if not _is_all(traffic) and window.duration_s:
        which = "the busiest" if window.rate == traffic.rate.peak else "the"
        lines.append(
            f"The workload is {which} {show_duration(window.duration_s)}, from {show_time(start_s + window.offset_s)}, "
            f"with {counted(window.requests, 'request')}."
        )
    return lines


def _figures(traffic: Traffic) -> list[tuple[str, str, str]]:
    """The headline figures that the source shows: value, unit and caption."""
    rate, window, talks = traffic.rate, traffic.window, traffic.conversations
    figures = [(number(rate.mean), "requests/s", "on average")]
    if not _is_all(traffic):
        figures.append((number(rate.peak), "requests/s", "in the busiest window"))
    if window.rate not in (rate.mean, rate.peak):
        figures.append((number(window.rate), "requests/s", "in the chosen window"))
    figures.append((number(traffic.burstiness), "", "burstiness, where 1 is Poisson and less is burstier"))
    if talks and talks.turns.max > 1:
        figures.append((number(talks.count), "", "conversations" + " begin in the window" * (not _is_all(traffic))))
    if traffic.conversations:
        figures.append((share(traffic.ideal_share), "", "of the input is a prefix that a cache could hold"))
    figures.append((share(traffic.hit_share), "", "of the input was in the server's cache"))
    figures.append((share(traffic.tools_share), "", "of the requests were logged with tools"))
    return [figure for figure in figures if figure[0] != DASH]


def _table(traffic: Traffic) -> Table:
    window, talks = traffic.window, traffic.conversations
    rows: dict[str, Distribution | None] = {}
    if talks or window.input_tokens != traffic.input_tokens:
        rows |= {"Input tokens": traffic.input_tokens, "Output tokens": traffic.output_tokens}
    if not (rows and _is_all(traffic)):
        where = "" if _is_all(traffic) else " in the window"
        rows |= {f"Input tokens{where}": window.input_tokens, f"Output tokens{where}": window.output_tokens}
    if talks and talks.turns.max > 1:
        rows |= {"Turns of a conversation": talks.turns, "Think time, s": talks.think_s}
    cells = [[name, *map(amount, (of.mean, of.p50, of.p95, of.max))] for name, of in rows.items() if of]
    return Table("Requests", ["", "Mean", "p50", "p95", "Most"], cells)
