"""Parallel sizes in `engine_args` count in the GPUs that a server takes."""

import pytest

from tests.serving.engines.cases import codes, host, planned, value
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
