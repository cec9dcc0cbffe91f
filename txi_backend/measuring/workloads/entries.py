"""Reads a dataset file as a stream of numbered values, whatever its encoding, compression and layout."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from txi_backend.core.text import encoding_of, media_type, text_pieces
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.other_forms import other_text

ROW_CHARACTERS = 16 * 2**20
START_LINES = 200
"""So many rows show which fields a file has."""

Numbered = tuple[int, Any]
"""The line on which it starts, and a JSON value, a table's row by column, or a line of text."""
Progress = Callable[[int, int], None]
"""Takes the bytes that were read, and the size of the file."""
_Lines = Iterator[tuple[int, str]]

_HEAD_LINES = 20
_PROGRESS_ROWS = 1000
_NO_DELIMITER = "\x1f"
_BLANK = " \t\n\xa0\x1a"
_JSON_START = re.compile(r"""\s*(\{\s*("|'|\}|$)|\[\s*(\{|"|\]\s*$|$))""")
_NAN = re.compile(r'(?<=[^\\]": )NaN\b')
_decode_leniently = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name)).decode
"""Python and pandas write a missing value as NaN."""


class Cells(dict[str, str]):
    """A table's row, in which numbers and lists are text too."""


def bad_row(path: Path, line: int, problem: object) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def entries(
    path: Path,
    is_column: Callable[[str], bool],
    advice: str,
    progress: Progress | None = None,
    only_lines: Collection[int] | None = None,
) -> Iterator[Numbered]:
    """The values in a file. A table's header is known by `is_column`, and `advice` is for a file of no known kind.

    With `only_lines`, JSON lines that are neither among them nor at the file's start are passed over.
    """
    with _open(path) as (raw, unpacked, is_parquet):
        size = path.stat().st_size
        values = (
            _parquet(path, raw)
            if is_parquet
            else _text(path, text_pieces(unpacked, path), is_column, advice, only_lines)
        )
        for value in values:
            if progress and not raw.closed:
                progress(min(raw.tell(), size - 1), size)
            yield value
            yield from islice(values, _PROGRESS_ROWS)
        if progress:
            progress(size, size)


def encoding_warnings(path: Path) -> list[Notice]:
    """A warning for a file that is not in Unicode, since its encoding is then a guess."""
    with _open(path) as (_, unpacked, is_parquet):
        if is_parquet or (encoding := encoding_of(unpacked, path)).startswith("utf"):
            return []
    message = f"{path.name} is not UTF-8, and was read as {encoding}. If that is wrong, save it as UTF-8."
    return [Notice("assumed_encoding", message)]


@contextmanager
def _open(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO, bool]]:
    """The file as it is stored, the same unpacked, and whether it is Parquet."""
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device, which cannot be read twice"
            raise InputError(f"the dataset {path} is {kind}; name a file")
        with path.open("rb") as raw, gzip.open(raw) as unpacked:
            media = media_type(raw.peek(8)[:8]) or ""
            yield raw, cast(BinaryIO, unpacked) if media.endswith("gzip") else raw, media.endswith("parquet")
    except FileNotFoundError:
        raise InputError(f"the dataset {path} does not exist; check the path") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short or damaged ({error}); fetch or save it again") from None
    except OSError as error:
        raise InputError(f"cannot read the dataset {path}: {error.strerror}") from None


def _text(
    path: Path, pieces: _Lines, is_column: Callable[[str], bool], advice: str, only_lines: Collection[int] | None
) -> Iterator[Numbered]:
    """Tell the layout from the first lines, and read the file by it."""
    start = list(islice(pieces, 2 * _HEAD_LINES))
    pieces = chain(start, pieces)
    lines = ((line, "".join(text for _, text in parts)) for line, parts in groupby(start, itemgetter(0)))
    head = [(line, text) for line, text in lines if text.strip(_BLANK)][:_HEAD_LINES]
    first = head[0][1] if head else ""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _JSON_START.match(first):
        spans_lines = first.endswith("\n") and first.rstrip(_BLANK)[-1] in "{[,"
        by_line = first.lstrip().startswith("{") and not spans_lines
        if by_line and only_lines is not None:
            pieces = (piece for piece in pieces if piece[0] in only_lines or piece[0] <= START_LINES)
        return _json_lines(path, _lines(path, pieces)) if by_line else _json_document(path, pieces)
    header = _header(head, is_column, suffix in (".csv", ".tsv"))
    if (kind := other_text([text for _, text in head])) and (not header or header[0] > 1):
        raise InputError(
            f"{path} is {kind}, and its lines would be sent as prompts; give a file that holds only prompts, a trace "
            'or a log of requests. If they are prompts, write each as {"prompt": "..."}'
        )
    if header:
        return _table(path, _lines(path, pieces), *header)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_lines(path, _lines(path, pieces))
    if suffix in (".csv", ".tsv") and head:
        raise InputError(
            f"{path}: no column in its first lines has a known name (it starts {first.strip()[:80]!r}). {advice}. "
            "To send each line as it is, give the file the ending .txt"
        )
    return ((line, text.strip()) for line, text in _lines(path, pieces) if text.strip(_BLANK))


def _too_long(path: Path, line: int) -> InputError:
    return bad_row(path, line, f"the row is longer than the limit of {ROW_CHARACTERS:,} characters")


def _lines(path: Path, pieces: _Lines) -> _Lines:
    """The file's lines, each in one piece."""
    for line, text in pieces:
        if text[-1] != "\n":
            parts, size = [text], len(text)
            while parts[-1][-1] != "\n" and (more := next(pieces, None)):
                parts.append(more[1])
                if (size := size + len(more[1])) > ROW_CHARACTERS:
                    raise _too_long(path, line)
            text = "".join(parts)
        yield line, text


def _header(head: list[tuple[int, str]], is_column: Callable[[str], bool], named_so: bool) -> tuple[int, str] | None:
    """The line of a table's header and its delimiter. It is the line with most known names, and titles are above it."""
    best: tuple[int, int, str] | None = None
    for index, (line, text) in enumerate(head):
        # One column shows no delimiter, and its writer put in quotes only the cells that held its own.
        delimiter = _NO_DELIMITER
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff(text[:200].strip("\n"), ",;\t|").delimiter
        cells = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True))
        known = sum(map(is_column, cells))
        # Prose can hold ", text," too, but it has spaces after its commas, or the next line is not split alike.
        names = index == 0 and all(is_column(cell) or len(cell.split()) <= 1 for cell in cells)
        tight = len(cells) > 1 and f"{delimiter} " not in text and all(len(cell.split()) <= 4 for cell in cells)
        continues = known > 1 or len(cells) == 1 or delimiter in head[min(index + 1, len(head) - 1)][1]
        if known and (named_so or ((names or tight) and continues)) and (not best or known > best[0]):
            best = known, line, delimiter
    return best and best[1:]


def _table(path: Path, lines: _Lines, header_line: int, delimiter: str) -> Iterator[Numbered]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    size = 0

    def counted() -> Iterator[str]:
        nonlocal size
        for _, text in islice(lines, header_line - 1, None):
            size += len(text)
            if size > ROW_CHARACTERS:
                raise _too_long(path, line)
            yield text

    reader = csv.reader(counted(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line, names = header_line, None
    try:
        for cells in reader:
            cells = [cell.strip(_BLANK) for cell in cells]
            if names is None:
                names = cells
            elif any(cells[len(names) :]):
                problem = f"{len(cells)} cells under {len(names)} columns; put text that holds {delimiter!r} in quotes"
                raise bad_row(path, line, problem)
            elif any(cells) and not (cells[1:] == names[1:] and cells[0].strip('\ufeff"') == names[0]):
                # That left out the header, which joined files repeat.
                yield line, Cells(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))
            line, size = header_line + reader.line_num, 0
    except csv.Error as error:
        raise bad_row(path, line, f"its quotes do not pair up ({error}); write a quote inside a cell twice") from None


def _not_json(path: Path, line: int, reason: str, text: str) -> InputError:
    return bad_row(path, line, f"the row is not valid JSON ({reason}): {text.strip()[:60]!r}")


def _decode_json(text: str) -> Any:
    try:  # It is several times as fast, but takes neither NaN nor half of an emoji.
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError):
        return _decode_leniently(text)


def _json_lines(path: Path, lines: _Lines) -> Iterator[Numbered]:
    for line, text in lines:
        try:
            yield line, _decode_json(text)
        except RecursionError:
            raise bad_row(path, line, "the row is nested too deeply") from None
        except ValueError as error:
            if text.strip(_BLANK):
                reason = getattr(error, "msg", "a number is too long").removesuffix(" at").removesuffix(" starting")
                raise _not_json(path, line, reason, text) from None


def _json_document(path: Path, pieces: _Lines) -> Iterator[Numbered]:
    """The items of an array, or objects that span lines. Only a row at a time is in memory."""
    import ijson

    rows, parser = ijson.sendable_list(), None
    line = start = size = 0
    text = ""
    try:
        for line, text in pieces:
            if not parser and text.strip():
                parser = ijson.items_coro(rows, "item" if text.lstrip()[0] == "[" else "", multiple_values=True)
            if not start and text.strip(" \t\n[],"):
                start = line
            if parser:
                parser.send((_NAN.sub("null", text) if "NaN" in text else text).encode())
            if (size := size + len(text)) > ROW_CHARACTERS:
                raise _too_long(path, start)
            for row in rows:
                yield start or line, _with_floats(row)
                start = size = 0
            rows.clear()
        text = ""
        if parser:
            parser.close()
    except RecursionError:
        raise bad_row(path, start or line, "the row is nested too deeply") from None
    except UnicodeDecodeError:
        raise bad_row(path, line, "a text holds half of an emoji; remove it, or save the rows as JSON lines") from None
    except ijson.JSONError as error:
        if not text:
            raise bad_row(path, line, "the file ends inside its JSON; fetch or save it again") from None
        raise _not_json(path, line, str(error).splitlines()[0].rstrip("."), text) from None


def _with_floats(value: Any) -> Any:
    """ijson gives decimals, since its option for floats refuses whole numbers above 63 bits, such as hashes."""
    if type(value) is dict:
        return {key: item if type(item) is str else _with_floats(item) for key, item in value.items()}
    if type(value) is list:
        return [_with_floats(item) for item in value]
    return float(value) if type(value) is Decimal else value


def _parquet(path: Path, raw: BinaryIO) -> Iterator[Numbered]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} is a Parquet file, which needs pyarrow; install 'txi-backend[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(64, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is a Parquet file that cannot be read ({error}); fetch or save it again") from None


def _without_nulls(value: Any) -> Any:
    """The value without null members. Parquet gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, list) and value and type(value[0]) is tuple:  # A map comes as its pairs.
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return _with_floats(value) if value == value else None  # NaN is a missing value too.
