"""Random search and Optuna's TPE, in place of the tuner's own choice of the next set-up.

All else is the tuner's: its screening, its finalists and confirmation, its checks, and its refusal of what cannot fit.
They draw only among the settings that the table knows, so they lose no launch to the others.
"""

import random
from collections.abc import Callable, Sequence

import optuna

from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.ordering import Ordering, Proposal
from txi_backend.tuning.ranking import Ranked, figure_of
from txi_backend.tuning.space import Candidate, Option, SearchSpace, needs_check

_CHOICES = ("engine", "weights", "kv_cache", "layout", "step")
_QUEUE, _TRIES = 3, 30
_VALUE = 0.01
"""About what a finalist's launch is worth, so that the two take turns."""

optuna.logging.set_verbosity(optuna.logging.WARNING)


class RandomSearch(Ordering):
    def __init__(self, space: SearchSpace, predict: Callable[[Candidate], float | None], seed: int) -> None:
        super().__init__(space, predict)
        self.random, self.queue = random.Random(seed), list[Candidate]()

    def new_setups(
        self,
        trials: Sequence[TuneTrial],
        ranked: Sequence[Ranked],
        running: Sequence[Candidate],
        skipped: set[Candidate],
    ) -> list[Proposal]:
        """A few draws in their order, so that one which waits for GPUs does not leave the others idle."""
        self.learn(trials, running, skipped)
        self.queue = [candidate for candidate in self.queue if candidate not in skipped]
        has_reference = any(trial.is_reference for trial in trials) or not all(map(needs_check, running))
        for _ in range(_TRIES):
            if len(self.queue) >= _QUEUE and (has_reference or not all(map(needs_check, self.queue))):
                break
            candidate = self.draw()
            candidate = (
                candidate if has_reference else frozenset(option for option in candidate if not option.needs_check)
            )
            if candidate not in skipped and candidate not in self.queue and self._predict(candidate) != 0:
                self.queue.append(candidate)
        return [Proposal(candidate, _VALUE * 0.9**place) for place, candidate in enumerate(self.queue)]

    def for_its_gpus(self, proposal: Proposal, shares: float) -> float:
        """The order of the draws stands, whatever their sizes."""
        return proposal.value

    def learn(self, trials: Sequence[TuneTrial], running: Sequence[Candidate], skipped: set[Candidate]) -> None:
        pass

    def draw(self) -> Candidate:
        candidate = frozenset(filter(None, [self.random.choice([None, *self.space.shared.get("engine", ())])]))
        own = self.space.own[self.space.engine_of(candidate)]
        return candidate.union(filter(None, (self.random.choice([None, *own.get(name, ())]) for name in _CHOICES)))


class Tpe(RandomSearch):
    def __init__(self, space: SearchSpace, predict: Callable[[Candidate], float | None], seed: int) -> None:
        super().__init__(space, predict, seed)
        sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self.options: dict[str, list[Option | None]] = {
            name: [None, *(option for option in space.options() if option.choice == name)] for name in _CHOICES
        }
        self.asked: list[tuple[optuna.Trial, Candidate]] = []
        self.known: dict[Candidate, float] = {}

    def learn(self, trials: Sequence[TuneTrial], running: Sequence[Candidate], skipped: set[Candidate]) -> None:
        self.known = {self.space.candidate_of(t.settings): figure_of(t) * (t.outcome == "measured") for t in trials}
        still_open = []
        for asked, candidate in self.asked:
            if candidate in running or (candidate in self.queue and candidate not in skipped):
                still_open.append((asked, candidate))
            elif candidate in self.known or candidate in skipped or self._predict(candidate) == 0:
                self.study.tell(asked, self.known.get(candidate, 0))
            else:
                self.study.tell(asked, state=optuna.trial.TrialState.FAIL)
        self.asked = still_open

    def draw(self) -> Candidate:
        asked = self.study.ask()
        drawn = (each[asked.suggest_categorical(name, range(len(each)))] for name, each in self.options.items())
        candidate = self.space.on_its_engine(frozenset(filter(None, drawn)))
        if candidate in self.known:  # It is told again what it knows, and a random draw keeps the GPUs busy.
            self.study.tell(asked, self.known[candidate])
            asked = self._asked_for(candidate := super().draw())
        self.asked.append((asked, candidate))
        return candidate

    def _asked_for(self, candidate: Candidate) -> optuna.Trial:
        chosen = {option.choice: option for option in candidate}
        self.study.enqueue_trial({name: each.index(chosen.get(name)) for name, each in self.options.items()})
        asked = self.study.ask()
        for name, each in self.options.items():
            asked.suggest_categorical(name, range(len(each)))
        return asked
