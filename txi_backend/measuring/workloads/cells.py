"""Reads the values in a row: counts, times and request fields. A value that could mean two things is refused."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from math import isfinite
from typing import Any

from txi_backend.core.types import Target
from txi_backend.protocols.fields import unsent_of_row

_EPOCH = datetime(1970, 1, 1)
_UNIX_TIMES = 1e9, 4e9
_EPOCH = datetime(1970, 1, 1)
NESTING = 32
_TIME_ADVICE = "write a number, or a time like 2024-05-31 23:59:59.123"
_MISSING = {"", "null", "none", "nan", "n/a", "na", "#n/a", "-", "\\n"}
"""PostgreSQL and ClickHouse write the last as \\N."""
_SPELLINGS_OF_MISSING = {spelled for text in _MISSING for spelled in (text, text.upper(), text.title(), "NaN")}
_TRUE = {"true", "t", "1", "1.0", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda", "истина"}
"""A spreadsheet saves it in its user's language."""
_FAILURE = re.compile(r"fail(ure|ed)|error|status_?code[._]error|[45]\d\d(\.0)?", re.IGNORECASE)
_BESIDE_OFFSET = re.compile(r"(?:GMT|UTC| )([-+]\d[\d:]*)(?: \(.*\)| [A-Z]{3,5})?$")
"""dateutil takes JavaScript's GMT+0200 for two hours west of Greenwich, and Go's +0200 CEST for no offset."""


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's name without its case, spaces and underscores."""
    return re.sub(r"[\s_\-\ufeff]", "", name).lower()


def is_missing(value: object) -> bool:
    if type(value) is str:
        return len(value) < 9 and value.strip().lower() in _MISSING
    return value is None or value != value


def without_missing(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    """The values that are not missing, by name. A log has millions, so this does what `is_missing` does in place."""
    return {
        name: value
        for name, value in zip(names, values, strict=True)
        if (value not in _SPELLINGS_OF_MISSING if type(value) is str else value is not None)
    }


def read_label(value: object) -> str | None:
    """The name of a session, a user or a model. pandas writes the id 7 as 7.0 where others are missing."""
    if value is None or (type(value) is str and len(value) > 8):
        return value
    return None if is_missing(value) else str(int(value) if type(value) is float and value.is_integer() else value)


def is_true(value: object) -> bool:
    return value is True or (value is not None and str(value).strip().lower() in _TRUE)


def is_failure(status: object) -> bool:
    """Whether a status, as a word or as a code of HTTP, is that of a call that failed."""
    return status is not None and bool(_FAILURE.fullmatch(str(status).strip()))


def read_json(value: Any) -> Any:
    """The list or object that a text holds, as JSON or as pandas writes it into a cell; or else the value itself."""
    if type(value) is str and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parsed if isinstance(parsed := parse(value.strip()), list | dict) else value
    return value


def read_object(value: Any) -> dict[str, Any]:
    """The object that a value is or holds as text, or an empty one."""
    if not value or value == "{}":
        return {}
    return found if isinstance(found := read_json(value), dict) else {}


def read_integers(name: str, value: Any) -> list[int]:
    if not isinstance(items := read_json(value), list):
        raise ValueError(f"{name} is {shown(value)}, not a list of whole numbers")
    return [item if type(item) is int and item >= 0 else read_count(f"an item of {name}", item) for item in items]


def check_depth(value: object, room: int = NESTING) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise ValueError(f"the row is nested deeper than the limit of {NESTING} levels")
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not str:
                check_depth(item, room - 1)


def read_count(name: str, value: object) -> int:
    """A whole number, also as `8.0`, `"8"` or `1,024`."""
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 16:
        return int(value)
    number = value if type(value) is int else _number(name, value, whole=True)
    if number is None or number < 0 or number != int(number):
        raise ValueError(f"{name} is {shown(value)}, not a whole number of 0 or more")
    return int(number)


def read_seconds(name: str, value: object, unit_s: float) -> float:
    """Seconds, from a number of `unit_s`."""
    if (type(value) is int or type(value) is float) and abs(value) < 2**63:
        return value * unit_s
    if (number := _number(name, value, whole=False)) is None:
        raise ValueError(f"{name} is {shown(value)}; {_TIME_ADVICE}")
    return number * unit_s


def is_date(value: object) -> bool:
    return ":" in value if type(value) is str else isinstance(value, datetime)


def read_time(name: str, value: Any, unit_s: float = 1) -> float:
    """Seconds, from a date and time, which is UTC unless it names a zone, or from a number of `unit_s`.

    A number that is a recent date in Unix time has the unit that makes it one.
    """
    if ":" in value if type(value) is str else isinstance(value, datetime):
        try:  # Traces have millions of times, and this is far faster than dateutil.
            moment = datetime.fromisoformat(value) if type(value) is str else value
        except ValueError:
            moment = _written_time(name, value)
        return float(moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds())
    number = read_seconds(name, value, 1)
    for unit in (1, 1e-3, 1e-6, 1e-9) if number >= _UNIX_TIMES[0] else ():
        if _UNIX_TIMES[0] <= number * unit < _UNIX_TIMES[1]:
            return number * unit
    return number * unit_s


def _written_time(name: str, text: str) -> datetime:
    """A date and time in any spelling that has only one reading."""
    from dateutil.parser import parse

    day_may_lead = not re.match(r"\s*\d{4}", text)
    plain = _BESIDE_OFFSET.sub(r" \1", text)
    try:  # The readings differ if the day and the month can be swapped, or if a part of the date is missing.
        one = parse(plain, default=datetime(2000, 1, 1), tzinfos=_offset)
        other = parse(plain, default=datetime(2004, 3, 3), tzinfos=_offset, dayfirst=day_may_lead)
    except (ValueError, OverflowError):
        raise ValueError(f"{name} is {shown(text)}; {_TIME_ADVICE}") from None
    if one != other:
        raise ValueError(f"{name} is {shown(text)}, which can be read two ways; {_TIME_ADVICE}")
    return one


def _offset(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:  # A name such as IST stands for several zones.
        raise ValueError(zone)
    return offset


def shown(value: object, most: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def _number(name: str, value: object, whole: bool) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with suppress(ValueError, OverflowError):
        number = float(value)
        if not (whole and isinstance(value, str) and value[-4:-3] == "."):  # As a count, 1.024 may be 1024.
            return number if isfinite(number) else None
    from babel.numbers import parse_decimal

    readings = set[float]()
    for locale in ("en", "de"):  # One writes 1,024.5, and the other 1.024,5.
        with suppress(ValueError, ArithmeticError):
            readings.add(float(parse_decimal(re.sub(r"[\s'\u2019]", "", str(value)), locale, strict=True)))
    readings = {number for number in readings if isfinite(number) and (number.is_integer() or not whole)}
    if len(readings) > 1:
        raise ValueError(f"{name} is {shown(value)}, which can be read two ways; write it without separators")
    return next(iter(readings), None)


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
_FIELD_NAMES = {plain_name(name): name for name in _KINDS}


def read_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A row's request fields. A value of the wrong type is taken for an unrelated column, and is left out."""
    fields = {}
    for key, name in _field_keys(tuple(entry)):
        if (value := entry[key]) in ("", []):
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


@lru_cache(maxsize=256)
def _field_keys(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(key, name) for key in keys if (name := _FIELD_NAMES.get(plain_name(key)))]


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
        return read_json(text)
