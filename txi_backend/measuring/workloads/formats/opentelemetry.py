"""OpenTelemetry's GenAI spans: OTLP JSON, the SDK's console output, and tables with one span per row."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from txi_backend.measuring.workloads.cells import (
    is_failure,
    is_true,
    plain_name,
    read_json,
    read_label,
    read_object,
    read_seconds,
    read_time,
    without_missing,
)
from txi_backend.measuring.workloads.formats.anthropic import objects
from txi_backend.measuring.workloads.formats.calls import FROM_CACHE, NO_CALL, Call, first, log_format
from txi_backend.measuring.workloads.formats.repeats import Origin
from txi_backend.measuring.workloads.formats.span_text import reply_of, request_in
from txi_backend.measuring.workloads.row import FAILED

_SIGNS = (
    *("resourcespans", "batches", "genai", "spanattributes", "starttimeunixnano", "traceid spanid"),
    *("attributes starttime", "attributes timestamp", "attributes traceid"),
)
_HOLDERS = re.compile(r"^(?:spanattributes|resourceattributes|resource|attributes|tags|context)+")
_NESTING = ("attributes", "spanattributes", "resourceattributes", "resource", "context", "status", "tags", "genai")
_OTHER_OPERATIONS = re.compile("agent|tool|workflow|retriev|chain|task|step")
_TEXT_NAMES = ("genaiinputmessages", "genaiprompt", "genaitooldefinitions", "llmrequestfunctions")
_DURATIONS_S = {"durationms": 1e-3, "durationns": 1e-9, "durationnano": 1e-9, "genailatencye2e": 1}
_REAL_ID = 20
"""A response id is taken to be unique if it is this long. Some servers give every reply the same short one."""


def _calls(values: dict[str, Any]) -> Iterator[Call]:
    resources = values.get("resourceSpans", values.get("resource_spans", values.get("batches")))
    if resources is None:
        yield _call(values)
    for resource in objects(resources):
        scopes = first(resource, "scopeSpans", "scope_spans", "instrumentationLibrarySpans")
        for span in (span for scope in objects(scopes) for span in objects(scope.get("spans"))):
            yield _call({**span, "resource": resource.get("resource")})


def _call(values: dict[str, Any]) -> Call:
    written: dict[str, Any] = {}
    _flatten(values, "", written)
    names, has_text = _names(tuple(written))
    span = without_missing(names, written.values())
    given = first(span, "genaiusageinputtokens", "genaiusageprompttokens")
    operation = str(span.get("genaioperationname") or "").lower()
    request = request_in(span, objects(values.get("events"))) if has_text or values.get("events") else None
    model = first(span, "genairequestmodel", "genairesponsemodel")
    # The span of an agent or a workflow has the sum of its calls' tokens.
    if _OTHER_OPERATIONS.search(operation) or (given is None and not (model or request)):
        return Call(left_out=NO_CALL)
    status = first(span, "statuscode", "statusstatuscode", "status", "otelstatuscode")
    http_status = first(span, "httpresponsestatuscode", "httpstatuscode")
    if status in (2, "2") or is_failure(status) or is_failure(http_status) or span.get("errortype"):
        return Call(left_out=FAILED)
    if is_true(span.get("litellmcachehit")):
        return Call(left_out=FROM_CACHE)
    start = first(span, "starttimeunixnano", "starttime", "timestamp", "start", "time")
    end = first(span, "endtimeunixnano", "endtime", "end")
    if start is not None and end is None:
        units = _DURATIONS_S | ({"duration": 1e-9} if "spanname" in span else {})  # ClickHouse's table of spans.
        if name := next((name for name in units if name in span), None):
            end = read_time("the start time", start) + read_seconds("the duration", span[name], units[name])
    reply_id, span_id = str(first(span, "genairesponseid", "genairequestid")), read_label(span.get("spanid"))
    trace, name = read_label(span.get("traceid")), str(first(span, "name", "spanname"))
    parent = read_label(first(span, "parentspanid", "parentid"))
    generated = first(span, "genaiusageoutputtokens", "genaiusagecompletiontokens")
    embeds = "embed" in operation or (generated is None and "embed" in f"{span.get('llmrequesttype')} {name}".lower())
    return Call(
        time=start,
        end_time=end,
        input_tokens=given,
        output_tokens=0 if embeds else generated,
        cached_tokens=first(span, "genaiusagecachereadinputtokens", "genaiusagecachedtokens"),
        session=first(span, "genaiconversationid", "sessionid"),
        user=first(span, "userid", "enduserid", "llmuser"),
        model=model,
        model_alias=span.get("genairesponsemodel"),
        request=request,
        reply=reply_of(span) if request else None,
        id=reply_id if len(reply_id) >= _REAL_ID else span_id and f"{trace} {span_id}",
        origin=Origin(trace, name, span_id, parent, read_label(span.get("servicename"))) if trace else None,
        source=written,
    )


def _flatten(values: dict[str, Any], prefix: str, into: dict[str, Any]) -> None:
    """Gather a span's own fields and its attributes, whether they are pairs, an object, or an object as text."""
    for key, value in values.items():
        if not prefix and (type(value) is not str or value[:1] in "[{") and plain_name(key) in _NESTING:
            value, inner = read_json(value), "" if plain_name(key) not in ("status", "genai") else f"{key}."
            if isinstance(value, list):
                into.update((str(pair.get("key")), _typed(pair.get("value"))) for pair in objects(value))
                continue
            if isinstance(value, dict):
                _flatten(value, inner, into)
                continue
        if prefix and isinstance(value, dict):
            _flatten(value, f"{prefix}{key}.", into)
        else:
            into[f"{prefix}{key}" if prefix else key] = value


def _typed(value: Any) -> Any:
    """The value of OTLP's `{"intValue": "8"}` and its like."""
    if not isinstance(value, dict):
        return value
    for kind, inner in value.items():
        if kind.startswith(("array", "kvlist")):
            items = objects(read_object(inner).get("values"))
            return [*map(_typed, items)] if kind[0] == "a" else {i.get("key"): _typed(i.get("value")) for i in items}
        return int(inner) if kind.startswith("int") else inner
    return None


@lru_cache(maxsize=256)
def _names(keys: tuple[str, ...]) -> tuple[list[str], bool]:
    """Each name without case, dots, underscores and the prefix of a flattened table; and whether any is for text."""
    names = [_HOLDERS.sub("", plain_name(key).replace(".", "")) for key in keys]
    return names, any(name.startswith(_TEXT_NAMES) for name in names)


FORMAT = log_format("OpenTelemetry's GenAI spans", _SIGNS, _calls)
