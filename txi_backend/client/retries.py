"""Sends a request again when the server, or a gateway in front of it, turned it away for the moment."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from txi_backend.core.types import Say
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.rate_limits import next_wait_s

T = TypeVar("T")


@dataclass
class Retries:
    """Waits out one server's overloads and rate limits. Threads that share a quota share one of these."""

    say: Say = lambda line: None
    _successes: int = 0

    def call(self, attempt: Callable[[], T], within_s: float) -> T:
        """The result of `attempt`. Its last refusal is raised if waiting brings nothing, or would pass `within_s`."""
        deadline, tries, successes = time.monotonic() + within_s, 0, self._successes
        while True:
            try:
                result = attempt()
            except ReplyError as error:
                if error.limit_s is not None and successes != self._successes:  # Other threads had their turn.
                    tries, successes = 0, self._successes
                wait_s = next_wait_s(error.limit_s, tries) if error.cause == "overloaded" else None
                if wait_s is None or time.monotonic() + wait_s > deadline:
                    raise
            else:
                self._successes += 1
                return result
            if wait_s >= 1:
                self.say(f"Waiting {wait_s:.0f} s for the server's rate limit")
            time.sleep(wait_s)
            tries += 1
