"""Asks a running server what it is, what it serves and what its limits are."""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, urlsplit

from txi_backend.client.retries import Retries
from txi_backend.core.display import value_at
from txi_backend.core.http import NoAnswer, TimedOut, exchange, request_headers
from txi_backend.core.secrets import is_secret_name, mask, remember
from txi_backend.core.types import Dialect, Reporter, Say, Target, TaskKind
from txi_backend.errors import InputError, LaunchError
from txi_backend.protocols.failures import ReplyError, body_error, status_error
from txi_backend.protocols.fields import as_object
from txi_backend.protocols.rate_limits import LONGEST_WAIT_S
from txi_backend.protocols.servers import SERVERS, wire_facts

_ROUTE = "chat/completions|completions|embeddings|models|rerank"
_ENGINE_OF_OWNER = {facts.owned_by: name for name, facts in SERVERS.items() if facts.owned_by}
_TEI_JOBS: dict[str, TaskKind] = {"embedding": "embed", "reranker": "rerank", "classifier": "classify"}
LOADING_S = 1200.0
_POLL_S = 0.5
_REFUSAL_S = 2.0
"""A server refuses the wrong kind of request at once; one that takes longer than this is working on it."""
_LOADING = re.compile(rb"\bloading|starting|initiali[sz]ing|warming|not (yet )?(ready|loaded)", re.IGNORECASE)
_EXPLAINED = (400, 402, 403, 422, 429, 500, 503, 529)
"""The statuses whose body may tell a rate limit, a loading model or a wrong field from a route that is absent."""
_GENERATION_ROUTES = {"completions": "/completions", "chat": "/chat/completions"}
_COMPLETION_TRIAL = {"prompt": "Hello", "max_tokens": 1}
_CHAT_TRIAL = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@dataclass(frozen=True)
class Address:
    url: str
    """Without a trailing slash or a query."""
    api_roots: tuple[str, ...]
    """Where under `url` OpenAI-style routes may be, the likeliest first."""
    query: str
    """Empty, or with its `?`."""


def readings(url: str) -> list[Address]:
    """What the URL may mean, the likeliest first: `/embeddings` may be a route, or a gateway's prefix."""
    parts = urlsplit(url)
    query = f"?{quote(parts.query, safe='%&=+/:@,;?!$*()')}" if parts.query else ""
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    if found := re.search(rf"/v1(/({_ROUTE}))?$", path):
        return [Address(origin + path[: found.start()], ("/v1",), query)]
    whole = Address(origin + path, ("/v1", ""), query)
    if found := re.search(rf"/({_ROUTE})$", path):
        parent = Address(origin + path[: found.start()], ("",), query)
        return [parent] if path.endswith("completions") else [whole, parent]
    return [whole]


class NotReady(LaunchError):
    """The server cannot answer now, but may later."""

    def __init__(self, seen: str, advice: str) -> None:
        super().__init__(f"{seen}; {advice}")
        self.seen = seen


class Loading(NotReady):
    """The server itself says that it is starting."""


class _Unrecognized(InputError):
    """Nothing that txi speaks is at this address."""


@dataclass
class _Server:
    """Questions to one address, and what it has answered so far."""

    url: str
    query: str
    headers: dict[str, str]
    timeout_s: float
    retries: Retries
    statuses: dict[str, int] = field(default_factory=dict)
    refusals: dict[str, bytes] = field(default_factory=dict)
    location: str | None = None
    api_root: str = "/v1"
    renamed_length: set[str] = field(default_factory=set)
    """The routes that refused `max_tokens`, and named `max_completion_tokens`."""
    trials: dict[str, bool | None] = field(default_factory=dict)
    """Whether each route that was tried served a request. None if it was too slow or too busy to tell."""

    def ask(self, route: str, body: object = None, timeout_s: float | None = None) -> dict[str, Any]:
        """The JSON object that the route answers with; empty when it has none. A rate limit is waited out."""
        try:
            return self.retries.call(lambda: self._ask_once(route, body, timeout_s or self.timeout_s), LONGEST_WAIT_S)
        except ReplyError as error:
            if body is None or error.limit_s:
                advice = "wait for it to end, or have the limit raised"
                raise NotReady(f"{self.url} turns requests away ({error})", advice) from None
            self.statuses[route] = 429  # The route may be the right one. Its requests will show the limit.
            return {}

    def _ask_once(self, route: str, body: object, timeout_s: float) -> dict[str, Any]:
        data = None if body is None else json.dumps(body).encode()
        with exchange(self.url + route + self.query, data, self.headers, timeout_s, 16 * 2**20) as response:
            status = self.statuses[route] = response.status
            self.location = response.headers.get("location", self.location)
            text = b"".join(response.chunks) if status == 200 else b""
            self.refusals[route] = response.start() if status in _EXPLAINED else b""
        if status == 503 and _LOADING.search(self.refusals[route]):
            raise Loading(f"{self.url} says that it is still loading (HTTP 503)", "wait for it, or read its log")
        try:
            answer = as_object(json.loads(text))
        except (ValueError, RecursionError):
            answer = {}
        if status != 200 or answer.get("error"):
            error = body_error(answer) if answer else status_error(status, self.refusals[route], response.headers)
            if error.limit_s is not None:
                raise error
        return answer

    def optional(self, route: str, body: object = None) -> dict[str, Any]:
        try:
            return self.ask(route, body, min(self.timeout_s, _REFUSAL_S))
        except NoAnswer:
            return {}

    def first_answer(self, routes: tuple[str, ...]) -> dict[str, Any]:
        return next(filter(None, map(self.optional, routes)), {})

    def require_key(self, route: str) -> None:
        if self.statuses.get(route) == 401:
            raise self.key_error(401)

    def key_error(self, status: int) -> InputError:
        if "authorization" in self.headers:
            return InputError(f"{self.url} refused the API key (HTTP {status}); check --api-key")
        return InputError(f"{self.url} needs an API key (HTTP {status}); give it with --api-key")


def detect(
    url: str,
    *,
    api_key: str | None = None,
    headers: Mapping[str, str] = {},
    model: str | None = None,
    job: TaskKind | None = None,
    engine: str | None = None,
    dialect: Dialect | None = None,
    timeout_s: float = 10,
    starting: bool = False,
    say: Say = lambda line: None,
) -> Target:
    """Describe the server at `url`.

    `engine` and `dialect` are given for a server that txi launched, which may serve `model` under another name.
    If no task is given and an OpenAI-style server states none, it is sent a request for one token, and a second one
    on the chat route if its engine is unknown. With `starting`, a server whose /health fails is not ready.
    """
    remember(api_key, *(value for name, value in headers.items() if is_secret_name(name)))
    sent = request_headers(api_key, headers)

    def at(address: Address) -> Target:
        server = _Server(address.url, address.query, sent, timeout_s, Retries(say))
        if starting:
            server.optional("/health")
            if server.statuses.pop("/health", None) == 503:
                raise NotReady(f"{server.url}/health gave 503", "wait for it to load, or read its log")
        info = {} if dialect == "openai" else server.ask("/info")
        if isinstance(info.get("model_type"), dict) or ("model_id" in info and "router" in info):
            target = _hugging_face(server, info, model, job, launched=bool(engine))
        elif engine and dialect in ("tgi", "tei"):
            raise _unknown(server)
        else:
            target = _openai(server, address.api_roots[: 1 if engine else None], model, job, engine)
        return replace(target, api_key=api_key, headers=tuple(headers.items()), query=address.query)

    *likelier, last = readings(url)
    try:
        for address in likelier:
            with suppress(_Unrecognized):
                return at(address)
        return at(last)
    except NoAnswer as error:
        advice = "check the address, and that the server is running. --startup-timeout waits for one that is starting"
        raise NotReady(str(error), advice) from None


def wait_for(detect: Callable[[], Target], timeout_s: float | None, reporter: Reporter) -> Target:
    """Repeat `detect` until a server that txi did not launch is ready.

    Without a timeout, txi waits only if the server says that it is loading, since silence is usually a wrong address.
    """
    limit_s, began, announced = timeout_s or LOADING_S, time.monotonic(), False
    while True:
        try:
            return detect()
        except NotReady as error:
            if not (timeout_s or isinstance(error, Loading)):
                raise
            waited_s = time.monotonic() - began
            if waited_s >= limit_s:
                raise LaunchError(
                    f"the server was not ready after {limit_s:g} s: {error.seen}. "
                    "Check the address and the server's log, or raise --startup-timeout"
                ) from None
            if not announced:
                reporter.say(f"Waiting up to {limit_s:g} s for the server: {error.seen}")
                announced = True
        reporter.progress("Waiting for the server", waited_s, None)
        time.sleep(min(_POLL_S, limit_s - waited_s))


def _hugging_face(
    server: _Server, info: dict[str, Any], model: str | None, job: TaskKind | None, launched: bool
) -> Target:
    kind = info.get("model_type")
    dialect: Dialect = "tei" if isinstance(kind, dict) else "tgi"
    own: TaskKind = _TEI_JOBS.get(next(iter(kind), ""), "embed") if isinstance(kind, dict) else "generate"
    names = list(dict.fromkeys(filter(None, (_text(info.get("served_model_name")), _text(info.get("model_id"))))))
    # A model loaded from a folder goes by its path, which says nothing about the name that the user knows it by.
    if model and names and model not in names and not launched and not names[-1].startswith("/"):
        raise _wrong_model(server, model, names)
    # A classifier with one label is reported as a reranker.
    if job and job != own and (job, own) != ("classify", "rerank"):
        raise InputError(f"the model at {server.url} is there to {own}, not to {job}; drop or change --task")
    if dialect == "tgi":  # Its /info needs no key. This route needs one, and does not run the model.
        server.optional("/tokenize", {"inputs": "a"})
        server.require_key("/tokenize")
    return Target(
        url=server.url,
        dialect=dialect,
        job=job or own,
        model=model or (names[0] if names else dialect),
        engine="builtin" if info.get("engine") == "builtin" else dialect,
        version=_text(info.get("version")),
        max_input_tokens=_limit(info.get("max_input_tokens"), info.get("max_input_length")),
        max_total_tokens=_limit(info.get("max_total_tokens")),
        max_client_batch_size=_limit(info.get("max_client_batch_size")),
        max_concurrent_requests=_limit(info.get("max_concurrent_requests")),
        splade=value_at(kind, "embedding.pooling") == "splade",
    )


def _openai(
    server: _Server, roots: tuple[str, ...], model: str | None, job: TaskKind | None, engine: str | None
) -> Target:
    cards = next(filter(None, (_cards(server, root) for root in roots)), {})
    if cards:
        model = _choose(server, model, list(cards), launched=bool(engine))
    if not model:
        raise _unknown(server)
    answered = None
    # A list of models outside /v1 does not show where the other routes are, so they are tried.
    if not engine and (not cards or server.api_root != roots[0]):
        for root in roots:
            server.api_root = root
            if answered := _try_jobs(server, model):
                break
        else:
            raise _unknown(server)
    card = cards.get(model, {})
    engine = engine or _ENGINE_OF_OWNER.get(str(card.get("owned_by")))
    facts = wire_facts(engine)
    about = server.first_answer(facts.version_routes)
    if facts.lists_models_without_key:
        server.require_key(facts.version_routes[0])
    own_length = value_at(about, facts.context_field)
    if server.first_answer(facts.task_routes).get("is_generation"):
        job = job or "generate"
    job = job or answered or _try_jobs(server, model, engine) or "generate"
    completions, chat = (server.api_root + route for route in _GENERATION_ROUTES.values())
    chat_only = job == "generate" and completions in server.trials and _only_chats(server, model, engine)
    if job == "generate" and {server.statuses.get(route) for route in (completions, chat)} - {404, 405} == {503}:
        raise _unknown(server)
    return Target(
        server.url,
        "openai",
        job,
        model,
        engine,
        _text(about.get(facts.version_field)),
        max_total_tokens=_limit(card.get("max_model_len"), own_length, card.get("context_length")),
        chat_only=chat_only,
        api_root=server.api_root,
        wants_max_completion_tokens=tuple(
            api for api, route in _GENERATION_ROUTES.items() if server.api_root + route in server.renamed_length
        ),
    )


def _cards(server: _Server, root: str) -> dict[str, Any]:
    """The models listed under this root, by name."""
    server.api_root = root
    listed = server.ask(f"{root}/models").get("data")
    server.require_key(f"{root}/models")
    return {card["id"]: card for card in listed if _text(value_at(card, "id"))} if isinstance(listed, list) else {}


def _choose(server: _Server, model: str | None, names: list[str], launched: bool) -> str:
    if model and model in names:
        return model
    if launched or (not model and len(names) == 1):
        return names[0]
    if model:
        raise _wrong_model(server, model, names)
    raise InputError(f"{server.url} serves several models; name one of {_listing(names)}")


def _try_jobs(server: _Server, model: str, engine: str | None = None) -> TaskKind | None:
    """The task of the first route that accepts a minimal request."""
    root, facts = server.api_root, wire_facts(engine)
    trials: list[tuple[TaskKind, str, dict[str, Any]]] = [
        ("generate", f"{root}/completions", _COMPLETION_TRIAL),
        ("generate", f"{root}/chat/completions", _CHAT_TRIAL),
        ("embed", f"{root}/embeddings", {"input": ["Hello"]}),
        ("rerank", f"{root}/rerank", {"query": "Hello", "documents": ["Hello"]}),
    ]
    if facts.rerankers_also_embed:  # In vLLM it is the reverse: its embedders also rerank.
        trials.insert(0, trials.pop())
    trials.append(("classify", facts.classify_route, {"input": ["Hello"]}))
    taken = (job for job, route, body in trials if _serves(server, route, {"model": model, **body}) is not False)
    if not (found := next(taken, None)):
        for _, route, _ in trials:  # A gateway's key may open only some routes, so one refusal does not show it wrong.
            server.require_key(route)
    return found


def _only_chats(server: _Server, model: str, engine: str | None) -> bool:
    """Whether a generator must be sent its prompts over the chat route."""
    completions, chat = (server.api_root + route for route in _GENERATION_ROUTES.values())
    prompt, trials = {"model": model, **_COMPLETION_TRIAL}, server.trials
    # Only a refusal tells which length field an unknown engine's chat route wants.
    if chat not in trials and not (engine and trials[completions] is not False):
        _serves(server, chat, {"model": model, **_CHAT_TRIAL})
    if trials[completions] is None and trials.get(chat):  # A server's first request may just be slow.
        _serves(server, completions, prompt)
    if trials[completions] or chat not in trials:
        return False
    if trials[chat] is not False:
        return bool(trials[chat]) or trials[completions] is False
    server.require_key(chat)
    return server.statuses.get(completions) in (404, 405) and server.statuses.get(chat) not in (404, 405)


def _serves(server: _Server, route: str, body: dict[str, Any]) -> bool | None:
    """Try a route, and note the outcome in `server.trials`."""
    served: bool | None
    try:
        answer = server.ask(route, body, min(server.timeout_s, _REFUSAL_S))
    except NoAnswer as error:
        served = None if isinstance(error, TimedOut) else False
    else:
        if "max_tokens" in body and b"max_completion_tokens" in server.refusals[route]:
            server.renamed_length.add(route)
            renamed = {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in body.items()}
            return _serves(server, route, renamed)
        # Older vLLM refuses a route that the model lacks with an error inside a 200.
        listed = any(isinstance(answer.get(key), list) for key in ("choices", "data", "results"))
        served = None if server.statuses[route] == 429 else listed and not answer.get("error")
    server.trials[route] = served
    return served


def _unknown(server: _Server) -> Exception:
    statuses = dict(server.statuses)
    seen = ", ".join(f"{route} gave {status}" for route, status in statuses.items())
    if refused := set(statuses.values()) & {401, 403}:
        return server.key_error(min(refused))
    if any(status >= 500 for status in statuses.values()):
        return NotReady(f"{server.url} is not ready ({seen})", "read its log, or wait for it with --startup-timeout")
    if server.location and any(300 <= status < 400 for status in statuses.values()):
        place = mask(server.location.partition("?")[0][:200])
        return InputError(f"{server.url} redirects to {place!r}; give the address that it redirects to")
    routes = as_object(server.optional("/openapi.json").get("paths"))
    if any("/inference/" in route for route in routes):
        return InputError(
            f"{server.url} is a llama-stack server, whose own API txi does not speak; give the URL of the TGI or vLLM "
            "server behind it, or of its OpenAI-style routes"
        )
    return _Unrecognized(
        f"{server.url} answers, but not as TGI, TEI or an OpenAI-style server ({seen}); check the port and any path "
        "prefix, and name the model if the server lists none"
    )


def _wrong_model(server: _Server, model: str, names: list[str]) -> InputError:
    return InputError(f"{server.url} does not serve {model!r}; it serves {_listing(names)}")


def _listing(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _limit(*values: object) -> int | None:
    return next((value for value in values if type(value) is int and value > 0), None)
