"""Turns a user's config, dataset or benchmark result into text, however it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from txi_backend.errors import InputError

SAMPLE_BYTES = 2**20
"""How much of a file is looked at. Pass more than this where there is more, so that a cut character does no harm."""
_BLOCK_BYTES = 2**16

# With more than one code page to choose from, a short text with one accent is often guessed wrongly.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xf0\x9f|(?:([\x80-\x9f\xa1-\xff])(?!\1)){5}")
"""Nearly any bytes decode as Windows-1252. These are UTF-8, or a word in another script, and would be garbled."""


@lru_cache(maxsize=1)  # A dataset is opened again on every lap.
def encoding_of(data: bytes, name: object) -> str:
    """The name of the codec that reads `data`: a form of Unicode, with or without a BOM, or Windows-1252."""
    import chardet

    # Colour codes and the end mark of DOS would make chardet take a text for binary data.
    data = data.translate(bytes.maketrans(b"\x1a\x1b", b"  "))
    found = chardet.detect(
        data, max_bytes=SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )
    if not found["encoding"]:
        raise InputError(f"{name} is not text, but {found['mime_type']}; unpack it, or save it as text in UTF-8")
    return found["encoding"].replace("ascii", "utf-8")  # The rest of the file may hold more than ASCII.


def text_of(data: bytes, name: object = "the file") -> str:
    """The text of a whole file."""
    return "".join(text_blocks(io.BytesIO(data), encoding_of(data, name), name))


def text_blocks(file: BinaryIO, encoding: str, name: object) -> Iterator[str]:
    """A file's text in blocks, with line feeds as line ends. Raises `InputError` at a byte that does not decode."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, data = 1, b"start"
    while data:
        data = file.read(_BLOCK_BYTES)
        try:
            if encoding == "cp1252" and (garbled := _NOT_WESTERN.search(data)):
                data.decode()  # In a file that is UTF-8 but for a stray byte, this names that byte.
                raise UnicodeDecodeError(encoding, data, *garbled.span(), "not Western text")
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(error.encoding, "ignore")))
            raise InputError(
                f"{name}, line {line}: the byte 0x{error.object[error.start]:02X} does not fit the file's encoding, so "
                "the file is damaged, mixed or in an encoding that txi does not read; save it as UTF-8"
            ) from None
        line += text.count("\n")
        if text:
            yield text
