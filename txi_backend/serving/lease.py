"""A lease says who started a server and how long it may live. It is stored with the server, in labels or a file."""

import os
import pwd
import re
import secrets
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from txi_backend.core.types import Dialect, Notice, TaskKind
from txi_backend.errors import InputError
from txi_backend.serving.launch import Launch


class ProcessId(msgspec.Struct, frozen=True):
    """Identifies one process, even after its pid has been reused."""

    machine: str
    pid: int
    born: str


class Lifetime(msgspec.Struct, frozen=True):
    """The name and time limits of a server that outlives its command, as `txi up` asks for."""

    name: str
    ttl_s: float | None
    idle_timeout_s: float | None
    fingerprint: str


class Lease(msgspec.Struct, frozen=True):
    token: str
    name: str
    user: str
    owner: ProcessId
    model: str
    engine: str
    job: TaskKind
    dialect: Dialect
    port: int
    health_path: str
    terms: Lifetime | None = None
    """None for a server that ends with its owner."""
    expires_at: float | None = None
    image: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    random_weights: bool = False
    gpus: tuple[str, ...] = ()
    warnings: tuple[Notice, ...] = ()
    tokens_per_s_bound: float | None = None
    stop_s: int = 5
    """How long `Instance.drain` waits. Servers of releases without this field were not set up to drain."""
    replicas: int = 1
    routing: str | None = None
    """Set if a router is in front of the replicas. The router then holds the endpoint's own lease."""
    replica: int | None = None
    """In the copy that one of those replicas holds, its number from 1."""

    @property
    def part_token(self) -> str:
        """Unlike `token`, this differs between the parts of one endpoint."""
        return f"{self.token}-{self.replica}" if self.replica else self.token


def current_user() -> str:
    """The user whose endpoints `ps` and `down` see. It includes the host name, since many machines share `root`."""
    if chosen := os.environ.get("TXI_USER"):
        return chosen
    try:
        login = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        login = str(os.getuid())
    return f"{login}@{socket.gethostname()}"


def this_machine() -> str:
    """An identifier of this boot and pid namespace. Pids can be compared only where it is equal."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()


def _birth(pid: int) -> str | None:
    """The process's start time, or None once it has ended."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # Unlike create_time(), ticks since boot do not change when the clock is set.
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return str(process.create_time())
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return None


def identify(pid: int) -> ProcessId:
    return ProcessId(this_machine(), pid, _birth(pid) or "")


def has_ended(process: ProcessId) -> bool:
    """Whether the process has provably ended. One on another machine, or hidden from this user, may be alive."""
    if process.machine != this_machine():
        return False
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    try:
        return _birth(process.pid) != process.born
    except psutil.AccessDenied:
        return False


def is_abandoned(lease: Lease, *, started: bool) -> bool:
    if lease.expires_at is not None and lease.expires_at < time.time():
        return True
    return (lease.terms is None or not started) and has_ended(lease.owner)


def default_name(model: str) -> str:
    stem = model.rstrip("/").rpartition("/")[2].lower()
    return re.sub(r"[^a-z0-9]+", "-", stem)[:40].strip("-") or "server"


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise InputError(f"{name!r} cannot name an endpoint; use up to 63 letters, digits, dots, dashes or underscores")
    return name


def new_lease(launch: Launch, lifetime: Lifetime | None) -> Lease:
    token, model = secrets.token_hex(8), launch.model
    return Lease(
        token=token,
        name=lifetime.name if lifetime else f"{default_name(model.name)}-{token[:6]}",
        user=current_user(),
        owner=identify(os.getpid()),
        model=model.name,
        engine=launch.engine,
        job=model.job,
        dialect=launch.dialect,
        port=(launch.front or launch).port,
        health_path=launch.health_path,
        terms=lifetime,
        expires_at=time.time() + lifetime.ttl_s if lifetime and lifetime.ttl_s else None,
        image=launch.image,
        revision=model.revision,
        tokenizer=str((model.tokenizer or model).path),
        random_weights=model.source == "no_weights",
        gpus=tuple(gpu.key for gpu in launch.gpus),
        warnings=launch.warnings,
        tokens_per_s_bound=launch.tokens_per_s_bound,
        stop_s=launch.stop_s,
        replicas=launch.replicas,
        routing=launch.routing,
    )


def replica_lease(lease: Lease, member: Launch, number: int) -> Lease:
    return msgspec.structs.replace(lease, replica=number, port=member.port, gpus=tuple(gpu.key for gpu in member.gpus))


def claim(name: str, stack: ExitStack) -> socket.socket | None:
    """Reserve a GPU or a port until a lease shows that it is in use. Return None if another launch holds it.

    A claim is a name in Linux's abstract socket namespace: any user can take it, only one at a time, and it ends with
    its holder. On other systems every claim succeeds.
    """
    holder = stack.enter_context(socket.socket(socket.AF_UNIX))
    try:
        if sys.platform == "linux":
            holder.bind(f"\0txi {name}"[:100])
    except OSError:
        return None
    return holder
