"""Formats values for people to read: safe text, numbers, sizes and settings."""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from txi_backend.core.secrets import mask

DASH = "-"

# Control characters start escape sequences, the bidirectional ones reorder text, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text without secrets, and with control characters other than newline and tab spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], mask(text).replace("\r\n", "\n"))


def number(value: float | None) -> str:
    """Format a number with three significant digits, keeping every digit before the point."""
    if value is None:
        return DASH
    if isinstance(value, int) or abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{Decimal(f'{value:#.3g}'):f}"


def amount(value: float) -> str:
    """Format a mean of counts, without decimals if it is whole: `16` or `15.2`."""
    return number(int(value) if value == int(value) else value)


def show_bytes(count: float | None) -> str:
    if count is None:
        return DASH
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: float, noun: str) -> str:
    """A count with its noun: `1 user`, `2,000 users` or `0.5 requests`."""
    return f"{format(count, ',' if isinstance(count, int) else 'g')} {noun}{'s' * (count != 1)}"


def setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every leaf of nested dicts with its dotted name."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def value_at(tree: object, dotted: str) -> Any:
    """The value at a dotted name in nested dicts, or None."""
    for key in dotted.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
