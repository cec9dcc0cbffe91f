"""A connection says that the prefix cache is off only where that is known."""

import pytest

from tests.support.scripted import Scripted
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.types import Demand, Notice, Reporter
from txi_backend.running.ready_server import _launched_with_cache, connected


@pytest.mark.parametrize(("api", "caching"), [("tei", False), ("tgi", None)])
def test_of_a_running_server_only_an_engine_without_a_cache_is_known(api, caching):
    with Scripted(api=api) as server, connected(AttachConfig(url=server.url), Reporter()) as connection:
        assert connection.facts.prefix_caching is caching


@pytest.mark.parametrize(
    ("settings", "demand", "warnings", "caching"),
    [
        ({}, Demand(1), [], False),
        ({}, None, [], None),
        ({}, Demand(1, shared_prefixes=True), [], None),
        ({"prefix_caching": True}, Demand(1), [], True),
        ({"engine_args": {"enable_prefix_caching": True}}, Demand(1), [], None),
        ({"environment": ["PREFIX_CACHING=1"]}, Demand(1), [], None),
        ({}, Demand(1), [Notice("prefix_caching_on", "It stayed on.")], None),
    ],
)
def test_a_launch_knows_it_unless_it_was_overruled(settings, demand, warnings, caching):
    assert _launched_with_cache(ServerConfig(model="m", **settings), demand, warnings) is caching
