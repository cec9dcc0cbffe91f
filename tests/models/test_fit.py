from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.support import EMBEDDER, GENERATOR, RERANKER, need
from tests.support.models import LLAMA_70B, gguf_file, model_folder
from txi_backend.config.server import ServerConfig
from txi_backend.serving.facts import Gpu, Placement
from txi_backend.serving.models.fit import estimate
from txi_backend.serving.models.shapes import ARCHITECTURES, shape_of

GIB = 2**30
PARAMETERS = 70_553_706_496


def gpus(count=1, total=80 * GIB, used=0):
    cards = tuple(Gpu(index, "nvidia", "H100", "9.0", None, None, None, total, used) for index in range(count))
    return Placement("nvidia", cards, count)


def fit(model, placement, **settings):
    return estimate(ServerConfig(model=model.name, **settings), model, placement)


@pytest.fixture
def large(inspect, tmp_path):
    return inspect(model_folder(tmp_path, weights=None, **LLAMA_70B))


@pytest.fixture
def transformers():
    need(find_spec("torch") and find_spec("transformers"), "PyTorch and transformers are not installed")
    import transformers

    return transformers


def test_the_arithmetic_is_shown(large):
    result = fit(large, gpus(2))
    assert result.lines == (
        "Weights: 70,553,706,496 parameters x 2 bytes = 131.4 GiB",
        "KV cache: 2 x 80 layers x 8 KV heads x 128 values x 2 bytes = 320.0 KiB a token",
        "GPU memory: 2 x 80.0 GiB free = 160.0 GiB",
        "Left: 160.0 GiB - 131.4 GiB = 28.6 GiB, room for at most 93,662 tokens of KV cache",
    )
    assert (result.refusal, result.warnings) == (None, ())
    assert fit(large, gpus(2), kv_cache_dtype="fp8_e5m2").kv_bytes_per_token == 160 * 1024
    assert fit(large, gpus(16)).kv_bytes_per_token == 640 * 1024


def test_weights_that_cannot_fit_are_refused_with_ways_that_do(large):
    refusal = fit(large, gpus()).refusal
    for part in ("need 131.4 GiB", "80.0 GiB free", "num_shard: 2", "quantize: fp8", "--no-check-fit"):
        assert part in refusal
    assert fit(large, gpus(), quantize="fp8").refusal is None
    refusal = fit(large, gpus(total=48 * GIB)).refusal
    assert "num_shard: 4, on 4 such GPUs, or with a 4-bit checkpoint" in refusal
    assert "--no-check-fit" not in fit(large, gpus(), check_fit=False).refusal


def test_only_the_memory_that_the_server_may_use_counts(large):
    assert fit(large, gpus(2, used=20 * GIB)).free_bytes == 120 * GIB
    assert fit(large, gpus(2), gpu_memory_fraction=0.5).free_bytes == 80 * GIB
    assert fit(large, gpus(4), num_shard=1).free_bytes == 80 * GIB
    assert fit(large, gpus(4), num_shard=2, pipeline_parallel=2).free_bytes == 320 * GIB
    assert fit(large, Placement("nvidia", gpus().gpus + gpus(used=50 * GIB).gpus, 2)).free_bytes == 60 * GIB


def test_no_room_for_one_request_is_a_warning(large):
    result = fit(large, gpus(2), max_total_tokens=100_000)
    assert result.refusal is None
    assert [notice.code for notice in result.warnings] == ["tight_fit"]


def test_heads_that_do_not_divide_are_refused_but_pipeline_stages_need_not(large):
    assert "do not divide among 3 shards. Set num_shard to one of 1, 2, 4, 8, 16." in fit(large, gpus(3)).refusal
    assert fit(large, gpus(3), pipeline_parallel=3).refusal is None


@pytest.mark.parametrize("placement", [Placement(), Placement("amd", count=1), gpus(total=None)])
def test_the_cpu_and_unseen_gpus_get_sizes_and_no_refusal(large, placement):
    result = fit(large, placement)
    assert (result.weight_bytes, result.free_bytes, result.refusal) == (2 * PARAMETERS, None, None)


@pytest.mark.parametrize("config", [{"model_type": "novel"}, {"hidden_size": "big"}, {"num_attention_heads": 0}])
def test_an_unknown_architecture_has_no_estimate(inspect, tmp_path, config):
    result = fit(inspect(model_folder(tmp_path, **config)), gpus(total=1))
    assert result.lines[0].startswith("There is no memory estimate")
    assert (result.weight_bytes, result.refusal) == (None, None)


def test_heads_are_checked_even_without_an_estimate(inspect, tmp_path):
    model = inspect(model_folder(tmp_path, model_type="novel", text_config={"num_attention_heads": 28}))
    assert "28 attention heads" in fit(model, gpus(8)).refusal
    assert fit(model, gpus(4)).refusal is None


def test_a_quantized_checkpoint_weighs_what_its_files_do(inspect, tmp_path):
    model = inspect(model_folder(tmp_path, weights=None, quantization_config={"bits": 4}, **LLAMA_70B))
    assert 35 * GIB < fit(model, gpus()).weight_bytes < 37 * GIB
    assert fit(replace(model, sizes={"model.safetensors": 39 * GIB}), gpus()).weight_bytes == 39 * GIB


def test_a_gguf_model_that_is_too_large_is_only_warned_about(inspect, tmp_path):
    result = fit(inspect(gguf_file(tmp_path / "m.gguf")), gpus(total=10))
    assert (result.refusal, result.kv_bytes_per_token) == (None, 2 * 2 * 32 * 2)
    assert [notice.code for notice in result.warnings] == ["may_not_fit"]


@pytest.mark.model
@pytest.mark.parametrize("name", [GENERATOR, EMBEDDER, RERANKER, "distilbert/distilgpt2", "google/flan-t5-small"])
def test_counts_equal_those_of_real_models(transformers, fetch, name):
    info = fetch(name)
    model = getattr(transformers, info.configs["config.json"]["architectures"][0]).from_pretrained(info.path)
    assert fit(info, Placement()).parameters == model.num_parameters()


@pytest.mark.model
def test_the_kv_cache_equals_that_of_a_real_forward_pass(transformers, fetch, tmp_path):
    import torch

    info = fetch(model_folder(tmp_path))
    cache = transformers.AutoModelForCausalLM.from_pretrained(info.path)(torch.tensor([[1, 2, 3]])).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert 3 * fit(info, Placement()).kv_bytes_per_token == held


@pytest.mark.model
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_counts_equal_those_of_transformers_for_every_architecture(transformers, kind):
    import torch

    loaders = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
    if kind == "t5":
        loaders = ["AutoModelForSeq2SeqLM", "AutoModelForTextEncoding"]
    elif kind == "granite":
        loaders.pop()
    elif "bert" in kind or kind == "mpnet":
        loaders[1] = "AutoModelForMaskedLM"
    sizes = {"num_hidden_layers": 4} | ({"num_experts_per_tok": 2} if "deepseek" in kind else {})
    for loader in loaders:
        with torch.device("meta"):
            model = getattr(transformers, loader).from_config(transformers.AutoConfig.for_model(kind, **sizes))
        config = model.config.to_dict() | {"architectures": [type(model).__name__]}
        assert shape_of(config).parameters == model.num_parameters(), loader
