"""Compares two answers to the same probe, for each kind of model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from txi_backend.answers.answer import Answer
from txi_backend.answers.flaws import has_other_pieces, is_junk, signs, vocabulary
from txi_backend.answers.parting import Parting, aligned, parting_of
from txi_backend.answers.probes import Probe
from txi_backend.core.secrets import mask
from txi_backend.core.types import TaskKind
from txi_backend.measuring.store.verification import Example
from txi_backend.protocols.logprobs import Position

_TIE_NATS = 0.13
"""Tokens this close are a tie. One step of a bfloat16 logit between 16 and 32 is 0.125."""
_NEAR_TIE_NATS = 0.5
_UNLIKELY_NATS = 2.0, 5.0
"""A token is all but ruled out from this gap on: if it is not among the likeliest, and if it is."""
_TIE_COSINE = 0.002
_UNRELATED_COSINE = 0.7
_TIE_SCORE = 0.02
_SCORE_CHANGE = 0.1
_UNRELATED_SCORE = 0.6
_NEIGHBOURS = 5
_SHOWN = 160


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
    flaws: frozenset[str] = frozenset()
    """The signs of ruin, by their names in `FLAWS`, that the candidate's answer shows and the reference's does not."""
    reference_flaws: frozenset[str] = frozenset()
    parting: Parting | None = None

    @property
    def parted(self) -> bool:
        """Whether the answers differ at all, be it at a tie."""
        return self.parting.at is not None if self.parting else bool(self.misses or self.probe.sampled)

    @property
    def agreed(self) -> int | None:
        """How many tokens two greedy replies begin with alike."""
        return self.parting.agreed if self.parting else None

    @property
    def is_clear_miss(self) -> bool:
        """Whether two greedy replies part, and no side shows a near tie there."""
        return bool(self.parting and self.misses and (self.parting.gap or math.inf) > _NEAR_TIE_NATS)


def compare(
    job: TaskKind, probes: Sequence[Probe], reference: Sequence[Answer], candidate: Sequence[Answer | None]
) -> list[ProbeResult]:
    """A comparison for each probe that the candidate answered, if only with a broken reply."""
    answered = [(p, r, c) for p, r, c in zip(probes, reference, candidate, strict=False) if c]
    rows = [row for row in answered if not row[2].error]
    broken = [
        ProbeResult(p, 0, 0, Example(_shown(p), "", r.content, c.error or ""), flaws=frozenset({"broken"}))
        for p, r, c in answered
        if c.broken
    ]
    if job == "generate":
        known = vocabulary(probes, reference)
        return [*(_replies(*row, known) for row in rows), *broken]
    if job == "embed":
        return [*_vectors(rows), *broken]
    return [*((_orders if job == "rerank" else _labels)(*row) for row in rows), *broken]


def _shown(probe: Probe) -> str:
    # Masked before the cut, which could otherwise leave half a secret.
    return shortened(mask(str(probe.messages[-1].get("content")) if probe.messages else probe.texts[0]))


def shortened(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 4]} ... {text[-_SHOWN * 3 // 4 :]}"


def _replies(probe: Probe, reference: Answer, candidate: Answer, known: Counter[str]) -> ProbeResult:
    """Count the tokens up to the first that differs. After it the prefixes differ, so only signs of ruin count."""
    ours, theirs, whole = reference.content, candidate.content, bool(probe.output_tokens)
    parting = Parting(0, 0) if probe.sampled else parting_of(reference, candidate)
    at = len(ours) if parting.at is None else parting.at
    own = frozenset(signs(reference, candidate, at, whole))
    flaws = set(signs(candidate, reference, at, whole))
    if parting.at is None:
        flaws &= {"not_streamed", "cut", "invalid"}
    else:
        if is_junk(theirs, ours, at, known):
            flaws.add("junk")
        if whole and has_other_pieces(candidate, reference, at):
            flaws.add("pieces")
        if parting.least_gap >= _UNLIKELY_NATS[parting.gap != math.inf]:
            flaws.add("unlikely")
        if parting.gap is not None and parting.gap <= _NEAR_TIE_NATS:  # The model was about to end there.
            flaws -= {"empty", "stops"}
    example = Example(_shown(probe), ours[:at], ours[at:], theirs[at:])
    result = ProbeResult(probe, 0, 0, example, flaws=frozenset(flaws - own), reference_flaws=own)
    if probe.sampled:
        return result
    figures = {} if whole else {"identical": float(parting.at is None)}
    pairs = aligned(reference, candidate)
    if divergences := [_divergence(a, b) for a, b in pairs if a.is_informative and b.is_informative]:
        figures["kl_divergence"] = sum(divergences) / len(divergences)
    result = replace(result, positions=parting.agreed, figures=figures, parting=parting)
    if parting.at is None:
        return result
    gap = math.inf if parting.gap is None else parting.gap
    severity = min(gap, 20) + 1 / (1 + parting.agreed)
    return replace(result, positions=parting.agreed + 1, misses=int(gap > _TIE_NATS), severity=severity)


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
        flaws = set()
        if any(reference.results[0]) and cosine < _UNRELATED_COSINE:
            flaws.add("unrelated" if any(candidate.results[0]) else "zero")
        comparisons.append(ProbeResult(probe, count, misses, example, 1 - cosine, figures, frozenset(flaws)))
    return comparisons


def _orders(probe: Probe, reference: Answer, candidate: Answer) -> ProbeResult:
    """Compare the order of each pair of documents. The scores are not compared, since engines scale them unalike."""
    # A document that `top_n` left out comes last.
    ours, theirs = ([-math.inf if each is None else each for each in side.results] for side in (reference, candidate))
    pairs = [(a, b) for a, b in combinations(range(len(ours)), 2) if ours[a] != ours[b]]
    misses = sum(theirs[a] == theirs[b] or (ours[a] > ours[b]) != (theirs[a] > theirs[b]) for a, b in pairs)
    orders = [sorted(range(len(side)), key=side.__getitem__, reverse=True) for side in (ours, theirs)]
    listed = [f"{', '.join(str(i + 1) for i in order)}; first: {probe.texts[order[0] + 1][:80]}" for order in orders]
    same_best = orders[0][0] == orders[1][0]
    example = Example(_shown(probe), "", *listed)
    scores = [score for score in ours if math.isfinite(score)]
    flaws = set()
    if len(set(theirs)) == 1 and len(set(ours)) > 2:
        flaws.add("flat")
    elif len(scores) > 2 and orders[0].index(orders[1][0]) > 1 and ours[orders[1][0]] < (max(scores) + min(scores)) / 2:
        flaws.add("upended")
    severity = misses + 100 * (not same_best)
    return ProbeResult(probe, len(pairs), misses, example, severity, {"same_best": same_best}, frozenset(flaws))


def _labels(probe: Probe, reference: Answer, candidate: Answer) -> ProbeResult:
    """The sides agree if they give the same label, or tie on it, and no label's score has moved far."""
    ours, theirs = ({each["label"]: each["score"] for each in side.results[0]} for side in (reference, candidate))
    best = [max(side, key=side.__getitem__) for side in (ours, theirs)]
    change = max(abs(ours[label] - theirs[label]) for label in ours.keys() & theirs.keys()) if best[1] in ours else 1
    missed = change > _SCORE_CHANGE or ours[best[0]] - ours[best[1]] > _TIE_SCORE
    example = Example(_shown(probe), "", f"{best[0]} {ours[best[0]]:.3f}", f"{best[1]} {theirs[best[1]]:.3f}")
    flaws = frozenset({"unrelated"} if change > _UNRELATED_SCORE else ())
    return ProbeResult(probe, 1, int(missed), example, change, {"same_best": best[0] == best[1]}, flaws)
