"""Whole replies, decoded and checked. Every decoder raises `ReplyError`, and nothing else, on bad bytes."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from txi_backend.protocols.failures import UNREADABLE, ReplyError, body_error, check_encoding, check_finish, malformed
from txi_backend.protocols.requests import Shape
from txi_backend.protocols.vectors import read_vectors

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
    accepted_tokens: int | None = None
    """How many of the output tokens speculation guessed."""
    finish_reason: str | None = None
    reasoning_tokens: int = 0
    """How many of the output tokens were reasoning."""
    tool_calls: list[Any] | None = None
    """In the shape that OpenAI's whole replies have."""
    answer: str = ""
    """The text without the model's reasoning."""
    reasoning: str = ""
    """The model's reasoning, if the reply's text is kept."""
    vector_size: int | None = None
    """How many numbers each embedding has, unless the request set that."""
    first_chunk_tokens: int | None = None
    """The server's running count of output tokens at a stream's first chunk, if it sends one."""
    first_chunk_share: float = 0.0
    """The share of a stream's text that its first chunk held, if that chunk may have held several tokens."""


class _Breakdown(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class Usage(Struct, gc=False):
    """Token counts. Servers agree on the first three names, and each has its own name for cached tokens."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    completion_tokens_details: _Breakdown | None = None
    reasoning_tokens: Count | None = None
    prompt_tokens_details: _Breakdown | None = None
    input_tokens_details: _Breakdown | None = None
    cached_tokens: Count | None = None
    num_cached_tokens: Count | None = None
    prompt_cache_hit_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cached_content_token_count: Count | None = None


class Timings(Struct, gc=False):
    """The timings that llama.cpp adds to a reply."""

    cache_n: int | None = None
    draft_n_accepted: int | None = 0


class Message(Struct, gc=False):
    role: Any = None
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class ReplyChoice(Struct, gc=False):
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None


class Completion(Struct, gc=False):
    """OpenAI's whole reply, or one event of its stream."""

    choices: list[ReplyChoice] | None = None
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

    index: int | None = None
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


class _Best(Struct, gc=False):
    """How many documents a reranking request asks for."""

    top_n: int | None = None
    top_k: int | None = None


_BEST = msgspec.json.Decoder(_Best)
_COMPLETION = msgspec.json.Decoder(Completion)
_GENERATION = msgspec.json.Decoder(Generation)
_VECTORS = msgspec.json.Decoder[list[list[float]] | _Listing](list[list[float]] | _Listing)
_SCORES = msgspec.json.Decoder[list[_Item] | _Listing](list[_Item] | _Listing)
_LABELS = msgspec.json.Decoder[list[list[_Label] | _Label] | _Listing](list[list[_Label] | _Label] | _Listing)


def decode_reply(
    shape: Shape,
    body: bytes,
    inputs: int = 1,
    headers: Mapping[str, str] | None = None,
    request: bytes = b"",
    outlined: Collection[int] | None = None,
) -> Reply:
    """Decode a 200 reply that was not streamed. TGI and TEI give their input count in `headers` (lower-case names).

    If the body of the `request` asks a reranker for only its best documents, the others get None as their score.
    It also says how to read embeddings. `outlined` are the `sizes` of the `Outline` that `body` came from, if any.
    """
    if headers and "content-encoding" in headers:
        check_encoding(headers)
    if shape == "native":
        reply = _generation(body)
    elif shape in ("completions", "chat"):
        reply = _completion(body)
    else:
        reply = _encoded(shape, body, inputs, request)
        if len(reply.results) != inputs:
            raise ReplyError("malformed", f"{len(reply.results)} results came back for {inputs} inputs")
        if shape == "embed":
            reply.vector_size = read_vectors(reply.results, request, outlined)
        elif shape == "classify":
            _check_labels(reply.results)
    if reply.input_tokens is None and headers:
        count = headers.get("x-compute-tokens") or headers.get("x-prompt-tokens") or ""
        reply.input_tokens = int(count) if count.isdecimal() and len(count) < 12 else None
    return reply


def read_usage(reply: Reply, completion: Completion) -> None:
    """Copy the token counts to `reply`. Later counts replace earlier ones, since some servers send running totals."""
    if usage := completion.usage:
        reply.input_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
        _read_cached(reply, usage)
        details = usage.completion_tokens_details
        if reasoning := (details and details.reasoning_tokens) or usage.reasoning_tokens:
            counted_apart = usage.total_tokens == (reply.input_tokens or 0) + (reply.output_tokens or 0) + reasoning
            reply.reasoning_tokens = 0 if counted_apart else reasoning
    if (timings := completion.timings) and timings.cache_n is not None and 0 <= timings.cache_n < 2**40:
        reply.cached_tokens = timings.cache_n
    if timings and 0 <= (timings.draft_n_accepted or 0) < 2**40:
        reply.accepted_tokens = timings.draft_n_accepted


def text_of_parts(parts: list[Any]) -> str:
    """The text of content that came as a list of typed parts, reasoning included."""
    texts = []
    for part in parts:
        inner = (part.get("text") or part.get("thinking") or part.get("reasoning")) if isinstance(part, dict) else part
        for piece in inner if isinstance(inner, list) else [inner]:
            texts.append(piece.get("text") if isinstance(piece, dict) else piece)
    return "".join(text for text in texts if isinstance(text, str))


def answer_of(message: Message) -> str:
    """The text of a message or a delta, without its reasoning."""
    if isinstance(parts := message.content, list):
        return text_of_parts([p for p in parts if not isinstance(p, dict) or p.get("type", "text") == "text"])
    return parts or ""


def read_details(reply: Reply, generation: Generation) -> None:
    if details := generation.details:
        reply.input_tokens, reply.output_tokens = details.input_length, details.generated_tokens
        reply.finish_reason = details.finish_reason


def _read_cached(reply: Reply, usage: Usage) -> None:
    details = usage.prompt_tokens_details or usage.input_tokens_details
    for count in (
        details.cached_tokens if details else None,
        usage.cached_tokens,
        usage.num_cached_tokens,
        usage.prompt_cache_hit_tokens,
        usage.cache_read_input_tokens,
        usage.cached_content_token_count,
    ):
        if count is not None:  # A gateway may fill in one name and leave another at 0.
            reply.cached_tokens = max(count, reply.cached_tokens or 0)
    read = usage.cache_read_input_tokens
    if read and reply.input_tokens is not None and read > reply.input_tokens:
        reply.input_tokens += read  # Anthropic's count of the input leaves these out.


def _decode(decoder: "msgspec.json.Decoder[T]", body: bytes) -> T:
    try:
        return decoder.decode(body)
    except UNREADABLE as error:
        raise malformed(body, error) from None


def _generation(body: bytes) -> Reply:
    generation = _decode(_GENERATION, body)
    if generation.generated_text is None:
        raise malformed(body, "no generated_text")
    reply = Reply(generation.generated_text, answer=generation.generated_text)
    read_details(reply, generation)
    check_finish(reply.finish_reason)
    return reply


def _completion(body: bytes) -> Reply:
    completion = _decode(_COMPLETION, body)
    if completion.error:
        raise body_error({"error": completion.error, "error_type": completion.error_type})
    if not completion.choices:
        raise malformed(body, "no choices")
    choice = completion.choices[0]
    message = choice.message or Message()
    check_finish(choice.finish_reason)
    content = text_of_parts(message.content) if isinstance(message.content, list) else message.content
    text = choice.text or content or message.reasoning_content or message.reasoning or ""
    reply = Reply(text, finish_reason=choice.finish_reason or None, answer=choice.text or answer_of(message))
    reply.reasoning = message.reasoning_content or message.reasoning or (content or "").removesuffix(reply.answer)
    if message.tool_calls and isinstance(message.tool_calls, list):
        reply.tool_calls = message.tool_calls
    read_usage(reply, completion)
    return reply


def _encoded(shape: Shape, body: bytes, inputs: int, request: bytes) -> Reply:
    found: Any = _decode(_VECTORS if shape == "embed" else _SCORES if shape == "rerank" else _LABELS, body)  # type: ignore[misc]
    reply = Reply()
    if isinstance(found, _Listing):
        if found.usage:
            reply.input_tokens = found.usage.prompt_tokens or found.usage.total_tokens
            _read_cached(reply, found.usage)
        found = found.data or found.results
    if not found:
        raise malformed(body, "no results")
    if isinstance(found[0], _Item):
        places = [item.index for item in found if item.index is not None]
        # Some gateways number all embeddings 0, and keep their order. Scores come best first, so they need numbers.
        if len(set(places)) < len(places) and (shape == "rerank" or any(places)):
            raise ReplyError("malformed", "two results have the same index, so an input has none")
        reply.results = [_result(shape, item) for item in sorted(found, key=lambda item: item.index or 0)]
    elif shape == "classify":
        reply.results = msgspec.to_builtins([found] if isinstance(found[0], _Label) else found)
    else:
        reply.results = found
    if any(result is None or result == [] for result in reply.results):
        raise malformed(body, "an empty result")
    if shape == "rerank" and len(found) < inputs and len(found) == _best_asked_for(request):
        scores = {item.index: _result(shape, item) for item in found if item.index in range(inputs)}
        if len(scores) == len(found):
            reply.results = [scores.get(index) for index in range(inputs)]
    return reply


def _check_labels(results: list[Any]) -> None:
    if not all(isinstance(labels, list) for labels in results) or len(set(map(len, results))) > 1:
        raise ReplyError("malformed", "the inputs did not all get the same number of labels")


def _best_asked_for(request: bytes) -> int | None:
    try:
        best = _BEST.decode(request)
    except UNREADABLE:
        return None
    return best.top_n or best.top_k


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
