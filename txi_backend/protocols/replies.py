"""Whole replies, decoded and checked. Every decoder raises `ReplyError`, and nothing else, on bad bytes."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from txi_backend.protocols.bodies import Shape
from txi_backend.protocols.failures import UNREADABLE, ReplyError, body_error, malformed

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, lt=2**40)]


class Reply(Struct, gc=False):
    """What any route gives back. Counts are the server's, and None where it gave none."""

    text: str = ""
    results: list[Any] = []
    """In input order: a vector, a score, or a list of `{"label", "score"}` (best first) for each input."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None


class _Cached(Struct, gc=False):
    cached_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _Cached | None = None


class Timings(Struct, gc=False):
    """llama.cpp's."""

    cache_n: int | None = None


class Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class Choice(Struct, gc=False):
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None


class Completion(Struct, gc=False):
    """OpenAI's whole reply, or one event of its stream."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    error: Any = None
    error_type: Any = None
    message: Any = None


class _Token(Struct, gc=False):
    text: str = ""
    special: bool = False


class _Details(Struct, gc=False):
    finish_reason: str | None = None
    generated_tokens: Count | None = None
    input_length: Count | None = None


class Generation(Struct, gc=False):
    """TGI's whole reply, or one event of its stream."""

    token: _Token | None = None
    generated_text: str | None = None
    details: _Details | None = None
    error: Any = None
    error_type: Any = None


class _Item(Struct, gc=False):
    """One input's entry in an embedding, reranking or classification reply."""

    index: int = 0
    embedding: list[float] | str | None = None
    score: float | None = None
    relevance_score: float | None = None
    label: str | None = None
    probs: list[float] | None = None


class _Listing(Struct, gc=False):
    data: list[_Item] | None = None
    results: list[_Item] | None = None
    usage: Usage | None = None


class _Label(Struct, gc=False):
    label: str
    score: float


_COMPLETION = msgspec.json.Decoder(Completion)
_GENERATION = msgspec.json.Decoder(Generation)
_VECTORS = msgspec.json.Decoder[list[list[float]] | _Listing](list[list[float]] | _Listing)
_SCORES = msgspec.json.Decoder[list[_Item] | _Listing](list[_Item] | _Listing)
_LABELS = msgspec.json.Decoder[list[list[_Label] | _Label] | _Listing](list[list[_Label] | _Label] | _Listing)


def decode_reply(shape: Shape, body: bytes, inputs: int = 1, headers: Mapping[str, str] | None = None) -> Reply:
    """A 200 that was not streamed. `headers`, with lower-case names, supply the count that TGI and TEI put there."""
    if shape == "native":
        reply = _generation(body)
    elif shape in ("completions", "chat"):
        reply = _completion(body)
    else:
        reply = _encoded(shape, body)
        if len(reply.results) != inputs:
            raise ReplyError("malformed", f"{len(reply.results)} results came back for {inputs} inputs")
    if reply.input_tokens is None and headers:
        count = headers.get("x-compute-tokens") or headers.get("x-prompt-tokens") or ""
        reply.input_tokens = int(count) if count.isdecimal() and len(count) < 12 else None
    return reply


def read_usage(reply: Reply, completion: Completion) -> None:
    """Later counts replace earlier ones: some servers send a running total with every event."""
    if usage := completion.usage:
        reply.input_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
        if usage.prompt_tokens_details:
            reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if completion.timings and 0 <= (completion.timings.cache_n or 0) < 2**40:
        reply.cached_tokens = completion.timings.cache_n


def read_details(reply: Reply, generation: Generation) -> None:
    if details := generation.details:
        reply.input_tokens, reply.output_tokens = details.input_length, details.generated_tokens
        reply.finish_reason = details.finish_reason


def _decode(decoder: "msgspec.json.Decoder[T]", body: bytes) -> T:
    try:
        return decoder.decode(body)
    except UNREADABLE as error:
        raise malformed(body, error) from None


def _generation(body: bytes) -> Reply:
    generation = _decode(_GENERATION, body)
    if generation.generated_text is None:
        raise malformed(body, "no generated_text")
    reply = Reply(generation.generated_text)
    read_details(reply, generation)
    return reply


def _completion(body: bytes) -> Reply:
    completion = _decode(_COMPLETION, body)
    if completion.error:
        raise body_error({"error": completion.error, "error_type": completion.error_type})
    if not completion.choices:
        raise malformed(body, "no choices")
    choice = completion.choices[0]
    message = choice.message or Message()
    text = choice.text or message.content or message.reasoning_content or message.reasoning or ""
    reply = Reply(text, finish_reason=choice.finish_reason or None)
    read_usage(reply, completion)
    return reply


def _encoded(shape: Shape, body: bytes) -> Reply:
    found: Any = _decode(_VECTORS if shape == "embed" else _SCORES if shape == "rerank" else _LABELS, body)  # type: ignore[misc]
    reply = Reply()
    if isinstance(found, _Listing):
        if found.usage:
            reply.input_tokens = found.usage.prompt_tokens or found.usage.total_tokens
        found = found.data or found.results
    if not found:
        raise malformed(body, "no results")
    if isinstance(found[0], _Item):
        reply.results = [_result(shape, item) for item in sorted(found, key=lambda item: item.index)]
    elif shape == "classify":
        reply.results = msgspec.to_builtins([found] if isinstance(found[0], _Label) else found)
    else:
        reply.results = found
    if any(result is None or result == [] for result in reply.results):
        raise malformed(body, "an empty result")
    return reply


def _result(shape: Shape, item: _Item) -> Any:
    if shape == "embed":
        return item.embedding
    if shape == "rerank":
        return item.relevance_score if item.score is None else item.score
    if not item.probs:
        return None
    # vLLM and SGLang name only the best label.
    ranked = sorted(enumerate(item.probs), key=lambda pair: -pair[1])
    return [
        {"label": item.label if item.label and not rank else f"LABEL_{index}", "score": score}
        for rank, (index, score) in enumerate(ranked)
    ]
