"""What a launch asks of a container engine, and the same as a `docker run` command or a Compose file.

An export contains only the names of secrets, and takes their values from the environment of whoever runs it.
"""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from txi_backend.config.server import ServerConfig
from txi_backend.core.secrets import mask
from txi_backend.errors import InputError
from txi_backend.serving import router
from txi_backend.serving.facts import OPEN_FILES, Daemon, Host, Placement
from txi_backend.serving.launch import (
    DOWNLOADS,
    Launch,
    Mount,
    by_flag,
    csv_row,
    exported_args,
    health_script,
    make_workspace,
    masked_env,
    wrapped,
)
from txi_backend.serving.lease import default_name

_LIST_FLAGS = {"devices": "--device", "group_add": "--group-add", "security_opt": "--security-opt"}
_RESTART = "unless-stopped"
_LOG_LIMITS = {"max-size": "256m", "max-file": "2"}


def adapt(launch: Launch, config: ServerConfig, host: Host) -> Launch:
    if host.daemon:
        _check_podman(host.daemon, launch.publish_host, config.volumes or {})
    open_files = host.daemon.open_files if host.daemon else OPEN_FILES  # Docker 29's default is only 1,024.
    return replace(launch, cdi=needs_cdi(host.daemon, launch.placement), open_files=open_files)


def host_options(launch: Launch) -> dict[str, Any]:
    """The container's settings that have the same name and form in the Docker SDK and in Compose."""
    return {
        "init": True,
        "devices": list(launch.placement.devices),
        "group_add": list(launch.placement.groups),
        # ROCm places memory by NUMA node, with system calls that Docker's default profile filters out.
        "security_opt": ["seccomp=unconfined"] if launch.placement.vendor == "amd" else [],
        "shm_size": launch.shm_size,
        "mem_limit": launch.memory_limit,
    }


def cpu_list(launch: Launch) -> str | None:
    return ",".join(map(str, launch.placement.cpus)) or None


def gpu_request(launch: Launch) -> dict[str, Any]:
    """The request for NVIDIA GPUs: a `driver`, with `device_ids` or a `count` (-1 is all). Empty for other devices."""
    ids, count = launch.placement.request_ids, launch.placement.count
    if launch.placement.vendor != "nvidia":
        return {}
    if launch.cdi:
        return {"driver": "cdi", "device_ids": _cdi_names(launch.placement)}
    which = {"count": -1 if ids else count} if ids in ((), ("all",)) else {"device_ids": list(ids)}
    return {"driver": "nvidia", "capabilities": [["gpu"]], **which}


def mount_fields(mount: Mount) -> dict[str, Any]:
    return {"type": "bind" if mount.source.startswith("/") else "volume", **asdict(mount)}


def _cdi_names(placement: Placement) -> list[str]:
    return [f"nvidia.com/gpu={name}" for name in placement.request_ids or range(placement.count)]


def needs_cdi(daemon: Daemon | None, placement: Placement) -> bool:
    """Whether to request NVIDIA GPUs by CDI name. Otherwise the request goes to Docker's `nvidia` driver."""
    if daemon is None or placement.vendor != "nvidia":
        return False
    if daemon.podman and not daemon.cdi:
        raise InputError(
            f"Podman {daemon.version} would start the server without its NVIDIA GPU, since it takes no CDI request. "
            "Use Podman 5.4 or later with a spec from `nvidia-ctk cdi generate`, or Docker, or --runtime process."
        )
    return daemon.podman or (not daemon.nvidia_runtime and daemon.cdi_devices.issuperset(_cdi_names(placement)))


def _check_podman(daemon: Daemon, address: str, volumes: Mapping[str, object]) -> None:
    """Refuse what Podman would accept and then get wrong."""
    if not daemon.podman or daemon.remote:
        return
    if ":" in address and not daemon.rootless:
        raise InputError(
            f"Podman does not forward this machine's IPv6 connections to a container, so {address} would never "
            "answer. Use an IPv4 address, such as --host 127.0.0.1 or --host 0.0.0.0."
        )
    for source in volumes:
        with suppress(PermissionError):  # The daemon may see more than this user does.
            if ("/" in source or source.startswith(".")) and not Path(source).exists():
                raise InputError(f"The volume source {source} does not exist. Check `volumes`, or create it first.")


def export(form: str, launches: Sequence[Launch]) -> str:
    for launch in launches:
        make_workspace(launch)  # The export mounts these folders.
    return compose_file(launches) if form == "compose" else "\n\n".join(map(docker_command, launches)) + "\n"


def docker_command(launch: Launch, lifetime: Sequence[Sequence[str]] = ()) -> str:
    """The launch as a `docker run` command for a POSIX shell. The options in `lifetime` replace `--rm`."""
    if launch.front:
        held = "replicas and their router" if launch.replicas > 1 else "the server and the router that limits its queue"
        raise InputError(f"one `docker run` cannot hold {held}. Use --format compose.")
    image, settings, program = _image(launch), host_options(launch), wrapped(launch).program
    options = [*lifetime, ("--publish", _port_binding(launch))]
    options += [("--mount", _mount_option(mount)) for mount in launch.mounts]
    options += [("--env", f"{name}={value}") for name, value in masked_env(launch).items()]
    options += [("--env", name) for name in (*launch.secret_env, *launch.optional_env)]
    options += [(flag, value) for key, flag in _LIST_FLAGS.items() for value in settings[key]]
    options += _gpu_options(gpu_request(launch))
    options += [("--shm-size", launch.shm_size)] if launch.shm_size else []
    options += [("--memory", launch.memory_limit)] if launch.memory_limit else []
    options += [("--ulimit", f"nofile={launch.open_files}")] if launch.open_files else []
    options += [("--entrypoint", word) for word in program[:1]]
    # Secrets are passed by name, so no process list shows them. The check stops a server from starting without its key.
    required = "".join(f': "${{{name}:?}}" && ' for name in launch.secret_env if name.isidentifier())
    quoted = exported_args(launch, shlex.quote, '"${%s:?}"')
    lines = [f"{required}docker run {'--detach' if lifetime else '--rm'} --init", *map(shlex.join, options)]
    lines += [shlex.quote(image), *map(" ".join, by_flag([*map(shlex.quote, program[1:]), *quoted]))]
    return " \\\n  ".join(lines)


def compose_file(launches: Sequence[Launch]) -> str:
    """The launches as a Compose file, with one service per server and per router."""
    services: dict[str, Any] = {}
    for launch in launches:
        stem = default_name(launch.model.name)
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(launches) + 1)))
        services |= _services(launch, next(name for name in names if name not in services), compose_service)
    return compose_yaml(services, launches)


def _services(launch: Launch, name: str, service_of: Callable[[Launch], dict[str, Any]]) -> dict[str, Any]:
    """The service of this name is the one that clients reach. Replicas are found by name, so each can restart alone."""
    if not launch.front:
        return {name: service_of(launch)}
    members = {f"{name[-50:].strip('-')}-replica-{n}": member for n, member in enumerate(launch.members, 1)}
    replicas = {own: service_of(member) for own, member in members.items()}
    first = next(iter(replicas))
    for own, service in replicas.items():
        del service["ports"]
        if own != first and "healthcheck" in service and launch.model.source == "hub":  # The first one downloads it.
            service["depends_on"] = {first: {"condition": "service_healthy"}}
    pool = router.Pool([f"{own}:{member.port}" for own, member in members.items()], uses_dns=True)
    # Compose stops a service before those that it depends on, so the router finishes the open requests first.
    return {name: service_of(router.front_with(launch, pool)) | {"depends_on": list(replicas)}, **replicas}


def compose_yaml(services: Mapping[str, Any], launches: Sequence[Launch]) -> str:
    import yaml

    mounts = [mount_fields(mount) for launch in launches for mount in launch.mounts]
    named = {mount["source"]: {"name": mount["source"]} for mount in mounts if mount["type"] == "volume"}
    named |= {DOWNLOADS: {}} if DOWNLOADS in named else {}  # Without a name, it belongs to this project alone.
    return yaml.safe_dump({"services": services} | ({"volumes": named} if named else {}), sort_keys=False, width=1000)


def compose_service(launch: Launch) -> dict[str, Any]:
    service = {
        "image": _image(launch),
        "entrypoint": list(wrapped(launch).program),
        "command": list(launch.args),
        "environment": masked_env(launch),
        "ports": [_port_binding(launch)],
        "volumes": [mount_fields(mount) for mount in launch.mounts],
        **host_options(launch),
        "cpuset": cpu_list(launch),
        "ulimits": launch.open_files and {"nofile": launch.open_files},
        "devices": [device if ":" in device else f"{device}:{device}" for device in launch.placement.devices],
    }
    if request := gpu_request(launch):
        request |= {"capabilities": ["gpu"]} | ({"count": "all"} if request.get("count") == -1 else {})
        service["deploy"] = {"resources": {"reservations": {"devices": [request]}}}
    literal: dict[str, Any] = _without_interpolation({key: value for key, value in service.items() if value})
    # Compose refuses to start while one of these is unset, so the server cannot come up without its key.
    literal.setdefault("environment", {}).update({name: f"${{{name}:?}}" for name in launch.secret_env})
    literal["environment"] |= dict.fromkeys(launch.optional_env)
    return literal | {"command": exported_args(launch, _without_interpolation, "${%s:?}")}


def _without_interpolation(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_interpolation(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_interpolation(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def _image(launch: Launch) -> str:
    if not launch.image:
        raise InputError(
            f"{launch.engine} would run as a process, so there is no container to export. Add --runtime docker."
        )
    return mask(launch.image)


def _port_binding(launch: Launch) -> str:
    address = f"[{launch.publish_host}]" if ":" in launch.publish_host else launch.publish_host
    return f"{address}:{launch.publish_port or ''}:{launch.port}"


def _gpu_options(request: dict[str, Any]) -> list[tuple[str, str]]:
    match request:
        case {"driver": "cdi", "device_ids": names}:
            return [("--device", name) for name in names]
        case {"device_ids": ids}:
            return [("--gpus", csv_row([f"device={','.join(ids)}"]))]
        case {"count": count}:
            return [("--gpus", "all" if count == -1 else str(count))]
    return []


def _mount_option(mount: Mount) -> str:
    fields = mount_fields(mount)
    return csv_row([f"{key}={fields[key]}" for key in ("type", "source", "target")] + ["readonly"] * mount.read_only)


def deployment(form: str, launch: Launch, name: str) -> str:
    probe = _health_command(launch)
    times = {
        "interval": "10s",
        "timeout": "30s",
        "retries": 6,
        "start_period": f"{math.ceil(launch.startup_timeout_s)}s",
    }

    def lasting(part: Launch) -> dict[str, Any]:
        return compose_service(part) | {
            "restart": _RESTART,
            "stop_grace_period": f"{part.stop_s}s",
            "healthcheck": {"test": ["CMD-SHELL", _health_command(part)], **times},
            "logging": {"driver": "json-file", "options": dict(_LOG_LIMITS)},
        }

    if form == "compose":
        return compose_yaml(_services(launch, name, lasting), [launch])
    options = [("--name", name), ("--restart", _RESTART), ("--stop-timeout", str(launch.stop_s))]
    options += [("--health-cmd", probe)]
    options += [(f"--health-{key.replace('_', '-')}", str(value)) for key, value in times.items()]
    options += [("--log-driver", "json-file"), *(("--log-opt", f"{key}={size}") for key, size in _LOG_LIMITS.items())]
    return docker_command(launch, options) + "\n"


def _health_command(launch: Launch) -> str:
    """Every engine's image has curl or Python. Neither may go through a proxy that was set for the download."""
    if launch.engine == router.PROGRAM:  # The router's has neither.
        return f"bash -c {shlex.quote(health_script(launch))}"
    url = f"http://127.0.0.1:{launch.port}{launch.health_path}"
    python = shlex.quote(f'import urllib.request as u; u.urlopen("{url}")')
    return f"export no_proxy=127.0.0.1; curl -fsS {url} || python3 -c {python}"
