"""Finds the servers that txi made, from any shell."""

import time
from contextlib import suppress
from typing import Literal

from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.lease import current_user
from txi_backend.serving.readiness import health
from txi_backend.serving.runtimes.base import Server
from txi_backend.serving.runtimes.registry import open_runtime

State = Literal["starting", "running", "exited", "expired"]


def list_endpoints(*, all_users: bool = False) -> list[Server]:
    runtimes = [open_runtime("process")]
    with suppress(LaunchError):  # Whoever is denied the daemon has no containers there.
        runtimes.append(open_runtime("docker"))
    servers = [server for runtime in runtimes if runtime for server in runtime.servers()]
    user = current_user()
    return sorted((s for s in servers if all_users or s.lease.user == user), key=lambda server: server.lease.name)


def find_endpoint(name: str) -> Server:
    servers, user = list_endpoints(all_users=True), current_user()
    for server in servers:
        if (server.lease.name, server.lease.user) == (name, user):
            return server
    if others := [server.lease.user for server in servers if server.lease.name == name]:
        raise InputError(f"the endpoint {name} belongs to {others[0]}, and you are {user}; ask them to remove it")
    mine = [server.lease.name for server in servers if server.lease.user == user]
    hint = f"yours are {', '.join(mine)}" if mine else "start one with `txi up MODEL`"
    raise InputError(f"no endpoint is named {name!r}; {hint}")


def state_of(server: Server) -> State:
    if server.lease.expires_at is not None and server.lease.expires_at < time.time():
        return "expired"
    if server.started and server.exit():
        return "exited"
    return "starting" if health(server, 30) else "running"
