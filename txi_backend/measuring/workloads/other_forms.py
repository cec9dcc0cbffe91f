"""Refuses files in forms that txi has no reader for, and that would otherwise be misread."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from txi_backend.measuring.workloads.cells import plain_name, shown

_AS_MESSAGES = 'write each request in the form of OpenAI\'s chat API, as {"messages": [...], "max_tokens": N}'
_SETTINGS_KEYS = ("parameters", "samplingparams", "options", "generationconfig", "inferenceconfig", "modelparameters")
_LENGTH_KEYS = ("maxtokens", "maxnewtokens", "maxoutputtokens", "maxcompletiontokens", "numpredict")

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
    if lines and lines[0].startswith("```"):
        return "a code block of Markdown, between lines of ```"
    if lines and lines[0].startswith("version https://git-lfs"):
        return "a Git LFS pointer in place of the data"
    if any(re.fullmatch(r"# TYPE \S+ (?:counter|gauge|histogram|summary|untyped)", line) for line in lines):
        return "a page of Prometheus metrics"
    for kind, form in _LINE_FORMS.items():
        if 2 * sum(bool(re.match(form, line[:2000])) for line in lines) > len(lines):
            return kind
    return None


def refuse_other_rows(values: dict[str, Any]) -> None:
    """Raises `ValueError` for a request to an API that has no reader."""
    for name, key in _keys_to_check(tuple(values)):
        value = values[key]
        if name == "contents" and value and isinstance(value, list):
            raise _other_api(f"{key}, from Gemini's API")
        if isinstance(value, dict) and any(plain_name(inner) in _LENGTH_KEYS for inner in value):
            inner = next(inner for inner in value if plain_name(inner) in _LENGTH_KEYS)
            raise ValueError(f"the row's output length is inside {key}; give --column output_tokens={key}.{inner}")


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
    if isinstance(choice := fields.get("tool_choice"), dict) and choice.keys() <= {"type", "name"}:
        raise _other_api(f"the tool_choice {shown(choice)}, which the chat route does not take")


def _other_api(what: str) -> ValueError:
    return ValueError(f"the row has {what}, and txi does not translate it; {_AS_MESSAGES}")


@lru_cache(maxsize=256)
def _keys_to_check(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(plain_name(key), key) for key in keys if plain_name(key) in ("contents", *_SETTINGS_KEYS)]
