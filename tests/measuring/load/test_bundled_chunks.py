"""Streams whose chunks hold several tokens, on a set clock. Every token takes 10 ms."""

from unittest.mock import Mock, patch

import pytest

from tests.measuring.load.bench import TAIL, delta, text, usage
from tests.measuring.load.test_connection import begun
from tests.support.scripted import END, SSE_HEAD, event
from txi_backend.core.metrics import tpot_ms
from txi_backend.measuring.load.record_writer import RecordWriter
from txi_backend.measuring.load.request_queue import Prepared
from txi_backend.measuring.load.timing import FirstTokenPoller

LENGTH, STOP = event(delta("length")), event(delta("stop"))
COUNTED = LENGTH + usage(40) + TAIL
DETAILS = {"finish_reason": "length", "generated_tokens": 40}
NATIVE_END = event({"generated_text": " ok" * 40, "details": DETAILS}) + END


def chat(tokens, so_far):
    return text(" ok" * tokens)


def running(tokens, so_far):
    return event(delta(content="x") | {"usage": {"prompt_tokens": 4, "completion_tokens": so_far}})


def native(tokens, so_far):
    return event({"token": {"text": " ok" * tokens}})


FORMS = {
    "chat": ("chat", chat, COUNTED),
    "completions": ("completions", lambda n, _: event({"choices": [{"text": " ok" * n}]}), COUNTED),
    "reasoning": ("chat", lambda n, _: event(delta(reasoning_content=" ok" * n)), COUNTED),
    "Chinese": ("chat", lambda n, _: text("你好" * n), COUNTED),
    "a running count": ("chat", running, COUNTED),
    "no usage": ("chat", chat, LENGTH + TAIL),
    "no usage, and a stop": ("chat", chat, STOP + TAIL),
    "an event per token": ("chat", lambda n, _: text(" ok") * n, COUNTED),
    "TGI": ("native", native, NATIVE_END),
    "TGI with an event per token": ("native", lambda n, _: native(1, 0) * n, NATIVE_END),
}


@pytest.mark.parametrize("sizes", [(20, 20), (30, *[1] * 10), (1, 13, 13, 13), (4,) * 10, (1,) * 40], ids=str)
@pytest.mark.parametrize(("shape", "chunk_of", "end"), FORMS.values(), ids=FORMS)
def test_tpot_is_the_time_of_one_token(shape, chunk_of, end, sizes):
    owner = Mock(poller=FirstTokenPoller(1))
    connection, so_far, reads = begun(owner), 0, [(1, SSE_HEAD)]
    connection.item = Prepared(b"", shape, True, 1, 4, 40, None, False, None)
    for size in sizes:
        so_far += size
        reads.append((10 * so_far, chunk_of(size, so_far)))
    for ms, data in [*reads, (400, end)]:
        with patch("txi_backend.measuring.load.connection.monotonic_ns", return_value=ms * 1_000_000):
            connection.data_received(data)
    record = RecordWriter(Mock(stage=0, records_path=None, outputs_path=None)).enter(*owner.finished.call_args.args)
    assert (record.error, record.output_tokens, tpot_ms(record)) == (None, 40, pytest.approx(10))
