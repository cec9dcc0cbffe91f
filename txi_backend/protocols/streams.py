"""Server-sent events, decoded as they arrive. However the bytes are split, the outcome is the same."""

from collections.abc import Iterable
from typing import Any

import msgspec

from txi_backend.protocols.bodies import Shape
from txi_backend.protocols.failures import UNREADABLE, ReplyError, body_error, malformed
from txi_backend.protocols.replies import Completion, Generation, Reply, read_details, read_usage

_DONE = b"data: [DONE]\n\n"
_IGNORED_LINES = (b":", b"event:", b"id:", b"retry:")


class Stream:
    """Feed it a response's body piece by piece, then close it. Both raise `ReplyError`, and nothing else."""

    __slots__ = ("_data", "_line", "chunks", "ended", "reply", "texts")
    _decoder: "msgspec.json.Decoder[Any]"

    def __init__(self, keep_text: bool) -> None:
        self.chunks = 0
        """How many events have carried tokens."""
        self.ended = False
        """The server has said that nothing follows, whether or not it closes the response."""
        self.texts: list[str] | None = [] if keep_text else None
        """The text of each chunk so far, if kept."""
        self.reply = Reply()
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, piece: bytes) -> None:
        # Nearly every read is whole `data:` lines, which one call decodes together. A raw newline cannot
        # occur inside a JSON string, so the replacement touches only the framing.
        if piece[-2:] == b"\n\n" and piece[:5] == b"data:" and not (self._line or self._data or self.ended):
            done = piece.endswith(_DONE) and piece[-len(_DONE) - 1 : -len(_DONE)] in b"\n"
            framed = piece[5 : -len(_DONE)] if done else piece[5:]
            lines = framed.replace(b"\ndata:", b"\n")
            try:
                events = self._decoder.decode_lines(lines)
            except UNREADABLE:
                pass
            else:
                if 5 * len(events) == len(framed) - len(lines) + 5:
                    self._take(events)
                    self.ended |= done
                    return
        self._feed_lines(piece)

    def close(self) -> Reply:
        """What the stream held, once the response is over."""
        self._feed_lines(b"\n\n")
        if not self.ended and not self.reply.finish_reason:
            raise ReplyError("cut_stream", f"the stream stopped after {self.chunks} chunks, with no sign of an end")
        self.reply.text = self.reply.text or "".join(self.texts or ())
        return self.reply

    def _feed_lines(self, piece: bytes) -> None:
        whole, newline, rest = piece.rpartition(b"\n")
        if newline:
            for line in (bytes(self._line) + whole).split(b"\n"):
                if self.ended:
                    break
                self._read_line(line.strip())
            self._line.clear()
        self._line += rest

    def _read_line(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            data = line[5:].lstrip()
            if self._data:
                self._data += b"\n" + data
            elif data == b"[DONE]":
                self.ended = True
            elif data:
                try:
                    event = self._decoder.decode(data)
                except UNREADABLE:
                    self._data += data  # It may go on in the next line; the blank line settles that.
                else:
                    self._take((event,))
        elif not line:
            if data := bytes(self._data):
                self._data.clear()
                try:
                    event = self._decoder.decode(data)
                except UNREADABLE as error:
                    raise malformed(data, error) from None
                self._take((event,))
        elif line.startswith(b"error:"):  # Older llama.cpp builds.
            raise malformed(b'{"error":%b}' % line[6:], "an error line")
        elif not line.startswith(_IGNORED_LINES):
            raise malformed(line, "not an event")

    def _take(self, events: Iterable[Any]) -> None:
        raise NotImplementedError


class _TgiStream(Stream):
    __slots__ = ()
    _decoder = msgspec.json.Decoder(Generation)

    def _take(self, events: Iterable[Generation]) -> None:
        for event in events:
            if event.error:
                raise body_error({"error": event.error, "error_type": event.error_type})
            if token := event.token:  # Its text may be empty, half-way through a character.
                self.chunks += 1
                if self.texts is not None and not token.special:
                    self.texts.append(token.text)
            if event.generated_text is not None or event.details:
                read_details(self.reply, event)
                self.reply.text = event.generated_text or ""
                self.ended = True
                return


class _OpenAiStream(Stream):
    __slots__ = ()
    _decoder = msgspec.json.Decoder(Completion)

    def _take(self, events: Iterable[Completion]) -> None:
        for event in events:
            if event.error:
                raise body_error({"error": event.error, "error_type": event.error_type})
            if choices := event.choices:
                choice = choices[0]
                delta = choice.delta
                text = (delta.content or delta.reasoning_content or delta.reasoning) if delta else choice.text
                if text:
                    self.chunks += 1
                    if self.texts is not None:
                        self.texts.append(text)
                elif delta and delta.tool_calls:
                    self.chunks += 1
                if choice.finish_reason:
                    self.reply.finish_reason = choice.finish_reason
            elif event.message and choices is None:  # SGLang's and trtllm-serve's flat error.
                raise body_error({"error": event.message})
            if event.usage or event.timings:
                read_usage(self.reply, event)


def open_stream(shape: Shape, *, keep_text: bool = False) -> Stream:
    """A decoder for one streamed reply."""
    return _TgiStream(keep_text) if shape == "native" else _OpenAiStream(keep_text)
