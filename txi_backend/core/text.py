"""Turns a user's config, dataset or benchmark result into text, however it was saved."""

from functools import lru_cache

SAMPLE_BYTES = 2**20
"""How much of a file is looked at. Pass more than this where there is more, so that a cut character does no harm."""

# With more than one code page to choose from, a short text with one accent is often guessed wrongly.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")


@lru_cache(maxsize=1)  # A dataset is opened again on every lap.
def encoding_of(data: bytes) -> str:
    """The name of the codec that reads `data`: a form of Unicode, with or without a BOM, or Windows-1252."""
    if data.isascii() and b"\0" not in data:  # ASCII is UTF-8, and chardet takes over 0.1 s to load.
        return "utf-8"
    import chardet

    found = chardet.detect(
        data, max_bytes=SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False
    )
    return found["encoding"] or "utf-8"


def text_of(data: bytes) -> str:
    """The text of a whole file. Bytes that do not fit its encoding become U+FFFD, the replacement character."""
    return data.decode(encoding_of(data), errors="replace")
