"""Warns where conversations did not go as the workload describes them."""

from collections.abc import Iterator
from itertools import accumulate
from math import sqrt

from txi_backend.core.types import Notice
from txi_backend.measuring.store.results import Stage

_LOOSE_TOKENS = 64
"""Hits may differ from the ideal by this much per request: caches work in blocks, and also hold the chat template."""
_LEAST_SHARE = 0.03


def wrong_mix(stage: Stage) -> Iterator[Notice]:
    """Whether the later turns, or the earlier ones, have under half of the share that they have in the workload."""
    shares, measured = stage.client.turn_shares, {turn.turn: turn.requests for turn in stage.turns}
    total, turns = sum(measured.values()), range(1, len(shares) + 1)
    for order, side in (turns[::-1], "later"), (turns, "earlier"):
        sums = accumulate(shares[turn - 1] for turn in order), accumulate(measured.get(turn, 0) for turn in order)
        # A conversation has each turn once, so chance is judged by the count of the part's commonest turn.
        commonest = accumulate((shares[turn - 1] * total for turn in order), max)
        short = [
            (share - count / total, turn, share, count)
            for turn, share, count, expected in zip(order, *sums, commonest, strict=True)
            if share >= _LEAST_SHARE and count < share * total / 2
            if (1 - count / (share * total)) * sqrt(expected) >= 2 or (not count and share >= 1 / 3)
        ]
        if short:
            _, turn, share, count = max(short)
            advice = "Raise --duration" if stage.method == "steady" else "Give --duration in place of --requests"
            if stage.conversations and stage.conversations.outgrew:
                advice = "Raise the server's context, or lower --turns"
            which = "First turns" if turn == 1 else f"Turns {turn} and {side}"
            yield Notice(
                "turn_mix",
                f"{which} are {share:.0%} of the workload's requests, but {count:,} of the {total:,} that were "
                f"measured, so the figures are not those of the workload. {advice}.",
            )
            return


def conversation_warnings(stage: Stage, prefix_caching: bool | None) -> Iterator[Notice]:
    if (ended := stage.conversations) and ended.outgrew:
        yield Notice(
            "outgrew_context",
            f"{ended.outgrew:,} of the {ended.finished + ended.outgrew + ended.failed:,} conversations that ended "
            "outgrew the server's context, so their last turns were not measured. Raise server.max_total_tokens, or "
            "lower --turns or the lengths.",
        )
    hit, ideal = stage.cache.hit_share, stage.cache.ideal_share
    if hit is None or ideal is None or abs(hit - ideal) * (stage.tokens.input or 0) < _LOOSE_TOKENS * stage.requests.ok:
        return
    shares = f"The server took {hit:.0%} of the input tokens from its prefix cache, where {ideal:.0%} could be reused"
    if hit > ideal + 0.1:
        advice = "It may hold an earlier run's prompts, which flatters TTFT. Restart it, or use other conversations."
        yield Notice("prefix_cache", f"{shares}. {advice}")
    elif hit < 0.75 * ideal and prefix_caching is not False:
        advice = "Histories were evicted or went to another replica, or prefix caching is off."
        yield Notice("cache_misses", f"{shares}. {advice}")
