"""Launches allow for how each engine's pinned version really behaves."""

import subprocess
from dataclasses import replace

import pytest

from tests.serving.engines.cases import EMBEDDER, LLAMA, LLM, codes, host, planned, value
from txi_backend.core.types import Demand
from txi_backend.errors import InputError

BYTES_PER_TOKEN = 2 * 4 * 1024 * 2
LONG = Demand(8, total_tokens=4352)


def with_config(of, file="config.json", **changes):
    return replace(of, configs={**of.configs, file: {**of.configs.get(file, {}), **changes}})


def test_teis_gpu_image_is_started_without_its_own_script():
    launch = planned(of=EMBEDDER)
    assert launch.program == ("text-embeddings-router",)
    assert "/usr/local/nvidia/lib64" in launch.env["LD_LIBRARY_PATH"]
    assert planned(host(), EMBEDDER).program == planned(of=EMBEDDER, image="me/tei:2").program == ()


@pytest.mark.parametrize(("gpu", "said"), [("8.9", "80 --port a b"), ("12.0", "120 --port a b"), ("7.0", "7.0 is not")])
def test_on_an_unseen_gpu_the_build_of_tei_is_picked_as_it_starts(gpu, said, tmp_path):
    scripts = {f"text-embeddings-router-{build}": f'echo {build} "$1" "$2"' for build in (80, 120)}
    for name, line in (scripts | {"nvidia-smi": f"echo {gpu}"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    command = [*planned(host(), EMBEDDER, runtime="kubernetes", gpus=1).program, "--port", "a b"]
    done = subprocess.run(command, env={"PATH": f"{tmp_path}:/bin"}, capture_output=True, text=True, check=False)
    assert said in done.stdout


def test_only_the_pinned_sglang_is_assumed_to_have_a_ready_route():
    assert planned(engine="sglang").health_path == "/ready"
    older = planned(image="lmsysorg/sglang:v0.5.19-cu129")
    assert (older.health_path, older.env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"]) == ("/health", "0")


def test_sglangs_cache_is_kept_without_hiding_the_kernels_in_its_image():
    launch = planned(engine="sglang")
    [kept] = [mount.target for mount in launch.mounts if not mount.read_only]
    assert launch.env["SGLANG_CACHE_DIR"] == kept and not kept.startswith("/root")


def test_on_a_cpu_the_kv_cache_is_sized_for_the_load():
    load = Demand(64, total_tokens=2000)
    size = int(value(planned(host(), demand=load, engine="vllm"), "--kv-cache-memory-bytes"))
    assert 64 * 2000 < size / BYTES_PER_TOKEN < 64 * 2500
    assert int(value(planned(host(), demand=load, engine="sglang"), "--max-total-tokens")) == size / BYTES_PER_TOKEN
    assert value(planned(demand=load, engine="vllm"), "--kv-cache-memory-bytes") is None
    assert codes(planned(host(), demand=Demand(4000, total_tokens=2000), engine="vllm")) == ["load_exceeds_kv_cache"]


def test_on_a_cpu_vllms_cache_always_holds_one_request_of_the_length_that_it_allows():
    long_context = with_config(LLM, max_position_embeddings=10**6)
    assert value(planned(host(), long_context, engine="vllm"), "--max-model-len") == "auto"
    asked = planned(host(), long_context, engine="vllm", max_total_tokens=500_000)
    assert int(value(asked, "--kv-cache-memory-bytes")) > 500_000 * BYTES_PER_TOKEN


@pytest.mark.parametrize(
    "settings",
    [
        {"gpu_memory_fraction": 0.5},
        {"engine_args": ["--gpu_memory_utilization=0.5"]},
        {"environment": ["VLLM_CPU_KVCACHE_SPACE=2"]},
    ],
)
def test_the_users_own_cache_size_is_left_alone(settings):
    assert not {"--kv-cache-memory-bytes", "--max-model-len"} & set(planned(host(), engine="vllm", **settings).args)


def test_on_a_gpu_vllms_context_is_set_from_the_load_where_the_models_own_would_not_fit():
    long_context = with_config(LLM, max_position_embeddings=10**7)
    assert 4352 <= int(value(planned(of=long_context, demand=LONG, engine="vllm"), "--max-model-len")) < 10**7


def test_tgis_prefill_budget_is_raised_only_where_it_cannot_prefill_in_chunks():
    def budget(on, of=LLM, **settings):
        return value(planned(host(on), of, LONG, **settings), "--max-batch-prefill-tokens")

    assert budget("9.0") is None
    assert budget("gfx942") == budget("7.5") == budget("9.0", speculate=2) == "4608"
    assert budget("9.0", environment=["PREFILL_CHUNKING=0"]) == "4608"
    assert budget("9.0", with_config(LLM, model_type="qwen3")) == "4608"
    assert budget("9.0", with_config(LLM, model_type="qwen2_vl", vision_config=LLAMA)) is None  # Its default is 10,000.


def test_tgi_on_rocm_has_no_prefix_cache():
    with pytest.raises(InputError, match="paged attention"):
        planned(host("gfx942"), prefix_caching=True)
    assert planned(host("gfx942"), prefix_caching=True, environment=["ATTENTION=flashdecoding"]).engine == "tgi"
    assert codes(planned(host("gfx942"), demand=Demand(1, shared_prefixes=True))) == ["no_prefix_cache"]


def test_tensorrt_llm_is_told_the_beam_width():
    assert value(planned(engine="trtllm", demand=Demand(1, beam_width=4)), "--max_beam_width") == "4"


@pytest.mark.parametrize(
    ("engine", "sampling", "cached"),
    [
        ("vllm", "--generation-config", "--enable-prompt-tokens-details"),
        ("sglang", "--sampling-defaults", "--enable-cache-report"),
    ],
)
def test_a_benchmark_gets_no_sampling_defaults_from_the_model_and_cached_tokens_are_counted(engine, sampling, cached):
    assert {sampling, cached} <= set(planned(engine=engine, demand=Demand(1)).args)
    assert {sampling, cached} & set(planned(engine=engine).args) == {cached}


def test_a_quantization_that_vllm_lacks_is_refused_before_the_pull():
    with pytest.raises(InputError, match="has no quantize eetq"):
        planned(engine="vllm", quantize="eetq")


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, {"pooling_mode": "mean"}]
)
def test_sglang_does_not_silently_pool_an_encoder_the_wrong_way(pooling):
    mean = with_config(EMBEDDER, "1_Pooling/config.json", **pooling)
    with pytest.raises(InputError, match="trained with mean pooling"):
        planned(of=mean, engine="sglang")
    assert codes(planned(of=mean, image="me/sglang:2")) == ["wrong_pooling"]
    assert codes(planned(of=mean, engine="sglang", pooling="cls")) == []
    cls = with_config(EMBEDDER, "1_Pooling/config.json", pooling_mode_cls_token=True)
    assert "--disable-radix-cache" in planned(of=cls, engine="sglang").args
