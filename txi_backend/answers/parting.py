"""Finds where two generated replies part, and how near to a tie the model was there.

The texts decide, since engines spell special tokens and parts of characters each in their own way.
"""

import math
import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import takewhile

from txi_backend.answers.answer import END_OF_TEXT, Answer
from txi_backend.answers.texts import PIECE
from txi_backend.protocols.logprobs import Position

_UNSEEN = re.compile(r"<.*>|\[/?THINK\]|◁.*▷|analysis|assistant|final|thought|bytes:.*|.*\ufffd.*|")
"""Tokens that a reply's content may lack: markers, the names of channels, parts of characters, and space."""
_SKIPPED = re.compile(r"[\s\x80-\U0010ffff]{0,8}")


@dataclass(frozen=True)
class Parting:
    agreed: int
    """How many of the reference's tokens both replies begin with."""
    at: int | None = None
    """Where in their contents they part. None if they do not."""
    gap: float | None = None
    """By how many nats the surer side prefers its own token: infinite if it does not list the other's, or unknown."""
    least_gap: float = 0.0
    """How sure the reference is at least, where it does not list the candidate's token."""


def aligned(reference: Answer, candidate: Answer) -> list[tuple[Position, Position]]:
    """The positions that have the same prefix on both sides."""
    pairs = []
    for pair in zip(reference.positions, candidate.positions, strict=False):
        pairs.append(pair)
        if pair[0].token != pair[1].token:
            break
    return pairs


def parting_of(reference: Answer, candidate: Answer) -> Parting:
    ours, theirs = reference.content, candidate.content
    shared = sum(takewhile(bool, map(str.__eq__, ours, theirs)))
    ends = _token_ends(reference.positions, ours)
    # Words stand in for the tokens that are unknown.
    units = ends + [piece.end() for piece in PIECE.finditer(ours, ends[-1] if ends else 0)]
    agreed = bisect_right(units, shared)
    if ours == theirs or _at_the_end(reference, candidate, shared):
        return Parting(agreed)
    pairs = aligned(reference, candidate)
    if pairs and pairs[-1][0].token != pairs[-1][1].token and len(pairs) >= agreed:
        agreed, (own, other) = min(agreed, len(pairs) - 1), pairs[-1]
        ours_gap, theirs_gap = _gap(own, [other.token]), _gap(other, [own.token])
    else:
        ours_gap = _gap_in_text(reference.positions, ours, theirs, shared)
        theirs_gap = _gap_in_text(candidate.positions, theirs, ours, shared)
    gap = max((known[0] for known in (ours_gap, theirs_gap) if known), default=None)
    return Parting(agreed, units[agreed - 1] if agreed else 0, gap, ours_gap[1] if ours_gap else 0.0)


def _at_the_end(reference: Answer, candidate: Answer, shared: int) -> bool:
    """Whether they part only where the model ends its reply. Engines force it past that place each in their own way."""
    if not (reference.forced or candidate.forced):
        return False
    text = reference.content
    end = len(text) if reference.end is None and reference.ended else reference.end
    return end is not None and not text[min(end, shared) : max(end, shared)].strip()


def _token_ends(positions: list[Position], text: str) -> list[int]:
    """Where in the text each token ends, for as long as the tokens spell it."""
    ends, at = [], 0
    for position in positions:
        word, skipped = position.token.strip(), _SKIPPED.match(text, at)
        found = text.find(word, at, (skipped.end() if skipped else at) + len(word))
        if text.startswith(position.token, at):
            at += len(position.token)
        elif word and found >= 0:
            at = found + len(word)
        elif not _UNSEEN.fullmatch(word):
            break
        ends.append(at)
    return ends


def _gap(position: Position, rivals: list[str]) -> tuple[float, float] | None:
    """How far the position's own token is ahead of the likeliest of these rivals, and how far at least."""
    if not position.is_informative or (own := position.likeliest.get(position.token)) is None:
        return None
    if listed := [position.likeliest[rival] for rival in rivals if rival in position.likeliest]:
        return own - max(listed), own - max(listed)
    return math.inf, own - min(position.likeliest.values())


def _gap_in_text(positions: list[Position], text: str, other: str, shared: int) -> tuple[float, float] | None:
    """The gap where the other side's token is unknown: it must be one with which that side's text goes on."""
    ends = _token_ends(positions, text)
    starts, first_differing = [0, *ends], bisect_right(ends, shared)
    if not other[shared : shared + 2].isascii() or (first_differing == len(ends) and shared < len(text)):
        return None  # The other token may be a part of a character, or the tokens do not reach this far.
    # The other token may be longer than this side's last equal one, and tokens without text may lie between.
    earliest = max(bisect_right(ends, starts[first_differing] - 1), 0)
    gaps = []
    for index in range(earliest, min(first_differing + 1, len(ends))):
        position, start = positions[index], starts[index]
        rivals = [token for token in position.likeliest if token != position.token and _begins(other, start, token)]
        if start < starts[first_differing]:
            rivals = [token for token in rivals if start + len(token) > shared]
            if not rivals:
                continue
        if gap := _gap(position, rivals):
            gaps.append(gap)
    return min(gaps, default=None)


def _begins(text: str, start: int, token: str) -> bool:
    """Whether the text can go on with this token. Space at its start and its end has been removed."""
    if start >= len(text):
        return not token.strip() or bool(END_OF_TEXT.match(token))
    return text.startswith(token, start) and bool(token) if start else text.startswith(token.lstrip())
