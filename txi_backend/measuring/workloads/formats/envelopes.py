"""A request in an envelope: a line of OpenAI's or Anthropic's batch files, or a request logged with its response."""

from typing import Any

from txi_backend.measuring.workloads.cells import is_failure, plain_name, read_object
from txi_backend.measuring.workloads.formats.entry import Entry, Format, one_by_one
from txi_backend.measuring.workloads.formats.replies import add_reply
from txi_backend.measuring.workloads.formats.usage import usage_of
from txi_backend.measuring.workloads.row import FAILED, Row

_REQUESTS = ("body", "params", "request", "requestbody", "payload")
_RESPONSES = ("response", "responsebody")
_ADDRESS = ("customid", "method", "url")
_OUTER_PARTS = ("time", "end_time", "delay", "session", "user", "output_tokens", "usage", "status")


def _inner(entry: Entry, names: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    found = ((key, read_object(value)) for key, value in entry.values.items() if plain_name(key) in names)
    return next(((key, inner) for key, inner in found if inner), ("", {}))


def _fits(entry: Entry) -> bool:
    key, request = _inner(entry, _REQUESTS)
    return key == "body" or bool(request and not entry.parts.keys() & {"text", "messages", "ids", "input_tokens"})


def _read(entry: Entry) -> Row:
    (key, request), (answer_key, response) = _inner(entry, _REQUESTS), _inner(entry, _RESPONSES)
    outer = dict(entry.parts[part] for part in _OUTER_PARTS if part in entry.parts)
    row = entry.read({**request, **outer})
    signs = [response.get(name) for name in ("status_code", "status", "object", "type")]
    response = read_object(response.get("body")) or response
    if response.get("error") or any(map(is_failure, signs)):
        row.skipped = FAILED
    elif response:
        add_reply(row, response)
        given, generated, cached = usage_of(response.get("usage"))
        row.cached_tokens = row.cached_tokens if cached is None else cached
        row.logged_tokens, row.output_tokens = given or row.logged_tokens, generated or row.output_tokens
    rest = (name for name in entry.values if name not in (key, answer_key, *outer))
    row.unused = (*(name for name in rest if plain_name(name) not in _ADDRESS), *row.unused)
    return row


FORMAT = Format("batch files", one_by_one(_read), signs=_REQUESTS, fits=_fits)
