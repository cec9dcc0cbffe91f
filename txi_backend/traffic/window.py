"""Reads `--window`, and finds that part of the traffic."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from typing import NamedTuple

from txi_backend.config.base import parse_duration
from txi_backend.errors import InputError

DEFAULT_S = 300.0
USUAL_REQUESTS = 30_000
"""The default window is shortened to this many requests."""
MOST_REQUESTS = 200_000
_FORMS = "15m for the busiest 15 minutes, 2026-05-04T14:00..2026-05-04T15:00, 2026-05-04T14:00+1h, 2h..3h or all"


@dataclass(frozen=True)
class Wanted:
    """A window as the user named it. Without a start, it is the busiest one of its length."""

    length_s: float = DEFAULT_S
    date_s: float | None = None
    """Its start in Unix time."""
    offset_s: float | None = None
    """Its start, from that of the traffic."""
    named: bool = True

    def start_s(self, first_s: float) -> float | None:
        return self.date_s if self.offset_s is None else first_s + self.offset_s


class Span(NamedTuple):
    start_s: float
    duration_s: float
    requests: int

    @property
    def rate(self) -> float:
        return self.requests / self.duration_s


def parse_window(given: object) -> Wanted:
    if given is None:
        return Wanted(named=False)
    text = str(given).strip()
    if text.lower() == "all":
        return Wanted(inf)
    start, dots, end = text.partition("..")
    before, plus, after = text.rpartition("+")
    length_s: float | None
    if not dots and (length_s := _duration(given)) is not None:
        start = ""
    elif dots:
        ends = [_date(start), _date(end)] if _date(start) is not None else [_duration(start), _duration(end)]
        length_s = None if ends[0] is None or ends[1] is None else ends[1] - ends[0]
    elif plus and after[-1:].isalpha():  # A time zone has a plus sign too, but no unit.
        start, length_s = before, _duration(after)
    else:
        length_s = DEFAULT_S
    date_s = _date(start)
    offset_s = None if date_s is not None else _duration(start)
    if not text or length_s is None or length_s <= 0 or (start and date_s is None and offset_s is None):
        raise InputError(f"--window {text!r} is not a span of time; write {_FORMS}")
    return Wanted(length_s, date_s, offset_s)


def _duration(text: object) -> float | None:
    with suppress(InputError):
        return parse_duration(text)
    return None


def _date(text: str) -> float | None:
    """A date without a time zone is in UTC, as it is in a log."""
    with suppress(ValueError, OverflowError):
        date = datetime.fromisoformat(text.strip().removesuffix("UTC").strip())
        return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
    return None


def busiest(times_s: Iterable[float], length_s: float, most: int, resolution_s: float) -> Span:
    """The span of this length with the most arrivals, which must be in order. A span ends early at `most` of them."""
    recent: deque[float] = deque(maxlen=most)
    best, shortest_s = Span(0, length_s, 0), inf
    for time_s in times_s:
        recent.append(time_s)
        while time_s - recent[0] >= length_s:
            recent.popleft()
        if len(recent) == most and time_s - recent[0] < shortest_s:
            shortest_s = time_s - recent[0]
            best = Span(recent[0], max(shortest_s, resolution_s, 0.001), most)
        elif len(recent) > best.requests:
            best = Span(recent[0], length_s, len(recent))
    return best


def is_date(time_s: float) -> bool:
    """Whether a time is in Unix time. A trace's times count from its start."""
    return 1e9 <= time_s < 1e10


def show_time(time_s: float) -> str:
    if is_date(time_s):
        return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return show_duration(time_s)


def show_duration(seconds: float) -> str:
    units = ("days", 86400), ("h", 3600), ("min", 60)
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))
    return f"{float(f'{seconds / size:.3g}'):,g} {name}"
