"""Builds every history that txi sends, from files and from live replies, in a form that strict servers take.

Chat templates and servers refuse much that files hold. A history here has at most one system message, which is its
first. The user speaks next, and the roles then take turns. No message is empty. Each tool call is followed by its
result, and each result follows its call. To get there, messages are joined or change their role; no text is dropped.
"""

import json
from collections.abc import Iterable
from typing import Any

from txi_backend.measuring.workloads.messages import has_media, message_text
from txi_backend.measuring.workloads.scripts import Message
from txi_backend.protocols.fields import as_object
from txi_backend.protocols.tool_calls import read_call

_NEXT_ROLE = {"system": "user", "user": "assistant", "assistant": "user"}
_EMPTY_RESULT = "(no output)"


def extended(history: list[Message], messages: Iterable[Message]) -> list[Message]:
    """A new list of a history that this function built, and more messages. None of those given is changed.

    If the model speaks last, its calls stay as they are, since their results may still come.
    """
    history = history.copy()
    for message in messages:
        if history and _follows_plainly(history[-1], message):
            history.append(message)
        elif message["role"] == "tool" and (waiting := _unanswered(history)[1]):
            given = message.get("tool_call_id")
            content = message["content"] if _has_content(message) else _EMPTY_RESULT
            history.append({**message, "content": content, "tool_call_id": given if given in waiting else waiting[0]})
        elif message["role"] != "assistant":
            if _has_content(message):
                _add_input(history, message)
        elif reply := as_reply(message, len(history)):
            _add_reply(history, reply)
    if history and history[-1]["role"] == "tool":
        _close_calls(history)
    return history


def as_reply(message: Message, place: int = 0) -> Message | None:
    """The model's message as a client sends it back, or None if it holds nothing. `place` makes spare ids unique.

    Engines refuse a call without a name or whose arguments are no JSON object, so such a call becomes text. Reasoning
    goes back only beside a call. A reply that is all reasoning goes back as its text, so that the history still grows.
    """
    if len(message) == 2:
        return message if _has_content(message) else None
    reasoning, given = message.get("reasoning"), message.get("tool_calls") or []
    reply: Message = {key: message[key] for key in ("role", "content", "name") if key in message}
    calls: list[Message] = []
    for call in given if isinstance(given, list) else [given]:
        call = {"function": call, "id": call.get("id")} if isinstance(call, dict) and "name" in call else call
        name, arguments = read_call(call)
        if name and arguments is not None:
            written = call["function"].get("arguments")
            function = {
                "name": name,
                "arguments": _text(written if written and isinstance(written, str) else arguments),
            }
            id = _unused_id(call.get("id"), calls, place)
            calls.append({"id": id, "type": "function", "function": function})
        else:
            reply = _with_text(reply, _text(as_object(as_object(call).get("function")).get("arguments") or call))
    if calls:
        return with_reasoning({**reply, "tool_calls": calls}, reasoning)
    reply = reply if _has_content(reply) else {**reply, "content": reasoning}
    return reply if _has_content(reply) else None


def with_reasoning(reply: Message, reasoning: str | None) -> Message:
    """A reply with calls gets the reasoning, unless it has its own. vLLM reads one name, and others the other."""
    if not reasoning or "tool_calls" not in reply or "reasoning" in reply:
        return reply
    return {**reply, "reasoning": reasoning, "reasoning_content": reasoning}


def _follows_plainly(last: Message, message: Message) -> bool:
    """Whether both are only text, and it is the message's turn. That is the usual case, and it comes while timing."""
    content = message["content"]
    plain = len(last) == len(message) == 2 and type(content) is str and bool(content) and not content.isspace()
    return plain and _NEXT_ROLE[last["role"]] == message["role"]


def _add_reply(history: list[Message], reply: Message) -> None:
    last = history[-1] if history else None
    if last is None or last["role"] == "system":  # A greeting before the user's first message.
        _add_input(history, {**_calls_as_text(reply, []), "role": "system"})
    elif last["role"] == "assistant":
        calls = [*last.get("tool_calls", ()), *reply.get("tool_calls", ())]
        reasoning = "\n\n".join(each["reasoning"] for each in (last, reply) if "reasoning" in each)
        both = {**_joined(last, reply), "tool_calls": calls, "reasoning": reasoning}
        history[-1] = as_reply(both, len(history) - 1) or last
    else:
        _close_calls(history)
        history.append(reply)


def _add_input(history: list[Message], message: Message) -> None:
    """Add anything but a reply or a call's result. All of it is the user's, except a system message at the start."""
    _close_calls(history)
    last = history[-1]["role"] if history else None
    role = "system" if message["role"] == "system" and last in (None, "system") else "user"
    # Mistral's models take no user's message right after a result, and no server takes an image in a result.
    if last == role or (last == "tool" and not has_media([message])):
        history[-1] = _joined(history[-1], message)
    elif role == message["role"] and message.keys() <= {"role", "content", "name"}:
        history.append(message)
    else:
        history.append({"role": role, "content": message["content"]})


def _unanswered(history: list[Message]) -> tuple[int, list[str]]:
    """The place of the last message that is no result, and the ids of its calls that have no result yet."""
    place = len(history) - 1
    while place >= 0 and history[place]["role"] == "tool":
        place -= 1
    if place < 0 or "tool_calls" not in history[place]:
        return place, []
    answered = {result["tool_call_id"] for result in history[place + 1 :]}
    return place, [call["id"] for call in history[place]["tool_calls"] if call["id"] not in answered]


def _close_calls(history: list[Message]) -> None:
    """Turn the calls that got no result into text."""
    place, waiting = _unanswered(history)
    if waiting:
        reply = history[place]
        history[place] = _calls_as_text(reply, [call for call in reply["tool_calls"] if call["id"] not in waiting])


def _calls_as_text(reply: Message, kept: list[Message]) -> Message:
    if others := [call["function"] for call in reply.get("tool_calls", ()) if call not in kept]:
        reply = _with_text(reply, _text(others))
    return {**reply, "tool_calls": kept} if kept else {"role": reply["role"], "content": reply["content"]}


def _unused_id(given: object, calls: list[Message], place: int) -> str:
    """The call's own id, unless it has none or shares it. A spare one has nine characters, as Mistral's models need."""
    usable = given and all(call["id"] != str(given) for call in calls)
    return str(given) if usable else f"c{place:05}{len(calls):03}"


def _has_content(message: Message) -> bool:
    content = message.get("content")
    if isinstance(content, str):
        return bool(content) and not content.isspace()
    return has_media([message]) or bool(message_text(message).strip())


def _joined(first: Message, second: Message) -> Message:
    """The first message, with the content of both."""
    contents = [message["content"] for message in (first, second) if _has_content(message)]
    if all(isinstance(content, str) for content in contents):
        return {**first, "content": "\n\n".join(contents)}
    parts = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
    return {**first, "content": [part for each in parts for part in each]}


def _with_text(message: Message, text: str) -> Message:
    return _joined(message, {"content": text})


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
