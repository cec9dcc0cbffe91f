"""SGLang."""

from collections.abc import Iterator

from txi_backend.errors import InputError
from txi_backend.serving.engines.base import OWN_SAMPLING_NOTE, Draft, Engine, Hardware
from txi_backend.serving.engines.cpu_cache import size_cpu_cache
from txi_backend.serving.engines.knobs import Knob, Situation, choice, doubling
from txi_backend.serving.engines.parallelism import Ranks, layout_knob, take_ranks
from txi_backend.serving.engines.precision import precision_knobs
from txi_backend.serving.engines.sglang_memory import MEMORY, default_fraction, default_limits
from txi_backend.serving.engines.speculation import USUAL_TOKENS, speculation_knob, take_speculation
from txi_backend.serving.engines.support import (
    Support,
    by_quantization,
    by_transformers,
    catalog,
    worst,
)
from txi_backend.serving.engines.tool_parsers import wants_parser
from txi_backend.serving.engines.wrappers import sglang_key
from txi_backend.serving.facts import ModelInfo, Placement, Vendor
from txi_backend.serving.models.layers import expert_count, language_config

VERSION = "1.0.1"
_IMAGE = f"lmsysorg/sglang:v{VERSION}"
_ENCODERS = ("bert", "roberta", "xlm-roberta")
"""SGLang always takes the first token's vector for these, whatever pooling the model was trained with."""
_KEY_VARIABLE = "API_KEY"
_SPECULATING_BATCH = 48
"""How many requests it runs at once while it speculates, unless it is told otherwise."""


def _image(hardware: Hardware) -> str | None:
    if hardware.vendor == "nvidia":
        return _IMAGE if min(hardware.capabilities, default=8.0) >= 8.0 else None
    if hardware.arch != "amd64":
        return None
    if hardware.vendor is None:
        return f"{_IMAGE}-xeon"
    if hardware.gpu_archs <= {"gfx942"}:
        return f"{_IMAGE}-rocm720-mi30x"
    return f"{_IMAGE}-rocm720-mi35x" if hardware.gpu_archs == {"gfx950"} else None


def _support(model: ModelInfo, vendor: Vendor | None, trusted: bool) -> Support:
    known = catalog("sglang")
    listed = known["architectures"] & set(model.architectures)
    architecture = Support() if listed else by_transformers(model, trusted, known["transformers_types"])
    return worst(architecture, by_quantization(model, known["quantization"]))


def _describe(draft: Draft) -> None:
    draft.put("--model-path", draft.checkpoint.path(), owner="model")
    downloads = [each for each in (draft.model, draft.model.tokenizer) if each and draft.checkpoint.is_downloaded(each)]
    if len({each.revision for each in downloads}) > 1:
        raise InputError(
            "SGLang has one revision for the model and the tokenizer, so an export cannot pin both to what was "
            "measured. Put both in one folder or Hub repository, or use --engine vllm."
        )
    for each in downloads:
        draft.pin_revision("--revision", each)
    draft.name_model("--served-model-name", ":")  # A colon would select a LoRA adapter.
    draft.put("--tokenizer-path", draft.take("tokenizer") and draft.checkpoint.tokenizer_path(), owner="tokenizer")
    draft.listen("--host")
    draft.put("--is-embedding", draft.model.job != "generate")
    draft.put("--kv-cache-dtype", _kv_cache_dtype(draft.take("kv_cache_dtype")), owner="kv_cache_dtype")
    draft.map(
        dtype="--dtype",
        quantize="--quantization",
        pipeline_parallel="--pp-size",
        seed="--random-seed",
        trust_remote_code="--trust-remote-code",
        gpu_memory_fraction="--mem-fraction-static",
        max_batch_size="--max-running-requests",
        max_batch_tokens="--chunked-prefill-size",
        max_total_tokens="--context-length",
        max_concurrent_requests="--max-queued-requests",  # It counts only those that wait, and so admits more.
    )
    _speculate(draft, _spread(draft))
    is_ampere = any(capability < 8.9 for capability in draft.hardware.capabilities)
    if draft.flags.get("--quantization") == "fp8" and is_ampere and expert_count(language_config(draft.model.configs)):
        problem = "SGLang runs experts in fp8 only from compute capability 8.9. Drop quantize, or use --engine vllm."
        draft.refuse_if_pinned("will_not_start", problem)
    draft.put("--max-prefill-tokens", draft.flags.get("--chunked-prefill-size"))
    if draft.model.model_type in _ENCODERS:
        _encoder(draft)
    else:
        draft.put("--disable-radix-cache", draft.prefix_caching("--disable-radix-cache") is False)
    draft.put("--enable-metrics")
    if draft.model.job == "generate":
        draft.put("--enable-cache-report")
        draft.put("--reasoning-parser", "auto")  # Otherwise a model's thoughts and their markers are in its answer.
        if wants_parser(draft, "--tool-call-parser"):
            draft.put("--tool-call-parser", "auto")
            draft.reasons["--tool-call-parser"] = "Requests offer tools, so SGLang picks the model's tool parser."
        if draft.measures:
            draft.put("--sampling-defaults", "openai")
            draft.reasons["--sampling-defaults"] = OWN_SAMPLING_NOTE
    if draft.pinned:
        draft.health_path = "/ready"
    else:  # Versions before 1.0 have no /ready, and their /health generates a token unless this is off.
        draft.env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
    if draft.settings.get("cuda_graphs") == "0":
        draft.take("cuda_graphs")
        draft.put("--disable-decode-cuda-graph", owner="cuda_graphs")
        draft.put("--disable-prefill-cuda-graph", owner="cuda_graphs")
    if draft.settings.get("api_key"):
        _pass_key(draft)
    if draft.in_container:
        # A mount on its usual folder, /root/.cache, would hide the kernels that its image has there.
        draft.env |= {"SGLANG_CACHE_DIR": str(draft.cache), "SGLANG_JIT_CACHE_DIR": str(draft.cache / "jit")}
    if draft.hardware.vendor is None:
        draft.put("--device", "cpu", owner="device")
        draft.env["SGLANG_USE_CPU_ENGINE"] = "1"
        draft.notes.append("SGLang's CPU kernels need a Xeon with AMX. Without one, it runs a much slower path.")
        _limit_cpu_cache(draft)


def _spread(draft: Draft) -> Ranks:
    """To SGLang, the ranks that share a model's experts are a part of its tensor-parallel size."""
    ranks = take_ranks(draft)
    size = ranks.gpus if ranks.has_experts else ranks.shards
    draft.put("--tp-size", size > 1 and size, owner="num_shard")
    data_flag = "--attn-dp-size" if ranks.has_experts else "--dp-size"
    draft.put(data_flag, ranks.data > 1 and ranks.data, owner="data_parallel")
    draft.put("--ep-size", ranks.experts > 1 and ranks.experts, owner="expert_parallel")
    return ranks


def _speculate(draft: Draft, ranks: Ranks) -> None:
    if not (asked := take_speculation(draft)):
        return
    other = draft.model.draft_model
    algorithm = _algorithm_of(other) if other else "NGRAM" if asked.method == "ngram" else "NEXTN"
    if "--pp-size" in draft.flags or ("--attn-dp-size" in draft.flags and algorithm in ("NGRAM", "STANDALONE")):
        layout = "pipeline_parallel" if "--pp-size" in draft.flags else "data_parallel"
        raise InputError(f"SGLang cannot combine this {asked.setting} with {layout}. Drop one of the two.")
    draft.put("--speculative-algorithm", algorithm, owner=asked.setting)
    draft.put("--speculative-draft-model-path", draft.checkpoint.draft_model_path(), owner="speculation")
    if algorithm != "NGRAM":
        draft.pin_revision("--speculative-draft-model-revision", other)
    tokens = asked.tokens
    if algorithm == "NGRAM":  # Its default is a tree of guesses, and a number of tokens means one chain.
        draft.put("--speculative-ngram-max-bfs-breadth", tokens and 1)
    elif algorithm not in ("DFLASH", "DSPARK"):  # Those guess a whole block in one step.
        draft.put("--speculative-num-steps", tokens := tokens or USUAL_TOKENS)
        draft.put("--speculative-eagle-topk", 1)
    draft.put("--speculative-num-draft-tokens", tokens and tokens + 1, owner="speculate" if asked.tokens else None)
    if draft.demand:  # A limit beyond its largest CUDA graph would take memory from the cache.
        most = default_limits(draft.gpus, ranks.gpus)[1]
        draft.make_room("--max-running-requests", min(draft.concurrency or most, most), _SPECULATING_BATCH)


def _algorithm_of(draft_model: ModelInfo) -> str:
    """SGLang must be told what kind of model the draft is. Early EAGLE heads call themselves a model of one layer."""
    config, name = language_config(draft_model.configs), "".join(draft_model.architectures).upper()
    if named := next((kind for kind in ("DSPARK", "DFLASH", "EAGLE3") if kind in name), None):
        return named
    if "draft_vocab_size" in config:
        return "EAGLE3"
    return "EAGLE" if "EAGLE" in name or "ASSISTANT" in name or config.get("num_hidden_layers") == 1 else "STANDALONE"


def _pass_key(draft: Draft) -> None:
    """SGLang reads no variable for its key, and other users of the machine can read an argument."""
    if "--config" in draft.user_flags:
        raise InputError(
            "SGLang reads one --config file, and txi needs that for the API key. Move the file's settings into "
            "engine_args, or set api_key to false to publish it open."
        )
    if "--encoder-only" in draft.user_flags:
        raise InputError("With --encoder-only, SGLang asks for no API key. Set api_key to false to publish it open.")
    draft.wrapper = sglang_key(_KEY_VARIABLE)
    draft.notes.append("SGLang gets its API key through --config, from a file that only its user can read.")


def _encoder(draft: Draft) -> None:
    # With its prefix cache on, SGLang reuses the first token of an earlier text, and returns wrong vectors.
    if draft.take("prefix_caching"):
        raise InputError(f"SGLang's prefix cache gives wrong vectors for {draft.model.name}. Drop prefix_caching.")
    draft.put("--disable-radix-cache")
    trained = draft.model.configs.get("1_Pooling/config.json", {})
    modes = [key.removeprefix("pooling_mode_") for key, on in trained.items() if on is True and "pooling_mode_" in key]
    mode = str(trained.get("pooling_mode") or next(iter(modes), "cls")).removesuffix("_tokens").removesuffix("_token")
    if draft.settings.get("pooling") == "cls":
        draft.take("pooling")
    elif mode != "cls":
        draft.refuse_if_pinned(
            "wrong_pooling",
            f"{draft.model.name} was trained with {mode} pooling, but SGLang {VERSION} always uses cls pooling for "
            "this architecture, so its vectors would be wrong. Use --engine tei or vllm, or set pooling to cls to "
            "accept that.",
        )


def _limit_cpu_cache(draft: Draft) -> None:
    """Left alone, SGLang fills most of the host's free memory with its KV cache."""
    flag = "--max-total-tokens"  # To SGLang this is the size of the cache, and not the length of one request.
    if draft.flag_value("--mem-fraction-static") or draft.flag_value(flag):
        return
    _, tokens = size_cpu_cache(draft, flag, "--context-length")
    if tokens:
        draft.put(flag, tokens)
    else:
        del draft.reasons[flag]


def _kv_cache_dtype(name: str | None) -> str | None:
    return "fp8_e4m3" if name in ("fp8", "fp8_e4m3fn") else name


def _knobs(situation: Situation) -> Iterator[Knob]:
    model, placement = situation.model, situation.placement
    step, graph = default_limits(placement.gpus, placement.count)
    yield situation.limit("step", "max_batch_tokens", doubling(1024, max(16384, 2 * step)), step)
    if model.job != "generate":
        return
    # On Ampere only its dense layers have kernels for FP8 weights.
    fp8 = not expert_count(language_config(model.configs)) or situation.has_capability(8.9) or placement.vendor == "amd"
    yield from precision_knobs(situation, quantizes=fp8, loads=lambda stored: fp8 or "fp8" not in str(stored.scheme))
    yield layout_knob(situation)
    if placement.vendor == "amd":  # Its ROCm images turn AITER on, and its attention is AITER's either way.
        toggled = {"environment.SGLANG_USE_AITER": "0" if situation.in_image else "1"}
        yield choice("kernels", "kernels", {"engine_args.attention_backend": "triton"}, toggled)
    yield speculation_knob(situation)
    if gib := situation.offload_gib:
        bundle = {"engine_args.enable_hierarchical_cache": True, "engine_args.hicache_size": gib}
        yield choice("offload", "offload", bundle, needs="overflowing_cache")
    # It admits 2,048 requests or more by itself. A given limit also sets the largest CUDA graph, so one beyond the
    # usual graph takes memory from the cache.
    batch = _SPECULATING_BATCH if situation.config.speculates else 2048
    yield situation.limit("batch", "max_batch_size", doubling(8, graph), batch)
    yield situation.limit("schedule_conservativeness", "engine_args.schedule_conservativeness", (0.3, 1.3), 1.0)
    if placement.vendor:
        gpu = next((gpu for gpu in placement.gpus if gpu.memory_bytes), None)
        usual = default_fraction(gpu, placement.count) if gpu else 0.83
        steps = (round(usual + change, 2) for change in (-0.12, -0.05, 0.05))
        yield situation.limit("memory", "gpu_memory_fraction", (each for each in steps if 0 < each < 1), usual)


def _defaults(model: ModelInfo, placement: Placement) -> dict[str, object]:
    return {"--kv-cache-dtype": "auto", "--dp-size": 1, "--ep-size": 1, "--schedule-conservativeness": 1}


ENGINE = Engine(
    name="sglang",
    title="SGLang",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    defaults=_defaults,
    image=_image,
    support=_support,
    image_names=("sglang",),
    program=("sglang", "serve"),
    jobs={"generate": "openai", "embed": "openai"},
    weights=("safetensors", "bin"),
    port=30000,
    memory=MEMORY,
    raises_open_files=True,
    cuda_major=13,
    entrypoint=("sglang", "serve"),
    key_variable=_KEY_VARIABLE,
    shm_size="32g",
    aliases={
        "--model": "--model-path",
        "--tensor-parallel-size": "--tp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--data-parallel-size": "--dp-size",
        "--attention-data-parallel-size": "--attn-dp-size",
        "--expert-parallel-size": "--ep-size",
        "--ep": "--ep-size",
    },
)
