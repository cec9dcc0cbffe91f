"""Results go to standard output; messages and progress to standard error. Text is never read as markup."""

import errno
import io
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from txi_backend.core.secrets import mask, mask_tree

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live
    from rich.progress import Progress

    from txi_backend.core.types import Reporter

_LOGGED_PROGRESS_S = 10.0
_lock = threading.RLock()
_bar: "Progress | None" = None
_table: "Live | None" = None


class _Terminal(io.FileIO):
    """Drops what is written once the terminal has closed, so that the run is still saved and cleaned up."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)


def prepare_streams() -> None:
    """Set up the output so that neither a closed terminal nor a character that the locale lacks ends a command."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            if stream.isatty():
                terminal = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
                stream = io.TextIOWrapper(terminal, stream.encoding, line_buffering=True)
                setattr(sys, name, stream)
            stream.reconfigure(errors="backslashreplace")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    _clear_progress()
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 160)


def plain(text: str) -> str:
    """The text without secrets or control characters."""
    from txi_backend.core.display import printable

    return "\n".join(map(printable, text.split("\n")))


def say(line: str) -> None:
    _clear_progress()
    with suppress(OSError):  # A closed terminal must not get in the way of the clean-up.
        print(plain(mask(line)), file=sys.stderr, flush=True)


def show_error(message: str) -> None:
    say(f"error: {message}")


def show_json(value: Any, *, masked: bool = True) -> None:
    import msgspec

    data = msgspec.to_builtins(value, enc_hook=str)
    _clear_progress()
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(mask_tree(data) if masked else data) + b"\n")  # UTF-8 in any locale.
    sys.stdout.buffer.flush()


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print columns without wrapping, so that a name or a URL can be copied or cut out by a script."""
    cells = [list(header), *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _clear_progress() -> None:
    global _bar, _table
    with _lock:
        if drawn := _bar or _table:
            with suppress(OSError):
                drawn.stop()
        _bar = _table = None


def _draw_table(title: str, rows: list[list[str]]) -> None:
    """Draw a table that stays below the messages, until the next one replaces it."""
    global _table
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    table = Table(*rows[0], title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*(Text(plain(cell)) for cell in row))
    with _lock, suppress(OSError):
        if not _table:
            quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
            _table = Live(console=console(stderr=True), transient=True, **quiet)  # type: ignore[arg-type]
            _table.start()
        _table.update(table, refresh=True)


def _draw_progress(label: str, done: float, total: float | None) -> None:
    """Draw the bar in the calling thread, since a thread of its own would compete with the load."""
    global _bar
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    with _lock:
        if not _bar or _bar.tasks[0].description != plain(label):
            screen = console(stderr=True)
            columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
            _bar = Progress(
                *columns,
                TimeElapsedColumn(),
                console=screen,
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            _bar.add_task(plain(label), total=total)
            _bar.start()
        _bar.update(_bar.task_ids[0], completed=done, total=total, refresh=True)


@contextmanager
def reporting() -> Iterator["Reporter"]:
    """A reporter that shows progress as a live bar on a terminal, and as an occasional line elsewhere."""
    from txi_backend.core.types import Reporter

    live = sys.stderr.isatty()
    shown_at = time.monotonic()

    def progress(label: str, done: float, total: float | None) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= (0.2 if live else _LOGGED_PROGRESS_S):
            shown_at = time.monotonic()
            if live:
                _draw_progress(label, done, total)
            else:
                say(f"{label}: {min(done / total, 1):.0%}" if total else f"{label}...")

    try:
        table = _draw_table if live else None
        yield Reporter(say, progress, lambda notice: say(f"warning: {notice.message}"), table=table)
    finally:
        _clear_progress()
