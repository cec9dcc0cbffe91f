"""Each scenario's judgement, on made-up records and readings."""

import json
import random
from math import inf

import pytest
from msgspec.structs import replace

from txi_backend.config.slo import parse_objective
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.protocols.failures import body_error, status_error
from txi_backend.stressing import drift
from txi_backend.stressing.context import judge_too_long, problem_with, ruler_of
from txi_backend.stressing.course import Course
from txi_backend.stressing.findings import Decided, check_failures, is_cut, is_refusal
from txi_backend.stressing.limits import limit_of, limits_of
from txi_backend.stressing.rig import is_stuck
from txi_backend.stressing.signs import Contrast, Signs
from txi_backend.stressing.soak import lost_its_cpu
from txi_backend.stressing.spike import all_ended_until, queue_limit, recovered_at
from txi_backend.stressing.stopping import judge_drain, judge_failover
from txi_backend.stressing.usual import summarized


def record(due_s=0.0, latency_s=0.1, error=None, message=None, given=None, tokens=10, **more):
    first_s = None if error else due_s + latency_s / 2
    done_s, more = due_s + latency_s, {"asked_output_tokens": 10, "gaps_us": [1000] * 9} | more
    return Record(0, 0, due_s, due_s, first_s, first_s and done_s, done_s, given, tokens, None, error, message, **more)


def steady(latency_at, seconds=60, error_at=lambda time_s: None):
    return [record(k / 10, latency_at(k / 10), error_at(k / 10)) for k in range(10 * seconds)]


def test_the_servers_own_counts_size_a_prompt():
    ruler = ruler_of(record(given=30 + 2 * 4), record(given=30 + 10 * 4))  # A template, and four tokens to a word.
    assert ruler.tokens(ruler.words(4096)) == 4094
    assert not ruler_of(record(), record()).is_exact


def test_a_prompt_that_was_cut_is_not_served():
    assert problem_with(record(given=8178), 8180) is None
    assert "cut to 4,096" in problem_with(record(given=4096), 8180)
    assert "no reply" in problem_with(record(error="timeout"), 8180)


@pytest.mark.parametrize(
    ("reply", "says_it_cuts", "passed"),
    [
        (record(error="invalid_request"), False, True),
        (record(error="server_error"), False, False),
        (record(error="disconnected"), False, False),
        (record(error="overloaded"), False, None),
        (record(error="unavailable", message="no healthy upstream"), False, False),
        (record(given=512), False, False),
        (record(given=None), False, False),
        (record(given=600), True, False),
        (record(given=512), True, True),
    ],
)
def test_a_prompt_that_is_too_long_must_be_refused(reply, says_it_cuts, passed):
    assert judge_too_long(reply, 600, says_it_cuts=says_it_cuts).passed is passed


def test_only_a_clean_no_is_a_refusal():
    assert is_refusal(record(error="unavailable")) and is_refusal(record(error="overloaded"))
    assert not is_refusal(record(error="server_error", message="CUDA error")) and not is_refusal(
        record(error="connect")
    )
    check_failures([record(error="cancelled"), record(error="context_full"), record()], 0, "Then")
    with pytest.raises(Decided, match="Then, 1 of 2 requests failed: HTTP 500"):
        check_failures([record(error="server_error", message="HTTP 500"), record()], 0.01, "Then")


@pytest.mark.parametrize(
    ("message", "is_clean"),
    [
        ("The request queue is full.", True),
        ("Model is overloaded", True),
        ("Too many concurrent requests", True),
        ("The engine is busy, and takes no new request.", True),
        ("The engine is currently busy and cannot accept new requests.", True),
        ("The engine has reached its prefill token backlog limit.", True),
        ("OSError: Too many open files", False),
        ("CUDA-capable device(s) is/are busy or unavailable", False),
        ("ValueError: too many values to unpack", False),
        ("the output queue was closed", False),
    ],
)
def test_a_fault_that_sounds_like_overload_is_no_refusal(message, is_clean):
    body = {"error": {"message": message}}  # vLLM sends its refusal inside a stream that has begun with 200.
    for error in (body_error(body), status_error(500, json.dumps(body).encode())):
        assert is_refusal(record(error=error.cause)) is is_clean


@pytest.mark.parametrize(("latency_at", "count"), [(lambda time_s: 0.1 + time_s / 20, 3), (lambda time_s: 0.1, 0)])
def test_a_queue_that_grows_in_each_stage_of_a_long_soak_is_seen(latency_at, count):
    course = Course(1)
    for _ in range(3):
        course.add_records(steady(latency_at))
        course.end_stage()
    assert (course.stages, course.runaway_stages) == (3, count)


@pytest.mark.parametrize(
    ("reply", "is_forced", "cut"),
    [
        (record(tokens=1), True, True),
        (record(tokens=1), False, False),  # The model may have ended it.
        (replace(record(tokens=1), finish_reason="length"), False, True),
        (record(tokens=9), True, False),
        (record(tokens=1, estimated=True), True, False),
        (record(tokens=1, given=510), True, False),  # The context is full.
        (record(tokens=20, asked_output_tokens=4000), True, False),  # The server never gives more.
    ],
)
def test_a_reply_that_the_server_cut_short_is_a_failure(reply, is_forced, cut):
    assert is_cut(reply, 20, 512, is_forced=is_forced) is cut


@pytest.mark.parametrize(
    ("latency_at", "whole", "end"),
    [
        (lambda time_s: 0.6, False, False),
        (lambda time_s: 3 if time_s % 1 < 0.2 else 0.1, True, True),
        (lambda time_s: 0.9 if time_s > 58 else 0.1, False, True),
    ],
)
def test_a_soak_sees_where_the_slo_was_missed_by_far(latency_at, whole, end):
    course = Course(1, [limit_of(parse_objective("latency.p95<500ms")).far])
    course.add_records(steady(latency_at))
    assert (bool(course.missed()), bool(course.missed(0.2))) == (whole, end)


def test_a_long_reply_is_not_stuck():
    assert is_stuck(record(latency_s=20, error="cancelled"), 15, 0.02)
    assert not is_stuck(record(latency_s=20), 15, 0.02)  # Its tokens still came.
    assert not is_stuck(record(latency_s=20, error="cancelled", asked_output_tokens=4000), 15, 0.02)


def recovery(after, slo="latency.p95<500ms", before=None):
    limits, _ = limits_of([parse_objective(slo)] if slo else [], before or steady(lambda time_s: 0.1, 5))
    return recovered_at(after, limits, 0.01, 0, 60, 4)


@pytest.mark.parametrize("slo", ["latency.p95<500ms", "latency.max<500ms", "ttft.mean<250ms", "tpot.p50<30ms", None])
def test_the_time_of_recovery_is_when_the_limits_hold_again(slo):
    assert recovery(steady(lambda time_s: 3 if time_s < 12 else 0.1), slo) == 12
    assert recovery(steady(lambda time_s: 3), slo) is None


def test_a_moment_of_relief_or_a_share_of_errors_is_no_recovery():
    assert recovery(steady(lambda time_s: 0.1 if time_s % 5 < 2 else 3)) is None
    assert (
        recovery(steady(lambda time_s: 0.1, error_at=lambda time_s: "overloaded" if time_s % 2 < 0.3 else None)) is None
    )
    assert recovery([record(k / 10, gaps_us=[900_000] * 9) for k in range(600)], "itl.p90<100ms") is None


def test_a_load_at_capacity_may_miss_as_narrowly_as_before():
    near = steady(lambda time_s: 0.6 if round(10 * time_s) % 7 == 0 else 0.1)
    assert recovery(near, "latency.p99<500ms", before=near) is not None
    assert recovery(near, "latency.p99<500ms") is None
    assert not limits_of([parse_objective("latency.p99<50ms")], near)[1]
    far = steady(lambda time_s: 3 if round(10 * time_s) % 8 == 0 else 0.1)
    assert recovery(far, "latency.p99<500ms", before=far) is None


def test_a_request_that_is_still_open_holds_the_judgement_back():
    records = steady(lambda time_s: 0.1, 2)
    for place, each in enumerate(records):
        each.id = place
    assert all_ended_until(records) == 1.9 and all_ended_until(records[:5] + records[6:]) == 0.4


def test_a_queue_limit_lies_above_what_the_usual_load_has_open():
    usual = summarized(StageLoad(rate=10), steady(lambda time_s: 2, 20), 0, 20, 0.1, 0.01)
    assert (usual.open, round(usual.per_s)) == (20, 10)
    assert usual.most_open < queue_limit(usual, 1) < 3 * usual.open and queue_limit(usual, 4) < usual.open


def test_hang_ups_are_judged_by_metrics_only_if_those_showed_the_replies():
    seen = Contrast(Signs(0.1, 0, False), Signs(0.1, 16), 16)
    assert seen.in_metrics and seen.remains(Signs(0.1, 0, False)) is None
    assert seen.remains(Signs(0.1, 16, True)) == "it still generated for 16 requests"
    assert seen.remains(Signs(0.1, 1, False)) == "it still held 1 request"
    assert seen.remains(Signs(0.1, 0, True)) and seen.remains(Signs(inf, 0, False)) and seen.remains(Signs(0.1))
    for idle, busy in [
        (Signs(0.1, 5, True), Signs(0.1, 21)),
        (Signs(0.1, 0), Signs(0.1, 0)),
        (Signs(0.1), Signs(0.12)),
    ]:
        assert not (blind := Contrast(idle, busy, 16)).in_metrics and not blind.in_speed


def test_cache_that_stays_in_use_after_hang_ups_counts_only_if_the_idle_server_used_none():
    live = Contrast(Signs(0.1, 0, False, 0), Signs(0.1, 16, None, 0.02), 16)
    assert "KV cache" in live.remains(Signs(0.1, 0, False, 0.02)) and not live.remains(Signs(0.1, 0, False, 0))
    with_prefixes = Contrast(Signs(0.1, 0, False, 0.1), Signs(0.1, 16, None, 0.12), 16)
    assert not with_prefixes.remains(Signs(0.1, 0, False, 0.12))


def test_without_metrics_hang_ups_are_judged_by_speed():
    seen = Contrast(Signs(0.1), Signs(0.5), 64)
    assert seen.in_speed and seen.remains(Signs(0.14)) is None and "took 450 ms" in seen.remains(Signs(0.45))


def noisy(level_at, scatter, seed, count=60):
    rng = random.Random(seed)
    return [level_at(k / count) + rng.gauss(0, scatter) for k in range(count)]


@pytest.mark.parametrize(
    ("latency_at", "drifts"),
    [
        (lambda part: 1, False),
        (lambda part: 3 if part < 0.1 else 1, False),
        (lambda part: 3 if 0.5 < part < 0.7 else 1, False),
        (lambda part: 1 + 0.7 * part, True),
        (lambda part: 2 if part > 0.6 else 1, True),
    ],
)
def test_latency_drifts_only_if_it_ends_higher_than_its_noise(latency_at, drifts):
    found = [drift.slows_down(drift.trend_of(noisy(latency_at, 0.08, seed)), 0.2, 0.01) for seed in range(50)]
    assert found.count(drifts) >= 49


@pytest.mark.parametrize(
    ("megabytes_at", "grows"),
    [
        (lambda part: 500, False),
        (lambda part: 500 + 200 * min(part, 0.5), False),
        (lambda part: 700 - 200 * 0.05**part, False),
        (lambda part: 500 + 20 * part, True),
        (lambda part: 500 + 8 * (part // 0.1), True),
        (lambda part: 500 + 100 * max(part - 0.6, 0), True),
    ],
)
def test_memory_that_levels_off_is_not_suspected(megabytes_at, grows):
    series = [noisy(lambda part: 1e6 * megabytes_at(part), 3e5, seed, 120) for seed in range(20)]
    assert {drift.still_grows(drift.trend_of(values, 3)) for values in series} == {grows}


def test_growth_in_steps_is_told_from_steady_growth():
    assert drift.longest_pause([k // 15 for k in range(60)]) == 0.25 and drift.longest_pause(range(60)) <= 0.05


def test_a_leak_goes_on_when_prompts_repeat_and_a_cache_does_not():
    assert drift.leaks(drift.Trend([50e6, 54e6, 58e6], 1e4), 10e6)
    assert not drift.leaks(drift.Trend([50e6, 50.1e6, 50.2e6], 1e4), 10e6)
    assert not drift.leaks(drift.Trend([50e6, 58e6, 58e6], 1e4), 10e6)


@pytest.mark.parametrize(("first", "last", "excused"), [(90, 45, True), (90, 90, False), (4, 2, False)])
def test_a_server_that_lost_its_cpu_to_others_has_not_drifted(first, last, excused):
    course = Course(1)
    cpus = [first] * 30 + [last] * 30
    course.add_samples([Sample(0, 0, server={"cpu_percent": cpu}, host={"cpu_percent": 100}) for cpu in cpus])
    assert lost_its_cpu(course, StageLoad(4), slowdown=2) is excused


@pytest.mark.parametrize(
    ("other", "passed", "evidence"),
    [
        (record(latency_s=5), True, "all finished"),
        (record(latency_s=0.5, error="overloaded"), True, "Of 1 request"),
        (record(latency_s=1.1, error="truncated", message="the stream stopped"), False, "1 failed: the stream stopped"),
        (record(latency_s=1.1, tokens=9), False, "after 9 of 10 tokens"),
        (record(latency_s=1.1, estimated=True, gaps_us=[1]), False, "ended early"),
    ],
)
def test_every_request_that_is_open_at_a_stop_must_finish_whole(other, passed, evidence):
    found = judge_drain([record(latency_s=5), other], record(), 1, 1.5, 65)
    assert found.passed is passed and evidence in found.evidence


def test_a_guessed_length_is_compared_only_with_a_reply_of_its_own_kind():
    unstreamed = replace(record(latency_s=5, tokens=3, estimated=True, gaps_us=[]), first_token_s=None)
    assert judge_drain([unstreamed], record(estimated=True), 1, 1.5, 65).passed
    assert not judge_drain([unstreamed], replace(record(estimated=True), first_token_s=None), 1, 1.5, 65).passed


def test_a_stop_that_met_no_open_request_proves_nothing():
    assert judge_drain([record(latency_s=1.2)], record(), 1, 1.5, 65).passed is None


@pytest.mark.parametrize(
    ("error_at", "passed"),
    [
        (lambda time_s: "disconnected" if 0.9 < time_s < 2 else None, True),
        (lambda time_s: "overloaded" if time_s % 1 < 0.5 else None, True),
        (lambda time_s: "unavailable" if time_s % 1 < 0.5 else None, False),
        (lambda time_s: "timeout" if time_s == 9 else None, False),
        (lambda time_s: "overloaded", False),
        (lambda time_s: "overloaded" if time_s % 3 else None, False),
    ],
)
def test_after_a_replica_dies_new_requests_must_reach_the_others(error_at, passed):
    assert judge_failover(steady(lambda time_s: 0.1, 10, error_at), 1, 2).passed is passed
