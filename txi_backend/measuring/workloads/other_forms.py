"""Refuses files in forms that txi has no reader for, and that would otherwise be misread."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from txi_backend.measuring.workloads.cells import plain_name, shown
from txi_backend.measuring.workloads.messages import read_role

_AS_MESSAGES = 'write each request in the form of OpenAI\'s chat API, as {"messages": [...], "max_tokens": N}'
_AS_TRACE = (
    "write each call that reached the model as a row with timestamp, input_length and output_length, or with "
    "timestamp, messages and max_tokens"
)
_LOGS = {
    "LiteLLM's log": ({"calltype", "starttime"}, {"spend", "starttime"}, {"responsecost", "starttime"}),
    "Langfuse's or a tracer's export": ({"traceid", "starttime"}, {"usagedetails"}, {"traceid", "spanid"}),
    "OpenTelemetry's export": ({"resourcespans"}, {"resourcelogs"}, {"starttimeunixnano"}, {"attributes", "starttime"}),
}
"""The logs of gateways and tracers, each with the sets of keys that it is known by."""
_OTHER_APIS = {
    "stopsequences": "Anthropic's Messages",
    "anthropicversion": "Anthropic's Messages",
    "previousresponseid": "OpenAI's Responses",
    "contents": "Gemini's",
}
_ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "authorrole", "messagerole", "messagetype")
_SETTINGS_KEYS = ("parameters", "samplingparams", "options", "generationconfig", "inferenceconfig", "modelparameters")
_LENGTH_KEYS = ("maxtokens", "maxnewtokens", "maxoutputtokens", "maxcompletiontokens", "numpredict")
_LOOKED_AT = {*_OTHER_APIS, *_ROLE_KEYS, *_SETTINGS_KEYS, "system", "text"}

_LEVEL = r"\b(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR)\b"
_LINE_FORMS = {
    "a page of Prometheus metrics": r"# (?:HELP|TYPE) [\w:]+ |[a-zA-Z][a-zA-Z\d]*+(?:[_:][\w:]+|(?=\{\w+=))(?:\{.*\})?"
    r" +(?:[-+]?[\d.]+(?:e[-+]?\d+)?|NaN|[-+]Inf)(?: [\d.]+)?(?: # .*)?$",
    "a server's log": rf"(?:\(\w+ pid=\d+\) )?{_LEVEL}(?::| +\d\d)|\W?\d{{4}}[-/]\d\d[-/]\d\d[T ]\d\d:\S*\W+{_LEVEL}"
    r'|.*"(?:GET|POST) \S+ HTTP/[\d.]+"',
    "a stream of server-sent events": r"data: ?(?:\{|\[DONE\])|event: ?\w+$",
    "JSON with other text around it": r'.{0,80}\{(?:\s*"\w+"\s*:.*)?"(?:role|prompt|messages|max_tokens)"\s*:',
    "YAML": r"(?:- +)?(?:prompt|role|content|messages|output_tokens|max_tokens):(?: |$)",
}
_PAGE = re.compile(r"<(?:!doctype html|html|\?xml)[ >]", re.IGNORECASE)


def other_text(lines: Sequence[str]) -> str | None:
    """What a text is, if these first lines of it are plainly no prompts."""
    lines = [line.strip() for line in lines]
    if lines and _PAGE.match(lines[0]):
        return "a web page or XML"
    if lines and lines[0].startswith("version https://git-lfs"):
        return "a Git LFS pointer in place of the data"
    if any(re.fullmatch(r"# TYPE \S+ (?:counter|gauge|histogram|summary|untyped)", line) for line in lines):
        return "a page of Prometheus metrics"
    for kind, form in _LINE_FORMS.items():
        if 2 * sum(bool(re.match(form, line[:2000])) for line in lines) > len(lines):
            return kind
    return None


def refuse_other_rows(entry: dict[str, Any]) -> None:
    """Raises `ValueError` for a row of a gateway's log, a row that is one message, or a request to another API."""
    for name, key in keys_to_check(tuple(entry)):
        if not (value := entry[key]):
            continue
        if name in _ROLE_KEYS and read_role(value) not in (None, "user"):
            raise ValueError(
                f"the row is one message, whose {key} is {shown(value)}, and would be sent as a prompt; "
                'put each conversation in one row, as {"messages": [...]}, or keep only the user\'s rows'
            )
        if name in _SETTINGS_KEYS and isinstance(value, dict) and any(plain_name(k) in _LENGTH_KEYS for k in value):
            raise ValueError(f"the row's output length is inside {key}; move what that holds to the top of the row")
        if name in _OTHER_APIS and isinstance(value, list if name == "contents" else object):
            raise _other_api(f"{key}, from {_OTHER_APIS[name]} API")
        if name == "system" and isinstance(value, list):
            raise _other_api("a system prompt in blocks, from Anthropic's Messages API")
        if name == "text" and isinstance(value, dict) and "format" in value:
            raise _other_api("text.format, from OpenAI's Responses API")


def refuse_other_parts(messages: list[dict[str, Any]]) -> None:
    """Raises `ValueError` for a message's part that the chat route does not know."""
    for message in messages:
        for kind in [part["type"] for part in message["content"]] if isinstance(message["content"], list) else ():
            if not kind.endswith(("_url", "_embeds")) and kind not in ("text", "input_audio", "file", "refusal"):
                raise _other_api(f"a part of the type {shown(kind)}, which the chat route does not take")


def refuse_other_tools(fields: dict[str, Any]) -> None:
    """Raises `ValueError` for a tool, or a choice of one, that the chat route does not know."""
    for tool in fields.get("tools", ()):
        function = tool.get("function")
        if not isinstance(function, dict) or function.get("type", "function") not in ("function", "object"):
            raise _other_api(f"the tool {shown(function or tool)}, which is no function")
        if "input_schema" in function:
            raise _other_api("a tool with input_schema, from Anthropic's Messages API")
    if isinstance(choice := fields.get("tool_choice"), dict) and choice.keys() <= {"type", "name"}:
        raise _other_api(f"the tool_choice {shown(choice)}, which the chat route does not take")


def _other_api(what: str) -> ValueError:
    return ValueError(f"the row has {what}, and txi does not translate it; {_AS_MESSAGES}")


@lru_cache(maxsize=256)
def keys_to_check(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The plain name of each key whose value may show another form, and the key. A log is known by its keys alone."""
    names = set(map(plain_name, keys))
    logs = [log for log, signs in _LOGS.items() if any(sign <= names for sign in signs)]
    if any(name.startswith(("genai.", "attributes.")) for name in names):
        logs = ["OpenTelemetry's export"]
    if logs:
        raise ValueError(f"the row is from {logs[0]}, whose times and lengths txi does not read; {_AS_TRACE}")
    return [(plain_name(key), key) for key in keys if plain_name(key) in _LOOKED_AT]
