"""Lets the Python functions take a dataset as a list, by saving it as the file that everything else reads."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from txi_backend.errors import InputError
from txi_backend.serving.state import state_dir, write_private


@contextmanager
def with_dataset_file(settings: Mapping[str, Any], out: str | os.PathLike[str] | None) -> Iterator[dict[str, Any]]:
    """The settings, with a file in place of a listed `dataset`.

    With `out` the file is kept, so that the run can be repeated. It is not in `out`, which users send to others.
    """
    if not isinstance(rows := settings.get("dataset"), list | tuple):
        yield dict(settings)
        return
    if not rows:
        raise InputError("the dataset is an empty list; give at least one prompt")
    lines = b"".join(_line(row, index) for index, row in enumerate(rows))
    with ExitStack() as stack:
        if out is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="txi-")))
        else:
            folder = state_dir() / "datasets"
        write_private(file := folder / f"dataset-{hashlib.sha256(lines).hexdigest()[:12]}.jsonl", lines)
        yield {**settings, "dataset": file}


def _line(row: object, index: int) -> bytes:
    named = {"prompt": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
    try:
        if isinstance(named, dict):
            return msgspec.json.encode(named) + b"\n"
        problem = f"its type is {type(row).__name__}"
    except (TypeError, UnicodeEncodeError) as error:
        problem = str(error)
    raise InputError(f"dataset[{index}] cannot be used ({problem}); give a prompt, a list of messages, or a row's dict")
