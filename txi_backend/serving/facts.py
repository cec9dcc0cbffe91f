"""What txi learns about the host and the model before it plans. It looks once, and passes the facts on as values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from txi_backend.core.types import TASK_KINDS, Notice, TaskKind

Vendor = Literal["nvidia", "amd"]
Core = tuple[int, ...]
"""The numbers of the CPUs that are one core's threads."""
OPEN_FILES = 524288
"""The open-file limit that txi asks for, since each connection is an open file. It is systemd's usual maximum."""


@dataclass(frozen=True)
class Gpu:
    index: int
    """In HIP or NVML order, after the host's visibility variables."""
    vendor: Vendor
    name: str
    arch: str | None
    """`gfx942`, or a compute capability such as `9.0`."""
    uuid: str | None
    pci_address: str | None
    render_node: str | None
    memory_bytes: int | None
    used_bytes: int | None = None
    holders: tuple[str, ...] = ()
    """The processes that use it, described for the user."""
    host_index: int | None = None
    """`index` as it would be with no visibility variable set."""
    mig: int | None = None
    """Which MIG instance this is. The instances of a card share its `index`."""
    integrated: bool = False
    groups: tuple[str, ...] = ()
    """The numeric groups that own its device nodes."""
    denied: str | None = None
    """Why this user's processes cannot open it, with the remedy. Containers of a root daemon still can."""
    assumed: bool = False
    """It does not exist: the user asked for a plan on such a GPU."""
    driver_cuda: tuple[int, int] | None = None
    """The newest CUDA version that its NVIDIA driver supports."""
    shares_power: bool = False
    """Whether it is one of a card's two dies, as on an MI250. The first die reports the power of both."""
    link_group: int | None = None
    """Equal for GPUs that NVLink or Infinity Fabric joins."""
    numa_node: int | None = None

    @property
    def number(self) -> str:
        """What `device_ids` calls it: its index, or `GPU:INSTANCE` for a MIG instance."""
        return str(self.index) if self.mig is None else f"{self.index}:{self.mig}"

    @property
    def key(self) -> str:
        """An identifier of this GPU on this machine that does not depend on the visibility variables."""
        return self.render_node or self.uuid or str(self.index)


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    problems: tuple[str, ...] = ()
    """Why a GPU that the host seems to have is not listed or cannot be used, each with its remedy."""
    notes: tuple[str, ...] = ()
    """Notes on GPUs that someone chose to hide: masked, not passed into this container, or left without a driver."""


@dataclass(frozen=True)
class Placement:
    """The GPUs that a launch takes, and how each runtime hands them over. `vendor` is None for the CPU."""

    vendor: Vendor | None = None
    gpus: tuple[Gpu, ...] = ()
    """Empty on a host whose GPUs txi cannot see."""
    count: int = 0
    """How many GPUs the server gets; 1 where that cannot be known."""
    request_ids: tuple[str, ...] = ()
    """The ids for an NVIDIA device request, as UUIDs if known. `("all",)` is every GPU; if empty, `count` decides."""
    devices: tuple[str, ...] = ()
    """Device nodes as Docker takes them: `HOST` or `HOST:CONTAINER[:MODE]`."""
    groups: tuple[str, ...] = ()
    container_env: Mapping[str, str] = field(default_factory=dict)
    process_env: Mapping[str, str] = field(default_factory=dict)
    """Replaces all of the host's visibility variables for a child process."""
    cpus: tuple[int, ...] = ()
    """The CPUs to which a replica that has no GPU is confined."""
    warnings: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Daemon:
    """A container engine that answered."""

    address: str
    version: str
    arch: str
    """`amd64` or `arm64`."""
    podman: bool = False
    rootless: bool = False
    remote: bool = False
    cdi: bool = False
    """Whether it is a Podman that accepts CDI device requests. Podman does not list its CDI devices."""
    cdi_devices: frozenset[str] = frozenset()
    """The CDI devices that Docker has found, such as `nvidia.com/gpu=0`. Docker lists them from version 28.2."""
    nvidia_runtime: bool = False
    open_files: int | None = OPEN_FILES
    """The open-file limit that it can give a container. None if that is unknown, as on another machine."""
    in_vm: bool = False
    """Whether it runs in Docker Desktop's VM, which has no GPUs. False under WSL, which does have NVIDIA's."""


@dataclass(frozen=True)
class Host:
    inventory: Inventory
    arch: str
    """The architecture of the machine that runs the server: `amd64` or `arm64`."""
    daemon: Daemon | None
    environ: Mapping[str, str] = field(repr=False)
    cache: Path
    claimed: frozenset[str] = frozenset()
    """The keys of the GPUs that other txi launches hold, even if they have not loaded anything yet."""
    free_port: int = 0
    """A free port for a server that runs as a process."""
    spare_port: int = 0
    """A second free port, on which the shards of such a server coordinate."""
    replica_ports: tuple[int, ...] = ()
    """Two more free ports for each replica."""
    cores: tuple[Core, ...] = ()
    """The cores that the server may use, if it runs on this machine."""
    runs_image_files: bool = False
    """Whether a program that runs images without a daemon, such as Apptainer, is installed."""
    local_cache: Path | None = None
    """Where the engines' caches go, if `cache` is on a network file system."""
    has_generic_images: bool = False
    """Whether it has only the images that another machine fetched for it, without knowing its GPUs' generation."""
    memory_bytes: int | None = None
    """The main memory of the machine that runs the server, if that is this one."""

    @property
    def assumed(self) -> bool:
        """Whether this is a host that the user described, and not this machine."""
        return any(gpu.assumed for gpu in self.inventory.gpus)


@dataclass(frozen=True)
class ModelInfo:
    """A model as its metadata describes it. The paths say where it is or, once fetched, will be."""

    name: str
    """The name that the user gave, which the server should use too."""
    source: Literal["hub", "folder", "no_weights", "merge"]
    task: str
    revision: str | None
    """The commit, for a model from the Hub."""
    root: Path
    """The folder to mount."""
    path: Path
    """The model's folder or GGUF file, in or equal to `root`."""
    weights: Literal["safetensors", "bin", "gguf", "onnx", "tensorrt"]
    files: tuple[str, ...] = ()
    """The files that serving needs, relative to the model's folder."""
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Its `config.json`, `generation_config.json`, `tokenizer_config.json` and quantization files, by file name."""
    linked: tuple[Path, ...] = ()
    """Folders outside `root` that its symbolic links lead to."""
    tokenizer: "ModelInfo | None" = None
    """A separate tokenizer."""
    chat_template: str | None = None
    """The text of `chat_template.jinja`, which TGI does not read."""
    warnings: tuple[Notice, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The size in bytes of each of `files`, where known."""
    stored_dtype: str | None = None
    """The type of most of the data in its largest safetensors file, such as `BF16`."""
    quantization: str | None = None
    """The checkpoint's quantization format as engines name it, such as `fp8`, `awq`, `modelopt_fp4` or `gguf`."""
    draft_model: "ModelInfo | None" = None
    """The model that guesses its tokens, for speculative decoding."""

    @property
    def parts(self) -> "tuple[ModelInfo, ...]":
        """All that the server reads: the model, and any separate tokenizer and draft model."""
        return tuple(filter(None, (self, self.tokenizer, self.draft_model)))

    @property
    def architectures(self) -> tuple[str, ...]:
        """The class names in `config.json`, such as `LlamaForCausalLM`. A GGUF model has none."""
        names = self.configs.get("config.json", {}).get("architectures")
        return tuple(map(str, names)) if isinstance(names, list) else ()

    @property
    def model_type(self) -> str | None:
        """The outermost `model_type` in `config.json`, or a GGUF model's `general.architecture`."""
        kind = self.configs.get("config.json", {}).get("model_type")
        kind = kind or self.configs.get("gguf", {}).get("general.architecture")
        return str(kind) if kind else None

    @property
    def job(self) -> TaskKind:
        return TASK_KINDS[self.task]
