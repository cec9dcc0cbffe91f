"""The table of commands, and the one place where errors and signals become exit codes."""

import errno
import os
import sys
from typing import Annotated, Any

import typer

from txi_backend import __version__
from txi_backend.cli import bench, endpoints, export, fit, importing, reports, stress, system, tune, verify
from txi_backend.cli.help import PanelCommand, PanelGroup
from txi_backend.cli.internal import inside
from txi_backend.cli.output import prepare_streams, show_error
from txi_backend.core.concurrency import handled
from txi_backend.errors import TxiError

app = typer.Typer(
    cls=PanelGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_PANELS: dict[str, list[Any]] = {
    "Benchmarks": [
        tune.tune,
        bench.bench,
        bench.plan,
        importing.import_,
        fit.fit,
        bench.check,
        stress.stress,
        verify.verify,
    ],
    "Endpoints": [endpoints.up, endpoints.ps, endpoints.logs, endpoints.down, endpoints.forward, endpoints.run],
    "Deployment": [export.export],
    "Analysis": [reports.report, reports.compare, reports.history],
    "This machine": [system.doctor],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.removesuffix("_"), cls=PanelCommand, rich_help_panel=panel)(command)
app.add_typer(system.image, name="image", rich_help_panel="This machine")
app.add_typer(system.cache, name="cache", rich_help_panel="This machine")
app.add_typer(inside, name="inside")


def _version(asked: bool) -> None:
    if asked:
        print(f"txi {__version__}")
        raise typer.Exit


@app.callback()
def txi(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    """Launch an inference server on the GPU you meant, benchmark it, and leave nothing running.

    The exit code is 0 for success, 1 for a bad result, 2 for bad input, 3 if the server did not start or died, and
    130 or 143 after an interrupt.

    \b
    Examples:
      txi bench Qwen/Qwen2.5-7B-Instruct
      txi bench --help
    """


class _Interrupted(BaseException):
    """Raised on a signal. Typer would catch a KeyboardInterrupt and choose its own exit code."""


def _interrupt(number: int) -> None:
    raise _Interrupted(number)


def main() -> None:
    args, command = sys.argv[1:], []
    if args[:1] == ["run"] and "--" in args:  # MODEL is optional, so only the dashes tell where COMMAND starts.
        args, command = args[: args.index("--")], args[args.index("--") + 1 :]
    elif args[:1] == ["run"] and not {"-h", "--help"} & set(args):
        args = ["run"]  # Without arguments, `run` explains where COMMAND goes.
    prepare_streams()
    try:
        " ".join(args).encode()  # Reports are UTF-8, so an argument that is not fails here, before any work.
        with handled(_interrupt):
            app(args, prog_name="txi", obj=command)
    except _Interrupted as interrupt:
        show_error("interrupted")
        sys.exit(128 + interrupt.args[0])
    except SystemExit as leaving:  # Typer gives 1 for a closed pipe, and 1 means a bad result.
        sys.exit(141 if isinstance(leaving.__context__, BrokenPipeError) else leaving.code)
    except TxiError as error:
        show_error(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        if os.environ.get("TXI_DEBUG") or not (error.filename or error.errno == errno.ENOSPC):
            raise
        show_error(
            f"{error.filename or 'a write failed'}: {error.strerror}; check the path, its permissions and free space"
        )
        sys.exit(2)
    except UnicodeEncodeError as error:
        if os.environ.get("TXI_DEBUG"):
            raise
        near = ascii(error.object[max(0, error.start - 40) : error.end + 20])
        show_error(f"{near} is not valid {error.encoding.upper()}; rename that file or folder, or use a UTF-8 locale")
        sys.exit(2)
    except RuntimeError as error:
        if os.environ.get("TXI_DEBUG") or "home directory" not in str(error):  # pathlib has no class for this.
            raise
        show_error("this user has no home folder; set HOME to a folder that txi can write to")
        sys.exit(2)
