"""Orders runs by their best throughput within the SLO. Only valid stages count, and each job is ranked apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from txi_backend.measuring.records import StageLoad
from txi_backend.measuring.reports import wording
from txi_backend.measuring.results import Report, Stage


@dataclass(frozen=True)
class Entry:
    """A run at its best load. `stages` are that load's repeats, and `pace` is their mean throughput."""

    label: str
    report: Report
    stages: list[Stage]
    pace: float
    within_slo: bool


@dataclass(frozen=True)
class Group:
    """The runs of one job, best first; those that missed their SLO come last."""

    job: str
    unit: str
    entries: list[Entry]

    @property
    def best(self) -> Entry | None:
        return self.entries[0] if self.entries[0].within_slo else None


@dataclass(frozen=True)
class Ranking:
    groups: list[Group]
    unranked: list[tuple[str, str]]
    """Each run's label, and why it has no place."""
    notes: list[str]


def rank(reports: Sequence[Report]) -> Ranking:
    jobs: dict[str, list[tuple[str, Report]]] = {}
    unranked = []
    for label, report in zip(wording.run_labels(reports), reports, strict=True):
        if report.error or not report.complete:
            unranked.append((label, report.error or "The run stopped before its end."))
        else:
            jobs.setdefault(wording.job(report), []).append((label, report))
    groups = []
    for job, runs in jobs.items():
        field, unit = wording.pace_unit([report for _, report in runs])
        entries = []
        for label, report in runs:
            if entry := _best_load(label, report, field):
                entries.append(entry)
            else:
                unranked.append((label, f"No valid stage gave {unit}; its warnings say why."))
        if entries:
            groups.append(Group(job, unit, sorted(entries, key=lambda entry: (not entry.within_slo, -entry.pace))))
    return Ranking(groups, unranked, _notes(groups))


def _best_load(label: str, report: Report, field: str) -> Entry | None:
    if not report.valid and all(stage.valid for stage in report.stages):
        return None  # The fault is the whole run's.
    loads: dict[StageLoad, list[Stage]] = {}
    for stage in report.stages:
        loads.setdefault(stage.load, []).append(stage)
    if report.capacity in loads and report.capacity:
        # The search has weighed these reruns already, and knows which rates the server could not keep up with.
        loads = {report.capacity: [s for s in loads[report.capacity] if wording.stage_status(s) == "met"]}
    no_capacity = wording.searched(report) and not report.capacity
    entries = []
    for stages in loads.values():
        paces = [getattr(stage.throughput, field) for stage in stages]
        if stages and all(stage.valid for stage in stages) and None not in paces:
            within = not no_capacity and all(check.met for stage in stages for check in stage.slo)
            entries.append(Entry(label, report, stages, fmean(paces), within))
    return max(entries, key=lambda entry: (entry.within_slo, entry.pace), default=None)


def _notes(groups: list[Group]) -> list[str]:
    notes = ["The runs do different jobs, so each job has its own ranking."] if len(groups) > 1 else []
    for group in groups:
        configs = [entry.report.config for entry in group.entries]
        workloads = [config.get("workload") or {} for config in configs]
        shape = ("dataset", "input_tokens", "output_tokens", "batch_size", "shared_prefix_tokens")
        if varied := [key for key in shape if any(w.get(key) != workloads[0].get(key) for w in workloads)]:
            notes.append(f"The workloads differ ({', '.join(varied)}), so the order is not the servers' doing alone.")
        if any((config.get("slo") or []) != (configs[0].get("slo") or []) for config in configs):
            notes.append("The runs have different SLOs; each is held to its own.")
    return list(dict.fromkeys(notes))


def conclusion(group: Group) -> wording.Verdict:
    if not (best := group.best):
        return wording.Verdict("bad", "No variant met the SLO", "Each is shown at its fastest valid load.")
    headline = f"Best{' within the SLO' if best.stages[0].slo else ''}: {best.label}"
    detail = f"{wording.number(best.pace)} {group.unit} at {wording.load_phrase(best.stages[0].load)}"
    if rival := next((entry for entry in group.entries[1:] if entry.within_slo and entry.pace), None):
        detail += f", {best.pace / rival.pace - 1:.1%} ahead of the next"
    return wording.Verdict("good", headline, detail + ".")
