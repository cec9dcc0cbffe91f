"""The folder that a command writes: one run's own, or one with a run folder per trial. A resume picks it up again."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.config.run import RunConfig
from txi_backend.config.saving import fingerprint
from txi_backend.core.files import locked
from txi_backend.core.own_files import is_saved_config
from txi_backend.errors import InputError
from txi_backend.measuring.compare.ranking import rank
from txi_backend.measuring.reports.deploy import save_winner
from txi_backend.measuring.reports.html import write_page
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.records import Record, Sample
from txi_backend.measuring.store.results import Report
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.serving.state import state_dir, write_private


@contextmanager
def open_folder(
    out: Path | None,
    name: str,
    naming: Mapping[str, Any],
    *,
    resume: Callable[[Path], bool] | None = None,
    kept: bool = True,
    shared: bool = False,
) -> Iterator[Path]:
    """Create the folder of a run, a matrix or a tune, or find the one to resume, and lock it.

    Without `out`, a new one is named after `name` and the settings in `naming`, and the one to resume is the newest
    that `resume` knows as its own. If it is not `kept`, it is temporary, and then `shared` with a batch job's node.
    """
    with ExitStack() as stack:
        if not (out or kept):  # Records always go through a file, so that memory stays bounded.
            if shared:
                write_private(state_dir() / "runs" / ".made", b"")
            temporary = tempfile.TemporaryDirectory(prefix="txi-", dir=state_dir() / "runs" if shared else None)
            out = Path(stack.enter_context(temporary))
        is_new = not (out and out.exists())
        if resume:
            root = out or latest_folder(resume)
            root.mkdir(parents=True, exist_ok=True)
        else:
            root = files.create_folder(out, name, naming)
        if is_new:
            stack.callback(_remove_if_empty, root)
        busy = InputError(f"another txi is still writing {root}; wait for it, or stop it first")
        stack.enter_context(locked(root, busy=busy))  # A resume cuts files short, so it must not meet a live run.
        yield root


def latest_folder(is_own: Callable[[Path], bool]) -> Path:
    for folder in sorted(Path("txi-runs").glob("*"), reverse=True):
        with suppress(InputError):
            if is_own(folder):
                return folder
    raise InputError("txi-runs holds no run of this config to resume; give its folder with --out, or drop --resume")


def drop_marker(root: Path) -> None:
    """An empty records file marks a new folder as taken, until a matrix or a tune has put its own files there."""
    if files.is_empty(root / files.RECORDS):
        (root / files.RECORDS).unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def open_results(
    out: Path | None,
    variants: Sequence[Variant],
    naming: Mapping[str, Any],
    *,
    resume: bool = False,
    kept: bool = True,
    shared: bool = False,
) -> Iterator[tuple[Path, list[Trial]]]:
    """Open the folder of these variants, with a trial for each. A variant without settings is a single run.

    At the end, a matrix gets its page and its winner's config. An empty single run leaves no files,
    so that the same `out` works again.
    """
    is_matrix = bool(variants[0].settings)
    name = "matrix" if is_matrix else variants[0].run.server.model_name
    is_own = partial(holds_only, variants) if resume else None
    with open_folder(out, name, naming, resume=is_own, kept=kept, shared=shared) as root:
        trials = _open_trials(root, variants, resume=resume, kept=kept)
        try:
            yield root, trials
        finally:
            if is_matrix and kept:
                save_winner(root, rank([trial.report for trial in trials]))
                write_page([trial.folder for trial in trials if trial.folder], root / files.PAGE)
            elif all(trial.is_empty for trial in trials) and not (is_matrix and resume):
                for file in (*files.STORED, files.PAGE):
                    (root / file).unlink(missing_ok=True)


def holds_only(variants: Sequence[Variant], folder: Path) -> bool:
    """Whether the folder holds runs of these variants, and no other."""
    wanted = {fingerprint(variant.run) for variant in variants}
    runs = files.runs_in(folder, int(bool(variants[0].settings)))
    return bool(runs) and all(files.load_report(run).fingerprint in wanted for run in runs)


def _open_trials(root: Path, variants: Sequence[Variant], *, resume: bool, kept: bool) -> list[Trial]:
    """Make or resume the variants' run folders. A resume refuses any other run in `root`."""
    digits = max(2, len(str(len(variants))))
    folders = [
        root / f"{number:0{digits}}-{files.folder_name('', each.settings)}" if each.settings else root
        for number, each in enumerate(variants, 1)
    ]
    if resume and (others := {*files.runs_in(root, 0), *files.runs_in(root)} - set(folders)):
        raise InputError(f"{min(others)} is a run of another config; repeat the same command, or drop --resume")
    trials = [
        Trial(variant, folder, _earlier_report(folder, variant.run), kept=kept)
        for variant, folder in zip(variants, folders, strict=True)
    ]
    if is_matrix := root not in folders:
        files.check_replaceable(root / files.PAGE)
    # Nothing is written until here, where every folder is known to be unused or this run's own.
    for trial, folder in zip(trials, folders, strict=True):
        folder.mkdir(exist_ok=True)
        if not trial.report.complete:
            (folder / files.RECORDS).touch()
        if is_matrix and not (folder / files.REPORT).exists():
            files.save_report(folder, trial.report)
    if is_matrix:
        drop_marker(root)
    return trials


class _Output(msgspec.Struct):
    stage: int
    id: int
    output: object


def _earlier_report(folder: Path, run: RunConfig) -> Report | None:
    """The report of an earlier attempt at this run. Refuses a folder with files that are not provably the run's own."""
    if not files.is_run(folder):
        files.check_unused(folder)
        return None
    earlier = files.load_report(folder)
    if earlier.fingerprint != fingerprint(run):
        raise InputError(f"{folder} holds a run of another config; repeat the same command, or drop --resume")
    if not earlier.complete or earlier.variant:  # --verify opens a finished variant again.
        files.check_replaceable(folder / files.PAGE)
        if (config := folder / files.CONFIG).exists() and not is_saved_config(config):
            raise InputError(f"{config} is not a file that txi wrote; move it away, or drop --resume")
        _check_lines(folder / files.RECORDS, Record)
        _check_lines(folder / files.SAMPLES, Sample)
        if run.workload.save_outputs:
            _check_lines(folder / files.OUTPUTS, _Output)
    return earlier


def _check_lines(path: Path, kind: type) -> None:
    """Refuse a file whose first line txi did not write, since a resume would cut it short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        line = file.readline()
        if line.endswith(b"\n") or not b'{"stage":'.startswith(line[:9]):  # Otherwise it is empty, or a crash tore it.
            try:
                msgspec.json.decode(line, type=kind)
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise InputError(f"{path} is not a file that txi wrote; move it away, or drop --resume") from None
