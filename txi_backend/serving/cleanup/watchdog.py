"""A detached process that removes a server when its owner dies, or when its time is up.

The owner holds one end of a pipe and writes a line at each step of the launch. It does not wait for the watchdog to be
ready: if the owner dies first, the watchdog sees that when it first reads the pipe. The watchdog starts with only the
standard library loaded, so that it does not slow down the server's start.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from txi_backend.errors import LaunchError
from txi_backend.serving.state import forget, read_key, state_dir

if TYPE_CHECKING:
    from txi_backend.serving.instance import Instance
    from txi_backend.serving.lease import Lease

STARTED = "started"
"""The server exists, so no request to create it is still in flight."""
KEEP = "keep"
"""The server is ready. From now on its time limits end it, and its owner's exit does not."""
REMOVED = "removed"

_CREATE_IN_FLIGHT_S = 5.0
_DAEMON_AWAY_S = 300.0
_CHECK_S, _RARE_CHECK_S = 5.0, 300.0
# CI runners and txi itself end stray processes that have these variables. The watchdog must not be one of them.
_MARKS = ("RUNNER_TRACKING_ID", "JENKINS_NODE_COOKIE", "BUILD_ID", "TXI_SERVER_TOKEN", "TXI_COMMAND_TOKEN")


@contextmanager
def watching(runtime: str, address: str, lease: "Lease") -> Iterator[Callable[[str], None]]:
    """Start a watchdog and yield a function that tells it a step. Without KEEP or REMOVED, it removes the server."""
    (steps, pipe), (exited, held) = os.pipe(), os.pipe()
    pidfds = []
    with suppress(AttributeError, OSError):  # Linux 5.3 and later.
        pidfds.append(os.pidfd_open(os.getpid()))
    spec = {
        "runtime": runtime,
        "address": address,
        "token": lease.token,
        "owner": os.getpid(),
        "steps": steps,
        "pidfds": pidfds,
        "expires_at": lease.expires_at,
        "idle_timeout_s": lease.terms.idle_timeout_s if lease.terms else None,
    }
    env = {name: value for name, value in os.environ.items() if name not in _MARKS}
    env |= {"TXI_STATE": str(state_dir()), "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}
    told = set()

    def tell(step: str) -> None:
        told.add(step)
        try:
            os.write(pipe, f"{step}\n".encode())
        except BrokenPipeError:
            if step == KEEP:
                raise LaunchError("the watchdog that ends this endpoint on time has died. Try again.") from None

    try:
        try:
            # The shell exits at once, so killing the owner's whole process tree does not reach the watchdog.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-m", __name__, json.dumps(spec)],
                stdin=subprocess.DEVNULL,
                stdout=held,
                stderr=subprocess.DEVNULL,
                env=env,
                pass_fds=(steps, *pidfds),
                start_new_session=True,
                timeout=60,
            )
        finally:
            for descriptor in (steps, held, *pidfds):
                os.close(descriptor)
        yield tell
    finally:
        os.close(pipe)
        if REMOVED in told:  # Wait for the watchdog to exit, so that the launch leaves no process behind.
            poll = select.poll()
            poll.register(exited)
            poll.poll(5000)
        os.close(exited)


def _listen(spec: dict[str, Any], heard: set[str], timeout_s: float) -> bool:
    """Add the owner's steps to `heard`. Return False once the owner has ended or has sent its last step."""
    deadline, poll = time.monotonic() + timeout_s, select.poll()
    # The pipe alone is not enough: a forked child of the owner would keep it open.
    for descriptor in (spec["steps"], *spec["pidfds"]):
        poll.register(descriptor)
    while time.monotonic() < deadline:
        ready = dict(poll.poll(250))
        if spec["steps"] in ready:
            steps = os.read(spec["steps"], 4096).decode().split()
            heard.update(steps)
            if REMOVED in heard:
                os._exit(0)
            if not steps or KEEP in heard:
                return False
        elif ready:
            return False
        elif not spec["pidfds"]:
            try:
                os.kill(spec["owner"], 0)
            except OSError:
                return False
    return True


def wait_for_expiry(
    find: Callable[[], Sequence["Instance"]], token: str, expires_at: float | None, idle_timeout_s: float | None
) -> None:
    """Wait until the endpoint has expired, has been idle for too long, or is gone, and keep the reason."""
    from txi_backend.serving.cleanup.sweep import note_end
    from txi_backend.serving.readiness import idleness, member_urls
    from txi_backend.serving.runtimes import traits_of

    idle_for, server, why = idleness(read_key(token)), None, ""
    idle = f"it was idle for {idle_timeout_s or 0:g} s (--idle-timeout)"
    interval_s, look_at = min(_CHECK_S, (idle_timeout_s or 1e9) / 10), 0.0
    with suppress(LaunchError):  # A job's time began only when it left the queue.
        server = next(iter(find()), None)
        expires_at = server.lease.expires_at if server else expires_at
    while expires_at is None or time.time() < expires_at:
        with suppress(LaunchError):  # The daemon may be restarting.
            if not (found := find()):
                if server and idle_timeout_s and traits_of(server.runtime).enforces_lifetime:
                    why = f"{idle}, or was removed on the cluster"
                break
            server = server if server and server.tunnelled else found[0]  # Keep the object that holds the tunnel.
            if traits_of(server.runtime).enforces_lifetime:
                server.tend(_RARE_CHECK_S)
            elif idle_timeout_s and time.monotonic() >= look_at:  # Some engines log each look at their metrics.
                look_at = time.monotonic() + interval_s
                if idle_for(member_urls(server)) >= idle_timeout_s:
                    why = f"its server had exited, and {idle}" if server.exit() else idle
                    break
                server.tend(interval_s)
            else:
                server.tend(interval_s)
        time.sleep(0.5)
    if server and (why or (expires_at and expires_at <= time.time())):
        note_end(server, why or "it reached its time limit")


def _main(spec: dict[str, Any]) -> None:
    heard: set[str] = set()
    name, address, token = spec["runtime"], spec["address"], spec["token"]
    listening = _listen(spec, heard, 1.0)

    # Import and connect now: later the virtual environment may be deleted, or the Docker context switched.
    from txi_backend.serving.runtimes import open_runtime
    from txi_backend.serving.runtimes.process_tree import COMMAND_MARK, end_tree

    runtime = None

    def find() -> Sequence["Instance"]:
        nonlocal runtime
        if not (runtime := runtime or open_runtime(name, address)):
            raise LaunchError("the runtime does not answer")
        return runtime.instances(token)

    with suppress(LaunchError):
        runtime = open_runtime(name, address)
    os.chdir("/")
    while listening:
        listening = _listen(spec, heard, 60.0)
    if KEEP in heard:
        wait_for_expiry(find, token, spec["expires_at"], spec["idle_timeout_s"])

    began, in_flight = time.monotonic(), STARTED not in heard
    while time.monotonic() - began < _DAEMON_AWAY_S:
        with suppress(LaunchError):
            for server in find():
                if KEEP in heard:
                    server.drain()
                server.remove()
                in_flight = in_flight and bool(server.lease.routing)  # Another replica may be on its way.
            if not in_flight or time.monotonic() - began > _CREATE_IN_FLIGHT_S:
                break
        time.sleep(0.1)
    end_tree(COMMAND_MARK, token, grace_s=0.3)
    forget(token)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
