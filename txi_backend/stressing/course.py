"""What a soak keeps of its requests and readings: a few figures for each step of time, however many requests it has."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from txi_backend.measuring.store.records import Record, Sample
from txi_backend.measuring.store.results import grouped
from txi_backend.stressing import drift
from txi_backend.stressing.findings import is_failure, latency_s, succeeded, why
from txi_backend.stressing.limits import Limit

LATENCY, FIRST_TOKEN, SLOWEST = "median latency", "median time to first token", "latency of the slowest requests"
MEMORIES = ("memory", "GPU memory")


@dataclass
class Course:
    """A value of each series for every `step_s`."""

    step_s: float
    limits: Sequence[Limit] = ()
    series: dict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    ok: int = 0
    failed: int = 0
    first_error: str = ""
    seconds: float = 0.0
    stages: int = 0
    runaway_stages: int = 0
    """In how many the latency rose all the time. The queue empties between stages, so the whole series hides that."""
    _stage_start: int = 0

    def end_stage(self) -> None:
        latencies = self.series[LATENCY]
        trend = drift.trend_of(latencies[self._stage_start :])
        self.runaway_stages += bool(trend and drift.runs_away(trend))
        self.stages, self._stage_start = self.stages + 1, len(latencies)

    def add_records(self, records: Sequence[Record]) -> None:
        good, failed = succeeded(records), [record for record in records if is_failure(record)]
        self.ok, self.failed = self.ok + len(good), self.failed + len(failed)
        self.first_error = self.first_error or (why(failed[0]) if failed else "")
        for step in grouped((record.done_s // self.step_s, record) for record in good).values():
            latencies = list(map(latency_s, step))
            waits = [record.first_token_s - record.due_s for record in step if record.first_token_s is not None]
            values = {LATENCY: median(latencies), SLOWEST: max(latencies), "requests": len(step)}
            values |= {FIRST_TOKEN: median(waits)} if waits else {}
            values |= {str(limit): sum(map(limit.excess, step)) for limit in self.limits}
            for name, value in values.items():
                self.series[name].append(value)

    def add_samples(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            gpus = sum(float(gpu.get("memory_bytes") or 0) for gpu in sample.gpus)
            readings = {"memory": sample.server.get("memory_bytes"), "GPU memory": gpus or None}
            readings |= {"server CPU": sample.server.get("cpu_percent"), "host CPU": sample.host.get("cpu_percent")}
            for name, value in readings.items():
                self.series[name].extend([] if value is None else [value])

    def trend(self, name: str) -> drift.Trend | None:
        return drift.trend_of(self.series[name], 3 if name in MEMORIES else 5)

    def missed(self, share: float = 1) -> Limit | None:
        """A limit that the requests did not keep in this last share of the time."""
        start = int((1 - share) * len(self.series["requests"]))
        count = round(sum(self.series["requests"][start:]))
        return next((each for each in self.limits if not each.allows(sum(self.series[str(each)][start:]), count)), None)
