"""Text Embeddings Inference."""

from collections.abc import Iterator

from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft, Engine, Hardware
from txi_backend.serving.engines.knobs import Knob, Situation, doubling
from txi_backend.serving.engines.support import (
    Support,
    architecture_name,
    by_quantization,
    catalog,
    unsupported,
)
from txi_backend.serving.facts import ModelInfo, Vendor

VERSION = "1.9.3"
_PREFIXES = {7.5: "turing-", 8.0: "", 8.6: "86-", 8.9: "89-", 9.0: "hopper-", 10.0: "100-", 12.0: "120-"}
# The cuda- image holds one build per kind of GPU. GKE mounts nvidia-smi in a folder that is not on PATH.
_PICK_BUILD = (
    'gpu=$(PATH="$PATH:/usr/local/nvidia/bin" nvidia-smi --query-gpu=compute_cap --format=csv,noheader) || exit; '
    'case "$gpu" in 7.5*) build=75;; 8.*) build=80;; 9.0*) build=90;; 10.0*) build=100;; 12.0*) build=120;; '
    '*) echo "cuda compute cap $gpu is not supported"; exit 1;; esac; exec "$0-$build" "$@"'
)
_READS_ENV = (
    r"MODEL_ID|REVISION|TOKENIZATION_WORKERS|DTYPE|SERVED_MODEL_NAME|POOLING|AUTO_TRUNCATE|DEFAULT_PROMPT(_NAME)?"
    r"|MAX_(CONCURRENT_REQUESTS|BATCH_TOKENS|BATCH_REQUESTS|CLIENT_BATCH_SIZE)|DENSE_PATH|HF_(API_)?TOKEN|HOSTNAME"
    r"|(PROMETHEUS_)?PORT|UDS_PATH|HUGGINGFACE_HUB_CACHE|PAYLOAD_LIMIT|API_KEY|JSON_OUTPUT|DISABLE_SPANS"
    r"|OTLP_(ENDPOINT|SERVICE_NAME)|CORS_ALLOW_ORIGIN"
)


def _image(hardware: Hardware) -> str | None:
    if hardware.arch != "amd64" or hardware.vendor == "amd" or not hardware.capabilities <= _PREFIXES.keys():
        return None
    if hardware.vendor is None:
        prefix = "cpu-"
    else:
        # The cuda- image holds every build and picks one as it starts.
        prefix = _PREFIXES[min(hardware.capabilities)] if len(hardware.capabilities) == 1 else "cuda-"
    return f"ghcr.io/huggingface/text-embeddings-inference:{prefix}{VERSION}"


def _support(model: ModelInfo, vendor: Vendor | None, trusted: bool) -> Support:
    known, kind, name = catalog("tei"), model.model_type, architecture_name(model)
    classifies = not model.architectures or any(each.endswith("Classification") for each in model.architectures)
    if model.job != "embed" and not classifies:
        return unsupported(f"can {model.job} only with a classification head, which {name} lacks")
    # On a CPU it first tries an ONNX export, whatever the architecture.
    if kind is None or model.weights == "onnx" or (vendor is None and _has_onnx_export(model)):
        return Support()
    if kind not in known["model_types"]:
        return unsupported(f"does not know {name}")
    if kind in known["gpu_only"] and vendor is None:
        return unsupported(f"runs {name} only on an NVIDIA GPU")
    if kind in known["embed_only"] and model.job != "embed":
        return unsupported(f"cannot {model.job} with {name}")
    return by_quantization(model, frozenset())


def _has_onnx_export(model: ModelInfo) -> bool:
    return model.source != "hub" and any((model.path / file).exists() for file in ("model.onnx", "onnx/model.onnx"))


def _describe(draft: Draft) -> None:
    if draft.model.weights == "onnx" and draft.hardware.vendor:
        raise InputError("TEI reads ONNX weights only on the CPU. Set device to cpu, or use safetensors weights.")
    _require_tokenizer(draft)
    if draft.take("tokenizer"):
        draft.notes.append("The model is served through an overlay: TEI has no flag for a separate tokenizer.")
        draft.put("--model-id", draft.checkpoint.overlaid({}), owner="model")
    else:
        draft.put("--model-id", draft.checkpoint.path(), owner="model")
    draft.pin_revision("--revision")
    draft.name_model("--served-model-name")
    draft.listen("--hostname")
    draft.choose("dtype", "--dtype", ("float16", "float32"))
    draft.map(
        pooling="--pooling",
        max_concurrent_requests="--max-concurrent-requests",
        max_client_batch_size="--max-client-batch-size",
        max_batch_size="--max-batch-requests",
        max_batch_tokens="--max-batch-tokens",
    )
    if "--max-batch-requests" in draft.flags and draft.hardware.vendor is None:
        draft.warnings.append(
            Notice("different_meaning", "On the CPU, TEI replaces max_batch_size with 4, or 8 for ONNX.")
        )
    draft.make_room("--max-concurrent-requests", draft.queue_slots, 512)
    draft.make_room("--max-client-batch-size", draft.demand.batch_size if draft.demand else None, 32)
    draft.make_room("--max-batch-tokens", draft.request_tokens, 16384)
    draft.make_room("--payload-limit", draft.payload_bytes, 2_000_000)
    if not draft.own_network:
        draft.put("--prometheus-port", 0)
    if draft.pinned and draft.hardware.vendor:
        # The images' own script misreads the version of a 6xx driver, and then loads CUDA libraries that fail on it.
        one_build = len(draft.hardware.capabilities) == 1
        draft.entrypoint = ENGINE.program if one_build else ("sh", "-c", _PICK_BUILD, *ENGINE.program)
        draft.env["LD_LIBRARY_PATH"] = "/usr/local/cuda/lib64:/usr/local/nvidia/lib64"


def _require_tokenizer(draft: Draft) -> None:
    source = draft.model.tokenizer or draft.model
    if "tokenizer.json" in source.files or source.source == "merge":  # A merge's files are only a forecast.
        return
    problem = (
        f"TEI needs a tokenizer.json, and {source.name} has none. Set tokenizer to a model or folder that has one "
        "for the same vocabulary (transformers' save_pretrained writes it), or use --engine vllm or builtin."
    )
    if source.source == "hub" or "tokenizer_config.json" in source.files:
        raise InputError(problem)
    # A folder with no tokenizer at all can still be planned, like one with no weights.
    draft.warnings.append(Notice("will_not_start", problem))


def _knobs(situation: Situation) -> Iterator[Knob]:
    yield situation.whole_input_step(doubling(4096, 131072), 16384)


ENGINE = Engine(
    name="tei",
    title="TEI",
    version=VERSION,
    describe=_describe,
    knobs=_knobs,
    defaults=lambda model, placement: {"--max-batch-tokens": 16384},
    image=_image,
    support=_support,
    image_names=("text-embeddings-inference", "tei"),
    program=("text-embeddings-router",),
    jobs={"embed": "tei", "rerank": "tei", "classify": "tei"},
    weights=("safetensors", "bin", "onnx"),
    port=80,
    cuda_major=12,
    key_variable="API_KEY",
    reads_env=_READS_ENV,
    multi_gpu=False,
    list_separator=",",
    aliases={"-p": "--port"},
    valued_switches=("--auto-truncate",),
)
