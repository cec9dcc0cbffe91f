"""The config of one run, with its `workload` and `load` sections."""

from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from txi_backend.config.base import Count, Seconds, Section, Share, as_list
from txi_backend.config.columns import parse_columns
from txi_backend.config.presets import with_preset
from txi_backend.config.server import AttachConfig, File, Place, ServerConfig
from txi_backend.config.slo import Objective, parse_objective
from txi_backend.config.spreads import parse_lengths, parse_think_time
from txi_backend.core.secrets import is_secret_name, remember
from txi_backend.errors import InputError

DEFAULT_CONCURRENCIES = (1, 8)
DEFAULT_TURNS = 4
_MOST_TURNS = 1000


def _lengths(value: Any) -> int | str:
    lengths = parse_lengths(value)
    return lengths.low if lengths.low == lengths.high else str(value)


def _turns(value: Any) -> int | str:
    if str(value).strip().lower() == "all":
        return "all"
    with suppress(InputError):
        if parse_lengths(value).high <= _MOST_TURNS:
            return _lengths(value)
    raise ValueError(f"{value!r} is not a number of turns from 1 to {_MOST_TURNS:,}; write 4, 2-6, normal:4,1 or all")


def _think_time(value: Any) -> float | str:
    seconds = parse_think_time(value.total_seconds() if isinstance(value, timedelta) else value)
    return seconds.low if seconds.low == seconds.high else str(value)


def _system_tokens(value: Any) -> int | str:
    return 0 if str(value) == "0" else _lengths(value)


def _concurrencies(value: object) -> object:
    values = as_list(value)
    return [None if v in ("unlimited", "inf") else v for v in values] if isinstance(values, list) else values


TokenLengths = Annotated[int | str, BeforeValidator(_lengths)]
Positive = Annotated[float, Field(gt=0)]


class WorkloadConfig(Section):
    """What each request holds."""

    near_names: ClassVar[dict[str, str]] = {
        "stream": "no_stream",
        "max_new_tokens": "output_tokens",
        "users": "load.users",
    }

    dataset: File | None = None
    column: Annotated[dict[str, str], BeforeValidator(parse_columns)] = {}
    input_tokens: TokenLengths | None = None
    output_tokens: TokenLengths | None = None
    shared_prefix_tokens: Annotated[int, Field(ge=0)] = 0
    batch_size: Count | None = None
    tokenizer: Place | None = None
    api: Literal["native", "completions", "chat"] | None = None
    no_stream: bool = False
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Count | None = None
    ignore_eos: bool = True
    eos_token_id: Annotated[int, Field(ge=0)] | None = None
    beam_width: Count | None = None
    headers: dict[str, str] = Field(default={}, repr=False)
    extra_body: dict[str, Any] = {}
    save_outputs: bool = False
    any_task: bool = False
    """For a model that generates nothing, `output_tokens` and `temperature` are dropped and not refused."""
    turns: Annotated[int | str, BeforeValidator(_turns)] | None = None
    """Turns per conversation. In a `RunConfig` it is set if, and only if, the run holds conversations."""
    think_time: Annotated[float | str, BeforeValidator(_think_time)] | None = None
    system_tokens: Annotated[int | str, BeforeValidator(_system_tokens)] = 0
    history: Literal["live", "recorded"] | None = None

    @field_validator("headers")
    @classmethod
    def _refuse_line_breaks(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if not (name + value).isprintable() or not name.isascii() or not name or set(name) & set(": "):
                raise ValueError(f"the header {name!r} has a line break or another character that HTTP forbids")
            if is_secret_name(name):
                remember(value.split()[-1] if value.strip() else None)
        return headers


class LoadConfig(Section):
    """How many requests are sent, when, and for how long."""

    near_names: ClassVar[dict[str, str]] = {key: f"workload.{key}" for key in ("turns", "think_time", "history")}

    concurrency: Annotated[
        Annotated[list[Count | None], Field(min_length=1)] | None, BeforeValidator(_concurrencies)
    ] = None
    """Requests open at once, with one stage per value. None is unlimited. With `rate` or `replay` it is a cap."""
    rate: Annotated[Annotated[list[Positive], Field(min_length=1)] | None, BeforeValidator(as_list)] = None
    users: Annotated[Annotated[list[Count], Field(min_length=1)] | None, BeforeValidator(as_list)] = None
    """Conversations alive at once, with one stage per value. With `rate` or `replay` it is a cap."""
    arrival: Literal["poisson", "constant", "bursty"] = "poisson"
    burstiness: Positive = 0.25
    """The shape of the gamma distribution of gaps between bursty arrivals: 1 is Poisson, and less is burstier."""
    replay: Positive | None = None
    """Send at the dataset's own times, this many times as fast."""
    requests: Count | None = None
    duration: Seconds | None = None
    stop_at: Literal["first", "both"] = "first"
    """Whether a stage ends at the first of `requests` and `duration`, or only when both are reached."""
    until_stable: bool = False
    burst: bool = False
    """Start all slots at once and count every request, instead of measuring the steady state."""
    warmup: Annotated[int, Field(ge=0)] | None = None
    """Requests sent, and not counted, before the first stage."""
    request_timeout: Seconds = 300.0
    workers: Annotated[Count | None, BeforeValidator(lambda value: None if value == "auto" else value)] = None
    """Processes that send the load. None is as many as each stage needs and the machine can spare."""
    pods: Count = 1
    max_error_rate: Share = 0.01
    repeats: Count = 1
    search: bool = False
    search_by: Literal["concurrency", "rate", "users"] = "concurrency"
    target_rate: Positive | None = None
    """The requests per second to size a fleet for, also for conversations. It needs a search."""
    target_users: Count | None = None
    """The conversations alive at once to size a fleet for. It needs a search."""
    price_per_hour: Annotated[float, Field(ge=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _search_by_what_is_given(cls, settings: Any) -> Any:
        """A target rate is sized from random arrivals, which a server holds fewer of than a steady concurrency."""
        if not (isinstance(settings, dict) and settings.get("search")):
            return settings
        if settings.get("target_users"):
            return {"search_by": "users", **settings}
        closed = settings.get("concurrency") or settings.get("users")
        if settings.get("rate") or (settings.get("target_rate") and not closed):
            return {"search_by": "rate", **settings}
        return settings

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.replay and (self.rate or self.search):
            raise ValueError("replay takes its times from the dataset; drop rate and search, or drop replay")
        if self.target_rate and self.target_users:
            raise ValueError("a fleet is sized for one target; drop target_rate or target_users")
        if self.search and self.target_users and (self.rate or self.search_by != "users"):
            raise ValueError("target_users needs a search by users; drop rate and search_by, or give target_rate")
        if None in (self.concurrency or ()) and not (self.rate or self.replay or self.requests):
            raise ValueError("unlimited concurrency sends everything at once; give requests or a rate as well")
        return self


def _objectives(texts: list[str]) -> list[str]:
    return [parse_objective(part).text for text in texts for part in text.split(",")]


def _objective_list(value: object) -> object:
    if isinstance(value, dict):
        signs = {
            name: "" if str(limit)[:1] in "<>" else ">=" if str(name).startswith("valid") else "<"
            for name, limit in value.items()
        }
        return [f"{name}{signs[name]}{limit}" for name, limit in value.items()]
    return [value] if isinstance(value, str) else value


def _server_kind(value: object) -> str:
    named = isinstance(value, dict) and ("url" in value or "name" in value)
    return "running" if named or isinstance(value, AttachConfig) else "launched"


class RunConfig(Section):
    """Everything that one benchmark needs."""

    near_names: ClassVar[dict[str, str]] = {
        key: f"{name}.{key}"
        for name, section in (("load", LoadConfig), ("workload", WorkloadConfig), ("server", ServerConfig))
        for key in section.model_fields
    } | {"url": "server.url"}

    server: Annotated[
        Annotated[ServerConfig, Tag("launched")] | Annotated[AttachConfig, Tag("running")], Discriminator(_server_kind)
    ]
    workload: WorkloadConfig = Field(default_factory=WorkloadConfig)
    load: LoadConfig = Field(default_factory=LoadConfig)
    slo: Annotated[list[str], BeforeValidator(_objective_list), AfterValidator(_objectives)] = []
    preset: str | None = None
    """The name of a preset. Its values are filled in wherever the sections above say nothing."""
    label: Annotated[str, BeforeValidator(str)] | None = None
    """Marks the run in `txi history`. It is no part of the set-up."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, settings: Any) -> Any:
        if not isinstance(settings, dict) or settings.get("preset") is None:
            return settings
        return with_preset({**settings, "preset": str(settings["preset"]).strip().lower()})

    @property
    def objectives(self) -> list[Objective]:
        return [parse_objective(text) for text in self.slo]

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.load.search and not self.slo:
            raise ValueError("search needs a limit to search for; add one such as --slo 'latency.p99<2s'")
        if self.workload.column and not self.workload.dataset:
            raise ValueError("column says where a dataset keeps its fields; give one with --dataset")
        if self.load.replay and not self.workload.dataset:
            raise ValueError("replay needs a trace; give one with --dataset")
        if self.workload.turns == "all" and not self.workload.dataset:
            raise ValueError(
                "only a dataset's conversations have all their turns; give --dataset, or a number of turns"
            )
        return self

    @model_validator(mode="after")
    def _complete_conversations(self) -> Self:
        """Any setting of conversations asks for them. The others are filled in, so that each section stands alone."""
        workload, load = self.workload, self.load
        talks = load.users or load.search_by == "users" or workload.history or workload.think_time is not None
        if not (talks or workload.turns or workload.system_tokens):
            return self
        turns = workload.turns or (1 if not talks else "all" if workload.dataset else DEFAULT_TURNS)
        filled: dict[str, Any] = {}
        if load.search and load.search_by == "concurrency":
            filled["search_by"] = "users"
        if not (load.users or load.rate or load.replay or (load.search and load.search_by == "rate")):
            if None in (load.concurrency or ()):
                raise ValueError("conversations need a number of users or a rate; give --users or --rate")
            filled |= {"users": load.concurrency or (None if load.search else [*DEFAULT_CONCURRENCIES])}
            filled |= {"concurrency": None}
        self.__dict__.update(workload=workload.model_copy(update={"turns": turns}), load=load.model_copy(update=filled))
        return self
