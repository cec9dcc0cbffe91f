"""Lets first tokens jump the queue.

With a thousand streams one turn of the event loop can take 20 ms, which would all be added to TTFT. So the
connections that still wait for a first token are also looked at in the middle of a turn. Linux only.
"""

import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress

from txi_backend.measuring.load.alarm import now_us
from txi_backend.measuring.load.plan import ENDLESS

_EVERY_US = 400
_MOST_READS = 32
_FEWEST_STREAMS = 128  # With fewer, a turn is short.


class Lookout:
    """Call `look` between reads, once the clock has passed `at`."""

    def __init__(self, streams: int) -> None:
        self._epoll = select.epoll() if sys.platform == "linux" and streams >= _FEWEST_STREAMS else None
        self._readers: dict[int, Callable[[bytes], None]] = {}
        self.at = ENDLESS if self._epoll is None else 0

    def watch(self, fd: int, reader: Callable[[bytes], None]) -> None:
        if self._epoll is not None:
            self._epoll.register(fd, select.EPOLLIN)
            self._readers[fd] = reader

    def forget(self, fd: int) -> None:
        if self._readers.pop(fd, None) and self._epoll is not None:
            with suppress(OSError):  # The event loop may have closed it already.
                self._epoll.unregister(fd)

    def look(self) -> None:
        began, self.at = now_us(), ENDLESS  # The readers would look again.
        for fd, events in self._epoll.poll(0, _MOST_READS) if self._epoll is not None and self._readers else ():
            # An error or an end is left for the event loop to find.
            if events == select.EPOLLIN and (reader := self._readers.get(fd)):
                try:
                    data = os.read(fd, 65_536)
                except OSError:
                    continue
                if data:
                    reader(data)
        # A third of the time at most, or a saturated client would never end its turn, nor open a connection.
        now = now_us()
        self.at = now + max(_EVERY_US, 2 * (now - began))

    def close(self) -> None:
        self._readers.clear()
        if self._epoll is not None:
            self._epoll.close()
