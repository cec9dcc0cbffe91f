"""Keeps a dataset's text out of the records where a server's error quotes the request."""

from collections.abc import Iterator
from typing import Any

import msgspec

_TEXT_FIELDS = frozenset({"prompt", "messages", "content", "text", "texts", "input", "inputs", "query", "documents"})
_QUOTE_LENGTH, _SHORTEST_TEXT = 16, 6


def without_quote(message: str, body: bytes) -> str:
    """The message up to the first place at which it repeats a text of this request."""
    texts = [" ".join(text.split()) for text in _texts(msgspec.json.decode(body))]
    short, joined = tuple(text for text in texts if _SHORTEST_TEXT <= len(text) < _QUOTE_LENGTH), "\n".join(texts)
    for start in range(len(message)):
        piece = message[start : start + _QUOTE_LENGTH]
        if piece.startswith(short) or (len(piece) == _QUOTE_LENGTH and piece in joined):
            return f"{message[:start].rstrip()} [it quotes the request, which --save-outputs would keep]"
    return message


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts([each for name, each in value.items() if name in _TEXT_FIELDS])
