"""A benchmark measures the engine, and not a limit or a cache that txi left in its way."""

import json

import pytest

from tests.serving.engines.cases import GGUF, codes, model, planned, value
from txi_backend.config.run import RunConfig
from txi_backend.core.types import Demand
from txi_backend.running.variants import demand_of


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--no-enable-prefix-caching"), ("sglang", "--disable-radix-cache")]
)
def test_prefix_caching_is_off_for_embeddings_too(engine, flag):
    decoder = model("feature-extraction")
    assert flag in planned(of=decoder, demand=Demand(8), engine=engine).args
    assert flag not in planned(of=decoder, engine=engine).args


@pytest.mark.parametrize(("tokens", "slots"), [(256, "64"), (None, "8"), (20000, "4")])
def test_llamacpp_gets_slots_for_a_load_without_a_cap_and_the_report_names_them(tokens, slots):
    launch = planned(of=GGUF, demand=Demand(None, 1, tokens))
    assert (value(launch, "--parallel") or "4") == slots  # That is llama.cpp's default.
    assert f"runs {slots} requests" in {each.code: each.message for each in launch.warnings}["batch_limit"]
    assert "batch_limit" not in codes(planned(of=GGUF, demand=Demand(None, 1, tokens), max_batch_size=2))


@pytest.mark.parametrize("theirs", [{"parallel": 16}, ["-np", "16"], ["--parallel=16"]])
def test_llamacpps_context_is_sized_for_the_slots_in_engine_args(theirs):
    assert value(planned(of=GGUF, max_total_tokens=2048, engine_args=theirs), "--ctx-size") == "32768"


def test_a_users_options_file_may_leave_tensorrts_prefix_cache_on():
    given = {"engine": "trtllm", "engine_args": {"config": "/mine.yaml"}}
    assert "prefix_caching_on" in codes(planned(demand=Demand(8), **given))
    assert "prefix_caching_on" not in codes(planned(**given)) + codes(planned(demand=Demand(8), engine="trtllm"))


def demand(tmp_path, rows=(), **workload):
    if rows:
        workload["dataset"] = tmp_path / "rows.jsonl"
        workload["dataset"].write_text("".join(json.dumps(row) + "\n" for row in rows))
    return demand_of([RunConfig(server={"model": "acme/llm"}, workload=workload)], "generate")


def trace(*blocks):
    return [{"timestamp": 0, "input_length": 1024, "output_length": 4, "hash_ids": ids} for ids in blocks]


def test_prompts_that_share_prefixes_keep_the_cache_unless_the_user_turns_it_off(tmp_path):
    off = "--no-enable-prefix-caching"
    for shared in demand(tmp_path, shared_prefix_tokens=64), demand(tmp_path, trace([1, 2], [3, 4], [1, 5])):
        assert off not in planned(demand=shared, engine="vllm").args
        assert off in planned(demand=shared, engine="vllm", prefix_caching=False).args
    assert off in planned(demand=demand(tmp_path, trace([1, 2], [3, 4])), engine="vllm").args


def test_tgi_keeps_its_end_of_text_token_for_constrained_replies(tmp_path):
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    plain = {"messages": [{"role": "user", "content": "hi"}]}
    assert planned(demand=demand(tmp_path, [plain]), engine="tgi").overlay
    assert not planned(demand=demand(tmp_path, [plain, plain | tools]), engine="tgi").overlay
    assert not planned(demand=demand(tmp_path, extra_body=tools), engine="tgi").overlay
