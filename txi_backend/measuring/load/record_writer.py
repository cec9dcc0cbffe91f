"""Turns each outcome into a record, and appends records to their file in whole lines."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from txi_backend.core.secrets import mask_tree
from txi_backend.errors import TxiError
from txi_backend.measuring.load.connection import Connection
from txi_backend.measuring.load.echo import without_quote
from txi_backend.measuring.load.reply_checks import HeldRecords
from txi_backend.measuring.load.request_queue import Prepared
from txi_backend.measuring.load.schedule import StageSpec
from txi_backend.measuring.store.records import Record
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import Reply
from txi_backend.protocols.vectors import different_sizes

_NEVER_QUOTES = ("cancelled", "timeout", "connect")
"""Their messages are txi's own, and so are not searched."""
_GENERATION = ("native", "completions", "chat")
_MOST_BYTES_PER_TOKEN = 8
"""A tokenizer's mean, in any language, is below this."""


class JsonLines:
    """A JSON-lines file that several processes append to. Each write is whole lines, so they never interleave."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._buffer = bytearray()
        self._encode = msgspec.json.Encoder().encode_into

    def add(self, value: object) -> None:
        self._encode(value, self._buffer, -1)
        self._buffer.append(10)

    def flush(self, least: int = 0) -> None:
        if len(self._buffer) < least:
            return
        if self._path:
            try:
                with Path(self._path).open("ab") as file:
                    file.write(self._buffer)
            except OSError as error:
                raise TxiError(f"cannot write {self._path}: {error.strerror}; choose another --out") from None
        self._buffer.clear()


class RecordWriter:
    """Writes a stage's records and outputs. Their times count from `zero`, which is in microseconds."""

    def __init__(self, spec: StageSpec) -> None:
        self.zero = 0
        self.last_error: str | None = None
        self._stage = spec.stage
        self._records, self._outputs = JsonLines(spec.records_path), JsonLines(spec.outputs_path)
        self._held = HeldRecords()
        self._vector_size = 0
        self._limit: tuple[float, float] | None = None
        """When the last rate limit was met, and how long it said that it would last."""

    @property
    def limit_s(self) -> float | None:
        """The seconds until a rate limit that was met ends: 0 if it named no time, and None if there is none."""
        if not self._limit:
            return None
        met_at, lasts_s = self._limit
        left_s = met_at + lasts_s - time.monotonic()
        return left_s if left_s > 0 else None if lasts_s else 0.0

    def enter(self, c: Connection, now: int, outcome: Reply | ReplyError, measured: bool = True) -> Record:
        zero, item = self.zero, c.item
        times = (c.due - zero) / 1e6, None, None, None, (now - zero) / 1e6
        asked = item.inputs, item.input_tokens, item.output_tokens
        record = Record(self._stage, c.id, *times, None, None, None, None, None, *asked)
        record.measured = measured
        if c.sent:
            record.sent_s = (c.sent - zero) / 1e6
        if c.first:
            record.first_token_s, record.last_token_s = (c.first - zero) / 1e6, (c.last - zero) / 1e6
        if isinstance(outcome, Reply):
            record.finish_reason, record.cached_tokens = outcome.finish_reason, outcome.cached_tokens
            record.accepted_tokens = outcome.accepted_tokens
            record.input_tokens, record.gaps_us = outcome.input_tokens or item.input_tokens, c.gaps
            if item.shape not in _GENERATION:
                record.estimated = not outcome.input_tokens
                if size := outcome.vector_size:
                    self._vector_size = self._vector_size or size
                    if size != self._vector_size:
                        outcome = different_sizes(self._vector_size, size)
            elif not (c.first or outcome.text or outcome.output_tokens or outcome.tool_calls):
                record.output_tokens = 0
                outcome = ReplyError("no_tokens", "the reply held no token")
            elif outcome.output_tokens:
                record.output_tokens, record.timed_tokens = outcome.output_tokens, c.timed_tokens
            else:
                record.estimated = True
                record.output_tokens = _guess(item, outcome, len(c.gaps) + 1 if c.first else 0)
            if isinstance(outcome, Reply) and (outcome.first_chunk_tokens or outcome.first_chunk_share):
                record.first_chunk_tokens = _first_chunk_tokens(record, outcome)
        if isinstance(outcome, ReplyError):
            error = outcome
            if (item.is_private or item.prompt is not None) and error.cause not in _NEVER_QUOTES:
                error = without_quote(error, item.wire.partition(b"\r\n\r\n")[2], keeps_text=not item.is_private)
            record.error, record.message = error.cause, str(error)
            self.last_error = record.message
            if error.limit_s is not None:
                self._limit = time.monotonic(), error.limit_s
        if item.session:
            item.session.answered(record, outcome)
            measured = record.measured
        if item.prompt is not None and measured and isinstance(outcome, Reply):
            output = outcome.results or mask_tree(_said(outcome))
            self._outputs.add({"stage": self._stage, "id": c.id, "input": mask_tree(item.prompt), "output": output})
        if item.expects and measured and isinstance(outcome, Reply) and self._stage >= 0:
            self._held.add(record, item.expects, outcome)
        else:
            self._records.add(record)
        return record

    def finish(self, stopped: Callable[[], bool]) -> None:
        """Check the replies that have a schema or tools, and write what is left. The clock must have stopped."""
        self.flush()
        for record in self._held.checked(stopped):
            self._records.add(record)
            self._records.flush(2**16)
        self.flush()

    def enter_unsent(self, id: int, due: int, now: int) -> None:
        """Record a request that was due, but had not been sent when the stage's time ran out."""
        times = (due - self.zero) / 1e6, None, None, None, (now - self.zero) / 1e6
        self._records.add(Record(self._stage, id, *times, None, None, None, "cancelled", "no slot was free in time"))

    def flush(self, least: int = 0) -> None:
        self._records.flush(least)
        self._outputs.flush(least)


def _said(reply: Reply) -> object:
    return {"content": reply.text, "tool_calls": reply.tool_calls} if reply.tool_calls else reply.text


def _guess(item: Prepared, reply: Reply, chunks: int) -> int:
    """Estimate the tokens of a reply that came without a count. Nothing is tokenized while timing.

    A stream has a token per chunk, unless its text is too long for that.
    """
    words, size = len(reply.text.split()), len(reply.text.encode(errors="replace"))
    if chunks and words <= chunks and size <= _MOST_BYTES_PER_TOKEN * chunks:
        return chunks
    if reply.finish_reason == "length" and item.output_tokens:
        return max(item.output_tokens, chunks)
    return max(words, chunks, size // _MOST_BYTES_PER_TOKEN, 1)


def _first_chunk_tokens(record: Record, reply: Reply) -> int:
    """By the server's running count, or else by the chunk's share of the text. Each later chunk holds one at least."""
    total = record.output_tokens or 0
    timed = total if record.timed_tokens is None else record.timed_tokens
    if reply.first_chunk_tokens and reply.first_chunk_tokens < total:
        tokens = reply.first_chunk_tokens - (reply.reasoning_tokens if timed <= total - reply.reasoning_tokens else 0)
    else:
        tokens = round(reply.first_chunk_share * timed)
    return max(min(tokens, timed - len(record.gaps_us)), 1)
