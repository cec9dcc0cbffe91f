"""vLLM."""

import json
import re
from collections.abc import Iterator

from txi_backend.errors import InputError
from txi_backend.serving.engines.base import OWN_SAMPLING_NOTE, Draft, Engine, Hardware
from txi_backend.serving.engines.cpu_cache import size_cpu_cache
from txi_backend.serving.engines.knobs import Knob, doubling, fp8_knobs
from txi_backend.serving.engines.support import (
    Support,
    architecture_name,
    by_quantization,
    by_transformers,
    catalog,
    uncertain,
    worst,
)
from txi_backend.serving.engines.tool_parsers import set_vllm_parser
from txi_backend.serving.engines.wrappers import VLLM_MIDDLEWARE, vllm_gate
from txi_backend.serving.facts import ModelInfo, Placement, Vendor
from txi_backend.serving.models.budget import EngineMemory

VERSION = "0.35.0"
_HEAD = re.compile(r"(For(CausalLM|ConditionalGeneration|\w+Classification)|(LMHead|Embedding|Reward)?Model)$")
_ROCM = {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201"}


def _image(hardware: Hardware) -> str | None:
    if hardware.vendor == "nvidia":
        return f"vllm/vllm-openai:v{VERSION}" if min(hardware.capabilities, default=7.5) >= 7.5 else None
    if hardware.vendor == "amd":
        return f"vllm/vllm-openai-rocm:v{VERSION}" if hardware.arch == "amd64" and hardware.gpu_archs <= _ROCM else None
    return f"vllm/vllm-openai-cpu:v{VERSION}-{'x86_64' if hardware.arch == 'amd64' else hardware.arch}"


def _support(model: ModelInfo, vendor: Vendor | None, trusted: bool) -> Support:
    known = catalog("vllm")
    formats = known["rocm_quantization" if vendor == "amd" else "quantization"] | {"auto-round"}  # It loads as inc.
    quantization = by_quantization(model, formats, " on ROCm" if vendor == "amd" else "")
    return worst(_architecture_support(model, trusted), quantization)


def _architecture_support(model: ModelInfo, trusted: bool) -> Support:
    known, names = catalog("vllm"), set(model.architectures)
    if model.job == "generate":
        listed = bool(names & known["generators"])
    else:
        # vLLM gives any model that it knows another head, as in LlamaForSequenceClassification.
        families = {_HEAD.sub("", name) for name in known["generators"] | known["embedders"] | known["scorers"]}
        listed = any(_HEAD.sub("", name) in families for name in names)
        scores = any(name in known["scorers"] or "Classification" in name for name in names)
        if listed and model.job != "embed" and not scores:
            return uncertain(
                f"would treat {architecture_name(model)} as an embedder, unless hf_overrides in engine_args names "
                "the head that the model's page gives"
            )
    return Support() if listed else by_transformers(model, trusted, known["transformers_types"])


def _describe(draft: Draft) -> None:
    draft.positional.append(draft.checkpoint.path())
    draft.owners["--model"] = "model"
    draft.pin_revision("--revision")
    draft.name_model("--served-model-name")
    draft.put("--tokenizer", draft.take("tokenizer") and draft.checkpoint.tokenizer_path(), owner="tokenizer")
    if draft.model.tokenizer:
        draft.pin_revision("--tokenizer-revision", draft.model.tokenizer)
    draft.listen("--host")
    if draft.model.job != "generate":
        draft.put("--runner", "pooling")
    if pooling := draft.choose("pooling", "--pooler-config", ("cls", "mean", "last-token")):
        draft.put("--pooler-config", json.dumps({"pooling_type": pooling.removesuffix("-token").upper()}))
    draft.put(
        "--kv-cache-dtype", (draft.take("kv_cache_dtype") or "").removesuffix("fn") or None, owner="kv_cache_dtype"
    )
    draft.map(
        dtype="--dtype",
        quantize="--quantization",
        num_shard="--tensor-parallel-size",
        pipeline_parallel="--pipeline-parallel-size",
        seed="--seed",
        trust_remote_code="--trust-remote-code",
        gpu_memory_fraction="--gpu-memory-utilization",
        max_batch_size="--max-num-seqs",
        max_batch_tokens="--max-num-batched-tokens",
        max_total_tokens="--max-model-len",
    )
    if (method := draft.flags.get("--quantization")) and method not in catalog("vllm")["quantization"]:
        advice = "Use a method that it has, such as fp8, or a checkpoint that is already quantized."
        draft.refuse_if_pinned("unknown_quantization", f"vLLM {VERSION} has no quantize {method}. {advice}")
    if method == "fp8" and draft.pinned and not draft.model.quantization:  # At load, the plain name is deprecated.
        draft.put("--quantization", "fp8_per_tensor")
    if (graphs := draft.take("cuda_graphs")) == "0":
        draft.put("--enforce-eager", owner="cuda_graphs")
    elif graphs:
        sizes = {"cudagraph_capture_sizes": [int(size) for size in graphs.split(",")]}
        draft.put("--compilation-config", json.dumps(sizes), owner="cuda_graphs")
    if (caching := draft.prefix_caching("--no-enable-prefix-caching")) is not None:
        draft.put("--enable-prefix-caching" if caching else "--no-enable-prefix-caching")
    if draft.model.job == "generate":
        # More sequences than a step has tokens is an error, and the smallest default step has 2048.
        step = int(draft.flags.get("--max-num-batched-tokens") or 2048)
        default = _default_sequences(draft)
        draft.make_room("--max-num-seqs", draft.concurrency and min(draft.concurrency, step), default)
        draft.put("--enable-prompt-tokens-details")
        set_vllm_parser(draft)
        if draft.measures:
            draft.put("--generation-config", "vllm")
            draft.reasons["--generation-config"] = OWN_SAMPLING_NOTE
    if draft.hardware.vendor is None:
        _limit_cpu_cache(draft)
    if draft.settings.get("api_key"):
        _guard_routes(draft)
    draft.put("--shutdown-timeout", draft.drain_s)  # Without it, vLLM aborts its open requests at SIGTERM.
    if (drain_s := draft.flag_value("--shutdown-timeout") or "").isdecimal():
        draft.drain_s = int(drain_s)
    draft.env["VLLM_NO_USAGE_STATS"] = "1"


def _default_sequences(draft: Draft) -> int:
    if draft.hardware.vendor is None:
        return 128
    large = [(gpu.memory_bytes or 0) >= 70 * 2**30 and "a100" not in gpu.name.lower() for gpu in draft.gpus]
    return 1024 if large and all(large) else 256


def _guard_routes(draft: Draft) -> None:
    """vLLM asks for its key only under a few prefixes, while /invocations, /score and others run the model too."""
    if "--grpc" in draft.user_flags or draft.user_env.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise InputError(
            "With --grpc or VLLM_USE_RUST_FRONTEND, txi cannot make vLLM ask for the API key on every route. "
            "Drop that setting, or set api_key to false to publish it open."
        )
    draft.env["VLLM_USE_RUST_FRONTEND"] = "0"
    draft.wrapper = vllm_gate()
    draft.put("--middleware", VLLM_MIDDLEWARE)
    draft.reasons["--middleware"] = "A small middleware makes vLLM ask for the key everywhere but /health and /metrics."


def _limit_cpu_cache(draft: Draft) -> None:
    """Left alone, vLLM reserves 92% of the host's memory, and exits if that much is not free."""
    sized = any(map(draft.flag_value, ("--gpu-memory-utilization", "--kv-cache-memory-bytes")))
    if sized or "VLLM_CPU_KVCACHE_SPACE" in draft.user_env:
        return
    size, tokens = size_cpu_cache(draft, "--kv-cache-memory-bytes", "--max-model-len")
    draft.put("--kv-cache-memory-bytes", size)
    # vLLM also exits unless the cache holds one request of the longest length that it allows.
    surely_fits = tokens and draft.context and tokens >= 2 * draft.context
    if not (surely_fits or draft.flag_value("--max-model-len")):
        draft.put("--max-model-len", "auto")
        draft.reasons["--max-model-len"] = (
            "If the model's whole context does not fit the KV cache, vLLM shortens it. Set max_total_tokens to choose."
        )


def _knobs(model: ModelInfo, placement: Placement) -> Iterator[Knob]:
    if model.job != "generate":
        yield Knob("max_batch_tokens", doubling(8192, 65536), default=8192)
        yield Knob("max_batch_size", doubling(256, 2048), default=256, blind=False)
        return
    yield from fp8_knobs(model, placement)
    # The default step has 2,048 or 8,192 tokens, depending on the GPU, and must hold a token of every sequence.
    yield Knob("max_batch_tokens", doubling(512, 16384), default=4096, at_least="max_batch_size")
    yield Knob("max_batch_size", doubling(16, 2048), default=256, blind=False)
    if placement.vendor:
        # Left alone it takes all that is free, so any fraction makes its cache smaller.
        yield Knob("gpu_memory_fraction", (0.8, 0.85, 0.95), default=1.0, blind=False)


ENGINE = Engine(
    name="vllm",
    title="vLLM",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    image=_image,
    support=_support,
    image_names=("vllm",),
    program=("vllm", "serve"),
    jobs={"generate": "openai", "embed": "openai", "rerank": "openai", "classify": "openai"},
    weights=("safetensors", "bin"),
    port=8000,
    # Version 0.35 may use all free memory, beyond this share.
    memory=EngineMemory(share=0.92, overhead_gib=1.25, graphs_gib=0.5, must_hold="context"),
    raises_open_files=True,
    cuda_major=13,
    entrypoint=("vllm", "serve"),
    key_variable="VLLM_API_KEY",
    reads_env="VLLM_API_KEY",
    cache_target="/root/.cache",
    shm_size="16g",
    aliases={"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-q": "--quantization"},
)
