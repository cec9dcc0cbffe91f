"""Runs a benchmark or a tune whole inside a batch job, so that it waits in the queue once and its load is local."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from txi_backend.answers.checker import AnswerCheck
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.concurrency import deferred, in_threads
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring.store.results import grouped
from txi_backend.running.in_turn import run_in_turn
from txi_backend.running.live import LIVE
from txi_backend.running.server_groups import fetch_for
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.serving.jobs import call_in_job
from txi_backend.serving.launch import Launch
from txi_backend.serving.runtimes import traits_for


def is_submitted(run: RunConfig) -> bool:
    """Whether this run has to go into a job. Inside one, it does not."""
    return isinstance(run.server, ServerConfig) and traits_for(run.server).submits


def in_job(
    call: partial[Any],
    launches: Sequence[Launch],
    reporter: Reporter,
    callbacks: Mapping[str, Callable[..., None]],
    expected_s: float | None = None,
) -> Any:
    """Make one call in a job. A signal stops the call, and takes effect here once the call has saved its results."""
    stop = threading.Event()
    with deferred(stop.set):
        return call_in_job(call, launches, reporter, stop, callbacks, expected_s=expected_s)


def run_in_jobs(
    trials: Sequence[Trial],
    kept_in: Path | None,
    reporter: Reporter,
    finished: Callable[[Trial], None],
    parallel: int,
    answers: Mapping[Path | None, AnswerCheck],
) -> None:
    """Run the trials in one job, or spread over `parallel`. Those that need no job are dealt with here."""
    launches = _fetch_all(trials, reporter)
    run_in_turn([trial for trial in trials if trial not in launches], Servers(LIVE), reporter, finished, answers)
    batches = _batches(launches, parallel)
    stop, showing = threading.Event(), threading.Lock()
    by_folder = {trial.folder: trial for trial in launches}

    def adopt(theirs: Trial) -> None:
        (trial := by_folder[theirs.folder]).adopt(theirs)
        if trial.has_result:
            with showing:
                finished(trial)

    def work(batch: list[Trial]) -> None:
        call = partial(_run_batch, batch, answers)
        needs, several = [launches[trial] for trial in batch], parallel > 1 and len(batches) > 1
        if not stop.is_set():
            call_in_job(call, needs, reporter, stop, {"ended": adopt}, is_one_of_several=several)

    with deferred(stop.set):
        futures = []
        if answers and trials[0] in launches:  # The others need the first one's answers.
            wait(futures := in_threads(work, batches[:1], 1))
        futures += in_threads(work, batches[len(futures) :], parallel)
        wait(futures)
    if errors := [error for future in futures if (error := future.exception())]:
        for error in errors[1:]:
            reporter.say(str(error))
        if isinstance(first := errors[0], LaunchError) and kept_in and any(trial.report.stages for trial in trials):
            saved = f"What was measured is saved in {kept_in}. Repeat the command with --resume to go on."
            raise LaunchError(f"{first}\n{saved}", log=first.log)
        raise first


def _fetch_all(trials: Sequence[Trial], reporter: Reporter) -> dict[Trial, Launch]:
    """The launch of each trial that needs a job. One whose model or image cannot be fetched is marked as refused."""
    launches = {}
    failed: list[tuple[object, TxiError]] = []
    for trial in trials:
        if trial.report.complete or not is_submitted(trial.run):
            continue
        try:
            if earlier := [error for server, error in failed if server == trial.run.server]:
                raise earlier[0]
            trial.variant, launches[trial] = fetch_for(trial.variant, reporter)
        except TxiError as error:
            failed += [(trial.run.server, error)] if isinstance(error, LaunchError) else []
            trial.variant = replace(trial.variant, refusal=error)
    return launches


def _batches(launches: Mapping[Trial, Launch], parallel: int) -> list[list[Trial]]:
    """The trials of each job. Neighbours share a server, so they stay together; other settings need another job."""
    alike = grouped((repr(launch.runtime_config), trial) for trial, launch in launches.items())
    parts = [
        trials[len(trials) * part // parallel : len(trials) * (part + 1) // parallel]
        for trials in alike.values()
        for part in range(parallel)
    ]
    return list(filter(None, parts))


def _run_batch(
    trials: list[Trial],
    answers: Mapping[Path | None, AnswerCheck],
    *,
    reporter: Reporter,
    ended: Callable[[Trial], None],
) -> None:
    """The job's part. Each trial is sent back once: when it has a result, or else at the end."""
    try:
        run_in_turn(trials, Servers(LIVE), reporter, ended, answers)
    finally:
        for trial in trials:
            if not trial.has_result:
                ended(trial)
