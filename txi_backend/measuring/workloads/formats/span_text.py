"""Reads the request and the reply of a GenAI span, by the current attribute names and by the older ones.

A span's attributes come here by their names without case, dots and underscores.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from txi_backend.measuring.workloads.cells import read_json, read_object
from txi_backend.measuring.workloads.formats.anthropic import objects
from txi_backend.measuring.workloads.formats.calls import first, request_of

_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")


def request_in(span: dict[str, Any], events: list[dict[str, Any]]) -> dict[str, Any]:
    """The request's body, as far as the span has it. It is empty for a span without text and tools."""
    if logged := first(span, "genaiinputmessages", "genaiprompt"):
        request = request_of(logged)
    else:
        request = request_of(list(_numbered(span, "genaiprompt")) or _in_events(events))
    if turns := objects(request.get("messages")):
        instructions = read_json(first(span, "genaisysteminstructions"))
        if instructions and not objects(instructions):
            turns = [{"role": "system", "content": instructions}, *turns]
        elif parts := objects(instructions):
            turns = [*(parts if "role" in parts[0] else [{"role": "system", "parts": parts}]), *turns]
        request["messages"] = [message for turn in turns for message in _messages(turn)]
    if tools := objects(span.get("genaitooldefinitions")) or list(_functions(span)):
        request["tools"] = tools
    if request:
        request |= {name: first(span, f"genairequest{name.replace('_', '')}") for name in _SETTINGS}
    return request


def reply_of(span: dict[str, Any]) -> Any:
    logged = first(span, "genaioutputmessages", "genaicompletion")
    turns = objects(logged) or list(_numbered(span, "genaicompletion"))
    return _messages(turns[0])[-1] if turns else logged


def _messages(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """A message with `parts` as OpenAI's messages: one for each result of a tool, and one for the rest."""
    if "parts" not in turn:
        return [turn]
    results, content, calls, reasoning = [], list[Any](), [], None
    for part in objects(turn["parts"]):
        kind = part.get("type")
        if kind == "tool_call":
            function = {"name": part.get("name"), "arguments": _text(part.get("arguments") or {})}
            calls.append({"id": part.get("id"), "type": "function", "function": function})
        elif kind == "tool_call_response":
            result = _text(part.get("response", part.get("result", "")))
            results.append({"role": "tool", "tool_call_id": part.get("id"), "content": result})
        elif kind == "reasoning":
            reasoning = part.get("content")
        elif part.get("modality") == "image" and kind in ("uri", "blob"):
            url = part.get("uri") or f"data:{part.get('mime_type')};base64,{part.get('content')}"
            content.append({"type": "image_url", "image_url": {"url": url}})
        else:
            content.append(part)
    is_text = len(content) == 1 and content[0].get("type") == "text" and "content" in content[0]
    said = content[0]["content"] if is_text else content or None
    message = {"role": turn.get("role"), "content": said, "tool_calls": calls, "reasoning": reasoning}
    return [*results, message] if content or calls or not results else results


def _numbered(span: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """The messages of `gen_ai.prompt.0.role`, `gen_ai.prompt.0.content` and so on."""
    for at in (f"{name}{number}" for number in count()):
        role, content = first(span, f"{at}role"), span.get(f"{at}content")
        if not (role or content):
            return
        calls: list[dict[str, Any]] = []
        while called := first(span, f"{(call := f'{at}toolcalls{len(calls)}')}name"):
            function = {"name": called, "arguments": span.get(f"{call}arguments")}
            calls.append({"id": span.get(f"{call}id"), "type": "function", "function": function})
        parts = objects(content) if role != "tool" else []
        content = parts if parts and all("type" in part for part in parts) else content
        answers = first(span, f"{at}toolcallid")
        yield {"role": role or "user", "content": content, "tool_calls": calls, "tool_call_id": answers}


def _functions(span: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for at in (f"llmrequestfunctions{number}" for number in count()):
        if not (name := first(span, f"{at}name")):
            return
        parameters = read_object(span.get(f"{at}parameters"))
        yield {"name": name, "description": span.get(f"{at}description") or "", "parameters": parameters}


def _in_events(events: list[dict[str, Any]]) -> Any:
    """The prompt of an event `gen_ai.content.prompt`, or the messages of events such as `gen_ai.user.message`."""
    messages = []
    for event in events:
        name, attributes = str(event.get("name")), event.get("attributes")
        pairs = {
            str(pair.get("key")): read_object(pair.get("value")).get("stringValue") for pair in objects(attributes)
        }
        attributes = read_object(attributes) or pairs
        if logged := first(attributes, "gen_ai.prompt", "gen_ai.input.messages"):
            return logged
        if name.startswith("gen_ai.") and name.endswith(".message"):
            body = read_object(attributes.get("gen_ai.event.content")) or attributes
            calls, role = objects(body.get("tool_calls")), name.split(".")[1]
            messages.append(
                {"role": role, "content": body.get("content"), "tool_calls": calls, "tool_call_id": body.get("id")}
            )
    return messages


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
