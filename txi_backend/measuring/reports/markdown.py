"""Draws text, tables and verdicts as Markdown. Whatever a user or a server wrote stays text."""

import re
from collections.abc import Iterable

from txi_backend.core.display import printable
from txi_backend.measuring.reports.decision import Decision
from txi_backend.measuring.reports.tables import Table
from txi_backend.measuring.sizing import sizing_verdict
from txi_backend.measuring.wording import Verdict

# What Markdown reads as syntax, and what GitHub turns into links, formulas or emoji.
_SYNTAX = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=.)|#|:(?=\S)|(?<=www)\.")
_LIST_NUMBER = re.compile(r"^\d+(?=[.)]( |$))")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"}


def text(words: str) -> str:
    line = " ".join(printable(words).split())
    return _LIST_NUMBER.sub(r"\g<0>\\", _SYNTAX.sub(r"\\\g<0>", line)).translate(str.maketrans(_ENTITIES))


def code(commands: str) -> str:
    commands = printable(commands)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", commands)), default=0))
    return f"{fence}sh\n{commands}\n{fence}"


def table(shown: Table) -> str:
    rule = [":--" if index < shown.text_columns else "--:" for index in range(len(shown.header))]
    header = [heading.replace("\n/", "/") for heading in shown.header]
    rows = [list(map(text, header)), rule, *(list(map(text, row)) for row in shown.rows)]
    return f"**{text(shown.title)}**\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def verdict(shown: Verdict) -> str:
    return f"**{text(shown.headline)}**{',' if shown.runs_on else ' -'} {text(shown.detail)}"


def bullets(label: str, lines: Iterable[str]) -> str:
    return "\n".join(f"- {label}{text(line)}" for line in lines)


def decision(shown: Decision) -> list[str]:
    """The blocks of a decision, in the order of its page."""
    blocks = [f"## {text(shown.title)}"]
    for choice in shown.choices:
        blocks += [verdict(choice.verdict), bullets("Warning: ", (doubt.summary for doubt in choice.doubts))]
        blocks += [verdict(sizing_verdict(choice.sizing))] if choice.sizing else []
        blocks += [table(choice.ranking)] if choice.ranking else []
        blocks += [block for purpose, command in choice.commands.items() for block in (f"{purpose}:", code(command))]
        blocks.append(text(" ".join(choice.remarks)))
    return [*blocks, bullets("Note: ", (doubt.summary for doubt in shown.minor_doubts)), *map(table, shown.reasons)]


def joined(blocks: Iterable[str]) -> str:
    """A document of the blocks that are not empty."""
    return "\n\n".join(filter(None, blocks)) + "\n"
