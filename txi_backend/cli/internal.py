"""`txi inside`: the commands that the client image runs in a pod or on a remote daemon. They are not for users."""

from typing import Annotated

import typer

inside = typer.Typer(hidden=True)


@inside.command()
def stage(orders: str, no_upload: Annotated[bool, typer.Option("--no-upload")] = False) -> None:
    """Download the model, or receive it from txi."""
    from txi_backend.serving.runtimes.offhost import transfer

    transfer.fetch_models(orders, may_wait=not no_upload)


@inside.command()
def load() -> None:
    """Send this pod's share of a benchmark's load."""
    from txi_backend.measuring.load.worker import serve

    serve()


@inside.command()
def idle(seconds: float, host: str, port: int) -> None:
    """Exit when the server has been unused for this many seconds."""
    import os
    import time

    from txi_backend.serving.instance import local_url
    from txi_backend.serving.readiness import idleness

    idle_for = idleness(os.environ.get("TXI_API_KEY"))
    while idle_for([local_url(host, port)]) < seconds:
        time.sleep(1)
