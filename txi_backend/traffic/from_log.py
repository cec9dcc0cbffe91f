"""Imports a log: describes all of it, and makes one window of it the workload."""

import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, islice, repeat
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from txi_backend.core.display import counted
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.entries import bad_row
from txi_backend.measuring.workloads.row import AFTER, CONTINUED, INSIDE
from txi_backend.measuring.workloads.rows import Row, main_model, read_rows
from txi_backend.measuring.workloads.survey import listed
from txi_backend.traffic import window as windows
from txi_backend.traffic.call_log import NO_TIME, Call, CallLog, open_log, read_skimmed
from txi_backend.traffic.description import (
    Conversations,
    Imported,
    Rate,
    Traffic,
    Window,
    burstiness,
    distribution,
    rounded,
)
from txi_backend.traffic.linking import IDLE_S, Linker, Request, sessions_hold_history
from txi_backend.traffic.trace import Blocks, conversation_rows, encoder_rows, text_columns
from txi_backend.traffic.window import Span, Wanted

_FOLLOWED_S = 1800.0
"""How long after the window its conversations are followed."""
_STEPS = 360
_BURSTIEST = 0.05
_FEW_REQUESTS = 100


def import_log(
    path: Path, wanted: Wanted, model: str | None, columns: Mapping[str, str], keep_text: bool, reporter: Reporter
) -> Imported:
    def rows(label: str, **options: Any) -> Iterator[Row]:
        return read_rows(path, columns, None, partial(reporter.progress, label), **options)

    likely = main_model(path, columns, model)
    with open_log(path, partial(rows, f"Reading {path.name}", skim=True), likely, model) as log:
        whole = _whole_span(log)
        peak, span = _find_window(log, whole, wanted)
        calls, before = _calls_around(log, span)
        rate = _rate(log, whole, peak)
    read_skimmed(calls, lambda lines: rows("Finding shared prefixes", only_lines=lines))
    _spread_ties(calls, log.resolution_s)
    with_text = sum(bool(call.checksums) for call in calls[before : before + span.requests])
    linker = Linker(log.block_tokens, sessions_hold_history(calls))
    linked = list(map(linker.link, calls))
    inside, after = linked[before : before + span.requests], linked[before + span.requests :]
    openings = {request for request in inside if not request.previous}
    later = [request for request in after if request.conversation in openings]
    generates = max(log.outputs) > 0
    knows_sharing = generates and (with_text or any(request.shared_tokens for request in inside))
    input_tokens = sum(length * count for length, count in log.inputs.items())

    traffic = Traffic(
        source=log.format,
        model=log.model or model,
        requests=whole.requests,
        left_out=log.left_out.total(),
        left_out_by_reason=dict(log.left_out.most_common()),
        started_at=whole.start_s if windows.is_date(whole.start_s) else None,
        duration_s=whole.duration_s,
        rate=rate,
        input_tokens=distribution(log.inputs),
        output_tokens=distribution(log.outputs) if generates else None,
        window=_described(span, whole, inside, generates),
        ideal_share=_ideal_share(inside) if knows_sharing else None,
        hit_share=None if log.cached_tokens is None else log.cached_tokens / input_tokens,
        tools_share=min(log.with_tools / whole.requests, 1)
        if generates and (log.with_tools or log.with_messages)
        else None,
        burstiness=burstiness([r.call.time_s - span.start_s for r in inside], span.duration_s)[0],
        conversations=_conversations([*inside, *later], openings) if generates else None,
    )
    texts = _Texts(rows("Reading the window's text"), [*inside, *later]) if keep_text and with_text else None
    traffic.keeps_text = bool(texts and texts.count)
    traffic.notes = list(_notes(log, traffic, with_text, linker.has_history, keep_text))
    if not generates:
        return _encoder_workload(traffic, span, inside, texts)
    return _conversation_workload(traffic, span, inside, later, texts)


def _whole_span(log: CallLog) -> Span:
    requests = log.inputs.total()
    if not requests and log.left_out[NO_TIME]:
        raise InputError(
            f"{log.path} has no times, so it shows no traffic. Name their field with --column time=FIELD, or send its "
            f"rows at a rate of your own with `txi bench --dataset {log.path}`"
        )
    if not requests:
        why = f"every row was left out ({listed(log.left_out)})" if log.left_out else "it is empty"
        raise InputError(f"{log.path} has no call that reached the model: {why}")
    if not (span_s := log.last_s - log.first_s):
        which = "has only one call" if requests == 1 else "gives all of its calls the same time"
        raise InputError(f"{log.path} {which}, so it shows no rate; give a longer log, or use --column time=FIELD")
    if windows.is_date(log.last_s) and not windows.is_date(log.first_s):
        raise bad_row(
            log.path, log.first_line, "its time is decades before those of other rows; mend or remove the row"
        )
    # The last request has its share of the time too.
    return Span(log.first_s, span_s + max(span_s / (requests - 1), log.resolution_s), requests)


def _find_window(log: CallLog, whole: Span, wanted: Wanted) -> tuple[Span, Span]:
    """The busiest window, and the one that the user wants."""
    start_s = wanted.start_s(whole.start_s)
    most = windows.MOST_REQUESTS + 1 if wanted.named else windows.USUAL_REQUESTS
    if whole.duration_s <= wanted.length_s and whole.requests < most:
        span = peak = whole
    else:
        span = peak = windows.busiest(log.times(), wanted.length_s, most, log.resolution_s)
    if start_s is not None:
        end_s = min(start_s + wanted.length_s, whole.start_s + whole.duration_s)
        start_s = max(start_s, whole.start_s)
        span = Span(start_s, end_s - start_s, sum(start_s <= time_s < end_s for time_s in log.times()))
    if not span.requests:
        covered = f"{windows.show_time(log.first_s)} to {windows.show_time(log.last_s)}"
        raise InputError(f"{log.path} has no call in that --window; it runs from {covered}")
    if span.requests > windows.MOST_REQUESTS:
        raise InputError(f"that --window holds more than the limit of {windows.MOST_REQUESTS:,} requests; shorten it")
    return peak, span


def _calls_around(log: CallLog, span: Span) -> tuple[list[Call], int]:
    """The window's calls with those that lead up to it and follow it, and how many of them come before it."""
    before = log.calls(span.start_s - IDLE_S, span.start_s, windows.USUAL_REQUESTS, latest=True)
    rest = log.calls(span.start_s, span.start_s + span.duration_s + _FOLLOWED_S, span.requests + windows.USUAL_REQUESTS)
    return before + rest, len(before)


def _spread_ties(calls: list[Call], resolution_s: float) -> None:
    """Calls whose times were rounded alike did not all come at the same instant."""
    rng = random.Random(0)
    for tied in [list(group) for _, group in groupby(calls, lambda call: call.time_s)] if resolution_s else ():
        for call, share in zip(tied, sorted(rng.random() for _ in tied), strict=True):
            call.time_s += share * resolution_s * (len(tied) > 1)
            call.latency_s = call.latency_s and max(call.latency_s - resolution_s, 0)


def _rate(log: CallLog, whole: Span, peak: Span) -> Rate:
    unit_s = log.resolution_s or 1
    step_s = unit_s * ceil(whole.duration_s / min(_STEPS, max(whole.requests / 10, 10)) / unit_s)
    counts = Counter(int((time_s - whole.start_s) / step_s) for time_s in log.times())
    steps = range(max(round(whole.duration_s / step_s), 1))
    rates = [counts[step] / min(step_s, whole.duration_s - step * step_s) for step in steps]
    return Rate(whole.rate, peak.rate, step_s, list(map(rounded, rates)))


def _described(span: Span, whole: Span, inside: list[Request], generates: bool) -> Window:
    return Window(
        offset_s=span.start_s - whole.start_s,
        duration_s=span.duration_s,
        requests=span.requests,
        rate=span.rate,
        input_tokens=distribution(Counter(request.call.input_tokens for request in inside)),
        output_tokens=distribution(Counter(request.call.output_tokens for request in inside)) if generates else None,
    )


def _ideal_share(requests: list[Request]) -> float:
    return sum(request.ideal_tokens for request in requests) / sum(request.call.input_tokens for request in requests)


def _conversations(requests: list[Request], openings: set[Request]) -> Conversations:
    held = [request for request in requests if request.conversation in openings] or requests
    turns = Counter(request.conversation for request in held)
    waits = Counter(round(request.think_s, 3) for request in held if request.think_s is not None)
    return Conversations(len(turns), distribution(Counter(turns.values())), distribution(waits) if waits else None)


class _Texts:
    """The text of some requests, from a second pass over the file. It waits in a nameless file, to be put in order."""

    def __init__(self, rows: Iterator[Row], requests: Sequence[Request]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with this object)
        self._offsets: dict[int, int] = {}
        places = {request.call.place for request in requests}
        for place, row in enumerate(islice(rows, max(places) + 1)):
            if place in places and (columns := text_columns(row)):
                self._offsets[place] = self._file.tell()
                self._file.write(msgspec.json.encode(columns, enc_hook=str) + b"\n")
        self.count = len(self._offsets)

    def __call__(self, request: Request) -> dict[str, Any] | None:
        if request.call.place not in self._offsets:
            return None
        self._file.seek(self._offsets[request.call.place])
        return dict(msgspec.json.decode(self._file.readline()))

    def __del__(self) -> None:
        self._file.close()


_TextOf = Callable[[Request], dict[str, Any] | None]


def _conversation_workload(
    traffic: Traffic, span: Span, inside: list[Request], later: list[Request], text_of: _TextOf | None
) -> Imported:
    """A search repeats the conversations that begin in the window, to their ends.

    Where these do not stand for the window, as with agents that work for hours, it repeats the window's own requests.
    """
    begun = {request for request in inside if not request.previous}
    marked = [(request, INSIDE if request.conversation in begun else CONTINUED) for request in inside]
    marked += [(request, AFTER) for request in later]
    if not 2 / 3 <= sum(window != CONTINUED for _, window in marked) / len(inside) <= 3 / 2:
        marked = [(request, INSIDE) for request in inside]
    blocks = Blocks(inside)
    prompts = ((text_of and text_of(request)) or blocks.columns(request) for request, _ in marked)
    repeated = [request for request, window in marked if window != CONTINUED]
    starts = {request.conversation for request in repeated}
    search: dict[str, Any] = {"rate": rounded(span.rate * len(starts) / len(repeated))}
    shape, is_bursty = burstiness([request.call.time_s - span.start_s for request in begun], span.duration_s)
    if shape and is_bursty:
        search |= {"arrival": "bursty", "burstiness": rounded(max(shape, _BURSTIEST))}
    search["target_rate"] = rounded(span.rate)
    return Imported(traffic, conversation_rows(marked, span.start_s, prompts), {"turns": "all"}, {"replay": 1}, search)


def _encoder_workload(traffic: Traffic, span: Span, inside: list[Request], text_of: _TextOf | None) -> Imported:
    inputs = 1.0 if traffic.keeps_text else fmean(request.call.inputs for request in inside)
    rate = rounded(span.rate * inputs / round(inputs))
    if inputs > 1:
        traffic.notes.append(
            "A replay sends each text of a batch as a request. A search sends batches of the mean size."
        )
    rows = encoder_rows(inside, span.start_s, map(text_of, inside) if text_of else repeat(None, len(inside)))
    return Imported(traffic, rows, {"batch_size": round(inputs)}, {"replay": 1}, {"rate": rate, "target_rate": rate})


def _notes(log: CallLog, traffic: Traffic, with_text: int, has_history: bool, keep_text: bool) -> Iterator[str]:
    if traffic.output_tokens and not with_text:
        known = ["each turn of a session holds the turns before it"] * has_history
        known += ["the logged cache hits are on one common prefix"] * bool(log.cached_tokens)
        assumed = f"The workload assumes that {', and that '.join(known)}" if known else "The workload shares none"
        yield f"The log holds no prompts, so it cannot show which prefixes are shared. {assumed}."
    elif traffic.output_tokens and log.with_messages and (lacking := traffic.window.requests - with_text):
        yield (
            f"The log hid or cut the text of {lacking:,} of the window's requests. They get synthetic text, and share "
            "only what their sessions and logged cache hits show."
        )
    if keep_text and not traffic.keeps_text:
        yield "--keep-text has no effect, since the window holds no text."
    if log.with_tools and not traffic.keeps_text:
        yield "Without --keep-text, tools count toward a prompt's length, but the replies are not tool calls."
    if log.counted_here:
        how = "The model's tokenizer counted them" if log.counter.tokenizer else "Four bytes were taken for a token"
        advice = "" if log.counter.tokenizer else "; give --model a Hub id to have them counted"
        yield f"The log states no length for {counted(log.counted_here, 'prompt')}. {how}{advice}."
    if log.without_output:
        calls = counted(log.without_output, "call")
        yield f"The log has neither a reply nor its length for {calls}, which got {limits.OUTPUT_TOKENS} tokens."
    if log.with_later_turns:
        yield f"In {counted(log.with_later_turns, 'row')} only the first turn has a time, so only that one counts."
    if traffic.window.requests < min(_FEW_REQUESTS, traffic.requests):
        yield f"The window holds only {counted(traffic.window.requests, 'request')}; a longer --window holds more."
