"""Keeps the budget. A deadline ends a trial in the same way as Ctrl-C does, wherever the trial is waiting."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from txi_backend.core.concurrency import ENDING, handled


class Stopped(BaseException):
    """Raised in a trial at its deadline, or on a signal."""


class Clock:
    def __init__(self, budget_s: float, began: float | None = None) -> None:
        self.budget_s, self._began = budget_s, began or time.monotonic()
        self.removal_s = 0.0
        """The longest that removing a server has taken."""
        self.signal: int | None = None
        """The signal that came from outside, if one did."""
        self._deadline: float | None = None
        self._timer: threading.Timer | None = None
        self._rang = False
        self._thread = threading.current_thread()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        """The time left for trials. The rest of the budget is for removing the last server and writing the results."""
        closing_s = 5 + min(0.02 * self.budget_s, 20) + 1.5 * self.removal_s
        return self.budget_s - min(closing_s, self.budget_s / 2) - self.elapsed_s

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note the signals that would end the process. One interrupts only between `arm` and `disarm`."""
        with handled(self._on_signal):
            try:
                yield
            finally:
                self.disarm()

    def arm(self, seconds: float) -> None:
        """Raise `Stopped` in this thread after `seconds`, or sooner on a signal."""
        self.disarm()
        self._deadline = time.monotonic() + seconds
        ours = [number for number in ENDING if callable(signal.getsignal(number))]
        if ours and self._thread is threading.main_thread():
            self._timer = threading.Timer(max(seconds, 0), self._ring, ours[-1:])
            self._timer.daemon = True
            self._timer.start()
        self.check()

    def disarm(self) -> None:
        self._deadline = None
        if timer := self._timer:
            self._timer = None
            timer.cancel()
            timer.join()

    def check(self) -> None:
        """Raise `Stopped` if that is due. Only the main thread gets signals, so another must call this now and then."""
        if self._deadline is None or threading.current_thread() is not self._thread:
            return
        if self.signal or time.monotonic() >= self._deadline:
            self._deadline = None  # The clean-up that follows must not be interrupted.
            raise Stopped

    def _ring(self, number: int) -> None:
        self._rang = True
        signal.pthread_kill(self._thread.ident or 0, number)

    def _on_signal(self, number: int) -> None:
        if self._rang:
            self._rang = False
            self._deadline = self._deadline and 0.0
        else:
            self.signal = self.signal or number
        self.check()
