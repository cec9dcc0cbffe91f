"""`txi fit`: which GPUs a model needs."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from txi_backend.cli.options import Json
from txi_backend.cli.output import plain, say, show_json, show_table

if TYPE_CHECKING:
    from txi_backend.serving.plan.sizing import Candidate, Sizing


def fit(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or a GGUF file.", show_default=False)],
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[:N]",
            help="Try this GPU, such as h100, h100:2 or 48g. Repeatable. By default every known card is tried.",
        ),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Tokens per request, prompt plus reply. Default 4096.")
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, help="Requests that must fit at once.")] = 1,
    engine: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The engine whose use of memory to assume. auto is vllm, or llamacpp for GGUF."
        ),
    ] = "auto",
    kv_cache_dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The type of the KV cache's values, such as fp8.")
    ] = None,
    task: Annotated[
        str | None, typer.Option("--task", metavar="TASK", help="A Hugging Face task. By default the model's own.")
    ] = None,
    revision: Annotated[str | None, typer.Option(metavar="REV", help="A branch, tag or commit of the model.")] = None,
    as_json: Json = False,
) -> None:
    """Show which GPUs a model needs, at which precision, and how many requests they hold.

    It needs no GPU and downloads no weights. It exits with 1 if the model fits none of the GPUs tried.

    \b
    Examples:
      txi fit MODEL
      txi fit MODEL --gpu h100 --gpu 48g --tokens 8192 --concurrency 32
    """
    from txi_backend.config.server import ServerConfig
    from txi_backend.serving.plan.sizing import size_model

    settings: dict[str, Any] = {"engine": engine, "kv_cache_dtype": kv_cache_dtype, "task": task, "revision": revision}
    sizing = size_model(ServerConfig(model=model, **settings), gpu or (), tokens, concurrency)
    for notice in sizing.warnings:
        say(f"warning: {notice.message}")
    if as_json:
        show_json(sizing, masked=False)
    else:
        _show(sizing)
    raise typer.Exit(0 if any(setup.gpus for setup in sizing.setups) else 1)


def _show(sizing: "Sizing") -> None:
    from txi_backend.core.display import show_bytes

    weights = {setup.precision: setup.weight_bytes for setup in sizing.setups}
    rows: list[dict[str, str | None]] = []
    for setup in sizing.setups:
        if setup.precision == sizing.setups[0].precision:
            rows.append({"gpu": setup.gpu, "memory": show_bytes(setup.memory_bytes or 0)})
        rows[-1][setup.precision] = _cell(setup, sizing)
    print(plain("\n".join([f"{sizing.model} ({sizing.task})", *sizing.notes])), end="\n\n")
    header = ["GPU", "Memory", *(plain(f"{precision} ({show_bytes(size)})") for precision, size in weights.items())]
    cells = [[row.get(column, "not supported") for column in ("gpu", "memory", *weights)] for row in rows]
    show_table(header, cells)
    print("", *_legend(sizing), sep="\n")


def _cell(setup: "Candidate", sizing: "Sizing") -> str:
    if not setup.gpus:
        return "does not fit"
    parts = [f"{setup.gpus} GPU{'s' * (setup.gpus > 1)}{'*' * _lacks_context(setup, sizing)}"]
    if setup.requests:
        parts.append(f"{setup.requests:,} request{'s' * (setup.requests > 1)}")
    if setup.tokens_per_s_bound:
        parts.append(f"<= {setup.tokens_per_s_bound:,.0f} tokens/s")
    return ", ".join(parts) + (f"; or {setup.replicas} replicas" if setup.replicas else "")


def _lacks_context(setup: "Candidate", sizing: "Sizing") -> bool:
    return 0 < (setup.longest_request_tokens or 0) < (sizing.context_tokens or 0)


def _legend(sizing: "Sizing") -> list[str]:
    from txi_backend.serving.plan.advice import TRADE

    setups, lines = sizing.setups, []
    if any(setup.requests for setup in setups):
        lines.append(f"The requests are how many of {sizing.tokens:,} tokens fit in the KV cache at once.")
    if any(setup.tokens_per_s_bound for setup in setups):
        lines.append("The speed is the bound that memory bandwidth puts on one stream. It is not a prediction.")
    if any(_lacks_context(setup, sizing) for setup in setups):
        lines.append(f"* The whole context of {sizing.context_tokens:,} tokens does not fit, so set max_total_tokens.")
    if any(setup.replicas for setup in setups):
        lines.append(f"{TRADE} For replicas, add --replicas N to --gpus.")
    if any((setup.gpus or 0) > 8 for setup in setups):
        lines.append("More than 8 GPUs usually means several machines, and txi launches a server on only one.")
    if not all(setup.gpus for setup in setups):
        lines.append(
            f"'Does not fit' means that the weights and {sizing.concurrency:,} x {sizing.tokens:,} tokens of KV cache "
            "exceed the GPUs named, or 16 GPUs if --gpu gives no count."
        )
    if any(setup.precision == "4-bit" for setup in setups):
        lines.append("For fp8, set quantize: fp8. For 4-bit, use an AWQ or GPTQ checkpoint of the model.")
    return [
        *lines,
        "These are estimates of memory only. To check a whole launch, run",
        f"  txi plan MODEL --engine {sizing.engine} --assume-gpu NAME:N",
    ]
