"""Conversations in one row: OpenAI's messages, ShareGPT's conversations and MT-Bench's turns, also stored as text."""

import re
from typing import Any

from txi_backend.measuring.workloads.cells import plain_name, read_json, shown
from txi_backend.measuring.workloads.formats.beside import completed
from txi_backend.measuring.workloads.formats.entry import Entry, Format, one_by_one
from txi_backend.measuring.workloads.messages import has_media, message_text, read_message
from txi_backend.measuring.workloads.other_forms import refuse_other_parts
from txi_backend.measuring.workloads.row import Row

TEXT_PARTS = ("messages", "text")
_LIST_OR_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""").match
_HAS_A_ROLE = re.compile(r"""["'](role|from|type)["']\s*:\s*["'](system|developer|user|human)["']""", re.I).search
_HAS_CONTENT = re.compile(r"""["'](content|value|parts)["']\s*:""").search


def turns_of(entry: Entry) -> tuple[str, Any] | None:
    """The key of an entry's conversation, and its value. Under a prompt's name, that is a list of objects."""
    messages, text = entry.parts.get("messages"), entry.parts.get("text")
    if messages and not (text and plain_name(messages[0]) == "turns"):
        return messages
    return text if text and isinstance(text[1], list) and isinstance(text[1][0], dict) else None


def _stored(entry: Entry) -> tuple[str, Any] | None:
    """The key and the value of messages that are text, or are inside an object. A prompt may open with JSON too."""
    if found := turns_of(entry):
        return None if isinstance(found[1], list) else found
    key, value = entry.parts.get("text", ("", None))
    if isinstance(value, dict):
        return (key, value) if "messages" in value or "role" in value else None
    is_json = isinstance(value, str) and _LIST_OR_OBJECT(value) and value.rstrip().endswith(("]", "}"))
    return (key, value) if is_json and _HAS_A_ROLE(value) and _HAS_CONTENT(value) else None


def _read_stored(entry: Entry) -> Row:
    key, text = _stored(entry) or ("", "")
    value, rest = read_json(text), type(entry.values)((k, v) for k, v in entry.values.items() if k != key)
    if isinstance(value, dict):
        rest.update(value if "messages" in value else {"messages": [value]})
    elif isinstance(value, list):
        rest[key] = value
    else:
        raise ValueError(f"{key} is {shown(text)}, which is no JSON list of messages; check its quotes and its end")
    return entry.read(rest)


def read_conversation(entry: Entry) -> Row:
    """OpenAI's messages are sent up to the last answer; ShareGPT's up to the first, as other benchmarks do."""
    name, turns = turns_of(entry) or ("messages", [])
    if plain_name(name) == "turns" and isinstance(turns, list):  # MT-Bench keeps only the user's turns, as text.
        turns = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in turns]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{name} is {shown(turns)}, not a list of messages")
    row, messages = Row(entry.line), [read_message(turn) for turn in turns]
    refuse_other_parts(messages)
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        row.skipped = "with no user turn"
        return completed(row, entry, [name])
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
    return completed(row, entry, [name])


AS_TEXT = Format(
    "messages stored as text", one_by_one(_read_stored), parts=TEXT_PARTS, fits=lambda entry: bool(_stored(entry))
)
FORMAT = Format(
    "OpenAI's messages and ShareGPT", one_by_one(read_conversation), parts=TEXT_PARTS, fits=lambda e: bool(turns_of(e))
)
