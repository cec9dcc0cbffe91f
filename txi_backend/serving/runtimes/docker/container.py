"""A server in a container. The container's labels are the only state."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from docker.errors import APIError, NotFound

from txi_backend.serving.instance import Exit, Instance, Usage, local_url
from txi_backend.serving.lease import Lease
from txi_backend.serving.runtimes.docker.daemon import DockerClient, explained

TOKEN_LABEL = "txi.token"
LEASE_LABEL = "txi.lease"
REMOVAL_TIMEOUT_S = 60


class Container(Instance):
    runtime = "docker"

    def __init__(self, client: DockerClient, lease: Lease, listing: dict[str, Any]) -> None:
        self._client, self.api, self.lease = client, client.api, lease
        self.id, self._image_id = listing["Id"], listing["ImageID"]
        self._read(listing)

    def _read(self, listing: dict[str, Any]) -> None:
        """Read the fields that change when the container starts."""
        self.started = listing["State"] not in ("created", "configured")
        ports = [p for p in listing.get("Ports") or () if p["PrivatePort"] == self.lease.port and p.get("PublicPort")]
        self._published = local_url(ports[0].get("IP", ""), ports[0]["PublicPort"]) if ports else None

    @property
    def url(self) -> str | None:
        return self._published

    @property
    def image_digest(self) -> str | None:
        """The registry's digest, or the local id of an image that was never pushed."""
        with suppress(OSError, LookupError, TypeError):
            return str(self._client.images.get(self._image_id).attrs["RepoDigests"][0].partition("@")[2])
        return str(self._image_id)

    def exit(self) -> Exit | None:
        with explained("inspect the container"):
            try:
                state = self.api.inspect_container(self.id)["State"]
            except NotFound:
                return Exit(None)
        return None if state["Running"] else Exit(state["ExitCode"], state["OOMKilled"])

    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        with explained("read the container's log"), suppress(APIError):  # It may be removed at any moment.
            yield from self.api.logs(self.id, stream=True, follow=follow, tail="all" if tail is None else tail)

    @contextmanager
    def usage(self) -> Iterator[Usage]:
        latest: dict[str, float | None] = {"cpu_percent": None, "memory_bytes": None}
        over = threading.Event()

        def follow() -> None:
            with suppress(Exception):  # A failed reading stays null, and never fails the run.
                for stats in self.api.stats(self.id, decode=True):
                    if over.is_set():
                        return
                    latest.update(read_stats(stats))

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield latest.copy
        finally:
            over.set()

    def drain(self) -> None:
        with explained(f"stop the container {self.id[:12]}"), suppress(APIError):  # It may have ended or gone.
            self.api.stop(self.id, timeout=self.lease.stop_s)

    def kill(self) -> None:
        with explained(f"kill the container {self.id[:12]}"):
            self.api.kill(self.id)

    def remove(self) -> None:
        deadline = time.monotonic() + REMOVAL_TIMEOUT_S
        with explained(f"remove the container {self.id[:12]}"), suppress(NotFound):
            while True:
                try:
                    return self.api.remove_container(self.id, v=True, force=True)
                except APIError as error:
                    # 409: someone else is removing it. Wait, so that it is gone when this returns.
                    if error.status_code != 409 or time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)


def read_stats(stats: dict[str, Any]) -> dict[str, float | None]:
    """The figures of `docker stats`: CPU use, where 100 is one core, and memory without the page cache."""
    now, before, memory = stats["cpu_stats"], stats["precpu_stats"], stats["memory_stats"]
    cpu = used = None
    # The readings' own times are used because `system_cpu_usage` is elapsed time on Docker, but used time on Podman.
    if earlier_ns := before.get("cpu_usage", {}).get("total_usage"):
        elapsed_s = (datetime.fromisoformat(stats["read"]) - datetime.fromisoformat(stats["preread"])).total_seconds()
        if elapsed_s > 0 and (used_ns := now["cpu_usage"]["total_usage"] - earlier_ns) >= 0:
            cpu = 100 * used_ns / 1e9 / elapsed_s
    if "usage" in memory:
        detail = memory.get("stats") or {}
        used = memory["usage"] - detail.get("total_inactive_file", detail.get("inactive_file", 0))
    return {"cpu_percent": cpu, "memory_bytes": used}
