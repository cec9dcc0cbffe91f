"""The plan for a server or its replicas. Engines describe it, runtimes perform it, and neither knows the other."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from txi_backend.core.files import replacing
from txi_backend.core.secrets import mask, mask_args, remember
from txi_backend.core.types import Dialect, Notice
from txi_backend.errors import LaunchError
from txi_backend.serving.facts import Gpu, ModelInfo, Placement


@dataclass(frozen=True)
class Mount:
    source: str
    """An absolute path on the host, or the name of a volume."""
    target: str
    read_only: bool = True


DOWNLOADS = "model-cache"
"""The volume in which an exported server keeps its downloads. It is not txi's, so txi never removes it."""


@dataclass(frozen=True)
class Overlay:
    """A writable stand-in for the model's folder, so that the model itself is never changed."""

    folder: Path
    links: Mapping[str, str]
    """File name to link target, as the server sees it."""
    files: Mapping[str, str]
    """File name to content."""


@dataclass(frozen=True)
class ModelTransfer:
    """A model's or a tokenizer's files, which another machine must have before its server starts."""

    folder: Path
    """Where the files are on this machine, or would be after a download."""
    target: Path
    sizes: Mapping[str, int]
    """The size in bytes by file name. Sizes are 0 unless `repo` is set."""
    repo: str | None = None
    """The Hub repository from which the other machine can download the files itself."""
    commit: str | None = None


DRAIN_S = 120
"""How long a deployed server that is told to stop may take to finish its open requests."""
_EXIT_S = 30
SCRATCH_VARIABLE = "TXI_SCRATCH"
"""Names a private folder that goes with a server, for the files of its `wrapper`. A container uses its own /tmp."""

LONGEST_WORK_S = 7 * 86400.0
"""Every batch job has a time limit, so this one stands for a server that should have none."""


@dataclass(frozen=True)
class Work:
    """What a batch job does. On its node, txi calls `call(reporter=..., **callbacks)`, which plans again there."""

    call: Callable[..., Any] = field(repr=False)
    """It must be possible to pickle it."""
    callbacks: tuple[str, ...]
    expected_s: float | None
    """How long it should take at most, if that is known."""
    serves: bool = False
    """Whether it holds an endpoint, which it announces through the callback `ready`."""
    is_one_of_several: bool = False
    """Whether other jobs of the same command may run at the same time."""


@dataclass(frozen=True)
class Launch:
    engine: str
    runtime: str
    model: ModelInfo
    dialect: Dialect
    image: str | None
    program: tuple[str, ...]
    """A process's command or a container's entrypoint, which `args` follow. If empty, the image's own is kept."""
    args: tuple[str, ...]
    port: int
    """Where the server listens, in its container or on the host."""
    wrapper: tuple[str, ...] = ()
    """A shell script that starts `program`, which is then never empty. See `wrapped`."""
    drain_s: int = DRAIN_S
    publish_host: str = "127.0.0.1"
    publish_port: int | None = None
    """None lets the daemon pick."""
    health_path: str = "/health"
    env: Mapping[str, str] = field(default_factory=dict)
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """More variables for the server, whose values are never shown."""
    unset_env: tuple[str, ...] = ()
    """Variables of the host that a process must not inherit. They are dropped before `env` is added."""
    optional_env: tuple[str, ...] = ()
    """Variables that an export passes on by name, if they are set where it runs."""
    startup_timeout_s: float = 1200.0
    """How long an export's health check lets the server take to start."""
    api_key: str | None = field(default=None, repr=False)
    mounts: tuple[Mount, ...] = ()
    folders: tuple[Path, ...] = ()
    """Writable folders of txi's own that must exist before the start."""
    overlay: Overlay | None = None
    placement: Placement = field(default_factory=Placement)
    cdi: bool = False
    """Whether to request NVIDIA GPUs by their Container Device Interface names."""
    open_files: int | None = None
    """The container's open-file limit. None keeps the daemon's default."""
    shm_size: str | None = None
    memory_limit: str | None = None
    transfers: tuple[ModelTransfer, ...] = ()
    """Empty if the server shares this machine's files. Otherwise `mounts` and `overlay` refer to the other machine."""
    replicas: int = 1
    """How many such servers run. The other fields describe the first."""
    members: tuple["Launch", ...] = ()
    """The launch of each replica, where txi and not a cluster places them."""
    front: "Launch | None" = None
    """The router, which is then the only part that is published."""
    routing: str | None = None
    admits: int | None = None
    """For a router, how many open requests it allows each replica, if the engine cannot limit that itself."""
    runtime_config: Any = None
    """The section of the config that has the runtime's name, such as `kubernetes`, if there is one."""
    work: Work | None = None
    """What to submit, for a runtime that `submits`."""
    tokens_per_s_bound: float | None = None
    """The most that the GPUs' memory bandwidth allows one stream, if they are known cards."""
    sized: Mapping[str, int | str] = field(default_factory=dict)
    """The settings that txi chose for the load and the memory, with which an endpoint gets the same launch.

    A flag without a setting of its own is `engine_args.NAME`.
    """
    context_tokens: int | None = None
    """The longest request that the plan expects the server to take."""
    notes: tuple[str, ...] = ()
    """The choices that txi made for the user, with the reasons."""
    warnings: tuple[Notice, ...] = ()

    @property
    def stop_s(self) -> int:
        """How long after SIGTERM a deployed server is killed."""
        return self.drain_s + _EXIT_S

    @property
    def gpu_count(self) -> int:
        """How many GPUs all replicas take together."""
        return self.placement.count * self.replicas

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs of all replicas, where they are known."""
        return tuple(gpu for member in self.members or [self] for gpu in member.placement.gpus)


def wrapped(launch: Launch) -> Launch:
    """The launch as a runtime performs it, with its wrapper in front of its program."""
    return replace(launch, wrapper=(), program=(*launch.wrapper, *launch.program))


def health_script(launch: Launch) -> str:
    """A Bash command that succeeds if the server is healthy, and needs no HTTP client."""
    request = f"GET {launch.health_path} HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n"
    return f'{{ printf "{request}" >&3 && head -n 1 <&3 | grep -q " 200"; }} 3<>/dev/tcp/127.0.0.1/{launch.port}'


def make_workspace(launch: Launch) -> None:
    """Create the folders and the overlay that the launch needs on this machine."""
    for folder in launch.folders:
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    if launch.overlay and not launch.transfers:
        write_overlay(launch.overlay)


def write_overlay(overlay: Overlay) -> None:
    """Create the overlay. This is safe while another launch creates or uses the same one."""
    with _writing(overlay.folder):
        for name in (*overlay.links, *overlay.files):
            (overlay.folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, target in overlay.links.items():
            with suppress(FileExistsError):
                (overlay.folder / name).symlink_to(target)
        for name, content in overlay.files.items():
            with replacing(overlay.folder / name) as file:
                file.write(content.encode())


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"cannot write to {folder}: {error.strerror}. Set TXI_CACHE to a folder of your own that has room."
        ) from None


def masked_args(launch: Launch) -> list[str]:
    remember(launch.api_key, *launch.secret_env.values())
    return mask_args(launch.args)


def secret_args(launch: Launch) -> dict[int, str]:
    """The positions of the arguments that hold a secret, each with the variable from which an export takes it."""
    pairs = enumerate(zip(launch.args, masked_args(launch), strict=True))
    return {at: f"TXI_ARGUMENT_{at}" for at, (word, shown) in pairs if word != shown}


def explained_args(launch: Launch) -> list[str]:
    """Each variable of `secret_args`, with the whole argument that it has to hold."""
    shown = masked_args(launch)
    return [f"{key} (the argument {shown[at]} after {shown[at - 1]})" for at, key in secret_args(launch).items()]


def exported_args(launch: Launch, escape: Callable[[str], str], reference: str) -> list[str]:
    """The escaped arguments for an export. A secret one becomes `reference`, with its variable in place of the %s."""
    hidden = secret_args(launch)
    return [reference % hidden[at] if at in hidden else escape(word) for at, word in enumerate(launch.args)]


def masked_env(launch: Launch) -> dict[str, str]:
    return {name: mask(value) for name, value in launch.env.items()}


def by_flag(words: Sequence[str]) -> list[list[str]]:
    """Split a command line into groups, each a flag with the words that follow it."""
    lines: list[list[str]] = []
    for word in words:
        if not lines or word.startswith("--"):
            lines.append([])
        lines[-1].append(word)
    return lines


def csv_row(fields: Sequence[str]) -> str:
    """Join fields as one line of CSV, which is how Docker and Apptainer read --mount."""
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
