"""The one runner behind `txi bench`, `benchmark`, `benchmark_matrix` and a resume.

A config expands into variants, and a single run is a matrix of one. `run_matrix` checks them and opens their folder.
`run_variants` then takes one at a time: it gets a server (`serving/lifecycle.py`), measures it (`measure.py`), and
saves the report.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

from txi_backend.api.serve import LOGGING, Server, as_config
from txi_backend.config.loading import load_config, sections_of
from txi_backend.config.server import ServerConfig
from txi_backend.core.concurrency import in_threads
from txi_backend.core.display import counted
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.measuring.store.results import Report
from txi_backend.running.folder import ResultsFolder, open_results
from txi_backend.running.jobs import is_submitted, run_in_jobs, shared_folder
from txi_backend.running.listed_dataset import with_dataset_file
from txi_backend.running.measure import measure
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.server_groups import CurrentServer, ServerGroup, check_parallel, plan_servers, with_needs
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant, check_variants, expand, tolerance_for

Finished = Callable[[Trial], None]
AfterLoad = Callable[[Trial, ReadyServer], None]


def benchmark(
    server: Server | ServerConfig | str | os.PathLike[str],
    *,
    api_key: str | None = None,
    out: str | os.PathLike[str] | None = None,
    slo: str | Sequence[str] = (),
    **settings: Any,
) -> Report:
    """Measure a server from `serve`, one at a URL, or one launched for this call from a config or a model's name.

    `settings` are the keys of a config's `workload` and `load` sections, `preset` and `label`; `dataset` may be a list.
    Without `out`, nothing stays on disk. A bad result is returned, with `passed` false; a server that fails raises
    `LaunchError`.
    """
    ready = server._ready if isinstance(server, Server) else None
    config = ready.config if ready else as_config(server, api_key)
    limits = {} if slo == () else {"slo": slo if isinstance(slo, str) else list(slo)}
    with with_dataset_file(settings, out) as settings:
        variants = expand({"server": config, **sections_of(settings), **limits})
        [trial] = run_matrix(variants, out, LOGGING, kept=out is not None, ready=ready)
    if trial.error:
        trial.error.report = trial.report
        raise trial.error
    return trial.report


def benchmark_matrix(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    verify: bool = False,
    tolerance: float | str | None = None,
) -> list[Report]:
    """Run a config file, or the same sections as a dict, and return one report per variant.

    A variant that fails has its diagnosis in `error`. Without `out`, nothing stays on disk. With `verify`, each
    report's `verification` says whether its answers are those of the first variant.
    """
    if resume and out is None:
        raise InputError("resume needs `out`, the folder of the earlier attempt")
    variants = expand(dict(config)) if isinstance(config, Mapping) else expand(*load_config(Path(config)))
    share = tolerance_for(variants, verify, tolerance)
    trials = run_matrix(variants, out, LOGGING, resume=resume, kept=out is not None, tolerance=share)
    return [trial.report for trial in trials]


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
    finished: Finished = lambda trial: None,
    tolerance: float | None = None,
) -> list[Trial]:
    """Run variants that are all known in advance, after refusing whatever is sure to fail.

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
    root, shared = None if out is None else Path(out), shared_folder() if in_jobs else None
    with open_results(root, variants, naming or {}, resume=resume, kept=kept, temporary_in=shared) as results:
        if is_matrix:
            _announce(groups, results, reporter)
        run = partial(run_variants, results=results, reporter=reporter, finished=finished, ready=ready)
        answers = None
        if tolerance is not None:
            from txi_backend.running.matrix_answers import MatrixAnswers

            answers = MatrixAnswers(results.trials, tolerance)
            answers.resume()
            run = partial(run, after_load=partial(answers.check, reporter))
        if in_jobs:
            run_in_jobs(run_variants, results, reporter, finished, parallel, answers)
        elif parallel > 1:
            if answers:  # The others need the first one's answers.
                run(groups.pop(0).variants)
            for future in as_completed(in_threads(run, [group.variants for group in groups], parallel)):
                future.result()  # An interrupt does not wait for the others, since their watchdogs remove the servers.
        else:
            run(variants)
    return results.trials


def run_variants(
    variants: Iterable[Variant],
    results: ResultsFolder,
    reporter: Reporter,
    finished: Finished = lambda trial: None,
    ready: ReadyServer | None = None,
    after_load: AfterLoad | None = None,
) -> None:
    """Measure each variant, on `ready` or on a server of its own. Failures end up in each trial's `error`.

    The next variant is taken only after `finished` has seen the last one, so a generator can choose it from the
    results so far. A server keeps running while the next variant needs the same one. `after_load` is called for a
    complete trial while its server is still up, and before its report is saved.
    """
    with CurrentServer(reporter) as current:
        for variant in variants:
            trial = results.trial_of(variant)
            try:
                if not trial.report.complete:
                    _attempt(trial, current, ready, reporter, after_load)
                elif variant.settings:
                    reporter.say(f"Already done: {variant.label}")
            finally:
                if trial.has_result:
                    finished(trial)
            if isinstance(trial.error, LaunchError):
                current.discard_dead()


def _attempt(
    trial: Trial, current: CurrentServer, ready: ReadyServer | None, reporter: Reporter, after_load: AfterLoad | None
) -> None:
    """Get the trial's server and measure it. The report is judged and saved however that ends, even on an interrupt."""
    try:
        server = ready or current.switch_to(with_needs(trial.variant))
    except TxiError as error:
        trial.fail(error)
        return
    with trial.attempt(server.log):
        measure(trial, server, reporter)
        if after_load and trial.report.complete:
            trial.report.complete = False  # If this is interrupted, a resume must come back to it.
            after_load(trial, server)
            trial.report.complete = True


def _announce(groups: list[ServerGroup], results: ResultsFolder, reporter: Reporter) -> None:
    summary = f"{counted(len(results.trials), 'variant')} on {counted(len(groups), 'server')}"
    reporter.say(f"{summary}, into {results.root}" if results.kept else summary)
    for group in groups:
        if group.error:
            reporter.say(f"Cannot run {group.variants[0].label}: {group.error}")
