"""Pairs two results load by load, and judges each figure's change from A to B."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from txi_backend.core.display import amount
from txi_backend.core.own_files import is_report
from txi_backend.core.secrets import mask_tree
from txi_backend.errors import InputError
from txi_backend.measuring.compare.intervals import DRIFT, Finding, pooled
from txi_backend.measuring.compare.optimum_results import OPTIMUM
from txi_backend.measuring.compare.other_tools import DEFINITIONS, read_other_tool
from txi_backend.measuring.compare.sides import (
    PER_REQUEST_FIGURES,
    SUCCESS,
    THROUGHPUTS,
    Measured,
    Side,
    judge_figure,
    read_run,
)
from txi_backend.measuring.store.folder import is_run, load_report, runs_in
from txi_backend.measuring.store.naming import lasting_names
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, grouped
from txi_backend.measuring.wording import load_phrase

ENOUGH_REPEATS = 3


class Incomparable(InputError):
    """Both results can be read, but B has nothing to set against A."""


class Difference(Struct):
    setting: str
    a: Any
    b: Any


class Change(Struct):
    """One figure's change. `change` is `b / a - 1`, and `low` and `high` bound it where the data allow.

    The metric `valid` stands for a load that is valid in A, but is invalid or was never reached in B.
    """

    load: StageLoad
    metric: str
    a: float
    b: float
    change: float | None
    low: float | None = None
    high: float | None = None
    verdict: Finding = "inconclusive"

    @property
    def harm(self) -> float:
        """The measured change for the worse."""
        return (self.change or 0) * (1 if self.metric in PER_REQUEST_FIGURES else -1)

    @property
    def worst(self) -> float | None:
        """The greatest change for the worse that the interval allows."""
        if self.low is None or self.high is None:
            return None
        return self.high if self.metric in PER_REQUEST_FIGURES else -self.low


class Comparison(Struct):
    a: str
    b: str
    differences: list[Difference]
    changes: list[Change]
    notes: list[str]
    verdict: Finding
    """It is `worse` if B has a failure or any change is worse, or else `better` if any is better."""
    other_tool: bool = False
    """Whether a side is another tool's file, which records only some of its settings."""
    variant: str | None = None
    """The variant's name, if two matrices were compared."""
    in_baseline: bool = True
    """False for a variant that A did not measure, and that therefore cannot have regressed."""
    failures: list[str] = []
    """Why B counts as a regression whatever its figures are: it did not do all that A did."""

    def regressions(self, threshold: float) -> list[Change]:
        """The changes that are surely for the worse, and measured at more than `threshold` (0.05 is 5%)."""
        worse = [change for change in self.changes if change.verdict == "worse"]
        return [change for change in worse if change.metric == "valid" or change.harm > threshold]


def compare(a: Path, b: Path, pairs: int = 1) -> Comparison:
    """Compare two results, each a run folder, its report.json, or another tool's file. `pairs` share the risk."""
    first, second = _read(a), _read(b)
    for path, side, error in (a, first, InputError), (b, second, Incomparable):
        if not side.stages:
            raise error(f"{path} measured nothing ({side.error}); repeat that run")
    if first.generates != second.generates:
        raise Incomparable(
            f"only one of {a} and {b} generates text, so their figures do not compare; pick two of a kind"
        )
    notes = [*first.notes, *second.notes]
    if first.tool != second.tool:
        notes += DEFINITIONS.get(first.tool, []) + DEFINITIONS.get(second.tool, [])
    if (methods := (_method(first), _method(second)))[0] != methods[1]:
        notes.append(
            f"The method is {methods[0]} in A and {methods[1]} in B. A burst starts all slots at once and counts their "
            "wait, which alone can change TTFT and throughput. `txi bench --burst` measures in that way."
        )
    changes = _changes(first, second, notes, pairs)
    notes += _unlike_work(first, second)
    if first.capacity or second.capacity:
        found = [load_phrase(side.capacity) if side.capacity else "none" for side in (first, second)]
        notes.append(f"Capacity: {found[0]} in A, {found[1]} in B. It has no interval, and is not judged.")
    verdicts, failures = {change.verdict for change in changes}, _failures(first, second)
    worse = "worse" in verdicts or failures
    verdict: Finding = "worse" if worse else "better" if "better" in verdicts else "inconclusive"
    other_tool = not first.tool == second.tool == "txi"
    notes = list(dict.fromkeys(notes))
    return Comparison(
        str(a), str(b), differences(first, second), changes, notes, verdict, other_tool, failures=failures
    )


def _failures(first: Side, second: Side) -> list[str]:
    failures = [] if second.complete else [f"B did not finish: {second.error.rstrip('.')}."]
    if second.complete and not (second.valid and (second.searched or all(stage.valid for stage in second.stages))):
        failures.append("B is not valid.")
    loads_a, loads_b = ({stage.load: None for stage in side.stages} for side in (first, second))
    # A search chooses its own loads, and another tool's file may state none.
    missing = [load_phrase(load) for load in loads_a if load and load not in loads_b]
    if missing and not first.searched and None not in loads_b:
        failures.append(f"B did not run {', '.join(missing)}.")
    if first.capacity and second.searched and not second.capacity:
        failures.append("B met the SLO at no load.")
    return failures


def compare_all(a: Path, b: Path, *, gated: bool = False) -> list[Comparison]:
    """Compare two results, or two matrices variant by variant.

    A variant of A that B lacks, or that cannot be compared, is a failure. If `gated`, so is such a B as a whole.
    """
    before, after = _variants(a), _variants(b)
    try:
        if not (before and after) or len(before) == len(after) == 1:
            return [compare(a, b)]
        if not (shared := before.keys() & after.keys()):
            listed = f"A: {'; '.join(before)}; B: {'; '.join(after)}"
            raise Incomparable(f"no variant is in both ({listed}); name one run of each")
    except Incomparable as error:
        if not gated:
            raise
        return [_failed(a, b, f"B cannot be compared: {error}.")]
    found = []
    for name in before | after:
        if not (name in before and before[name][1].stages):
            note = f"{'Only B' if name in after and after[name][1].stages else 'Neither side'} measured this variant."
            found.append(Comparison(str(a), str(b), [], [], [note], "inconclusive", in_baseline=False))
        elif name not in after:
            found.append(_failed(a, b, "B lacks this variant."))
        else:
            try:
                found.append(compare(before[name][0], after[name][0], len(shared)))
            except InputError as error:
                found.append(_failed(a, b, f"B cannot be compared: {error}."))
        found[-1].variant = name
    return found


def _failed(a: Path, b: Path, reason: str) -> Comparison:
    return Comparison(str(a), str(b), [], [], [], "worse", failures=[reason])


def _variants(path: Path) -> dict[str, tuple[Path, Report]]:
    """A matrix's runs by name, or none if the path is not a matrix."""
    reports = {run: load_report(run) for run in runs_in(path)}
    found = dict(zip(lasting_names([report.variant for report in reports.values()]), reports.items(), strict=True))
    is_matrix = len(found) == len(reports) and all(report.variant for report in reports.values())
    return found if is_matrix and not is_run(path) else {}


def _unlike_work(first: Side, second: Side) -> list[str]:
    """Notes on mean lengths that differ. Even with equal settings, seeds draw and tools count different lengths."""
    notes = []
    for name in ("input", "output"):
        a, b = first.lengths.get(name), second.lengths.get(name)
        if a and b and abs(b / a - 1) > DRIFT:
            advice = (
                "; for the same prompts, give both runs one --seed" if first.seed_drawn or second.seed_drawn else ""
            )
            notes.append(f"A request averaged {amount(a)} {name} tokens in A and {amount(b)} in B{advice}.")
    return notes


def _read(path: Path) -> Side:
    if (optimum := path / "benchmark_report.json").is_file() and not is_run(path):
        return read_other_tool(optimum)
    return read_other_tool(path) if path.is_file() and not is_report(path) else read_run(path)


def _method(side: Side) -> str:
    return " and ".join(sorted({stage.method for stage in side.stages}))


def differences(first: Side, second: Side) -> list[Difference]:
    a, b = ({"tool": side.tool, "load.method": _method(side), **side.setup} for side in (first, second))
    # A setting that one tool does not record is unknown there, not different.
    names = [name for name in a | b if first.tool == second.tool or None not in (a.get(name), b.get(name))]
    if first.seed_drawn and second.seed_drawn:
        names = [name for name in names if name != "workload.seed"]
    shown_a, shown_b = mask_tree(a), mask_tree(b)
    return [Difference(name, shown_a.get(name), shown_b.get(name)) for name in names if a.get(name) != b.get(name)]


def _pairs(first: Side, second: Side, notes: list[str]) -> list[tuple[StageLoad, list[Measured], list[Measured]]]:
    """Each load with its stages in A and in B. If B stopped before it reached a load, it has no stages there."""
    a, b = (grouped((stage.load, stage) for stage in side.stages) for side in (first, second))
    if None in a or None in b:
        (load_a, stages_a), (load_b, stages_b) = next(iter(a.items())), next(iter(b.items()))
        notes.append(
            "A file does not state its load, so the first load of each side is compared; check that they agree."
        )
        return [(load_a or load_b or StageLoad(), stages_a, stages_b)]
    listed = [", ".join(load_phrase(load) for load in side if load) for side in (a, b)]
    if not a.keys() & b.keys():
        raise Incomparable(f"no load is in both (A: {listed[0]}; B: {listed[1]}); run both with the same load")
    for name, side, other in ("A", a, b), ("B", b, a):
        if alone := [load_phrase(load) for load in side if load and load not in other]:
            notes.append(f"Only {name} ran {', '.join(alone)}.")
    return [(load, a[load], b.get(load, [])) for load in a if load and (load in b or not second.complete)]


def _changes(first: Side, second: Side, notes: list[str], pairs: int) -> list[Change]:
    changes: list[Change] = []
    judged: list[tuple[Change, list[Measured], list[Measured]]] = []
    unlike = first.tool != second.tool and OPTIMUM in (first.tool, second.tool)
    for load, a, b in _pairs(first, second, notes):
        valid_a, valid_b = all(stage.valid for stage in a), bool(b) and all(stage.valid for stage in b)
        if valid_a and not valid_b:
            changes.append(Change(load, "valid", 1, 0, None, verdict="worse"))
        if spoiled := [name for name, valid in (("A", valid_a), ("B", valid_b)) if not valid]:
            notes.append(
                f"No valid stage at {load_phrase(load)} in {' or '.join(spoiled)}: its figures are not judged."
            )
        for metric in _metrics(a + b, first.generates) if b else []:
            before, after = (pooled([stage.figures[metric] for stage in side]) for side in (a, b))
            if metric == SUCCESS and before.value == after.value == 1:
                continue
            ratio = after.value / before.value - 1 if before.value else None
            changes.append(Change(load, metric, before.value, after.value, ratio))
            comparable = not spoiled and not (unlike and not metric.startswith("latency"))
            if comparable and before.variance is not None and after.variance is not None:
                judged.append((changes[-1], a, b))
    if not changes:
        raise Incomparable("the two results have no figure in common; compare runs of the same job")
    for change, a, b in judged:
        found = judge_figure(change.metric, a, b, len(judged) * pairs)
        change.low, change.high, change.verdict = found.low, found.high, found.verdict
        if found.stalled:
            notes.append(
                f"At {load_phrase(change.load)}, B stalled or slowed down for a while, and A did not. That is held "
                "against B; repeat the run if its machine may have been disturbed."
            )
    if any(min(len(a), len(b)) < ENOUGH_REPEATS for _, a, b in judged):
        notes.append("One or two runs say little of how runs vary; --repeats 3 or more puts that into the intervals.")
    return changes


def _metrics(stages: list[Measured], generates: bool) -> list[str]:
    """The figures that every stage has, with only one throughput: the others follow it, so need no test."""

    def shared(names: list[str]) -> list[str]:
        return [name for name in names if all(name in stage.figures for stage in stages)]

    return shared(THROUGHPUTS if generates else THROUGHPUTS[1:])[:1] + shared([*PER_REQUEST_FIGURES, SUCCESS])
