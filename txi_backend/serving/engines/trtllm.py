"""TensorRT-LLM's `trtllm-serve`, from a checkpoint or a built engine."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft, Engine, Hardware
from txi_backend.serving.engines.knobs import Knob, Situation, doubling
from txi_backend.serving.engines.parallelism import layout_knob, take_ranks
from txi_backend.serving.engines.precision import precision_knobs
from txi_backend.serving.engines.tool_parsers import require_parser, wants_parser
from txi_backend.serving.facts import ModelInfo, Placement
from txi_backend.serving.models.budget import EngineMemory
from txi_backend.serving.models.quantization import Quantization

VERSION = "1.2.1"
_OPTIONS = "txi-options.yaml"
_OPTIONS_FLAG = "--extra_llm_api_options"
_STEP_TOKENS = 8192


def _image(hardware: Hardware) -> str | None:
    usable = hardware.vendor == "nvidia" and min(hardware.capabilities, default=8.0) >= 8.0
    return f"nvcr.io/nvidia/tensorrt-llm/release:{VERSION}" if usable else None


def _describe(draft: Draft) -> None:
    if draft.hardware.vendor != "nvidia":
        raise InputError(f"TensorRT-LLM needs an NVIDIA GPU, not {draft.hardware}. Choose another engine.")
    built = draft.model.weights == "tensorrt"
    if built and not draft.model.tokenizer and not any("token" in name for name in draft.model.files):
        raise InputError(
            f"{draft.model.name} is a built engine without a tokenizer. Set tokenizer to its source model."
        )
    options = _options(draft, built) | ({} if built else _spread(draft))
    if options and draft.checkpoint.portable:
        folder = draft.checkpoint.path()
        draft.put(_OPTIONS_FLAG, draft.write_at_start(_OPTIONS, json.dumps(options), ENGINE.entrypoint))
    elif options:
        folder = draft.checkpoint.overlaid({_OPTIONS: json.dumps(options)})
        draft.put(_OPTIONS_FLAG, f"{folder}/{_OPTIONS}")
    else:
        folder = draft.checkpoint.path()
    draft.positional.append(folder)
    draft.pin_revision("--revision")
    if name := draft.take("served_name"):
        advice = "Drop served_name, or name a newer build with --image."
        if draft.pinned:
            raise InputError(f"TensorRT-LLM {VERSION} cannot give its model another name. {advice}")
        draft.put("--served_model_name", name, owner="served_name")
    draft.put("--tokenizer", draft.take("tokenizer") and draft.checkpoint.tokenizer_path(), owner="tokenizer")
    draft.listen("--host")
    draft.put("--backend", "tensorrt" if built else "pytorch")
    draft.map(
        num_shard="--tp_size",
        pipeline_parallel="--pp_size",
        trust_remote_code="--trust_remote_code",
        gpu_memory_fraction="--kv_cache_free_gpu_memory_fraction",
        max_batch_size="--max_batch_size",
        max_batch_tokens="--max_num_tokens",
        max_total_tokens="--max_seq_len",
    )
    if "--kv_cache_free_gpu_memory_fraction" in draft.flags:
        meaning = "To TensorRT-LLM, gpu_memory_fraction is the KV cache's share of what the weights leave free."
        draft.warnings.append(Notice("different_meaning", meaning))
    if draft.demand and (draft.demand.beam_width or 1) > 1:  # It refuses a request with any other width.
        is_given = draft.flag_value("--max_beam_width") == str(draft.demand.beam_width)
        draft.put("--max_beam_width", None if is_given else draft.demand.beam_width, owner="beam_width")
    if not built:
        draft.make_room("--max_batch_size", draft.concurrency, 2048)
        draft.make_room("--max_num_tokens", draft.request_tokens, _STEP_TOKENS)
        if _OPTIONS_FLAG not in draft.user_flags and not draft.is_replaced("--enable_chunked_prefill"):
            draft.limit_to_step("--max_num_tokens", _STEP_TOKENS)
    if wants_parser(draft, "--tool_parser"):
        require_parser(draft, "--tool_parser", "returns tool calls as plain text")
    draft.env["TRTLLM_NO_USAGE_STATS"] = "1"


def _spread(draft: Draft) -> dict[str, Any]:
    """Set the flags of the layout, and return its options. The data-parallel ranks count as tensor-parallel ones."""
    ranks = take_ranks(draft)
    if ranks.data > 1 and (ranks.shards > 1 or not ranks.has_experts):
        raise InputError(
            "TensorRT-LLM has data_parallel only for a model with experts, with one GPU for each rank. "
            "Set num_shard to 1 for such a model, or use replicas."
        )
    draft.put("--tp_size", ranks.gpus > 1 and ranks.gpus, owner="num_shard")
    draft.put("--ep_size", ranks.experts > 1 and ranks.experts, owner="expert_parallel")
    if ranks.data == 1:
        return {}
    draft.owners[_OPTIONS_FLAG] = "data_parallel"
    return {"enable_attention_dp": True}


def _options(draft: Draft, built: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    cache: dict[str, Any] = {}
    if (caching := draft.prefix_caching(_OPTIONS_FLAG)) is not None:
        cache["enable_block_reuse"] = caching
        if _OPTIONS_FLAG in draft.user_flags:
            advice = "Your options file replaces txi's. Prefix caching is on unless it has enable_block_reuse: false."
            draft.warnings.append(Notice("prefix_caching_on", advice))
    # A built engine has its number formats compiled in.
    if not built:
        if _OPTIONS_FLAG not in draft.user_flags:  # Without it, a request's response_format is ignored in silence.
            options["guided_decoding_backend"] = "xgrammar"
        if dtype := draft.take("dtype"):
            options["dtype"] = dtype
            draft.owners[_OPTIONS_FLAG] = "dtype"
        if kind := draft.take("kv_cache_dtype"):
            cache["dtype"] = "fp8" if kind.startswith("fp8_e4m3") else kind
            draft.owners[_OPTIONS_FLAG] = "kv_cache_dtype"
    # The file's kv_cache_config can override the flag for the fraction, so the fraction is repeated there.
    if cache and "gpu_memory_fraction" in draft.settings:
        cache["free_gpu_memory_fraction"] = draft.settings["gpu_memory_fraction"]
    return options | ({"kv_cache_config": cache} if cache else {})


def _loads(situation: Situation, stored: Quantization) -> bool:
    """It reads what NVIDIA's Model Optimizer writes, and few other formats. It needs the GPU's own FP8 arithmetic."""
    if stored.scheme == "fp8_block":
        return stored.method in ("fp8", "compressed-tensors") and situation.has_capability(9.0)
    is_read = stored.method.startswith("modelopt") or stored.method == "mxfp4"
    is_read |= (stored.method, stored.scheme) == ("compressed-tensors", "fp8_dynamic")
    return is_read and situation.has_capability(8.9)


def _knobs(situation: Situation) -> Iterator[Knob]:
    if situation.model.weights != "tensorrt":  # A built engine has its layout, limits and number formats compiled in.
        yield from precision_knobs(situation, quantizes=False, takes_name=False, loads=partial(_loads, situation))
        yield layout_knob(situation)
        yield situation.whole_input_step(doubling(2048, 32768), _STEP_TOKENS)
    yield situation.limit("memory", "gpu_memory_fraction", (0.7, 0.8, 0.95), 0.9)


def _defaults(model: ModelInfo, placement: Placement) -> dict[str, object]:
    limits = {"--max_num_tokens": _STEP_TOKENS, "--max_batch_size": 2048} if model.weights != "tensorrt" else {}
    return {"--kv_cache_free_gpu_memory_fraction": 0.9, **limits}


ENGINE = Engine(
    name="trtllm",
    title="TensorRT-LLM",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    defaults=_defaults,
    image=_image,
    image_names=("tensorrt-llm", "tensorrt_llm", "trtllm"),
    program=("trtllm-serve",),
    jobs={"generate": "openai"},
    weights=("safetensors", "bin", "tensorrt"),
    port=8000,
    memory=EngineMemory(cache_share=0.9, overhead_gib=1.25, graphs_gib=0.5, frees_windows=False),
    cuda_major=13,
    entrypoint=("bash", "-c", 'exec "$0" "$@"', "trtllm-serve"),  # Bash's start-up file sets up the libraries.
    cache_target="/root/.cache",
    shm_size="16g",
    word_separator="_",
    aliases={
        "--config": _OPTIONS_FLAG,
        "--tensor_parallel_size": "--tp_size",
        "--pipeline_parallel_size": "--pp_size",
        "--moe_expert_parallel_size": "--ep_size",
        "--free_gpu_memory_fraction": "--kv_cache_free_gpu_memory_fraction",
    },
)
