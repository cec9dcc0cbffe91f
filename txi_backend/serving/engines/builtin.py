"""txi's own small server, on `transformers`."""

import sys
from collections.abc import Iterator

from txi_backend import __version__
from txi_backend.core.types import Notice, TaskKind
from txi_backend.serving.engines.base import Draft, Engine
from txi_backend.serving.engines.knobs import Knob, Situation, choice, doubling
from txi_backend.serving.images import image_tag

_TASKS: dict[TaskKind, str] = {
    "embed": "feature-extraction",
    "rerank": "text-ranking",
    "classify": "text-classification",
}


def _describe(draft: Draft) -> None:
    model = draft.model
    generates = model.job == "generate"
    draft.put("--model-id", draft.checkpoint.path(), owner="model")
    draft.pin_revision("--revision")
    draft.name_model("--served-model-name")
    text_task = "image-text-to-text" if model.task.startswith("image") else "text-generation"
    draft.put("--task", _TASKS.get(model.job, text_task), owner="task")
    draft.put("--tokenizer", draft.take("tokenizer") and draft.checkpoint.tokenizer_path(), owner="tokenizer")
    draft.put("--device", "cuda" if draft.hardware.vendor else "cpu", owner="device")
    draft.listen("--hostname")
    draft.choose("dtype", "--dtype", ("float16", "bfloat16", "float32"))
    draft.choose("pooling", "--pooling", ("cls", "mean", "last-token"))
    draft.map(
        seed="--seed",
        trust_remote_code="--trust-remote-code",
        max_concurrent_requests="--max-concurrent-requests",
        max_client_batch_size="--max-client-batch-size",
        max_batch_size="--max-batch-size",
        max_batch_tokens="--max-batch-tokens",
        max_input_tokens="--max-input-tokens",
    )
    if generates:
        draft.map(max_total_tokens="--max-total-tokens")
    if draft.hardware.vendor:
        draft.map(gpu_memory_fraction="--cuda-memory-fraction")
        if draft.in_container:
            advice = "The built-in image has CPU-only PyTorch unless it was built with a GPU's TORCH_BACKEND."
            draft.warnings.append(Notice("gpu_unused", advice))
    draft.make_room("--max-concurrent-requests", draft.queue_slots, 128 if generates else 512)
    draft.make_room(
        "--max-client-batch-size", draft.demand.batch_size if draft.demand else None, 4 if generates else 32
    )
    draft.make_room("--max-batch-tokens", draft.request_tokens, 4096 if generates else 16384)
    draft.make_room("--payload-limit", draft.payload_bytes, 2_000_000)


def _knobs(situation: Situation) -> Iterator[Knob]:
    if situation.model.job == "generate":
        yield situation.limit("step", "max_batch_tokens", doubling(512, 16384), 4096)
    else:
        yield situation.whole_input_step(doubling(1024, 65536), 16384)
    if situation.placement.vendor is None:
        yield choice("weights", "precision", {"dtype": "bfloat16"})


ENGINE = Engine(
    name="builtin",
    title="the built-in server",
    version=__version__,
    describe=_describe,
    knobs=_knobs,
    defaults=lambda model, placement: {"--max-batch-tokens": 4096 if model.job == "generate" else 16384},
    is_rival=False,
    image=lambda hardware: image_tag("server"),
    image_names=("txi-builtin",),
    program=(sys.executable, "-m", "txi_backend.builtin"),
    jobs={"generate": "tgi", "embed": "tei", "rerank": "tei", "classify": "tei"},
    weights=("safetensors", "bin"),
    port=80,
    raises_open_files=True,
    key_variable="API_KEY",
    reads_env="API_KEY|MODEL_ID|PORT",
    multi_gpu=False,
    aliases={"-p": "--port"},
    valued_switches=("--auto-truncate",),
)
