"""Reads the few series that txi needs from a Prometheus page.

Every engine's names are looked for on every page, since a gateway can hide which engine is behind it.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

from txi_backend.protocols.servers import FIGURES, SERVERS

Series = dict[str, list[float]]
"""The values of each name, one for each part of the server that has requests of its own."""
_Labels = frozenset[tuple[bytes, bytes]]

PAGE_BYTES = 8 * 2**20
_GAUGES = {key: [name for facts in SERVERS.values() for name in facts.gauges.get(key, ())] for key in FIGURES}
_COUNTERS = {name for facts in SERVERS.values() for name in facts.activity_counters}
_LOOKUPS = [name for facts in SERVERS.values() for name in facts.prefix_cache_lookups]
PROCESS_START = "process_start_time_seconds"
_TEI_BATCHES = ("te_batch_next_size_sum", "te_batch_next_size_count")
# TEI also records a batch each time it finds its queue empty. Only those batches fall in the lowest bucket of tokens.
_TEI_EMPTY_BATCHES = re.compile(rb'\nte_batch_next_tokens_bucket\{[^\n]*\ble="1(?:\.0)?"[^\n]*\}[ \t]+(\d+)')
_NAMES = (*(name for names in _GAUGES.values() for name in names), *_COUNTERS, *_LOOKUPS, PROCESS_START, *_TEI_BATCHES)
_REQUESTS = [name for facts in SERVERS.values() for name in facts.request_counters]
_NAMES += tuple(_REQUESTS)
_SPECULATION = [facts.speculation for facts in SERVERS.values() if facts.speculation]
_NAMES += tuple(name for each in _SPECULATION for name in (each.steps, each.tokens, each.recent_length) if name)
# A page is mostly histogram buckets, and a full parser would hold the interpreter for milliseconds over them.
# A literal newline, unlike ^, lets the search skip from line to line.
_WANTED_LINE = re.compile(rf"\n({'|'.join(_NAMES)})(\{{[^\n]*\}})?[ \t]+(\S+)".encode())
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
# Tensor, pipeline, expert and context-parallel ranks all work on the same requests. Data-parallel ones do not.
_SHARED_RANK = re.compile(rb"(\w+_)?(tp|pp|ep|cp|dcp|pcp)_rank").fullmatch


def read_series(page: bytes) -> Series:
    """Each request counts once, although ranks may repeat a line, and a total may stand beside its parts."""
    lines: dict[str, dict[_Labels, float]] = {}
    for name, text, number in _WANTED_LINE.findall(b"\n" + page):
        with suppress(ValueError):
            if math.isfinite(value := float(number)):
                # To Prometheus, an empty label is no label.
                labels = frozenset(pair for pair in _LABEL.findall(text) if pair[1] and not _SHARED_RANK(pair[0]))
                values = lines.setdefault(name.decode(), {})
                values[labels] = max(value, values.get(labels, value))
    return {name: _without_parts(values) for name, values in lines.items()}


def _without_parts(values: dict[_Labels, float]) -> list[float]:
    """The values of the lines that are not part of another, as one priority is of the line without a priority."""
    most = max(map(len, values))
    totals = [labels for labels in values if len(labels) < most]
    return [value for labels, value in values.items() if not any(total < labels for total in totals)]


def samples(page: str, names: str) -> Iterator[tuple[str, dict[str, str], float]]:
    """The name, the labels and the value of each line whose name matches the pattern `names`."""
    for name, text, number in re.findall(rf"^[ \t]*({names})(\{{.*\}})?[ \t]+(\S+)", page, re.MULTILINE):
        with suppress(ValueError):
            if math.isfinite(value := float(number)):
                yield name, {label.decode(): given.decode() for label, given in _LABEL.findall(text.encode())}, value


def figures(series: Series) -> dict[str, float | None]:
    """Each of `FIGURES`, or None where the page lacks it. Several values of one name are data-parallel engines."""
    found: dict[str, float | None] = {}
    for key, names in _GAUGES.items():
        values = next((series[name] for name in names if name in series), None)
        found[key] = None if not values else max(values) if key == "kv_cache_use" else sum(values)
    return found


def context(series: Series) -> dict[str, float]:
    """What it takes to read the counters among `FIGURES`, as far as the page has it. `Sample.engine` has the keys."""
    found = {}
    if name := next((name for name in _LOOKUPS if name in series), None):
        found["prefix_cache_lookups"] = sum(series[name])
    if counters := activity_counters(series):
        found["work"] = sum(counters.values())
    if PROCESS_START in series:
        found["process_start_s"] = max(series[PROCESS_START])
    return found | _speculation(series)


def _speculation(series: Series) -> dict[str, float]:
    for names in _SPECULATION:
        steps = sum(series.get(names.steps, ()))
        accepted = max(sum(series.get(names.tokens, ())) - steps * names.includes_own_token, 0)
        if names.steps in series and (accepted or not names.always_counts):
            return {"speculation_steps": steps, "accepted_tokens": accepted}
        if lengths := [length for length in series.get(names.recent_length, ()) if length >= 1]:
            return {"accepted_length": sum(lengths) / len(lengths)}
    return {}


def requests_served(series: Series) -> float | None:
    return sum(counts) if (counts := [sum(series[name]) for name in _REQUESTS if name in series]) else None


def activity_counters(series: Series) -> dict[str, float]:
    return {name: sum(values) for name, values in series.items() if name in _COUNTERS}


def tei_batches(page: bytes, series: Series) -> tuple[float, float]:
    """How many inputs TEI has run so far, and in how many batches."""
    inputs, count = (sum(series.get(name, ())) for name in _TEI_BATCHES)
    return inputs, count - (sum(map(int, _TEI_EMPTY_BATCHES.findall(page))) if count else 0)
