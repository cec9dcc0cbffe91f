"""Finds the servers that txi started, from this shell or any other."""

import time
from typing import Literal

from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.instance import Instance
from txi_backend.serving.lease import current_user
from txi_backend.serving.readiness import TIMED_OUT, health
from txi_backend.serving.runtimes import RUNTIMES
from txi_backend.serving.runtimes.base import Unreachable
from txi_backend.serving.state import read_ending

State = Literal["pending", "starting", "running", "unresponsive", "exited", "expired"]


def list_endpoints(*, all_users: bool = False, unreachable: Unreachable = lambda error: None) -> list[Instance]:
    """The servers on all runtimes. `unreachable` is called for each daemon or cluster that could not be asked."""
    servers = [server for traits in RUNTIMES.values() for server in traits.load().known_instances(unreachable)]
    user = current_user()
    return sorted((s for s in servers if all_users or s.lease.user == user), key=lambda server: server.lease.name)


def find_endpoint(name: str) -> Instance:
    errors: list[LaunchError] = []
    servers, user = list_endpoints(all_users=True, unreachable=errors.append), current_user()
    for server in servers:
        if (server.lease.name, server.lease.user) == (name, user):
            return server
    if others := [server.lease.user for server in servers if server.lease.name == name]:
        raise InputError(f"the endpoint {name} belongs to {others[0]}, and you are {user}; ask them to remove it")
    if errors:
        raise errors[0]
    mine = [server.lease.name for server in servers if server.lease.user == user]
    hint = f"yours are {', '.join(mine)}" if mine else "start one with `txi up MODEL`"
    if ending := read_ending(user, name):
        raise InputError(f"no endpoint is named {name!r} any more. {ending} Start it again with `txi up`.")
    raise InputError(f"no endpoint is named {name!r}; {hint}")


def state_of(server: Instance, timeout_s: float = 30) -> State:
    if server.lease.expires_at is not None and server.lease.expires_at < time.time():
        return "expired"
    if server.started and server.exit():
        return "exited"
    if server.pending_reason():
        return "pending"
    if not server.serves:
        return "running"
    answer = health(server, timeout_s)
    return "running" if answer is None else "unresponsive" if answer == TIMED_OUT else "starting"
