"""Keeps tokens and keys out of everything that txi prints or saves."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|[-_])(api[-_]?key|key|token|secret|password|passwd|credentials?|auth|authorization|cookie)($|[-_](?!id|len|file))"
    r"|(token|secret|password|passwd)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"""hf_[A-Za-z0-9]{20,}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"""
    r"""|(?P<label>api_key\\?["']?[:=] ?(?:Some\(\s*)?\[?\\?["'])[^"'\\]+"""
)
_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Whether a variable, header or flag of this name holds a secret: `HF_TOKEN`, but not `max-tokens`."""
    return bool(_SECRET_NAME.search(name))


def remember(*secrets: str | None) -> None:
    """Have `mask` hide these from now on. Very short ones would blank out ordinary text, so they go by name only."""
    for secret in secrets:
        if secret and len(secret) >= 6:
            # TGI and TEI log their key as a quoted string, and a JSON log quotes that again.
            quoted = json.dumps(secret)[1:-1]
            _known.update((secret, quoted, json.dumps(quoted)[1:-1]))


def mask(text: str) -> str:
    """The text without remembered secrets, or anything shaped like a token."""
    remember(os.environ.get("HF_TOKEN"))
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _SECRET_TEXT.sub(lambda found: (found["label"] or "") + MASK, text)


def mask_args(args: Iterable[str]) -> list[str]:
    """Command-line words or `NAME=value` entries, without the values of secret names."""
    masked, hide = [], False
    for word in args:
        name, equals, _ = word.partition("=")
        if hide and not word.startswith("--"):
            masked.append(MASK)
        else:
            masked.append(f"{name}={MASK}" if equals and is_secret_name(name) else mask(word))
        hide = word.startswith("-") and not equals and is_secret_name(word)
    return masked


def mask_tree(value: Any) -> Any:
    """JSON-like data without secrets, whether known by name or by value."""
    if isinstance(value, dict):
        return {k: MASK if isinstance(v, str) and is_secret_name(str(k)) else mask_tree(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return mask_args(value) if all(isinstance(v, str) for v in value) else [mask_tree(v) for v in value]
    return mask(value) if isinstance(value, str) else value
