"""How clients reach a server: its published address, its API key, and how many connections it can accept."""

import ipaddress
import secrets

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft, Engine
from txi_backend.serving.runtimes import Traits, traits_for

_SAFE_CONNECTIONS = 950


def published(config: ServerConfig, usual: str = "127.0.0.1") -> tuple[str, int | None]:
    """The IP address and the port to publish on. A port of None means any free one.

    `ports` has the Docker SDK's format. Its key is ignored, because txi decides the port inside the container.
    """
    address, port = None, None
    if config.ports:
        if len(config.ports) > 1:
            raise InputError("ports has several entries, but a server has one port. Keep one, as in {80/tcp: 8080}.")
        address, port = _binding(*config.ports.values())
    if config.host and address and _ip(config.host) != _ip(address):
        raise InputError(f"host is {config.host}, but ports says {address}. Drop one of them.")
    return _ip(config.host or address or usual), port


def with_api_key(config: ServerConfig, *, for_benchmark: bool = False) -> ServerConfig:
    """The config with a generated key if others can reach the server, unless the user gave or declined one.

    An endpoint in a batch job is published on the node's network, since that is how the login node reaches it.
    """
    runtime = traits_for(config)
    if runtime.submits and not for_benchmark:
        address, port = published(config, "0.0.0.0")
        if ipaddress.ip_address(address).is_loopback:
            raise InputError(f"this machine could not reach a server on a node's {address}. Drop the host.")
        config = config.model_copy(update={"host": address, "ports": port and {"80/tcp": port}})
    is_private = ipaddress.ip_address(published(config)[0]).is_loopback and (for_benchmark or not runtime.shares_host)
    if is_private or config.api_key is not None:
        return config
    return config.model_copy(update={"api_key": f"txi-{secrets.token_hex(20)}"})


def check_connections(config: ServerConfig, runtime: Traits, engine: Engine, draft: Draft) -> None:
    """Warn if the load may open more connections than the server can have open files."""
    if runtime.raises_open_files or engine.raises_open_files or not draft.demand:
        return
    limit = (
        f"On a node with containerd 2, {engine.title} can accept only about 1,000 connections, because a pod gets "
        "1,024 open files. Beyond that, waits and errors would be reported as the engine's. Raise LimitNOFILE in the "
        "node's containerd service, or use more replicas."
    )
    if draft.demand.concurrency is None:
        draft.notes.append(f"The load has no cap on open requests. {limit}")
    elif (each := draft.demand.concurrency // min(config.replicas, 2)) > _SAFE_CONNECTIONS:  # See `demand_of_one`.
        draft.warnings.append(Notice("open_files", f"The load opens up to {each:,} connections per server. {limit}"))


def _binding(value: object) -> tuple[str | None, int | None]:
    address: str | None = None
    port = value
    match value:
        case [list() | tuple() | dict() | int() as only]:
            return _binding(only)
        case [str() as address, port]:
            pass
        case {"HostPort": port, **rest}:
            address = str(rest.get("HostIp") or "")
        case [str() as text] | (str() as text):
            is_address = text.count(".") == 3 and ":" not in text
            address, _, port = (text, "", "") if is_address else text.rpartition(":")
    if port in (None, ""):
        return address or None, None
    if not (str(port).isdecimal() and int(str(port)) <= 65535):
        raise InputError(f'ports cannot publish on {value!r}. Write a port up to 65535, or ["127.0.0.1", 8080].')
    return address or None, int(str(port)) or None


def _ip(address: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if address == "localhost" else address.strip("[]")))
    except ValueError:
        raise InputError(f"Cannot publish on {address!r}. Give an IP address, such as 127.0.0.1 or 0.0.0.0.") from None
