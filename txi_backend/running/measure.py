"""Sends a trial's load to a real server.

Each stage writes one record per request. Its figures are computed from those records, and saved as it ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from txi_backend.config.given import check_for_task
from txi_backend.config.run import RunConfig
from txi_backend.core.concurrency import deferred
from txi_backend.core.deadline import Deadline, stoppable
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring import summary
from txi_backend.measuring.checks.prefix_cache import repeated_seed
from txi_backend.measuring.checks.structured_replies import missing_parser
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.load.stages import method
from txi_backend.measuring.sampling import sampling
from txi_backend.measuring.steps import Step
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.results import ClientFacts, Report, Stage
from txi_backend.measuring.workloads.workload import offers_tools, open_workload
from txi_backend.running.instruments import open_driver, open_probes
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.trial import Trial, mark_cut_short


@contextmanager
def open_load(server: ReadyServer, trial: Trial, deadline: Deadline, reporter: Reporter) -> Iterator["LiveLoad"]:
    """Open the workload and the driver. The block's end adds the warnings that only the stages could show."""
    assert trial.folder
    target, watched = server.target, deadline.watching(reporter)
    run = trial.variant.run_for(target.job)
    unused = check_for_task(run, target.job)
    for notice in unused:
        reporter.warn(notice)
    tokenizer = server.instance.lease.tokenizer if server.instance else None
    if (seed := trial.saved_seed) is not None:
        run = run.model_copy(update={"workload": run.workload.model_copy(update={"seed": seed})})
    opening = partial(open_workload, run.workload, target, tokenizer, watched, replayed=bool(run.load.replay))
    workload = stoppable(opening, watched)
    # From here on the config holds every automatic choice, so that the saved copy repeats this very run.
    seeded = run.workload.model_copy(update={"seed": workload.seed})
    run = run.model_copy(update={"server": server.config, "workload": seeded})

    # The server's cache holds the conversations of earlier variants, so this one goes on with new ones.
    skipped = max(trial.prompts_used, server.held["conversations"] if run.workload.turns else 0)
    with open_driver(server, workload, run, deadline, reporter, skipped) as driver:
        trial.begin(run, [*unused, *server.warnings, *server.route_warnings, *workload.warnings, *driver.warnings])
        summary.pool_repeats(trial.report, run, trial.folder / files.RECORDS, trial.report.by_load())
        # A resumed run goes on with prompts that it has not sent.
        seed_warning = None if trial.report.stages else repeated_seed(target, workload.seed)
        yield LiveLoad(run, trial.report, trial.folder, server, driver, deadline)
        if run.workload.turns:
            server.held["conversations"] = trial.prompts_used
        if seed_warning and _may_hide_cache_hits(trial.report):
            trial.warn(seed_warning)
        trial.warn(*workload.warnings, *driver.warnings)
        if (no_calls := missing_parser(trial.report.stages, target.engine)) and offers_tools(run.workload):
            trial.warn(*no_calls)


@dataclass
class LiveLoad:
    """The real `Load`. A signal stops its requests at once, and takes effect when what they showed is saved."""

    run: RunConfig
    report: Report
    folder: Path
    server: ReadyServer
    driver: Driver
    deadline: Deadline

    def warm_up(self) -> None:
        self.server.check_alive("before the benchmark")  # An endpoint may have lost a replica long ago.
        self._check_replicas("before the benchmark")
        with deferred(self.driver.stop):
            self.driver.warm_up(judged=bool(self.run.slo))
        self.server.check_alive("during the warm-up")
        self.deadline.check()

    def try_requests(self, count: int, *, at_once: bool = False) -> str | None:
        with deferred(self.driver.stop):
            error = self.driver.try_requests(count, at_once=at_once)
        self.deadline.check()
        return error

    def measure(self, step: Step) -> Stage:
        """Send one stage's load while sampling the server, then compute its figures and save them."""
        run, server, driver = self.run, self.server, self.driver
        index, records = len(self.report.stages), self.folder / files.RECORDS
        outputs = self.folder / files.OUTPUTS if run.workload.save_outputs else None
        client, failure = ClientFacts(method=method(run.load)), None
        self.deadline.check()
        with deferred(driver.stop) as signals:
            driver.wait_for_quota()
            with open_probes(server) as probes, sampling(probes, index, zero_s=lambda: driver.started_s) as samples:
                try:
                    client = driver.run(
                        index, step.load, records, outputs, run.objectives, step.needed, step.held_s, brief=step.brief
                    )
                except TxiError as error:  # Such as a load worker that died. What it had recorded is kept.
                    if not next(files.read_records(records, index), None):
                        raise
                    failure = error
                too_late = self.deadline.passed
            caching = server.facts.prefix_caching
            stage = summary.summarize(step.load, files.read_records(records, index), client, run, caching, samples)
            try:
                server.check_alive("during the benchmark", grace_s=1 if stage.requests.failed else 0)
            except LaunchError as error:
                failure = error
            if signals or failure or too_late:
                mark_cut_short(stage)
            summary.add_stage(self.report, run, self.folder, stage, samples)
        if failure:
            raise failure
        if too_late:
            self.deadline.check()
        try:
            self._check_replicas("during the benchmark")
        except LaunchError:
            mark_cut_short(stage)
            raise
        return stage

    def _check_replicas(self, when: str) -> None:
        if self.server.replicas:
            check = partial(self.server.check_replicas, when, self.run.load.request_timeout)
            stoppable(check, self.deadline.watching(Reporter()))


def _may_hide_cache_hits(report: Report) -> bool:
    """Whether the prefix cache may be on while the server's replies do not count its hits."""
    uncounted = any(stage.tokens.output and stage.tokens.cached is None for stage in report.stages)
    return uncounted and report.server.prefix_caching is not False
