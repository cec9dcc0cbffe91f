"""Lets a rate limit that one stage ran into pass before the next requests go out. A stage itself never waits."""

import time
from collections.abc import Callable

from txi_backend.core.types import Reporter
from txi_backend.protocols.rate_limits import LONGEST_WAIT_S, next_wait_s

_POLL_S = 0.05
_WINDOW_S = 65.0
"""How long a limit that names no time may last. Most quotas are per minute."""
_LONGEST_STEP_S = 5.0


class Quota:
    """What the last requests showed of the server's rate limit."""

    def __init__(self, reporter: Reporter, stopped: Callable[[], bool]) -> None:
        self._reporter, self._stopped = reporter, stopped
        self._limit_s: float | None = None
        self._met_at, self._has_served = 0.0, False

    def note(self, limit_s: float | None, served: bool) -> None:
        """Take in some requests' `Outcome.limit_s`, and whether any of them succeeded."""
        self._limit_s, self._met_at = limit_s, time.monotonic()
        self._has_served |= served

    def wait(self, try_one: Callable[[], object], *, confirm: bool = False) -> None:
        """Return when the limit has passed, or when waiting for it is in vain.

        `try_one` sends one request and calls `note`. It is used if the limit named no time, or with `confirm`.
        """
        began, tries = time.monotonic(), 0
        while (limit_s := self._limit_s) is not None and not self._stopped():
            wait_s, waited_s = next_wait_s(limit_s, tries), time.monotonic() - began
            if wait_s is None and not limit_s and self._has_served and waited_s < _WINDOW_S:
                wait_s = min(waited_s, _LONGEST_STEP_S)
            if wait_s is None or waited_s + wait_s > LONGEST_WAIT_S:
                return
            if not tries:
                self._reporter.say(f"Waiting {f'{limit_s:.0f} s ' if limit_s >= 1 else ''}for the server's rate limit")
            while (left_s := self._met_at + wait_s - time.monotonic()) > 0 and not self._stopped():
                time.sleep(min(left_s, _POLL_S))
            self._limit_s, tries = None, tries + 1
            if confirm or not limit_s:
                try_one()
