"""The table of runtimes. Code outside this package reads a runtime's traits and never compares its name.

To add one, subclass `base.Runtime` and `instance.Instance`, add a row here, and add the name to the config.
"""

import os
import pkgutil
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace

from txi_backend.config.server import SIF, ServerConfig
from txi_backend.core.files import cache_dir
from txi_backend.errors import InputError
from txi_backend.serving.devices.cores import usable_cores
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.facts import Host, Inventory
from txi_backend.serving.runtimes.base import Runtime
from txi_backend.serving.runtimes.process import free_port


@dataclass(frozen=True)
class Traits:
    """How a runtime differs from a plain process on this machine."""

    name: str
    implementation: str
    """The `Runtime` class, as `module:Class` in this package. It is imported only when it is used."""
    uses_image: bool = False
    """The server has an image's files and environment, and sees the host's folders only as mounts."""
    uses_daemon: bool = False
    """A container engine runs the server, so `Host.daemon` applies to it."""
    own_network: bool = False
    """The server's ports are private until the runtime publishes one. Otherwise it binds the host's own address."""
    own_devices: bool = False
    """The server sees only the GPUs that it is handed. Otherwise visibility variables choose among the host's."""
    limits_memory: bool = False
    """The runtime applies `memory_limit` and `shm_size`."""
    raises_open_files: bool = True
    """The runtime can raise the server's limit on open files, and so on connections."""
    shares_files: bool = True
    """The server's machine has this machine's folders. Otherwise the model is transferred to it."""
    sees_gpus: bool = True
    """The server gets this machine's GPUs, so txi can choose among them."""
    scheduled: bool = False
    """A scheduler picks the machine and the GPUs, so variants can run in parallel without disturbing each other."""
    submits: bool = False
    """txi itself has to run on the server's machine, in a batch job (`Launch.work`). Inside that job, this is false."""
    shares_host: bool = False
    """Other users log in to the server's machine, so even an endpoint on loopback gets an API key."""
    runs_entrypoint: bool = True
    """It can start an image's own entrypoint. Otherwise the launch names the engine's program."""
    enforces_lifetime: bool = False
    """The runtime itself ends an endpoint that has expired or is idle."""
    runs_load: bool = False
    """A benchmark's load is sent from beside the server (`Instance.load_channels`), not from this machine."""
    formats: tuple[str, ...] = ()
    """The formats that `Runtime.export` and `Runtime.deployment` write."""
    portable: bool = False
    """Its deployments are meant for any machine, so the server itself downloads a Hub model."""

    def load(self) -> type[Runtime]:
        found: type[Runtime] = pkgutil.resolve_name(f"{__name__}.{self.implementation}")
        return found


PROCESS = Traits("process", "process:ProcessRuntime")
DOCKER = Traits(
    "docker",
    "docker.runtime:DockerRuntime",
    uses_image=True,
    uses_daemon=True,
    own_network=True,
    own_devices=True,
    limits_memory=True,
    formats=("docker", "compose"),
    portable=True,
)
KUBERNETES = Traits(
    "kubernetes",
    "kubernetes.runtime:KubernetesRuntime",
    uses_image=True,
    own_network=True,
    own_devices=True,
    limits_memory=True,
    shares_files=False,
    sees_gpus=False,
    scheduled=True,
    enforces_lifetime=True,
    runs_load=True,
    raises_open_files=False,
    formats=("kubernetes",),
    portable=True,
)
APPTAINER = Traits("apptainer", "apptainer:ApptainerRuntime", uses_image=True)
SLURM = Traits(
    "slurm",
    "slurm.runtime:SlurmRuntime",
    uses_image=True,
    sees_gpus=False,
    scheduled=True,
    submits=True,
    shares_host=True,
    enforces_lifetime=True,
    formats=("sbatch",),
)
RUNTIMES = {traits.name: traits for traits in (PROCESS, DOCKER, KUBERNETES, APPTAINER, SLURM)}


def traits_of(name: str) -> Traits:
    """The traits of the runtime with this name. `auto` is Docker, which the planner may replace with a process."""
    if name == "auto":
        return DOCKER
    if name not in RUNTIMES:
        raise InputError(f"there is no runtime named {name!r}. Use one of: {', '.join(RUNTIMES)}.")
    return RUNTIMES[name]


def traits_for(config: ServerConfig, environ: Mapping[str, str] = os.environ) -> Traits:
    """The traits of the config's runtime, before txi has looked at the host."""
    if config.runtime == "auto" and (config.image or "").endswith(SIF):
        return APPTAINER
    traits = traits_of(config.runtime)
    return replace(traits, **traits.load().trait_changes(config, environ)) if traits.submits else traits


def traits_on(config: ServerConfig, host: Host) -> Traits:
    """The traits of the config's runtime on the observed host, whose container engine may be absent or remote."""
    traits = traits_for(config, host.environ)
    if _lacks_daemon(config, host) and host.runs_image_files:
        return APPTAINER
    if traits.own_network and (config.image or "").endswith(SIF):
        raise InputError(f"{traits.name} cannot run a {SIF} file. Use --runtime apptainer, or name another image.")
    remote = traits.uses_daemon and host.daemon and host.daemon.remote
    return replace(traits, shares_files=False, sees_gpus=False) if remote else traits


def asks_for_image(config: ServerConfig) -> bool:
    """Whether the config names an image or a GPU, so that `auto` must not fall back to the built-in server."""
    gpu = config.device in ("cuda", "rocm") or config.device_ids is not None or config.gpus or config.devices
    return bool(gpu or config.image)


def _lacks_daemon(config: ServerConfig, host: Host) -> bool:
    """Whether `auto` has to run an image, and no container engine answers or was named."""
    has_daemon = host.daemon or host.environ.get("DOCKER_HOST")
    return config.runtime == "auto" and asks_for_image(config) and not has_daemon


def open_runtime(name: str, address: str = "") -> Runtime | None:
    """Connect to the named runtime at this `Runtime.address`. Return None if nothing answers there."""
    return traits_of(name).load().open(address)


def exporter_of(form: str) -> Traits | None:
    """The runtime whose launches are exported in this format."""
    return next((traits for traits in RUNTIMES.values() if form in traits.formats), None)


def observe(config: ServerConfig) -> tuple[Host, dict[str, Runtime]]:
    """Look at this machine. Return the facts to plan with, and by name the usable runtimes that answer."""
    needs_no_container = config.runtime == "auto" and config.engine == "builtin" and not config.image
    wanted = [PROCESS if needs_no_container else traits_for(config)]
    arch = "arm64" if platform.machine() in ("aarch64", "arm64") else "amd64"
    host = Host(Inventory(), arch, None, dict(os.environ), cache_dir())
    if wanted[0].sees_gpus:
        inventory = discover(config.host_root, os.environ)
        host = replace(host, inventory=inventory, free_port=free_port(), spare_port=free_port())
        host = replace(host, memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        if config.replicas > 1 or config.max_concurrent_requests:  # Either may put the servers behind a router.
            ports = tuple(free_port() for _ in range(2 * config.replicas))
            host = replace(host, replica_ports=ports, cores=usable_cores())
        wanted.insert(0, PROCESS)  # Its servers may hold GPUs, and it is the fallback of `auto`.
    if config.runtime == "auto" and asks_for_image(config) and APPTAINER not in wanted:
        wanted.append(APPTAINER)
    runtimes = {}
    for traits in wanted:
        host, runtime = traits.load().observe(config, host)
        if runtime:
            runtimes[traits.name] = runtime
    return host, runtimes
