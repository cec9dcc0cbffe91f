"""Turns any server's error reply into a short, stable cause and a message without secrets."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from txi_backend.core.secrets import mask
from txi_backend.errors import RequestError
from txi_backend.protocols.rate_limits import stated_wait_s

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What msgspec raises on bytes that are not the expected JSON."""

RATE_LIMIT = ", a rate limit"
"""Follows the status in the message of such an error."""

_MESSAGE_LENGTH = 300
_BY_STATUS = {401: "unauthorized", 403: "unauthorized", 404: "not_found", 503: "unavailable"}
_INVALID_WORDS = ("validation", "invalid_request", "badrequest", "template_error", "exceed_context")
_QUOTA = re.compile(
    r"rate.?limit|quota|too.?many.?requests|throttl|resource.?exhausted|budget.?(has been )?exceeded", re.IGNORECASE
).search
_QUOTA_STATUSES = (400, 402, 403, 420, 500, 503, 509)
"""Besides 429, the statuses with which gateways report a quota that is used up."""
_QUEUE_IS_FULL = re.compile(
    r"(queue|backlog)\b.{0,40}\b(full|limit|exceed)|(full|max|limit|exceed).{0,40}queue|overload"
    r"|too many (\w+ ){0,2}requests|(server|engine|model|service) (is )?(too |currently )?busy",
    re.IGNORECASE,
).search
"""A fault's message may have the same words, as in "too many open files" or "the device is busy"."""
_ABORTED = re.compile("abort|error|cancel|fail|time_?out|timed_out|not_finished|insufficient", re.IGNORECASE).search


class ReplyError(RequestError):
    """A reply that is a refusal, or is not what the route should give. docs/results.md lists the causes."""

    def __init__(self, cause: str, message: str, limit_s: float | None = None) -> None:
        # Masked before the cut, which could otherwise leave half a secret.
        super().__init__(" ".join(mask(message[: 20 * _MESSAGE_LENGTH]).split())[:_MESSAGE_LENGTH])
        self.cause = cause
        self.limit_s = limit_s
        """For a rate limit, the seconds until it ends, or 0 if the reply does not say. None for any other error."""
        self.said = ""
        self.judge: Callable[[str], ReplyError] | None = None
        """Gives the error that the reply would be if the server had `said` something else."""


def _judged(judge: Callable[[str], ReplyError], said: str) -> ReplyError:
    error = judge(said)
    error.said, error.judge = said[:_MESSAGE_LENGTH], judge
    return error


def status_error(status: int, body: bytes, headers: Mapping[str, str] | None = None) -> ReplyError:
    """The error for a status other than 200. The names of `headers` are in lower case."""
    if 300 <= status < 400:
        place = (headers or {}).get("location", "").partition("?")[0]  # A query may hold a token.
        return ReplyError(
            "redirected",
            f"HTTP {status}: the server redirects to {place or 'another address'}, and txi follows no redirect; "
            "give the final address as the URL",
        )
    try:
        message, kind = _read(msgspec.json.decode(body))
    except UNREADABLE:
        message, kind = "", ""
    return _judged(partial(_by_status, status, kind, headers or {}), message or body[:8000].decode(errors="replace"))


def _by_status(status: int, kind: str, headers: Mapping[str, str], message: str) -> ReplyError:
    fallback = "server_error" if status >= 500 or status == 424 else "invalid_request" if status >= 400 else "malformed"
    if "is too large to process" in message:  # llama.cpp's encoders answer an over-long input with 500.
        fallback = "invalid_request"
    told = f": {message}" if message.strip() else ""
    words = f"{kind} {message[:300].lower()}"
    asks_to_wait = status in (403, 429, 503, 529) and _has_retry(headers)
    busy = "overloaded" in kind or (status in (429, 529) and "overloaded" in words)
    # A 400 may quote the request, so there only the kind of error counts.
    quota = status in _QUOTA_STATUSES and _QUOTA(kind if status == 400 else words)
    if asks_to_wait or quota or (status == 429 and not busy):
        return _rate_limit(f"HTTP {status}", told, stated_wait_s(headers, message))
    busy = busy or bool(status >= 500 and fallback != "invalid_request" and _QUEUE_IS_FULL(message[:300]))
    return ReplyError("overloaded" if busy else _BY_STATUS.get(status, fallback), f"HTTP {status}{told}")


def _has_retry(headers: Mapping[str, str]) -> bool:
    return "retry-after" in headers or "retry-after-ms" in headers


def _rate_limit(status: str, told: str, wait_s: float | None) -> ReplyError:
    lasts = f" that ends in {wait_s:,.0f} s" if wait_s and wait_s >= 1 else ""
    return ReplyError("overloaded", f"{status}{RATE_LIMIT}{lasts}{told}", wait_s or 0.0)


def check_encoding(headers: Mapping[str, str]) -> None:
    if encoding := compression(headers):
        raise ReplyError(
            "compressed",
            f"the reply is compressed with {encoding}, which txi did not ask for; "
            "turn off compression in the server or its proxy",
        )


def compression(headers: Mapping[str, str]) -> str:
    """The name of the reply's compression, or an empty string."""
    encoding = headers.get("content-encoding", "").strip().lower()
    return "" if encoding == "identity" else encoding


def check_finish(reason: str | None) -> None:
    """Raise if the engine gave up on the request, which it says only in the finish reason."""
    if reason and reason not in ("length", "stop") and _ABORTED(reason):
        raise ReplyError("aborted", f"the server gave up on the request, with the finish reason {reason}")


def body_error(body: dict[str, Any]) -> ReplyError:
    """The error that a 200 reply holds. TGI always gives 422 as the inner status, so the wording decides the cause."""
    message, kind = _read(body)
    return _judged(partial(_by_words, kind), message)


def _by_words(kind: str, message: str) -> ReplyError:
    words = f"{kind} {message[:200].lower()}"
    if "overloaded" in words:
        return ReplyError("overloaded", message)
    invalid = any(word in words for word in _INVALID_WORDS)
    if "429" in kind or _QUOTA(kind if invalid else words):
        return _rate_limit("HTTP 200", f": {message}", stated_wait_s({}, message))
    cause = "invalid_request" if invalid else "overloaded" if _QUEUE_IS_FULL(message[:300]) else "server_error"
    return ReplyError(cause, message)


def malformed(data: bytes, why: object) -> ReplyError:
    """The error for bytes that did not decode. They may still be an error in some server's own shape."""
    try:
        body = msgspec.json.decode(data)
    except UNREADABLE:
        body = None
    if isinstance(body, dict) and (body.get("error") or body.get("object") == "error"):
        return body_error(body)
    return ReplyError("malformed", f"unexpected reply ({why}): {data[:8000].decode(errors='replace')}")


def _read(body: Any) -> tuple[str, str]:
    """The message, and whatever names the error's kind, in lower case."""
    if isinstance(body, list) and body:  # Google's gateways wrap the error in a list.
        body = body[0]
    if not isinstance(body, dict):
        return "", ""
    error = body.get("error")
    fields = {**body, **error} if isinstance(error, dict) else body
    message = fields.get("message") or error or fields.get("detail") or ""
    return str(message), " ".join(str(fields.get(key, "")) for key in ("error_type", "type", "code", "status")).lower()
