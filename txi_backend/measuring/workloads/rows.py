"""Reads a dataset, a trace or a log as `Row`s, by giving each of its entries to the reader of its format."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.cells import check_depth, plain_name, shown
from txi_backend.measuring.workloads.columns import is_column, keys_by_part
from txi_backend.measuring.workloads.entries import Cells, Progress, bad_row, entries
from txi_backend.measuring.workloads.formats import FORMATS, mapped
from txi_backend.measuring.workloads.formats.entry import Entry, File, Format
from txi_backend.measuring.workloads.history import extended
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.other_forms import refuse_other_rows
from txi_backend.measuring.workloads.row import Row, without_route
from txi_backend.measuring.workloads.totals import without_totals

__all__ = ["CHECKED_ROWS", "MENDED", "Row", "first_rows", "main_model", "read_rows", "written_rows"]

CHECKED_ROWS = 100_000
MENDED = "had messages that are empty or out of turn, which were joined to their neighbours"
OTHER_MODELS = "for other models"
_SPREADSHEET_DAYS = 44_000, 50_000
_MODEL_ROWS = 10_000
_ADVICE = (
    f"txi reads these formats: {', '.join(each.name for each in FORMATS)}. For any other table, say where it keeps "
    "messages or input_tokens, and output_tokens, time or session, with --column NAME=FIELD"
)
_SIGN_NAMES = {name for each in FORMATS for sign in each.signs for name in sign.split() if each.whole_file}

Columns = Mapping[str, str] | None


def read_rows(
    path: Path,
    columns: Columns = None,
    model: str | None = None,
    progress: Progress | None = None,
    *,
    skim: bool = False,
    only_lines: Collection[int] | None = None,
) -> Iterator[Row]:
    """The rows of a file in its own order, each as a request of its own. Rows that are left out have `skipped`.

    `columns` says where a table keeps the parts of a row. With `model`, the rows for other models are left out.
    Text takes most of the time, so to `skim` a log leaves it unread where a call's row is complete without it. A second
    pass can then read the calls on `only_lines`.
    Raises `InputError`, with the file and the line, at a row that cannot be understood.
    """
    time_s, rows = None, written_rows(path, columns, model, progress, skim=skim, only_lines=only_lines)
    for row in rows:
        if row.turns_after:
            later = islice(rows, row.turns_after)
            row.later_turns = [
                m for r in later for m in r.messages or [{"role": "user", "content": "\n".join(r.texts)}]
            ]
        if row.messages and not row.skipped:
            _make_request(row, row.messages)
        if row.time_s is None and row.delay_s is not None:
            row.time_s = (time_s or 0) + row.delay_s
        time_s = row.time_s
        yield row


def written_rows(
    path: Path,
    columns: Columns = None,
    model: str | None = None,
    progress: Progress | None = None,
    *,
    skim: bool = False,
    only_lines: Collection[int] | None = None,
) -> Iterator[Row]:
    """As `read_rows`, but with the messages as the file has them, even where a server would refuse their order."""
    file = File(path, dict(columns or {}), _read_request, skim, only_lines)
    found, has_times = _entries(file, progress), False
    try:
        for form, run in _by_format(mapped.checked(found) if columns else found):
            rows = form.read(run)
            for row in without_totals(rows) if file.header and not form.whole_file else rows:
                row.format = form.name
                if not has_times and row.time_s is not None:
                    has_times = True
                    _refuse_days(file, row.time_s)
                if model and not row.skipped and not row.is_for(model):
                    row.skipped = f"{OTHER_MODELS} than {model}"
                if row.fields or row.messages:
                    talk = (*(row.messages or ()), row.reply or {}, *(row.later_turns or ()))
                    check_depth([row.fields, *(m for m in talk if len(m) > 2 or type(m.get("content")) is list)])
                yield row
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise bad_row(path, file.line, error) from None


def first_rows(
    path: Path | None, count: int = CHECKED_ROWS, columns: Columns = None, model: str | None = None
) -> Iterator[Row]:
    """The rows that are read before a launch, or none without a dataset. The survey reads them all before the load."""
    return islice(read_rows(path, columns, model) if path else (), count)


def main_model(path: Path, columns: Columns = None, wanted: str | None = None, generates: bool = True) -> str | None:
    """The model whose calls are taken from a log: `wanted` if the first rows have it, or else their most requested.

    A model whose calls are of the right kind, with or without output, comes first. None for a file that is no log.
    """
    counts, names = Counter[tuple[bool, str]](), dict[str, str]()
    for row in islice(written_rows(path, columns, skim=True), _MODEL_ROWS):
        if not (row.is_logged or "model" in (columns or ())):
            return None
        if row.model and not row.skipped:
            if wanted and row.is_for(wanted):
                return wanted
            counts[(row.output_tokens != 0) == generates, names.setdefault(without_route(row.model), row.model)] += 1
    return max(counts, key=lambda key: (key[0], counts[key]))[1] if counts else None


def _entries(file: File, progress: Progress | None) -> Iterator[Entry]:
    mapped_names = {plain_name(name) for field in file.columns.values() for name in (field, field.partition(".")[0])}

    def in_header(name: str) -> bool:
        plain = plain_name(name)
        return is_column(name) or plain in _SIGN_NAMES or plain in mapped_names or "genai" in plain

    for line, value in entries(file.path, in_header, _ADVICE, progress, file.only_lines):
        file.line = line
        if not file.header and type(value) is Cells:
            file.header = tuple(value)
        for values in _unwrapped(value, mapped_names) if type(value) is dict else (value,):
            if isinstance(values, str):
                values = {"prompt": values}
            if not isinstance(values, dict):
                raise ValueError(f'{shown(values)} is not a row; write an object such as {{"prompt": "..."}}')
            yield Entry(line, values, file, with_parts=not (file.is_log or file.columns))


def _unwrapped(value: dict[str, Any], mapped_names: set[str]) -> list[Any]:
    """The rows of `{"data": [...]}` and its like, or else the value itself."""
    if _may_wrap(tuple(value)) and mapped_names.isdisjoint(map(plain_name, value)):
        refuse_other_rows(value)
        lists = [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
        if len(lists) == 1 or value.get("data") == []:
            return lists[0] if lists else []
    return [value]


@lru_cache(maxsize=256)
def _may_wrap(keys: tuple[str, ...]) -> bool:
    return not keys_by_part(keys) and not any(each.signs for each in _candidates(keys))


@lru_cache(maxsize=256)
def _candidates(keys: tuple[str, ...]) -> list[Format]:
    """The formats that a row with these keys can have."""
    names = {plain_name(name) for key in keys for name in (key, key.partition(".")[0])}
    names |= {"genai" for name in names if name.startswith("genai")}
    formats = (each for each in FORMATS if not each.parts or keys_by_part(keys).keys() & each.parts)
    return [each for each in formats if not each.signs or any(names.issuperset(s.split()) for s in each.signs)]


def _by_format(found: Iterator[Entry]) -> Iterator[tuple[Format, Iterator[Entry]]]:
    """Each run of entries that have one format. The first entry says whether the whole file is, say, a log."""
    for first in islice(found, 1):
        log = next((each for each in _candidates(first.keys) if each.is_log), None)
        run: Iterator[Entry] = chain([first], found)
        if log:
            first.file.is_log = True
            yield log, run
            return
        if first.file.columns:
            first, run = mapped.renamed(first), map(mapped.renamed, run)
        whole = next((each for each in _candidates(first.keys) if each.whole_file and each.fits(first)), None)
        yield from [(whole, run)] if whole else groupby(run, _format_of)


def _format_of(entry: Entry, inner: bool = False) -> Format:
    refuse_other_rows(entry.values)
    for each in _candidates(entry.keys):
        if not (each.is_log or (inner and each.whole_file)) and each.fits(entry):
            return each
    raise ValueError(f"the row has {shown(', '.join(entry.values))}, but no prompt, messages or lengths. {_ADVICE}")


def _read_request(entry: Entry) -> Row:
    """The row of a request that stands inside another entry."""
    return next(_format_of(entry, inner=True).read(iter([entry])))


def _refuse_days(file: File, first_s: float) -> None:
    """A spreadsheet's dates are days since 1900, and are saved as such if their cells lose their format."""
    states_unit = any(name.lower().endswith(("_s", "_ms", "arrived_at")) for name in file.header)
    if file.header and not states_unit and _SPREADSHEET_DAYS[0] < first_s < _SPREADSHEET_DAYS[1] and first_s % 1:
        raise ValueError(
            f"the first time, {first_s:.10g}, could be seconds or a spreadsheet's count of days; "
            "write times like 2024-05-31 23:59:59.123, or end the column's name in _s"
        )


def _make_request(row: Row, written: list[dict[str, Any]]) -> None:
    """Give the row the history that it is sent with, as a request of its own."""
    row.messages = extended([], [*written, row.reply] if row.reply else written)
    if row.messages[-1]["role"] == "assistant":
        row.reply = row.messages.pop()
        row.answer = message_text(row.reply)
    if [message["role"] for message in row.messages] != [message["role"] for message in written]:
        row.repaired = row.repaired or MENDED
