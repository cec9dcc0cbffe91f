"""The search space. A set-up takes at most one option of each choice, and leaves the others alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any, Literal

from txi_backend.measuring.compare.same_work import changes_answers
from txi_backend.measuring.store.tune_result import telling
from txi_backend.serving.facts import ModelInfo

Settings = dict[str, Any]
"""Values by dotted name."""
Kind = Literal["engine", "given", "precision", "layout", "kernels", "speculation", "offload", "limits"]

ENGINE, CLIENT_BATCH, PRICE = "server.engine", "workload.batch_size", "load.price_per_hour"
LIMITS = {
    "server.max_batch_tokens": "step",
    "server.max_batch_size": "batch",
    "server.gpu_memory_fraction": "memory",
    "server.max_concurrent_requests": "queue",
    CLIENT_BATCH: "client_batch",
    PRICE: "price",
}
"""The settings that cannot change an answer, each with the name of its choice."""
_COMBINED: tuple[Kind, ...] = ("engine", "given", "precision", "layout", "kernels")
"""These depend on each other, so their combinations are considered. The others are tried one at a time."""
_MOST_COMBINATIONS = 1000


@dataclass(frozen=True)
class Option:
    """One bundle of settings. Options of two engines are equal if their settings are."""

    choice: str
    """The name that it shares with the options that it excludes, such as `weights` or `step`."""
    kind: Kind = field(compare=False)
    settings: Settings = field(compare=False)
    place: int = field(default=0, compare=False)
    """Its place among them. Engines list the most promising first."""
    given: bool = field(default=False, compare=False)
    """Whether the user listed it."""
    engine: str | None = field(default=None, compare=False)
    gpus: int | None = field(default=None, compare=False)
    model: ModelInfo | None = field(default=None, compare=False)
    """These three are set if it leads to another engine, number of GPUs or checkpoint."""
    default: float | None = field(default=None, compare=False)
    """For a limit, the value that holds without it."""
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", key_of(telling(self.settings)))

    @property
    def value(self) -> float:
        """The number of a limit."""
        return float(next(iter(self.settings.values())))

    @property
    def needs_check(self) -> bool:
        """Whether it may make the server compute something other than the model as it is."""
        if self.kind in ("precision", "kernels", "speculation"):
            return True
        spelled = (key for key, value in self.settings.items() if value not in (None, "auto"))
        return self.kind == "given" and any(map(changes_answers, spelled))


Candidate = frozenset[Option]
"""A set-up, as the options that it takes. The default takes none."""
Choices = Mapping[str, tuple[Option, ...]]


def key_of(settings: Mapping[str, Any]) -> str:
    return repr(sorted(settings.items()))


def in_order(candidate: Candidate) -> list[Option]:
    kinds = (*_COMBINED, "speculation", "offload", "limits")
    return sorted(candidate, key=lambda option: (kinds.index(option.kind), option.choice == "kv_cache", option.choice))


def settings_of(candidate: Candidate) -> Settings:
    return {key: value for option in in_order(candidate) for key, value in option.settings.items()}


def needs_check(candidate: Candidate) -> bool:
    """Whether its answers must be checked before it may win. Any other set-up can give the reference answers."""
    return any(option.needs_check for option in candidate)


def affecting_answers(candidate: Candidate) -> Candidate:
    return frozenset(option for option in candidate if option.kind != "limits")


@dataclass(frozen=True)
class SearchSpace:
    engine: str
    """The default's engine."""
    shared: Choices = field(default_factory=dict)
    """The choices on every engine: the user's own, the engine itself, and the client's batch size."""
    own: Mapping[str, Choices] = field(default_factory=dict)
    """The choices that each engine declares."""
    _read: dict[str, Candidate] = field(default_factory=dict, init=False, repr=False, compare=False)

    def engine_of(self, candidate: Candidate) -> str:
        named = (option.engine for option in in_order(candidate) if option.engine)
        return next(named, self.engine)

    def choices(self, engine: str) -> Choices:
        return {**self.shared, **self.own.get(engine, {})}

    def options(self) -> list[Option]:
        groups = (group for choices in (self.shared, *self.own.values()) for group in choices.values())
        return list(dict.fromkeys(option for group in groups for option in group))

    def on_its_engine(self, candidate: Candidate) -> Candidate:
        """The set-up without the options that its engine does not offer."""
        choices = self.choices(self.engine_of(candidate))
        return frozenset(own for option in candidate for own in choices.get(option.choice, ()) if own == option)

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """The set-ups that differ from this one in one choice."""
        for name, options in self.choices(self.engine_of(candidate)).items():
            rest = frozenset(option for option in candidate if option.choice != name)
            for changed in (rest, *(rest | {option} for option in options)):
                if changed != candidate:
                    yield self.on_its_engine(changed) if name in self.shared else changed

    def combinations(self, like: Candidate) -> list[Candidate]:
        """Every combination of engine, precision, layout and kernels, each with the other options of `like`."""
        kept = frozenset(option for option in like if option.kind not in _COMBINED)
        bases = (self.on_its_engine(base | kept) for base in _combined(self.shared))
        found = (base | more for base in bases for more in _combined(self.own.get(self.engine_of(base), {})))
        return list(islice(found, _MOST_COMBINATIONS))

    def candidate_of(self, settings: Settings) -> Candidate:
        """The set-up of a stored trial. A setting that is no longer on offer becomes an option of its own."""
        if (key := key_of(settings)) not in self._read:
            shared, rest = _matching(self.shared, settings)
            own, rest = _matching(self.own.get(self.engine_of(shared), {}), rest)
            unknown = (
                Option(LIMITS.get(name, name), "limits" if name in LIMITS else "given", {name: value})
                for name, value in rest.items()
            )
            self._read[key] = shared | own | frozenset(unknown)
        return self._read[key]


def _combined(choices: Choices) -> Iterator[Candidate]:
    groups = [(None, *options) for options in choices.values() if options and options[0].kind in _COMBINED]
    return (frozenset(filter(None, picked)) for picked in product(*groups))


def _matching(choices: Choices, settings: Settings) -> tuple[Candidate, Settings]:
    """For each choice the largest option that the settings hold, and the settings that are left over."""
    found, rest = [], dict(settings)
    for options in choices.values():
        held = (option for option in options if option.settings.items() <= rest.items())
        if option := max(held, key=lambda option: len(option.settings), default=None):
            found.append(option)
            rest = {key: value for key, value in rest.items() if key not in option.settings}
    return frozenset(found), rest
