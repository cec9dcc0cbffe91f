"""`txi doctor`, `txi image` and `txi cache`: the state of this machine."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from txi_backend.cli.options import Json
from txi_backend.cli.output import plain, say, show_json, show_table
from txi_backend.errors import InputError

image = typer.Typer(help="Build txi's own container images.", no_args_is_help=True)
cache = typer.Typer(help="List or clear what txi generated. The Hugging Face cache is never touched.")


def doctor(
    host_root: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder under which txi reads /sys and /dev.")
    ] = Path("/"),
    images: Annotated[
        bool, typer.Option("--images", help="Also ask the registries whether the images that txi pins exist.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check this machine's GPUs and container engine, and say what to fix.

    \b
    Example:
      txi doctor
    """
    from txi_backend.serving.devices.selection import describe, gpu_json
    from txi_backend.serving.doctor import examine, examine_images

    inventory, findings = examine(host_root)
    findings += examine_images() if images else []
    if as_json:
        show_json({"gpus": [gpu_json(gpu) for gpu in inventory.gpus], "checks": findings})
    else:
        for finding in findings:
            print(plain(f"{finding.status:<5} {finding.name + ':':<20}{finding.detail}"))
            more = [describe(gpu) for gpu in inventory.gpus] if finding is findings[0] else []
            for line in more + ([finding.fix] if finding.fix else []):
                print(plain(f"{'':<26}{line}"))
    raise typer.Exit(int(any(finding.status == "fail" for finding in findings)))


@image.command()
def build(
    kind: Annotated[
        Literal["server", "client"],
        typer.Argument(help="server is the built-in server; client is txi alone, without PyTorch."),
    ] = "server",
    tag: Annotated[
        str | None, typer.Option("-t", "--tag", help="The image's tag. By default it is the one that txi launches.")
    ] = None,
    base_image: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="The image to build on. It needs Python 3.11 or later.")
    ] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Pass an argument to the Dockerfile. Repeatable.")
    ] = None,
    network: Annotated[str | None, typer.Option(metavar="NAME", help="The build's network, such as host.")] = None,
    ca_bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Certificates to trust while building.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Build an image from the installed txi.

    \b
    Examples:
      txi image build
      txi image build client --tag txi-client:local
    """
    from txi_backend.serving.images import build_image
    from txi_backend.serving.runtimes.docker.daemon import connect, no_daemon

    if not all("=" in text for text in build_arg or ()):
        raise InputError("--build-arg takes NAME=VALUE")
    args = dict(text.split("=", 1) for text in build_arg or ())
    if not (client := connect()):
        raise no_daemon()
    built = build_image(
        client, kind, tag=tag, base_image=base_image, build_args=args, network=network, ca_bundle=ca_bundle, say=say
    )
    show_json({"image": built}) if as_json else print(built)


@cache.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: Json = False) -> None:
    if not context.invoked_subcommand:
        list_entries(as_json)


@cache.command("list")
def list_entries(as_json: Json = False) -> None:
    """List the cached random weights, merges, converted images, overlays and engines' caches.

    \b
    Example:
      txi cache list
    """
    from txi_backend.core.display import show_bytes
    from txi_backend.core.files import cache_dir
    from txi_backend.serving.models.cache import entries

    found = entries(cache_dir())
    if as_json:
        for entry in found:
            show_json(entry)
    elif found:
        rows = [(entry.kind, entry.name, show_bytes(entry.size_bytes), entry.path) for entry in found]
        show_table(("KIND", "NAME", "SIZE", "PATH"), rows)
    else:
        say(f"Nothing is cached in {cache_dir()}")


@cache.command()
def clear(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Names or kinds from `txi cache list`. By default, everything."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Delete cached entries. txi makes them again when they are needed.

    \b
    Example:
      txi cache clear
    """
    from txi_backend.core.display import show_bytes
    from txi_backend.core.files import cache_dir
    from txi_backend.serving.models import cache as store

    found = store.entries(cache_dir())
    if unknown := set(names or ()) - {text for entry in found for text in (entry.kind, entry.name)}:
        raise InputError(f"the cache has no {', '.join(sorted(unknown))}; see `txi cache list`")
    chosen = [entry for entry in found if not names or {entry.kind, entry.name} & set(names)]
    store.clear(chosen)
    for entry in chosen if as_json else ():
        show_json(entry)
    say(f"Removed {len(chosen)} of {len(found)} entries, {show_bytes(sum(e.size_bytes for e in chosen))}")
