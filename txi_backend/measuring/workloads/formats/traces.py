"""Traces, which have lengths and no text: Mooncake's, Azure's, BurstGPT's, Vidur's, Bailian's and txi's own."""

from txi_backend.config.limits import LONGEST_TOKENS
from txi_backend.measuring.workloads.cells import read_count, read_integers
from txi_backend.measuring.workloads.columns import keys_by_part
from txi_backend.measuring.workloads.formats.beside import completed
from txi_backend.measuring.workloads.formats.entry import Entry, Format, one_by_one
from txi_backend.measuring.workloads.row import Row

_INPUTS = frozenset(("text", "texts", "messages", "ids", "input_tokens"))


def _fits(entry: Entry) -> bool:
    """As the last format, it also takes the rows whose input is empty, to count them."""
    return "input_tokens" in entry.parts or not entry.values or bool(_INPUTS & keys_by_part(entry.keys).keys())


def _read(entry: Entry) -> Row:
    parts = entry.parts
    if "input_tokens" not in parts:
        return completed(Row(entry.line, skipped="with no input"), entry, ())
    row, used = Row(entry.line, input_tokens=read_length(*parts["input_tokens"])), [parts["input_tokens"][0]]
    if not row.input_tokens:
        row.skipped = "with 0 input tokens"
    if "blocks" in parts:
        row.blocks = read_integers(*parts["blocks"]) or None
        used.append(parts["blocks"][0])
    if "block_tokens" in parts:
        row.block_tokens = read_count(*parts["block_tokens"]) or None
        used.append(parts["block_tokens"][0])
    return completed(row, entry, used)


def read_length(name: str, value: object) -> int:
    if (tokens := read_count(name, value)) > LONGEST_TOKENS:
        raise ValueError(f"{name} is above the limit of {LONGEST_TOKENS:,} tokens")
    return tokens


FORMAT = Format("traces of lengths", one_by_one(_read), fits=_fits)
