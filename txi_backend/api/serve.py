"""`serve`, which gives a server for the length of a `with` block."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from txi_backend.client.calls import Client
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.http import Response
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, TxiError
from txi_backend.protocols.requests import Request
from txi_backend.running.ready_server import ReadyServer, connected

_log = logging.getLogger("txi_backend")
LOGGING = Reporter(say=_log.info, warn=lambda notice: _log.warning("%s", notice.message))


class Server(Client):
    """What `serve` gives: a client with `url`, `generate`, `stream`, `chat`, `encode`, `rerank` and `classify`."""

    def __init__(self, ready: ReadyServer) -> None:
        super().__init__(ready.target)
        self._ready = ready

    @property
    def api_key(self) -> str | None:
        return self.target.api_key

    def logs(self) -> str:
        """The server's output so far, without secrets. Empty for a server that txi did not launch."""
        return "\n".join(self._ready.log())

    @contextmanager
    def _post(self, request: Request) -> Iterator[Response]:
        try:
            with super()._post(request) as response:
                yield response
        except TxiError:
            self._ready.check_alive("while it was in use")
            raise


def as_config(server: object, api_key: str | None = None) -> ServerConfig | AttachConfig:
    """The config that a config, a model's name or a URL stands for."""
    if isinstance(server, str) and "://" in server:
        return AttachConfig(url=server, api_key=api_key)
    if api_key:
        raise InputError("the api_key argument goes with a URL; for a launch, set it in the ServerConfig")
    if isinstance(server, str | os.PathLike):
        return ServerConfig(model=server)
    if not isinstance(server, ServerConfig | AttachConfig):
        raise InputError(f"expected a ServerConfig, a model's name or a URL, not a {type(server).__name__}")
    return server


@contextmanager
def serve(config: ServerConfig | str | os.PathLike[str], *, api_key: str | None = None) -> Iterator[Server]:
    """Launch a server and wait until it has answered a request. It is removed when the block or this process ends.

    A string is a model's name, or the URL of a server that already runs and is left running.
    """
    with connected(as_config(config, api_key), LOGGING) as ready:
        yield Server(ready)
