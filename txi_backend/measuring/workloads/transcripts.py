"""Reads a file's conversations: rows that hold a whole one, and rows that a session id joins into one.

Conversations start in the middle and are held many times over, so unlike other datasets they are kept in memory.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, plain_name, read_seconds, shown
from txi_backend.measuring.workloads.columns import is_column
from txi_backend.measuring.workloads.entries import bad_row, entries
from txi_backend.measuring.workloads.history import extended
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.nested_rows import timed_turns, unwrapped
from txi_backend.measuring.workloads.rows import MENDED, Row, read_row
from txi_backend.measuring.workloads.scripts import Message, Script, Turn
from txi_backend.measuring.workloads.survey import BLOCK_TOKENS

MOST_CHARACTERS = 64_000_000
"""No conversation is begun once this much has been read."""
_ROW_CHARACTERS = 200
_SESSION_KEYS = ("sessionid", "conversationid")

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
    turns, before = script.turns, first
    said, history = list[Message](), list[Message]()  # The last row's messages, as written and as they are sent.
    for row, delay_s in rows:
        messages = _messages(row)
        if not messages:
            new = [Turn(tokens=_length(row))]
            if whole_lengths and turns and _extends(before, row):
                new[0].tokens = max(_length(row) - _length(before) - (before.output_tokens or 0), 1)
            elif whole_lengths and turns:
                new[0].restarts = True
        else:
            whole = extended([], messages)
            # Logs of agents hold each request as it was sent, with all of its history.
            extends = bool(row.messages and said) and len(messages) > len(said) and messages[: len(said)] == said
            repeats = extends and len(whole) > len(history) and whole[: len(history)] == history
            restarts = not repeats and (extends or any(m["role"] in ("system", "assistant") for m in messages[:-1]))
            questions = [] if len(rows) > 1 else _questions(messages)
            if turns and restarts:
                answered = whole[-1]["role"] == "assistant"
                new = [Turn(whole[:-1] if answered else whole, answer=whole[-1] if answered else None, restarts=True)]
            else:
                system = [] if turns or whole[0]["role"] != "system" else whole[:1]
                script.system = script.system or "".join(map(message_text, system))
                new = questions or _turns(whole[len(history) if repeats else len(system) :], turns)
            if not questions and [m["role"] for m in whole] != [m["role"] for m in messages]:
                row.repaired = row.repaired or MENDED
            said, history = messages, whole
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


def _questions(messages: list[Message]) -> list[Turn]:
    """A turn for each message, if only the user speaks after the system prompt, as in MT-Bench."""
    asked = list(dropwhile(lambda message: message["role"] == "system", messages))
    if any(message["role"] != "user" for message in asked):
        return []
    return [Turn(sent) for message in asked if (sent := extended([], [message]))]


def _turns(history: list[Message], earlier: list[Turn]) -> list[Turn]:
    """Split a part of a history at the model's replies. A reply at its start answers the last of `earlier`."""
    turns: list[Turn] = []
    for message in history:
        if message["role"] == "assistant":
            (turns or earlier)[-1].answer = message
        elif turns and turns[-1].messages and not turns[-1].answer:
            turns[-1].messages.append(message)
        else:
            turns.append(Turn([message]))
    return turns
