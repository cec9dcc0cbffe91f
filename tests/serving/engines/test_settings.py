import json
from dataclasses import replace

import pytest

from tests.serving.engines.cases import EMBEDDER, GGUF, LLAMA, LLM, codes, host, model, planned, value
from txi_backend.builtin import flags
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand
from txi_backend.errors import InputError
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.plan.command import to_flags

SAMPLES = {
    "tokenizer": "acme/words",
    "seed": 0,
    "served_name": "chat",
    "model_kwargs": {"attn_implementation": "eager"},
    "shm_size": "3g",
    "memory_limit": "5g",
    "host": "0.0.0.0",
    "ports": {"80/tcp": 8123},
    "environment": ["A=b"],
    "volumes": {"/in": {"bind": "/out"}},
    "api_key": "sesame-1234",
    "dtype": "float16",
    "pooling": "mean",
    "quantize": "fp8",
    "kv_cache_dtype": "fp8_e5m2",
    "sharded": True,
    "num_shard": 2,
    "pipeline_parallel": 2,
    "data_parallel": 2,
    "expert_parallel": True,
    "speculation": "ngram",
    "speculate": 3,
    "cuda_graphs": "1,2",
    "trust_remote_code": True,
    "disable_custom_kernels": True,
    "prefix_caching": True,
    "gpu_memory_fraction": 0.5,
    "max_concurrent_requests": 7,
    "max_client_batch_size": 7,
    "max_batch_size": 7,
    "max_batch_tokens": 777,
    "max_input_tokens": 77,
    "max_total_tokens": 777,
    "engine_args": {"anything": 1},
    "kubernetes": {"namespace": "n"},
    "device": "cpu",
    "device_ids": 1,
    "gpus": "1",
    "devices": ["/dev/null"],
}
CHOOSE_THE_ENGINE = {"engine", "runtime", "image"}
NOT_FOR_ENGINES = {"model", "task", "revision", "no_weights", "host_root", "busy_gpu", "check_fit", "replicas", "slurm"}
NOT_FOR_ENGINES |= {"routing", "router_image"}
DEADLINES = {"connection_timeout", "first_request_timeout"}
CASES = [(name, LLM) for name in ("tgi", "vllm", "sglang", "trtllm", "builtin")]
CASES += [(name, EMBEDDER) for name in ("tei", "vllm", "sglang", "builtin")]
CASES += [
    ("llamacpp", GGUF),
    ("llamacpp", replace(GGUF, task="feature-extraction")),
    ("trtllm", model(weights="tensorrt")),
]


def test_every_field_and_engine_has_a_case():
    assert SAMPLES.keys() | CHOOSE_THE_ENGINE | NOT_FOR_ENGINES | DEADLINES == ServerConfig.model_fields.keys()
    assert {name for name, _ in CASES} == ENGINES.keys()


@pytest.mark.parametrize("runtime", ["docker", "process"])
@pytest.mark.parametrize(("engine", "of"), CASES, ids=[f"{name}-{of.job}-{of.weights}" for name, of in CASES])
def test_no_setting_is_dropped_in_silence(engine, of, runtime):
    def outcome(of, **settings):
        launch = planned(host("9.0", "9.0"), of, Demand(1), engine=engine, runtime=runtime, **settings)
        return replace(launch, model=None, notes=(), api_key=None)

    plain = outcome(of)
    for name, sample in SAMPLES.items():
        given = replace(of, tokenizer=model(name=sample)) if name == "tokenizer" else of
        try:
            launch = outcome(given, **{name: sample})
        except InputError as error:
            assert name in str(error) or "GPU" in str(error), name
            continue
        if name in (
            "sharded",
            "num_shard",
            "pipeline_parallel",
            "quantize",
            "dtype",
            "pooling",
            "kv_cache_dtype",
            "data_parallel",
            "speculation",
        ):
            assert (launch.args, launch.overlay) != (plain.args, plain.overlay), name
        elif name == "prefix_caching" and of.job != "generate" and engine in ("sglang", "llamacpp"):
            assert not {"--disable-radix-cache", "--no-cache-prompt"} & set(launch.args)
        else:
            assert launch != plain, name


def test_w10_zero_is_a_value_and_false_is_no_flag():
    launch = planned(host("9.0", "9.0"), device_ids=0, cuda_graphs=0, speculate=0, disable_custom_kernels=False)
    assert [gpu.index for gpu in launch.placement.gpus] == [0]
    assert (value(launch, "--cuda-graphs"), value(launch, "--speculate")) == ("0", "0")
    assert "--disable-custom-kernels" not in launch.args
    assert value(planned(engine="vllm", seed=0), "--seed") == "0"


def test_settings_that_ask_for_nothing_pass_on_an_engine_that_lacks_them():
    nothing = {"sharded": False, "trust_remote_code": False, "prefix_caching": False, "speculate": 0, "dtype": "auto"}
    assert planned(of=EMBEDDER, num_shard=1, pipeline_parallel=1, **nothing) == planned(of=EMBEDDER)


def test_pooling_is_never_defaulted():
    assert "--pooling" not in planned(of=EMBEDDER).args


@pytest.mark.parametrize("of", [LLM, EMBEDDER])
def test_a_seed_only_warns_on_tgi_and_tei(of):
    (warning,) = planned(of=of, seed=42).warnings
    assert warning.message.startswith("seed has no effect")


GPTQ = model(configs={"config.json": LLAMA | {"quantization_config": {"quant_method": "gptq"}}})


@pytest.mark.parametrize(
    ("of", "settings", "message"),
    [
        (LLM, {"dtype": "float16", "quantize": "gptq"}, "Drop dtype"),
        (GPTQ, {"dtype": "float16"}, "config.json names"),
        (LLM, {"dtype": "float32"}, "Use one of float16, bfloat16"),
        (LLM, {"pooling": "cls"}, "Drop pooling"),
        (LLM, {"quantize": "exl2", "num_shard": 2}, "cannot shard"),
        (LLM, {"num_shard": 4}, "more shards than GPUs"),
        (LLM, {"engine": "tgi", "pipeline_parallel": 2}, "TGI cannot honour"),
        (EMBEDDER, {"num_shard": 2}, "TEI uses one GPU"),
        (EMBEDDER, {"quantize": "awq"}, "TEI cannot honour"),
        (LLM, {"engine": "trtllm", "api_key": "sesame-1234"}, "has no API key"),
        (LLM, {"dtype": "float16", "model_kwargs": {"torch_dtype": "bfloat16"}}, "Drop one"),
        (LLM, {"engine_args": ["--port=1"]}, "sets that from ports"),
        (LLM, {"engine_args": {"api_key": "sesame-1234"}}, "Give it as api_key"),
        (LLM, {"engine_args": {"lora_adapters": "a b"}}, "split arguments at spaces"),
        (LLM, {"max_input_tokens": 9, "engine_args": {"max_input_length": 8}}, "from max_input_tokens"),
        (LLM, {"prefix_caching": False, "environment": ["PREFIX_CACHING=1"]}, "from prefix_caching"),
        (model(weights="tensorrt", files=("rank0.engine",)), {}, "without a tokenizer"),
    ],
)
def test_contradictions_are_refused(of, settings, message):
    with pytest.raises(InputError, match=message):
        planned(host("9.0", "9.0"), of, **settings)


def test_bitsandbytes_may_have_a_dtype():
    assert value(planned(dtype="bfloat16", quantize="bitsandbytes-nf4"), "--dtype") == "bfloat16"


def test_model_kwargs_stand_for_the_settings_of_the_same_meaning():
    launch = planned(model_kwargs={"trust_remote_code": True, "torch_dtype": "bfloat16", "revision": "main"})
    assert ("--trust-remote-code" in launch.args, value(launch, "--dtype"), launch.warnings) == (True, "bfloat16", ())
    assert "--trust-remote-code" not in planned(trust_remote_code=True, model_kwargs={"trust_remote_code": False}).args


def test_shards_default_to_the_gpus_chosen():
    four = host(*["9.0"] * 4)
    assert value(planned(four), "--num-shard") == "1"
    assert value(planned(four, gpus="all"), "--num-shard") == "4"
    assert value(planned(four, gpus="all", engine="vllm", pipeline_parallel=2), "--tensor-parallel-size") == "2"
    assert codes(planned(four, gpus="all", sharded=False)) == ["gpu_unused"]
    assert codes(planned(four, EMBEDDER, gpus="all")) == ["gpu_unused"]


def test_a_model_that_cannot_fit_is_refused_unless_the_check_is_off():
    huge = model(configs={"config.json": LLAMA | {"num_hidden_layers": 4000}})
    with pytest.raises(InputError, match=r"weights of acme/llm need"):
        planned(of=huge)
    launch = planned(of=huge, check_fit=False)
    assert codes(launch) == ["may_not_fit"]
    assert all(text in "\n".join(launch.notes) for text in ("Weights:", "0000:00:00.0"))


def test_engine_args_are_rendered_by_one_rule():
    given = {"off": False, "none": None, "on": True, "a_Zero": 0, "many": [1, 2], "map": {"k": True}, "-x": "a b"}
    expected = ["--on", "--a-Zero", "0", "--many", "1", "2", "--map", '{"k": true}', "-x", "a b"]
    assert to_flags(given, ENGINES["vllm"]) == expected
    assert to_flags({"cuda_graphs": [1, 2]}, ENGINES["tgi"]) == ["--cuda-graphs", "1,2"]
    assert to_flags({"auto_truncate": False}, ENGINES["tei"]) == ["--auto-truncate", "false"]
    assert to_flags({"max_beam_width": 2}, ENGINES["trtllm"]) == ["--max_beam_width", "2"]
    assert to_flags(["--as_it", "is"], ENGINES["vllm"]) == ["--as_it", "is"]


def test_engine_args_replace_an_automatic_flag_and_its_note():
    launch = planned(engine="vllm", demand=Demand(1), engine_args={"enable_prefix_caching": True})
    assert [word for word in launch.args if "prefix" in word] == ["--enable-prefix-caching"]
    assert not any("Prefix caching is off" in note for note in launch.notes)


@pytest.mark.parametrize(
    ("engine", "of", "is_off"),
    [
        ("tgi", LLM, lambda launch: launch.env.get("PREFIX_CACHING") == "0"),
        ("vllm", LLM, lambda launch: "--no-enable-prefix-caching" in launch.args),
        ("sglang", LLM, lambda launch: "--disable-radix-cache" in launch.args),
        ("llamacpp", GGUF, lambda launch: "--no-cache-prompt" in launch.args),
        ("trtllm", LLM, lambda launch: launch.overlay and '_reuse": false' in launch.overlay.files["txi-options.yaml"]),
    ],
)
def test_a_benchmark_turns_prefix_caching_off_unless_asked(engine, of, is_off):
    assert is_off(planned(of=of, engine=engine, demand=Demand(1)))
    assert not is_off(planned(of=of, engine=engine, demand=Demand(1), prefix_caching=True))
    assert not is_off(planned(of=of, engine=engine))


def test_a_benchmark_raises_the_limits_that_the_user_left_unset():
    heavy = Demand(concurrency=256, total_tokens=8000)
    launch = planned(host("gfx942"), demand=heavy)
    assert int(value(launch, "--max-concurrent-requests")) > 256
    assert int(value(launch, "--max-batch-prefill-tokens")) > 8000
    assert value(planned(demand=heavy, max_concurrent_requests=4), "--max-concurrent-requests") == "4"
    assert value(planned(demand=Demand(8, total_tokens=500)), "--max-concurrent-requests") is None
    assert int(value(planned(demand=Demand(None)), "--max-concurrent-requests")) > 10_000


def test_w6_tei_counts_inputs_and_not_calls():
    launch = planned(of=EMBEDDER, demand=Demand(concurrency=32, batch_size=256, total_tokens=512))
    assert int(value(launch, "--max-concurrent-requests")) >= 32 * 256
    assert value(launch, "--max-client-batch-size") == "256"
    assert int(value(launch, "--payload-limit")) > 2_000_000


def test_llamacpp_gives_each_slot_a_whole_context():
    launch = planned(of=GGUF, demand=Demand(16, total_tokens=100), max_total_tokens=512)
    assert (value(launch, "--parallel"), value(launch, "--ctx-size")) == ("16", str(16 * 512))


@pytest.mark.parametrize(
    ("cache", "flags", "starts"),
    [
        ("q8_0", {"flash_attn": "off"}, False),
        ("q4_0", ["-fa", "0"], False),
        ("q8_0", ["--flash_attn", "false"], False),
        ("q8_0", {}, True),
        ("bf16", {"flash_attn": "off"}, True),
        ("q8_0", ["-ctv", "f16", "-fa", "off"], True),
    ],
)
def test_llamacpp_needs_flash_attention_for_a_quantized_cache(cache, flags, starts):
    assert ("will_not_start" not in codes(planned(of=GGUF, kv_cache_dtype=cache, engine_args=flags))) == starts


def test_trtllm_keeps_the_memory_fraction_when_its_options_file_replaces_the_section():
    launch = planned(engine="trtllm", gpu_memory_fraction=0.5, kv_cache_dtype="fp8")
    options = json.loads(launch.overlay.files["txi-options.yaml"])
    assert options["kv_cache_config"] == {"dtype": "fp8", "free_gpu_memory_fraction": 0.5}


def test_usage_reporting_is_always_off():
    assert value(planned(), "--usage-stats") == "off"
    assert planned(engine="vllm").env["VLLM_NO_USAGE_STATS"] == "1"
    assert planned(engine="trtllm").env["TRTLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize("task", ["text-generation", "text2text-generation", "sentence-similarity", "text-ranking"])
def test_the_built_in_servers_own_parser_takes_its_plan(task):
    limits = {name: sample for name, sample in SAMPLES.items() if name.startswith("max_")}
    of = model(task, tokenizer=model(name="acme/words"))
    launch = planned(of=of, engine="builtin", tokenizer="acme/words", seed=0, dtype="float16", **limits)
    parsed = flags.parse(launch.args)
    assert (parsed.served_model_name, parsed.seed, parsed.port, parsed.ignored) == ("acme/llm", 0, 40001, ())


@pytest.mark.parametrize("name", ["environment", "volumes", "engine_args", "model_kwargs"])
def test_null_leaves_a_list_or_a_mapping_empty(name):
    assert getattr(ServerConfig(model="m", **{name: None}), name) == getattr(ServerConfig(model="m"), name)
