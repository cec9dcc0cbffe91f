"""Writes requests as the rows of a trace: Mooncake's, with AIPerf's sessions and delays."""

import os
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from math import ceil, log2
from statistics import fmean
from typing import Any

from txi_backend.measuring.workloads.rows import Row
from txi_backend.traffic.linking import Request

_BLOCKS_PER_PROMPT = 32
_SMALLEST_BLOCK = 4


class Blocks:
    """Names the blocks of prompts by hashes, under a key that is made here and is never stored.

    A hash is of a block's owner and place, so nothing of the text enters it. Only shared blocks are named.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        mean = fmean(request.call.input_tokens for request in requests)
        self.tokens = max(2 ** int(log2(max(mean / _BLOCKS_PER_PROMPT, 1))), _SMALLEST_BLOCK)
        self._key = os.urandom(32)

    def columns(self, request: Request) -> dict[str, Any]:
        ids: list[int] = []
        for owner, start, end in request.owners(max(request.shared_tokens, request.taken_tokens)):
            first = int.from_bytes(blake2b(b"%d" % id(owner), key=self._key, digest_size=6).digest())
            ids[:0] = range(first + self._blocks_before(start), first + self._blocks_before(end))
        return {"input_length": request.call.input_tokens, "hash_ids": ids, "block_size": self.tokens}

    def _blocks_before(self, token: int) -> int:
        """A block goes with the token in its middle, so that shared prefixes are on average as long as they were."""
        return ceil(token / self.tokens - 0.5)


def text_columns(row: Row) -> dict[str, Any] | None:
    """A row's request as it was sent, with its reply, or None if it has no text."""
    fields = {name: value for name, value in (row.fields or {}).items() if name != "model"}
    if row.messages:
        return {"messages": [*row.messages, *filter(None, [row.reply])], **fields}
    if row.texts:
        return {"prompt": row.texts[0], **fields} if len(row.texts) == 1 else {"texts": row.texts, **fields}
    return None


def conversation_rows(
    requests: Iterable[tuple[Request, str]], start_s: float, prompts: Iterable[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """A row for each request, which comes with one of `WINDOWS`."""
    sessions: dict[Request, int] = {}
    for (request, window), prompt in zip(requests, prompts, strict=True):
        row: dict[str, Any] = {"timestamp_ms": round((request.call.time_s - start_s) * 1000), "window": window}
        knows_wait = request.previous and request.previous.call.latency_s is not None
        if request.conversation in sessions and knows_wait:
            row["delay"] = round((request.think_s or 0) * 1000)
        row["session_id"] = sessions.setdefault(request.conversation, len(sessions) + 1)
        yield row | {"output_length": max(request.call.output_tokens, 1)} | prompt


def encoder_rows(
    requests: Iterable[Request], start_s: float, texts: Iterable[dict[str, Any] | None]
) -> Iterator[dict[str, Any]]:
    """The rows for a model that generates nothing. Without text, each input of a batch is a row of its own."""
    for request, text in zip(requests, texts, strict=True):
        call, when = request.call, {"timestamp_ms": round((request.call.time_s - start_s) * 1000)}
        lengths = [{"input_length": max(round(call.input_tokens / call.inputs), 1)}] * call.inputs
        yield from (when | columns for columns in ([text] if text else lengths))
