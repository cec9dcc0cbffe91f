"""Rejects a set-up that did less work than another, by the rule of a matrix's ranking."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from txi_backend.errors import InputError
from txi_backend.measuring.compare.same_work import Work, shortfall, work_of
from txi_backend.measuring.store.folder import load_report
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.progress import label
from txi_backend.tuning.space import Space


def check_work(entry: TuneTrial, report: Report, earlier: Sequence[TuneTrial], space: Space, root: Path) -> None:
    """Reject this trial if it did less than the first sound one, or else those that did less than it."""
    if not report.stages:
        return
    own, peers = _work(entry, report), []
    for trial in earlier:
        if trial.outcome == "measured" and trial.folder and not (trial.confirms or trial.cut_short):
            with suppress(InputError):  # A run folder that the user removed.
                peers.append((trial, _work(trial, load_report(root / trial.folder))))
    for reference, work in peers[:1] if peers and peers[0][0].settings != entry.settings else ():
        if why := shortfall(own, work, _name(reference), is_reference=True):
            entry.outcome, entry.reason = "rejected", why
            return
    for trial, work in () if entry.confirms or space.needing_check(entry.settings) else peers:
        if why := shortfall(work, own, _name(entry), is_reference=False):
            trial.outcome, trial.reason, trial.is_reference = "rejected", why, False


def _work(trial: TuneTrial, report: Report) -> Work:
    """Its work at its capacity and in its burst. Without a capacity it was overloaded, so failures say nothing."""
    if not trial.capacity:
        return work_of(report, max(report.stages, key=lambda stage: stage.requests.ok).load)._replace(failed=0)
    return work_of(report, trial.capacity, also_failed=int(bool(trial.burst_error)))


def _name(trial: TuneTrial) -> str:
    return label(trial.settings) if trial.settings else "the default"
