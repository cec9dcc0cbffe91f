"""The engines' series that describe traffic, and how much they grew, over restarts, label sets and replicas."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from txi_backend.protocols.prometheus import PROCESS_START, samples
from txi_backend.protocols.servers import SERVERS


class TrafficSeries(NamedTuple):
    """An engine's names. The lengths are histograms, and their totals stand in for them where they are turned off."""

    title: str
    requests: str
    inputs: str
    outputs: str = ""
    input_total: str = ""
    output_total: str = ""
    failures: str = ""


SERIES = {
    "vllm": TrafficSeries(
        "vLLM",
        "vllm:request_success_total",
        "vllm:request_prompt_tokens",
        "vllm:request_generation_tokens",
        "vllm:prompt_tokens_total",
        "vllm:generation_tokens_total",
    ),
    "sglang": TrafficSeries(
        "SGLang",
        "sglang:num_requests_total",
        "sglang:prompt_tokens_histogram",
        "sglang:generation_tokens_histogram",
        "sglang:prompt_tokens_total",
        "sglang:generation_tokens_total",
    ),
    "tgi": TrafficSeries(
        "TGI",
        "tgi_request_success",
        "tgi_request_input_length",
        "tgi_request_generated_tokens",
        failures="tgi_request_failure",
    ),
    "tei": TrafficSeries("TEI", "te_request_success", "te_request_input_length", failures="te_request_failure"),
}
ENGINES = "vLLM, SGLang, TGI or TEI"
REQUESTS = {series.requests: engine for engine, series in SERIES.items()}
_PARTS = "_bucket", "_sum", "_count"
BACKLOG = {
    name: engine
    for engine in ("vllm", "sglang", "tgi")  # TEI's queue counts inputs, and not requests.
    for figure in ("queue_size", "batch_size")
    for name in SERVERS[engine].gauges[figure]
}
"""Gauges of the unfinished requests. The requests that arrived are those that finished and the growth of these."""
ARRIVALS = (*REQUESTS, *BACKLOG)


def _names(engine: str) -> Iterator[str]:
    series, facts = SERIES[engine], SERVERS[engine]
    yield from (name + part for name in (series.inputs, series.outputs) if name for part in _PARTS)
    yield from filter(None, (series.requests, series.input_total, series.output_total, series.failures))
    yield from (*facts.gauges.get("prefix_cache_hits", ()), *facts.prefix_cache_lookups)


_ENGINE_OF = {name: engine for engine in SERIES for name in _names(engine)} | BACKLOG
NAMES = tuple(_ENGINE_OF)
# Collectors may replace a name's colon, and add `_total` to a counter.
_SPELLINGS = {name.replace(":", "_").removesuffix("_total"): name for name in NAMES}
_REPEATING_LABELS = {"__name__", "job", "prometheus_replica", "tp_rank", "pp_rank", "moe_ep_rank"}
"""Series that differ only in these count the same requests: they were scraped twice, or come from several ranks."""


class Key(NamedTuple):
    """One series."""

    name: str
    labels: frozenset[tuple[str, str]]

    @property
    def served(self) -> tuple[str, str]:
        """Its engine, and its model if the engine names one."""
        return _ENGINE_OF[self.name], dict(self.labels).get("model_name", "")


def name_pattern(names: tuple[str, ...] = NAMES) -> str:
    return "|".join(f"{name.removesuffix('_total').replace(':', '[:_]')}(?:_total)?" for name in names)


def key_of(name: str, labels: Mapping[str, str]) -> Key:
    kept = frozenset((label, value) for label, value in labels.items() if value and label not in _REPEATING_LABELS)
    return Key(_SPELLINGS[name.replace(":", "_").removesuffix("_total")], kept)


class Page(NamedTuple):
    values: dict[Key, float]
    process_start_s: float | None
    has_repeats: bool
    """Whether a series is there twice, with two values."""
    has_engine: bool
    """Whether it is the page of one of the engines, which may have served no request yet."""


def read_page(text: str) -> Page:
    values: dict[Key, float] = {}
    has_repeats = False
    for name, labels, value in samples(text, name_pattern()):
        key = key_of(name, labels)
        has_repeats |= values.setdefault(key, value) != value and key.name not in BACKLOG
    if not any(key.name in REQUESTS for key in values):  # The histogram of inputs counts requests too.
        names = {f"{series.inputs}_count": series.requests for series in SERIES.values()}
        values |= {Key(names[key.name], key.labels): value for key, value in values.items() if key.name in names}
    start_s = max((value for *_, value in samples(text, PROCESS_START)), default=None)
    has_engine = bool(re.search(r"^(vllm|sglang|tgi|te)[:_]", text, re.MULTILINE))
    return Page(values, start_s, has_repeats, has_engine)


def increase(key: Key, before: float, after: float, *, restarted: bool = False) -> float:
    """A counter that fell has started again from 0. A gauge for one priority is part of another, and is left out."""
    if key.name in BACKLOG:
        return 0 if dict(key.labels).get("priority") else after - before
    return after if restarted or after < before else after - before


@dataclass
class Totals:
    """The growth of each series of one model, summed over its other labels."""

    sums: Counter[str] = field(default_factory=Counter)
    buckets: dict[str, dict[frozenset[tuple[str, str]], Counter[float]]] = field(default_factory=dict)
    """By histogram and label set, since replicas can have different buckets."""

    def add(self, key: Key, grown: float) -> None:
        self.sums[key.name] += round(grown)
        if key.name.endswith("_bucket") and re.fullmatch(
            r"\+?inf|\d[\d.e+]*", le := dict(key.labels).get("le", ""), re.I
        ):
            histograms = self.buckets.setdefault(key.name.removesuffix("_bucket"), {})
            histograms.setdefault(key.labels - {("le", le)}, Counter())[float(le)] += round(grown)

    def histogram(self, name: str) -> Counter[tuple[int, float]]:
        """How many values lie between each least and greatest length. The last bucket has no greatest."""
        counts: Counter[tuple[int, float]] = Counter()
        for cumulative in self.buckets.get(name, {}).values():
            low, below = 1, 0
            for bound in sorted(cumulative):
                high = bound if bound == math.inf else math.floor(bound)
                counts[low, max(high, low)] += max(cumulative[bound] - below, 0)
                low, below = int(min(high, 2**31)) + 1, max(cumulative[bound], below)
        return +counts
