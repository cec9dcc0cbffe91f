"""`txi stress`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from txi_backend.cli.bench import Out
from txi_backend.cli.options import ANALYSIS, ATTACH, LOAD, SERVER, WORKLOAD, Given, Json, with_flags
from txi_backend.cli.output import console, plain, reporting, say, show_json
from txi_backend.errors import InputError

if TYPE_CHECKING:
    from txi_backend.measuring.store.stress_result import StressResult

_HELP = {
    "--concurrency": "The usual load, as requests open at once. Default 8. With --rate, it is the maximum.",
    "--rate": "The usual load, as requests, or new conversations, per second.",
    "--users": "The usual load, as conversations alive at once. With --rate, it is the maximum.",
    "--replay": "Take the usual load from a trace: its mean rate, times this speed.",
    "--slo": "A limit that must hold again after the spike, such as 'ttft.p95<500ms'. Repeatable.",
    "--max-error-rate": "A scenario with more failures fails. Default 1%.",
}
_OF_A_BENCHMARK = {"--requests", "--duration", "--until-stable", "--burst", "--warmup", "--save-outputs"}
_FLAGS = [
    flag._replace(help=_HELP.get(flag.name, flag.help), metavar=flag.metavar and flag.metavar.removesuffix(",..."))
    for flag in (*SERVER, *ATTACH, *WORKLOAD, *LOAD, *ANALYSIS)
    if flag.name in _HELP or (flag not in ANALYSIS and flag.name not in _OF_A_BENCHMARK)
]
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


@with_flags(*_FLAGS)
def stress(
    given: Given,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SCENARIO,...", help="Run only these of context, spike, cancel, soak, drain and failover."
        ),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="The length of the soak, such as 1h. Default 1m.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results as JUnit XML.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Test that a deployment survives what production does to it.

    It sends the longest prompts, a spike, clients that hang up and a steady soak. A server that it launched itself is
    also stopped with requests open, and loses a replica. The exit code is 1 if a scenario fails, or none can be judged.

    \b
    Examples:
      txi stress -c best.yaml --junit stress.xml
      txi stress MODEL --replicas 2 --rate 5 --slo 'ttft.p95<1s'
      txi stress --url http://127.0.0.1:8000 --only soak --duration 1h
    """
    from txi_backend.api.stress import stress_server
    from txi_backend.cli.settings import variants_of

    def finished(result: "StressResult") -> None:
        if as_json:
            show_json(result)
        if result.stages:
            _show(result, stderr=as_json)
        if result.folder:
            say(f"Saved in {result.folder}; open its report.html")

    variant, *others = variants_of(given)
    if others:
        raise InputError("a stress test takes one set-up, but the config's matrix has several; pin it with --set")
    with reporting() as reporter:
        for notice in variant.notices:
            reporter.warn(notice)
        result = stress_server(
            variant.run,
            reporter,
            only=only or None,
            duration=duration,
            junit=junit,
            out=out,
            source=given.config,
            finished=finished,
        )
    if not result.stages:
        _show(result, stderr=as_json)
    raise typer.Exit(int(not result.passed))


def _show(result: "StressResult", *, stderr: bool) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table("SCENARIO", "RESULT", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("EVIDENCE", overflow="fold", max_width=96)
    for scenario in result.scenarios:
        evidence = Text.assemble(
            plain(scenario.evidence), (plain(f"\n{scenario.advice}") if scenario.advice else "", "bold")
        )
        table.add_row(scenario.name, Text(scenario.outcome, _STYLES[scenario.outcome]), evidence)
    screen = console(stderr=stderr)
    screen.print(table)
    screen.print(f"\n{result.summary}")
