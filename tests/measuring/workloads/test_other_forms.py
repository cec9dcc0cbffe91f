"""A file in a form that txi has no reader for is refused with its cause, and one that only looks so is read."""

import json

import pytest

from txi_backend.errors import InputError
from txi_backend.measuring.workloads.rows import read_rows
from txi_backend.measuring.workloads.transcripts import read_transcripts

HI = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
METRICS = 'vllm:num_requests_running{model_name="m"} 2.0\nprocess_cpu_seconds_total 1.5e+03\n'


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


REFUSED = [
    ([{"input": json.dumps(HI)[:-20] + "}]"}], "no JSON list of messages"),
    ([said({"type": "image", "source": {"type": "file", "file_id": "f1"}})], "'image'"),
    ([{"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f1"}]}]}], "'input_image'"),
    ([{"input": [{"type": "message", **HI[1]}, {"type": "computer_call"}]}], "'computer_call'"),
    ([{"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}], "Gemini"),
    ([{"inputs": "Hi", "parameters": {"max_new_tokens": 9}}], "--column output_tokens=parameters.max_new_tokens"),
    (f"# HELP up Whether it runs, text, or not\n# TYPE up gauge\nup 1\n{METRICS}", "Prometheus"),
    (METRICS.encode("utf-16"), "Prometheus"),
    ("<!DOCTYPE html>\n<p>Sign in</p>\n", "web page"),
    ('INFO 01-01 10:00:00 Started\nINFO: 127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200\n', "server's log"),
    ('data: {"choices": []}\n\ndata: [DONE]\n', "events"),
    ('Exported today\n{"prompt": "a"}\n{"prompt": "b"}\n', "JSON with other text"),
    ("- prompt: a\n  max_tokens: 8\n", "YAML"),
    ('{"prompt": "a", "top_p": Infinity}', "top_p is inf"),
]


@pytest.mark.parametrize(("content", "cause"), REFUSED)
def test_a_file_that_would_be_misread_is_refused(saved, content, cause):
    for read in (lambda path: list(read_rows(path)), read_transcripts):
        with pytest.raises(InputError, match=cause):
            read(saved(content))


@pytest.mark.parametrize(
    "content",
    [
        [{"input": json.dumps(HI), "max_tokens": 7}],
        [{"messages": json.dumps(HI), "max_tokens": 7}],
        'prompt,max_tokens\n"{}",7\n'.format(json.dumps(HI).replace('"', '""')),
        [{"instructions": "Be brief", "input": "Hi", "max_output_tokens": 7}],
        [{"url": "/v1/responses", "body": {"instructions": "Be brief", "input": HI[1:], "max_output_tokens": 7}}],
        [{"system": "Be brief", "messages": HI[1:], "max_tokens": 7}],
    ],
)
def test_messages_as_json_and_plain_requests_to_other_apis_are_read(saved, content):
    (row,) = read_rows(saved(content))
    assert (row.messages, row.output_tokens) == (HI, 7)


@pytest.mark.parametrize(
    "prompt", ['{"name": "Ada", "role": "admin"}', '{"role": "user"} is valid JSON. Why?', "Explain error_code 404"]
)
def test_a_prompt_that_only_looks_like_another_form_is_sent(saved, prompt):
    for content in ([{"prompt": prompt, "role": "teacher", "options": {"A": "yes"}}], f"Hi\nWhy?\n{prompt}\n"):
        assert list(read_rows(saved(content)))[-1].texts == (prompt,)


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": NaN, "text": "a", "temperature": NaN, "top_k": 40.0, "seed": NaN}',
        "text,temperature,top_k,seed\na,NaN,40.0,nan\n",
    ],
)
def test_nan_is_a_missing_value(saved, content):
    (row,) = read_rows(saved(content))
    assert (row.texts, json.dumps(row.fields), row.unused) == (("a",), '{"top_k": 40}', ())


@pytest.mark.parametrize(
    "written",
    ["16/11/2023 18:15", "11/16/2023 6:15 PM", "16 Nov 2023 18:15", "16.11.2023 19:15 +01:00", "2023/11/16 18:15 UTC"],
)
def test_a_date_with_one_reading_is_read(saved, written):
    (row,) = read_rows(saved(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{written},8,8\n"))
    assert row.time_s == 1_700_158_500


@pytest.mark.parametrize("written", ["01/02/2024 10:00", "18:15", "16 Nov 18:15", "16/11/2023 18:15 IST"])
def test_a_date_with_several_readings_is_refused(saved, written):
    with pytest.raises(InputError, match=r"line 2: TIMESTAMP is .*write a number, or a time like"):
        list(read_rows(saved(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{written},8,8\n")))
