"""Reads the token counts of a reply, in the form of any of the three APIs."""

from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, read_count, read_object


def usage_of(usage: Any) -> tuple[int | None, int | None, int | None]:
    """The input, output and cached tokens of a reply's `usage`. Anthropic counts cached tokens beside the input."""
    usage = read_object(usage)
    details = read_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))

    def count(name: str, within: dict[str, Any] = usage) -> int | None:
        return None if is_missing(within.get(name)) else read_count(name, within[name])

    cached = count("cached_tokens", details) if details else count("cache_read_input_tokens")
    if "prompt_tokens" in usage:
        return count("prompt_tokens"), count("completion_tokens"), cached
    beside = (count("cache_read_input_tokens") or 0) + (count("cache_creation_input_tokens") or 0)
    return ((count("input_tokens") or 0) + beside) or None, count("output_tokens"), cached
