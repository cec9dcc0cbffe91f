"""The checks of `txi doctor`: what this machine offers for a launch, and what to fix."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from huggingface_hub import constants, get_token

from txi_backend.core.concurrency import in_thread
from txi_backend.core.files import cache_dir
from txi_backend.errors import LaunchError
from txi_backend.serving import registries, router
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.facts import Daemon, Inventory, Placement
from txi_backend.serving.network_errors import network_cause
from txi_backend.serving.runtimes.docker.daemon import connect, describe, explained
from txi_backend.serving.runtimes.docker.spec import needs_cdi

_LOW_DISK_BYTES = 20 << 30
REGISTRY_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def examine(host_root: Path) -> tuple[Inventory, list[Finding]]:
    inventory = discover(host_root, os.environ)
    findings = [Finding("gpus", "fail", problem) for problem in inventory.problems]
    if not inventory.problems:
        findings.append(
            Finding("gpus", "ok", f"{len(inventory.gpus)} found" if inventory.gpus else "none; the CPU is used")
        )
    findings += [Finding("gpus", "warn", note) for note in inventory.notes]
    try:
        findings += _containers(inventory)
    except LaunchError as error:
        findings.append(Finding("container engine", "fail", str(error)))
    findings += [_folder("model cache", Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE")]
    findings += [_folder("txi cache", cache_dir(), "TXI_CACHE"), _builtin(), _router(), _token()]
    return inventory, findings


def _containers(inventory: Inventory) -> Iterator[Finding]:
    if not (client := connect()):
        asked = os.environ.get("DOCKER_HOST")
        detail = (
            f"nothing answers at DOCKER_HOST={asked}" if asked else "none is running, so the built-in server is used"
        )
        yield Finding("container engine", "fail" if asked else "warn", detail, "Start Docker or Podman.")
        return
    with explained("ask the container engine"):
        daemon, images = describe(client, gpus=True), Path(client.info().get("DockerRootDir") or "/nowhere")
    kind = ("rootless " if daemon.rootless else "") + ("Podman" if daemon.podman else "Docker")
    yield Finding("container engine", "ok", f"{kind} {daemon.version} ({daemon.arch}) at {daemon.address}")
    if ids := tuple(gpu.uuid or str(gpu.index) for gpu in inventory.gpus if gpu.vendor == "nvidia"):
        yield _toolkit(daemon, Placement("nvidia", request_ids=ids))
    else:
        yield Finding("NVIDIA toolkit", "ok", "not needed")
    if not daemon.remote and os.path.isdir(images):  # noqa: PTH112 (Path.is_dir raises where it is denied.)
        yield _free_space("image store", images, "Engine images take 10 to 40 GiB; `docker image prune` frees space.")


def _toolkit(daemon: Daemon, every_gpu: Placement) -> Finding:
    """Whether the route that a launch would take to the GPUs is set up."""
    generate = "sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
    if daemon.podman:
        specs = [spec for folder in ("/etc/cdi", "/var/run/cdi") for spec in Path(folder).glob("*nvidia*")]
        if daemon.cdi and specs:
            return Finding("NVIDIA toolkit", "ok", f"CDI spec {specs[0]}")
        fix = f"Use Podman 5.4 or later, and run: {generate}"
        return Finding("NVIDIA toolkit", "fail", "Podman hands over GPUs only through CDI, which is not set up", fix)
    if needs_cdi(daemon, every_gpu):
        return Finding("NVIDIA toolkit", "ok", "Docker has a CDI device for each GPU")
    if daemon.nvidia_runtime or shutil.which("nvidia-container-runtime-hook"):
        return Finding("NVIDIA toolkit", "ok", "installed")
    if any(name.startswith("nvidia.com/gpu=") for name in daemon.cdi_devices):
        fix = f"With version 1.15 or later of the NVIDIA Container Toolkit, run: {generate}"
        return Finding("NVIDIA toolkit", "fail", "the CDI spec does not name every GPU by its UUID", fix)
    fix = "Install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure`, and restart Docker."
    return Finding("NVIDIA toolkit", "fail", "missing, so containers cannot have GPUs", fix)


def examine_images() -> list[Finding]:
    """Whether each pinned image is in its registry. All are asked at once, under one deadline."""
    asked = {
        image: in_thread(partial(registries.manifest_status, image, REGISTRY_TIMEOUT_S))
        for image in registries.pinned_images()
    }
    wait(asked.values(), REGISTRY_TIMEOUT_S)
    return [_image(image, answer) for image, answer in asked.items()]


def _image(image: str, answer: Future[int]) -> Finding:
    if not answer.done():
        cause = f"no answer within {REGISTRY_TIMEOUT_S:g} s"
    elif error := answer.exception():
        cause = network_cause(error) or "the reply was not a registry's"
    elif answer.result() == 200:
        return Finding("image", "ok", image)
    elif answer.result() in (401, 403, 404):  # Registries deny access to a repository that does not exist.
        state = "is not in its registry" if answer.result() == 404 else "does not exist, or is not public"
        return Finding("image", "fail", f"{image} {state}", "If you need this image, name another with --image.")
    else:
        cause = f"HTTP {answer.result()}"
    return Finding("image", "fail", f"{image} could not be checked: {cause}", "Check the network, and try again.")


def _folder(name: str, path: Path, variable: str) -> Finding:
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110
    if not os.access(existing, os.W_OK):
        return Finding(name, "fail", f"{path} is not writable", f"Fix its owner, or set {variable}.")
    return _free_space(name, existing, f"Free some space, or set {variable} to a larger disk.", shown=path)


def _free_space(name: str, path: Path, fix: str, shown: Path | None = None) -> Finding:
    free = shutil.disk_usage(path).free
    detail = f"{shown or path}, {free / 2**30:.0f} GiB free on its disk"
    return Finding(name, "ok", detail) if free >= _LOW_DISK_BYTES else Finding(name, "warn", detail, fix)


def _builtin() -> Finding:
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        return Finding("built-in server", "ok", "PyTorch and transformers are installed")
    return Finding("built-in server", "warn", "PyTorch is not installed", "In a checkout: pip install '.[builtin]'")


def _router() -> Finding:
    if path := router.installed():
        return Finding("router", "ok", f"{path} for replicas that run as processes; containers use its image")
    detail = "HAProxy is not installed, so replicas can run only in containers"
    return Finding("router", "warn", detail, "Install version 2.6 or later, as with `apt-get install haproxy`.")


def _token() -> Finding:
    if get_token():
        return Finding("Hugging Face token", "ok", "found (not checked against the Hub)")
    return Finding(
        "Hugging Face token", "warn", "none; only public models load", "Run `hf auth login`, or set HF_TOKEN."
    )
