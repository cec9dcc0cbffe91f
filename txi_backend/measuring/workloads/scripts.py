"""What a conversation will say, in one form for every source."""

from typing import Any

from msgspec import Struct

Message = dict[str, Any]
"""A message in OpenAI's shape. Many conversations may hold the same one, so it is copied, and never changed."""

MESSAGE_TOKENS = 8
"""Room for what a chat template puts around one message."""


class Turn(Struct, gc=False):
    """One request of a conversation."""

    messages: list[Message] | None = None
    """What it adds to the history: the user's message, or the results of tools. None means synthetic text."""
    tokens: int = 0
    """The length of those messages, without a system prompt."""
    output_tokens: int = 0
    answer: Message | None = None
    """The recorded reply."""
    answer_tokens: int = 0
    think_s: float = 0.0
    """How long it waits after the last reply."""
    gap_s: float = 0.0
    """How long it waits, at least, after the last turn was due. It comes from a file's timestamps."""
    fields: dict[str, Any] | None = None
    """Its own request fields, such as `tools`."""
    restarts: bool = False
    """Whether it drops the history, as an agent does when it has summed up its work so far."""
    blocks: list[int] = []
    """If it has no history: the ids of a trace's leading blocks that other turns have too."""
    common_blocks: int = 0
    """How many of those other conversations have."""
    kept_tokens: int = 0
    """How much of the last turn's prompt it begins with although it restarts, as when a question is edited."""
    shared_tokens: int = 0
    """How much of those blocks was sent before."""


class Script(Struct, gc=False):
    """A conversation, before it is held."""

    turns: list[Turn]
    system: str = ""
    system_tokens: int = 0
    tools_tokens: int = 0
    owns_system: bool = False
    """Whether no other conversation has its system prompt."""
    shared_tokens: int = 0
    """How much of its system prompt and tools other conversations have sent before."""
    start_s: float | None = None
    line: int = 0
