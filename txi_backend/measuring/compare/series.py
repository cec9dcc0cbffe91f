"""A stage's records as NumPy columns, for the code that needs every value and not only the summary."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import nan

import numpy as np
from numpy.typing import NDArray

from txi_backend.core.metrics import METRICS, PER_REQUEST
from txi_backend.measuring.store.records import Record

Column = NDArray[np.float64]

_NAMES = ["sent_s", "succeeded", "inputs", "output_tokens", *(METRICS[name].field for name in PER_REQUEST)]


@dataclass(frozen=True)
class Series:
    """Columns with one value per measured request, in the order sent. Cancelled requests are left out.

    `series["ttft_ms"]` is a column. A value is NaN where it is undefined, as every metric is for a failed request.
    """

    columns: dict[str, Column]
    unmeasured: "Series | None" = None
    """The requests that only kept the server under load. Their work inside the window is part of the throughput."""

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def defined(self, name: str) -> Column:
        return self[name][~np.isnan(self[name])]


def series(records: Iterable[Record]) -> Series:
    measured, unmeasured = array("d"), array("d")
    for r in records:
        if r.error != "cancelled":
            sent_s = r.due_s if r.sent_s is None else r.sent_s
            metrics = [None if r.error or r.sent_s is None else value(r, sent_s) for value in PER_REQUEST.values()]
            row = sent_s, r.error is None, r.inputs, r.output_tokens, *metrics
            (measured if r.measured else unmeasured).fromlist([nan if cell is None else cell for cell in row])
    return replace(_in_order(measured), unmeasured=_in_order(unmeasured))


def _in_order(cells: "array[float]") -> Series:
    rows = np.asarray(cells).reshape(-1, len(_NAMES))
    return Series(dict(zip(_NAMES, rows[np.argsort(rows[:, 0], kind="stable")].T, strict=True)))
