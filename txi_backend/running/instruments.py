"""Connects the load driver, the probes and a check for the server's death to a ready server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.channel import Channel
from txi_backend.core.concurrency import in_thread
from txi_backend.core.deadline import CHECK_S, Deadline
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.sampling import Probes, engine_probe, host_probe, replicas_probe
from txi_backend.measuring.workloads.workload import Workload
from txi_backend.running.ready_server import ReadyServer
from txi_backend.serving.devices.readings import gpu_reader
from txi_backend.serving.router import THREADS

_EXIT_CHECK_S = 0.4


@contextmanager
def open_driver(
    server: ReadyServer, workload: Workload, run: RunConfig, deadline: Deadline, reporter: Reporter, skipped: int
) -> Iterator[Driver]:
    """The driver of the load, which stops at the deadline or when the server dies.

    On a cluster the load runs in pods, since a port-forward would distort its timing.
    """
    with ExitStack() as stack:
        target, channels = server.target, list[Channel]()
        if server.instance and server.runs_load:
            pods = server.instance.load_channels(run.load.pods, run.load.workers or 1, deadline.watching(reporter))
            url, channels = stack.enter_context(pods)
            target = replace(target, url=url)
        elif run.load.pods > 1:
            raise InputError("--pods needs a server on Kubernetes; on one machine, use --workers")
        driver = Driver(target, workload, run.workload, run.load, reporter, skipped=skipped, pods=channels)
        stack.enter_context(closing(driver))
        stack.enter_context(_stopping(driver, lambda: deadline.passed, CHECK_S))
        stack.enter_context(_stopping(driver, server.has_died, _EXIT_CHECK_S))
        yield driver


@contextmanager
def open_probes(server: ReadyServer) -> Iterator[Probes]:
    """The readers that are sampled during a stage: the engine's metrics, this host, the server and its GPUs."""
    with ExitStack() as stack:
        probes: dict[str, Callable[[], object]] = {}
        target, headers = server.target, dict(server.target.headers)
        if server.instance and server.replicas:
            engines = [
                engine_probe(replace(target, url=each.url), headers, count_requests=True) for each in server.replicas
            ]
            processes = [stack.enter_context(each.usage()) for each in server.replicas]
            probes["replicas"] = replicas_probe(engines, processes, server.instance.routed_requests)
            router_usage = stack.enter_context(server.instance.router_usage())
            probes["router"] = lambda: router_usage() | {"threads": THREADS}
        else:
            probes["engine"] = engine_probe(target, headers)
        if not server.runs_load:  # Otherwise this machine runs neither the server nor the load.
            probes["host"] = host_probe()
        if server.instance:
            probes["server"] = stack.enter_context(server.instance.usage())
        if server.gpus:
            root = server.config.host_root if isinstance(server.config, ServerConfig) else Path("/")
            probes["gpus"] = stack.enter_context(gpu_reader(server.gpus, root))
        yield probes


@contextmanager
def _stopping(driver: Driver, is_due: Callable[[], bool], interval_s: float) -> Iterator[None]:
    """Stop the driver when that is due. A thread asks, so that the load never waits for the answer."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(interval_s):
            if is_due():
                return driver.stop()

    in_thread(watch)
    try:
        yield
    finally:
        over.set()
