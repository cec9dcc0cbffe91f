"""Places users as they would be found in a load that has run for a long time: at any turn, and in any part of a wait.

The turns of some conversations are laid end to end in time, and users are spread evenly over that line. So a long
conversation, or a long wait, gets as many more users as it would hold in the steady state.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from txi_backend.core.types import Target
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.conversations import Conversations
from txi_backend.measuring.workloads.scripts import MESSAGE_TOKENS, Script

_SAMPLED = 200
_GOLDEN = 0.6180339887498949
"""Multiples of it fill the interval from 0 to 1 evenly, however many there are."""


class Start(NamedTuple):
    which: int
    """The user's script, among those given."""
    place: int
    """The first turn that the user sends, from 0."""
    wait_s: float


def turn_shares(workload: Conversations) -> list[float]:
    """The share of a workload's requests that are first turns, second turns, and so on."""
    size = workload.size or _SAMPLED
    lengths = Counter(len(workload.plan(index).turns) for index in range(0, size, size // (2 * _SAMPLED) + 1))
    reaching = list(accumulate(lengths[turn] for turn in range(max(lengths), 0, -1)))[::-1]
    total = sum(reaching)
    return [float(f"{count / total:.4g}") for count in reaching]


def turn_spans(script: Script, target: Target, latency_s: float) -> list[float]:
    """For each turn that will fit the server, the seconds from the last request to it. The first turn has no wait."""
    spans, opening = [latency_s], script.system_tokens + script.tools_tokens + limits.TEMPLATE_TOKENS
    tokens, last = opening + script.turns[0].tokens, script.turns[0]
    for turn in script.turns[1:]:
        history = tokens + (last.answer_tokens if last.answer else last.output_tokens) + 2 * MESSAGE_TOKENS
        tokens, last = (opening if turn.restarts else history) + turn.tokens, turn
        if limits.excess(target, tokens, turn.output_tokens):
            break
        spans.append(max(latency_s + turn.think_s, turn.gap_s))
    return spans


def steady_starts(spans: Sequence[list[float]], ranks: Sequence[int]) -> Iterator[Start]:
    """A start for each user. `ranks` numbers the users among those of all workers, so that no two are in step."""
    ends = list(accumulate(map(sum, spans), initial=0.0))
    for user, rank in enumerate(ranks):
        at = (user + (rank + 0.5) * _GOLDEN % 1) / len(ranks) * ends[-1]
        which = min(bisect_right(ends, at), len(spans)) - 1
        turns = list(accumulate(spans[which], initial=ends[which]))
        place = min(bisect_right(turns, at), len(turns) - 1) - 1
        yield Start(which, place, max(turns[place + 1] - at, 0.0))
