"""Threads with a result, and signals that let work stop in an orderly way."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
R = TypeVar("R")
ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def in_threads(call: Callable[[T], R], items: Sequence[T], threads: int, name: str | None = None) -> "list[Future[R]]":
    """Call `call` for each item, in order and in up to `threads` daemon threads, and return the futures.

    Unlike the threads of a `ThreadPoolExecutor`, these do not keep the process from exiting.
    """
    from concurrent.futures import Future  # It imports `logging`, which `txi --help` does not need.

    futures = [Future[R]() for _ in items]
    waiting = deque(zip(futures, items, strict=True))

    def work() -> None:
        with suppress(IndexError):  # No item is left.
            while True:
                future, item = waiting.popleft()
                try:
                    if future.set_running_or_notify_cancel():
                        future.set_result(call(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in items[:threads]:
        threading.Thread(target=work, name=name, daemon=True).start()
    return futures


def in_thread(call: Callable[[], T], name: str | None = None) -> "Future[T]":
    return in_threads(lambda _: call(), [None], 1, name)[0]


def map_in_threads(call: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """The result for each item, in order. The first failure, or Ctrl-C, cancels the calls that have not begun."""
    if len(items) < 2:
        return [call(item) for item in items]
    futures = in_threads(call, items, threads)
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Within the block, call `handler` for the signals that would end the process. Ignored signals stay ignored."""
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
    """Postpone a signal until the block has ended. Meanwhile it calls `stop` and is added to the yielded list."""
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
