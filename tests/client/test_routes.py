"""The load uses the route that detection found working."""

import pytest

from tests.support.scripted import CLOSE, Scripted, response
from txi_backend.client import detect as detection
from txi_backend.client.detect import detect

REFUSALS = {
    **{str(status): [response({"detail": "no"}, status)] for status in (302, 400, 401, 403, 410, 422, 500, 501, 503)},
    "an error in a 200": [response({"error": {"message": "use chat"}, "choices": []})],
    "a web page": [response(b"<html></html>")],
    "a dropped connection": [CLOSE],
    "overloaded for good": [response({"error": "Model is overloaded"}, 429)],
}


@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
def test_chat_is_used_however_completions_are_refused(refusal):
    with Scripted(lambda call: refusal if call.path == "/v1/completions" else None, api="openai", ttft_ms=0) as server:
        target = detect(server.url)
    assert (target.job, target.chat_only) == ("generate", True)


@pytest.mark.parametrize(("hangs", "chat_only"), [({0}, False), ({0, 2}, True)], ids=["once", "always"])
def test_a_route_that_never_answers_is_told_from_a_slow_start(monkeypatch, hangs, chat_only):
    monkeypatch.setattr(detection, "_REFUSAL_S", 0.5)
    with Scripted(lambda call: [60] if call.number in hangs else None, api="openai", ttft_ms=0) as server:
        assert detect(server.url).chat_only == chat_only
