"""Reads the values in a row: counts, times and request fields. A value that could mean two things is refused."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from math import isfinite
from typing import Any

from txi_backend.core.types import Target
from txi_backend.protocols.fields import unsent_of_row

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’_ \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,](\d+))?")  # noqa: RUF001
_TIME_ADVICE = "write a number, or a time like 2024-05-31 23:59:59.123"
_MISSING = {"", "null", "none", "nan", "n/a", "na", "#n/a", "-"}


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """A column's name without its case, spaces and underscores."""
    return re.sub(r"[\s_\-\ufeff]", "", name).lower()


def is_missing(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and value.strip().lower() in _MISSING)


def read_count(name: str, value: object) -> int:
    """A whole number, also as `8.0`, `"8"` or `1,024`."""
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 16:
        return int(value)
    number = value if type(value) is int else _number(name, value, whole=True)
    if number is None or number < 0 or number != int(number):
        raise ValueError(f"{name} is {shown(value)}, not a whole number of 0 or more")
    return int(number)


def read_seconds(name: str, value: object, unit_s: float) -> float:
    """Seconds, from a number of `unit_s` or from a date and time, which is UTC unless it names a zone."""
    if type(value) is int and abs(value) < 2**53:
        return value * unit_s
    if isinstance(value, datetime):
        value = value.isoformat()
    if isinstance(value, str) and ":" in value:
        try:
            moment = datetime.fromisoformat(value)  # Traces have millions of times, and this is far faster.
        except ValueError:
            moment = _written_time(name, value)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if (number := _number(name, value, whole=False)) is not None:
        return number * unit_s
    raise ValueError(f"{name} is {shown(value)}; {_TIME_ADVICE}")


def _written_time(name: str, text: str) -> datetime:
    """A date and time in any spelling that has only one reading."""
    from dateutil.parser import parse

    day_may_lead = not re.match(r"\s*\d{4}", text)
    try:  # The readings differ if the day and the month can be swapped, or if a part of the date is missing.
        one = parse(text, default=datetime(2000, 1, 1), tzinfos=_offset)
        other = parse(text, default=datetime(2004, 3, 3), tzinfos=_offset, dayfirst=day_may_lead)
    except (ValueError, OverflowError):
        raise ValueError(f"{name} is {shown(text)}; {_TIME_ADVICE}") from None
    if one != other:
        raise ValueError(f"{name} is {shown(text)}, which can be read two ways; {_TIME_ADVICE}")
    return one


def _offset(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:  # A name such as IST stands for several zones.
        raise ValueError(zone)
    return offset


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _number(name: str, value: object, whole: bool) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    text = str(value).strip()
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(text)):
        mark, fraction = grouped[1], grouped[2]
        if mark in ".," and text.count(mark) == 1 and not fraction:  # three decimals, or thousands?
            if text.endswith(".000") if whole else mark == ",":
                raise ValueError(f"{name} is {shown(value)}, which can be read two ways; write it without separators")
            if not whole:
                return float(text)
        text = text.replace(mark, "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if isfinite(number) else None


_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("tools", "functions", "guided_choice", "stop_token_ids"), (list,)),
    **dict.fromkeys(("tool_choice", "function_call", "grammar", "json_schema", "guided_json"), (str, dict)),
    **dict.fromkeys(("response_format", "structured_outputs", "logit_bias", "chat_template_kwargs"), (dict,)),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), (int, float)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), (int, float)),
    **dict.fromkeys(("top_k", "seed", "top_logprobs", "dimensions"), (int,)),
    **dict.fromkeys(("model", "guided_regex", "guided_grammar", "reasoning_effort"), (str,)),
    "stop": (str, list),
    "logprobs": (bool, int),
    "parallel_tool_calls": (bool,),
}
FIELD_NAMES = frozenset(_KINDS)


def read_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A row's request fields. A value of the wrong type is taken for an unrelated column, and is left out."""
    fields = {}
    for key, value in entry.items():
        if (name := key.strip().lower()) not in _KINDS or value in ("", []):
            continue
        if isinstance(value, str) and _fits(parsed := _parsed(value, _KINDS[name]), _KINDS[name]):
            value = parsed
        if type(value) is float and not isfinite(value):
            if is_missing(value):
                continue
            raise ValueError(f"{key} is {shown(value)}, which JSON cannot carry; write a number, or leave it out")
        if type(value) is float and _KINDS[name] == (int,) and value.is_integer():  # pandas writes 40 as 40.0.
            value = int(value)
        if type(value) in _KINDS[name]:
            fields[name] = value
    tools = fields.pop("tools", ())
    if tools and all(isinstance(tool, dict) for tool in tools):  # Training files often hold the bare functions.
        fields["tools"] = [tool if "name" not in tool else {"type": "function", "function": tool} for tool in tools]
    return fields


def sendable(fields: Mapping[str, Any], target: Target, api: str) -> dict[str, Any]:
    """The fields that go to this server. A run measures one model, so a row cannot name another."""
    lost = unsent_of_row(target, api, fields)
    return {
        name: value
        for name, value in fields.items()
        if name not in lost and name != "model" and target.job == ("embed" if name == "dimensions" else "generate")
    }


def _fits(value: object, kinds: tuple[type, ...]) -> bool:
    return type(value) in kinds or (type(value) is float and kinds == (int,))


def _parsed(text: str, kinds: tuple[type, ...]) -> Any:
    """The number or JSON value that a text holds, as it does in tables and many training files; or else the text."""
    try:
        return json.loads(text.replace(",", ".") if float in kinds else text)
    except (ValueError, RecursionError):
        return text
