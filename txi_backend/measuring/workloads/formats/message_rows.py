"""Tables with one message per row, such as OASST's or a chat application's database.

Each message of the user, and each result of a tool that the model answers, is a request with the history before it.
The rows of a conversation may be anywhere in the file, so the file is held in memory.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from txi_backend.measuring.workloads.cells import (
    is_missing,
    plain_name,
    read_json,
    read_label,
    read_seconds,
    read_time,
)
from txi_backend.measuring.workloads.formats.anthropic import objects
from txi_backend.measuring.workloads.formats.entry import Entry, Format
from txi_backend.measuring.workloads.messages import read_role
from txi_backend.measuring.workloads.row import Row

MOST_CHARACTERS = 500_000_000
_ROW_CHARACTERS = 1000
_NAMES = {
    "role": "role from speaker sender author authorrole messagerole messagetype type",
    "content": "content text message value utterance body prompt",
    "session": "sessionid conversationid messagetreeid threadid chatid dialogueid dialogid convid conversation "
    "session thread chat dialogue dialog",
    "id": "messageid id",
    "parent": "parentid parentmessageid",
    "order": "turn turnid turnindex messageindex position sequence seq",
    "time": "timestamps timestamp timestampms createdat createddate createtime created time",
    "tool_calls": "toolcalls",
    "tool_call_id": "toolcallid",
}


class _Said(NamedTuple):
    entry: Entry
    message: dict[str, Any]
    id: str | None
    parent: str | None
    order: float | None
    time_s: float | None


@lru_cache(maxsize=256)
def _keys(keys: tuple[str, ...]) -> dict[str, list[str]]:
    given = {plain_name(key): key for key in keys}
    return {part: [given[name] for name in names.split() if name in given] for part, names in _NAMES.items()}


def _parts(entry: Entry) -> dict[str, Any]:
    values, keys = entry.values, _keys(entry.keys)
    parts = {part: next((values[k] for k in names if not is_missing(values[k])), None) for part, names in keys.items()}
    parts["role"] = next(filter(None, (read_role(values[key]) for key in keys["role"])), parts["role"])
    parts["content"] = next((values[key] for key in keys["content"] if values[key] not in (None, "")), "")
    return parts


def _fits(entry: Entry) -> bool:
    has_content = _keys(entry.keys)["content"] and "messages" not in entry.parts
    return bool(has_content and read_role(_parts(entry)["role"]))


def _read(entries: Iterator[Entry]) -> Iterator[Row]:
    sessions: dict[str | None, list[_Said]] = {}
    size = 0
    for entry in entries:
        parts = _parts(entry)
        if (size := size + _ROW_CHARACTERS + len(str(parts["content"]))) > MOST_CHARACTERS:
            raise ValueError(f"txi holds up to {MOST_CHARACTERS // 10**6} MB of single messages; split the file here")
        sessions.setdefault(read_label(parts["session"]), []).append(_said(entry, parts))
    only_user = all(said.message["role"] == "user" for messages in sessions.values() for said in messages)
    # Where a question and its answer have one time, the rest of the file shows which way it runs.
    times = [(messages[0].time_s or 0, messages[-1].time_s or 0) for messages in sessions.values()]
    newest_first = (sum(first - last for first, last in times) or times[0][0] - times[-1][0]) > 0
    for session, messages in sessions.items():
        if not session:
            _refuse_interleaved(messages)
        if all(said.order is not None for said in messages) and session:
            messages.sort(key=lambda said: (said.order, said.message["role"] == "assistant"))
        elif all(said.time_s is not None for said in messages):
            messages = sorted(messages[::-1] if newest_first else messages, key=lambda said: said.time_s or 0)
        elif all(said.id and said.id.isdecimal() for said in messages) and session:
            messages.sort(key=lambda said: int(said.id or 0))
        yield from _requests(messages, session, only_user)


def _refuse_interleaved(messages: list[_Said]) -> None:
    """Without a column for the conversation, two questions before two answers would be paired wrongly."""
    at = "".join(said.message["role"][:1].lower() for said in messages).find("uuaa")
    entry = messages[at].entry
    has_other_columns = set(entry.keys).difference(*_keys(entry.keys).values())
    if at >= 0 and has_other_columns and not any(said.parent for said in messages):
        entry.file.line = entry.line
        raise ValueError("the messages of several conversations seem mixed; name their id with --column session=FIELD")


def _said(entry: Entry, parts: dict[str, Any]) -> _Said:
    if not isinstance(parts["role"], str):
        raise ValueError("the message has no role, as the rows before it do; write user, assistant, system or tool")
    blocks = read_json(parts["content"])
    has_blocks = objects(blocks) and all("type" in block for block in objects(blocks)) and parts["role"] != "tool"
    message = {
        "role": parts["role"],
        "content": blocks if has_blocks else parts["content"],
        "tool_calls": objects(parts["tool_calls"]),
        "tool_call_id": parts["tool_call_id"],
    }
    order = None if parts["order"] is None else read_seconds("the turn's number", parts["order"], 1)
    unit_s = 0.001 if plain_name(next(iter(_keys(entry.keys)["time"]), "")) == "timestampms" else 1
    time_s = None if parts["time"] is None else read_time("the message's time", parts["time"], unit_s)
    return _Said(entry, message, read_label(parts["id"]), read_label(parts["parent"]), order, time_s)


def _parents(messages: list[_Said], session: str | None) -> list[int | None]:
    """For each message, the place of the one before it."""
    if any(said.parent for said in messages):
        places = {said.id: place for place, said in enumerate(messages) if said.id}
        return [places.get(said.parent or "") for said in messages]
    # Without ids, a system prompt opens a conversation. Before the first, each question stands alone.
    parents: list[int | None] = []
    opened = bool(session)
    for place, said in enumerate(messages):
        role = said.message["role"]
        opens = not place or (not session and role == "system") or (not opened and role == "user")
        opened = opened or role == "system"
        parents.append(None if opens else place - 1)
    return parents


def _requests(messages: list[_Said], session: str | None, only_user: bool) -> Iterator[Row]:
    following: dict[int | None, list[int]] = {}
    for place, parent in enumerate(_parents(messages, session)):
        following.setdefault(None if only_user else parent, []).append(place)
    names: dict[int, str] = {}
    in_a_request = set[int]()
    for path in _paths(following):
        said, after = messages[path[-1]], following.get(path[-1], [])
        entry, reply = said.entry, next((at for at in after if messages[at].message["role"] == "assistant"), None)
        if said.message["role"] not in ("user", "tool") or (after and reply is None):
            continue
        held = path if reply is None else [*path, reply]
        entry.file.line = entry.line
        read = {key for keys in _keys(entry.keys).values() for key in keys}
        request = {key: value for key, value in entry.values.items() if key not in read}
        if only_user and isinstance(said.message["content"], str):
            request["prompt"] = said.message["content"]
        else:
            request["messages"] = [messages[at].message for at in held]
        counts = {} if reply is None else messages[reply].entry.parts
        request.update(counts[part] for part in ("input_tokens", "output_tokens", "usage") if part in counts)
        row = entry.read(request)
        row.session = session or names.setdefault(path[0], entry.file.new_session())
        row.time_s, row.end_s = said.time_s, None if reply is None else messages[reply].time_s
        in_a_request.update(held)
        yield row
    for place, said in enumerate(messages):
        if place not in in_a_request:
            yield Row(said.entry.line, skipped="with a message that no request holds, such as a second answer")


def _paths(following: dict[int | None, list[int]]) -> Iterator[list[int]]:
    """For each message, the places of those that lead to it and its own. A message comes before those that follow."""
    pending = [[place] for place in reversed(following.get(None, []))]
    while pending:
        yield (path := pending.pop())
        pending += [[*path, place] for place in reversed(following.get(path[-1], []))]


# A plain list of prompts may have a column "type" too, so that one counts only beside a conversation's id.
_SIGNS = (*_NAMES["role"].split()[:-1], *(f"type {name}" for name in _NAMES["session"].split()))
FORMAT = Format("one message per row", _read, signs=_SIGNS, fits=_fits, whole_file=True)
