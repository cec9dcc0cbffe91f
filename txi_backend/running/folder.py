"""The folder that a command writes: one run's own, or one with a run folder per variant. A resume picks it up again."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.config.run import RunConfig
from txi_backend.config.saving import fingerprints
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


@dataclass
class ResultsFolder:
    """Gives each variant a trial with a run folder. A variant without settings is a single run, which gets `root`."""

    root: Path
    kept: bool
    trials: list[Trial] = field(default_factory=list)

    def trial_of(self, variant: Variant) -> Trial:
        """The variant's trial. A variant that was not known in advance gets the next folder."""
        known = next((trial for trial in self.trials if trial.variant is variant), None)
        return known or self.add([variant])[0]

    def add(self, variants: Sequence[Variant], *, are_all: bool = False) -> list[Trial]:
        """Make or resume these variants' run folders. With `are_all`, any other run in `root` is refused."""
        digits = max(2, len(str(len(variants))))
        folders = [
            self.root / f"{number:0{digits}}-{files.folder_name('', each.settings)}" if each.settings else self.root
            for number, each in enumerate(variants, len(self.trials) + 1)
        ]
        if are_all and (others := {*files.runs_in(self.root, 0), *files.runs_in(self.root)} - set(folders)):
            raise InputError(f"{min(others)} is a run of another config; repeat the same command, or drop --resume")
        trials = [
            Trial(variant, folder, _earlier_report(folder, variant.run), kept=self.kept)
            for variant, folder in zip(variants, folders, strict=True)
        ]
        if is_matrix := self.root not in folders:
            files.check_replaceable(self.root / files.PAGE)
        # Nothing is written until here, where every folder is known to be unused or this run's own.
        for trial in trials:
            trial.folder.mkdir(exist_ok=True)
            if not trial.report.complete:
                (trial.folder / files.RECORDS).touch()
            if is_matrix and not (trial.folder / files.REPORT).exists():
                files.save_report(trial.folder, trial.report)
        if is_matrix and trials and files.is_empty(self.root / files.RECORDS):
            (self.root / files.RECORDS).unlink()  # It marked the folder as taken, which the variants' folders do now.
        self.trials += trials
        return trials


@contextmanager
def open_results(
    out: Path | None,
    known: Sequence[Variant],
    naming: Mapping[str, Any],
    *,
    resume: bool = False,
    kept: bool = True,
    temporary_in: Path | None = None,
) -> Iterator[ResultsFolder]:
    """Create or resume the folder, and lock it. `known` holds all the variants, or none if a generator makes them.

    At the end, a matrix gets its page and its winner's config. An empty single run leaves no files,
    so that the same `out` works again.
    """
    with ExitStack() as stack:
        if not (out or kept):  # Records always go through a file, so that memory stays bounded.
            out = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="txi-", dir=temporary_in)))
        is_matrix, is_new = not known or bool(known[0].settings), not (out and out.exists())
        if resume:
            root = out or latest_folder({mark for each in known for mark in fingerprints(each.run)}, matrix=is_matrix)
            root.mkdir(parents=True, exist_ok=True)
        else:
            root = files.create_folder(out, "matrix" if is_matrix else known[0].run.server.model_name, naming)
        if is_new:
            stack.callback(_remove_if_empty, root)
        busy = InputError(f"another txi is still writing {root}; wait for it, or stop it first")
        stack.enter_context(locked(root, busy=busy))  # A resume cuts files short, so it must not meet a live run.
        results = ResultsFolder(root, kept)
        results.add(known, are_all=resume and bool(known))
        try:
            yield results
        finally:
            if is_matrix and kept and results.trials:
                if known:  # Whoever generates variants has its own idea of the best.
                    save_winner(root, rank([trial.report for trial in results.trials]))
                write_page([trial.folder for trial in results.trials], root / files.PAGE)
            elif all(trial.is_empty for trial in results.trials) and not (is_matrix and resume):
                for name in (*files.STORED, files.PAGE):
                    (root / name).unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def latest_folder(wanted: Collection[str], *, matrix: bool) -> Path:
    """The newest default folder that holds runs with these fingerprints, and no other."""
    for folder in sorted(Path("txi-runs").glob("*"), reverse=True):
        reports = files.runs_in(folder, int(matrix))
        with suppress(InputError):
            if reports and all(files.load_report(report).fingerprint in wanted for report in reports):
                return folder
    raise InputError("txi-runs holds no run of this config to resume; give its folder with --out, or drop --resume")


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
    if earlier.fingerprint not in fingerprints(run):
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
