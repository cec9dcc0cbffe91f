"""Finds and ends every process that descends from one that txi started, and removes the shared memory they leave."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGTERM

import psutil

SERVER_MARK = "TXI_SERVER_TOKEN"
COMMAND_MARK = "TXI_COMMAND_TOKEN"
_SHARED_MEMORY = Path("/dev/shm")


def find_tree(mark: str, token: str, session: int | None = None) -> list[psutil.Process]:
    """The processes that inherited the variable `mark` or are in the session, with their descendants.

    No single test is enough: workers leave their process group, overwrite their environment, or are orphaned.
    """
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session or _environment(process).get(mark) == token:
                found |= {process, *process.children(recursive=True)}
    return _alive(list(found))


def _environment(process: psutil.Process) -> dict[str, str]:
    """The process's environment. It is empty during an exec, so a new and busy process gets a moment to finish."""
    deadline = time.monotonic() + 0.3
    while not (found := process.environ()) and time.monotonic() < deadline:
        busy = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        if not busy or time.time() - process.create_time() > 10:
            return process.environ()
        time.sleep(0.005)
    return found


def _alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                alive.append(process)
    return alive


def _signal(processes: list[psutil.Process], number: int, timeout_s: float) -> list[psutil.Process]:
    """Send the signal, and return the processes that are still alive after the timeout.

    Unlike psutil's own wait, this reaps nothing and counts a zombie as ended.
    """
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
    deadline = time.monotonic() + timeout_s
    while (processes := _alive(processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes


def end_tree(
    mark: str, token: str, session: int | None = None, *, grace_s: float = 0.7, leader_grace_s: float = 0
) -> list[int]:
    """End the processes with SIGTERM, then SIGKILL, and return the pids that survived.

    The session's leader is asked first, and gets `leader_grace_s` to stop its own workers cleanly.
    """
    members = find_tree(mark, token, session)
    leader = _signal([process for process in members if process.pid == session], SIGTERM, leader_grace_s)
    stubborn = leader + _signal([process for process in members if process.pid != session], SIGTERM, grace_s)
    deadline = time.monotonic() + 30
    while (stubborn := list({*_alive(stubborn), *find_tree(mark, token, session)})) and time.monotonic() < deadline:
        _signal(stubborn, SIGKILL, 1)
    return [process.pid for process in stubborn]


def kill_tree(mark: str, token: str, session: int | None) -> None:
    _signal(find_tree(mark, token, session), SIGKILL, 1)


def ask_to_end(mark: str, token: str, session: int, timeout_s: float) -> None:
    """Send SIGTERM to the server's first process alone, so that its workers go on working, and wait for its end."""
    members = find_tree(mark, token, session)
    with suppress(psutil.Error, OSError):
        first = [process for process in members if process.pid == session]
        if first and first[0].name() == "srun":  # At SIGTERM it would kill its task, which Slurm started elsewhere.
            tasks = [process for process in members if os.getsid(process.pid) != session]
            first = sorted(tasks, key=psutil.Process.create_time)[:1]
        _signal(first, SIGTERM, timeout_s)


def shared_segments() -> dict[int, Path]:
    """The files in /dev/shm by inode. A semaphore is mapped under a temporary name, so names would not match."""
    with suppress(OSError), os.scandir(_SHARED_MEMORY) as entries:
        return {entry.inode(): Path(entry.path) for entry in entries if entry.is_file(follow_symlinks=False)}
    return {}


def segments_mapped_by(pids: Iterable[int], *, writable: bool = False) -> set[int]:
    """The inodes in /dev/shm that these processes have mapped; with `writable`, only as shared, writable memory."""
    inodes = set()
    for pid in pids:
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
                if b" /dev/shm/" in line:
                    _, mode, _, _, inode, *_ = line.split()
                    if not writable or mode == b"rw-s":
                        inodes.add(int(inode))
    return inodes


def remove_segments(inodes: Collection[int]) -> None:
    """Remove those of these segments that still exist, belong to this user, and are mapped by no process."""
    left = {inode: path for inode, path in shared_segments().items() if inode in inodes}
    for inode in left.keys() - segments_mapped_by(psutil.pids() if left else ()):
        with suppress(OSError):
            if left[inode].stat().st_uid == os.geteuid():
                left[inode].unlink()
