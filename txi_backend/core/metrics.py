"""The table of metrics, which SLOs, summaries, tables, charts, exports and comparisons all read.

To add a metric, add a row to `METRICS` and the row's `field` to `Stage` in measuring/store/results.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

_TOGETHER_US = 500
"""Chunks that are less than this apart, and far closer than the stream's other chunks, were sent together."""


class RecordFields(Protocol):
    """The fields of a request's `Record` (measuring/store/records.py) that metrics are computed from."""

    first_token_s: float | None
    last_token_s: float | None
    done_s: float
    input_tokens: int | None
    output_tokens: int | None
    timed_tokens: int | None
    first_chunk_tokens: int
    gaps_us: list[int]


@dataclass(frozen=True)
class Metric:
    """A quantity that is measured for each successful request, and for which lower is better."""

    name: str
    """The name in an SLO: `ttft` in `ttft.p99<500ms`."""
    label: str
    """The heading in tables."""
    title: str
    """The title of charts."""
    unit: str
    value: Callable[[RecordFields, float], float | None] | None
    """Gives a request's value, or None if it is undefined, from its record and its start in seconds.

    ITL has no such function, because a request has many gaps and they are pooled over all requests.
    """
    streamed: bool = False
    """Whether only streamed replies have this metric."""
    from_start: bool = False
    """Whether it counts from the request's start. `Stage` then also has `due_field`, which SLOs are checked against."""

    @property
    def field(self) -> str:
        """The field of `Stage` that holds this metric's statistics."""
        return f"{self.name}_{self.unit}"

    @property
    def due_field(self) -> str:
        """The field of `Stage` that counts from the time a request was due, and not from the time it was sent."""
        return f"{self.name}_from_due_{self.unit}"


def ttft_ms(record: RecordFields, start_s: float) -> float | None:
    return None if record.first_token_s is None else (record.first_token_s - start_s) * 1000


def tpot_ms(record: RecordFields, start_s: float = 0.0) -> float | None:
    """The mean time per token after those that came first. It is undefined without two timed chunks."""
    tokens = (record.output_tokens or 0) if record.timed_tokens is None else record.timed_tokens
    later: float = tokens - record.first_chunk_tokens
    if record.first_token_s is None or record.last_token_s is None or later < 1:
        return None
    span_s, gaps = record.last_token_s - record.first_token_s, record.gaps_us
    if span_s <= 0:
        return None
    if gaps and gaps[0] < _TOGETHER_US:  # The first tokens may have come as several chunks at once.
        close_us = min(_TOGETHER_US, span_s * 1e5 / len(gaps))
        later *= 1 - next((k for k, gap in enumerate(gaps) if gap >= close_us), 0) / len(gaps)
    return span_s * 1000 / later


def latency_ms(record: RecordFields, start_s: float) -> float:
    return (record.done_s - start_s) * 1000


METRICS = {
    metric.name: metric
    for metric in [
        Metric("ttft", "TTFT", "Time to first token", "ms", ttft_ms, streamed=True, from_start=True),
        Metric("tpot", "TPOT", "Time per output token", "ms", tpot_ms, streamed=True),
        Metric("itl", "ITL", "Inter-token gap", "ms", None, streamed=True),
        Metric("latency", "Latency", "Latency", "ms", latency_ms, from_start=True),
    ]
}

PER_REQUEST = {name: metric.value for name, metric in METRICS.items() if metric.value}
"""The `value` function of each metric that has one value per request."""
