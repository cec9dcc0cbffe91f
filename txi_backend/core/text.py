"""Turns a user's config, dataset or benchmark result into text, however it was saved."""

import io
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from txi_backend.errors import InputError

_SAMPLE_BYTES = 2**20
_PIECE_CHARACTERS = 2**15
_SAMPLE = re.compile(rb"[\x01-\x7f]*[^\0\r\n]*(?:[\r\n]|.*)", re.DOTALL)
"""The first line that is not ASCII settles the encoding. Otherwise one stray byte would make UTF-8 a code page."""
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
)
"""Unicode, and the common code pages of Windows. With rarer ones to choose from, short texts are misread."""


def encoding_of(file: BinaryIO, name: object) -> str:
    """The name of the codec that reads a file. The file is left at its start."""
    sample = _SAMPLE.match(file.read(_SAMPLE_BYTES))
    file.seek(0)
    encoding, kind = _detected(sample[0] if sample else b"")
    if not encoding:
        raise InputError(f"{name} is not text, but {kind}; unpack it, or save it as UTF-8 without control characters")
    return encoding.replace("ascii", "utf-8")  # The rest of the file may hold more than ASCII.


@lru_cache(maxsize=2)  # A dataset is opened again on every lap.
def _detected(sample: bytes) -> tuple[str | None, str | None]:
    import chardet

    found = chardet.detect(
        sample, max_bytes=_SAMPLE_BYTES - 4, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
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
                yield line, piece
                line += piece[-1] == "\n"
        except UnicodeDecodeError as error:
            line += max(error.object.count(end, 0, error.start) for end in (b"\n", b"\r"))
            raise InputError(
                f"{name}, line {line}: the byte 0x{error.object[error.start]:02X} is not valid {text.encoding}, so "
                "the file is damaged, mixed or in an encoding that txi does not read; save it as UTF-8"
            ) from None
