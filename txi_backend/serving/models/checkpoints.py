"""Finds the quantized copies of a model that its own owner publishes on the Hub."""

import re
import time
from collections.abc import Sequence
from functools import partial

from txi_backend.core.concurrency import in_threads
from txi_backend.core.types import Notice
from txi_backend.errors import TxiError
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models import resolve
from txi_backend.serving.models.layers import language_config
from txi_backend.serving.models.local import has_weights

DEADLINE_S = 20.0
_MOST = 8
_FORMAT = r"[-_.](fp8|(nv|mx)?fp4|awq|gptq|int4|w[48]a(4|8|16)|quantized|dynamic|static|block|kv|4bit)"
_SOURCE_TAG = "base_model:quantized:"
_SIZES = (
    *("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "num_experts", "moe_intermediate_size"),
)


def find_checkpoints(model: ModelInfo) -> tuple[tuple[ModelInfo, ...], tuple[Notice, ...]]:
    """Return the checkpoints, and a warning about any that could not be looked at. It downloads no weights.

    A checkpoint has the model's name followed by a format, names no other model as its source, and has the same sizes.
    """
    if model.source != "hub" or model.quantization or model.job != "generate" or "/" not in model.name:
        return (), ()
    from txi_backend.serving.models import hub

    ends, (owner, name) = time.monotonic() + DEADLINE_S, model.name.split("/")
    stem = re.sub(r"[-_.](bf16|fp16)$", "", name, flags=re.IGNORECASE)
    try:
        listed = hub.search(owner, stem, DEADLINE_S)
    except TxiError as error:
        return (), (_unknown(f"the quantized checkpoints of {model.name}", str(error)),)
    pattern = re.compile(f"{re.escape(f'{owner}/{stem}')}({_FORMAT})+", re.IGNORECASE)
    names = sorted(
        repo for repo, tags in listed.items() if pattern.fullmatch(repo) and not _has_other_source(tags, model)
    )
    found, warnings = [], []
    looks = in_threads(partial(_describe, task=model.task), names[:_MOST], _MOST, hub.THREAD)
    for repo, look in zip(names, looks, strict=False):
        try:
            found.append(look.result(max(0, ends - time.monotonic())))
        except (TxiError, TimeoutError) as error:
            warnings.append(_unknown(repo, str(error) or "the Hub gave no answer in time."))
    same = (each for each in found if each.quantization and has_weights(each.files) and _sizes(each) == _sizes(model))
    return tuple(same), tuple(warnings)


def _has_other_source(tags: Sequence[str], model: ModelInfo) -> bool:
    sources = {tag.removeprefix(_SOURCE_TAG).lower() for tag in tags if tag.startswith(_SOURCE_TAG)}
    return bool(sources) and model.name.lower() not in sources


def _describe(repo: str, task: str) -> ModelInfo:
    from txi_backend.serving.models.hub import open_repository

    return resolve.describe(repo, open_repository(repo, None), task)


def _sizes(model: ModelInfo) -> list[object]:
    config = language_config(model.configs)
    return [config.get(name) for name in _SIZES]


def _unknown(what: str, reason: str) -> Notice:
    return Notice("checkpoints_unknown", f"The tune leaves out {what}: {reason} To try one, use --vary server.model.")
