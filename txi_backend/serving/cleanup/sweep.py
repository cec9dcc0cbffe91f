"""Removes one server, or every server that was abandoned."""

import time
from collections.abc import Iterable
from contextlib import suppress

from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving.instance import Instance
from txi_backend.serving.lease import current_user, is_abandoned, this_machine
from txi_backend.serving.runtimes import traits_of
from txi_backend.serving.runtimes.base import Runtime
from txi_backend.serving.state import forget, note_ending


def note_end(server: Instance, why: str) -> None:
    """Keep why an endpoint ends, for `txi logs`. Its time limit comes before any other reason."""
    lease = server.lease
    if lease.terms and server.started:
        expired = lease.expires_at is not None and lease.expires_at <= time.time()
        why = "it reached its time limit (--ttl)" if expired else why
        note_ending(lease.user, lease.name, lease.token, why, lease.expires_at if expired else None)


def remove(server: Instance) -> None:
    note_end(server, "a txi command removed it")
    server.remove()
    forget(server.lease.token)


def sweep(runtimes: Iterable[Runtime], reporter: Reporter) -> int:
    """Remove the servers that have expired or provably lost their owner, and return how many there were."""
    removed = 0
    for runtime in runtimes:
        for server in runtime.instances():
            if is_abandoned(server.lease, started=server.started) or _stopped_before_a_reboot(server):
                with suppress(LaunchError):  # A server that cannot be removed must not block a new launch.
                    if server.lease.terms and server.started:  # Its watchdog may be draining it now.
                        server.drain()
                    remove(server)
                    removed += 1
                    reporter.say(f"Removed {server.lease.name}, which was abandoned or had expired")
    return removed


def _stopped_before_a_reboot(server: Instance) -> bool:
    """Whether this is a stopped container from an earlier boot. Its owner's end cannot be proved, but it is useless."""
    lease = server.lease
    from_another_boot = lease.terms is None and lease.user == current_user() and lease.owner.machine != this_machine()
    return from_another_boot and traits_of(server.runtime).uses_daemon and server.started and server.exit() is not None
