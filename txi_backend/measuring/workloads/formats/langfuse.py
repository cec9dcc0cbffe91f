"""Langfuse's observations, as its API, its user interface and its export to blob storage write them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, is_true, read_count, read_json, read_label, read_object
from txi_backend.measuring.workloads.formats.anthropic import objects
from txi_backend.measuring.workloads.formats.calls import (
    FROM_CACHE,
    NO_CALL,
    Call,
    by_plain_name,
    first,
    log_format,
    request_of,
)
from txi_backend.measuring.workloads.formats.repeats import Origin
from txi_backend.measuring.workloads.row import FAILED

_SIGNS = (
    *("usagedetails", "providedmodelname", "traceid starttime type", "starttime type usage", "starttime type input"),
    "observations timestamp sessionid userid input output",
)
_CACHED = ("input_cached_tokens", "cache_read_input_tokens", "input_cache_read", "cached_tokens")


def _calls(values: dict[str, Any]) -> Iterator[Call]:
    """The call of an observation, or those of a trace that holds its observations."""
    row = by_plain_name(values)
    if str(row.get("starttime"))[0] == '"' or (type(text := row.get("input")) is str and text[:3] in ('"[{', '"{\\')):
        row = by_plain_name({name: _unquoted(value) for name, value in values.items()})
    if "observations" not in row:
        yield _call(row)
    elif row["observations"] not in ([], "[]") and not objects(row["observations"]):
        raise ValueError("this is a trace of Langfuse without its calls to the model; export the observations")
    for inner in objects(row.get("observations")):
        yield _call({"sessionid": row.get("sessionid"), "userid": row.get("userid")} | by_plain_name(inner))


def _unquoted(value: Any) -> Any:
    """The user interface writes a time into its CSV cell as JSON, with the quotes. Some versions do so with text."""
    if type(value) is str and value[:1] == '"':
        with suppress(ValueError):
            return json.loads(value)
    return value


def _call(row: dict[str, Any]) -> Call:
    if (kind := str(row.get("type") or "GENERATION").strip().upper()) not in ("GENERATION", "EMBEDDING"):
        return Call(left_out=NO_CALL)
    if str(row.get("level")).strip().upper() == "ERROR":
        return Call(left_out=FAILED)
    if is_true(read_object(row.get("metadata")).get("cache_hit")):  # LiteLLM's callback writes this.
        return Call(left_out=FROM_CACHE)
    usage = read_object(row.get("usagedetails"))
    given, generated = _totals(usage)
    if not given:
        older = read_object(row.get("usage"))
        given = first(row, "inputusage", "prompttokens", "inputtokens") or first(older, "input", "promptTokens")
        generated = first(row, "outputusage", "completiontokens", "outputtokens")
        generated = generated or first(older, "output", "completionTokens")
    model, name = first(row, "providedmodelname", "model"), str(row.get("name"))
    # Older clients log an embedding as a generation, with no count of output.
    if generated is None:
        reply = read_json(row.get("output"))
        adds_nothing = given and usage.get("total") in (given, str(given))
        has_reply = isinstance(reply, str) or "content" in str(reply)
        if "embed" in f"{kind} {name} {model}".lower() or (adds_nothing and not has_reply):
            generated = 0
    request = read_object(row.get("modelparameters")) | request_of(row.get("input"))
    if request and (tools := [each for each in objects(request.get("messages")) if _is_tool(each)]):
        request["messages"] = [each for each in request["messages"] if each not in tools]
        request["tools"] = [each["content"] for each in tools]
    trace, id = read_label(row.get("traceid")), read_label(row.get("id"))
    return Call(
        time=row.get("starttime"),
        end_time=row.get("endtime"),
        input_tokens=given,
        output_tokens=generated,
        cached_tokens=first(usage, *_CACHED),
        session=row.get("sessionid"),
        user=row.get("userid"),
        model=model,
        request=request,
        reply=row.get("output") if kind == "GENERATION" else None,
        offers_tools=bool(read_object(row.get("tooldefinitions"))),
        id=id,
        origin=Origin(trace, name, id, read_label(row.get("parentobservationid"))) if trace else None,
    )


def _totals(usage: dict[str, Any]) -> tuple[Any, Any]:
    """The input and output tokens.

    Each token should count under one name only, so cached ones are not part of "input". Where a client has included
    them all the same, its total shows that.
    """
    if len(usage) > 3 and "total" in usage and "input" in usage:
        whole = _count("input", usage["input"]), _count("output", usage.get("output"))
        if sum(whole) == _count("total", usage["total"]) and whole[0] >= _count("cached", first(usage, *_CACHED)):
            return whole
    given = generated = None
    for name, count in usage.items():
        if "input" in name or name == "prompt_tokens":
            given = (given or 0) + _count(name, count)
        elif "output" in name or name in ("completion_tokens", "reasoning_tokens"):
            generated = (generated or 0) + _count(name, count)
    return given, generated


def _count(name: str, count: Any) -> int:
    return count if type(count) is int and count >= 0 else 0 if is_missing(count) else read_count(name, count)


def _is_tool(message: dict[str, Any]) -> bool:
    """Langfuse's handler for LangChain logs the tools as messages."""
    return (
        message.get("role") == "tool" and isinstance(message.get("content"), dict) and "function" in message["content"]
    )


FORMAT = log_format("Langfuse's observations", _SIGNS, _calls)
