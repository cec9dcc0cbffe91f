"""Applies `--column NAME=FIELD`, which says where any other table keeps the parts of a row."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.cells import is_missing, plain_name, read_json, read_object, read_time, shown
from txi_backend.measuring.workloads.columns import keys_by_part, usual_name
from txi_backend.measuring.workloads.formats.entry import Entry

_SEARCHED_ENTRIES = 200
_ABSENT = object()
_UNITS_S = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIT = re.compile(r"[\W_](ms|us|ns)\W*$|[a-z](Ms|Us|Ns)$")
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
    if name in ("time", "end_time"):
        unit = _UNIT.search(field)
        return read_time(field, value, _UNITS_S[(unit[1] or unit[2]).lower()] if unit else 1)
    return value


def checked(entries: Iterator[Entry]) -> Iterator[Entry]:
    """The entries. Raises `InputError` if none of the first has a field that was named, as after a typing error."""
    first = list(islice(entries, _SEARCHED_ENTRIES))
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
    keys, moved = keys_by_part(tuple(values)), dict[str, Any]()
    dropped = {plain_name(name) for field in columns.values() for name in (field, field.partition(".")[0])}
    for name, field in columns.items():
        value = value_of(values, name, field)
        if name in ("prompt", "messages"):
            is_list = name == "messages" and isinstance(read_json(value), list)
            moved["messages" if is_list else "prompt"] = value
            dropped.update(plain_name(key) for part in _INPUTS for key in keys.get(part, ()))
        else:
            moved[{"time": "timestamp_s", "model": "model"}.get(name) or usual_name(name)] = value
            dropped.update(plain_name(key) for key in keys.get(name, ()))
    kept = type(values)((key, value) for key, value in values.items() if plain_name(key) not in dropped)
    kept.update(moved)
    return Entry(entry.line, kept, entry.file)
