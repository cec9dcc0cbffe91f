"""The time that a tune may take, and the signals that end it sooner."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from txi_backend.core.concurrency import handled
from txi_backend.core.deadline import Deadline


class Budget:
    def __init__(self, seconds: float, now: Callable[[], float], began: float | None = None) -> None:
        self.seconds, self._now, self._began = seconds, now, now() if began is None else began
        self.deadline = Deadline(self._began + seconds, now=now)
        self.removal_s = 0.0
        """The longest that removing a server has taken."""
        self.signal: int | None = None
        """The signal that came, if one did."""

    @property
    def elapsed_s(self) -> float:
        return self._now() - self._began

    @property
    def left_s(self) -> float:
        """The time left for trials. The rest is for removing the last server and writing the results."""
        reserve_s = 5 + min(0.02 * self.seconds, 20) + 1.5 * self.removal_s
        return self.seconds - min(reserve_s, self.seconds / 2) - self.elapsed_s

    def listening(self) -> AbstractContextManager[None]:
        """Within the block, a signal that would end the process makes the deadline pass."""
        return handled(self._on_signal)

    def _on_signal(self, number: int) -> None:
        self.signal = self.signal or number
        self.deadline.stop.set()
