"""The cache folder, atomic writes, file locks and the limit on open files."""

import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from txi_backend.errors import InputError

FOLDER_LOCK = ".txi.lock"


def cache_dir() -> Path:
    """The folder for what txi generates and can generate again."""
    try:
        if chosen := os.environ.get("TXI_CACHE"):
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "txi"
    except RuntimeError:
        raise InputError(
            "txi found no home folder to keep its cache in; set TXI_CACHE to the full path of a writable folder"
        ) from None


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a new file that replaces `path` when the block ends, so that no reader or crash ever sees a part of it.

    The file has the permissions `mode` from its first byte. A failure raises `OSError` and leaves the old file.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, *chunks: bytes) -> None:
    """Replace a file in one step, or raise `InputError`."""
    try:
        with replacing(path) as file:
            file.writelines(chunks)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; check the folder and its free space") from None


@contextmanager
def locked(
    path: Path, wait_s: float = 0, waiting: Callable[[float], None] = lambda _: None, busy: Exception | None = None
) -> Iterator[None]:
    """Hold an exclusive lock on a folder or a lock file, or after `wait_s` raise `busy`, by default a `TimeoutError`.

    While another process holds the lock, `waiting` is called with the seconds waited so far. The lock ends when its
    holder dies. A folder is locked through a file in it, since NFS locks only files that are open for writing.
    """
    from filelock import FileLock, Timeout  # The watchdog imports this module, and must start quickly.

    file, began = path / FOLDER_LOCK if path.is_dir() else path, time.monotonic()
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(FileLock(file, timeout=min(wait_s, 0.1)))
                break
            except Timeout:
                if (waited_s := time.monotonic() - began) >= wait_s:
                    raise busy or TimeoutError from None
            except OSError as error:
                raise InputError(
                    f"cannot lock {file}: {error.strerror}; use a folder that you can write to, and that allows locks"
                ) from None
            waiting(waited_s)
        if file != path:  # It is removed while still held, and filelock takes no lock on a removed file.
            stack.callback(file.unlink, missing_ok=True)
        yield


def raise_open_files(wanted: int) -> int:
    """Raise this process's soft limit on open files toward `wanted`, and return the limit. Children inherit it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (2**31 if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft < (raised := min(wanted, hard)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, limits[1]))
            return raised
    return soft
