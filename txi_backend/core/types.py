"""Small types that several packages share. This module is cheap to import."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from txi_backend.core.warning_table import Effect, Subject, meaning, subject

TaskKind = Literal["generate", "embed", "rerank", "classify"]
"""What a request does. Reports and leases store it under the key `job`."""
Dialect = Literal["tgi", "tei", "openai"]
"""The family of routes that a server has."""

Say = Callable[[str], None]
"""A function that shows one line of plain text for the user."""

Progress = Callable[[str, float, float | None], None]
"""A function that takes a progress bar's label, how much is done, and the total (None when unknown)."""

TASK_KINDS: dict[str, TaskKind] = {
    "text-generation": "generate",
    "text2text-generation": "generate",
    "image-text-to-text": "generate",
    "image-to-text": "generate",
    "feature-extraction": "embed",
    "sentence-similarity": "embed",
    "fill-mask": "embed",
    "text-ranking": "rerank",
    "text-classification": "classify",
}
"""The Hugging Face tasks that can be served, and what a request to each one does."""


@dataclass(frozen=True)
class Notice:
    """A warning that the report keeps. Its `code` has a row in `warning_table.py`."""

    code: str
    message: str

    @property
    def effect(self) -> Effect:
        return meaning(self.code).effect

    @property
    def subject(self) -> Subject | None:
        return subject(self.code)


def never_stops() -> None:
    """The `check` of work that has no deadline."""


@dataclass(frozen=True)
class Reporter:
    """Where messages and progress go. By default they go nowhere."""

    say: Say = lambda line: None
    progress: Progress = lambda label, done, total: None
    warn: Callable[[Notice], None] = lambda notice: None
    stage: Callable[[Any], None] = lambda stage: None
    """Takes each `Stage` of a trial as it ends."""
    check: Callable[[], None] = never_stops
    """Raises `Stopped` if the work should end, as `progress` then does. A wait calls one of them every second."""
    table: Callable[[str, list[list[str]]], None] | None = None
    """Replaces the live table by one with this title and these rows, the heading first. None without a terminal."""


@dataclass(frozen=True)
class Target:
    """A running server, as it describes itself. Limits are None where it states none."""

    url: str
    """Its address, without a trailing slash, `/v1` or a query. It may hold a path prefix."""
    dialect: Dialect
    job: TaskKind
    model: str
    """The name that requests must carry."""
    engine: str | None = None
    version: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_client_batch_size: int | None = None
    max_concurrent_requests: int | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The extra headers that it was reached with."""
    chat_only: bool = False
    """Whether it was seen to have a chat route and no completions route."""
    splade: bool = False
    """Whether it serves a SPLADE model. TEI refuses to normalize its vectors, so requests must turn that off."""
    api_root: str = "/v1"
    """What comes between `url` and an OpenAI-style route such as `/chat/completions`."""
    query: str = field(default="", repr=False)
    """What ends every request's path: nothing, or a `?` and the URL's query. It may hold a secret."""
    wants_max_completion_tokens: tuple[str, ...] = ()
    """The routes, of `chat` and `completions`, that refuse `max_tokens` and take this field in its place."""


@dataclass(frozen=True)
class Demand:
    """The most that a benchmark will ask of a server, so that the launch can make room for it."""

    concurrency: int | None
    """The most requests open at once. None when the load has no cap."""
    batch_size: int = 1
    total_tokens: int | None = None
    """The longest prompt plus reply, where it is known before the launch."""
    ignore_eos: bool = False
    shared_prefixes: bool = False
    """Whether prompts share prefixes on purpose, so the prefix cache is part of what is measured."""
    beam_width: int | None = None
    tools: bool = False
    """Whether requests offer tools, for which some engines need a parser."""
    measures: bool = True
    """False for the same traffic on a deployed server, which keeps the model's own sampling and end of text."""
