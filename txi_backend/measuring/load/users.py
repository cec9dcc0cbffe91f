"""One process's part of a stage of conversations.

A user who thinks is only an entry in a heap, and holds no connection. Each turn is built when it is sent, by encoding
its history once.
"""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count, islice

from txi_backend.config.run import WorkloadConfig
from txi_backend.core.types import Target
from txi_backend.measuring.load.connection import Connection
from txi_backend.measuring.load.mix import steady_starts, turn_spans
from txi_backend.measuring.load.pool import connection_limit
from txi_backend.measuring.load.request_queue import RequestQueue, preparer
from txi_backend.measuring.load.runner import SENDS_PER_TURN, Outcome, Runner
from txi_backend.measuring.load.schedule import ENDLESS, Phase, StageSpec, split
from txi_backend.measuring.load.session import Session
from txi_backend.measuring.load.timing import now_us
from txi_backend.measuring.workloads.conversations import Conversations
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import Reply

_SAMPLED_SCRIPTS = 200
_MOST_STARTERS = 200_000
_STRAGGLERS = 0.05
"""The share of users that the opening does not wait for, since a random think time can be very long."""


class UserSender:
    """A `Sender` of conversations. `position` is the lowest number that no conversation has had."""

    def __init__(
        self,
        target: Target,
        workload: Conversations,
        config: WorkloadConfig,
        position: int,
        number: int = 0,
        workers: int = 1,
    ) -> None:
        self.position, self.workload, self._number, self._workers = position, workload, number, workers
        self.prepare = preparer(target, workload.api, config)

    def open_stage(self, spec: StageSpec, position: int) -> Runner:
        own = split(spec, self._workers)[self._number]
        connection_limit(own.slots)  # Raises this process's limit on open files.
        self.position = position
        return UserRunner(own, self)

    def arrivals(self, spec: StageSpec) -> Iterator[tuple[float, int]]:
        """This worker's conversations: the seconds at which each is due, if that is set, and its number."""
        if spec.stage < 0:  # A warm-up leaves the first pass over a file to the stages.
            return ((0.0, number) for number in count(-1 - spec.worker, -spec.workers))
        if not spec.replay:
            return ((0.0, number) for number in count(self.position + spec.worker, spec.workers))
        starts = self.workload.by_start()
        first = self.position + -self.position % len(starts)
        return ((start_s / spec.replay, first + index) for start_s, index in starts[spec.worker :: spec.workers])

    def session(self, number: int, index: int | None = None) -> Session:
        self.position = max(self.position, number + 1)
        index = number if index is None else index
        return Session(self.workload, number, index, self.workload.plan(index))


class UserRunner(Runner):
    """Keeps `spec.users` conversations alive, or at a rate or in a replay starts them on schedule, up to that many."""

    def __init__(self, spec: StageSpec, sender: UserSender) -> None:
        super().__init__(spec, RequestQueue(iter(())))
        self._sender, self._coming = sender, sender.arrivals(spec)
        self._waiting: list[tuple[int, int, Session]] = []
        """A heap of the users who think, by the microseconds from the start at which their turn is due."""
        self._alive, self._arrival_us, self._arriving = 0, ENDLESS, 0
        self._unheard: set[int] = set()
        """The conversations that the stage began with, until they have had a reply."""
        self._stragglers = 0

    def run(self, start: Callable[[], float | None]) -> Outcome:
        spec = self._spec
        if spec.steady:
            self._start_in_the_middle()
        elif not spec.paced:
            users = min(spec.users, spec.at_most)
            for user in range(users):
                session = self._sender.session(next(self._coming)[1])
                self._join(session, round(session.script.turns[0].think_s * 1e6 * user / users) * spec.staggered)
        return super().run(start)

    def _start_in_the_middle(self) -> None:
        spec, workload = self._spec, self._sender.workload

        def spans_of(index: int) -> list[float]:
            script = workload.plan(index)
            spans = turn_spans(script, workload.target, spec.latency_s)
            if spec.paced:  # First turns come from the schedule.
                spans[0] = 0.0
            elif workload.single_turns:
                spans[0] += script.turns[0].think_s
            return spans

        users = spec.users
        if spec.rate:  # By Little's law, this many are alive once the load has settled.
            mean_s = sum(sum(spans_of(index)) for index in range(_SAMPLED_SCRIPTS)) / _SAMPLED_SCRIPTS
            users = min(round(spec.rate / spec.workers * mean_s), users, _MOST_STARTERS)
        numbers = [number for _, number in islice(self._coming, users)]
        ranks = range(spec.worker, users * spec.workers, spec.workers)
        spans = [[0.0] if self._stopped else spans_of(number) for number in numbers]
        for number, start in zip(numbers, steady_starts(spans, ranks), strict=True):
            if self._stopped:
                return
            session = self._sender.session(number, numbers[start.which])
            session.skip_to(start.place)
            self._join(session, round(start.wait_s * 1e6))
        self._unheard, self._stragglers = set(numbers), int(_STRAGGLERS * users)

    def _join(self, session: Session, due_us: int) -> None:
        self._alive += 1
        heappush(self._waiting, (due_us, session.number, session))

    def _schedule_next(self) -> None:
        seconds, self._arriving = next(self._coming, (ENDLESS, 0))
        self._arrival_us = round(min((next(self._times) if self._spec.rate else seconds) * 1e6, ENDLESS))

    def finished(self, connection: Connection, now: int, outcome: Reply | ReplyError) -> None:
        super().finished(connection, now, outcome)
        session: Session = connection.item.session
        connection.item.session, turns, speed = None, session.script.turns, self._spec.replay or 1
        self._unheard.discard(session.number)
        if not session.ending:
            turn = turns[session.place]
            wait_us = max(turn.think_s * 1e6 / speed, turn.gap_s * 1e6 / speed - (now - connection.due))
            heappush(self._waiting, (now - self.started + self._waited(wait_us), session.number, session))
            return
        self._alive -= 1
        if session.ending == "outgrew" and isinstance(outcome, ReplyError):
            self.progress.failed -= 1
        if not self._paced and self._sending:
            # Users who only fail, or who only ever send one turn, would otherwise never think.
            failed, session = session.ending == "failed", self._sender.session(next(self._coming)[1])
            think_s = session.script.turns[-1].think_s * (failed or self._sender.workload.single_turns)
            self._join(session, now - self.started + self._waited((think_s + self._spec.rest_s * failed) * 1e6))

    def _waited(self, microseconds: float) -> int:
        """A wait as it is kept. A warm-up has none."""
        return round(min(microseconds, ENDLESS)) if self._spec.stage >= 0 else 0

    def _pump(self, freed: int | None) -> None:
        """Send the turns that are due, as far as slots are free."""
        spec, waiting, progress, sends = self._spec, self._waiting, self.progress, 0
        while self._sending and not self._stopped:
            now = now_us()
            turn_us = waiting[0][0] if waiting else ENDLESS
            arrival_us = self._arrival_us if self._alive < spec.users else ENDLESS
            due = self.started + min(turn_us, arrival_us)
            if self._slots < spec.slots:
                self._ramp(now)
            if self._phase is Phase.MEASURING and progress.measured >= spec.at_least and self._has_measured(due, now):
                self._close_window(now)
                self._window_end = now if self._sending else 0
            elif not self._alive and self._arrival_us == ENDLESS:  # The replay is over.
                self._sending = False
            elif len(self._open) + len(self._closing) >= self._slots:
                return
            elif due > now:
                self._pacer.set(min(due, now + 3_600_000_000))
                return
            elif sends == SENDS_PER_TURN:
                self._pause()
                return
            elif arrival_us < turn_us:
                self._join(self._sender.session(self._arriving), arrival_us)
                self._schedule_next()
            else:
                self._send(heappop(waiting)[2], due, now)
                sends += 1
        if not (self._sending or self._open or self._over.done()):
            self._over.set_result(None)

    def _has_measured(self, due: int, now: int) -> bool:
        """Whether the window is over. If every user waits for a reply, it lasts to the next send, as for one turn."""
        if self.progress.measured >= self._spec.at_most:
            return due <= now or not self._spec.steady
        return now >= self._deadline and (due < ENDLESS or not self._spec.steady)

    def _send(self, session: Session, due: int, now: int) -> None:
        item = self._sender.prepare(session.prompt(), False, session.id)
        item.session, item.keep_reply = session, item.keep_reply or session.needs_reply
        id = self._next_id()
        if self._phase is Phase.MEASURING and not session.cold:
            if not self.progress.measured:
                self._first_id, self._window_start = id, now
            self.progress.measured += 1
        connection = self._pool.take()
        self._open[connection] = None
        connection.begin(item, id, due, now)
        self._peak = max(self._peak, len(self._open))
        self._keep_spares()

    def _opening_has_passed(self) -> bool:
        return len(self._unheard) <= self._stragglers and super()._opening_has_passed()
