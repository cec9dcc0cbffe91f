"""Reduces a prompt to the checksums of its pieces, which tell how much of it another prompt shares.

A piece ends with each message, and at fixed places that lie further apart as the prompt goes on. So a shared prefix is
known to about 3% of its length, and a long prompt costs hardly more than a short one. The checksums stay in this
process and in its nameless temporary file; an imported folder gets none of them.
"""

import json
from array import array
from bisect import bisect_left
from itertools import accumulate
from typing import Any, NamedTuple
from zlib import crc32

from txi_backend.measuring.workloads.rows import Row

_CUTS = list(accumulate(range(500), lambda cut, _: cut + max(32, cut // 32), initial=0))
_ROLE_WIDTH = 16
"""Stands for the few tokens that a chat template puts around a message."""
_MEDIA_REPEATS = 200
"""An image or a sound counts as 2,000 bytes of text, whatever the size of its file."""


class Pieces(NamedTuple):
    checksums: bytes = b""
    """32 bits for each piece."""
    ends: bytes = b""
    """Where each piece ends, in bytes. It is empty for the blocks of a trace, which are of one size."""
    history: int = 0
    """How many pieces come before the model's last message. They were the whole prompt of the turn before."""


_NONE = Pieces()


def pieces_of(row: Row) -> Pieces:
    if row.blocks:
        return Pieces(array("I", [crc32(b"%d" % block) for block in row.blocks]).tobytes())
    if row.input_tokens or not (parts := prompt_parts(row)):
        return _NONE
    data, ends = b"".join(parts), list(accumulate(map(len, parts)))
    cuts = sorted({*_CUTS[: bisect_left(_CUTS, len(data))], *ends})
    checksums = array("I", map(crc32, map(data.__getitem__, map(slice, cuts, cuts[1:]))))
    roles = [message["role"] for message in row.messages or ()]
    replies_after = roles[::-1].index("assistant") if "assistant" in roles[1:] else None
    history = 0 if replies_after is None else bisect_left(cuts, ends[-replies_after - 2])
    return Pieces(checksums.tobytes(), array("I", cuts[1:]).tobytes(), history)


def prompt_parts(row: Row) -> list[bytes]:
    """The prompt in about the order of a chat template: the system prompt, the tools, and the other messages."""
    if row.ids:
        return [array("Q", row.ids).tobytes()]
    if not row.messages:
        return [text.encode(errors="replace") for text in row.texts]
    parts = [_message_text(message) for message in row.messages]
    if tools := (row.fields or {}).get("tools"):
        parts.insert(row.messages[0]["role"] == "system", json.dumps(tools, default=str))
    return [part.encode(errors="replace") for part in parts]


def _message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(
            part["text"] if part["type"] == "text" else f"{crc32(ascii(part).encode()):10}" * _MEDIA_REPEATS
            for part in content
        )
    calls = json.dumps(message["tool_calls"], default=str) if message.get("tool_calls") else ""
    return f"{message['role']:{_ROLE_WIDTH}}{content}{calls}"
