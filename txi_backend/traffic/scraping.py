"""Gets the growth of an engine's counters from a saved page, a running server or Prometheus. It only sends GETs."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import ceil, inf
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import msgspec

from txi_backend.core import http
from txi_backend.core.concurrency import in_thread
from txi_backend.core.secrets import remember
from txi_backend.core.text import text_of
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.protocols.prometheus import PAGE_BYTES
from txi_backend.serving.router import replica_urls
from txi_backend.traffic import counters
from txi_backend.traffic.counters import Key, Page, increase, read_page
from txi_backend.traffic.description import Rate
from txi_backend.traffic.growth import Growth, Observed, add_rates, one_model, totals_of
from txi_backend.traffic.window import Span, Wanted, show_duration

WATCH_S, LOOK_BACK_S = 60.0, 86400.0
_SCRAPE_S, _LEAST_SCRAPES = 5.0, 10
_ANSWER_S, _QUERY_S = 10.0, 120.0
_MOST_RESTARTS = 2
_SLICE_S = 3 * 3600
_STALE_S = 300
_PAGE_START = re.compile(r"\s*(#|HTTP/|[\w:]+(\{.*\})?[ \t]+\d)")


def saved_page(path: Path) -> Page | None:
    """The /metrics page in a file, or None if it is another kind of file."""
    with suppress(OSError, InputError):  # The reader of logs names the cause.
        if path.is_file() and path.stat().st_size <= PAGE_BYTES:
            text = text_of(path.read_bytes(), path)
            if _PAGE_START.match(text) and ((page := read_page(text)).has_engine or "\n# TYPE " in text):
                return page
    return None


def from_page(page: Page, name: object, duration_s: float | None, model: str | None) -> Observed:
    """A page holds totals since the server started. `duration_s` says how long ago that was."""
    if page.has_repeats:
        raise InputError(f"{name} holds several /metrics pages; save one to a file, or import from Prometheus")
    growth = [Growth(key, 0, duration_s or 0, value) for key, value in page.values.items()]
    observed = one_model(
        growth, model, f"{name} counts no request of {counters.ENGINES}; save one of their pages after some traffic"
    )
    if duration_s:
        observed.whole = observed.window = Span(0, duration_s, observed.requests)
        observed.rate = Rate(observed.whole.rate, observed.whole.rate)
        observed.notes.append("One page shows the mean rate since the server started, and no peak.")
    else:
        observed.notes.append(
            "One page shows no rate, so there is no target to size for. Give --duration the time for which the server "
            "had been running, or import from its URL."
        )
    return observed


def from_url(url: str, duration_s: float | None, wanted: Wanted, model: str | None, reporter: Reporter) -> Observed:
    parts = urlsplit(url)
    root = parts._replace(path=parts.path.rstrip("/").removesuffix("/metrics").removesuffix("/v1"), query="").geturl()
    query = parts.query and f"?{parts.query}"
    status, body = _get(f"{root}/metrics{query}")
    page = read_page(body.decode(errors="replace") if status == 200 else "")
    if not page.has_engine and _is_prometheus(root, parts.query):
        return _Prometheus(root, parts.query, reporter).observe(duration_s or LOOK_BACK_S, wanted, model)
    if status in (401, 403):
        raise InputError(f"{root} refused to show its metrics (HTTP {status}); set TXI_API_KEY to its key")
    if not page.has_engine and (status != 200 or body.strip()):  # TGI and TEI start with an empty page.
        raise InputError(
            f"{root} is no Prometheus server, and its /metrics (HTTP {status}) has no series of {counters.ENGINES}. "
            "SGLang needs --enable-metrics; for another engine or a gateway, import a log of its requests"
        )
    if wanted.named:
        raise InputError("--window is for a log or Prometheus; --duration says how long to watch a running server")
    pages = {f"{root}/metrics{query}": page}
    if replicas := [f"{each}/metrics{query}" for each in replica_urls(root)]:  # The router shows only the first's.
        pages = {each: found for each in replicas if (found := _scrape(each))} or pages
    return _watch(f"{root}/metrics", pages, duration_s or WATCH_S, model, reporter)


def _get(url: str, timeout_s: float = _ANSWER_S, limit: int = PAGE_BYTES) -> tuple[int, bytes]:
    remember(key := os.environ.get("TXI_API_KEY", "").strip() or None)
    try:
        return http.get(url, http.request_headers(key), timeout_s, limit)
    except http.NoAnswer as error:
        raise InputError(f"{error}; check the address, and that the server runs") from None


def _watch(shown: str, pages: dict[str, Page], duration_s: float, model: str | None, reporter: Reporter) -> Observed:
    """Follow the counters of a server or of all its replicas. `pages` has the first reading at each URL."""
    where = f"the {len(pages)} replicas behind {shown}" if len(pages) > 1 else shown
    reporter.say(f"Watching {where} for {show_duration(duration_s)}; --duration sets another time")
    first, *others = pages.items()
    followers = [in_thread(partial(_follow, *other, duration_s, Reporter())) for other in others]
    followed = [_follow(*first, duration_s, reporter), *(follower.result() for follower in followers)]
    growth = [each for own, _ in followed for each in own]
    idle = f"{shown} finished no request in {show_duration(duration_s)}; watch it under traffic, or for longer"
    observed = one_model(growth, model, idle)
    add_rates(observed, growth, Wanted(named=False))
    observed.window = observed.whole
    observed.notes += dict.fromkeys(note for _, notes in followed for note in notes)
    return observed


def _follow(url: str, page: Page, duration_s: float, reporter: Reporter) -> tuple[list[Growth], list[str]]:
    """How the counters at one URL grew, and notes on what they missed."""
    shown = url.partition("?")[0]
    began_s, began = time.time(), time.monotonic()
    scrapes, last_s, restarts = max(ceil(duration_s / _SCRAPE_S), _LEAST_SCRAPES), began_s, 0
    growth: list[Growth] = []
    totals: Counter[Key] = Counter()
    starts = [page.process_start_s]
    for number in range(1, scrapes + 1):
        while (left_s := began + duration_s * number / scrapes - time.monotonic()) > 0:
            reporter.progress("Watching", time.monotonic() - began, duration_s)
            time.sleep(min(left_s, 0.25))
        if not (new := _scrape(url)):
            continue
        now_s = began_s + time.monotonic() - began
        fell = any(
            new.values.get(key, 0) < value for key, value in page.values.items() if key.name not in counters.BACKLOG
        )
        if restarted := fell or new.process_start_s != page.process_start_s:
            restarts += 1
            # A process that is new has started after all the others. Otherwise it is another replica.
            if restarts > _MOST_RESTARTS or any((new.process_start_s or inf) <= (start or 0) for start in starts):
                raise InputError(
                    f"the counters at {shown} go up and down, as they do when it leads to several replicas; "
                    "import from Prometheus, or give one replica's address"
                )
            starts.append(new.process_start_s)
        for key, value in new.values.items():
            amount = round(increase(key, page.values.get(key, 0), value, restarted=restarted))
            if key.name in counters.ARRIVALS:
                growth.append(Growth(key, last_s, now_s, amount))
            else:
                totals[key] += amount
        page, last_s = new, now_s
    growth += [Growth(key, began_s, last_s, amount) for key, amount in totals.items()]
    notes = ["The server restarted meanwhile, so some of its requests were not counted."] * bool(restarts)
    if last_s - began_s < 0.9 * duration_s:
        notes.append(f"The server answered only for the first {show_duration(last_s - began_s)}.")
    return growth, notes


def _scrape(url: str) -> Page | None:
    """None while the server is away, as it is during a restart."""
    with suppress(InputError):
        status, body = _get(url)
        return read_page(body.decode(errors="replace")) if status == 200 else None
    return None


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, float]]


class _Matrix(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    data: _Matrix


def _query_url(root: str, own_query: str, **parameters: object) -> str:
    return f"{root}/api/v1/query?{'&'.join(filter(None, [own_query, urlencode(parameters)]))}"


def _is_prometheus(root: str, own_query: str) -> bool:
    status, body = _get(_query_url(root, own_query, query="1"))
    return status == 200 and b'"resultType"' in body


@dataclass
class _Prometheus:
    """Reads raw samples, since `increase()` extrapolates, and is off for a server that started or stopped."""

    root: str
    own_query: str
    reporter: Reporter

    def observe(self, duration_s: float, wanted: Wanted, model: str | None) -> Observed:
        end_s = time.time() if wanted.date_s is None else wanted.date_s + wanted.length_s
        start_s = end_s - duration_s if wanted.date_s is None else wanted.date_s
        growth = list(self._growth(counters.ARRIVALS, start_s, end_s))
        when = f"in the last {show_duration(duration_s)}" if wanted.date_s is None else "in that --window"
        idle = f"{self.root} has no request of {counters.ENGINES} {when}; check that it scrapes the engine"
        observed = one_model(growth, model, f"{idle}, or look further back with --duration")
        add_rates(observed, growth, wanted)
        if not (window := observed.window) or window.requests <= 0:
            raise InputError(f"{self.root} has no request in that --window; name another")
        within = self._growth(counters.NAMES, window.start_s, window.start_s + window.duration_s, _STALE_S)
        observed.totals = totals_of(within, observed.served)
        return observed

    def _growth(self, names: tuple[str, ...], start_s: float, end_s: float, margin_s: float = 0) -> Iterator[Growth]:
        """The increases that overlap a span of time. A series's first sample only says where it stood."""
        last: dict[Key, tuple[float, float]] = {}
        first_s, total_s = start_s - margin_s, end_s - start_s + 2 * margin_s
        slices = ceil(total_s / _SLICE_S)
        for number in range(slices):
            self.reporter.progress("Asking Prometheus", number, slices)
            for key, samples in self._samples(names, total_s / slices, first_s + total_s * (number + 1) / slices):
                for time_s, value in samples:
                    since_s, before = last.get(key, (time_s, value))
                    if since_s < time_s and start_s < time_s and since_s < end_s:
                        yield Growth(key, since_s, time_s, increase(key, before, value))
                    last[key] = max((since_s, before), (time_s, value))

    def _samples(
        self, names: tuple[str, ...], length_s: float, end_s: float
    ) -> Iterator[tuple[Key, list[tuple[float, float]]]]:
        query = f'{{__name__=~"{counters.name_pattern(names)}"}}[{ceil(length_s * 1000)}ms]'
        status, body = _get(_query_url(self.root, self.own_query, query=query, time=end_s), _QUERY_S, http.REPLY_BYTES)
        try:
            answer = msgspec.json.decode(body, type=_Answer, strict=False)
        except msgspec.DecodeError:
            said = body[:300].decode(errors="replace")
            raise InputError(f"{self.root} refused a query (HTTP {status}: {said}); try a shorter --duration") from None
        merged: defaultdict[Key, list[tuple[float, float]]] = defaultdict(list)
        for series in answer.data.result:
            merged[counters.key_of(series.metric["__name__"], series.metric)] += series.values
        return ((key, sorted(sample for sample in samples if sample[1] < inf)) for key, samples in merged.items())
