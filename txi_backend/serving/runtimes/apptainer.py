"""Runs an image with Apptainer or Singularity, as a process of this user on the host's network and GPUs."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from txi_backend.config.server import SIF, ServerConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.facts import Host
from txi_backend.serving.images import is_ours
from txi_backend.serving.instance import Instance
from txi_backend.serving.launch import Launch, Mount, csv_row
from txi_backend.serving.models.cache import build_once, entry_path, run_program
from txi_backend.serving.runtimes.base import Runtime, Unreachable
from txi_backend.serving.runtimes.process import ProcessRuntime, scratch_folder
from txi_backend.serving.runtimes.process_tree import SERVER_MARK

CONVERSION_S = 4 * 3600.0
HOME = "/txi-home"
"""The server's empty home. It is not /root, since some images keep their Python there."""

# This is --compat without its --no-init. A server that is process 1 ignores SIGTERM, and outlives a cancelled job.
_ISOLATION = ("--containall", "--no-eval", "--no-umask", "--writable-tmpfs")
_LEAKS = re.compile(r"(APPTAINER|SINGULARITY)(ENV_.*|_(BIND|BINDPATH|MOUNT|HOME|ENV|ENV_FILE))")
"""Variables with which a site or a shell profile passes folders and variables into every container."""
_SOURCE = re.compile(r"\w+://|(docker-daemon|docker-archive|oci-archive|oci):")
_ARCHIVE = re.compile(r"(?:docker-archive|oci-archive|oci):([^:]+)")


class ApptainerRuntime(ProcessRuntime):
    @classmethod
    def observe(cls, config: ServerConfig, host: Host) -> tuple[Host, Runtime | None]:
        return replace(host, runs_image_files=bool(_installed())), cls()

    @classmethod
    def adapt(cls, launch: Launch, config: ServerConfig, host: Host) -> Launch:
        for mount in launch.mounts:
            if not mount.source.startswith("/"):
                raise InputError(f"the volume {mount.source} is a name, which only Docker knows. Give a folder's path.")
        if "HOME" in launch.env:
            raise InputError(f"environment has HOME, which the container cannot be given. Mount a volume on {HOME}.")
        image = str(launch.image)
        if image.endswith((SIF, ".sqsh")) and "://" not in image:
            image = os.path.abspath(os.path.expanduser(image))  # noqa: PTH100, PTH111 (never raises)
        return replace(launch, image=image)

    @classmethod
    def known_instances(cls, unreachable: Unreachable) -> Sequence[Instance]:
        return ()  # They are processes, so that runtime lists them.

    def provide(self, launch: Launch, reporter: Reporter) -> None:
        _program()
        ensure_sif(str(launch.image), reporter)

    def command(self, launch: Launch, token: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        scratch, program = scratch_folder(token), _program()
        try:
            scratch.mkdir(mode=0o700)
            (scratch / "home").mkdir()
        except OSError as error:
            raise LaunchError(f"cannot make {scratch}: {error.strerror}. Set TMPDIR to a folder with room.") from None
        # Variables go through the environment, because any user can read a command line.
        outside = {name: value for name, value in os.environ.items() if not _LEAKS.fullmatch(name)}
        inside = {f"{program.upper()}ENV_{name}": value for name, value in env.items()}
        return [*container_command(launch, str(scratch)), *launch.args], {**outside, **inside, SERVER_MARK: token}


def container_command(launch: Launch, scratch: str) -> list[str]:
    """The command line up to the server's arguments. `scratch` takes its temporary files, and holds its `home`."""
    sif = sif_path(str(launch.image))
    words = [program_name(), "--quiet", "exec" if launch.program else "run", *_ISOLATION]
    words += ["--workdir", scratch, "--home", f"{scratch}/home:{HOME}"]
    words += _gpu_options(launch.placement.vendor)
    if folder := _working_folder(sif):
        words += ["--pwd", folder]
    for mount in (*launch.mounts, *_other_devices(launch)):
        words += ["--mount", _mount_field(mount)]
    return [*words, str(sif), *launch.program]


def _gpu_options(vendor: str | None) -> list[str]:
    """Before Apptainer 1.4, --rocm also brings the host's ROCm libraries, which shadow the image's own."""
    if vendor == "amd" and _predates_1_4():
        return ["--bind", "/dev/kfd,/dev/dri"]
    return {"nvidia": ["--nv"], "amd": ["--rocm"]}.get(vendor or "", [])


def _predates_1_4() -> bool:
    """Whether this machine has an older Apptainer, or Singularity, from which it was forked."""
    with suppress(LaunchError, OSError, subprocess.TimeoutExpired):
        said = subprocess.run([_program(), "--version"], capture_output=True, text=True, timeout=60).stdout
        return bool(re.match(r"singularity|apptainer version 1\.[0-3]\.", said))
    return False


def sif_path(image: str) -> Path:
    """The user's own file, or where the converted image is kept."""
    return Path(image) if image.startswith("/") else converted_folder(image, SIF) / f"image{SIF}"


def converted_folder(image: str, suffix: str) -> Path:
    """The cache entry of an image in the format with this suffix. An archive that has changed gets a new one."""
    identity = [image, suffix, os.uname().machine]
    if archive := _ARCHIVE.match(image):
        with suppress(OSError):
            status = Path(archive[1]).stat()
            identity += [str(status.st_size), str(status.st_mtime_ns)]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    return entry_path(cache_dir(), "images", mask(image), digest)


def source_of(image: str) -> str:
    """The image as `apptainer build` takes it."""
    if archive := _ARCHIVE.match(image):
        return image.replace(f":{archive[1]}", f":{Path(archive[1]).absolute()}", 1)
    if _SOURCE.match(image):
        return image
    if is_ours(image):  # No registry has it.
        return f"docker-daemon:{image}"
    return "docker://" + re.sub(r":[\w.-]+@", "@", image)  # Apptainer refuses a tag together with a digest.


def ensure_sif(image: str, reporter: Reporter) -> None:
    """Convert the image unless that has been done, or check the user's own file."""
    sif = sif_path(image)
    if image.startswith("/"):
        if not os.access(sif, os.R_OK):
            raise InputError(f"the image {sif} does not exist or cannot be read. Check its path.")
        return

    def convert(folder: Path) -> None:
        reporter.say(f"Converting {image} into {sif}. This is done once, and takes minutes for a large image.")
        remedy = (
            "Check the image's name and the network, and that APPTAINER_TMPDIR has room for the unpacked image. "
            f"Or convert it on another machine, and give --image FILE{SIF}."
        )
        try:
            command = [_program(), "build", sif.name, source_of(image)]
            run_program(command, folder, CONVERSION_S, f"converting {image}", remedy)
        except InputError as error:  # As for a pull that fails.
            raise LaunchError(str(error)) from None

    build_once(sif.parent, convert, reporter)


def program_name() -> str:
    return _installed() or "apptainer"


def _installed() -> str | None:
    return next(filter(shutil.which, ("apptainer", "singularity")), None)


def _program() -> str:
    if not (program := _installed()):
        raise LaunchError(
            "neither apptainer nor singularity is on PATH. Install one; on a cluster, try `module load apptainer`."
        )
    return program


def _working_folder(sif: Path) -> str | None:
    """The WORKDIR of the image that was converted. Apptainer ignores it, but entrypoints rely on it."""

    def ask(*words: str) -> str:
        return subprocess.run([_program(), "sif", *words, sif], capture_output=True, text=True, timeout=60).stdout

    with suppress(LaunchError, OSError, subprocess.TimeoutExpired):
        for number in re.findall(r"^(\d+) .*JSON", ask("list"), re.MULTILINE):
            with suppress(ValueError, AttributeError):
                if folder := json.loads(ask("dump", number)).get("WorkingDir"):
                    return str(folder)
    return None


def _other_devices(launch: Launch) -> list[Mount]:
    """The device nodes that the user named, less the GPUs', which are passed in any case."""
    paths = [device.split(":") for device in launch.placement.devices if not re.match("/dev/(kfd|dri)", device)]
    return [Mount(source, rest[0] if rest and rest[0].startswith("/") else source, False) for source, *rest in paths]


def _mount_field(mount: Mount) -> str:
    """A mount as --mount takes it: a row of CSV, so that a path may hold commas and colons."""
    target = re.sub(r"^/root/\.cache(?=/|$)", f"{HOME}/.cache", mount.target)
    return csv_row(["type=bind", f"source={mount.source}", f"destination={target}", *(["ro"] * mount.read_only)])
