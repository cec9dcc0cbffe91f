"""Plain Python calls to a running server. They block and use no event loop, so they also work inside a running one."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, cast, overload

from txi_backend.client.retries import Retries
from txi_backend.core.concurrency import map_in_threads
from txi_backend.core.http import Response, exchange, request_headers
from txi_backend.core.secrets import remember
from txi_backend.core.types import Target, TaskKind
from txi_backend.errors import InputError, RequestError
from txi_backend.protocols.failures import ReplyError, check_encoding, status_error
from txi_backend.protocols.replies import Reply, decode_reply
from txi_backend.protocols.requests import Prompt, Request, Sampling, build_request, check_sampling, choose_api
from txi_backend.protocols.servers import wire_facts
from txi_backend.protocols.streams import open_stream
from txi_backend.protocols.vectors import different_sizes

Conversation = list[dict[str, Any]]
Labels = list[dict[str, Any]]

_THREADS = 32
_BATCH_SIZE = 32
_BATCH_BYTES = 1_500_000
"""TGI and TEI take 2 MB by default; the rest is room for JSON's escapes."""


class Client:
    """Calls to one server, which threads may share. One input gives one result, and a list gives a list in order."""

    def __init__(self, target: Target, timeout_s: float = 300) -> None:
        remember(target.api_key)
        self.target, self.url, self.timeout_s = target, target.url, timeout_s
        self._headers = request_headers(target.api_key, dict(target.headers))
        self._batch = min(target.max_client_batch_size or _BATCH_SIZE, _BATCH_SIZE)
        self._at_once = target.max_concurrent_requests or 1024
        if target.dialect == "tei":  # TEI's limit counts inputs, not requests.
            self._batch = min(self._batch, self._at_once)
            self._at_once //= self._batch
        self._threads = min(_THREADS, self._at_once)
        self._slots, self._retries = threading.Semaphore(self._at_once), Retries()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.target.model} at {self.url}>"

    @overload
    def generate(self, prompt: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Iterable[str], **options: Any) -> list[str]: ...
    def generate(self, prompt: str | Iterable[str], **options: Any) -> str | list[str]:
        """Continue the text. Options are TGI's: `max_new_tokens`, `temperature`, `top_p`, `stop`, `seed`..."""
        requests = [self.generation(text, options) for text in _texts(prompt)]
        texts = [reply.text for reply in map_in_threads(self.send, requests, self._threads)]
        return texts[0] if isinstance(prompt, str) else texts

    @overload
    def chat(self, messages: str | Conversation, **options: Any) -> str: ...
    @overload
    def chat(self, messages: list[str] | list[Conversation], **options: Any) -> list[str]: ...
    def chat(self, messages: Any, **options: Any) -> str | list[str]:
        """Answer a user's message, or a conversation in OpenAI's shape, through the model's chat template."""
        one, inputs = _inputs(messages)
        requests = [self.generation(item, options, chat=True) for item in inputs]
        texts = [reply.text for reply in map_in_threads(self.send, requests, self._threads)]
        return texts[0] if one else texts

    @overload
    def stream(self, prompt: str | Conversation, **options: Any) -> Iterator[str]: ...
    @overload
    def stream(self, prompt: list[str] | list[Conversation], **options: Any) -> list[Iterator[str]]: ...
    def stream(self, prompt: Any, **options: Any) -> Iterator[str] | list[Iterator[str]]:
        """The pieces of a reply as they arrive. A request is sent when first read, and cancelled when closed."""
        one, inputs = _inputs(prompt)
        streams: list[Iterator[str]] = [self.pieces(self.generation(item, options, stream=True)) for item in inputs]
        return streams[0] if one else streams

    @overload
    def encode(self, text: str, **options: Any) -> list[float]: ...
    @overload
    def encode(self, text: Iterable[str], **options: Any) -> list[list[float]]: ...
    def encode(self, text: str | Iterable[str], **options: Any) -> Any:
        """A vector for each text. Options, such as TEI's `normalize` and `truncate`, go into the request."""
        return self._batched("embed", (), text, options)

    @overload
    def rerank(self, query: str, texts: str, **options: Any) -> float: ...
    @overload
    def rerank(self, query: str, texts: Iterable[str], **options: Any) -> list[float]: ...
    def rerank(self, query: str, texts: str | Iterable[str], **options: Any) -> Any:
        """How well each text answers the query, in the order of `texts`."""
        return self._batched("rerank", tuple(_texts([query])), texts, options)

    @overload
    def classify(self, text: str, **options: Any) -> Labels: ...
    @overload
    def classify(self, text: Iterable[str], **options: Any) -> list[Labels]: ...
    def classify(self, text: str | Iterable[str], **options: Any) -> Any:
        """For each text, every `{"label", "score"}`, best first."""
        return self._batched("classify", (), text, options)

    def generation(
        self, prompt: str | Conversation, options: Mapping[str, Any], *, chat: bool = False, stream: bool = False
    ) -> Request:
        """A request for `send` or `pieces`, which give the token counts and the finish reason as well."""
        self._require("generate")
        api = choose_api(self.target, chat=chat or not isinstance(prompt, str))
        tokens, sampling = read_options(self.target, api, options)
        content = Prompt((prompt,), None, None, tokens) if isinstance(prompt, str) else Prompt((), prompt, None, tokens)
        return self._build(content, sampling, api, stream)

    def send(self, request: Request) -> Reply:
        """Send one request. A rate limit is waited out, and an overloaded server is tried for about one second."""
        return self._retries.call(lambda: self._send_once(request), self.timeout_s)

    def pieces(self, request: Request) -> Generator[str, None, Reply]:
        """Send one streamed request, and yield its text. The generator's return value is the whole reply."""

        def start() -> tuple[str, Generator[str, None, Reply]] | Reply:
            rest = self._pieces_once(request)
            try:
                return next(rest), rest
            except StopIteration as end:
                return cast(Reply, end.value)

        if isinstance(started := self._retries.call(start, self.timeout_s), Reply):
            return started
        with closing(started[1]) as rest:
            yield started[0]
            return (yield from rest)

    def _send_once(self, request: Request) -> Reply:
        with self._post(request) as response:
            body = b"".join(response.chunks)
        return decode_reply(request.shape, body, request.inputs, response.headers, request.body)

    def _pieces_once(self, request: Request) -> Generator[str, None, Reply]:
        stream, given = open_stream(request.shape, keep_text=True), 0
        texts = stream.texts if stream.texts is not None else []
        with self._post(request) as response:
            check_encoding(response.headers)
            for chunk in response.chunks:
                stream.feed(chunk)
                yield from filter(None, texts[given:])
                given = len(texts)
                if stream.ended:
                    break
        reply = stream.close(request.output_tokens)
        yield from filter(None, texts[given:])
        return reply

    def _require(self, job: TaskKind) -> None:
        if self.target.job != job:
            call = {"embed": "encode"}.get(self.target.job, self.target.job)
            raise InputError(f"{self.target.model} is served to {self.target.job}, not to {job}; call {call}()")

    def _build(self, prompt: Prompt, sampling: Sampling, api: str | None = None, stream: bool = False) -> Request:
        try:
            return build_request(self.target, prompt, api=api, stream=stream, sampling=sampling)
        except (TypeError, UnicodeError) as error:
            raise InputError(f"the input cannot be sent as JSON: {error}") from None

    @contextmanager
    def _post(self, request: Request) -> Iterator[Response]:
        if not self._slots.acquire(timeout=self.timeout_s):
            raise RequestError(f"the server takes {self._at_once} requests at once; finish or close the open streams")
        try:
            with exchange(self.url + request.path, request.body, self._headers, self.timeout_s) as response:
                if response.status != 200:
                    raise status_error(response.status, response.start(), response.headers)
                yield response
        finally:
            self._slots.release()

    def _batched(
        self, job: TaskKind, lead: tuple[str, ...], given: str | Iterable[str], options: dict[str, Any]
    ) -> Any:
        self._require(job)

        def send(texts: list[str]) -> list[Any]:
            try:
                return self.send(self._build(Prompt((*lead, *texts)), Sampling(extra_body=options))).results
            except ReplyError as error:
                if str(error).startswith("HTTP 413") and len(texts) > 1:  # No server states its payload limit.
                    return send(texts[: len(texts) // 2]) + send(texts[len(texts) // 2 :])
                raise

        batches = _batches(_texts(given), self._batch)
        results = [item for part in map_in_threads(send, batches, self._threads) for item in part]
        if job == "embed" and len(sizes := sorted(set(map(len, results)))) > 1:
            raise different_sizes(*sizes[:2])
        return results[0] if isinstance(given, str) else results


def first_request(target: Target, timeout_s: float) -> None:
    """Send the smallest possible request, to prove that a healthy server also works. Raises `RequestError`."""
    texts = ("Hello", "Hello") if target.job == "rerank" else ("Hello",)
    Client(target, timeout_s).send(build_request(target, Prompt(texts, output_tokens=1)))


def _texts(given: object) -> list[str]:
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    items = list(given) if many else [given]  # type: ignore[call-overload]
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise InputError(f"expected a string or a list of strings, but input {index} is {type(item).__name__}")
    return [str(item) for item in items]  # NumPy's strings are a subclass that the JSON encoder refuses.


def _inputs(given: object) -> tuple[bool, list[Any]]:
    """Whether a single prompt or conversation was given, and all that were given as a list."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else given
    if isinstance(items, str) or _is_conversation(items):
        return True, [items]
    if not isinstance(items, list) or not all(isinstance(item, str) or _is_conversation(item) for item in items):
        raise InputError('expected a string, a list of {"role": ..., "content": ...} messages, or a list of either')
    return False, items


def _is_conversation(item: object) -> bool:
    return isinstance(item, list) and bool(item) and all(isinstance(m, dict) and "role" in m for m in item)


def _batches(texts: list[str], size: int) -> list[list[str]]:
    batches: list[list[str]] = []
    total = 0
    for text in texts:
        length = len(text.encode(errors="replace"))
        if not batches or len(batches[-1]) == size or total + length > _BATCH_BYTES:
            batches.append([])
            total = 0
        batches[-1].append(text)
        total += length
    return batches


_ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop"}
_TYPES: dict[str, tuple[type, ...]] = {
    "max_new_tokens": (int,),
    "temperature": (int, float),
    "top_p": (int, float),
    "top_k": (int,),
    "seed": (int,),
    "stop": (str, list, tuple),
    "do_sample": (bool,),
    "ignore_eos": (bool,),
    "repetition_penalty": (int, float),
    "frequency_penalty": (int, float),
    "extra_body": (dict,),
    # Only TGI's own routes have the rest.
    "typical_p": (int, float),
    "truncate": (int,),
    "return_full_text": (bool,),
    "watermark": (bool,),
    "grammar": (dict,),
    "adapter_id": (str,),
}


def read_options(target: Target, api: str, options: Mapping[str, Any]) -> tuple[int | None, Sampling]:
    """How many tokens to ask for, and how to sample. As in TGI, it is greedy until a sampling keyword is given."""
    given = {_ALIASES.get(name, name): value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in _TYPES:
            raise InputError(f"unknown option {name!r}; use {', '.join(_TYPES)}, or put it in extra_body")
        if not isinstance(value, _TYPES[name]) or isinstance(value, bool) != (_TYPES[name] == (bool,)):
            raise InputError(f"{name} is {value!r}, but must be of type {_TYPES[name][-1].__name__}")
    if given.get("max_new_tokens", 1) < 1 or not given.get("temperature", 0) >= 0:
        raise InputError("max_new_tokens must be 1 or more, and temperature 0 or more")
    facts = wire_facts(target.engine)
    if given.get("ignore_eos") and not facts.takes_ignore_eos:
        raise InputError(f"{target.engine or 'this server'} has no ignore_eos; drop it")

    tokens, stop, extra = given.pop("max_new_tokens", None), given.pop("stop", ()), given.pop("extra_body", {})
    samples = given.pop("do_sample", False) or bool(given.keys() & {"top_p", "top_k", "typical_p"})
    temperature = given.pop("temperature", 1.0 if samples else 0.0)
    shared = {name: given.pop(name) for name in ("top_p", "top_k", "seed", "ignore_eos") if name in given}
    if api == "native":
        extra = {**extra, "parameters": {**given, **extra.get("parameters", {})}}
    else:
        carried = {"frequency_penalty"} | ({"repetition_penalty"} if target.dialect == "openai" else set())
        if lost := [name for name, value in given.items() if name not in carried and value is not False]:
            raise InputError(f"the {api} route has no {lost[0]}; drop it, or put the server's own field in extra_body")
        extra = {
            facts.renamed_fields.get(name, name): value for name, value in given.items() if name in carried
        } | extra
    sampling = Sampling(temperature, stop=(stop,) if isinstance(stop, str) else tuple(stop), extra_body=extra, **shared)
    check_sampling(target, api, False, sampling)
    return tokens, sampling
