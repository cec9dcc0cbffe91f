"""AIPerf's sessions: one row holds a list of turns, each with its text or its lengths, and its delay."""

from collections.abc import Iterator
from typing import Any

from txi_backend.measuring.workloads.columns import keys_by_part
from txi_backend.measuring.workloads.formats.entry import Entry, Format
from txi_backend.measuring.workloads.messages import read_role, read_text
from txi_backend.measuring.workloads.row import Row


def _fits(entry: Entry) -> bool:
    turns = entry.values.get("turns")
    if not (turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return False
    return not any(key.lower() in ("content", "value", "tool_calls") for turn in turns for key in turn)


def _read(entries: Iterator[Entry]) -> Iterator[Row]:
    for entry in entries:
        session, rows = entry.file.new_session(), [entry.read(request) for request in _requests(entry.values)]
        rows[0].turns_after = len(rows) - 1
        for row in rows:
            row.session = row.session or session
            yield row


def _requests(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Each request of a session, with what stands beside `turns`.

    Only the user's turns are requests. The model's is the reply to the one before, and any other goes with the next.
    """
    turns = entry["turns"]
    beside = {key: value for key, value in entry.items() if key != "turns"}
    rows: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []
    for turn in turns:
        turn = dict(turn)
        role = read_role(turn.pop("role", None)) or "user"
        if role == "user":
            rows.append(beside | turn)
            for key in keys_by_part(tuple(beside)).get("system", ()):  # From here on, it is part of the history.
                del beside[key]
            if waiting:
                _messages_of(rows[-1])[:0], waiting = waiting, []
        elif not rows:
            texts = [beside.get("system"), *(message.get("content") for message in _messages_of(turn))]
            beside["system"] = "\n\n".join(read_text("a turn's text", text) for text in texts if text)
        elif role == "assistant" and not waiting:
            _messages_of(rows[-1]).extend(_messages_of(turn, role))
        else:
            waiting += _messages_of(turn)
    if waiting or (turns and not rows):
        raise ValueError("the session ends with a system's or a tool's turn, which no request would hold; remove it")
    return rows


def _messages_of(turn: dict[str, Any], role: str = "user") -> list[dict[str, Any]]:
    """The messages of a session's turn. Its text is moved into them."""
    keys = keys_by_part(tuple(turn))
    if "messages" not in turn and (names := keys.get("text") or keys.get("texts")):
        texts = turn.pop(names[0])
        turn["messages"] = [{"role": role, "content": text} for text in (texts if type(texts) is list else [texts])]
    if not isinstance(messages := turn.get("messages"), list) or not all(type(each) is dict for each in messages):
        raise ValueError("a session with turns of several roles needs the text of each turn, and one has none")
    return messages


FORMAT = Format("AIPerf's sessions", _read, signs=("turns",), fits=_fits)
