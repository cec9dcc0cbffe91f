"""Imports metrics: draws a trace whose lengths follow the histograms, at the counters' rate and share of cache hits."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from math import exp, inf
from statistics import fmean
from typing import Any

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.row import INSIDE
from txi_backend.protocols.servers import SERVERS
from txi_backend.traffic.call_log import Call
from txi_backend.traffic.counters import SERIES, Totals
from txi_backend.traffic.description import Imported, Traffic, Window, distribution, rounded
from txi_backend.traffic.growth import Observed
from txi_backend.traffic.linking import Linker
from txi_backend.traffic.trace import Blocks, conversation_rows
from txi_backend.traffic.window import is_date

ROWS = 2000
_INPUT_STRIDE, _OUTPUT_STRIDE = 1237, 829
"""Steps through sorted lengths that spread them evenly and apart from each other, so that any few rows are typical."""
_CACHE_BLOCKS = 128, 64, 32, 16
"""The sizes of engines' blocks. A prefix that is whole in one of them is so in the smaller ones too."""
_OPEN_BUCKET = 2
"""The last bucket has no end. It is taken to reach this many times as far as its start, or as far as the mean needs."""


def import_metrics(observed: Observed, model: str | None) -> Imported:
    (engine, name), totals = observed.served, observed.totals
    series, whole, window = SERIES[engine], observed.whole, observed.window
    inputs = _lengths(totals, series.inputs, series.input_total, series.requests, _INPUT_STRIDE)
    outputs = series.outputs and _lengths(totals, series.outputs, series.output_total, series.requests, _OUTPUT_STRIDE)
    hit_share = _hit_share(totals, engine)
    left_out = +Counter({"for other models": observed.other_requests, "that failed": totals.sums[series.failures]})
    given, generated = distribution(Counter(inputs)), distribution(Counter(outputs)) if outputs else None
    traffic = Traffic(
        source=f"{series.title}'s metrics",
        model=name or model,
        requests=observed.requests,
        left_out=left_out.total(),
        left_out_by_reason=dict(left_out),
        started_at=whole.start_s if whole and is_date(whole.start_s) else None,
        duration_s=whole.duration_s if whole else None,
        rate=observed.rate,
        input_tokens=given,
        output_tokens=generated,
        window=Window(
            offset_s=window.start_s - whole.start_s if whole and window else 0,
            duration_s=window.duration_s if window else None,
            requests=window.requests if window else observed.requests,
            rate=window.rate if window else None,
            input_tokens=given,
            output_tokens=generated,
        ),
        ideal_share=hit_share,
        hit_share=hit_share,
        notes=[*observed.notes, *_notes(totals, engine, hit_share)],
    )
    workload: dict[str, Any]
    if outputs:
        rows, workload, per_request = _generations(inputs, outputs, hit_share or 0), {"turns": "all"}, 1.0
    else:
        batch = max(totals.histogram(series.inputs).total() / totals.sums[series.requests], 1)
        rows, workload = [{"input_length": length} for length in inputs], {"batch_size": round(batch)}
        per_request = batch / round(batch)  # The rate makes up for the rounding.
    if not window:
        return Imported(traffic, rows, workload)
    rate = rounded(window.rate * per_request)
    return Imported(traffic, rows, workload, {"rate": rate}, {"target_rate": rate})


def _lengths(totals: Totals, histogram: str, total: str, requests: str, stride: int) -> list[int]:
    if buckets := totals.histogram(histogram):
        lengths = matched_lengths(buckets, totals.sums[f"{histogram}_sum"] / buckets.total())
    elif mean := _mean(totals, f"{histogram}_sum", f"{histogram}_count") or _mean(totals, total, requests):
        lengths = matched_lengths(Counter({(max(int(mean), 1), int(mean) + 1): 1}), mean)
    else:
        raise InputError(
            f"the metrics count requests, but {histogram} has no lengths; check that it is not filtered out"
        )
    return [lengths[(row * stride + ROWS // 2) % ROWS] for row in range(ROWS)]


def _mean(totals: Totals, total: str, count: str) -> float:
    return totals.sums[total] / totals.sums[count] if totals.sums[count] else 0.0


def matched_lengths(buckets: Counter[tuple[int, float]], mean: float) -> list[int]:
    """`ROWS` lengths in about rising order, with each bucket's share and with this mean.

    Buckets are wide, so their middles would miss the mean. The lengths lean to one end of their buckets, all alike.
    """
    bounds = sorted(buckets)
    starts = [0, *accumulate(buckets[each] for each in bounds)]
    places = []
    for row in range(ROWS):
        rank = (row + 0.5) / ROWS * starts[-1]
        index = bisect_right(starts, rank) - 1
        places.append((*bounds[index], (rank - starts[index]) / buckets[bounds[index]]))
    closed = sum((low + high) / 2 for low, high, _ in places if high < inf)
    if opens := [low for low, high, _ in places if high == inf]:
        end = max(2 * (mean * ROWS - closed) / len(opens) - fmean(opens), _OPEN_BUCKET * max(opens))
        places = [(low, min(high, end) if high == inf else high, share) for low, high, share in places]

    def lengths(lean: float) -> list[float]:
        power = exp(abs(lean))
        return [low + (high - low) * (1 - (1 - at) ** power if lean > 0 else at**power) for low, high, at in places]

    least, most = -12.0, 12.0
    for _ in range(20):
        middle = (least + most) / 2
        least, most = (middle, most) if fmean(lengths(middle)) < mean else (least, middle)
    return [round(length) for length in lengths(least)]


def _hit_share(totals: Totals, engine: str) -> float | None:
    facts = SERVERS[engine]
    hits = max((totals.sums[name] for name in facts.gauges.get("prefix_cache_hits", ())), default=0)
    lookups = max((totals.sums[name] for name in facts.prefix_cache_lookups), default=0)
    return min(hits / lookups, 1.0) if lookups else None


def _cached_lengths(inputs: list[int], hit_share: float) -> Iterator[int]:
    """Hits that add up to the share. They are whole blocks, or the engine would round them down a second time."""
    enough = (size for size in _CACHE_BLOCKS if sum((n - 1) // size * size for n in inputs) >= hit_share * sum(inputs))
    size, owed = next(enough, 1), 0.0
    for length in inputs:
        owed += length * hit_share
        cached = max(min(round(owed / size), (length - 1) // size), 0) * size
        owed -= cached
        yield cached


def _generations(inputs: list[int], outputs: list[int], hit_share: float) -> list[dict[str, Any]]:
    linker = Linker(block_tokens=0, has_history=False)
    hits = _cached_lengths(inputs, hit_share)
    calls = (Call(0, n, m, cached_tokens=cached) for n, m, cached in zip(inputs, outputs, hits, strict=True))
    requests = list(map(linker.link, calls))
    rows = conversation_rows(((r, INSIDE) for r in requests), 0, map(Blocks(requests).columns, requests))
    return [{name: value for name, value in row.items() if name != "timestamp_ms"} for row in rows]


def _notes(totals: Totals, engine: str, hit_share: float | None) -> list[str]:
    series = SERIES[engine]
    notes = ["Metrics have the lengths only of finished requests, and nothing of those that never reached the engine."]
    if not totals.histogram(series.inputs):
        notes.append("The metrics have no histogram of lengths, so every request has the mean lengths.")
    if not series.outputs:
        return [*notes, "Metrics show neither bursts nor text. The workload has Poisson arrivals, and even batches."]
    notes.append(
        "Metrics show no bursts, conversations, tools or text, nor which outputs go with which inputs. The workload "
        "has single requests with Poisson arrivals. Percentiles are estimates within the histograms' buckets."
    )
    if hit_share is None:
        return [*notes, "The metrics count no cache hits, so the workload shares no prefix."]
    return [
        *notes,
        "The workload gets the cache's hits from one common prefix. Real ones take more memory, and a larger cache "
        "might have had more.",
    ]
