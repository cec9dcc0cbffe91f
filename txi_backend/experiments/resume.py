"""Picks a run up where its folder ends."""

import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from txi_backend.api.trial import CUT_SHORT, Trial
from txi_backend.errors import InputError
from txi_backend.measuring.reports import folder as files


class _Staged(msgspec.Struct):
    stage: int


def latest_folder(fingerprints: Collection[str], *, matrix: bool) -> Path:
    """The newest default folder that holds some of these runs and no other."""
    for folder in sorted(Path("txi-runs").glob("*"), reverse=True):
        reports = list(folder.glob(f"*/{files.REPORT}" if matrix else files.REPORT))
        with suppress(InputError):
            if reports and all(files.load_report(report).fingerprint in fingerprints for report in reports):
                return folder
    raise InputError("txi-runs holds no run of this config to resume; give its folder with --out, or drop --resume")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Resuming cuts files short, so it must not meet a run that is still writing them."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another txi is still writing {folder}; wait for it, or stop it first") from None
        yield
    finally:
        os.close(descriptor)


def take_up(trial: Trial) -> None:
    """Give a fresh trial its folder's finished stages, and drop what an unfinished stage left there."""
    if (trial.folder / files.REPORT).exists():
        earlier = files.load_report(trial.folder)
        if earlier.fingerprint != trial.report.fingerprint:
            raise InputError(f"{trial.folder} holds a run of another config; repeat the same command, or drop --resume")
        earlier.folder = trial.report.folder
        if earlier.complete:
            trial.report = earlier
            return
        trial.report.stages = [stage for stage in earlier.stages if CUT_SHORT not in stage.warnings]
    elif (trial.folder / files.CONFIG).exists() and not (trial.folder / files.RECORDS).exists():
        raise InputError(f"{trial.folder} holds no run to resume; check --out")
    trial.folder.mkdir(parents=True, exist_ok=True)
    (trial.folder / files.RECORDS).touch()
    for name in (files.RECORDS, files.SAMPLES, files.OUTPUTS):
        _truncate(trial.folder / name, len(trial.report.stages))


def _truncate(path: Path, stages: int) -> None:
    """Stages are appended in order, so the finished ones are a prefix of the file."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        size = 0
        with suppress(msgspec.DecodeError):
            for line in file:
                if not line.endswith(b"\n") or msgspec.json.decode(line, type=_Staged).stage >= stages:
                    break
                size += len(line)
        file.truncate(size)
