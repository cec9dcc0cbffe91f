"""Pulls an image with progress, and with the deadline that the SDK lacks."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

from docker.errors import DockerException, ImageNotFound
from docker.utils import parse_repository_tag

import docker
from txi_backend.config.values import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving.images import is_ours
from txi_backend.serving.runtimes.docker_errors import explained

SILENCE_S = 600.0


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
    layers: dict[str, tuple[int, int]] = {}
    for event in _events(client, image):
        if failure := event.get("errorDetail", {}).get("message") or event.get("error"):
            raise DockerException(failure)
        detail = event.get("progressDetail") or {}
        if event.get("status") == "Downloading" and detail.get("total"):
            layers[event["id"]] = detail.get("current", 0), detail["total"]
        elif event.get("status") == "Download complete" and event.get("id") in layers:
            layers[event["id"]] = (layers[event["id"]][1],) * 2
        if layers:
            done, total = map(sum, zip(*layers.values(), strict=True))
            reporter.progress(f"Pulling {image}", done, total)


def _events(client: docker.DockerClient, image: str) -> Iterator[dict[str, Any]]:
    inbox: queue.SimpleQueue[dict[str, Any] | Exception | None] = queue.SimpleQueue()

    def read() -> None:
        try:
            repository, tag = parse_repository_tag(image)
            for event in client.api.pull(repository, tag or "latest", stream=True, decode=True):
                inbox.put(event)
            inbox.put(None)
        except Exception as error:
            inbox.put(error)

    threading.Thread(target=read, daemon=True).start()
    try:
        while (event := inbox.get(timeout=SILENCE_S)) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    except queue.Empty:
        raise DockerException(f"nothing arrived for {SILENCE_S:.0f} s") from None
