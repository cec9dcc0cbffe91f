"""Tokens without text, on a set clock: each event is given with the millisecond at which it arrives."""

from unittest.mock import Mock, patch

import pytest

from tests.measuring.load.bench import TAIL, delta, text, usage
from tests.measuring.load.test_connection import begun
from tests.support.scripted import SSE_HEAD, chunk, event
from txi_backend.core.metrics import tpot_ms
from txi_backend.measuring.load.record_writer import RecordWriter
from txi_backend.measuring.load.timing import FirstTokenPoller
from txi_backend.measuring.store.records import Record

ROLE = event(delta(role="assistant", content=""))
WORD, EMPTY = text(), text("")
THOUGHT = event(delta(reasoning_content="hm"))
CALL = event(delta(tool_calls=[{"index": 0, "function": {"arguments": "x"}}]))
LENGTH, STOP = event(delta("length", content="")), event(delta("stop"))


def steady(*events, start=100):
    return [(start + 10 * k, each) for k, each in enumerate(events)]


def tgi(content, finish=None):
    return event(delta(finish, role="assistant", content=content))


def reasoned(tokens, reasoning, **more):
    return usage(tokens, completion_tokens_details={"reasoning_tokens": reasoning}, **more)


# The events, the usage, and then TTFT, TPOT and the number of timed chunks.
CASES = {
    "special tokens at the end": (steady(*[WORD] * 8, *[EMPTY] * 31, LENGTH), usage(40), (100, 10, 40)),
    "a finish event of its own": ([*steady(WORD, EMPTY, EMPTY), (120, LENGTH)], usage(3), (100, 10, 3)),
    "an empty first token": ([(1, ROLE), *steady(EMPTY, WORD, EMPTY, LENGTH)], usage(4), (100, 10, 4)),
    "an empty first token on TGI": (steady(tgi(""), tgi("a"), tgi("b", "length")), usage(3), (100, 10, 3)),
    "special tokens only": ([(1, ROLE), *steady(EMPTY, EMPTY, LENGTH)], usage(3), (100, 10, 3)),
    "one special token": ([(1, ROLE), *steady(LENGTH)], usage(1), (100, None, 1)),
    "special tokens that get no event": ([*steady(*[WORD] * 8), (490, LENGTH)], usage(40), (100, 10, 9)),
    "no event but the last": ([(1, ROLE), (490, LENGTH)], usage(40), (None, None, 0)),
    "the end-of-text token": (steady(*[WORD] * 7, STOP), usage(8), (100, 10, 8)),
    "the end-of-text token at once": ([*steady(*[WORD] * 7), (160, STOP)], usage(8), (100, 10, 7)),
    "a late finish that is no token": ([*steady(WORD, WORD), (900, STOP)], usage(2), (100, 10, 2)),
    "keep-alives": ([(1, ROLE), (2, EMPTY), *steady(WORD, WORD), (115, EMPTY), (120, LENGTH)], usage(2), (100, 10, 2)),
    "a keep-alive and the end-of-text token": ([(2, EMPTY), *steady(WORD, WORD, STOP)], usage(3), (100, 10, 3)),
    "comments and empty deltas": (
        [(1, chunk(b":\n\n")), (2, event(delta())), *steady(WORD, WORD, LENGTH)],
        usage(3),
        (100, 10, 3),
    ),
    "a keep-alive and several tokens per chunk": (
        [(2, EMPTY), (100, WORD), (140, WORD), (180, WORD), (180, LENGTH)],
        usage(9),
        (100, 10, 3),
    ),
    "early empty events that the count cannot place": (
        [*steady(*[EMPTY] * 5, WORD, WORD), (160, LENGTH)],
        usage(20),
        (150, None, 2),
    ),
    "everything in one chunk": ([(100, WORD), (101, LENGTH)], usage(50), (100, None, 1)),
    "withheld reasoning": ([*steady(*[WORD] * 10, start=600), (690, LENGTH)], reasoned(60, 50), (600, 10, 10)),
    "streamed reasoning": ([(100, THOUGHT), (140, WORD), (140, LENGTH)], reasoned(5, 2), (100, 10, 2)),
    "reasoning counted apart": (
        [(100, WORD), (140, WORD), (140, LENGTH)],
        reasoned(5, 2, total_tokens=11),
        (100, 10, 2),
    ),
    "a tool call on TGI": (steady(*[CALL] * 9), usage(21), (100, 10, 9)),
    "a tool call that was held back": (steady(CALL, CALL, event(delta("tool_calls"))), usage(21), (100, None, 2)),
    "a tool call token by token": (steady(CALL, CALL, event(delta("tool_calls"))), usage(3), (100, 10, 3)),
}


@pytest.mark.parametrize(("events", "counts", "expected"), CASES.values(), ids=CASES)
def test_the_span_and_the_count_cover_the_same_tokens(events, counts, expected):
    owner = Mock(poller=FirstTokenPoller(1))
    connection = begun(owner)
    for ms, data in [(1, SSE_HEAD), *events, (events[-1][0], counts + TAIL)]:
        with patch("txi_backend.measuring.load.connection.monotonic_ns", return_value=ms * 1_000_000):
            connection.data_received(data)
    record = RecordWriter(Mock(stage=0, records_path=None, outputs_path=None)).enter(*owner.finished.call_args.args)
    first = record.first_token_s
    assert record.error is None
    assert (first and first * 1000, tpot_ms(record), len(record.gaps_us) + bool(first)) == pytest.approx(expected)
    if first:
        assert first + sum(record.gaps_us) / 1e6 == pytest.approx(record.last_token_s)


def test_a_stored_record_keeps_its_tpot():
    assert tpot_ms(Record(0, 0, 0, 0, 1.0, 2.0, 2.0, 4, 11, "length", None)) == 100
