"""Plans a launch for Slurm, and submits it from a login node."""

import os
import pickle
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.config.server import SIF, ServerConfig
from txi_backend.core.secrets import mask, remembered
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving import router
from txi_backend.serving.devices.request import read_request
from txi_backend.serving.facts import Host
from txi_backend.serving.launch import LONGEST_WORK_S, Launch
from txi_backend.serving.lease import Lease, identify
from txi_backend.serving.runtimes.apptainer import ApptainerRuntime
from txi_backend.serving.runtimes.base import Runtime
from txi_backend.serving.runtimes.slurm import folder as files
from txi_backend.serving.runtimes.slurm import node, scheduler, script
from txi_backend.serving.runtimes.slurm.job import Job, JobRecord, job_name
from txi_backend.serving.state import write_private

_PORT = 8000
"""What a plan and a printed script show. A job that txi submits picks free ports on its node."""


def _in_allocation(environ: Mapping[str, str]) -> bool:
    return "SLURM_JOB_ID" in environ


def _on_node(environ: Mapping[str, str]) -> bool:
    """Whether this process runs on its job's node. The shell that `salloc` starts is often on the login node."""
    return _in_allocation(environ) and "SLURMD_NODENAME" in environ


class SlurmRuntime(Runtime):
    @classmethod
    def trait_changes(cls, config: ServerConfig, environ: Mapping[str, str]) -> dict[str, Any]:
        container = config.slurm.container or ("none" if config.engine == "builtin" and not config.image else "")
        return {
            "uses_image": container != "none",
            "runs_entrypoint": container != "pyxis",
            "scheduled": not _in_allocation(environ),
            "submits": not _on_node(environ),
            "sees_gpus": _on_node(environ),
        }

    @classmethod
    def open(cls, address: str = "") -> Runtime:
        return node.NodeRuntime() if address == node.ADDRESS else cls()

    @classmethod
    def observe(cls, config: ServerConfig, host: Host) -> tuple[Host, Runtime]:
        if _on_node(host.environ):
            return node.NodeRuntime.observe(config, host)
        return replace(host, free_port=_PORT, spare_port=_PORT + 1), cls()

    @classmethod
    def adapt(cls, launch: Launch, config: ServerConfig, host: Host) -> Launch:
        if launch.image:
            launch = ApptainerRuntime.adapt(launch, config, host)
            if node.uses_pyxis(launch) and str(launch.image).endswith(SIF):
                raise InputError(f"Pyxis cannot run a {SIF} file. Drop slurm.container, or name another image.")
            if node.uses_pyxis(launch):
                node.pyxis_command(launch, [])  # This refuses a path that it cannot mount.
        if files.JOB_VARIABLE in host.environ or launch.engine == router.PROGRAM:
            return launch  # The rest was checked and said on the login node, and for the replicas.
        warnings = list(launch.warnings)
        if not _in_allocation(host.environ):
            _check_gpus(launch, config)
        elif idle := config.slurm.model_dump(exclude_defaults=True, exclude={"container"}):
            unused = f"slurm.{', slurm.'.join(idle)} has no effect: txi runs in the job that it is inside."
            warnings.append(Notice("ignored_setting", unused))
        return replace(launch, warnings=tuple(warnings))

    @classmethod
    def export(cls, form: str, launches: Sequence[Launch]) -> str:
        if len(launches) > 1:
            raise InputError(f"a script runs one server, and the matrix has {len(launches)}; pin one with --set")
        return script.server_script(launches[0], "txi", None)

    @classmethod
    def deployment(cls, form: str, launch: Launch, name: str) -> str:
        return script.server_script(launch, name, LONGEST_WORK_S)

    def prepare(self, launch: Launch, reporter: Reporter) -> None:
        if not shutil.which("sbatch"):
            raise LaunchError("sbatch is not on PATH. Run txi on a login node of the cluster, or use another runtime.")
        if launch.image:
            node.fetch_image(launch, reporter)

    def start(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> Job:
        work, folder = launch.work, files.jobs_folder() / lease.token
        assert work
        # The time that an endpoint may live begins when its job does.
        job = Job(folder, JobRecord(msgspec.structs.replace(lease, expires_at=None), work.serves))
        job.save()
        write_private(folder / files.WORK, pickle.dumps((work.call, work.callbacks, remembered())))
        write_private(folder / files.SCRIPT, _job_script(folder, launch).encode())
        for name in (files.ORDERS, files.EVENTS, files.ENDED, files.LOG):
            write_private(folder / name, b"")
        log = str(folder / files.LOG).replace("%", "%%")
        own = [f"--job-name={job_name(lease.token)}", f"--output={log}", "--open-mode=append", "--export=ALL"]
        if _in_allocation(os.environ):
            job.save(id=os.environ["SLURM_JOB_ID"], step=identify(_start_step(own, folder)))
        else:
            gpus = launch.gpu_count
            alone = work.is_one_of_several and not gpus  # Servers without GPUs of their own would disturb each other.
            settings, servers = launch.runtime_config, launch.replicas
            asked = scheduler.sbatch_options(settings, gpus, work.expected_s, alone=alone, servers=servers)
            job.save(id=scheduler.submit(asked, [*own, "--no-requeue"], folder / files.SCRIPT))
            job.asked = mask(shlex.join(asked))
        job.keep_alive()
        return job

    def instances(self, token: str | None = None) -> list[Job]:
        found = []
        for path in files.jobs_folder().glob(f"{token or '*'}/{files.RECORD}"):
            with suppress(OSError, msgspec.DecodeError):
                found.append(Job(path.parent, msgspec.json.decode(path.read_bytes(), type=JobRecord)))
        return found


def _check_gpus(launch: Launch, config: ServerConfig) -> None:
    """Refuse a choice of GPUs that the job could not follow."""
    asked, count = read_request(config), launch.gpu_count
    if launch.placement.vendor is None and (option := scheduler.gpu_option(config.slurm)):
        raise InputError(f"slurm.options has {option}, but the server is not asked to use a GPU. Add --gpus N.")
    for ask in filter(None, (asked.gpus, asked.device_ids) if count else ()):
        if ask.every or (ask.ids and set(ask.ids) != set(map(str, range(count)))):
            raise InputError(f"{ask.setting} cannot be asked of Slurm, which picks the GPUs. Say how many: --gpus N.")


def _job_script(folder: Path, launch: Launch) -> str:
    """The script holds no setting of the user's. They all reach the job through its private folder."""
    env = {
        files.JOB_VARIABLE: str(folder),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)),
    }
    lines = ["#!/bin/sh", *(f"export {name}={shlex.quote(value)}" for name, value in env.items())]
    if launch.placement.vendor == "amd":
        lines.append(node.ONE_AMD_MASK)
    program = [sys.executable, "-P", "-m", f"{__package__}.inside", str(folder)]
    return "\n".join([*lines, f"exec {shlex.join(program)}", ""])


def _start_step(options: Sequence[str], folder: Path) -> int:
    """Run the script on a node of the allocation that this shell holds, and return the pid of its `srun`."""
    command: list[Any] = ["srun", "--overlap", "--nodes=1", "--ntasks=1", *options, "/bin/sh", folder / files.SCRIPT]
    try:
        with (folder / files.LOG).open("ab") as log:
            step = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    except OSError as error:
        raise LaunchError(f"cannot run srun: {error.strerror}. Check that it runs by hand.") from None
    return step.pid
