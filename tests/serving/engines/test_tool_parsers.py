"""A launch for requests with tools gets the engine's parser, or says which flag is missing."""

import pytest

from tests.serving.engines.cases import codes, model, planned, value
from txi_backend.core.types import Demand
from txi_backend.errors import InputError

TOOLS = Demand(4, tools=True)
HERMES = model(chat_template=r"""{{ "<tool_call>\n{\"name\": n, \"arguments\": a}" }}""")


def test_vllm_gets_the_parser_that_the_chat_template_shows():
    launch = planned(of=HERMES, demand=TOOLS, engine="vllm")
    assert value(launch, "--tool-call-parser") == "hermes" and "--enable-auto-tool-choice" in launch.args
    assert not any("tool" in word for word in planned(of=HERMES, demand=Demand(4), engine="vllm").args)


def test_the_users_parser_is_kept_and_completed():
    launch = planned(demand=TOOLS, engine="vllm", engine_args={"tool-call-parser": "xlam"})
    assert value(launch, "--tool-call-parser") == "xlam" and "--enable-auto-tool-choice" in launch.args
    assert "no_tool_parser" not in codes(launch)


def test_sglang_picks_its_own_parser():
    assert value(planned(demand=TOOLS, engine="sglang"), "--tool-call-parser") == "auto"


@pytest.mark.parametrize(("engine", "key"), [("vllm", "tool-call-parser"), ("trtllm", "tool_parser")])
def test_an_unknown_parser_is_asked_for(engine, key):
    launch = planned(demand=TOOLS, engine=engine, runtime="process")
    assert any(f"--set server.engine_args.{key}=NAME" in notice.message for notice in launch.warnings)
    assert not any("tool" in word for word in launch.args)
    assert "no_tool_parser" not in codes(planned(demand=TOOLS, engine=engine, engine_args={key: "qwen3"}))


def test_the_pinned_vllm_is_not_launched_for_tools_that_it_would_refuse():
    with pytest.raises(InputError, match="tool-call-parser=NAME"):
        planned(demand=TOOLS, engine="vllm")


def test_the_pinned_trtllm_is_not_launched_for_tools_that_it_would_answer_as_text():
    with pytest.raises(InputError, match=r"plain text.*engine_args.tool_parser=NAME"):
        planned(demand=TOOLS, engine="trtllm")
