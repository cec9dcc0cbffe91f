"""What the readers of logs share: each gives `Call`s, and this turns them into rows and leaves out the repeats."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from txi_backend.measuring.workloads.cells import (
    is_missing,
    plain_name,
    read_count,
    read_json,
    read_label,
    read_object,
    read_time,
    without_missing,
)
from txi_backend.measuring.workloads.formats import mapped
from txi_backend.measuring.workloads.formats.entry import Entry, Format
from txi_backend.measuring.workloads.formats.repeats import Origin, Repeats
from txi_backend.measuring.workloads.formats.replies import add_reply
from txi_backend.measuring.workloads.formats.responses import NO_HISTORY
from txi_backend.measuring.workloads.formats.traces import read_length
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.row import Row

FROM_CACHE = "answered from the gateway's cache"
NO_CALL = "that are no call to a model"
_NO_TEXT = "had text that the log hid or cut, or that cannot be sent again, and got synthetic text of its length"
_HIDDEN_MARKS = ("redacted-by-litellm", "(litellm_truncated skipped", "truncated by litellm", "@@@langfuseMedia:")
_HIDDEN_TEXTS = ("redacted", "masked", "hidden", "")
_REQUEST_KEYS = frozenset(
    map(
        plain_name,
        "messages prompt input query documents system instructions previous_response_id text reasoning output_config "  # noqa: SIM905
        "tools functions tool_choice parallel_tool_calls response_format reasoning_effort chat_template_kwargs "
        "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty stop stop_sequences seed "
        "dimensions max_tokens max_completion_tokens max_output_tokens".split(),
    )
)
_INPUT_KEYS = ("messages", "prompt", "input", "query")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Call(msgspec.Struct, gc=False):
    """One call as a log has it. Times, counts and names are the log's own values, which may be text."""

    time: Any = None
    end_time: Any = None
    input_tokens: Any = None
    """The whole input, with its cached tokens."""
    output_tokens: Any = None
    cached_tokens: Any = None
    session: Any = None
    user: Any = None
    model: Any = None
    model_alias: Any = None
    request: dict[str, Any] | None = None
    """What is known of the request's body, in the form of any API that txi reads."""
    reply: Any = None
    offers_tools: bool = False
    id: Any = None
    """Calls with the same id and the same lengths are one."""
    origin: Origin | None = None
    left_out: str | None = None
    source: dict[str, Any] | None = None
    """Where `--column` looks for its fields, if that is not the entry."""


def log_format(name: str, signs: tuple[str, ...], calls: Callable[[dict[str, Any]], Iterable[Call]]) -> Format:
    """The format of a log. `calls` gives the calls of one entry."""

    def read(entries: Iterator[Entry]) -> Iterator[Row]:
        repeats, has_times = Repeats(), False
        for entry in entries:
            if entry.file.only_lines is not None and entry.line not in entry.file.only_lines:
                continue
            for call in calls(entry.values):
                if entry.file.columns:
                    _apply_columns(call, entry)
                row = _row(call, entry)
                if row.time_s is not None:
                    has_times = True
                elif has_times:
                    row.skipped = row.skipped or "with no start time"
                yield from repeats.add(row, read_label(call.id), call.origin)
        yield from repeats.waiting()

    return Format(name, read, signs, whole_file=True, is_log=True)


def by_plain_name(values: dict[str, Any]) -> dict[str, Any]:
    """The values that are not missing, by plain name. Flattened columns, as `usage.input`, are an object again."""
    names, dotted = _plain_names(tuple(values))
    plain = without_missing(names, values.values())
    for key, (*outer, last) in dotted:
        inner = plain
        for name in outer:
            inner[name] = inner = dict(read_object(inner.get(name)))
        if not is_missing(values[key]):
            inner[last] = values[key]
    return plain


@lru_cache(maxsize=256)
def _plain_names(keys: tuple[str, ...]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    dotted = [(key, key.strip().lower().replace(" ", "_").split(".")) for key in keys if "." in key]
    return list(map(plain_name, keys)), [(key, [plain_name(path[0]), *path[1:]]) for key, path in dotted]


def first(values: dict[str, Any], *names: str) -> Any:
    """The value under the first of these names that is there."""
    for name in names:
        if name in values:
            return values[name]
    return None


def request_of(logged: Any) -> dict[str, Any]:
    """A request's body, from the input that was logged: the body itself, its messages, or a prompt."""
    if not logged or logged == "{}":
        return {}
    value = read_json(logged)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    if isinstance(value, dict) and not value.keys().isdisjoint(_INPUT_KEYS):
        return dict(value)
    return {"prompt": value} if value else {}


def _apply_columns(call: Call, entry: Entry) -> None:
    for name, field in entry.file.columns.items():
        value = mapped.value_of(call.source or entry.values, name, field)
        if name in ("prompt", "messages"):
            rest = {key: item for key, item in (call.request or {}).items() if key not in _INPUT_KEYS}
            call.request = rest | request_of(value)
        else:
            setattr(call, name, value)


def _row(call: Call, entry: Entry) -> Row:
    if call.left_out:
        return Row(entry.line, skipped=call.left_out, is_logged=True)
    tokens = None if call.input_tokens is None else read_length("the input's length", call.input_tokens) or None
    if not call.request:
        row = Row(entry.line, input_tokens=tokens)
    elif entry.file.skim and tokens and call.output_tokens is not None:
        row = Row(entry.line, input_tokens=tokens, offers_tools=bool(read_json(call.request.get("tools"))))
        row.skimmed = any(map(call.request.get, _INPUT_KEYS))
    else:
        row = _with_text(call, entry, tokens)
    if not (tokens or row.texts or row.messages or row.ids):
        row.skipped = "with no text and no count of tokens"
    row.logged_tokens, row.is_logged = tokens, True
    if call.output_tokens is not None:
        output = read_count("the output's length", call.output_tokens)
        row.output_tokens = output if tokens or output else None if row.answer else row.output_tokens
    elif row.answer:  # The reply's own length says more than the request's limit.
        row.output_tokens = None
    if call.cached_tokens is not None:
        row.cached_tokens = read_count("the count of cached tokens", call.cached_tokens)
    if call.time is not None:
        row.time_s = read_time("the start time", call.time)
    if call.end_time is not None:
        row.end_s = read_time("the end time", call.end_time)
    row.session, row.user = read_label(call.session), read_label(call.user)
    row.model, row.model_alias = read_label(call.model), read_label(call.model_alias)
    row.offers_tools = row.offers_tools or call.offers_tools
    return row


def _with_text(call: Call, entry: Entry, tokens: int | None) -> Row:
    """The row of a call's request. Where that cannot be sent as it was, only its length is kept."""
    request = {k: v for k, v in (call.request or {}).items() if v is not None and plain_name(k) in _REQUEST_KEYS}
    for name in _LIMITS:  # Langfuse's wrapper of OpenAI's client logs no limit as "inf".
        if "inf" in str(request.get(name)).lower() or request.get(name) in (-1, "-1"):
            del request[name]
    bare = Row(entry.line, input_tokens=tokens, offers_tools=bool(read_json(request.get("tools"))))
    if not any(request.get(key) for key in _INPUT_KEYS):
        return bare
    bare.repaired = _NO_TEXT
    try:
        row = entry.read(request)
    except ValueError:
        if not tokens:
            raise
        return bare
    texts = [*row.texts, *map(message_text, row.messages or ())]
    hidden = not row.ids and all(len(text) < 20 and text.strip("<>[]*_ ").lower() in _HIDDEN_TEXTS for text in texts)
    marked = any(mark in text for text in texts for mark in _HIDDEN_MARKS)
    if row.skipped or hidden or marked or (tokens and (row.ids or row.repaired == NO_HISTORY)):
        return bare
    row.unused = ()
    add_reply(row, call.reply)
    if row.answer and any(mark in row.answer for mark in _HIDDEN_MARKS):
        row.answer = row.reply = None
    return row
