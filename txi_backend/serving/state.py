"""The user's private state folder, with endpoints' API keys and the records of servers that run as processes."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from txi_backend.core.files import replacing
from txi_backend.errors import InputError, LaunchError


def state_dir() -> Path:
    if chosen := os.environ.get("TXI_STATE"):
        return Path(chosen).expanduser().absolute()
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "txi"
    except RuntimeError:
        raise InputError("this user has no home folder; set HOME to a folder that txi can write to") from None


def write_private(path: Path, content: bytes) -> None:
    """Atomically write a file that only this user can read."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, mode=0o600) as file:
            file.write(content)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}. Set TXI_STATE to a folder of your own.") from None


def key_file(token: str) -> Path:
    return state_dir() / "keys" / token


def forward_file(token: str) -> Path:
    """The file with the URL of the tunnel that the watchdog holds open to an endpoint on another machine."""
    return state_dir() / "forwards" / token


def save_secrets(token: str, secrets: Mapping[str, str]) -> None:
    """Save a server's secret variables, so that later commands can mask them in its log."""
    if secrets:
        write_private(key_file(f"{token}.env"), json.dumps(dict(secrets)).encode())


def read_secrets(token: str) -> dict[str, str]:
    return dict(json.loads(read_key(f"{token}.env") or "{}"))


def note_ending(user: str, name: str, token: str, why: str, at: float | None = None) -> None:
    """Keep when and why an endpoint ended, until the next one of its name ends. The first reason given stays."""
    file = _ending_file(user, name)
    with suppress(OSError, ValueError):
        if file.read_text().startswith(f"{token} "):
            return
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))
    with suppress(LaunchError):  # A full disk must not keep a server from being removed.
        write_private(file, f"{token} It ended at {when}, because {why}.".encode())


def read_ending(user: str, name: str) -> str:
    """How the last endpoint of this name ended, as a sentence, or nothing."""
    with suppress(OSError, ValueError):
        return _ending_file(user, name).read_text().partition(" ")[2]
    return ""


def _ending_file(user: str, name: str) -> Path:
    return state_dir() / "endings" / hashlib.sha256(os.fsencode(f"{user}/{name}")).hexdigest()[:16]


def forget(token: str) -> None:
    for file in (key_file(token), key_file(f"{token}.env"), forward_file(token)):
        file.unlink(missing_ok=True)


def read_key(token: str) -> str | None:
    try:
        return key_file(token).read_text()
    except OSError:
        return None
