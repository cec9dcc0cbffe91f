"""Reads what any row may have beside its input: a system prompt, images, fields, lengths, times and a session."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from txi_backend.measuring.workloads.cells import (
    is_date,
    is_failure,
    is_missing,
    plain_name,
    read_count,
    read_fields,
    read_label,
    read_seconds,
    read_time,
    shown,
)
from txi_backend.measuring.workloads.columns import keys_by_part
from txi_backend.measuring.workloads.entries import Cells
from txi_backend.measuring.workloads.formats.entry import Entry
from txi_backend.measuring.workloads.formats.usage import usage_of
from txi_backend.measuring.workloads.messages import image_url, read_text
from txi_backend.measuring.workloads.other_forms import refuse_other_tools
from txi_backend.measuring.workloads.row import FAILED, WINDOWS, Row

_TIME_UNITS_S = {"timestampms": 0.001, "timestamps": 1, "arrivedat": 1}
_ALWAYS_READ = frozenset(("output_tokens", "time", "end_time", "delay", "session", "user", "cached_tokens"))


def completed(row: Row, entry: Entry, read_keys: Iterable[str]) -> Row:
    """The row, whose input came from `read_keys`, with the rest of its entry."""
    parts, values, used = entry.parts, entry.values, set(read_keys)
    if fields := read_fields(values):
        refuse_other_tools(fields)
        row.fields, row.offers_tools, row.model = fields, "tools" in fields, fields.get("model")
        named = set(map(plain_name, fields))
        used.update(key for key in values if plain_name(key) in named)
    if "system" in parts and _add_system_prompt(row, parts["system"][1]):
        used.add(parts["system"][0])
    if "images" in parts and (row.texts or row.messages):
        used.add(parts["images"][0])
        _attach_images(row, parts["images"][1], entry.file.path.parent)
    if "output_tokens" in parts:
        row.output_tokens = read_count(*parts["output_tokens"])
    elif not row.answer and "output_tokens" in keys_by_part(entry.keys):
        row.repaired = "had an empty output length, and got the default"
    if "delay" in parts:
        row.delay_s = read_seconds(*parts["delay"], 0.001)
        if row.delay_s < 0:
            raise ValueError(f"delay is {shown(parts['delay'][1])}, not a number of milliseconds of 0 or more")
    if "session" in parts:
        row.session = read_label(parts["session"][1])
    if values.get("window") in WINDOWS:
        row.window, row.is_logged = values["window"], True
        used.add("window")
    if "user" in parts:
        row.user = read_label(parts["user"][1])
    try:
        _read_measured(row, entry)
    except ValueError:
        if row.input_tokens:  # Beside a prompt, it may be any column that happens to have such a name.
            raise
    if "usage" in parts and any(counts := usage_of(parts["usage"][1])):
        row.logged_tokens, row.output_tokens = counts[0] or row.logged_tokens, counts[1] or row.output_tokens
        row.cached_tokens = counts[2]
        used.add(parts["usage"][0])
    if "status" in parts and row.time_s is not None:  # Only a log's status is that of a call.
        row.skipped = FAILED if is_failure(parts["status"][1]) else row.skipped
        used.add(parts["status"][0])
    used.update([key for part, (key, _) in parts.items() if part in _ALWAYS_READ])
    if len(used) < len(values):
        row.unused = tuple(
            k for k, value in values.items() if k not in used and k and value != [] and not is_missing(value)
        )
    return row


def _read_measured(row: Row, entry: Entry) -> None:
    parts = entry.parts
    if "time" in parts:
        name, value = parts["time"]
        unit_s = _unit_s(entry.keys, type(entry.values) is Cells)
        row.time_s = read_time(name, value, unit_s or 0.001)
        if not unit_s and row.time_s < 1e9 and type(value) is not int and not is_date(value):
            row.unclear_time = bool(read_seconds(name, value, 1) % 1)
        elif unit_s and unit_s < 1 and not is_date(value):  # The name states milliseconds, however many they are.
            row.time_s = read_seconds(name, value, unit_s)
        if "end_time" in parts:
            row.end_s = read_time(*parts["end_time"], unit_s or 0.001)
    if "input_tokens" in parts:
        row.logged_tokens = row.input_tokens or read_count(*parts["input_tokens"])
    if "cached_tokens" in parts:
        row.cached_tokens = read_count(*parts["cached_tokens"])


@lru_cache(maxsize=256)
def _unit_s(names: tuple[str, ...], in_table: bool) -> float | None:
    """The unit of a row's time, in seconds, or None if it is unknown and so taken for Mooncake's milliseconds.

    BurstGPT and Bailian count seconds, as tables usually do.
    """
    keys = keys_by_part(names)
    length = plain_name(keys.get("input_tokens", [""])[0])
    in_seconds = length == "requesttokens" or "parent_chat_id" in names or (in_table and length != "inputlength")
    return _TIME_UNITS_S.get(plain_name(keys["time"][0]), 1 if in_seconds else None)


def _add_system_prompt(row: Row, text: Any) -> bool:
    """Put a system prompt before the row's input. Returns False if the row has no place for one."""
    messages = row.messages or ([{"role": "user", "content": row.texts[0]}] if len(row.texts) == 1 else [])
    if not isinstance(text, str) or not messages or messages[0]["role"] == "system":
        return False
    row.messages, row.texts = [{"role": "system", "content": read_text("the system prompt", text)}, *messages], ()
    return True


def _attach_images(row: Row, images: Any, folder: Path) -> None:
    parts = [
        {"type": "image_url", "image_url": {"url": image_url(image, folder)}}
        for image in (images if isinstance(images, list) else [images])
    ]
    row.messages, row.texts = row.messages or [{"role": "user", "content": "\n".join(row.texts)}], ()
    row.prefers_chat = True
    turn = next(message for message in row.messages if message["role"] == "user")
    content = turn["content"] or ""
    if isinstance(content, str):  # LLaVA's files mark the image's place, which the chat template does itself
        content = [{"type": "text", "text": content.replace("<image>", "").strip()}]
    turn["content"] = [*parts, *content]
