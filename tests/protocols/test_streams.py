import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import sse
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import decode_reply
from txi_backend.protocols.streams import open_stream
from txi_backend.protocols.vectors import Outline

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def delta(finish=None, **fields):
    return sse({"id": " the", "choices": [{"delta": fields, "finish_reason": finish}], "model": " the"})


def token(text, **end):
    return sse({"token": {"id": 1, "text": text, "special": False}, "generated_text": None, "details": None, **end})


ODD = ["é", '"', "\n\ndata: [DONE]\n\n", " the"]
USAGE = sse({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 70}})
DETAILS = {"finish_reason": "length", "generated_tokens": 70, "input_length": 3}


def chat(texts):
    tokens = b"".join(delta(content=text) for text in texts)
    return delta(role="assistant", content="") + tokens + delta("length") + USAGE + sse(b"[DONE]")


STREAMS = [
    ("chat", chat([f" w{k}" for k in range(64)]), 64),
    ("chat", chat([" a"] * 30 + ODD + ["", " b"] * 30), 64),
    ("chat", chat([" 时间", "\n", "\\", '"', "🙂", "é", " a", "\x01"] * 8), 64),
    ("native", b"".join(map(token, [*ODD, "", " a"])) + token("!", generated_text="all", details=DETAILS), 7),
]


def outcome(shape, data, cuts=(), keep_text=False):
    stream, bounds = open_stream(shape, keep_text=keep_text), [0, *sorted(cuts), len(data)]
    try:
        for k in range(len(bounds) - 1):
            stream.feed(data[bounds[k] : bounds[k + 1]])
        reply = stream.close()
    except ReplyError as error:
        return error.cause
    return stream.chunks, reply.input_tokens, reply.output_tokens, reply.finish_reason


def event_ends(data):
    return [k + 2 for k in range(len(data)) if data[k : k + 2] == b"\n\n"]


@seeded
@given(st.sampled_from(STREAMS), st.data())
def test_a_stream_survives_any_split(case, data):
    shape, stream, chunks = case
    cuts = data.draw(st.lists(st.integers(0, len(stream)) | st.sampled_from(event_ends(stream))))
    assert outcome(shape, stream, cuts) == (chunks, 3, 70, "length")


@seeded
@given(
    st.sampled_from(STREAMS), st.randoms(use_true_random=False), st.binary(max_size=3) | st.sampled_from([b'"', b"\\"])
)
def test_a_corrupt_stream_has_one_outcome_on_the_fast_paths_and_off_them(case, rng, junk):
    shape, stream, _ = case
    at = rng.randrange(len(stream))
    stream = stream[:at] + junk + stream[at + rng.randrange(3) :]
    expected = outcome(shape, stream, range(0, len(stream), 7), keep_text=True)
    assert outcome(shape, stream) == outcome(shape, stream, event_ends(stream)) == expected


def test_a_stream_cut_at_any_byte_before_its_end_fails():
    shape, stream, _ = STREAMS[-1]
    assert {outcome(shape, stream[:k]) for k in range(len(stream) - 2)} == {"cut_stream", "malformed"}


def test_one_event_may_span_several_data_lines():
    stream = b'event: x\nid: 1\ndata: {"choices":\ndata: [{"text": "a", "finish_reason": "stop"}]}\n\n'
    assert outcome("completions", stream) == (1, None, None, "stop")


def test_nothing_after_done_counts():
    assert outcome("chat", chat([" a"]) + delta(content=" b") * 80)[0] == 1


def test_kept_text_is_the_whole_reply():
    stream = open_stream("chat", keep_text=True)
    stream.feed(chat(ODD * 20))
    assert stream.close().text == "".join(ODD * 20)


def kept(data, reads, written=()):
    stream = open_stream("chat", keep_text=True)
    try:
        for start, end in pairwise([0, *reads, len(data)]):
            edges = [start, *(at for at in written if start < at < end), end]
            stream.feed(data[start:end], [data[a:b] for a, b in pairwise(edges)])
        reply = stream.close()
    except ReplyError as error:
        return error.cause
    return stream.chunks, reply.text, reply.answer


@settings(seeded, max_examples=100)
@given(st.lists(st.text('a é"\\\n🙂', min_size=1, max_size=3), min_size=30, max_size=40), st.booleans())
def test_text_and_reasoning_are_kept_apart_on_every_path(texts, escaped):
    events = [{"reasoning": text} for text in texts[:9]] + [{"content": text} for text in texts[9:]]
    data = b"".join(
        sse(json.dumps({"choices": [{"delta": e}], "id": "x" * 50}, ensure_ascii=escaped).encode()) for e in events
    )
    data += delta("stop")
    ends, expected = event_ends(data), (len(texts), "".join(texts), "".join(texts[9:]))
    assert kept(data, ends) == kept(data, []) == kept(data, [], ends) == kept(data, ends[:3], ends) == expected


@pytest.mark.parametrize(
    "texts", [(b"a\\", b"n"), (b"\xc3", b"\xa9"), (b"\\ud83d", b"\\ude42"), (b"a\n", b"b"), (b'a" "', b"b")]
)
def test_tokens_that_are_only_valid_together_are_malformed(texts):
    data = chat([" a"] * 9 + ["@1", "@2"] + [" a"] * 30).replace(b"@1", texts[0]).replace(b"@2", texts[1])
    ends = event_ends(data)
    assert kept(data, ends) == kept(data, []) == kept(data, [], ends) == "malformed"


def test_a_reply_has_its_calls_whole_and_its_reasoning_apart():
    pieces = [(0, "f", '{"a"'), (1, "g", '{"cut'), (0, None, ": 1}")]
    calls = [delta(tool_calls=[{"index": k, "function": {"name": n, "arguments": a}}]) for k, n, a in pieces]
    stream = open_stream("chat", keep_text=True)
    stream.feed(delta(reasoning_content="hm") + delta(content="So ") + b"".join(calls) + delta("length"))
    reply = stream.close()
    assert (reply.reasoning, reply.answer) == ("hm", "So ")
    assert [tuple(call["function"].values()) for call in reply.tool_calls] == [("f", '{"a": 1}'), ("g", '{"cut')]


VECTORS = [
    b"[[0.5,-1e-3,2],[-0.25,1.0,3]]",
    b'{"data":[{"index":0,"embedding":[0.5,1]},{"index":1,"embedding": [\n 0.5,\n 1\n]}],"usage":{"prompt_tokens":4}}',
]


def checked(body, cut, inputs=2):
    outline = Outline()
    outline.feed(body[:cut])
    outline.feed(body[cut:])
    return decode_reply("embed", b"".join(outline.parts), inputs)


@pytest.mark.parametrize("body", VECTORS)
def test_embeddings_are_checked_without_their_floats_at_any_split(body):
    for cut in range(len(body)):
        assert len(checked(body, cut).results) == 2
        for bad in (
            body.replace(b",1", b",null").replace(b" 1\n", b" null"),
            body[:-1],
            body.replace(b"0.5,", b"0.5,NaN,"),
        ):
            with pytest.raises(ReplyError):
                checked(bad, cut)
    with pytest.raises(ReplyError, match="2 results came back for 3 inputs"):
        checked(body, 0, inputs=3)


@seeded
@given(st.sampled_from(["native", "chat", "embed", "rerank", "classify"]), st.binary(max_size=30))
def test_junk_is_a_reply_error_and_nothing_else(shape, junk):
    for body in (junk, b"[" * 5000 + junk, b'{"error":"%b"}' % junk):
        with pytest.raises(ReplyError):
            decode_reply(shape, body)
