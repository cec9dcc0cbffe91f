"""Orders runs by their best throughput per GPU within the SLO, as a tune scores its set-ups.

Only valid stages count, and each job is ranked apart. A run that did less work than another has no place, and
one whose answers may differ wins only if they were checked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from txi_backend.core.display import counted, number, value_at
from txi_backend.measuring import wording
from txi_backend.measuring.compare.same_work import SHAPE, changes_answers, shortfall, work_of
from txi_backend.measuring.store.folder import RECORDS, has_records, read_records
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, Stage, slo_verdict
from txi_backend.measuring.store.tune_result import Goal

_NEAR = 1.1
"""A capacity is stated as a range unless a load within this factor of it missed the SLO."""
_UNSET: tuple[object, ...] = (None, "auto", [], {})


def throughput_of(stage: Stage) -> float:
    return stage.throughput.output_tokens_per_s or stage.throughput.inputs_per_s or stage.throughput.requests_per_s or 0


def per_gpu(throughput: float, gpus: int) -> float:
    """What makes one set-up better than another: the GPUs that it saves can hold more replicas of it."""
    return throughput / max(gpus, 1)


def score_of(stage: Stage, goal: Goal, gpus: int) -> float:
    """The figure that a tune raises. It is 0 where it could not be measured."""
    if goal == "throughput":
        return per_gpu(throughput_of(stage), gpus)
    spent = stage.resources.cost_per_million_tokens if goal == "cost" else stage.resources.joules_per_token
    return 1 / spent if spent else 0


@dataclass(frozen=True)
class RankedRun:
    """A run at its best load. `stages` hold that load's pooled figures, and `pace` is its throughput."""

    label: str
    report: Report
    folder: Path | None
    """Where its records are, or None for a run that was kept in memory."""
    stages: list[Stage]
    pace: float
    slo: bool | None
    """True if the SLO is met or there is none, False if it is missed, and None if too few requests show either."""
    unchecked: tuple[str, ...] = ()
    """The settings by which its answers may differ from the other runs', if nothing compared them."""
    gpus: int = 0
    """How many GPUs it used. It is 0 if some run in its group has no count, so that only their totals compare."""

    @property
    def score(self) -> float:
        return per_gpu(self.pace, self.gpus)

    @property
    def within_slo(self) -> bool:
        return self.slo is not False

    @property
    def load(self) -> StageLoad:
        return self.stages[0].load

    def figure(self, path: str) -> float | None:
        """A figure of its stages by dotted name, as their mean."""
        values = [value for stage in self.stages if (value := stage.figure(path)) is not None]
        return fmean(values) if values else None

    @property
    def cost(self) -> float | None:
        return self.figure("resources.cost_per_million_tokens")


@dataclass(frozen=True)
class Group:
    """The runs of one job, best first; those that missed their SLO come last."""

    job: str
    field: str
    """The field of `Throughput` by which the runs are ranked."""
    unit: str
    entries: list[RankedRun]

    @property
    def best(self) -> RankedRun | None:
        """The winner, which may be deployed."""
        first = self.entries[0]
        return first if first.within_slo and not first.unchecked else None


@dataclass(frozen=True)
class Ranking:
    groups: list[Group]
    unranked: list[tuple[str, str]]
    """The label of each run that is not ranked, with the reason."""
    notes: list[str]


def rank(reports: Sequence[Report], folders: Sequence[Path] = ()) -> Ranking:
    """Rank these runs. `folders` say where they are now, if that may differ from what their reports say."""
    jobs: dict[str, list[tuple[str, Report, Path | None]]] = {}
    unranked = []
    places: Sequence[Path | None] = folders or [Path(r.folder) if r.folder else None for r in reports]
    verified = any(report.verification and report.verification.is_reference for report in reports)
    for label, report, folder in zip(wording.run_labels(reports), reports, places, strict=True):
        if report.error or not report.complete:
            unranked.append((label, report.error or "The run stopped before its end."))
        elif report.verification and not report.verification.passed:
            what = "differ" if report.verification.verdict else "could not be judged"
            unranked.append((label, f"Its answers {what}. {report.verification.reason}"))
        elif verified and report.variant and not report.verification:
            unranked.append((label, "Its answers were not checked. Run the matrix again with --resume --verify."))
        else:
            jobs.setdefault(wording.job(report), []).append((label, report, folder))
    groups = []
    for job, runs in jobs.items():
        field, unit = wording.pace_unit([report for _, report, _ in runs])
        entries = []
        for label, report, folder in runs:
            if entry := _best_load(label, report, folder, field):
                entries.append(replace(entry, unchecked=_unchecked(report, reports)))
            else:
                unranked.append((label, f"No valid stage gave {unit}; its warnings say why."))
        short = _did_less(entries)
        unranked += short.items()
        if entries := [entry for entry in entries if entry.label not in short]:
            if all(counts := [wording.gpu_count(entry.report) for entry in entries]):
                entries = [replace(entry, gpus=count) for entry, count in zip(entries, counts, strict=True)]
            entries.sort(key=lambda entry: (not entry.within_slo, -entry.score))
            groups.append(Group(job, field, unit, entries))
    return Ranking(groups, unranked, _notes(groups))


def _did_less(entries: Sequence[RankedRun]) -> dict[str, str]:
    """The runs that did less work than another, by label and with the reason. The first run is the reference."""
    works = [work_of(entry.report, entry.load) for entry in entries]
    found: dict[str, str] = {}
    for place, peer in enumerate(entries):
        for entry, work in zip(entries, works, strict=True) if peer.label not in found else ():
            if why := shortfall(work, works[place], peer.label, is_reference=place == 0):
                found.setdefault(entry.label, why)
    return found


def _unchecked(report: Report, reports: Sequence[Report]) -> tuple[str, ...]:
    """The settings that this run has and another has not, and that may change its answers, unless those were compared.

    The model in its own precision needs no check. Of several models, the first is the reference.
    """
    if report.verification:
        return ()
    peers = [_answer_settings(other) for other in reports if other.server.job in (None, report.server.job)]
    return tuple(
        key.removeprefix("server.")
        for key, value in _answer_settings(report).items()
        if any(other.get(key) != value for other in (peers[:1] if key == "server.model" else peers))
    )


def _answer_settings(report: Report) -> dict[str, Any]:
    # A launch fills in the revision, so only one that the matrix varies tells runs apart.
    server = {"model": report.server.model} | (report.config.get("server") or {}) | {"revision": None}
    settings = {f"server.{name}": value for name, value in server.items()} | report.variant
    return {key: value for key, value in settings.items() if changes_answers(key) and value not in _UNSET}


def _best_load(label: str, report: Report, folder: Path | None, field: str) -> RankedRun | None:
    if not report.valid and all(stage.valid for stage in report.stages):
        return None  # The run as a whole is invalid.
    loads, search = report.judged(), wording.searched(report)
    if report.capacity in loads and report.capacity:
        loads = {report.capacity: loads[report.capacity]}
    entries = []
    for load, stages in loads.items():
        paces = [getattr(stage.throughput, field) for stage in stages]
        if all(stage.valid for stage in (stages if search else report.by_load()[load])) and None not in paces:
            slo = False if search and not report.capacity else slo_verdict(stages)
            entries.append(RankedRun(label, report, folder, stages, fmean(paces), slo))
    return max(entries, key=lambda entry: (entry.within_slo, entry.pace), default=None)


def _notes(groups: list[Group]) -> list[str]:
    notes = ["The runs do different jobs, so each job has its own ranking."] if len(groups) > 1 else []
    for group in groups:
        configs = [entry.report.config for entry in group.entries]
        workloads = [config.get("workload") or {} for config in configs]
        if varied := [key for key in SHAPE if any(w.get(key) != workloads[0].get(key) for w in workloads)]:
            notes.append(
                f"The workloads differ ({', '.join(varied)}), so the order does not depend on the servers alone."
            )
        if len({_gpus(entry.report) for entry in group.entries}) > 1:
            notes.append(_unlike_gpus(group))
        cheapest = _leader(group, lambda entry: entry.cost and -entry.cost)
        if cheapest and cheapest is not group.entries[0] and not _one_price_for_unlike_gpus(group):
            price = f"{wording.dollars(cheapest.cost)} per million {wording.priced_tokens(cheapest.report)}"
            notes.append(f"The order is by throughput. The cheapest is {cheapest.label}, at {price}.")
        if any((config.get("slo") or []) != (configs[0].get("slo") or []) for config in configs):
            notes.append("The runs have different SLOs; each is held to its own.")
    return list(dict.fromkeys(notes))


def _gpus(report: Report) -> tuple[object, ...]:
    return wording.gpu_count(report), *sorted(str(gpu.get("name")) for gpu in report.server.devices)


def pace_per_gpu(entry: RankedRun) -> float | None:
    return per_gpu(entry.pace, gpus) if (gpus := wording.gpu_count(entry.report)) else None


def _leader(group: Group, figure: Callable[[RankedRun], float | None]) -> RankedRun | None:
    """The run within its SLO that has the highest figure, if all of them have one."""
    entries = [entry for entry in group.entries if entry.within_slo]
    return max(entries, key=lambda entry: figure(entry) or 0) if entries and all(map(figure, entries)) else None


def _unlike_gpus(group: Group) -> str:
    basis = "throughput per GPU" if group.entries[0].gpus else "total throughput"
    note = f"The runs used different GPUs, in number or in kind, and the order is by {basis}."
    if (leader := _leader(group, lambda entry: entry.pace)) and leader is not group.entries[0]:
        note += f" In total, {leader.label} is ahead, with {number(leader.pace)} {group.unit}."
    if _one_price_for_unlike_gpus(group):
        note += " All have the same price per hour, so their costs do not compare."
    return note


def _one_price_for_unlike_gpus(group: Group) -> bool:
    prices = {value_at(entry.report.config, "load.price_per_hour") for entry in group.entries}
    return len(prices) == 1 and None not in prices and len({_gpus(entry.report) for entry in group.entries}) > 1


def conclusion(group: Group) -> wording.Verdict:
    """Say in one sentence what the best run holds, and then whether its lead over the next is more than noise."""
    if (first := group.entries[0]).within_slo and first.unchecked:
        return _no_winner_yet(first, group.unit)
    if not (best := group.best):
        slo = wording.limits_phrase(group.entries[0].report.config.get("slo") or [])
        detail = f"None was shown to keep {slo} at any load. Each is listed at its fastest valid load."
        return wording.Verdict("bad", "No variant met the SLO", detail)
    headline = f"Best{' within the SLO' if best.stages[0].slo and best.slo else ''}: {best.label}"
    limits = its_limits(best.load, _next_miss(best), best.report.server.context_tokens)
    detail = " ".join([what_it_holds(best, group.unit), *limits])
    if best.slo is None:
        detail += f" The SLO is unproven. {wording.why_unproven(best.stages)}"
        return wording.Verdict("warn", headline, detail, runs_on=True)
    if rivals := [entry for entry in group.entries[1:] if entry.within_slo and entry.pace]:
        rival = rivals[0]
        each = " per GPU" * (rival.gpus != best.gpus)
        reached = f"{number(rival.score if each else rival.pace)}{each}"
        if not _is_better(best, rival, group.field, len(rivals)):
            advice = "Run longer or add --repeats 3, and ask `txi compare`."
            detail += f" The next, {rival.label}, reached {reached}, and the gap may be noise. {advice}"
            return wording.Verdict("warn", headline, detail, runs_on=True)
        detail += f" That is {best.score / rival.score - 1:.0%}{each} ahead of the next, {rival.label}."
    return wording.Verdict("good", headline, detail, runs_on=True)


def _no_winner_yet(fastest: RankedRun, unit: str) -> wording.Verdict:
    random = value_at(fastest.report.config, "server.no_weights")
    how = "Run `txi bench` with the real weights and --verify" if random else "Run `txi bench` again with --verify"
    how = how if fastest.report.variant else "Run `txi verify`"
    detail = (
        f"{what_it_holds(fastest, unit)} It is no winner yet, since its {wording.listed(fastest.unchecked)} may change "
        f"the answers, and they were not compared. {how} to check them."
    )
    return wording.Verdict("warn", f"Fastest, but not checked: {fastest.label}", detail, runs_on=True)


def what_it_holds(entry: RankedRun, unit: str) -> str:
    """The rest of a sentence that names a run: its load, throughput, SLO, hardware and cost."""
    report, load = entry.report, entry.load
    if load.users or load.rate:
        held = wording.load_phrase(load)
        held = held.replace("request", "conversation") if value_at(report.config, "workload.turns") else held
    elif value_at(report.config, "load.replay"):
        held = "the replayed trace"
    else:
        held = counted(load.concurrency, "concurrent request") if load.concurrency else "all requests at once"
    slo = wording.limits_phrase(report.config.get("slo") or [])
    pace = entry.figure("throughput.requests_per_s")
    if pace and unit != "requests/s" and (not load.rate or load.conversations is True):
        held += f" ({number(pace)} requests/s)"
    text = f"which holds {held} at {number(entry.pace)} {unit}" + (f" with {slo}" if slo else ", with no SLO set")
    text += f", on {wording.hardware(report)}"
    if entry.cost is not None:
        text += f", for {wording.dollars(entry.cost)} per million {wording.priced_tokens(report)}"
    return text + "."


def its_limits(held: StageLoad, missed: StageLoad | None, context_tokens: int | None) -> list[str]:
    """Sentences on a winner's longest request, and on its capacity if the load that `missed` leaves only a range."""
    lines = [f"It takes requests of up to {context_tokens:,} tokens."] if context_tokens else []
    low, high = (load.rate or load.users or load.concurrency or 0 for load in (held, missed or held))
    if missed and high > _NEAR * low and (held.rate or high > low + 1):
        between = f"{wording.load_phrase(held)} and {wording.load_phrase(missed)}"
        lines.append(f"Its capacity lies between {between}, which missed the SLO; no load in between was tried.")
    return lines


def _next_miss(entry: RankedRun) -> StageLoad | None:
    """The next load above the run's best, if that missed the SLO."""
    judged = entry.report.judged()
    higher = [load for load in judged if wording.load_order(load) > wording.load_order(entry.load)]
    above = min(higher, key=wording.load_order, default=None)
    missed = above and any(each.queue_growth or any(check.missed for check in each.slo) for each in judged[above])
    return above if missed else None


def _is_better(best: RankedRun, rival: RankedRun, field: str, rivals: int) -> bool:
    """Apply the test of `txi compare` to two throughputs. A run without records needs repeats to show a lead."""
    # These import NumPy, which a run without a rival does not need.
    from txi_backend.measuring.compare.series import series
    from txi_backend.measuring.compare.sides import Measured, judge_figure, measure

    def measured(entry: RankedRun) -> list[Measured]:
        records = entry.folder / RECORDS if entry.folder and has_records(entry.folder) else None
        stages = [
            measure(stage, series(read_records(records, index)) if records else None)
            for index, stage in enumerate(entry.report.stages)
            if stage.load == entry.stages[0].load and getattr(stage.throughput, field) is not None
        ]
        for stage in stages:
            stage.figures[name] = replace(stage.figures[name], value=per_gpu(stage.figures[name].value, entry.gpus))
        return stages

    name = f"throughput.{field}"
    return judge_figure(name, measured(rival), measured(best), rivals).verdict == "better"
