"""What an import says about traffic. It holds only numbers, the model's name and txi's own words."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean, variance
from typing import Any

from msgspec import Struct

_LEAST_SPANS = 10
_SMOOTHEST = 100.0


class Distribution(Struct):
    mean: float
    p50: float
    p95: float
    max: float
    percentiles: list[float]
    """The values at 0, 1, ... 100 percent."""


class Rate(Struct):
    """Requests per second. Both are None if the source does not tell the time."""

    mean: float | None = None
    peak: float | None = None
    """In the busiest window."""
    step_s: float = 0.0
    over_time: list[float] = []
    """The rate in each step of `step_s` seconds, from the start."""


class Conversations(Struct):
    """Those that begin in the window. A request that no other follows is a conversation of one turn."""

    count: int
    turns: Distribution
    think_s: Distribution | None


class Window(Struct, kw_only=True):
    """The part of the traffic that becomes the workload."""

    offset_s: float = 0.0
    """When it begins, from the start of the traffic."""
    duration_s: float | None
    requests: int
    rate: float | None
    input_tokens: Distribution
    output_tokens: Distribution | None


class Traffic(Struct, kw_only=True):
    """The result of an import. Conversations, burstiness and `ideal_share` are those of the window."""

    format: int = 1
    source: str
    """The kind of source, such as `LiteLLM` or `vLLM's metrics`."""
    model: str | None
    """As the source names it."""
    model_to_serve: str | None = None
    """The model in the config, if the source or the user names one that can be launched."""
    requests: int
    left_out: int
    left_out_by_reason: dict[str, int]
    started_at: float | None = None
    """In Unix time, if the source has dates."""
    duration_s: float | None
    rate: Rate
    input_tokens: Distribution
    output_tokens: Distribution | None
    """None for a model that generates nothing."""
    window: Window
    ideal_share: float | None = None
    """The share of the input tokens that a prefix cache would hold if it never evicted any."""
    hit_share: float | None = None
    """The share that the production server's cache did hold, where the source says so."""
    tools_share: float | None = None
    burstiness: float | None = None
    """As in `--burstiness`: 1 is Poisson, and less is burstier."""
    conversations: Conversations | None = None
    keeps_text: bool = False
    notes: list[str] = []
    """What the source cannot show, and what was assumed in its place."""
    folder: str | None = None


@dataclass
class Imported:
    """Traffic with its workload: the rows of a trace, and the sections of the config that runs it."""

    traffic: Traffic
    rows: Iterable[dict[str, Any]]
    workload: dict[str, Any] = field(default_factory=dict)
    load: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)


def distribution(counts: Mapping[Any, int]) -> Distribution:
    """Sum up values, given how often each occurs."""
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    at = [values[bisect_left(ranks, ranks[-1] * percent / 100)] for percent in range(101)]
    return Distribution(sum(value * counts[value] for value in values) / ranks[-1], at[50], at[95], at[100], at)


def burstiness(times_s: Sequence[float], duration_s: float) -> tuple[float | None, bool]:
    """The gamma shape of arrivals that vary as much as these, and whether they are clearly burstier than Poisson.

    It counts arrivals in spans of a second or more, since the gaps between them would show the rounding of a log's
    times. The variance of such counts is their mean divided by the shape. `times_s` count from 0.
    """
    spans = int(min(duration_s, len(times_s) / 5))
    if spans < _LEAST_SPANS:
        return None, False
    counted = Counter(min(int(time_s / duration_s * spans), spans - 1) for time_s in times_s)
    counts = [counted[span] for span in range(spans)]
    dispersion = variance(counts) / fmean(counts)
    return 1 / max(dispersion, 1 / _SMOOTHEST), dispersion > 1 + 3 * (2 / (spans - 1)) ** 0.5


def rounded(value: float) -> float:
    """A value for a config file."""
    return float(f"{value:.4g}")
