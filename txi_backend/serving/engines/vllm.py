"""vLLM."""

import json
import re
from collections.abc import Iterator, Sequence

from txi_backend.errors import InputError
from txi_backend.serving.engines.base import OWN_SAMPLING_NOTE, Draft, Engine, Hardware
from txi_backend.serving.engines.cpu_cache import size_cpu_cache
from txi_backend.serving.engines.knobs import Knob, Situation, choice, doubling
from txi_backend.serving.engines.parallelism import layout_knob, take_ranks
from txi_backend.serving.engines.precision import precision_knobs
from txi_backend.serving.engines.speculation import USUAL_TOKENS, speculation_knob, take_speculation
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
from txi_backend.serving.facts import Gpu, ModelInfo, Placement, Vendor
from txi_backend.serving.models.budget import EngineMemory
from txi_backend.serving.models.fit import context_length
from txi_backend.serving.models.layers import language_config, mtp_layers

VERSION = "0.35.0"
_HEAD = re.compile(r"(For(CausalLM|ConditionalGeneration|\w+Classification)|(LMHead|Embedding|Reward)?Model)$")
_ROCM = {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201"}
_AITER = "VLLM_ROCM_USE_AITER"
_SHM_GIB = 16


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
        pipeline_parallel="--pipeline-parallel-size",
        seed="--seed",
        trust_remote_code="--trust-remote-code",
        gpu_memory_fraction="--gpu-memory-utilization",
        max_batch_size="--max-num-seqs",
        max_batch_tokens="--max-num-batched-tokens",
        max_total_tokens="--max-model-len",
        max_concurrent_requests="--max-num-queued-reqs",  # It counts the running requests too.
    )
    _spread(draft)
    _speculate(draft)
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
        _, default = _default_limits(draft.hardware.vendor, draft.gpus)
        draft.make_room("--max-num-seqs", draft.concurrency and min(draft.concurrency, step), default)
        draft.put("--enable-prompt-tokens-details")
        set_vllm_parser(draft)
        if draft.measures:
            draft.put("--generation-config", "vllm")
            draft.reasons["--generation-config"] = OWN_SAMPLING_NOTE
    sequences, tokens = (draft.flags.get(flag) for flag in ("--max-num-seqs", "--max-num-batched-tokens"))
    if sequences and tokens and int(sequences) > int(tokens):
        raise InputError("vLLM's step must hold a token of every request. Keep max_batch_size within max_batch_tokens.")
    if draft.hardware.vendor is None:
        _limit_cpu_cache(draft)
    if draft.settings.get("api_key"):
        _guard_routes(draft)
    draft.put("--shutdown-timeout", draft.drain_s)  # Without it, vLLM aborts its open requests at SIGTERM.
    if (drain_s := draft.flag_value("--shutdown-timeout") or "").isdecimal():
        draft.drain_s = int(drain_s)
    draft.env["VLLM_NO_USAGE_STATS"] = "1"


def _spread(draft: Draft) -> None:
    ranks = take_ranks(draft)
    if ranks.experts not in (1, ranks.gpus):
        raise InputError(f"vLLM divides the experts among all {ranks.gpus} GPUs. Set expert_parallel to true.")
    draft.put("--tensor-parallel-size", ranks.shards > 1 and ranks.shards, owner="num_shard")
    draft.put("--data-parallel-size", ranks.data > 1 and ranks.data, owner="data_parallel")
    draft.put("--enable-expert-parallel", ranks.experts > 1, owner="expert_parallel")


def _speculate(draft: Draft) -> None:
    if not (asked := take_speculation(draft, padding=0)):
        return
    options: dict[str, object] = {"method": asked.method}
    if other := draft.model.draft_model:  # Without a method, vLLM tells an EAGLE head from a small model by itself.
        options = {"model": draft.checkpoint.draft_model_path()}
        options |= {"revision": other.revision} if draft.checkpoint.is_downloaded(other) else {}
    layers = mtp_layers(language_config(draft.model.configs)) if asked.method == "mtp" else 0
    options["num_speculative_tokens"] = asked.tokens or (layers if layers > 1 else USUAL_TOKENS)
    draft.put("--speculative-config", json.dumps(options, separators=(",", ":")), owner=asked.setting)


def _default_limits(vendor: Vendor | None, gpus: Sequence[Gpu]) -> tuple[int, int]:
    """The tokens and the requests of a step, which vLLM takes from the GPU."""
    if vendor is None:
        return 2048, 128
    gib = min((gpu.memory_bytes or 0 for gpu in gpus), default=0) / 2**30
    if gib >= 160:
        return 16384, 1024
    return (8192, 1024) if gib >= 70 and "a100" not in gpus[0].name.lower() else (2048, 256)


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


def _knobs(situation: Situation) -> Iterator[Knob]:
    model, placement = situation.model, situation.placement
    step, batch = _default_limits(placement.vendor, placement.gpus)
    if model.job != "generate":  # A step of an encoder must hold its whole context.
        least = max(step, context_length(model) or 0)
        yield situation.limit("step", "max_batch_tokens", [n for n in doubling(2048, 65536) if n >= least], least)
        yield situation.limit("batch", "max_batch_size", doubling(256, 2048), batch)
        return
    yield from precision_knobs(situation)
    yield layout_knob(situation)
    yield choice("kernels", "kernels", *_rocm_kernels(situation))
    yield speculation_knob(situation)
    if gib := situation.offload_gib:  # It keeps these blocks in shared memory.
        shared = {"shm_size": f"{gib + _SHM_GIB}g"} if situation.in_image else {}
        yield choice("offload", "offload", {"engine_args.kv_offloading_size": gib, **shared}, needs="overflowing_cache")
    # Some models must read a whole image in one step. vLLM raises its default for them, but exits on a given step.
    least = 4096 if "vision_config" in model.configs.get("config.json", {}) else 512
    yield situation.limit("step", "max_batch_tokens", doubling(least, max(16384, 2 * step)), step)
    yield situation.limit("batch", "max_batch_size", doubling(16, 2048), batch)
    if placement.vendor:  # Left alone it takes all that is free, so any fraction makes its cache smaller.
        yield situation.limit("memory", "gpu_memory_fraction", (0.8, 0.85, 0.95), 1.0)


def _rocm_kernels(situation: Situation) -> list[dict[str, str]]:
    """vLLM leaves AMD's AITER kernels off. With them on, it still prefers its own attention, unless that is latent."""
    if situation.placement.vendor != "amd":
        return []
    aiter, backend = {f"environment.{_AITER}": "1"}, "engine_args.attention_backend"
    has_aiter, config = situation.is_amd("gfx942", "gfx950"), language_config(situation.model.configs)
    if "index_head_dim" in config:  # Sparse attention has only one backend.
        return [aiter] * has_aiter
    if "kv_lora_rank" in config:
        return [aiter, aiter | {backend: "TRITON_MLA"}] * has_aiter
    flash = aiter | {backend: "ROCM_AITER_FA"}
    shuffled = flash | {"environment.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}
    with_aiter = [flash, aiter, aiter | {backend: "ROCM_AITER_UNIFIED_ATTN"}, shuffled]
    return [*with_aiter * has_aiter, {backend: "TRITON_ATTN"}]


def _defaults(model: ModelInfo, placement: Placement) -> dict[str, object]:
    known: dict[str, object] = {"--kv-cache-dtype": "auto", "--data-parallel-size": 1, "--seed": 0, _AITER: 0}
    if any(gpu.memory_bytes for gpu in placement.gpus):
        step, batch = _default_limits(placement.vendor, placement.gpus)
        is_plain = model.job == "generate" and "vision_config" not in model.configs.get("config.json", {})
        known |= {"--max-num-seqs": batch} | ({"--max-num-batched-tokens": step} if is_plain else {})
    return known


ENGINE = Engine(
    name="vllm",
    title="vLLM",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    defaults=_defaults,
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
    shm_size=f"{_SHM_GIB}g",
    aliases={
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-q": "--quantization",
        "-dp": "--data-parallel-size",
        "-ep": "--enable-expert-parallel",
        "-sc": "--speculative-config",
    },
)
