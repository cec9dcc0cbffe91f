"""Creates and finds run folders, and reads and writes their files."""

import itertools
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.config.base import is_utf8
from txi_backend.core.files import write_atomically
from txi_backend.core.own_files import is_page, is_report, is_tune
from txi_backend.core.secrets import mask, mask_tree
from txi_backend.errors import InputError
from txi_backend.measuring.store.naming import NAME
from txi_backend.measuring.store.records import Record, Sample
from txi_backend.measuring.store.results import FORMAT, Report
from txi_backend.measuring.store.tune_result import BEST, TUNE
from txi_backend.measuring.store.upgrade import upgrade_report, upgraded

REPORT = "report.json"
PAGE = "report.html"
HISTORY_PAGE = "history.html"
RECORDS = "requests.jsonl"
SAMPLES = "samples.jsonl"
OUTPUTS = "outputs.jsonl"
LOG = "server.log"
CONFIG = "config.yaml"
STORED = (REPORT, RECORDS, SAMPLES, OUTPUTS, LOG, CONFIG)
"""The files of a run that cannot be generated again."""


def folder_name(model: str, settings: Mapping[str, Any]) -> str:
    """A name like `<model>-<setting>-<value>`, in characters that every file system and shell takes unquoted."""
    parts = [mask(model).rstrip("/").rpartition("/")[2][:60]]
    for name, value in mask_tree(dict(settings)).items():
        text = "_".join(map(str, value)) if isinstance(value, list) else str(value).rstrip("/").rpartition("/")[2]
        parts += ["" if name == NAME else name.rpartition(".")[2], "default" if value is None else text[:40]]
    return re.sub(r"[^A-Za-z0-9._]+", "-", "-".join(parts))[:140].strip("-.") or "run"


def create_folder(out: Path | None, model: str, settings: Mapping[str, Any]) -> Path:
    """Create a new run's folder. An empty records file claims it, so that only one of two racing runs gets it."""
    folder = out or Path("txi-runs")
    if not is_utf8(whole := str(folder.absolute())):
        raise InputError(f"cannot keep the run in {whole!a}, which is not valid UTF-8; give --out another folder")
    try:
        if out is None:
            folder = _unused(folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{folder_name(model, settings)}")
        folder.mkdir(parents=True, exist_ok=True)
        if is_run(folder) or is_empty(folder / RECORDS) or runs_in(folder):
            raise InputError(f"{folder} already holds a run; give --out a new folder, or remove that one")
        check_unused(folder)
        (folder / RECORDS).touch(exist_ok=False)
    except OSError as error:
        reason = "it is taken" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot keep the run in {folder}: {reason}; give --out a new or empty folder") from None
    return folder


def is_run(folder: Path) -> bool:
    return is_report(folder / REPORT)


def runs_in(folder: Path, depth: int = 1) -> list[Path]:
    """The run folders that lie this many levels below a folder."""
    return sorted(file.parent for file in folder.glob("*/" * depth + REPORT) if is_report(file))


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite a file. Without a report, such a file is taken to be the user's.

    An empty records file is allowed, since that is all that a run has written while its server is starting.
    """
    for name in (*STORED, PAGE):
        if os.path.lexists(folder / name) and not (name == RECORDS and is_empty(folder / name)):
            raise InputError(f"{folder} holds a {name} that the run would overwrite; give --out a new or empty folder")


def is_empty(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and path.stat().st_size == 0


def has_records(folder: Path) -> bool:
    return (folder / RECORDS).exists() and not is_empty(folder / RECORDS)


def check_replaceable(path: Path) -> None:
    """Refuse to write a page or an export over a run's or a tune's own file, or over a user's own page."""
    if path.name in STORED and path.exists() and is_run(path.parent) and (path.parent / RECORDS).exists():
        raise InputError(f"{path} is part of a run, and would be lost; give --out another file")
    if path.name in (TUNE, BEST) and path.exists() and is_tune(path.with_name(TUNE)):
        raise InputError(f"{path} is part of a tune, and would be lost; give --out another file")
    if path.name in (PAGE, HISTORY_PAGE) and path.is_file() and not (is_empty(path) or is_page(path)):
        raise InputError(f"{path} is not a page that txi wrote, and would be lost; move it away")


class _Staged(msgspec.Struct):
    stage: int


def drop_stages(path: Path, kept: int) -> None:
    """Cut a file of lines after its first `kept` stages. Stages are appended in order, and a crash may tear the end."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        size = 0
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                if msgspec.json.decode(line, type=_Staged).stage >= kept:
                    break
            size += len(line) if line.endswith(b"\n") else 0
        file.truncate(size)


def _unused(base: Path) -> Path:
    base.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = base, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = base.with_name(f"{base.name}-{next(numbers)}")


def save_report(folder: Path, report: Report) -> None:
    encoded = msgspec.json.encode(mask_tree(report.to_dict()))
    write_atomically(folder / REPORT, msgspec.json.format(encoded), b"\n")


class _Versioned(msgspec.Struct):
    format: int


def load_report(path: str | os.PathLike[str]) -> Report:
    """Load the report of a saved run, given its folder or its report.json."""
    file = Path(path, REPORT) if Path(path).is_dir() else Path(path)
    try:
        data = file.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
            raise InputError(f"{file} has format {version}, and this txi reads up to {FORMAT}; upgrade txi-backend")
        report = upgraded(data, Report, upgrade_report)
        if not is_report(file):
            raise InputError(f"{file} is not a txi report; give a folder that `txi bench` wrote")
        vars(report)["loaded_from"] = file.absolute().parent  # Its own `folder` says where it was first written.
        return report
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; give a folder that `txi bench` wrote") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{file} is not a txi report ({error}); give a folder that `txi bench` wrote") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file} is cut short or is not JSON ({error}); copy it again, or repeat the run") from None


def load_reports(*paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Report]:
    """Load the runs at these paths, oldest first. Each is a run, a matrix, a tune, or a folder of any of them."""
    given = [Path(each) for path in paths for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    files: dict[Path, Path] = {}
    for path in given or [Path("txi-runs")]:
        if not (found := report_files(path)):
            raise InputError(f"{path} holds no run; give a folder that `txi bench` wrote")
        files |= {file.resolve(): file for file in found}
    return sorted(map(load_report, files.values()), key=lambda report: report.started_at or "")


def report_files(path: Path) -> list[Path]:
    """The reports in a folder, down to those of the matrices in it."""
    if not path.exists():
        raise InputError(f"{path} does not exist; give a folder that `txi bench` wrote")
    return [path] if path.is_file() else sorted(run / REPORT for depth in range(3) for run in runs_in(path, depth))


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """The run folders at these paths. Each is a run, a run's report.json, or a folder of runs such as a matrix."""
    runs: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist; give a folder that `txi bench` wrote")
        folder = path.parent if path.name == REPORT and path.is_file() else path
        if not (found := [folder] if is_run(folder) else runs_in(folder)):
            reason = f"its {REPORT} is not a txi report" if (folder / REPORT).exists() else f"no {REPORT} is in it"
            raise InputError(f"{path} is not a run: {reason}; give a folder that `txi bench` wrote")
        for run in found:
            runs.setdefault(run.resolve(), run)
    return list(runs.values())


def stage_records(folder: Path, stages: int, one_in: int = 1) -> Iterator[tuple[int, Iterator[Record]]]:
    """Yield each stage's index and records. A stage that was under way at a crash is in no report, and is left out."""
    if (folder / RECORDS).is_file():
        every = read_records(folder / RECORDS, one_in=one_in)
        for index, records in itertools.groupby(every, lambda record: record.stage):
            if 0 <= index < stages:
                yield index, records


def append_samples(folder: Path, samples: Iterable[Sample]) -> None:
    with (folder / SAMPLES).open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(list(samples)))


def read_samples(folder: Path) -> list[Sample]:
    """A run's samples. A line that a crash cut short is left out."""
    samples = []
    with suppress(FileNotFoundError), (folder / SAMPLES).open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                samples.append(msgspec.json.decode(line, type=Sample))
    return samples


def repeat_command(folder: Path) -> str:
    return f"txi bench -c {shlex.quote(str(folder / CONFIG))}"


def read_records(path: Path, *stages: int, one_in: int = 1) -> Iterator[Record]:
    """Yield a file's records, or only those of some stages. A last line that a crash cut short is left out.

    With `one_in`, only that share of the requests that succeeded is read, and all the others.
    """
    decode = msgspec.json.Decoder(Record).decode
    ours = tuple(b'{"stage":%d,' % stage for stage in stages)
    try:
        with path.open("rb", buffering=2**20) as lines:
            for number, line in enumerate(lines, 1):
                if number % one_in and line.find(b'"error":null', 0, 400) > 0:
                    continue
                # Skip the lines of other stages without decoding them, if they are laid out as txi writes them.
                if ours and not line.startswith(ours) and line[:9] == ours[0][:9] and line[9:10].isdigit():
                    continue
                try:
                    record = decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    if not line.endswith(b"\n") or line.isspace():
                        continue
                    raise InputError(f"{path}, line {number}, is not a request record ({error}); remove it") from None
                if not stages or record.stage in stages:
                    yield record
    except OSError as error:
        raise InputError(f"cannot read the records in {path}: {error.strerror}") from None
