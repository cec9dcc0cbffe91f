"""Lists a model's files, chooses the ones that serving needs, and checks them on this machine's disk."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from txi_backend.core.text import text_of
from txi_backend.core.types import Notice
from txi_backend.errors import InputError

_MAX_LINK_HOPS = 40
Format = Literal["safetensors", "bin", "gguf", "onnx", "tensorrt"]

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".onnx", ".onnx_data", ".onnx.data", ".engine")
_SMALL = ("*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken", "*.spm", "*.codes", "*.py")
_UNUSED = ("*.index.json", "*_results.json", "trainer_state.json", "data_config.json", "requirements.txt", "LICENSE*")
_TOKENIZER = ("*token*", "*vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "chat_template.*")
_TEMPLATES = "additional_chat_templates"
_GGUF_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    """The files of a local folder or of a Hub repository (see `hub.py`), with functions that read them."""

    name: str
    folder: Path
    """Where the files are, or will be after the download."""
    sizes: Mapping[str, int]
    """The size of each file in bytes, by its path relative to `folder`."""
    locate: Callable[[str], Path]
    """Returns a file's local path, after downloading it if necessary."""
    read: Callable[[str, int, int], bytes]
    """Takes a file, an offset and a length, and returns those bytes without downloading the rest."""
    commit: str | None = None
    """The Hub commit, or None for a local folder."""
    task: str | None = None
    """The task that the Hub lists for the model."""
    pick: str | None = None
    """The GGUF file or quantization that the user named."""
    warnings: tuple[Notice, ...] = ()

    def text(self, file: str) -> str:
        try:
            return text_of(self.locate(file).read_bytes(), f"{file} of {self.name}")
        except OSError as error:
            raise InputError(f"cannot read {file} of {self.name}: {error.strerror}. Check that file.") from None

    def json(self, file: str, kind: type = dict) -> Any:
        """Return a JSON file's content, or an empty value if the model has no such file."""
        if file not in self.sizes:
            return kind()
        try:
            value = json.loads(self.text(file))
        except json.JSONDecodeError as error:
            raise InputError(f"{file} of {self.name} is not JSON: {error}. Repair or replace that file.") from None
        if not isinstance(value, kind):
            expected = "an object" if kind is dict else "a list"
            raise InputError(f"{file} of {self.name} should hold {expected}. Repair or replace that file.")
        return value


def read_part(path: Path, start: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the file and its permissions.") from None


def open_folder(name: str, path: Path, pick: str | None = None) -> Listing:
    """List a model's folder, or the folder that contains a GGUF file."""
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
    """Return each file's size. A broken link counts as empty, so that it is reported only if it is needed."""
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
    """Refuse missing files, broken links and Git LFS pointers."""
    for path in map(folder.joinpath, files):
        if not path.exists():
            problem = f"is a link to {path.readlink()}, which is missing" if path.is_symlink() else "is missing"
            raise InputError(f"{path} {problem}. Copy or download the model again; `cp -L` follows links.")
        if read_part(path, 0, 23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {folder}.")


def mounts(folder: Path, files: Iterable[str]) -> tuple[Path, tuple[Path, ...]]:
    """Return the folder to mount, and the folders outside it that the files' links pass through."""
    hops = [hop for file in files for hop in _hops(folder / file)]
    visited = {hop.parent for hop in hops}
    root = folder
    for repository in folder.parents:
        if repository.name.startswith("models--") and folder.is_relative_to(repository / "snapshots"):
            shares_blobs = any(place.is_relative_to(repository.parent / "blobs") for place in visited)
            root = repository.parent if shares_blobs else repository
    outside = {place for place in visited if not place.is_relative_to(root)}
    if not outside and any(path.is_symlink() and _leaves(path, root) for path in (*hops, *visited)):
        return root, (root,)  # Such a link resolves only if the folder is also mounted at its own path.
    return root, tuple(sorted(place for place in outside if outside.isdisjoint(place.parents)))


def fingerprint(folder: Path, files: Iterable[str]) -> str:
    """Return a hash that changes when one of the files does. It serves as a local model's revision."""
    stats = [(file, (folder / file).stat()) for file in sorted(files) if (folder / file).exists()]
    facts = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]
    return hashlib.sha256(repr((str(folder), facts)).encode()).hexdigest()


def _leaves(link: Path, root: Path) -> bool:
    target = link.readlink()
    return target.is_absolute() or target.parts.count("..") > len(link.parent.parts) - len(root.parts)


def _hops(path: Path) -> list[Path]:
    """Return each path that opening `path` goes through, both as a link spells it and as it resolves."""
    hops = []
    for _ in range(_MAX_LINK_HOPS):
        real = path.parent.resolve() / path.name
        hops += [Path(os.path.normpath(path)), real]
        if not real.is_symlink():
            break
        path = real.parent / real.readlink()
    return hops


def is_weights(file: str) -> bool:
    return file.lower().endswith(_WEIGHTS)


def has_weights(files: Iterable[str]) -> bool:
    """Whether the files include the model's own weights, and not only a sentence-transformers Dense module's."""
    return any(is_weights(file) and not re.match(r"\d+_\w+/", file) for file in files)


def needed_files(listing: Listing, *, prefer_gguf: bool = False) -> tuple[Format, tuple[str, ...]]:
    """Return the weights' format and the files that serving needs. A model without weights counts as safetensors."""
    names = _within(listing, "")
    has_gguf = any(file.lower().endswith(".gguf") for file in listing.sizes)
    has_checkpoint = "config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in names)
    if listing.pick or (has_gguf and (prefer_gguf or not has_checkpoint)):
        return "gguf", _choose_gguf(listing)
    if "config.json" not in names:
        raise InputError(_why_not_a_model(listing))
    kind, weights = _weights(listing, "")
    files = _small(listing, "") + _small(listing, _TEMPLATES)
    for module in listing.json("modules.json", list):
        if isinstance(module, dict) and (folder := module.get("path")):
            files += _small(listing, folder) + _weights(listing, folder)[1]
    return kind, tuple(dict.fromkeys(files + weights))


def tokenizer_files(listing: Listing) -> tuple[str, ...]:
    files = [name for name in _small(listing, "") if _matches(name, _TOKENIZER)]
    if not any(name != "tokenizer_config.json" and not name.startswith(("chat_", "special_")) for name in files):
        raise InputError(
            f"{listing.name} holds no tokenizer (tokenizer.json, tokenizer.model or a vocabulary). "
            "Set tokenizer to a Hub id or a folder that has one."
        )
    return tuple(files + _small(listing, _TEMPLATES))


def _choose_gguf(listing: Listing) -> tuple[str, ...]:
    """Return the file of the GGUF model that the user means, or all its parts in order."""
    every = [file for file in listing.sizes if file.lower().endswith(".gguf")]
    models = {_GGUF_PART.sub("", file): file for file in every if not re.search("mmproj|imatrix", file, re.IGNORECASE)}
    pick = listing.pick
    if pick in every:
        chosen = [pick]
    else:
        ending = re.compile(rf"(^|[-._/]){re.escape(pick or '')}(\.gguf)?$", re.IGNORECASE)
        chosen = [file for whole, file in models.items() if not pick or ending.search(whole)]
    if len(chosen) != 1:
        if not models:
            raise InputError(f"{listing.name} has no GGUF model, so :{pick} selects nothing. Drop it.")
        problem = f"has {len(chosen) or 'no'} GGUF models" + (f" that match {pick}" if pick else "")
        example = re.split(r"[-.]", min(models)[: -len(".gguf")])[-1]
        raise InputError(
            f"{listing.name} {problem}. Pick one by its quantization or file name, as in {listing.name}:{example}. "
            f"It has: {', '.join(sorted(models))}"
        )
    if not (part := _GGUF_PART.search(chosen[0])):
        return (chosen[0],)
    return tuple(_GGUF_PART.sub(f"-{number:05}-of-{part[1]}", chosen[0]) for number in range(1, int(part[1]) + 1))


def _weights(listing: Listing, folder: str) -> tuple[Format, list[str]]:
    names = _within(listing, folder)
    prefix = f"{folder}/" if folder else ""
    if engines := [name for name in names if name.endswith(".engine")]:
        return "tensorrt", engines
    usual: dict[Format, str] = {"safetensors": f"{prefix}model.safetensors", "bin": f"{prefix}pytorch_model.bin"}
    for kind, single in usual.items():
        if single in names:
            return kind, [single]
        index = f"{single}.index.json"
        if shards := _shards(listing, index, prefix):
            return kind, [index, *shards]
        # Quantization tools give their single file any name.
        others = [name for name in names if name.endswith(".safetensors") and "adapter" not in name]
        if others:
            return "safetensors", [name for name in others if "consolidated" not in name] or others
    for model in (f"{prefix}model.onnx", f"{prefix}onnx/model.onnx"):
        if model in listing.sizes:
            return "onnx", [name for name in (model, f"{model}_data", f"{model}.data") if name in listing.sizes]
    return "safetensors", []


def _shards(listing: Listing, index: str, prefix: str) -> list[str]:
    """Return the files that an index names, or nothing if the folder has the index but none of those files."""
    weight_map = listing.json(index).get("weight_map")
    shards = sorted({f"{prefix}{name}" for name in weight_map.values()}) if isinstance(weight_map, dict) else []
    if any(shard.startswith("/") or ".." in PurePosixPath(shard).parts for shard in shards):
        raise InputError(f"{index} of {listing.name} names files outside the model's folder. Repair that file.")
    return shards if any(shard in listing.sizes for shard in shards) else []


def _within(listing: Listing, folder: str) -> list[str]:
    return sorted(file for file in listing.sizes if file.rpartition("/")[0] == folder)


def _small(listing: Listing, folder: str) -> list[str]:
    return [name for name in _within(listing, folder) if _matches(name, _SMALL) and not _matches(name, _UNUSED)]


def _matches(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(file.rpartition("/")[2], pattern) for pattern in patterns)


def _why_not_a_model(listing: Listing) -> str:
    name, files = listing.name, listing.sizes
    if "params.json" in files or any(fnmatch(file, "consolidated*.pth") for file in files):
        return (
            f"{name} is a checkpoint in Meta's own layout (params.json, consolidated.*), which the engines cannot "
            "load. Name the model's Hugging Face repository instead, or convert it with convert_llama_weights_to_hf.py "
            "from the transformers source (src/transformers/models/llama/): python convert_llama_weights_to_hf.py "
            f"--input_dir '{listing.folder}' --model_size SIZE --llama_version VERSION --output_dir NEW_FOLDER"
        )
    if "adapter_config.json" in files:
        return f"{name} is a PEFT adapter, not a whole model. Merge it into its base model (merge_and_unload) first."
    if "refs/main" in files and listing.folder.name.startswith("models--"):
        return f"{name} is a repository in the Hub's cache. Name its Hub id, or one of the folders in its snapshots/."
    inner = [file.removesuffix("/config.json") for file in files if file.endswith("/config.json")]
    if inner and listing.commit is None:
        return f"{name} has no config.json. Did you mean the folder {listing.folder / inner[0]}?"
    return f"{name} has no config.json and no GGUF file, so it is not a model that txi can serve. Check the name."
