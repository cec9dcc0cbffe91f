"""Turns a user's config, dataset or benchmark result into text, however it was saved."""

import io
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from txi_backend.errors import InputError

_SAMPLE_BYTES = 2**20
_PIECE_CHARACTERS = 2**15
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WESTERN = "cp1252"
"""With more code pages to choose from, chardet garbles 3% of short Western texts."""
_NOT_WESTERN = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xf0\x9f|(?:([\x80-\x9f\xa1-\xff])(?!\1)){5}"
    rb"|[a-z][\xb3\xb9\xbf][a-z]|[a-z]{3}\xb3"
)
"""Nearly any bytes decode as Windows-1252. These are UTF-8 or another language's letters, and would be garbled."""


def encoding_of(file: BinaryIO, name: object) -> str:
    """The name of the codec that reads a file: Unicode or Windows-1252. The file is left at its start."""
    start = file.read(_SAMPLE_BYTES)
    file.seek(0)
    # Colour codes and the end mark of DOS would make chardet take a short text for binary data.
    encoding, kind = _detected(start.translate(bytes.maketrans(b"\x1a\x1b", b"  ")))
    if not encoding:
        raise InputError(f"{name} is not text, but {kind}; unpack it, or save it as UTF-8 without control characters")
    if encoding == "ascii" or (encoding == _WESTERN and _NOT_WESTERN.search(start)):
        return "utf-8"  # A byte that is not UTF-8 then gives an error with its line.
    return encoding


@lru_cache(maxsize=2)  # A dataset is opened again on every lap.
def _detected(sample: bytes) -> tuple[str | None, str | None]:
    import chardet

    found = chardet.detect(
        sample, max_bytes=_SAMPLE_BYTES - 4, include_encodings=(*_UNICODE, _WESTERN), compat_names=False
    )
    return found["encoding"], found["mime_type"]


def media_type(start: bytes) -> str | None:
    """What a file that starts with these bytes is, such as application/gzip."""
    return _detected(start)[1]


def text_of(data: bytes, name: object = "the file") -> str:
    """The text of a whole file."""
    return "".join(piece for _, piece in text_pieces(io.BytesIO(data), name))


def text_pieces(file: BinaryIO, name: object) -> Iterator[tuple[int, str]]:
    """A file's lines with their numbers, a long line in several pieces. Every line end becomes a line feed.

    Raises `InputError` at a byte that does not decode.
    """
    line = 1
    with io.TextIOWrapper(file, encoding_of(file, name)) as text:
        try:
            while piece := text.readline(_PIECE_CHARACTERS):
                # The encoding was told from the file's start, and the rest may have been saved otherwise.
                if text.encoding == _WESTERN and (garbled := _NOT_WESTERN.search(data := piece.encode(_WESTERN))):
                    raise UnicodeDecodeError(_WESTERN, data, garbled.end() - 1, garbled.end(), "not Western text")
                yield line, piece
                line += piece[-1] == "\n"
        except UnicodeDecodeError as error:
            line += max(error.object.count(end, 0, error.start) for end in (b"\n", b"\r"))
            raise InputError(
                f"{name}, line {line}: the byte 0x{error.object[error.start]:02X} is not valid {text.encoding}, so "
                "the file is damaged, mixed or in an encoding that txi does not read; save it as UTF-8"
            ) from None
