"""Pulls images and downloads checkpoints beside the trials, one at a time, in the order in which they are wanted."""

from collections.abc import Iterable
from functools import partial

from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import TxiError
from txi_backend.running.testbed import Servers, Testbed, Worker
from txi_backend.running.variants import Variant
from txi_backend.tuning.space import Candidate, Option, in_order
from txi_backend.tuning.space_builder import SpaceBuilder
from txi_backend.tuning.wording import sentence


class Fetcher:
    def __init__(self, builder: SpaceBuilder, testbed: Testbed, reporter: Reporter) -> None:
        self._plans, self._testbed, self._reporter = builder.plans, testbed, reporter
        self._lacking = {option: words for option, words in builder.downloads.items() if option}
        self._current: Option | None = None
        self.worker: Worker | None = None
        """It is set while a fetch is under way."""
        self.failed: set[Option] = set()

    def is_ready(self, candidate: Candidate) -> bool:
        return candidate.isdisjoint(self._lacking)

    def fetch_for(self, wanted: Iterable[Candidate], deadline: Deadline) -> None:
        """Begin to fetch the first thing that these set-ups lack, unless a fetch is under way."""
        lacking = (option for candidate in wanted for option in in_order(candidate) if option in self._lacking)
        if not self.worker and (option := next(lacking, None)):
            self._reporter.say(f"Fetching {' and '.join(self._lacking[option])} beside the trials.")
            self._current, self.worker = option, self._testbed.open_worker()
            self.worker.start(partial(_fetch, self._plans[option].variant), deadline, Reporter())

    def finish(self) -> Notice | None:
        """Take the result of a fetch that has ended. Returns a warning if it failed."""
        assert self.worker and self._current
        option, what = self._current, " and ".join(self._lacking.pop(self._current))
        try:
            self.worker.result()
        except Stopped:
            self._lacking[option] = [what]
        except TxiError as error:
            self.failed.add(option)
            return Notice("not_fetched", f"The tune goes on without {what}: {sentence(error)}")
        finally:
            self.close()
        return None

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


def _fetch(variant: Variant, servers: Servers, deadline: Deadline, reporter: Reporter) -> None:
    servers.testbed.prefetch(variant, deadline, reporter)
