"""Sends probes to a server, many at once and within a deadline, and keeps each answer as plain data."""

import math
import re
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile
from typing import Any

from msgspec import Struct

from txi_backend.core.concurrency import in_thread
from txi_backend.core.http import TimedOut, exchange, request_headers
from txi_backend.core.types import Reporter, Target
from txi_backend.errors import RequestError
from txi_backend.protocols.failures import ReplyError, status_error
from txi_backend.protocols.logprobs import Position, logprob_fields, read_logprobs
from txi_backend.protocols.replies import decode_reply
from txi_backend.protocols.requests import Prompt, Sampling, build_request, choose_api

REPLY_TOKENS = 16
TASK_TOKENS = 24
_MOST_AT_ONCE = 256
_RETRY_WAITS_S = (0.1, 0.5)
_END_OF_TEXT = re.compile(r"</s>|<eos>|<end_of_turn>|<\|(endoftext|end_of_text|im_end|eot_id|end|return)\|>")


class Probe(Struct, omit_defaults=True):
    """One input that both sides get word for word. For a reranker, `texts` are a query and its documents."""

    texts: tuple[str, ...] = ()
    messages: list[dict[str, Any]] | None = None
    fields: dict[str, Any] | None = None
    long: bool = False
    task: str | None = None
    """The kind of task, if the answer is known. `expected` is then a regular expression that finds it."""
    expected: str = ""


class Answer(Struct, omit_defaults=True):
    text: str = ""
    positions: list[Position] = []
    ended: bool = False
    """Whether the model ended its reply before the limit."""
    results: list[Any] = []
    """One vector, one list of labels, or a score per document."""
    input_tokens: int | None = None
    error: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Prober:
    """How one server is asked. `deadline` is a time of `time.monotonic`."""

    target: Target
    chat: bool = False
    concurrency: int = 8
    batch_size: int = 1
    extra_body: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = 300
    deadline: float = math.inf
    reporter: Reporter = field(default_factory=Reporter)
    quotes: bool = True
    """Whether a server's error may be kept in its own words, which can repeat the prompt."""

    @property
    def at_once(self) -> int:
        inputs = max(self.batch_size, 8) if self.target.dialect == "tei" else 1  # TEI's limit counts inputs.
        return max(1, min(self.concurrency, _MOST_AT_ONCE, (self.target.max_concurrent_requests or 2**20) // inputs))

    def ask_all(self, probes: Sequence[Probe], label: str) -> list[Answer | None]:
        """An answer per probe, or None for those that the deadline cut off."""
        size = self.batch_size if self.target.job in ("embed", "classify") else 1
        batches = [range(start, min(start + size, len(probes))) for start in range(0, len(probes), size)]
        # With too few probes for the load, some are sent twice, and the later answer counts.
        waiting = deque(islice(cycle(batches), max(len(batches), self.at_once)))
        answers: list[Answer | None] = [None] * len(probes)

        def work() -> None:
            while time.monotonic() < self.deadline:
                try:
                    batch = waiting.popleft()
                except IndexError:
                    return
                for index, answer in zip(batch, self.ask([probes[index] for index in batch]), strict=False):
                    answers[index] = answer
                    if answer.timed_out:
                        waiting.clear()  # A server that hangs would cost the whole time-out for every probe.

        try:
            for worker in [in_thread(work) for _ in range(min(self.at_once, len(waiting)))]:
                while not _finished(worker):
                    self.reporter.progress(label, len(answers) - answers.count(None), len(answers))
        finally:
            waiting.clear()
        return answers

    def ask(self, batch: list[Probe]) -> list[Answer]:
        """An answer per probe from one request, or none at the deadline. A failed request is tried again."""
        logprobs, problem = True, ""
        for wait_s in (0, *_RETRY_WAITS_S):
            if (left_s := self.deadline - time.monotonic() - wait_s) <= 0:
                break
            time.sleep(wait_s)
            try:
                return self._send(batch, logprobs, min(self.timeout_s, left_s))
            except TimedOut as error:
                return [Answer(error=str(error), timed_out=True)] * len(batch) if left_s > self.timeout_s else []
            except RequestError as error:
                problem, cause = str(error), error.cause if isinstance(error, ReplyError) else None
                if cause and not self.quotes:
                    problem = f"{cause}; --save-outputs keeps the server's message"
            if cause == "invalid_request" and len(batch) > 1:
                return [answer for probe in batch for answer in self.ask([probe])]
            if cause == "invalid_request" and not (logprobs and self.target.job == "generate"):
                break
            logprobs = logprobs and cause == "overloaded"  # Some servers refuse them, or fail on them.
        return [Answer(error=problem)] * len(batch) if problem else []

    def _send(self, batch: list[Probe], logprobs: bool, timeout_s: float) -> list[Answer]:
        target, probe, extra = self.target, batch[0], self.extra_body
        api = choose_api(target, chat=target.job == "generate" and (self.chat or bool(probe.messages)))
        tokens = None
        if target.job == "generate":
            tokens = TASK_TOKENS if probe.task else REPLY_TOKENS
            for name, value in logprob_fields(target, api).items() if logprobs else ():
                extra = extra | {name: extra.get(name, {}) | value if isinstance(value, dict) else value}
        texts = tuple(text for each in batch for text in each.texts)
        prompt = Prompt(texts, probe.messages, output_tokens=tokens, fields=probe.fields)
        request = build_request(target, prompt, api=api, sampling=Sampling(extra_body=extra))
        headers = request_headers(target.api_key, dict(target.headers))
        with exchange(target.url + request.path, request.body, headers, timeout_s) as response:
            if response.status != 200:
                raise status_error(response.status, response.start(), response.headers)
            body = b"".join(response.chunks)
        reply = decode_reply(request.shape, body, request.inputs, response.headers)
        if target.job == "rerank":
            per_document = reply.input_tokens and reply.input_tokens // request.inputs
            return [Answer(results=reply.results, input_tokens=per_document)]
        if target.job != "generate":
            if any(isinstance(result, str) or not result for result in reply.results):
                raise ReplyError("malformed", "a result is empty, or is not a list of numbers")
            count = reply.input_tokens if len(batch) == 1 else None
            return [Answer(results=[result], input_tokens=count) for result in reply.results]
        calls = [call.get("function") or {} for call in reply.tool_calls or () if isinstance(call, dict)]
        text = reply.text + "".join(f" {call.get('name')}({call.get('arguments')})" for call in calls)
        return [_generated(text, read_logprobs(request.shape, body), reply.finish_reason, reply.input_tokens)]


def _generated(text: str, positions: list[Position], finish_reason: str | None, input_tokens: int | None) -> Answer:
    """The answer up to its end-of-text token, which a server that was launched for exact lengths writes past."""
    kept = list(takewhile(lambda position: not _END_OF_TEXT.fullmatch(position.token), positions))
    spelled = "".join(position.token for position in kept).strip()
    if len(kept) + 1 < len(positions) and (start := text.find(spelled)) >= 0:
        text = text[: start + len(spelled)]
    ended = len(kept) < len(positions) or finish_reason not in ("length", None)
    return Answer(text, positions[: len(kept) + 1], ended, input_tokens=input_tokens)


def _finished(worker: Future[None]) -> bool:
    """Wait a moment for the thread, and raise what it raised."""
    try:
        worker.result(0.2)
    except TimeoutError:
        return False
    return True
