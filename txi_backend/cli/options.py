"""The flags that set config keys, by their panel in `--help`. The config's own classes check the values."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from txi_backend.config.presets import PRESETS
from txi_backend.protocols.servers import SERVERS


class Flag(NamedTuple):
    """A command-line flag, and the config key that it sets."""

    name: str
    key: str
    metavar: str | None
    """None for a switch."""
    help: str
    sets: bool = True
    """What a switch sets its key to."""
    repeatable: bool = False


SERVER = (
    Flag("--engine", "server.engine", "NAME", f"The inference engine: auto (the default), {', '.join(SERVERS)}."),
    Flag(
        "--runtime",
        "server.runtime",
        "NAME",
        "Where it runs: auto (the default), docker, process, apptainer, slurm or kubernetes.",
    ),
    Flag("--task", "server.task", "TASK", "The Hugging Face task to serve. By default it is the model's own."),
    Flag("--image", "server.image", "IMAGE", "The container image, or a .sif file. By default, the one pinned."),
    Flag("--revision", "server.revision", "REV", "The branch, tag or commit of the model."),
    Flag("--served-name", "server.served_name", "NAME", "The model name that clients send. By default it is MODEL."),
    Flag("--no-weights", "server.no_weights", None, "Use random weights, and download none."),
    Flag("--device", "server.device", "KIND", "The kind of device: cpu, cuda (any GPU) or rocm."),
    Flag("--device-ids", "server.device_ids", "IDS", "GPUs by index or UUID, such as 0,1. By default, an idle one."),
    Flag("--gpus", "server.gpus", "SPEC", "GPUs as Docker takes them: all, a count, or device=0,1."),
    Flag("--replicas", "server.replicas", "N", "Run N servers behind one URL. The chosen GPUs are divided among them."),
    Flag(
        "--routing",
        "server.routing",
        "KIND",
        "How requests reach replicas: auto (the default) keeps a conversation on its replica, and least-busy does not.",
    ),
    Flag("--busy-gpu", "server.busy_gpu", "ACTION", "What to do if a named GPU is in use: warn or error."),
    Flag("--no-check-fit", "server.check_fit", None, "Launch even if the weights seem too large.", sets=False),
    Flag(
        "--startup-timeout",
        "server.connection_timeout",
        "TIME",
        "How long the model may take to load. Default 20m. With --url, also wait this long for the port to open.",
    ),
    Flag("--host", "server.host", "ADDRESS", "Publish on this address, not 127.0.0.1. txi then makes an API key."),
    Flag("--port", "server.ports", "N", "Publish on this port. By default txi picks a free one."),
    Flag("--api-key", "server.api_key", "KEY", "The server's API key. With --url, TXI_API_KEY works too."),
    Flag("--no-api-key", "server.api_key", None, "Publish to the network without an API key.", sets=False),
    Flag("--host-root", "server.host_root", "DIR", "The folder under which txi reads /sys and /dev."),
)
ATTACH = (
    Flag("--url", "server.url", "URL", "Use the server that already runs at this URL, and launch none."),
    Flag("--name", "server.name", "NAME", "Use this endpoint from `txi up`, and launch none."),
    Flag("--header", "workload.headers", "'NAME: VALUE'", "Send an extra HTTP header. Repeatable.", repeatable=True),
)
COLUMN = Flag(
    "--column",
    "workload.column",
    "NAME=FIELD",
    "Where a table keeps time, input_tokens, output_tokens, session or messages, such as time=created_at. Repeatable.",
    repeatable=True,
)
WORKLOAD = (
    Flag(
        "--preset",
        "preset",
        "NAME",
        f"A typical workload with its loads and SLO: {', '.join(PRESETS)}. Any other flag overrides it.",
    ),
    Flag(
        "--dataset",
        "workload.dataset",
        "FILE",
        "A file of prompts, a trace or a log. By default prompts are synthetic.",
    ),
    COLUMN,
    Flag(
        "--input-tokens",
        "workload.input_tokens",
        "LENGTH",
        "Tokens per prompt: a number, a range such as 64-256, or normal:MEAN,SD. Default 128.",
    ),
    Flag("--output-tokens", "workload.output_tokens", "LENGTH", "Tokens per reply, in the same forms. Default 64."),
    Flag("--shared-prefix-tokens", "workload.shared_prefix_tokens", "N", "Start every prompt with the same N tokens."),
    Flag("--batch-size", "workload.batch_size", "N", "Inputs per request to embed, rerank or classify. Default 8."),
    Flag("--tokenizer", "workload.tokenizer", "NAME", "The tokenizer's Hub id or path. By default it is the model's."),
    Flag("--api", "workload.api", "API", "The route that requests go to: native, completions or chat."),
    Flag("--no-stream", "workload.no_stream", None, "Ask for whole replies. Time to first token is then unknown."),
    Flag("--seed", "workload.seed", "N", "Get the same prompts and arrival times in every run."),
    Flag("--temperature", "workload.temperature", "T", "The sampling temperature. Default 0, which is greedy."),
    Flag("--top-p", "workload.top_p", "P", "Sample from the likeliest tokens whose probabilities add up to P."),
    Flag("--top-k", "workload.top_k", "K", "Sample from the K likeliest tokens."),
    Flag("--no-ignore-eos", "workload.ignore_eos", None, "Let replies end before --output-tokens.", sets=False),
    Flag("--eos-token-id", "workload.eos_token_id", "ID", "End replies at this token."),
    Flag("--beam-width", "workload.beam_width", "N", "Use beam search with N beams, if the engine has it."),
    Flag("--extra-body", "workload.extra_body", "JSON", "Add these fields to every request."),
    Flag("--save-outputs", "workload.save_outputs", None, "Keep the replies in outputs.jsonl."),
)
CONVERSATIONS = (
    Flag(
        "--users",
        "load.users",
        "N,...",
        "Conversations alive at once, with one stage per value. With --rate, it is the maximum.",
    ),
    Flag(
        "--turns",
        "workload.turns",
        "N",
        "Turns per conversation: a number, a range such as 2-6, or all. Default 4, or all of a dataset's.",
    ),
    Flag(
        "--think-time",
        "workload.think_time",
        "TIME",
        "The wait after each reply: 5s, 2s-8s or exponential:5s. By default the dataset's own, or none.",
    ),
    Flag("--system-tokens", "workload.system_tokens", "LENGTH", "The length of a system prompt that all users share."),
    Flag(
        "--history",
        "workload.history",
        "KIND",
        "The replies that a turn carries: live (the server's own, the default) or recorded (the dataset's).",
    ),
)
LOAD = (
    *CONVERSATIONS,
    Flag(
        "--concurrency",
        "load.concurrency",
        "N,...",
        "Requests open at once, with one stage per value. Default 1,8. With --rate, it is the maximum.",
    ),
    Flag("--rate", "load.rate", "N,...", "Requests, or new conversations, per second, with one stage per value."),
    Flag("--arrival", "load.arrival", "KIND", "How --rate spaces requests: poisson (the default), constant or bursty."),
    Flag("--burstiness", "load.burstiness", "SHAPE", "For --arrival bursty: 1 is Poisson, and less is burstier."),
    Flag("--replay", "load.replay", "SPEED", "Send a trace at its own times. A speed of 2 is twice as fast."),
    Flag("--requests", "load.requests", "N", "The number of requests per stage."),
    Flag("--duration", "load.duration", "TIME", "The length of each stage, such as 30s."),
    Flag("--until-stable", "load.until_stable", None, "End each stage when its figures have settled."),
    Flag("--burst", "load.burst", None, "Start all requests together and count each one, as `vllm bench serve` does."),
    Flag("--warmup", "load.warmup", "N", "The number of requests that are sent first and not counted."),
    Flag("--request-timeout", "load.request_timeout", "TIME", "How long one request may take. Default 5m."),
    Flag("--workers", "load.workers", "N", "Processes that send the load. By default, as many as it needs."),
    Flag("--pods", "load.pods", "N", "On Kubernetes, the number of pods that send the load."),
)
ANALYSIS = (
    Flag(
        "--slo",
        "slo",
        "LIMIT",
        "A limit to meet: 'ttft.p99<500ms', 'error_rate<1%', 'valid_share>=99%'. Repeatable.",
        repeatable=True,
    ),
    Flag("--search", "load.search", None, "Find the highest load that meets the SLO."),
    Flag("--search-by", "load.search_by", "KIND", "Search by concurrency, rate or users. The default suits the load."),
    Flag("--target-rate", "load.target_rate", "N", "Say how many replicas and GPUs N requests per second need."),
    Flag("--target-users", "load.target_users", "N", "Say how many replicas and GPUs N users at once need."),
    Flag("--repeats", "load.repeats", "N", "Run every stage N times, so that `txi compare` can judge the noise."),
    Flag("--label", "label", "TEXT", "Mark the run for `txi history`, such as with a commit or a version."),
    Flag("--max-error-rate", "load.max_error_rate", "SHARE", "A run with more failures is invalid. Default 1%."),
    Flag(
        "--price-per-hour", "load.price_per_hour", "PRICE", "The hardware's price in dollars, for the cost per token."
    ),
    Flag(
        "--vary",
        "matrix",
        "KEY=A,B",
        "Make one run per value, such as server.quantize=null,fp8. Repeat it to run every combination.",
        repeatable=True,
    ),
)
PANELS = {
    "Server": SERVER + ATTACH,
    "Workload": WORKLOAD,
    "Load": LOAD,
    "Conversations": CONVERSATIONS,
    "Analysis": ANALYSIS,
}
_PANEL_OF = {flag.name: panel for panel, flags in PANELS.items() for flag in flags}

Json = Annotated[bool, typer.Option("--json", help="Print only JSON, with one line per result.")]
AssumeGpu = Annotated[
    str | None,
    typer.Option(metavar="NAME[:N]", help="Plan for GPUs that are not here: a card or a size, such as h100:2 or 48g."),
]
LogFolder = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Save the server's log in this folder.")]

_COMMON: dict[str, Any] = {
    "model": Annotated[
        str | None, typer.Argument(help="The model: a Hub id, a folder or a GGUF file.", show_default=False)
    ],
    "config": Annotated[
        Path | None, typer.Option("-c", "--config", metavar="FILE", help="Read a YAML, JSON or TOML config file.")
    ],
    "assignments": Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set any config key, such as server.dtype=bfloat16."),
    ],
}


class Given(NamedTuple):
    """What the command line says about the config."""

    model: str | None
    config: Path | None
    assignments: list[str]
    flags: dict[str, Any]
    """The values of the flags, by config key."""


def with_flags(*flags: Flag, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add MODEL, -c, --set and these flags to a command, which receives them together as `given`.

    `without` names those of `model` and `config` that the command does not take.
    """
    by_name = {flag.name.strip("-").replace("-", "_"): flag for flag in flags}

    def parameter(name: str, annotation: Any, default: object = None) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(assignments: list[str] | None, **values: Any) -> None:
            model, config = values.pop("model", None), values.pop("config", None)
            given = {flag: values.pop(name) for name, flag in by_name.items()}
            chosen = {
                flag.key: value if flag.metavar else flag.sets
                for flag, value in given.items()
                if value not in (None, False, [])
            }
            command(given=Given(model, config, assignments or [], chosen), **values)

        parameters = [parameter(name, annotation) for name, annotation in _COMMON.items() if name not in without]
        for own in inspect.signature(command).parameters.values():
            parameters += [own.replace(kind=own.KEYWORD_ONLY)] if own.name != "given" else []
        for name, flag in by_name.items():
            kind: Any = (list[str] | None if flag.repeatable else str | None) if flag.metavar else bool
            panel = _PANEL_OF[flag.name]
            option = typer.Option(
                flag.name, metavar=flag.metavar, help=flag.help, show_default=False, rich_help_panel=panel
            )
            parameters.append(parameter(name, Annotated[kind, option], None if flag.metavar else False))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate
