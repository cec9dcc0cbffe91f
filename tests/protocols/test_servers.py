from typing import get_args

import pytest

from txi_backend.cli.options import SERVER
from txi_backend.config.server import EngineName, ServerConfig
from txi_backend.core.types import Target
from txi_backend.errors import InputError
from txi_backend.protocols import prometheus
from txi_backend.protocols.requests import choose_api
from txi_backend.protocols.servers import FIGURES, SERVERS
from txi_backend.serving.engines import ENGINES


def test_every_engine_has_a_row_of_wire_facts():
    assert list(SERVERS) == list(ENGINES)
    assert get_args(EngineName) == ("auto", *SERVERS)


@pytest.mark.parametrize("name", ENGINES)
def test_the_config_and_the_help_know_every_engine(name):
    assert ServerConfig(model="m", engine=name).engine == name
    assert name in next(flag.help for flag in SERVER if flag.name == "--engine")


@pytest.mark.parametrize("facts", SERVERS.values(), ids=SERVERS)
def test_every_series_that_a_row_names_is_read(facts):
    for figure, names in facts.gauges.items():
        for name in names:
            found = prometheus.figures(prometheus.read_series(f'{name}{{model="m"}} 3.0\n'.encode()))
            assert found == dict.fromkeys(FIGURES) | {figure: 3}
    for name in facts.activity_counters:
        page = f'{name}{{stream="no"}} 3\n{name}{{stream="yes"}} 4\n{name}_created 1e9\n'.encode()
        assert prometheus.activity_counters(prometheus.read_series(page)) == {name: 7}


def test_the_route_is_the_one_asked_for_then_chat_where_needed_then_the_servers_own():
    tgi, openai = (Target("http://h", dialect, "generate", "m") for dialect in ("tgi", "openai"))
    assert [choose_api(tgi), choose_api(openai), choose_api(tgi, chat=True)] == ["native", "completions", "chat"]
    assert choose_api(tgi, "completions", chat=True) == "completions"
    assert choose_api(Target("http://h", "openai", "generate", "m", chat_only=True)) == "chat"
    with pytest.raises(InputError, match="--api completions"):
        choose_api(openai, "native")


def test_data_parallel_ranks_add_up_and_pipeline_stages_do_not():
    lines = (f'sglang:num_running_reqs{{dp_rank="{dp}",pp_rank="{pp}"}} 3\n' for dp in (0, 1) for pp in (0, 1, 2))
    assert prometheus.figures(prometheus.read_series("".join(lines).encode()))["batch_size"] == 6
