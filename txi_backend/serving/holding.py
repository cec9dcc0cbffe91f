"""The work of a batch job that holds an endpoint. The job itself ends the endpoint when it has expired or is idle."""

import socket
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from txi_backend.core.concurrency import in_thread
from txi_backend.core.types import Reporter
from txi_backend.serving.instance import Instance
from txi_backend.serving.launch import LONGEST_WORK_S, Work
from txi_backend.serving.lease import Lifetime
from txi_backend.serving.readiness import idleness, member_urls
from txi_backend.serving.runtimes.process import ProcessRuntime

Launcher = Callable[[Reporter], AbstractContextManager[Any]]
"""`lifecycle.launched`, with all that it needs but a reporter."""

_SPARE_S = 120.0


def endpoint_work(launched: Launcher, lifetime: Lifetime | None) -> Work:
    expected_s = (lifetime.ttl_s + _SPARE_S if lifetime.ttl_s else LONGEST_WORK_S) if lifetime else None
    return Work(partial(_hold, launched, lifetime), ("ready",), expected_s, serves=True)


def _hold(
    launched: Launcher, lifetime: Lifetime | None, *, reporter: Reporter, ready: Callable[..., None]
) -> int | None:
    """Launch the server, announce it, and wait. Returns its exit code if it ends by itself."""
    ttl_s, idle_s = (lifetime.ttl_s, lifetime.idle_timeout_s) if lifetime else (None, None)
    deadline = time.monotonic() + (ttl_s or float("inf"))
    in_thread(_copy_log)
    # The owner has said the plan's notes, and gets the warnings with the lease.
    with launched(Reporter(progress=reporter.progress)) as running, ExitStack() as ending:
        server, launch = running.server, running.launch
        if lifetime:
            ending.callback(server.drain)
        everywhere = launch.publish_host in ("0.0.0.0", "::")
        url = f"http://{socket.gethostname()}:{server.lease.port}" if everywhere else server.url
        seconds = {step: running.seconds[step] for step in ("start", "ready")}
        ready(url, seconds, server.lease)
        idle_for, looked_at = idleness(launch.api_key), time.monotonic()
        while (now := time.monotonic()) < deadline:
            time.sleep(0.25)
            if ended := server.exit():
                time.sleep(0.3)  # For the end of its log.
                return int(ended.code or 1)
            if idle_s and now - looked_at >= min(5, idle_s / 10):
                looked_at = now
                if idle_for(member_urls(server)) >= idle_s:
                    break
    return None


def _is_whole(server: Instance) -> bool:
    """Whether every part has started. While a replica is missing, the endpoint gives itself as its dead part."""
    dead = server.dead_part()
    return server.started and not (server.lease.routing and dead and dead[0] is server)


def _copy_log() -> None:
    """Copy the server's log into the job's from its first line, so that `txi logs` shows it while it loads."""
    while not (servers := [server for server in ProcessRuntime().instances() if _is_whole(server)]):
        time.sleep(0.1)
    with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as log:
        log.writelines(servers[0].logs(follow=True))
