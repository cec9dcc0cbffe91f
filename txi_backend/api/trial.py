"""One run against a ready server: its stages, and its folder kept current as each one ends."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from txi_backend.api.connection import Connection
from txi_backend.api.signals import deferred
from txi_backend.config.run import RunConfig
from txi_backend.config.saving import config_yaml, stored
from txi_backend.config.server import ServerConfig
from txi_backend.config.values import Notice, Reporter
from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.measuring import metrics, sampling
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.records import StageLoad
from txi_backend.measuring.reports import folder as files
from txi_backend.measuring.results import Report, Stage
from txi_backend.measuring.search import search
from txi_backend.measuring.workloads.workload import Workload, open_workload

CUT_SHORT = Notice("cut_short", "The stage ended early, so its figures cover only the requests that had finished.")


@dataclass
class Trial:
    run: RunConfig
    folder: Path
    report: Report
    """Holds the finished stages of an earlier attempt, when the run is resumed."""
    error: TxiError | None = None
    notices: tuple[Notice, ...] = ()
    """Warnings about the config itself."""


def measure(trial: Trial, connection: Connection, reporter: Reporter) -> None:
    """If the server dies or a signal comes, what was measured is saved before that is raised."""
    run, report, target = trial.run, trial.report, connection.target
    report.server, report.startup_s = connection.facts, connection.startup
    tokenizer = connection.server.lease.tokenizer if connection.server else None
    if run.workload.any_task and target.job != "generate":
        plain = run.workload.model_copy(update={"output_tokens": None, "temperature": 0.0})
        run = run.model_copy(update={"workload": plain})
    workload = open_workload(run.workload, target, tokenizer, reporter)
    run = run.model_copy(
        update={"server": connection.config, "workload": run.workload.model_copy(update={"seed": workload.seed})}
    )
    with (
        _watched(connection) as died,
        _driver(connection, workload, run, reporter, lambda: not died.is_set()) as driver,
    ):
        way = getattr(connection.server, "notices", ())
        report.warnings = [*trial.notices, *connection.warnings, *way, *workload.warnings, *driver.warnings]
        report.config = stored(run, defaults=True)
        files.write_atomically(trial.folder / files.CONFIG, config_yaml(run))
        files.save_report(trial.folder, report)
        finished, warm = iter(list(report.stages)), False

        def stage(load: StageLoad, repeat: int = 0) -> Stage:
            nonlocal warm
            if earlier := next(finished, None):  # The stages, a search's too, come in the same order each time.
                return earlier
            if not warm:
                with deferred(driver.stop):
                    driver.warm_up()
                connection.check_alive("during the warm-up")
                warm = True
            return _run_stage(trial, run, connection, driver, load, repeat)

        loads = stage_loads(run.load)
        if run.load.search:
            start = loads[0] if run.load.concurrency or run.load.rate else None
            report.capacity = search(run.load.search_by, start, stage, report.warnings.append)
        else:
            for repeat in range(run.load.repeats):
                for load in loads:
                    stage(load, repeat)
        report.warnings += [
            notice for notice in (*workload.warnings, *driver.warnings) if notice not in report.warnings
        ]
    report.complete = True


@contextmanager
def _driver(
    connection: Connection, workload: Workload, run: RunConfig, reporter: Reporter, alive: Callable[[], bool]
) -> Iterator[Driver]:
    """On a cluster the load runs in pods, since a port-forward would distort its timing."""
    server, target = connection.server, connection.target
    if not (server and server.runtime == "kubernetes"):
        if run.load.pods > 1:
            raise InputError("--pods needs a server on Kubernetes; on one machine, use --workers")
        yield Driver(target, workload, run.workload, run.load, reporter, alive)
        return
    from txi_backend.measuring.load.pods import PodDriver
    from txi_backend.serving.runtimes.kubernetes import workload as cluster

    assert isinstance(server, cluster.Workload)
    with server.load_pods(run.load.pods, run.load.workers, reporter) as (url, lines):
        inside, tokenizer = replace(target, url=url), server.lease.tokenizer
        yield PodDriver(lines, tokenizer, inside, workload, run.workload, run.load, reporter, alive)


def _run_stage(
    trial: Trial, run: RunConfig, connection: Connection, driver: Driver, load: StageLoad, repeat: int
) -> Stage:
    index, records = len(trial.report.stages), trial.folder / files.RECORDS
    outputs = trial.folder / files.OUTPUTS if run.workload.save_outputs else None
    with deferred(driver.stop) as signals:
        with _probes(connection) as probes, sampling.sampling(probes, index) as samples:
            client = driver.run(index, load, records, outputs)
        stage = metrics.summarize(load, metrics.read_records(records, index), client, run)
        stage.repeat = repeat
        stage.resources = sampling.resources(samples, stage, run.load.price_per_hour)
        stage.warnings += [
            n for n in sampling.sample_warnings(samples) if n.code not in {w.code for w in stage.warnings}
        ]
        death = _death(connection, stage)
        if signals or death:
            stage.valid = False
            stage.warnings.append(CUT_SHORT)
        files.append_samples(trial.folder, samples)
        trial.report.stages.append(stage)
        trial.report.valid = not (signals or death) and trial.report.valid
        files.save_report(trial.folder, trial.report)
    if death:
        raise death
    return stage


def _death(connection: Connection, stage: Stage) -> LaunchError | None:
    # Connections break a moment before the runtime sees the exit, and a stage of failures can be over by then.
    deadline = time.monotonic() + (1 if stage.requests.failed and connection.server else 0)
    try:
        connection.check_alive("during the benchmark")
        while time.monotonic() < deadline:
            time.sleep(0.1)
            connection.check_alive("during the benchmark")
    except LaunchError as error:
        return error
    return None


@contextmanager
def _probes(connection: Connection) -> Iterator[sampling.Probes]:
    with ExitStack() as stack:
        engine = sampling.engine_probe(connection.target, dict(connection.target.headers))
        probes: dict[str, Callable[[], object]] = {"engine": engine, "host": sampling.host_probe()}
        if connection.server:
            probes["server"] = stack.enter_context(connection.server.usage())
            if connection.server.runtime == "kubernetes":  # This machine runs neither the server nor the load.
                del probes["host"]
        if connection.gpus:
            from txi_backend.serving.devices.readings import gpu_reader

            root = connection.config.host_root if isinstance(connection.config, ServerConfig) else Path("/")
            probes["gpus"] = stack.enter_context(gpu_reader(connection.gpus, root))
        yield probes


@contextmanager
def _watched(connection: Connection) -> Iterator[threading.Event]:
    """Asks the runtime from a thread, so that the load's own loop never waits for a daemon."""
    died, over = threading.Event(), threading.Event()

    def watch() -> None:
        while connection.server and not over.wait(0.4):
            with suppress(LaunchError):
                if connection.server.exit():
                    died.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield died
    finally:
        over.set()
