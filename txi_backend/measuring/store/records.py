"""The raw data of a run, from which every figure is computed. Times are seconds from the start of the stage."""

import msgspec

CONTEXT_FULL = "context_full"
"""The error of a later turn that the server refused for its length. It ends a conversation, but is no failure."""


class StageLoad(msgspec.Struct, frozen=True):
    """One stage's load. `concurrency` requests are kept open; with a rate or a replay, that number is only a cap."""

    concurrency: int | None = None
    rate: float | None = None
    users: int | None = None
    """Conversations alive at once. With a rate, which then counts new conversations, it is only a cap."""
    conversations: bool | msgspec.UnsetType = msgspec.UNSET
    """True if the rate counts new conversations. It is otherwise left out."""
    replay: float | msgspec.UnsetType = msgspec.UNSET
    """For a replayed trace, how many times as fast as its own pace. It is otherwise left out."""

    @property
    def most_open(self) -> int | None:
        """The most requests that are open at once, if there is a limit."""
        return min(filter(None, (self.concurrency, self.users)), default=None)


class Record(msgspec.Struct, gc=False):
    """One request, stored as a line of requests.jsonl. An undefined value is None."""

    stage: int
    id: int
    due_s: float
    sent_s: float | None
    first_token_s: float | None
    last_token_s: float | None
    done_s: float
    input_tokens: int | None
    output_tokens: int | None
    finish_reason: str | None
    error: str | None
    """The cause of failure, such as `timeout` or `overloaded`. It is `cancelled` if txi ended the request."""
    message: str | None = None
    inputs: int = 1
    asked_input_tokens: int | None = None
    asked_output_tokens: int | None = None
    cached_tokens: int | None = None
    estimated: bool = False
    """True if the server gave no token counts, so that txi estimated them."""
    gaps_us: list[int] = []
    """Microseconds between consecutive chunks that carried tokens."""
    measured: bool = True
    """False for a request that only kept the server under load, before or after the measured window."""
    timed_tokens: int | None = None
    """The number of tokens from the first timed chunk to the last. None means all of them, and 0 means unknown."""
    session: int | None = None
    """The number of its conversation, which no other conversation of the run has."""
    turn: int | None = None
    """Its place in the conversation, from 1."""
    ideal_cached_tokens: int | None = None
    """The input tokens that a prefix cache would hold if it never evicted any."""
    ending: str | None = None
    """Why its conversation ended with it: `finished`, `outgrew` (the context) or `failed`."""
    reply_check: str | None = None
    """With a schema or tools: `valid`, `unchecked`, or why the reply is invalid. `message` then says more."""
    tool_calls: int | None = None
    """How many tools the reply called, if it was checked."""
    first_chunk_tokens: int = 1
    """How many of the timed tokens came in the first chunk, and so took none of the time after it."""
    accepted_tokens: int | None = None
    """How many of the output tokens speculation guessed, if the reply says so."""


class Sample(msgspec.Struct, omit_defaults=True):
    """The readings at one moment, stored as a line of samples.jsonl. A value that cannot be read is None."""

    stage: int
    time_s: float
    gpus: list[dict[str, float | str | None]] = []
    """Each has `id`, `memory_bytes`, `use_percent`, `power_w`, `temperature_c` and `energy_j` (a counter)."""
    server: dict[str, float | None] = {}
    """`cpu_percent` (100 is one core) and `memory_bytes`."""
    engine: dict[str, float | None] = {}
    """`queue_size`, `batch_size`, `kv_cache_use` (a share), and the counters `prefix_cache_hits` and `preemptions`.

    Where the engine has them, also the counters `prefix_cache_lookups` and `work`, and `process_start_s`. One that
    speculates has the counters `speculation_steps` and `accepted_tokens`, or a recent `accepted_length`.
    """
    host: dict[str, float | None] = {}
    """`cpu_percent` (100 is all cores) and `memory_bytes`."""
    replicas: list[dict[str, float | None]] = []
    """For a fleet, each replica's own `engine` and `server` readings, and the count of requests `routed` to it.

    `engine` is then their total, and `gpus` are in the replicas' order.
    """
    router: dict[str, float | None] = {}
    """`cpu_percent` (100 is one core), `memory_bytes` and `threads`."""
