"""The schema of report.json, format 1. Fields may be added with defaults, but none is ever renamed or removed."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from txi_backend.core.types import Notice
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.verification import Verification

FORMAT = 1

Method = Literal["steady", "burst"]
"""`steady` measures a window of a load that is already running; `burst` starts all slots at once and counts all."""
Bottleneck = Literal["batch_limit", "kv_cache", "prefill", "server_cpu", "client", "router", "imbalance"]

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def grouped(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """The values of each key, in their order."""
    groups: dict[_Key, list[_Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


class Stats(Struct):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Requests(Struct):
    ok: int = 0
    """Measured requests that succeeded."""
    failed: int = 0
    """Every failure of the stage, inside its measured window or not."""
    cancelled: int = 0
    unmeasured: int = 0
    """Requests that succeeded outside the measured window, and only kept the server under load."""

    @property
    def ended(self) -> int:
        return self.ok + self.failed + self.unmeasured


class Tokens(Struct):
    input: int | None = None
    output: int | None = None
    asked_input: int | None = None
    asked_output: int | None = None
    cached: int | None = None


class Throughput(Struct):
    requests_per_s: float | None = None
    inputs_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class SloCheck(Struct):
    """The result of one objective in one stage. `value` has the limit's unit, and includes send lag."""

    objective: str
    value: float | None
    met: bool
    needed: int | None = None
    """The number of requests needed, if the value keeps the limit but too few requests show it. `met` is then false."""

    @property
    def missed(self) -> bool:
        return not self.met and self.needed is None


class Resources(Struct):
    """A stage's memory, energy and cost. Tokens are output tokens, or input tokens for a job that generates none."""

    peak_gpu_memory_bytes: int | None = None
    peak_server_memory_bytes: int | None = None
    energy_j: float | None = None
    joules_per_token: float | None = None
    cost_per_million_tokens: float | None = None
    peak_kv_cache_use: float | None = None
    """The largest share of its KV cache that the engine used, from 0 to 1. Engines reserve GPU memory in advance."""


class ReplyChecks(Struct):
    """How many measured replies were valid JSON for their schema, or a valid call of an offered tool."""

    checked: int = 0
    valid: int = 0
    valid_share: float | None = None
    invalid: dict[str, int] = {}
    """The other checked replies, by cause."""
    unchecked: int = 0
    """Replies whose schema could not be applied."""
    with_calls: int = 0
    """Replies that called a tool, validly or not."""


class ClientFacts(Struct):
    """The load generator's measurements of itself during a stage. They cannot be computed again from the records."""

    cpu_share: float | None = None
    loop_lag_ms: Stats | None = None
    peak_in_flight: int | None = None
    reused_prompts: int = 0
    settled: bool | None = None
    """With `until_stable`, whether the figures settled before the stage's limit."""
    method: Method = "burst"
    window_s: tuple[float, float] | None = None
    """When measuring began and ended, in seconds from the start of the stage."""
    pauses_s: list[tuple[float, float]] = []
    """The longest spans in which the client did not run, and so could neither send nor read."""
    socket_limit: int | None = None
    """How many open requests the limit on open files allowed, if that held the load back."""
    prompts_used: int = 0
    """How many prompts the run had drawn by the stage's end, so that a resumed run can go on from there."""
    workers: int | None = None
    """How many processes sent the load."""
    turn_shares: list[float] = []
    """For conversations, the share of the workload's requests that are first turns, second turns, and so on."""


class CacheShares(Struct):
    """Shares of the input tokens, from 0 to 1."""

    hit_share: float | None = None
    """What the server says that it took from its prefix cache. None if it does not say."""
    ideal_share: float | None = None
    """What a cache that never evicts would have held. It is known only for conversations."""


class Speculation(Struct):
    accepted_length: float
    """The tokens that a request gained in one step, on average: its own, and the guesses that were accepted."""


class TurnFigures(Struct):
    """The measured requests that were one turn of their conversations. Turns count from 1."""

    turn: int
    requests: int
    ttft_ms: Stats | None = None
    cached_share: float | None = None
    ideal_share: float | None = None
    mean_input_tokens: float | None = None
    latency_ms: Stats | None = None


class Endings(Struct):
    """How many conversations ended in a stage, inside its measured window or not, by their cause."""

    finished: int = 0
    outgrew: int = 0
    """Their next turn did not fit the server's context."""
    failed: int = 0


class Replica(Struct):
    """One replica's part in a stage. A figure that could not be read is None."""

    requests: int | None = None
    """The requests that it got, inside the measured window or not."""
    hit_share: float | None = None
    """The share of its input tokens that its prefix cache served."""
    batch_size: float | None = None
    """How many requests it ran at once, on average."""
    queue_size: float | None = None
    """How many requests waited in it, on average."""
    cpu_percent: float | None = None
    """Its mean use of the CPU, where 100 is one core."""
    gpu_percent: float | None = None
    """How busy its GPUs were, on average."""


class Stage(Struct):
    load: StageLoad
    duration_s: float | None = None
    requests: Requests = field(default_factory=Requests)
    errors: dict[str, int] = {}
    tokens: Tokens = field(default_factory=Tokens)
    throughput: Throughput = field(default_factory=Throughput)
    ttft_ms: Stats | None = None
    tpot_ms: Stats | None = None
    itl_ms: Stats | None = None
    latency_ms: Stats | None = None
    send_lag_ms: Stats | None = None
    warnings: list[Notice] = []
    valid: bool = False
    repeat: int = 0
    slo: list[SloCheck] = []
    goodput_per_s: float | None = None
    resources: Resources = field(default_factory=Resources)
    client: ClientFacts = field(default_factory=ClientFacts)
    ttft_from_due_ms: Stats | None = None
    latency_from_due_ms: Stats | None = None
    """The two `from_due` figures include each request's send lag, as SLOs do."""
    method: Method = "burst"
    limited_by: Bottleneck | None = None
    """What held the stage back, if the readings show it. The next two fields are whole sentences about that."""
    limit_evidence: str | None = None
    limit_advice: str | None = None
    turns: list[TurnFigures] = []
    cache: CacheShares = field(default_factory=CacheShares)
    conversations: Endings | None = None
    """None unless the stage held conversations."""
    replies: ReplyChecks | None = None
    """None unless requests had a JSON schema or tools."""
    queue_growth: float | None = None
    """If the server cannot keep up with the arrivals, the seconds by which their wait grows in each second."""
    representative: bool = True
    """False if the measured requests lack the workload's mix of turns, or their rate was too brief to be judged."""
    speculation: Speculation | None = None
    """None unless the server speculates, and says how it fares."""
    waived: list[str] = []
    """The codes of checks that txi did not yet have when it judged this stage, and that are not held against it."""
    replicas: list[Replica] = []
    """Empty unless txi launched the server with several replicas."""

    def figure(self, path: str) -> float | None:
        """Return a figure by its dotted name, such as `ttft_ms.p99`."""
        value: Any = self
        for name in path.split("."):
            value = None if value is None else getattr(value, name)
        return value  # type: ignore[no-any-return]


def requests_per_s(stage: Stage) -> float | None:
    """The rate of requests that a stage stood for. Random arrivals may have been more or fewer than their rate."""
    if not (rate := stage.load.rate):
        return stage.throughput.requests_per_s
    if stage.load.conversations is not True:
        return rate
    return rate / shares[0] if (shares := stage.client.turn_shares) else stage.throughput.requests_per_s


def slo_verdict(stages: Iterable[Stage]) -> bool | None:
    """True if these stages met every limit, False if one was missed or a queue grew, and None if neither is proven."""
    stages = list(stages)
    if any(stage.queue_growth or any(check.missed or not stage.valid for check in stage.slo) for stage in stages):
        return False
    return all(stage.representative and all(check.met for check in stage.slo) for stage in stages) or None


class ServerFacts(Struct):
    engine: str | None = None
    version: str | None = None
    runtime: str | None = None
    image: str | None = None
    image_digest: str | None = None
    model: str | None = None
    revision: str | None = None
    devices: list[dict[str, Any]] = []
    """One entry per GPU, as `txi doctor` shows it. It is empty on the CPU, and if txi did not launch the server."""
    job: str | None = None
    url: str | None = None
    prefix_caching: bool | None = None
    """Whether the server's prefix cache is on, or None if txi cannot know."""
    tokens_per_s_bound: float | None = None
    """The most that memory bandwidth allows one stream. Known only for a server that txi launched on known GPUs."""
    gpus: int | None = None
    """How many GPUs txi gave the server, over all its replicas and also on another machine. None if it is not known."""
    on_this_host: bool | None = None
    """Whether the server ran on the machine that `Report.host` describes. None if txi did not launch it."""
    raised_limits: dict[str, bool | int | str] = {}
    """The server settings that txi chose for the launch. With them, an endpoint gets the same launch."""
    context_tokens: int | None = None
    """The longest request that the server takes, in tokens."""
    replicas: int = 1
    """How many replicas txi launched. What is behind a URL counts as one."""


class Sizing(Struct):
    """The fleet that a target needs. `replicas`, `gpus`, `headroom` and `cost_per_hour` leave out the spares."""

    replicas: int
    gpus: int
    """For all the replicas. It is 0 on a CPU, and where txi does not know the GPUs."""
    spare_replicas: int = 1
    """With these as well, the target is still met while a replica is down."""
    headroom: float = 0.0
    """The share by which the traffic may exceed the target before the SLO is missed. After `missed_with`, it is 0."""
    cost_per_hour: float | None = None
    confirmed: bool = False
    """Whether this fleet ran at the target and met the SLO. Otherwise it is scaled from `measured_replicas`."""
    target: float = 0.0
    unit: str = "requests/s"
    """Of `target` and `capacity_per_replica`: `requests/s` or `users`."""
    capacity_per_replica: float = 0.0
    measured_replicas: int = 1
    """How many replicas the search ran on."""
    missed_with: int | None = None
    """The most replicas that ran at the target and missed the SLO, if any did."""
    unconfirmed_because: str | None = None
    """A sentence on why it is not confirmed."""
    folder: str | None = None
    """The run of this fleet, relative to the folder of the search."""
    is_upper_bound: bool = False
    """Whether the search ended below the server's limit, so that fewer replicas may be enough."""
    crashed: bool = False
    """Whether this fleet was launched, and did not start or died."""

    @property
    def fell_short(self) -> bool:
        """Whether a fleet ran at the target and crashed or missed the SLO, and no larger one was shown to meet it."""
        return bool(self.missed_with or self.crashed) and not self.confirmed


class Startup(Struct):
    download: float | None = None
    pull: float | None = None
    start: float | None = None
    ready: float | None = None
    first_request: float | None = None
    random_weights: float | None = None
    merge: float | None = None


class WorkloadFacts(Struct):
    """ISL and OSL are a request's input and output lengths in tokens; a sequence is their sum."""

    requests: int = 0
    avg_isl: float | None = None
    max_isl: int | None = None
    avg_osl: float | None = None
    max_osl: int | None = None
    avg_sequence_length: float | None = None
    max_sequence_length: int | None = None


class Report(Struct, dict=True):
    format: int = FORMAT
    valid: bool = False
    warnings: list[Notice] = []
    config: dict[str, Any] = {}
    """The run's `RunConfig` as JSON, without secrets."""
    host: dict[str, Any] = {}
    server: ServerFacts = field(default_factory=ServerFacts)
    startup_s: Startup = field(default_factory=Startup)
    workload: WorkloadFacts = field(default_factory=WorkloadFacts)
    stages: list[Stage] = []
    capacity: StageLoad | None = None
    slo_met: bool | None = None
    """Whether every load met the SLO or, in a search, whether any load did.

    It is None without an SLO, and when no limit was missed but the requests do not prove that it is met.
    """
    complete: bool = False
    """Whether the run reached its end. It stays false if the run was interrupted or its server failed."""
    error: str | None = None
    """Why the server did not start, or died."""
    variant: dict[str, Any] = {}
    """In a matrix, the settings that tell this run apart, by dotted name."""
    fingerprint: str | None = None
    """A hash of the config as it was given, by which `--resume` recognises its own runs."""
    started_at: str | None = None
    folder: str | None = None
    seed_drawn: bool = False
    """Whether txi drew the config's `workload.seed`, because none was given."""
    pooled: list[Stage] = []
    """For each load that ran more than once, the figures of all its requests together."""
    share_of_bound: float | None = None
    """The speed of one stream in `fastest_stream`, as a share of the server's `tokens_per_s_bound`."""
    verification: Verification | None = None
    """Whether its answers are those of the matrix's first variant. None if they were not compared."""
    label: str | None = None
    """The user's own mark for this run, such as a commit."""
    capacity_below: StageLoad | None = None
    """The lowest load at which a search missed the SLO. Nothing between `capacity` and this load was tried."""
    capacity_requests_per_s: float | None = None
    """The capacity in requests per second, whatever the search counted."""
    sizing: Sizing | None = None
    """What `target_rate` or `target_users` needs."""

    def by_load(self) -> dict[StageLoad, list[Stage]]:
        return grouped((stage.load, stage) for stage in self.stages)

    def judged(self) -> dict[StageLoad, list[Stage]]:
        """The stages by which each load is judged: its pooled stage if it has one, or else its own stages."""
        return self.by_load() | {stage.load: [stage] for stage in self.pooled}

    def fastest_stream(self) -> tuple[StageLoad, float] | None:
        """The valid load with the lowest median time per output token, and the tokens per second that this means."""
        stages = (stage for stages in self.judged().values() for stage in stages if stage.valid)
        speeds = [(stage.load, 1000 / stage.tpot_ms.p50) for stage in stages if stage.tpot_ms and stage.tpot_ms.p50]
        return max(speeds, key=lambda pair: pair[1], default=None)

    @property
    def passed(self) -> bool:
        """Whether `txi bench` would exit 0."""
        answers_hold = self.verification is None or self.verification.passed
        judged = (stage for stages in self.judged().values() for stage in stages)
        met = self.slo_met if self.config.get("slo") or self.slo_met is not None else slo_verdict(judged)
        fell_short = self.sizing is not None and self.sizing.fell_short
        return self.complete and self.valid and bool(met) and answers_hold and not fell_short

    def to_dict(self) -> dict[str, Any]:
        """The contents of report.json."""
        return {**msgspec.to_builtins(self), "passed": self.passed}
