"""Requests to other APIs, and conversations with one message per row, become OpenAI's messages."""

import json

import pytest

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.rows import read_rows
from txi_backend.measuring.workloads.transcripts import read_transcripts

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
CALL = {"id": "t1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
IMAGE = "data:image/png;base64,AAAA"
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "text", "text": "Tide?"}],
    },
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Hm", "reasoning_content": "Hm"},
    {"role": "tool", "content": "5 m", "tool_call_id": "t1"},
]
FIELDS = {
    "tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "tide"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
                {"type": "text", "text": "Tide?"},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "x"},
                {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Brest"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "5 m"}]}],
        },
    ],
    "tools": [{"name": "tide", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "tide"},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 50,
}
RESPONSES = {
    "instructions": "Be brief",
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_image", "image_url": IMAGE}, {"type": "input_text", "text": "Tide?"}],
        },
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "t1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "t1", "output": "5 m"},
    ],
    "tools": [{"type": "function", "name": "tide", "parameters": SCHEMA}],
    "tool_choice": {"type": "function", "name": "tide"},
    "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}},
    "max_output_tokens": 50,
}
ENVELOPES = {
    "bare": lambda request: request,
    "OpenAI's batch": lambda request: {"custom_id": "r", "url": "/v1/responses", "body": request},
    "Anthropic's batch": lambda request: {"custom_id": "r", "params": request},
    "as text": lambda request: {"request": json.dumps(request)},
    "a gateway's": lambda request: {"call_type": "", "startTime": 0, "proxy_server_request": request},
}


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize("request_body", [ANTHROPIC, RESPONSES], ids=["Anthropic", "Responses"])
def test_a_request_to_another_api_is_translated_whole(saved, request_body, envelope):
    (row,) = read_rows(saved([ENVELOPES[envelope](request_body)]))
    assert (row.messages, row.fields, row.output_tokens) == (MESSAGES, FIELDS, 50)
    assert (row.unused, row.repaired) == ((), None)


@pytest.mark.parametrize(
    ("request_body", "said"),
    [
        ({"input": "Hi", "tools": [{"type": "web_search"}], "tool_choice": "required"}, "only their provider runs"),
        ({"input": "Hi", "previous_response_id": "r1"}, "without its history"),
    ],
)
def test_what_only_the_provider_has_is_left_out_and_said(saved, request_body, said):
    (row,) = read_rows(saved([request_body]))
    assert (row.messages, row.fields) == ([{"role": "user", "content": "Hi"}], None) and said in row.repaired


def test_a_request_logged_with_its_response_has_the_real_lengths(saved):
    usage = {"input_tokens": 4, "cache_read_input_tokens": 16, "output_tokens": 9}
    response = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "High"}], "usage": usage}
    (row,) = read_rows(saved([{"timestamp_s": 3, "request": ANTHROPIC, "response": response}]))
    assert (row.time_s, row.logged_tokens, row.cached_tokens, row.output_tokens, row.answer) == (3, 20, 16, 9, "High")


def said(rows):
    return [([message["content"] for message in row.messages], row.answer) for row in rows if not row.skipped]


TALK = [("user", "Why?"), ("assistant", "So."), ("user", "How?"), ("assistant", "Thus.")]
NUMBERED = [{"conversation_id": "c", "turn": n, "role": role, "content": text} for n, (role, text) in enumerate(TALK)]
TIMED = [{"thread_id": 1, "created_at": n // 2, "sender": role, "message": text} for n, (role, text) in enumerate(TALK)]
LINKED = [
    {"message_id": n + 1, "parent_id": n or None, "role": role, "text": text} for n, (role, text) in enumerate(TALK)
]


@pytest.mark.parametrize(
    "content",
    [
        NUMBERED,
        NUMBERED[::-1],
        TIMED[::-1],
        LINKED[::-1],
        "Chat ID;Speaker;Text\n1;Human;Why?\n1;GPT;So.\n1;Human;How?\n1;GPT;Thus.\n",
    ],
)
def test_one_message_per_row_gives_each_question_with_its_history(saved, content):
    assert sorted(said(read_rows(saved(content)))) == [(["Why?"], "So."), (["Why?", "So.", "How?"], "Thus.")]
    (script,) = read_transcripts(saved(content)).scripts
    assert [turn.messages[0]["content"] for turn in script.turns] == ["Why?", "How?"]


def test_conversations_may_be_interleaved_and_a_second_answer_is_counted(saved):
    other = [{**row, "conversation_id": "d", "content": row["content"].upper()} for row in NUMBERED[:2]]
    rows = read_rows(saved([NUMBERED[0], other[0], NUMBERED[1], other[1]]))
    assert said(rows) == [(["Why?"], "So."), (["WHY?"], "SO.")]
    rows = list(read_rows(saved([*LINKED[:2], {**LINKED[1], "message_id": 9}])))
    assert said(rows) == [(["Why?"], "So.")] and "second answer" in rows[1].skipped


def test_without_ids_a_system_prompt_opens_a_conversation(saved):
    talk = [{"role": role, "content": text} for role, text in [("system", "Be brief"), *TALK]]
    assert [len(messages) for messages, _ in said(read_rows(saved(talk * 2)))] == [2, 4, 2, 4]
    assert [len(messages) for messages, _ in said(read_rows(saved(talk[1:])))] == [1, 1]


def test_rows_of_only_the_user_are_prompts(saved):
    rows = read_rows(saved([{"role": "user", "prompt": text, "max_tokens": 8} for text in "ab"]))
    assert [(row.texts, row.output_tokens) for row in rows] == [(("a",), 8), (("b",), 8)]


@pytest.mark.parametrize("store", [json.dumps, repr, lambda messages: json.dumps({"messages": messages})])
def test_messages_stored_as_text_are_read(saved, store):
    messages = [MESSAGES[0], {"role": "user", "content": "Hi"}]
    assert [row.messages for row in read_rows(saved([{"input": store(messages)}]))] == [messages]


@pytest.mark.parametrize(
    "table",
    [
        "id,chat_id,role,content\n12,b,assistant,B\n11,a,assistant,A\n10,b,user,b\n9,a,user,a",
        "chat_id,role,content,timestamp\nb,assistant,B,9\nb,user,b,9\na,assistant,A,5\na,user,a,5",
        "session,role,content\na,user,a\nb,user,b\na,assistant,A\nb,assistant,B",
        "thread_id,type,content\na,human,a\nb,human,b\nb,ai,B\na,ai,A",
    ],
    ids=["by id", "one time for both", "session", "LangChain"],
)
def test_each_answer_goes_with_its_own_question(saved, table):
    rows = read_rows(saved(table, "a.csv"))
    assert {row.answer: row.messages for row in rows} == {q.upper(): [{"role": "user", "content": q}] for q in "ab"}


def test_mixed_conversations_need_their_column(saved):
    rows = ["ticket,role,content,prompt_tokens", "1,user,a,", "2,user,b,", "1,assistant,A,30", "2,assistant,B,40"]
    path = saved("\n".join(rows), "a.csv")
    with pytest.raises(InputError, match=r"line 2: .*--column session=FIELD"):
        list(read_rows(path))
    assert [(row.answer, row.logged_tokens) for row in read_rows(path, {"session": "ticket"})] == [("A", 30), ("B", 40)]
