"""Runs a benchmark or a tune whole inside a batch job, so that it waits in the queue once and its load is local."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.concurrency import deferred, in_threads
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring.store.results import grouped
from txi_backend.measuring.workloads.tokenizer import find_tokenizer
from txi_backend.running.folder import ResultsFolder
from txi_backend.running.server_groups import with_needs
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant

if TYPE_CHECKING:
    from txi_backend.running.matrix_answers import MatrixAnswers
    from txi_backend.serving.launch import Launch

Runner = Callable[..., None]
"""`run_variants`, which this module is given, since that one's module calls it."""


def is_submitted(run: RunConfig) -> bool:
    """Whether this run has to go into a job. Inside one, it does not."""
    if not isinstance(run.server, ServerConfig):
        return False
    from txi_backend.serving.runtimes import traits_for

    return traits_for(run.server).submits


def shared_folder() -> Path:
    """A folder that a job's node has too, which the usual one for temporary files is not."""
    from txi_backend.serving.state import state_dir, write_private

    write_private(state_dir() / "runs" / ".made", b"")
    return state_dir() / "runs"


def fetch_for(variant: Variant, reporter: Reporter) -> "tuple[Variant, Launch]":
    """Fetch all that the variant needs, since a job runs offline. Returns it with its model, and its launch."""
    from txi_backend.serving.lifecycle import prefetch

    variant = with_needs(variant)
    assert isinstance(variant.run.server, ServerConfig)
    launch = prefetch(variant.run.server, reporter, variant.demand, variant.model)
    if tokenizer := variant.run.workload.tokenizer:
        find_tokenizer(tokenizer, None, "")
    return replace(variant, model=launch.model), launch


def in_job(
    call: partial[Any],
    launches: "Sequence[Launch]",
    reporter: Reporter,
    callbacks: Mapping[str, Callable[..., None]],
    expected_s: float | None = None,
) -> Any:
    """Make one call in a job. A signal stops the call, and takes effect here once the call has saved its results."""
    from txi_backend.serving.jobs import call_in_job

    stop = threading.Event()
    with deferred(stop.set):
        return call_in_job(call, launches, reporter, stop, callbacks, expected_s=expected_s)


def run_in_jobs(
    run: Runner,
    results: ResultsFolder,
    reporter: Reporter,
    finished: Callable[[Trial], None],
    parallel: int,
    answers: "MatrixAnswers | None",
) -> None:
    """Run the folder's variants in one job, or spread over `parallel`. Those that need no job are dealt with here."""
    from txi_backend.serving.jobs import call_in_job

    launches = _fetch_all(results.trials, reporter)
    run([trial.variant for trial in results.trials if trial not in launches], results, reporter, finished)
    batches = _batches(launches, parallel)
    stop, showing = threading.Event(), threading.Lock()
    by_folder = {trial.folder: trial for trial in launches}

    def adopt(theirs: Trial) -> None:
        (trial := by_folder[theirs.folder]).adopt(theirs)
        if trial.has_result:
            with showing:
                finished(trial)

    def work(batch: list[Trial]) -> None:
        call = partial(_run_batch, run, ResultsFolder(results.root, results.kept, batch), answers)
        needs, several = [launches[trial] for trial in batch], parallel > 1 and len(batches) > 1
        if not stop.is_set():
            call_in_job(call, needs, reporter, stop, {"ended": adopt}, is_one_of_several=several)

    with deferred(stop.set):
        futures = []
        if answers and results.trials[0] in launches:  # The others need the first one's answers.
            wait(futures := in_threads(work, batches[:1], 1))
            answers.load()
        futures += in_threads(work, batches[len(futures) :], parallel)
        wait(futures)
    if errors := [error for future in futures if (error := future.exception())]:
        for error in errors[1:]:
            reporter.say(str(error))
        if (
            isinstance(first := errors[0], LaunchError)
            and results.kept
            and any(t.report.stages for t in results.trials)
        ):
            saved = f"What was measured is saved in {results.root}. Repeat the command with --resume to go on."
            raise LaunchError(f"{first}\n{saved}", log=first.log)
        raise first


def _fetch_all(trials: Sequence[Trial], reporter: Reporter) -> "dict[Trial, Launch]":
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


def _batches(launches: "Mapping[Trial, Launch]", parallel: int) -> list[list[Trial]]:
    """The trials of each job. Neighbours share a server, so they stay together; other settings need another job."""
    alike = grouped((repr(launch.runtime_config), trial) for trial, launch in launches.items())
    parts = [
        trials[len(trials) * part // parallel : len(trials) * (part + 1) // parallel]
        for trials in alike.values()
        for part in range(parallel)
    ]
    return list(filter(None, parts))


def _run_batch(
    run: Runner,
    results: ResultsFolder,
    answers: "MatrixAnswers | None",
    *,
    reporter: Reporter,
    ended: Callable[[Trial], None],
) -> None:
    """The job's part. Each trial is sent back once: when it has a result, or else at the end."""
    check = partial(answers.check, reporter) if answers else None
    try:
        run([trial.variant for trial in results.trials], results, reporter, ended, after_load=check)
    finally:
        for trial in results.trials:
            if not trial.has_result:
                ended(trial)
