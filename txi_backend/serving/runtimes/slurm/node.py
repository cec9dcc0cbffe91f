"""Starts a server on the node of a job that is already running: with Apptainer, with Pyxis, or as a process."""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.devices.selection import spelled_out
from txi_backend.serving.facts import Host, Inventory
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.cache import build_once, run_program
from txi_backend.serving.runtimes import apptainer
from txi_backend.serving.runtimes.apptainer import ApptainerRuntime
from txi_backend.serving.runtimes.process import ProcessRuntime
from txi_backend.serving.runtimes.slurm.folder import JOB_VARIABLE

ADDRESS = "node"
COMPILE_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
"""They default to the home folder, which on a cluster is small, slow, and shared with other jobs."""
ONE_AMD_MASK = '[ -z "${ROCR_VISIBLE_DEVICES-}" ] || unset CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES'
"""Slurm may set several masks to the same ids. HIP would apply one within the other, and so hide the job's GPUs."""
_SQSH = ".sqsh"
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


class NodeRuntime(ProcessRuntime):
    @property
    def address(self) -> str:
        return ADDRESS

    @classmethod
    def observe(cls, config: ServerConfig, host: Host) -> tuple[Host, "NodeRuntime"]:
        submitted = JOB_VARIABLE in host.environ
        if submitted and spelled_out(config, scheduled=True).vendor is None:
            host = replace(host, inventory=Inventory())  # Slurm hides a node's GPUs only if the site uses cgroups.
        return replace(host, local_cache=_local_cache(), has_generic_images=submitted), cls()

    def provide(self, launch: Launch, reporter: Reporter) -> None:
        if not launch.image:
            return super().provide(launch, reporter)
        if JOB_VARIABLE in os.environ and not (file := image_file(launch)).exists():
            raise LaunchError(
                f"the node has no {file}, and a job fetches nothing. Keep the image and TXI_CACHE on a disk that the "
                "nodes share. So that the login node fetches this image, name --engine, and for AMD GPUs --device rocm."
            )
        return fetch_image(launch, reporter)

    def command(self, launch: Launch, token: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        if not launch.image:
            caches = {name: str(launch.folders[0] / name.lower()) for name in COMPILE_CACHES if name not in os.environ}
            return super().command(launch, token, caches | dict(env))
        if uses_pyxis(launch):
            masks = {name: value for name, value in env.items() if name in _MASKS}
            return [*pyxis_command(launch, list(env), masks), *launch.args], {**os.environ, **env}
        return ApptainerRuntime().command(launch, token, env)


def uses_pyxis(launch: Launch) -> bool:
    return bool(launch.runtime_config.container == "pyxis")


def image_file(launch: Launch) -> Path:
    image = str(launch.image)
    if not uses_pyxis(launch) or image.startswith("/"):
        return apptainer.sif_path(image)
    return apptainer.converted_folder(image, _SQSH) / f"image{_SQSH}"


def fetch_image(launch: Launch, reporter: Reporter) -> None:
    """Convert the launch's image into a file that the nodes can run, unless that has been done."""
    image, file = str(launch.image), image_file(launch)
    if not uses_pyxis(launch) or image.startswith("/"):
        return apptainer.ensure_sif(image, reporter)

    def convert(folder: Path) -> None:
        advice = f"Run `enroot import` where it works, and give --image FILE{_SQSH}."
        if not shutil.which("enroot"):
            raise LaunchError(f"enroot is not on PATH, and txi fetches an image for Pyxis with it. {advice}")
        reporter.say(f"Converting {image} into {file}. This is done once, and takes minutes for a large image.")
        run_program(import_command(image, file.name), folder, apptainer.CONVERSION_S, f"converting {image}", advice)

    return build_once(file.parent, convert, reporter)


def import_command(image: str, file: str) -> list[str]:
    """The command that converts an image for Pyxis. Enroot writes `REGISTRY#NAME` for Docker's `REGISTRY/NAME`."""
    source = image if "://" in image else "docker://" + re.sub(r"^([^/#]*[.:][^/#]*|localhost)/", r"\1#", image)
    return ["enroot", "import", "--output", file, source]


def pyxis_command(launch: Launch, variables: list[str], masks: Mapping[str, str] | None = None) -> list[str]:
    """The job step that runs the image, up to the server's arguments. It passes on only the named variables.

    Slurm overwrites a step's GPU masks after --export, so they are set inside it: to `masks`, or else from Slurm's own.
    """
    if masks is None:
        setup = [ONE_AMD_MASK] * (launch.placement.vendor == "amd")
    else:
        setup = [f"unset {' '.join(_MASKS)}", *(f"export {name}={shlex.quote(ids)}" for name, ids in masks.items())]
    mounts = []
    for mount in launch.mounts:
        if re.search("[,:]", mount.source + mount.target):
            raise InputError(f"Pyxis cannot mount {mount.source}, since a path has a comma or a colon. Rename it.")
        mounts.append(f"{mount.source}:{mount.target}{':ro' * mount.read_only}")
    return [
        *("srun", "--overlap", "--nodes=1", "--ntasks=1", "--unbuffered", f"--export={','.join(variables)}"),
        *(f"--container-image={image_file(launch)}", f"--container-mounts={','.join(mounts)}"),
        *(f"--container-env={','.join(variables)}", "--container-remap-root", "--container-writable"),
        *("--no-container-mount-home", "--no-container-entrypoint"),
        # Some images keep their program in their working folder, which is not on their PATH.
        *("/bin/sh", "-c", "; ".join([*setup, 'PATH="$PATH:." exec "$@"']), "sh", *launch.program),
    ]


def _local_cache() -> Path:
    """This user's folder on the node's own disk. Its name can be guessed, so one that another user made is refused."""
    folder = Path(os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir(), f"txi-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder
        problem = "it belongs to another user"
    except OSError as error:
        problem = str(error.strerror)
    raise LaunchError(f"cannot keep compile caches in {folder}: {problem}. Set TMPDIR to a folder on the node's disk.")
