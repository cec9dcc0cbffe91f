"""Parallel sizes, as settings or in `engine_args`, count in the GPUs that a server takes."""

import json

import pytest

from tests.serving.engines.cases import LLM, MOE, codes, host, planned, value
from txi_backend.errors import InputError

EIGHT = host(*["9.0"] * 8)
SHARDS = {"vllm": "--tensor-parallel-size", "sglang": "--tp-size", "trtllm": "--tp_size"}


@pytest.mark.parametrize(
    ("engine", "args", "least", "shards_on_eight"),
    [
        ("vllm", {"data_parallel_size": 8}, 8, None),
        ("vllm", {"data-parallel-size": "4"}, 4, "2"),
        ("vllm", ["-dp", "2", "-pp", "2"], 4, "2"),
        ("vllm", ["--data-parallel-size=2", "--tensor_parallel_size=4"], 8, "4"),
        ("vllm", ["-dp", "16", "-dpl", "4"], 4, "2"),
        ("vllm", {"prefill_context_parallel_size": 2}, 2, "4"),
        ("vllm", {"tensor_parallel_size": 8}, 8, "8"),
        ("vllm", {"data_parallel_size": None}, 1, "8"),
        ("sglang", {"dp_size": 4}, 4, "2"),
        ("sglang", ["--dp", "2", "--tp", "4"], 8, "4"),
        ("sglang", {"dp_size": 4, "enable_dp_attention": True}, 4, "8"),
        ("sglang", {"attn_dp_size": 2}, 2, "8"),
        ("trtllm", {"pp_size": 2}, 2, "4"),
    ],
)
def test_the_shards_get_the_gpus_that_are_left(engine, args, least, shards_on_eight):
    launch = planned(EIGHT, engine=engine, engine_args=args, gpus=8)
    assert value(launch, SHARDS[engine]) == shards_on_eight and "gpu_unused" not in codes(launch)
    assert planned(EIGHT, engine=engine, engine_args=args).placement.count == least


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine_args": {"data_parallel_size": 8}, "num_shard": 2}, "need 16"),
        ({"engine_args": {"data_parallel_size": 3}, "gpus": 8}, "do not divide"),
        ({"engine_args": ["-tp", "4"], "num_shard": 2}, "Drop one"),
        ({"engine_args": ["-tp", "4"], "sharded": False}, "Drop one"),
        ({"engine_args": {"data_parallel_size": "many"}}, "whole number"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        planned(EIGHT, engine="vllm", **settings)


def test_on_the_cpu_the_sizes_only_pass_to_the_engine():
    launch = planned(host(), engine="vllm", engine_args={"tensor_parallel_size": 2})
    assert value(launch, "--tensor-parallel-size") == "2"


@pytest.mark.parametrize(
    ("engine", "of", "settings", "gpus", "flags"),
    [
        ("vllm", LLM, {"data_parallel": 4}, 4, {"--data-parallel-size": "4", "--tensor-parallel-size": None}),
        ("vllm", MOE, {"data_parallel": 2, "gpus": 8}, 8, {"--data-parallel-size": "2", "--tensor-parallel-size": "4"}),
        ("vllm", MOE, {"expert_parallel": True}, 2, {"--tensor-parallel-size": "2"}),
        ("vllm", MOE, {"expert_parallel": 8, "data_parallel": 4}, 8, {"--tensor-parallel-size": "2"}),
        ("vllm", LLM, {"expert_parallel": 1, "data_parallel": 1}, 1, {"--data-parallel-size": None}),
        ("sglang", LLM, {"data_parallel": 4, "num_shard": 2}, 8, {"--dp-size": "4", "--tp-size": "2"}),
        ("sglang", MOE, {"data_parallel": 4, "expert_parallel": True}, 4, {"--attn-dp-size": "4", "--tp-size": "4"}),
        ("sglang", MOE, {"num_shard": 8, "expert_parallel": "2"}, 8, {"--ep-size": "2", "--tp-size": "8"}),
        ("trtllm", MOE, {"data_parallel": 4, "expert_parallel": True}, 4, {"--ep_size": "4", "--tp_size": "4"}),
    ],
)
def test_data_and_expert_parallelism_take_gpus_and_reach_the_engine(engine, of, settings, gpus, flags):
    launch = planned(EIGHT, of, engine=engine, **settings)
    assert launch.placement.count == gpus and not launch.warnings
    assert {flag: value(launch, flag) for flag in flags} == flags
    if engine == "vllm":
        assert ("--enable-expert-parallel" in launch.args) == (of is MOE and "expert_parallel" in settings)
    if engine == "trtllm":
        assert json.loads(launch.overlay.files["txi-options.yaml"])["enable_attention_dp"]


@pytest.mark.parametrize(
    ("engine", "of", "settings", "message"),
    [
        ("vllm", LLM, {"expert_parallel": True}, "has no experts"),
        ("vllm", MOE, {"expert_parallel": True, "num_shard": 1}, "needs several GPUs"),
        ("vllm", MOE, {"expert_parallel": 2, "num_shard": 4}, "all 4 GPUs"),
        ("vllm", MOE, {"expert_parallel": True, "data_parallel": 3}, "8 experts .* do not divide among 3"),
        ("vllm", MOE, {"data_parallel": 8, "num_shard": 2}, "need 16"),
        ("vllm", MOE, {"expert_parallel": 8, "gpus": 4}, "need 8"),
        ("vllm", MOE, {"data_parallel": 2, "engine_args": ["-dp", "2"]}, "Drop one"),
        ("vllm", MOE, {"data_parallel": 2, "device": "cpu"}, "need 2"),
        ("trtllm", LLM, {"data_parallel": 2}, "use replicas"),
        ("tgi", MOE, {"expert_parallel": True}, "expert_parallel is True, which TGI cannot"),
        ("tgi", LLM, {"data_parallel": 2}, "data_parallel is 2, which TGI cannot"),
    ],
)
def test_parallelism_that_cannot_work_is_refused(engine, of, settings, message):
    with pytest.raises(InputError, match=message):
        planned(EIGHT, of, engine=engine, **settings)
