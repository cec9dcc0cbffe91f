"""Finds the calls that a log holds twice, in memory that does not grow with the log."""

import mmap
from collections import OrderedDict
from hashlib import blake2b

from txi_backend.measuring.workloads.row import Row

TWICE = "logged twice"
_SLOTS = 2**24
"""The ids of about 14 million calls are remembered, in 64 MiB. Later ones take the place of earlier ones."""
_PROBES = 32
_TRACES = 20_000
_CALLS_PER_TRACE = 64
_WAITING_ROWS = 600
"""Tracers write spans in batches of 512, so a call's second span mostly comes within so many."""
_TEXT = ("texts", "messages", "input_tokens", "fields", "answer", "reply", "prefers_chat", "repaired")


class Repeats:
    """Marks a call whose id was seen before, or that a gateway and an engine have both logged."""

    def __init__(self) -> None:
        self._marks = memoryview(mmap.mmap(-1, 4 * _SLOTS)).cast("I")  # A page takes memory only once it is used.
        self._traced: OrderedDict[object, list[tuple[set[str], float, float, int]]] = OrderedDict()
        self._waiting: OrderedDict[int, Row] = OrderedDict()
        self._count = 0

    def add(self, row: Row, id: str | None, trace: str | None, logger: str) -> list[Row]:
        """Take a row, and return those that are now settled. A row of a trace waits for what a twin may add to it."""
        self._count += 1
        if not row.skipped:
            nested = bool(trace and row.logged_tokens) and self._has_twin(row, trace, logger)
            if (id and self._is_known(f"{id} {row.logged_tokens} {row.output_tokens}")) or nested:
                row = Row(row.line, skipped=TWICE, is_logged=True)
        if not (trace or self._waiting):
            return [row]
        self._waiting[self._count] = row
        return [self._waiting.popitem(last=False)[1]] if len(self._waiting) > _WAITING_ROWS else []

    def waiting(self) -> list[Row]:
        return list(self._waiting.values())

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

    def _has_twin(self, row: Row, trace: str | None, logger: str) -> bool:
        key, start_s = (trace, row.logged_tokens, row.output_tokens), row.time_s or 0.0
        end_s = row.end_s or start_s
        if (calls := self._traced.get(key)) is None:
            calls = self._traced[key] = []
            if len(self._traced) > _TRACES:
                self._traced.popitem(last=False)
        for loggers, began_s, ended_s, number in calls:
            if logger not in loggers and start_s <= ended_s and began_s <= end_s:
                loggers.add(logger)
                if kept := self._waiting.get(number):
                    _complete(kept, row)
                return True
        del calls[:-_CALLS_PER_TRACE]
        calls.append(({logger}, start_s, end_s, self._count))
        return False


def _complete(kept: Row, twin: Row) -> None:
    """An engine's span ends first, but only the application's has the text and the session."""
    for name in _TEXT if kept.input_tokens and not twin.input_tokens else ():
        setattr(kept, name, getattr(twin, name))
    for name in ("session", "user", "model", "cached_tokens", "offers_tools"):
        setattr(kept, name, getattr(kept, name) or getattr(twin, name))
    if twin.model != kept.model:
        kept.model_alias = kept.model_alias or twin.model
