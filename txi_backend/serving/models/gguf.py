"""GGUF models: which file is meant, and what its metadata says."""

import io
import re
import struct
from contextlib import suppress
from typing import Any

from txi_backend.errors import InputError
from txi_backend.serving.models.folder import check_files
from txi_backend.serving.models.listing import Listing

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_HEAD_BYTES = 1 << 18  # the architecture's keys come before the tokenizer's, which fill megabytes


def choose_gguf(listing: Listing) -> tuple[str, ...]:
    """The one model's file, or all its parts in order."""
    every = [file for file in listing.sizes if file.lower().endswith(".gguf")]
    models = {_PART.sub("", file): file for file in every if not re.search("mmproj|imatrix", file, re.IGNORECASE)}
    pick = listing.pick
    if pick in every:
        chosen = [pick]
    else:
        ending = re.compile(rf"(^|[-._/]){re.escape(pick or '')}(\.gguf)?$", re.IGNORECASE)
        chosen = [file for whole, file in models.items() if not pick or ending.search(whole)]
    if len(chosen) != 1:
        if not models:
            raise InputError(f"{listing.name} has no GGUF model, so :{pick} selects nothing. Drop it.")
        problem = f"has {len(chosen) or 'no'} GGUF models" + (f" that match {pick}" if pick else "")
        example = re.split(r"[-.]", min(models)[: -len(".gguf")])[-1]
        raise InputError(
            f"{listing.name} {problem}. Pick one by its quantization or file name, as in {listing.name}:{example}. "
            f"It has: {', '.join(sorted(models))}"
        )
    if not (part := _PART.search(chosen[0])):
        return (chosen[0],)
    return tuple(_PART.sub(f"-{number:05}-of-{part[1]}", chosen[0]) for number in range(1, int(part[1]) + 1))


def read_metadata(listing: Listing, file: str) -> dict[str, Any]:
    """The keys at the file's start, without the tokenizer's."""
    head = io.BytesIO(listing.read(file, 0, _HEAD_BYTES))
    metadata: dict[str, Any] = {}
    if head.read(4) == b"GGUF":
        with suppress(struct.error, KeyError, OverflowError, RecursionError):  # what was read ends mid-value
            _version, _tensors, count = struct.unpack("<IQQ", head.read(20))
            for _ in range(count):
                key = _value(head, _STRING)
                metadata[key] = _value(head, _value(head, 4))
    if "general.architecture" not in metadata:
        if not listing.commit:
            check_files(listing.folder, [file])
        raise InputError(f"{file} of {listing.name} is not a GGUF model, or is damaged. Download or convert it again.")
    return {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}


def _value(stream: io.BytesIO, kind: int) -> Any:
    if kind == _STRING:
        return stream.read(_value(stream, 10)).decode(errors="replace")
    if kind == _ARRAY:
        item, count = _value(stream, 4), _value(stream, 10)
        return [_value(stream, item) for _ in range(count)]
    layout = struct.Struct(f"<{_SCALARS[kind]}")
    return layout.unpack(stream.read(layout.size))[0]
