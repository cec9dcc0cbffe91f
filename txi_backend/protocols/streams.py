"""Server-sent events, decoded as they arrive. However the bytes are split, the outcome is the same."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from txi_backend.protocols.failures import UNREADABLE, ReplyError, body_error, check_finish, malformed
from txi_backend.protocols.replies import (
    Completion,
    Generation,
    Reply,
    ReplyChoice,
    answer_of,
    read_details,
    read_usage,
    text_of_parts,
)
from txi_backend.protocols.requests import Shape
from txi_backend.protocols.tool_calls import joined_calls

_DONE = b"data: [DONE]\n\n"
_IGNORED_LINES = (b":", b"event:", b"id:", b"retry:")
_PATTERN_ATTEMPTS = 8
_BULK_BYTES = 2048
_LONG_TOKEN_BYTES = 8
read_string = msgspec.json.Decoder(str).decode
"""The text of one JSON string with its quotes. It raises one of `UNREADABLE` for any other bytes."""

Pattern = tuple[bytes, bytes, list[str] | None]
"""The bytes before and after the text of a token event, quotes included, and the list that keeps such texts."""


class Stream(ABC):
    """A decoder that is fed a response's body piece by piece, and then closed. It raises only `ReplyError`."""

    __slots__ = (
        "_data",
        "_first_text",
        "_line",
        "chunks",
        "empty_at",
        "empty_end_at",
        "ended",
        "now",
        "opened_with_call",
        "reply",
        "showed_reasoning",
        "texts",
    )
    _decoder: "msgspec.json.Decoder[Any]"

    def __init__(self, keep_text: bool) -> None:
        self.chunks = 0
        """How many events have carried text, reasoning or a tool call; on TGI's own route, any token."""
        self.now = 0
        """The arrival time of the current piece. The caller sets it before each `feed`."""
        self.empty_at: list[int] = []
        """When each event with an empty text came. It may have been a special token, or a keep-alive."""
        self.empty_end_at = 0
        """When the finish reason came, if it came without text."""
        self.opened_with_call = self.showed_reasoning = False
        self.ended = False
        """The server has said that nothing follows, whether or not it closes the response."""
        self.texts: list[str] | None = [] if keep_text else None
        """The text of each chunk so far, if kept. Reasoning is not in it."""
        self.reply = Reply()
        self._first_text = ""
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, piece: bytes, cuts: Sequence[bytes] = ()) -> None:
        """`cuts` are the same bytes in the parts in which the server wrote them. They only save time."""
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
                count = len(events)  # Each must have had its own `data:` line, and a blank one after it.
                if 5 * count == len(framed) - len(lines) + 5 and lines.count(10) == 2 * count:
                    self._take(events)
                    self.ended |= done
                    return
        self._feed_lines(piece)

    def close(self, asked_tokens: int | None = 0) -> Reply:
        """What the stream held, once the response is over.

        A reply with no finish reason must reach `asked_tokens`; with None, it must at least end with its usage.
        """
        if not self.ended:
            self._feed_lines(b"\n\n")
        if self.reply.finish_reason:
            check_finish(self.reply.finish_reason)
        elif not self.ended:
            raise ReplyError("cut_stream", f"the stream stopped after {self.chunks} chunks, with no sign of an end")
        elif not self._is_whole(asked_tokens):
            raise ReplyError("cut_stream", f"the stream ended early, after {self.chunks} chunks, with no finish reason")
        self.reply.text = self.reply.answer = self.reply.text or "".join(self.texts or ())
        return self.reply

    def pattern(self) -> Pattern | None:
        """The pattern of a token event, if it is known and one can come next."""
        return None

    def _is_whole(self, asked_tokens: int | None) -> bool:
        """Whether a stream that ended with no finish reason still holds a whole reply."""
        return True

    def _weigh_first_chunk(self) -> None:
        if self.reply.text and _may_be_several(self._first_text):
            self.reply.first_chunk_share = len(self._first_text) / len(self.reply.text)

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

    @abstractmethod
    def _take(self, events: Iterable[Any]) -> None: ...


class _TgiStream(Stream):
    __slots__ = ()
    _decoder = msgspec.json.Decoder(Generation)

    def _take(self, events: Iterable[Generation]) -> None:
        for event in events:
            if event.error:
                raise body_error({"error": event.error, "error_type": event.error_type})
            if token := event.token:  # Its text may be empty, half-way through a character.
                if not self.chunks:
                    self._first_text = token.text
                self.chunks += 1
                if self.texts is not None and not token.special:
                    self.texts.append(token.text)
            if event.generated_text is not None or event.details:
                read_details(self.reply, event)
                self.reply.text = event.generated_text or ""
                self._weigh_first_chunk()
                self.ended = True
                return


class _OpenAiStream(Stream):
    """Most events of a stream are the same bytes around a different text.

    Once one has been decoded, an event with its head and tail and one JSON string between them can only be one more
    token, and comparing bytes costs a quarter of decoding them. Anything else is decoded in full.

    If one of the first two chunks may hold several tokens, the text is kept: only it tells how they are spread.
    """

    __slots__ = ("_attempts_left", "_calls", "_pattern", "_role_at", "_thoughts")
    _decoder = msgspec.json.Decoder(Completion)

    def __init__(self, keep_text: bool) -> None:
        super().__init__(keep_text)
        self._pattern: Pattern | None = None
        self._role_at: int | None = None
        self._calls: list[Any] = []
        """The pieces of its tool calls; only the first, unless the text is kept."""
        self._thoughts: list[str] | None = [] if keep_text else None
        self._attempts_left = _PATTERN_ATTEMPTS

    def feed(self, piece: bytes, cuts: Sequence[bytes] = ()) -> None:
        if len(piece) > _BULK_BYTES:
            piece, repeats = self._without_repeats(piece, cuts)
            early, kept = repeats and not self.chunks, self.texts is not None
            Stream.feed(self, piece)
            self.chunks += repeats
            if early:  # The first chunks were made into one, so their own texts are unknown.
                self._first_text, self.reply.first_chunk_tokens = "", None
                if not kept:
                    self.texts = self._thoughts = None
        elif self._line or self._data or self.ended or not self._take_repeat(piece):
            Stream.feed(self, piece)

    def close(self, asked_tokens: int | None = 0) -> Reply:
        reply = Stream.close(self, asked_tokens)
        if self._thoughts:
            reply.reasoning = "".join(self._thoughts)
            reply.text = reply.reasoning + reply.answer
        if not self._calls:
            self._weigh_first_chunk()
        if self._calls and self.texts is not None:
            reply.tool_calls = joined_calls(self._calls)
        return reply

    def pattern(self) -> Pattern | None:
        return None if self._line or self._data or self.ended else self._pattern

    def _is_whole(self, asked_tokens: int | None) -> bool:
        counted = self.reply.output_tokens
        if self._calls or asked_tokens is None:  # TGI's tool calls never have a finish reason.
            return counted is not None
        return (counted or self.chunks) >= asked_tokens

    def _take_repeat(self, piece: bytes) -> bool:
        """If the piece is one more token event, count it and return True."""
        pattern = self._pattern
        if not (pattern and piece.startswith(pattern[0]) and piece.endswith(pattern[1])):
            if not self._attempts_left or self.chunks < 2 or self.reply.finish_reason:
                return False
            if not (pattern := self._learn(piece)):
                return False
        head, tail, kept = pattern
        try:
            text = read_string(piece[len(head) - 1 : len(piece) - len(tail) + 1])
        except UNREADABLE:
            return False
        if text:
            self.chunks += 1
            if kept is not None:
                kept.append(text)
        return bool(text)

    def _without_repeats(self, piece: bytes, cuts: Sequence[bytes]) -> tuple[bytes, int]:
        """The piece with a run of token events made into one, and how many fewer events it then has."""
        pattern = self._pattern
        if self._attempts_left and not (pattern and pattern[0] in piece):
            start = piece.find(b"\n\n", len(piece) // 2) + 2
            pattern = self._learn(piece[start : piece.find(b"\n\n", start) + 2])
        if not pattern or self.ended:
            return piece, 0
        head, tail, kept = pattern
        start, end = piece.find(head), piece.rfind(tail) + len(tail)
        if start < 0 or b"[DONE]" in self._line + piece[:start]:
            return piece, 0
        # Cut out where the texts should be, then prove it by building the same bytes from them.
        if run := _between(cuts, start, len(piece) - end, len(head) + len(tail)):
            texts = list(map(itemgetter(slice(len(head), -len(tail))), run))
        else:
            texts = list(map(itemgetter(slice(len(head), 2 - len(tail))), piece[start:end].split(b"\n")[:-1:2]))
        built = (tail + head).join(texts)
        fits = start + len(head) + len(built) + len(tail) == end and piece.startswith(built, start + len(head))
        if len(texts) < 3 or not (fits and all(texts)):
            return piece, 0
        try:
            read_string(b'"%b"' % b" ".join(texts))  # No escape or character can go on across a space.
        except UNREADABLE:
            return piece, 0
        text = texts[0] if kept is None else b"".join(texts)
        return b"".join((piece[: start + len(head)], text, piece[end - len(tail) :])), len(texts) - 1

    def _learn(self, raw: bytes) -> Pattern | None:
        """If `raw` is one event with only a token, remember the bytes around its text and return them."""
        self._attempts_left -= 1
        if not raw.startswith(b"data:") or raw.find(b"\n") != len(raw) - 2 or raw[-1] != 10:
            return None
        try:
            event = self._decoder.decode(raw[5:])
            if not event.choices or event.error or event.usage or event.timings or event.choices[0].finish_reason:
                return None
            text, delta = _text(event.choices[0]), event.choices[0].delta
            if not text or (delta and delta.tool_calls):
                return None
            head, found, tail = raw.rpartition(msgspec.json.encode(text))
            if not found:  # The server escapes all that is not ASCII.
                head, found, tail = raw.rpartition(json.dumps(text).encode())
            # With that string emptied the event must have no text, or it was some other field's.
            if not found or _text((self._decoder.decode(head[5:] + b'""' + tail).choices or [ReplyChoice()])[0]) != "":
                return None
        except UNREADABLE:
            return None
        self._pattern = head + b'"', b'"' + tail, self._thoughts if delta and not answer_of(delta) else self.texts
        return self._pattern

    def _take(self, events: Iterable[Completion]) -> None:
        for event in events:
            before = self.chunks
            if event.error:
                raise body_error({"error": event.error, "error_type": event.error_type})
            if choices := event.choices:
                choice = choices[0]
                delta = choice.delta
                text = choice.text if delta is None else delta.content
                if text and type(text) is str and before > 1 and self.texts is None:
                    self.chunks += 1
                else:
                    self._take_choice(choice)
                if choice.finish_reason:
                    self.reply.finish_reason = choice.finish_reason
            elif event.message and choices is None:  # SGLang's and trtllm-serve's flat error.
                raise body_error({"error": event.message})
            if event.usage or event.timings:
                read_usage(self.reply, event)
                if self.chunks and not before:
                    self.reply.first_chunk_tokens = self.reply.output_tokens

    def _take_choice(self, choice: ReplyChoice) -> None:
        delta, text = choice.delta, _text(choice)
        calls = delta and delta.tool_calls
        if delta and not self.chunks:
            if delta.role and self._role_at is not None:
                # TGI names the role in every event, so its first one did not just announce the role.
                self.empty_at.insert(0, self._role_at)
                self._role_at = None
            elif delta.role and not (text or calls or choice.finish_reason or self.empty_at):
                self._role_at = self.now
                return
            self.opened_with_call = bool(calls and not text)
            self.showed_reasoning = bool(text and text != delta.content)
        if text and self.chunks < 2:
            self._watch_opening(text)
        if text or calls:
            self.chunks += 1
            if text and self.texts is not None and self._thoughts is not None:
                self.texts.append(answer := answer_of(delta) if delta else text)
                if answer != text:
                    self._thoughts.append(text.removesuffix(answer))
            if isinstance(calls, list) and (self.texts is not None or not self._calls):
                self._calls += calls
        elif not self.reply.finish_reason:
            if choice.finish_reason:
                self.empty_end_at = self.now
            elif text is not None:
                self.empty_at.append(self.now)

    def _watch_opening(self, text: str) -> None:
        if self.texts is None and _may_be_several(text):
            self.texts, self._thoughts, self._pattern = [self._first_text], [], None
        if not self.chunks:
            self._first_text = text


def _may_be_several(text: str) -> bool:
    """Whether a chunk's text is long for one token, or has several words."""
    return len(text.encode(errors="replace")) >= _LONG_TOKEN_BYTES or len(text.split(maxsplit=1)) > 1


def _between(cuts: Sequence[bytes], before: int, after: int, least: int) -> Sequence[bytes]:
    """The cuts without so many bytes at each end, if they are likely to be one event each, of over `least` bytes."""
    first, last = 0, len(cuts)
    while before > 0 and first < last:
        before -= len(cuts[first])
        first += 1
    while after > 0 and first < last:
        last -= 1
        after -= len(cuts[last])
    whole = first < last and not (before or after) and least < len(cuts[(first + last) // 2]) < 2 * least
    return cuts[first:last] if whole else ()


def _text(choice: ReplyChoice) -> str | None:
    """The text of a choice. It is None if there is no text field at all, and empty if the field is empty."""
    if (delta := choice.delta) is None:
        return choice.text
    content = delta.content
    if isinstance(content, list):
        content = text_of_parts(content)
    if text := content or delta.reasoning_content or delta.reasoning:
        return text
    return "" if "" in (content, delta.reasoning_content, delta.reasoning) else None


def open_stream(shape: Shape, *, keep_text: bool = False) -> Stream:
    """A decoder for one streamed reply."""
    return _TgiStream(keep_text) if shape == "native" else _OpenAiStream(keep_text)
