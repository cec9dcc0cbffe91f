"""Checks that embeddings are finite and of one size, whether they come as lists of numbers or as base64."""

import binascii
import math
import re
import struct
from collections.abc import Collection
from typing import Any

import msgspec

from txi_backend.protocols.failures import UNREADABLE, ReplyError

_NOT_FINITE = "an embedding holds null, NaN or an infinity"
_FORMATS = {"float16": "e", "fp8_e5m2": "e", "int8": "b", "binary": "b", "uint8": "B", "ubinary": "B", "fp8_e4m3": "B"}
"""The `struct` code by which each type other than float32 is read."""
_BITS_PER_NUMBER = {"binary": 8, "ubinary": 8}
_NUMBER_STARTS = frozenset(b"-0123456789")
_SHORT_LIST_BYTES = 512
_CUT_DOWN = [0.0]
"""What `Outline` leaves of a vector."""
_OVERFLOWS = re.compile(rb"[eE]\+?[1-9][0-9]{2}").search
_MOST_KNOWN_LENGTHS = 4096


class _Asked(msgspec.Struct, gc=False):
    """What a request says about the form of its vectors."""

    dimensions: int | None = None
    embed_dtype: str | None = None
    output_dtype: str | None = None
    endianness: str | None = None


_ASKED = msgspec.json.Decoder(_Asked)


def read_vectors(found: list[Any], request: bytes, outlined: Collection[int] | None) -> int | None:
    """Check the vectors, and turn those in base64 into lists. Returns their size, unless the request set it.

    `outlined` are the `Outline.sizes` of a reply that was shrunk. Its vectors are checked, but not given in full.
    """
    try:
        asked = _ASKED.decode(request) if request else _Asked()
    except UNREADABLE:
        asked = _Asked()
    kind, sizes = asked.embed_dtype or asked.output_dtype or "float32", set(outlined or ())
    for place, vector in enumerate(found):
        if vector == _CUT_DOWN:
            continue
        if isinstance(vector, str):
            raw = _unbase64(vector)
            if outlined is not None and kind == "float32" and not asked.endianness and _surely_finite(raw):
                sizes.add(len(raw) // 4)
                continue
            found[place] = vector = _unpacked(raw, kind, asked.endianness == "big")
        if not isinstance(vector, list) or not vector:
            raise ReplyError("malformed", "an embedding is empty, or is not a list of numbers")
        sizes.add(len(vector))
    if len(sizes) > 1:
        raise different_sizes(*sorted(sizes)[:2])
    size = sizes.pop() if sizes else None
    if size and asked.dimensions and size != math.ceil(asked.dimensions / _BITS_PER_NUMBER.get(kind, 1)):
        raise ReplyError("malformed", f"the embeddings have {size} numbers, where {asked.dimensions} were asked for")
    return None if asked.dimensions else size


def different_sizes(one: int, other: int) -> ReplyError:
    return ReplyError("malformed", f"the embeddings have different sizes: {one} and {other} numbers")


def _unbase64(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text.replace("\n", ""), strict_mode=True)
    except ValueError:
        raise ReplyError("malformed", "an embedding is text, but not base64") from None


def _surely_finite(raw: bytes) -> bool:
    """Whether these are whole float32 numbers, none of which has the highest bits of its exponent all set."""
    highest = raw[3::4]
    return bool(raw) and not len(raw) % 4 and 0x7F not in highest and 0xFF not in highest


def _unpacked(raw: bytes, kind: str, big_endian: bool) -> list[float]:
    code = _FORMATS.get(kind, "f")
    if width := {"bfloat16": 2, "fp8_e5m2": 1}.get(kind):  # Each is the upper half of a wider type.
        zeros, halves = bytes(width), (raw[at : at + width] for at in range(0, len(raw), width))
        raw = b"".join(half + zeros if big_endian else zeros + half for half in halves)
    count, rest = divmod(len(raw), struct.calcsize(code))
    if rest:
        raise ReplyError("malformed", f"a base64 embedding is not a whole number of {kind} values")
    numbers = struct.unpack(f"{'>' if big_endian else '<'}{count}{code}", raw)
    vector = list(map(_e4m3 if kind == "fp8_e4m3" else float, numbers))
    if not math.isfinite(sum(vector)):
        raise ReplyError("malformed", _NOT_FINITE)
    return vector


def _e4m3(byte: int) -> float:
    exponent, fraction = byte >> 3 & 15, byte & 7
    size = math.nan if byte & 127 == 127 else math.ldexp(fraction + 8 * bool(exponent), max(exponent, 1) - 10)
    return -size if byte & 128 else size


class Outline:
    """Shrinks an embedding reply as it arrives, so that it can be checked without decoding its floats.

    Each long list of numbers is cut down to `[0]`. The search for brackets runs at memory speed, but counting numbers
    does not. So `known` keeps the count for each length of text, and may be shared by the replies of one model.
    """

    __slots__ = ("_known", "_open", "parts", "sizes")

    def __init__(self, known: dict[int, int] | None = None) -> None:
        self.parts: list[bytes] = []
        self.sizes: set[int] = set()
        """How many numbers the lists that were cut down had."""
        self._known = {} if known is None else known
        self._open: list[bytes] = []
        """The text of a list that has not ended yet."""

    def feed(self, piece: bytes) -> None:
        find, keep, size, begun, known = piece.find, self.parts.append, len(piece), self._open, self._known
        at = 0
        while at < size:
            if not begun:
                end = find(91, at) + 1 or size  # [
                keep(piece[at:end])
                at = end
                # A list that opens in any other way stays whole, and is decoded in full.
                if at == size or piece[at] not in _NUMBER_STARTS:
                    continue
            end = find(93, at)  # ]
            if end < 0:
                end = size
            # Servers write a NaN or an infinity as null, nan, NaN or Infinity.
            if find(110, at, end) >= 0 or find(78, at, end) >= 0:  # n, N
                raise ReplyError("malformed", _NOT_FINITE)
            if end == size:
                begun.append(piece[at:])
                return
            if begun or not (count := known.get(end - at)):
                self._end_list(b"".join([*begun, piece[at:end]]))
                begun.clear()
            else:
                self.sizes.add(count)
                keep(b"0")
            at = end

    def _end_list(self, numbers: bytes) -> None:
        if len(numbers) < _SHORT_LIST_BYTES:
            self.parts.append(numbers)
            return
        if not (count := self._known.get(len(numbers))):
            marks = numbers.translate(None, b"0123456789.")
            if (b"E" in marks or marks.count(b"e") != marks.count(b"e-")) and _OVERFLOWS(numbers):
                raise ReplyError("malformed", _NOT_FINITE)
            count = marks.count(b",") + 1
            if len(self._known) < _MOST_KNOWN_LENGTHS:
                self._known[len(numbers)] = count
        self.sizes.add(count)
        self.parts.append(b"0")
