"""What a tune keeps in its folder: a run folder for each trial."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from txi_backend.core.own_files import is_tune
from txi_backend.errors import InputError
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import BEST, TUNE, TuneTrial, telling
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.tuning.checks import RECORDING


def check_unused(out: Path) -> None:
    if is_tune(out / TUNE):
        raise InputError(f"{out} already holds a tune; go on with --resume, or give --out a new folder")
    for name in (TUNE, BEST, RECORDING):
        if (out / name).exists():
            raise InputError(f"{out} holds a {name} that the tune would overwrite; give --out a new or empty folder")


def earlier_reports(root: Path, trials: Sequence[TuneTrial]) -> dict[int, Report]:
    """The reports of the trials before a resume, by their numbers. The user may have removed some."""
    reports: dict[int, Report] = {}
    for trial in trials:
        with suppress(InputError):
            reports |= {trial.number: files.load_report(root / trial.folder)} if trial.folder else {}
    return reports


def open_trial(root: Path | None, variant: Variant, trial: TuneTrial, *, kept: bool) -> Trial:
    """The trial with a new run folder in `root`. A tune that was killed may have left one of that name, which stays."""
    setup = files.folder_name("", telling(trial.settings)) if trial.settings else "default"
    name = trial.folder = f"{trial.number:02}-{'confirm-' * trial.confirms}{setup}"
    folder = None
    if root:
        names = itertools.chain([name], (f"{name}-{again}" for again in itertools.count(2)))
        folder = next(root / name for name in names if not (root / name).exists())
        folder.mkdir()
        (folder / files.RECORDS).touch()
        trial.folder = folder.name
    return Trial(replace(variant, settings=trial.settings or {"setup": "default"}), folder, kept=kept)


def discard_if_unused(run: Trial, trial: TuneTrial) -> None:
    """Remove the folder of a trial that was cut short before its server was ready."""
    if run.folder and not (run.folder / files.REPORT).exists():
        with suppress(OSError):
            (run.folder / files.RECORDS).unlink()
            run.folder.rmdir()
        trial.folder = None
