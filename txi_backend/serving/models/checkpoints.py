"""A model that exists already, in a folder or on the Hub: find it, describe it, download it."""

import re
from collections.abc import Iterable
from pathlib import Path

from txi_backend.config.values import Notice, Reporter
from txi_backend.errors import InputError
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models import folder
from txi_backend.serving.models.files import has_weights, needed_files, tokenizer_files
from txi_backend.serving.models.gguf import read_metadata
from txi_backend.serving.models.listing import Listing
from txi_backend.serving.models.tasks import find_task, refuse_unserved

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")


def open_listing(name: str, revision: str | None = None) -> Listing:
    """`name` is a path or a Hub id, either with an optional `:QUANT`. A path that exists wins."""
    place, _, pick = name.rpartition(":") if ":" in name and not _local(name) else (name, "", "")
    if path := _local(place):
        return folder.open_folder(place, path, pick or None)
    if "://" in name:
        raise InputError(f"{name} is a URL. Name a model by its Hub id (owner/name), or a running server with --url.")
    if not _HUB_ID.fullmatch(place) or re.search(r"--|\.\.|[-.]$|^[^/]*\.gguf$", place):
        raise InputError(
            f"there is no file or folder {place} (looked from {Path.cwd()}). Check the path; "
            "a model on the Hub is named like owner/name."
        )
    from txi_backend.serving.models.hub import open_repository

    return open_repository(place, revision, pick or None)


def describe(name: str, listing: Listing, task: str | None, *, prefer_gguf: bool = False) -> ModelInfo:
    if listing.task and not task:
        refuse_unserved(name, listing.task)
    weights, files = needed_files(listing, prefer_gguf=prefer_gguf)
    if weights == "gguf":
        if not listing.commit:
            folder.check_files(listing.folder, files)
        path, configs = listing.folder / files[0], {"gguf": read_metadata(listing, files[0])}
    else:
        path, configs = listing.folder, {file: listing.json(file) for file in _CONFIGS if file in files}
    root, linked = _mounts(listing, files)
    missing = Notice("missing_weights", f"{name} has no weight files here: it can be planned, but not served.")
    return ModelInfo(
        name=name,
        source="hub" if listing.commit else "folder",
        task=task or find_task(listing, configs),
        revision=listing.commit,
        root=root,
        path=path,
        weights=weights,
        files=files,
        configs=configs,
        linked=linked,
        warnings=listing.warnings + (() if has_weights(files) else (missing,)),
        sizes={file: listing.sizes.get(file, 0) for file in files},
    )


def describe_tokenizer(name: str, task: str) -> ModelInfo:
    path = _local(name)
    listing = open_listing(str(path.parent) if path and path.is_file() else name)
    files = tokenizer_files(listing)
    root, linked = _mounts(listing, files)
    return ModelInfo(
        name=name,
        source="hub" if listing.commit else "folder",
        task=task,
        revision=listing.commit,
        root=root,
        path=listing.folder,
        weights="safetensors",
        files=files,
        configs={file: listing.json(file) for file in _CONFIGS if file in files},
        linked=linked,
        warnings=listing.warnings,
        sizes={file: listing.sizes[file] for file in files},
    )


def require_weights(model: ModelInfo) -> None:
    if not has_weights(model.files):
        offline = " If it has some on the Hub, download them while online." if model.source == "hub" else ""
        raise InputError(
            f"{model.name} has a config.json but no weights (safetensors, .bin or GGUF) in {model.path}.{offline} "
            "Add them, or benchmark it with random weights: --no-weights."
        )


def fetch(model: ModelInfo, revision: str | None, reporter: Reporter) -> None:
    if model.source == "hub" and model.revision:
        from txi_backend.serving.models import hub

        repo = model.name.partition(":")[0]
        hub.download(repo, model.revision, model.sizes, reporter)
        hub.remember(repo, revision, model.revision)
    else:
        folder.check_files(model.path.parent if model.path.is_file() else model.path, _from_path(model))


def _from_path(model: ModelInfo) -> Iterable[str]:
    """A GGUF file may lie in a subfolder, with its other parts beside it."""
    return [Path(file).name for file in model.files] if model.weights == "gguf" else model.files


def _local(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        return path if name and path.exists() else None
    except PermissionError:
        raise InputError(f"cannot read {name}: permission denied. Check the folders that lead to it.") from None
    except (OSError, RuntimeError):  # too long a name, or the home of an unknown user
        return None


def _mounts(listing: Listing, files: tuple[str, ...]) -> tuple[Path, tuple[Path, ...]]:
    if not listing.commit:
        return folder.mounts(listing.folder, files)
    from txi_backend.serving.models.hub import mount_root

    return mount_root(listing.name, listing.commit, files), ()
