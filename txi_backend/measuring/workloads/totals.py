"""Finds the row in which a spreadsheet sums up its columns, and which is no request."""

import re
from collections.abc import Iterator

from txi_backend.measuring.workloads.row import Row

TOTALS = "with a spreadsheet's totals"
_ROWS_ABOVE = 3
"""With fewer, real lengths often add up by chance, as 10, 20 and 30 do. The row must then say that it is a total."""
_LABEL_WORDS, _LABEL_CHARACTERS = 2, 20
_TOTAL = re.compile(r"\b(tota+l|sum(a|m[ae])?\b|somm[ae]|gesamt)|合[計计]|итого", re.IGNORECASE)


def without_totals(rows: Iterator[Row]) -> Iterator[Row]:
    """A table's rows. The last is left out if its lengths are the sums of those above, and its text is a mere label."""
    given = generated = 0
    held: Row | None = None
    for above, row in enumerate(rows):
        if held:
            yield held
        is_sum = (row.logged_tokens or 0, row.output_tokens or 0) == (given, generated) != (0, 0)
        held = row if is_sum and row.time_s is None and _is_label(row, above) else None
        if held and _TOTAL.search(" ".join(row.texts)):  # Other figures or notes may follow it.
            row.skipped, held = TOTALS, None
        if not held:
            yield row
        given, generated = given + (row.logged_tokens or 0), generated + (row.output_tokens or 0)
    if held:
        held.skipped = TOTALS
        yield held


def _is_label(row: Row, above: int) -> bool:
    text = " ".join(row.texts)
    is_short = len(text.split()) <= _LABEL_WORDS and len(text) <= _LABEL_CHARACTERS and not (row.messages or row.ids)
    return is_short and (above >= _ROWS_ABOVE or bool(_TOTAL.search(text)))
