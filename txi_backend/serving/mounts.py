"""How a server sees the model: through read-only mounts or real paths, with an overlay where files must differ."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from txi_backend.errors import InputError
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.launch import Mount, Overlay
from txi_backend.serving.models.local import fingerprint

_TOKENIZER_FILE = re.compile(
    r"tokenizer[._].*|special_tokens_map\.json|added_tokens\.json|vocab\.\w+|merges\.txt|chat_template\..*|.*\.model"
)


@dataclass
class ModelMounts:
    """Each method returns a path as the server sees it, and records the `mounts` and `overlay` that it needs."""

    model: ModelInfo
    in_container: bool
    cache: Path
    portable: bool = False
    """Whether the launch must work without txi, on any machine. The server then downloads a Hub model by its id."""
    mounts: list[Mount] = field(default_factory=list)
    overlay: Overlay | None = None

    def is_downloaded(self, model: ModelInfo) -> bool:
        """Whether the server itself downloads this model or tokenizer."""
        return self.portable and model.source == "hub"

    def path(self) -> str:
        """The path of the unchanged model."""
        return str(self._expose(self.model, "models"))

    def tokenizer_path(self) -> str | None:
        """The path of the separate tokenizer, if there is one."""
        return str(self._expose(self.model.tokenizer, "tokenizers")) if self.model.tokenizer else None

    def draft_model_path(self) -> str | None:
        """The path of the draft model, if there is one."""
        return str(self._expose(self.model.draft_model, "drafts")) if self.model.draft_model else None

    def overlaid(self, files: Mapping[str, str], without: Collection[str] = ()) -> str:
        """The path of a writable folder that links to the model's and tokenizer's files, and has `files` replaced."""
        if self.is_downloaded(self.model) or self.is_downloaded(self.model.tokenizer or self.model):
            raise InputError(
                "This engine cannot download a model and a separate tokenizer by itself. "
                "Put both in one folder or Hub repository, or use --engine vllm."
            )
        links = self._links(self.model, "models")
        if self.model.tokenizer:
            theirs = self._links(self.model.tokenizer, "tokenizers")
            links = {name: target for name, target in links.items() if not _TOKENIZER_FILE.fullmatch(name)}
            links |= {name: target for name, target in theirs.items() if _TOKENIZER_FILE.fullmatch(name)}
        links = {name: target for name, target in links.items() if name not in files and name not in without}

        # An engine may save converted weights in the overlay, so a changed model must get a new overlay.
        converted = self.model.weights == "bin" and self.model.source == "folder"
        revision = fingerprint(self.model.path, self.model.files) if converted else self.model.revision
        identity = json.dumps([str(self.model.path), revision, links, files], sort_keys=True)
        folder = self.cache / "overlays" / hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.overlay = Overlay(folder, links, dict(files))
        if not self.in_container:
            return str(folder)
        target = f"/overlay/{_slug(self.model.name)}"
        self._mount(Mount(str(folder), target, read_only=False))
        return target

    def _links(self, model: ModelInfo, parent: str) -> dict[str, str]:
        seen = self._expose(model, parent)
        return {name: str(seen / name) for name in model.files}

    def _expose(self, model: ModelInfo, parent: str) -> PurePosixPath:
        if self.is_downloaded(model):
            return PurePosixPath(model.name.partition(":")[0])
        if not self.in_container:
            return PurePosixPath(model.path)
        target = PurePosixPath("/", parent, _slug(model.name))
        if model.weights == "gguf":  # Its folder may hold anything, so only the parts themselves are mounted.
            for name in (PurePosixPath(file).name for file in model.files):
                part = model.path.with_name(name)
                # The Hub's file may not be there yet. Its link is followed when the container starts.
                self._mount(Mount(str(part if model.source == "hub" else part.resolve()), str(target / name)))
            return target / model.path.name
        if model.linked:
            # Symbolic links that leave the folder resolve only if every folder is mounted at its own path.
            for folder in (model.root, *model.linked):
                self._mount(Mount(str(folder), str(folder)))
            return PurePosixPath(model.path)
        self._mount(Mount(str(model.root), str(target)))
        return target / model.path.relative_to(model.root)

    def _mount(self, mount: Mount) -> None:
        if mount not in self.mounts:
            self.mounts.append(mount)


def with_volumes(ours: list[Mount], volumes: Mapping[str, Mapping[str, str]]) -> tuple[Mount, ...]:
    """txi's mounts together with the user's `volumes`, which win where both have the same target."""
    users: dict[str, Mount] = {}
    for source, volume in volumes.items():
        target, mode = posixpath.normpath(volume["bind"]), volume.get("mode", "rw")
        if mode not in ("ro", "rw"):
            raise InputError(f"The volume {source} has the mode {mode}. Use ro or rw.")
        if target in users:
            raise InputError(f"Two volumes are bound to {target}. Drop one of them.")
        is_path = "/" in source or source.startswith(".")
        users[target] = Mount(os.path.normpath(Path(source).absolute()) if is_path else source, target, mode == "ro")
    return tuple(({mount.target: mount for mount in ours} | users).values())


def _slug(name: str) -> str:
    """A readable folder name for the model, because TGI reports the path as the model's name."""
    parts = (re.sub(r"[^\w.-]+", "-", part, flags=re.ASCII).strip(".-") for part in name.split("/")[-2:])
    return "--".join(filter(None, parts))[-100:] or "model"
