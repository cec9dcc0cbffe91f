"""What each kind of reply, good or hostile, becomes in the records. Every one comes over a real socket."""

import gzip
import json
from itertools import chain, repeat

import pytest

from tests.measuring.load.bench import HEAD, STOP, TAIL, Words, delta, text, undisturbed, usage
from tests.support.scripted import CLOSE, DONE, END, RESET, SSE_HEAD, Scripted, chunk, event, response, sse


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["native", "completions", "chat"])
def test_every_generation_route_gives_the_servers_counts(bench, api, stream):
    run = bench(words=Words(api), workload={"no_stream": not stream}, requests=3)
    assert (run.stage.requests.ok, run.stage.tokens.input, run.stage.tokens.output) == (3, 12, 12)
    assert (run.stage.ttft_ms is not None, run.first.estimated, run.server.connections) == (stream, False, 1)


@pytest.mark.parametrize("api", ["tei", "openai"])
@pytest.mark.parametrize(("job", "inputs"), [("embed", 3), ("rerank", 2), ("classify", 3)])
def test_every_encoder_job_counts_its_inputs(bench, api, job, inputs):
    run = bench(server={"api": api, "job": job}, job=job, words=Words("native", batch=3, output=None))
    assert (run.first.error, run.first.inputs, run.first.estimated) == (None, inputs, False)
    assert run.stage.valid and run.stage.tokens.output is run.stage.ttft_ms is None


def test_m1_role_finish_and_usage_chunks_are_not_timed(bench):
    run = bench([HEAD, 0.2, text(), 0.02, text(), 0.02, STOP, usage(2), TAIL])
    assert run.stage.ttft_ms.p50 >= 200 and len(run.first.gaps_us) == 1


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_m2_reasoning_is_a_token(bench, field):
    run = bench([HEAD, 0.05, event(delta(**{field: "hm"})), STOP, usage(1), TAIL])
    assert run.stage.valid and run.stage.ttft_ms.p50 >= 50


def test_m3_chunks_are_not_tokens(bench):
    run = bench([HEAD, text(), 0.1, text("abcd"), 0.1, text("abcd"), STOP, usage(9), TAIL])
    assert run.first.output_tokens == 9 and "uneven_stream" in run.notes
    assert run.stage.tpot_ms.mean == pytest.approx(run.stage.itl_ms.mean * 2 / 8, abs=0.001)


@pytest.mark.parametrize("counted", [True, False])
def test_m4_output_is_not_tokenized_again(bench, counted):
    run = bench([HEAD + text(" ") * 100 + STOP + (usage(100) if counted else b"") + TAIL])
    assert (run.first.output_tokens, "doubtful_counts" in run.notes) == (100, not counted)


def test_m5_rates_use_the_tokens_that_came(bench):
    run = bench(server={"eos_after": 3}, words=Words("native", output=128))
    assert run.stage.throughput.output_tokens_per_s == pytest.approx(3 / run.stage.duration_s)
    assert run.notes["short_replies"].startswith("100%")


def test_m6_undefined_is_none(bench):
    run = bench(
        lambda call: [HEAD + (b"" if call.number else text()) + STOP + usage(1 - call.number) + TAIL], requests=2
    )
    assert run.stage.tpot_ms is run.stage.itl_ms is run.records[1].first_token_s is None
    assert run.stage.ttft_ms.mean == run.stage.ttft_ms.max > 0


@pytest.mark.parametrize(
    ("script", "errors"),
    [
        ([response(b"boom", 500)], {"server_error": 4}),
        ([HEAD + STOP + TAIL], {"no_tokens": 4}),
        (lambda call: [response(b"", 429)] if call.number % 2 else None, {"overloaded": 2}),
    ],
)
def test_m12_failures_are_counted_by_cause_and_kept_out_of_latency(bench, script, errors):
    stage = bench(script, server={"ttft_ms": 50}, requests=4).stage
    assert stage.errors == errors and not stage.valid
    assert stage.latency_ms is None if stage.requests.ok == 0 else stage.latency_ms.mean >= 50


def test_m13_truncation_shows(bench):
    run = bench(server={"api": "tei", "max_input_tokens": 512}, job="embed", words=Words("native", length=600))
    assert (run.stage.tokens.input, run.stage.tokens.asked_input) == (512, 600) and "truncated_input" in run.notes


@pytest.mark.parametrize("error", ["boom", {"message": "boom"}])
def test_s1_an_error_inside_a_200_fails(bench, error):
    run = bench([HEAD, text(), text(), event({"error": error}), TAIL])
    assert (run.first.error, run.first.message) == ("server_error", "boom")


@pytest.mark.parametrize("api", ["native", "chat"])
def test_s2_disguised_overload_is_named_and_not_retried(bench, api):
    run = bench(server={"max_concurrent_requests": 0}, words=Words(api), requests=3)
    assert run.stage.errors == {"overloaded": 3} and len(run.server.calls) == 3


@pytest.mark.parametrize("ending", [CLOSE, RESET, END])
def test_s3_a_cut_stream_fails(bench, ending):
    assert bench([HEAD, text(), 0.05, ending], requests=2).stage.errors == {"cut_stream": 2}


def test_s4_framing_does_not_change_the_tokens(bench):
    accent = b"data:" + json.dumps(delta(content="é"), ensure_ascii=False).encode() + b"\r\n\r\n"
    bytewise = chain.from_iterable((chunk(bytes([byte])), 0.001) for byte in accent)
    steps = [HEAD, chunk(b": hi\r\n\r\n"), *bytewise, chunk(sse(delta(content="x")) * 2), text("y" * 2**20), STOP, TAIL]
    run = bench(steps)
    assert (run.first.error, run.first.output_tokens) == (None, 4)


def test_s5_s6_usage_on_the_last_token_and_an_empty_finish_reason(bench):
    def piece(content, finish, **more):
        return event({"choices": [{"text": content, "finish_reason": finish}], **more})

    words, start = Words("completions"), [SSE_HEAD, piece("a", ""), piece("b", "")]
    last = bench([*start, piece("c", "length", usage={"completion_tokens": 7}), TAIL], words=words).first
    assert (last.output_tokens, len(last.gaps_us), last.finish_reason) == (7, 2, "length")
    assert bench([*start, END], words=words).first.error == "cut_stream"
    assert bench([*start, piece("", "stop"), END], words=words).first.output_tokens == 2


def test_s7_comments_do_not_hold_off_the_timeout(bench):
    run = bench(lambda call: chain([HEAD, text()], *[(chunk(b":\n\n"), 0.02)] * 9999), request_timeout=0.2)
    assert run.stage.errors == {"timeout": 1}


def test_s7_done_ends_a_response_that_stays_open(bench):
    run = bench([HEAD, text(), STOP, DONE, 600], requests=5)
    assert run.stage.requests.ok == 5 and run.stage.duration_s < 60


def test_a_response_that_closes_just_after_done_keeps_its_connection(bench, monkeypatch):
    monkeypatch.setattr("txi_backend.measuring.load.runner._CLOSING_US", 60_000_000)
    run = bench([HEAD, text(), STOP, DONE, 0.005, END], requests=5)
    assert run.stage.requests.ok == 5 and run.server.connections == 1


def test_s8_a_buffering_proxy_is_named(bench):
    assert "buffered_stream" in bench([0.1, HEAD + text() * 50 + STOP + usage(50) + TAIL]).notes
    assert "buffered_stream" not in undisturbed(bench, server={"itl_ms": 20}, words=Words(output=12)).notes


def test_s9_proxy_variables_are_ignored(bench, monkeypatch):
    with Scripted(lambda call: [response(b"", 403)]) as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        assert bench().stage.valid and not proxy.connections


def test_w1_cached_and_repeated_prompts_are_named(bench):
    cached = bench([HEAD + text() + STOP + usage(4, prompt_tokens_details={"cached_tokens": 4}) + TAIL])
    assert cached.stage.tokens.cached == 4 and "prefix_cache" in cached.notes
    assert "5 prompts had been sent before" in bench(words=Words(size=5), requests=10).notes["prefix_cache"]


@pytest.mark.parametrize(
    ("start", "more"),
    [
        (SSE_HEAD, chunk(b"x" * 65536)),
        (SSE_HEAD, text("x" * 500) * 100),
        (b"HTTP/1.1 500 X\r\n\r\n", b"x" * 65536),
        (b"HTTP/1.1 200 OK\r\nX-Long: ", b"x" * 65536),
    ],
    ids=["line", "tokens", "error", "header"],
)
def test_endless_data_is_a_counted_failure(bench, start, more):
    assert bench(lambda call: chain([start], repeat(more, 2000))).stage.errors == {"oversized": 1}


@pytest.mark.parametrize(("status", "size"), [(200, 3_000_000), (500, 600_000)])
def test_a_reply_has_room_in_proportion_to_its_request(bench, status, size):
    steps = [response({"choices": [{"text": "a" * size}]}, status)]
    small, large = (bench(steps, words=Words("completions", length=n)).first.error for n in (4, 100_000))
    assert (small, large) == ("oversized", None if status == 200 else "server_error")


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([600], "timeout"),
        ([RESET], "disconnected"),
        ([CLOSE], "disconnected"),
        ([b"SSH-2.0\r\n"], "malformed"),
        ([response({"a": 1})[:-2], CLOSE], "disconnected"),
        ([response({"error": {"message": "boom"}})], "server_error"),
    ],
)
def test_a_broken_server_gives_counted_failures_and_no_retry(bench, steps, cause):
    run = bench(steps, requests=3, concurrency=3, request_timeout=0.3 if cause == "timeout" else 60)
    assert run.stage.errors == {cause: 3} and len(run.server.calls) <= 3 and not run.stage.valid


def test_a_stream_that_ends_with_its_connection_is_whole(bench):
    head = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n"
    assert bench([head, sse(delta("stop", content="a")), CLOSE], requests=3).stage.requests.ok == 3


def test_whatever_follows_done_cannot_undo_a_reply(bench):
    for rest in (chunk(b"x" * 8_016_000) + END, END + b"junk", END + response({})):
        assert bench([HEAD + text() + STOP + DONE + rest], requests=2).stage.requests.ok == 2


@pytest.mark.parametrize("reason", ["abort", "error", "cancelled", "timeout", "insufficient_system_resource"])
def test_a_request_that_the_engine_gave_up_on_fails(bench, reason):
    streamed = bench([HEAD + text() + event(delta(reason)) + usage(1) + TAIL]).first
    whole = bench([response({"choices": [{"text": "a", "finish_reason": reason}]})]).first
    assert streamed.error == whole.error == "aborted" and reason in streamed.message


@pytest.mark.parametrize("reason", ["eos_token", "stop_sequence", "tool_calls", "content_filter"])
def test_other_finish_reasons_are_successes(bench, reason):
    assert bench([HEAD + text() + event(delta(reason)) + TAIL]).first.error is None


def call(name, arguments, index=0):
    return event(delta(tool_calls=[{"index": index, "id": "0", "function": {"name": name, "arguments": arguments}}]))


@pytest.mark.parametrize(
    ("events", "error"),
    [
        (text() * 2, "cut_stream"),
        (text() * 2 + usage(2), "cut_stream"),
        (call("f", "{"), "cut_stream"),
        (text() * 4, None),
        (text() + usage(4), None),
        (call("f", "{}") + usage(3), None),
    ],
    ids=["early", "early with usage", "half a call", "all chunks", "all tokens", "a call on TGI"],
)
def test_done_without_a_finish_reason_must_follow_a_whole_reply(bench, events, error):
    assert bench([HEAD + events + TAIL]).first.error == error


@pytest.mark.parametrize(
    "fields",
    [
        {"input_tokens_details": {"cached_tokens": 3}},
        {"prompt_cache_hit_tokens": 3, "prompt_tokens_details": {"cached_tokens": 0}},
        {"cache_read_input_tokens": 3},
        {"cached_tokens": 3},
        {"num_cached_tokens": 3},
        {"cached_content_token_count": 3},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_cached_tokens_are_read_under_each_name(bench, fields):
    record = bench([HEAD + text() + STOP + usage(1, **fields) + event({"timings": {}}) + TAIL]).first
    assert (record.cached_tokens, record.input_tokens) == (3, 4)


def test_llama_cpp_gives_cached_tokens_in_its_timings(bench):
    assert bench([HEAD + text() + STOP + event({"timings": {"cache_n": 3}}) + usage(1) + TAIL]).first.cached_tokens == 3


def test_cached_tokens_that_were_counted_apart_are_input_too(bench):
    assert bench([HEAD + text() + STOP + usage(1, cache_read_input_tokens=96) + TAIL]).first.input_tokens == 100


def saved(folder):
    return json.loads((folder / "outputs.jsonl").read_text().splitlines()[-1])["output"]


def test_content_may_be_a_list_of_parts(bench, tmp_path):
    thought, word = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": " a"}
    stream = [HEAD, text([]), text([thought]), *[0.002, text([word])] * 3, STOP + TAIL]
    assert bench(stream).first.output_tokens == 4
    for steps in (stream, [response({"choices": [{"message": {"content": [thought, word, word, word]}}]})]):
        assert bench(steps, workload={"save_outputs": True}).first.error is None and saved(tmp_path) == "hm a a a"


def test_a_tool_call_is_saved_as_the_call(bench, tmp_path):
    calls = [{"id": "0", "type": "function", "function": {"name": name, "arguments": '{"a":1}'}} for name in "fg"]
    pieces = call("f", '{"a"') + call("g", '{"a":1}', index=1) + call(None, ":1}")
    for reply in (HEAD + pieces + STOP + TAIL, response({"choices": [{"message": {"tool_calls": calls}}]})):
        assert bench([reply], workload={"save_outputs": True}).first.error is None
        assert saved(tmp_path) == {"content": "", "tool_calls": calls}


@pytest.mark.parametrize(
    ("extra", "indexes", "error"),
    [
        ({"top_n": 2}, [3, 1], None),
        ({"top_k": 2}, [3, 1], None),
        ({"top_n": 2}, [0, 1, 2, 3], None),
        ({"top_n": 2}, [3], "malformed"),
        ({"top_n": 2}, [3, 3], "malformed"),
        ({}, [3, 1], "malformed"),
    ],
)
def test_a_reranker_may_give_only_the_best_that_were_asked_for(bench, tmp_path, extra, indexes, error):
    steps = [response({"results": [{"index": index, "relevance_score": index / 4} for index in indexes]})]
    workload, words = {"extra_body": extra, "save_outputs": True}, Words("native", batch=5, output=None)
    record = bench(steps, server={"api": "openai"}, job="rerank", words=words, workload=workload).first
    assert (record.error, record.inputs) == (error, 4)
    if not error:
        assert saved(tmp_path) == [index / 4 if index in indexes else None for index in range(4)]


@pytest.mark.parametrize("job", ["generate", "embed"])
def test_a_compressed_reply_is_named(bench, job):
    steps = [response(gzip.compress(sse(delta("stop", content="a"))), headers={"Content-Encoding": "gzip"})]
    record = bench(steps, job=job).first
    assert record.error == "compressed" and "gzip" in record.message and "turn off" in record.message


def test_a_redirect_is_named_without_its_query(bench):
    record = bench([response(b"", 307, {"Location": "/v2/chat?token=hush"})]).first
    assert record.error == "redirected" and "to /v2/chat, " in record.message


def test_the_scripted_server_admits_no_more_streams_than_its_limit():
    with Scripted(max_concurrent_requests=1) as server:
        first, second = (server._generate("/generate_stream", {"inputs": "a"}) for _ in range(2))
        assert b"overloaded" not in next(first) and b"overloaded" in next(second)
        first.close()
        assert server.open == server.running == 0
