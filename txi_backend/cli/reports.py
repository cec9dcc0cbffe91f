"""`txi report`, `txi compare` and `txi history`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from txi_backend.cli.options import Json
from txi_backend.cli.output import console, reporting, say, show_json
from txi_backend.errors import InputError

Form = Literal["text", "html", "markdown", "csv", "json", "optimum", "vllm"]


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a matrix's or a tune's.")],
    form: Annotated[
        Form,
        typer.Option(
            "--format", help="text or html, which also rebuild the page; or markdown, csv, json, vllm or optimum."
        ),
    ] = "text",
    out: Annotated[
        Path | None, typer.Option("--out", metavar="PATH", help="The file to write, or a folder to write into.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rebuild reports from their records, and export them.

    \b
    Examples:
      txi report RUN
      txi report RUN1 RUN2 --format csv --out results.csv
    """
    from txi_backend.cli import saved_runs
    from txi_backend.measuring.reports.exports import export

    form = "json" if as_json and form == "text" else form
    if form in ("text", "html", "markdown", "json") and (tune := saved_runs.tune_folder(runs, out)):
        return _show_tune(tune, form, out)
    folders = saved_runs.run_folders(runs, out)
    if form == "text" or form == "html":
        _show(runs, folders, out, printed=form == "text")
    elif out:
        with reporting() as reporter:
            saved_runs.write_export(form, folders, out, say, reporter.progress)
    else:
        with reporting() as reporter:
            text = export(form, folders, reporter.progress)
        print(text, end="")
    return None


def _show_tune(folder: Path, form: Form, out: Path | None) -> None:
    from txi_backend.cli import saved_runs
    from txi_backend.measuring.reports.html import write_tune_page
    from txi_backend.measuring.reports.terminal import print_tune
    from txi_backend.measuring.store.tune_result import load_tune

    result = load_tune(folder)
    if form == "text":
        print_tune(folder, result, console())
    if form == "text" or form == "html":
        _write_page(partial(write_tune_page, folder, result), [folder], out, printed=form == "text")
    elif out:
        saved_runs.write_tune_export(form, folder, out, say)
    else:
        print(saved_runs.tune_export(form, folder), end="")


def _show(runs: list[Path], folders: list[Path], out: Path | None, *, printed: bool) -> None:
    from txi_backend.measuring.rebuild import rebuild
    from txi_backend.measuring.reports.html import write_page
    from txi_backend.measuring.reports.terminal import print_ranking, print_report

    with reporting() as reporter:
        reports = [rebuild(folder, reporter.progress) for folder in folders]
    if printed:
        for rebuilt in reports:
            print_report(rebuilt, console())
        if len(reports) > 1:
            print_ranking(reports, console(), folders)
    _write_page(lambda page: write_page(folders, page, reports), runs, out, printed=printed)


def _write_page(write: Callable[[Path], None], runs: list[Path], out: Path | None, *, printed: bool) -> None:
    """Once the figures are printed, a page that nobody asked for by name may fail with only a warning."""
    from txi_backend.cli.saved_runs import page_path
    from txi_backend.measuring.store.folder import PAGE

    if not (page := page_path(runs, out) or (None if printed else Path(PAGE))):
        return say("For one page of these runs, add --out FILE.html")
    try:
        write(page)
    except InputError as error:
        if out or not printed:
            raise
        return say(f"warning: {error}, or give --out FILE.html")
    return say(f"Wrote {page}")


def compare(
    a: Annotated[Path, typer.Argument(help="The baseline: a run, a matrix, or another tool's result file.")],
    b: Annotated[Path, typer.Argument(help="The result to compare with the baseline.")],
    fail_on_regression: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE",
            help="Exit 1 if a figure is judged worse and changed by more than this, such as 5%; if B is invalid or "
            "unfinished, or lacks a load or a variant of A; or if nothing can be judged. An inconclusive figure only "
            "gives a warning.",
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Also exit 1 where a regression cannot be ruled out. The default share is 5%."),
    ] = False,
    form: Annotated[
        Literal["text", "markdown", "json"], typer.Option("--format", help="text, markdown or json.")
    ] = "text",
    as_json: Json = False,
) -> None:
    """Compare two runs or two matrices, and tell which differences are more than noise.

    \b
    Examples:
      txi compare BEFORE AFTER
      txi compare BEFORE AFTER --fail-on-regression 5% --strict --format markdown
    """
    from txi_backend.config.base import parse_given_share
    from txi_backend.measuring.compare.changes import compare_all
    from txi_backend.measuring.reports.comparison import comparison_markdown, gate, print_comparison
    from txi_backend.measuring.reports.terminal import print_verdict

    form, share = _one_form(form, as_json), "5%" if strict and fail_on_regression is None else fail_on_regression
    threshold = None if share is None else parse_given_share(share, "--fail-on-regression")
    comparisons = compare_all(a, b, gated=threshold is not None)
    verdict = None if threshold is None else gate(comparisons, threshold, strict=strict)
    if form == "markdown":
        print(comparison_markdown(comparisons, verdict), end="")
    for comparison in comparisons if form != "markdown" else ():
        show_json(comparison) if form == "json" else print_comparison(comparison, console())
    if verdict:
        print_verdict(verdict, console(stderr=True))
        raise typer.Exit(int(verdict.tone == "bad"))


def history(
    folders: Annotated[
        list[Path] | None, typer.Argument(metavar="DIR...", help="Runs, or folders of runs. By default txi-runs.")
    ] = None,
    form: Annotated[
        Literal["text", "html", "markdown", "csv", "json"],
        typer.Option("--format", help="text, html, markdown, csv or json."),
    ] = "text",
    out: Annotated[
        Path | None, typer.Option("--out", metavar="PATH", help="The file to write. With text, the page goes there.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the runs of each set-up over time, and mark where a figure moved.

    \b
    Examples:
      txi history nightly --out history.html
      txi history nightly --format csv
    """
    import msgspec

    from txi_backend.cli.saved_runs import history_path, write_texts
    from txi_backend.core.secrets import mask
    from txi_backend.measuring.compare.history import read_history
    from txi_backend.measuring.reports import over_time

    form, found = _one_form(form, as_json), read_history(folders or [Path("txi-runs")])
    file = history_path(found, out or Path(), form) if out or form == "html" else None
    if form == "text":
        over_time.print_history(found, console())
    if form == "text" or form == "html":
        if not file:
            return say("For a page with charts, add --out FILE.html")
        over_time.write_history_page(found, file)
        return say(f"Wrote {file}")
    for note in found.notes if form == "csv" else ():
        say(f"note: {note}")
    writers = {"markdown": over_time.history_markdown, "csv": over_time.history_csv}
    text = writers[form](found) if form in writers else mask(msgspec.json.encode(found).decode()) + "\n"
    return write_texts({file: text}, out, say) if file and out else print(text, end="")


def _one_form(form: Any, as_json: bool) -> Any:
    if as_json and form not in ("text", "json"):
        raise InputError(f"--json and --format {form} ask for two formats; drop one")
    return "json" if as_json else form
