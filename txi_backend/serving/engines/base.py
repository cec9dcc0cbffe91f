"""The description of an engine: facts for choosing it, and a function that fills in a draft of its launch.

An engine takes from the draft each setting that it honours. The planner refuses or warns about every one left,
so no setting can be silently dropped.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from txi_backend.config.deployed import UNCAPPED
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand, Dialect, Notice, TaskKind
from txi_backend.errors import InputError
from txi_backend.protocols.servers import SERVERS
from txi_backend.serving.engines.knobs import Knob, Situation
from txi_backend.serving.engines.support import Support
from txi_backend.serving.facts import Gpu, ModelInfo, Placement, Vendor
from txi_backend.serving.launch import DRAIN_S
from txi_backend.serving.models.budget import EngineMemory, flag_name
from txi_backend.serving.models.fit import context_length
from txi_backend.serving.mounts import ModelMounts

Flags = dict[str, str | None]
"""The value of each flag, which is None for a switch that takes no value."""

OWN_SAMPLING_NOTE = "The sampling defaults in the model's generation_config.json are off, so only txi's settings apply."
_TEMPLATE_TOKENS = 256


@dataclass(frozen=True)
class Hardware:
    """The CPU and GPUs that an image must run on."""

    arch: str
    vendor: Vendor | None = None
    gpu_archs: frozenset[str] = frozenset()
    """The GPUs' architectures, such as 9.0 or gfx942. It is empty if they are unknown."""
    driver_cuda: tuple[int, int] | None = None
    """The newest CUDA version that the NVIDIA driver supports, if that is known."""

    @property
    def capabilities(self) -> set[float]:
        return {float(arch) for arch in self.gpu_archs} if self.vendor == "nvidia" else set()

    def __str__(self) -> str:
        if self.vendor is None:
            return f"an {self.arch} CPU"
        archs = ", ".join(sorted(self.gpu_archs))
        if self.vendor == "nvidia":
            gpus = f"NVIDIA GPUs of compute capability {archs}" if archs else "NVIDIA GPUs"
        else:
            gpus = f"AMD GPUs (ROCm, {archs})" if archs else "AMD GPUs (ROCm)"
        return gpus if self.arch == "amd64" else f"{gpus} on {self.arch}"


@dataclass
class Draft:
    """An unfinished launch, to which an engine adds its flags, variables and notes."""

    title: str
    settings: dict[str, Any]
    """The user's settings that nothing has taken yet."""
    checkpoint: ModelMounts
    hardware: Hardware
    shards: int
    demand: Demand | None
    in_container: bool
    """It runs from an image, with that image's files."""
    own_network: bool
    """Its ports cannot clash with those of other servers on the host."""
    address: str
    port: int
    spare_port: int
    cache: PurePosixPath
    """A writable folder that is kept between launches, under the path by which the server sees it."""
    user_flags: Mapping[str, str] = field(default_factory=dict)
    """The flags in `engine_args`, under txi's names for them, each with the word that follows it."""
    user_env: Mapping[str, str] = field(default_factory=dict)
    """The variables in `environment`."""
    pinned: bool = False
    """It runs from the image that txi pins, and not from the user's own image or program."""
    entrypoint: tuple[str, ...] = ()
    """If set, this replaces the image's own entrypoint."""
    wrapper: tuple[str, ...] = ()
    """A script from `wrappers` that starts the server. An image then needs `entrypoint` too."""
    drain_s: int = DRAIN_S
    health_path: str = "/health"
    positional: list[str] = field(default_factory=list)
    flags: Flags = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)
    """Flags that `engine_args` may not replace, and the setting that decides each."""
    env: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """The note for each flag or variable that txi chose. It is dropped if the user replaces that choice."""
    warnings: list[Notice] = field(default_factory=list)
    mapped: dict[str, str] = field(default_factory=dict)
    """The setting that each flag of `map` stands for."""
    gpus: tuple[Gpu, ...] = ()
    """The chosen GPUs, where they are known."""
    room_tokens: int | None = None
    """The longest request for which the KV cache has room, if that is known."""
    longest_request: int | None = None
    """A limit on a request's length that the flags set, beside the model's context and `max_total_tokens`."""

    @property
    def measures(self) -> bool:
        """Whether a benchmark measures this server, so that only txi's settings may shape its replies."""
        return bool(self.demand and self.demand.measures)

    @property
    def model(self) -> ModelInfo:
        return self.checkpoint.model

    def take(self, setting: str) -> Any:
        """Remove a setting and return the user's value, or None. The caller must then honour it."""
        return self.settings.pop(setting, None)

    def put(self, flag: str, value: object = True, *, owner: str | None = None) -> None:
        """Add a flag. True is a bare switch; False and None add nothing; 0 is a value."""
        if value is None or value is False:
            return
        self.flags[flag] = None if value is True else str(value)
        if owner:
            self.owners[flag] = owner

    def map(self, **flags: str) -> None:
        """Pass each named setting on unchanged, under the engine's flag for it."""
        for setting, flag in flags.items():
            self.put(flag, self.take(setting), owner=setting)
            self.mapped[flag] = setting

    def choose(self, setting: str, flag: str, values: Collection[str], **aliases: str) -> str | None:
        """Pass a setting on if the engine accepts its value, and refuse it otherwise."""
        if (given := self.take(setting)) is None:
            return None
        value = aliases.get(given, str(given))
        if value not in values:
            raise InputError(
                f"{self.title} has no {setting} {given}. Use one of {', '.join(values)}, "
                f"leave {setting} out, or choose another engine."
            )
        self.put(flag, value, owner=setting)
        return value

    def flag_value(self, flag: str) -> str | None:
        """The value that a flag will have, from `engine_args` or else from txi."""
        given = (value for name, value in self.user_flags.items() if flag_name(name) == flag_name(flag))
        return next(given, None) or self.flags.get(flag)

    def is_replaced(self, flag: str) -> bool:
        """Whether `engine_args` has this flag, in any spelling or negated."""
        names = (flag_name(each).removeprefix("no-") for each in (flag, *self.user_flags))
        return next(names) in set(names)

    def name_model(self, flag: str, special: str = "") -> None:
        """Set the name that clients send. `special` is a character that has a meaning of its own in such a name."""
        if (name := self.take("served_name")) and special and special in name:
            raise InputError(f"{self.title} gives {special!r} a meaning of its own in a name. Change served_name.")
        usual = self.model.name.replace(special, "-") if special else self.model.name
        self.put(flag, name or usual, owner=name and "served_name")
        self.mapped[flag] = "served_name"

    def pin_revision(self, flag: str, model: ModelInfo | None = None) -> None:
        """Name the commit of the model, or of this tokenizer, if the server downloads it itself."""
        if self.checkpoint.is_downloaded(model := model or self.model):
            self.put(flag, model.revision, owner="revision")

    def write_at_start(self, name: str, content: str, entrypoint: tuple[str, ...]) -> str:
        """Have the container write a small file before it runs `entrypoint`, and return the file's path."""
        self.env["TXI_FILE"] = content
        self.entrypoint = ("sh", "-c", f'printf %s "$TXI_FILE" > /tmp/{name} && exec "$@"', "sh", *entrypoint)
        return f"/tmp/{name}"

    def listen(self, host_flag: str) -> None:
        self.put(host_flag, self.address, owner="host")
        self.put("--port", self.port, owner="ports")

    def make_room(self, flag: str, needed: int | None, default: int) -> None:
        """Raise a limit that the benchmark would run into, unless the user set it."""
        if needed is not None and needed > default and flag not in self.flags:
            self.put(flag, needed)
            self.reasons[flag] = f"{flag} is {needed}, so that this limit does not hold the load back."

    def limit_context(self, tokens: int) -> None:
        self.longest_request = min(tokens, self.longest_request or tokens)

    def limit_to_step(self, flag: str, default: int | None = None) -> None:
        """For an engine that cannot split a prompt over several steps, so that a step limits the context."""
        given = self.flag_value(flag) or ""
        if not (step := int(given) if given.isdecimal() else default):
            return
        self.limit_context(step)
        if self.demand and step < min(longest := self.demand.total_tokens or 0, self.context or longest):
            problem = f"{self.title} reads a prompt in one step of {step:,} tokens, and requests have {longest:,}."
            self.warnings.append(Notice("step_too_short", f"{problem} Raise max_batch_tokens."))

    def refuse_if_pinned(self, code: str, problem: str) -> None:
        """Refuse what the pinned version is known to get wrong. Another version may differ, so it gets a warning."""
        if self.pinned:
            raise InputError(problem)
        self.warnings.append(Notice(code, problem))

    def prefix_caching(self, switch: str) -> bool | None:
        """Whether to turn prefix caching on or off. None keeps the engine's default, which is on.

        The user's setting wins. Otherwise it is off for a benchmark, unless the prompts share prefixes.
        `switch` is the flag or variable that the caller will set.
        """
        asked: bool | None = self.take("prefix_caching")
        if asked is None and self.demand and self.demand.shared_prefixes:
            self.reasons[switch] = "Prefix caching is left on, since the prompts share prefixes."
            return None
        if asked is None and self.measures:
            self.reasons[switch] = "Prefix caching is off, so that no prompt skips its prefill."
            return False
        if asked is not None:
            self.owners[switch] = "prefix_caching"
        return asked

    @property
    def concurrency(self) -> int | None:
        """The most inputs that the benchmark has open at once, where it has a cap."""
        return self.demand.concurrency * self.demand.batch_size if self.demand and self.demand.concurrency else None

    @property
    def queue_slots(self) -> int | None:
        """How many requests to admit: twice the concurrency, since one can arrive before the last is released."""
        if self.demand is None:
            return None
        return 2 * self.concurrency if self.concurrency else UNCAPPED

    @property
    def request_tokens(self) -> int | None:
        """The benchmark's longest request, with room for a chat template, within the model's context."""
        if not self.demand or not self.demand.total_tokens:
            return None
        needed = self.demand.total_tokens + _TEMPLATE_TOKENS
        return min(needed, self.context or needed)

    @property
    def payload_bytes(self) -> int | None:
        """A generous size for the benchmark's largest request body."""
        return self.demand.batch_size * (self.demand.total_tokens or 512) * 16 if self.demand else None

    @property
    def context(self) -> int | None:
        return context_length(self.model)

    @property
    def architecture(self) -> Mapping[str, Any]:
        """`config.json`, with the language model's part of a multimodal one laid over it."""
        config = self.model.configs.get("config.json", {})
        text = config.get("text_config")
        return {**config, **text} if isinstance(text, dict) else config


@dataclass(frozen=True)
class Engine:
    """How to launch one engine."""

    name: str
    title: str
    version: str
    describe: Callable[[Draft], None]
    """Turns the settings into the engine's flags and variables."""
    image: Callable[[Hardware], str | None]
    """The pinned image, or None where none is published."""
    image_names: tuple[str, ...]
    """Words that identify this engine in the name of an image."""
    program: tuple[str, ...]
    jobs: Mapping[TaskKind, Dialect]
    weights: tuple[str, ...]
    port: int
    """The port that it listens on in a container."""
    support: Callable[[ModelInfo, Vendor | None, bool], Support] | None = None
    """Whether the pinned version loads a model, given the GPUs' vendor and trust_remote_code."""
    lacks: Callable[[ServerConfig], str | None] = lambda config: None
    """What a config asks for that it cannot do, so that the automatic choice takes another engine."""
    knobs: Callable[[Situation], Iterable[Knob]] = lambda situation: ()
    """The settings that `txi tune` tries for this model on this hardware."""
    defaults: Callable[[ModelInfo, Placement], Mapping[str, object]] = lambda model, placement: {}
    """The flags and variables whose default is known exactly. Spelling out such a value changes nothing."""
    is_rival: bool = True
    """Whether `txi tune` tries it in place of another engine."""
    cuda_major: int | None = None
    """The CUDA version that its pinned NVIDIA images are built on, which the host's driver must support."""
    entrypoint: tuple[str, ...] = ()
    """What starts the server in its images. It is empty if they start it themselves."""
    key_variable: str | None = None
    """The environment variable from which it reads its API key."""
    reads_env: str = ""
    """A pattern for the variables that it reads as flags. A process does not inherit them, so that the plan holds."""
    raises_open_files: bool = False
    """Whether it raises its own limit on open files."""
    cache_target: str = "/txi-cache"
    """Where its cache folder is mounted in a container."""
    multi_gpu: bool = True
    memory: EngineMemory = field(default_factory=EngineMemory)
    shm_size: str | None = None
    word_separator: str = "-"
    list_separator: str | None = None
    """What joins the items of a list in `engine_args`. With None, each item is a separate argument."""
    valued_switches: tuple[str, ...] = ()
    """Flags that take `true` or `false`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names of the flags that txi sets."""
    splits_arguments: bool = False
    """Its images split every argument at spaces."""

    @property
    def counts_requests(self) -> bool:
        """Whether its metrics show when it is in use, which an idle timeout needs."""
        return bool(SERVERS[self.name].activity_counters)
