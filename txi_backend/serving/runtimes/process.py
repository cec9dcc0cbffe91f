"""Runs a launch as a process on this machine. Each server has a private folder for its lease and log."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from txi_backend.core.files import raise_open_files
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving import router
from txi_backend.serving.devices.cores import confined_to
from txi_backend.serving.facts import OPEN_FILES
from txi_backend.serving.instance import Exit, Instance, Usage, followed, local_url
from txi_backend.serving.launch import SCRATCH_VARIABLE, Launch, wrapped
from txi_backend.serving.lease import Lease, ProcessId, claim, has_ended, identify, this_machine
from txi_backend.serving.runtimes.base import Runtime
from txi_backend.serving.runtimes.fleet import gathered
from txi_backend.serving.runtimes.process_tree import (
    SERVER_MARK,
    ask_to_end,
    end_tree,
    find_tree,
    kill_tree,
    remove_segments,
    segments_mapped_by,
    shared_segments,
)
from txi_backend.serving.state import state_dir, write_private

_STOP_GRACE_S, _ABANDONED_GRACE_S = 1.5, 0.5
"""How long a server may take to end once no request matters any more. An endpoint in use is drained first."""


class _Entry(msgspec.Struct):
    lease: Lease
    url: str
    process: ProcessId | None = None
    earlier_segments: set[int] | None = None
    """The inodes that were in /dev/shm before the start. They do not belong to the server, even if it uses them."""
    runtime: str = "process"
    scratch: str | None = None


def _home() -> Path:
    """The folder of this machine's servers. It is named by host, since a cluster's machines often share a home."""
    return state_dir() / "processes" / socket.gethostname()


def free_port() -> int:
    """A free port that the kernel will not give to anyone else for a minute, because it is left in TIME_WAIT."""
    for _ in range(10):
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname(), 5):
            listener.accept()[0].close()
            port = int(listener.getsockname()[1])
        with ExitStack() as stack:
            if _claim_port(port, stack):
                break
    return port


def _claim_port(port: int, stack: ExitStack) -> socket.socket | None:
    """A server binds its port only after it has loaded the model. Until then, only this claim shows it as taken."""
    return claim(f"port {port}", stack)


def scratch_folder(token: str) -> Path:
    """Where a container keeps its temporary files. It is on this machine's own disk, and goes with the server."""
    return Path(tempfile.gettempdir(), f"txi-{token}")


class Process(Instance):
    def __init__(self, entry: _Entry, child: subprocess.Popen[bytes] | None = None) -> None:
        self.runtime, self.lease, self.started = entry.runtime, entry.lease, entry.process is not None
        self._entry, self._process, self._child = entry, entry.process, child
        self._folder = _home() / entry.lease.part_token

    @property
    def url(self) -> str:
        return self._entry.url

    def exit(self) -> Exit | None:
        if self._child:
            code = self._child.poll()
            return None if code is None else Exit(128 - code if code < 0 else code)
        # An entry from before the last boot has another machine id, but on this host it has surely ended.
        ended = not self._process or self._process.machine != this_machine() or has_ended(self._process)
        return Exit(None) if ended else None

    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        return followed(self._folder / "server.log", tail, lambda: follow and self.exit() is None)

    @contextmanager
    def usage(self) -> Iterator[Usage]:
        seen: dict[psutil.Process, psutil.Process] = {}  # cpu_percent() needs the same object as last time.
        memory, memory_due = 0, 0.0

        def read() -> dict[str, float | None]:
            nonlocal memory, memory_due
            with suppress(psutil.Error):
                root, first = psutil.Process(self._process.pid if self._process else None), not seen
                members = [seen.setdefault(p, p) for p in (root, *root.children(recursive=True))]
                cpu = sum(member.cpu_percent() for member in members)
                # The kernel visits every page to answer this, so a large server is read less often.
                if not first and (began := time.monotonic()) >= memory_due:
                    memory = sum(map(_memory_share, members))
                    memory_due = began + 20 * (time.monotonic() - began)
                return {"cpu_percent": None if first else cpu, "memory_bytes": memory or None}
            return {"cpu_percent": None, "memory_bytes": None}

        read()
        yield read

    def tend(self, interval_s: float) -> None:
        """End a crashed server's workers, which would hold the GPU. Its log stays, as a crashed container's does."""
        if self.exit() and not (self._folder / "stopped").exists():
            self.stop()
            with suppress(OSError):
                (self._folder / "stopped").touch()

    def remove(self) -> None:
        self.stop()
        for folder in filter(None, (self._entry.scratch, str(self._folder))):
            shutil.rmtree(folder, ignore_errors=True)

    def drain(self) -> None:
        self.stop(drain_s=self.lease.stop_s)

    def kill(self) -> None:
        self.stop(kills=True)

    def stop(self, drain_s: float = 0, *, kills: bool = False) -> None:
        # A session's id is the pid of its first process, which is not reused while any process of the session lives.
        first = self._process
        ours = first and first.machine == this_machine() and identify(first.pid).born in (first.born, "")
        session, segments = first.pid if first and ours else None, set()
        if self._entry.earlier_segments is not None:
            pids = [process.pid for process in find_tree(SERVER_MARK, self.lease.part_token, session)]
            segments = segments_mapped_by(pids, writable=True) - self._entry.earlier_segments
        if kills:
            kill_tree(SERVER_MARK, self.lease.part_token, session)
        elif drain_s and session:
            ask_to_end(SERVER_MARK, self.lease.part_token, session, drain_s)
        grace_s = _ABANDONED_GRACE_S if self.lease.terms is None and has_ended(self.lease.owner) else _STOP_GRACE_S
        left = end_tree(SERVER_MARK, self.lease.part_token, session, leader_grace_s=grace_s)
        remove_segments(segments)
        if left:
            raise LaunchError(f"the server's processes {left} survived SIGKILL; they may be stuck in a driver.")
        if self._child:
            self._child.poll()


def _memory_share(process: psutil.Process) -> int:
    """The process's PSS, which splits shared pages among their users. A sum of RSS would count them repeatedly."""
    with suppress(psutil.AccessDenied, AttributeError):  # Only Linux has it.
        return int(process.memory_full_info().pss)
    return int(process.memory_info().rss)


class ProcessRuntime(Runtime):
    """A subclass may wrap the server in another program. `instances` finds the servers of all of them."""

    def prepare(self, launch: Launch, reporter: Reporter) -> None:
        self.provide(launch, reporter)
        if all(server.lease.port != launch.port for server in self.instances()):  # A txi server may be about to go.
            _check_port(launch)

    def provide(self, launch: Launch, reporter: Reporter) -> None:
        """Make sure that what `command` runs is available."""
        if launch.program[0] == sys.executable:
            packages = ("torch", "transformers", "starlette", "uvicorn", "prometheus_client")
            if not all(map(importlib.util.find_spec, packages)):
                raise LaunchError(
                    "the built-in server needs PyTorch and transformers. Install them from where you installed txi: "
                    "pip install 'txi-backend[builtin]', or in a checkout pip install '.[builtin]'"
                )
        elif launch.engine == router.PROGRAM and not router.installed():
            raise LaunchError(
                f"{'the queue limit needs' if launch.admits else 'replicas need'} HAProxy 2.6 or later as the router, "
                "and haproxy is not on PATH. "
                "Install it, as with `apt-get install haproxy`, or use --runtime docker"
            )
        elif not _which(launch.program[0]):
            raise LaunchError(f"{launch.program[0]} is not on PATH. Install {launch.engine}, or use --runtime docker")

    def command(self, launch: Launch, token: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """The command line and the whole environment that start the server with the variables in `env`."""
        inherited = {name: value for name, value in os.environ.items() if name not in launch.unset_env}
        return [*launch.program, *launch.args], {**inherited, **env}

    def start(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> Process:
        _check_port(launch)
        with ExitStack() as stack:
            if (held := _claim_port(launch.port, stack)) is None:
                raise LaunchError(f"another server of txi's has port {launch.port}. Pick another, or leave it unset.")
            return self._spawn(launch, lease, [*inherit, held.fileno()])

    def _spawn(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> Process:
        folder = _home() / lease.part_token
        url, scratch = local_url(launch.publish_host, launch.port), str(scratch_folder(lease.part_token))
        entry = _Entry(lease, url, None, set(shared_segments()), launch.runtime, scratch if launch.image else None)
        write_private(folder / "entry.json", msgspec.json.encode(entry))
        own = {"PYTHONUNBUFFERED": "1", **launch.env, **launch.secret_env, SERVER_MARK: lease.part_token}
        if not launch.image:
            own[SCRATCH_VARIABLE] = str(folder)
            launch = replace(launch, program=(_located(launch.program[0]), *launch.program[1:]))
        (name, *args), env = self.command(wrapped(launch), lease.part_token, own)
        program = _located(name)
        raise_open_files(OPEN_FILES)
        try:
            with (folder / "server.log").open("ab") as log, confined_to(launch.placement.cpus):
                child = subprocess.Popen(
                    [program, *args],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=env,
                    cwd=folder,  # TGI's router writes into its working folder.
                    pass_fds=inherit,
                    start_new_session=True,
                )
        except OSError as error:
            raise LaunchError(f"could not run {program}: {error.strerror}. Check that it runs by hand.") from None
        entry.process = identify(child.pid)
        write_private(folder / "entry.json", msgspec.json.encode(entry))
        return Process(entry, child)

    def instances(self, token: str | None = None) -> list[Instance]:
        found = []
        for path in _home().glob(f"{token or ''}*/entry.json"):
            with suppress(OSError, msgspec.DecodeError):
                found.append(Process(msgspec.json.decode(path.read_bytes(), type=_Entry)))
        return gathered(found)


def _located(program: str) -> str:
    """The program's absolute path, since the server has another working folder and may have another PATH."""
    return str(Path(_which(program) or program).absolute())


def _which(program: str) -> str | None:
    return router.installed() if program == router.PROGRAM else shutil.which(program)


def _check_port(launch: Launch) -> None:
    """Refuse a port that is in use, because its holder would answer the health check in place of the server."""
    kind = socket.AF_INET6 if ":" in launch.publish_host else socket.AF_INET
    try:
        socket.create_server((launch.publish_host, launch.port), family=kind).close()
    except OSError as error:
        raise LaunchError(
            f"cannot listen on {launch.publish_host}:{launch.port}: {error.strerror}. "
            "Pick another address or port, or leave `ports` unset."
        ) from None
