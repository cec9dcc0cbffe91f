"""Sends probes to a server, many at once."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from txi_backend.answers.answer import Answer, generated
from txi_backend.client.retries import Retries
from txi_backend.core.concurrency import in_thread
from txi_backend.core.http import Response, TimedOut, exchange, request_headers
from txi_backend.core.types import Reporter, Target
from txi_backend.errors import RequestError
from txi_backend.protocols.failures import ReplyError, status_error
from txi_backend.protocols.logprobs import logprob_fields, read_logprobs
from txi_backend.protocols.replies import Reply, decode_reply
from txi_backend.protocols.requests import GREEDY, Prompt, Request, Sampling, build_request, choose_api
from txi_backend.protocols.streams import open_stream

REPLY_TOKENS = 16
TASK_TOKENS = 24
NEVER_SENT = frozenset({"n", "stream"})
"""Fields that would give a reply of another form than was asked for."""
_RANDOM = frozenset({"temperature", "top_p", "top_k"})
_LENGTH = frozenset({"max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos"})
_MOST_AT_ONCE = 256
_RETRY_WAITS_S = (0.1, 0.5)
_BROKEN = ("malformed", "cut_stream", "aborted")


class Probe(Struct, omit_defaults=True):
    """One input that both sides get word for word. For a reranker, `texts` are a query and its documents."""

    texts: tuple[str, ...] = ()
    messages: list[dict[str, Any]] | None = None
    fields: dict[str, Any] | None = None
    long: bool = False
    task: str | None = None
    """The kind of task, if the answer is known. `expected` is then a regular expression that finds it."""
    expected: str = ""
    output_tokens: int | None = None
    """Set for a whole reply, which is asked for as the workload does it. Other probes get only a reply's start."""
    sampled: bool = False
    """Whether it keeps the workload's temperature. Its replies can then be ruined, but cannot be compared."""

    @property
    def part(self) -> str:
        """The group of probes with which it is judged."""
        return "whole" if self.output_tokens else "long" if self.long else "short"


@dataclass(frozen=True)
class Prober:
    """How one server is asked. `api`, `stream` and `sampling` are the workload's."""

    target: Target
    chat: bool = False
    concurrency: int = 8
    batch_size: int = 1
    api: str | None = None
    stream: bool = False
    sampling: Sampling = GREEDY
    is_valid: Callable[[bytes, Reply], bool | None] = lambda expects, reply: None
    """Checks a reply against a `Request.expects`."""
    timeout_s: float = 300
    reporter: Reporter = field(default_factory=Reporter)
    retries: Retries = field(default_factory=Retries)
    quotes: bool = True
    """Whether a server's error may be kept in its own words, which can repeat the prompt."""
    always_logprobs: bool = False
    """Whether whole replies too are asked for in one piece, with log-probabilities, and may end where they like."""

    @property
    def at_once(self) -> int:
        inputs = max(self.batch_size, 8) if self.target.dialect == "tei" else 1  # TEI's limit counts inputs.
        return max(1, min(self.concurrency, _MOST_AT_ONCE, (self.target.max_concurrent_requests or 2**20) // inputs))

    def ask_all(self, probes: Sequence[Probe], label: str) -> list[Answer | None]:
        """An answer per probe, or None for those that were not sent after another had timed out."""
        batches = _batches(probes, self.batch_size if self.target.job in ("embed", "classify") else 1)
        # With too few probes for the load, some are sent twice, and the later answer replaces a sound one.
        waiting = deque(islice(cycle(batches), max(len(batches), self.at_once)))
        answers: list[Answer | None] = [None] * len(probes)

        working, lock = min(self.at_once, len(waiting)), threading.Lock()

        def next_batch(refused: list[int] | None = None) -> list[int] | None:
            """None ends the worker. One that met a queue limit leaves its batch to the others."""
            nonlocal working
            with lock:
                if refused and working == 1:
                    return refused
                if refused:
                    waiting.appendleft(refused)
                elif waiting:
                    return waiting.popleft()
                working -= 1
                return None

        def stop() -> None:
            with lock:
                waiting.clear()

        def work() -> None:
            while batch := next_batch():
                found = self.ask([probes[index] for index in batch])
                if found[0].refused and not next_batch(batch):
                    return
                for index, answer in zip(batch, found, strict=False):
                    if not ((earlier := answers[index]) and earlier.broken):
                        answers[index] = answer
                    if answer.timed_out:
                        stop()  # A hang or a used-up quota would cost its wait for every probe.

        try:
            for worker in [in_thread(work) for _ in range(working)]:
                while not _finished(worker):
                    self.reporter.progress(label, len(answers) - answers.count(None), len(answers))
        finally:
            stop()
        return answers

    def ask(self, batch: list[Probe]) -> list[Answer]:
        """An answer per probe from one request. A whole reply gets no second try."""
        as_workload = bool(batch[0].output_tokens) and not self.always_logprobs
        logprobs, failure = self.target.job == "generate" and not as_workload, None
        for wait_s in (0, *_RETRY_WAITS_S):
            time.sleep(wait_s)
            try:
                send = partial(self._send, batch, as_workload, logprobs, self.timeout_s)
                return self.retries.call(send, self.timeout_s)
            except TimedOut as error:
                return [Answer(error=str(error), timed_out=True)] * len(batch)
            except RequestError as error:
                cause = error.cause if isinstance(error, ReplyError) else None
                limited = isinstance(error, ReplyError) and error.limit_s is not None
                kind = "a rate limit" if limited else cause
                problem = str(error) if self.quotes or not cause else f"{kind}; --save-outputs keeps the message"
                refused = cause in ("overloaded", "unavailable") and not limited
                failure = Answer(error=problem, timed_out=limited, refused=refused, broken=cause in _BROKEN)
            if cause == "invalid_request" and len(batch) > 1:
                return [answer for probe in batch for answer in self.ask([probe])]
            final = failure.broken or cause == "invalid_request" or as_workload
            if cause == "overloaded" or (final and not logprobs):
                break
            logprobs = logprobs and cause == "unavailable"  # Some servers refuse them, or fail on them.
        return [failure] * len(batch) if failure else []

    def _send(self, batch: list[Probe], as_workload: bool, logprobs: bool, timeout_s: float) -> list[Answer]:
        target, request = self.target, self._request(batch, as_workload, logprobs)
        headers = request_headers(target.api_key, dict(target.headers))
        with exchange(target.url + request.path, request.body, headers, timeout_s) as response:
            if response.status != 200:
                raise status_error(response.status, response.start(), response.headers)
            if request.stream and "application/json" not in response.headers.get("content-type", ""):
                return [replace(self._whole(request, _streamed(request, response)), streamed=True)]
            body = b"".join(response.chunks)
        reply = decode_reply(request.shape, body, request.inputs, response.headers, request.body)
        if target.job == "rerank":
            per_document = reply.input_tokens and reply.input_tokens // request.inputs
            return [Answer(results=reply.results, input_tokens=per_document)]
        if target.job != "generate":
            count = reply.input_tokens if len(batch) == 1 else None
            return [Answer(results=[result], input_tokens=count) for result in reply.results]
        if as_workload:
            return [self._whole(request, reply)]
        return [generated(reply, read_logprobs(request.shape, body))]

    def _request(self, batch: list[Probe], as_workload: bool, logprobs: bool) -> Request:
        target, probe, sampling = self.target, batch[0], self.sampling
        api = "chat" if self.chat or probe.messages else choose_api(target, self.api)
        unsent = set(NEVER_SENT)
        if not probe.sampled:
            sampling, unsent = replace(sampling, temperature=0.0), unsent | _RANDOM
        if probe.task or not probe.output_tokens:
            sampling, unsent = Sampling(extra_body=sampling.extra_body), unsent | _LENGTH
        elif not as_workload:
            sampling, unsent = replace(sampling, ignore_eos=False), unsent | {"ignore_eos"}
        extra = _without(sampling.extra_body, unsent)
        for name, value in logprob_fields(target, api).items() if logprobs else ():
            extra[name] = extra.get(name, {}) | value if isinstance(value, dict) else value
        tokens = probe.output_tokens or (TASK_TOKENS if probe.task else REPLY_TOKENS)
        prompt = Prompt(
            tuple(text for each in batch for text in each.texts),
            probe.messages,
            output_tokens=tokens if target.job == "generate" else None,
            fields=_without(probe.fields or {}, unsent) or None,
        )
        stream = self.stream and as_workload
        return build_request(target, prompt, api=api, stream=stream, sampling=replace(sampling, extra_body=extra))

    def _whole(self, request: Request, reply: Reply) -> Answer:
        """The answer to a request of the workload's own form, with what that request demands of it."""
        sent = msgspec.json.decode(request.body)
        sent = sent | (sent.get("parameters") or {})
        # TGI has no such field. It is launched without an end-of-text token instead.
        unending = self.target.engine == "tgi" and self.sampling.ignore_eos
        answer = generated(reply, [], forced=bool(sent.get("ignore_eos")) or unending)
        must_go_on = reply.finish_reason == "length" or (sent.get("ignore_eos") and not sent.get("stop"))
        if must_go_on and reply.output_tokens is not None and request.output_tokens:
            answer.cut = reply.output_tokens < 0.9 * request.output_tokens - 1
        answer.valid = self.is_valid(request.expects, reply) if request.expects else None
        return answer


def _streamed(request: Request, response: Response) -> Reply:
    stream = open_stream(request.shape, keep_text=True)
    for piece in response.chunks:
        stream.feed(piece)
        if stream.ended:
            break
    return stream.close(request.output_tokens)


def _without(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _batches(probes: Sequence[Probe], size: int) -> list[list[int]]:
    """The probes' indices in batches that are all full and of one length, as the workload's are."""
    batches = []
    for long in (False, True):
        alike = [index for index, probe in enumerate(probes) if probe.long == long]
        batches += [list(islice(cycle(alike), start, start + size)) for start in range(0, len(alike), size)]
    return sorted(batches)


def _finished(worker: Future[None]) -> bool:
    """Wait a moment for the thread, and raise what it raised."""
    try:
        worker.result(0.2)
    except TimeoutError:
        return False
    return True
