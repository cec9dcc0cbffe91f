"""Prompts from a dataset or a trace, in the file's order. Rows that give only lengths get synthetic text."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from txi_backend.core.types import Target
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.cells import sendable
from txi_backend.measuring.workloads.messages import has_media
from txi_backend.measuring.workloads.rows import Row, read_rows
from txi_backend.measuring.workloads.survey import Survey, check_times, sequences, specials, texts_of
from txi_backend.measuring.workloads.synthetic import TextWriter
from txi_backend.protocols.fields import needs_chat
from txi_backend.protocols.requests import Prompt

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_Sent = tuple[Row, list[int], int]
"""A row, the lengths of its texts, and the tokens to ask for."""


class Dataset:
    """The workload of a dataset, which starts again at its end. `size` is the number of its usable rows.

    For a task that takes batches, rows of one text are gathered into batches. A row of several texts is one request.
    """

    def __init__(
        self, path: Path, found: Survey, target: Target, batch: int, seed: int, tokenizer: Tokenizer | None
    ) -> None:
        self.api, self.seed, self.reused, self.warnings = found.api, seed, 0, found.warnings
        self.size = found.summary.requests
        self._path, self.survey, self._target, self.tokenizer = path, found, target, tokenizer
        self._texts_per_request = batch + (target.job == "rerank")
        self._added = specials(tokenizer, target, found.api == "chat")
        self._writer = TextWriter(tokenizer, seed)
        self._serial = self._lap = 0
        self._blocks: dict[int, int] = {}
        self._groups = self._endless()

    def take(self, count: int) -> Iterator[Prompt]:
        self._prepare(count * self._texts_per_request)
        return map(self._next, islice(self._groups, count))

    def skip(self, count: int) -> None:
        for group in islice(self._groups, count):
            if self.survey.written:  # The text of later rows depends on the blocks that these ones name.
                self._prompt(group, self._blocks)

    def trace(self, lap: int = 0) -> Iterator[Prompt]:
        """Every row once, in order of time, with `due_s`. Rows that give only lengths get new text on each `lap`."""
        found = self.survey
        check_times(self._path, found)
        # A lap has serial numbers of its own, so its text does not depend on how far a worker got in the one before.
        replay = copy(self)
        replay._serial += lap * self._serials(found.summary.requests)
        replay._prepare(found.summary.requests)
        # Only a trace that is out of order has to be held in memory.
        rows = self._rows() if found.in_order else sorted(self._rows(), key=lambda sent: sent[0].time_s or 0)
        blocks: dict[int, int] = {}
        return (replay._prompt([sent], blocks, round((sent[0].time_s or 0) - found.start_s, 6)) for sent in rows)

    def describe(self) -> str:
        facts, found = self.survey.summary, self.survey
        lengths = {
            "input": (facts.avg_isl, facts.max_isl),
            "output": (facts.avg_osl, facts.max_osl),
            "sequence": (facts.avg_sequence_length, facts.max_sequence_length),
        }
        listed = ", ".join(f"{name} {mean:.1f} / {most}" for name, (mean, most) in lengths.items() if mean is not None)
        span = "" if found.untimed_line else f" over {found.end_s - found.start_s:g} s"
        unit = "tokens" if self.tokenizer or found.written else "words"
        labels = f"; labels that are not sent: {found.labels}" if found.labels else ""
        return f"Dataset {self._path.name}: {facts.requests:,} rows{span}; {unit}, average / longest: {listed}{labels}"

    def _prepare(self, rows: int) -> None:
        if self.survey.written:
            self._writer.prepare(self._serial + self._serials(rows))

    def _serials(self, rows: int) -> int:
        """The most serial numbers that so many rows take: one for each block, and one for the rest."""
        return rows * ((self.survey.summary.max_isl or 0) // self.survey.block_tokens + 2)

    def _rows(self) -> Iterator[_Sent]:
        lengths, outputs = iter(memoryview(self.survey.lengths).cast("i")), memoryview(self.survey.outputs).cast("i")
        seen = 0
        for row, output in zip(read_rows(self._path, self.survey.columns, self.survey.model), outputs, strict=False):
            seen += 1
            if output >= 0:
                yield row, list(islice(lengths, len(row.texts) or 1)), output
        if seen != len(outputs):
            raise InputError(f"{self._path} changed during the run; leave it alone, or run on a copy")

    def _endless(self) -> Iterator[list[_Sent]]:
        """The rows of each request, lap after lap."""
        group: list[_Sent] = []
        while True:
            for sent in self._rows():
                if len(sent[1]) > 1:
                    yield [sent]
                    continue
                group.append(sent)
                if len(group) == self._texts_per_request:
                    yield group
                    group = []
            self._lap += 1
            self._blocks = {}  # A trace shares prefixes within itself, not with its earlier laps.

    def _next(self, group: list[_Sent]) -> Prompt:
        self.reused += bool(self._lap and not group[-1][0].input_tokens)
        return self._prompt(group, self._blocks)

    def _prompt(self, group: list[_Sent], blocks: dict[int, int], due_s: float | None = None) -> Prompt:
        row, _, output = group[0]
        lengths = [length for _, own, _ in group for length in own]
        texts = [text for row, own, _ in group for text in self._texts(row, own[0], blocks)]
        if self._target.job == "rerank" and len(texts) == 1:  # a replayed row has no other to be ranked with
            texts, lengths = texts * 2, lengths * 2
        fields = (row.fields and sendable(row.fields, self._target, self.api)) or None
        # Only the server knows how many tokens its template makes of tools, tool calls or an image.
        opaque = needs_chat(fields) or any("tool_calls" in turn or has_media([turn]) for turn in row.messages or ())
        known = (self.tokenizer or row.input_tokens) and not opaque
        tokens = sum(sequences(lengths, self._target, self._added)) if known else None
        if row.messages and self.api == "chat":
            return Prompt((), row.messages, tokens, output or None, due_s, fields)
        return Prompt(tuple(texts), None, tokens, output or None, due_s, fields)

    def _texts(self, row: Row, tokens: int, blocks: dict[int, int]) -> tuple[str, ...]:
        if not row.input_tokens:
            return texts_of(row, self.tokenizer)
        text, start = "", 0
        for index, block in enumerate([*(row.blocks or ()), None]):
            # The special tokens open the first block, and what the ids do not cover is the row's own.
            end = tokens if block is None else min(tokens, (index + 1) * self.survey.block_tokens - self._added)
            if end > start:
                serial = self._serial if block is None else blocks.setdefault(block, self._serial)
                self._serial += serial == self._serial
                text += (self._writer.continuation if start else self._writer.text)(serial, end - start)
                start = end
        return (text,)
