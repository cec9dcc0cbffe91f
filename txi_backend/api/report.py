"""The report that the public functions return: the stored one, with the ways in which a notebook shows it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import asdict

from txi_backend.measuring.store import folder, results


class Report(results.Report):
    """The result of one run. Its fields are those of report.json."""

    @classmethod
    def of(cls, stored: results.Report) -> "Report":
        report = cls(**asdict(stored))
        vars(report).update(vars(stored))
        return report

    def to_frame(self, rows: Literal["stages", "requests"] = "stages") -> Any:
        """A pandas frame with a row per stage or per request. Its columns have the dotted names of the JSON."""
        from txi_backend.measuring.reports.notebook import to_frame

        return to_frame(self, rows, vars(self).get("loaded_from") or (Path(self.folder) if self.folder else None))

    def __repr__(self) -> str:
        from txi_backend.measuring.reports.notebook import short_repr

        return short_repr(self)

    def _repr_html_(self) -> str:
        from txi_backend.measuring.reports.notebook import html_repr

        return html_repr(self)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Load the report of a saved run, given its folder or its report.json."""
    return Report.of(folder.load_report(path))


def load_reports(*paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Report]:
    """Load the runs at these paths, oldest first. Each is a run, a matrix, a tune, or a folder of any of them."""
    return [Report.of(report) for report in folder.load_reports(*paths)]
