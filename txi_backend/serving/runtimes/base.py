"""What every runtime offers, and nothing about engines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from txi_backend.config.values import Reporter
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease

Usage = Callable[[], dict[str, float | None]]


@dataclass(frozen=True)
class Exit:
    code: int | None
    """None when it is lost, as for a container that someone else removed."""
    oom_killed: bool = False


class Server(Protocol):
    """A container, process or workload that txi made."""

    lease: Lease
    runtime: str

    @property
    def url(self) -> str | None:
        """None until it has started."""

    @property
    def image_digest(self) -> str | None: ...

    @property
    def started(self) -> bool:
        """False for one that was created and never run."""

    def exit(self) -> Exit | None:
        """None while it runs. Asks the runtime each time."""

    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """Raw output, cut anywhere. Show it only through `serving.logs`, which masks it."""

    def usage(self) -> AbstractContextManager[Usage]:
        """A reader of `cpu_percent` and `memory_bytes` that never blocks."""

    def remove(self) -> None:
        """Leaves nothing behind. Harmless when it is already gone."""


class Runtime(Protocol):
    @property
    def name(self) -> str:
        """What `open_runtime` takes."""

    def prepare(self, launch: Launch, reporter: Reporter) -> None:
        """Make sure that the image or the program is there."""

    def start(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> Server:
        """If this raises, `servers(lease.token)` finds what it left. A process keeps `inherit` open."""

    def servers(self, token: str | None = None) -> Sequence[Server]:
        """All that txi made here, for any user, or the one with this token."""


def local_url(bound_to: str, port: int | str) -> str:
    """How this machine reaches a port that is bound to the given address."""
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound_to, bound_to)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
