"""A rate limit in its many forms, wherever txi meets one. No wait takes real time."""

import json
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from tests.support.scripted import END, SSE_HEAD, Scripted, event, response
from txi_backend.client import retries
from txi_backend.client.calls import Client
from txi_backend.client.checks import run_checks
from txi_backend.client.detect import detect
from txi_backend.config.run import RunConfig
from txi_backend.core.types import Reporter
from txi_backend.core.warning_table import Effect
from txi_backend.errors import LaunchError, RequestError
from txi_backend.measuring.load import quota
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import ClientFacts
from txi_backend.measuring.summary import summarize
from txi_backend.protocols.failures import status_error

LIMITED = [response({"error": {"message": "slow down"}}, 429, {"Retry-After": 30})]


@pytest.fixture
def waits(monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(quota, "time", clock)
    return slept


@pytest.mark.parametrize(
    ("status", "headers", "body", "cause", "limit_s"),
    [
        (429, {"retry-after": "7"}, "", "overloaded", 7),
        (429, {"retry-after": "7", "retry-after-ms": "6500"}, "", "overloaded", 6.5),
        (429, {"x-ratelimit-reset-requests": "1m30s"}, "", "overloaded", 90),
        (429, {"retry-after": "soon"}, "", "overloaded", 0),
        (429, {}, {"error": {"message": "Please try again in 250ms."}}, "overloaded", 0.25),
        (429, {}, {"error": "Model is overloaded", "error_type": "overloaded"}, "overloaded", None),
        (503, {"retry-after": "7"}, "", "overloaded", 7),
        (503, {}, "", "unavailable", None),
        (403, {}, {"message": "Out of call volume quota."}, "overloaded", 0),
        (403, {}, {"message": "Forbidden"}, "unauthorized", None),
        (400, {}, {"error": {"message": "No more", "type": "budget_exceeded"}}, "overloaded", 0),
        (400, {}, {"error": {"message": "Bad prompt: 'what is a quota?'"}}, "invalid_request", None),
    ],
)
def test_a_rate_limit_is_known_with_its_length(status, headers, body, cause, limit_s):
    error = status_error(status, json.dumps(body).encode(), headers)
    assert (error.cause, error.limit_s, "rate limit" in str(error)) == (cause, limit_s, limit_s is not None)


def test_a_limit_may_end_at_a_date():
    end = time.time() + 1000
    for headers in {"retry-after": formatdate(end, usegmt=True)}, {"x-ratelimit-reset": str(int(end))}:
        assert status_error(429, b"", headers).limit_s == pytest.approx(1000, abs=30)


def test_detection_waits_and_then_finds_the_right_route(waits):
    asked, said = [], []

    def script(call):
        asked.append(call.path)
        if asked.count(call.path) == 1:
            return LIMITED
        return [response(b"", 404)] if call.path == "/v1/completions" else None

    with Scripted(script, script, api="openai") as server:
        assert detect(server.url, say=said.append).chat_only
    assert waits == [30] * 4 and said[0] == "Waiting 30 s for the server's rate limit"


def test_a_limit_that_lasts_too_long_is_named_at_once(waits):
    refusal = [response(b"", 429, {"Retry-After": 3600})]
    with Scripted(None, lambda call: refusal) as server, pytest.raises(LaunchError, match="ends in 3,600 s"):
        detect(server.url)
    assert waits == []


def test_checks_and_streams_wait(waits):
    with Scripted(lambda call: None if call.number % 2 else LIMITED) as server:
        assert all(result.passed for result in run_checks(Client(detect(server.url))))
    assert waits == [30] * 4


def test_a_limit_inside_a_stream_is_waited_out_and_a_lasting_one_raises(waits):
    inside = [SSE_HEAD + event({"error": {"message": "Retry after 2 seconds", "type": "rate_limit_error"}}) + END]
    with Scripted(lambda call: {0: None, 1: inside, 2: None}.get(call.number, LIMITED)) as server:
        client = Client(detect(server.url))
        assert "".join(client.stream("Hi", max_new_tokens=2)) == " the time"
        with pytest.raises(RequestError, match="rate limit"):
            client.generate("Hi")
    assert waits == [2, 30, 30, 30]


@pytest.mark.parametrize(
    ("limit_s", "served", "ends_at", "least_s", "most_s"),
    [
        (30, True, 30, 30, 30),
        (0, True, 40, 40, 45),
        (0, True, 999, 65, 70),
        (0, False, 999, 3, 4),
        (999, True, 999, 0, 0),
    ],
)
def test_the_load_waits_between_stages_while_there_is_hope(waits, limit_s, served, ends_at, least_s, most_s):
    limit = quota.Quota(Reporter(), lambda: False)
    limit.note(limit_s, served)
    limit.wait(lambda: limit.note(None if sum(waits) >= ends_at else limit_s, False))
    assert least_s <= round(sum(waits), 3) <= most_s


def test_a_stage_that_uses_up_a_quota_has_not_stopped_the_server():
    served = [Record(0, k, k / 100, k / 100, None, None, k / 100 + 0.01, 4, 1, "length", None) for k in range(40)]
    refused = [Record(0, k, k / 10, k / 10, None, None, k / 10, None, None, None, "overloaded") for k in range(40, 99)]
    stage = summarize(StageLoad(1), served + refused, ClientFacts(), RunConfig(server={"url": "http://h"}))
    assert {notice.code for notice in stage.warnings if notice.effect is Effect.INVALID} == {"too_many_errors"}
