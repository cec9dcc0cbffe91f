"""Puts a model on another machine: where its files go, the upload from here, and the part that runs there."""

import base64
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from txi_backend.core import channel
from txi_backend.core.display import show_bytes
from txi_backend.core.files import replacing
from txi_backend.core.secrets import remember
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.launch import Launch, ModelTransfer, Mount, Overlay, write_overlay
from txi_backend.serving.models.local import fingerprint, is_weights

ROOT = Path("/txi")
HUB = Mount("txi-hub", "/txi/hub")
"""The volume for Hub models, which is laid out as a Hugging Face cache."""
UPLOADS = Mount("txi-uploads", "/txi/uploads")
OVERLAYS = Mount("txi-overlays", "/txi/overlays", read_only=False)
VOLUMES = (HUB, UPLOADS, OVERLAYS)
_LONGEST_ARGUMENT = 30_000
UPLOAD_WAIT_S = 300.0
QUEUE_WAIT_S = 8 * 3600.0
"""The longer wait for a replica, because replicas get their uploads one after another."""
_NO_DOWNLOAD = "Cannot download: "


def relocated(model: ModelInfo) -> tuple[ModelInfo, tuple[ModelTransfer, ...]]:
    """The model with the paths that it will have on the other machine, and the files to transfer."""
    folder = model.path.parents[len(Path(model.files[0]).parts) - 1] if model.weights == "gguf" else model.path
    if model.source == "hub":
        target = HUB.target / folder.relative_to(folder.parents[2])
        transfer = ModelTransfer(folder, target, {file: model.sizes.get(file, 0) for file in model.files})
        transfer = replace(transfer, repo=model.name.partition(":")[0], commit=model.revision)
    else:
        # A generated model may not exist yet, but its folder's name already identifies its content.
        identity = fingerprint(folder, model.files) if model.source == "folder" else folder.name
        name = "".join(char for char in folder.name if char.isascii() and (char.isalnum() or char in "-_."))[:60]
        target = Path(UPLOADS.target, f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}")
        transfer = ModelTransfer(folder, target, dict.fromkeys(model.files, 0))
    tokenizer, more = relocated(model.tokenizer) if model.tokenizer else (None, ())
    draft_model, others = relocated(model.draft_model) if model.draft_model else (None, ())
    path = target / model.path.relative_to(folder)
    moved = replace(model, root=target, path=path, linked=(), tokenizer=tokenizer, draft_model=draft_model)
    return moved, (transfer, *more, *others)


def fetch_spec(launch: Launch) -> str:
    """The argument for `txi inside stage`, which tells the other machine what to download and to expect."""
    overlay, from_hub = launch.overlay, [each for each in launch.transfers if each.repo]
    spec = {
        "downloads": [
            {"repo": each.repo, "commit": each.commit, "folder": str(each.target), "sizes": dict(each.sizes)}
            for each in from_hub
        ],
        "upload": len(from_hub) < len(launch.transfers),
        "queued": launch.replicas > 1,
        "overlay": overlay and {"folder": str(overlay.folder), "links": overlay.links, "files": overlay.files},
    }
    text = json.dumps(spec)
    # Linux allows 128 KiB per argument, and an overlay can contain a tokenizer config of a megabyte.
    return text if len(text) < _LONGEST_ARGUMENT else base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def read_fetch_spec(text: str) -> Any:
    return json.loads(text if text.startswith("{") else zlib.decompress(base64.b64decode(text)))


def hub_access() -> dict[str, str]:
    """The variables that the download needs. They never reach the server's own container."""
    from huggingface_hub import get_token

    remember(token := get_token())
    return {name: value for name, value in (("HF_TOKEN", token), ("HF_ENDPOINT", os.getenv("HF_ENDPOINT"))) if value}


@dataclass(frozen=True)
class UploadFile:
    source: Path
    target: str
    size: int


def offered(transfers: Sequence[ModelTransfer]) -> list[UploadFile]:
    """All files that may need uploading. Weights come last, so that a folder that has them is complete."""
    uploads = {}
    for transfer in transfers:
        for file, size in transfer.sizes.items():
            source, target = transfer.folder / file, str(transfer.target / file)
            uploads[target] = UploadFile(source, target, size if transfer.repo else source.stat().st_size)
    return sorted(uploads.values(), key=lambda upload: is_weights(upload.source.name))


def prepare_upload(
    transfers: Sequence[ModelTransfer], wanted: Collection[UploadFile], reporter: Reporter
) -> Callable[[int], None]:
    """Download what the other machine could not, and return a function that reports the bytes uploaded."""
    sources = {upload.source for upload in wanted}
    for transfer in transfers:
        sizes = {file: size for file, size in transfer.sizes.items() if transfer.folder / file in sources}
        if transfer.repo and transfer.commit and sizes:
            from txi_backend.serving.models.hub import download

            download(transfer.repo, transfer.commit, sizes, reporter)
    total, done = sum(upload.size for upload in wanted), 0
    if wanted:
        reporter.say(f"Uploading the model ({show_bytes(total)})")

    def sent(size: int) -> None:
        nonlocal done
        done += size
        reporter.progress("Uploading the model", min(done, total), total)

    return sent


def explain_upload(log: str, where: str, reporter: Reporter) -> None:
    """Tell the user why the other machine could not download the model, given the log of `fetch_models` there."""
    for line in log.splitlines():
        if line.startswith(_NO_DOWNLOAD):
            reporter.say(f"The model goes through this machine. {where}, {line.removeprefix(_NO_DOWNLOAD)}")


def fetch_models(text: str, *, may_wait: bool) -> None:
    spec = read_fetch_spec(text)
    complete = all(_download(**download) for download in spec["downloads"])
    if spec["upload"] or not complete:
        if not may_wait:
            return
        try:
            _receive(channel.answer(QUEUE_WAIT_S if spec.get("queued") else UPLOAD_WAIT_S, UPLOAD_WAIT_S))
        except OSError as error:
            raise LaunchError(
                f"the model did not arrive ({error}). Only txi itself uploads one, and the cache needs room for it."
            ) from None
    if overlay := spec["overlay"]:
        write_overlay(Overlay(Path(overlay["folder"]), overlay["links"], overlay["files"]))


def _download(repo: str, commit: str, folder: str, sizes: dict[str, int]) -> bool:
    if not (missing := [file for file, size in sizes.items() if not _has(Path(folder, file), size)]):
        return True
    from txi_backend.serving.models import hub

    for file in missing:
        Path(folder, file).unlink(missing_ok=True)  # An interrupted upload may have left part of it.
    try:
        hub.check_reachable(repo)
        hub.download(repo, commit, sizes, Reporter(say=lambda line: print(line, flush=True)))
    except TxiError as error:
        print(f"{_NO_DOWNLOAD}{error}", flush=True)
        return False
    return True


def _has(path: Path, size: int) -> bool:
    return path.exists() and (path.is_symlink() or path.stat().st_size == size)


def _receive(sender: channel.Channel) -> None:
    offer: dict[str, Any] = sender.receive(dict[str, int])
    wanted = [target for target, size in offer.items() if not _has(Path(target), size)]
    sender.send(wanted)
    sender.socket.settimeout(None)  # It may first have to download them. The launch's time limit ends this pod.
    for path in map(Path, wanted):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            sender.receive_file(file)
    sender.send(True)
    sender.is_readable(10)  # Wait, because the last message can be lost if the pod ends first.
