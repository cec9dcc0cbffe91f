"""Sizes the KV cache on a CPU, where vLLM and SGLang would otherwise take nearly all of the host's memory."""

from txi_backend.core.display import show_bytes
from txi_backend.core.types import Notice
from txi_backend.serving.engines.base import Draft
from txi_backend.serving.models.kv_cache import KvCache, kv_cache
from txi_backend.serving.models.layers import language_config

_GIB = 2**30
_SMALLEST, _USUAL, _LARGEST = _GIB // 4, 4 * _GIB, 16 * _GIB
_USUAL_REQUESTS, _USUAL_TOKENS = 32, 4096
_BLOCK_TOKENS = 128
"""vLLM hands out its cache in blocks of this size, so a request can take up to one block more than its length."""


def size_cpu_cache(draft: Draft, flag: str, length_flag: str) -> tuple[int, int | None]:
    """The cache's size in bytes, and in tokens if the model's layers are known. The caller passes it as `flag`.

    It holds the benchmark's whole load if that is known, and always one request as long as `length_flag` allows.
    Without that flag it holds the model's whole context, as far as the usual size goes.
    """
    stated = draft.flag_value(length_flag) or ""
    limit = int(stated) if stated.isdecimal() else None
    cache = kv_cache(language_config(draft.model.configs), 4 if draft.flags.get("--dtype") == "float32" else 2)
    size, tokens = _USUAL, None
    if cache and cache.bytes_per_token:
        size = _size(draft, cache, limit)
        tokens = size // cache.bytes_per_token
        draft.limit_context(cache.longest_request(size))
    draft.reasons[flag] = (
        f"The KV cache takes {show_bytes(size)} of the host's memory. Set gpu_memory_fraction to give it more."
    )
    return size, tokens


def _size(draft: Draft, cache: KvCache, limit: int | None) -> int:
    tokens = draft.request_tokens or limit or min(draft.context or _USUAL_TOKENS, _USUAL_TOKENS)
    wanted = (draft.concurrency or _USUAL_REQUESTS) * cache.request_bytes(tokens + _BLOCK_TOKENS)
    load_is_known = draft.concurrency and draft.request_tokens
    one_request = cache.request_bytes((limit or draft.request_tokens or 0) + 2 * _BLOCK_TOKENS)
    whole_context = 0 if limit else min(cache.request_bytes((draft.context or 0) + 2 * _BLOCK_TOKENS), _USUAL)
    size = max(_SMALLEST, one_request, whole_context, min(wanted, _LARGEST if load_is_known else _USUAL))
    if load_is_known and size < wanted:
        message = (
            f"The load needs {show_bytes(wanted)} of KV cache, but txi reserves only {show_bytes(size)} of the host's "
            "memory, so some requests will wait. Set gpu_memory_fraction to give the engine a larger share."
        )
        draft.warnings.append(Notice("load_exceeds_kv_cache", message))
    return size
