"""Which of a source's models is imported, and what it is called on the Hub."""

import re
from collections import Counter

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.row import without_route

_HUB_ID = re.compile(r"(?!(anthropic|azure|bedrock|gemini|ollama\w*|vertex_ai)/)\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MOST_LISTED = 10


def hub_id(name: str | None) -> str | None:
    """The name without a gateway's prefix, if it then has the form OWNER/NAME."""
    name = name and without_route(name)
    return name if name and _HUB_ID.fullmatch(name) else None


def choose_model(requests: Counter[str], wanted: str | None) -> str | None:
    """The source's name for the wanted model, or else its most requested one.

    A source with one model may know it by any alias, so `wanted` then only says which model to serve.
    """
    names = [name for name, _ in requests.most_common()]
    for name in names:
        if not wanted or wanted.lower() in (name.lower(), without_route(name).lower()):
            return name
    if len(names) > 1:
        listed = ", ".join(f"{name} ({requests[name]:,.0f})" for name in names[:_MOST_LISTED])
        raise InputError(f"no request went to {wanted}; give --model one of {listed}")
    return next(iter(names), None)
