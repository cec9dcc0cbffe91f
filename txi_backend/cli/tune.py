"""`txi tune`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from txi_backend.cli.bench import Out
from txi_backend.cli.options import ANALYSIS, ATTACH, LOAD, SERVER, WORKLOAD, Given, Json, with_flags
from txi_backend.cli.output import console, reporting, show_json
from txi_backend.cli.verify import Tolerance

_VARY = "The candidates for a setting, in place of txi's own, such as server.model=a.gguf,b.gguf. Repeatable."
_ANALYSIS = [flag._replace(help=_VARY) if flag.key == "matrix" else flag for flag in ANALYSIS]


@with_flags(*SERVER, *ATTACH, *WORKLOAD, *LOAD, *_ANALYSIS)
def tune(
    given: Given,
    out: Out = None,
    as_json: Json = False,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="End within this time, with the best so far.", rich_help_panel="Tuning")
    ] = "30m",
    max_launches: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Launch at most N servers, the confirming ones included.", rich_help_panel="Tuning"
        ),
    ] = None,
    objective: Annotated[
        Literal["throughput", "cost", "energy"],
        typer.Option(
            help="What to improve: the throughput per GPU, or the cost or energy per token.", rich_help_panel="Tuning"
        ),
    ] = "throughput",
    exact: Annotated[
        bool,
        typer.Option(
            "--exact", help="Try only settings that keep the answers, and no lower precision.", rich_help_panel="Tuning"
        ),
    ] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Go on with an earlier tune of the same command, with a new budget.",
            rich_help_panel="Tuning",
        ),
    ] = False,
    tolerance: Tolerance = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Run at most N trials at once. By default, as many as the GPUs and the cores allow.",
            rich_help_panel="Tuning",
        ),
    ] = None,
) -> None:
    """Find the set-up with the most throughput within an SLO, and the same answers.

    It tries engines, precisions, layouts and limits side by side on the idle GPUs, or on those of --gpus or
    --device-ids. It confirms the winner against the default, and writes best.yaml for `txi up -c`, with the replicas
    that fill those GPUs. It takes the options of `txi bench`. Whatever else you set stays fixed.

    \b
    Examples:
      txi tune MODEL --slo 'ttft.p95<500ms,tpot.p95<30ms' --input-tokens 1024 --budget 30m
      txi tune MODEL --preset chat --engine vllm --exact
      txi tune a.gguf --vary server.model=a.gguf,b.gguf --slo 'tpot.p90<100ms' --budget 10m
    """
    began = time.monotonic()
    from txi_backend.cli.settings import loaded_config
    from txi_backend.measuring.reports.terminal import print_tune
    from txi_backend.measuring.store.tune_result import load_tune
    from txi_backend.tuning.run import TuneOptions, run_tune

    options = TuneOptions(budget, max_launches, objective, exact, tolerance, resume, parallel)
    given = given._replace(flags=given.flags | {"load.search": True})
    with reporting() as reporter:
        folder = Path(str(run_tune(loaded_config(given), options, out, reporter=reporter, began=began).folder))
    result = load_tune(folder)  # As saved, it holds no secret.
    if as_json:
        show_json(result)
    print_tune(folder, result, console(stderr=as_json))
    outcomes = {"crashed" if trial.crash else trial.outcome for trial in result.trials if not trial.cut_short}
    failure = 2 if outcomes == {"pruned"} else 3 if outcomes - {"pruned"} == {"crashed"} else 1
    raise typer.Exit(128 + result.signal if result.signal else 0 if result.passed else failure)
