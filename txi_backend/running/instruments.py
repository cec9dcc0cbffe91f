"""Connects the load driver, the probes and a check for the server's death to a ready server."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.channel import Channel
from txi_backend.core.concurrency import in_thread
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.sampling import Probes, engine_probe, host_probe
from txi_backend.measuring.store.results import Stage
from txi_backend.measuring.workloads.workload import Workload
from txi_backend.running.ready_server import ReadyServer


@contextmanager
def open_driver(
    server: ReadyServer,
    workload: Workload,
    run: RunConfig,
    reporter: Reporter,
    alive: Callable[[], bool],
    skipped: int,
) -> Iterator[Driver]:
    """The driver of the load. On a cluster the load runs in pods, since a port-forward would distort its timing."""
    with ExitStack() as stack:
        target, channels = server.target, list[Channel]()
        if server.instance and server.runs_load:
            url, channels = stack.enter_context(
                server.instance.load_channels(run.load.pods, run.load.workers or 1, reporter)
            )
            target = replace(target, url=url)
        elif run.load.pods > 1:
            raise InputError("--pods needs a server on Kubernetes; on one machine, use --workers")
        with closing(Driver(target, workload, run.workload, run.load, reporter, alive, skipped, channels)) as driver:
            yield driver


@contextmanager
def open_probes(server: ReadyServer) -> Iterator[Probes]:
    """The readers that are sampled during a stage: the engine's metrics, this host, the server and its GPUs."""
    with ExitStack() as stack:
        probes: dict[str, Callable[[], object]] = {"engine": engine_probe(server.target, dict(server.target.headers))}
        if not server.runs_load:  # Otherwise this machine runs neither the server nor the load.
            probes["host"] = host_probe()
        if server.instance:
            probes["server"] = stack.enter_context(server.instance.usage())
        if server.gpus:
            from txi_backend.serving.devices.readings import gpu_reader

            root = server.config.host_root if isinstance(server.config, ServerConfig) else Path("/")
            probes["gpus"] = stack.enter_context(gpu_reader(server.gpus, root))
        yield probes


@contextmanager
def watching(server: ReadyServer) -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether the server is alive. A thread asks the runtime, so the load never waits."""
    died, over = threading.Event(), threading.Event()

    def watch() -> None:
        while server.instance and not over.wait(0.4):
            with suppress(LaunchError):
                if server.instance.exit():
                    died.set()

    in_thread(watch)
    try:
        yield lambda: not died.is_set()
    finally:
        over.set()


def find_death(server: ReadyServer, stage: Stage) -> LaunchError | None:
    """The diagnosis, if the server died during this stage."""
    # Connections break a moment before the runtime sees the exit, and a stage of failures can be over by then.
    deadline = time.monotonic() + (1 if stage.requests.failed and server.instance else 0)
    try:
        server.check_alive("during the benchmark")
        while time.monotonic() < deadline:
            time.sleep(0.1)
            server.check_alive("during the benchmark")
    except LaunchError as error:
        return error
    return None
