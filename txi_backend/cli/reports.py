"""`txi report` and `txi compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from txi_backend.cli.options import Json
from txi_backend.cli.output import console, say, show_json

Form = Literal["text", "html", "markdown", "csv", "json", "optimum", "vllm"]
_FILES = {"html": "report.html", "markdown": "report.md", "csv": "report.csv"}


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a matrix's folder.")],
    form: Annotated[Form, typer.Option("--format", help="text and html also rebuild the page.")] = "text",
    out: Annotated[
        Path | None, typer.Option("--out", metavar="PATH", help="A file, or a folder to write into.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rebuild reports from their records, and export them."""
    from txi_backend.measuring.reports import folder as files
    from txi_backend.measuring.reports.exports import export
    from txi_backend.measuring.reports.html import write_page
    from txi_backend.measuring.reports.terminal import print_ranking, print_report

    folders, form = files.find_runs(runs), "json" if as_json and form == "text" else form
    if out and (out.is_dir() or not out.suffix):
        out /= _FILES.get("html" if form == "text" else form, f"report.{form}.json")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    if form != "text" and form != "html":
        text = export(form, folders)
        if out:
            files.write_atomically(out, text.encode())
            say(f"Wrote {out}")
        else:
            print(text, end="" if text.endswith("\n") else "\n")
        return
    if form == "text":
        reports = [files.rebuild(folder) for folder in folders]
        for rebuilt in reports:
            print_report(rebuilt, console())
        if len(reports) > 1:
            print_ranking(reports, console())
    if not out and len(runs) == 1:
        out = (runs[0] if runs[0].is_dir() else runs[0].parent) / files.PAGE
    if out or form == "html":
        write_page(folders, out := out or Path(files.PAGE))
        say(f"Wrote {out}")


def compare(
    a: Annotated[Path, typer.Argument(help="The baseline: a run folder, or another tool's result file.")],
    b: Annotated[Path, typer.Argument(help="The run to judge.")],
    fail_on_regression: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Exit 1 if B is worse by more than this, such as 5%.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge the difference between two runs."""
    from txi_backend.config.base import parse_share
    from txi_backend.measuring.compare import compare as compare_runs
    from txi_backend.measuring.reports.terminal import print_comparison

    threshold = None if fail_on_regression is None else parse_share(fail_on_regression)
    comparison = compare_runs(a, b)
    if as_json:
        show_json(comparison)
    else:
        print_comparison(comparison, console())
    if threshold is not None and (worse := comparison.regressions(threshold)):
        say(f"Regression: B is worse by more than {threshold:.1%} in {len(worse)} of the figures.")
        raise typer.Exit(1)
