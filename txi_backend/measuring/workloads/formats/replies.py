"""Reads the message that a log keeps of a reply, in the form of any of the three APIs."""

from contextlib import suppress
from typing import Any

from txi_backend.measuring.workloads.cells import is_missing, read_json
from txi_backend.measuring.workloads.formats import anthropic, responses
from txi_backend.measuring.workloads.messages import message_text, read_message
from txi_backend.measuring.workloads.other_forms import refuse_other_parts
from txi_backend.measuring.workloads.row import Row


def add_reply(row: Row, logged: Any) -> None:
    """Give a row the reply that was logged. Applications log anything as a result, so other values are no error."""
    value = read_json(logged)
    if choices := anthropic.objects(value.get("choices")) if isinstance(value, dict) else None:
        value = choices[0].get("message") or choices[0].get("text")
    elif isinstance(value, dict) and isinstance(value.get("output"), list):
        value = value["output"]
    with suppress(ValueError):
        if isinstance(value, list) and anthropic.objects(value):
            value = responses.messages_of(value)[0]
        if not (isinstance(value, dict) and value.keys() & {"role", "content", "tool_calls"}):
            value = {"content": value if isinstance(value, str) else logged}
        reply = read_message(anthropic.messages_of({**value, "role": "assistant"})[-1])
        refuse_other_parts([reply])
        if (not is_missing(text := message_text(reply)) and text != "{}") or "tool_calls" in reply:
            row.reply, row.answer = reply if row.messages else None, text
