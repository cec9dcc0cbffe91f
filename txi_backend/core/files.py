"""The cache folder, atomic writes, file locks and the limit on open files."""

import fcntl
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from txi_backend.errors import InputError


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

    While another process holds the lock, `waiting` is called with the seconds waited so far. The kernel frees a lock
    when its holder dies. A lock file is created if needed and never removed, since that could admit two holders.
    """
    is_folder, began = path.is_dir(), time.monotonic()
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if (waited_s := time.monotonic() - began) >= wait_s:
                    raise busy or TimeoutError from None
            except OSError:
                if is_folder:  # Some network file systems cannot lock a folder.
                    break
                raise
            waiting(waited_s)
            time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)


def raise_open_files(wanted: int) -> int:
    """Raise this process's soft limit on open files toward `wanted`, and return the limit. Children inherit it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (2**31 if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft < (raised := min(wanted, hard)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, limits[1]))
            return raised
    return soft
