"""The surrogate model: estimates from the trials so far how other set-ups compare with the best. It orders launches.

The logarithm of a score is taken to be the roofline's prediction plus an unknown effect of each option, part of which
holds on every engine and part on only one. That makes it a Gaussian process, which a few dozen trials solve at once.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import log, log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from txi_backend.tuning.space import Candidate, Kind, Option, SearchSpace

Array = NDArray[np.float64]


class Effect(NamedTuple):
    """The prior on what an option does beyond the roofline's prediction, as logarithms."""

    mean: float
    spread: float
    """The standard deviation of the part that holds on every engine."""
    by_engine: float


_PRIORS: dict[Kind, Effect] = {
    "engine": Effect(0, 0, 0),  # The default's engine is as unknown as any, so engines have a term of their own.
    "given": Effect(0, 0.25, 0.1),
    "precision": Effect(0, 0.08, 0.12),
    "layout": Effect(0, 0.13, 0.08),
    "kernels": Effect(0.15, 0.2, 0.2),
    "speculation": Effect(0, 0.25, 0.15),
    "offload": Effect(0.1, 0.2, 0.15),
    "limits": Effect(0, 0.04, 0.04),
}
"""The sizes follow the gains that engines' users have published: tens of percent, but a few for limits."""
_CLIENT_BATCH = Effect(0, 0.3, 0.1)
_ENGINE_SPREAD, _OWN_SPREAD, _SCALE_SPREAD = 0.25, 0.03, 2.0
_ROOFLINE_SPREAD, _PRECISION_SPREAD = 0.25, 0.08
"""The doubt about all of the roofline's differences together, as a share of them, and about any lower precision."""
_ARCHIVED = {"tgi": -0.1}
"""Its makers no longer develop it and recommend the others, so they are tried first."""
_UNPREDICTED_WEIGHTS = 0.15
_PER_PLACE = 0.03
_FAR = 2
"""A limit has its whole effect this many doublings from its default."""
_WORST = 0.6
"""A set-up that is further than this below the usual has a fault of its own, which says little of its options."""


class Hint(NamedTuple):
    """A limit that a measured bottleneck points to."""

    direction: int
    """1 to raise it, -1 to lower it, and 0 if either may help."""
    size: float
    seen: float | None = None
    """The value that the server was seen to keep, if that is below its declared default."""


class Observation(NamedTuple):
    candidate: Candidate
    level: float
    error: float


class Surrogate:
    """`predict` gives the logarithm of the roofline's prediction, or None if there is none."""

    def __init__(
        self, space: SearchSpace, predict: Callable[[Candidate], float | None], hints: Mapping[str, Hint]
    ) -> None:
        self._space, self._predict, self._hints = space, predict, hints
        self._columns: dict[Hashable, int] = {}
        self._rows: dict[Candidate, tuple[float, list[int], list[float]]] = {}

    def against_best(
        self,
        setups: Sequence[Candidate],
        seen: Sequence[Observation],
        running: Sequence[Candidate],
        able: Sequence[Candidate],
        noise: float,
    ) -> tuple[Array, Array]:
        """The mean and the standard deviation of each set-up's lead over the best of `able` and `running`.

        A running trial counts as if it had shown what is expected, so that the next one asks another question.
        """
        known = [*(each.candidate for each in seen), *running]
        rivals = [*able, *running] or setups
        prior, features = self._described([*known, *rivals, *setups])
        count, first = len(known), len(known) + len(rivals)
        errors = np.array([*(each.error for each in seen), *[noise] * len(running)])
        kernel = features[:count] @ features.T
        inner = kernel[:, :count] + np.diag(errors**2)
        mean, surprise = prior, 1.0
        if done := len(seen):
            levels = np.array([each.level for each in seen])
            beyond = levels - prior[:done]
            beyond = np.maximum(beyond, np.median(beyond) - _WORST)
            centre = beyond.mean()
            weights = np.linalg.solve(inner[:done, :done], beyond - centre)
            mean = prior + centre + weights @ kernel[:done]
            # Where the trials differ more than was expected, so will the set-ups that have not run.
            surprise = max(float(weights @ (beyond - centre) + 1) / done, 1.0)
        best = count + int(mean[count:first].argmax())
        variance = ((features[first:] - features[best]) ** 2).sum(axis=1)
        if count:
            shared = kernel[:, first:] - kernel[:, best : best + 1]
            variance -= (shared * np.linalg.solve(inner, shared)).sum(axis=0)
        return mean[first:] - mean[best], np.sqrt(np.maximum(variance * surprise, 1e-8))

    def _described(self, setups: Sequence[Candidate]) -> tuple[Array, Array]:
        """Each set-up's expected level, and a row with the standard deviation of each effect that it has."""
        rows = [
            self._rows.get(candidate) or self._rows.setdefault(candidate, self._row(candidate)) for candidate in setups
        ]
        lines = np.repeat(np.arange(len(rows)), [len(columns) for _, columns, _ in rows])
        used, columns = np.unique([column for _, each, _ in rows for column in each], return_inverse=True)
        features = np.zeros((len(rows), len(used)))
        features[lines, columns] = [spread for _, _, each in rows for spread in each]
        return np.array([mean for mean, _, _ in rows]), features

    def _row(self, candidate: Candidate) -> tuple[float, list[int], list[float]]:
        engine, predicted = self._space.engine_of(candidate), self._predict(candidate)
        mean = (predicted or 0) + _ARCHIVED.get(engine, 0)
        combined = frozenset(option for option in candidate if option.kind != "limits")
        spreads: dict[Hashable, float] = {"scale": _SCALE_SPREAD, engine: _ENGINE_SPREAD, combined: _OWN_SPREAD}
        spreads["roofline"] = _ROOFLINE_SPREAD * (predicted or 0)
        for option in candidate:
            if option.kind == "precision":
                spreads["precision"] = spreads.get("precision", 0) + _PRECISION_SPREAD
            effect, family = self._effect(option)
            mean += effect.mean + (_UNPREDICTED_WEIGHTS if predicted is None and option.choice == "weights" else 0)
            # Half of each variance is common to the options of one family, such as all larger steps.
            for member in (option, (option.choice, family)):
                spreads |= {member: effect.spread / 2**0.5, (engine, member): effect.by_engine / 2**0.5}
        return mean, [self._columns.setdefault(key, len(self._columns)) for key in spreads], list(spreads.values())

    def _effect(self, option: Option) -> tuple[Effect, Hashable]:
        effect = _CLIENT_BATCH if option.choice == "client_batch" else _PRIORS[option.kind]
        if option.kind == "layout":
            return effect, option.gpus
        if option.kind == "offload" and option.choice not in self._hints:  # No trial has outgrown its cache.
            return Effect(0, 0, 0), None
        if option.kind != "limits":
            family = option if option.given else None
            return effect._replace(mean=effect.mean - _PER_PLACE * option.place * (not option.given)), family
        hint = self._hints.get(option.choice, Hint(0, 0))
        usual = hint.seen or option.default
        doublings = log2(option.value / usual) if usual and option.value > 0 else _FAR
        direction = 1 if doublings > 0 else -1
        reach = 1 if option.choice == "memory" else min(abs(doublings) / _FAR, 1)
        size = hint.size if hint.direction in (0, direction) else 0
        spread = max(effect.spread, size) * reach
        # Of two values that reach equally far, the nearer one is less likely to fail.
        mean = hint.direction * direction * hint.size * reach / 2 - 0.002 * log(1 + abs(doublings))
        return Effect(mean, spread, effect.by_engine * reach), direction
