"""What a request's JSON schema and tools demand of its reply."""

import re
from typing import Any

import msgspec

from txi_backend.protocols.fields import Fields, as_object, forced_tool, offered_tools, schema_of

_ABOUT_ARGUMENTS = re.compile("param|arg|input|propert", re.IGNORECASE).search


class Expectation(msgspec.Struct, omit_defaults=True):
    schema: Any = None
    """The JSON schema of the reply's text, if it has one."""
    tools: dict[str, Any] = {}
    """The tools that it may call, each with the schema of its arguments."""
    must_call: bool = False
    """Whether a reply without a call is invalid."""


def expectation_of(body: Fields, call_optional: bool) -> bytes:
    """The `Expectation` of a request's body as JSON, or nothing if any reply will do.

    A model that may choose must still call a tool, unless it has a schema to follow instead, is answering a tool's
    result, or `call_optional` is set.
    """
    schema = schema_of(body)
    if schema is None:
        schema = schema_of(as_object(body.get("parameters")))
    choice = body.get("tool_choice") or body.get("function_call") or "auto"
    functions = [as_object(tool.get("function", tool)) for tool in offered_tools(body) if choice != "none"]
    tools = {str(function["name"]): _parameters(function) for function in functions if "name" in function}
    if (forced := forced_tool(body)) in tools:
        tools = {forced: tools[forced]}
    if schema is None and not tools:
        return b""
    messages = body.get("messages")
    last = as_object(messages[-1]) if isinstance(messages, list) and messages else {}
    may_talk = call_optional or schema is not None or last.get("role") in ("tool", "function")
    return msgspec.json.encode(Expectation(schema, tools, bool(tools) and (choice != "auto" or not may_talk)))


def _parameters(function: Fields) -> Any:
    """What a tool says about its arguments. Where that is in no known field, it is kept as it is, and is no schema."""
    for name in ("parameters", "input_schema", "inputSchema"):
        if function.get(name):
            return function[name]
    described = {name: value for name, value in function.items() if value and isinstance(value, dict | list)}
    return {f"tool.{name}": value for name, value in described.items() if _ABOUT_ARGUMENTS(name)}
