"""Where `txi report` and `txi history` write a page or an export of saved runs. Neither replaces a run's own file."""

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from txi_backend.core.files import write_atomically
from txi_backend.core.own_files import MARKDOWN_MARK, is_export, is_tune
from txi_backend.core.types import Progress, Say
from txi_backend.errors import InputError
from txi_backend.measuring.reports.exports import export, export_files, tune_markdown
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.tune_result import BEST, TUNE, load_tune

if TYPE_CHECKING:
    from txi_backend.measuring.compare.history import History


def run_folders(runs: list[Path], out: Path | None) -> list[Path]:
    """The run folders that these paths name. Refuses an `out` that is one of their files."""
    folders = files.find_runs(runs)
    if out and out.resolve() in {(folder / name).resolve() for folder in folders for name in files.STORED}:
        raise InputError(f"{out} is part of the run, and would be lost; give --out another file")
    return folders


def tune_folder(runs: list[Path], out: Path | None) -> Path | None:
    """The folder of the tune that these paths name, if they name one alone. Refuses an `out` that is its result."""
    folder = runs[0].parent if runs[0].name == TUNE else runs[0]
    if len(runs) > 1 or not is_tune(folder / TUNE):
        return None
    if out and out.resolve() in {(folder / name).resolve() for name in (TUNE, BEST)}:
        raise InputError(f"{out} is part of the tune, and would be lost; give --out another file")
    return folder


def tune_export(form: str, folder: Path) -> str:
    """A tune's decision as Markdown, or its tune.json on one line."""
    return (
        tune_markdown(folder)
        if form == "markdown"
        else msgspec.json.encode(load_tune(folder).to_dict()).decode() + "\n"
    )


def write_tune_export(form: str, folder: Path, out: Path, say: Say) -> None:
    name = "report.md" if form == "markdown" else "tune.jsonl"
    write_texts({out / name if _is_folder(out) else out: tune_export(form, folder)}, out, say)


def page_path(runs: list[Path], out: Path | None) -> Path | None:
    """Where the page goes: to `out`, or beside the only path that was given. None for several paths without `out`."""
    if out:
        page = out / files.PAGE if _is_folder(out) else out
        page.parent.mkdir(parents=True, exist_ok=True)
        return page
    return (runs[0] if runs[0].is_dir() else runs[0].parent) / files.PAGE if len(runs) == 1 else None


def history_path(history: "History", out: Path, form: str) -> Path:
    """The file for a history in this format: `out` itself, or one in that folder."""
    suffix = {"text": "html", "markdown": "md"}.get(form, form)
    file = out / f"history.{suffix}" if _is_folder(out) else out
    if file.suffix in {".html", ".md", ".csv", ".json"} - {f".{suffix}"}:
        raise InputError(f"{file} would hold {suffix}; give --format, or another name")
    run_folders([Path(run.folder) for trend in history.trends for run in trend.runs], file)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def write_export(form: str, folders: list[Path], out: Path, say: Say, progress: Progress) -> None:
    """Export the runs into one file, or into a folder as the files that the format has."""
    if _is_folder(out):
        texts = {out / name: text for name, text in export_files(form, folders, progress).items()}
    else:
        texts = {out: export(form, folders, progress)}
        if form == "optimum" and texts[out].count("\n") > 1:
            raise InputError("optimum-benchmark's file holds one stage, and there are several; give --out a folder")
    write_texts(texts, out, say)


def write_texts(texts: dict[Path, str], out: Path, say: Say) -> None:
    """Write these files. Unless `out` itself names it, a file is replaced only if txi wrote it."""
    for path in texts:
        files.check_replaceable(path)
        if path != out and path.exists() and not (files.is_empty(path) or is_export(path)):
            raise InputError(f"{path} is not an export that txi wrote, and would be lost; move it away")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode(), MARKDOWN_MARK.encode() * (path != out and path.suffix == ".md"))
        say(f"Wrote {path}")


def _is_folder(out: Path) -> bool:
    return out.is_dir() or not out.suffix
