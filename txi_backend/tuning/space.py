"""The settings that a tune may change, and their candidates. A set-up is the settings that differ from the config."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from txi_backend.measuring.compare.same_work import changes_answers
from txi_backend.serving.engines.knobs import Knob

Settings = dict[str, Any]
"""Values by dotted name."""

ENGINE = "server.engine"
SHARDS = "server.num_shard"
SEQUENCES = "server.max_batch_size"
STEP_TOKENS = "server.max_batch_tokens"
MEMORY = "server.gpu_memory_fraction"
CLIENT_BATCH = "workload.batch_size"
PRICE = "load.price_per_hour"
KV_CACHE = "server.kv_cache_dtype"
LOSSY = frozenset({"server.quantize", "server.dtype", KV_CACHE})
"""The settings that trade precision for speed."""
_HARMLESS = frozenset({SEQUENCES, STEP_TOKENS, MEMORY, CLIENT_BATCH, PRICE, "server.max_concurrent_requests"})


@dataclass(frozen=True)
class Choice:
    """Alternatives in no order. Each option holds the settings that it needs, which may be several."""

    key: str
    options: tuple[Settings, ...]
    large: bool = True
    """Whether it is tried before the limits are."""

    def applied(self, settings: Settings, option: Settings) -> Settings:
        mine = {key for each in self.options for key in each}
        return {key: value for key, value in settings.items() if key not in mine} | option


@dataclass(frozen=True)
class Range:
    """Numbers in rising order. The other fields are those of an engine's `Knob`."""

    key: str
    values: tuple[float, ...]
    default: float
    blind: bool = True
    acts_as: str | None = None
    at_least: str | None = None
    given: bool = False
    """Whether the user listed the values, so that each is tried if there is time."""

    @property
    def role(self) -> str:
        return self.acts_as or self.key

    def value(self, settings: Settings) -> float:
        return float(settings.get(self.key) or self.default)

    def beyond(self, settings: Settings, direction: int) -> list[float]:
        """The values above (1) or below (-1) the set-up's value, nearest first."""
        return [number for number in self.values[::direction] if (number - self.value(settings)) * direction > 0]


Axis = Choice | Range


@dataclass(frozen=True)
class Space:
    shared: tuple[Axis, ...] = ()
    """The axes that hold on every engine: the user's own, the choice of engine, and the client's batch size."""
    engines: Mapping[str, tuple[Axis, ...]] = field(default_factory=dict)
    """Each engine's own axes. The baseline's engine is the first."""

    def axes(self, engine: str | None) -> tuple[Axis, ...]:
        return (*self.shared, *self.engines.get(engine or next(iter(self.engines), ""), ()))

    def on_engine(self, settings: Settings) -> Settings:
        """A set-up that has just changed its engine, with only the precision and shards that the new one offers."""
        own = {axis.key for axes in self.engines.values() for axis in axes}
        new = self.engines.get(settings[ENGINE], ())
        options = [option for axis in new if isinstance(axis, Choice) and axis.key in LOSSY for option in axis.options]
        options += [{SHARDS: settings.get(SHARDS)} for axis in new if axis.key == SHARDS]
        return {key: value for key, value in settings.items() if key not in own or {key: value} in options}

    def affecting_answers(self, settings: Settings) -> Settings:
        """The settings that may change what the model answers. An engine's limits and scheduling do not."""
        limits = {axis.key for axes in self.engines.values() for axis in axes if isinstance(axis, Range)} - {SHARDS}
        return {key: value for key, value in settings.items() if key not in limits and key not in _HARMLESS}

    def needing_check(self, settings: Settings) -> Settings:
        """Those of them that make it another model, or may. A set-up without any can be the reference."""
        affecting = self.affecting_answers(settings).items()
        return {key: value for key, value in affecting if changes_answers(key) and value not in (None, "auto")}


def axes_of(knobs: Iterable[Knob]) -> tuple[Axis, ...]:
    """An engine's limits, and its choices of a single precision or flag, as axes."""
    axes: list[Axis] = []
    for knob in knobs:
        if knob.default is not None:
            key, values = f"server.{knob.setting}", [each.settings[knob.setting] for each in knob.candidates]
            values += [int(knob.default)] * (knob.name in ("step", "batch"))
            blind = knob.name != "memory" and (knob.name != "batch" or knob.default < 128)
            acts_as = STEP_TOKENS if knob.name == "step" and key != STEP_TOKENS else None
            at_least = SEQUENCES if key == STEP_TOKENS else None
            axes.append(Range(key, tuple(sorted(values)), knob.default, blind, acts_as, at_least))
        elif knob.kind == "precision" or "engine_args.flash_attn" in knob.candidates[0].settings:
            options = tuple(
                {f"server.{name}": value} for each in knob.candidates for name, value in each.settings.items()
            )
            # The KV cache's precision pays only once the batch is large, so it waits for the limits.
            axes.append(Choice(key := next(iter(options[0])), options, large=key in LOSSY - {KV_CACHE}))
    return tuple(axes)
