"""One keep-alive connection and the request on it. `data_received` runs for every token: keep it short.

The clock is read once per read, before anything is parsed. Each request gets one `finished` call when its outcome
is known, then one `released` call when the connection is free or gone.
"""

import asyncio
import fcntl
import termios
from time import monotonic_ns
from typing import Any, Protocol

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from txi_backend.measuring.load.request_queue import Prepared
from txi_backend.measuring.load.spans import gaps_between, token_times
from txi_backend.measuring.load.timing import FirstTokenPoller
from txi_backend.protocols import rate_limits
from txi_backend.protocols.failures import UNREADABLE, ReplyError, compression, status_error
from txi_backend.protocols.replies import Reply, decode_reply
from txi_backend.protocols.streams import Stream, open_stream, read_string
from txi_backend.protocols.vectors import Outline

# Limits on a reply's size. They are far above any real reply, but bound the memory that endless ones can take.
_REFUSAL_BYTES, _BASE_BYTES, _TOKEN_BYTES, _VECTOR_BYTES = 500_000, 1_500_000, 4096, 1_200_000
_ECHO_TIMES = 32  # A reply may repeat its request, even token by token with probabilities.
_UNSTATED_TOKENS = 32_768
_MOST_FRAMES = 24
_CLOSES_WITHIN_US = 500_000  # A close this soon after a reply may belong to that reply.
_HEADERS = {
    b"content-type",
    b"content-length",
    b"content-encoding",
    b"transfer-encoding",
    b"location",
    b"x-compute-tokens",
    b"x-prompt-tokens",
    *(name.encode() for name in rate_limits.HEADERS),
}


class Owner(Protocol):
    poller: FirstTokenPoller

    def finished(self, connection: "Connection", now: int, outcome: Reply | ReplyError) -> None: ...
    def released(self, connection: "Connection", now: int) -> None: ...
    def lost(self, connection: "Connection", unsent: bool) -> None: ...


class Connection(asyncio.Protocol):
    """An HTTP/1.1 connection. Its times are microseconds on the monotonic clock, and 0 until they happen.

    `stays_open` is what a pool's connections have learned: by a reply's status, whether the server takes another
    request after it. llama.cpp says that it does, and closes the connection once a stream has ended.
    `vector_sizes` is what their `Outline`s have counted.
    """

    # With this many attributes, CPython would otherwise look each one up in a dictionary, for every token.
    __slots__ = (
        *("awaited", "busy", "closed", "item", "on_body", "owner", "reusable", "served", "transport"),
        *("began", "due", "first", "gaps", "id", "last", "sent", "timed_tokens"),
        *("_answered", "_between", "_complete", "_frames", "_headers", "_room", "_status", "_was_open"),
        *("_fd", "_poller", "_outline", "_parser", "_parts", "_served_at", "_stays_open", "_stream"),
        "_vector_sizes",
    )
    item: Prepared

    def __init__(self, owner: Owner, stays_open: dict[int, bool], vector_sizes: dict[int, int] | None = None) -> None:
        self.owner, self._stays_open, self._vector_sizes = owner, stays_open, vector_sizes
        self.served = self._served_at = 0
        """The status of the last whole reply on this connection."""
        self._poller, self._fd = owner.poller, -1
        self.transport: Any = None
        self.busy = False
        """Whether it holds one of the stage's slots."""
        self.awaited = False
        """Whether its request has no outcome yet."""
        self.closed = self.reusable = False
        self.id = self.due = self.began = self.sent = self.first = self.last = 0
        self.gaps: list[int] = []
        self.timed_tokens: int | None = None
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # The parser calls this for every chunk, with no Python frame.
        self._parser: Any = None
        self._stream: Stream | None = None
        self._outline: Outline | None = None
        self._frames: dict[int, tuple[bytes, bytes, slice, list[str] | None]] = {}
        """By length, the `Pattern` of a read that is one token in one HTTP chunk, and where its JSON string lies."""
        self._headers: dict[str, str] = {}
        self._status = self._room = 0
        self._complete = self._answered = self._was_open = self._between = False

    def begin(self, item: Prepared, id: int, due: int, now: int) -> None:
        """Send the request, now or as soon as the connection opens."""
        self.item, self.id, self.due, self.began = item, id, due, now
        self.busy = self.awaited = True
        self.sent = self.first = self.last = self._status = 0
        self._complete = self._answered = self.reusable = False
        self.gaps, self.timed_tokens = [], None
        self._room = _REFUSAL_BYTES + len(item.wire)
        self._was_open = self.transport is not None
        if self._was_open:
            self._send()

    def fail(self, error: ReplyError) -> None:
        """End whatever is on this connection, and the connection."""
        now = monotonic_ns() // 1000
        if self.awaited:
            self._finish(now, error)
        self.close()
        self._release(now)

    def close(self) -> None:
        self.closed, self.reusable = True, False
        self._poller.forget(self._fd)
        self._fd = -1
        self._parser = None  # It refers back to this object, and the collector rarely runs.
        if self.transport is not None:
            self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        if self.closed:
            transport.abort()
            return
        transport.set_write_buffer_limits(0)  # Or uvloop would hold each write back until the loop's turn ends.
        if not transport.get_extra_info("ssl_object"):
            self._fd = transport.get_extra_info("socket").fileno()
        self._parser = HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]
        if self.awaited:
            self._send()

    def data_received(self, data: bytes) -> None:
        now = monotonic_ns() // 1000
        size = len(data)
        self._room = room = self._room - size
        if self._between and (frame := self._frames.get(size)):
            head, tail, string, kept = frame
            try:
                text = data.startswith(head) and data.endswith(tail) and room >= 0 and read_string(data[string])
            except UNREADABLE:
                text = False
            if text:
                self._stream.chunks += 1  # type: ignore[union-attr]
                self.gaps.append(now - self.last)
                self.last = now
                if kept is not None:
                    kept.append(text)
                if now >= self._poller.at:
                    self._poller.look()
                return
        if not self.busy:
            self.close()
            return
        try:
            try:
                self._parser.feed_data(data)
            except (HttpParserError, HttpParserUpgrade) as error:
                if not self._complete:
                    raise ReplyError("malformed", f"the reply is not HTTP ({error})") from None
                self.reusable = False
            if self._room < 0:
                raise ReplyError("oversized", "the reply went on far beyond what was asked for")
            parts = self._parts
            if self._stream is not None:
                self._read_events(self._stream, data, now)
            elif self._outline is not None:
                for part in parts:
                    self._outline.feed(part)
                parts.clear()
            if self._complete:
                if self.awaited:
                    self._finish(now, self._decode())
                self._release(now)
        except ReplyError as error:
            if self._complete and self.awaited:
                self._finish(now, error)
                self._release(now)
            else:
                self.fail(error)
        if now >= self._poller.at:
            self._poller.look()

    def eof_received(self) -> None:
        if self.awaited and self._was_open and not self._answered and self._unacknowledged():
            self._closed_after_reply(monotonic_ns() // 1000)
            self.awaited = self.busy = False
            self.close()
            self.owner.lost(self, True)

    def connection_lost(self, error: Exception | None) -> None:
        now = monotonic_ns() // 1000
        unsent = self._closed_after_reply(now) and self.awaited
        self.transport = None
        self.close()
        if unsent:
            self.awaited = self.busy = False
        elif self.awaited:
            framed = "content-length" in self._headers or "transfer-encoding" in self._headers
            try:
                if not self._status or (self._status == 200 and self._stream is None and (framed or error)):
                    raise ReplyError("disconnected", f"the server dropped the connection ({error or 'closed'})")
                self._finish(now, self._decode())
            except ReplyError as failure:
                self._finish(now, failure)
        self._release(now)
        self.owner.lost(self, unsent)

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response to one request")
        self._answered = self._stays_open[self.served] = True
        self._headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in _HEADERS:
            self._headers[name.decode()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        item = self.item
        if self._status != 200:
            return
        self._room += _BASE_BYTES + _ECHO_TIMES * len(item.wire)
        if item.shape == "embed":
            self._room += _VECTOR_BYTES * item.inputs
        else:
            self._room += _TOKEN_BYTES * (item.output_tokens or _UNSTATED_TOKENS)
        if "content-encoding" in self._headers and compression(self._headers):
            return  # It fails once it is whole.
        if item.stream and not self._headers.get("content-type", "").startswith("application/json"):
            self._stream = open_stream(item.shape, keep_text=item.keep_reply or item.prompt is not None)
        elif item.shape == "embed" and item.prompt is None:
            self._outline = Outline(self._vector_sizes)

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._complete = True
            if self._parser.should_keep_alive():
                self.reusable = self._stays_open.get(self._status, True)
            else:
                self._stays_open.setdefault(self._status, False)

    def _read_events(self, stream: Stream, data: bytes, now: int) -> None:
        before, piece = stream.chunks, b"".join(self._parts)
        if piece:
            stream.now = now
            stream.feed(piece, self._parts)
        self._parts.clear()
        if chunks := stream.chunks - before:
            if before:
                self.gaps.append(now - self.last)
            else:
                self.first = now
                self._poller.forget(self._fd)
            if chunks > 1:
                self.gaps += [0] * (chunks - 1)
            self.last = now
        if stream.ended:
            self._finish(now, self._close_stream(stream))
            return
        # Where an event and its chunk have just ended together, the parser may be spared the chunks that follow.
        pattern = self.first and piece[-2:] == b"\n\n" and data[-4:] == b"\n\n\r\n" and stream.pattern()
        self._between = bool(pattern)
        if pattern and len(self._frames) < _MOST_FRAMES and piece.count(10) == 2:
            line = data[: -len(piece) - 2]
            if line.lower() == b"%x\r\n" % len(piece):
                head, tail = line + pattern[0], pattern[1] + b"\r\n"
                self._frames[len(data)] = head, tail, slice(len(head) - 1, 1 - len(tail)), pattern[2]

    def _send(self) -> None:
        if self.transport.is_closing():  # `connection_lost` is on its way.
            return
        if self.item.stream and self._fd >= 0:
            self._poller.watch(self._fd, self.data_received)
        self.sent = monotonic_ns() // 1000
        self.transport.write(self.item.wire)

    def _decode(self) -> Reply:
        if self._stream is not None:
            return self._close_stream(self._stream)
        body = b"".join(self._parts if self._outline is None else self._outline.parts)
        if self._status != 200:
            raise status_error(self._status, body, self._headers)
        item = self.item
        request = item.wire.partition(b"\r\n\r\n")[2] if item.shape in ("rerank", "embed") else b""
        return decode_reply(
            item.shape, body, item.inputs, self._headers, request, self._outline.sizes if self._outline else None
        )

    def _close_stream(self, stream: Stream) -> Reply:
        reply = stream.close(self.item.output_tokens)
        if (reply.output_tokens or 0) > stream.chunks:
            times, self.timed_tokens = token_times(stream, self.first, self.gaps)
            if len(times) > stream.chunks:
                self.first, self.last, self.gaps = times[0], times[-1], gaps_between(times)
        return reply

    def _finish(self, now: int, outcome: Reply | ReplyError) -> None:
        self.awaited = False
        self._stream = self._outline = None
        self._frames.clear()
        self._poller.forget(self._fd)
        if isinstance(outcome, ReplyError):
            outcome.__traceback__ = outcome.__context__ = None  # Their frames hold the reply's bytes.
        self.owner.finished(self, now, outcome)

    def _release(self, now: int) -> None:
        self._parts.clear()
        if self.busy:
            self.busy = False
            if self.reusable:
                self.served, self._served_at = self._status, now
            else:
                self.close()
            self.owner.released(self, now)

    def _closed_after_reply(self, now: int) -> bool:
        """Whether the server's close belongs to the last reply, and not to a request that was sent since.

        That is believed only of a server that has never answered twice on one connection. No connection to it is
        used twice from then on, so whatever it drops later is a failure.
        """
        if self.closed or not self.served or self._stays_open.get(self.served):
            return False
        if (self.busy and self._answered) or now - self._served_at > _CLOSES_WITHIN_US:
            return False
        self._stays_open[self.served] = False
        return True

    def _unacknowledged(self) -> bool:
        """Whether the server closed this kept connection before the request reached it, and so never saw it."""
        try:
            return any(fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, b"\0\0\0\0"))
        except OSError:
            return False
