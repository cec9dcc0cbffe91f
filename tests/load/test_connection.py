"""A whole HTTP response, cut into reads in any way, on the path that skips the parser and off it."""

from itertools import accumulate, pairwise
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.load.bench import HEAD, STOP, TAIL, text, usage
from txi_backend.measuring.load.connection import Connection
from txi_backend.measuring.load.supply import Prepared
from txi_backend.protocols.failures import ReplyError

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
TEXTS = [" aa", " bb", " c", " dd", "é.", "", " ee", '".', " f", " gg"] * 2
WRITES = [HEAD, *map(text, TEXTS), STOP, usage(18), TAIL]
WHOLE = b"".join(WRITES)
ENDS = list(accumulate(map(len, WRITES)))


def outcome(reads):
    owner = Mock()
    connection = Connection(owner)
    connection.connection_made(Mock(is_closing=lambda: False))
    connection.begin(Prepared(b"", "chat", True, 1, 4, 18, None, False, None), 0, 0, 0)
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


def test_a_corrupt_byte_anywhere_has_one_outcome_however_the_reads_fall():
    for at in range(ENDS[6], ENDS[10]):
        for junk in (b'"', b"\n", b"0", b"\\"):
            data = WHOLE[:at] + junk + WHOLE[at + 1 :]
            assert outcome(cut(data, ENDS)) == outcome(cut(data, [end - 3 for end in ENDS])), (at, junk)


def test_endless_tokens_that_all_look_alike_are_still_bounded():
    assert outcome([HEAD, *[text(" " + "a" * 1000)] * 10_000]) == "oversized"
