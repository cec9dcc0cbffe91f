"""`txi bench`, `txi plan` and `txi check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from txi_backend.cli.options import (
    ANALYSIS,
    ATTACH,
    LOAD,
    SERVER,
    WORKLOAD,
    AssumeGpu,
    Given,
    Json,
    LogFolder,
    with_flags,
)
from txi_backend.cli.output import console, plain, reporting, say, show_error, show_json, show_table
from txi_backend.cli.verify import Tolerance, verdict_line

if TYPE_CHECKING:
    from txi_backend.client.checks import CheckResult
    from txi_backend.running.trial import Trial

Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Where results go. By default a new folder in txi-runs.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue an interrupted run of the same command.")]
Verify = Annotated[bool, typer.Option("--verify", help="Compare each variant's answers with the first variant's.")]
Parallel = Annotated[int, typer.Option(min=1, metavar="N", help="On a cluster, run N servers of a matrix at once.")]
PlanFormat = Literal["text", "json", "docker", "compose", "kubernetes", "sbatch"]
_NAMING = {
    "preset",
    *(f"server.{key}" for key in ("engine", "quantize", "dtype", "num_shard", "device_ids")),
    *(f"workload.{key}" for key in ("dataset", "input_tokens", "output_tokens", "batch_size")),
    *(f"load.{key}" for key in ("concurrency", "rate", "users")),
}
"""The settings that go into the name of a default results folder."""


@with_flags(*SERVER, *ATTACH, *WORKLOAD, *LOAD, *ANALYSIS)
def bench(
    given: Given,
    out: Out = None,
    as_json: Json = False,
    resume: Resume = False,
    parallel: Parallel = 1,
    verify: Verify = False,
    tolerance: Tolerance = None,
) -> None:
    """Launch a server or attach to one, measure it, and report.

    \b
    Examples:
      txi bench MODEL --preset chat
      txi bench MODEL --concurrency 1,8,32 --duration 30s
      txi bench --url http://127.0.0.1:8000 --rate 5 --dataset prompts.jsonl
      txi bench MODEL --search --slo 'ttft.p99<500ms'
      txi bench MODEL --vary server.quantize=null,fp8 --verify
    """
    from txi_backend.cli.settings import command_line, variants_of
    from txi_backend.measuring.reports.terminal import print_ranking, print_report
    from txi_backend.measuring.store.folder import PAGE, has_records
    from txi_backend.running.matrix import run_matrix
    from txi_backend.running.variants import tolerance_for

    def finished(trial: "Trial") -> None:
        if as_json:
            show_json(trial.report.to_dict())
        if trial.report.stages or trial.report.variant:
            print_report(trial.report, console(stderr=as_json))
        if trial.report.verification:
            say(f"Answers. {verdict_line(trial.report.verification)}")
        if trial.folder and not trial.report.variant and (trial.report.stages or has_records(trial.folder)):
            if (trial.folder / PAGE).exists():
                say(f"Saved in {trial.folder}; open its {PAGE}")
            else:
                say(f"Only a part of the run could be saved in {trial.folder}")

    variants = variants_of(given)
    share = tolerance_for(variants, verify, tolerance)
    naming = {key: value for key, value in command_line(given).items() if key in _NAMING}
    with reporting() as reporter:
        trials = run_matrix(
            variants, out, reporter, naming=naming, resume=resume, parallel=parallel, finished=finished, tolerance=share
        )
    folders = [trial.folder for trial in trials if trial.folder]
    if variants[0].settings:
        print_ranking([trial.report for trial in trials], console(stderr=as_json), folders)
        say(f"All variants on one page: {folders[0].parent / 'report.html'}")
    else:
        error, folder = trials[0].error, folders[0]
        if error and not trials[0].report.stages:  # With stages, the report above has said it.
            show_error(str(error))
        if error and (folder / "server.log").exists():
            say(f"The whole log is in {folder / 'server.log'}")
    raise typer.Exit(max(trial.error.exit_code if trial.error else int(not trial.report.passed) for trial in trials))


@with_flags(*SERVER, *ATTACH, *WORKLOAD, *LOAD, *ANALYSIS)
def plan(
    given: Given,
    form: Annotated[
        PlanFormat, typer.Option("--format", help="Describe the launch, or export it with the benchmark's limits.")
    ] = "text",
    assume_gpu: AssumeGpu = None,
    out: Out = None,
    as_json: Json = False,
    resume: Resume = False,
    parallel: Parallel = 1,
    verify: Verify = False,
    tolerance: Tolerance = None,
) -> None:
    """Show what `txi bench` would run, and start nothing.

    It takes the same options as `txi bench`, and downloads no weights.

    \b
    Examples:
      txi plan MODEL --engine vllm --device-ids 0,1
      txi plan MODEL --assume-gpu h100:2 --concurrency 64
      txi plan -c bench.yaml --format compose > compose.yaml
    """
    from txi_backend.cli.settings import variants_of
    from txi_backend.measuring.load.planned import describe_load
    from txi_backend.running.server_groups import export_servers, plan_servers
    from txi_backend.running.variants import check_variants, tolerance_for
    from txi_backend.serving.plan import render

    form = "json" if as_json else form
    variants = variants_of(given)
    check_variants(variants, resume=resume)
    tolerance_for(variants, verify, tolerance)
    groups = plan_servers(variants, form, assume_gpu)
    for number, group in enumerate(groups, 1):
        labels = [variant.label for variant in group.variants if variant.settings]
        if group.error:
            show_error(f"{labels[0]}: {group.error}" if labels else str(group.error))
        elif form in ("text", "json") and not group.launch:
            say("That server already runs, so nothing would be launched.")
        elif form == "json" and group.launch:
            settings = [variant.settings for variant in group.variants if variant.settings]
            show_json(render.plan_json(group.launch) | {"variants": settings})
        elif form == "text" and group.launch:
            heading = [f"Server {number} of {len(groups)}, for", *(f"  {label}" for label in labels)] if labels else []
            print(plain("\n".join([*heading, render.plan_text(group.launch)])))
        if form == "text" and not group.error:
            loads = dict.fromkeys(describe_load(variant.run) for variant in group.variants)
            print(plain("\n".join(f"{'load':<10}{load}" for load in loads)), end="\n\n" if labels else "\n")
    print(export_servers(groups, form, lambda message: say(f"warning: {message}")), end="")
    raise typer.Exit(max(group.error.exit_code if group.error else 0 for group in groups))


@with_flags(*SERVER, *ATTACH)
def check(
    given: Given,
    junit: Annotated[
        Path | None, typer.Option("--junit", "--junit-xml", metavar="FILE", help="Write the results as JUnit XML.")
    ] = None,
    out: LogFolder = None,
    as_json: Json = False,
) -> None:
    """Test that a server answers, and that its answers make sense.

    \b
    Examples:
      txi check MODEL --junit results.xml
      txi check --url http://127.0.0.1:8000
    """
    from txi_backend.api.check import check_server
    from txi_backend.cli.settings import deployed_run

    def checked(model: str, results: "list[CheckResult]") -> None:
        if as_json:
            show_json({"model": model, "passed": all(result.passed for result in results), "checks": results})
        else:
            rows = [("pass" if result.passed else "FAIL", result.name, result.detail) for result in results]
            show_table(("RESULT", "CHECK", "DETAIL"), rows)

    run = deployed_run(given)
    with reporting() as reporter:
        passed = check_server(run, reporter, checked, junit=junit, out=out)
    raise typer.Exit(int(not passed))
