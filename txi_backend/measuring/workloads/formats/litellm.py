"""LiteLLM's logging payloads, and the rows of its table LiteLLM_SpendLogs."""

from functools import lru_cache
from typing import Any

from txi_backend.measuring.workloads.cells import is_true, read_object
from txi_backend.measuring.workloads.formats.calls import (
    FROM_CACHE,
    NO_CALL,
    Call,
    by_plain_name,
    first,
    log_format,
    request_of,
)
from txi_backend.measuring.workloads.formats.usage import usage_of
from txi_backend.measuring.workloads.row import FAILED

_SIGNS = (
    *("calltype starttime", "spend starttime", "responsecost starttime", "modelgroup starttime"),
    *("requestid starttime prompttokens", "cachehit starttime", "standardloggingobject"),
)
_MODEL_CALLS = ("completion", "responses", "messages", "generate_content", "embedding", "rerank", "pass")


def _calls(values: dict[str, Any]) -> list[Call]:
    row = by_plain_name(values)
    if "standardloggingobject" in row:  # A callback that wrote all its arguments.
        row = by_plain_name(read_object(row["standardloggingobject"]))
    metadata = read_object(row.get("metadata"))
    if str(row.get("status") or metadata.get("status")).lower() == "failure":
        return [Call(left_out=FAILED)]
    if is_true(row.get("cachehit")):
        return [Call(left_out=FROM_CACHE)]
    if not _reaches_a_model(kind := str(row.get("calltype") or "")):
        return [Call(left_out=NO_CALL)]
    if row.get("prompttokens") in (0, "0") and not read_object(row.get("response")):  # Older tables have no status.
        return [Call(left_out=FAILED)]
    # A payload has the messages and the settings apart. A spend log has the whole request, if it keeps text at all.
    request = read_object(row.get("proxyserverrequest")) or read_object(row.get("modelparameters"))
    if logged := request_of(row.get("messages")):
        request = request if request.keys() & {"messages", "input", "prompt"} else request | logged
    usage = metadata and (metadata.get("usage_object") or metadata.get("additional_usage_values"))
    id = first(row, "requestid", "id")
    call = Call(
        time=row.get("starttime"),
        end_time=row.get("endtime"),
        input_tokens=row.get("prompttokens"),
        output_tokens=row.get("completiontokens"),
        cached_tokens=usage_of(usage)[2] if usage else None,
        session=first(row, "sessionid", "traceid"),
        user=first(row, "enduser", "user") or metadata.get("user_api_key_user_id"),
        model=row.get("model"),
        model_alias=row.get("modelgroup"),
        request=request,
        reply=None if "embedding" in kind else row.get("response"),
        id=id and f"{id} {row.get('litellmcallid')}",
    )
    return [call]


@lru_cache(maxsize=64)
def _reaches_a_model(call_type: str) -> bool:
    """The gateway also logs calls for files, batches, images and MCP tools."""
    return not call_type or any(name in call_type.lower() for name in _MODEL_CALLS)


FORMAT = log_format("LiteLLM's logs", _SIGNS, _calls)
