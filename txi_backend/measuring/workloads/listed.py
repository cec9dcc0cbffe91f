"""A workload of prompts that txi's own code gives, such as those of a stress scenario."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from txi_backend.core.types import Notice
from txi_backend.protocols.requests import Prompt


class Listed:
    """The prompts in turn, again and again. Only one process can send them."""

    survey = size = tokenizer = None
    seed = reused = 0

    def __init__(self, prompts: Sequence[Prompt], api: str) -> None:
        self.api, self._prompts = api, cycle(prompts)
        self.warnings: list[Notice] = []

    def take(self, count: int) -> Iterator[Prompt]:
        return islice(self._prompts, count)

    def skip(self, count: int) -> None:
        for _ in self.take(count):
            pass

    def trace(self, lap: int = 0) -> Iterator[Prompt]:
        return iter(())
