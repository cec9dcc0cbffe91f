"""Gives a test suite one server per config. pytest loads this module for every project, so it imports little."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

import txi_backend

if TYPE_CHECKING:
    from txi_backend import Server, ServerConfig

_CONFIG_FIXTURE = pytest.StashKey[object]()


class _OneServer(ExitStack):
    """Keeps a server until another config is asked for, so that two never compete for a GPU."""

    running: "tuple[ServerConfig | str, Server] | None" = None

    def server_for(self, config: "ServerConfig | str") -> "Server":
        if not self.running or self.running[0] != config:
            self.running = None
            self.close()
            self.running = config, self.enter_context(txi_backend.serve(config))
        return self.running[1]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("txi_model", "the model that the txi_server fixture launches")
    parser.addoption("--txi-model", help="the model that the txi_server fixture launches")
    parser.addoption("--txi-url", help="have txi_server use this running server (default: TXI_URL)")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: Any) -> None:
    """Have `txi_server` follow the `txi_config` that this test sees, and take on its scope.

    pytest keeps a session's fixture even where one that it depends on is overridden, and has no public way to end it.
    """
    if {"txi_server", "txi_config"} <= set(getattr(item, "fixturenames", ())):
        fixtures = item._fixtureinfo.name2fixturedefs
        server, config = fixtures["txi_server"][0], fixtures["txi_config"][-1]
        if item.config.stash.get(_CONFIG_FIXTURE, config) is not config:
            server.finish(item._request)  # The fixtures that were built on it end too.
        item.config.stash[_CONFIG_FIXTURE], server._scope = config, config._scope


def _given_url(pytestconfig: pytest.Config) -> str | None:
    return pytestconfig.getoption("--txi-url") or os.environ.get("TXI_URL")


@pytest.fixture(scope="session")
def txi_config(pytestconfig: pytest.Config) -> "ServerConfig | str":
    """The model that `txi_server` launches. Override it to return a full `ServerConfig`."""
    model = pytestconfig.getoption("--txi-model") or pytestconfig.getini("txi_model") or _given_url(pytestconfig)
    if not model:
        pytest.fail("txi_server needs a model: set txi_model in pytest's config, or pass --txi-model", pytrace=False)
    return str(model)


@pytest.fixture(scope="session")
def _txi_one_server() -> Iterator[_OneServer]:
    with _OneServer() as holder:
        yield holder


@pytest.fixture(scope="session")
def txi_server(pytestconfig: pytest.Config, txi_config: "ServerConfig | str", _txi_one_server: _OneServer) -> "Server":
    """A ready server for `txi_config`, or the running one that --txi-url or TXI_URL names."""
    try:
        return _txi_one_server.server_for(_given_url(pytestconfig) or txi_config)
    except txi_backend.TxiError as error:
        message = str(error)
    pytest.fail(message, pytrace=False)
