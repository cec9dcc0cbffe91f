"""Lists and downloads models from the Hugging Face Hub, or reads its cache when the Hub cannot be reached.

Some calls of huggingface_hub have no timeout, and environment variables can lengthen the others without limit. So each
call runs on a daemon thread, while the caller's thread enforces the deadline and handles Ctrl-C.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil
from huggingface_hub import HfApi, constants, get_token, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, tqdm  # type: ignore[attr-defined]

from txi_backend.core import secrets
from txi_backend.core.concurrency import in_thread, in_threads
from txi_backend.core.display import show_bytes
from txi_backend.core.files import replacing
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.serving.models.cache import is_disk_full, require_space, write_error
from txi_backend.serving.models.local import Listing, file_sizes, is_weights, read_part

T = TypeVar("T")
THREAD = "txi-hub"

ANSWER_S = 30.0
ANSWER_IF_CACHED_S = 10.0
STALL_S = 360.0
"""A rate-limited download waits for the end of the Hub's five-minute window, so this must be longer."""
_UNWIND_S = 1.0
_PARALLEL_FILES = 4
_MOST_FOUND = 200
_SLOWEST_BYTES_PER_S = 20_000


def open_repository(repo: str, revision: str | None, pick: str | None = None) -> Listing:
    cached = _cached_commit(repo, revision or "main")
    task, warnings = None, []
    if constants.HF_HUB_OFFLINE:
        if not cached:
            raise InputError(
                f"{repo}{f' at {revision}' if revision else ''} is not in the cache ({_cache()}), and HF_HUB_OFFLINE "
                "is set. Unset it to download the model, or name a local folder."
            )
        commit, sizes = cached, file_sizes(_snapshot(repo, cached))
    else:
        try:
            with _explained(repo, revision):
                commit, sizes, task = _within(ANSWER_IF_CACHED_S if cached else ANSWER_S, partial(_ask, repo, revision))
        except TxiError as error:
            if not cached:
                raise
            commit, sizes = cached, file_sizes(_snapshot(repo, cached))
            warnings.append(Notice("cached_model", f"Using the cached commit {cached[:12]}, because {error}"))
    snapshot = _snapshot(repo, commit)

    def locate(file: str) -> Path:
        download(repo, commit, {file: sizes.get(file, 0)}, Reporter())
        if not cached:
            record_revision(repo, revision, commit)
        return snapshot / file

    def read(file: str, start: int, length: int) -> bytes:
        if (snapshot / file).exists():
            return read_part(snapshot / file, start, length)
        with _explained(repo, revision):
            return _within(
                ANSWER_S + length / _SLOWEST_BYTES_PER_S, partial(_read_range, repo, commit, file, start, length)
            )

    return Listing(repo, snapshot, sizes, locate, read, commit, task, pick, tuple(warnings))


def search(owner: str, words: str, seconds: float) -> dict[str, list[str]]:
    """Return the tags of each of the owner's models that has `words` in its name. Offline there are none."""

    def ask() -> dict[str, list[str]]:
        return {each.id: each.tags or [] for each in HfApi().list_models(author=owner, search=words, limit=_MOST_FOUND)}

    if constants.HF_HUB_OFFLINE:
        return {}
    try:
        return _within(seconds, ask)
    except Exception as error:  # The HTTP library raises its own exception types.
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise LaunchError(f"the Hub's search {f'answered HTTP {status}' if status else 'gave no answer'}.") from None


def mount_root(repo: str, commit: str, files: Iterable[str]) -> Path:
    """Return the folder to mount: the repository's, or the whole cache if its files link into the shared store."""
    folder = _snapshot(repo, commit).parents[1]
    paths = [_snapshot(repo, commit) / file for file in files]
    shares = not getattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", True) and not constants.HF_HUB_DISABLE_XET
    if all(path.exists() for path in paths):
        shared = any(not path.resolve().is_relative_to(folder.resolve()) for path in paths)
    else:
        shared = shares or any(blob.is_symlink() for blob in folder.glob("blobs/*"))
    return folder.parent if shared else folder


def download(repo: str, commit: str, sizes: Mapping[str, int], reporter: Reporter) -> None:
    """Download those of the files that are not in the cache yet."""
    snapshot = _snapshot(repo, commit)
    missing = [file for file in sizes if not (snapshot / file).exists()]
    if not missing:
        return
    if constants.HF_HUB_OFFLINE:
        raise InputError(f"the cache lacks {missing[0]} of {repo}, and HF_HUB_OFFLINE is set. Unset it to download.")
    total = sum(sizes[file] for file in missing)
    remedy = "Free some space, or set HF_HUB_CACHE to a folder on a larger disk."
    require_space(_cache(), _new_bytes(snapshot, sizes), f"Downloading {repo}", remedy)
    reporter.say(f"Downloading {repo} ({show_bytes(total)})")
    done = dict.fromkeys(missing, 0)
    abandoned = threading.Event()

    def fetch(file: str) -> None:
        if not abandoned.is_set():
            # Xet downloads update two bars per file. The one that is further along counts.
            counter = _progress_class(lambda count: done.update({file: max(count, done[file])}), abandoned)
            hf_hub_download(repo, file, revision=commit, cache_dir=_cache(), tqdm_class=counter)
            done[file] = sizes[file]

    def activity() -> object:
        reporter.progress(f"Downloading {repo}", min(sum(done.values()), total), total)
        # If another process is downloading the same file, only the growing file on disk shows progress.
        with suppress(OSError):
            return sum(done.values()), [path.stat().st_size for path in snapshot.parents[1].glob("blobs/*.incomplete")]
        return None

    started: list[Future[None]] = []
    try:
        with _explained(repo, None):
            # Weights come last, so that offline use can trust a snapshot with weights to be complete.
            for weights in (False, True):
                started += in_threads(fetch, [f for f in missing if is_weights(f) == weights], _PARALLEL_FILES, THREAD)
                _watch(started, activity)
    except BaseException:
        abandoned.set()
        _remove_partial_files(started, snapshot.parents[1] / "blobs")
        raise


def check_reachable(repo: str) -> None:
    """Fail within seconds if the Hub gives no answer at all. A download would fail only after its retries."""
    with _explained(repo, None):
        _within(ANSWER_IF_CACHED_S, lambda: get_session().head(constants.ENDPOINT, timeout=ANSWER_IF_CACHED_S))


def record_revision(repo: str, revision: str | None, commit: str) -> None:
    """Record the commit of a branch or tag, so that it is found offline. A download by commit does not do that."""
    if revision != commit and _cached_commit(repo, revision or "main") != commit:
        ref = _snapshot(repo, commit).parents[1] / "refs" / (revision or "main")
        with suppress(OSError):  # A read-only cache can still be used.
            ref.parent.mkdir(parents=True, exist_ok=True)
            with replacing(ref) as file:
                file.write(commit.encode())


def _remove_partial_files(downloads: list[Future[None]], blobs: Path) -> None:
    """Remove what abandoned downloads wrote. huggingface_hub never resumes such a file, so it would stay for good.

    A download removes its own file when its next data arrives, but a stalled one would outlive the process. Only files
    that this process has open are removed, since another one may be downloading the same model.
    """
    try:
        wait(downloads, _UNWIND_S)
    finally:  # A second Ctrl-C cuts only the wait short.
        with suppress(OSError, psutil.Error):
            for path in (Path(file.path) for file in psutil.Process().open_files()):
                # Version 1 of huggingface_hub resumes its partial files, whose names have only one dot.
                if path.parent == blobs.resolve() and path.match("*.*.incomplete"):
                    path.unlink(missing_ok=True)


def _new_bytes(snapshot: Path, sizes: Mapping[str, int]) -> int:
    """Return the disk space that a download needs. A cached blob of exactly a file's size counts as that file."""
    held = Counter(
        blob.stat().st_size for blob in snapshot.parents[1].glob("blobs/*") if not blob.suffix and blob.exists()
    )
    present = Counter(size for file, size in sizes.items() if (snapshot / file).exists())
    return sum((Counter(sizes.values()) - (held | present)).elements())


def _cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def _snapshot(repo: str, commit: str) -> Path:
    return _cache() / repo_folder_name(repo_id=repo, repo_type="model") / "snapshots" / commit


def _cached_commit(repo: str, revision: str) -> str | None:
    with suppress(OSError, ValueError):  # No file is required, since txi downloads only a part of a repository.
        options: dict[str, Any] = {"cache_dir": _cache(), "local_files_only": True, "ignore_patterns": "*"}
        commit = Path(snapshot_download(repo, revision=revision, **options)).name
        return commit if re.fullmatch("[0-9a-f]{40,64}", commit) else None  # A damaged reference names no commit.
    return None


def _ask(repo: str, revision: str | None) -> tuple[str, dict[str, int], str | None]:
    api = HfApi()
    info = api.model_info(repo, revision=revision, files_metadata=True, timeout=ANSWER_S)
    sizes = {file.rfilename: file.size for file in info.siblings or () if file.size is not None}
    if not sizes:  # Some mirrors leave the sizes out.
        tree = api.list_repo_tree(repo, revision=revision, recursive=True)
        sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    return str(info.sha), sizes, info.pipeline_tag


def _read_range(repo: str, commit: str, file: str, start: int, length: int) -> bytes:
    headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    url = hf_hub_url(repo, file, revision=commit)
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=STALL_S) as response:
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else start  # A mirror may ignore the range.
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk[skip:]
            skip = max(0, skip - len(chunk))
            if len(data) >= length:
                break
    return bytes(data[:length])


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Run `call` with a deadline. Retry once if a download that could not connect closed the shared HTTP client."""

    def attempt() -> T:
        client = get_session()
        try:
            return call()
        except Exception:
            if not client.is_closed:
                raise
        return call()

    return in_thread(attempt, THREAD).result(seconds)


def _watch(downloads: list[Future[None]], activity: Callable[[], object]) -> None:
    """Wait until all downloads finish, one fails, or the value of `activity` has not changed for too long."""
    pending, seen, since = set(downloads), None, time.monotonic()
    while pending:
        finished, pending = wait(pending, 0.2, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        if (now := activity()) != seen or finished:
            seen, since = now, time.monotonic()
        elif time.monotonic() - since > max(STALL_S, constants.HF_HUB_DOWNLOAD_TIMEOUT):
            raise TimeoutError


def _progress_class(report: Callable[[int], None], abandoned: threading.Event) -> type[tqdm]:
    """Return a progress bar class that reports bytes without drawing, and aborts an abandoned download."""

    class Silent(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if abandoned.is_set():
                raise InterruptedError
            self.n += n or 0
            report(int(self.n))

    return Silent


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP library and the Xet client each raise their own exception types.
        raise _explain(error, repo, revision) from None


def _explain(error: BaseException, repo: str, revision: str | None) -> TxiError:
    answer = error if hasattr(error, "response") else error.__cause__
    response: Any = getattr(answer, "response", None)
    status = getattr(response, "status_code", None)
    token = get_token()
    secrets.remember(token)
    login = "check that your token may read it (`hf auth whoami`)" if token else "set HF_TOKEN or run `hf auth login`"
    if isinstance(answer, GatedRepoError):
        return InputError(f"{repo} is gated. Ask for access at https://huggingface.co/{repo}, and {login}.")
    if isinstance(answer, RevisionNotFoundError) or (
        status == 404 and revision and not isinstance(answer, RepositoryNotFoundError)
    ):
        return InputError(f"{repo} has no revision {revision!r}. Name a branch, a tag or a commit that it has.")
    if status in (401, 403, 404):
        # A private repository always has an owner.
        advice = f"If it is private, {login}" if "/" in repo else "A model on the Hub is named OWNER/NAME"
        return InputError(
            f"{repo} is not a folder on this machine, and the Hub does not have it or does not show it to you "
            f"(HTTP {status}). Check the spelling. {advice}."
        )
    if status == 429:
        reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
        seconds = reset[1] if reset else response.headers.get("Retry-After", "")
        return LaunchError(
            f"the Hub's rate limit stopped the request for {repo} (HTTP 429). "
            f"Try again in {f'{seconds} s' if seconds.isdecimal() else 'a few minutes'}"
            f"{'' if token else f', or {login}, since the limit is higher with a token'}."
        )
    if is_disk_full(error) or (isinstance(error, OSError) and error.filename):
        return write_error(error, _cache(), "HF_HUB_CACHE")
    detail = f"HTTP {status}" if status else str(error).partition("\n")[0] or "no answer in time"
    # An error may quote a header, a signed URL, or a mirror's address with its password.
    detail = re.sub(r"\w+://\S+|Bearer .*", "...", secrets.mask(detail))
    return LaunchError(
        f"the Hub could not be reached for {repo} ({detail}). Check the network, HF_ENDPOINT and any proxy, "
        "and try again."
    )
