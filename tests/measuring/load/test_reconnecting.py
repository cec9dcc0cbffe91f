"""Servers that take one request per connection, and servers that drop requests. Only the second kind fails."""

import random
import threading
import time

import pytest

from tests.measuring.load.bench import HEAD, STOP, TAIL, measure, prepare, text
from tests.support import wait_for
from tests.support.scripted import CLOSE, RESET, Scripted, response

STREAM = HEAD + text() + STOP + TAIL
WHOLE = response({"choices": [{"text": "a", "finish_reason": "stop"}]})


@pytest.mark.parametrize("load", [{"concurrency": 1}, {"concurrency": 4}, {"rate": 400}], ids=str)
@pytest.mark.parametrize(
    "steps",
    [[STREAM, CLOSE], [STREAM, 0.01, CLOSE], [STREAM, 0.01, RESET], [WHOLE, 0.01, CLOSE]],
    ids=["at once", "later", "reset", "not streamed"],
)
def test_a_server_that_closes_after_each_reply_fails_no_request(bench, steps, load):
    run = bench(steps, requests=30, **load)
    assert (run.stage.errors, run.stage.requests.ok, len(run.server.calls)) == ({}, 30, 30)


@pytest.mark.parametrize("close", [b"", b"Connection: close\r\n"], ids=["unannounced", "announced"])
def test_the_next_connection_is_open_before_its_request_is_due(tmp_path, close):
    served_by, open_at_reply = [], []

    def script(call):
        """Each connection has a thread. The first replies teach the client that the server closes."""
        if call.number >= 2:
            wait_for(lambda: server.connections > call.number + 1, timeout=20)
            served_by.append(threading.current_thread())
            open_at_reply.append(threading.enumerate())
        return [STREAM.replace(b"OK\r\n", b"OK\r\n" + close), 0.002, CLOSE]

    with Scripted(script) as server:
        assert measure(*prepare(server.url, requests=10), tmp_path).stage.requests.ok == 10
    assert [thread in earlier for thread, earlier in zip(served_by[1:], open_at_reply, strict=False)] == [True] * 7


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("ending", [CLOSE, RESET], ids=["close", "reset"])
def test_every_request_that_a_server_drops_is_a_failure(bench, closes, ending):
    dropped = set(random.Random(1).sample(range(3, 40), 8))
    usual = [STREAM, 0.002, CLOSE] if closes else [STREAM]
    run = bench(lambda call: [ending] if call.number in dropped else usual, requests=40)
    assert run.stage.errors == {"disconnected": 8} and len(run.server.calls) == 40


def test_a_server_that_dies_after_its_first_reply_fails_the_rest(bench):
    run = bench(lambda call: [CLOSE] if call.number else [STREAM], requests=5)
    assert run.stage.errors == {"disconnected": 4}


def test_a_request_that_the_server_held_before_dropping_it_is_not_sent_again(bench):
    def script(call):
        if call.number == 1:
            time.sleep(0.6)
            return [CLOSE]
        return [STREAM]

    assert bench(script, requests=3).stage.errors == {"disconnected": 1}
