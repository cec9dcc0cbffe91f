"""Turns a user's config, dataset or benchmark result into text, however it was saved."""

import io
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from txi_backend.errors import InputError

_SAMPLE_BYTES = 2**20
_PIECE_CHARACTERS = 2**15
_FIRST_LINES = re.compile(rb"[\x01-\x7f]*[^\0\r\n]*(?:[\r\n]|.*)", re.DOTALL)
"""The first line that is not ASCII says whether a file is Unicode. Otherwise one stray byte would make it not so."""
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WESTERN = "cp1252"
_CODE_PAGES = (_WESTERN, "cp1250", "cp1254", "cp932", "cp949", "gb18030", "big5hkscs")
_OTHER_ALPHABETS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874")
_OTHER_WORD = re.compile(rb"[\xa1-\xff]{3}")
"""Without such a word, those alphabets are no candidates. The Italian word "è" is a Russian one too."""
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xf0\x9f|(?:([\x80-\x9f\xa1-\xff])(?!\1)){5}")
"""Nearly any bytes decode as Windows-1252. These are UTF-8, or a word in another script, and would be garbled."""


def encoding_of(file: BinaryIO, name: object) -> str:
    """The name of the codec that reads a file. The file is left at its start."""
    start = file.read(_SAMPLE_BYTES)
    file.seek(0)
    first = _FIRST_LINES.match(start)
    encoding, kind = _detected(first[0] if first else b"")
    if not encoding:
        raise InputError(f"{name} is not text, but {kind}; unpack it, or save it as UTF-8 without control characters")
    if encoding == _WESTERN:
        return _code_page(start) or "utf-8"  # That refuses the file at its first such byte, with the line.
    return encoding.replace("ascii", "utf-8")  # The rest of the file may hold more than ASCII.


@lru_cache(maxsize=2)  # A dataset is opened again on every lap.
def _detected(sample: bytes) -> tuple[str | None, str | None]:
    import chardet

    found = chardet.detect(
        sample, max_bytes=_SAMPLE_BYTES - 4, include_encodings=(*_UNICODE, _WESTERN), compat_names=False
    )
    return found["encoding"], found["mime_type"]


@lru_cache(maxsize=1)
def _code_page(start: bytes) -> str | None:
    """The code page of a file that is not Unicode, or None if that is unclear.

    chardet's first choice garbles 3% of Western texts of one line, so another page must lead by far. The margins were
    chosen on the translations of GTK, GLib and APT into twenty languages.
    """
    import chardet

    text = b"\n".join(line for line in start.splitlines() if not line.isascii()) + b"\n"
    pages = _CODE_PAGES + (_OTHER_ALPHABETS if _OTHER_WORD.search(text) else ())
    ranked = chardet.detect_all(text, ignore_threshold=True, include_encodings=pages, compat_names=False)
    western = sum(each["confidence"] for each in ranked if each["encoding"] == _WESTERN)
    lead = ranked[0]["confidence"] / (western + 0.005)
    if lead >= 3:
        return ranked[0]["encoding"]
    return _WESTERN if lead <= 1.5 and not _NOT_WESTERN.search(text) else None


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
                "the file is damaged, mixed or in an encoding that txi cannot tell; save it as UTF-8"
            ) from None
