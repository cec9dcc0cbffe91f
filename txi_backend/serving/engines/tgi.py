"""Text Generation Inference."""

import json
import re
from collections.abc import Collection, Iterator

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft, Engine, Hardware
from txi_backend.serving.engines.knobs import Knob, Situation, doubling
from txi_backend.serving.engines.parallelism import layout_knob
from txi_backend.serving.engines.precision import precision_knobs
from txi_backend.serving.engines.speculation import USUAL_TOKENS, speculation_knob, take_speculation
from txi_backend.serving.engines.support import (
    Support,
    architecture_name,
    by_own_code,
    by_quantization,
    catalog,
    uncertain,
    unsupported,
)
from txi_backend.serving.facts import ModelInfo, Placement, Vendor
from txi_backend.serving.models.budget import EngineMemory
from txi_backend.serving.models.cards import find_card
from txi_backend.serving.models.fit import context_length
from txi_backend.serving.models.layers import language_config
from txi_backend.serving.models.shapes import shape_of

VERSION = "3.3.7"
_IMAGE = f"ghcr.io/huggingface/text-generation-inference:{VERSION}"
_WITH_DTYPE = ("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4")
QUANTIZE = ("awq", "compressed-tensors", "eetq", "exl2", "gptq", "marlin", "fp8", *_WITH_DTYPE)
_NOT_FLASH = ("bloom", "mamba", "mpt", "opt", "t5")
_VISION_PREFILL_TOKENS = {"qwen2_vl": 10_000, "qwen2_5_vl": 10_000, "gemma3": 8000}
_RATED_CARDS = ("t4", "l4", "l40s", "a10g", "a40", "a100", "a100-40gb", "a100-pcie", "h100", "h100-nvl", "h200")
_ROUTER_CONFIG = "router_tokenizer_config.json"
_ROUTER_KEYS = ("chat_template", "bos_token", "eos_token", "tokenizer_class", "add_bos_token", "add_eos_token")
_SOCKET_PATH_BYTES = 100
_READS_ENV = (
    r"MODEL_ID|REVISION|VALIDATION_WORKERS|SHARDED|NUM_SHARD|QUANTIZE|SPECULATE|(KV_CACHE_)?DTYPE|TRUST_REMOTE_CODE"
    r"|MAX_(CONCURRENT_REQUESTS|BEST_OF|STOP_SEQUENCES|INPUT_LENGTH|(CLIENT_)?BATCH_SIZE|\w+_TOKENS)"
    r"|WAITING_SERVED_RATIO|CUDA_(GRAPHS|MEMORY_FRACTION)|HOSTNAME|(PROMETHEUS_|MASTER_)?PORT|SHARD_UDS_PATH"
    r"|MASTER_ADDR|HUGGINGFACE_HUB_CACHE|WEIGHTS_CACHE_OVERRIDE|DISABLE_(CUSTOM_KERNELS|GRAMMAR_SUPPORT)"
    r"|ROPE_(SCALING|FACTOR)|JSON_OUTPUT|OTLP_(ENDPOINT|SERVICE_NAME)|CORS_ALLOW_ORIGIN|API_KEY|WATERMARK_(GAMMA|DELTA)"
    r"|NGROK(_AUTHTOKEN|_EDGE)?|TOKENIZER_CONFIG_PATH|LORA_ADAPTERS|USAGE_STATS|PAYLOAD_LIMIT|ENABLE_PREFILL_LOGPROBS"
    r"|GRACEFUL_TERMINATION_TIMEOUT|PREFIX_CACHING|WORLD_SIZE|RANK"
)


def _image(hardware: Hardware) -> str | None:
    if hardware.arch != "amd64":
        return None
    if hardware.vendor == "nvidia":
        return _IMAGE if all(7.5 <= capability <= 9.0 for capability in hardware.capabilities) else None
    if hardware.vendor == "amd":
        return f"{_IMAGE}-rocm" if hardware.gpu_archs <= {"gfx90a", "gfx942"} else None
    return f"{_IMAGE}-intel-cpu"


def _support(model: ModelInfo, vendor: Vendor | None, trusted: bool) -> Support:
    known = catalog("tgi")
    if model.model_type is None or model.model_type in known["model_types"]:
        if model.quantization in ("marlin", "modelopt"):  # Its loaders have code for these, but it selects neither.
            return uncertain(f"does not list {model.quantization} quantization")
        return by_quantization(model, known["quantization"])
    name = architecture_name(model)
    if model.quantization in ("gptq", "awq", "exl2"):
        return unsupported(f"cannot load {name} with {model.quantization} quantization")
    if model.model_type not in known["transformers_types"]:
        return by_own_code(model, trusted, "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
    if model.quantization:
        return uncertain(f"leaves {name} to Transformers, which may not load its {model.quantization} quantization")
    return Support(reason=f"runs {name} through Transformers, since it has no implementation of its own")


def _lacks(config: ServerConfig) -> str | None:
    asked = {
        "expert_parallel": config.expert_parallel,
        "data_parallel": (config.data_parallel or 1) > 1,
        "pipeline_parallel": (config.pipeline_parallel or 1) > 1,
        "speculation but ngram": config.speculates and config.speculation not in (None, "ngram"),
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


def _describe(draft: Draft) -> None:
    draft.put("--model-id", _model_folder(draft), owner="model")
    draft.pin_revision("--revision")
    draft.listen("--hostname")
    draft.put("--num-shard", draft.take("num_shard") or 1, owner="num_shard")
    _precision(draft)
    _speculate(draft)
    draft.map(
        cuda_graphs="--cuda-graphs",
        trust_remote_code="--trust-remote-code",
        disable_custom_kernels="--disable-custom-kernels",
        gpu_memory_fraction="--cuda-memory-fraction",
        max_concurrent_requests="--max-concurrent-requests",
        max_client_batch_size="--max-client-batch-size",
        max_batch_size="--max-batch-size",
        max_batch_tokens="--max-batch-prefill-tokens",
        max_input_tokens="--max-input-tokens",
        max_total_tokens="--max-total-tokens",
    )
    if "--max-batch-size" in draft.flags:
        limit = "TGI applies max_batch_size only to a fresh batch. PREFILL_CHUNKING=0 in environment makes it a cap."
        draft.warnings.append(Notice("different_meaning", limit))
    if draft.hardware.vendor is None and "--cuda-graphs" not in draft.flags:
        draft.put("--cuda-graphs", 0)
    draft.make_room("--max-concurrent-requests", draft.queue_slots, 128)
    # Where TGI cannot prefill in chunks, this budget is also the longest request. Elsewhere it is left alone, since
    # TGI works out a much larger one from the GPU's speed.
    if not _prefills_in_chunks(draft):
        default = _VISION_PREFILL_TOKENS.get(draft.model.model_type or "", 4096)
        draft.make_room("--max-batch-prefill-tokens", draft.request_tokens, default)
        draft.limit_to_step("--max-batch-prefill-tokens")
    draft.make_room("--payload-limit", draft.payload_bytes, 2_000_000)
    draft.put("--usage-stats", "off")
    # After this time its launcher kills the router. An older image ignores the variable, but would refuse the flag.
    draft.env["GRACEFUL_TERMINATION_TIMEOUT"] = str(draft.drain_s)
    _prefix_caching(draft)

    if draft.in_container:
        # On ROCm, tuning results go into the Hub cache.
        draft.env |= dict.fromkeys(("HF_HOME", "HUGGINGFACE_HUB_CACHE"), str(draft.cache))
        draft.env["TRITON_CACHE_DIR"] = str(draft.cache / "triton")
    if not draft.own_network:
        socket = str(draft.cache / f"shard-{draft.port}")
        short = len(socket.encode()) <= _SOCKET_PATH_BYTES
        draft.put("--shard-uds-path", socket if short else f"/tmp/txi-shard-{draft.port}")
        draft.put("--master-port", draft.spare_port or None)
        draft.put("--prometheus-port", 0)


def _speculate(draft: Draft) -> None:
    if draft.settings.get("speculation") not in (None, "ngram") and draft.settings.get("speculate") != 0:
        raise InputError(
            "TGI's speculation is ngram, or a Medusa or MLP speculator that is named as the model itself. "
            "Set speculation to ngram, or use --engine vllm or sglang."
        )
    if draft.settings.get("speculate") == 0:  # This also turns off a speculator's own heads.
        draft.put("--speculate", 0, owner="speculate")
    if asked := take_speculation(draft):
        draft.put("--speculate", asked.tokens or USUAL_TOKENS, owner=asked.setting)


def _prefills_in_chunks(draft: Draft) -> bool:
    """Whether TGI splits a long prompt over several steps, as its own flash models do on a recent NVIDIA GPU."""
    return (
        _chunks_by_default(draft.model, draft.hardware.vendor, draft.hardware.gpu_archs)
        and draft.flag_value("--speculate") in (None, "0")
        and draft.user_env.get("ATTENTION") != "paged"
        and draft.user_env.get("PREFILL_CHUNKING", "1").lower() in ("1", "true")
    )


def _chunks_by_default(model: ModelInfo, vendor: Vendor | None, archs: Collection[str]) -> bool:
    flash = model.model_type in catalog("tgi")["model_types"] and model.model_type not in _NOT_FLASH
    is_recent = vendor == "nvidia" and all(float(arch) >= 8 for arch in archs)
    return flash and is_recent and "vision_config" not in model.configs.get("config.json", {})


def _prefix_caching(draft: Draft) -> None:
    caching = draft.prefix_caching("PREFIX_CACHING")
    if caching is not None:
        draft.env["PREFIX_CACHING"] = str(int(caching))
    if draft.hardware.vendor == "amd" and draft.in_container and "ATTENTION" not in draft.user_env:
        lack = "TGI's ROCm image uses paged attention, which has no prefix cache."
        if caching:
            advice = "Drop prefix_caching, name another ATTENTION in environment, or use --engine vllm."
            draft.refuse_if_pinned("no_prefix_cache", f"{lack} {advice}")
        elif caching is None and "PREFIX_CACHING" in draft.reasons:
            del draft.reasons["PREFIX_CACHING"]
            draft.warnings.append(Notice("no_prefix_cache", f"{lack} The prompts' shared prefixes will not be reused."))


def _precision(draft: Draft) -> None:
    dtype = draft.choose("dtype", "--dtype", ("float16", "bfloat16"))
    asked = draft.choose("quantize", "--quantize", QUANTIZE)
    stored = (draft.architecture.get("quantization_config") or {}).get("quant_method")
    method = asked or (stored if stored in QUANTIZE else None)
    if dtype and method and method not in _WITH_DTYPE:
        origin = f"quantize {method}" if asked else f"the {method} quantization that the model's config.json names"
        raise InputError(f"TGI cannot combine dtype {dtype} with {origin}. Drop dtype.")
    if method == "exl2" and draft.shards > 1:
        raise InputError("TGI cannot shard an exl2 model. Use one GPU, or another quantization.")
    kinds = {"nvidia": ("fp8_e4m3fn", "fp8_e5m2"), "amd": ("fp8_e4m3fn",), None: ("fp8_e5m2",)}[draft.hardware.vendor]
    draft.choose("kv_cache_dtype", "--kv-cache-dtype", kinds, fp8=kinds[0], fp8_e4m3="fp8_e4m3fn")


def _model_folder(draft: Draft) -> str:
    model, reasons = draft.model, []
    files: dict[str, str] = {}
    without: tuple[str, ...] = ()
    source = model.tokenizer or model
    tokenizer = dict(source.configs.get("tokenizer_config.json", {}))
    if draft.take("tokenizer"):
        reasons.append("TGI has no flag for a separate tokenizer")
    if model.weights == "bin" and not draft.checkpoint.is_downloaded(model):
        reasons.append("TGI converts .bin weights in place")
    if draft.in_container and re.search(r"\s", draft.checkpoint.path()):
        reasons.append("TGI's images split arguments at spaces")
    if source.chat_template and not tokenizer.get("chat_template"):
        tokenizer["chat_template"] = source.chat_template
        if draft.checkpoint.portable:
            text = json.dumps({key: tokenizer[key] for key in _ROUTER_KEYS if key in tokenizer})
            entrypoint = ("/tgi-entrypoint.sh",) if draft.hardware.vendor else ENGINE.program
            draft.env["TOKENIZER_CONFIG_PATH"] = draft.write_at_start(_ROUTER_CONFIG, text, entrypoint)
        else:
            reasons.append("TGI does not read chat_template.jinja")
            files["tokenizer_config.json"] = json.dumps(tokenizer)
    if draft.demand and draft.demand.ignore_eos and draft.measures:
        reasons.append("replies reach their full length only if TGI knows no end-of-text token")
        # The shards stop at the tokenizer's token or the generation config's. The router needs the real one for chat.
        endless = {"eos_token": None, "add_eos_token": False}
        if tokenizer.get("eos_token") and not tokenizer.get("pad_token"):
            endless["pad_token"] = tokenizer["eos_token"]
        generation = {**model.configs.get("generation_config.json", {}), "eos_token_id": []}
        files[_ROUTER_CONFIG] = json.dumps(tokenizer)
        files["tokenizer_config.json"] = json.dumps(tokenizer | endless)
        files["generation_config.json"] = json.dumps(generation)
        without = ("special_tokens_map.json",) if "eos_token" in tokenizer else ()
    if not reasons:
        return draft.checkpoint.path()
    draft.notes.append(f"The model is served through an overlay, and is not changed: {'; '.join(reasons)}.")
    folder = draft.checkpoint.overlaid(files, without)
    if _ROUTER_CONFIG in files:
        draft.env["TOKENIZER_CONFIG_PATH"] = f"{folder}/{_ROUTER_CONFIG}"
    return folder


def _default_step(model: ModelInfo, placement: Placement) -> int:
    """On a card that it knows, TGI's step is about as many tokens as the GPUs compute in a second."""
    card = find_card(placement.gpus[0].name) if placement.gpus else None
    shape = shape_of(language_config(model.configs))
    if card and shape and card.key in _RATED_CARDS and "vision_config" not in model.configs.get("config.json", {}):
        flops = 2 * (shape.attention + shape.dense + shape.experts * shape.expert_share)
        step = int(card.tflops_16 * 1e12 * placement.count / flops)
    else:
        step = _VISION_PREFILL_TOKENS.get(model.model_type or "", 4096)
    return min(step, context_length(model) or step)


def _knobs(situation: Situation) -> Iterator[Knob]:
    model, placement = situation.model, situation.placement
    yield from precision_knobs(situation, takes_name=False)
    yield layout_knob(situation, splits_experts=False)
    yield speculation_knob(situation, runs_mtp=False)
    step = _default_step(model, placement)
    steps = doubling(1024, max(16384, min(2 * step, 65536)))
    if _chunks_by_default(model, placement.vendor, situation.archs) and not situation.config.speculates:
        yield situation.limit("step", "max_batch_tokens", steps, step)
    else:
        yield situation.whole_input_step(steps, step)
    yield situation.limit("waiting_served_ratio", "engine_args.waiting_served_ratio", (1.2,), 0.3)
    yield situation.limit("max_waiting_tokens", "engine_args.max_waiting_tokens", (5, 40), 20)
    if placement.vendor:
        yield situation.limit("memory", "gpu_memory_fraction", (0.8, 0.9), 1.0)


def _defaults(model: ModelInfo, placement: Placement) -> dict[str, object]:
    return {"--waiting-served-ratio": 0.3, "--max-waiting-tokens": 20, "--cuda-memory-fraction": 1, "--speculate": 0}


ENGINE = Engine(
    name="tgi",
    title="TGI",
    version=VERSION,
    describe=_describe,
    lacks=_lacks,
    knobs=_knobs,
    defaults=_defaults,
    image=_image,
    support=_support,
    image_names=("text-generation-inference", "tgi"),
    program=("text-generation-launcher",),
    jobs={"generate": "tgi"},
    weights=("safetensors", "bin"),
    port=80,
    memory=EngineMemory(
        share=0.9,
        largest_share=0.9,
        fraction_scale=0.9,
        overhead_gib=1.25,
        must_hold="max_total_tokens",
        frees_windows=False,
    ),
    cuda_major=12,
    key_variable="API_KEY",
    reads_env=_READS_ENV,
    shm_size="1g",
    list_separator=",",
    valued_switches=("--sharded",),
    aliases={"-p": "--port", "--max-input-length": "--max-input-tokens"},
    splits_arguments=True,
)
