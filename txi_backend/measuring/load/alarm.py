"""The load's clock, in whole microseconds, and a timer as fine. The event loop's own timers round to milliseconds."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable

_ABSOLUTE = 1


def now_us() -> int:
    return time.monotonic_ns() // 1000


class Alarm:
    """Calls `ring` once for each `set`; a later `set` replaces an earlier one. A timerfd on Linux."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._loop, self._ring = loop, ring
        self._handle: asyncio.TimerHandle | None = None
        self._fd = -1
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            self._settime = libc.timerfd_settime
            self._spec = (ctypes.c_long * 4)()
            self._fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd >= 0:
            loop.add_reader(self._fd, self._expired)

    def set(self, at_us: int) -> None:
        if self._fd >= 0:
            self._spec[2:] = [at_us // 1_000_000, at_us % 1_000_000 * 1000]
            self._settime(self._fd, _ABSOLUTE, self._spec, None)
            return
        if self._handle:
            self._handle.cancel()
        self._handle = self._loop.call_later((at_us - now_us()) / 1e6, self._ring)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)

    def _expired(self) -> None:
        try:
            os.read(self._fd, 8)
        except BlockingIOError:  # Set again since the loop saw it expire.
            return
        self._ring()
