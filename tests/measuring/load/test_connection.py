"""A whole HTTP response, cut into reads in any way, on the path that skips the parser and off it."""

import socket
import sys
import time
from contextlib import ExitStack, closing
from itertools import accumulate, pairwise
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measuring.load.bench import HEAD, STOP, TAIL, text, usage
from txi_backend.measuring.load.connection import Connection
from txi_backend.measuring.load.request_queue import Prepared
from txi_backend.measuring.load.timing import FirstTokenPoller, now_us
from txi_backend.protocols.failures import ReplyError

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
TEXTS = [" aa", " bb", " c", " dd", "é.", "", " ee", '".', " f", " gg"] * 2
WRITES = [HEAD, *map(text, TEXTS), STOP, usage(18), TAIL]
WHOLE = b"".join(WRITES)
ENDS = list(accumulate(map(len, WRITES)))


def begun(owner, sock=None):
    connection = Connection(owner, {})
    connection.connection_made(Mock(is_closing=lambda: False, get_extra_info={"socket": sock or Mock(fileno=int)}.get))
    connection.begin(Prepared(b"", "chat", True, 1, 4, 18, None, False, None), 0, 0, 0)
    return connection


@patch("txi_backend.measuring.load.connection.monotonic_ns", lambda: 1000)
def outcome(reads):
    owner = Mock(poller=FirstTokenPoller(1))
    connection = begun(owner)
    for data in reads:
        if connection.closed:
            break
        connection.data_received(data)
    connection.connection_lost(None)
    owner.finished.assert_called_once()
    result = owner.finished.call_args.args[2]
    return result.cause if isinstance(result, ReplyError) else (len(connection.gaps) + 1, result.output_tokens)


def cut(data, cuts):
    return [data[a:b] for a, b in pairwise(sorted({0, *cuts, len(data)}))]


@seeded
@given(st.lists(st.integers(0, len(WHOLE)), max_size=6), st.sets(st.sampled_from(ENDS), max_size=6))
def test_a_response_survives_any_split(more, fewer):
    assert outcome(cut(WHOLE, {*ENDS, *more} - fewer)) == (18, 18)


@pytest.mark.slow
def test_a_corrupt_byte_anywhere_has_one_outcome_however_the_reads_fall():
    for at in range(ENDS[6], ENDS[10]):
        for junk in (b'"', b"\n", b"0", b"\\"):
            data = WHOLE[:at] + junk + WHOLE[at + 1 :]
            assert outcome(cut(data, ENDS)) == outcome(cut(data, [end - 3 for end in ENDS])), (at, junk)


def test_endless_tokens_that_all_look_alike_are_still_bounded():
    assert outcome([HEAD, *[text(" " + "a" * 1000)] * 10_000]) == "oversized"


@pytest.mark.skipif(sys.platform != "linux", reason="it takes epoll")
def test_a_first_token_is_read_ahead_of_its_turn_and_later_ones_are_not():
    (near, far), (other, other_far) = socket.socketpair(), socket.socketpair()
    with near, far, other, other_far, closing(FirstTokenPoller(1024)) as poller:
        owner = Mock(poller=poller)
        waiting, streaming = begun(owner, near), begun(owner, other)
        far.sendall(HEAD + text())
        streaming.data_received(HEAD + text())
        assert waiting.first >= streaming.first > 0
        far.sendall(text())
        poller.at = 0
        streaming.data_received(text())
        assert (waiting.gaps, near.recv(1000)) == ([], text())


@pytest.mark.skipif(sys.platform != "linux", reason="it takes epoll")
def test_first_tokens_cannot_starve_the_event_loop():
    read_at = []

    def slow(data):
        time.sleep(0.001)
        read_at.append(now_us())

    with ExitStack() as stack, closing(FirstTokenPoller(1024)) as poller:
        for _ in range(50):
            near, far = map(stack.enter_context, socket.socketpair())
            far.sendall(b"x")
            poller.watch(near.fileno(), slow)
        poller.look()
    assert len(read_at) == 32 and poller.at >= read_at[-1] + 2 * 32_000
