"""Writes best.yaml so that nothing a user added to it is lost. Its last line is a checksum, which shows an edit."""

import hashlib
import itertools
from pathlib import Path

import yaml

from txi_backend.config.deployed import Chosen, best_settings
from txi_backend.config.reading import Tree, overlaid
from txi_backend.core.files import write_atomically
from txi_backend.measuring.store.tune_result import BEST

MATRIX_HEADING = b"# Written by txi. The best variant of this matrix is "
TUNE_HEADING = b"# The best set-up that `txi tune` found. Serve it with `txi up -c`.\n"


def save_best(root: Path, heading: bytes, config: Tree, chosen: Chosen, open_inputs: int) -> Path | None:
    """Write a winner's config as it is deployed: with what txi chose for its launch, and with its real weights.

    `open_inputs` is the most that its load had open. It returns what `replace_best` does.
    """
    config = overlaid(config, best_settings(chosen, config["server"].get("engine_args") or {}, open_inputs))
    del config["server"]["no_weights"]
    return replace_best(root, heading + yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())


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
