"""Runs variants that are all known in advance. A single run is a matrix of one."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from txi_backend.answers.checker import AnswerCheck
from txi_backend.answers.storage import load_recording
from txi_backend.config.run import RunConfig
from txi_backend.core.concurrency import in_threads
from txi_backend.core.deadline import NEVER
from txi_backend.core.display import counted
from txi_backend.core.types import Reporter, TaskKind
from txi_backend.errors import InputError
from txi_backend.measuring.compare.ranking import rank
from txi_backend.measuring.workloads.workload import longest_request
from txi_backend.running.folder import open_results
from txi_backend.running.in_turn import run_in_turn
from txi_backend.running.jobs import is_submitted, run_in_jobs
from txi_backend.running.live import LIVE, LiveServer
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.server_groups import ServerGroup, check_parallel, plan_servers
from txi_backend.running.sizing import size_fleet
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant, check_variants

ANSWERS = "answers.json"
"""The reference's recording, in the first variant's folder, from which a resumed run goes on."""


def run_matrix(
    variants: list[Variant],
    out: str | os.PathLike[str] | None,
    reporter: Reporter,
    *,
    naming: Mapping[str, Any] | None = None,
    resume: bool = False,
    parallel: int = 1,
    kept: bool = True,
    ready: ReadyServer | None = None,
    finished: Callable[[Trial], None] = lambda trial: None,
    tolerance: float | None = None,
) -> list[Trial]:
    """Refuse whatever is sure to fail, open the folder, and run a trial for each variant.

    Without `out`, the folder is named after the settings in `naming`. It is temporary if `kept` is false. With a
    `tolerance`, each variant's answers are compared with the first one's.
    """
    check_parallel(variants, parallel)
    check_variants(variants, resume=resume)
    for notice in dict.fromkeys(notice for variant in variants for notice in variant.notices):
        reporter.warn(notice)
    is_matrix = bool(variants[0].settings)
    groups = plan_servers(variants) if is_matrix else [ServerGroup(variants)]  # A single run is planned as it starts.
    if groups[0].error and all(group.error for group in groups):
        raise groups[0].error
    variants = sorted((variant for group in groups for variant in group.variants), key=lambda variant: variant.number)

    in_jobs = not ready and any(is_submitted(variant.run) for variant in variants)
    folder = None if out is None else Path(out)
    with open_results(folder, variants, naming or {}, resume=resume, kept=kept, shared=in_jobs) as (root, trials):
        if is_matrix:
            _announce(groups, root if kept else None, reporter)
        answers = {} if tolerance is None else _answer_checks(trials, tolerance)

        def run(some: Sequence[Trial]) -> None:
            run_in_turn(some, Servers(LIVE, LiveServer(ready) if ready else None), reporter, finished, answers)

        if in_jobs:
            run_in_jobs(trials, root if kept else None, reporter, finished, parallel, answers)
        elif parallel > 1:
            batches = [[trial for trial in trials if trial.variant in group.variants] for group in groups]
            if answers:  # The others need the first one's answers.
                run(batches.pop(0))
            for future in as_completed(in_threads(run, batches, parallel)):
                future.result()  # An interrupt does not wait for the others, since their watchdogs remove the servers.
        else:
            run(trials)
            if is_matrix and any(trial.report.sizing for trial in trials):
                _confirm_winners(trials, reporter)
    return trials


def _confirm_winners(trials: list[Trial], reporter: Reporter) -> None:
    winners = [group.best.report for group in rank([trial.report for trial in trials]).groups if group.best]
    with Servers(LIVE) as servers:
        for trial in trials:
            sizing = trial.report.sizing
            if sizing and not sizing.confirmed and any(report is trial.report for report in winners):
                size_fleet(trial, servers, NEVER, reporter)


def _announce(groups: list[ServerGroup], root: Path | None, reporter: Reporter) -> None:
    count = sum(len(group.variants) for group in groups)
    reporter.say(
        f"{counted(count, 'variant')} on {counted(len(groups), 'server')}" + (f", into {root}" if root else "")
    )
    for group in groups:
        if group.error:
            reporter.say(f"Cannot run {group.variants[0].label}: {group.error}")


def _answer_checks(trials: list[Trial], tolerance: float) -> dict[Path | None, AnswerCheck]:
    """Each trial's check, by its folder. A finished trial that lacks a verdict against the recording is reopened."""
    first, recorded = trials[0], False
    assert first.folder
    path = first.folder / ANSWERS
    if first.report.complete and first.report.verification and first.report.verification.passed:
        with suppress(InputError):
            recorded = bool(load_recording(path))
    if not recorded:  # If the first variant now fails, the others must not be judged by an earlier attempt's answers.
        path.unlink(missing_ok=True)
    for trial in trials:
        done = trial.report.verification
        if not (recorded and done and done.verdict and (trial is first or done.tolerance == tolerance)):
            trial.report.complete, trial.report.verification = False, None
    own = first.variant
    sharing = [t.variant for t in trials if (t.run.server, t.variant.demand) == (own.run.server, own.demand)]
    reference = AnswerCheck(path, tolerance, is_reference=True, run_for=partial(_longest_run, sharing))
    return {trial.folder: reference if trial is first else AnswerCheck(path, tolerance) for trial in trials}


def _longest_run(variants: Sequence[Variant], job: TaskKind) -> RunConfig:
    """The reference records at the longest workload that its server was launched for."""
    return max((each.run_for(job) for each in variants), key=lambda run: longest_request(run.workload, job) or 0)
