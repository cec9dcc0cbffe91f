"""Entries that hold several rows: a list under one key, and a session of turns."""

from typing import Any

from txi_backend.measuring.workloads.columns import keys_by_part
from txi_backend.measuring.workloads.messages import read_role, read_text
from txi_backend.measuring.workloads.other_forms import refuse_other_rows


def unwrapped(entry: Any) -> list[Any]:
    """The rows of `{"data": [...]}` and its like, or else the entry itself."""
    if type(entry) is dict and not keys_by_part(tuple(entry)):
        refuse_other_rows(entry)
        lists = [value for value in entry.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1:
            return lists[0]
    return [entry]


def timed_turns(entry: Any) -> list[dict[str, Any]]:
    """If the entry is one of AIPerf's sessions, its requests. Each is a row, and gets what stands beside `turns`.

    Only the user's turns are requests. The model's is the reply to the one before, and any other goes with the next.
    """
    turns = entry.get("turns") if type(entry) is dict else None
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return []
    if any(key.lower() in ("content", "value", "tool_calls") for turn in turns for key in turn):
        return []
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
