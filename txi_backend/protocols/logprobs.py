"""Asks each route for the log-probabilities of generated tokens, and reads the three forms that they come in."""

import math
from typing import Any

import msgspec

from txi_backend.core.display import value_at
from txi_backend.core.types import Target
from txi_backend.protocols.failures import UNREADABLE
from txi_backend.protocols.requests import Shape

ALTERNATIVES = 5
"""The most that TGI gives by default."""
_IMPOSSIBLE = -9000
"""Servers write minus infinity as -9999 or less."""


class Position(msgspec.Struct, array_like=True):
    """A generated token, and the log-probabilities of the likeliest tokens in its place, by their text."""

    token: str
    likeliest: dict[str, float]

    @property
    def is_informative(self) -> bool:
        """False for the placeholders of servers that speculate or cannot compute them: no rivals, or all alike."""
        values = sorted(self.likeliest.values(), reverse=True)
        return len(values) > 1 and values[1] < 0 and (len(values) == 2 or values[0] > values[-1])


def logprob_fields(target: Target, api: str) -> dict[str, Any]:
    """What to add to the body of a request on this route."""
    if api == "native":
        return {"parameters": {"top_n_tokens": ALTERNATIVES}}
    if api == "chat":
        return {"logprobs": True, "top_logprobs": ALTERNATIVES}
    return {} if target.engine == "tgi" else {"logprobs": ALTERNATIVES}


def read_logprobs(shape: Shape, body: bytes) -> list[Position]:
    """The positions of a whole reply. Empty if it has none, or has them in an unknown form."""
    try:
        reply = msgspec.json.decode(body)
        if shape == "native":
            tokens = reply["details"]["tokens"]
            others = reply["details"].get("top_tokens") or [[]] * len(tokens)
            return [_position("text", token, top) for token, top in zip(tokens, others, strict=True)]
        given = reply["choices"][0]["logprobs"]
        if content := value_at(given, "content"):  # llama.cpp uses chat's form for completions too.
            return [_position("token", token, token.get("top_logprobs") or []) for token in content]
        others = given.get("top_logprobs") or [{}] * len(given["tokens"])
        rows = zip(given["tokens"], given["token_logprobs"], others, strict=True)
        return [_checked(token, [(token, logprob), *(top or {}).items()]) for token, logprob, top in rows]
    except (*UNREADABLE, LookupError, TypeError, ValueError, AttributeError):
        return []


def _position(key: str, chosen: dict[str, Any], top: list[dict[str, Any]]) -> Position:
    return _checked(chosen[key], [(each[key], each["logprob"]) for each in (chosen, *top)])


def _checked(token: object, pairs: list[tuple[str, Any]]) -> Position:
    if not isinstance(token, str):
        raise TypeError
    # Parts of characters can share one text. The first of them is the likeliest.
    usable = [(text, value) for text, value in reversed(pairs) if value is not None and _IMPOSSIBLE < value < math.inf]
    return Position(token, {str(text): min(float(value), 0.0) for text, value in usable})
