"""Waits for a server to answer, and explains one that never will. Only the HTTP probe decides; log words never do."""

import time

from txi_backend.config.values import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving.diagnosis import diagnose
from txi_backend.serving.logs import recent_log
from txi_backend.serving.probe import get
from txi_backend.serving.runtimes.base import Exit, Server
from txi_backend.serving.state import read_key

TIMED_OUT = "no answer in time"
_EXIT_CHECK_S = 0.2
_TAIL_LINES = 15


def health(server: Server, timeout_s: float) -> str | None:
    """None when the server is healthy, and otherwise what came instead."""
    if server.url is None:
        return "no published port"
    try:
        status, _ = get(server.url, server.lease.health_path, timeout_s, read_key(server.lease.token))
    except OSError as error:
        return TIMED_OUT if isinstance(error, TimeoutError) else "no answer"
    return None if status == 200 else f"HTTP {status}"


def wait_until_healthy(server: Server, timeout_s: float, reporter: Reporter) -> None:
    began = checked = time.monotonic()
    while answer := health(server, min(30, max(0.1, began + timeout_s - time.monotonic()))):
        waited = time.monotonic() - began
        if waited >= timeout_s or time.monotonic() - checked >= _EXIT_CHECK_S:
            checked = time.monotonic()
            if ended := server.exit():
                raise died(server, ended, f"after {waited:.0f} s, before {server.lease.health_path} answered")
            reporter.progress(f"Waiting for {server.lease.engine}", waited, None)
        if waited >= timeout_s:
            lease = server.lease
            raise failure(
                server,
                f"{lease.engine} was not healthy within {timeout_s:g} s ({lease.health_path}: {answer}).\n"
                "  If the log shows it still loading, allow more time with --startup-timeout.",
            )
        time.sleep(min(0.01 + waited / 200, 0.1))


def died(server: Server, ended: Exit, when: str) -> LaunchError:
    engine, log = server.lease.engine, recent_log(server)
    if ended.code is None and not log:
        return LaunchError(f"{engine} was removed {when}, by `txi down`, its time limit or something else.")
    found = diagnose(engine, ended.code, ended.oom_killed, log)
    code = "" if ended.code is None else f" with code {ended.code}"
    message = f"{engine} exited{code} {when}.\n  Likely cause: {found.cause}\n  Next step: {found.remedy}"
    return failure(server, message, log)


def failure(server: Server, message: str, log: str | None = None) -> LaunchError:
    """The error with the end of the log, which is read now because the server is about to be removed."""
    log = recent_log(server) if log is None else log
    tail = "".join(f"\n    {line[:300]}" for line in log.splitlines()[-_TAIL_LINES:])
    return LaunchError(
        message + (f"\n  End of the server log:{tail}" if tail else "\n  The server log is empty."), log=log
    )
