"""Reads a log once, in any order and of any size, and gives its calls back in the order of time.

The calls go to a temporary SQLite file, which has no name and holds no text. Only counts stay in memory.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from txi_backend.errors import InputError
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.entries import bad_row
from txi_backend.measuring.workloads.row import without_route
from txi_backend.measuring.workloads.rows import OTHER_MODELS, Row
from txi_backend.measuring.workloads.survey import BLOCK_TOKENS, count_tokens
from txi_backend.measuring.workloads.tokenizer import find_tokenizer
from txi_backend.traffic.models import choose_model, hub_id
from txi_backend.traffic.prompts import pieces_of, prompt_parts

if TYPE_CHECKING:
    from tokenizers import Tokenizer

NO_TIME = "with no time"
_TOKENIZED_BYTES = 4_000_000
_BYTES_PER_TOKEN = 4
_MOST_NAMES = 1000


class Call(Struct, gc=False):
    """One call that reached the model."""

    time_s: float
    input_tokens: int
    output_tokens: int
    latency_s: float | None = None
    cached_tokens: int | None = None
    session: int | None = None
    inputs: int = 1
    """How many texts it holds. Only a model that generates nothing takes several."""
    place: int = 0
    """Which of the file's rows it is."""
    unread_line: int = 0
    """The line that has its text, if that has yet to be read."""
    checksums: bytes = b""
    ends: bytes = b""
    history: int = 0
    """This and the two before it are the `Pieces` of its prompt."""


class TokenCounter:
    """Counts the texts whose length a log does not state. After the first few megabytes it goes by their size."""

    def __init__(self, model: str | None) -> None:
        self._model = model
        self._bytes = self._tokens = 0

    @cached_property
    def tokenizer(self) -> "Tokenizer | None":
        return find_tokenizer(None, None, self._model)[0] if self._model else None

    def count(self, text: bytes) -> int:
        if self._bytes >= _TOKENIZED_BYTES or not self.tokenizer:
            return max(round(len(text) * (self._tokens / self._bytes if self._bytes else 1 / _BYTES_PER_TOKEN)), 1)
        (tokens,) = count_tokens(self.tokenizer, [text.decode()])
        self._bytes, self._tokens = self._bytes + len(text), self._tokens + tokens
        return max(tokens, 1)


class CallLog:
    """The calls of one file, with the counts that describe all of them."""

    def __init__(self, path: Path, database: sqlite3.Connection, model: str | None, served: str | None) -> None:
        self.path, self._database, self.model = path, database, model
        self.counter = TokenCounter(served if served and Path(served).exists() else hub_id(served) or hub_id(model))
        self.generating: Counter[str] = Counter()
        self.encoding: Counter[str] = Counter()
        """This and the one before count the calls of every model, with and without output."""
        self._names: dict[str, str] = {}
        self.left_out: Counter[str] = Counter()
        self.inputs: Counter[int] = Counter()
        self.outputs: Counter[int] = Counter()
        self.format = ""
        self.first_s, self.last_s, self.first_line = inf, -inf, 0
        self.resolution_s = 60
        """60 or 1 if all times are whole minutes or seconds, and otherwise 0."""
        self.block_tokens = BLOCK_TOKENS
        """The size of a block, if the file is a trace that names blocks."""
        self.with_tools = self.with_messages = self.with_later_turns = 0
        self.counted_here = self.without_output = 0
        self.cached_tokens: int | None = None

    def read(self, rows: Iterable[Row]) -> None:
        names = Call.__struct_fields__
        self._database.execute("DROP TABLE IF EXISTS calls")
        self._database.execute(f"CREATE TABLE calls ({', '.join(names)})")
        self._database.executemany(f"INSERT INTO calls VALUES ({', '.join('?' * len(names))})", self._records(rows))
        if self.outputs[0] and len(self.outputs) > 1:
            self._drop_unanswered()
        self._database.execute("CREATE INDEX by_time ON calls (time_s)")

    def _drop_unanswered(self) -> None:
        """Among calls that generate, one without output has failed or is for another task."""
        execute = self._database.execute
        self.inputs -= Counter(
            tokens for (tokens,) in execute("SELECT input_tokens FROM calls WHERE NOT output_tokens")
        )
        self.left_out["with 0 output tokens"] += self.outputs.pop(0)
        execute("DELETE FROM calls WHERE NOT output_tokens")
        self.first_s, self.last_s = execute("SELECT min(time_s), max(time_s) FROM calls").fetchone()

    def times(self) -> Iterator[float]:
        return (time_s for (time_s,) in self._database.execute("SELECT time_s FROM calls ORDER BY time_s"))

    def calls(self, start_s: float, end_s: float, most: int, *, latest: bool = False) -> list[Call]:
        """The first `most` calls from `start_s` until before `end_s`, or the `latest` ones."""
        order = "time_s DESC, rowid DESC" if latest else "time_s, rowid"
        query = f"SELECT * FROM calls WHERE time_s >= ? AND time_s < ? ORDER BY {order} LIMIT ?"
        found = [Call(*record) for record in self._database.execute(query, (start_s, end_s, most))]
        return found[::-1] if latest else found

    def _records(self, rows: Iterable[Row]) -> Iterator[tuple[Any, ...]]:
        for place, row in enumerate(rows):
            if row.model and not row.skipped:
                models = self.encoding if row.output_tokens == 0 else self.generating
                name = without_route(row.model)
                is_counted = name in self._names or len(self._names) < _MOST_NAMES
                models[self._names.setdefault(name, row.model) if is_counted else "others"] += 1
                row.skipped = None if not self.model or row.is_for(self.model) else OTHER_MODELS
            if row.skipped or (time_s := row.time_s) is None:
                reason = row.skipped or NO_TIME
                known = reason in self.left_out or len(self.left_out) < _MOST_NAMES
                self.left_out[reason if known else "for other reasons"] += 1
                continue
            if row.unclear_time:
                problem = "its time has a fraction, so it could be in seconds or in milliseconds"
                raise bad_row(self.path, row.line, f"{problem}; name the column timestamp_s or timestamp_ms")
            given, generated = self._lengths(row)
            self._count(row, time_s, given)
            self.inputs[given] += 1
            self.outputs[generated] += 1
            latency_s = None if row.end_s is None else max(row.end_s - time_s, 0)
            session = None if row.session is None else hash(row.session)
            found = row.cached_tokens, session, len(row.texts) or 1, place, row.line * row.skimmed
            yield time_s, given, generated, latency_s, *found, *pieces_of(row)

    def _lengths(self, row: Row) -> tuple[int, int]:
        given, generated = row.logged_tokens or row.input_tokens or len(row.ids or ()), row.output_tokens
        if not given:
            self.counted_here += 1
            given = self.counter.count(b"\n".join(prompt_parts(row)))
        if generated is None and row.answer:
            generated = self.counter.count(row.answer.encode(errors="replace"))
        elif generated is None:
            self.without_output += 1
            generated = limits.OUTPUT_TOKENS
        return given, generated

    def _count(self, row: Row, time_s: float, tokens: int) -> None:
        self.format = self.format or row.format
        if not self.first_s <= time_s <= self.last_s:
            self.first_line = row.line if time_s < self.first_s else self.first_line
            self.first_s, self.last_s = min(self.first_s, time_s), max(self.last_s, time_s)
        if self.resolution_s and time_s % self.resolution_s:
            self.resolution_s = 0 if time_s % 1 else 1
        self.with_tools += row.offers_tools
        self.with_messages += bool(row.messages or row.skimmed)
        self.with_later_turns += bool(row.later_turns)
        if row.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + min(row.cached_tokens, tokens)
        if row.blocks:
            self.block_tokens = row.block_tokens or self.block_tokens
            while self.block_tokens > 1 and (len(row.blocks) - 1) * self.block_tokens > tokens:
                self.block_tokens //= 2


def read_skimmed(calls: Iterable[Call], rows: Callable[[set[int]], Iterable[Row]]) -> None:
    """Give these calls the pieces of the text that the first pass left unread. `rows` reads the file's given lines."""
    waiting: dict[tuple[object, ...], list[Call]] = {}
    for call in calls:
        if call.unread_line:  # One line may hold many calls.
            waiting.setdefault((call.unread_line, call.time_s, call.input_tokens, call.output_tokens), []).append(call)
    lines = {call.unread_line for alike in waiting.values() for call in alike}
    for row in rows(lines) if waiting else ():
        if alike := waiting.get(key := (row.line, row.time_s, row.logged_tokens, row.output_tokens)):
            call = alike.pop(0)
            call.inputs, (call.checksums, call.ends, call.history) = len(row.texts) or 1, pieces_of(row)
            if not alike:
                del waiting[key]
        if not waiting:
            return


@contextmanager
def open_log(
    path: Path, rows: Callable[[], Iterable[Row]], likely: str | None, wanted: str | None
) -> Iterator[CallLog]:
    """The calls of one model. The first rows make one `likely`; if the rest say otherwise, they are read again."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            log = CallLog(path, database, likely, wanted)
            log.read(rows())
            if not wanted or likely != wanted:
                models = log.generating + log.encoding if wanted else log.generating or log.encoding
                log.model = choose_model(models, wanted)
                if log.model != likely and len(log.generating + log.encoding) > 1:
                    log = CallLog(path, database, log.model, wanted)
                    log.read(rows())
            yield log
    except sqlite3.OperationalError as error:
        raise InputError(
            f"cannot sort {path} in a temporary file ({error}); set TMPDIR to a folder with more free space"
        ) from None
