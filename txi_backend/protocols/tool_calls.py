"""A reply's tool calls: how they are put together from a stream, and how one is read."""

from dataclasses import dataclass
from typing import Any

import msgspec

from txi_backend.protocols.failures import UNREADABLE
from txi_backend.protocols.fields import as_object


def read_call(call: object) -> tuple[Any, dict[str, Any] | None]:
    """The name and the arguments of a tool call. The arguments are None unless they are a JSON object."""
    function = as_object(as_object(call).get("function"))
    arguments = function.get("arguments") or {}
    try:
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except UNREADABLE:
        arguments = None
    return function.get("name"), arguments if isinstance(arguments, dict) else None


@dataclass
class _Call:
    """A streamed call, or one piece of it."""

    id: Any
    index: Any
    name: str
    arguments: str

    def is_other_than(self, call: "_Call") -> bool:
        return bool(self.id and call.id and self.id != call.id)


def joined_calls(pieces: list[Any]) -> list[Any]:
    """Whole tool calls from their streamed pieces.

    Servers give all calls one index or one id, leave either out, or change it from piece to piece. So these only say
    which call a piece may continue, and a piece with a name starts a new call unless that one is unfinished.
    """
    calls: list[_Call] = []
    for given in map(as_object, pieces):
        function = as_object(given.get("function"))
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        piece = _Call(given.get("id") or None, given.get("index"), str(function.get("name") or ""), text)
        if call := _continued(calls, piece):
            call.id, call.arguments = call.id or piece.id, call.arguments + text
            call.name += "" if piece.name == call.name else piece.name
        elif piece.id or piece.name or text:
            calls.append(piece)
    # Some servers close a call with a piece that only names it again.
    echoes = [
        not call.arguments
        and any(c.name == call.name and c.index == call.index and not c.is_other_than(call) for c in calls[:place])
        for place, call in enumerate(calls)
    ]
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name or None, "arguments": call.arguments}}
        for call, echo in zip(calls, echoes, strict=True)
        if not echo and (call.name or call.arguments)
    ]


def _continued(calls: list[_Call], piece: _Call) -> _Call | None:
    """The call that this piece belongs to, or None if it starts one."""
    same_id = [call for call in calls if piece.id and call.id == piece.id]
    same_index = [call for call in same_id or calls if call.index == piece.index]
    if not piece.name:
        opens = not (same_id or same_index or piece.arguments) and piece.id  # Its name is still to come.
        return None if opens or not calls else (same_index or same_id or calls)[-1]
    if not (same_index or same_id):
        return None
    call = (same_index or same_id)[-1]
    if not call.arguments:
        return call if same_index and not (call.name and piece.is_other_than(call)) else None
    if call.name not in ("", piece.name) or (call.name and _is_json(call.arguments)):
        return None
    restarts = (piece.is_other_than(call) or not same_index) and piece.arguments[:1] in ("", "{")
    return None if restarts else call


def _is_json(text: str) -> bool:
    try:
        return text.rstrip().endswith("}") and msgspec.json.decode(text) is not None
    except UNREADABLE:
        return False
