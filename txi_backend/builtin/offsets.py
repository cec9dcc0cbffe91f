"""Where tokens lie in a text. TGI and TEI count bytes, while the tokenizer's Python side counts characters."""

from itertools import accumulate
from typing import Any

from tokenizers import Encoding


def spans(text: str, encoding: Encoding) -> list[dict[str, Any]]:
    at = list(accumulate((len(character.encode()) for character in text), initial=0))
    return [
        {"id": token_id, "text": text[start:stop], "start": at[start], "stop": at[stop]}
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
