"""Turns the growth of counters into one model's totals, its rate over time and its busiest window."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from txi_backend.errors import InputError
from txi_backend.measuring.reports.charts import TimeAverage
from txi_backend.traffic import counters
from txi_backend.traffic.counters import Key, Totals
from txi_backend.traffic.description import Rate, rounded
from txi_backend.traffic.models import choose_model
from txi_backend.traffic.window import Span, Wanted

_OVERLOADED, _FEW_OPEN = 1.2, 5
_SLICES, _STEPS = 100_000, 360

Served = tuple[str, str]
"""An engine and a model."""


class Growth(NamedTuple):
    key: Key
    since_s: float
    time_s: float
    amount: float


@dataclass
class Observed:
    """What the counters of one model showed."""

    served: Served
    totals: Totals
    """Within the window."""
    requests: int
    other_requests: int
    """Those for other models."""
    whole: Span | None = None
    window: Span | None = None
    rate: Rate = field(default_factory=Rate)
    notes: list[str] = field(default_factory=list)


def one_model(growth: list[Growth], model: str | None, without_requests: str) -> Observed:
    requests: Counter[Served] = Counter()
    for each in growth:
        requests[each.key.served] += round(each.amount) * (each.key.name in counters.REQUESTS)
    if not (requests := +requests):
        raise InputError(without_requests)
    named = Counter({name or engine: count for (engine, name), count in reversed(requests.most_common())})
    name = choose_model(named, model)
    served = next(served for served, _ in requests.most_common() if name == (served[1] or served[0]))
    return Observed(served, totals_of(growth, served), requests[served], requests.total() - requests[served])


def totals_of(growth: Iterable[Growth], served: Served) -> Totals:
    totals = Totals()
    for each in growth:
        if each.key.served == served:
            totals.add(each.key, each.amount)
    return totals


def add_rates(observed: Observed, growth: list[Growth], wanted: Wanted) -> None:
    """Each increase is spread over the time since the scrape before it, so that a gap in the scrapes makes no peak."""
    own = [each for each in growth if each.key.name in counters.ARRIVALS and each.key.served == observed.served]
    first_s = min(each.since_s for each in own)
    arrived = max(round(sum(each.amount for each in own)), 1)
    whole = observed.whole = Span(first_s, max(each.time_s for each in own) - first_s, arrived)
    if arrived > _OVERLOADED * observed.requests + _FEW_OPEN:
        observed.notes.append(
            "The server was overloaded. The rate counts the requests that it had not finished, but the lengths cannot, "
            "and long replies finish last. Import a log, or a time at which it kept up."
        )
    slices = min(ceil(whole.duration_s), _SLICES)
    slice_s, levels = whole.duration_s / slices, [TimeAverage(slices + 1), TimeAverage(slices + 1)]
    for each in own:
        start, end = (each.since_s - first_s) / slice_s, (each.time_s - first_s) / slice_s
        levels[each.amount < 0].add(start, end, abs(each.amount) / (end - start))
    changes = zip(levels[0].values()[:slices], levels[1].values(), strict=False)
    before = list(accumulate(((gain or 0) - (loss or 0) for gain, loss in changes), initial=0.0))

    def span(start: int, count: int) -> Span:
        end = min(start + count, slices)
        return Span(first_s + start * slice_s, (end - start) * slice_s, round(before[end] - before[start]))

    count = max(round(min(wanted.length_s / slice_s, slices)), 1)
    peak = observed.window = span(max(range(slices - count + 1), key=lambda k: before[k + count] - before[k]), count)
    if wanted.offset_s is not None:
        observed.window = span(min(round(wanted.offset_s / slice_s), slices), count)
    step = ceil(slices / _STEPS)
    steps = [(start, min(start + step, slices)) for start in range(0, slices, step)]
    rates = [rounded(max(before[end] - before[start], 0) / (end - start) / slice_s) for start, end in steps]
    observed.rate = Rate(whole.rate, peak.rate, step * slice_s, rates)
