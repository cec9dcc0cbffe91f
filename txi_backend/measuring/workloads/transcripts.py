"""Reads a file's conversations: rows that hold a whole one, and rows that a session id joins into one.

Conversations start in the middle and are held many times over, so unlike other datasets they are kept in memory.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, read_seconds, shown
from txi_backend.measuring.workloads.entries import bad_row, entries
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.rows import (
    SYSTEM_ROLES,
    Row,
    is_column,
    plain_name,
    read_row,
    timed_turns,
    unwrapped,
)
from txi_backend.measuring.workloads.scripts import Message, Script, Turn
from txi_backend.measuring.workloads.survey import BLOCK_TOKENS

MOST_CHARACTERS = 64_000_000
"""No conversation is begun once this much has been read."""
_ROW_CHARACTERS = 200
_SESSION_KEYS = ("sessionid", "conversationid")
_RESULTS = ("tool", "function", "observation", "ipython")

_Timed = tuple[Row, float]
"""A row and its delay."""


@dataclass
class Transcripts:
    """A file's conversations. The lengths of their texts are not counted yet."""

    scripts: list[Script] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    block_tokens: int = BLOCK_TOKENS
    whole_lengths: bool | None = None
    """Whether a trace's lengths include the history. None if no session of several rows gives lengths."""
    unread_line: int | None = None
    """Where reading stopped, because of `MOST_CHARACTERS`."""


def read_transcripts(path: Path) -> Transcripts:
    """Raises `InputError`, with the file and the line, at a row that cannot be understood."""
    found, size = Transcripts(), 0
    sessions: dict[object, list[_Timed]] = {}
    for session, row, delay_s in _rows(path):
        if size > MOST_CHARACTERS and session not in sessions:
            found.unread_line = row.line
            break
        if row.ids:
            raise bad_row(path, row.line, "a conversation needs text, and this row has token ids; drop --users")
        if row.skipped or row.output_tokens == 0:
            found.skipped[row.skipped or "with 0 output tokens"] += 1
            continue
        sessions.setdefault(session, []).append((row, delay_s))
        found.rows.append(row)
        size += _ROW_CHARACTERS + sum(len(str(message["content"])) for message in _messages(row))
        while row.blocks and found.block_tokens > 1 and (len(row.blocks) - 1) * found.block_tokens > _length(row):
            found.block_tokens //= 2
    pairs = [(a, b) for rows in sessions.values() for (a, _), (b, _) in pairwise(rows) if _length(a) and _length(b)]
    if pairs:  # Growing lengths alone can be chance, so without block ids every row must show it.
        share = sum(_extends(a, b) for a, b in pairs) / len(pairs)
        found.whole_lengths = share > 0.5 if pairs[0][0].blocks else share == 1
    found.scripts = [_script(rows, bool(found.whole_lengths)) for rows in sessions.values()]
    return found


def _rows(path: Path) -> Iterator[tuple[object, Row, float]]:
    """Each row, with what names its conversation, and its delay."""
    for line, entry in entries(path, is_column):
        try:
            for item in unwrapped(entry):
                session = _taken(item, _SESSION_KEYS)
                session = object() if session is None else str(session)
                for part in timed_turns(item) or [item]:
                    delay = _taken(part, ("delay",))
                    if (delay_s := 0.0 if delay is None else read_seconds("delay", delay, 0.001)) < 0:
                        raise ValueError(f"delay is {shown(delay)}, not a number of milliseconds of 0 or more")
                    yield session, read_row(line, part, path.parent, None), delay_s
        except (ValueError, RecursionError) as error:
            raise bad_row(path, line, error) from None


def _taken(entry: Any, names: tuple[str, ...]) -> Any:
    """Remove the first of these keys from the entry, and return its value, if it has one."""
    key = next((key for key in entry if plain_name(key) in names), None) if isinstance(entry, dict) else None
    value = None if key is None else entry.pop(key)
    return None if is_missing(value) else value


def _length(row: Row) -> int:
    return row.input_tokens or 0


def _extends(before: Row, after: Row) -> bool:
    """Whether a trace's row looks like the row before it, its reply, and more."""
    if before.blocks and after.blocks and len(before.blocks) > 1:
        return before.blocks[0] == after.blocks[0] and _length(after) > _length(before)
    return _length(after) > _length(before) + (before.output_tokens or 0)


def _messages(row: Row) -> list[Message]:
    if not row.messages:
        return [{"role": "user", "content": "\n".join(row.texts)}] if row.texts else []
    return [*row.messages, *filter(None, [row.reply]), *(row.later_turns or ())]


def _script(rows: list[_Timed], whole_lengths: bool) -> Script:
    first = rows[0][0]
    script = Script([], blocks=first.blocks or [], start_s=first.time_s, line=first.line)
    turns, said, before = script.turns, list[Message](), first
    for row, delay_s in rows:
        messages = _messages(row)
        if not messages:
            new = [Turn(tokens=_length(row))]
            if whole_lengths and turns and _extends(before, row):
                new[0].tokens = max(_length(row) - _length(before) - (before.output_tokens or 0), 1)
            elif whole_lengths and turns:
                new[0].restarts = True
        else:
            # Logs of agents hold each request as it was sent, with all of its history.
            repeats = bool(row.messages and said) and len(messages) > len(said) and messages[: len(said)] == said
            restarts = not repeats and any(m["role"] in ("system", "assistant") for m in messages[:-1])
            if turns and restarts:
                end = -1 if messages[-1]["role"] == "assistant" else len(messages)
                new = [Turn(_mended(messages[:end]), answer=_mended(messages)[-1] if end < 0 else None, restarts=True)]
            else:
                system = [] if turns else list(takewhile(lambda m: m["role"] in SYSTEM_ROLES, messages))
                script.system = script.system or "\n\n".join(map(message_text, system))
                fresh = _mended(messages)[len(said) if repeats else len(system) :]
                only_questions = len(rows) == 1 and all(m["role"] == "user" for m in fresh)  # As in MT-Bench.
                new = [Turn([message]) for message in fresh] if only_questions else _turns(fresh, turns)
            said = messages
        for turn in new:
            turn.output_tokens, turn.fields = row.output_tokens or 0, row.fields or first.fields
        if new and turns:
            new[0].think_s = delay_s
            if row.time_s is not None and before.time_s is not None:
                new[0].gap_s = max(row.time_s - before.time_s, 0)
        elif len(rows) == 1:  # The row's one delay stands before each of its turns.
            for turn in new:
                turn.think_s = delay_s
        turns += new
        before = row
    return script


def _turns(messages: list[Message], earlier: list[Turn]) -> list[Turn]:
    """Split messages at the model's replies. Replies before any other message answer the last of `earlier`."""
    turns: list[Turn] = []
    for message in messages:
        last = turns[-1] if turns else earlier[-1] if earlier else None
        if message["role"] == "assistant":
            if last:
                last.answer = _joined(last.answer, message) if last.answer else message
        elif turns and turns[-1].messages and not turns[-1].answer:
            turns[-1].messages.append(message)
        else:
            turns.append(Turn([message]))
    return turns


def _joined(first: Message, second: Message) -> Message:
    """Two replies in a row as one, since chat templates want the roles to take turns."""
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    text = "\n\n".join(filter(None, map(message_text, (first, second))))
    return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}


def _mended(messages: list[Message]) -> list[Message]:
    """The messages as servers take them: each call has an id and its arguments as text, and each result names a call.

    Training files often leave these out. A result without any call before it is sent as the user's message.
    """
    mended, unanswered = [], list[str]()
    for place, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls")
        if role == "function_call":
            message = {"role": "assistant", "content": message["content"]}
        elif isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            calls = [_call(call, f"c{place:05}{k:03}") for k, call in enumerate(calls)]
            message = {**message, "tool_calls": calls}
            unanswered += [call["id"] for call in calls]
        elif calls:
            message = {"role": role, "content": f"{message_text(message)}\n{calls}".strip()}
        elif role in _RESULTS and unanswered:
            given = message.get("tool_call_id")
            answered = unanswered.pop(unanswered.index(given) if given in unanswered else 0)
            message = {**message, "role": "tool", "tool_call_id": answered}
        elif role in _RESULTS:
            message = {"role": "user", "content": message["content"]}
        else:
            unanswered = []
        mended.append(message if message["content"] is not None or calls else {**message, "content": ""})
    return mended


def _call(call: dict[str, Any], spare_id: str) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    named = {"name": function.get("name"), "arguments": text}
    return {"id": str(call.get("id") or spare_id), "type": "function", "function": named}
