"""Pulls an image and creates a container, on this machine's engine or on another's."""

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit
from docker.utils import parse_repository_tag

import docker
from txi_backend.config.server import ServerConfig
from txi_backend.core.concurrency import in_thread
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving.facts import Host, Inventory
from txi_backend.serving.images import is_ours
from txi_backend.serving.instance import Instance
from txi_backend.serving.launch import Launch, wrapped
from txi_backend.serving.lease import Lease
from txi_backend.serving.runtimes.base import Runtime, Unreachable
from txi_backend.serving.runtimes.docker import remote, spec
from txi_backend.serving.runtimes.docker.container import LEASE_LABEL, TOKEN_LABEL, Container
from txi_backend.serving.runtimes.docker.daemon import (
    DockerClient,
    UnreachableError,
    connect,
    describe,
    explained,
    no_daemon,
    silent_daemon,
)
from txi_backend.serving.runtimes.docker.spec import deployment
from txi_backend.serving.runtimes.fleet import gathered

SILENCE_S = 600.0


class DockerRuntime(Runtime):
    unavailable = staticmethod(no_daemon)
    adapt = staticmethod(spec.adapt)
    export = staticmethod(spec.export)
    deployment = staticmethod(deployment)

    def __init__(self, client: DockerClient) -> None:
        self.client = client

    @classmethod
    def open(cls, address: str = "") -> "DockerRuntime | None":
        return cls(client) if (client := connect()) else None

    @classmethod
    def observe(cls, config: ServerConfig, host: Host) -> tuple[Host, Runtime | None]:
        if not (runtime := cls.open()):
            return host, None
        with explained("reach the container engine"):
            gpus = bool(host.inventory.gpus or config.gpus or config.device_ids or config.device)
            daemon = describe(runtime.client, gpus=gpus)
        inventory, cores = (Inventory(), ()) if daemon.remote else (host.inventory, host.cores)
        return replace(host, daemon=daemon, arch=daemon.arch, inventory=inventory, cores=cores), runtime

    @classmethod
    def known_instances(cls, unreachable: Unreachable) -> Sequence[Instance]:
        try:
            runtime = cls.open()
        except LaunchError as error:  # A user who is denied access to the daemon has no containers there.
            if isinstance(error, UnreachableError):
                unreachable(error)
            return ()
        if not runtime and (address := silent_daemon()):
            message = f"the container engine at {address} does not answer; start it to see its endpoints"
            unreachable(UnreachableError(message))
        return runtime.instances() if runtime else ()

    def has_image(self, image: str) -> bool:
        with explained("list the images"):
            return bool(self.client.api.images(image, quiet=True))

    def prepare(self, launch: Launch, reporter: Reporter) -> None:
        ensure_image(self.client, str(launch.image), reporter)

    def start(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> Container:
        launch = wrapped(launch)
        if self.client.remote:  # `bring_up` starts the container, once its model has been transferred.
            self._create(remote.with_time_limit(self.client, launch, lease), lease)
        else:
            self._run(launch, lease)
        for container in self._containers(lease.token):
            if container.lease.replica == lease.replica:
                return container
        raise LaunchError("something else removed the container as it started. Try again.")

    def _run(self, launch: Launch, lease: Lease) -> None:
        created = self._create(launch, lease)
        with explained("start the container"):
            try:
                self.client.api.start(created)
            except APIError as error:
                if not (launch.open_files and "rlimit" in str(error).lower()):
                    raise
                # The daemon's real ceiling was hidden, for example behind a proxy, so use its default limit.
                self.client.api.remove_container(created, force=True)
                self._run(replace(launch, open_files=None), lease)

    def _create(self, launch: Launch, lease: Lease) -> str:
        api, gpus = self.client.api, spec.gpu_request(launch)
        # The daemon keeps names unique, so two `txi up` of one name cannot both succeed.
        name = f"txi-{lease.name}-{hashlib.sha256(lease.user.encode()).hexdigest()[:6]}"
        network: dict[str, Any] = {"port_bindings": {f"{launch.port}/tcp": (launch.publish_host, launch.publish_port)}}
        if lease.replica:  # It joins the router's network, so no network has to be made or removed.
            name, network = f"{name}-{lease.replica}", {"network_mode": f"container:{name}"}
        with explained("start the container"):
            # auto_remove is off, because it would delete the log of a crashed server.
            host_config = api.create_host_config(
                **network,
                cpuset_cpus=spec.cpu_list(launch),
                mounts=[Mount(**spec.mount_fields(mount)) for mount in launch.mounts],
                device_requests=[DeviceRequest(**gpus)] if gpus else None,
                **spec.host_options(launch),
                memswap_limit=launch.memory_limit,
                ulimits=[Ulimit(name="nofile", soft=files, hard=files)] if (files := launch.open_files) else None,
                log_config=LogConfig(type="json-file", config={"max-size": "256m"}),
            )
            created = api.create_container(
                str(launch.image),
                list(launch.args),
                entrypoint=list(launch.program) or None,
                name=name,
                environment={**launch.env, **launch.secret_env},
                labels={TOKEN_LABEL: lease.token, LEASE_LABEL: msgspec.json.encode(lease).decode()},
                ports=None if lease.replica else [launch.port],
                host_config=host_config,
                use_config_proxy=False,
            )
        return str(created["Id"])

    def instances(self, token: str | None = None) -> list[Instance]:
        return gathered(self._containers(token))

    def _containers(self, token: str | None) -> list[Container]:
        with explained("list containers"):
            label = f"{TOKEN_LABEL}={token}" if token else TOKEN_LABEL
            listings = self.client.api.containers(all=True, filters={"label": label})
        kind = remote.RemoteContainer if self.client.remote else Container
        found = []
        for listing in listings:
            with suppress(KeyError, msgspec.DecodeError):  # Without a lease, txi did not create it.
                lease = msgspec.json.decode(listing["Labels"][LEASE_LABEL], type=Lease)
                found.append(kind(self.client, lease, listing))
        return found


def ensure_image(client: docker.DockerClient, image: str, reporter: Reporter) -> None:
    with explained(
        f"pull {image}", "Check the image's name and tag, the network, and `docker login` if it is private."
    ):
        try:
            client.images.get(image)
        except ImageNotFound:
            if is_ours(image):
                raise LaunchError(f"the image {image} is not built yet. Build it with: txi image build") from None
            reporter.say(f"Pulling {image}")
            _pull(client, image, reporter)


def _pull(client: docker.DockerClient, image: str, reporter: Reporter) -> None:
    """Pull in a thread, so that this one can show progress and give up on a pull that has stalled."""
    layers: dict[str, tuple[int, int]] = {}
    latest: dict[str, object] = {}
    active_at = time.monotonic()

    def read() -> None:
        nonlocal active_at
        repository, tag = parse_repository_tag(image)
        for event in client.api.pull(repository, tag or "latest", stream=True, decode=True):
            if failure := event.get("errorDetail", {}).get("message") or event.get("error"):
                raise DockerException(failure)
            # The containerd image store repeats the last event of a stuck layer, so only a change counts.
            if latest.get(event.get("id", "")) != event:
                latest[event.get("id", "")], active_at = event, time.monotonic()
            detail = event.get("progressDetail") or {}
            if event.get("status") == "Downloading" and detail.get("total"):
                layers[event["id"]] = detail.get("current", 0), detail["total"]
            elif event.get("status") == "Download complete" and event.get("id") in layers:
                layers[event["id"]] = (layers[event["id"]][1],) * 2

    pull = in_thread(read, "pull")
    while time.monotonic() - active_at < SILENCE_S:
        finished = wait([pull], 0.1).done
        if sizes := list(layers.values()):
            reporter.progress(f"Pulling {image}", sum(done for done, _ in sizes), sum(total for _, total in sizes))
        if finished:
            return pull.result()
    raise DockerException(f"nothing arrived for {SILENCE_S:.0f} s")
