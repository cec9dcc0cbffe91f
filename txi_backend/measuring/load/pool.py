"""Opens connections, straight to the server whatever the proxy variables say, and keeps the idle ones."""

import asyncio
import errno
import ssl
from collections.abc import Callable
from urllib.parse import urlsplit

from txi_backend.core.files import raise_open_files
from txi_backend.measuring.load.connection import Connection, Owner
from txi_backend.protocols.failures import ReplyError

_SPARE_FILES = 100
_MOST_FILES = 65_536
_AT_ONCE = 32  # More could overflow the server's listen queue, which costs a second.
_AHEAD_S = 10.0
_MOST_SPARES = 32
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)


def connection_limit(wanted: int) -> int:
    """How many connections one process may open, after raising its soft limit toward `wanted`."""
    # Twice as many, since a connection that closes overlaps the one that replaces it.
    files = max(min(2 * wanted, _MOST_FILES), wanted if wanted < 2**20 else 0)
    return max(raise_open_files(files + _SPARE_FILES) - _SPARE_FILES, 1)


class Pool:
    def __init__(self, url: str, owner: Owner) -> None:
        parts = urlsplit(url)
        self._owner = owner
        self._name = self._host = parts.hostname or ""
        self._port = parts.port or (443 if parts.scheme == "https" else 80)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.idle: dict[Connection, None] = {}
        self.opening: dict[Connection, asyncio.Task[None]] = {}
        self._stays_open: dict[int, bool] = {}
        self._vector_sizes: dict[int, int] = {}

    async def open_ahead(self, count: int, timeout_s: float, stopped: Callable[[], bool]) -> None:
        """Open connections before a stage. It stops at the first failure, which the requests will then record."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + min(timeout_s, _AHEAD_S)
        opened = 0
        while opened < count and len(self.idle) == opened:
            batch = min(_AT_ONCE, count - opened) if opened else 1  # The first one resolves the name for all.
            opened += batch
            for _ in range(batch):
                self.open()
            while self.opening:
                if stopped() or loop.time() > deadline:
                    return
                await asyncio.wait(self.opening.values(), timeout=0.05)

    def take(self) -> Connection:
        """The connection used last, which the server is least likely to be closing; or a new one."""
        if not self._stays_open.get(200, True):
            return self._take_unused()
        while self.idle:
            connection = self.idle.popitem()[0]
            if not connection.closed and not connection.transport.is_closing():
                return connection
        return self.open()

    def open(self) -> Connection:
        connection = Connection(self._owner, self._stays_open, self._vector_sizes)
        self.opening[connection] = asyncio.get_running_loop().create_task(self._connect(connection))
        return connection

    def abandon(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        if task := self.opening.pop(connection, None):
            task.cancel()

    async def close(self) -> None:
        for connection in [*self.idle, *self.opening]:
            connection.close()
            self.abandon(connection)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=1)
        await asyncio.sleep(0)

    def _take_unused(self) -> Connection:
        """A fresh connection, for a server that takes one request on each. The next is opened ahead of its request.

        The oldest goes first: a server with a thread per connection may not read a newer one while an older one idles.
        """
        while self.idle:
            connection = next(iter(self.idle))
            del self.idle[connection]
            if not (connection.served or connection.closed or connection.transport.is_closing()):
                break
            connection.close()
        else:
            late = [c for c in self.opening if not (c.busy or c.closed)]
            connection = late[0] if late else self.open()
            if 0 < len(late) < _MOST_SPARES:  # They were too few to be ready in time.
                self.open()
        self.open()
        return connection

    async def _connect(self, connection: Connection) -> None:
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: connection,
                self._host,
                self._port,
                ssl=self._tls,
                server_hostname=self._name if self._tls else None,
            )
        except OSError as error:
            self.opening.pop(connection, None)
            cause = "client_limit" if error.errno in _OUR_LIMITS else "connect"
            connection.fail(ReplyError(cause, f"cannot connect to {self._name}:{self._port}: {error}"))
            return
        self.opening.pop(connection, None)
        if not connection.closed:
            self._host = (transport.get_extra_info("peername") or [self._host])[0]
            if not connection.busy:
                self.idle[connection] = None
