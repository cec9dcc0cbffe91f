"""Where a server's error quotes the request, that text is neither stored nor taken for the server's own words."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from txi_backend.protocols.failures import ReplyError

_TEXT_FIELDS = frozenset({"prompt", "messages", "content", "text", "texts", "input", "inputs", "query", "documents"})
_TEXT_FIELDS |= {"tool_calls", "tools", "function", "arguments", "description", "reasoning", "reasoning_content"}
_QUOTE_LETTERS, _SURE_LETTERS, _SHORTEST_TEXT = 12, 40, 6
_CODE = r"\\+(?:u[\da-f]{4}|U[\da-f]{8}|x[\da-f]{2}|[0-3][0-7]{2})|%[89a-f][\da-f]|&#(?:x[\da-f]{3,}|\d{3,});"
"""A character outside ASCII, as JSON, Python, C, a URL or HTML writes it."""
_ESCAPE = re.compile(rf"(?P<code>{_CODE})|\\+[nrt]|%[\da-f]{{2}}|&#?\w+;", re.IGNORECASE)
_NO_LETTERS, _WORD = re.compile(r"[\W_]+"), re.compile(r"[^\W_]+")


def without_quote(error: ReplyError, body: bytes, *, keeps_text: bool) -> ReplyError:
    """The error with the cause that its own words give, and its message up to the first quote of this request."""
    given = [_lowered(text) for text in _texts(msgspec.json.decode(body))]
    # A text may itself hold what looks like an escape, and a quote may escape all that is outside ASCII.
    given += [_ESCAPE.sub(" ", text) for text in given if "\\" in text or "&" in text or "%" in text]
    texts, is_ascii = [_NO_LETTERS.sub("", text) for text in given], all(text.isascii() for text in given)
    texts += [text.encode("ascii", "ignore").decode() for text in texts if not text.isascii()]
    quoted = _quoted_places(message := str(error), texts, is_ascii=is_ascii)
    wholes = (" ".join(text.split()) for text in given if _SHORTEST_TEXT <= len(text) <= len(message))
    quoted |= {_lowered(message).find(text) for text in wholes if text} - {-1}  # These may have hardly any letters.
    if not quoted:
        return error
    if not keeps_text:
        message = f"{message[: min(quoted)].rstrip()} [it quotes the request, which --save-outputs would keep]"
    judged = _judged_again(error, _quoted_places(error.said, texts, is_ascii=is_ascii))
    return ReplyError(judged.cause, message, judged.limit_s)


def _lowered(text: str) -> str:
    return text.lower().replace("ς", "σ")  # noqa: RUF001 (the form of a lowered sigma depends on its place)


def _judged_again(error: ReplyError, places: set[int]) -> ReplyError:
    """A few words in common with the request may be the server's own, unless they stand in quotation marks."""
    if not (error.judge and places):
        return error
    if len(places) < _SURE_LETTERS and not error.said[: min(places)].endswith(("'", '"', "`")):
        return error
    judged = error.judge(_WORD.sub(lambda word: word[0] * (not places.issuperset(range(*word.span()))), error.said))
    return error if judged.cause == error.cause and judged.limit_s is not None else judged


def _quoted_places(message: str, texts: list[str], *, is_ascii: bool) -> set[int]:
    """Only letters and digits are compared, since a quote may escape everything else in any way."""
    codes = () if is_ascii else (found.span() for found in _ESCAPE.finditer(message) if found["code"])
    places = {place for span in codes for place in range(*span)}
    plain = _ESCAPE.sub(lambda found: " " * len(found[0]), message)
    starts = [place for place, each in enumerate(plain) if each.isalnum()]
    letters, joined = "".join(_lowered(plain[place])[0] for place in starts), "\n".join(texts)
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
