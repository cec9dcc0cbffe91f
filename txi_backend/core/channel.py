"""Messages and files over a socket, between txi and its own workers or pods. Every failure is an `OSError`."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import msgspec

from txi_backend import __version__

POD_PORT = 47017
"""Where a pod of txi's listens. It binds loopback, so only someone who may port-forward to it can reach it."""
WAITING = "Waiting for txi"
"""The log line by which a pod says that it listens."""
_CHUNK_BYTES = 1 << 20


class Channel:
    """One end of a connection. A read or a write fails once it has waited for `silence_s`."""

    def __init__(self, sock: socket.socket, silence_s: float | None) -> None:
        sock.settimeout(silence_s)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        self.socket.sendall(len(data).to_bytes(4) + data)

    def receive(self, kind: Any = Any) -> Any:
        data = read_exactly(self.socket, int.from_bytes(read_exactly(self.socket, 4)))
        try:
            return msgspec.msgpack.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"the other end runs another build of txi ({error})") from None

    def is_readable(self, timeout_s: float) -> bool:
        poll = select.poll()  # `select` itself fails on descriptors above 1023.
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(timeout_s * 1000))

    def send_file(self, file: IO[bytes], sent: Callable[[int], None] = lambda size: None) -> None:
        while chunk := file.read(_CHUNK_BYTES):
            self.send(chunk)
            sent(len(chunk))
        self.send(b"")

    def receive_file(self, file: IO[bytes]) -> None:
        while chunk := self.receive(bytes):
            file.write(chunk)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def read_exactly(sock: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := sock.recv(min(size - len(data), _CHUNK_BYTES))):
            raise ConnectionError("the connection was closed")
        data += part
    return data


def answer(wait_s: float, silence_s: float) -> Channel:
    """In a pod: wait for txi to connect, and greet it with this build's version."""
    with socket.create_server(("127.0.0.1", POD_PORT)) as listener:
        listener.settimeout(wait_s)
        print(WAITING, flush=True)
        channel = Channel(listener.accept()[0], silence_s)
    channel.send(__version__)
    return channel
