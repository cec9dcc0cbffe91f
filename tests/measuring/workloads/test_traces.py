import pytest
from msgspec.structs import replace

from txi_backend.config.run import WorkloadConfig
from txi_backend.errors import InputError
from txi_backend.measuring.workloads import rows as rows_module
from txi_backend.measuring.workloads.facts import dataset_facts
from txi_backend.measuring.workloads.rows import read_rows
from txi_backend.measuring.workloads.workload import check_workload, constrains_output, expects_structure, offers_tools

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"


def mooncake(timestamp, length, blocks=()):
    return {"timestamp": timestamp, "input_length": length, "output_length": 8, "hash_ids": list(blocks)}


@pytest.mark.parametrize(
    ("content", "due_s"),
    [
        ([mooncake(0, 300), mooncake(1500, 300)], 1.5),
        ([mooncake(1_700_000_000, 300), mooncake(1_700_000_001.5, 300)], 1.5),
        ([mooncake(1_700_000_000 * 10**9, 300), mooncake(17_000_000_015 * 10**8, 300)], 1.5),
        (AZURE + "1700000000000,300,8\n1700000001500,300,8\n", 1.5),
        ("timestamp,input_length,output_length\n0,300,8\n1500,300,8\n", 1.5),
        (BURST + "0,GPT-4,300,8,308,API log\n1500,GPT-4,300,8,308,API log\n", 1500),
        ("Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n5,,2,300,8\n1505,a,3,300,8\n", 1500),
        ("Timestamp;Request tokens;Response tokens\n0;300,0;8\n1,5;300;8.0\n", 1.5),
        (AZURE + "2023-01-02 23:59:59.1234560,300,8\n2023-01-03 00:00:00.6234560,300,8\n", 1.5),
        (AZURE + "2024-05-10 00:00:00.009930+00:00,300,8\n2024-05-10 02:00:01.509930+02:00,300,8\n", 1.5),
    ],
)
def test_w9_each_trace_is_replayed_in_its_own_unit(opened, saved, count, content, due_s):
    prompts = list(opened(dataset=saved(content)).trace())
    assert [prompt.due_s for prompt in prompts] == [0, pytest.approx(due_s, abs=1e-5)]
    assert [(count(p.texts[0]), p.input_tokens, p.output_tokens) for p in prompts] == [(300, 300, 8)] * 2


def test_aiperf_rows_bring_their_own_text_and_delays(opened, saved):
    rows = [{"timestamp": 1000, "text_input": "a", "session_id": "s"}, {"delay": 250, "text_input": "b"}]
    assert [(p.texts, p.due_s) for p in opened(dataset=saved(rows)).trace()] == [(("a",), 0), (("b",), 0.25)]


def test_equal_leading_hash_ids_share_exactly_those_blocks(opened, saved, tokenizers):
    rows = [mooncake(0, 1300, [0, 1, 2]), mooncake(1, 1100, [0, 1, 3]), mooncake(2, 600, [0, 4]), mooncake(3, 9, [5])]
    workload = opened(dataset=saved(rows))
    first, *others = [tokenizers()[0].encode(p.texts[0]).ids for p in [*workload.take(5), next(workload.trace())]]
    assert [len(ids) for ids in others] == [1100, 600, 9, 1300, 1300]
    shared = [next(i for i, (a, b) in enumerate(zip(first, ids, strict=False)) if a != b) for ids in others]
    assert shared == [1024, 512, 1, 1, 1]  # a second lap, or a replay, shares only the special token
    assert workload.reused == 0


def test_w8_a_failed_request_in_a_trace_is_skipped_and_counted(opened, saved):
    workload = opened(dataset=saved(BURST + "0,GPT-4,300,0,300,API log\n4,GPT-4,0,0,0,API log\n9,GPT-4,30,8,38,x\n"))
    assert [(prompt.input_tokens, prompt.due_s) for prompt in workload.trace()] == [(30, 0)]
    assert "1 with 0 output tokens; 1 with 0 input tokens" in workload.warnings[0].message


def test_rows_out_of_order_are_replayed_in_order_of_time(opened, saved):
    workload = opened(dataset=saved([mooncake(3000, 30), mooncake(1000, 10), mooncake(2000, 20)]))
    assert [(prompt.due_s, prompt.input_tokens) for prompt in workload.trace()] == [(0, 10), (1, 20), (2, 30)]


def test_replay_needs_times(opened, saved):
    with pytest.raises(InputError, match="line 2: replay needs a timestamp"):
        opened(dataset=saved([mooncake(0, 10), {"prompt": "a", "timestamp": "yesterday"}])).trace()
    with pytest.raises(InputError, match="--dataset"):
        opened().trace()


@pytest.mark.parametrize("cell", ["1024", '"1,024"', "1.024", "1 024", "1024.0", '"1,024.00"', "1.024e3"])
def test_a_count_may_be_spelled_as_spreadsheets_do(opened, saved, cell):
    assert next(opened(dataset=saved(f"{AZURE}0,{cell},8\n")).take(1)).input_tokens == 1024


@pytest.mark.parametrize("row", ["0,8.000,8", '"1,500",8,8', "01/02/2024 10:00,8,8", "0,8.5,8", "0,-8,8", "0,8,many"])
def test_a_value_that_is_ambiguous_or_wrong_is_named_not_guessed(opened, saved, row):
    with pytest.raises(InputError, match=r"data\.txt, line 3: \w+ is '"):
        opened(dataset=saved(f"{AZURE}0,8,8\n{row}\n"))


def test_a_trace_row_is_the_same_inside_an_envelope(saved):
    rows = [mooncake(0, 300), mooncake(1.5, "1,024", [1, 2]), mooncake(2, 0), {**mooncake(3, 9), "output_length": None}]
    short = list(read_rows(saved(rows)))
    assert short == [replace(row, format=short[0].format) for row in read_rows(saved([{"body": row} for row in rows]))]
    assert [row.input_tokens for row in short] == [300, 1024, 0, 9]


def test_a_dataset_is_scanned_once_for_all_its_facts_and_again_when_it_changes(saved, monkeypatch):
    scans, read = [], rows_module.entries
    monkeypatch.setattr(rows_module, "entries", lambda *given: scans.append(given) or read(*given))
    config = WorkloadConfig(dataset=saved([mooncake(0, 9, [1]), mooncake(1, 9, [1])]))
    check_workload(config)
    assert not (offers_tools(config) or constrains_output(config) or expects_structure(config))
    assert dataset_facts(config.dataset).shares_blocks and len(scans) == 1
    saved([{"prompt": "Hi", "tools": [{"name": "fan"}]}])
    assert offers_tools(config) and constrains_output(config) and expects_structure(config) and len(scans) == 2


def test_a_long_trace_is_read_in_full_only_once_before_the_load(opened, saved, monkeypatch):
    monkeypatch.setattr("txi_backend.measuring.workloads.facts.CHECKED_ROWS", 2)
    path = saved([mooncake(0, 0), mooncake(1, 0), mooncake(2, 9), mooncake(3, -1)])
    check_workload(WorkloadConfig(dataset=path))
    with pytest.raises(InputError, match="line 4"):
        opened(dataset=path)
