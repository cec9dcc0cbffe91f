"""Servers that break at random moments. No run that a user would call broken may end valid."""

import math
import random
import time

import pytest

from tests.measuring.load.bench import HEAD, TAIL, delta, text, usage
from tests.support.scripted import CLOSE, RESET, Scripted, event, response
from txi_backend import benchmark
from txi_backend.config.run import RunConfig
from txi_backend.core.warning_table import Effect, meaning
from txi_backend.errors import InputError
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import ClientFacts
from txi_backend.measuring.summary import summarize
from txi_backend.measuring.wording import verdict

TOKENS = 8
FAULTS = ("none", "dies", "hangs", "stalls", "overcounts", "undercounts", "lies about input", "closes connections")
SEEDS = range(3)


def run_against(fault, seed, timeout_s=1):
    rng = random.Random(f"{fault} {seed}")
    start, cut, began = rng.randrange(12, 55), rng.randrange(TOKENS), []
    load = rng.choice([{"duration": 0.2, "requests": 60, "stop_at": "both"}, {"requests": 60}])
    load |= rng.choice([{"concurrency": rng.choice([1, 3, 8])}, {"rate": 150}])
    load["warmup"] = 1  # Left to itself, it goes on while latencies vary, and could use up the fault.
    if fault in ("dies", "hangs", "stalls"):  # These must be caught whatever the share of requests that they cost.
        load |= {"max_error_rate": "90%", "request_timeout": timeout_s}

    def reply(call):
        broken = fault != "none" and call.number >= start
        if first := broken and not began:
            began.append(time.monotonic())
        yield HEAD
        for token in range(TOKENS):
            if broken and token == cut:
                if fault == "dies":
                    server.close()
                elif fault == "hangs" or (fault == "stalls" and first):  # One is lost, however late the client runs.
                    yield 60
                elif fault == "stalls":  # For longer than a request may take, and then it recovers.
                    yield began[0] + timeout_s + 0.3 - time.monotonic()
                elif fault == "closes connections" and call.number % 3 == 0:
                    yield rng.choice([CLOSE, RESET])
            yield from (0.001, text())
        counted = {"overcounts": 10 * TOKENS, "undercounts": 1}.get(fault, TOKENS) if broken else TOKENS
        more = {"prompt_tokens": 12_800} if broken and fault == "lies about input" else {}
        yield event(delta("length")) + usage(counted, **more) + TAIL

    with Scripted(lambda call: reply(call) if call.json.get("stream") else None, api="openai") as server:
        lengths = {"input_tokens": 4, "output_tokens": TOKENS}
        return benchmark(server.url, api="chat", slo="latency.p50<1s", **lengths, **load)


def effects(report):
    return {meaning(code).effect for code in codes(report)}


def codes(report):
    """Without the client's own lag, which depends on the machine and must not be what catches a fault."""
    return {notice.code for stage in report.stages for notice in stage.warnings} - {"client_lag"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", FAULTS[1:])
def test_a_broken_server_is_never_valid(fault, seed, monkeypatch):
    # A silence in which the client itself did not run is not held against the server, and a busy machine causes those.
    monkeypatch.setattr("txi_backend.measuring.load.runner._PAUSE_US", math.inf)
    report = run_against(fault, seed)
    if fault == "stalls" and report.valid:  # A stall counts against the usual latency, which a busy machine raises.
        report = run_against(fault, seed, timeout_s=10)
    assert (report.valid, report.slo_met, report.passed) == (False, False, False), report.stages[0].warnings
    assert Effect.INVALID in effects(report)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sound_server_is_not_blamed(seed):
    report = run_against("none", seed)
    assert report.complete and Effect.INVALID not in effects(report), report.stages[0].warnings


def records_with(trouble):
    """A thousand requests of 10 ms, one after another. `trouble` gives some of them another duration and an error."""
    now = 0.0
    for number in range(1000):
        seconds, error = trouble.get(number, (0.01, None))
        sent = None if error == "connect" else now
        yield Record(0, number, now, sent, None, None, now + seconds, 8, None, None, error)
        now += seconds


@pytest.mark.parametrize(
    ("trouble", "code", "valid"),
    [
        ({999: (4, "timeout")}, "server_stopped", False),
        ({998: (0.005, "disconnected"), 999: (0.001, "connect")}, "server_stopped", False),
        (dict.fromkeys((997, 998, 999), (0.001, "server_error")), "server_stopped", False),
        ({500: (4, "timeout")}, "server_outage", False),
        ({500: (4.02, "timeout")}, "server_outage", False),
        ({500: (30, None)}, "server_outage", False),
        ({500: (1, None)}, "server_stalled", True),
        ({999: (0.01, "server_error")}, "requests_failed", True),
    ],
    ids=["hangs", "dies", "fails for good", "hangs a while", "resumes at once", "long stall", "stall", "fails once"],
)
def test_trouble_under_one_percent_is_judged_by_when_it_came(trouble, code, valid):
    stage = summarize(StageLoad(1), records_with(trouble), ClientFacts(), RunConfig(server={"model": "m"}))
    messages = {notice.code: notice.message for notice in stage.warnings}
    assert code in messages and stage.valid == valid
    assert code != "server_stopped" or "10.0 s into the stage" in messages[code]


def test_one_lost_request_is_no_outage():
    lost = Record(0, 1000, 5, 5, None, None, 60, None, None, None, "timeout")
    stage = summarize(StageLoad(2), [*records_with({}), lost], ClientFacts(), RunConfig(server={"model": "m"}))
    assert stage.valid and "requests_failed" in {notice.code for notice in stage.warnings}


def test_a_pause_in_the_opening_shapes_no_figure():
    client = ClientFacts(method="steady", window_s=(31, 39))
    stage = summarize(StageLoad(1), records_with({0: (30, None)}), client, RunConfig(server={"model": "m"}))
    assert stage.valid and not stage.warnings


def test_a_run_is_given_up_when_every_request_fails():
    with Scripted(lambda call: [response(b"", 500)], api="tei") as server:
        report = benchmark(server.url, concurrency=[1, 2, 4], duration=600)
    assert (len(report.stages), report.complete, report.valid) == (1, False, False)
    assert "gave the run up at concurrency 1" in verdict(report).detail


@pytest.mark.parametrize(("api", "settings"), [("tei", {}), ("tgi", {"no_stream": True})])
def test_a_limit_that_nothing_would_measure_is_refused_before_the_load(api, settings):
    with Scripted(api=api) as server, pytest.raises(InputError, match="needs streamed tokens"):
        benchmark(server.url, slo="ttft.p99<1s", **settings)
    assert {call.path for call in server.calls} <= {"/tokenize"}


def test_a_seed_that_the_server_has_had_before_is_named():
    with Scripted() as server:
        runs = [benchmark(server.url, seed=seed, requests=2, concurrency=1, output_tokens=2) for seed in (1, 2, 1)]
    assert ["prefix_cache" in {notice.code for notice in run.warnings} for run in runs] == [False, False, True]
