"""Asks a launched server whether it is healthy or idle, and explains one that failed.

Only the HTTP answer decides whether a server is ready; words in its log never do.
"""

import time
from collections.abc import Callable, Sequence

from txi_backend.core.deadline import stoppable
from txi_backend.core.http import NoAnswer, TimedOut, get, request_headers
from txi_backend.core.types import Reporter
from txi_backend.errors import Cause, LaunchError
from txi_backend.protocols import prometheus
from txi_backend.protocols.servers import SERVERS
from txi_backend.serving import router
from txi_backend.serving.diagnosis import diagnose
from txi_backend.serving.instance import Exit, Instance, recent_log
from txi_backend.serving.state import read_key

TIMED_OUT = "no answer in time"
_EXIT_CHECK_S = 0.2
_TAIL_LINES = 15
_ACTIVITY_PATHS = {facts.metrics_path for facts in SERVERS.values() if facts.activity_counters}


def health(server: Instance, timeout_s: float) -> str | None:
    """None if the server is healthy, and otherwise a few words on what it answered."""
    if server.url is None:
        return "no published port"
    try:
        status, _ = get(server.url + server.lease.health_path, request_headers(read_key(server.lease.token)), timeout_s)
    except NoAnswer as error:
        return TIMED_OUT if isinstance(error, TimedOut) else "no answer"
    return None if status == 200 else f"HTTP {status}"


def healthy_replicas(server: Instance, timeout_s: float) -> int | None:
    """How many replicas the router sends requests to. None if there is no router, or it does not answer."""
    known = router.status(server.url, timeout_s) if server.lease.routing else None
    return sum(replica.is_healthy for replica in known) if known else None


def _health_of_all(server: Instance, timeout_s: float) -> str | None:
    if not (known := router.status(server.url, timeout_s)):
        return "no answer from the router"
    waiting = [str(number) for number, replica in enumerate(known, 1) if not replica.is_healthy]
    return f"not healthy on replica {', '.join(waiting)}" if waiting else None


def wait_until_healthy(server: Instance, timeout_s: float, reporter: Reporter, *, every_replica: bool = False) -> None:
    began = checked = time.monotonic()
    ask = _health_of_all if every_replica and server.lease.routing else health
    told, waited = "", 0.0
    while answer := stoppable(lambda: ask(server, min(30, max(0.1, began + timeout_s - time.monotonic()))), reporter):
        was_cut_short, waited = answer == TIMED_OUT and timeout_s - waited < 2, time.monotonic() - began
        told = told if told and was_cut_short else answer
        if waited >= timeout_s or time.monotonic() - checked >= _EXIT_CHECK_S:
            checked = time.monotonic()
            if (every_replica or server.exit()) and (dead := server.dead_part()):
                raise died(*dead, f"after {waited:.0f} s, before {server.lease.health_path} answered")
            reporter.progress(f"Waiting for {server.lease.engine}", waited, None)
        if waited >= timeout_s:
            lease = server.lease
            raise failure(
                server,
                f"{lease.engine} was not healthy within {timeout_s:g} s ({lease.health_path}: {told}).\n"
                "  If the log shows it still loading, allow more time with --startup-timeout.",
            )
        time.sleep(min(0.01 + waited / 200, 0.1))


def died(server: Instance, ended: Exit, when: str) -> LaunchError:
    """The error for a server that has exited, with the likely cause."""
    engine, log = router.PROGRAM if server.is_router else server.lease.engine, recent_log(server)
    if ended.code is None and not log:
        return LaunchError(f"{server.title} was removed {when}, by `txi down`, its time limit or something else.")
    found = diagnose(engine, ended.code, ended.oom_killed, log)
    code = "" if ended.code is None else f" with code {ended.code}"
    message = f"{server.title} exited{code} {when}.\n  Likely cause: {found.cause}\n  Next step: {found.remedy}"
    return failure(server, message, log, found.evidence, found.kind)


def failure(
    server: Instance, message: str, log: str | None = None, evidence: str = "", cause: Cause = "unknown"
) -> LaunchError:
    """The error with the end of the log, which is read now because the server is about to be removed.

    `evidence` is the line that shows the cause. It is put first if the end of the log does not hold it.
    """
    log = recent_log(server) if log is None else log
    lines = [line[:300] for line in log.splitlines()[-_TAIL_LINES:]]
    if evidence and not any(evidence[:100] in line for line in lines):
        lines = [evidence, "...", *lines]
    tail = "".join(f"\n    {line}" for line in lines)
    return LaunchError(
        message + (f"\n  End of the server log:{tail}" if tail else "\n  The server log is empty."),
        log=log,
        cause=cause,
    )


def activity(url: str, api_key: str | None) -> tuple[dict[str, float], bool]:
    """The engine's activity counters, and whether it is working now. A server that is too busy to answer is working."""
    try:
        pages = [get(url + path, request_headers(api_key), 10, prometheus.PAGE_BYTES)[1] for path in _ACTIVITY_PATHS]
    except NoAnswer as error:
        return {}, isinstance(error, TimedOut)
    series = prometheus.read_series(b"\n".join(pages))
    return prometheus.activity_counters(series), bool(prometheus.figures(series)["batch_size"])


def member_urls(server: Instance) -> list[str]:
    return [member.url for member in server.members()] if server.url else []


def idleness(api_key: str | None) -> Callable[[Sequence[str]], float]:
    """A function that reads the counters at the replicas' URLs, and returns the seconds since any was seen in use."""
    counters, active_at = None, time.monotonic()

    def idle_for(urls: Sequence[str]) -> float:
        nonlocal counters, active_at
        readings = [activity(url, api_key) for url in urls]
        now = [each for each, _ in readings if each]
        if any(working for _, working in readings) or now != counters:
            counters, active_at = now, time.monotonic()
        return time.monotonic() - active_at

    return idle_for
