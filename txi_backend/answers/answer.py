"""A server's answer to a probe as plain data, in a form that does not depend on the engine that gave it."""

import json
import re
from itertools import takewhile
from typing import Any

from msgspec import Struct

from txi_backend.protocols.logprobs import Position
from txi_backend.protocols.replies import Reply
from txi_backend.protocols.tool_calls import read_call

END_OF_TEXT = re.compile(
    r"</s>|<eos>|<end_of_turn>|<\|(endoftext|end_of_text|im_end|eot_id|return)\|>|<\|end\|>(?!<\|start\|>)"
)
_SPECIAL = re.compile(r"<\|\w+\|>|</?s>|<(bos|eos|pad|unk|start_of_turn|end_of_turn)>")
# What models write around their reasoning. gpt-oss's channels are listed with and without their special tokens.
_THOUGHT_START = re.compile(
    r"\s*(<(seed:)?think(ing)?>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis<\|message\|>"
    r"|analysis(?=[A-Z]))"
)
_THOUGHT_END = re.compile(
    r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<channel\|>|assistantfinal"
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)


class Answer(Struct, omit_defaults=True):
    text: str = ""
    """With the reasoning, which stands in `<think>` tags if the server set it apart."""
    positions: list[Position] = []
    ended: bool = False
    """Whether the model ended its reply before the limit."""
    results: list[Any] = []
    """One vector, one list of labels, or a score per document."""
    input_tokens: int | None = None
    error: str | None = None
    timed_out: bool = False
    refused: bool = False
    """Whether the error says that the server has too much to do."""
    broken: bool = False
    """Whether the error is a reply that came and could not be used, such as a cut stream or a NaN."""
    output_tokens: int | None = None
    streamed: bool = False
    forced: bool = False
    """Whether the server was told to write past the model's end-of-text token."""
    end: int | None = None
    """How long `content` is without what was forced, if that is known."""
    cut: bool = False
    """Whether it has fewer tokens than were asked for, although the model did not end it."""
    valid: bool | None = None
    """Whether it fits the request's schema or tools, if there are any."""

    @property
    def content(self) -> str:
        """The reasoning and the answer, alike whether or not the server has a reasoning parser."""
        return _content(self.text, self.forced)


def thought_and_answer(text: str) -> tuple[str, str]:
    """A chat template may hold the marker that starts the reasoning, so that the text has only its end."""
    start = _THOUGHT_START.match(text)
    parts = _THOUGHT_END.split(text[start.end() :] if start else text, maxsplit=1)
    thought, answer = parts if len(parts) == 2 else (parts[0], "") if start else ("", parts[0])
    return thought.strip(), answer.strip()


def _content(text: str, forced: bool) -> str:
    joined = "\n".join(thought_and_answer(text))
    # Past the end a model writes special tokens, which only some engines show. A limit may split a character.
    return (_SPECIAL.sub("", joined) if forced else joined).strip().rstrip("\ufffd")


def generated(reply: Reply, positions: list[Position], *, forced: bool = False) -> Answer:
    """Unless `forced`, the answer stops at its end-of-text token, which a server for exact lengths writes past."""
    text = f"<think>{reply.reasoning}</think>{reply.answer}" if reply.reasoning else reply.text
    text += "".join(map(_call_text, reply.tool_calls or ()))
    # With the token after it, since gpt-oss ends its reasoning as other models end their text.
    tokens = [position.token for position in positions]
    pairs = zip(tokens, [*tokens[1:], ""], strict=False)
    kept = [token for token, _ in takewhile(lambda pair: not END_OF_TEXT.match("".join(pair)), pairs)]
    spelled = "".join(kept).strip()
    if len(kept) + 1 < len(positions) and (start := text.find(spelled)) >= 0:
        text = text[: start + len(spelled)]
    end = END_OF_TEXT.search(text) if forced else None
    return Answer(
        text,
        positions[: len(kept) + 1],
        ended=len(kept) < len(positions) or reply.finish_reason not in ("length", None),
        input_tokens=reply.input_tokens,
        output_tokens=reply.output_tokens,
        forced=forced,
        end=len(_content(text[: end.start()], forced)) if end else None,
    )


def _call_text(call: object) -> str:
    """Engines space and order a call's arguments each in their own way."""
    name, arguments = read_call(call)
    if arguments is None and isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return f" {name}({function.get('arguments')})"
    return f" {name}({json.dumps(arguments, sort_keys=True, ensure_ascii=False)})"
