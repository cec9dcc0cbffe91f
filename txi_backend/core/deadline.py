"""A deadline and a stop flag, by which work ends early wherever it is waiting.

The work's `Reporter` carries them: its `check` and its `progress` raise `Stopped` once either is due.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from math import inf
from typing import TypeVar

from txi_backend.core.concurrency import in_thread
from txi_backend.core.types import Reporter, never_stops

T = TypeVar("T")
CHECK_S = 0.05


class Stopped(BaseException):
    """The deadline has passed, or the stop flag is set. Like `KeyboardInterrupt`, it is no error."""


@dataclass(frozen=True)
class Deadline:
    """`at` is a time of the clock `now`. Setting `stop`, from any thread or a signal handler, makes it pass at once."""

    at: float = inf
    stop: threading.Event = field(default_factory=threading.Event)
    now: Callable[[], float] = time.monotonic

    @property
    def left_s(self) -> float:
        return 0.0 if self.stop.is_set() else max(self.at - self.now(), 0.0)

    @property
    def passed(self) -> bool:
        return not self.left_s

    def check(self) -> None:
        if self.passed:
            raise Stopped

    def within(self, seconds: float) -> "Deadline":
        """A deadline that is at most `seconds` away, with the same stop flag."""
        return replace(self, at=min(self.at, self.now() + seconds))

    def watching(self, reporter: Reporter) -> Reporter:
        """The reporter, made to raise `Stopped` from `check` and `progress` once this deadline has passed."""
        if self is NEVER:
            return reporter

        def progress(label: str, done: float, total: float | None) -> None:
            self.check()
            reporter.progress(label, done, total)

        return replace(reporter, check=self.check, progress=progress)


NEVER = Deadline()
"""For work that only Ctrl-C ends. Its flag is never set."""


def stoppable(call: Callable[[], T], reporter: Reporter) -> T:
    """Make a call that may block, and raise `Stopped` if the reporter's deadline passes first.

    The call is then left to its thread, where it ends at its next report of progress or by its own timeout.
    """
    if reporter.check is never_stops:
        return call()
    reporter.check()
    result = in_thread(call, "txi-stoppable")
    while wait([result], CHECK_S).not_done:
        reporter.check()
    return result.result()
