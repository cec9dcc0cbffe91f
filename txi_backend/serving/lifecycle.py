"""The life of one server: plan it, fetch its image and model, start it, wait until it is healthy, and remove it."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from txi_backend.config.server import ServerConfig
from txi_backend.core.deadline import stoppable
from txi_backend.core.display import show_bytes
from txi_backend.core.secrets import remember
from txi_backend.core.types import Demand, Notice, Reporter
from txi_backend.errors import InputError
from txi_backend.serving.cleanup import watchdog
from txi_backend.serving.cleanup.sweep import remove, sweep
from txi_backend.serving.diagnosis import check_log
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.holding import endpoint_work
from txi_backend.serving.instance import Instance, recent_log
from txi_backend.serving.launch import Launch, make_workspace
from txi_backend.serving.lease import Lease, Lifetime, claim, new_lease
from txi_backend.serving.models.sources import fetch_model, fetch_step, inspect_model
from txi_backend.serving.plan import plan
from txi_backend.serving.plan.network import with_api_key
from txi_backend.serving.readiness import wait_until_healthy
from txi_backend.serving.runtimes import observe, traits_for, traits_of
from txi_backend.serving.runtimes.base import Runtime
from txi_backend.serving.runtimes.fleet import start_fleet
from txi_backend.serving.state import key_file, save_secrets, write_private


@dataclass(frozen=True)
class Running:
    launch: Launch
    server: Instance
    seconds: dict[str, float]
    """How long each step took: `pull`, `download`, `start` and `ready`."""
    warnings: list[Notice]
    keep: Callable[[], None]
    """Lets the server outlive the `launched` block, until its lifetime ends."""


@contextmanager
def launched(
    config: ServerConfig,
    reporter: Reporter,
    *,
    demand: Demand | None = None,
    model: ModelInfo | None = None,
    lifetime: Lifetime | None = None,
) -> Iterator[Running]:
    """Launch a server, yield it once it is healthy, and remove it when the block ends for any reason."""
    seconds: dict[str, float] = defaultdict(float)

    # 1. Look at the host and the model, and remove any servers that earlier runs abandoned.
    planner = _Planner(config, model, demand)
    if sweep(planner.runtimes.values(), reporter) and planner.host.inventory.gpus:
        planner = _Planner(config, planner.model, demand)  # Look again, since their GPUs are free now.
    if planner.model.source == "merge":  # The plan needs the files of a merged model, so merge it first.
        planner.plan()  # Refuse a launch that cannot work before the slow merge.
        with _timed(seconds, fetch_step(planner.model)):
            planner.model = stoppable(partial(fetch_model, config, planner.model, reporter), reporter)

    with ExitStack() as stack:
        with ExitStack() as until_started:
            # 2. Plan, and reserve the chosen GPUs until the server exists.
            launch, claims = planner.plan_and_claim(until_started)
            _check_lifetime(launch, lifetime)
            _announce(launch, reporter)
            # 3. Fetch the image and the model, and start the server under a watchdog.
            runtime = _fetch(config, launch, planner.runtimes, reporter, seconds)
            what = f"{launch.replicas} replicas of {launch.engine}" if launch.replicas > 1 else launch.engine
            reporter.say(f"Starting {what} ({launch.image or 'as a process'}) with {launch.model.name}")
            if traits_for(config).submits:  # The job takes these same steps on its node.
                again = partial(launched, planner.config, demand=demand, model=planner.model)
                launch = replace(launch, work=endpoint_work(again, lifetime))
            with _timed(seconds, "start"):
                server, keep = stack.enter_context(started(runtime, launch, new_lease(launch, lifetime), claims))
        # 4. Wait until it answers, and check in its log that it runs as planned.
        for step, spent in server.bring_up(launch, config.connection_timeout, reporter).items():
            seconds[step] += spent
        with _timed(seconds, "ready"):
            wait_until_healthy(server, config.connection_timeout, reporter, every_replica=True)
        from_log = check_log(launch, recent_log(server))
        for notice in from_log:
            reporter.warn(notice)
        yield Running(launch, server, dict(seconds), [*launch.warnings, *from_log], keep)


def planned(config: ServerConfig, demand: Demand | None = None, model: ModelInfo | None = None) -> Launch:
    """The launch that `launched` would perform now. This starts nothing and downloads no weights."""
    return _Planner(config, model, demand).plan()


def model_to_download(launch: Launch) -> str | None:
    """What this launch would download, in words."""
    lacking = (_to_download(each, not launch.transfers) for each in (launch.model, launch.model.draft_model) if each)
    return " and ".join(filter(None, lacking)) or None


def _to_download(model: ModelInfo, here: bool) -> str | None:
    if model.source != "hub":
        return None
    folder = model.path.parents[model.files[0].count("/")] if model.weights == "gguf" else model.path
    lacking = [size for file, size in model.sizes.items() if not (here and (folder / file).exists())]
    size = show_bytes(sum(lacking)) + ("" if here else ", unless it is cached")
    return f"the model {model.name} ({size})" if lacking else None


def image_to_pull(config: ServerConfig, launch: Launch) -> str | None:
    """What this launch would pull, in words."""
    runtime = observe(config)[1].get(launch.runtime) if launch.image else None
    if not (runtime and launch.image) or (present := runtime.has_image(launch.image)):
        return None
    return f"the image {launch.image}{' (unless it is cached)' * (present is None)}"


def preflight(config: ServerConfig, lifetime: Lifetime, replacing: Instance, reporter: Reporter) -> None:
    """Plan and fetch as if `replacing` were gone, so that a failure in those steps leaves it running."""
    planner = _Planner(config)
    launch = planner.plan(freed=replacing.lease.gpus)
    _check_lifetime(launch, lifetime)
    _fetch(config, launch, planner.runtimes, reporter, defaultdict(float))


def prefetch(config: ServerConfig, reporter: Reporter, demand: Demand | None, model: ModelInfo | None) -> Launch:
    """Plan, and fetch the image and the model, for a job that will launch this server offline."""
    planner = _Planner(config, model, demand)
    launch = planner.plan()
    _fetch(config, launch, planner.runtimes, reporter, defaultdict(float))
    return planned(config, demand) if launch.model.source == "merge" else launch


class _Planner:
    """Looks at the host and the model once, and plans from those facts as often as needed."""

    def __init__(self, config: ServerConfig, model: ModelInfo | None = None, demand: Demand | None = None) -> None:
        self.config, self.demand = with_api_key(config, for_benchmark=bool(demand)), demand
        self.host, self.runtimes = observe(config)
        self.model = model or inspect_model(config, self.host.cache)

    def plan(self, taken: frozenset[str] = frozenset(), freed: Collection[str] = ()) -> Launch:
        """Plan the launch, treating the GPUs with keys in `taken` as busy and those in `freed` as idle."""
        inventory = self.host.inventory
        gpus = tuple(replace(gpu, used_bytes=0, holders=()) if gpu.key in freed else gpu for gpu in inventory.gpus)
        claimed = taken.union(self._gpus_in_use() if gpus else ()).difference(freed)
        host = replace(self.host, inventory=replace(inventory, gpus=gpus), claimed=claimed)
        return plan(self.config, host, self.model, self.demand)

    def plan_and_claim(self, stack: ExitStack) -> tuple[Launch, list[int]]:
        """Plan until no other launch has picked the same idle GPUs. Return the launch and the claims' descriptors."""
        held: dict[str, socket.socket] = {}
        taken: frozenset[str] = frozenset()
        while True:
            launch = self.plan(taken)
            chosen = {gpu.key for gpu in launch.gpus}
            wanted = chosen - taken  # The user may name a GPU that is taken.
            held |= {key: won for key in sorted(wanted - held.keys()) if (won := claim(f"gpu {key}", stack))}
            # Check for servers after claiming: a launch that has just released its claim has a server by now.
            if not (lost := wanted and (wanted - held.keys()) | (wanted & self._gpus_in_use())):
                break
            taken |= lost
        for key in held.keys() - chosen:
            held.pop(key).close()
        return launch, [won.fileno() for won in held.values()]

    def _gpus_in_use(self) -> frozenset[str]:
        servers = [server for runtime in self.runtimes.values() for server in runtime.instances() if server.lease.gpus]
        return frozenset(key for server in servers if server.exit() is None for key in server.lease.gpus)


def _check_lifetime(launch: Launch, lifetime: Lifetime | None) -> None:
    if not (lifetime and lifetime.idle_timeout_s):
        return
    if launch.replicas > 1 and not launch.front:
        raise InputError("--idle-timeout cannot watch several replicas through one Service; use --ttl")
    if not (engine := ENGINES[launch.engine]).counts_requests:
        raise InputError(f"--idle-timeout needs request counters at /metrics, and {engine.title} has none; use --ttl")


def _announce(launch: Launch, reporter: Reporter) -> None:
    remember(launch.api_key, *launch.secret_env.values())
    for line in launch.notes:
        reporter.say(line)
    for notice in launch.warnings:
        reporter.warn(notice)


def _fetch(
    config: ServerConfig, launch: Launch, runtimes: Mapping[str, Runtime], reporter: Reporter, seconds: dict[str, float]
) -> Runtime:
    """Fetch the image, then the model, and return the runtime. The checks that fail soonest come first."""
    if not (runtime := runtimes.get(launch.runtime)):
        raise traits_of(launch.runtime).load().unavailable()
    with _timed(seconds, "pull"):
        for part in filter(None, (launch.front, launch)):
            stoppable(partial(runtime.prepare, part, reporter), reporter)
    with _timed(seconds, fetch_step(launch.model)):
        stoppable(partial(fetch_model, config, launch.model, reporter, off_host=bool(launch.transfers)), reporter)
    make_workspace(launch)
    return runtime


@contextmanager
def started(
    runtime: Runtime, launch: Launch, lease: Lease, claims: Sequence[int]
) -> Iterator[tuple[Instance, Callable[[], None]]]:
    """Start the server, and yield it with a `keep` function. Unless that is called, the block's end removes it."""
    server, kept = None, False

    def keep(server: Instance) -> None:
        nonlocal kept
        server.detach()
        tell(watchdog.KEEP)
        kept = True

    with watchdog.watching(launch.runtime, runtime.address, lease) as tell:
        try:
            if launch.api_key:
                write_private(key_file(lease.token), launch.api_key.encode())
            save_secrets(lease.token, launch.secret_env)
            start = partial(start_fleet, runtime) if launch.members and not launch.work else runtime.start
            server = start(launch, lease, claims)
            tell(watchdog.STARTED)
            yield server, partial(keep, server)
        finally:
            if not kept and os.getpid() == lease.owner.pid:  # A forked child leaves its parent's server alone.
                for created in [server] if server else runtime.instances(lease.token):
                    remove(created)
                    tell(watchdog.REMOVED)


@contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    seconds[step] += time.monotonic() - began
