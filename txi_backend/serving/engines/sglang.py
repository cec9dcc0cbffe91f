"""SGLang."""

from collections.abc import Iterator

from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import OWN_SAMPLING_NOTE, Draft, Engine, Hardware
from txi_backend.serving.engines.cpu_cache import size_cpu_cache
from txi_backend.serving.engines.knobs import Knob, doubling, fp8_knobs
from txi_backend.serving.engines.support import (
    Support,
    by_quantization,
    by_transformers,
    catalog,
    worst,
)
from txi_backend.serving.engines.tool_parsers import wants_parser
from txi_backend.serving.engines.wrappers import sglang_key
from txi_backend.serving.facts import Gpu, ModelInfo, Placement, Vendor
from txi_backend.serving.models.budget import EngineMemory

VERSION = "1.0.1"
_IMAGE = f"lmsysorg/sglang:v{VERSION}"
_ENCODERS = ("bert", "roberta", "xlm-roberta")
"""SGLang always takes the first token's vector for these, whatever pooling the model was trained with."""
_KEY_VARIABLE = "API_KEY"
_MIB = 2**20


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
        num_shard="--tp-size",
        pipeline_parallel="--pp-size",
        seed="--random-seed",
        trust_remote_code="--trust-remote-code",
        gpu_memory_fraction="--mem-fraction-static",
        max_batch_size="--max-running-requests",
        max_batch_tokens="--chunked-prefill-size",
        max_total_tokens="--context-length",
    )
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


def _defaults(gpu: Gpu, count: int) -> tuple[int, int]:
    """The tokens of a prefill step and the largest batch with a CUDA graph, which SGLang takes from a GPU's memory."""
    gib = (gpu.memory_bytes or 0) / 2**30
    if gib < 20:
        return 2048, 8
    if gib < 60:
        return 4096, 128 if count < 4 else 160
    return (8192, 256 if count < 4 else 512) if gib < 160 else (16384, 512)


def _default_fraction(gpu: Gpu, count: int, config: ServerConfig | None = None) -> float:
    """What SGLang leaves for the weights and the cache, after its reserve for activations and CUDA graphs."""
    step, batch = _defaults(gpu, count)
    if config:
        step, batch = config.max_batch_tokens or step, config.max_batch_size or batch
    reserve_mib = 512 + 1.5 * max(step, 2048) + 128 * count
    if not (config and config.cuda_graphs == "0"):
        prefill_graphs = 42 + step // 512 if step > 4096 else 34 + step // 256
        reserve_mib += 2 * batch + 8 * prefill_graphs
    total_mib = (gpu.memory_bytes or _MIB) / _MIB
    return max(0, round(1 - max(reserve_mib, 10240 if total_mib > 61440 else 0) / total_mib, 3))


def _share(config: ServerConfig, gpu: Gpu, count: int) -> float:
    fraction = config.gpu_memory_fraction or _default_fraction(gpu, count, config)
    # Its attention on ROCm keeps a part for itself, even of a given fraction, unless the context is short.
    is_long = not config.max_total_tokens or config.max_total_tokens > 8192
    return fraction * 0.85 if gpu.vendor == "amd" and is_long else fraction


def _knobs(model: ModelInfo, placement: Placement) -> Iterator[Knob]:
    yield Knob("max_batch_tokens", doubling(1024, 16384), default=8192)
    if model.job != "generate":
        return
    yield from fp8_knobs(model, placement)
    gpu = next((gpu for gpu in placement.gpus if gpu.memory_bytes), None)
    # It admits 2,048 requests or more by itself. A given limit also sets the largest CUDA graph, so one beyond the
    # usual graph takes memory from the cache.
    graph = _defaults(gpu, placement.count)[1] if gpu else 256
    yield Knob("max_batch_size", doubling(8, graph), default=2048, blind=False)
    yield Knob("engine_args.schedule_conservativeness", (0.3, 1.3), default=1.0)
    if placement.vendor:
        usual = _default_fraction(gpu, placement.count) if gpu else 0.83
        steps = (round(usual + step, 2) for step in (-0.12, -0.05, 0.05))
        yield Knob("gpu_memory_fraction", tuple(step for step in steps if 0 < step < 1), default=usual, blind=False)


ENGINE = Engine(
    name="sglang",
    title="SGLang",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    image=_image,
    support=_support,
    image_names=("sglang",),
    program=("sglang", "serve"),
    jobs={"generate": "openai", "embed": "openai"},
    weights=("safetensors", "bin"),
    port=30000,
    memory=EngineMemory(own_share=_share, largest_share=0.95, overhead_gib=0),  # Its overhead is outside its share.
    raises_open_files=True,
    cuda_major=13,
    entrypoint=("sglang", "serve"),
    key_variable=_KEY_VARIABLE,
    shm_size="32g",
    aliases={"--model": "--model-path", "--tensor-parallel-size": "--tp-size", "--pipeline-parallel-size": "--pp-size"},
)
