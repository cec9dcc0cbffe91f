"""A container on another machine.

Its model goes into named volumes, its port stays on that machine's loopback, and it carries its own time limit.
"""

import base64
import json
import math
import socket
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from docker.errors import ImageNotFound, NotFound
from docker.types import Mount

import docker
from txi_backend.core.channel import read_exactly
from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice, Reporter
from txi_backend.serving.images import image_tag
from txi_backend.serving.instance import local_url
from txi_backend.serving.launch import Launch, Overlay
from txi_backend.serving.lease import Lease
from txi_backend.serving.runtimes.docker.container import LEASE_LABEL, TOKEN_LABEL, Container
from txi_backend.serving.runtimes.docker.daemon import DockerClient, explained
from txi_backend.serving.runtimes.offhost import transfer
from txi_backend.serving.runtimes.offhost.instance import OffHostInstance, allowance_s, pump
from txi_backend.serving.runtimes.offhost.transfer import explain_upload

_DEADLINE = "/dev/shm/.txi-deadline"
_RENEW = f'printf "%(%s)T $1\\n" -1 >{_DEADLINE}'
"""A shell command that writes its argument, the seconds left, with the current time on that machine's clock."""
_GUARD = f"""{_RENEW}; stop_s=$2; shift 2
ulimit -Sn hard
while sleep 1; do
  read -r since left <{_DEADLINE} && printf -v now "%(%s)T" -1 && ((now > since + left)) || continue
  echo "txi: its time is up, or its owner has fallen silent" >&2
  ((stop_s)) && kill -TERM $$ && sleep $stop_s
  kill -KILL $$
done &
exec "$@"
"""
_RELAY = 'exec 3<>"/dev/tcp/127.0.0.1/$1" || exit; { cat <&0 >&3; kill $$; } <&0 & exec cat <&3'
_NEVER_S = 10**10
_CHUNK_BYTES = 1 << 20


class RemoteContainer(Container, OffHostInstance):
    def __init__(self, client: DockerClient, lease: Lease, listing: dict[str, Any]) -> None:
        self._ssh: tuple[subprocess.Popen[bytes], int] | None = None
        super().__init__(client, lease, listing)

    def _read(self, listing: dict[str, Any]) -> None:
        super()._read(listing)
        there, ssh = urlsplit(self._published or ""), self._client.ssh
        bound = {port.get("IP", "") for port in listing.get("Ports") or () if port.get("PublicPort")}
        self.tunnelled = all(address.startswith("127.") or address == "::1" for address in bound)
        self.address = None if self.tunnelled else self._published
        if bound & {"", "0.0.0.0", "::"}:
            host = ssh.hostname() if ssh else urlsplit(self._client.address).hostname
            self.address = local_url(host or "", there.port or 0)
        tunnel = " and an SSH tunnel" if ssh else " and a relay through the daemon's API"
        message = (
            f"A network{tunnel if self.tunnelled else ''} lay between the load and the server at "
            f"{self._client.address}, and all timings include it. To measure the server alone, run txi on its machine."
        )
        self.route_warnings = (Notice("remote_server", message),)

    @property
    def url(self) -> str | None:
        if not self.tunnelled or not self._published:
            return self.address
        return self._tunnel.url if self._tunnel else self.forward(self._ssh[1] if self._ssh else 0)

    def forward(self, port: int = 0) -> str:
        if not (ssh := self._client.ssh):
            return super().forward(port)
        if not self._ssh or self._ssh[1] != port or self._ssh[0].poll() is not None:  # ssh exits after a sleep.
            self._close_ssh()
            self._ssh = ssh.forward(urlsplit(self._published or "").netloc, port)
        return local_url("127.0.0.1", self._ssh[1])

    def _carry(self, near: socket.socket) -> None:
        made = self.api.exec_create(self.id, ["bash", "-c", _RELAY, "txi-relay", str(self.lease.port)], stdin=True)
        stream: Any = self.api.exec_start(made["Id"], socket=True)
        far = getattr(stream, "_sock", stream)
        far.settimeout(None)
        if far.family != socket.AF_UNIX:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def receive() -> bytes | None:
            with suppress(ConnectionError):
                header = read_exactly(far, 8)
                data = read_exactly(far, int.from_bytes(header[4:]))
                return bytes(data) if header[0] == 1 else b""  # Stream 2 is standard error.
            return None

        with closing(far), closing(stream._response):
            pump(near, far, far.sendall, receive)

    def bring_up(self, launch: Launch, timeout_s: float, reporter: Reporter) -> dict[str, float]:
        self.start_renewing()
        began = time.monotonic()
        if launch.transfers:
            with explained("bring the model to the daemon's host"):
                _fill_volumes(self.api, launch, {TOKEN_LABEL: self.lease.token}, reporter)
        fetched = time.monotonic()
        with explained("start the container"):
            self.api.start(self.id)
            for listing in self.api.containers(all=True, filters={"id": self.id}):
                self._read(listing)
            self.started = True
        return {"download": fetched - began, "start": time.monotonic() - fetched}

    def renew(self, seconds: float | None) -> None:
        if self.started:
            left = str(_NEVER_S if seconds is None else math.ceil(seconds))
            with explained("set the container's time limit"):
                self.api.exec_start(self.api.exec_create(self.id, ["bash", "-c", _RENEW, "txi-renew", left])["Id"])

    def remove(self) -> None:
        self.disconnect()
        self._close_ssh()
        with explained("list containers"):
            listings = self.api.containers(all=True, filters={"label": f"{TOKEN_LABEL}={self.lease.token}"})
        for listing in sorted(listings, key=lambda listing: listing["Id"] == self.id):  # Helpers first.
            if listing["Id"] == self.id or LEASE_LABEL not in listing["Labels"]:
                Container(self._client, self.lease, listing).remove()

    def _close_ssh(self) -> None:
        if self._ssh:
            self._ssh[0].kill()
            self._ssh[0].communicate()
        self._ssh = None


def with_time_limit(client: DockerClient, launch: Launch, lease: Lease) -> Launch:
    """The launch with its program wrapped in a shell script, which kills it unless its time limit is renewed.

    The script also raises the open-file limit, since only that machine knows how high it may go.
    """
    with explained("inspect the image"):
        program = launch.program or client.images.get(str(launch.image)).attrs["Config"].get("Entrypoint")
    stop_s = lease.stop_s if lease.terms else 0
    guard = ("bash", "-c", _GUARD, "txi-guard", str(math.ceil(allowance_s(lease))), str(stop_s))
    return replace(launch, program=(*guard, *(program or ())))


def _fill_volumes(api: docker.APIClient, launch: Launch, labels: dict[str, str], reporter: Reporter) -> None:
    """Put the model into the volumes. The helper containers get `labels`, so they are removed with the server."""
    # Files can be copied to and from a container that never runs, so any image on that daemon will do.
    with _helper(api, str(launch.image), labels, entrypoint=["true"]) as helper:
        wanted = _missing(api, helper, transfer.offered(launch.transfers))
        if any(upload.target.startswith(transfer.HUB.target) for upload in wanted):
            _download(api, launch, labels, reporter)
            wanted = _missing(api, helper, wanted)
        sent = transfer.prepare_upload(launch.transfers, wanted, reporter)
        for volume in (transfer.HUB.target, transfer.UPLOADS.target):
            if uploads := [upload for upload in wanted if upload.target.startswith(volume)]:
                api.put_archive(helper, volume, _archive(uploads, volume, sent))
        if launch.overlay:
            api.put_archive(helper, transfer.OVERLAYS.target, b"".join(_overlay(launch.overlay)))


@contextmanager
def _helper(api: docker.APIClient, image: str, labels: dict[str, str], **options: Any) -> Iterator[str]:
    host_config = api.create_host_config(init=True, mounts=[Mount(m.target, m.source) for m in transfer.VOLUMES])
    made = api.create_container(image, labels=labels, host_config=host_config, **options)["Id"]
    try:
        yield made
    finally:
        with suppress(OSError):
            api.remove_container(made, v=True, force=True)


def _missing(api: Any, helper: str, uploads: Sequence[transfer.UploadFile]) -> list[transfer.UploadFile]:
    def has(upload: transfer.UploadFile) -> bool:
        # The SDK can only GET an archive, which would make the daemon start sending the file.
        url = f"{api.base_url}/v{api.api_version}/containers/{helper}/archive"
        reply = api.head(url, params={"path": upload.target}, timeout=api.timeout)
        if not reply.ok:
            return False
        stat = json.loads(base64.urlsafe_b64decode(reply.headers["X-Docker-Container-Path-Stat"]))
        return stat["size"] == upload.size or stat.get("linkTarget") not in (None, "", upload.target)

    return [upload for upload in uploads if not has(upload)]


def _download(api: Any, launch: Launch, labels: dict[str, str], reporter: Reporter) -> None:
    image = image_tag("client")
    try:
        api.inspect_image(image)
    except ImageNotFound:  # The image is not published, so it must not be pulled.
        reporter.say(
            "The model goes through this machine. After `txi image build client`, the host downloads it itself."
        )
        return
    environment = transfer.hub_access() | {"HF_HUB_CACHE": transfer.HUB.target}
    command = ["inside", "stage", "--no-upload", transfer.fetch_spec(launch)]
    with _helper(api, image, labels, command=command, environment=environment) as helper, suppress(NotFound):
        api.start(helper)
        began = time.monotonic()
        while api.inspect_container(helper)["State"]["Running"]:  # It ends by itself when its download stalls.
            reporter.progress("Downloading on the daemon's host", time.monotonic() - began, None)
            time.sleep(0.3)
        explain_upload(mask(api.logs(helper, tail=20).decode(errors="replace")), "On the host", reporter)


def _archive(uploads: Sequence[transfer.UploadFile], volume: str, sent: Callable[[int], None]) -> Iterator[bytes]:
    """The files as a streamed tar archive, so that the model does not have to fit in memory."""
    for upload in uploads:
        size = upload.source.stat().st_size
        yield _header(PurePosixPath(upload.target).relative_to(volume), size=size)
        with upload.source.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                sent(len(chunk))
        if padding := -size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _overlay(overlay: Overlay) -> Iterator[bytes]:
    folder = PurePosixPath(overlay.folder.name)
    for name, target in overlay.links.items():
        yield _header(folder / name, type=tarfile.SYMTYPE, linkname=target)
    for name, text in overlay.files.items():
        data = text.encode()
        yield _header(folder / name, size=len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(path: PurePosixPath, **fields: Any) -> bytes:
    entry = tarfile.TarInfo(str(path))
    entry.mtime = int(time.time())
    for name, value in fields.items():
        setattr(entry, name, value)
    return entry.tobuf()
