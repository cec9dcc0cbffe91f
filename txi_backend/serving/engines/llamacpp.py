"""llama.cpp's `llama-server`."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft, Engine, Hardware
from txi_backend.serving.engines.knobs import Candidate, Knob, Situation, choice, doubling
from txi_backend.serving.engines.parallelism import gpu_counts
from txi_backend.serving.engines.speculation import speculation_knob, take_speculation
from txi_backend.serving.engines.support import (
    Support,
    architecture_name,
    catalog,
    unsupported,
)
from txi_backend.serving.engines.wrappers import llamacpp_drain
from txi_backend.serving.facts import ModelInfo, Placement, Vendor
from txi_backend.serving.models.fit import context_length

VERSION = "b9246"
"""Only some builds get an image, so check that the tags exist before moving this."""
_QUANTIZED_CACHE_TYPES = ("q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
CACHE_TYPES = ("f32", "f16", "bf16", *_QUANTIZED_CACHE_TYPES)
_DEFAULT_SLOTS, _MAX_SLOTS = 4, 256
_USUAL_TOKENS = 4096
"""The cache per slot if the requests' length is unknown. The model's whole context per slot would seldom fit."""
_LARGEST_BATCH = 8192
"""An encoder's memory grows with the square of its batch, so only a workload or a setting raises it further."""
_UNCAPPED_POOL_TOKENS = 32768
_LONGEST_AT_ONCE = 4
"""How many requests of the whole context a shared cache holds beside usual ones, if there is memory to spare."""
_NGRAM_TOKENS = 12
"""How many tokens it looks up in the request, by default."""


def _image(hardware: Hardware) -> str | None:
    if hardware.vendor == "amd" and hardware.arch != "amd64":
        return None
    kind = {"nvidia": "server-cuda", "amd": "server-rocm", None: "server"}[hardware.vendor]
    return f"ghcr.io/ggml-org/llama.cpp:{kind}-{VERSION}"


def _support(model: ModelInfo, vendor: Vendor | None, trusted: bool) -> Support:
    if model.model_type is None or model.model_type in catalog("llamacpp")["model_types"]:
        return Support()
    return unsupported(f"does not know {architecture_name(model)}")


def _describe(draft: Draft) -> None:
    if set(draft.settings.get("api_key") or "") & set(',"'):
        raise InputError(
            'llama.cpp reads api_key as a list, so it would not recognize this key. Use one without , and ".'
        )
    if draft.checkpoint.is_downloaded(draft.model):
        _download(draft)
    else:
        draft.put("--model", draft.checkpoint.path(), owner="model")
    draft.name_model("--alias", ",")  # llama.cpp would split a name with commas into several names.
    draft.listen("--host")
    draft.wrapper = llamacpp_drain(draft.address, draft.port, draft.drain_s)
    draft.put("--metrics")
    draft.put("--embeddings", draft.model.job == "embed")
    draft.put("--reranking", draft.model.job == "rerank")
    draft.choose("pooling", "--pooling", ("cls", "mean", "last"), **{"last-token": "last"})
    _kv_cache(draft)
    draft.map(seed="--seed", max_batch_size="--parallel", max_batch_tokens="--batch-size")
    if draft.prefix_caching("--no-cache-prompt") is False:
        draft.put("--no-cache-prompt")
        draft.put("--cache-ram", 0)
    if draft.take("tokenizer"):
        own = "llama.cpp uses the tokenizer inside the GGUF file; tokenizer only sizes a benchmark's prompts."
        draft.warnings.append(Notice("ignored_setting", own))
    _speculate(draft)
    _slots(draft)
    _devices(draft)


def _download(draft: Draft) -> None:
    """Name the file by its URL, since --hf-repo takes no commit."""
    hub = (draft.user_env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    repo, commit = draft.checkpoint.path(), draft.model.revision
    draft.put("--model-url", f"{hub}/{repo}/resolve/{commit}/{quote(draft.model.files[0])}", owner="model")
    draft.env["LLAMA_CACHE"] = f"{draft.cache}/llama.cpp/{repo}/{commit}"


def _kv_cache(draft: Draft) -> None:
    cache_type = draft.choose("kv_cache_dtype", "--cache-type-k", CACHE_TYPES, float16="f16", bfloat16="bf16")
    draft.put("--cache-type-v", cache_type, owner="kv_cache_dtype")
    value_type = draft.user_flags.get("-ctv", cache_type)
    flash_attention = draft.user_flags.get("-fa") or draft.flag_value("--flash-attn")
    if value_type in _QUANTIZED_CACHE_TYPES and flash_attention in ("off", "disabled", "false", "0"):
        problem = f"llama.cpp does not start with a {value_type} KV cache while flash attention is off."
        draft.warnings.append(Notice("will_not_start", f"{problem} Leave flash attention on, or use an f16 cache."))


def _speculate(draft: Draft) -> None:
    if not (asked := take_speculation(draft)):
        return
    kinds = {"ngram": "ngram-simple", "mtp": "draft-mtp", "draft": "draft-simple"}
    draft.put("--spec-type", kinds[asked.method], owner=asked.setting)
    if asked.method != "ngram":
        draft.put("--spec-draft-n-max", asked.tokens, owner="speculate")
    elif asked.tokens:  # It makes no guess that is shorter than the n-gram which it looked up.
        draft.put("--spec-ngram-simple-size-m", asked.tokens, owner="speculate")
        draft.put("--spec-ngram-simple-size-n", min(asked.tokens, _NGRAM_TOKENS))
    if (other := draft.model.draft_model) and draft.checkpoint.is_downloaded(other):
        kind = re.split(r"[-.]", re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", other.files[0]))[-1]
        draft.put("--spec-draft-hf", f"{draft.checkpoint.draft_model_path()}:{kind}", owner="speculation")
        draft.notes.append(f"llama.cpp downloads the newest {other.name}, since it takes no commit for a draft model.")
    else:
        draft.put("--spec-draft-model", draft.checkpoint.draft_model_path(), owner="speculation")
    if other and draft.hardware.vendor is None:
        draft.put("--spec-draft-device", "none")


def _slots(draft: Draft) -> None:
    if int(draft.flags.get("--parallel") or 0) > _MAX_SLOTS:
        raise InputError(f"llama.cpp runs at most {_MAX_SLOTS} requests at once. Lower max_batch_size.")
    asked = draft.take("max_total_tokens")
    length = asked or draft.request_tokens or min(draft.context or _USUAL_TOKENS, _USUAL_TOKENS)
    if draft.model.job != "generate":  # An encoder's input must fit one physical batch.
        longest = max(draft.request_tokens or 0, asked or min(draft.context or 0, _LARGEST_BATCH))
        draft.make_room("--batch-size", longest, 2048)
        draft.put("--ubatch-size", draft.flags.get("--batch-size", 2048))
        if (batch := draft.flag_value("--ubatch-size") or "").isdecimal():
            draft.limit_context(int(batch))
    elif draft.demand and not draft.flag_value("--parallel"):
        slots = min(draft.concurrency or max(_UNCAPPED_POOL_TOKENS // length, _DEFAULT_SLOTS), _MAX_SLOTS)
        draft.make_room("--parallel", slots, _DEFAULT_SLOTS)
        if not draft.concurrency:
            limit = f"The load has no cap, but llama.cpp runs {slots} requests at once and queues the rest."
            draft.reasons.pop("--parallel", None)
            draft.warnings.append(Notice("batch_limit", f"{limit} Set max_batch_size to try another number."))
    stated = draft.flag_value("--parallel") or ""
    slots = int(stated) if stated.isdecimal() else _DEFAULT_SLOTS
    if asked:  # With a stated number of slots, llama.cpp divides its cache evenly among them.
        draft.put("--parallel", slots)
        draft.put("--ctx-size", asked * slots, owner="max_total_tokens")
        draft.reasons["--ctx-size"] = f"--ctx-size is {asked * slots}: {slots} slots of {asked} tokens."
    elif stated.isdecimal() and slots and "--no-kv-unified" in draft.user_flags:
        _size_cache(draft, slots * length, parts=slots, has_own_slots=True)
    else:
        draft.put("--kv-unified", bool(stated))
        if stated and "--cache-ram" in draft.flags:  # At 0, idle slots keep their tokens there and slow the others.
            draft.put("--cache-ram", 1)
        # When a shared cache is full, llama.cpp fails all its requests. So the longest must fit beside the others.
        beside = (slots - 1) * length if slots and draft.context and draft.model.job == "generate" else 0
        load_tokens = slots * length if stated or draft.request_tokens else 0
        if beside and draft.context and draft.room_tokens:  # A CPU's memory is not the server's alone.
            several = beside + draft.context + (min(slots, _LONGEST_AT_ONCE) - 1) * max(draft.context - length, 0)
            load_tokens = max(load_tokens, min(several, draft.room_tokens // (1 if draft.hardware.vendor else 4)))
        _size_cache(draft, load_tokens, parts=1, has_own_slots=bool(stated), beside=beside)


def _size_cache(draft: Draft, load_tokens: int, *, parts: int, has_own_slots: bool, beside: int = 0) -> None:
    """Size the cache for the whole load, and each of its `parts` for a request of the longest context that fits.

    `beside` is what the other slots hold while that request runs, for which it also makes room if there is any.
    """
    context = draft.context or (_UNCAPPED_POOL_TOKENS if parts == 1 else _USUAL_TOKENS)
    room = draft.room_tokens or (_UNCAPPED_POOL_TOKENS if has_own_slots else context + beside)
    each = max(load_tokens // parts, min(context + beside, room // parts))
    given = draft.flag_value("--ctx-size") or draft.user_env.get("LLAMA_ARG_CTX_SIZE")
    if given and given.isdecimal() and int(given):
        draft.limit_context(int(given) // parts)
    elif not given and (has_own_slots or each != context):
        draft.put("--ctx-size", each * parts)
        draft.limit_context(each)
        shared = f"the slots share one KV cache, and a request may have {min(each, context)} tokens"
        how = shared if parts == 1 else f"{parts} slots of {each} tokens"
        draft.reasons["--ctx-size"] = f"--ctx-size is {each * parts}: {how}."


def _devices(draft: Draft) -> None:
    rows, layers = draft.take("num_shard"), draft.take("pipeline_parallel")
    if rows and layers:
        raise InputError("llama.cpp splits a model by rows or by layers. Drop num_shard or pipeline_parallel.")
    if draft.hardware.vendor is None:
        draft.put("--device", "none", owner="device")
        return
    draft.put("--n-gpu-layers", "all")
    draft.put("--split-mode", "row" if rows else "layer" if layers else "none")


def _knobs(situation: Situation) -> Iterator[Knob]:
    if situation.model.job != "generate":
        longest = min(context_length(situation.model) or 0, _LARGEST_BATCH)
        yield situation.whole_input_step(doubling(512, _LARGEST_BATCH), max(longest, 2048))
        yield situation.limit("batch", "max_batch_size", doubling(1, 64), _DEFAULT_SLOTS)
    else:
        yield choice("kv_cache", "precision", {"kv_cache_dtype": "q8_0"})
        stages = (Candidate({"pipeline_parallel": count}, gpus=count) for count in gpu_counts(situation))
        yield Knob("layout", "layout", tuple(stages))
        yield speculation_knob(situation)
        yield situation.limit("batch", "max_batch_size", doubling(1, _MAX_SLOTS), _DEFAULT_SLOTS)
        yield situation.limit("step", "engine_args.ubatch_size", doubling(128, 2048), 512)
    if situation.placement.vendor is None:  # It turns flash attention on by itself, which is not always faster there.
        yield choice("kernels", "kernels", {"engine_args.flash_attn": "off"})


def _defaults(model: ModelInfo, placement: Placement) -> dict[str, object]:
    cache = dict.fromkeys(("--cache-type-k", "--cache-type-v"), "f16")
    return {"--batch-size": 2048, "--ubatch-size": 512, "--flash-attn": "auto", **cache}


ENGINE = Engine(
    name="llamacpp",
    title="llama.cpp",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    defaults=_defaults,
    image=_image,
    support=_support,
    image_names=("llama.cpp", "llamacpp", "llama-cpp", "llama-server"),
    program=("llama-server",),
    jobs={"generate": "openai", "embed": "openai", "rerank": "openai"},
    weights=("gguf",),
    port=8080,
    cuda_major=12,
    entrypoint=("llama-server",),
    key_variable="LLAMA_API_KEY",
    reads_env=r"LLAMA_API_KEY|LLAMA_ARG_\w+",
    list_separator=",",
    aliases={
        "-m": "--model",
        "-c": "--ctx-size",
        "-np": "--parallel",
        "-kvu": "--kv-unified",
        "-no-kvu": "--no-kv-unified",
        "-b": "--batch-size",
        "-ub": "--ubatch-size",
        "-md": "--spec-draft-model",
        "--model-draft": "--spec-draft-model",
        "-sm": "--split-mode",
        "-ngl": "--n-gpu-layers",
        "--gpu-layers": "--n-gpu-layers",
    },
)
