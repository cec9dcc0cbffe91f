"""Finds the container engine and learns what it can do."""

import os
import socket
from pathlib import Path

from docker.errors import DockerException

import docker
from txi_backend.errors import LaunchError
from txi_backend.serving.facts import Daemon

CONNECT_TIMEOUT_S = 10
CALL_TIMEOUT_S = 60


def _known_sockets() -> list[Path]:
    """Rootless Docker, Docker Desktop and Podman. The SDK searches none of them."""
    session = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    desktop = Path.home() / ".docker"
    return [
        session / "docker.sock",
        desktop / "run" / "docker.sock",
        desktop / "desktop" / "docker.sock",
        session / "podman" / "podman.sock",
        Path("/run/podman/podman.sock"),
    ]


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(CONNECT_TIMEOUT_S)
        return probe.connect_ex(str(path)) == 0


def connect() -> docker.DockerClient | None:
    """The engine that the `docker` command would use, else any other that answers. None when there is none."""
    try:
        client = docker.from_env(timeout=CONNECT_TIMEOUT_S)
    except (DockerException, OSError, ValueError) as error:
        found = None if os.environ.get("DOCKER_HOST") else next(filter(_listens, _known_sockets()), None)
        if found is None and "Permission" in str(error):
            raise LaunchError(
                "the Docker daemon denied access to its socket. Join its group (sudo usermod -aG docker $USER, "
                "then log in again), or run without containers: --engine builtin"
            ) from None
        if found is None:
            return None
        try:
            client = docker.DockerClient(f"unix://{found}", timeout=CONNECT_TIMEOUT_S)
        except DockerException:
            return None
    client.api.timeout = CALL_TIMEOUT_S
    return client


def no_daemon() -> LaunchError:
    where = f"at DOCKER_HOST={address}" if (address := os.environ.get("DOCKER_HOST")) else "on this machine"
    return LaunchError(
        f"this launch needs a container, but no Docker or Podman daemon answers {where}. "
        "Start one, or run without containers: --engine builtin, or --runtime process"
    )


def describe(client: docker.DockerClient, *, gpus: bool) -> Daemon:
    """`info` takes the daemon tens of milliseconds, so it is asked only when GPUs are in play."""
    version = client.version()
    info = client.info() if gpus else {}
    podman = any("Podman" in part["Name"] for part in version.get("Components", ()))
    release = tuple(int(part) for part in version["Version"].split("-")[0].split(".")[:2] if part.isdigit())
    return Daemon(
        address=getattr(getattr(client.api, "_custom_adapter", None), "socket_path", client.api.base_url),
        version=version["Version"],
        arch=version["Arch"],
        podman=podman,
        rootless=any("rootless" in option for option in info.get("SecurityOptions") or ()),
        cdi=release >= (5, 4) if podman else bool(info.get("CDISpecDirs")),
        nvidia_runtime="nvidia" in (info.get("Runtimes") or ()),
    )
