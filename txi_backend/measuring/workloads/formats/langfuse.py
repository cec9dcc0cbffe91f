"""Langfuse's observations, as its API, its user interface and its export to blob storage write them."""

from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, is_true, read_count, read_object
from txi_backend.measuring.workloads.formats.anthropic import objects
from txi_backend.measuring.workloads.formats.calls import (
    FAILED,
    FROM_CACHE,
    NO_CALL,
    Call,
    by_plain_name,
    first,
    log_format,
    request_of,
)

_SIGNS = ("usagedetails", "providedmodelname", "traceid starttime type", "starttime type usage", "starttime type input")
_CACHED = ("input_cached_tokens", "cache_read_input_tokens", "input_cache_read", "cached_tokens")


def _calls(values: dict[str, Any]) -> list[Call]:
    row = by_plain_name(values)
    if (kind := str(row.get("type") or "GENERATION").strip().upper()) not in ("GENERATION", "EMBEDDING"):
        return [Call(left_out=NO_CALL)]
    if str(row.get("level")).strip().upper() == "ERROR":
        return [Call(left_out=FAILED)]
    if is_true(read_object(row.get("metadata")).get("cache_hit")):  # LiteLLM's callback writes this.
        return [Call(left_out=FROM_CACHE)]
    usage = read_object(row.get("usagedetails"))
    given, generated = _totals(usage)
    if not given:
        older = read_object(row.get("usage"))
        given = first(row, "inputusage", "prompttokens", "inputtokens") or first(older, "input", "promptTokens")
        generated = first(row, "outputusage", "completiontokens", "outputtokens")
        generated = generated or first(older, "output", "completionTokens")
    request = read_object(row.get("modelparameters")) | request_of(row.get("input"))
    if request and (tools := [each for each in objects(request.get("messages")) if _is_tool(each)]):
        request["messages"] = [each for each in request["messages"] if each not in tools]
        request["tools"] = [each["content"] for each in tools]
    call = Call(
        time=row.get("starttime"),
        end_time=row.get("endtime"),
        input_tokens=given,
        output_tokens=generated,
        cached_tokens=first(usage, *_CACHED),
        session=row.get("sessionid"),
        user=row.get("userid"),
        model=first(row, "providedmodelname", "model"),
        request=request,
        reply=row.get("output") if kind == "GENERATION" else None,
        offers_tools=bool(read_object(row.get("tooldefinitions"))),
        id=row.get("id"),
        trace=row.get("traceid"),
        logger=str(row.get("name")),
    )
    return [call]


def _totals(usage: dict[str, Any]) -> tuple[Any, Any]:
    """The input and output tokens. Each token counts under one name only, so cached ones are not part of "input"."""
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
