"""One request of a dataset, a trace or a log, in the form that every reader gives."""

import re
from functools import lru_cache
from typing import Any

import msgspec

INSIDE, CONTINUED, AFTER = WINDOWS = "inside", "continued", "after"
"""Where a row of an imported trace lies: in its window, there too but in an earlier conversation, or after it.

A replay sends the window as it was, and so leaves out what came after. Other loads repeat whole conversations, and so
leave out those that began before it.
"""
FAILED = "that failed"
_ROUTE = re.compile(r"^(hosted_vllm|vllm|huggingface|litellm_proxy|openai(?!/gpt-oss-[^/]*$))/")


@lru_cache(maxsize=256)
def without_route(model: str) -> str:
    """A model's name without what a gateway puts before one that its owner serves. One log may have it both ways."""
    return _ROUTE.sub("", model)


class Row(msgspec.Struct, gc=False):
    """It has `texts`, `messages` or `ids`, or else only `input_tokens` for synthetic text."""

    line: int
    texts: tuple[str, ...] = ()
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    input_tokens: int | None = None
    blocks: list[int] | None = None
    """A trace's ids, one for every block of tokens. Equal leading ids stand for a shared prefix."""
    block_tokens: int | None = None
    """The size of those blocks, if the file states it."""
    output_tokens: int | None = None
    answer: str | None = None
    """A recorded reply, whose length is the output length if the row states none."""
    reply: dict[str, Any] | None = None
    """The message of that reply, with its tool calls."""
    fields: dict[str, Any] | None = None
    """Its own request fields, in OpenAI's form."""
    later_turns: list[dict[str, Any]] | None = None
    """The rest of a conversation, after `messages` and `answer`. Only a run of conversations sends it."""
    turns_after: int = 0
    """How many of the next rows are later turns of a session that the file has in one row."""
    prefers_chat: bool = False
    """Whether it was written as a conversation, and not as a prompt with a system prompt beside it."""
    unused: tuple[str, ...] = ()
    """The keys that nothing was read from."""
    time_s: float | None = None
    unclear_time: bool = False
    """Whether its time was read as milliseconds, although nothing states a unit and it has a fraction."""
    end_s: float | None = None
    delay_s: float | None = None
    """How long it waits after the turn before it."""
    logged_tokens: int | None = None
    """The input length that the file states, with or without text. Cached tokens are part of it."""
    cached_tokens: int | None = None
    offers_tools: bool = False
    """Whether the call had tools, even if the file does not hold them."""
    session: str | None = None
    user: str | None = None
    model: str | None = None
    model_alias: str | None = None
    """The name under which a gateway offers that model."""
    format: str = ""
    is_logged: bool = False
    """Whether it is a call that took place, so that it holds its whole history."""
    skimmed: bool = False
    """Whether it has text that was not read, and so has only its lengths."""
    window: str | None = None
    """One of `WINDOWS`, if `txi import` wrote it."""
    skipped: str | None = None
    """Why it is left out, worded to follow a count of rows."""
    repaired: str | None = None

    def is_for(self, model: str) -> bool:
        """Whether it went to this model, or names none. A gateway puts its provider before the name."""
        if not self.model or model in (self.model, self.model_alias):
            return True
        return self.model.endswith(f"/{model}") or without_route(self.model) == without_route(model)
