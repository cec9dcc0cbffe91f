"""What the engines offer a tune, and when two set-ups are the same."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from tests.serving.engines.cases import EXPERTS, GGUF, LLAMA, LLM, MOE, codes, host, model, planned, value
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand
from txi_backend.errors import InputError
from txi_backend.serving.engines.knobs import KINDS
from txi_backend.serving.models.quantization import stored_quantization
from txi_backend.serving.plan.tunable import identity, knobs_for, overrides

FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
FORMATS = {
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "FP8-block": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    "FP8-dynamic": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"weights": FLOAT8, "input_activations": {"dynamic": True}}},
    },
    "FP8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "MXFP4": {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}},
    "8bit": {"quant_method": "bitsandbytes", "load_in_8bit": True},
}


def checkpoints_of(base):
    for name, settings in FORMATS.items():
        configs = base.configs | {
            "config.json": base.configs.get("config.json", {}) | {"quantization_config": settings}
        }
        yield model(name=f"{base.name}-{name}", configs=configs, quantization=stored_quantization(configs).method)


def knobs(engine, arch="9.0", of=LLM, demand=None, **settings):
    config = ServerConfig(model=of.name, **settings)
    launch = planned(host(*[arch] * 4), of, demand, engine=engine, **settings)
    return {knob.name: knob for knob in knobs_for(config, launch, 4, list(checkpoints_of(of)))}


def bundles(knob):
    return [dict(each.settings) for each in knob.candidates]


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**40))


@pytest.mark.parametrize(
    ("engine", "arch", "of"),
    [
        *[(engine, "9.0", MOE) for engine in ("vllm", "sglang", "trtllm", "tgi")],
        *[(engine, "gfx942", LLM) for engine in ("vllm", "sglang", "tgi")],
        ("llamacpp", "9.0", GGUF),
    ],
)
def test_every_candidate_can_be_planned_and_starts_a_server_of_its_own(engine, arch, of):
    on, found = host(*[arch] * 4), knobs(engine, arch, of)
    assert (kinds := [knob.kind for knob in found.values()]) == sorted(kinds, key=KINDS.index)
    seen = {identity(planned(on, of, engine=engine))}
    for candidate in (each for knob in found.values() for each in knob.candidates):
        changes = overrides(ServerConfig(model=of.name), candidate.settings)
        settings = {name.removeprefix("server."): given for name, given in changes.items()}
        launch = planned(on, candidate.model or of, engine=engine, **settings)
        assert launch.placement.count == (candidate.gpus or 1) and "ignored_setting" not in codes(launch)
        assert (identity(launch) in seen) == (candidate.gpus == 1), settings
        seen.add(identity(launch))


@pytest.mark.parametrize(
    ("engine", "arch", "of", "offered"),
    [
        ("vllm", "9.0", LLM, ["FP8", "at load", "FP8-dynamic", "FP8-block", "AWQ"]),
        ("vllm", "10.0", LLM, ["NVFP4", "MXFP4", "FP8", "at load", "FP8-dynamic", "FP8-block", "AWQ"]),
        ("vllm", "7.5", LLM, ["AWQ"]),
        ("vllm", "gfx90a", LLM, ["AWQ"]),
        ("sglang", "8.0", MOE, ["AWQ"]),
        ("trtllm", "9.0", LLM, ["FP8", "FP8-dynamic", "FP8-block"]),
        ("trtllm", "8.9", LLM, ["FP8", "FP8-dynamic"]),
        ("tgi", "9.0", LLM, ["at load", "FP8-dynamic", "FP8-block", "AWQ"]),
    ],
)
def test_the_precisions_are_those_that_the_engine_runs_on_the_gpu(engine, arch, of, offered):
    weights = knobs(engine, arch, of)["weights"]
    names = [each.get("model", "at load").removeprefix(f"{of.name}-") for each in bundles(weights)]
    assert names == offered


def test_a_checkpoint_is_pinned_and_served_under_the_models_name():
    first = bundles(knobs("vllm")["weights"])[0]
    assert first == {"model": "acme/llm-FP8", "revision": "c0ffee", "served_name": "acme/llm"}
    assert "served_name" not in bundles(knobs("vllm", served_name="chat")["weights"])[0]


def test_only_a_model_with_experts_gets_their_layouts():
    assert bundles(knobs("vllm")["layout"]) == [{"num_shard": count} for count in (1, 2, 4)]
    assert bundles(knobs("vllm", of=MOE)["layout"])[1:4] == [
        {"num_shard": 2},
        {"num_shard": 2, "expert_parallel": True},
        {"num_shard": 1, "data_parallel": 2, "expert_parallel": True},
    ]


def test_aiter_is_offered_only_where_it_runs():
    def with_aiter(arch, of=LLM):
        kernels = knobs("vllm", arch, of).get("kernels")
        offered = [each for each in bundles(kernels) if "environment.VLLM_ROCM_USE_AITER" in each] if kernels else []
        return {each.get("engine_args.attention_backend") for each in offered}

    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    assert with_aiter("gfx942") == {None, "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"}
    assert with_aiter("gfx950", model(configs={"config.json": LLAMA | latent})) == {None, "TRITON_MLA"}
    assert not with_aiter("gfx90a") and not with_aiter("9.0")


def test_speculation_and_offload_say_what_they_need():
    with_head = model(configs={"config.json": EXPERTS | {"num_nextn_predict_layers": 1}})
    found = knobs("vllm", of=with_head)
    assert bundles(found["speculation"]) == [{"speculation": "mtp"}, {"speculation": "ngram"}]
    assert (found["speculation"].needs, found["offload"].needs) == ("real_text", "overflowing_cache")
    assert bundles(found["offload"]) == [{"engine_args.kv_offloading_size": 128, "shm_size": "144g"}]
    assert {"speculate": 0} in bundles(knobs("vllm", speculation="ngram")["speculation"])


@pytest.mark.parametrize(
    ("settings", "gone"),
    [
        ({"quantize": "fp8"}, "weights"),
        ({"num_shard": 1}, "layout"),
        ({"engine_args": ["-dp", "2"]}, "layout"),
        ({"speculate": 0}, "speculation"),
        ({"prefix_caching": False}, "offload"),
        ({"max_batch_size": 8}, "batch"),
        ({"environment": {"VLLM_ROCM_USE_AITER": 0}, "engine_args": ["--attention-backend=ROCM_ATTN"]}, "kernels"),
    ],
)
def test_what_the_user_set_is_left_alone(settings, gone):
    assert knobs("vllm", "gfx942").keys() - knobs("vllm", "gfx942", **settings).keys() == {gone}


def test_a_bundle_joins_the_users_flags_and_variables():
    config = ServerConfig(model="m", engine_args=["--seed", "1"], environment=["A=b"])
    assert overrides(config, {"environment.C": "1", "engine_args.attention_backend": "X", "num_shard": 2}) == {
        "server.environment": ["A=b", "C=1"],
        "server.engine_args": ["--seed", "1", "--attention-backend", "X"],
        "server.num_shard": 2,
    }


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("vllm", {"num_shard": 1, "device_ids": 1, "kv_cache_dtype": "auto"}),
        ("vllm", {"max_batch_tokens": 8192, "engine_args": ["--max_num_seqs=1024"]}),
        ("vllm", {"environment": ["VLLM_ROCM_USE_AITER=0"], "dtype": "bfloat16"}),
        ("sglang", {"engine_args": {"schedule_conservativeness": 1.0}, "data_parallel": 1}),
        ("tgi", {"gpu_memory_fraction": 1, "speculate": 0}),
    ],
)
def test_a_default_that_is_spelled_out_starts_the_same_server(engine, settings):
    of = model(configs={"config.json": LLAMA | {"torch_dtype": "bfloat16"}})
    on = host("9.0", "9.0")
    other_ports = replace(on, free_port=5, spare_port=6)
    plain = identity(planned(on, of, engine=engine, runtime="process"))
    assert identity(planned(other_ports, of, engine=engine, runtime="process", **settings)) == plain
    assert identity(planned(on, of, engine=engine, runtime="process", max_total_tokens=999)) != plain


def test_no_step_is_shorter_than_a_request_or_an_image():
    long = Demand(1, total_tokens=6000)
    assert min(each["max_batch_tokens"] for each in bundles(knobs("tgi", "gfx942", demand=long)["step"])) > 6000
    assert "step_too_short" in codes(planned(host("gfx942"), demand=long, max_batch_tokens=1024))
    assert "step_too_short" in codes(planned(demand=long, engine="trtllm", max_batch_tokens=2048))
    vision = model(configs={"config.json": LLAMA | {"vision_config": {}}})
    assert bundles(knobs("vllm", of=vision)["step"])[0] == {"max_batch_tokens": 4096}
    assert value(planned(engine="vllm", max_batch_size=512, max_batch_tokens=512), "--max-num-seqs") == "512"
    with pytest.raises(InputError, match="a token of every request"):
        planned(engine="vllm", max_batch_size=1024, max_batch_tokens=512)
