"""Learns from the trials that failed: which set-ups are likely to fail too, and which may repair a lack of memory."""

from collections.abc import Sequence
from typing import NamedTuple

from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.space import Candidate, Option, SearchSpace, affecting_answers

OF_MEMORY = ("load", "memory", "kv_cache")
"""The crashes that other limits may repair."""
_SELDOM = 0.25
_SAME_CAUSE = 0.95
"""How likely a set-up is to fail if it has everything that a failure is blamed on."""
_DESPITE_REPAIR, _ON_ANOTHER_ENGINE = 0.3, 0.5
"""The shares of that risk which remain."""


class Failure(NamedTuple):
    trial: TuneTrial
    candidate: Candidate
    engine: str
    suspects: Candidate
    """Its options that have not done well on this engine. If there are none, the engine itself is to blame."""


def failures_of(space: SearchSpace, trials: Sequence[TuneTrial]) -> list[Failure]:
    sound = [space.candidate_of(trial.settings) for trial in trials if trial.outcome == "measured" and trial.score]
    found = []
    for trial in (t for t in trials if t.outcome in ("crashed", "rejected") and t.answers != "unchecked"):
        candidate = space.candidate_of(trial.settings)
        engine = space.engine_of(candidate)
        blamed = affecting_answers(candidate) if trial.answers else candidate
        cleared = {option for other in sound if space.engine_of(other) == engine for option in other}
        new = blamed - cleared
        if trial.answers:  # Engines and layouts are meant to give the same answers.
            new = frozenset(option for option in new if option.needs_check) or new
        found.append(Failure(trial, candidate, engine, new or blamed))
    return found


def chance_of(candidate: Candidate, engine: str, failures: Sequence[Failure]) -> float:
    """How likely the set-up is to run and to keep the answers."""
    chance = 1.0
    for failure in failures:
        suspects = failure.suspects
        share = _blame(suspects & candidate, failure) / _blame(suspects, failure) if suspects else 1.0
        if engine != failure.engine:
            share *= _ON_ANOTHER_ENGINE * bool(failure.suspects and failure.trial.crash not in OF_MEMORY)
        elif failure.trial.answers and failure.suspects and affecting_answers(failure.candidate) <= candidate:
            return 0.0
        elif failure.trial.crash in OF_MEMORY:
            if (relief := _relief(candidate, failure)) < 0 and affecting_answers(candidate) == affecting_answers(
                failure.candidate
            ):
                return 0.0
            share *= _DESPITE_REPAIR if relief > 0 else 1
        chance *= 1 - _SAME_CAUSE * share
    return chance


def _blame(options: Candidate, failure: Failure) -> float:
    """A checkpoint, a layout or an engine is more often why a server does not start than the type of its cache."""
    return sum(_SELDOM if option.choice == "kv_cache" and failure.trial.crash else 1 for option in options)


def repairs(candidate: Candidate, failure: Failure) -> bool:
    return failure.trial.crash in OF_MEMORY and _relief(candidate, failure) > 0


def _relief(candidate: Candidate, failure: Failure) -> int:
    """1 if the set-up has more of the memory that ran out, -1 if it has less, and 0 if that is not clear.

    A step's activations get the memory that the KV cache leaves, so the two failures need opposite shares.
    """
    crash = failure.trial.crash
    before, after = ({option.choice: option for option in each} for each in (failure.candidate, candidate))
    signs = set()
    for name in ("step", "batch", "memory"):
        sign = _direction(before.get(name), after.get(name))
        signs.add(sign if name == "memory" and crash == "kv_cache" else -sign)
    if crash != "load":  # The cache takes whatever smaller weights leave, so they give a step no more room.
        signs.add(_sign(_gpus(candidate) - _gpus(failure.candidate)))
        signs |= {(name in after) - (name in before) for name in ("weights", "kv_cache")[: 1 + (crash == "kv_cache")]}
    return sum(signs)


def _direction(before: Option | None, after: Option | None) -> int:
    if not (known := before or after):
        return 0
    old, new = (option.value if option else known.default or known.value for option in (before, after))
    return _sign(new - old)


def _gpus(candidate: Candidate) -> int:
    return max((option.gpus or 1 for option in candidate), default=1)


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)
