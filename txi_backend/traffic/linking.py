"""Finds, for calls in the order of time, which prefix each shares with an earlier one, and its conversation.

Every token belongs to the first call that sent it. A call points to the call that owns the end of its shared prefix,
so the calls form a tree. That costs one entry per call, however long the prompts are.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from txi_backend.traffic.call_log import Call

IDLE_S = 600.0
"""A conversation is over after this long without a request."""
_GROWING = 0.8
"""Without text, the requests of a session hold its history if this share of them is longer than the one before."""
_CANDIDATES = 50


@dataclass(slots=True, eq=False)
class Request:
    """A call, with its place among the others."""

    call: Call
    parent: Request | None = None
    shared_tokens: int = 0
    """The length of the prefix that it has from `parent`, and that one from its own."""
    taken_tokens: int = 0
    """The length of the longest prefix that a later call has from this one."""
    previous: Request | None = None
    """The turn before it in its conversation."""
    opening: Request | None = None
    """The first turn of its conversation, unless it is that."""
    following: Request | None = None
    """The turn after it."""
    own_checksums: Sequence[int] = ()
    own_ends: Sequence[int] = ()
    """The token at which each of its own pieces ends."""

    @property
    def conversation(self) -> Request:
        return self.opening or self

    @property
    def think_s(self) -> float | None:
        """The wait after the last reply or, if the log does not say when that ended, after the last request."""
        if not self.previous:
            return None
        return max(self.call.time_s - self.previous.call.time_s - (self.previous.call.latency_s or 0), 0)

    @property
    def ideal_tokens(self) -> int:
        """What a perfect cache holds of it. The server also keeps the reply that it wrote in the turn before."""
        tokens = self.shared_tokens
        if (last := self.previous and self.previous.call) and tokens >= last.input_tokens:
            with_reply = last.input_tokens + last.output_tokens
            tokens = max(tokens, with_reply) if with_reply < self.call.input_tokens else tokens
        return min(tokens, self.call.input_tokens - 1)

    def owners(self, tokens: int) -> Iterator[tuple[Request, int, int]]:
        """The owner of each part of its first `tokens` tokens, with the part's start and end, from the last part."""
        owner: Request | None = self
        while owner and tokens:
            if owner.shared_tokens < tokens:
                yield owner, owner.shared_tokens, tokens
                tokens = owner.shared_tokens
            owner = owner.parent


@dataclass
class Linker:
    """`block_tokens` is the size of a trace's blocks. `has_history` is explained at `_GROWING`."""

    block_tokens: int
    has_history: bool
    _branches: dict[tuple[Request | None, int, int], Request] = field(default_factory=dict)
    """The call that first went on from a place in another's prompt with a certain piece."""
    _by_prompt: dict[int, list[Request]] = field(default_factory=dict)
    """The requests that no turn has followed yet, by their whole prompt."""
    _followed: dict[int, Request] = field(default_factory=dict)
    _by_session: dict[int, Request] = field(default_factory=dict)
    _common: Request = field(default_factory=lambda: Request(Call(0, 0, 0)))
    """Owns the prefix that stands for cache hits whose text is unknown."""

    def link(self, call: Call) -> Request:
        request = Request(call)
        answered = self._answered(call)
        previous = answered or self._last_in_conversation(call)
        if call.checksums:
            self._match(request)
        elif previous and self.has_history and call.input_tokens > previous.call.input_tokens:
            request.parent, request.shared_tokens = previous, previous.call.input_tokens
        elif call.cached_tokens:
            request.parent, request.shared_tokens = self._common, min(call.cached_tokens, call.input_tokens)
        # A trace's blocks show only to within a block that it repeats the whole prompt before it.
        if previous and call.checksums and not call.ends:
            answered = previous if request.shared_tokens + self.block_tokens > previous.call.input_tokens else None
        if answered and request.shared_tokens < answered.call.input_tokens < call.input_tokens:
            request.parent, request.shared_tokens = answered, answered.call.input_tokens
        if parent := request.parent:
            parent.taken_tokens = max(parent.taken_tokens, request.shared_tokens)
        if previous:
            request.previous, request.opening, previous.following = previous, previous.conversation, request
        if call.session is not None:
            self._by_session[call.session] = request
        if call.ends:
            self._by_prompt.setdefault(hash(call.checksums), []).append(request)
        call.checksums = call.ends = b""
        return request

    def _answered(self, call: Call) -> Request | None:
        """The request whose whole prompt this call repeats before a reply. Many conversations may open alike."""
        same = self._by_prompt.get(_history(call), [])
        free = [other for other in same[: -_CANDIDATES - 1 : -1] if _may_follow(other, call)]
        best = min(free, key=lambda r: (r.call.session != call.session, _is_running(r.call, call)), default=None)
        if best:
            self._followed[_history(call)] = same.pop(same.index(best, -_CANDIDATES))
        return best

    def _last_in_conversation(self, call: Call) -> Request | None:
        """The last turn of the call's session or, without one, of the conversation that it goes back in.

        A call that is sent while that turn runs starts a conversation of its own, so that a replay overlaps them too.
        """
        last = self._followed.get(_history(call)) if call.session is None else self._by_session.get(call.session)
        while last and last.following:
            last = last.following
        return last if last and _may_follow(last, call) and not _is_running(last.call, call) else None

    def _match(self, request: Request) -> None:
        """Find the longest prefix that was sent before, and enter the rest as the request's own."""
        call = request.call
        checksums, owner, at, tokens = array("I", call.checksums), None, 0, 0
        while at < len(checksums) and (branch := self._branches.get((owner, at, checksums[at]))):
            own = branch.own_checksums
            differences = compress(count(), map(ne, own, checksums[at : at + len(own)]))
            equal = next(differences, min(len(own), len(checksums) - at))
            owner, at, tokens = branch, at + equal, branch.own_ends[equal - 1]
        request.parent, request.shared_tokens = owner, min(tokens, call.input_tokens)
        if at < len(checksums):
            self._branches[owner, at, checksums[at]] = request
            request.own_checksums, request.own_ends = checksums[at:], self._token_ends(call, at, request.shared_tokens)

    def _token_ends(self, call: Call, at: int, tokens: int) -> Sequence[int]:
        """The log gives only the whole length, so what the shared prefix leaves of it is divided by bytes."""
        if not call.ends:
            blocks = range(at + 1, len(call.checksums) // 4 + 1)
            return array("I", [min(block * self.block_tokens, call.input_tokens) for block in blocks])
        ends = array("I", call.ends)
        start = ends[at - 1] if at else 0
        per_byte = (call.input_tokens - tokens) / (ends[-1] - start)
        return array("I", [tokens + round((end - start) * per_byte) for end in ends[at:]])


def _history(call: Call) -> int:
    return hash(call.checksums[: 4 * call.history])


def _may_follow(earlier: Request, call: Call) -> bool:
    return not earlier.following and call.time_s - earlier.call.time_s - (earlier.call.latency_s or 0) <= IDLE_S


def _is_running(earlier: Call, call: Call) -> bool:
    return call.time_s < earlier.time_s + (earlier.latency_s or 0) - 0.001


def sessions_hold_history(calls: Sequence[Call]) -> bool:
    """Whether prompts grow within sessions more often than chance would have it."""
    last: dict[int, int] = {}
    pairs = growing = 0
    for call in calls:
        if call.session is not None:
            if call.session in last:
                pairs, growing = pairs + 1, growing + (call.input_tokens > last[call.session])
            last[call.session] = call.input_tokens
    return bool(pairs) and growing >= _GROWING * pairs
