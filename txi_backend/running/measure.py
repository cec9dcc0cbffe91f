"""Measures one trial on a ready server: opens the workload, warms up, and runs the stages of load in turn.

Each stage writes one record per request. Its figures are computed from those records, and saved as it ends.
"""

from collections.abc import Iterator

from txi_backend.config.given import check_for_task
from txi_backend.config.run import RunConfig
from txi_backend.core.concurrency import deferred
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import TxiError
from txi_backend.measuring.checks.prefix_cache import repeated_seed
from txi_backend.measuring.checks.structured_replies import missing_parser
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.load.stages import method, stage_loads
from txi_backend.measuring.sampling import sampling
from txi_backend.measuring.search import Step, next_step
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.results import ClientFacts, Report, Stage
from txi_backend.measuring.summary import summarize
from txi_backend.measuring.wording import load_phrase
from txi_backend.measuring.workloads.workload import offers_tools, open_workload
from txi_backend.running.instruments import find_death, open_driver, open_probes, watching
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.trial import Trial


def measure(trial: Trial, server: ReadyServer, reporter: Reporter) -> None:
    """Run the trial's remaining stages. If the server dies or a signal comes, what was measured is saved first."""
    target = server.target
    trial.set_server(server)
    run = trial.variant.run_for(target.job)
    unused = check_for_task(run, target.job)
    for notice in unused:
        reporter.warn(notice)
    tokenizer = server.instance.lease.tokenizer if server.instance else None
    if (seed := trial.saved_seed) is not None:
        run = run.model_copy(update={"workload": run.workload.model_copy(update={"seed": seed})})
    workload = open_workload(run.workload, target, tokenizer, reporter)
    # From here on the config holds every automatic choice, so that the saved copy repeats this very run.
    seeded = run.workload.model_copy(update={"seed": workload.seed})
    run = run.model_copy(update={"server": server.config, "workload": seeded})

    # The server's cache holds the conversations of earlier variants, so this one goes on with new ones.
    skipped = max(trial.prompts_used, server.held["conversations"] if run.workload.turns else 0)
    with watching(server) as alive, open_driver(server, workload, run, reporter, alive, skipped) as driver:
        trial.begin(run, [*unused, *server.warnings, *server.route_warnings, *workload.warnings, *driver.warnings])
        # A resumed run goes on with prompts that it has not sent.
        seed_warning = None if trial.report.stages else repeated_seed(target, workload.seed)
        gave_up = _run_stages(trial, run, server, driver)
        if run.workload.turns:
            server.held["conversations"] = trial.prompts_used
        if seed_warning and _may_hide_cache_hits(trial.report):
            trial.warn(seed_warning)
        trial.warn(*workload.warnings, *driver.warnings)
        if (no_calls := missing_parser(trial.report.stages, target.engine)) and offers_tools(run.workload):
            trial.warn(*no_calls)
    if gave_up:
        trial.warn(gave_up)
    else:
        trial.complete(run)


def _run_stages(trial: Trial, run: RunConfig, server: ReadyServer, driver: Driver) -> Notice | None:
    """Run stages until none is left. Returns a warning if the run was given up because the server stopped answering."""
    warm = False
    for step in trial.steer(run, driver) if trial.steer else _remaining_steps(trial.report, run):
        if not warm:
            with deferred(driver.stop):
                driver.warm_up(judged=bool(run.slo))
            server.check_alive("during the warm-up")
            warm = True
        stage = _run_stage(trial, run, server, driver, step)
        causes = {notice.code: notice.message for notice in stage.warnings}
        if not (cause := causes.get("server_stopped") or (not stage.requests.unmeasured and causes.get("no_results"))):
            continue
        with deferred(driver.stop):  # A search overloads the server on purpose, and goes on if it recovers.
            recovered = (run.load.search or set(stage.errors) == {"overloaded"}) and not driver.try_requests(1)
        more_to_do = run.load.search or next(_remaining_steps(trial.report, run), None)
        if not recovered and (more_to_do or "server_stopped" in causes):
            trial.give_up_last_stage()
            return Notice("run_stopped", f"txi gave the run up at {load_phrase(stage.load)}. {cause}")
    return None


def _remaining_steps(report: Report, run: RunConfig) -> Iterator[Step]:
    """The stages that are still to run. A search chooses each one when the one before has ended."""
    if run.load.search:
        return iter(lambda: next_step(report, run), None)
    return map(Step, (stage_loads(run.load, bool(run.workload.turns)) * run.load.repeats)[len(report.stages) :])


def _run_stage(trial: Trial, run: RunConfig, server: ReadyServer, driver: Driver, step: Step) -> Stage:
    """Send one stage's load while sampling the server, then compute its figures and save them."""
    index, records = len(trial.report.stages), trial.folder / files.RECORDS
    outputs = trial.folder / files.OUTPUTS if run.workload.save_outputs else None
    client, failure = ClientFacts(method=method(run.load)), None
    with deferred(driver.stop) as signals:
        driver.wait_for_quota()
        with open_probes(server) as probes, sampling(probes, index, zero_s=lambda: driver.started_s) as samples:
            try:
                client = driver.run(index, step.load, records, outputs, run.objectives, step.needed, step.held_s)
            except TxiError as error:  # Such as a load worker that died. What it had recorded is kept.
                if not next(files.read_records(records, index), None):
                    raise
                failure = error
        caching = server.facts.prefix_caching
        stage = summarize(step.load, files.read_records(records, index), client, run, caching, samples)
        failure = find_death(server, stage) or failure
        trial.add_stage(run, stage, samples, cut_short=bool(signals or failure))
    if failure:
        raise failure
    return stage


def _may_hide_cache_hits(report: Report) -> bool:
    """Whether the prefix cache may be on while the server's replies do not count its hits."""
    uncounted = any(stage.tokens.output and stage.tokens.cached is None for stage in report.stages)
    return uncounted and report.server.prefix_caching is not False
