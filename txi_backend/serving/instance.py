"""A server that txi started, whichever runtime runs it, and its log as lines that are safe to show."""

import re
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from txi_backend.core.channel import Channel
from txi_backend.core.secrets import log_masker, remember
from txi_backend.core.types import Notice, Reporter
from txi_backend.serving import router
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease
from txi_backend.serving.state import read_key, read_secrets

Usage = Callable[[], dict[str, float | None]]
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class Exit:
    code: int | None
    """None if the exit code is lost, as it is for a container that someone else removed."""
    oom_killed: bool = False


@dataclass(frozen=True)
class Member:
    """One replica of an endpoint. A single server is its own only member."""

    name: str
    url: str
    """It reaches this replica alone, takes the endpoint's key, and may end in a path."""
    gpus: tuple[str, ...]
    """The keys of its GPUs, where they are known."""
    usage: Callable[[], AbstractContextManager[Usage]]
    exit: Callable[[], Exit | None]
    kill: Callable[[], None] | None = None
    """Ends it at once, as a crash would. None where a scheduler runs it."""
    drain: Callable[[], None] | None = None
    """Stops it as a rollout would, whatever its router is doing. None where a scheduler runs it."""


def no_usage() -> AbstractContextManager[Usage]:
    return nullcontext(lambda: {"cpu_percent": None, "memory_bytes": None})


class Instance(ABC):
    """A container, a process or a cluster's workload. The defaults suit a server on this machine."""

    runtime: str
    """The name of its runtime."""
    lease: Lease
    started: bool
    """False if it was created but never run."""
    serves = True
    """False for a batch job that runs a whole benchmark, whose servers cannot be reached from outside."""
    is_router = False
    tunnelled = False
    """Whether `url` is a tunnel that ends with this process."""
    address: str | None = None
    """The URL at which a server on another machine answers without a tunnel: in its cluster, or on a published port."""
    route_warnings: tuple[Notice, ...] = ()
    """Warnings for the report about the network path to the server."""

    @property
    @abstractmethod
    def url(self) -> str | None:
        """The URL that this process can reach it at, or None until it has started."""

    @property
    def image_digest(self) -> str | None:
        return None

    @abstractmethod
    def exit(self) -> Exit | None:
        """How the server ended, or None while it can still serve. Each call asks the runtime."""

    @property
    def title(self) -> str:
        """What messages call it."""
        if self.lease.replica:
            return f"replica {self.lease.replica} of {self.lease.engine}"
        return "the router" if self.is_router else self.lease.engine

    def members(self) -> list[Member]:
        """Its replicas. Those inside a batch job are known only through their router."""
        if not self.lease.routing:
            return [Member(self.title, str(self.url), self.lease.gpus, self.usage, self.exit, drain=self.drain)]

        def exit_of(number: int) -> Exit | None:
            known = router.status(self.url)
            return Exit(None) if known and not known[number - 1].is_healthy else None

        numbers = range(1, self.lease.replicas + 1)
        urls = {number: router.replica_url(str(self.url), number) for number in numbers}
        return [
            Member(f"replica {number}", url, (), no_usage, partial(exit_of, number)) for number, url in urls.items()
        ]

    def dead_part(self) -> "tuple[Instance, Exit] | None":
        """A part that has ended, even if the others still serve, and how it ended."""
        return (self, ended) if (ended := self.exit()) else None

    def routed_requests(self) -> list[int] | None:
        """How many requests the router has sent to each member so far. None if there is none, or it does not answer."""
        known = router.status(self.url) if self.lease.routing else None
        return [replica.requests for replica in known] if known else None

    def router_usage(self) -> AbstractContextManager[Usage]:
        """As `usage`, for the router."""
        return no_usage()

    @abstractmethod
    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """The raw output in arbitrary chunks. Show it only through `log_lines`, which masks secrets."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the server and everything that it left. This does nothing if it is already gone."""

    def drain(self) -> None:  # noqa: B027 (a scheduler does this as part of `remove`)
        """Stop an endpoint that has been in use, and give its open requests up to `lease.stop_s` to finish."""

    def kill(self) -> None:
        """End it at once, as a crash would, and keep its log. Only the parts of a `Fleet` are asked to."""
        raise NotImplementedError

    def usage(self) -> AbstractContextManager[Usage]:
        """A context that yields a function, which reads the server's `cpu_percent` and `memory_bytes`."""
        return no_usage()

    def bring_up(self, launch: Launch, timeout_s: float, reporter: Reporter) -> dict[str, float]:
        """Finish a slow start, such as one on another machine, and return the seconds that each step took."""
        return {}

    def pending_reason(self) -> str | None:
        """Why a scheduler has not started it yet, or None if it is not waiting."""
        return None

    def result(self, reporter: Reporter, callbacks: Mapping[str, Callable[..., None]], stop: threading.Event) -> Any:
        """Follow a batch job, and return what its `Launch.work` returns. Setting `stop` interrupts the work."""
        raise NotImplementedError

    def detach(self) -> None:  # noqa: B027 (the watchdog alone ends a server on this machine)
        """Let the server outlive this process, until a time limit in its lease ends it."""

    def tend(self, interval_s: float) -> None:  # noqa: B027
        """Maintain an endpoint. The watchdog calls this repeatedly, and each call may take up to `interval_s`."""

    def lasting_url(self, wait_s: float = 0) -> str | None:
        """A URL that still works when this command has ended."""
        return self.url

    def forward(self, port: int = 0) -> str:
        """Open a tunnel to a `tunnelled` server, and return its loopback URL. It lasts as long as this process."""
        raise NotImplementedError

    def load_channels(
        self, count: int, workers: int, reporter: Reporter
    ) -> AbstractContextManager[tuple[str, list[Channel]]]:
        """Start load generators beside the server (see `runs_load`). Yield its URL for them, and a channel to each."""
        raise NotImplementedError


def local_url(bound_to: str, port: int | str) -> str:
    """The URL at which this machine reaches a port that is bound to the given address."""
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound_to, bound_to)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def followed(file: Path, tail: int | None, goes_on: Callable[[], bool]) -> Iterator[bytes]:
    """A log file, or its last lines, and then what is added to it while `goes_on`."""
    with suppress(FileNotFoundError):
        with file.open("rb") as log:
            yield from log if tail is None else deque(log, tail)
            position = log.tell()
        more = goes_on()
        while more:
            more = goes_on()
            time.sleep(0.1)
            with file.open("rb") as log:  # A network file system shows another machine's writes only on opening.
                log.seek(position)
                yield from log
                position = log.tell()


def log_lines(server: Instance, *, tail: int | None = None, follow: bool = False) -> Iterator[str]:
    """The log with secrets masked. Whole lines are masked, so a secret that spans two chunks is still found."""
    remember(read_key(server.lease.token), *read_secrets(server.lease.token).values())
    mask = log_masker()
    yield from (mask(_clean(line)) for line in whole_lines(server.logs(tail=tail, follow=follow)))


def whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        yield from lines
    if rest:
        yield rest


def _clean(line: bytes) -> str:
    # A progress bar redraws its line after each carriage return, so keep only the last version.
    return _CONTROLS.sub("", line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))


def recent_log(server: Instance) -> str:
    """The end of the log, long enough to diagnose a failure."""
    return "\n".join(log_lines(server, tail=2000))
