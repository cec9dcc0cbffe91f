"""Requests in the form of OpenAI's Responses API, which are translated to its chat API."""

from typing import Any

from txi_backend.measuring.workloads.cells import read_object, shown
from txi_backend.measuring.workloads.formats.anthropic import HOSTED_TOOLS, objects
from txi_backend.measuring.workloads.formats.chat import TEXT_PARTS, read_conversation, turns_of
from txi_backend.measuring.workloads.formats.entry import Entry, Format, one_by_one
from txi_backend.measuring.workloads.row import Row

NO_HISTORY = "continued a conversation that only their provider stored, and are sent without its history"
_KEYS = frozenset(("previous_response_id", "text", "reasoning", "instructions", "tools", "tool_choice"))
_ITEMS = ("message", "function_call", "function_call_output", "reasoning")
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


def _fits(entry: Entry) -> bool:
    values = entry.values
    if not ((found := turns_of(entry)) or isinstance(values.get("input"), str)):
        return False
    items = objects(found[1]) if found else []
    if _KEYS.isdisjoint(values) and all("type" not in item and type(item.get("content")) is str for item in items):
        return False
    contents = (item["content"] for item in items if isinstance(item.get("content"), list))
    choice = read_object(values.get("tool_choice"))
    return (
        bool(values.get("previous_response_id"))
        or isinstance(values.get("text"), dict)
        or isinstance(values.get("reasoning"), dict)
        or bool(items and values.get("instructions"))
        or any("type" in tool and "function" not in tool for tool in objects(values.get("tools")))
        or (choice.get("type") == "function" and "function" not in choice)
        or any(item.get("type") in _ITEMS for item in items)
        or any(part.get("type") == "input_image" for content in contents for part in objects(content))
    )


def _read(entry: Entry) -> Row:
    request = type(entry.values)(entry.values)
    key, items = turns_of(entry) or ("input", [{"role": "user", "content": request.get("input")}])
    del request[key]
    system = [{"role": "system", "content": text}] if (text := request.pop("instructions", None)) else []
    request["messages"] = system + messages_of(items)
    tools = objects(request.pop("tools", None))
    request["tools"] = [_tool(tool) for tool in tools if tool.get("type", "function") == "function"]
    if (choice := read_object(request.get("tool_choice"))) and "function" not in choice:
        named = {"type": "function", "function": {"name": choice.get("name")}}
        request["tool_choice"] = named if choice.get("type") == "function" else choice.get("mode", "auto")
    if tools and not request["tools"]:
        request.pop("tool_choice", None)
    if isinstance(request.get("text"), dict):
        form = dict(read_object(request.pop("text").get("format")))
        if (kind := form.pop("type", "text")) != "text":
            request["response_format"] = {"type": kind, **({"json_schema": form} if form else {})}
    if isinstance(request.get("reasoning"), dict):
        request["reasoning_effort"] = request.pop("reasoning").get("effort")
    continues = request.pop("previous_response_id", None)
    row = read_conversation(Entry(entry.line, request, entry.file))
    if continues or len(request["tools"]) < len(tools):
        row.repaired = NO_HISTORY if continues else HOSTED_TOOLS
    return row


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) is not None}
    return tool if "function" in tool else {"type": "function", "function": function}


def messages_of(items: list[Any]) -> list[dict[str, Any]]:
    """A request's input, or a response's output, as chat messages. What the model did in a row is one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = str(item.get("type", "message")).strip().lower() if isinstance(item, dict) else None
        last = messages[-1] if messages and messages[-1].get("role") == "assistant" else None
        if kind == "message":
            content = item.get("content")
            message = {**item, "content": [_part(part) for part in content]} if isinstance(content, list) else {**item}
            if last and item.get("role") == "assistant" and not last.get("content"):
                last.update(message)
            else:
                messages.append(message)
        elif kind == "function_call_output":
            output = item.get("output")
            text = "\n".join(str(part.get("text", "")) for part in objects(output)) if type(output) is list else output
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
        elif kind in ("function_call", "reasoning"):
            if not last:
                messages.append(last := {"role": "assistant", "content": None})
            if kind == "reasoning":
                thoughts = objects(item.get("content") or item.get("summary"))
                last["reasoning"] = "\n\n".join(str(part.get("text", "")) for part in thoughts) or None
            else:
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                last["tool_calls"] = [*objects(last.get("tool_calls")), call]
        else:
            raise ValueError(f"the input holds {shown(kind or item)}, which the chat API has no form for; remove it")
    return messages


def _part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") == "input_image" and part.get("image_url"):
        return {"type": "image_url", "image_url": part["image_url"]}
    return part


FORMAT = Format("OpenAI's Responses", one_by_one(_read), parts=TEXT_PARTS, fits=_fits)
