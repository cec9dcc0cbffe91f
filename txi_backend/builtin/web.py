"""The HTTP layer, which behaves like TGI's and TEI's: bodies, API keys, event streams, and client disconnects."""

import asyncio
import hmac
import os
import signal
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import msgspec
import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from tokenizers import Encoding

from .failures import Failure
from .flags import Settings, version

if TYPE_CHECKING:
    from .encoder import Encoder
    from .generator import Generator

Events = AsyncGenerator[Any, None]
DONE = msgspec.Raw(b"[DONE]")

_KEEP_ALIVE_S = 15


@dataclass(frozen=True)
class Endpoint:
    """One route. Its handler takes the decoded body (None for GET) and returns a response or a stream of events."""

    path: str
    handler: Callable[[Any], Awaitable[Response | Events]]
    body: type | None = None
    on_failure: Callable[[Failure], Response] | None = None
    public: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read(Request(scope, receive))
        except ClientDisconnect:
            return
        if isinstance(body, Response):
            return await body(scope, receive, send)

        async def cancel_on_disconnect(task: asyncio.Task[None]) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            task.cancel()

        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._answer(body, scope, receive, send))
            watch = tasks.create_task(cancel_on_disconnect(work))
            work.add_done_callback(lambda _: watch.cancel())

    async def _read(self, request: Request) -> Any:
        """The decoded body, or the error response if the request is rejected."""
        settings: Settings = request.app.state.settings
        if settings.api_key and not self.public:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), settings.api_key.encode())):
                return Response(status_code=401)
        if not self.body:
            return None
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            return PlainTextResponse("Expected request with `Content-Type: application/json`", 415)
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > settings.payload_limit:
                return PlainTextResponse("Failed to buffer the request body: length limit exceeded", 413)
        try:
            return msgspec.json.decode(content, type=self.body)
        except msgspec.ValidationError as error:
            return PlainTextResponse(f"Failed to deserialize the JSON body into the target type: {error}", 422)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return PlainTextResponse(f"Failed to parse the request body as JSON: {error}", 400)

    async def _answer(self, body: Any, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self.handler(body)
        except Failure as failure:
            assert self.on_failure
            answer = self.on_failure(failure)
        await (answer(scope, receive, send) if isinstance(answer, Response) else _stream(answer, send))


def reply(content: object, status: int = 200, headers: dict[str, object] | None = None) -> Response:
    text_headers = {name: str(value) for name, value in (headers or {}).items()}
    return Response(msgspec.json.encode(content), status, text_headers, "application/json")


def token_spans(text: str, encoding: Encoding) -> list[dict[str, Any]]:
    """Where each token lies in the text. TGI and TEI count bytes, but the tokenizer's offsets count characters."""
    at = list(accumulate((len(character.encode()) for character in text), initial=0))
    return [
        {"id": token_id, "text": text[start:stop], "start": at[start], "stop": at[stop]}
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]


def status_routes(scheduler: "Generator | Encoder", own_info: dict[str, Any], *, public_info: bool) -> list[Endpoint]:
    """The GET routes. `own_info` is the part of /info in which TGI and TEI differ."""
    settings = scheduler.settings
    info = {
        "model_id": settings.model_id,
        "model_sha": scheduler.checkpoint.sha,
        "model_dtype": str(scheduler.model.dtype).removeprefix("torch."),
        "served_model_name": settings.served_model_name,
        "max_concurrent_requests": scheduler.max_concurrent_requests,
        "max_client_batch_size": scheduler.max_client_batch_size,
        **own_info,
        "version": version(),
        "sha": None,
        "docker_label": None,
        "engine": "builtin",
        "device": settings.device,
    }

    def get(path: str, respond: Callable[[], Response], *, public: bool = True) -> Endpoint:
        async def handler(_: None) -> Response:
            return respond()

        return Endpoint(path, handler, public=public)

    name = settings.served_model_name
    models = {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": name}]}
    return [
        *(get(path, Response) for path in ("/", "/health", "/ping")),
        get("/metrics", lambda: PlainTextResponse(scheduler.metrics.render())),
        get("/info", lambda: reply(info), public=public_info),
        get("/v1/models", lambda: reply(models), public=public_info),
    ]


def serve(endpoints: Iterable[Endpoint], settings: Settings, listener: socket.socket) -> None:
    app = Starlette(routes=[Route(e.path, e, methods=["POST" if e.body else "GET"]) for e in endpoints])
    app.state.settings = settings
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        # The default of 5 s can close a connection just as a client with a low request rate reuses it.
        timeout_keep_alive=24 * 3600,
        timeout_graceful_shutdown=settings.graceful_termination_timeout,
    )
    server = _Uvicorn(config)
    signal.signal(signal.SIGTERM, server.handle_exit)  # It takes no new requests, and finishes the open ones.
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    uvloop.run(server.serve([listener]))
    os._exit(0)  # A forward pass may still run for a request that was given up.


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Keep the signal handlers that are set already, so that Ctrl-C does not wait for open streams."""
        return nullcontext()


async def _stream(events: Events, send: Send) -> None:
    """Send server-sent events. The status 200 goes out first, so any error has to be reported as an event."""
    clock = asyncio.get_running_loop().time
    written = clock()

    async def write(chunk: bytes) -> None:
        nonlocal written
        written = clock()
        await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(written + _KEEP_ALIVE_S - clock())
            if clock() >= written + _KEEP_ALIVE_S:
                await write(b":\n\n")

    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    comments = asyncio.create_task(keep_alive())
    try:
        async with aclosing(events):
            async for event in events:
                await write(b"data: " + msgspec.json.encode(event) + b"\n\n")
    finally:
        comments.cancel()
    await send({"type": "http.response.body"})
