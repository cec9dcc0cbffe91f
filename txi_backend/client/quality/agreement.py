"""Compares two answers to the same probe, for each kind of model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, takewhile

from txi_backend.client.quality.probes import Answer, Probe
from txi_backend.core.secrets import mask
from txi_backend.core.types import TaskKind
from txi_backend.core.verification import Example
from txi_backend.protocols.logprobs import Position

_TIE_NATS = 0.13
"""Tokens this close are a tie. One step of a bfloat16 logit between 16 and 32 is 0.125."""
_TIE_COSINE = 0.002
_TIE_SCORE = 0.02
_SCORE_CHANGE = 0.1
_NEIGHBOURS = 5
_SHOWN = 160
_WORD = re.compile(r"\s*(?:[^\W\d\u2e80-\uffff]+|\S)")


@dataclass(frozen=True)
class ProbeResult:
    """One probe's result: at how many of the compared positions the sides differ."""

    probe: Probe
    positions: int
    misses: int
    example: Example
    severity: float = 0.0
    """Orders the examples. The worst has the highest."""
    figures: dict[str, float] = field(default_factory=dict)


def compare(
    job: TaskKind, probes: Sequence[Probe], reference: Sequence[Answer], candidate: Sequence[Answer | None]
) -> list[ProbeResult]:
    """A comparison for each probe that the candidate answered."""
    rows = [(p, r, c) for p, r, c in zip(probes, reference, candidate, strict=False) if c and not c.error]
    if job == "embed":
        return _vectors(rows)
    return [{"generate": _replies, "rerank": _orders, "classify": _labels}[job](*row) for row in rows]


def _shown(probe: Probe) -> str:
    # Masked before the cut, which could otherwise leave half a secret.
    text = mask(str(probe.messages[-1].get("content")) if probe.messages else probe.texts[0])
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 4]} ... {text[-_SHOWN * 3 // 4 :]}"


def _replies(probe: Probe, reference: Answer, candidate: Answer) -> ProbeResult:
    """Count the tokens up to the first that differs. After it the sides have different prefixes, so nothing counts.

    The texts decide, since engines spell special tokens and parts of characters each in their own way.
    """
    ours, theirs = (answer.text.strip().rstrip("\ufffd") for answer in (reference, candidate))
    shared = sum(takewhile(bool, map(str.__eq__, ours, theirs)))
    ends = _token_ends(reference, ours)
    agreed = sum(end <= shared for end in ends)
    aligned = []
    for pair in zip(reference.positions, candidate.positions, strict=False):
        aligned.append(pair)
        if pair[0].token != pair[1].token:
            break
    figures = {"identical": float(ours == theirs)}
    if divergences := [_divergence(a, b) for a, b in aligned if len(a.likeliest) > 1 < len(b.likeliest)]:
        figures["kl_divergence"] = sum(divergences) / len(divergences)
    if ours == theirs:
        return ProbeResult(probe, agreed, 0, Example(_shown(probe), ours, "", ""), 0, figures)
    gap = math.inf
    if aligned and aligned[-1][0].token != aligned[-1][1].token and len(aligned) >= agreed:
        agreed, gap = min(agreed, len(aligned) - 1), _gap(*aligned[-1])
    cut = ends[agreed - 1] if agreed else 0
    example = Example(_shown(probe), ours[:cut], ours[cut:], theirs[cut:])
    return ProbeResult(probe, agreed + 1, int(gap > _TIE_NATS), example, min(gap, 20) + 1 / (1 + agreed), figures)


def _token_ends(answer: Answer, text: str) -> list[int]:
    """Where in the text each token ends. Words stand in for tokens that are unknown or do not spell the text."""
    spelled = "".join(position.token for position in answer.positions)
    if not (answer.positions and spelled.lstrip().startswith(text)):
        return [word.end() for word in _WORD.finditer(text)]
    skipped = len(spelled) - len(spelled.lstrip())
    ends = accumulate(len(position.token) for position in answer.positions)
    return [max(end - skipped, 0) for end in ends if end - skipped <= len(text)]


def _gap(reference: Position, candidate: Position) -> float:
    """By how many nats the surer side prefers its own token to the other's."""
    return max(
        own.likeliest.get(own.token, 0) - own.likeliest.get(other.token, -math.inf)
        for own, other in ((reference, candidate), (candidate, reference))
    )


def _divergence(reference: Position, candidate: Position) -> float:
    """The KL divergence over the tokens that both list, with all others as one. The true one is no smaller."""
    listed = reference.likeliest.keys() & candidate.likeliest.keys()
    ours, theirs = ([math.exp(side.likeliest[token]) for token in listed] for side in (reference, candidate))
    # The constant keeps rounding, as of bfloat16, from making the rest's share zero or less.
    ours, theirs = ([*shares, max(1 - sum(shares), 0) + 1e-3] for shares in (ours, theirs))
    pairs = [(p / sum(ours), max(q / sum(theirs), 1e-12)) for p, q in zip(ours, theirs, strict=True) if p]
    return max(sum(p * math.log(p / q) for p, q in pairs), 0)


def _vectors(rows: list[tuple[Probe, Answer, Answer]]) -> list[ProbeResult]:
    """Compare each text's vectors, and the texts that lie nearest to it on either side."""
    import numpy as np

    if len(rows) < 2:
        return []
    sides = [[ours.results[0] for _, ours, _ in rows], [theirs.results[0] for _, _, theirs in rows]]
    width = max(len(vector) for side in sides for vector in side)
    ours, theirs = (np.array([[*vector, *[0] * (width - len(vector))] for vector in side], float) for side in sides)
    lengths = [np.linalg.norm(side, axis=1, keepdims=True).clip(1e-30) for side in (ours, theirs)]
    ours, theirs = ours / lengths[0], theirs / lengths[1]
    count, comparisons = min(_NEIGHBOURS, len(rows) - 1), []
    for index, (probe, reference, candidate) in enumerate(rows):
        near, far = ours @ ours[index], theirs @ theirs[index]
        near[index] = far[index] = -2
        expected, found = np.argsort(-near)[:count], np.argsort(-far)[:count]
        misses = int((near[found] < near[expected[-1]] - _TIE_COSINE).sum())
        comparable = len(reference.results[0]) == len(candidate.results[0])
        cosine = min(float(ours[index] @ theirs[index]), 1.0) if comparable else 0.0
        nearest = [_shown(rows[best][0]) for best in (expected[0], found[0])]
        example = Example(_shown(probe), "", f"nearest: {nearest[0]}", f"cosine {cosine:.4f}; nearest: {nearest[1]}")
        figures = {"cosine": cosine, "length_ratio": float(lengths[1][index, 0] / lengths[0][index, 0])}
        comparisons.append(ProbeResult(probe, count, misses, example, 1 - cosine, figures))
    return comparisons


def _orders(probe: Probe, reference: Answer, candidate: Answer) -> ProbeResult:
    """Compare the order of each pair of documents. The scores are not compared, since engines scale them unalike."""
    ours, theirs = reference.results, candidate.results
    pairs = [(a, b) for a, b in combinations(range(len(ours)), 2) if ours[a] != ours[b]]
    misses = sum(theirs[a] == theirs[b] or (ours[a] > ours[b]) != (theirs[a] > theirs[b]) for a, b in pairs)
    orders = [sorted(range(len(side)), key=side.__getitem__, reverse=True) for side in (ours, theirs)]
    listed = [f"{', '.join(str(i + 1) for i in order)}; first: {probe.texts[order[0] + 1][:80]}" for order in orders]
    same_best = orders[0][0] == orders[1][0]
    example = Example(_shown(probe), "", *listed)
    return ProbeResult(probe, len(pairs), misses, example, misses + 100 * (not same_best), {"same_best": same_best})


def _labels(probe: Probe, reference: Answer, candidate: Answer) -> ProbeResult:
    """The sides agree if they give the same label, or tie on it, and no label's score has moved far."""
    ours, theirs = ({each["label"]: each["score"] for each in side.results[0]} for side in (reference, candidate))
    best = [max(side, key=side.__getitem__) for side in (ours, theirs)]
    change = max(abs(ours[label] - theirs[label]) for label in ours.keys() & theirs.keys()) if best[1] in ours else 1
    missed = change > _SCORE_CHANGE or ours[best[0]] - ours[best[1]] > _TIE_SCORE
    example = Example(_shown(probe), "", f"{best[0]} {ours[best[0]]:.3f}", f"{best[1]} {theirs[best[1]]:.3f}")
    return ProbeResult(probe, 1, int(missed), example, change, {"same_best": best[0] == best[1]})
