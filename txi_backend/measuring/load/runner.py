"""One process's part of a stage: sends each request when it is due, times it out, and watches its own lag.

When the time is up it stops sending and waits for what is open. Cutting those requests off would keep only the
quick ones, and charge the window for work that no record counts.
"""

import asyncio
import gc
import time
from array import array
from collections.abc import Callable
from typing import Any

import uvloop
from msgspec import Struct

from txi_backend.measuring.load.alarm import Alarm, now_us
from txi_backend.measuring.load.connection import Connection
from txi_backend.measuring.load.ledger import Ledger
from txi_backend.measuring.load.lookout import Lookout
from txi_backend.measuring.load.plan import ENDLESS, Plan, arrivals
from txi_backend.measuring.load.pool import Pool
from txi_backend.measuring.load.supply import AHEAD_BYTES, Supply
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import Reply

_TICK_US = 7_300  # Out of step with any round token interval.
_FLUSH_TICKS, _FLUSH_BYTES = 64, 65_536
_SENDS_A_TURN = 8  # Replies must be read, and so timed, between the sends of a burst.
# Streams that start together stay together, and each of their tokens would then queue behind all the others'.
_RAMP_US = 50
_SPARE_CONNECTIONS = 8
_CLOSING_US = 250_000
_BACKLOG_US = 1_000_000
_MOST_UNSENT = 100_000
_MOST_REFUSALS = 1000


class Outcome(Struct):
    cpu_share: float | None = None
    lags_us: list[int] = []
    peak_in_flight: int = 0
    reused_prompts: int = 0
    last_error: str | None = None


class Runner:
    """`run` blocks. Another thread may read `started`, `done` and `latency_us`, and call `finish` or `stop`."""

    def __init__(self, plan: Plan, supply: Supply) -> None:
        self.started = self.done = self.latency_us = 0
        self._plan, self._supply = plan, supply
        self._pool, self._ledger = Pool(plan.url, self), Ledger(plan)
        self._paced, self._times = plan.paced, arrivals(plan)
        self._open: dict[Connection, None] = {}  # In order of sending, so the first is the next to time out.
        self._closing: dict[Connection, int] = {}  # Answered in full, but the response is not closed yet.
        self._closing_us = _CLOSING_US
        self._sent = self._peak = self._reused = self._refusals = self._due = self._tick_at = self._ticks = 0
        self._deadline = ENDLESS
        self._slots = plan.slots if plan.paced or plan.at_most <= plan.slots else 0
        self._sending, self._stopped, self._resuming = True, False, False
        self._lags = array("q")

    def finish(self) -> None:
        """Send no more than the plan's least, and wait for what is open."""
        self._deadline = min(self._deadline, now_us())

    def stop(self) -> None:
        """Cancel what is open."""
        self._stopped = True

    def run(self, start: Callable[[], float | None]) -> Outcome:
        """`start` is called once all is ready, and gives the Unix time at which to begin, or None for now."""
        plan = self._plan
        self._ledger.flush()  # An unwritable file shows before any load is sent.
        seconds = min(0.1 * plan.until_s, 3) if plan.at_least < plan.at_most else 60
        self._supply.fill(min(plan.slots, plan.ahead), AHEAD_BYTES // plan.workers, 60, lambda: self._stopped)
        self._supply.fill(plan.ahead, AHEAD_BYTES // plan.workers, seconds, lambda: self._stopped)
        self._loop = uvloop.new_event_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._loop.set_exception_handler(self._crash)
        try:
            return self._loop.run_until_complete(self._run(start))
        finally:
            self._loop.close()

    async def _run(self, start: Callable[[], float | None]) -> Outcome:
        plan = self._plan
        self.lookout = Lookout(plan.slots)
        self._ticker, self._pacer = Alarm(self._loop, self._tick), Alarm(self._loop, self._resume)
        try:
            await self._pool.open_ahead(plan.connections, plan.timeout_s, lambda: self._stopped)
            gc.freeze()  # Collections now scan only what the stage itself allocates, which takes microseconds.
            start_at = start()
            zero = None if start_at is None else now_us() + round((start_at - time.time()) * 1e6)
            while zero and not self._stopped and zero - now_us() > 2000:
                await asyncio.sleep(min(0.05, (zero - now_us() - 1000) / 1e6))
            cpu = time.thread_time()
            self._tick_at = max(now_us(), zero or 0)
            # Those who start together keep one schedule. One who is very late would only send a burst by keeping it.
            self.started = self._due = zero if zero and self._tick_at - zero < _BACKLOG_US else self._tick_at
            self._ledger.zero = zero or self.started
            self._deadline = min(self._deadline, self.started + round(plan.until_s * 1e6))
            if self._paced:
                self._advance()
            self._ticker.set(self._tick_at)
            self._pacer.set(self.started)
            await self._over
            share = (time.thread_time() - cpu) * 1e6 / max(now_us() - self.started, 1)
        finally:
            self._cancel()
            self._ticker.close()
            self._pacer.close()
            await self._pool.close()
            self.lookout.close()
            gc.unfreeze()
            self._ledger.flush()
        return Outcome(min(share, 1.0), self._lags.tolist(), self._peak, self._reused, self._ledger.last_error)

    def finished(self, connection: Connection, now: int, outcome: Reply | ReplyError) -> None:
        del self._open[connection]
        self._closing[connection] = now
        self._ledger.enter(connection, now, outcome)
        self.done += 1
        self.latency_us += now - connection.due
        self._refusals = 0 if connection.sent else self._refusals + 1
        if self._refusals > _MOST_REFUSALS:  # Nobody is listening, and an hour of this would fill the disk.
            self.finish()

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
            fresh = self._pool.open()
            self._open[fresh] = None
            fresh.begin(connection.item, connection.id, connection.due, now_us())

    def _resume(self) -> None:
        self._resuming = False
        self._pump(None)

    def _pump(self, freed: int | None) -> None:
        """Send what is due, as far as slots are free. At a fixed concurrency a request is due when one is `freed`."""
        plan, pool, sends = self._plan, self._pool, 0
        while self._sending and not self._stopped:
            now = now_us()
            due = self._due if self._paced else freed or now
            extra = self._sent >= plan.at_least
            if self._slots < plan.slots:
                self._ramp(now)
            full = len(self._open) + len(self._closing) >= self._slots
            if self._sent >= plan.at_most or (extra and due >= self._deadline):
                self._sending = False
            elif extra and self._paced and now >= self._deadline + (0 if full else _BACKLOG_US):
                self._drop_backlog(now)
            elif full:
                return
            elif due > now:
                self._pacer.set(min(due, now + 3_600_000_000))
                return
            elif sends == _SENDS_A_TURN:
                if not self._resuming:
                    self._resuming = True
                    self._loop.call_soon(self._resume)
                return
            elif (item := self._supply.take()) is None:
                self._sending = False
            else:
                connection = pool.take()
                self._open[connection] = None
                connection.begin(item, self._next_id(), due, now)
                self._peak = max(self._peak, len(self._open))
                self._reused += item.reused
                sends, freed = sends + 1, None
                if self._paced:
                    self._advance()
                    spare = len(pool.idle) + len(pool.opening)
                    if spare < min(_SPARE_CONNECTIONS, plan.slots - len(self._open) - len(self._closing)):
                        pool.open()
        if not (self._sending or self._open or self._over.done()):
            self._over.set_result(None)

    def _ramp(self, now: int) -> None:
        self._slots = min(max(now - self.started, 0) // _RAMP_US + 1, self._plan.slots)
        self._pacer.set(self.started + self._slots * _RAMP_US)

    def _next_id(self) -> int:
        self._sent += 1
        return (self._sent - 1) * self._plan.workers + self._plan.worker

    def _advance(self) -> None:
        if not self._plan.replay:
            self._due = self.started + round(min(next(self._times) * 1e6, ENDLESS))
        elif item := self._supply.peek():
            self._due = self.started + round(min((item.due_s or 0) / self._plan.replay * 1e6, ENDLESS))
        else:
            self._sending = False

    def _drop_backlog(self, now: int) -> None:
        last = min(self._plan.at_most, self._sent + _MOST_UNSENT)
        while self._sending and self._due < self._deadline and self._sent < last:
            self._ledger.enter_unsent(self._next_id(), self._due, now)
            if self._plan.replay:
                self._supply.take()
            self._advance()
        self._sending = False

    def _tick(self) -> None:
        now = now_us()
        # A long block stands for every tick that it swallowed, so that the lags weigh by time.
        self._lags.extend(range(max(now - self._tick_at, 0), -1, -_TICK_US))
        self._tick_at = now + _TICK_US
        self._ticker.set(self._tick_at)
        if self._stopped:
            self._cancel()
        oldest = now - self._plan.timeout_s * 1e6
        while self._open and (connection := next(iter(self._open))).began < oldest:
            connection.fail(ReplyError("timeout", f"no full reply within {self._plan.timeout_s:g} s"))
        # A slot is held until its response closes, or the server would see one request too many. A server that
        # never closes its responses is waited for only once.
        for connection in [c for c, since in self._closing.items() if now - since >= self._closing_us]:
            self._closing_us = 0
            connection.fail(ReplyError("cancelled", "the response stayed open"))
        self._ticks += 1
        self._ledger.flush(_FLUSH_BYTES if self._ticks % _FLUSH_TICKS else 1)
        if now >= self._deadline or not self._sending:
            self._pump(None)

    def _cancel(self) -> None:
        self._sending = False
        for connection in [*self._open, *self._closing]:
            connection.fail(ReplyError("cancelled", "the stage was stopped"))

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A fault of the client's own must end the stage, never pass for the server's."""
        self._sending = False
        if not self._over.done():
            self._over.set_exception(context.get("exception") or RuntimeError(context["message"]))
