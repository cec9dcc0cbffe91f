"""OpenAI's completion and chat routes, as TGI implements them."""

import time
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from . import tgi, web
from .failures import Failure, require
from .flags import version
from .generator import Generator
from .sequence import MOST_TOP_TOKENS, Parameters, Sequence, SharedOptions, Token


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Options(SharedOptions, kw_only=True):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | int | None = None
    """On the chat route a switch, and on the completions route the number of likeliest tokens to list."""
    top_logprobs: int | None = None
    presence_penalty: float | None = None
    response_format: Any = None
    suffix: str | None = None
    tools: Any = None

    def parameters(self) -> Parameters:
        for name in ("presence_penalty", "response_format", "suffix", "tools"):
            require(not getattr(self, name), f"`{name}` is not supported by the built-in server")
        parameters = Parameters(**{name: getattr(self, name) for name in SharedOptions.__struct_fields__})
        parameters.max_new_tokens = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        top = self.top_logprobs if isinstance(self.logprobs, bool) else self.logprobs
        require(self.logprobs is True or not self.top_logprobs, "`top_logprobs` needs `logprobs` to be true")
        require(0 <= (top or 0) <= MOST_TOP_TOKENS, f"up to {MOST_TOP_TOKENS} logprobs can be listed. Given: {top}")
        parameters.top_n_tokens = top
        parameters.do_sample, parameters.temperature = self.temperature != 0, self.temperature or None
        parameters.check()
        return msgspec.structs.replace(parameters, top_p=None) if self.temperature == 0 else parameters


class CompletionRequest(Options):
    prompt: str | list[str]


class Part(msgspec.Struct):
    type: str
    text: str = ""


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[Part]


class ChatRequest(Options):
    messages: list[ChatMessage]


def routes(generator: Generator) -> list[web.Endpoint]:
    envelope = {"id": "", "model": generator.settings.served_model_name, "system_fingerprint": f"{version()}-builtin"}
    answer, refuse = partial(_answer, generator, envelope), partial(tgi.refuse, generator)
    return [
        web.Endpoint("/v1/completions", answer, CompletionRequest, refuse),
        web.Endpoint("/v1/chat/completions", answer, ChatRequest, refuse),
        web.Endpoint("/chat_tokenize", partial(_chat_tokenize, generator), ChatRequest, refuse),
    ]


async def _chat_tokenize(generator: Generator, request: ChatRequest) -> Response:
    [text] = _prompts(generator, request)
    encoding = generator.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    return web.reply({"tokenize_response": web.token_spans(text, encoding), "templated_text": text})


async def _answer(
    generator: Generator, envelope: dict[str, Any], request: CompletionRequest | ChatRequest
) -> Response | web.Events:
    received_at = time.perf_counter()
    generator.metrics.count("request_count")
    chat = isinstance(request, ChatRequest)
    kind = ("chat.completion.chunk" if request.stream else "chat.completion") if chat else "text_completion"
    envelope = {"object": kind, "created": int(time.time()), **envelope}
    prompts = _prompts(generator, request)

    def prepare() -> list[Sequence]:
        # A chat template writes the special tokens itself.
        return [generator.prepare(text, request.parameters(), add_special_tokens=not chat) for text in prompts]

    def logprobs(sequence: Sequence, tokens: list[Token], start: int = 0) -> dict[str, Any] | None:
        wanted = request.logprobs is not None and request.logprobs is not False
        return _logprobs(tokens, sequence.top_tokens, start, chat) if wanted else None

    tokens: list[list[Token]] = [[] for _ in prompts]

    async def events() -> web.Events:
        try:
            sequences = prepare()
            async with aclosing(generator.run(sequences)) as steps:
                async for index, (token, reason) in steps:
                    tokens[index].append(token)
                    listed = logprobs(sequences[index], tokens[index], len(tokens[index]) - 1)
                    choice: dict[str, Any] = {"index": index, "logprobs": listed}
                    if chat:
                        delta = {"role": "assistant", "content": "" if token.special else token.text}
                        choice |= {"delta": delta, "finish_reason": _openai(reason)}
                        yield envelope | {"choices": [choice], "usage": None}
                    else:
                        choice |= {"text": token.text, "finish_reason": reason or ""}
                        usage = {"usage": _usage([sequences[index]])} if reason else {}
                        yield envelope | {"choices": [choice]} | usage
            if chat and request.stream_options and request.stream_options.include_usage:
                yield envelope | {"choices": [], "usage": _usage(sequences)}
        except Failure as failure:
            yield {"error": {"message": tgi.describe(generator, failure)["error"], "http_status_code": 422}}
        yield web.DONE

    if request.stream:
        return events()
    sequences = prepare()
    reasons = {}
    async for index, (token, reason) in generator.run(sequences):
        reasons[index] = reason
        tokens[index].append(token)
    choices = [
        {"index": index, "logprobs": logprobs(sequence, tokens[index]), "finish_reason": _openai(reasons[index])}
        | ({"message": {"role": "assistant", "content": sequence.text}} if chat else {"text": sequence.text})
        for index, sequence in enumerate(sequences)
    ]
    headers = tgi.timing_headers(sequences, received_at)
    return web.reply(envelope | {"choices": choices, "usage": _usage(sequences)}, headers=headers)


def _prompts(generator: Generator, request: CompletionRequest | ChatRequest) -> list[str]:
    if isinstance(request, CompletionRequest):
        prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        require(prompts, "`prompt` cannot be empty")
        most = generator.max_client_batch_size
        if len(prompts) > most:
            raise Failure("batch size exceeded", f"Number of prompts exceeds the maximum allowed batch size of {most}")
        return prompts

    require(request.messages, "`messages` cannot be empty")
    messages = []
    for message in request.messages:
        parts = [Part("text", message.content)] if isinstance(message.content, str) else message.content
        require(all(part.type == "text" for part in parts), tgi.NO_IMAGES)
        text = "".join(part.text for part in parts)
        in_parts = generator.checkpoint.task == "image-text-to-text"
        messages.append({"role": message.role, "content": [{"type": "text", "text": text}] if in_parts else text})
    if not generator.tokenizer.chat_template:
        raise Failure("template_error", "template not found; this model has none, so use /v1/completions")
    try:
        return [generator.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)]
    except Exception as error:  # A template comes with the model, and can raise any error.
        raise Failure("template_error", str(error)) from error


def _logprobs(tokens: list[Token], top_tokens: list[list[Token]], start: int, chat: bool) -> dict[str, Any]:
    """The log-probabilities of the tokens from `start` on, in the form that OpenAI gives them on this route."""
    rows = list(zip(tokens[start:], top_tokens[start:], strict=False))

    def entry(token: Token) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

    if chat:
        return {"content": [entry(token) | {"top_logprobs": list(map(entry, top))} for token, top in rows]}
    return {
        "tokens": [token.text for token, _ in rows],
        "token_logprobs": [token.logprob for token, _ in rows],
        "top_logprobs": [{other.text: other.logprob for other in top} for _, top in rows],
    }


def _openai(reason: str | None) -> str | None:
    return "stop" if reason == "eos_token" else reason


def _usage(sequences: list[Sequence]) -> dict[str, int]:
    prompt, completion = sum(len(s.prompt) for s in sequences), sum(len(s.generated) for s in sequences)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
