"""One process's part of a stage: sends each request when it is due, times it out, and watches its own lag.

A steady stage brings its slots up in step with the tokens of its first reply. The slots are then evenly out of phase,
and stay so even when all requests are of one length. Every stage waits for its measured requests at the end,
because cutting them off would keep only the quick ones.
"""

import asyncio
import gc
import time
from array import array
from collections import deque
from collections.abc import Callable, Collection
from itertools import islice
from math import inf
from typing import Any

import uvloop
from msgspec import Struct

from txi_backend.core.metrics import PER_REQUEST
from txi_backend.measuring.load.connection import Connection
from txi_backend.measuring.load.pool import Pool
from txi_backend.measuring.load.record_writer import RecordWriter
from txi_backend.measuring.load.request_queue import AHEAD_BYTES, RequestQueue
from txi_backend.measuring.load.schedule import ENDLESS, Phase, Progress, StageSpec, arrivals
from txi_backend.measuring.load.timing import FirstTokenPoller, Timer, now_us
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import Reply

SWITCH_INTERVAL_S = 0.0002
"""How long another thread may keep the interpreter from the load's thread. Python's default is 5 ms."""
_TICK_US = 7_300  # An odd period, so that ticks do not fall in step with a server's tokens.
_FLUSH_TICKS, _FLUSH_BYTES = 64, 65_536
SENDS_PER_TURN = 8  # Replies must be read, and so timed, between the sends of a burst.
# Streams that start together stay together, and each of their tokens would then queue behind all the others'.
_RAMP_US = 50
_SPARE_CONNECTIONS = 8
_CLOSING_US = 250_000
_BACKLOG_US = 1_000_000
_MOST_UNSENT = 100_000
_MOST_REFUSALS = 1000
_PAUSE_US = 50_000


class Outcome(Struct):
    """What the client observed about itself during a stage."""

    cpu_share: float | None = None
    lags_us: list[int] = []
    peak_in_flight: int = 0
    reused_prompts: int = 0
    last_error: str | None = None
    window_s: tuple[float, float] | None = None
    pauses_s: list[tuple[float, float]] = []
    limit_s: float | None = None
    """The seconds until a rate limit that was met ends. It is 0 if the limit named no time."""


def total_outcome(parts: Collection[Outcome], steady: bool) -> Outcome:
    """The workers' outcomes as one. A steady window ends with the first worker's, since the load may drop after it."""
    windows, end_of = [part.window_s for part in parts if part.window_s], min if steady else max
    return Outcome(
        cpu_share=max((part.cpu_share or 0 for part in parts), default=None),
        lags_us=[lag for part in parts for lag in part.lags_us],
        peak_in_flight=sum(part.peak_in_flight for part in parts),
        reused_prompts=sum(part.reused_prompts for part in parts),
        last_error=next((part.last_error for part in parts if part.last_error), None),
        window_s=(min(start for start, _ in windows), end_of(end for _, end in windows)) if windows else None,
        pauses_s=[pause for part in parts for pause in part.pauses_s],
        limit_s=max((part.limit_s for part in parts if part.limit_s is not None), default=None),
    )


class Runner:
    """Sends one process's share of a stage.

    `run` blocks. Meanwhile another thread may read `started` and `progress`, and call `advance`.
    """

    def __init__(self, spec: StageSpec, queue: RequestQueue) -> None:
        self.started = 0
        self.progress = Progress(over=[0] * len(spec.limits))
        self._spec, self._queue = spec, queue
        self._pool, self._records = Pool(spec.url, self), RecordWriter(spec)
        self._paced, self._times = spec.paced, arrivals(spec)
        self._open: dict[Connection, None] = {}  # In order of sending, so the first is the next to time out.
        self._closing: dict[Connection, int] = {}  # Answered in full, but the response is not closed yet.
        self._closing_us = _CLOSING_US
        self._resting: deque[int] = deque()  # When each slot that has had a failure may send again.
        self._sent = self._peak = self._reused = self._refusals = self._due = self._tick_at = self._ticks = 0
        self._deadline = ENDLESS
        self._slots = spec.slots if spec.paced or (spec.at_most <= spec.slots and not spec.steady) else 0
        self._sending, self._stopped, self._resuming = True, False, False
        self._lags = array("q")
        self._pauses: list[tuple[int, int]] = []
        self._phase = self._ordered = Phase.OPENING if spec.steady else Phase.MEASURING
        self._opening: list[tuple[Connection, int]] | None = None  # What was open when the load had come up.
        # Ids grow with each send, so the measured requests are those from the first of these ids up to the second.
        self._first_id = self._end_id = self._window_end_id = ENDLESS
        self._window_start = self._window_end = self._last_done = 0

    def advance(self, phase: Phase) -> None:
        """Go on to this phase, unless the stage is past it. A closing stage still measures `at_least` requests."""
        self._ordered = max(self._ordered, phase)
        self._stopped |= phase is Phase.STOPPED

    def run(self, start: Callable[[], float | None]) -> Outcome:
        """Send the stage. Once all is ready, `start` is called for the Unix time at which to begin. None means now."""
        spec = self._spec
        self._records.flush()  # An unwritable file shows before any load is sent.
        seconds = min(0.1 * spec.until_s, 3) if spec.at_least < spec.at_most else 60
        self._queue.fill(min(spec.slots, spec.ahead), AHEAD_BYTES // spec.workers, 60, lambda: self._stopped)
        self._queue.fill(spec.ahead, AHEAD_BYTES // spec.workers, seconds, lambda: self._stopped)
        self._loop = uvloop.new_event_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._loop.set_exception_handler(self._crash)
        try:
            return self._loop.run_until_complete(self._run(start))
        finally:
            self._loop.close()

    async def _run(self, start: Callable[[], float | None]) -> Outcome:
        spec = self._spec
        self.poller = FirstTokenPoller(spec.slots)
        self._ticker, self._pacer = Timer(self._loop, self._tick), Timer(self._loop, self._resume)
        try:
            await self._pool.open_ahead(spec.connections, spec.timeout_s, lambda: self._stopped)
            gc.freeze()  # Collections now scan only what the stage itself allocates, which takes microseconds.
            start_at = start()
            zero = None if start_at is None else now_us() + round((start_at - time.time()) * 1e6)
            while zero and not self._stopped and zero - now_us() > 2000:
                await asyncio.sleep(min(0.05, (zero - now_us() - 1000) / 1e6))
            cpu = time.thread_time()
            self._tick_at = max(now_us(), zero or 0)
            # Workers share a start time. One that is over 1 s late starts from now, to avoid sending a burst.
            self.started = self._due = zero if zero and self._tick_at - zero < _BACKLOG_US else self._tick_at
            self._records.zero = zero or self.started
            if not spec.steady:
                self._deadline = self.started + round(spec.until_s * 1e6)
            if self._paced:
                self._schedule_next()
            self._ticker.set(self._tick_at)
            self._pacer.set(self.started)
            await self._over
            share = (time.thread_time() - cpu) * 1e6 / max(now_us() - self.started, 1)
        finally:
            self._cancel()
            self._ticker.close()
            self._pacer.close()
            await self._pool.close()
            self.poller.close()
            gc.unfreeze()
            self._records.finish(lambda: self._stopped)
        window = self._seconds(self._window_start, self._window_end or max(self._last_done, self._window_start))
        return Outcome(
            cpu_share=min(share, 1.0),
            lags_us=self._lags.tolist(),
            peak_in_flight=self._peak,
            reused_prompts=self._reused,
            last_error=self._records.last_error,
            window_s=window if self._window_start else None,
            pauses_s=[self._seconds(*pause) for pause in self._pauses],
            limit_s=self._records.limit_s,
        )

    def _seconds(self, start: int, end: int) -> tuple[float, float]:
        return (start - self._records.zero) / 1e6, (end - self._records.zero) / 1e6

    def finished(self, connection: Connection, now: int, outcome: Reply | ReplyError) -> None:
        del self._open[connection]
        self._closing[connection] = self._last_done = now
        progress, measured = self.progress, self._first_id <= connection.id < self._end_id
        record = self._records.enter(connection, now, outcome, measured)
        progress.done += 1
        progress.chunks += len(connection.gaps)
        progress.failed += bool(record.error)
        progress.latency_us += 0 if record.error else now - connection.due
        if record.measured and self._spec.limits and not record.error:
            progress.judged += 1
            for k, (metric, limit_ms) in enumerate(self._spec.limits):
                progress.over[k] += (PER_REQUEST[metric](record, record.due_s) or 0) > limit_ms
        if record.error and self._spec.rest_s and not (self._paced or self._spec.users):
            self._resting.append(now + round(self._spec.rest_s * 1e6))
        self._refusals = 0 if connection.sent else self._refusals + 1
        if self._refusals > _MOST_REFUSALS:  # Nobody is listening, and an hour of this would fill the disk.
            self._sending = False

    def released(self, connection: Connection, now: int) -> None:
        del self._closing[connection]
        if connection.reusable:
            self._pool.idle[connection] = None
        else:
            self._pool.abandon(connection)
        self._pump(now)

    def lost(self, connection: Connection, unsent: bool) -> None:
        self._pool.idle.pop(connection, None)
        if unsent:
            del self._open[connection]
            fresh = self._pool.take()
            self._open[fresh] = None
            fresh.begin(connection.item, connection.id, connection.due, now_us())

    def _resume(self) -> None:
        self._resuming = False
        self._pump(None)

    def _pump(self, freed: int | None) -> None:
        """Send what is due, as far as slots are free. At a fixed concurrency a request is due when one is `freed`."""
        spec, pool, progress, sends = self._spec, self._pool, self.progress, 0
        while self._sending and not self._stopped:
            now = now_us()
            due = self._due if self._paced else freed or now
            measuring = self._phase is Phase.MEASURING
            extra = measuring and progress.measured >= spec.at_least
            if self._slots < spec.slots:
                self._ramp(now)
            full = len(self._open) + len(self._closing) + len(self._resting) >= self._slots
            if extra and (progress.measured >= spec.at_most or due >= self._deadline or self._dataset_ran_out()):
                self._close_window(now)
            elif extra and self._paced and now >= self._deadline + (0 if full else _BACKLOG_US):
                self._drop_backlog(now)
            elif full:
                return
            elif due > now:
                self._pacer.set(min(due, now + 3_600_000_000))
                return
            elif sends == SENDS_PER_TURN:
                self._pause()
                return
            elif (item := self._queue.take()) is None:
                self._sending = False
            else:
                id = self._next_id()
                if measuring:
                    if not progress.measured:
                        # A window runs from one send to another, so it holds whole waves if requests come in waves.
                        self._first_id, self._window_start = id, now if self._paced else due
                    progress.measured += 1
                    self._reused += item.reused
                elif self._phase is Phase.CLOSING and not self._window_end and id >= self._window_end_id:
                    self._window_end = due
                connection = pool.take()
                self._open[connection] = None
                connection.begin(item, id, due, now)
                self._peak = max(self._peak, len(self._open))
                sends, freed = sends + 1, None
                if self._paced:
                    self._schedule_next()
                    self._keep_spares()
        if not (self._sending or self._open or self._over.done()):
            self._over.set_result(None)

    def _pause(self) -> None:
        """Send the rest after the event loop has read what has come."""
        if not self._resuming:
            self._resuming = True
            self._loop.call_soon(self._resume)

    def _keep_spares(self) -> None:
        pool, free = self._pool, self._spec.slots - len(self._open) - len(self._closing)
        if len(pool.idle) + len(pool.opening) < min(_SPARE_CONNECTIONS, free):
            pool.open()

    def _close_window(self, now: int) -> None:
        self._phase, self._sending = Phase.CLOSING, self._sending and self._spec.steady
        spec, measured = self._spec, self.progress.measured
        self._end_id = self._sent * spec.workers
        # A count of requests may run out in the middle of a wave. The window then lasts until the next wave begins.
        rest_of_wave = -measured % spec.slots if measured >= spec.at_most or self._dataset_ran_out() else 0
        self._window_end_id = self._end_id + rest_of_wave * spec.workers
        if self._sending and self._paced:
            self._window_end = max(self._due, now)

    def _dataset_ran_out(self) -> bool:
        """Whether the next prompt would be the first repeat in a window that is to have none."""
        return self._spec.fresh_only and not self._reused and bool((item := self._queue.peek()) and item.reused)

    def _ramp(self, now: int) -> None:
        spec, elapsed = self._spec, max(now - self.started, 0)
        if not spec.steady:
            self._slots = min(elapsed // _RAMP_US + 1, spec.slots)
            self._pacer.set(self.started + self._slots * _RAMP_US)
            return
        share = 1.0 if self.progress.done else elapsed / 1e6 / spec.ramp_s
        if (oldest := next(iter(self._open), None)) and oldest.first and oldest.item.output_tokens:
            share = max(share, (len(oldest.gaps) + 1) / oldest.item.output_tokens)
        self._slots = min(max(int(share * spec.slots) + 1, self._slots), spec.slots)

    def _follow_phases(self, now: int) -> None:
        """Enter the phase that `advance` asked for, and report which one may come next."""
        if self._ordered >= Phase.DRAINING:
            self._sending = False
        elif self._ordered is Phase.CLOSING:
            self._deadline = min(self._deadline, now)
        if self._phase is Phase.OPENING and self._ordered > Phase.OPENING:
            self._phase = Phase.MEASURING
            self._deadline = min(self._deadline, now + round(self._spec.until_s * 1e6))
        elif self._phase is Phase.OPENING and self._opening_has_passed():
            self.progress.ready_for = Phase.MEASURING
        oldest = next(iter(self._open), None)
        only_closing = self._window_end and oldest and oldest.id >= self._window_end_id
        if only_closing and self._ordered >= Phase.DRAINING and not self._spec.drains:
            self._cancel()
        if not self._sending or (self._window_end and (not oldest or oldest.id >= self._end_id)):
            self.progress.ready_for = Phase.DRAINING

    def _opening_has_passed(self) -> bool:
        """Whether the requests that were open once the load was up have been through the server's queue.

        At a rate the number of open requests has yet to settle, so there they must have ended.
        """
        if self._opening is None:
            if not (self.progress.done if self._paced else self._sent >= self._spec.slots):
                return False
            self._opening = [(connection, connection.id) for connection in self._open]
        while self._opening:
            connection, id = self._opening[-1]
            if connection.awaited and connection.id == id and (self._paced or not connection.first):
                return False
            self._opening.pop()
        return self.progress.done > 0

    def _next_id(self) -> int:
        self._sent += 1
        return (self._sent - 1) * self._spec.workers + self._spec.worker

    def _schedule_next(self) -> None:
        if not self._spec.replay:
            self._due = self.started + round(min(next(self._times) * 1e6, ENDLESS))
        elif item := self._queue.peek():
            self._due = self.started + round(min((item.due_s or 0) / self._spec.replay * 1e6, ENDLESS))
        else:
            self._sending = False

    def _drop_backlog(self, now: int) -> None:
        for _ in range(min(self._spec.at_most - self.progress.measured, _MOST_UNSENT)):
            if not self._sending or self._due >= self._deadline:
                break
            self._records.enter_unsent(self._next_id(), self._due, now)
            if self._spec.replay:
                self._queue.take()
            self._schedule_next()
        self._close_window(now)

    def _tick(self) -> None:
        now = now_us()
        # A long pause counts once for every tick that it delayed, so that the lags are weighted by time.
        self._lags.extend(range(max(now - self._tick_at, 0), -1, -_TICK_US))
        if now - self._tick_at >= _PAUSE_US:
            self._pauses.append((self._tick_at, now))
        self._tick_at = now + _TICK_US
        self._ticker.set(self._tick_at)
        if self._stopped:
            self._cancel()
        oldest = now - self._spec.timeout_s * 1e6
        while self._open and (connection := next(iter(self._open))).began < oldest:
            connection.fail(ReplyError("timeout", f"no full reply within {self._spec.timeout_s:g} s"))
        # A slot is held until its response closes, or the server would see one request too many. A server that
        # never closes its responses is waited for only once.
        for connection in [c for c, since in self._closing.items() if now - since >= self._closing_us]:
            self._closing_us = 0
            connection.fail(ReplyError("cancelled", "the response stayed open"))
        while self._resting and self._resting[0] <= now:
            self._resting.popleft()
            self._pump(None)
        self._ticks += 1
        if self._paced and self._spec.limits and not self._ticks % _FLUSH_TICKS:
            self._count_late(now)
        self._records.flush(_FLUSH_BYTES if self._ticks % _FLUSH_TICKS else 1)
        self._follow_phases(now)
        if now >= self._deadline or not self._sending or (self._spec.steady and self._slots < self._spec.slots):
            self._pump(None)

    def _count_late(self, now: int) -> None:
        """Overload shows in the open requests long before any of them ends."""
        ttft, tpot, latency = (2000 * dict(self._spec.limits).get(name, inf) for name in ("ttft", "tpot", "latency"))

        def is_late(c: Connection) -> bool:
            writing = c.first and now - c.first > tpot * (c.item.output_tokens or inf)
            return bool(writing) or (c.first or now) - c.due > ttft or now - c.due > latency

        has_late = any(map(is_late, islice(self._open, 1)))  # A server that keeps up costs one look, at the oldest.
        self.progress.open, self.progress.late = len(self._open), sum(map(is_late, self._open)) if has_late else 0

    def _cancel(self) -> None:
        self._sending = False
        for connection in [*self._open, *self._closing]:
            connection.fail(ReplyError("cancelled", "the stage was stopped"))

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """End the stage on a bug in the client, so that it is never recorded as a failure of the server."""
        self._sending = False
        if not self._over.done():
            self._over.set_exception(context.get("exception") or RuntimeError(context["message"]))
