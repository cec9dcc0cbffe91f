"""The logs of gateways and tracers give the same rows, however they were exported."""

import csv
import io
import json
from collections import Counter
from datetime import UTC, datetime

import pytest

from txi_backend.config.run import RunConfig
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.formats.repeats import Repeats
from txi_backend.measuring.workloads.rows import Row, main_model, read_rows
from txi_backend.measuring.workloads.transcripts import read_transcripts

T0 = 1_767_261_600
HI = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
REPLY = {"role": "assistant", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": {"type": "object"}}}]


def iso(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC).isoformat()


def payload(n=0, **changes):
    return {
        "id": f"r{n}",
        "call_type": "acompletion",
        "status": "success",
        "cache_hit": None,
        "model": "vllm/m",
        "startTime": T0 + n + 0.5,
        "endTime": T0 + n + 3.0,
        "prompt_tokens": 20,
        "completion_tokens": 9,
        "trace_id": "s",
        "end_user": "ada",
        "messages": HI,
        "response": {"choices": [{"message": REPLY}]},
        "metadata": {"usage_object": {"prompt_tokens": 20, "prompt_tokens_details": {"cached_tokens": 16}}},
        "model_parameters": {"tools": TOOLS, "max_tokens": 500},
        **changes,
    }


def spend(n=0, **changes):
    return {
        "request_id": f"r{n}",
        "call_type": "acompletion",
        "spend": 0.0,
        "cache_hit": "None",
        "model": "vllm/m",
        "startTime": iso(n + 0.5),
        "endTime": iso(n + 3),
        "prompt_tokens": 20,
        "completion_tokens": 9,
        "session_id": "s",
        "user": "ada",
        "messages": {},
        "response": {"choices": [{"message": REPLY}]},
        "metadata": {"additional_usage_values": {"prompt_tokens_details": {"cached_tokens": 16}}},
        "proxy_server_request": {"model": "m", "messages": HI, "tools": TOOLS, "metadata": {"headers": {}}},
        **changes,
    }


def blob(n=0, **changes):
    return {
        "id": f"o{n}",
        "trace_id": f"t{n}",
        "type": "GENERATION",
        "level": "DEFAULT",
        "name": "chat",
        "start_time": iso(n + 0.5),
        "end_time": iso(n + 3),
        "provided_model_name": "vllm/m",
        "session_id": "s",
        "user_id": "ada",
        "output": json.dumps(REPLY),
        "input": json.dumps({"messages": HI, "tools": TOOLS}),
        "usage_details": {
            "input": 4,
            "input_cached_tokens": 16,
            "output": 6,
            "output_reasoning_tokens": 3,
            "total": 29,
        },
        **changes,
    }


def api(n=0, **changes):
    return {
        "id": f"o{n}",
        "traceId": f"t{n}",
        "type": "GENERATION",
        "level": "DEFAULT",
        "model": "vllm/m",
        "startTime": iso(n + 0.5),
        "endTime": iso(n + 3),
        "sessionId": "s",
        "userId": "ada",
        "output": "Hello",
        "input": [*HI, {"role": "tool", "content": TOOLS[0]}],
        "usageDetails": {"input": 4, "cache_read_input_tokens": 16, "output": 9},
        **changes,
    }


BOTH = {"gen_ai.request.model": "vllm/m", "gen_ai.usage.cache_read.input_tokens": 16, "user.id": "ada"}
NEW = {
    **BOTH,
    "gen_ai.usage.input_tokens": 20,
    "gen_ai.usage.output_tokens": 9,
    "gen_ai.conversation.id": "s",
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief"}]),
    "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "Hello"}]}]),
    "gen_ai.tool.definitions": json.dumps([{"type": "function", **TOOLS[0]["function"]}]),
}
OLD = {
    **BOTH,
    "gen_ai.usage.prompt_tokens": 20,
    "gen_ai.usage.completion_tokens": 9,
    "session.id": "s",
    **{f"gen_ai.prompt.{n}.{key}": value for n, message in enumerate(HI) for key, value in message.items()},
    **{f"gen_ai.completion.0.{key}": value for key, value in REPLY.items()},
    **{f"llm.request.functions.0.{key}": value for key, value in TOOLS[0]["function"].items() if key != "parameters"},
    "llm.request.functions.0.parameters": '{"type": "object"}',
}


def span(n=0, attributes=NEW, **changes):
    times = {"start_time": iso(n + 0.5), "end_time": iso(n + 3)}
    ids = {"context": {"trace_id": f"t{n}", "span_id": f"s{n}"}}
    return {"name": "chat", **ids, **times, "status": {"status_code": "UNSET"}, "attributes": attributes, **changes}


def otlp(n=0, attributes=NEW, service="app", **changes):
    def pairs(values):
        kinds = {int: "intValue", str: "stringValue"}
        return [{"key": key, "value": {kinds[type(value)]: str(value)}} for key, value in values.items()]

    one = {"traceId": f"t{n}", "spanId": f"{service}{n}", "name": "chat", "attributes": pairs(attributes)}
    one |= {"startTimeUnixNano": f"{T0 + n}500000000", "endTimeUnixNano": f"{T0 + n + 3}000000000", **changes}
    resource = {"attributes": pairs({"service.name": service})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [one]}]}]}


def clickhouse(n=0):
    attributes = {key: str(value) for key, value in OLD.items()}
    ids = {"TraceId": f"t{n}", "SpanId": f"s{n}", "SpanName": "chat", "StatusCode": "Unset"}
    return {"Timestamp": iso(n + 0.5), "Duration": 2_500_000_000, **ids, "SpanAttributes": attributes}


def flat(n=0):
    return {"start_time": iso(n + 0.5), "end_time": iso(n + 3), **{f"attributes.{k}": v for k, v in NEW.items()}}


def table(rows, delimiter=",", cell=json.dumps, name=str):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(name, rows[0]))
    writer.writerows([cell(v) if isinstance(v, dict | list) else v for v in row.values()] for row in rows)
    return text.getvalue()


SAVES = {
    "lines": lambda rows: rows,
    "array": lambda rows: json.dumps(rows, indent=2),
    "page of an API": lambda rows: json.dumps({"data": rows, "meta": {"page": 1}}),
    "table": table,
    "spreadsheet": lambda rows: f"Calls of January\n\n{table(rows, ';', name=str.upper)}".encode("utf-16"),
    "pandas": lambda rows: table(rows, cell=repr),
}


def seen(row):
    lengths = row.logged_tokens, row.output_tokens, row.cached_tokens
    return row.time_s - T0, row.end_s - T0, lengths, (row.session, row.user, row.model), row.messages, row.answer


@pytest.mark.parametrize("call", [payload, spend, blob, api, span, otlp, clickhouse, flat])
def test_every_log_gives_the_same_rows_however_it_is_saved(saved, call):
    for name, save in SAVES.items():
        if call is otlp and name not in ("lines", "array"):
            continue
        rows = list(read_rows(saved(save([call(1), call(0)]))))
        expected = [(n + 0.5, n + 3, (20, 9, 16), ("s", "ada", "vllm/m"), HI, "Hello") for n in (1, 0)]
        assert [seen(row) for row in rows] == expected, name
        assert [(row.fields, row.skipped, row.repaired) for row in rows] == [({"tools": TOOLS}, None, None)] * 2, name


def test_langfuses_parquet_has_maps_and_times_of_its_own_types(tmp_path):
    import pyarrow
    import pyarrow.parquet

    columns = {key: [value] for key, value in blob().items()}
    usage = [list(blob()["usage_details"].items())]
    columns["usage_details"] = pyarrow.array(usage, pyarrow.map_(pyarrow.string(), pyarrow.uint64()))
    columns["start_time"] = [datetime.fromisoformat(iso(0.5))]
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "part-0")
    (row,) = read_rows(tmp_path / "part-0")
    assert seen(row) == (0.5, 3, (20, 9, 16), ("s", "ada", "vllm/m"), HI, "Hello")


@pytest.mark.parametrize("as_json", [("startTime", "endTime"), tuple(api())], ids=["times", "everything"])
def test_the_table_of_langfuses_user_interface_has_json_in_its_cells(saved, as_json):
    cells = {key: json.dumps(value) if key in as_json else value for key, value in api().items()}
    (row,) = read_rows(saved(table([cells]), "export.csv"))
    assert seen(row) == (0.5, 3, (20, 9, 16), ("s", "ada", "vllm/m"), HI, "Hello")


def test_a_trace_of_langfuse_gives_its_observations_or_is_refused(saved):
    trace = {"timestamp": iso(0), "sessionId": "whole", "userId": "ada", "input": "Hi", "output": "Hello"}
    rows = read_rows(saved([trace | {"observations": [api(sessionId=None), api(1, type="SPAN")]}]))
    assert [(row.session, row.logged_tokens) for row in rows] == [("whole", 20), (None, None)]
    with pytest.raises(InputError, match=r"line 1: .* export the observations"):
        list(read_rows(saved([trace | {"observations": ["o1"]}])))


@pytest.mark.parametrize("limit", ["inf", "Infinity", -1])
def test_a_call_without_a_limit_keeps_its_text(saved, limit):
    (row,) = read_rows(saved([api(modelParameters={"max_tokens": limit})]))
    assert (row.messages, row.output_tokens) == (HI, 9)


CHAT = {"timestamp": iso(0), "messages": HI, "max_tokens": 500}
INPUT_ONLY = {"gen_ai.request.model": "bge", "gen_ai.usage.input_tokens": 20}


@pytest.mark.parametrize(
    ("call", "lengths"),
    [
        (api(usageDetails={"input": 20, "input_cached_tokens": 16, "output": 9, "total": 29}), (20, 9)),
        (api(usageDetails={"input": 4, "cache_read_input_tokens": 16, "output": 9, "total": 13}), (20, 9)),
        (api(usageDetails={"input": 20}, type="EMBEDDING", output=None), (20, 0)),
        (api(usageDetails={"input": 20, "total": 20}, output={"dimensions": 384}), (20, 0)),
        (api(usageDetails={"input": 20, "total": 20}), (20, None)),
        (span(0, INPUT_ONLY | {"llm.request.type": "embedding"}), (20, 0)),
        (span(0, INPUT_ONLY, name="openai.embeddings"), (20, 0)),
        (CHAT | {"usage": {"prompt_tokens": 20, "completion_tokens": 9}}, (20, 9)),
        (CHAT | {"prompt_tokens": 20, "completion_tokens": 9}, (20, 9)),
    ],
)
def test_the_lengths_are_those_that_the_model_read_and_wrote(saved, call, lengths):
    assert [(row.logged_tokens, row.output_tokens) for row in read_rows(saved([call]))] == [lengths]


@pytest.mark.parametrize(
    "time",
    [
        "Thu Jan 01 2026 12:00:00 GMT+0200 (Eastern European Standard Time)",
        "2026-01-01 05:00:00 UTC-05:00",
        "1 Jan 2026 11:00:00 GMT+1",
        "2026-01-01 11:00:00 +0100 CET",
    ],
)
def test_an_offset_is_east_of_greenwich_whatever_stands_beside_it(saved, time):
    (row,) = read_rows(saved(table([spend(startTime=time, endTime="\\N", session_id="\\N")])))
    assert (row.time_s, row.end_s, row.session) == (T0, None, None)


def test_a_model_is_the_same_with_and_without_its_route(saved):
    names = ["other"] * 2 + ["acme/m", "hosted_vllm/acme/m", "openai/acme/m"]
    path = saved([spend(n, model=name) for n, name in enumerate(names)])
    assert main_model(path) == "acme/m"
    assert [row.line for row in read_rows(path, model="openai/acme/m") if not row.skipped] == [3, 4, 5]


UNCOUNTED = {key: value for key, value in NEW.items() if "usage" not in key}
COUNTS = {"gen_ai.usage.prompt_tokens": 20, "gen_ai.usage.completion_tokens": 9}
REPLY_ID = {"gen_ai.response.id": "chatcmpl-0123456789abcdef"}
LENGTHS = {"timestamp": iso(0), "prompt_tokens": 20, "completion_tokens": 9}
FAILED, CACHE, NO_CALL = "that failed", "answered from the gateway's cache", "that are no call to a model"
AGENT = {**NEW, "gen_ai.operation.name": "invoke_agent"}


@pytest.mark.parametrize(
    ("first", "other", "reason"),
    [
        (payload(), payload(1, status="failure"), FAILED),
        (payload(), payload(1, cache_hit=True), CACHE),
        (payload(), payload(1, call_type="call_mcp_tool"), NO_CALL),
        (payload(), payload(1, model="gpt"), "for other models than m"),
        (payload(), payload(), "logged twice"),
        (spend(), spend(1, cache_hit="True"), CACHE),
        (spend(), spend(1, prompt_tokens=0, completion_tokens=0, response={}), FAILED),
        (blob(), blob(1, type=" span "), NO_CALL),
        (blob(), blob(1, level="ERROR"), FAILED),
        (blob(), blob(1, metadata={"cache_hit": "true"}), CACHE),
        (blob(), blob(0, id="inner", name="litellm"), "logged twice"),
        (blob(), blob(1, input="", usage_details={}), "with no text and no count of tokens"),
        (span(), span(1, {"http.route": "/"}), NO_CALL),
        (span(), span(1, AGENT), NO_CALL),
        (span(), span(1, status={"status_code": "ERROR"}), FAILED),
        (otlp(), otlp(1, status={"code": 2}), FAILED),
        (otlp(), otlp(0, OLD, service="vllm"), "logged twice"),
        (otlp(), otlp(0, spanId="its sibling"), None),
        (otlp(parentSpanId="p"), otlp(0, spanId="its sibling", name="other", parentSpanId="p"), None),
        (otlp(), otlp(0, spanId="its child", parentSpanId="app0"), "logged twice"),
        (otlp(), otlp(0, COUNTS | {"gen_ai.usage.prompt_tokens": 27}, service="vllm"), "logged twice"),
        (otlp(), otlp(0, dict.fromkeys(COUNTS, 70), service="another app"), None),
        (blob(), blob(end_time=None, usage_details={}, output=None), "logged twice"),
        (blob(), blob(id="outer", name="answer", usage_details={}) | {"parent_observation_id": "o0"}, "logged twice"),
        (span(), span(1, NEW | {"http.response.status_code": 429}), FAILED),
        (spend(), spend(1, cache_hit="WAHR"), CACHE),
        (LENGTHS | {"status": 200}, LENGTHS | {"status": 503}, FAILED),
        (CHAT | {"status": "ok"}, CHAT | {"status": "Failed"}, FAILED),
        ({"request": CHAT}, {"request": CHAT, "response": {"object": "error", "message": "Too long"}}, FAILED),
    ],
)
def test_what_never_reached_the_model_is_left_out_with_its_reason(saved, first, other, reason):
    for rows in ([first, other], [other, first]):
        assert Counter(row.skipped for row in read_rows(saved(rows), model="m")) == Counter([None, reason])


def test_a_row_without_a_time_among_calls_is_no_call(saved):
    rows = read_rows(saved("request_id,spend,startTime,prompt_tokens\nr,0,1767261600,20\nTotal,0,,20\n"))
    assert [row.skipped for row in rows] == [None, "with no start time"]


@pytest.mark.parametrize(
    "spans",
    [
        [otlp(0, COUNTS, service="vllm"), otlp()],
        [otlp(0, COUNTS, service="vllm"), otlp(0, UNCOUNTED)],
        [otlp(0, UNCOUNTED), otlp(0, COUNTS, service="vllm")],
        [otlp(0, COUNTS | REPLY_ID, service="vllm", traceId="its own"), otlp(0, NEW | REPLY_ID)],
    ],
)
def test_an_engines_span_gets_the_text_and_the_session_of_the_applications(saved, spans):
    kept, twin = read_rows(saved(spans))
    assert (kept.messages, kept.input_tokens, kept.session, twin.skipped) == (HI, None, "s", "logged twice")
    assert (kept.logged_tokens, kept.output_tokens) == (20, 9)


def test_skimmed_text_is_found_on_the_line_of_the_span_that_has_it(saved):
    path = saved([otlp(0, COUNTS, service="vllm", startTimeUnixNano=f"{T0 + 1}000000000"), otlp()])
    kept, _ = read_rows(path, skim=True)
    (again,) = read_rows(path, only_lines={kept.line})
    assert (kept.skimmed, kept.messages, kept.time_s, again.messages) == (True, None, again.time_s, HI)


def test_a_repeat_is_found_far_from_the_first_and_no_other_call_is_taken_for_one():
    repeats = Repeats()
    rows = [row for n in [*range(5000), 0] for row in repeats.add(Row(n, logged_tokens=8), f"r{n}")]
    assert [row.line for row in rows if row.skipped] == [0]


@pytest.mark.parametrize(
    "content",
    [
        "redacted-by-litellm",
        "The start ... (litellm_truncated skipped 900 chars) ... and the end",
        "[REDACTED]",
        [{"type": "video_frames"}],
    ],
)
def test_text_that_is_hidden_cut_or_unknown_gives_way_to_its_length(saved, content):
    (row,) = read_rows(saved([payload(messages=[{"role": "user", "content": content}])]))
    assert (row.messages, row.input_tokens, row.output_tokens, row.offers_tools) == (None, 20, 9, True)
    assert "synthetic text" in row.repaired


def test_a_run_takes_one_model_in_order_of_time_and_counts_the_rest(opened, saved):
    bare = {"proxy_server_request": {}, "response": {}}
    calls = [spend(n, completion_tokens=n + 1, **bare) for n in (2, 1, 0)]
    path = saved([*calls, spend(3, model="served", **bare), spend(4, status="failure")])
    workload = opened(dataset=path, server={"model": "unknown"})
    assert [(p.due_s, p.input_tokens, p.output_tokens) for p in workload.trace()] == [(n, 20, n + 1) for n in range(3)]
    assert "1 for other models than vllm/m; 1 that failed" in workload.warnings[0].message
    assert opened(dataset=path).size == 1


def test_the_main_model_is_of_the_kind_that_is_served(saved):
    embeddings = [spend(n, call_type="aembedding", model="e", completion_tokens=0) for n in (1, 2)]
    path = saved([*embeddings, spend(model_group="chat")])
    assert [main_model(path), main_model(path, generates=False), main_model(path, wanted="chat")] == [
        "vllm/m",
        "e",
        "chat",
    ]
    assert main_model(saved([{"prompt": "Hi", "model": "m"}])) is None


def test_a_logs_conversation_is_in_order_of_time_with_one_turn_per_call(saved):
    more = [*HI, REPLY, {"role": "user", "content": "More"}]
    last = [*more, REPLY, {"role": "user", "content": "Again"}]
    (script,) = read_transcripts(saved([payload(4, messages=last), payload(0, messages=more)])).scripts
    assert (script.system, [turn.messages for turn in script.turns]) == ("Be brief", [more[1:], last[-1:]])
    assert (script.start_s, script.turns[1].gap_s) == (T0 + 0.5, 4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (table([spend(startTime=46038.417)]), "line 2: the first time, 46038.417, could be seconds or a spreadsheet's"),
        ([spend(), spend(1, prompt_tokens="many")], "line 2: the input's length is 'many'"),
        ([blob(), blob(1, start_time="01/02/2026 10:00")], "line 2: the start time .* can be read two ways"),
        ([span(), span(1, {**NEW, "gen_ai.usage.output_tokens": -1})], "line 2: the output's length is -1"),
    ],
)
def test_a_broken_row_of_a_log_gets_its_line(saved, rows, message):
    with pytest.raises(InputError, match=message):
        list(read_rows(saved(rows)))


def test_progress_is_in_bytes_and_ends_at_the_files_size(saved):
    path, steps = saved([{"input_length": 8, "note": "n" * 40}] * 2500), []
    assert len(list(read_rows(path, progress=lambda *step: steps.append(step)))) == 2500
    assert len(steps) == 4 and steps == sorted(set(steps)) and steps[-1] == (path.stat().st_size,) * 2


COLUMNS = {"time": "at_ms", "input_tokens": "usage.in", "output_tokens": "usage.out", "session": "Chat"}


@pytest.mark.parametrize("save", SAVES)
def test_column_maps_any_other_table(saved, save):
    rows = [{"at_ms": 1500 * n, "usage": {"in": 20, "out": 9}, "chat": 7, "max_tokens": 500} for n in (0, 1)]
    found = read_rows(saved(SAVES[save](rows)), COLUMNS)
    assert [(r.time_s, r.input_tokens, r.output_tokens, r.session, r.unused) for r in found] == [
        (seconds, 20, 9, "7", ()) for seconds in (0, 1.5)
    ]


@pytest.mark.parametrize("value", [HI, json.dumps(HI), {"messages": HI}])
def test_column_names_the_messages(opened, saved, value):
    workload = opened(dataset=saved([{"log": value, "prompt": "another"}]), column=["messages=log"])
    assert next(workload.take(1)).messages == HI


def test_column_corrects_a_known_log(saved):
    (row,) = read_rows(saved([payload(metadata={"chat": "c1"})]), {"session": "metadata.chat"})
    (other,) = read_rows(saved([otlp(0, {**NEW, "app.chat": "c2"})]), {"session": "app.chat"})
    assert (row.session, row.messages, other.session) == ("c1", HI, "c2")


def test_a_wrong_column_is_named(saved):
    with pytest.raises(InputError, match="no field 'when' for --column time; its first row has 'prompt, at'"):
        list(read_rows(saved([{"prompt": "Hi", "at": 1}]), {"time": "when"}))
    for column, message in [("length=n", "NAME is one of time, "), (["time=a", "time=b"], "given twice")]:
        with pytest.raises(InputError, match=message):
            RunConfig(server={"model": "m"}, workload={"dataset": "a.csv", "column": column})
