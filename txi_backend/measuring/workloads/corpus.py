"""Makes a file's conversations ready for one server: counts their tokens, and finds the prefixes that they share."""

from __future__ import annotations

import json
from array import array
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from txi_backend.config.run import WorkloadConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.core.display import counted
from txi_backend.core.types import Notice, Reporter, Target
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.cells import sendable
from txi_backend.measuring.workloads.entries import bad_row
from txi_backend.measuring.workloads.facts import dataset_facts, file_stamp
from txi_backend.measuring.workloads.messages import has_media, message_text
from txi_backend.measuring.workloads.scripts import MESSAGE_TOKENS, Message, Script
from txi_backend.measuring.workloads.survey import Omissions, Survey, count_tokens, no_rows
from txi_backend.measuring.workloads.transcripts import MOST_CHARACTERS, Transcripts, read_transcripts
from txi_backend.protocols.fields import constrains

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BATCH_TEXTS = 500
_CALL_TOKENS = 256
"""The least that is asked for where a reply follows a schema or may call a tool. Cut off, it would be invalid."""
_BYTES_PER_TOKEN = 2.5
"""Few texts have fewer, so a server that is sized by this before any tokenizer is at hand has room."""


def open_corpus(
    path: Path,
    config: WorkloadConfig,
    target: Target,
    api: str,
    tokenizer: Tokenizer | None,
    reporter: Reporter,
    surveyed: Survey | None,
    replayed: bool,
) -> tuple[list[Script], Survey]:
    """The conversations that can be held. With an earlier call's survey, no text is tokenized again."""
    found = read_transcripts(path, config.column, target.model, replayed)

    def count(texts: list[str]) -> list[int]:
        counts = []
        for start in range(0, len(texts), _BATCH_TEXTS):
            counts += count_tokens(tokenizer, texts[start : start + _BATCH_TEXTS])
            if len(texts) > 10 * _BATCH_TEXTS:
                reporter.progress("Reading the dataset", len(counts), len(texts))
        return counts

    counts = _measure(found.scripts, (lambda _: list(array("i", surveyed.lengths))) if surveyed else count)
    scripts = [script for script in found.scripts if _admit(script, config, target, found.skipped)]
    if not scripts:
        raise no_rows(path, found.skipped)
    for script in scripts:
        for turn in script.turns:
            turn.fields = (turn.fields and sendable(turn.fields, target, api)) or None
            if api != "chat" and has_media(turn.messages or []):
                raise bad_row(path, script.line, "only the chat route carries images and other media; use --api chat")
    _share_openings(scripts)
    _share_blocks(scripts, found.block_tokens)
    survey = Survey(lengths=array("i", counts).tobytes(), api=api, block_tokens=found.block_tokens)
    survey.imported, survey.replayed = bool(found.rows[0].window), replayed
    survey.untimed_line = next((script.line for script in scripts if script.start_s is None), None)
    survey.unclear_time_line = next((row.line for row in found.rows if row.unclear_time), None)
    starts = [script.start_s or 0.0 for script in scripts]
    survey.start_s, survey.end_s, survey.summary.requests = min(starts), max(starts), len(scripts)
    if not surveyed:
        survey.warnings = _warnings(path, found, config, Omissions(target, api))
        reporter.say(_described(path, scripts, None if survey.imported else found.whole_lengths))
    return scripts, survey


def longest_history(path: Path, config: WorkloadConfig) -> int:
    """A generous guess at the tokens of the longest conversation, made without a tokenizer."""
    return _longest_history(path, file_stamp(path), tuple(config.column.items()), config.turns, config.output_tokens)


@lru_cache(maxsize=64)  # Every plan of a matrix or a tune asks.
def _longest_history(
    path: Path,
    stamp: object,
    columns: tuple[tuple[str, str], ...],
    turns: int | str | None,
    output_tokens: int | str | None,
) -> int:
    scripts = read_transcripts(path, dict(columns)).scripts
    if dataset_facts(path, dict(columns)).imported:
        scripts += read_transcripts(path, replayed=True).scripts
    _measure(scripts, lambda texts: [round(len(text.encode()) / _BYTES_PER_TOKEN) for text in texts])
    most_turns = None if turns == "all" else parse_lengths(turns or 1).high
    named = parse_lengths(output_tokens).high if output_tokens else 0
    longest = 0
    for script in scripts:
        history = 0
        for turn in script.turns[:most_turns]:
            reply = max(named or turn.output_tokens, turn.answer_tokens)
            history = (0 if turn.restarts else history) + turn.tokens + reply + 2 * MESSAGE_TOKENS
            longest = max(longest, script.system_tokens + script.tools_tokens + history)
    return longest


def _text(message: Message) -> str:
    calls = message.get("tool_calls")
    called = json.dumps([call["function"] for call in calls], default=str) if calls else ""
    return f"{message.get('reasoning', '')}{message_text(message)}{called}"


def _measure(scripts: list[Script], count: Callable[[list[str]], list[int]]) -> list[int]:
    """Fill in the lengths of the scripts, and return those of their distinct texts."""
    places: dict[str, int] = {}

    def place(text: str) -> int:
        return places.setdefault(text, len(places))

    openings, turns = [], []
    for script in scripts:
        tools = (script.turns[0].fields or {}).get("tools")
        openings.append((script, place(script.system), place(json.dumps(tools, default=str) if tools else "")))
        for turn in script.turns:
            said = place("\n".join(map(_text, turn.messages or ())))
            turns.append((turn, said, place(_text(turn.answer) if turn.answer else "")))
    counts = count(list(places))
    for script, system, tools in openings:
        script.system_tokens, script.tools_tokens = counts[system], counts[tools]
    for turn, said, answer in turns:
        turn.tokens, turn.answer_tokens = turn.tokens or counts[said], counts[answer]
        if not turn.output_tokens and constrains(turn.fields):
            turn.output_tokens = max(2 * turn.answer_tokens, _CALL_TOKENS)
        turn.output_tokens = turn.output_tokens or turn.answer_tokens or limits.OUTPUT_TOKENS
    return counts


def _admit(script: Script, config: WorkloadConfig, target: Target, skipped: Counter[str]) -> bool:
    """Whether the first turn is of a wanted length and fits the server. Otherwise this counts why not."""
    first = script.turns[0]
    tokens = script.system_tokens + first.tokens
    wanted = parse_lengths(config.input_tokens or f"1-{2**31}")
    output = parse_lengths(config.output_tokens).high if config.output_tokens else first.output_tokens
    added = script.tools_tokens + (parse_lengths(config.system_tokens).high if config.system_tokens else 0)
    if tokens > wanted.high or max(tokens, 1) < wanted.low < wanted.high:
        skipped["outside --input-tokens"] += 1
    elif limits.excess(target, tokens + added + 2 * MESSAGE_TOKENS, output):
        skipped["whose first turn does not fit the server's context"] += 1
    else:
        return True
    return False


def _share_openings(scripts: list[Script]) -> None:
    def tools(script: Script) -> str:
        return str((script.turns[0].fields or {}).get("tools"))

    systems, toolsets = Counter(script.system for script in scripts), Counter(map(tools, scripts))
    least = min(2, len(scripts))
    for script in scripts:
        script.owns_system = bool(script.system) and systems[script.system] < least
        if not script.owns_system:
            script.shared_tokens = script.system_tokens + script.tools_tokens * (toolsets[tools(script)] >= least)


def _share_blocks(scripts: list[Script], block_tokens: int) -> None:
    turns = [turn for script in scripts for turn in script.turns if turn.blocks]
    senders = Counter(block for turn in turns for block in turn.blocks)
    holders = Counter(block for script in scripts for block in {b for turn in script.turns for b in turn.blocks})
    earlier = set[int]()
    for turn in turns:
        turn.blocks = list(takewhile(lambda block: senders[block] > 1, turn.blocks))
        turn.common_blocks = sum(1 for _ in takewhile(lambda block: holders[block] > 1, turn.blocks))
        turn.shared_tokens = min(
            sum(1 for _ in takewhile(earlier.__contains__, turn.blocks)) * block_tokens, turn.tokens
        )
        turn.shared_tokens = max(turn.shared_tokens, turn.kept_tokens)
        earlier.update(turn.blocks)


def _warnings(path: Path, found: Transcripts, config: WorkloadConfig, omissions: Omissions) -> list[Notice]:
    for row in found.rows:
        row.later_turns = None  # They are sent.
        omissions.note(row)
    repaired = Counter(row.repaired for row in found.rows if row.repaired and "output length" not in row.repaired)
    warnings = list(omissions.warnings(path, found.skipped, repaired))
    if found.unread_line:
        message = (
            f"txi holds up to {MOST_CHARACTERS // 10**6} million characters of conversations, so it uses "
            f"{path.name} only up to line {found.unread_line:,}. To use other conversations, put them in a file."
        )
        warnings.append(Notice("dataset_cut", message))
    unanswered = sum(bool(turn.messages and not turn.answer) for s in found.scripts for turn in s.turns[:-1])
    if config.history == "recorded" and unanswered:
        message = (
            f"{unanswered:,} turns of {path.name} have no recorded reply, so the history has synthetic text there."
        )
        warnings.append(Notice("rows_repaired", message))
    return warnings


def _described(path: Path, scripts: list[Script], whole_lengths: bool | None) -> str:
    turns = [len(script.turns) for script in scripts]
    line = (
        f"Dataset {path.name}: {counted(len(scripts), 'conversation')}; "
        f"turns, average / most: {sum(turns) / len(turns):.1f} / {max(turns)}"
    )
    meaning = "the whole prompt, with its history" if whole_lengths else "what its turn adds to the history"
    return line if whole_lengths is None else f"{line}; each input length is read as {meaning}"
