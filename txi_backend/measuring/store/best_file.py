"""Writes best.yaml so that nothing a user added to it is lost. Its last line is a checksum, which shows an edit."""

import hashlib
import itertools
from pathlib import Path

from txi_backend.core.files import write_atomically
from txi_backend.measuring.store.tune_result import BEST


def replace_best(root: Path, text: bytes | None) -> Path | None:
    """Write best.yaml, or remove it if there is no `text`. Returns where a file that the user had edited is now.

    An edited file stays in its place for as long as txi would write the same text again.
    """
    path, moved = root / BEST, None
    if path.is_file():
        lines = path.read_bytes().splitlines(keepends=True)
        if text and _checksum(text).strip() in map(bytes.strip, lines):
            return None
        if lines[-1:] != [_checksum(b"".join(lines[:-1]))]:
            names = (root / f"best-earlier-{number}.yaml" for number in itertools.count(1))
            moved = path.rename(next(name for name in names if not name.exists()))
    if text:
        write_atomically(path, text, _checksum(text))
    else:
        path.unlink(missing_ok=True)
    return moved


def _checksum(text: bytes) -> bytes:
    return f"# By this checksum txi sees your edits, and keeps them: {hashlib.sha256(text).hexdigest()[:16]}\n".encode()
