"""Shrinks an embedding reply as it arrives, so that it can be checked without decoding its floats."""

from txi_backend.protocols.failures import ReplyError

_NUMBER_STARTS = frozenset(b"-0123456789")


class Outline:
    """The reply with each list of numbers cut down to `[0]`. The search for brackets runs at memory speed."""

    __slots__ = ("_inside", "parts")

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self._inside = False

    def feed(self, piece: bytes) -> None:
        find, keep, size = piece.find, self.parts.append, len(piece)
        at, inside = 0, self._inside
        while at < size:
            if inside:
                end = find(93, at)  # ]
                if end < 0:
                    end = size
                else:
                    inside = False
                # Servers write a NaN or an infinity as null, nan, NaN or Infinity.
                if find(110, at, end) >= 0 or find(78, at, end) >= 0:  # n, N
                    raise ReplyError("malformed", "an embedding holds null, NaN or an infinity")
            else:
                end = find(91, at) + 1 or size  # [
                keep(piece[at:end])
                # A list that opens in any other way stays whole, and is decoded in full.
                if end < size and piece[end] in _NUMBER_STARTS:
                    keep(b"0")
                    inside = True
            at = end
        self._inside = inside
