"""The decision of a tune: the winner and its gain, what each changed setting contributed, and what was rejected."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from txi_backend.core.display import DASH, counted, number
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import Group, RankedRun, what_it_holds
from txi_backend.measuring.reports import deploy, doubts, tables
from txi_backend.measuring.reports.decision import Decision, Recommendation, decision_of, ranking_table, recommend
from txi_backend.measuring.reports.doubts import Doubt
from txi_backend.measuring.store.folder import REPORT, load_report
from txi_backend.measuring.store.naming import DEFAULT, described, model_family, short_names
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import BEST, Setup, TuneResult, TuneTrial, telling

_ENDINGS = {
    "budget": "The time budget ended the search, so a longer one may find more.",
    "launches": "The limit on launches ended the search, so more launches may find more.",
    "interrupt": "The tune was interrupted; --resume goes on with it.",
    None: "The tune has not finished; --resume goes on with it.",
}


@dataclass(frozen=True)
class TuneRuns:
    """A tune's set-ups by name, and its run folders that are there."""

    names: list[str]
    """The name of each trial's set-up."""
    labels: list[str]
    """A distinct label for each of `folders`."""
    folders: list[Path]
    reports: list[Report]
    group: Group | None
    """Each set-up that was measured, once, with the winner first."""


def tune_runs(root: Path, result: TuneResult) -> TuneRuns:
    names = _names([telling(trial.settings) for trial in result.trials])
    labels, folders, launches = [], [], dict.fromkeys(names, 0)
    for name, trial in zip(names, result.trials, strict=True):
        if trial.folder and (root / trial.folder / REPORT).is_file() and root / trial.folder not in folders:
            launches[name] += 1
            labels.append(f"{name} (launch {launches[name]})" if launches[name] > 1 else name)
            folders.append(root / trial.folder)
    reports = list(map(load_report, folders))
    group = _group(root, result, names, dict(zip(folders, reports, strict=True)))
    return TuneRuns(names, labels, folders, reports, group)


def _names(setups: list[dict[str, Any]]) -> list[str]:
    """Each set-up by all of its changes, with long values shortened as far as they stay distinct."""
    keys = {key for settings in setups for key in settings}
    parts = {key: short_names([{}, *({key: s[key]} if key in s else {} for s in setups)])[1:] for key in keys}
    return [", ".join(parts[key][place] for key in settings) or DEFAULT for place, settings in enumerate(setups)]


def _group(root: Path, result: TuneResult, names: list[str], reports: Mapping[Path, Report]) -> Group | None:
    """The winner and the default stand with their final figures, and the others with those of their trials."""
    setups: dict[str, Setup] = {}
    failed = [each.settings for each in result.trials if each.outcome in ("crashed", "rejected") and not each.retried]
    failed = [settings for settings in failed if not (result.best and settings == result.best.settings)]
    for name, trial in zip(names, result.trials, strict=True):
        if _is_ranked(trial) and trial.settings not in failed:
            finals = (final for final in (result.best, result.baseline) if final and final.settings == trial.settings)
            setups[name] = next(finals, trial)
    entries = []
    for name, setup in sorted(setups.items(), key=lambda item: (item[1] is not result.best, -(item[1].score or 0))):
        report = reports.get(folder := root / (setup.folder or ""))
        if report and setup.capacity and setup.throughput and (stages := report.judged().get(setup.capacity)):
            entries.append(RankedRun(name, report, folder, stages, setup.throughput, True, gpus=setup.gpus))
    if not entries:
        return None
    field, unit = wording.pace_unit([entry.report for entry in entries])
    return Group(wording.job(entries[0].report), field, unit, entries)


def _is_ranked(trial: TuneTrial) -> bool:
    return trial.outcome == "measured" and bool(trial.capacity) and not trial.confirms


def decide_tune(root: Path, result: TuneResult, runs: TuneRuns) -> Decision:
    on_top = [Doubt(_ENDINGS[result.ended_by])] if result.ended_by in _ENDINGS else []
    on_top += [doubts.shortened(notice.message) for notice in result.warnings]
    group, best = runs.group, result.best
    if group and best and group.entries[0].folder == root / (best.folder or ""):
        finalists, verdict = replace(group, entries=group.entries[:2]), _verdict(result, best, group)
        table, settings = _ranking(result, runs), described(telling(best.settings))
        choice = recommend(finalists, verdict, table, None, on_top, settings, result.sizing)
        choice = replace(choice, commands=_commands(root, result, best, group))
        choice.remarks.extend(_remarks(root, result, group))
    else:
        headline = "The winner's run folder is missing" if best else "The tune found no winner"
        verdict = wording.Verdict("bad", headline, result.verdict)
        choice = Recommendation(verdict, on_top, _ranking(result, runs) if group else None)
    minutes = counted(max(round(result.elapsed_s / 60), 1), "minute")
    spent = f"{result.launches} launch{'es' * (result.launches != 1)} in {minutes}"
    reasons = [table for table in (_contributions(result), _set_aside(result, runs)) if table.rows]
    title = f"{model_family(result.model)}, tuned with {spent}"
    return decision_of(title, [choice], runs.reports, runs.labels, reasons)


def _commands(root: Path, result: TuneResult, best: Setup, group: Group) -> dict[str, str]:
    """Only a winner that has passed every check reads as ready to deploy."""
    if result.stress and result.stress.failed:
        return {}
    is_proven = best.shown and not (result.sizing and result.sizing.fell_short)
    is_stressed = bool(result.stress and result.stress.passed)
    return deploy.commands(root / BEST, group.entries[0].report, is_proven=is_proven, is_stressed=is_stressed)


def _verdict(result: TuneResult, best: Setup, group: Group) -> wording.Verdict:
    shown, winner = best.shown, group.entries[0]
    headline = (
        f"{'Best within the SLO' if shown else 'Best so far'}: {winner.label if best.settings else 'the default'}"
    )
    settled = shown and (result.confirmed or not (best.settings or result.untried))
    detail = f"{what_it_holds(winner, group.unit)} {result.verdict}"
    if result.stress and result.stress.failed:
        return wording.Verdict("bad", f"{headline}, but it failed its stress test", result.verdict)
    return wording.Verdict("good" if settled else "warn", headline, detail, runs_on=True)


def _remarks(root: Path, result: TuneResult, group: Group) -> Iterator[str]:
    cut = {root / (trial.folder or "") for trial in result.trials if trial.cut_short}
    whole = [entry for entry in group.entries if entry.folder not in cut]
    by_score_alone = all(trial.pool_share == 1 and not trial.target_gpus for trial in result.trials)
    if (
        result.objective == "throughput"
        and by_score_alone
        and any(entry.score > group.entries[0].score for entry in whole)
    ):
        yield "Another set-up measured more in one launch, but by too little to tell from the noise between launches."
    if any(trial.agreement is not None and _is_ranked(trial) for trial in result.trials):
        yield (
            "Each set-up got the same prompts as the unchanged model, and the column Answers says how much of what "
            "they wrote was the same. Close means that some of it differed, but no more than --tolerance allows."
        )


def _ranking(result: TuneResult, runs: TuneRuns) -> tables.Table:
    assert runs.group
    named = zip(runs.names, result.trials, strict=True)
    trials = {name: trial for name, trial in named if _is_ranked(trial)}
    finals = [final for final in (result.best, result.baseline) if final]
    setups = [trials[entry.label] for entry in runs.group.entries]
    scores = [next((f for f in finals if f.settings == setup.settings), setup).score for setup in setups]
    base = result.baseline.score if result.baseline else None
    more = {
        "Against\nthe default": [
            f"{score / base - 1:+.0%}" if score and base and setup.settings else DASH
            for score, setup in zip(scores, setups, strict=True)
        ],
        "Answers": [_answers(setup) for setup in setups],
    }
    if result.objective != "throughput":
        more = {result.score_unit.capitalize().replace(" ", "\n", 1): list(map(number, scores)), **more}
    searched = [trial.settings for trial in result.trials if trial.confirms or trial.repeats]
    if any(trial.estimate for trial in result.trials):
        more["Measured"] = ["in full" if setup.settings in searched else "briefly" for setup in setups]
    entries = [
        replace(entry, label=f"{entry.label} (cut short)") if setup.cut_short else entry
        for entry, setup in zip(runs.group.entries, setups, strict=True)
    ]
    title = f"Ranking, by {result.score_unit} within the SLO"
    return ranking_table(replace(runs.group, entries=entries), title, more, slo_column=False)


def _answers(trial: TuneTrial) -> str:
    agreement = "" if trial.agreement is None else f", {trial.agreement:.1%}"
    return f"{trial.answers}{agreement}" if trial.answers else DASH


def _contributions(result: TuneResult) -> tables.Table:
    steps = result.contributions
    columns = {
        "Change": [
            described({key: DEFAULT if v is None else v for key, v in telling(s.settings).items()}) for s in steps
        ],
        "Gain": ["no default to compare" if step.gain is None else f"{step.gain:+.0%}" for step in steps],
    }
    return tables.from_columns("What each change contributed, in order (the gains multiply)", columns)


def _set_aside(result: TuneResult, runs: TuneRuns) -> tables.Table:
    """The set-ups that have no place in the ranking, with the reason."""
    ranked = {entry.label for entry in runs.group.entries} if runs.group else set()
    words = {"measured": "missed the SLO", "pruned": "not launched"}
    found: Sequence[tuple[str, TuneTrial]] = [
        (name, trial)
        for name, trial in zip(runs.names, result.trials, strict=True)
        if trial.outcome != "measured" or (name not in ranked and not trial.confirms)
    ]
    columns = {
        "Set-up": [name for name, _ in found],
        "Outcome": [
            "well behind"
            if t.dropped and t.outcome == "measured"
            else "cut short"
            if t.cut_short
            else words.get(t.outcome, t.outcome)
            for _, t in found
        ],
        "Why": [trial.reason for _, trial in found],
    }
    return tables.from_columns("What was rejected, and why", columns, text_columns=3)
