"""What every config section shares: strict keys, readable errors, and values as people write them."""

import difflib
import re
from collections.abc import Iterator
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from txi_backend.core.secrets import mask, remember_within
from txi_backend.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|min|s|m|h|d)\s*"


def parse_duration(value: object) -> float:
    """Seconds from `90`, `500ms`, `30s` or `1h30m`."""
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d{1,2})?", text):
        return float(text)
    raise InputError(f"{value!r} is not a duration; write it like 500ms, 30s, 10m or 2h")


def parse_share(value: object) -> float:
    """A fraction from `0.05` or `5%`."""
    text = str(value).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"{value!r} is not a share; write it like 5% or 0.05")
    return share


def parse_given_share(value: object, setting: str = "the share") -> float:
    """A share that a user typed. A bare 1 could mean 1% or 100%, and is refused. txi saves 100% as the float 1.0."""
    share = parse_share(value)
    if share == 1 and not isinstance(value, float) and "%" not in str(value):
        raise InputError(f"{setting} is {value}, which could mean 1% or 100%; write it with a percent sign")
    return share


def as_list(value: object) -> object:
    """Let `8`, `"1,8"` and `[1, 8]` all stand for a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, Real) else value


def _no_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Share = Annotated[float, BeforeValidator(parse_share)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_no_switch)]


class Section(BaseModel):
    """A frozen group of settings. Building one from bad values raises `InputError`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )
    near_names: ClassVar[dict[str, str]] = {}
    """The key to suggest for each likely mistake that is not just a misspelling."""
    other_names: ClassVar[tuple[str, ...]] = ()
    """More keys to suggest, which a caller removes before the settings get here."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError("; ".join(dict.fromkeys(map(_explain, error.errors())))) from None

    # Tells pydantic to validate nested sections itself, so that an error carries its whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, settings: Any) -> Any:
        remember_within(settings)  # First of all, since the errors about these settings must mask them too.
        names = [*cls.model_fields, *cls.other_names]
        for key in settings if isinstance(settings, dict) else ():
            if key not in cls.model_fields:
                near = [cls.near_names[key]] if key in cls.near_names else []
                near += difflib.get_close_matches(str(key).replace("-", "_").lower(), names, 1)
                advice = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(names)}"
                raise ValueError(f"unknown key {key!r}; {advice}")
        return settings

    @field_validator("*", mode="before")
    @classmethod
    def _read_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """Let a choice such as the engine be typed in any case."""
        if isinstance(value, str) and info.field_name:
            kind = cls.model_fields[info.field_name].annotation
            choices = [
                name for each in (kind, *get_args(kind)) if get_origin(each) is Literal for name in get_args(each)
            ]
            return value.strip().lower() if value.strip().lower() in choices else value
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_unusable_text(cls, value: Any) -> Any:
        for text in _texts(value):
            if "\0" in text:
                raise ValueError("it holds a NUL character, which no path, argument or variable can hold; remove it")
            if not is_utf8(text):
                raise ValueError("it is not valid UTF-8, which reports are written in; rename or retype it")
        return value


def is_utf8(text: str) -> bool:
    """Whether the text can be written as UTF-8. Python keeps the invalid bytes of a path as surrogates."""
    return not re.search("[\ud800-\udfff]", text)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for entry in value.items() if isinstance(value, dict) else value:
            yield from _texts(entry)
    elif isinstance(value, str | Path):
        yield str(value)


def _explain(error: ErrorDetails) -> str:
    # Union members and validators show up in the location under names that mean nothing to a user.
    where = ".".join(p for p in error["loc"] if isinstance(p, str) and re.fullmatch("[a-z_]+", p) and p not in _TYPES)
    if error["type"] == "value_error":
        message = error["msg"].removeprefix("Value error, ")
    elif error["type"] == "missing":
        message = "this setting is required"
    else:
        message = error["msg"].replace("Input should be", "expected")
        if isinstance(error["input"], str | int | float) and not _MAY_HOLD_SECRETS.search(where):
            message += f", got {mask(repr(error['input']))}"
    return f"{where}: {message}" if where else message


_MAY_HOLD_SECRETS = re.compile("api_key|headers|environment|engine_args|model_kwargs|extra_body")
_TYPES = {"int", "str", "float", "bool", "launched", "running"}
