"""Finds the calls that a log holds twice, in memory that does not grow with the log."""

import mmap
from collections import OrderedDict
from hashlib import blake2b

from msgspec import Struct

from txi_backend.measuring.workloads.row import Row

TWICE = "logged twice"
_SLOTS = 2**24
"""The ids of about 14 million calls are remembered, in 64 MiB. Later ones take the place of earlier ones."""
_PROBES = 32
_TRACES = 40_000
_CALLS_PER_TRACE = 64
_WAITING_ROWS = 600
"""Tracers write spans in batches of 512, so a call's second span mostly comes within so many."""
_TEXT = ("texts", "messages", "input_tokens", "fields", "answer", "reply", "prefers_chat", "repaired", "skimmed")
_PLACE = ("line", "time_s", "end_s")
"""These go with the text, since a second pass finds text that was skimmed by them."""
_COUNTS = ("logged_tokens", "output_tokens")


class Origin(Struct, gc=False):
    """Where a call's span stands in its trace, and who logged it."""

    trace: str
    name: str
    span: str | None = None
    parent: str | None = None
    service: str | None = None


class _Seen(Struct, gc=False):
    origin: Origin
    number: int
    start_s: float
    end_s: float
    output_tokens: int | None
    twins: tuple[Origin, ...] = ()


class Repeats:
    """Marks a call whose id was seen before, or that a gateway and an engine have both logged."""

    def __init__(self) -> None:
        self._marks = memoryview(mmap.mmap(-1, 4 * _SLOTS)).cast("I")  # A page takes memory only once it is used.
        self._seen: OrderedDict[object, list[_Seen]] = OrderedDict()
        """The latest calls by their trace, and again by their trace and lengths."""
        self._waiting: OrderedDict[int, tuple[Row, str | None]] = OrderedDict()
        self._waiting_by_id: dict[str | None, Row] = {}
        self._count = 0

    def add(self, row: Row, id: str | None, origin: Origin | None = None) -> list[Row]:
        """Take a row, and return those that are now settled. A row of a trace waits for what a twin may add to it."""
        self._count += 1
        id = id and f"{id} {row.logged_tokens} {row.output_tokens}"
        if not row.skipped:
            if is_known := bool(id and self._is_known(id)):
                _complete(self._waiting_by_id.get(id), row)
            if is_known or (origin and self._has_twin(row, origin)):
                row = Row(row.line, skipped=TWICE, is_logged=True)
        if not (origin or self._waiting):
            return [row]
        self._waiting[self._count] = row, id
        if not row.skipped:
            self._waiting_by_id[id] = row
        if len(self._waiting) <= _WAITING_ROWS:
            return []
        row, id = self._waiting.popitem(last=False)[1]
        self._waiting_by_id.pop(id, None)
        return [row]

    def waiting(self) -> list[Row]:
        return [row for row, _ in self._waiting.values()]

    def _is_known(self, id: str) -> bool:
        """Look an id up in a hash table, and add it. 24 bits of its hash choose the slot, and 32 are stored."""
        digest = int.from_bytes(blake2b(id.encode(errors="replace"), digest_size=8).digest())
        slot, mark, marks = digest % _SLOTS, digest >> 32 or 1, self._marks
        for _ in range(_PROBES):
            if not (held := marks[slot]):
                break
            if held == mark:
                return True
            slot = (slot + 1) % _SLOTS
        marks[slot] = mark
        return False

    def _has_twin(self, row: Row, origin: Origin) -> bool:
        new = _Seen(origin, self._count, row.time_s or 0, row.end_s or row.time_s or 0, row.output_tokens)
        if not row.logged_tokens:
            new.output_tokens = None  # It is only the request's limit.
        keys = (origin.trace, row.logged_tokens, row.output_tokens), origin.trace
        for key, same_lengths in zip(keys, (bool(row.logged_tokens), False), strict=True):
            for seen in self._seen.get(key, ()):
                if _are_one(seen, new, same_lengths):
                    seen.twins += (origin,)
                    _complete(self._waiting.get(seen.number, (None,))[0], row)
                    return True
        for key in keys:
            if calls := self._seen.get(key):
                calls.append(new)
                del calls[:-_CALLS_PER_TRACE]
            else:
                self._seen[key] = [new]
                if len(self._seen) > _TRACES:
                    self._seen.popitem(last=False)
        return False


def _are_one(seen: _Seen, new: _Seen, same_lengths: bool) -> bool:
    """Whether two spans of a trace are one call. A gateway may lack the counts, or have them from another tokenizer."""
    one, other = seen.origin, new.origin
    if other.span and other.span == one.span:  # It was exported before its end, and again after.
        return new.start_s == seen.start_s and not same_lengths and None in (seen.output_tokens, new.output_tokens)
    if new.start_s > seen.end_s or seen.start_s > new.end_s:
        return False
    if any((twin.service, twin.name) == (other.service, other.name) for twin in seen.twins):
        return False
    if (one.span and one.span == other.parent) or (other.span and other.span == one.parent):
        return True
    if one.service == other.service:
        return same_lengths and one.name != other.name and not (one.parent and one.parent == other.parent)
    nested = (new.start_s - seen.start_s) * (new.end_s - seen.end_s) <= 0
    outputs = {seen.output_tokens, new.output_tokens} - {None}
    return same_lengths or (nested and len(outputs) < 2 and outputs != {0})


def _complete(kept: Row | None, twin: Row) -> None:
    """An engine's span ends first and has the counts, but only the application's has the text and the session."""
    if kept is None:
        return
    takes_text = kept.input_tokens and not kept.skimmed and (twin.skimmed or not twin.input_tokens)
    for name in _COUNTS if twin.logged_tokens and (takes_text or not kept.logged_tokens) else ():
        if (count := getattr(twin, name)) is not None:
            setattr(kept, name, count)
    for name in (*_TEXT, *_PLACE) if takes_text else ():
        setattr(kept, name, getattr(twin, name))
    for name in ("end_s", "session", "user", "model", "cached_tokens", "offers_tools"):
        setattr(kept, name, getattr(kept, name) or getattr(twin, name))
    if twin.model != kept.model:
        kept.model_alias = kept.model_alias or twin.model
