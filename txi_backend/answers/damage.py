"""Decides whether ruined replies, or the places at which replies part, can still be chance."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from txi_backend.answers.agreement import ProbeResult
from txi_backend.answers.flaws import FLAWS

DECISIVE = 1e-3
"""A finding decides if a healthy server has at most this chance of causing it."""
SUSPECT = 0.02
_FIRST_TOKEN_MISSES = 0.02
_FIRST_TOKEN_FACTOR = 4
"""A model is less sure of a reply's first token than of the others, but not by more than this."""
_PLACES_TRIED = 10
"""The place from which replies part is chosen among about so many, which makes a finding so much likelier."""


class Finding(NamedTuple):
    chance: float
    reason: str
    flaw: str | None = None


def chance_of(count: int, trials: int, rate: float) -> float:
    """The probability of at least `count` events in so many trials."""
    if count <= 0 or rate >= 1:
        return 1.0
    if rate <= 0:
        return 0.0

    def exactly(events: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(events + 1) - math.lgamma(trials - events + 1)
        return math.exp(ways + events * math.log(rate) + (trials - events) * math.log1p(-rate))

    return max(1 - math.fsum(map(exactly, range(count))), 0.0)


def findings(compared: list[ProbeResult], noise: list[ProbeResult], tolerance: float) -> list[Finding]:
    """What speaks against the candidate, apart from its agreement. The least likely to be chance comes first."""
    found = [*_first_tokens(compared, noise), *_late_partings(compared, noise, tolerance)]
    for whole in (False, True):
        sides = ([each for each in side if bool(each.probe.output_tokens) == whole] for side in (compared, noise))
        found = [*_ruined(*sides, tolerance=tolerance, noun="whole replies" if whole else "answers"), *found]
    return sorted(found, key=lambda finding: max(finding.chance, DECISIVE))


def _ruined(compared: list[ProbeResult], noise: list[ProbeResult], *, tolerance: float, noun: str) -> Iterator[Finding]:
    """Each flaw is weighed against the replies that parted, and against how often the reference shows it."""
    parted = [each for each in compared if each.parted or each.flaws]
    counts = Counter(flaw for each in parted for flaw in each.flaws)
    for flaw, (phrase, rate) in FLAWS.items():
        if not (count := counts[flaw]):
            continue
        if flaw == "unlikely":  # This one is a matter of degree.
            rate = max(rate, tolerance)
        rate += sum(flaw in each.reference_flaws for each in compared) / len(compared)
        rate += sum(flaw in each.reference_flaws for each in parted) / len(parted)
        rate += 2 * sum(flaw in each.flaws for each in noise) / max(len(noise), 1)
        detail = next((f" ({each.example.candidate})" for each in parted if flaw == "broken" in each.flaws), "")
        reason = f"{count} of the candidate's {len(compared)} {noun} {phrase}{detail}."
        yield Finding(chance_of(count, len(parted), rate), reason, flaw)


def _first_tokens(compared: list[ProbeResult], noise: list[ProbeResult]) -> Iterator[Finding]:
    """Replies that have nothing in common with the reference's, while the others hardly differ."""
    greedy = [each for each in compared if each.positions and each.agreed is not None]
    if not (count := _distinct([each for each in greedy if each.is_clear_miss and not each.agreed])):
        return
    later = sum(each.parted and bool(each.agreed) for each in greedy) / max(sum(e.positions - 1 for e in greedy), 1)
    own = sum(each.is_clear_miss and each.agreed == 0 for each in noise) / max(len(noise), 1)
    rate = max(_FIRST_TOKEN_MISSES, _FIRST_TOKEN_FACTOR * later) + 2 * own
    reason = (
        f"{count} of the candidate's {len(greedy)} replies differ from their first token, and the others hardly do."
    )
    yield Finding(chance_of(count, len(greedy), rate), reason)


def _late_partings(compared: list[ProbeResult], noise: list[ProbeResult], tolerance: float) -> Iterator[Finding]:
    """Whole replies whose agreement is beyond the tolerance from some token on."""
    whole, own = ([each for each in side if each.probe.output_tokens and each.positions] for side in (compared, noise))
    allowed = tolerance + _miss_rate(own)
    for start in sorted({0, *(each.agreed or 0 for each in whole if each.is_clear_miss)}):
        later = [each for each in whole if each.positions > start]
        count = _distinct([each for each in later if (each.is_clear_miss if start else each.misses)])
        positions = sum(each.positions - start for each in later)
        chance = chance_of(count, positions, max(allowed, 2 * _miss_rate(whole)) if start else allowed)
        if count > 2 and (chance := chance * (_PLACES_TRIED if start else 1)) <= DECISIVE:
            where = f"From token {start + 1:,} on, agreement" if start else "Agreement"
            share = 1 - count / positions
            yield Finding(chance, f"{where} in whole replies, sent as the workload sends them, is only {share:.1%}.")
            return


def _miss_rate(compared: list[ProbeResult]) -> float:
    return sum(each.misses for each in compared) / max(sum(each.positions for each in compared), 1)


def _distinct(missed: list[ProbeResult]) -> int:
    """Similar prompts can all meet the same near tie, which counts once."""
    return len({(e.example.shared[-20:], e.example.reference[:20], e.example.candidate[:20]) for e in missed})
