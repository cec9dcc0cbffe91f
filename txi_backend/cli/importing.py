"""`txi import`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from txi_backend.cli.options import COLUMN, Json
from txi_backend.cli.output import console, reporting, say, show_json

_SOURCE = "A log, a saved /metrics page, or the URL of a running engine or of Prometheus."
_OUT = "Write a workload there, for `txi bench -c` and `txi tune -c`. Without it, the traffic is only described."
_KEEP_TEXT = "Keep the prompts and replies, which speculation and `txi verify` need."
_WINDOW = "The part that becomes the workload: a length, START..END, START+LENGTH or all. By default the busiest 5m."
_DURATION = "How long to watch an engine (1m), how far back to ask Prometheus (1d), or the time that a page covers."
_MODEL = "The model whose requests to take, and to serve. By default the most requested one."


def import_(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)],
    out: Annotated[Path | None, typer.Option("--out", metavar="DIR", help=_OUT)] = None,
    keep_text: Annotated[bool, typer.Option("--keep-text", help=_KEEP_TEXT)] = False,
    window: Annotated[str | None, typer.Option(metavar="SPAN", help=_WINDOW)] = None,
    duration: Annotated[str | None, typer.Option(metavar="TIME", help=_DURATION)] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help=_MODEL)] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="NAME=FIELD", help=COLUMN.help)] = None,
    as_json: Json = False,
) -> None:
    """Describe production traffic from a log or from metrics, and make it a workload.

    By default the folder holds no text and no user's id. No request is sent to a model.

    \b
    Examples:
      txi import spend-logs.jsonl --out traffic
      txi import http://127.0.0.1:8000 --duration 10m --out traffic
      txi tune MODEL -c traffic/config.yaml
    """
    from txi_backend.api.importing import import_traffic
    from txi_backend.traffic.folder import CONFIG, PAGE, default_slo
    from txi_backend.traffic.report import print_traffic

    with reporting() as reporter:
        traffic = import_traffic(
            source,
            out,
            keep_text=keep_text,
            window=window,
            duration=duration,
            model=model,
            column=column,
            reporter=reporter,
        )
    if as_json:
        show_json(traffic)
    print_traffic(traffic, console(stderr=as_json))
    if not traffic.folder:
        say("Add --out DIR to write this traffic as a workload.")
        return
    holds = "your users' prompts and replies" if traffic.keeps_text else "no text and no user's id"
    config = f"{'' if traffic.model_to_serve else 'MODEL '}-c {shlex.quote(str(Path(traffic.folder, CONFIG)))}"
    sizes = ", and the GPUs that this rate needs" if traffic.window.rate else ""
    say(f"Saved in {traffic.folder}, which holds {holds}; open its {PAGE}")
    say(f"To send this traffic:\n  txi bench {config}")
    say(f"To find the best set-up within your limits{sizes}:")
    say(f"  txi tune {config} --slo {shlex.quote(','.join(default_slo(traffic)))}")
