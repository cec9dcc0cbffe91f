"""The input and output lengths of a run's requests."""

from collections.abc import Iterable, Iterator
from itertools import islice

from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import (
    WorkloadFacts,
)

_BATCH = 256


class Lengths:
    """The lengths of the measured requests that succeeded, as the server counted them."""

    def __init__(self) -> None:
        self._requests, self._counts, self._totals, self._longest = 0, [0, 0, 0], [0, 0, 0], [0, 0, 0]

    def add(self, records: list[Record]) -> None:
        pairs = [(r.input_tokens, r.output_tokens) for r in records if r.measured and not r.error]
        self._requests += len(pairs)
        inputs = [given for given, _ in pairs if given is not None]
        outputs = [generated for _, generated in pairs if generated is not None]
        sequences = [given + (generated or 0) for given, generated in pairs if given is not None]
        for k, lengths in enumerate((inputs, outputs, sequences)):
            self._counts[k] += len(lengths)
            self._totals[k] += sum(lengths)
            self._longest[k] = max([self._longest[k], *lengths])

    def facts(self) -> WorkloadFacts:
        parts = zip(self._totals, self._counts, self._longest, strict=True)
        isl, osl, sequence = ((total / count, longest) if count else (None, None) for total, count, longest in parts)
        return WorkloadFacts(self._requests, *isl, *osl, *sequence)


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(records)
    return iter(lambda: list(islice(remaining, _BATCH)), [])


def workload_facts(records: Iterable[Record]) -> WorkloadFacts:
    lengths = Lengths()
    for batch in batches(records):
        lengths.add(batch)
    return lengths.facts()
