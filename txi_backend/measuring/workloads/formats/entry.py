"""What a reader is, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, plain_name
from txi_backend.measuring.workloads.columns import keys_by_part
from txi_backend.measuring.workloads.row import Row


@dataclass
class File:
    """The file that is being read."""

    path: Path
    columns: dict[str, str]
    read_request: Callable[[Entry], Row]
    skim: bool = False
    only_lines: Collection[int] | None = None
    """This and `skim` are explained at `read_rows`."""
    line: int = 0
    """The line that a reader's `ValueError` is about. A reader that lags behind its entries sets it."""
    sessions: int = 0
    is_log: bool = False
    header: tuple[str, ...] = ()
    """The names of its columns, if it is a table."""

    def new_session(self) -> str:
        """A name for a conversation to which the file gives none."""
        self.sessions += 1
        return f"unnamed {self.sessions}"


class Entry:
    """A JSON object, or a table's row by column."""

    __slots__ = ("file", "keys", "line", "parts", "values")

    def __init__(self, line: int, values: dict[str, Any], file: File, with_parts: bool = True) -> None:
        self.line, self.values, self.file, self.keys = line, values, file, tuple(values)
        self.parts: dict[str, tuple[str, Any]] = {}
        """The key and the value of each part of `columns.py` that the entry has. The readers of logs need none."""
        for part, keys in keys_by_part(self.keys).items() if with_parts else ():
            for key in keys:
                if (type(value := values[key]) is int and part != "messages") or _holds(part, key, value):
                    self.parts[part] = key, value
                    break

    def read(self, request: dict[str, Any]) -> Row:
        """The row of a request that this entry holds, in whichever format that is."""
        return self.file.read_request(Entry(self.line, request, self.file))


def _holds(part: str, key: str, value: Any) -> bool:
    if part == "text":  # "None" can be a prompt.
        return value not in (None, "", [])
    if part == "messages" and (value in ({}, "{}") or (plain_name(key) == "turns" and str(value)[:1] != "[")):
        return False  # Under "turns" there may be their number.
    return value != [] and not is_missing(value)


Reader = Callable[[Iterator[Entry]], Iterator[Row]]
"""Reads a run of entries. It raises `ValueError` at one that is wrong, and the caller adds the file and the line."""


@dataclass(frozen=True, eq=False)
class Format:
    """An entry has a format if its keys satisfy `signs` and `parts`, and it `fits`."""

    name: str
    read: Reader
    signs: tuple[str, ...] = ()
    """Each lists keys in lower case and without underscores, with spaces between them. Without signs, any keys do."""
    parts: tuple[str, ...] = ()
    """If there are any, a row must have a key for one of these parts of `columns.py`."""
    fits: Callable[[Entry], bool] = lambda _: True
    whole_file: bool = False
    """Whether the first entry settles the format of all."""
    is_log: bool = False
    """A log's reader applies `--column` itself. For the others, those fields get their usual names first."""


def one_by_one(read: Callable[[Entry], Row]) -> Reader:
    return partial(map, read)
