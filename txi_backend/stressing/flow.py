"""A stage that runs beside the scenario, until the scenario ends it. Its records can be read while it runs."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

import msgspec

from txi_backend.config.run import LoadConfig
from txi_backend.core.concurrency import in_thread
from txi_backend.measuring.load.driver import Driver
from txi_backend.measuring.load.schedule import ENDLESS, Phase, Progress
from txi_backend.measuring.load.stages import StageLength, StopRule
from txi_backend.measuring.store.records import Record, StageLoad

_UNTIL_TOLD = StageLength(1, ENDLESS, 1e9, ENDLESS - 1)
_CLOSING_S = 15
_decode = msgspec.json.Decoder(Record).decode


class _Directed(StopRule):
    """Leaves a stage in the phase that it was told, and notes its progress."""

    def __init__(self, count: int | None) -> None:
        super().__init__(StageLength(count, count, 0) if count else _UNTIL_TOLD, LoadConfig(), 1)
        self.ordered, self.done, self.started_at = Phase.OPENING, 0, 0.0

    def phase(self, progress: Progress, elapsed_s: float) -> Phase:
        self.done = progress.done
        if elapsed_s and not self.started_at:
            self.started_at = time.monotonic() - elapsed_s
        return self.ordered


class Flow:
    """Sends `count` requests, or else goes on until it is ended.

    `records` are those that `read` has found, with times that count from `zero` on the monotonic clock.
    """

    def __init__(
        self,
        driver: Driver,
        index: int,
        load: StageLoad,
        count: int | None,
        file: Path,
        zero: float,
        *,
        keeps_gaps: bool,
        rest_s: float,
    ) -> None:
        self.index, self.load, self.is_counted = index, load, bool(count)
        self.records: list[Record] = []
        self._rule, self._file, self._zero, self._keeps_gaps = _Directed(count), file, zero, keeps_gaps
        self._position = 0
        self.is_over = False
        """Whether it has ended, and all its records have been read."""
        file.touch()

        def send() -> None:
            driver.run(index, load, file, rule=self._rule, rest_s=0 if count else rest_s)
            self._rule.started_at = self._rule.started_at or driver.started_s

        self._result = in_thread(send, "txi-stress")

    @property
    def start_s(self) -> float | None:
        return self._rule.started_at - self._zero if self._rule.started_at else None

    @property
    def done(self) -> int:
        """How many requests have ended. Their records come up to half a second later."""
        return self._rule.done

    @property
    def is_sending(self) -> bool:
        return not self.is_over and self._rule.ordered < Phase.DRAINING

    def stop_sending(self) -> None:
        self._rule.ordered = max(self._rule.ordered, Phase.DRAINING)

    def hang_up(self) -> None:
        """Close the connections of all open requests."""
        self._rule.ordered = Phase.STOPPED
        wait([self._result], _CLOSING_S)

    def read(self, each: Callable[[Record], None]) -> None:
        """Add the records that were written since the last call, and show each one to `each`."""
        ended = self._result.done()
        if (start_s := self.start_s) is not None:
            with self._file.open("rb") as lines:
                lines.seek(self._position)
                for line in lines:
                    if not line.endswith(b"\n"):
                        break
                    self._position += len(line)
                    each(record := _shifted(_decode(line), start_s))
                    record.gaps_us = record.gaps_us if self._keeps_gaps else []
                    self.records.append(record)
        self.is_over = ended
        if ended:
            self._result.result()

    def move_to(self, records: Path) -> None:
        """Append its file to the run's, which so holds each stage in one piece."""
        with self._file.open("rb") as own, records.open("ab") as whole:
            shutil.copyfileobj(own, whole)
        self._file.unlink()


def _shifted(record: Record, by_s: float) -> Record:
    for name in ("due_s", "sent_s", "first_token_s", "last_token_s", "done_s"):
        if (time_s := getattr(record, name)) is not None:
            setattr(record, name, time_s + by_s)
    return record
