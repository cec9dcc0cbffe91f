"""txi's own cache (`TXI_CACHE`): building an entry atomically, listing and clearing. It is not the Hub's cache."""

import errno
import functools
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from txi_backend.core.display import show_bytes
from txi_backend.core.files import locked
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError

KINDS = ("no_weights", "merges", "engines", "overlays", "images")

_PARTIAL = ".partial"
_LOCK_WAIT_S = 6 * 3600.0


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    path: Path
    size_bytes: int


def entries(cache: Path) -> list[Entry]:
    """List the cache's entries, including those that a killed process left half-written (named `*.partial`)."""
    folders = [path for kind in KINDS for path in sorted((cache / kind).glob("*")) if path.is_dir()]
    return [Entry(path.parent.name, path.name, path, _size(path)) for path in folders]


def clear(entries: Iterable[Entry]) -> None:
    """Remove every entry that can be removed, then raise an error that lists the others."""
    problems = []
    for entry in entries:
        try:
            _remove(entry)
        except TimeoutError:
            problems.append(f"{entry.path} is being written by another txi; try again when that has finished")
        except OSError as error:
            problems.append(
                f"{entry.path}: {error.strerror}; an engine that ran as root may own files there, "
                "so remove the folder with sudo"
            )
    if problems:
        raise InputError("could not clear " + "\nnor ".join(problems))


def entry_path(cache: Path, kind: str, name: str, digest: str) -> Path:
    """Return an entry's folder. Its name is readable, and has no spaces that an engine's script could split on."""
    label = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[-60:].lstrip("-.") or "model"
    return cache / kind / f"{label}-{digest[:12]}"


def build_once(target: Path, build: Callable[[Path], None], reporter: Reporter) -> None:
    """Create `target` atomically, by having `build` fill an empty folder. A second process waits for the first."""
    if target.is_dir():
        return
    partial = _partial(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target, _LOCK_WAIT_S, reporter):
            if target.is_dir():
                return
            for stale in target.parent.glob(f"{target.name}@*{_PARTIAL}"):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except TimeoutError:
        raise LaunchError(f"another txi has been writing {target} for hours. Stop it, and try again.") from None
    except OSError as error:
        raise write_error(error, target.parents[1], "TXI_CACHE") from None


def is_disk_full(error: BaseException | str) -> bool:
    """Whether an error or a program's output reports a full disk. Rust libraries give only the text, with no errno."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def write_error(error: BaseException, folder: Path, variable: str) -> InputError:
    """Explain a failed write to the cache in `folder`, which the environment variable `variable` moves.

    A full disk is named by `folder`, because a failed write has no file name and a failed copy gives its source first.
    """
    if is_disk_full(error):
        return InputError(
            f"cannot write to {folder}: its disk is full, or your quota there is used up. "
            f"Free some space, or set {variable} to a folder on a larger disk."
        )
    cause = getattr(error, "strerror", None) or error
    path = Path(getattr(error, "filename2", None) or getattr(error, "filename", None) or folder)
    if not (path.is_relative_to(folder) or folder.is_relative_to(path)):
        return InputError(f"cannot use {path}: {cause}. Check that path and its permissions.")
    return InputError(f"cannot write {path}: {cause}. Fix that, or set {variable} to another folder.")


def require_space(folder: Path, needed: int, what: str, remedy: str) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed > free:
        raise InputError(f"{what} needs {show_bytes(needed)}, but {folder} has {show_bytes(free)} free. {remedy}")


def _partial(target: Path) -> Path:
    """Return this process's draft folder. A killed txi's child program may still be writing to an older one."""
    return target.with_name(f"{target.name}@{os.getpid()}{_PARTIAL}")


def _locked(target: Path, wait_s: float, reporter: Reporter) -> AbstractContextManager[None]:
    # The cache makes it say this only once.
    announce = functools.cache(lambda: reporter.say(f"Waiting for another txi that is writing {target}"))
    return locked(target.with_name(f".{target.name.partition('@')[0]}.lock"), wait_s, lambda _: announce())


def _remove(entry: Entry) -> None:
    path = entry.path
    if path.is_symlink():
        path.unlink()
    elif entry.kind in ("engines", "overlays"):
        if path.exists():
            shutil.rmtree(path)
    else:
        with _locked(path, 0, Reporter()):
            if not path.exists():
                return
            if not path.name.endswith(_PARTIAL):  # An interrupted removal must not look like a whole entry.
                path = path.rename(_partial(path))
            shutil.rmtree(path)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(OSError):
                total += Path(parent, file).lstat().st_size
    return total


def run_program(command: Sequence[str], folder: Path, deadline_s: float, what: str, remedy: str) -> None:
    """Run a program that builds an entry. `what` names the job in errors. No child process outlives the call."""
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        except OSError as error:
            raise InputError(f"{what} failed: cannot run {command[0]} ({error.strerror}). Install it again.") from None
        code = None
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(deadline_s)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(max(0, log.tell() - 20_000))
        output = mask(log.read().decode(errors="replace"))
    if code is None:
        raise LaunchError(f"{what} did not finish in {deadline_s:g} s, and was stopped. {remedy}", log=output)
    if code == -signal.SIGKILL:
        raise LaunchError(f"{what} was killed, most likely for lack of memory. Free some, and try again.", log=output)
    if code and is_disk_full(_last_error(output)):  # The caller knows which cache the program was writing to.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if code:
        raise InputError(f"{what} failed (exit code {code}):\n{_last_error(output)}\n{remedy}")


def _last_error(output: str) -> str:
    """Return the message that ends a Python traceback, or the last lines of any other output."""
    lines = [line for line in output.splitlines() if line.strip()]
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    if frames:
        lines = lines[frames[-1] :]
        lines = lines[next((index for index, line in enumerate(lines) if not line.startswith(" ")), 0) :][:8]
    return "\n".join(f"  {line[:300]}" for line in lines[-8:])
