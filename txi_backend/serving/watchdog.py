"""A detached process that removes a server when its owner dies, or when its time is up.

The owner holds one end of a pipe and writes a line at each step. The watchdog needs no time to get ready: if the
owner dies first, it finds that out when it first looks. It begins with the standard library alone, so that it takes
no time from the server's start.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from txi_backend.errors import LaunchError
from txi_backend.serving.state import forget, read_key, state_dir

if TYPE_CHECKING:
    from txi_backend.serving.lease import Lease
    from txi_backend.serving.runtimes.base import Runtime

STARTED = "started"
"""The server exists, so no create is in flight."""
KEEP = "keep"
"""It is ready, and from now on lives by its terms and not by its owner."""
REMOVED = "removed"

_CREATE_IN_FLIGHT_S = 5.0
_DAEMON_AWAY_S = 300.0
_REMOTE_CHECK_S, _CLUSTER_CHECK_S = 5.0, 300.0
# CI runners end a job's stray processes by such marks, and so does txi. A watchdog must outlive both.
_MARKS = ("RUNNER_TRACKING_ID", "JENKINS_NODE_COOKIE", "BUILD_ID", "TXI_SERVER_TOKEN", "TXI_COMMAND_TOKEN")
_kept: list[subprocess.Popen[bytes]] = []


@contextmanager
def watching(runtime: str, lease: "Lease") -> Iterator[Callable[[str], None]]:
    """Gives a function that tells the watchdog of a step. Without KEEP or REMOVED, leaving has it remove the server."""
    orders = {
        "runtime": runtime,
        "token": lease.token,
        "owner": os.getpid(),
        "expires_at": lease.expires_at,
        "idle_timeout_s": lease.terms.idle_timeout_s if lease.terms else None,
    }
    env = {name: value for name, value in os.environ.items() if name not in _MARKS}
    env |= {"TXI_STATE": str(state_dir()), "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}
    watchdog = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(orders)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=env,
        bufsize=0,
        start_new_session=True,
    )
    pipe, told = watchdog.stdin, set()
    assert pipe is not None

    def tell(step: str) -> None:
        told.add(step)
        try:
            pipe.write(f"{step}\n".encode())
        except BrokenPipeError:
            if step == KEEP:
                raise LaunchError("the watchdog that ends this endpoint on time has died. Try again.") from None

    try:
        yield tell
    finally:
        pipe.close()
        if REMOVED in told:
            watchdog.kill()
            watchdog.wait()
        else:
            _kept.append(watchdog)


def _listen(owner: int, heard: set[str], timeout_s: float) -> bool:
    """Collects the owner's steps. False when it has nothing more to say."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        # The pipe alone is not enough: a forked child of the owner would keep it open.
        orphaned = os.getppid() != owner
        if select.select([0], [], [], 0 if orphaned else 0.1)[0]:
            steps = os.read(0, 4096).decode().split()
            heard.update(steps)
            if not steps or KEEP in heard:
                return False
        elif orphaned:
            return False
    return True


def _outlast(runtime: "Runtime", token: str, expires_at: float | None, idle_timeout_s: float | None) -> None:
    """Returns when the endpoint has expired, has been idle for too long, or is gone."""
    from txi_backend.serving.afar.forwards import hold
    from txi_backend.serving.afar.server import Afar
    from txi_backend.serving.probe import idleness

    idle_for, server = idleness(read_key(token)), None
    while expires_at is None or time.time() < expires_at:
        with suppress(LaunchError):  # The daemon may be restarting.
            if not (found := runtime.servers(token)):
                return
            server = server if isinstance(server, Afar) else found[0]  # That one has its tunnel.
            if server.runtime == "kubernetes":  # The cluster keeps both limits.
                hold(server, _CLUSTER_CHECK_S)
                continue
            if idle_timeout_s and idle_for(server.url) >= idle_timeout_s:
                return
            if isinstance(server, Afar):
                hold(server, min(_REMOTE_CHECK_S, (idle_timeout_s or 1e9) / 10))
        time.sleep(0.5)


def _main(orders: dict[str, Any]) -> None:
    heard: set[str] = set()
    name, token = orders["runtime"], orders["token"]
    listening = _listen(orders["owner"], heard, 1.0)

    # Load and connect while all is well: by the end, the environment may be deleted or the context switched.
    from txi_backend.serving.runtimes.family import COMMAND_MARK, end_family
    from txi_backend.serving.runtimes.registry import open_runtime

    runtime = None
    with suppress(LaunchError):
        runtime = open_runtime(name)
    os.chdir("/")
    while listening:
        listening = _listen(orders["owner"], heard, 60.0)
    if KEEP in heard:
        while runtime is None and time.time() < (orders["expires_at"] or 0):
            time.sleep(1)
            with suppress(LaunchError):
                runtime = open_runtime(name)
        if runtime:
            _outlast(runtime, token, orders["expires_at"], orders["idle_timeout_s"])

    began, in_flight = time.monotonic(), STARTED not in heard
    while time.monotonic() - began < _DAEMON_AWAY_S:
        with suppress(LaunchError):
            if runtime := runtime or open_runtime(name):
                for server in runtime.servers(token):
                    server.remove()
                    in_flight = False
                if not in_flight or time.monotonic() - began > _CREATE_IN_FLIGHT_S:
                    break
        time.sleep(0.1)
    end_family(COMMAND_MARK, token, grace_s=0.3)
    forget(token)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
