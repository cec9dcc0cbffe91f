"""Where a server's error quotes the request, that text is neither stored nor taken for the server's own words."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from txi_backend.protocols.failures import ReplyError

_TEXT_FIELDS = frozenset({"prompt", "messages", "content", "text", "texts", "input", "inputs", "query", "documents"})
_QUOTE_LETTERS, _SHORTEST_TEXT = 12, 6
_CODE = r"\\+(?:u[\da-f]{4}|U[\da-f]{8}|x[\da-f]{2}|[0-3][0-7]{2})|%[89a-f][\da-f]|&#(?:x[\da-f]{3,}|\d{3,});"
"""A character outside ASCII, as JSON, Python, C, a URL or HTML writes it."""
_ESCAPE = re.compile(rf"(?P<code>{_CODE})|\\+[nrt]|%[\da-f]{{2}}|&#?\w+;", re.IGNORECASE)
_NO_LETTERS, _WORD = re.compile(r"[\W_]+"), re.compile(r"[^\W_]+")


def without_quote(error: ReplyError, body: bytes, *, keeps_text: bool) -> ReplyError:
    """The error with the cause that its own words give, and its message up to the first quote of this request."""
    texts = [_NO_LETTERS.sub("", text) for text in _texts(msgspec.json.decode(body))]
    texts += [text.encode("ascii", "ignore").decode() for text in texts if not text.isascii()]
    if not (quoted := _quoted_places(message := str(error), texts)):
        return error
    if not keeps_text:
        message = f"{message[: min(quoted)].rstrip()} [it quotes the request, which --save-outputs would keep]"
    if error.judge:
        places = _quoted_places(error.said, texts)  # A word that only begins like the request's text stays.
        error = error.judge(_WORD.sub(lambda word: word[0] * (not places.issuperset(range(*word.span()))), error.said))
    return ReplyError(error.cause, message, error.limit_s)


def _quoted_places(message: str, texts: list[str]) -> set[int]:
    """Only letters and digits are compared, since a quote may escape everything else in any way."""
    places = {place for found in _ESCAPE.finditer(message) if found["code"] for place in range(*found.span())}
    plain = _ESCAPE.sub(lambda found: " " * len(found[0]), message)
    starts = [place for place, each in enumerate(plain) if each.isalnum()]
    letters, joined = "".join(plain[place] for place in starts), "\n".join(texts)
    short = [text for text in texts if _SHORTEST_TEXT <= len(text) < _QUOTE_LETTERS]
    for start in range(len(letters)):
        piece = letters[start : start + _QUOTE_LETTERS]
        found = piece if len(piece) == _QUOTE_LETTERS and piece in joined else next(filter(piece.startswith, short), "")
        places.update(starts[start : start + len(found)])
    return places


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts([each for name, each in value.items() if name in _TEXT_FIELDS])
