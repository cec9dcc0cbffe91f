"""Applies `--column NAME=FIELD`, which says where any other table keeps the parts of a row."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.cells import is_missing, plain_name, read_json, read_object, read_time, shown
from txi_backend.measuring.workloads.columns import keys_by_part
from txi_backend.measuring.workloads.entries import START_LINES
from txi_backend.measuring.workloads.formats.entry import Entry

_ABSENT = object()
_UNITS_S = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIT = re.compile(r"[\W_](ms|us|ns)\W*$|[a-z](Ms|Us|Ns)$")
_USUAL_NAMES = {"time": "timestamp_s", "end_time": "end_timestamp", "session": "session_id", "user": "user_id"}
_INPUTS = ("text", "texts", "messages", "ids")


def find(values: dict[str, Any], field: str) -> Any:
    """The value of a field, whose name may have dots: `usage.prompt_tokens` is a key, or a key inside `usage`."""
    if field in values:
        return values[field]
    wanted = plain_name(field)
    for key, value in values.items():
        if (name := plain_name(key)) == wanted:
            return value
        if (
            wanted.startswith(f"{name}.")
            and (found := find(read_object(value), wanted[len(name) + 1 :])) is not _ABSENT
        ):
            return found
    return _ABSENT


def value_of(values: dict[str, Any], name: str, field: str) -> Any:
    """The value for a name of `--column`. A time is in seconds, unless it is Unix time or its field names a unit."""
    value = find(values, field)
    if value is _ABSENT or (name not in ("prompt", "messages") and is_missing(value)):
        return None
    return read_time(field, value, _unit_s(field)) if name in ("time", "end_time") else value


def checked(entries: Iterator[Entry]) -> Iterator[Entry]:
    """The entries. Raises `InputError` if none of the first has a field that was named, as after a typing error."""
    first = list(islice(entries, START_LINES))
    for name, field in first[0].file.columns.items() if first else ():
        # Spans keep their attributes as a list of keys and values.
        if not any(find(e.values, field) is not _ABSENT or repr(field) in repr(e.values) for e in first):
            known = shown(", ".join(first[0].values), 300)
            raise InputError(
                f"{first[0].file.path} has no field {field!r} for --column {name}; its first row has {known}"
            )
    for entry in chain(first, entries):
        entry.file.line = entry.line
        yield entry


def renamed(entry: Entry) -> Entry:
    """The entry with each named field under the usual name of its part, in place of any other key for that part."""
    values, columns = entry.values, entry.file.columns
    moved = type(values)([(key, values[key]) for key in _other_keys(entry.keys, tuple(columns.items()))])
    for name, field in columns.items():
        value = value_of(values, name, field)
        is_prompt = name == "messages" and not isinstance(read_json(value), list)
        moved["prompt" if is_prompt else _USUAL_NAMES.get(name, name)] = value
    return Entry(entry.line, moved, entry.file)


@lru_cache(maxsize=256)
def _other_keys(keys: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> list[str]:
    replaced = {plain_name(name) for _, field in columns for name in (field, field.partition(".")[0])}
    for name, _ in columns:
        parts = _INPUTS if name in ("prompt", "messages") else (name,)
        replaced.update(plain_name(key) for part in parts for key in keys_by_part(keys).get(part, ()))
    return [key for key in keys if plain_name(key) not in replaced]


@lru_cache(maxsize=16)
def _unit_s(field: str) -> float:
    unit = _UNIT.search(field)
    return _UNITS_S[(unit[1] or unit[2]).lower()] if unit else 1
