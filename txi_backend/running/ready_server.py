"""A server that is ready for requests, whether txi launched it, found it by name, or was given its URL."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from txi_backend.answers.checker import Subject
from txi_backend.client.calls import first_request
from txi_backend.client.detect import detect, wait_for
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.concurrency import map_in_threads
from txi_backend.core.deadline import stoppable
from txi_backend.core.secrets import mask, remember
from txi_backend.core.types import TASK_KINDS, Demand, Notice, Reporter, Target
from txi_backend.errors import InputError, LaunchError, RequestError, TxiError
from txi_backend.measuring.store.results import ServerFacts, Startup
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.devices.selection import gpu_json
from txi_backend.serving.facts import Gpu, ModelInfo
from txi_backend.serving.instance import Instance, Member, log_lines
from txi_backend.serving.lease import Lifetime
from txi_backend.serving.lifecycle import launched
from txi_backend.serving.listing import find_endpoint, state_of
from txi_backend.serving.models.sources import pinned_draft
from txi_backend.serving.readiness import died, failure, wait_until_healthy
from txi_backend.serving.runtimes import traits_of
from txi_backend.serving.state import read_key

_CACHE_SWITCH = re.compile(r"prefix.caching|radix.cache|cache.prompt", re.IGNORECASE)
"""The engines' own names for prefix caching, with which a user can overrule txi."""
_RECOVERY_S = 15
"""For how long a replica may refuse requests while it works off an overload."""


@dataclass(frozen=True)
class ReadyServer:
    """A server that answers requests, with all that txi knows about it."""

    config: ServerConfig | AttachConfig
    """The config with txi's automatic choices filled in."""
    target: Target
    facts: ServerFacts
    startup: Startup = field(default_factory=Startup)
    warnings: list[Notice] = field(default_factory=list)
    instance: Instance | None = None
    """The container, process or workload. None for a server that txi did not start."""
    gpus: tuple[Gpu, ...] = ()
    """In the order of its replicas."""
    replicas: tuple[Member, ...] = ()
    """Empty for a single server."""
    keep: Callable[[], None] = lambda: None
    """Lets a launched server outlive the `connected` block."""
    runs_load: bool = False
    """Whether a benchmark's load is sent from beside the server, and not from this machine."""
    held: Counter[str] = field(default_factory=Counter)
    """What the variants that share it have used up so far."""

    @property
    def route_warnings(self) -> tuple[Notice, ...]:
        return self.instance.route_warnings if self.instance else ()

    def log(self) -> Iterator[str]:
        if self.instance:
            yield from log_lines(self.instance)

    @property
    def has_random_weights(self) -> bool:
        return bool(self.instance and self.instance.lease.random_weights)

    @property
    def subject(self) -> Subject:
        return Subject(self.target, self.check_alive, self.has_random_weights)

    def check_alive(self, when: str, grace_s: float = 0) -> None:
        """Raise `LaunchError` with a diagnosis if any part of a server of txi's has died, or dies within `grace_s`."""
        if self.instance:
            _check_alive(self.instance, when, grace_s)

    def check_replicas(self, when: str, timeout_s: float) -> None:
        """Raise `LaunchError` unless each replica answers a request. A router hides one that hangs or is unhealthy."""
        retry_until = time.monotonic() + min(timeout_s, _RECOVERY_S)

        def ask(replica: Member) -> None:
            while True:
                try:
                    return first_request(replace(self.target, url=replica.url), timeout_s)
                except RequestError as error:
                    self.check_alive(when, grace_s=1)
                    if time.monotonic() >= retry_until:
                        problem = f"{replica.name} stopped answering {when}: {error}\n  See the server's log."
                        raise LaunchError(mask(problem)) from None

        map_in_threads(ask, self.replicas, len(self.replicas))

    def has_died(self) -> bool:
        """It is false while the runtime cannot be asked."""
        with suppress(LaunchError):
            return bool(self.instance and self.instance.dead_part())
        return False


def _check_alive(server: Instance, when: str, grace_s: float) -> None:
    """Connections break a moment before the runtime sees the exit, so after failed requests it takes some grace."""
    until = time.monotonic() + grace_s
    while not (dead := server.dead_part()):
        if time.monotonic() >= until:
            return
        time.sleep(0.1)
    raise died(*dead, when) from None


@contextmanager
def connected(
    config: ServerConfig | AttachConfig,
    reporter: Reporter,
    *,
    headers: Mapping[str, str] | None = None,
    demand: Demand | None = None,
    model: ModelInfo | None = None,
    lifetime: Lifetime | None = None,
) -> Iterator[ReadyServer]:
    """Launch the server or attach to it, for the length of the block. Only a launched server is removed at the end."""
    if isinstance(config, AttachConfig):
        yield _by_name(config.name, config, reporter) if config.name else _by_url(config, headers or {}, reporter)
        return
    with launched(config, reporter, demand=demand, model=model, lifetime=lifetime) as running:
        launch, server, began = running.launch, running.server, time.monotonic()
        choices = {"engine": launch.engine, "runtime": launch.runtime, "image": launch.image, "task": launch.model.task}
        named = {"served_name": launch.sized.get("served_name", config.served_name)}
        named |= pinned_draft(config, launch.model)
        resolved = config.model_copy(update=choices | named | {"revision": launch.model.revision or config.revision})
        try:
            ready = stoppable(partial(_own_server, resolved, server, launch.api_key, launch.gpus), reporter)
            targets = [ready.target, *(replace(ready.target, url=each.url) for each in ready.replicas)]
            ask = partial(first_request, timeout_s=config.first_request_timeout)
            stoppable(partial(map_in_threads, ask, targets, len(targets)), reporter)
        except TxiError as error:
            _check_alive(server, "on its first request", grace_s=0.3)
            advice = "If it was only slow, raise server.first_request_timeout."
            raise failure(
                server, mask(f"{launch.engine} is healthy, but a first request failed: {error}\n  {advice}")
            ) from None
        startup = Startup(**running.seconds, first_request=time.monotonic() - began)
        ready.facts.gpus, ready.facts.raised_limits = launch.gpu_count, {**launch.sized}
        # Some servers state no limit, and llama.cpp states a longer one than its encoders take.
        stated = ready.facts.context_tokens
        limits = (stated, launch.context_tokens if not stated or launch.model.job != "generate" else None)
        ready.facts.context_tokens = min(filter(None, limits), default=None)
        ready.facts.on_this_host = not launch.transfers and not traits_of(launch.runtime).scheduled
        if ready.facts.prefix_caching is None:
            ready.facts.prefix_caching = _launched_with_cache(config, demand, running.warnings)
        yield replace(ready, startup=startup, warnings=running.warnings, keep=running.keep)


@contextmanager
def keeping_log(out: Path | None) -> Iterator[Callable[[ReadyServer], None]]:
    """Save the server's log in `out`, if given: when the yielded function is called, or else on a crash."""
    if out:
        out.mkdir(parents=True, exist_ok=True)
    saved = False

    def save(lines: Iterable[str]) -> None:
        nonlocal saved
        if out and not saved:
            with (out / "server.log").open("a", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)
        saved = True

    try:
        yield lambda server: save(server.log())
    except LaunchError as error:
        save(error.log.splitlines())
        raise


def _launched_with_cache(config: ServerConfig, demand: Demand | None, warnings: list[Notice]) -> bool | None:
    """Whether the launch turned the prefix cache on. None if that was left to the engine or to the user's flags."""
    overruled = any(notice.code == "prefix_caching_on" for notice in warnings)
    if overruled or _CACHE_SWITCH.search(f"{config.engine_args} {config.environment}"):
        return None
    if config.prefix_caching is None and demand and not demand.shared_prefixes:
        return False
    return config.prefix_caching


def _facts(target: Target, **known: Any) -> ServerFacts:
    """What a report says about the server. What txi knows from a launch overrides what the server says."""
    said = {name: getattr(target, name) for name in ("engine", "version", "model", "job", "url")}
    said["context_tokens"] = target.max_total_tokens or target.max_input_tokens
    return ServerFacts(**said | known, prefix_caching=False if target.engine in ("builtin", "tei") else None)


def _by_url(config: AttachConfig, headers: Mapping[str, str], reporter: Reporter) -> ReadyServer:
    key = config.api_key or os.environ.get("TXI_API_KEY", "").strip() or None
    remember(key)
    job = TASK_KINDS[config.task] if config.task else None
    timeout_s = config.connection_timeout
    ask = partial(detect, str(config.url), api_key=key, headers=headers, model=config.model, job=job, say=reporter.say)
    target = wait_for(partial(ask, starting=bool(timeout_s)), timeout_s, reporter)
    return ReadyServer(config, target, _facts(target))


def _by_name(name: str, config: AttachConfig, reporter: Reporter) -> ReadyServer:
    server = find_endpoint(name)
    if config.model not in (None, server.lease.model) or (config.task and TASK_KINDS[config.task] != server.lease.job):
        serves = f"{server.lease.model} to {server.lease.job}"
        raise InputError(f"the endpoint {name} serves {serves}; drop the model and --task, or name another endpoint")
    if config.connection_timeout:
        wait_until_healthy(server, config.connection_timeout, reporter)
    if (state := state_of(server)) != "running":
        raise LaunchError(f"the endpoint {name} is not ready: its state is {state}. See `txi logs {name}`.")
    key = config.api_key or read_key(server.lease.token)
    remember(key)
    seen = discover(ServerConfig.model_fields["host_root"].default, {}).gpus if server.lease.gpus else ()
    ready = _own_server(config, server, key, tuple(gpu for gpu in seen if gpu.key in server.lease.gpus))
    return replace(ready, warnings=list(server.lease.warnings))


def _own_server(
    config: ServerConfig | AttachConfig, server: Instance, key: str | None, gpus: tuple[Gpu, ...]
) -> ReadyServer:
    lease = server.lease
    replicas = tuple(server.members()) if lease.replicas > 1 else ()
    order = [key for each in replicas for key in each.gpus]
    gpus = tuple(sorted(gpus, key=lambda gpu: order.index(gpu.key) if gpu.key in order else 0))
    target = detect(str(server.url), api_key=key, job=lease.job, engine=lease.engine, dialect=lease.dialect)
    facts = _facts(
        target,
        engine=target.engine or lease.engine,
        runtime=server.runtime,
        image=lease.image,
        image_digest=server.image_digest,
        model=lease.model,
        revision=lease.revision,
        devices=[gpu_json(gpu) for gpu in gpus],
        gpus=None if traits_of(server.runtime).scheduled else len(lease.gpus),
        replicas=lease.replicas,
        job=lease.job,
        tokens_per_s_bound=lease.tokens_per_s_bound,
    )
    return ReadyServer(
        config,
        target,
        facts,
        instance=server,
        gpus=gpus,
        replicas=replicas,
        runs_load=traits_of(server.runtime).runs_load,
    )
