"""Reads a file's conversations: rows that hold a whole one, and rows that a session id joins into one.

Conversations start in the middle and are held many times over, so unlike other datasets they are kept in memory.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path

from txi_backend.measuring.workloads.entries import bad_row
from txi_backend.measuring.workloads.history import extended
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.row import AFTER, CONTINUED
from txi_backend.measuring.workloads.rows import MENDED, Columns, Row, main_model, written_rows
from txi_backend.measuring.workloads.scripts import Message, Script, Turn
from txi_backend.measuring.workloads.survey import BLOCK_TOKENS

MOST_CHARACTERS = 64_000_000
"""No conversation is begun once this much has been read."""
_ROW_CHARACTERS = 200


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


def read_transcripts(
    path: Path, columns: Columns = None, served: str | None = None, replayed: bool = False
) -> Transcripts:
    """Raises `InputError`, with the file and the line, at a row that cannot be understood.

    Of a log's models, only one is kept: the `served` one, or else the most requested.
    `replayed` chooses among the rows of an imported trace, as `WINDOWS` explains.
    """
    found, size = Transcripts(), 0
    sessions: dict[object, list[Row]] = {}
    for row in written_rows(path, columns, main_model(path, columns, served)):
        if row.window == (AFTER if replayed else CONTINUED):
            continue
        session = row.session or object()
        if size > MOST_CHARACTERS and session not in sessions:
            found.unread_line = row.line
            break
        if row.ids:
            raise bad_row(path, row.line, "a conversation needs text, and this row has token ids; drop --users")
        if row.skipped or row.output_tokens == 0:
            found.skipped[row.skipped or "with 0 output tokens"] += 1
            continue
        sessions.setdefault(session, []).append(row)
        found.rows.append(row)
        size += _ROW_CHARACTERS + sum(len(str(message["content"])) for message in _messages(row))
        found.block_tokens = row.block_tokens or found.block_tokens
        while (
            row.blocks
            and not row.block_tokens
            and found.block_tokens > 1
            and (len(row.blocks) - 1) * found.block_tokens > _length(row)
        ):
            found.block_tokens //= 2
    for rows in sessions.values():  # A log may be newest first, or in the order in which its calls ended.
        if all(row.time_s is not None for row in rows):
            rows.sort(key=lambda row: row.time_s or 0)
    pairs = [(a, b) for rows in sessions.values() for a, b in pairwise(rows) if _length(a) and _length(b)]
    if pairs:  # Growing lengths alone can be chance, so without block ids every row must show it.
        share = sum(_extends(a, b) for a, b in pairs) / len(pairs)
        found.whole_lengths = pairs[0][0].is_logged or (share > 0.5 if pairs[0][0].blocks else share == 1)
    written = {block for rows in sessions.values() for block in rows[0].blocks or ()}
    for before, row in pairs:
        if found.whole_lengths and not _extends(before, row):
            written.update((row.blocks or [])[_same_blocks(before, row) :])
    found.scripts = [_script(rows, bool(found.whole_lengths), written) for rows in sessions.values()]
    return found


def _length(row: Row) -> int:
    return (row.logged_tokens if row.is_logged else row.input_tokens) or 0


def _extends(before: Row, after: Row) -> bool:
    """Whether a trace's row looks like the row before it, its reply, and more."""
    if before.window and before.block_tokens:  # An import names every block that is shared, to the nearest one.
        if (_same_blocks(before, after) + 0.5) * before.block_tokens < _length(before):
            return False
    elif before.blocks and after.blocks and len(before.blocks) > 1:
        return before.blocks[0] == after.blocks[0] and _length(after) > _length(before)
    return _length(after) > _length(before) + (before.output_tokens or 0)


def _same_blocks(before: Row, after: Row) -> int:
    """How many leading blocks two rows of an imported trace have in common."""
    pairs = zip(before.blocks or (), after.blocks or (), strict=False) if before.window else ()
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _messages(row: Row) -> list[Message]:
    if not row.messages:
        return [{"role": "user", "content": "\n".join(row.texts)}] if row.texts else []
    return [*row.messages, *filter(None, [row.reply]), *(row.later_turns or ())]


def _script(rows: list[Row], whole_lengths: bool, written: set[int]) -> Script:
    """A trace's turn that goes on from the last one gets the server's own reply, which the server has cached.

    Any other is written from its blocks. So is one that brings some of those `written` blocks, in order to share them.
    """
    first = rows[0]
    script = Script([], start_s=first.time_s, line=first.line)
    turns, before = script.turns, first
    said, history = list[Message](), list[Message]()  # The last row's messages, as written and as they are sent.
    for row in rows:
        messages, delay_s = _messages(row), row.delay_s or 0.0
        if not messages:
            blocks = row.blocks or []
            if turns and not whole_lengths:
                new = [Turn(tokens=_length(row))]
            elif turns and _extends(before, row) and written.isdisjoint(blocks[len(before.blocks or ()) :]):
                new = [Turn(tokens=max(_length(row) - _length(before) - (before.output_tokens or 0), 1))]
            else:
                new = [Turn(tokens=_length(row), restarts=bool(turns), blocks=blocks)]
                if turns and (size := row.block_tokens):
                    new[0].kept_tokens = size * min(
                        _same_blocks(before, row), _length(before) // size, (_length(row) - 1) // size
                    )
        else:
            whole = extended([], messages)
            # Logs of agents hold each request as it was sent, with all of its history.
            extends = bool(row.messages and said) and len(messages) > len(said) and messages[: len(said)] == said
            repeats = extends and len(whole) > len(history) and whole[: len(history)] == history
            restarts = not repeats and (extends or any(m["role"] in ("system", "assistant") for m in messages[:-1]))
            questions = [] if len(rows) > 1 or row.is_logged else _questions(messages)
            if turns and (restarts or (row.is_logged and not repeats)):
                new = [_one_turn(whole, restarts=True)]
            elif row.is_logged and not turns:  # The turns in its history took place before the log began.
                script.system = message_text(whole[0]) if whole[0]["role"] == "system" else ""
                new = [_one_turn(whole[bool(script.system) :], restarts=False)]
            else:
                system = [] if turns or whole[0]["role"] != "system" else whole[:1]
                script.system = script.system or "".join(map(message_text, system))
                new = questions or _turns(whole[len(history) if repeats else len(system) :], turns)
            if not questions and [m["role"] for m in whole] != [m["role"] for m in messages]:
                row.repaired = row.repaired or MENDED
            said, history = messages, whole
        for turn in new:
            turn.output_tokens, turn.fields = (
                row.output_tokens or 0,
                row.fields or (None if row.window else first.fields),
            )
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


def _one_turn(messages: list[Message], restarts: bool) -> Turn:
    answer = messages[-1] if messages[-1]["role"] == "assistant" else None
    return Turn(messages[:-1] if answer else messages, answer=answer, restarts=restarts)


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
