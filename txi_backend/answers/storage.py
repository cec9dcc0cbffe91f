"""Keeps a recording in a results folder, from which a resumed run goes on.

Users send those folders on, so a recording that holds a dataset's text is encrypted. Its key is derived from the
dataset, and is stored nowhere: only someone who has that text already can read it.
"""

import base64
import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from txi_backend.answers.recording import Recording
from txi_backend.core.files import write_atomically
from txi_backend.errors import InputError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


class _Encrypted(msgspec.Struct):
    dataset: str | None = None
    salt: bytes = b""
    encrypted: str = ""


def save_recording(path: Path, recording: Recording) -> None:
    dataset = recording.dataset
    write_atomically(
        path, msgspec.json.encode(_Encrypted(dataset, *encrypt(recording, dataset)) if dataset else recording)
    )


def load_recording(path: Path) -> Recording:
    """Raises `InputError` if the file is missing or damaged, or its dataset is no longer the same."""
    try:
        stored = path.read_bytes()
        if not (outer := msgspec.json.decode(stored, type=_Encrypted)).encrypted:
            return msgspec.json.decode(stored, type=Recording)
        if recording := decrypt(outer.salt, outer.encrypted, outer.dataset or ""):
            return recording
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} ({error}); start again without --resume") from None
    problem = f"{outer.dataset} has changed since the answers in {path} were recorded"
    raise InputError(f"{problem}; restore it, or start again without --resume")


def encrypt(recording: Recording, dataset: str) -> tuple[bytes, str]:
    """A new salt, and the recording as text that only this dataset opens."""
    salt = os.urandom(16)
    return salt, _cipher(dataset, salt).encrypt(msgspec.json.encode(recording)).decode()


def decrypt(salt: bytes, encrypted: str, dataset: str) -> Recording | None:
    """None if it was encrypted with another dataset."""
    from cryptography.fernet import InvalidToken

    try:
        return msgspec.json.decode(_cipher(dataset, salt).decrypt(encrypted.encode()), type=Recording)
    except InvalidToken:
        return None


def _cipher(dataset: str, salt: bytes) -> "Fernet":
    from cryptography.fernet import Fernet

    try:
        with Path(dataset).open("rb") as file:
            key = hashlib.file_digest(file, lambda: hashlib.blake2b(key=salt, digest_size=32)).digest()
    except OSError as error:
        problem = f"cannot read {dataset} ({error.strerror}), which is the key to the recorded answers"
        raise InputError(f"{problem}; restore it, or start again without --resume") from None
    return Fernet(base64.urlsafe_b64encode(key))
