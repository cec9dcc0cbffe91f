"""Orders the launches that a tune could make next by the gain that each is expected to bring. It is pure.

Nothing here decides who wins. That follows from the measurements alone, in `ranking.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from math import exp, log
from statistics import NormalDist
from typing import NamedTuple

from txi_backend.measuring.checks.bottleneck import BOTTLENECKS
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.ranking import LEAST_GAIN, Ranked, error_of, leader_of, noise_of, ranking_of
from txi_backend.tuning.risks import OF_MEMORY, chance_of, failures_of, repairs
from txi_backend.tuning.space import Candidate, SearchSpace, needs_check, settings_of
from txi_backend.tuning.surrogate import Hint, Observation, Surrogate
from txi_backend.tuning.wording import label

WORTH_A_LAUNCH = 0.002
"""The least expected gain, as a share of the best score."""
_SIMPLER = 0.06
"""What it is worth to find that one of the leader's changes adds nothing."""
_SECOND_LOOK = 0.02
_ASKED_FOR = 2.0
"""A value that the user listed comes before any of txi's own."""
_FINALISTS, _MOST_LAUNCHES = 4, 3
_PATIENCE, _MOST_FAILURES = 3, 8
"""While nothing runs: after how many failures a lower precision is tried too, and after how many the tune ends."""
_ROUGH, _MISSED = 0.08, 1.5
"""The added error of a screening that was ended early, and how far behind a set-up without any figure counts."""
_SMALLER_STEP = {"step": Hint(-1, 0.12)}
_HINTS: dict[str, dict[str, Hint]] = {
    "batch_limit": {"batch": Hint(1, 0.5), "step": Hint(1, 0.08)},
    "kv_cache": {"memory": Hint(1, 0.08), "offload": Hint(1, 0.2)},
    "prefill": {"step": Hint(0, 0.1)},
    "server_cpu": {"client_batch": Hint(1, 0.4)},
    "client": {"client_batch": Hint(1, 0.4)},
}
_AFTER_A_CRASH = {"load": _SMALLER_STEP, "memory": _SMALLER_STEP, "kv_cache": {"memory": Hint(1, 0.2)}}
_NORMAL = NormalDist()


class Proposal(NamedTuple):
    candidate: Candidate
    value: float
    """The expected gain, as a share of the best score."""
    repeats: bool = False
    """Whether the set-up has run before, and is a finalist now."""


Predict = Callable[[Candidate], float | None]


class Ordering:
    """`predict` gives the roofline's score for a set-up: 0 if it does not fit, and None if there is no prediction."""

    def __init__(self, space: SearchSpace, predict: Predict) -> None:
        self.space, self._predict = space, predict
        self._surrogates: dict[object, Surrogate] = {}
        self._combinations: dict[Candidate, list[Candidate]] = {}

    def proposals(
        self, trials: Sequence[TuneTrial], running: Sequence[Candidate], refused: set[Candidate]
    ) -> list[Proposal]:
        """The launches that are worth making, the most valuable first. The `refused` set-ups cannot be planned."""
        trials = [trial for trial in trials if not trial.confirms or trial.outcome in ("crashed", "rejected")]
        tried = {*(self.space.candidate_of(trial.settings) for trial in trials), *running}
        if frozenset() not in tried:
            return [Proposal(frozenset(), 1)]
        ranked = ranking_of(trials)
        new = self.new_setups(trials, ranked, running, tried | refused)
        if not (any(trial.is_reference for trial in trials) or not all(map(needs_check, running))):
            # Without reference answers, only the model as it is can win. One other is enough to tell the user of.
            told = any(trial.answers == "unchecked" and trial.outcome == "rejected" for trial in trials) or running
            plain = [each for each in new if not needs_check(each.candidate)]
            stuck = not ranked and sum(trial.outcome == "crashed" for trial in trials) >= _PATIENCE
            new = plain if told or (plain and not stuck) else new
        again = (each for each in _finalists(self.space, trials, ranked) if each.candidate not in {*running, *refused})
        return sorted([*new, *again], key=lambda each: -each.value)

    def for_its_gpus(self, proposal: Proposal, shares: float) -> float:
        """The value of a launch that takes the GPUs of that many trials."""
        return proposal.value / max(shares, 1)

    def new_setups(
        self,
        trials: Sequence[TuneTrial],
        ranked: Sequence[Ranked],
        running: Sequence[Candidate],
        skipped: set[Candidate],
    ) -> list[Proposal]:
        space, failures, noise = self.space, failures_of(self.space, trials), noise_of(ranked)
        seen = self._seen(trials, ranked, noise)
        if not seen and len(failures) >= _MOST_FAILURES:
            return []
        leader = leader_of(ranked)
        lead = space.candidate_of(leader.settings) if leader else None
        like = lead if lead is not None else max(seen, key=lambda each: each.level).candidate if seen else frozenset()
        crashed = [each.candidate for each in failures if each.trial.crash in OF_MEMORY]
        if like not in self._combinations:
            self._combinations[like] = space.combinations(like)
        near = (candidate for seed in (like, *crashed) for candidate in space.neighbours(seed))
        untried = {option for option in space.options() if option.given}.difference(*skipped)
        setups = [
            candidate for candidate in dict.fromkeys((*self._combinations[like], *near)) if candidate not in skipped
        ]
        asked = {candidate for candidate in setups if len(candidate - like) == 1 and (candidate - like) <= untried}
        setups = [candidate for candidate in setups if self._predict(candidate) != 0 or candidate in asked]
        if not setups:
            return []
        able = [space.candidate_of(each.settings) for each in ranked if each.may_win]
        leads, spreads = self._surrogate(trials).against_best(setups, seen, running, able, noise)
        found = []
        for candidate, ahead, spread in zip(setups, leads.tolist(), spreads.tolist(), strict=True):
            if able or running:
                # One launch shows only the part of the spread that its noise does not hide.
                value = _expected_gain(ahead - LEAST_GAIN, spread**2 / (spread**2 + noise**2) ** 0.5)
            else:
                value = exp(ahead)
            if lead and candidate < lead:
                # Each change has to earn its place by measurement, whatever the roofline says of it.
                floor = 0.1 * (len(lead - candidate) == 1)
                value = max(value, _SIMPLER * max(_NORMAL.cdf((ahead + noise) / spread), floor))
            if value >= WORTH_A_LAUNCH and failures:
                chance = chance_of(candidate, space.engine_of(candidate), failures)
                value *= 2 * chance / (1 + chance)  # A launch that fails takes about half the time.
            if value >= WORTH_A_LAUNCH or candidate in asked:
                found.append(Proposal(candidate, value + _ASKED_FOR * (candidate in asked)))
        return found

    def _seen(self, trials: Sequence[TuneTrial], ranked: Sequence[Ranked], noise: float) -> list[Observation]:
        candidate_of, seen = self.space.candidate_of, []
        for each in ranked:
            rough = _ROUGH * all(trial.dropped for trial in each.launches)
            seen.append(
                Observation(candidate_of(each.settings), each.level, (noise**2 / len(each.launches) + rough**2) ** 0.5)
            )
        floor = ranked[0].level - _MISSED if ranked else 0
        for trial in trials:  # Of those that missed the SLO even at the lowest load, the nearest is the best.
            if trial.outcome == "measured" and not (trial.estimate or trial.score or trial.cut_short):
                seen.append(Observation(candidate_of(trial.settings), floor - log(max(trial.slo_use or 2, 1)), _ROUGH))
        return seen

    def _surrogate(self, trials: Sequence[TuneTrial]) -> Surrogate:
        hints: dict[str, Hint] = {}
        for trial in trials:
            for name, hint in (_AFTER_A_CRASH.get(trial.crash or "") or _HINTS.get(trial.limited_by or "", {})).items():
                batch = trial.in_flight if name == "batch" and "server.max_batch_size" not in trial.settings else None
                if name not in hints or hint.size > hints[name].size:
                    hints[name] = hint._replace(seen=batch or None)
        key = tuple(sorted(hints.items()))
        if key not in self._surrogates:
            self._surrogates[key] = Surrogate(self.space, self._log_prediction, hints)
        return self._surrogates[key]

    def _log_prediction(self, candidate: Candidate) -> float | None:
        score = self._predict(candidate)
        return None if score is None else log(max(score, 1))


def _finalists(space: SearchSpace, trials: Sequence[TuneTrial], ranked: Sequence[Ranked]) -> Iterator[Proposal]:
    """The set-ups for which another launch may change who leads."""
    leader, noise = leader_of(ranked), noise_of(ranked)
    can_check = any(trial.is_reference for trial in trials)
    lead = space.candidate_of(leader.settings) if leader else frozenset()
    # A limit seldom gains much, so one launch on each side is not enough for it to stay.
    limits = {lead - {option} for option in lead if option.kind == "limits"}
    parts = [each for each in ranked if space.candidate_of(each.settings) in limits]
    closest = _SECOND_LOOK if parts and leader and len(leader.launches) == 1 else 0.0
    rivals = {id(each): each for each in (*ranked[:_FINALISTS], *parts) if each is not leader}
    for each in rivals.values():
        candidate, ahead = space.candidate_of(each.settings), each.level - leader.level if leader else 1
        if sum(trial.settings == each.settings for trial in trials) >= _MOST_LAUNCHES + each.may_win - 1:
            value = 0.0
        elif not each.may_win:  # No load has held yet, or its answers have not been checked.
            value = ahead if can_check or not needs_check(candidate) else 0
        else:
            assert leader
            value = _expected_gain(ahead, error_of(each, leader, noise)) / 2
            value *= ahead > LEAST_GAIN or len(candidate) <= len(lead)
            closest = max(closest, value)
            value = max(value, _SECOND_LOOK * (candidate in limits and len(each.launches) == 1))
        if value >= WORTH_A_LAUNCH:
            yield Proposal(candidate, value / len(each.launches), True)
    if leader and closest >= WORTH_A_LAUNCH and len(leader.launches) < _MOST_LAUNCHES:
        yield Proposal(lead, closest / len(leader.launches), True)


def _expected_gain(mean: float, spread: float) -> float:
    """The mean of a normal variable in which every loss counts as 0."""
    return mean * _NORMAL.cdf(mean / spread) + spread * _NORMAL.pdf(mean / spread)


def why_tried(space: SearchSpace, proposal: Proposal, trials: Sequence[TuneTrial], running: Sequence[TuneTrial]) -> str:
    """A sentence on what a launch is meant to find out."""
    candidate = proposal.candidate
    if proposal.repeats:
        return "It is a finalist, so it is launched again and its full capacity is measured."
    if not candidate:
        return "The other set-ups are compared with it."
    failures = failures_of(space, trials)
    for failure in reversed(failures):
        if len(candidate - failure.candidate) == 1 and repairs(candidate, failure):
            room = "the KV cache" if failure.trial.crash == "kv_cache" else "each step"
            return f"Trial {failure.trial.number} crashed, and this leaves more memory for {room}."
    others = [trial for trial in (*trials, *running) if trial.outcome == "measured" and not trial.confirms]
    if not others:
        return "The default does not run, and this set-up may." if trials else "It is expected to be the fastest."

    def changes(trial: TuneTrial) -> set[str]:
        return {option.choice for option in candidate ^ space.candidate_of(trial.settings)}

    base = min(others, key=lambda trial: (len(changes(trial)), -(trial.estimate or 0)))
    before, changed = space.candidate_of(base.settings), changes(base)
    if len(changed) > 1 and not any(trial.settings for trial in others):
        return "It is expected to be the fastest."
    if base.limited_by and changed <= _HINTS[base.limited_by].keys():
        return f"Trial {base.number} was limited by {BOTTLENECKS[base.limited_by]}."
    added = candidate - before
    removed = frozenset(option for option in before - candidate if option.choice not in {each.choice for each in added})
    parts = [f"{word} {label(settings_of(part))}" for word, part in (("with", added), ("without", removed)) if part]
    return f"It is like trial {base.number}, but {' and '.join(parts)}."
