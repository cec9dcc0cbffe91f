"""Replicas and their router as one endpoint. Each part is an instance of the runtime, and all share one token.

The router is created first and removed last, because containers use its network.
"""

import queue
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from txi_backend.core.concurrency import in_thread, map_in_threads
from txi_backend.core.types import Reporter
from txi_backend.serving import router
from txi_backend.serving.instance import Exit, Instance, Member, Usage, no_usage, whole_lines
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease, replica_lease
from txi_backend.serving.runtimes.base import Runtime

_THREADS = 8


def start_fleet(runtime: Runtime, launch: Launch, lease: Lease, inherit: Sequence[int]) -> "Fleet":
    """Start every part without waiting for any, so that the replicas load together."""
    assert launch.front
    parts = [runtime.start(launch.front, lease, ())]
    for number, member in enumerate(launch.members, 1):
        parts.append(runtime.start(member, replica_lease(lease, member, number), inherit))
    return Fleet(parts)


def gathered(parts: Iterable[Instance]) -> list[Instance]:
    """The endpoints that these containers or processes make up."""
    by_token = defaultdict(list)
    for part in parts:
        by_token[part.lease.token].append(part)
    return [Fleet(found) if found[0].lease.routing else found[0] for found in by_token.values()]


class Fleet(Instance):
    """Any part may be missing: not yet created, or removed by someone else."""

    def __init__(self, parts: Sequence[Instance]) -> None:
        self._parts = sorted(parts, key=lambda part: part.lease.replica or 0)
        self._replicas = {part.lease.replica: part for part in self._parts if part.lease.replica}
        first = self._parts[0]
        self._front = None if first.lease.replica else first
        first.is_router = first is self._front
        self.runtime, self.lease = first.runtime, first.lease
        self._read()

    def _read(self) -> None:
        first = self._parts[0]
        self.started = all(part.started for part in self._parts)
        self.tunnelled, self.address, self.route_warnings = first.tunnelled, first.address, first.route_warnings

    @property
    def url(self) -> str | None:
        return self._front.url if self._front else None

    @property
    def image_digest(self) -> str | None:
        return self._parts[-1].image_digest

    def members(self) -> list[Member]:
        found = []
        for number in range(1, self.lease.replicas + 1):
            name, url = f"replica {number}", router.replica_url(str(self.url), number)
            if part := self._replicas.get(number):
                found.append(Member(name, url, part.lease.gpus, part.usage, part.exit, part.kill, part.drain))
            else:
                found.append(Member(name, url, (), no_usage, lambda: Exit(None)))
        return found

    def exit(self) -> Exit | None:
        if ended := self._front.exit() if self._front else Exit(None):
            return ended
        for part in self._replicas.values():
            if not (ended := part.exit()):
                return None
        return ended

    def dead_part(self) -> tuple[Instance, Exit] | None:
        for part in self._parts:
            if ended := part.exit():
                return part, ended
        return None if len(self._parts) > self.lease.replicas else (self, Exit(None))

    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """Each part's log under a heading, with those that have ended last. `follow` mixes them as they are written."""
        parts = sorted(self._parts, key=lambda part: part.exit() is not None)
        lines = _as_written(parts, tail) if follow else ((p, line) for p in parts for line in _lines(p, tail, False))
        last = None
        for part, line in lines:
            if part is not last:
                last = part
                yield f"==> {part.title} <==\n".encode()
            yield line

    @contextmanager
    def usage(self) -> Iterator[Usage]:
        with ExitStack() as stack:
            readers = [stack.enter_context(part.usage()) for part in self._replicas.values()]

            def read() -> dict[str, float | None]:
                readings = [reader() for reader in readers]
                values = {name: [each[name] for each in readings] for name in ("cpu_percent", "memory_bytes")}
                return {name: None if None in each else sum(filter(None, each)) for name, each in values.items()}

            yield read

    def router_usage(self) -> AbstractContextManager[Usage]:
        return self._front.usage() if self._front else no_usage()

    def bring_up(self, launch: Launch, timeout_s: float, reporter: Reporter) -> dict[str, float]:
        assert launch.front
        seconds: dict[str, float] = defaultdict(float)
        for part, own in zip(self._parts, (launch.front, *launch.members), strict=True):
            for step, spent in part.bring_up(own, timeout_s, reporter).items():
                seconds[step] += spent
        self._read()
        return dict(seconds)

    def detach(self) -> None:
        for part in self._parts:
            part.detach()

    def tend(self, interval_s: float) -> None:
        """Nothing can reach the replicas once the router has ended, so they are stopped to free their GPUs."""
        is_cut_off = not self._front or self._front.exit()
        for part in self._replicas.values():
            if is_cut_off and not part.exit():
                part.drain()
            elif not part.tunnelled:
                part.tend(interval_s)
        if self._front:
            self._front.tend(interval_s)

    def lasting_url(self, wait_s: float = 0) -> str | None:
        return self._front.lasting_url(wait_s) if self._front else None

    def forward(self, port: int = 0) -> str:
        return self._parts[0].forward(port)

    def drain(self) -> None:
        if self._front:  # It takes no new request, and ends when the open ones have.
            self._front.drain()
        map_in_threads(lambda part: part.drain(), list(self._replicas.values()), _THREADS)

    def remove(self) -> None:
        with ExitStack() as stack:  # A part that cannot be removed must not keep the others.
            if self._front:
                stack.callback(self._front.remove)
            for removal in [in_thread(part.remove) for part in self._replicas.values()]:
                stack.callback(removal.result)


def _lines(part: Instance, tail: int | None, follow: bool) -> Iterator[bytes]:
    yield from (line + b"\n" for line in whole_lines(part.logs(tail=tail, follow=follow)))
    if ended := part.exit():
        yield f"txi: {part.title} has exited{'' if ended.code is None else f' with code {ended.code}'}\n".encode()


def _as_written(parts: Sequence[Instance], tail: int | None) -> Iterator[tuple[Instance, bytes]]:
    waiting: queue.Queue[tuple[Instance, bytes] | None] = queue.Queue(1000)

    def copy(part: Instance) -> None:
        try:
            for line in _lines(part, tail, True):
                waiting.put((part, line))
        finally:
            waiting.put(None)

    copies = [in_thread(partial(copy, part)) for part in parts]
    for _ in copies:
        yield from iter(waiting.get, None)
    for each in copies:
        each.result()
