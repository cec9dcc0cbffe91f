"""Requests as the bytes that go on the wire, built ahead of the clock as far as memory allows."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

from msgspec import Struct

from txi_backend.config.run import WorkloadConfig
from txi_backend.core.types import Target
from txi_backend.protocols.requests import Prompt, Sampling, Shape, build_request

AHEAD_BYTES = 200_000_000
_ITEM_BYTES = 200


class Prepared(Struct, gc=False):
    """A request that is ready to send, with what its record needs to know about it."""

    wire: bytes
    shape: Shape
    stream: bool
    inputs: int
    input_tokens: int | None
    output_tokens: int | None
    due_s: float | None
    reused: bool
    prompt: Any
    """What outputs.jsonl shows of the request; None when outputs are not saved."""
    keep_reply: bool = False
    """Whether the reply's text and tool calls are needed, even if outputs are not saved."""
    expects: bytes = b""
    """What the reply is checked against after the stage; see `Request.expects`."""
    is_private: bool = False
    """Whether it holds a dataset's text, of which nothing may be stored."""
    session: Any = None
    """The `Session` whose turn it is, if any."""


def sampling_of(config: WorkloadConfig) -> Sampling:
    names = "temperature", "top_p", "top_k", "seed", "ignore_eos", "eos_token_id", "beam_width", "extra_body"
    return Sampling(**{name: getattr(config, name) for name in names})


class Prepare(Protocol):
    def __call__(self, prompt: Prompt, reused: bool, session_id: str = "") -> Prepared:
        """Build a prompt's request. `reused` says whether it is a repeat, and `session_id` names its conversation."""


def preparer(target: Target, api: str, config: WorkloadConfig) -> Prepare:
    stream, sampling, keep_prompt = not config.no_stream, sampling_of(config), config.save_outputs
    url, is_private = urlsplit(target.url), bool(config.dataset) and not keep_prompt
    fields = {"host": url.netloc.encode("idna").decode(), "user-agent": "txi", "content-type": "application/json"}
    if target.api_key:
        fields["authorization"] = f"Bearer {target.api_key}"
    fields.update({name.lower(): value for name, value in config.headers.items()})
    for name in ("content-length", "transfer-encoding"):  # txi frames the body itself.
        fields.pop(name, None)
    fields["accept-encoding"] = "identity"
    prefix = quote(url.path, safe="/%:@").encode()
    head = "".join(f"{name.title()}: {value}\r\n" for name, value in fields.items()).encode()
    names_sessions = "x-session-id" not in fields  # The user's own header wins.

    def prepare(prompt: Prompt, reused: bool, session_id: str = "") -> Prepared:
        request = build_request(target, prompt, api=api, stream=stream, sampling=sampling)
        headers = b"%bX-Session-ID: %b\r\n" % (head, session_id.encode()) if session_id and names_sessions else head
        parts = prefix, request.path.encode(), headers, len(request.body), request.body
        return Prepared(
            b"POST %b%b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % parts,
            request.shape,
            request.stream,
            request.inputs,
            prompt.input_tokens,
            request.output_tokens,
            prompt.due_s,
            reused,
            (prompt.messages or prompt.texts) if keep_prompt else None,
            bool(request.expects),
            request.expects,
            is_private,
        )

    return prepare


class RequestQueue:
    """Requests that wait to be sent. Those that one stage leaves over go to the next, so a dataset skips no row."""

    def __init__(self, source: Iterator[Prepared]) -> None:
        self._source = source
        self._ready: deque[Prepared] = deque()

    def fill(self, count: int, room: int, seconds: float, stopped: Callable[[], bool]) -> None:
        """Have `count` requests ready, unless they would take more than `room` bytes or `seconds`."""
        room -= sum(len(item.wire) + _ITEM_BYTES for item in self._ready)
        deadline = time.monotonic() + seconds
        while len(self._ready) < count and room > 0 and time.monotonic() < deadline and not stopped():
            if (item := next(self._source, None)) is None:
                return
            self._ready.append(item)
            room -= (len(item.wire) + _ITEM_BYTES) * (1 if item.prompt is None else 2)

    def peek(self) -> Prepared | None:
        if not self._ready and (item := next(self._source, None)):
            self._ready.append(item)
        return self._ready[0] if self._ready else None

    def take(self) -> Prepared | None:
        return self._ready.popleft() if self._ready else next(self._source, None)
