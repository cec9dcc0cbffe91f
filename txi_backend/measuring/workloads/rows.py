"""Turns an entry of any known dataset or trace format into a `Row`. A format is known by its keys, row by row."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.config.limits import LONGEST_TOKENS
from txi_backend.measuring.workloads.cells import (
    FIELD_NAMES,
    is_missing,
    plain_name,
    read_count,
    read_fields,
    read_seconds,
    shown,
)
from txi_backend.measuring.workloads.columns import is_column, keys_by_part
from txi_backend.measuring.workloads.entries import Cells, bad_row, entries
from txi_backend.measuring.workloads.history import extended
from txi_backend.measuring.workloads.messages import (
    has_media,
    image_url,
    message_text,
    read_message,
    read_text,
)
from txi_backend.measuring.workloads.nested_rows import timed_turns, unwrapped
from txi_backend.measuring.workloads.other_forms import (
    keys_to_check,
    refuse_other_parts,
    refuse_other_rows,
    refuse_other_tools,
)

CHECKED_ROWS = 100_000
MENDED = "had messages that are empty or out of turn, which were joined to their neighbours"

_TIME_UNITS_S = {"timestampms": 0.001, "timestamps": 1, "arrivedat": 1}
_UNIX_TIMES = 1e9, 4e9
_BATCH_ENVELOPE = ("custom_id", "method", "url", "body")
_LIST_OR_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""").match
_HAS_A_ROLE = re.compile(r"""["'](role|from|type)["']\s*:\s*["'](system|developer|user|human)["']""", re.I).search
_HAS_CONTENT = re.compile(r"""["'](content|value|parts)["']\s*:""").search


class Row(msgspec.Struct, gc=False):
    """One row of a dataset. It has `texts`, `messages` or `ids`, or else only `input_tokens` for synthetic text."""

    line: int
    texts: tuple[str, ...] = ()
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    input_tokens: int | None = None
    blocks: list[int] | None = None
    """A trace's ids, one for every block of tokens. Equal leading ids stand for a shared prefix."""
    output_tokens: int | None = None
    answer: str | None = None
    """A recorded reply, whose length is the output length if the row states none."""
    reply: dict[str, Any] | None = None
    """The message of that reply, with its tool calls."""
    fields: dict[str, Any] | None = None
    """Its own request fields, in OpenAI's form."""
    later_turns: list[dict[str, Any]] | None = None
    """The rest of a conversation, after `messages` and `answer`. Only a run of conversations sends it."""
    prefers_chat: bool = False
    """Whether it was written as a conversation, and not as a prompt with a system prompt beside it."""
    unused: tuple[str, ...] = ()
    """The keys that nothing was read from."""
    time_s: float | None = None
    unclear_time: bool = False
    """Whether its time was read as milliseconds, although nothing states a unit and it has a fraction."""
    skipped: str | None = None
    """Why it cannot be sent."""
    repaired: str | None = None


def first_rows(path: Path | None, count: int = CHECKED_ROWS) -> Iterator[Row]:
    """The rows that are read before a launch, or none without a dataset. The survey reads them all before the load."""
    return islice(read_rows(path) if path else (), count)


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a file. Raises `InputError`, with the file and the line, at a row that cannot be understood."""
    time_s = None
    for line, entry in entries(path, is_column):
        try:
            if row := _trace_row(line, entry):
                time_s = row.time_s
                yield row
                continue
            for item in unwrapped(entry):
                first, *later = timed_turns(item) or [item]
                row = read_row(line, first, path.parent, time_s)
                row.later_turns = row.later_turns or later or None
                if row.messages and not row.skipped:
                    _make_request(row, row.messages)
                time_s = row.time_s
                yield row
        except (ValueError, RecursionError) as error:
            raise bad_row(path, line, error) from None


def _make_request(row: Row, written: list[dict[str, Any]]) -> None:
    """Give the row the history that it is sent with, as a request of its own."""
    row.messages = extended([], [*written, row.reply] if row.reply else written)
    if row.messages[-1]["role"] == "assistant":
        row.reply = row.messages.pop()
        row.answer = message_text(row.reply)
    if [message["role"] for message in row.messages] != [message["role"] for message in written]:
        row.repaired = row.repaired or MENDED


@lru_cache(maxsize=256)
def _trace_keys(names: tuple[str, ...]) -> tuple[str, str, str, str | None, tuple[str, ...]] | None:
    """The keys of the two lengths, the time and the blocks, and the unused keys, where a row is only a trace's."""
    keys = {part: found[0] for part, found in keys_by_part(names).items()}
    if keys.keys() - {"blocks"} != {"input_tokens", "output_tokens", "time"} or "body" in names:
        return None
    if (FIELD_NAMES - {"model"}) & set(names) or keys_to_check(names):
        return None
    unused = tuple(name for name in names if name and name not in keys.values())
    return keys["input_tokens"], keys["output_tokens"], keys["time"], keys.get("blocks"), unused


def _trace_row(line: int, entry: Any) -> Row | None:
    """A fast path for a well-formed row of a trace, since traces have millions. It gives what `read_row` would."""
    if not (isinstance(entry, dict) and (keys := _trace_keys(names := tuple(entry)))):
        return None
    given, generated, time, blocks, unused = keys
    unit_s = _unit_s(names, type(entry) is Cells)
    try:
        row = Row(line, input_tokens=read_count(given, entry[given]), unused=unused)
        row.output_tokens = read_count(generated, entry[generated])
        _read_time(row, time, entry[time], unit_s)
        row.blocks = _integers(blocks, entry[blocks]) or None if blocks else None
    except ValueError:
        return None
    return row if 0 < (row.input_tokens or 0) <= LONGEST_TOKENS else None


@lru_cache(maxsize=256)
def _unit_s(names: tuple[str, ...], in_table: bool) -> float | None:
    """The unit of a row's time, in seconds, or None if it is unknown and so taken for Mooncake's milliseconds.

    BurstGPT and Bailian count seconds, as tables usually do.
    """
    keys = keys_by_part(names)
    length = plain_name(keys.get("input_tokens", [""])[0])
    in_seconds = length == "requesttokens" or "parent_chat_id" in names or (in_table and length != "inputlength")
    return _TIME_UNITS_S.get(plain_name(keys["time"][0]), 1 if in_seconds else None)


def _read_time(row: Row, name: str, value: object, unit_s: float | None) -> None:
    """A number that is a recent date in Unix time has the unit that makes it one, unless its name states one."""
    number = row.time_s = read_seconds(name, value, 1)
    if type(value) is not int and (":" in value if type(value) is str else isinstance(value, datetime)):
        return
    if number >= _UNIX_TIMES[0] and plain_name(name) not in _TIME_UNITS_S:
        unit_s = next(
            (unit for unit in (1, 1e-3, 1e-6, 1e-9) if _UNIX_TIMES[0] <= number * unit < _UNIX_TIMES[1]), unit_s
        )
    row.time_s, row.unclear_time = number * (unit_s or 0.001), not unit_s and bool(number % 1)


def read_row(line: int, entry: Any, folder: Path, previous_s: float | None) -> Row:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f'{shown(entry)} is not a row; write an object such as {{"prompt": "..."}}')
    outer: list[str] = []
    refuse_other_rows(entry)
    if isinstance(entry.get("body"), dict):
        outer = [name for name in entry if name not in _BATCH_ENVELOPE]
        entry = entry["body"]
        refuse_other_rows(entry)
    keys = keys_by_part(tuple(entry))
    found: dict[str, tuple[str, Any]] = {}
    for part, names in keys.items():
        for name in names:
            value = entry[name]
            if value not in (None, "", []) if part == "text" else not is_missing(value) and value != []:
                in_cell = isinstance(entry, Cells) and part in ("texts", "ids", "blocks")
                in_cell = in_cell or (part == "messages" and isinstance(value, str))
                if plain_name(name) == "turns" and not str(value).startswith("["):  # It may be their number.
                    continue
                found[part] = name, _json_cell(name, value) if in_cell else value
                break

    row = Row(line, fields=read_fields(entry) or None)
    used = {found[part][0] for part in ("output_tokens", "time", "delay") if part in found}
    if "messages" in found and not ("text" in found and plain_name(found["messages"][0]) == "turns"):
        _read_conversation(row, *found["messages"])
        used.add(found["messages"][0])
    elif "ids" in found:
        row.ids = _integers(*found["ids"])
        used.add(found["ids"][0])
    elif "text" in found or "texts" in found:
        used.update(_read_texts(row, entry, found))
    elif "input_tokens" in found:
        row.input_tokens = read_count(*found["input_tokens"])
        row.blocks = _integers(*found["blocks"]) if "blocks" in found else None
        used.update(found[part][0] for part in ("input_tokens", "blocks") if part in found)
        row.skipped = None if row.input_tokens else "with 0 input tokens"
        if row.input_tokens > LONGEST_TOKENS:
            raise ValueError(f"{found['input_tokens'][0]} is above the limit of {LONGEST_TOKENS:,} tokens")
    elif keys.keys() & {"text", "texts", "messages", "ids", "input_tokens"} or not entry:
        row.skipped = "with no input"
    else:
        has = shown(", ".join(entry))
        raise ValueError(f"the row has {has}, but none of prompt, messages, conversations, input_ids or input_length")

    if "system" in found and _add_system_prompt(row, found["system"][1]):
        used.add(found["system"][0])
    if "images" in found and (row.texts or row.messages):
        used.add(found["images"][0])
        _attach_images(row, found["images"][1], folder)
    if "output_tokens" in found:
        row.output_tokens = read_count(*found["output_tokens"])
        if isinstance(entry, Cells) and row.texts in (("Total",), ("TOTAL",)):
            row.skipped = "with a spreadsheet's totals"
    elif "output_tokens" in keys and not row.answer:
        row.repaired = "had an empty output length, and got the default"
    unused = [name for name in entry if name not in used and name.strip().lower() not in (row.fields or ())]
    row.unused = (*outer, *(name for name in unused if name and entry[name] != [] and not is_missing(entry[name])))
    refuse_other_tools(row.fields or {})
    try:
        if "time" in found:
            _read_time(row, *found["time"], _unit_s(tuple(entry), isinstance(entry, Cells)))
        elif "delay" in found:
            row.time_s = (previous_s or 0) + read_seconds(*found["delay"], 0.001)
    except ValueError:
        if row.input_tokens:  # beside a prompt, it may be any column that happens to have this name
            raise
    return row


def _json_cell(name: str, cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        raise ValueError(f"{name} is {shown(cell)}, not a JSON list") from None


def _messages_in(name: str, text: str) -> Any:
    """The messages that a log has stored as text. A prompt may open with JSON too, and then stays as it is."""
    if not text.rstrip().endswith(("]", "}")):
        return text
    with suppress(ValueError):
        if isinstance(value := json.loads(text), list):
            return value
    raise ValueError(
        f"{name} is {shown(text)}, which holds messages as text and would be sent as one prompt; "
        'write them as a JSON list, under "messages"'
    )


def _integers(name: str, value: Any) -> list[int]:
    if not isinstance(value, list):
        raise ValueError(f"{name} is {shown(value)}, not a list of whole numbers")
    return [item if type(item) is int and item >= 0 else read_count(f"an item of {name}", item) for item in value]


def _read_texts(row: Row, entry: dict[str, Any], found: dict[str, tuple[str, Any]]) -> list[str]:
    """Read a prompt, a batch, or a query and its documents. Returns the keys that it read."""
    name, value = found.get("text") or found["texts"]
    if isinstance(value, str) and _LIST_OR_OBJECT(value) and _HAS_A_ROLE(value) and _HAS_CONTENT(value):
        value = _messages_in(name, value)
    if isinstance(value, list) and isinstance(value[0], dict):
        _read_conversation(row, name, value)
        return [name]
    if isinstance(value, list) and type(value[0]) is int:
        row.ids = _integers(name, value)
        return [name]
    values, used = value if isinstance(value, list) else [value], [name]
    if "text" in found and "texts" in found:
        more = found["texts"][1]
        values = values + (more if isinstance(more, list) else [more])
        used.append(found["texts"][0])
    elif isinstance(value, str) and plain_name(name) != "prompt":  # A prompt is whole; a question may have other parts.
        beside = {plain_name(key): key for key, text in entry.items() if isinstance(text, str) and text and key != name}
        before = [beside[key] for key in ("context", "passage") if key in beside]
        after = [beside[key] for key in ("input", "question") if key in beside and plain_name(name) == "instruction"]
        used = [*before, name, *after]
        values = ["\n\n".join(entry[key] for key in used)]
    row.texts = tuple(read_text(name, item) for item in values)
    if not all(text.strip() for text in row.texts):
        row.skipped = "with no input"
    return used


def _add_system_prompt(row: Row, text: Any) -> bool:
    """Put a system prompt before the row's input. Returns False if the row has no place for one."""
    messages = row.messages or ([{"role": "user", "content": row.texts[0]}] if len(row.texts) == 1 else [])
    if not isinstance(text, str) or not messages or messages[0]["role"] == "system":
        return False
    row.messages, row.texts = [{"role": "system", "content": read_text("the system prompt", text)}, *messages], ()
    return True


def _read_conversation(row: Row, name: str, turns: Any) -> None:
    """OpenAI's messages are sent up to the last answer; ShareGPT's up to the first, as other benchmarks do."""
    if plain_name(name) == "turns" and isinstance(turns, list):  # MT-Bench keeps only the user's turns, as text.
        turns = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in turns]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{name} is {shown(turns)}, not a list of messages")
    messages = [read_message(turn) for turn in turns]
    refuse_other_parts(messages)
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        row.skipped = "with no user turn"
        return
    if plain_name(name).startswith(("conversation", "turns")):
        first = roles.index("user")
        system = [message for message in messages[:first] if message["role"] == "system"]
        if len(system) < first:
            dropped = next(message["role"] for message in messages if message not in system)
            whose = "the model's turn" if dropped == "assistant" else f"a turn of the role {shown(dropped)}"
            row.repaired = f"opened with {whose}, which was dropped"
        reply = messages[first + 1 : first + 2] if roles[first + 1 : first + 2] == ["assistant"] else []
        row.later_turns = messages[first + 1 + len(reply) :] or None
        messages = [*system, messages[first], *reply]
    if messages[-1]["role"] == "assistant":
        row.reply = messages.pop()
        row.answer = message_text(row.reply)
    row.messages, row.prefers_chat = messages, True
    if not has_media(messages) and not any(message_text(m).strip() for m in messages if m["role"] == "user"):
        row.skipped = "with no input"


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
