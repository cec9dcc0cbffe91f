"""How long a server that turned a request away wants to be left alone, and how long txi waits for it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

LONGEST_WAIT_S = 120.0
"""A limit that lasts longer is reported, and not waited out."""
HEADERS = (
    "retry-after-ms",
    "retry-after",
    "ratelimit-reset",
    "x-ratelimit-reset",
    "x-ratelimit-reset-requests",
    "x-ratelimit-reset-tokens",
)
"""The headers that may say when a limit ends, the most exact first."""

_BUSY_WAITS_S = (0.05, 0.2, 0.8)
_UNSTATED_WAITS_S = (0.25, 0.5, 1.0, 2.0)
_STATED_TRIES = 3
_UNIT_S = {"ms": 0.001, "mil": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hou": 3600}
_PART = r"(\d{1,12}(?:\.\d+)?) ?(ms|milliseconds?|sec(?:ond)?s?|s|min(?:ute)?s?|m|hours?|h)(?![a-z])"
_IN_MESSAGE = re.compile(rf"(?:try again|retry|resets?|replenished) (?:in|after) ((?:{_PART})+)", re.IGNORECASE).search
_EARLIEST_UNIX_TIME = 1e9


def stated_wait_s(headers: Mapping[str, str], message: str) -> float | None:
    """The seconds until a limit ends, if the reply's headers (with names in lower case) or its message say so."""
    for name in HEADERS:
        if name in headers and (seconds := _seconds(headers[name].strip()[:100])) is not None:
            return max(seconds / 1000 if name.endswith("-ms") else seconds, 0.0)
    return _seconds(found[1]) if (found := _IN_MESSAGE(message[:2000])) else None


def _seconds(text: str) -> float | None:
    """Reads a number of seconds, a Unix time, a duration such as `1m30s`, or an HTTP date."""
    if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", text):
        number = float(text)
        if number < _EARLIEST_UNIX_TIME:
            return number
        return (number if number < 100 * _EARLIEST_UNIX_TIME else number / 1000) - time.time()
    if re.fullmatch(f"({_PART})+", text.lower()):
        return sum(float(number) * _UNIT_S[unit[:3]] for number, unit in re.findall(_PART, text.lower()))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return mktime_tz(date) - time.time()
    return None


def next_wait_s(limit_s: float | None, tries: int) -> float | None:
    """How long to wait before a refused request is sent again, or None to give up.

    `limit_s` is the refusal's `ReplyError.limit_s`, and `tries` counts the waits that have brought nothing so far.
    """
    if limit_s:
        return limit_s if tries < _STATED_TRIES and limit_s <= LONGEST_WAIT_S else None
    waits_s = _BUSY_WAITS_S if limit_s is None else _UNSTATED_WAITS_S
    return waits_s[tries] if tries < len(waits_s) else None
