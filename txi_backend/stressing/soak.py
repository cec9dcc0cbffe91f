"""Over a long time, neither latency nor memory drifts beyond its noise.

Records are reduced to a few figures as they come, and the load is sent in stages of a few minutes, so txi's own memory
does not depend on the duration. A suspected drift must show again in a further run before it fails the scenario.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import ceil
from statistics import fmean, median

from txi_backend.core.display import number, show_bytes
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import grouped
from txi_backend.stressing import drift
from txi_backend.stressing.findings import (
    SEE_LOG,
    Finding,
    allowed_errors,
    is_failure,
    latency_s,
    span,
    succeeded,
    why,
)
from txi_backend.stressing.flow import Flow
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual

DEFAULT_S = 60.0
_STAGE_S, _POINTS, _LONGEST_STEP_S, _MOST_FAILURES = 300.0, 60, 10.0, 200
_LATENCIES = {"latency": (0.2, 0.01), "time to first token": (0.5, 0.05)}
"""By what share, and by how many seconds, each must rise to have drifted."""
_MEMORIES = ("memory", "GPU memory")
_BEHIND = "It cannot keep up. Lower the load, or add replicas."


@dataclass
class Course:
    """What is kept of a run: a value of each series for every `step_s`."""

    step_s: float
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
        latencies = self.series["latency"]
        trend = drift.trend_of(latencies[self._stage_start :])
        self.runaway_stages += bool(trend and drift.runs_away(trend))
        self.stages, self._stage_start = self.stages + 1, len(latencies)

    def add_records(self, records: Sequence[Record]) -> None:
        good, failed = succeeded(records), [record for record in records if is_failure(record)]
        self.ok, self.failed = self.ok + len(good), self.failed + len(failed)
        self.first_error = self.first_error or (why(failed[0]) if failed else "")
        for step in grouped((record.done_s // self.step_s, record) for record in good).values():
            waits = [record.first_token_s - record.due_s for record in step if record.first_token_s is not None]
            for name, values in zip(_LATENCIES, (list(map(latency_s, step)), waits), strict=True):
                self.series[name].extend([median(values)] if values else [])

    def add_samples(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            gpus = sum(float(gpu.get("memory_bytes") or 0) for gpu in sample.gpus)
            readings = {"memory": sample.server.get("memory_bytes"), "GPU memory": gpus or None}
            readings |= {"server CPU": sample.server.get("cpu_percent"), "host CPU": sample.host.get("cpu_percent")}
            readings["cache"] = sample.engine.get("kv_cache_use")
            for name, value in readings.items():
                self.series[name].extend([] if value is None else [value])

    def trend(self, name: str, skipped: float = drift.WARM_UP_SHARE) -> drift.Trend | None:
        return drift.trend_of(self.series[name], 3 if name in _MEMORIES else 5, skipped)


def lost_its_cpu(course: Course, load: StageLoad, slowdown: float) -> bool:
    """Whether a server that is bound by a full CPU slowed down only because other programs took its share."""
    server, host = course.trend("server CPU"), course.trend("host CPU")
    if not (server and host) or host.last < 85 or server.first < 20:
        return False
    per_request = server.last / server.first * (1 if load.rate else slowdown)
    return per_request - 1 < (slowdown - 1) / 2


def play(rig: Rig, usual: Usual, seconds: float) -> Finding:
    rig.show("The soak", seconds)
    rig.log.timeline.step_s = ceil(seconds / 600)
    rig.callback(setattr, rig.log.timeline, "step_s", 1)
    course = _run(rig, usual, lambda: rig.start(usual.load), seconds)
    opening = f"In {span(seconds)}, {course.ok:,} requests were served"
    if course.failed > allowed_errors(rig.run) * (course.ok + course.failed):
        evidence = f"In {span(course.seconds)}, {course.failed:,} of {course.ok + course.failed:,} requests failed"
        return Finding(False, f"{evidence}: {course.first_error}", SEE_LOG)
    if not course.trend("latency"):
        return Finding(None, f"{opening}, which is too little to show a drift.", "Raise --duration.")
    again_s = min(max(seconds / 3, 4 * usual.latency_s, 4), 300)
    found = [_latency(rig, usual, course, again_s), *(_memory(rig, usual, course, name, again_s) for name in _MEMORIES)]
    evidence = " ".join([f"{opening}.", *(each.evidence for each in found if each.evidence)])
    failed = [each for each in found if not each.passed]
    return Finding(not failed, evidence, failed[0].advice if failed else None)


def _run(rig: Rig, usual: Usual, start: Callable[[], Flow], seconds: float) -> Course:
    step_s, stages = min(seconds / _POINTS, _LONGEST_STEP_S), ceil(seconds / max(_STAGE_S, 20 * usual.latency_s))
    course, began_s = Course(step_s), rig.now()
    for _ in range(stages):
        flow = start()
        end_s = rig.now() + seconds / stages
        with rig.sampled(max(step_s, 0.1)) as samples:
            while (left_s := end_s - rig.now()) > 0 and not (flow.is_over or _is_hopeless(course)):
                rig.wait(min(step_s, left_s), every_s=0.25)
                course.add_records(flow.records)
                flow.records.clear()
        course.add_samples(samples)
        rig.finish(flow, "In the soak", usual.token_s)
        last = [record for record in flow.records if is_failure(record)]  # The load was no longer full for the others.
        course.add_records(last)
        course.end_stage()
        flow.records.clear()
        if _is_hopeless(course):
            break
    course.seconds = rig.now() - began_s
    return course


def _is_hopeless(course: Course) -> bool:
    return course.failed > max(_MOST_FAILURES, course.ok)


def _latency(rig: Rig, usual: Usual, course: Course, again_s: float) -> Finding:
    if course.stages > 1 and 2 * course.runaway_stages > course.stages:
        stages = f"{course.runaway_stages} of {course.stages} stages"
        return Finding(False, f"The median latency rose all the time in {stages}, each from an empty queue.", _BEHIND)
    trends = {name: trend for name in _LATENCIES if (trend := course.trend(name))}
    rising = [name for name, trend in trends.items() if drift.slows_down(trend, *_LATENCIES[name])]
    trend = trends[name := next(iter(rising), "latency")]
    told = f"The median {name} went from {span(trend.first)} to {span(trend.last)}"
    if not rising:
        return Finding(True, f"{told}, which is no drift.")
    if lost_its_cpu(course, usual.load, trends["latency"].last / trends["latency"].first):
        return Finding(True, f"{told} as other programs took the CPU; its CPU time per request did not follow.")
    rig.show("The load again, after a rest", again_s)
    rested = _run(rig, usual, lambda: rig.start(usual.load), again_s).series[name]
    share, least = _LATENCIES[name]
    if not rested or drift.is_slower(trend, median(rested[: len(rested) // 2 + 1]), 0.75 * share, least):
        advice = f"Something in the server builds up. Try another version of the engine. {SEE_LOG}"
        return Finding(False, f"{told}, and a rest did not bring it back.", advice)
    if drift.runs_away(trend):
        return Finding(False, f"{told}, rising all the time.", _BEHIND)
    return Finding(True, f"{told}, but was back at {span(median(rested))} in a further run.")


def _memory(rig: Rig, usual: Usual, course: Course, name: str, again_s: float) -> Finding:
    if not (trend := course.trend(name)):
        return Finding(True, "Its memory cannot be read from here, and was not judged." * (name == "memory"))
    told = f"Its {name} went from {show_bytes(trend.first)} to {show_bytes(trend.last)}"
    if not drift.still_grows(trend):
        return Finding(True, f"{told}, and was level or levelling off at the end.")
    per_s = (trend.last - trend.levels[1]) / (course.seconds * (1 - drift.WARM_UP_SHARE) / 3)
    told += f", and at the end grew by {number(per_s * 60 / 2**20)} MiB a minute"
    if (cache := course.trend("cache")) and drift.fills(cache):
        return Finding(True, f"{told}, as its cache went from {cache.first:.0%} to {cache.last:.0%} full.")

    rig.show("The same prompts again and again", again_s)
    words = max(usual.input_tokens - 16, 1) * 3 // 4
    prompts = [rig.prompt(words, max(usual.output_tokens, 1)) for _ in range(2)]
    load = StageLoad(usual.most_open, usual.per_s) if usual.load.rate or usual.load.users else StageLoad(usual.open)
    again = _run(rig, usual, lambda: rig.start_listed(prompts, rig.run.load.request_timeout, load), again_s)
    # A leak may come with time, with each request or with each input, so the slowest of these paces is expected.
    pace = min(1, (again.ok / again.seconds) / (course.ok / course.seconds) / fmean(r.inputs for r in usual.records))
    if not (repeated := again.trend(name)) or not again.ok:
        return Finding(False, f"{told}. Repeated prompts then failed: {again.first_error or 'none ended.'}", SEE_LOG)
    if drift.leaks(repeated, per_s * pace * again_s * (1 - drift.WARM_UP_SHARE) * 2 / 3):
        advice = "Try another version of the engine. Until then, give it a memory limit and a restart policy."
        return Finding(False, f"{told}. It also grew while two prompts were repeated, so that is no cache.", advice)
    return Finding(True, f"{told}. It stopped while two prompts were repeated, as a cache that is still filling does.")
