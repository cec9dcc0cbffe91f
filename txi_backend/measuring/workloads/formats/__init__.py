"""The table of formats. Each is a small reader that turns a file's entries into the same `Row`s."""

from txi_backend.measuring.workloads.formats import (
    anthropic,
    chat,
    envelopes,
    langfuse,
    litellm,
    message_rows,
    opentelemetry,
    prompts,
    responses,
    sessions,
    traces,
)

FORMATS = (
    litellm.FORMAT,
    langfuse.FORMAT,
    opentelemetry.FORMAT,
    message_rows.FORMAT,
    envelopes.FORMAT,
    sessions.FORMAT,
    chat.AS_TEXT,
    anthropic.FORMAT,
    responses.FORMAT,
    chat.FORMAT,
    prompts.TOKEN_IDS,
    prompts.FORMAT,
    traces.FORMAT,
)
"""The first that fits a row reads it, so a format stands before those that would take its rows for their own."""
