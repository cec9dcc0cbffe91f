"""Reads a dataset file as a stream of numbered entries, whatever its encoding, compression and layout."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, cast

from txi_backend.core.text import SAMPLE_BYTES, encoding_of, text_blocks
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.other_forms import other_text

ROW_CHARACTERS = 16 * 2**20
NESTING = 32

Entry = tuple[int, Any]
"""The line on which it starts, and a JSON value, a table's row by column, or a line of text."""

_HEAD_LINES = 20
_NO_DELIMITER = "\x1f"
_JSON_START = re.compile(r"""\s*(\{\s*("|'|\}|$)|\[\s*(\{|"|\]\s*$|$))""")
_BETWEEN_ROWS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]+|(?:#|//)[^\n]*\n|```(?:\w*\n|$))*")


def bad_row(path: Path, line: int, problem: object) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def entries(path: Path, is_column: Callable[[str], bool]) -> Iterator[Entry]:
    """The entries of a file. `is_column` tells the names by which a table's header is recognised."""
    if _is_parquet(path):
        yield from _parquet_entries(path)
        return
    with _open(path) as (file, encoding):
        blocks = text_blocks(file, encoding, path)
        head = next(blocks, "")  # Enough to tell the layout by, even if the whole file is one line.
        blocks = chain([head], blocks)
        lines = [line for line in head.split("\n") if line.strip()][:_HEAD_LINES]
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        first = next((line for line in lines if not line.lstrip().startswith(("#", "//", "```"))), "")
        header = None if _JSON_START.match(first) else _header(head, is_column, suffix in (".csv", ".tsv"))
        if _JSON_START.match(first):
            yield from _json(path, blocks)
        elif (kind := other_text(lines)) and (not header or header[0] > 1):
            raise InputError(
                f"{path} is {kind}, and its lines would be sent as prompts; give a file of prompts or a trace. "
                'If they are prompts, write each as {"prompt": "..."}'
            )
        elif header:
            yield from _table(path, _lines(path, blocks), *header)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            yield from _json(path, blocks)
        elif suffix in (".csv", ".tsv") and lines:
            raise InputError(
                f"{path}: no column in its first lines has a known name (it starts {first[:80]!r}); name the text "
                "column 'prompt', or give the file the ending .txt to send each line as it is"
            )
        else:
            yield from ((n, line.strip()) for n, line in enumerate(_lines(path, blocks), 1) if line.strip())


@contextmanager
def _open(path: Path) -> Iterator[tuple[BinaryIO, str]]:
    """The file's bytes, unpacked, and their encoding."""
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device, which cannot be read twice"
            raise InputError(f"the dataset {path} is {kind}; name a file")
        with ExitStack() as stack:
            raw: BinaryIO = stack.enter_context(path.open("rb"))
            if _peek(raw, 2) == b"\x1f\x8b":
                raw = cast(BinaryIO, stack.enter_context(gzip.open(raw)))
            yield raw, encoding_of(_peek(raw, SAMPLE_BYTES + 1), path)
    except FileNotFoundError:
        raise InputError(f"the dataset {path} does not exist; check the path") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short or damaged ({error}); fetch or save it again") from None
    except OSError as error:
        raise InputError(f"cannot read the dataset {path}: {error.strerror}") from None


def _peek(raw: BinaryIO, size: int) -> bytes:
    start = raw.read(size)
    raw.seek(0)
    return start


def encoding_warnings(path: Path) -> list[Notice]:
    """A warning for a file that is not in Unicode. Other Latin code pages cannot be told from Windows-1252."""
    if _is_parquet(path):
        return []
    with _open(path) as (_, encoding):
        message = f"{path.name} is not UTF-8, and was read as Windows-1252. If that is wrong, save it as UTF-8."
        return [Notice("assumed_encoding", message)] if encoding == "cp1252" else []


def _too_long(path: Path, line: int) -> InputError:
    return bad_row(path, line, f"the row is longer than the limit of {ROW_CHARACTERS:,} characters")


def _lines(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    """The file's lines. Only a line feed ends one, since U+2028 and similar separators can be part of a prompt."""
    number, size, begun = 1, 0, list[str]()
    for block in chain(blocks, "\n"):
        *ends, rest = block.split("\n")
        if size + len(ends[0] if ends else rest) > ROW_CHARACTERS:
            raise _too_long(path, number)
        if ends:
            ends[0], size, begun = "".join([*begun, ends[0]]), 0, []
            yield from (line.strip("\ufeff\x1a") + "\n" for line in ends)
        number, size, begun = number + len(ends), size + len(rest), [*begun, rest]


def _header(head: str, is_column: Callable[[str], bool], named_so: bool) -> tuple[int, str] | None:
    """The line of a table's header and its delimiter. Lines above it are titles."""
    lines = [(number, line) for number, line in enumerate(head.split("\n"), 1) if line.strip()][: _HEAD_LINES + 1]
    best: tuple[int, int, str] | None = None
    for index, (number, line) in enumerate(lines[:_HEAD_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            known = sum(map(is_column, cells))
            # Prose can hold ", text," too, but it has spaces after its commas, or the next line is not split alike.
            below = lines[index + 1][1] if index + 1 < len(lines) else line
            names = all(is_column(cell) or len(cell.split()) <= 1 for cell in cells)
            tidy = (index == 0 and names) or (f"{delimiter} " not in line and all(len(c.split()) <= 4 for c in cells))
            is_table = len(cells) > 1 and (known > 1 or delimiter in below) and tidy
            if known and (named_so or is_table or (index, len(cells)) == (0, 1)) and (not best or known > best[0]):
                # One column shows no delimiter, and its writer put in quotes only the cells that held its own.
                best = known, number, delimiter if len(cells) > 1 else _NO_DELIMITER
    return best and best[1:]


def _table(path: Path, lines: Iterator[str], header_line: int, delimiter: str) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    size = 0

    def counted() -> Iterator[str]:
        nonlocal size
        for text in islice(lines, header_line - 1, None):
            size += len(text)
            if size > ROW_CHARACTERS:
                raise _too_long(path, line)
            yield text

    reader = csv.reader(counted(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line, names = header_line, None
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if names is None:
                names = cells
            elif any(cells[len(names) :]):
                problem = f"{len(cells)} cells under {len(names)} columns; put text that holds {delimiter!r} in quotes"
                raise bad_row(path, line, problem)
            elif any(cells) and cells not in (names, ["```"]):  # joined files repeat their header
                yield line, Cells(zip(names, chain(cells, [""] * len(names)), strict=False))
            line, size = header_line + reader.line_num, 0
    except csv.Error as error:
        raise bad_row(path, line, f"its quotes do not pair up ({error}); write a quote inside a cell twice") from None


class Cells(dict[str, str]):
    """A table's row, in which numbers and lists are text too."""


def _json(path: Path, blocks: Iterator[str]) -> Iterator[Entry]:
    """The rows of JSON lines, of one array, or of objects that span lines: only a row at a time is in memory."""
    decode = json.JSONDecoder(parse_constant=_constant).raw_decode
    buffer, at, line, ended, depth = "", 0, 1, False, 0
    while True:
        start = cast(re.Match[str], _BETWEEN_ROWS.match(buffer, at)).end()
        between = buffer[at:start]
        line, at = line + between.count("\n"), start
        depth += between.count("[") - between.count("]")
        try:
            if depth > 1:
                raise bad_row(path, line, 'a row is a list; write it as an object, such as {"prompt": "..."}')
            value, end = decode(buffer, at)
            if buffer.count("{", at, end) + buffer.count("[", at, end) > NESTING:
                _check_depth(value, NESTING)
        except RecursionError:
            raise bad_row(path, line, f"the row is nested deeper than the limit of {NESTING} levels") from None
        except InputError:
            raise
        except ValueError as error:
            # A row that the buffer cuts short fails at the cut, or at the start of the string that is cut.
            cut = getattr(error, "pos", at) > len(buffer) - 16 or "Unterminated" in str(error) or buffer[at] in "#/`"
            if ended and at == len(buffer):
                if depth > 0:
                    raise bad_row(path, line, "the file ends inside its array; fetch or save it again") from None
                return
            if ended or not cut:
                reason = getattr(error, "msg", "a number is too long").removesuffix(" at").removesuffix(" starting")
                shown = buffer[at : at + 60].partition("\n")[0]
                raise bad_row(path, line, f"the row is not valid JSON ({reason}): {shown!r}") from None
            if len(buffer) - at > ROW_CHARACTERS:
                raise _too_long(path, line) from None
            more = "".join(islice(blocks, (len(buffer) - at) // 2**16 + 1))  # A long row doubles the buffer.
            buffer, at, ended = buffer[at:] + more, 0, not more
        else:
            if end - at > ROW_CHARACTERS:
                raise _too_long(path, line)
            yield line, value
            line, at = line + buffer.count("\n", at, end), end


def _constant(name: str) -> float | None:
    """Python and pandas write a missing value as NaN."""
    return None if name == "NaN" else float(name)


def _check_depth(value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, room - 1)


def _is_parquet(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:  # The reader of text names the cause.
        return False


def _parquet_entries(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} is a Parquet file, which needs pyarrow; install 'txi-backend[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(64, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is a Parquet file that cannot be read ({error}); fetch or save it again") from None


def _without_nulls(value: Any) -> Any:
    """The value without null members. Parquet gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value if value == value else None  # NaN is a missing value too.
