"""Models on this machine's disk: what a folder holds, and what a container must mount for its links to work."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from txi_backend.errors import InputError
from txi_backend.serving.models.listing import Listing, read_part

_MAX_LINK_HOPS = 40


def open_folder(name: str, path: Path, pick: str | None = None) -> Listing:
    """List a model's folder, or the folder around a GGUF file."""
    if not path.is_dir():
        if path.suffix.lower() != ".gguf":
            raise InputError(
                f"{path} is a file, and only a GGUF model is a single file. Name the model's folder instead; "
                "a config file goes after -c."
            )
        path, pick = path.parent, path.name
    folder = path.resolve()
    try:
        sizes = file_sizes(folder)
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}. Check its permissions.") from None
    return Listing(name, folder, sizes, folder.joinpath, lambda file, *part: read_part(folder / file, *part), pick=pick)


def file_sizes(folder: Path, depth: int = 1) -> dict[str, int]:
    """A broken link counts as an empty file, so that it can be reported if it turns out to be needed."""
    sizes = {}
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            sizes[entry.name] = entry.stat().st_size if entry.exists() else 0
        elif depth and os.access(entry, os.R_OK | os.X_OK):
            sizes |= {f"{entry.name}/{file}": size for file, size in file_sizes(entry, depth - 1).items()}
    return sizes


def check_files(folder: Path, files: Iterable[str]) -> None:
    """Refuse files that only stand in for the real ones."""
    for path in map(folder.joinpath, files):
        if not path.exists():
            problem = f"is a link to {path.readlink()}, which is missing" if path.is_symlink() else "is missing"
            raise InputError(f"{path} {problem}. Copy or download the model again; `cp -L` follows links.")
        if read_part(path, 0, 23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {folder}.")


def mounts(folder: Path, files: Iterable[str]) -> tuple[Path, tuple[Path, ...]]:
    """The folder to mount, and the folders outside it that the files' links pass through."""
    hops = [hop for file in files for hop in _hops(folder / file)]
    visited = {hop.parent for hop in hops}
    root = folder
    for repository in folder.parents:
        if repository.name.startswith("models--") and folder.is_relative_to(repository / "snapshots"):
            shares_blobs = any(place.is_relative_to(repository.parent / "blobs") for place in visited)
            root = repository.parent if shares_blobs else repository
    outside = {place for place in visited if not place.is_relative_to(root)}
    if not outside and any(path.is_symlink() and _leaves(path, root) for path in (*hops, *visited)):
        return root, (root,)  # such a link comes back in only while the folder keeps its own path
    return root, tuple(sorted(place for place in outside if outside.isdisjoint(place.parents)))


def fingerprint(folder: Path, files: Iterable[str]) -> str:
    """Stands for a revision: it changes when one of the files does."""
    stats = [(file, (folder / file).stat()) for file in sorted(files) if (folder / file).exists()]
    facts = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]
    return hashlib.sha256(repr((str(folder), facts)).encode()).hexdigest()


def _leaves(link: Path, root: Path) -> bool:
    target = link.readlink()
    return target.is_absolute() or target.parts.count("..") > len(link.parent.parts) - len(root.parts)


def _hops(path: Path) -> list[Path]:
    """Each name that opening `path` goes through, both as a link spells it and where it really is."""
    hops = []
    for _ in range(_MAX_LINK_HOPS):
        real = path.parent.resolve() / path.name
        hops += [Path(os.path.normpath(path)), real]
        if not real.is_symlink():
            break
        path = real.parent / real.readlink()
    return hops
