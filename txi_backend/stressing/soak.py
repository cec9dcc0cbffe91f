"""Over a long time, neither latency nor memory drifts beyond its noise.

Records are reduced to a few figures as they come, and the load is sent in stages of a few minutes, so txi's own memory
does not depend on the duration. A suspected drift must show again in a further run before it fails the scenario.
"""

import gc
from collections.abc import Callable, Sequence
from functools import cache
from math import ceil
from statistics import fmean, median

from txi_backend.core.display import number, show_bytes
from txi_backend.core.metrics import METRICS
from txi_backend.measuring.store.records import StageLoad
from txi_backend.protocols.requests import Prompt
from txi_backend.stressing import drift
from txi_backend.stressing.course import FIRST_TOKEN, LATENCY, MEMORIES, SLOWEST, Course
from txi_backend.stressing.findings import SEE_LOG, Finding, allowed_errors, is_failure, span
from txi_backend.stressing.flow import Flow
from txi_backend.stressing.gauges import gauge_reader
from txi_backend.stressing.limits import FAR, limit_of
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual

DEFAULT_S = 60.0
_STAGE_S, _POINTS, _LONGEST_STEP_S, _MOST_FAILURES = 300.0, 60, 10.0, 200
_LATENCIES = {LATENCY: (0.2, 0.01), FIRST_TOKEN: (0.5, 0.05), SLOWEST: (0.5, 0.25)}
"""By what share, and by how many seconds, each must rise to have drifted."""
_LEAST_CACHE_SHARE, _IDLE_S = 0.001, 2.0
_BEHIND = "It cannot keep up. Lower the load, or add replicas."
_OTHER_VERSION = "Try another version of the engine."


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
    cache_before = _idle_cache(rig)
    course = _run(rig, usual, lambda: rig.start(usual.load), seconds)
    opening = f"In {span(seconds)}, {course.ok:,} requests were served"
    if course.failed > allowed_errors(rig.run) * (course.ok + course.failed):
        evidence = f"In {span(course.seconds)}, {course.failed:,} of {course.ok + course.failed:,} requests failed"
        return Finding(False, f"{evidence}: {course.first_error}", SEE_LOG)
    if not course.trend(LATENCY):
        return Finding(None, f"{opening}, which is too little to show a drift.", "Raise --duration.")
    again_s = min(max(seconds / 3, 4 * usual.latency_s, 4), 300)

    @cache
    def rested() -> Course:
        rig.show("The load again, after a rest", again_s)
        return _run(rig, usual, lambda: rig.start(usual.load), again_s)

    in_cache = _kv_cache(rig, usual, course, cache_before, again_s)
    found = [_latency(usual, course, rested), _slo(course, rested)]
    found += [*(_memory(rig, usual, course, name, again_s) for name in MEMORIES), in_cache]
    evidence = " ".join([f"{opening}.", *(each.evidence for each in found if each.evidence)])
    failed = [each for each in found if not each.passed]
    return Finding(not failed, evidence, failed[0].advice if failed else None)


def _run(rig: Rig, usual: Usual, start: Callable[[], Flow], seconds: float) -> Course:
    step_s, stages = min(seconds / _POINTS, _LONGEST_STEP_S), ceil(seconds / max(_STAGE_S, 20 * usual.latency_s))
    limits = [limit_of(objective).far for objective in rig.run.objectives if objective.statistic]
    course, began_s = Course(step_s, limits), rig.now()
    for _ in range(stages):
        gc.collect()  # A stage freezes the objects of the earlier ones, so Python never collects them by itself.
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


def _latency(usual: Usual, course: Course, rested: Callable[[], Course]) -> Finding:
    if course.stages > 1 and 2 * course.runaway_stages > course.stages:
        stages = f"{course.runaway_stages} of {course.stages} stages"
        return Finding(False, f"The median latency rose all the time in {stages}, each from an empty queue.", _BEHIND)
    trends = {name: trend for name in _LATENCIES if (trend := course.trend(name))}
    rising = [name for name, trend in trends.items() if drift.slows_down(trend, *_LATENCIES[name])]
    trend = trends[name := next(iter(rising), LATENCY)]
    told = f"The {name} went from {span(trend.first)} to {span(trend.last)}"
    if not rising:
        return Finding(True, f"{told}, which is within its noise.")
    if name != SLOWEST and lost_its_cpu(course, usual.load, trends[LATENCY].last / trends[LATENCY].first):
        return Finding(True, f"{told} as other programs took the CPU; its CPU time per request did not follow.")
    again, (share, least) = rested().series[name], _LATENCIES[name]
    if not again or drift.is_slower(trend, median(again[: len(again) // 2 + 1]), 0.75 * share, least):
        advice = f"Something in the server builds up. {_OTHER_VERSION} {SEE_LOG}"
        return Finding(False, f"{told}, and a rest did not bring it back.", advice)
    if drift.runs_away(trend):
        return Finding(False, f"{told}, rising all the time.", _BEHIND)
    return Finding(True, f"{told}, but the {span(median(again))} of a further run is within its noise.")


def _slo(course: Course, rested: Callable[[], Course]) -> Finding:
    """A load at the server's capacity is often just over its SLO, so only a miss by far counts."""
    if not (limit := course.missed() or course.missed(0.2) or course.missed(0.05)):
        return Finding(True, "")
    told = f"Its {METRICS[limit.metric].label} was over {FAR:g} times the SLO's limit"
    if rested().missed():
        return Finding(False, f"{told}, also after a rest.", f"Lower the load, or add replicas. {SEE_LOG}")
    return Finding(True, f"{told} for a time, but not in a further run.")


def _memory(rig: Rig, usual: Usual, course: Course, name: str, again_s: float) -> Finding:
    if not (trend := course.trend(name)):
        return Finding(True, "Its memory cannot be read from here, and was not judged." * (name == "memory"))
    told = f"Its {name} went from {show_bytes(trend.first)} to {show_bytes(trend.last)}"
    part_s = course.seconds * (1 - drift.WARM_UP_SHARE) / 3
    if not drift.still_grows(trend):
        least = _per_minute(drift.least_growth(trend) / part_s)
        return Finding(True, f"{told}, and at the end was levelling off or grew by under {least}.")
    per_s = (trend.last - trend.levels[1]) / part_s
    told += f", and at the end grew by {_per_minute(per_s)}"

    # Memory that grows in steps must be watched for several of them.
    steps_s = 4 * drift.longest_pause(course.series[name]) * course.seconds
    again_s = max(again_s, min(steps_s, course.seconds, rig.left_s - 2 * usual.latency_s))
    again = _repeat(rig, usual, _two_prompts(rig, usual), again_s)
    if not (repeated := again.trend(name)) or not again.ok:
        return Finding(False, f"{told}. Repeated prompts then failed: {again.first_error or 'none ended.'}", SEE_LOG)
    if drift.leaks(repeated, per_s * _pace(usual, course, again) * again_s * (1 - drift.WARM_UP_SHARE) * 2 / 3):
        advice = f"{_OTHER_VERSION} Until then, give it a memory limit and a restart policy."
        advice += " If it frees memory only now and then, a longer --duration shows that." * (course.seconds < 600)
        return Finding(False, f"{told}. It also grew while two prompts were repeated, so that is no cache.", advice)
    return Finding(True, f"{told}. It stopped while two prompts were repeated, as a cache that is still filling does.")


def _kv_cache(rig: Rig, usual: Usual, course: Course, before: float | None, again_s: float) -> Finding:
    """Blocks that no request gives back are a leak too, although the process takes no more memory."""
    if before is None or (after := _idle_cache(rig)) is None or after - before < _LEAST_CACHE_SHARE:
        return Finding(True, "")
    told = f"With no request open, its KV cache went from {before:.1%} to {after:.1%} full"
    rig.send(prompts := _two_prompts(rig, usual), rig.patience_s)  # A prefix cache may keep these once.
    start = _idle_cache(rig)
    again = _repeat(rig, usual, prompts, again_s)
    if start is None or (end := _idle_cache(rig)) is None:
        return Finding(True, f"{told}.")
    expected = (after - before) / course.seconds * _pace(usual, course, again) * again_s
    if end - start > expected / 4:
        evidence = f"{told}, and to {end:.1%} while two prompts were repeated, so blocks are not given back."
        return Finding(False, evidence, f"{_OTHER_VERSION} {SEE_LOG}")
    return Finding(True, f"{told}. It stopped while two prompts were repeated, as a prefix cache does.")


def _idle_cache(rig: Rig) -> float | None:
    """The share of the KV cache that is in use without any request. None if that is not stated, or others have some."""
    read = gauge_reader(rig.server)
    if read().cache is None or not rig.wait(_IDLE_S, lambda: read().held == 0, every_s=0.25):
        return None
    gauges = read()
    return gauges.cache if gauges.held == 0 else None


def _two_prompts(rig: Rig, usual: Usual) -> list[Prompt]:
    words = max(usual.input_tokens - 16, 1) * 3 // 4
    return [rig.prompt(words, max(usual.output_tokens, 1)) for _ in range(2)]


def _repeat(rig: Rig, usual: Usual, prompts: Sequence[Prompt], seconds: float) -> Course:
    """Send the same prompts at the usual load. They fill no cache."""
    rig.show("The same prompts again and again", seconds)
    load = StageLoad(usual.most_open, usual.per_s) if usual.load.rate or usual.load.users else StageLoad(usual.open)
    return _run(rig, usual, lambda: rig.start_listed(prompts, rig.run.load.request_timeout, load), seconds)


def _pace(usual: Usual, course: Course, again: Course) -> float:
    """How fast a leak should grow in a further run, against the first. It may come with time, requests or inputs."""
    return min(1, (again.ok / again.seconds) / (course.ok / course.seconds) / fmean(r.inputs for r in usual.records))


def _per_minute(bytes_per_s: float) -> str:
    return f"{number(bytes_per_s * 60 / 2**20)} MiB a minute"
