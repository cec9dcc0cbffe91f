"""The names that files give to the parts of a row."""

from functools import lru_cache

from txi_backend.measuring.workloads.cells import plain_name

# What each part of a row may be called, the likeliest meaning first.
_NAMES = {
    "text": "prompt text_input instruction question input inputs text query content sentence prompts context",
    "system": "system system_prompt system_message instructions",
    "texts": "texts documents passages",
    "messages": "messages conversations conversation turns",
    "ids": "input_ids logits prompt_token_ids",
    "images": "image images image_url",
    "input_tokens": "input_length ContextTokens request_tokens input_tokens prompt_tokens prompt_tokens_count "
    "num_prefill_tokens",
    "output_tokens": "output_tokens output_length output_tokens_count GeneratedTokens response_tokens "
    "output_len completion_tokens num_decode_tokens "
    "max_completion_tokens max_tokens max_new_tokens max_output_tokens",
    "time": "timestamp timestamp_ms timestamp_s arrived_at",
    "delay": "delay",
    "blocks": "hash_ids",
    "block_tokens": "block_size",
    "end_time": "end_timestamp",
    "cached_tokens": "cached_tokens",
    "session": "session_id conversation_id",
    "user": "user_id",
    "status": "status status_code http_status",
    "usage": "usage",
}


@lru_cache(maxsize=256)
def keys_by_part(names: tuple[str, ...]) -> dict[str, list[str]]:
    """For each part, the keys that may hold it."""
    given = {plain_name(name): name for name in reversed(names)}
    found = {part: [given[n] for n in map(plain_name, known.split()) if n in given] for part, known in _NAMES.items()}
    return {part: keys for part, keys in found.items() if keys}


def is_column(name: str) -> bool:
    """Whether a line with this name can be a table's header."""
    return bool(keys_by_part((name,)).keys() & {"text", "messages", "ids", "input_tokens", "output_tokens", "time"})
