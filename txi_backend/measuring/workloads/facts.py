"""What a launch needs to know about a dataset, found in one scan of its first rows and without a tokenizer."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from txi_backend.measuring.workloads.rows import CHECKED_ROWS, Columns, first_rows
from txi_backend.protocols.expectations import expectation_of
from txi_backend.protocols.fields import constrains, needs_chat


@dataclass
class DatasetFacts:
    """Each flag is true if it holds for any row that can be sent. Callers share one object, and do not change it."""

    usable_rows: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    has_more_rows: bool = False
    """Whether the scan stopped at `CHECKED_ROWS`."""
    prefers_chat: bool = False
    offers_tools: bool = False
    constrains_output: bool = False
    """Whether a row has tools, a response format or a grammar."""
    expects_structure: bool = False
    """Whether a row has tools or a JSON schema, against which replies are checked."""
    only_lengths: bool = False
    """Whether txi has to write a row's text."""
    imported: bool = False
    """Whether `txi import` wrote it."""
    shares_blocks: bool = False
    """Whether two rows of a trace begin with the same block of tokens."""


def dataset_facts(path: Path | None, columns: Columns = None) -> DatasetFacts:
    """The facts of a file, which is scanned again only if it has changed. Raises `InputError` at a bad row."""
    return _scan(path, file_stamp(path), tuple((columns or {}).items())) if path else DatasetFacts()


def file_stamp(path: Path) -> object:
    """A value that changes when the file does."""
    try:
        stat = path.stat()
    except OSError:  # The reader names the cause.
        return None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


@lru_cache(maxsize=64)
def _scan(path: Path, stamp: object, columns: tuple[tuple[str, str], ...]) -> DatasetFacts:
    facts, first_blocks = DatasetFacts(), set[int]()
    for row in first_rows(path, CHECKED_ROWS, dict(columns)):
        if row.skipped:
            facts.skipped[row.skipped] += 1
            continue
        facts.usable_rows += 1
        facts.prefers_chat |= row.prefers_chat
        facts.imported |= bool(row.window)
        facts.only_lengths |= bool(row.input_tokens)
        if row.fields:
            facts.offers_tools |= needs_chat(row.fields)
            facts.constrains_output |= constrains(row.fields)
            facts.expects_structure = facts.expects_structure or bool(expectation_of(row.fields, False))
        if row.blocks:
            facts.shares_blocks |= row.blocks[0] in first_blocks
            first_blocks.add(row.blocks[0])
    facts.has_more_rows = facts.usable_rows + facts.skipped.total() == CHECKED_ROWS
    return facts
