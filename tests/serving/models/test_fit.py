from dataclasses import replace

import pytest

from benchmarks.fit import compare
from tests.serving.engines.cases import codes, host, planned, value
from tests.support.current_models import MODELS
from tests.support.models import LLAMA_70B, gguf_file, model_folder, sparse_weights, write_json
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand
from txi_backend.errors import InputError
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.facts import Gpu, Placement
from txi_backend.serving.models.budget import EngineMemory
from txi_backend.serving.models.fit import estimate

GIB = 2**30
PARAMETERS = 70_553_706_496


def gpus(count=1, total=80 * GIB, used=0):
    cards = tuple(Gpu(index, "nvidia", "H100", "9.0", None, None, None, total, used) for index in range(count))
    return Placement("nvidia", cards, count)


H200 = gpus(total=150_754_820_096, used=644_939_776)


def fit(model, placement, demand=None, flags=None, **settings):
    config = ServerConfig(model=model.name, **settings)
    memory = ENGINES[config.engine].memory if config.engine in ENGINES else EngineMemory()
    return estimate(config, memory, model, placement, demand, flags)


@pytest.fixture
def large(inspect, tmp_path):
    return inspect(model_folder(tmp_path, weights=None, max_position_embeddings=131072, **LLAMA_70B))


@pytest.fixture
def measured(inspect, tmp_path):
    """The model that vLLM 0.26 served on an H200: Llama-3.1-8B's layers with a smaller vocabulary."""
    return inspect(model_folder(tmp_path, weights=None, **MODELS["Llama-3.1-8B"].config | {"vocab_size": 49152}))


def test_the_arithmetic_is_shown(large):
    result = fit(large, gpus(2), Demand(8, total_tokens=1152), engine="vllm", max_total_tokens=8192)
    assert result.lines == (
        "Weights: 70,553,706,496 parameters x 2 bytes = 131.4 GiB",
        "KV cache: 2 x 80 layers x 8 KV heads x 128 values x 2 bytes = 320.0 KiB per token",
        "Overhead on each GPU, beside the engine's own: 768.0 MiB for links between GPUs",
        "GPU memory: 2 x (73.6 GiB free within a share of 92% - 2.5 GiB of overhead) = 142.2 GiB",
        "Left: 142.2 GiB - 131.4 GiB = 10.8 GiB, room for about 35,335 tokens of KV cache",
        "Requests: about 30 fit at once, with 1,152 tokens each",
        "Speed: memory bandwidth bounds one stream at 48 tokens/s. This is not a prediction.",
    )
    assert (result.refusal, result.warnings) == (None, ())


@pytest.mark.parametrize(("name", "kib"), [("auto", 320), ("fp8_e5m2", 160), ("q4_0", 90), ("f32", 640), ("bf16", 320)])
def test_the_caches_type_sets_its_width(large, name, kib):
    assert fit(large, gpus(2), kv_cache_dtype=name).cache.bytes_per_token == kib * 1024


def test_the_room_is_what_vllm_had_on_an_h200(measured):
    assert fit(measured, H200, engine="vllm").kv_tokens == pytest.approx(931_104, rel=0.001)
    small = fit(measured, H200, engine="vllm", gpu_memory_fraction=0.16, cuda_graphs="0")
    assert small.kv_tokens == pytest.approx(61_200, rel=0.002)
    assert "One request of 131,072 tokens needs 16.0 GiB" in small.refusal


def test_a_context_that_would_stop_vllm_becomes_the_longest_that_fits(measured):
    settings = {"on": host("9.0"), "of": measured, "engine": "vllm", "gpu_memory_fraction": 0.28}
    launch = planned(demand=Demand(8, total_tokens=192), **settings)
    assert 52_000 < int(value(launch, "--max-model-len")) < 56_000 and "tight_fit" not in codes(launch)
    assert "the longest that fits" in launch.notes[-1]
    assert value(planned(**settings), "--max-model-len") == value(launch, "--max-model-len")
    for changes in ({"demand": Demand(8, total_tokens=100_000)}, {"max_total_tokens": 100_000}):
        with pytest.raises(InputError, match=r"enough for 5\d,\d+ tokens.*Lower max_total_tokens"):
            planned(**settings, **changes)
    assert value(planned(**settings, engine_args={"max_model_len": 4096}), "--max-model-len") == "4096"
    assert value(planned(of=measured, engine="vllm", demand=Demand(8, total_tokens=192)), "--max-model-len") is None


@pytest.mark.parametrize("engine", ["tgi", "sglang", "trtllm"])
def test_other_engines_start_without_room_for_the_whole_context(large, engine):
    result = fit(large, gpus(2, total=84 * GIB), engine=engine)
    assert (result.refusal, result.warnings, result.kv_tokens < 131_072) == (None, (), True)


def test_what_fits_only_in_the_best_case_is_a_warning(inspect, tmp_path):
    model = inspect(sparse_weights(model_folder(tmp_path), 129 * GIB))
    result = fit(model, H200, engine="vllm")
    assert (result.refusal, codes(result)) == (None, ["may_not_fit"])
    assert "need 129.0 GiB" in fit(model, H200, engine="vllm", gpu_memory_fraction=0.92).refusal


def test_a_load_that_the_cache_cannot_hold_is_warned_about(large):
    result = fit(large, gpus(2), Demand(1000, total_tokens=1152), engine="tgi")
    assert codes(result) == ["load_exceeds_kv_cache"]
    assert "1,000 requests of up to 1,152 tokens open, but the KV cache holds about 24" in result.warnings[0].message
    for demand in (Demand(24, total_tokens=1152), Demand(None, total_tokens=1152), Demand(1000)):
        assert not fit(large, gpus(2), demand, engine="tgi").warnings
    assert not fit(large, gpus(2), Demand(1000, total_tokens=1152), engine="tgi", max_batch_size=16).warnings


def test_sliding_windows_count_only_for_an_engine_that_frees_them(inspect, tmp_path):
    model = inspect(MODELS["gemma-3-27b"].write(tmp_path))
    result = fit(model, gpus(), engine="vllm")
    assert (result.refusal, result.warnings, result.requests(131_072)) == (None, (), 1)
    assert "needs 62.0 GiB" in fit(model, gpus(), engine="tgi", max_total_tokens=131_072).refusal


def test_weights_that_cannot_fit_are_refused_with_ways_that_do(large):
    refusal = fit(large, gpus()).refusal
    for part in ("need 131.4 GiB", "80.0 GiB free", "num_shard: 2", "quantize: fp8", "--no-check-fit"):
        assert part in refusal
    assert fit(large, gpus(), quantize="fp8").refusal is None
    refusal = fit(large, gpus(total=48 * GIB)).refusal
    assert "num_shard: 4, on 4 such GPUs, or with a 4-bit checkpoint" in refusal
    assert "--no-check-fit" not in fit(large, gpus(), check_fit=False).refusal


def test_only_the_memory_that_the_server_may_use_counts(large):
    def usable(placement, **settings):
        return (fit(large, placement, engine="sglang", **settings).room_bytes + 2 * PARAMETERS) / GIB

    assert usable(gpus(2, used=20 * GIB)) == 120 - 2 * 1.25
    assert usable(gpus(2), gpu_memory_fraction=0.5) == 80 - 2 * 1.25
    assert usable(gpus(4), num_shard=1) == pytest.approx(66.4 - 0.5)
    assert usable(gpus(4), num_shard=2, pipeline_parallel=2) == pytest.approx(262.08 - 4 * 2)
    assert usable(Placement("nvidia", gpus().gpus + gpus(used=50 * GIB).gpus, 2)) == 60 - 2 * 1.25


def test_tensorrt_llm_takes_the_fraction_from_what_the_weights_leave(large):
    half, whole = (fit(large, gpus(2), engine="trtllm", gpu_memory_fraction=share) for share in (0.5, 1))
    assert (half.refusal, half.room_bytes) == (None, whole.room_bytes // 2)


def test_engine_args_count_and_those_that_cannot_be_allowed_for_prevent_a_refusal(large):
    assert not fit(large, gpus(), flags={"--quantization": "fp8", "--max-model-len": "2048"}, engine="vllm").refusal
    for placement, flags in ((gpus(), {"--cpu-offload-gb": "80"}), (gpus(2), {"--max-model-len": "auto"})):
        result = fit(large, placement, flags=flags, engine="vllm")
        assert result.refusal is None
        assert f"does not allow for {next(iter(flags))}" in result.warnings[0].message


def test_no_room_for_one_request_is_a_warning_where_the_engine_still_starts(large):
    result = fit(large, gpus(2, total=84 * GIB), max_total_tokens=100_000, engine="sglang")
    assert (result.refusal, codes(result)) == (None, ["tight_fit"])


def test_heads_that_do_not_divide_are_refused_but_pipeline_stages_need_not(large):
    assert "do not divide among 3 shards. Set num_shard to one of 1, 2, 4, 8, 16." in fit(large, gpus(3)).refusal
    assert fit(large, gpus(3), pipeline_parallel=3).refusal is None


@pytest.mark.parametrize("placement", [Placement(), Placement("amd", count=1), gpus(total=None)])
def test_the_cpu_and_unseen_gpus_get_sizes_and_no_refusal(large, placement):
    result = fit(large, placement)
    assert (result.weights.size_bytes, result.room_bytes, result.refusal) == (2 * PARAMETERS, None, None)


@pytest.mark.parametrize(
    "config", [{"hidden_size": "big"}, {"num_attention_heads": 0}, {"num_hidden_layers": 10**12}, {"layer_types": 3}]
)
def test_a_config_without_sizes_has_no_estimate_but_its_files_have(inspect, tmp_path, config):
    result = fit(inspect(model_folder(tmp_path, weights=None, **config)), gpus(total=1))
    assert result.lines[0].startswith("There is no memory estimate")
    assert (result.weights, result.refusal) == (None, None)
    assert "need 640.0 GiB" in fit(inspect(sparse_weights(tmp_path, 640 * GIB)), gpus()).refusal


def test_an_unknown_architecture_is_counted_with_a_caveat_and_refused_only_by_a_wide_margin(inspect, tmp_path):
    names = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    model = inspect(model_folder(tmp_path, weights=None, **names, **LLAMA_70B))
    narrow = fit(model, gpus(total=120 * GIB))
    assert "does not know the architecture (novel)" in narrow.lines[1]
    assert (narrow.refusal, codes(narrow)) == (None, ["may_not_fit"])
    assert "need 131.4 GiB" in fit(model, gpus(total=48 * GIB)).refusal


def test_heads_are_checked_even_without_an_estimate(inspect, tmp_path):
    model = inspect(model_folder(tmp_path, model_type="novel", text_config={"num_attention_heads": 28}))
    assert "28 attention heads" in fit(model, gpus(8)).refusal
    assert fit(model, gpus(4)).refusal is None


def test_a_quantized_checkpoint_weighs_what_its_files_do_and_may_ask_for_a_narrow_cache(inspect, tmp_path):
    sparse_weights(model_folder(tmp_path, **LLAMA_70B), 68 * GIB)
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}})
    result = fit(inspect(tmp_path), gpus(total=96 * GIB), engine="vllm")
    assert (result.refusal, result.weights.size_bytes // GIB, result.cache.bytes_per_token) == (None, 68, 160 * 1024)


def test_a_gguf_model_that_is_too_large_is_only_warned_about(inspect, tmp_path):
    result = fit(replace(inspect(gguf_file(tmp_path / "m.gguf")), sizes={"m.gguf": 90 * GIB}), gpus())
    assert (result.refusal, result.cache.bytes_per_token, codes(result)) == (None, 2 * 2 * 32 * 2, ["may_not_fit"])


def test_the_estimate_agrees_with_other_peoples_logs(shared):
    outcomes = list(compare(shared / "truth/startup_logs.csv"))
    assert outcomes and [each for each in outcomes if not each.is_right] == []


def test_large_experts_get_more_overhead_and_a_warning_but_no_refusal_for_it(inspect, tmp_path):
    experts = inspect(MODELS["Qwen3-Next-80B-A3B"].write(tmp_path))
    results = [fit(experts, gpus(2, total=gib * GIB), engine="vllm", max_total_tokens=999) for gib in (84, 96, 110)]
    assert [(each.refusal, codes(each)) for each in results] == [
        (None, ["may_not_fit"]),
        (None, ["tight_fit"]),
        (None, []),
    ]


def test_data_parallel_ranks_share_only_the_experts(inspect, tmp_path):
    experts = inspect(MODELS["Qwen3-30B-A3B"].write(tmp_path))
    sharded, ranks = (fit(experts, gpus(4), engine="vllm", **more) for more in ({}, {"data_parallel": 4}))
    others = sharded.weights.size_bytes - 48 * 128 * 3 * 2048 * 768 * 2
    assert sharded.room_bytes - ranks.room_bytes == pytest.approx(3 * others, abs=10)
    assert ranks.requests(40960) == 4 * (ranks.room_bytes // 4 // (40960 * 96 * 1024))
    on_sglang = [fit(experts, gpus(4), engine="sglang", **more).room_bytes for more in ({}, {"data_parallel": 4})]
    assert (on_sglang[0] - on_sglang[1] - 3 * others) / GIB == pytest.approx(4 * 9, abs=0.5)  # Its graphs' reserve.
