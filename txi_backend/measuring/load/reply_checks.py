"""Checks replies against their JSON schemas and tools. They wait in a temporary file until the clock has stopped."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import IO, Any

import msgspec

from txi_backend.errors import TxiError
from txi_backend.measuring.store.records import Record
from txi_backend.protocols.expectations import Expectation
from txi_backend.protocols.failures import UNREADABLE
from txi_backend.protocols.replies import Reply
from txi_backend.protocols.tool_calls import read_call

_AFTER_STOP_S = 5.0
_LONGEST_DETAIL = 200
_DESCRIBING = ("properties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf", "enum", "if")
_ANNOTATIONS = {"title", "description", "default", "examples", "definitions", "deprecated", "nullable", "strict"}

Verdict = tuple[str | None, str | None]
"""A `Record`'s `reply_check`, and what was wrong."""


class _Held(msgspec.Struct, array_like=True):
    record: Record
    expectation: int
    answer: str
    calls: list[Any] | None


class _UnusableSchemaError(Exception):
    pass


class HeldRecords:
    """The records of the replies that are still to be checked."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._expectations: dict[bytes, int] = {}

    def add(self, record: Record, expects: bytes, reply: Reply) -> None:
        number = self._expectations.setdefault(expects, len(self._expectations))
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=2**16)  # noqa: SIM115
            self._file.write(msgspec.json.encode(_Held(record, number, reply.answer, reply.tool_calls)) + b"\n")
        except OSError as error:
            raise TxiError(f"cannot keep replies in a temporary file: {error.strerror}; set TMPDIR") from None

    def checked(self, stopped: Callable[[], bool]) -> Iterator[Record]:
        """Each record with its verdict. Once the run is stopped, checking goes on for only a few seconds."""
        if not self._file:
            return
        expectations, decode, deadline = list(self._expectations), msgspec.json.Decoder(_Held).decode, float("inf")
        with self._file as file:
            self._file = None
            file.seek(0)
            for held in map(decode, file):
                record = held.record
                if stopped():
                    deadline = min(deadline, time.monotonic() + _AFTER_STOP_S)
                verdict: Verdict = "unchecked", "the run was stopped before its check"
                if time.monotonic() < deadline:
                    verdict = check_reply(expectations[held.expectation], held.answer, held.calls)
                if verdict[0] == "not_json" and record.finish_reason == "length":
                    verdict = "cut_off", "it reached its output length before its JSON ended"
                elif verdict[0] == "no_call" and record.finish_reason == "length":
                    verdict = "no_call", "it reached its output length with text, and no call"
                record.reply_check, record.message = verdict[0], verdict[1] and verdict[1][:_LONGEST_DETAIL]
                record.tool_calls = len(held.calls or ())
                yield record


def check_reply(expects: bytes, answer: str, calls: list[Any] | None) -> Verdict:
    """Judge one reply. What was wrong quotes the schema but never the reply, which is saved only on request."""
    expectation = _expectation(expects)
    try:
        if calls:
            verdicts = (_check_call(expectation, call) for call in calls)
            return next((verdict for verdict in verdicts if verdict[0] != "valid"), ("valid", None))
        if expectation.must_call:
            return "no_call", "it is text, and calls no tool"
        if expectation.schema is None:
            return None, None
        try:
            value = msgspec.json.decode(answer)
        except UNREADABLE as error:
            return "not_json", str(error)
        return _check_value(expectation.schema, value)
    except _UnusableSchemaError as error:
        return "unchecked", str(error)


@lru_cache(maxsize=256)
def _expectation(expects: bytes) -> Expectation:
    return msgspec.json.decode(expects, type=Expectation)


def _check_call(expectation: Expectation, call: object) -> Verdict:
    name, arguments = read_call(call)
    if not isinstance(name, str) or name not in expectation.tools:
        return "wrong_tool", f"it may call only {', '.join(expectation.tools) or 'no tool'}"
    if arguments is None:
        return "not_json", f"the arguments of {name} are not a JSON object"
    return _check_value(expectation.tools[name], arguments)


def _check_value(schema: Any, value: Any) -> Verdict:
    from referencing.exceptions import Unresolvable

    validator = _validator(msgspec.json.encode(schema))
    if isinstance(validator, str):
        raise _UnusableSchemaError(validator)
    try:
        error = next(validator.iter_errors(value), None)
    except Unresolvable as missing:
        raise _UnusableSchemaError(f"its schema refers to {missing.ref}, and txi fetches no schema") from None
    except BaseException as failure:  # A schema that refers to itself can make the library's Rust part panic.
        if not isinstance(failure, Exception) and type(failure).__name__ != "PanicException":
            raise
        raise _UnusableSchemaError(f"its schema cannot be applied ({type(failure).__name__})") from None
    if error is None:
        return "valid", None
    return "wrong_schema", f"it breaks the schema's {'.'.join(map(str, error.absolute_schema_path)) or 'false'}"


@lru_cache(maxsize=4096)
def _validator(encoded: bytes) -> Any:
    """The validator of a schema, or else why it has none. If it names no draft, the newest that fits is used."""
    import jsonschema
    from referencing import Registry

    schema, problems = msgspec.json.decode(encoded), []
    drafts: list[Any] = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator]
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        with suppress(ValueError):
            drafts = [jsonschema.validators.validator_for(schema, drafts[0])]
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            problems.append(f"its schema is not valid JSON Schema at {error.json_path}: {error.message}")
        else:
            if name := _foreign_key(schema, draft):
                return f"its schema is not JSON Schema, which has no keyword {name!r}, so it would accept anything"
            return _with_linear_patterns(draft)(schema, registry=Registry())  # With a registry, it fetches nothing.
    return problems[0]


def _foreign_key(schema: Any, draft: Any) -> str | None:
    """A key that shows an object to be described in some other way, such as by a map from its fields to their types."""
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return None
    if any(schema.get(keyword) for keyword in _DESCRIBING):
        return None
    unknown = (key for key in schema.keys() - draft.VALIDATORS.keys() - _ANNOTATIONS if not key.startswith(("$", "x-")))
    return min(unknown, default=None)


@cache
def _with_linear_patterns(draft: Any) -> Any:
    from jsonschema import ValidationError, validators

    def pattern(validator: Any, regex: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not _matcher(regex)(value):
            yield ValidationError("no match")

    return validators.extend(draft, {"pattern": pattern})  # type: ignore[no-untyped-call]


@lru_cache(maxsize=256)
def _matcher(regex: str) -> Callable[[str], object]:
    """Pydantic's engine takes linear time and knows Unicode classes. Only Python's own can look around."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=regex)).isinstance_python
    except SchemaError:
        return re.compile(regex).search
