"""After `txi up`, the watchdog holds a tunnel open, so that the endpoint has a URL here like any other."""

import os
import time
from contextlib import suppress

import msgspec

from txi_backend.serving.afar.server import Afar
from txi_backend.serving.lease import ProcessId, has_ended, identify, this_machine
from txi_backend.serving.runtimes.base import Server
from txi_backend.serving.state import forward_file, write_private


def hold(server: Server, seconds: float) -> None:
    """Announce the tunnel, then wait so long, or until `txi down` takes the announcement back."""
    file, deadline = forward_file(server.lease.token), time.time() + seconds
    write_private(file, msgspec.json.encode((server.url, identify(os.getpid()))))
    while file.exists() and time.time() < min(deadline, server.lease.expires_at or deadline):
        time.sleep(0.2)


def lasting_url(server: Server, wait_s: float = 0) -> str | None:
    """A URL that still works when this command has ended."""
    if not isinstance(server, Afar):
        return server.url
    deadline = time.monotonic() + wait_s
    while not server.direct:
        with suppress(OSError, msgspec.DecodeError):
            url, holder = msgspec.json.decode(forward_file(server.lease.token).read_bytes(), type=tuple[str, ProcessId])
            if holder.machine == this_machine() and not has_ended(holder):
                return url
        if time.monotonic() >= deadline:
            break
        time.sleep(0.05)
    return server.address
