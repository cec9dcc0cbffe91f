"""Finds the model's tokenizer: in a file or folder, in the Hub cache, or on the Hub within a deadline."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from txi_backend.core.concurrency import in_thread
from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice
from txi_backend.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_FILE = "tokenizer.json"
_HUB_ID = re.compile(r"(?!.*(?:\.\.|--|\.(?:gguf|json)$))(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_ANSWER_S = 3.0
_DOWNLOAD_S = 60.0


def find_tokenizer(chosen: str | None, launched: str | None, served: str) -> tuple[Tokenizer | None, list[Notice]]:
    """The tokenizer that the user chose, or else the model's. Only the user's own choice is an error when missing."""
    name = chosen or launched or served
    try:
        # A served name without an owner is nearly always a label such as "default", so the Hub is not asked about it.
        file = _locate(name, ask_hub=bool(chosen or launched) or "/" in name)
        return _read(file.resolve(), file.stat().st_mtime_ns), []
    except LookupError as error:
        cause = mask(f"no tokenizer for {name!r}: {error}")
        if chosen:
            raise InputError(f"{cause}; give --tokenizer a Hub id, a {_FILE} or the folder that holds one") from None
        advice = "Lengths are counted in words, so the server may count more tokens. Give --tokenizer for exact lengths"
        return None, [Notice("inexact_lengths", f"There is {cause}. {advice}.")]


def _locate(name: str, ask_hub: bool) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long or forbidden)
        file = path / _FILE if path.is_dir() else path if path.suffix == ".json" else path.with_name(_FILE)
        if not os.path.isfile(file):  # noqa: PTH113
            raise LookupError(f"{file.parent} has no {_FILE}")
        return file
    if _HUB_ID.fullmatch(name):
        if cached := (ask_hub and _of_main_branch(name)) or _of_any_commit(name):
            return cached
        if ask_hub:
            return _download(name)
    raise LookupError("it names no local path and no Hub repository")


def _of_main_branch(name: str) -> Path | None:
    """The cached file. This is quicker than a scan of the cache, but loads the Hub's code for downloads."""
    import huggingface_hub as hub

    with suppress(OSError, ValueError):  # This call refuses a name without an owner, such as gpt2.
        if isinstance(file := hub.try_to_load_from_cache(name, _FILE), str):
            return Path(file)
    return None


def _of_any_commit(name: str) -> Path | None:
    """The cached file of the main branch, or else of the latest commit, since a launch may have pinned one."""
    import huggingface_hub as hub

    with suppress(OSError, ValueError, hub.CacheNotFound):  # The time-out of a very large cache is an OSError too.
        repos = in_thread(hub.scan_cache_dir).result(_ANSWER_S).repos
        commits = [
            each for repo in repos if (repo.repo_type, repo.repo_id) == ("model", name) for each in repo.revisions
        ]
        commits.sort(key=lambda commit: ("main" in commit.refs, commit.last_modified), reverse=True)
        return next((file for commit in commits if (file := commit.snapshot_path / _FILE).is_file()), None)
    return None


def _download(name: str) -> Path:
    import huggingface_hub as hub

    # The client's own time-outs cover neither name resolution nor a trickling reply, hence the threads.
    try:
        # The download retries for long when offline; this call fails at once.
        in_thread(lambda: hub.get_hf_file_metadata(hub.hf_hub_url(name, _FILE), timeout=_ANSWER_S)).result(_ANSWER_S)
        return Path(in_thread(lambda: hub.hf_hub_download(name, _FILE)).result(_DOWNLOAD_S))
    except TimeoutError:
        raise LookupError("the Hub did not answer in time") from None
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            private = ", or it needs HF_TOKEN" if "/" in name else ""
            raise LookupError(f"the Hub has no {_FILE} under that name{private}") from None
        raise LookupError(f"the Hub cannot be reached ({status or type(error).__name__})") from None


@lru_cache(maxsize=4)  # The library never frees a tokenizer's word cache, so the variants of a matrix share one.
def _read(file: Path, modified_ns: int) -> Tokenizer:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise LookupError(f"{file} cannot be read as a tokenizer ({error})") from None
    # Sentence-transformers files pad and cut every text to one length, which would hide its true one.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
