"""A tune's folder: finding or making it, a run folder for each trial, and best.yaml."""

import itertools
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from txi_backend.config.deployed import best_settings
from txi_backend.config.saving import config_yaml
from txi_backend.config.server import ServerConfig
from txi_backend.core.own_files import is_tune
from txi_backend.errors import InputError
from txi_backend.measuring.reports.deploy import TUNE_HEADING
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.best_file import replace_best
from txi_backend.measuring.store.tune_result import BEST, TUNE, Setup, TuneTrial, load_tune
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.tuning.answer_check import RECORDING
from txi_backend.tuning.candidates import Candidates


def new_folder(out: Path | None, model: str) -> Path:
    if out and is_tune(out / TUNE):
        raise InputError(f"{out} already holds a tune; go on with --resume, or give --out a new folder")
    for name in (TUNE, BEST, RECORDING) if out else ():
        if out and (out / name).exists():
            raise InputError(f"{out} holds a {name} that the tune would overwrite; give --out a new or empty folder")
    return files.create_folder(out, f"tune-{Path(model).name}", {})


def earlier_folder(out: Path | None, fingerprint: str) -> Path | None:
    """The folder of the tune to resume. None if `out` holds no tune yet, so that a job may always pass --resume."""
    if out and not (out / TUNE).exists():
        return None
    if out and load_tune(out).fingerprint != fingerprint:
        raise InputError(f"{out} holds a tune of another config; repeat the same command, or drop --resume")
    for folder in [out] if out else sorted(Path("txi-runs").glob("*"), reverse=True):
        with suppress(InputError):
            if load_tune(folder).fingerprint == fingerprint:
                return folder
    raise InputError("txi-runs holds no tune of this config to resume; give its folder with --out, or drop --resume")


def open_trial(root: Path, number: int, variant: Variant, entry: TuneTrial, *, kept: bool) -> Trial:
    """A trial with a new run folder. A tune that was killed may have left one with the same name, which stays."""
    setup = files.folder_name("", entry.settings) if entry.settings else "default"
    name = f"{number:02}-{'confirm-' * entry.confirms}{setup}"
    names = itertools.chain([name], (f"{name}-{again}" for again in itertools.count(2)))
    folder = next(root / name for name in names if not (root / name).exists())
    folder.mkdir()
    (folder / files.RECORDS).touch()
    entry.folder = folder.name
    return Trial(replace(variant, settings=entry.settings or {"setup": "default"}), folder, kept=kept)


def discard_if_unused(trial: Trial, entry: TuneTrial) -> None:
    """Remove the folder of a trial that was cut short before its server was ready."""
    if not (trial.folder / files.REPORT).exists():
        with suppress(OSError):
            (trial.folder / files.RECORDS).unlink()
            trial.folder.rmdir()
        entry.folder = None


def save_best(root: Path, candidates: Candidates, best: Setup, trial: TuneTrial) -> Path | None:
    """Write the winner's whole config. Returns where a best.yaml that the user had edited is kept, if it had to move.

    As a benchmark, the config searches for the capacity again, starting from this one.
    """
    chosen = {key.removeprefix("server."): value for key, value in trial.resolved.items()}
    server = candidates.variant(best.settings).run.server
    assert isinstance(server, ServerConfig)
    by = candidates.baseline.variant.run.load.search_by
    load = {f"load.{by}": [getattr(best.capacity, by)]} | candidates.price_of(best.settings, best.gpus)
    run = candidates.variant(best.settings | best_settings(chosen, server.engine_args, trial.in_flight) | load).run
    return replace_best(root, TUNE_HEADING + config_yaml(run))
