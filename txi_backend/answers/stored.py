"""A reference's answers in a file of their own, which can stand as the reference on another day or machine.

It holds the recording and the workload's shape, but no header, key or extra field. As in a results folder, a recording
with a dataset's text is encrypted with that dataset.
"""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from txi_backend.answers.recording import Recording
from txi_backend.answers.storage import decrypt, encrypt
from txi_backend.config.run import WorkloadConfig
from txi_backend.core.files import write_atomically
from txi_backend.core.secrets import mask
from txi_backend.core.text import text_of
from txi_backend.core.types import TaskKind
from txi_backend.errors import InputError

FORMAT = 1
_MARK = re.compile(r'^(?:[<=>]{7}.*\n)?\s*\{\s*"txi_answers"|"txi_answers"\s*:\s*\d+\s*,\s*"workload"')
"""Its first key, or its last two once a tool has sorted them."""
_LARGEST = 1 << 30
_SHAPE = ("input_tokens", "output_tokens", "batch_size", "api", "turns", "system_tokens")
"""The settings that decide which probes there are."""
_SENDING = ("no_stream", "ignore_eos", "temperature", "top_p", "top_k", "column")
_AGAIN = "record them again with `txi verify MODEL --save FILE`"


class _Versioned(Struct):
    txi_answers: int


class StoredAnswers(_Versioned):
    model: str
    job: TaskKind
    saved_at: str
    workload: dict[str, Any]
    dataset: str | None = None
    """The dataset's path, from this file's folder."""
    salt: bytes = b""
    encrypted: str = ""
    recording: Recording | None = None


def is_stored(path: str | os.PathLike[str]) -> bool:
    """Whether this file holds stored answers, whole or damaged."""
    if not (os.path.isfile(path) and os.path.getsize(path) <= _LARGEST):  # noqa: PTH113, PTH202 (these raise nothing)
        return False
    with Path(path).open("rb") as file, suppress(InputError):
        return b"{" in (start := file.read(256)) and bool(_MARK.search(text_of(start + file.read())))
    return False


def check_savable(path: Path) -> None:
    """Refuse before any launch what would fail after it, or would destroy a file of the user's."""
    if path.exists() and not is_stored(path):
        raise InputError(f"{path} does not hold stored answers, and would be lost; give --save another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write in {path.parent}; give --save another file")


def save_answers(path: Path, recording: Recording, model: str, workload: WorkloadConfig) -> None:
    shape = workload.model_dump(mode="json", include={*_SHAPE, *_SENDING}, exclude_defaults=True)
    stored = StoredAnswers(FORMAT, mask(model), recording.job, datetime.now(UTC).isoformat(timespec="seconds"), shape)
    if workload.dataset:
        stored.dataset = os.path.relpath(workload.dataset, path.parent)
    if recording.dataset:
        stored.salt, stored.encrypted = encrypt(structs.replace(recording, dataset=stored.dataset), recording.dataset)
    else:
        stored.recording = recording
    write_atomically(path, msgspec.json.encode(stored), b"\n")


def load_answers(path: Path, given: WorkloadConfig) -> tuple[StoredAnswers, Recording, WorkloadConfig]:
    """The file, its recording, and the workload under which a candidate answers. `given` is what the user asked for."""
    try:
        text = text_of(path.read_bytes(), path)
        if (version := msgspec.json.decode(text, type=_Versioned).txi_answers) > FORMAT:
            raise InputError(f"{path} has format {version}, and this txi reads up to {FORMAT}; upgrade txi-backend")
        stored = msgspec.json.decode(text, type=StoredAnswers)
    except msgspec.DecodeError as error:
        raise InputError(f"the answers in {path} are damaged ({error}); restore the file, or {_AGAIN}") from None
    workload = WorkloadConfig(**stored.workload)
    asked = given.model_dump(include={*_SHAPE, *_SENDING}, exclude_defaults=True)
    differences = [(name, getattr(workload, name), asked[name]) for name in _SHAPE if name in asked]
    for name, saved, value in [*differences, ("dataset", stored.dataset and given.dataset, given.dataset)]:
        if saved != value:
            was = f"with {name} {saved}" if saved else f"without {name}"
            raise InputError(f"the answers in {path} were recorded {was}, not with {value}; drop that, or {_AGAIN}")
    # A config names its dataset by the path that it had on the machine that wrote it.
    places = [*filter(None, [given.dataset]), *([path.parent / stored.dataset] if stored.dataset else [])]
    dataset = next((place for place in places if place.is_file()), None)
    if stored.encrypted and places and not dataset:
        where = f"the answers in {path} are encrypted with their dataset, which is not at {places[0]}"
        raise InputError(f"{where}; say where it is with --dataset")
    recording = _decrypted(path, stored, dataset) if stored.encrypted and dataset else stored.recording
    if not (recording and _is_whole(recording, stored.job)):
        raise InputError(f"the answers in {path} are damaged; restore the file, or {_AGAIN}")
    return stored, recording, workload.model_copy(update=asked | {"dataset": dataset})


def _is_whole(recording: Recording, job: TaskKind) -> bool:
    counts = {len(recording.probes), len(recording.answers), len(recording.repeats)}
    has_results = job == "generate" or all(answer.results for answer in recording.answers)
    sizes = (recording.batch_size, recording.concurrency, len(recording.probes))
    return recording.job == job and len(counts) == 1 and has_results and min(sizes) > 0


def _decrypted(path: Path, stored: StoredAnswers, dataset: Path) -> Recording:
    if recording := decrypt(stored.salt, stored.encrypted, str(dataset)):
        return recording
    problem = f"{dataset} is not the dataset with which the answers in {path} were recorded"
    raise InputError(f"{problem}; give that one with --dataset, or {_AGAIN}")
