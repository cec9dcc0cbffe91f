"""`txi verify`, and how a comparison of answers is shown."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from txi_backend.cli.options import ATTACH, LOAD, SERVER, WORKLOAD, Given, Json, with_flags
from txi_backend.cli.output import console, plain, reporting, show_json, show_table

if TYPE_CHECKING:
    from txi_backend.measuring.store.verification import Agreement, Verification

Tolerance = Annotated[
    str | None,
    typer.Option(metavar="SHARE", help="How far the agreement of answers may lie below the noise floor. Default 5%."),
]
_HELP = {
    "--dataset": "Probe with the prompts of this file. By default txi uses its own.",
    "--input-tokens": "The length of your prompts, at which a third of the probes and the whole replies are sent.",
    "--output-tokens": "The length of your replies, to which the whole replies run.",
    "--no-stream": "Ask for the whole replies in one piece.",
    "--seed": "Use other texts, in another order.",
    "--api": "The route that probes go to: native, completions or chat.",
    "--concurrency": "Probes sent at once. Default 8.",
    "--api-key": "The API key of both servers. For two keys, give each side as a config file.",
}
_SHARED = {"--batch-size", "--extra-body", "--header", "--no-ignore-eos", "--request-timeout"}
_ONE_SERVER = {"--port", "--host", "--no-api-key"}
_FLAGS = [
    flag._replace(help=_HELP.get(flag.name, flag.help))
    for flag in (*SERVER, *ATTACH, *WORKLOAD, *LOAD)
    if flag.name in {*_HELP, *_SHARED} or (flag in SERVER and flag.name not in _ONE_SERVER)
]
_COMPARED = {"generate": "tokens", "embed": "neighbours", "rerank": "pairs", "classify": "labels"}
_FIGURES = {
    "identical": ("Identical replies", ".0%"),
    "kl_divergence": ("KL divergence", ".4f"),
    "cosine": ("Cosine", ".5f"),
    "same_best": ("The same first choice", ".0%"),
}


@with_flags(*_FLAGS, without=("model", "config"))
def verify(
    given: Given,
    reference: Annotated[
        str,
        typer.Argument(help="The side to trust: a URL, an endpoint, a config file, a model, or a file from --save."),
    ],
    candidate: Annotated[
        str | None, typer.Argument(help="The side to check: a URL, an endpoint, a config file or a model.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the reference's answers, to stand as the reference later.")
    ] = None,
    tolerance: Tolerance = None,
    probes: Annotated[int | None, typer.Option(metavar="N", help="How many probes to send. Default 96.")] = None,
    as_json: Json = False,
) -> None:
    """Tell whether two servers give the same answers.

    Servers that txi launches run one after the other, and the options apply to both. The exit code is 1 if the answers
    differ beyond the tolerance, or if txi cannot judge.

    \b
    Examples:
      txi verify http://127.0.0.1:8000 http://127.0.0.1:8001
      txi verify model-f16.gguf model-q4_0.gguf --input-tokens 2000
      txi verify MODEL best.yaml --dataset prompts.jsonl --tolerance 2%
      txi verify MODEL --save answers.json
      txi verify answers.json best.yaml
    """
    from txi_backend.api.verify import compare_sides
    from txi_backend.cli.settings import command_line

    with reporting() as reporter:
        result = compare_sides(
            reference,
            candidate,
            command_line(given),
            reporter,
            tolerance=tolerance,
            probes=probes,
            save=save,
        )
    if as_json:
        show_json(result)
    elif result.is_reference:
        print(plain(result.reason))
    else:
        _show(result)
    raise typer.Exit(int(not result.passed))


def verdict_line(result: "Verification") -> str:
    return plain(f"{(result.verdict or 'not judged').capitalize()}: {result.reason}")


def _show(result: "Verification") -> None:
    screen = console()
    if result.agreement is not None:
        _show_agreement(result)
    for name, (title, form) in _FIGURES.items():
        if figure := result.figures.get(name):
            print(f"{title}: {figure.value:{form}} ({figure.low:{form}} to {figure.high:{form}})")
    if result.tasks:
        rows = [
            (kind, f"{s.reference} of {s.asked}", f"{s.candidate} of {s.asked}") for kind, s in result.tasks.items()
        ]
        print()
        show_table(("KNOWN ANSWERS", "REFERENCE", "CANDIDATE"), sorted(rows))
    if result.worst:
        from rich import box
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, leading=1)
        for heading in ("WORST PROBES", "REFERENCE", "CANDIDATE"):
            table.add_column(heading, overflow="fold", max_width=48)
        for example in result.worst:
            shared = _one_line(example.shared)
            sides = [
                Text.assemble((f"{shared}|" if shared else "", "dim"), _one_line(rest) or "(the end)")
                for rest in (example.reference, example.candidate)
            ]
            table.add_row(Text(_one_line(example.prompt)), *sides)
        print()
        screen.print(table)
    for note in result.notes:
        print(plain(f"\nNote: {note}"))
    print(f"\n{verdict_line(result)}" if result.agreement is not None else verdict_line(result))


def _show_agreement(result: "Verification") -> None:
    rows = []
    parts: list[tuple[str, Agreement | Verification, int]] = [
        (f"{name}, up to {part.input_tokens:,} tokens" if part.input_tokens else name, part, part.positions)
        for name, part in result.by_length.items()
    ]
    if len(parts) > 1:
        parts.append(("both", result, sum(positions for *_, positions in parts)))
    if whole := result.whole_replies:
        parts.append((f"whole replies of {whole.output_tokens:,}", whole, whole.positions))
    for label, part, positions in parts:
        floor = None if part.noise_floor is None else f"{part.noise_floor:.1%}"
        interval = f"{part.low:.1%} to {part.high:.1%}"
        rows.append((label, part.probes, f"{positions:,}", f"{part.agreement:.1%}", interval, floor))
    compared = _COMPARED[result.job or "generate"].upper()
    show_table(("INPUTS", "PROBES", compared, "AGREEMENT", "95% INTERVAL", "NOISE FLOOR"), rows)
    print(f"\nRequests at once: {result.concurrency}")


def _one_line(text: str) -> str:
    return plain(text).replace("\n", "\\n")
