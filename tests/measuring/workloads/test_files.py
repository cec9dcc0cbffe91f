import gzip
import json
import os
import random
import tracemalloc

import pytest

from txi_backend.config.run import WorkloadConfig
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.entries import ROW_CHARACTERS
from txi_backend.measuring.workloads.rows import read_rows
from txi_backend.measuring.workloads.workload import check_workload

EXPECTED = [("Red, or café?", 8), ('Say "a;b"\non two lines', 1200)]
ROWS = [{"prompt": text, "output_tokens": tokens, "extra": {"key": [1]}} for text, tokens in EXPECTED]
CSV = 'prompt,output_tokens\n"Red, or café?",8\n"Say ""a;b""\non two lines",1200\n'
LAYOUTS = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS),
    "array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "csv": CSV,
    "objects over lines": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "array with NaN and hashes": json.dumps([{**row, "seed": float("nan"), "hash": 2**64 - 1} for row in ROWS]),
    "joined tables": CSV.replace(",8\n", ",8\nprompt,output_tokens\n"),
    "semicolons": 'prompt;output_tokens\nRed, or café?;8\n"Say ""a;b""\non two lines";1200',
    "tabs": 'Prompt\tOutput Tokens\nRed, or café?\t8\n"Say ""a;b""\non two lines"\t1200\n',
    "header case": CSV.replace("prompt,output_tokens", " PROMPT , Output_Tokens"),
    "titles": "Prompts for the demo,\nsep=,\n\n" + CSV.replace(",8\n", ",8\n,\n\n"),
}
SAVES = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def check(path):
    check_workload(WorkloadConfig(dataset=path))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_w7_a_file_as_people_save_it_gives_the_same_rows(saved, layout):
    for name, save in SAVES.items():
        rows = read_rows(saved(save(LAYOUTS[layout])))
        assert [(row.texts[0], row.output_tokens) for row in rows] == EXPECTED, name


@pytest.mark.parametrize("content", ['{"prompt": "a\u2028b\x85c"}\n', "a\u2028b\x85c\n"])
def test_w7_a_line_separator_inside_a_prompt_ends_no_row(saved, content):
    assert [row.texts for row in read_rows(saved(content))] == [("a\u2028b\x85c",)]


@pytest.mark.parametrize(
    "lines",
    [
        ["[INST] Name a fish [/INST]", "{name} is a fish"],
        ["Tell me which of these is the odd one out, text, image, or sound", "Yes, or no?"],
        ["Name a fish", "Identify the author, text, and date", "Compare cats, dogs, and fish"],
        ["Define input, context, and query", "Name red, green, or blue"],
        ["\x1b[31mError\x1b[0m means what?", "Name a fish. " * 20 + "Why?"],
        ["Name a fish", "question", '"Quoted", he said'],
    ],
)
def test_prose_is_not_mistaken_for_json_or_a_table(saved, lines):
    assert [row.texts[0] for row in read_rows(saved("\n".join(lines)))] == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: the row is not valid JSON"),
        ('{"prompt": "a"}\n{"prompt": "b\n{"prompt": "c"}\n', "line 2: the row is not valid JSON"),
        ("{'prompt': 'a'}\n", "line 1: the row is not valid JSON"),
        ('{"prompt": "a"}\n{"promt": "b"}\n', "line 2: the row has 'promt', but no prompt.*LiteLLM.*--column"),
        ('{"prompt": "a"}\n7\n', "line 2: 7 is not a row"),
        ('{"prompt": {"a": 1}}', "line 1: prompt is .* not text"),
        ('{"prompt": "a", "output_tokens": true}', "line 1: output_tokens is True"),
        ('{"prompt": "a", "output_tokens": 1e999}', "line 1: output_tokens is inf"),
        ('{"input_length": 99999999999}', "line 1: input_length is above the limit"),
        ('[\n{"prompt": "a"},\n{"messages": [{"content": "b"}]}\n]', "line 3: the message .* needs a role"),
        ('[\n{"prompt": "a"},\n', "line 2: the file ends inside its JSON"),
        ('Title\n\nprompt,output_tokens\n"a\nb",1\nRed, or blue,8\n', "line 6: 3 cells under 2 columns"),
        ('prompt,output_tokens\na,1\n"b,2\nc,3\n', "line 3: its quotes do not pair up"),
        ('{"prompt": "a", "stop": ' + "[" * 32 + "]" * 32 + "}", "line 1: .* deeper than the limit of 32"),
        pytest.param('{"x": ' + "[" * 10**6, "line 1: .* nested too deeply", id="deep"),
    ],
)
def test_w7_a_bad_row_is_named_by_file_and_line(saved, content, message):
    with pytest.raises(InputError, match=r"data\.txt, " + message):
        check(saved(content))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.jsonl", "it is empty"),
        ("[]", "a.json", "it is empty"),
        ('{"prompt": ""}', "a.jsonl", "1 with no input"),
        ("name,age\nAda,36\n", "a.csv", "no column .* has a known name.*Langfuse.*--column"),
        (f"```json\n{json.dumps(ROWS)}\n```", "a.json", "a code block of Markdown"),
        (f"```csv\n{CSV}```\n", "a.csv", "a code block of Markdown"),
        (b"PAR1\x15\x04", "a.parquet", "is a Parquet file"),
        (b"\x7fELF\x02\x01\x01" + bytes(57), "a.bin", "is not text"),
        ("version https://git-lfs.github.com/spec/v1\n", "a.json", "Git LFS pointer"),
        (gzip.compress(b"a prompt\n" * 99, mtime=0)[:-9], "a.gz", "cut short or damaged"),
    ],
)
def test_a_file_that_is_no_dataset_is_explained(saved, content, name, message):
    with pytest.raises(InputError, match=message):
        check(saved(content, name))


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in {"absent": "does not exist", ".": "is a folder", "pipe": "is a pipe"}.items():
        with pytest.raises(InputError, match=message):
            check(tmp_path / name)


@pytest.mark.parametrize("start", ["a\n", '{"prompt": "a"}\n{"prompt": "', 'prompt,id\n"a,'])
def test_an_endless_row_is_refused_at_the_limit(saved, start):
    block = gzip.compress(b"a" * 2**20)
    path = saved(gzip.compress(start.encode()) + block * 4096)  # 4 GiB once unpacked
    with pytest.raises(InputError, match=f"line 2: the row is longer than the limit of {ROW_CHARACTERS:,}"):
        check(path)


@pytest.mark.slow
def test_a_large_array_on_one_line_is_read_as_a_stream(opened, saved):
    row = {"conversations": [{"from": "human", "value": "word" * 2500}, {"from": "gpt", "value": "é " * 9}]}
    path = saved(json.dumps([row] * 1200))
    opened(dataset=saved(json.dumps([row]), "small.json"), family=None)  # The libraries are loaded only once.
    tracemalloc.start()
    try:
        workload = opened(dataset=path, family=None)
        assert sum(prompt.output_tokens for prompt in workload.take(1200)) == 9 * 1200
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize("layout", ["{}\n{}\n", "[{},\n{}]"])
def test_rows_and_lines_survive_any_cut_of_a_long_line(saved, layout):
    end = '\\u00e9 \\"b\\"", "output_tokens": 12, "temperature": -1.5e3}'
    for cut in range(0, len(end) + 3, 3):
        start = "a" * (2**15 - 13 - cut)
        rows = read_rows(saved(layout.format(*['{"prompt": "' + start + end] * 2)))
        expected = [(line, (start + 'é "b"',), 12, {"temperature": -1500}) for line in (1, 2)]
        assert [(row.line, row.texts, row.output_tokens, row.fields) for row in rows] == expected


@pytest.mark.parametrize("layout", ["jsonl", "array", "csv"])
def test_a_corrupted_file_loads_or_is_refused_but_never_crashes(saved, layout):
    rng, outcomes = random.Random(layout), set()
    for _ in range(150):
        data = bytearray(LAYOUTS[layout].encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 4)] = bytes([rng.choice(b'{}[]",:\n\r\\0-e.\xff\x00')])
        try:
            outcomes.add(check(saved(bytes(data))))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {None, "refused"}
