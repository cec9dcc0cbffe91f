"""Reduces a stress test's records and samples, as they come, to the slices that its page draws."""

from txi_backend.measuring.store.records import Record, Sample
from txi_backend.measuring.store.stress_result import Slice
from txi_backend.stressing.findings import is_failure, is_refusal, latency_s
from txi_backend.stressing.gauges import engine_requests


class Timeline:
    def __init__(self) -> None:
        self.step_s = 1
        """The length of new slices. A long soak raises it, so that their number stays the same."""
        self._slices: dict[int, Slice] = {}

    @property
    def slices(self) -> list[Slice]:
        return [self._slices[start_s] for start_s in sorted(self._slices)]

    def add_record(self, record: Record) -> None:
        part = self._at(record.done_s)
        if not record.error:
            latency_ms, mean_ms = 1000 * latency_s(record), part.mean_latency_ms or 0
            part.ok += 1
            part.mean_latency_ms = mean_ms + (latency_ms - mean_ms) / part.ok
            part.max_latency_ms = max(latency_ms, part.max_latency_ms or 0)
        elif is_refusal(record):
            part.refused += 1
        elif is_failure(record):
            part.failed += 1
        elif record.sent_s is not None:
            part.hung_up += 1

    def add_sample(self, sample: Sample) -> None:
        part = self._at(sample.time_s)
        part.memory_bytes = sample.server.get("memory_bytes") or part.memory_bytes
        if (held := engine_requests(sample.engine)) is not None:
            part.engine_requests = max(held, part.engine_requests or 0)

    def _at(self, time_s: float) -> Slice:
        start_s = int(time_s // self.step_s * self.step_s)
        if start_s not in self._slices:
            self._slices[start_s] = Slice(start_s, self.step_s)
        return self._slices[start_s]
