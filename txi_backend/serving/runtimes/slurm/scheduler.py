"""Slurm's commands. A job is addressed by its name, which is known before it is submitted. Accounting is not used."""

import os
import re
import shlex
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from txi_backend.config.slurm import SlurmConfig, clock_seconds, clock_text, flag_of
from txi_backend.core.secrets import mask
from txi_backend.errors import InputError, LaunchError

_ANSWER_S = 120.0
_OVER = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_OVER |= {"TIMEOUT", "GONE"}
_FILTERS = re.compile(r"(SQUEUE|SCANCEL|SINFO)_.*|SBATCH_(WAIT|ARRAY_INX|ERROR)")
"""Variables that would hide a job from txi, or change what the commands print."""

_ADVICE = {
    r"time ?limit|MaxWall": "Lower server.slurm.time, or name another partition; `sinfo` shows their limits.",
    r"account": "Set server.slurm.account to one of yours that may use the partition; `sshare -U` lists them.",
    r"gres|generic resource|TRES": (
        "Change --gpus, or name a partition that has GPUs; `sinfo -o '%P %G'` shows them. If the site wants another "
        "form, give it in server.slurm.options, such as --gpus-per-node=1 or --gres=gpu:h100:1."
    ),
    r"node config|PartitionConfig|NodeLimit|CPU|processors|memory|MaxMem|feature|constraint|node name": (
        "No node has what the job asks for; `sinfo -o '%P %N %c %m %G %f'` shows what they have. Change --gpus, "
        "server.slurm.partition, or --cpus-per-task, --mem and the like in server.slurm.options."
    ),
    r"dependency": "A job that it depends on has failed; change --dependency in server.slurm.options.",
    r"partition": "Set server.slurm.partition to one that `sinfo` lists.",
    r"qos": "Change the job's size, or give another --qos in server.slurm.options.",
    r"option|invalid": "Correct server.slurm.options; `sbatch --help` lists them.",
}
_HOPELESS = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+|DependencyNeverSatisfied"
)
"""The reasons with which a job waits for ever. Slurm accepts such a job unless the site enforces its limits.

PartitionNodeLimit is not one of them, since it also stands for nodes that are down or drained.
"""
_USUAL_TIME_S = 4 * 3600.0
_CPUS_PER_GPU = 4
_GPU_FLAGS = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")


@dataclass(frozen=True)
class JobStatus:
    state: str
    """As Slurm names it, or GONE for a job that it has forgotten."""
    reason: str = ""
    left_s: float | None = None

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    @property
    def is_hopeless(self) -> bool:
        return self.state == "PENDING" and bool(_HOPELESS.fullmatch(self.reason))


def advice_on(refusal: str) -> str:
    found = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, refusal, re.IGNORECASE))
    return next(found, "Check server.slurm against your site's rules.")


def submit(asked: Sequence[str], own: Sequence[str], script: Path) -> str:
    """Submit the script, and return the job's id. Options go on the command line, where they win over SBATCH_*."""
    done = _run("sbatch", "--parsable", *asked, *own, str(script))
    if found := re.search(r"^(\d+)(;\S+)?$", done.stdout, re.MULTILINE):
        return found[1]
    said = _said(done)
    if re.search("contact slurm controller|timed out|configuration source|configuration file", said):
        raise LaunchError(f"Slurm does not answer:\n{said}\nCheck that `sinfo` works on this machine, and try again.")
    raise InputError(f"Slurm refused the job:\n{said}\nIt asked for {mask(shlex.join(asked))}\n{advice_on(said)}")


def status(name: str) -> JobStatus:
    return _status(f"--name={name}", f"--user={os.getuid()}")


def own_status() -> JobStatus:
    """The status of the job that this process runs in."""
    return _status(f"--jobs={os.environ['SLURM_JOB_ID']}")


def cancel(name: str) -> None:
    _ask("scancel", f"--name={name}", f"--user={os.getuid()}")


def longest_time_s(partition: str | None) -> float | None:
    """The time limit of these partitions, or of the default one. None if it has none, or is unknown."""
    wanted = (partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
    rows = (line.partition("|") for line in _run("sinfo", "--noheader", "--format=%P|%l").stdout.splitlines())
    limits = [limit for name, _, limit in rows if name.rstrip("*") in wanted or (name.endswith("*") and not wanted[0])]
    return min(filter(None, map(clock_seconds, limits)), default=None)


def _status(*which: str) -> JobStatus:
    for line in _ask("squeue", "--noheader", "--all", "--states=all", "--format=%T|%L|%r", *which).splitlines():
        if line.count("|") >= 2:
            state, left, reason = line.strip().split("|", 2)
            return JobStatus(state, "" if reason == "None" else reason, clock_seconds(left))
    return JobStatus("GONE")


def _ask(*command: str) -> str:
    if (done := _run(*command)).returncode:
        raise LaunchError(f"{command[0]} failed:\n{_said(done)}\nCheck that `sinfo` works, and try again.")
    return done.stdout


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not _FILTERS.fullmatch(name)}
    try:
        # In a session of its own, so that the terminal's Ctrl-C does not end the command that is cleaning up.
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_S,
            start_new_session=True,
        )
    except OSError as error:
        raise LaunchError(
            f"cannot run {command[0]}: {error.strerror}. Run txi on a login node of the cluster, with Slurm on PATH."
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"{command[0]} gave no answer in {_ANSWER_S:g} s. Check `sinfo`, and try again.") from None


def _said(done: subprocess.CompletedProcess[str]) -> str:
    return "\n".join(f"  {mask(line)}" for line in (done.stderr or done.stdout).strip().splitlines()[-8:])


def sbatch_options(
    settings: SlurmConfig, gpus: int, expected_s: float | None, *, alone: bool = False, servers: int = 1
) -> list[str]:
    """txi's options, less those that the user's replace, and then the user's. `alone` asks for a whole node."""

    def unless(replacing: Collection[str], option: str) -> list[str]:
        return [] if any(flag_of(given) in replacing for given in settings.options) else [option]

    options = [f"--{name}={value}" for name in ("partition", "account") if (value := getattr(settings, name))]
    options += [f"--time={settings.time or _time_within_partition(settings, expected_s or _USUAL_TIME_S)}"]
    options += unless(("--nodes", "-N"), "--nodes=1") + unless(("--ntasks", "-n"), "--ntasks=1")
    # Slurm's default is one core, which the server and the load would have to share.
    cpus = _CPUS_PER_GPU * max(gpus, servers)
    options += unless(("--cpus-per-task", "-c", "--cpus-per-gpu"), f"--cpus-per-task={cpus}")
    if gpus:
        options += unless(_GPU_FLAGS, f"--gres=gpu:{gpus}")
    if alone:
        options += unless(("--exclusive", "--oversubscribe", "-s"), "--exclusive")
    return options + settings.options


def _time_within_partition(settings: SlurmConfig, wanted_s: float) -> str:
    with suppress(LaunchError):  # A script may be written where there is no Slurm.
        wanted_s = min(wanted_s, longest_time_s(settings.partition) or wanted_s)
    return clock_text(wanted_s)


def gpu_option(settings: SlurmConfig) -> str | None:
    """The user's option that asks for GPUs, if there is one."""
    asking = (option for option in settings.options if flag_of(option) in _GPU_FLAGS)
    return next((option for option in asking if flag_of(option) != "--gres" or "gpu" in option.partition("=")[2]), None)
