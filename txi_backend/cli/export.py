"""`txi export`."""

from pathlib import Path
from typing import Annotated

import typer

from txi_backend.cli.options import SERVER, AssumeGpu, Given, with_flags
from txi_backend.cli.output import reporting, say
from txi_backend.errors import InputError


@with_flags(*(flag for flag in SERVER if flag.name not in ("--runtime", "--no-weights", "--busy-gpu")))
def export(
    given: Given,
    form: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="What to write: docker, compose, kubernetes or sbatch.")
    ] = "compose",
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The container's or Service's name. By default, from the model."),
    ] = None,
    assume_gpu: AssumeGpu = None,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Write this file, and print nothing.")
    ] = None,
) -> None:
    """Write the server of a config as a deployment that runs without txi.

    It is the server that `txi up` would start: it has what the config's workload needs, and never expires. It holds
    no secret, and downloads a Hub model itself.

    \b
    Examples:
      txi export -c RUN/config.yaml --format compose > compose.yaml
      txi export -c best.yaml --format kubernetes --served-name chat | kubectl apply -f -
      txi export MODEL --assume-gpu h100:2 --format docker
      txi export MODEL --gpus 2 --format sbatch > serve.sh
    """
    from txi_backend.api.deployment import export_server
    from txi_backend.cli.settings import single_run
    from txi_backend.core.files import write_atomically

    if out and given.config and out.resolve() == given.config.resolve():
        raise InputError(f"{out} is the config, and would be lost; give --out another file")
    run = single_run(given)
    with reporting() as reporter:
        text = export_server(run, form, reporter, name=name, assume_gpu=assume_gpu, source=given.config)
    if out:
        write_atomically(out, text.encode())
        say(f"Wrote {out}")
    else:
        print(text, end="")
