"""Fits defaults to what the server allows, and refuses what the user asked for beyond it, before any load."""

from txi_backend.config.run import WorkloadConfig
from txi_backend.core.types import Notice, Target, TaskKind
from txi_backend.errors import InputError

INPUT_TOKENS = 128
OUTPUT_TOKENS = 64
BATCH_SIZE = 8
TEMPLATE_TOKENS = 64
"""Room left for a chat template, which only the server applies."""
PAYLOAD_BYTES = 2_000_000
"""The default limit on a request's body in TGI and TEI, which neither reports."""


def batch_size(config: WorkloadConfig, job: TaskKind) -> int:
    """Inputs per request, before a server's own limit lowers the default."""
    return 1 if job == "generate" else config.batch_size or BATCH_SIZE


def fitted_batch_size(config: WorkloadConfig, target: Target) -> int:
    size, limit = batch_size(config, target.job), batch_limit(target)
    if limit and size > limit and config.batch_size:
        raise InputError(
            f"batch_size is {size}, but the server takes at most {limit} inputs per request; lower --batch-size, or "
            "start the server with a higher max_client_batch_size and max_concurrent_requests"
        )
    return min(size, limit or size)


def batch_limit(target: Target) -> int | None:
    """The most inputs per request. TEI also counts each input against its limit on concurrent requests."""
    limits = [target.max_client_batch_size, target.max_concurrent_requests if target.dialect == "tei" else None]
    return min(filter(None, limits), default=None)


def excess(target: Target, input_tokens: int, output_tokens: int) -> str | None:
    """A sentence on the server's limit that a request exceeds, or None if it fits."""
    if target.max_total_tokens and input_tokens + output_tokens > target.max_total_tokens:
        asked = f"{input_tokens} input and {output_tokens} output" if output_tokens else f"{input_tokens} input"
        return f"{asked} tokens exceed the server's limit of {target.max_total_tokens} in all (max_total_tokens)"
    if target.max_input_tokens and input_tokens > target.max_input_tokens:
        return f"{input_tokens} input tokens exceed the server's limit of {target.max_input_tokens} (max_input_tokens)"
    return None


def refuse_or_warn(target: Target, problem: str, remedy: str) -> Notice:
    """Refuse an input that is too long. For TEI, which cuts such an input and answers, return a warning."""
    if target.dialect != "tei":
        raise InputError(f"{problem}; {remedy}, or start the server with a higher limit")
    effect = "The server cuts such inputs, or refuses them if truncation is off; the figures count the tokens it read"
    return Notice("truncated_input", f"{problem}. {effect}. To avoid this, {remedy}.")


def payload_warnings(target: Target, size_bytes: int) -> list[Notice]:
    """A warning about a large request. It is not refused, since the server may have a higher limit."""
    if target.engine not in ("tgi", "tei") or size_bytes <= PAYLOAD_BYTES:
        return []
    message = (
        f"A request holds up to about {size_bytes / 1e6:.1f} MB, and {target.engine} refuses more than 2 MB unless "
        "started with a higher --payload-limit. Raise it, or lower --batch-size or the input length."
    )
    return [Notice("large_payload", message)]
