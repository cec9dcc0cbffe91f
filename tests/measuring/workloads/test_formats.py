import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from txi_backend.config.run import WorkloadConfig
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.rows import read_rows
from txi_backend.measuring.workloads.survey import count_tokens
from txi_backend.measuring.workloads.workload import constrains_output

OPENAI = {"dialect": "openai"}
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "fan"}}]


def warned(workload, code="parts_left_out"):
    return "".join(notice.message for notice in workload.warnings if notice.code == code)


@pytest.mark.parametrize("tools", [TOOLS, json.dumps([{"name": "fan"}])])
def test_a_rows_fields_are_sent_and_the_rest_is_named(opened, saved, tools):
    path = saved([{"prompt": "Hi", "tools": tools, "stop": ["."], "model": "other", "n": 2, "seed": "oak"}])
    workload = opened(dataset=path, server=OPENAI)
    (prompt,) = workload.take(1)
    assert (workload.api, prompt.fields, prompt.input_tokens) == ("chat", {"tools": TOOLS, "stop": ["."]}, None)
    assert "'model'" in warned(workload) and "'n', 'seed', which txi does not use" in warned(workload)
    assert "'tools', which" in warned(opened(dataset=path, server=OPENAI, api="completions"))
    assert constrains_output(WorkloadConfig(dataset=path))
    assert not constrains_output(WorkloadConfig(dataset=saved([{"prompt": "Hi", "tools": []}])))


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"instruction": "Who?", "context": "Ada wrote."}, "Ada wrote.\n\nWho?"),
        ({"input": "Who?", "context": "Ada wrote."}, "Ada wrote.\n\nWho?"),
        ({"question": "Who?", "system_prompt": "Be brief."}, "Be brief.\n\nWho?"),
    ],
)
def test_what_stands_beside_a_question_is_sent(opened, saved, row, text):
    workload = opened(dataset=saved([row]))
    assert (next(workload.take(1)).texts, workload.warnings) == ((text,), [])


@pytest.mark.parametrize(
    ("row", "later"),
    [
        ({"turns": ["Hi", "More"]}, True),
        ({"conversations": [*HI, {"from": "gpt", "value": "Yes"}, *HI]}, True),
        ({"messages": [{"role": "user", "content": "Hi"}]}, False),
    ],
)
def test_later_turns_are_named(opened, saved, row, later):
    workload = opened(dataset=saved([row]))
    assert (next(workload.take(1)).messages, "later turns" in warned(workload)) == (HI, later)


def test_a_part_may_hold_its_text_under_value(saved):
    (row,) = read_rows(saved([{"messages": [{"role": "user", "content": [{"type": "text", "value": "Hi"}]}]}]))
    assert row.messages[0]["content"] == [{"type": "text", "text": "Hi"}]


def test_one_column_saved_with_semicolons(saved):
    rows = read_rows(saved('prompt\nRed, or blue?\n"a;b"\n', "a.csv"))
    assert [row.texts for row in rows] == [("Red, or blue?",), ("a;b",)]


def test_a_trace_in_seconds_with_small_blocks(opened, saved):
    rows = [{"timestamp": t, "input_length": 64, "hash_ids": [0, n, n + 1, n + 2]} for t, n in [(0.5, 1), (2, 5)]]
    with pytest.raises(InputError, match=r"line 1: .*timestamp_s or timestamp_ms"):
        opened(dataset=saved(rows)).trace()
    first, second = opened(dataset=saved([{**row, "parent_chat_id": -1} for row in rows]), family=None).trace()
    same = [a == b for a, b in zip(first.texts[0].split(), second.texts[0].split(), strict=True)]
    assert (second.due_s, same.index(False)) == (1.5, 16)


def test_vidurs_trace(opened, saved):
    path = saved("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,40,5\n0.25,64,9\n")
    assert [(p.due_s, p.input_tokens, p.output_tokens) for p in opened(dataset=path).trace()][1] == (0.25, 64, 9)


def test_parquet_is_read_or_its_extra_is_named(opened, tmp_path, monkeypatch):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"messages": [HI], "max_tokens": [8]}), path)
    assert [(p.messages, p.output_tokens) for p in opened(dataset=path).take(2)] == [(HI, 8)] * 2
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"txi-backend\[parquet\]"):
        opened(dataset=path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_accent_is_read_and_a_code_page_is_named(opened, saved, encoding):
    path = saved(("a" * 99_999 + "\ncafé\n").encode(encoding))
    assert list(read_rows(path))[1].texts == ("café",)
    assert bool(warned(opened(dataset=path, family=None), "assumed_encoding")) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "start", ["“naïve”\n", "naïve\r", "名前\r\n", "a" * 2**20 + "\n"], ids=["quotes", "accent", "kanji", "late"]
)
def test_a_byte_of_another_encoding_is_refused_with_its_line(opened, saved, start):
    with pytest.raises(InputError, match=r"data\.txt, line 2: the byte 0x.*save it as UTF-8"):
        opened(dataset=saved(start.encode() + "café\n".encode("cp1252")), family=None)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Παρακαλώ συνοψίστε", "cp1253"),
        ("Proszę streścić ten artykuł", "cp1250"),
        ("名前を教えて", "shift_jis"),
        ("请介绍一下你自己", "gbk"),
        ("안녕하세요", "euc_kr"),
        ("Привет, мир", "cp1251"),
    ],
)
def test_a_file_in_another_script_and_code_page_is_refused(saved, text, encoding, rows):
    with pytest.raises(InputError, match=r"line 1: .*save it as UTF-8"):
        list(read_rows(saved(f"{text}\n".encode(encoding) * rows, "a.txt")))


@pytest.mark.parametrize(
    "text", ["Perché è così?", "Mañana", "naïve", "É você?", "De gauche à droite", "£5", "© 2024", "½ + ¾", "a\xa0b"]
)
def test_a_short_western_file_is_not_taken_for_another_code_page(saved, text):
    assert [row.texts for row in read_rows(saved(f"{text}\n".encode("cp1252")))] == [(text,)]


@pytest.mark.parametrize(
    "late", ["café".encode(), "“so”".encode(), "🙂".encode(), "Привет".encode("cp1251")], ids=bytes.hex
)
def test_a_western_file_that_changes_its_encoding_late_is_refused(saved, late):
    with pytest.raises(InputError, match=r"line 3: .*save it as UTF-8"):
        list(read_rows(saved("café\n".encode("cp1252") + b"a" * 2**20 + b"\n" + late + b"\n")))


@pytest.mark.parametrize("data", [b"Name a fish\r\n\x1a", b"Name a fish\n\x1b[31mred\x1b[0m\n"], ids=["dos", "colour"])
def test_a_short_file_with_a_control_character_is_still_text(saved, data):
    assert next(read_rows(saved(data))).texts == ("Name a fish",)


def test_a_file_that_goes_on_in_utf_8_is_refused(saved):
    with pytest.raises(InputError, match=r"line 1: .*save it as UTF-8"):
        list(read_rows(saved("café\n".encode("cp1252") + "café\n".encode())))


@pytest.mark.parametrize(
    ("rows", "is_total"),
    [
        ("Hi,8\nHo,9\nTotal,17", True),
        ("Hi,8\nHo,\nHa,9\n\nGesamtergebnis,17\n,\n", True),
        ('Hi,1000\nHo,9\nHa,9\n合計,"1,018"', True),
        ("Hi,8\nHo,9\nSumme,17", True),
        ("Hi,8\nHo,9\nSummarize this,17", False),
        ("One,10\nTwo,20\nThree,30", False),
        ("Hi,8\nHo,8\nHa,8\nName a large fish,24", False),
        ("Hi,8\nHo,8\nHa,8\nHe,24\nHu,8", False),
        ("Hi,8\nHo,9\nTotal,8", False),
    ],
)
def test_a_closing_row_of_sums_is_no_prompt(saved, rows, is_total):
    *above, last = read_rows(saved(f"prompt,output_tokens\n{rows}", "a.csv"))
    assert not any(row.skipped for row in above) and (last.skipped == "with a spreadsheet's totals") == is_total


def test_a_closing_row_of_sums_is_no_request_of_a_trace(saved):
    rows = read_rows(saved("name,input_tokens,output_tokens\na,10,1\nb,20,1\nc,40,2\nSum,70,4\n", "a.csv"))
    assert [row.input_tokens for row in rows if not row.skipped] == [10, 20, 40]


def test_labels_are_named_in_the_description_and_other_columns_in_a_warning(opened, saved, said):
    row = {"prompt": "Hi", "question_id": 7, "Category": "chat"}
    assert not opened(dataset=saved([row])).warnings
    assert said[-1].endswith("labels that are not sent: 'Category', 'question_id'")
    assert "left out: 'grid', which" in warned(opened(dataset=saved([{**row, "grid": "x o x"}])))


def test_a_long_text_is_counted_in_pieces_to_the_same_sum(tokenizers, count):
    texts = ["a b", "the class of the object " * 12_000, "c"]
    assert count_tokens(tokenizers()[0], texts) == [count(text, specials=False) for text in texts]
