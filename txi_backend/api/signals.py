"""Lets work come to an orderly stop before an interrupt takes effect."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Within the block, the signals that would end the process call the handler instead. Ignored ones stay so."""
    main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in ENDING if main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, lambda number, frame: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def deferred(stop: Callable[[], None]) -> Iterator[list[int]]:
    """A signal calls `stop`, joins the list, and is raised again once the block has ended."""
    received: list[int] = []

    def note(number: int) -> None:
        received.append(number)
        stop()

    try:
        with handled(note):
            yield received
    finally:
        if received:
            signal.raise_signal(received[0])
