"""Requests in the form of Anthropic's Messages API, which are translated to OpenAI's chat API."""

import json
from typing import Any

from txi_backend.measuring.workloads.cells import read_json, read_object
from txi_backend.measuring.workloads.formats.chat import TEXT_PARTS, read_conversation, turns_of
from txi_backend.measuring.workloads.formats.entry import Entry, Format, one_by_one
from txi_backend.measuring.workloads.row import Row

HOSTED_TOOLS = "had tools that only their provider runs, which were left out"
_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_KEYS = frozenset(("stop_sequences", "anthropic_version", "output_config", "system", "tools", "tool_choice"))
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in a list, which may be stored as text."""
    items = read_json(value) if type(value) is str else value
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _fits(entry: Entry) -> bool:
    if not (found := turns_of(entry)):
        return False
    values = entry.values
    contents = [turn["content"] for turn in objects(found[1]) if isinstance(turn.get("content"), list)]
    if not contents and _KEYS.isdisjoint(values):
        return False
    return (
        bool(values.get("stop_sequences") or values.get("anthropic_version") or values.get("output_config"))
        or any("text" in block for block in objects(values.get("system")))
        or any("input_schema" in tool for tool in objects(values.get("tools")))
        or read_object(values.get("tool_choice")).get("type") in (*_CHOICES, "tool")
        or any(b.get("type") in _BLOCKS or "source" in b for content in contents for b in objects(content))
    )


def _read(entry: Entry) -> Row:
    key, turns = turns_of(entry) or ("", [])
    request = type(entry.values)(entry.values)
    request.pop("anthropic_version", None)
    request[key] = [message for turn in turns for message in (messages_of(turn) if isinstance(turn, dict) else [turn])]
    if blocks := objects(request.get("system")):
        request["system"] = "\n\n".join(str(block.get("text", "")) for block in blocks)
    if stop := request.pop("stop_sequences", None):
        request["stop"] = stop
    tools = objects(request.pop("tools", None))
    request["tools"] = [_tool(tool) for tool in tools if tool.get("type") in (None, "custom", "function")]
    if (choice := read_object(request.get("tool_choice"))) and "function" not in choice:
        named = {"type": "function", "function": {"name": choice.get("name")}}
        request["tool_choice"] = _CHOICES.get(str(choice.get("type")), named)
        if choice.get("disable_parallel_tool_use"):
            request["parallel_tool_calls"] = False
    if tools and not request["tools"]:
        request.pop("tool_choice", None)
    form = read_object(read_object(request.get("output_config")).get("format") or request.get("output_format"))
    if "schema" in form:
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": form["schema"]}}
        request.pop("output_config" if "output_config" in request else "output_format")
    row = read_conversation(Entry(entry.line, request, entry.file))
    if len(request["tools"]) < len(tools):
        row.repaired = HOSTED_TOOLS
    return row


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" not in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": {**function, "parameters": tool["input_schema"]}}


def messages_of(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """A turn as OpenAI's messages: one for each result of a tool, and one for the rest."""
    if not isinstance(turn.get("content"), list):
        return [turn]
    results, parts, calls, thoughts = [], list[Any](), [], []
    for block in turn["content"]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_result":
            content = block.get("content") or ""
            inner = [_part(part) for part in objects(content)] if isinstance(content, list) else []
            text = "\n".join(str(part["text"]) for part in inner if "text" in part) if inner else content
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
            parts += [part for part in inner if "text" not in part]  # No server takes an image in a result.
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": json.dumps(block.get("input", {}), ensure_ascii=False)}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "thinking":
            thoughts.append(str(block.get("thinking", "")))
        elif kind != "redacted_thinking":
            parts.append(_part(block) if kind else block)
    message = {"tool_calls": calls, "reasoning": "\n\n".join(thoughts) or None, **turn, "content": parts or None}
    return [*results, message] if parts or calls or not results else results


def _part(block: dict[str, Any]) -> dict[str, Any]:
    source = read_object(block.get("source"))
    if block.get("type") == "image" and source.get("type") in ("base64", "url"):
        url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
        return {"type": "image_url", "image_url": {"url": url}}
    if block.get("type") == "document" and source.get("type") == "text":
        return {"type": "text", "text": source.get("data")}
    return block


FORMAT = Format("Anthropic's Messages", one_by_one(_read), parts=TEXT_PARTS, fits=_fits)
