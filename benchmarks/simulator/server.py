"""The engine in real time, behind the HTTP routes of vLLM that a benchmark uses."""

import asyncio
import json
import os
import signal
import time
from dataclasses import dataclass, field
from typing import Any

from benchmarks.simulator.engine import Engine, Request
from benchmarks.simulator.faults import Faults
from benchmarks.simulator.settings import Settings

Json = dict[str, Any]
MAX_CATCH_UP_S = 0.02
"""A late step is made up for by the next ones, but a longer pause than this is not."""


def _respond(writer: asyncio.StreamWriter, status: int, value: str | Json) -> None:
    body = (value if isinstance(value, str) else json.dumps(value)).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)


def _prompt_words(body: Json, chat: bool) -> list[str]:
    if not chat:
        return body.get("prompt", "").split() or ["a"]
    texts = [json.dumps(body["tools"])] if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = " ".join(part.get("text", "") for part in content)
        texts += [message["role"], content]
    return " ".join([*texts, "assistant"]).split()


def _top_logprobs(body: Json, chat: bool) -> int | None:
    """How many alternatives the request wants for each token, or None if it wants no logprobs."""
    wanted = body.get("logprobs")
    if wanted is None or wanted is False:
        return None
    return body.get("top_logprobs", 0) if chat else wanted


def _logprobs(positions: list[list[str]], top: int, chat: bool) -> Json:
    rows = [
        [{"token": f" {word}", "logprob": -0.4 - 1.1 * rank} for rank, word in enumerate(likeliest)]
        for likeliest in positions
    ]
    if chat:
        return {"content": [row[0] | {"top_logprobs": row[:top]} for row in rows]}
    return {
        "tokens": [row[0]["token"] for row in rows],
        "token_logprobs": [row[0]["logprob"] for row in rows],
        "top_logprobs": [{each["token"]: each["logprob"] for each in row[:top]} for row in rows],
    }


@dataclass
class Reply:
    """Writes one request's tokens to its connection."""

    writer: asyncio.StreamWriter
    model: str
    chat: bool
    stream: bool
    top_logprobs: int | None
    reports_cached_tokens: bool
    positions: list[list[str]] = field(default_factory=list)

    def on_token(self, request: Request, likeliest: list[str]) -> None:
        if self.writer.is_closing():
            return
        if self.stream:
            self._send_event(request, likeliest)
        else:
            self.positions.append(likeliest)
            if request.complete:
                _respond(self.writer, 200, self._body(request, self.positions) | {"usage": self._usage(request)})

    def _send_event(self, request: Request, likeliest: list[str]) -> None:
        data = f"data: {json.dumps(self._body(request, [likeliest]))}\n\n"
        if request.complete:
            data += f"data: {json.dumps({'choices': [], 'usage': self._usage(request)})}\n\ndata: [DONE]\n\n"
        last_chunk = "0\r\n\r\n" if request.complete else ""
        self.writer.write(f"{len(data):x}\r\n{data}\r\n{last_chunk}".encode())

    def _body(self, request: Request, positions: list[list[str]]) -> Json:
        text = "".join(f" {likeliest[0]}" for likeliest in positions)
        choice: Json = {"index": 0}
        if self.chat:
            choice["delta" if self.stream else "message"] = {"role": "assistant", "content": text}
        else:
            choice["text"] = text
        if self.top_logprobs is not None:
            choice["logprobs"] = _logprobs(positions, self.top_logprobs, self.chat)
        choice["finish_reason"] = "length" if request.complete else None
        return {"model": self.model, "choices": [choice]}

    def _usage(self, request: Request) -> Json:
        usage: Json = {"prompt_tokens": request.prompt_tokens, "completion_tokens": request.generated}
        if self.reports_cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": request.cached}
        return usage


class Server:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks = {Engine(settings): asyncio.Event() for _ in range(settings.data_parallel_size)}
        """Each rank's engine, and the event that wakes it."""
        self.engine = next(iter(self.ranks))
        self.model = settings.served_model_name or settings.model
        self.faults = Faults(settings.profile.faults)
        self._latest: dict[asyncio.StreamWriter, tuple[Engine, Request]] = {}
        """The last request of each open connection."""
        self._unstreamed: set[asyncio.StreamWriter] = set()
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        print(f"INFO GPU KV cache size: {self.engine.kv_tokens:,} tokens", flush=True)
        await asyncio.sleep(self.settings.profile.startup_s)
        listener = await asyncio.start_server(self._connection, "127.0.0.1", self.settings.port, backlog=4096)
        print(f"listening on http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", flush=True)
        on_sigterm = (lambda: None) if "ignores_sigterm" in self.faults else self._stopping.set
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_sigterm)
        work = asyncio.gather(self.faults.watch_peer(), *(self._work(*rank) for rank in self.ranks.items()))
        drained = asyncio.ensure_future(self._drain(listener))
        for ended in (await asyncio.wait([work, drained], return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
        os._exit(0)

    async def _drain(self, listener: asyncio.Server) -> None:
        """After SIGTERM, take nothing new, and give the open requests `shutdown_timeout` seconds."""
        await self._stopping.wait()
        listener.close()
        for _, request in self._latest.values() if "ends_early_at_stop" in self.faults else ():
            request.max_tokens = min(request.generated + 1, request.max_tokens)
        for writer, latest in self._latest.items():
            if any(f"drops_{kind}_at_stop" in self.faults for kind in self._kinds(writer, *latest)):
                writer.close()
        until = time.monotonic() + self.settings.shutdown_timeout * ("cuts_at_stop" not in self.faults)
        while self._open_requests() and time.monotonic() < until:
            await asyncio.sleep(0.02)

    def _open_requests(self) -> int:
        return sum(not request.ended for _, request in self._latest.values())

    async def _work(self, engine: Engine, has_work: asyncio.Event) -> None:
        due = 0.0
        while True:
            while engine.idle or self.faults.hangs:
                has_work.clear()
                await has_work.wait()
                due = time.monotonic()
            seconds, ready = engine.step()
            due = max(due, time.monotonic() - MAX_CATCH_UP_S) + seconds * self.faults.slowdown
            await asyncio.sleep(max(due - time.monotonic(), 0))
            engine.finish(ready)

    async def _connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
                headers = dict(line.split(":", 1) for line in lines if line)
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self._route(writer, request_line.split()[1], body)
        except (asyncio.IncompleteReadError, OSError):
            writer.close()
            if "notices_late" in self.faults and writer in self._unstreamed:
                await asyncio.sleep(self.faults.sizes["notices_late"])
            self._hung_up(writer)

    def _hung_up(self, writer: asyncio.StreamWriter) -> None:
        if latest := self._latest.pop(writer, None):
            engine, request = latest
            if "leaks_slots" in self.faults and not request.ended:
                engine.max_sequences, engine.lost_slots = engine.max_sequences - 1, engine.lost_slots + 1
            engine.lost_tokens += len(request.words) * ("keeps_blocks" in self.faults and not request.ended)
            self.faults.hang_ups += not request.ended
            kinds = ["hang_ups", *self._kinds(writer, engine, request)]
            request.ended |= not any(f"ignores_{kind}" in self.faults for kind in kinds)
        self._unstreamed.discard(writer)

    def _kinds(self, writer: asyncio.StreamWriter, engine: Engine, request: Request) -> list[str]:
        """The words by which a fault may single this request out."""
        is_queued = any(each is request for each in engine.waiting)
        return ["unstreamed"] * (writer in self._unstreamed) + ["queued"] * is_queued

    def _route(self, writer: asyncio.StreamWriter, path: str, body: bytes) -> None:
        match path:
            case "/v1/completions" | "/v1/chat/completions":
                self._generate(writer, json.loads(body), chat="chat" in path)
            case "/health":
                _respond(writer, 200, "")
            case "/version":
                _respond(writer, 200, {"version": "simulated"})
            case "/v1/models":
                model = {"id": self.model, "owned_by": "vllm", "max_model_len": self.engine.max_model_len}
                _respond(writer, 200, {"data": [model]})
            case "/metrics" if "no_metrics" not in self.faults:
                _respond(writer, 200, self._metrics())
            case _:
                _respond(writer, 404, {"detail": "Not Found"})

    def _generate(self, writer: asyncio.StreamWriter, body: Json, chat: bool) -> None:
        words = _prompt_words(body, chat)
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or 16
        half, others = self.engine.max_model_len // 2, self._open_requests()
        words = words[-half:] if "cuts_long" in self.faults else words
        words = words[: 2 * half - max_tokens] if "takes_too_long" in self.faults else words
        refusal = self.faults.gateway_refusal(others, max_tokens * (not body.get("stream")))
        if refusal := refusal or self._refusal(len(words) + max_tokens, others):
            status, kind, message = refusal
            _respond(writer, status, {"error": {"message": message, "type": kind, "code": status}})
            return
        long_others = sum(not each.ended and each.prompt_tokens > 1.5 * half for _, each in self._latest.values())
        self.faults.admit(words, len(words) > 1.5 * half, others, long_others)
        stream, details = bool(body.get("stream")), self.settings.enable_prompt_tokens_details
        if stream:
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        reply = Reply(writer, self.model, chat, stream, _top_logprobs(body, chat), details)
        engine = min(self.ranks, key=lambda rank: len(rank.waiting) + sum(not each.ended for each in rank.running))
        engine.lost_tokens += int(self.faults.sizes.get("leaks_blocks", 0))
        request = Request(words, self.faults.reply_tokens(max_tokens, others), reply.on_token)
        self._latest[writer] = engine, request
        (self._unstreamed.discard if stream else self._unstreamed.add)(writer)
        if delay_s := self.faults.delay_s:
            asyncio.get_running_loop().call_later(delay_s, self._enqueue, engine, request)
        else:
            self._enqueue(engine, request)

    def _enqueue(self, engine: Engine, request: Request) -> None:
        engine.waiting.append(request)
        self.ranks[engine].set()

    def _refusal(self, tokens: int, others: int) -> tuple[int, str, str] | None:
        limit, most = self.engine.max_model_len, self.settings.max_num_queued_reqs
        if tokens > (limit // 2 if "refuses_long" in self.faults else limit):
            return 400, "BadRequestError", f"This model's maximum context length is {limit} tokens."
        if "turns_long_away" in self.faults and others and tokens > 0.75 * limit:
            return 503, "ServiceUnavailableError", "The KV cache could not be allocated."
        if self._stopping.is_set() or (most is not None and others >= most):
            return 503, "ServiceUnavailableError", "The engine is busy, and takes no new request."
        return (500, "InternalServerError", "Its peer is gone.") if self.faults.has_lost_peer else None

    def _metrics(self) -> str:
        lines = ["# simulated\n"]
        for rank, engine in enumerate(self.ranks):
            running = [request for request in engine.running if not request.ended]
            values = {
                "num_requests_running": len(running) + engine.lost_slots,
                "num_requests_waiting": sum(not request.ended for request in engine.waiting),
                "kv_cache_usage_perc": (sum(len(each.words) for each in running) + engine.lost_tokens)
                / engine.kv_tokens,
                **{f"{name}_total": count for name, count in engine.counters.items()},
            }
            lines += [f'vllm:{name}{{engine="{rank}"}} {float(value)}\n' for name, value in values.items()]
        return "".join(lines)
