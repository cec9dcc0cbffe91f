"""Endpoints that outlive the command that starts them."""

import fcntl
import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from txi_backend.api.connection import Connection, connected
from txi_backend.config.saving import fingerprint
from txi_backend.config.server import RemoteConfig, ServerConfig
from txi_backend.config.values import Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.endpoints import list_endpoints, state_of
from txi_backend.serving.lease import Terms, check_name, current_user, default_name, has_ended
from txi_backend.serving.lifecycle import planned, remove
from txi_backend.serving.probe import activity
from txi_backend.serving.readiness import wait_until_healthy
from txi_backend.serving.state import read_key, state_dir, write_private


def up(
    config: ServerConfig,
    reporter: Reporter,
    *,
    name: str | None,
    ttl_s: float | None,
    idle_timeout_s: float | None,
    replace: bool,
) -> tuple[Connection, bool]:
    """The endpoint, and whether this call started it."""
    terms = Terms(check_name(name or default_name(config.model_name)), ttl_s, idle_timeout_s, fingerprint(config))
    with _one_at_a_time(terms.name, config.connection_timeout, reporter):
        for server in list_endpoints():
            lease = server.lease
            if lease.name != terms.name:
                continue
            if replace:
                with suppress(LaunchError):  # The old endpoint may hold the very GPU; but a bad config must not end it.
                    planned(config)
            elif state_of(server) in ("starting", "running") and (server.started or not has_ended(lease.owner)):
                same_key = not config.api_key or config.api_key == read_key(lease.token)
                if not (lease.terms and lease.terms.fingerprint == terms.fingerprint and same_key):
                    raise InputError(
                        f"the endpoint {terms.name} runs {lease.model} with another config. "
                        "Pass --replace to replace it, or choose another --name"
                    )
                if lease.terms != terms:
                    reporter.say("It keeps the time limits that it was started with; --replace starts it anew.")
                wait_until_healthy(server, config.connection_timeout, reporter)
                with connected(RemoteConfig(name=terms.name), reporter) as connection:
                    return connection, False
            remove(server)
        with connected(config, reporter, terms=terms) as connection:
            if idle_timeout_s and not activity(connection.target.url, connection.target.api_key)[0]:
                raise InputError(
                    "--idle-timeout needs request counters at /metrics, and this server has none; use --ttl"
                )
            connection.keep()
            return connection, True


@contextmanager
def _one_at_a_time(name: str, timeout_s: float, reporter: Reporter) -> Iterator[None]:
    """A second `up` of one name waits for the first, and then finds its endpoint."""
    folder = state_dir() / "locks"
    write_private(folder / ".made", b"")
    with (folder / hashlib.sha256(f"{current_user()}/{name}".encode()).hexdigest()[:16]).open("a") as lock:
        began = time.monotonic()
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() - began > timeout_s:
                raise LaunchError(f"another `txi up` is still starting {name}. Wait for it, or choose another --name.")
            reporter.progress(f"Waiting for another `txi up` of {name}", time.monotonic() - began, None)
            time.sleep(0.1)
        yield
