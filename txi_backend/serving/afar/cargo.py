"""Where a model lies on the machine that serves it, and what must be brought there."""

import base64
import hashlib
import json
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from txi_backend.config.secrets import remember
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.launch import Cargo, Launch, Mount
from txi_backend.serving.models.folder import fingerprint

ROOT = Path("/txi")
HUB = Mount("txi-hub", "/txi/hub")
"""Laid out as a Hugging Face cache."""
UPLOADS = Mount("txi-uploads", "/txi/uploads")
OVERLAYS = Mount("txi-overlays", "/txi/overlays", read_only=False)
VOLUMES = (HUB, UPLOADS, OVERLAYS)
_LONGEST_ARGUMENT = 30_000


def relocated(model: ModelInfo) -> tuple[ModelInfo, tuple[Cargo, ...]]:
    """The model with the paths that it will have there, and its cargo."""
    folder = model.path.parents[len(Path(model.files[0]).parts) - 1] if model.weights == "gguf" else model.path
    if model.source == "hub":
        target = HUB.target / folder.relative_to(folder.parents[2])
        cargo = Cargo(folder, target, {file: model.sizes.get(file, 0) for file in model.files})
        cargo = replace(cargo, repo=model.name.partition(":")[0], commit=model.revision)
    else:
        # What txi generates is named by its recipe, and may not exist yet.
        identity = fingerprint(folder, model.files) if model.source == "folder" else folder.name
        name = "".join(char for char in folder.name if char.isascii() and (char.isalnum() or char in "-_."))[:60]
        target = Path(UPLOADS.target, f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}")
        cargo = Cargo(folder, target, dict.fromkeys(model.files, 0))
    tokenizer, more = relocated(model.tokenizer) if model.tokenizer else (None, ())
    path = target / model.path.relative_to(folder)
    return replace(model, root=target, path=path, linked=(), tokenizer=tokenizer), (cargo, *more)


def orders(launch: Launch) -> str:
    """The argument of `txi inside stage`."""
    overlay = launch.overlay
    text = json.dumps(
        {
            "downloads": [
                {"repo": cargo.repo, "commit": cargo.commit, "folder": str(cargo.target), "sizes": dict(cargo.sizes)}
                for cargo in launch.cargo
                if cargo.repo
            ],
            "upload": any(not cargo.repo for cargo in launch.cargo),
            "queued": launch.replicas > 1,
            "overlay": overlay and {"folder": str(overlay.folder), "links": overlay.links, "files": overlay.files},
        }
    )
    # Linux takes 128 KiB in one argument, and an overlay can hold a tokenizer's config of a megabyte.
    return text if len(text) < _LONGEST_ARGUMENT else base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def read_orders(text: str) -> Any:
    return json.loads(text if text.startswith("{") else zlib.decompress(base64.b64decode(text)))


def hub_access() -> dict[str, str]:
    """The variables that the download needs. They never reach the server's own container."""
    from huggingface_hub import get_token

    remember(token := get_token())
    return {name: value for name, value in (("HF_TOKEN", token), ("HF_ENDPOINT", os.getenv("HF_ENDPOINT"))) if value}
