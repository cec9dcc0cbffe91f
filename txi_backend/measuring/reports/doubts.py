"""Sorts the warnings of several runs into those that may change the choice, and the rest, with one line per kind."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from txi_backend.core.display import number
from txi_backend.core.types import Notice
from txi_backend.core.warning_table import Effect, Subject, meaning
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import Group, RankedRun
from txi_backend.measuring.store.results import Report, grouped

_MOST_NAMED = 3
_LONGEST_LINE = 160


@dataclass(frozen=True)
class Doubt:
    summary: str
    """One line, which is always shown."""
    details: list[str] = field(default_factory=list)
    """What a page shows when the line is unfolded."""
    kind: str | None = None


def about_the_figures(group: Group) -> Iterator[Doubt]:
    """A stand-in as the winner, a warning at the load of the first two runs, or an invalid stage that was faster."""
    if not (best := group.best):
        return
    if best.report.server.engine == "builtin":
        yield Doubt("The winner ran on txi's built-in server, a stand-in whose speed says nothing of a real engine's.")
    contenders = [entry for index, entry in enumerate(group.entries) if index < 2 or _may_be_higher(entry)]
    found = [(entry.label, notice) for entry in contenders for notice in _at_its_load(entry) if _skews(notice)]
    yield from _by_kind(found, len(group.entries))
    for entry in group.entries:
        for load, stages in entry.report.judged().items():
            pace = max(getattr(stage.throughput, group.field) or 0 for stage in stages)
            kept = not any(stage.queue_growth or any(check.missed for check in stage.slo) for stage in stages)
            if entry is not best and pace > best.pace and kept and not all(stage.valid for stage in stages):
                reached = f"{number(pace)} {group.unit} at {wording.load_phrase(load)}"
                why = [notice.message for stage in stages for notice in stage.warnings]
                yield Doubt(f"{entry.label} reached {reached}, but that stage is invalid and does not count.", why)
                break


def _skews(notice: Notice) -> bool:
    """Whether the warning may change the order of two runs. Every warning of a search is about its capacity."""
    return notice.effect is Effect.SKEWS or notice.subject is Subject.SEARCH


def _may_be_higher(entry: RankedRun) -> bool:
    return any(notice.effect in (Effect.LOWER_BOUND, Effect.UNPROVEN) for notice in entry.report.warnings)


def _at_its_load(entry: RankedRun) -> list[Notice]:
    stages = [stage for stage in entry.report.stages if stage.load == entry.load]
    return [*entry.report.warnings, *(notice for stage in stages for notice in stage.warnings)]


def weakened(verdict: wording.Verdict, doubts: Sequence[Doubt]) -> wording.Verdict:
    """The verdict, which is no longer good if its figures are in doubt."""
    return replace(verdict, tone="warn") if doubts and verdict.tone == "good" else verdict


def left_out(runs: Sequence[tuple[str, str]]) -> list[Doubt]:
    """The runs that have no place, each with its reason. Many of them share one line."""
    if len(runs) > _MOST_NAMED:
        summary = f"{len(runs)} variants are not ranked: {_some([label for label, _ in runs])}."
        return [Doubt(summary, [f"{label}: {why}" for label, why in runs])]
    return [shortened(f"{label} is not ranked: {why}") for label, why in runs]


def shortened(text: str) -> Doubt:
    """A doubt whose first sentence stands for the whole text."""
    line = re.split(r"\n|(?<=\.) (?=[A-Z])", text)[0]
    line = line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE].rpartition(" ")[0] + " …"
    return Doubt(line, [text] if line != text else [])


def the_rest(reports: Sequence[Report], labels: Sequence[str], on_top: Sequence[Doubt]) -> list[Doubt]:
    """The other kinds of warning that these runs have, with one line each."""
    found = []
    for label, report in zip(labels, reports, strict=True):
        for name, stage in zip(wording.stage_labels(report), report.stages, strict=True):
            found += [(label, replace(each, message=f"At {name}: {each.message}")) for each in stage.warnings]
        found += [(label, notice) for notice in report.warnings]
    shown = {doubt.kind for doubt in on_top}
    return [doubt for doubt in _by_kind(found, len(reports)) if doubt.kind not in shown]


def _by_kind(found: Sequence[tuple[str, Notice]], runs: int) -> Iterator[Doubt]:
    def title(code: str) -> str:
        row = meaning(code)
        return row.title + (", so the capacity may be higher" if row.effect is Effect.LOWER_BOUND else "")

    for kind, notices in grouped((title(notice.code), (label, notice.message)) for label, notice in found).items():
        # One message per run is enough, since its own section lists every stage's.
        messages = {label: texts[0] for label, texts in grouped(notices).items()}
        sharing = grouped((text, label) for label, text in messages.items())
        who = "in every run" if len(messages) == runs > 1 else f"in the run of {_some(list(messages))}"
        yield Doubt(f"{kind} ({who}).", [f"{'; '.join(labels)}: {text}" for text, labels in sharing.items()], kind)


def _some(labels: list[str]) -> str:
    more = f"; and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return "; ".join(labels[:_MOST_NAMED]) + more
