"""Result files of `vllm bench serve` and of SGLang's serving benchmark, as either side of a comparison."""

import json
from math import inf

import numpy as np
import pytest

from tests.support.runs import slowness, write_run
from txi_backend.errors import InputError
from txi_backend.measuring.compare.changes import Difference, compare
from txi_backend.measuring.reports.exports import export

COMMON = {"max_concurrency": 4, "duration": 50.0, "completed": 200, "request_throughput": 4.0, "mean_ttft_ms": 80.0}
COMMON |= {"total_input_tokens": 20000, "total_output_tokens": 10000, "output_throughput": 200.0}
VLLM = {"date": "20250102-030405", "backend": "vllm", "model_id": "acme/llm", "num_prompts": 200, **COMMON}
VLLM |= {"request_rate": "inf", "burstiness": 1.0}
SERVER = {"model_path": "acme/llm", "tp_size": 1, "random_seed": 1, "internal_states": [{"last_gen_throughput": 1.5}]}
SGLANG = {"backend": "sglang", "dataset_name": "random", "request_rate": inf, "server_info": SERVER, **COMMON}
SGLANG |= {"total_output_tokens_retokenized": 9990, "mean_e2e_latency_ms": 570.0, "median_e2e_latency_ms": 560.0}


@pytest.fixture
def compared(tmp_path):
    def compared(a, b):
        for name, results in ("a", a), ("b", b):
            (tmp_path / name).write_text("".join(json.dumps(result) + "\n" for result in results))
        return compare(tmp_path / "a", tmp_path / "b")

    return compared


OTHER_SET_UPS = [
    (VLLM, {"router": "prefix"}, Difference("router", None, "prefix")),
    (VLLM, {"total_gpus": "8"}, Difference("total_gpus", None, "8")),
    (VLLM, {"tool": "mine"}, Difference("metadata.tool", None, "mine")),
    (VLLM, {"max_num_seqs": 64}, Difference("max_num_seqs", None, 64)),
    (VLLM, {"burstiness": 0.5}, Difference("burstiness", 1.0, 0.5)),
    (VLLM, {"model_id": "acme/big"}, Difference("server.model", "acme/llm", "acme/big")),
    (SGLANG, {"dataset_name": "sharegpt"}, Difference("dataset_name", "random", "sharegpt")),
    (SGLANG, {"server_info": SERVER | {"tp_size": 2}}, Difference("server_info.tp_size", 1, 2)),
]


@pytest.mark.parametrize(("result", "change", "difference"), OTHER_SET_UPS)
def test_another_set_up_is_a_difference_and_no_repeat(compared, result, change, difference):
    assert compared([result], [result | change]).differences == [difference]
    with pytest.raises(InputError, match=f"are not repeats, since they differ in {difference.setting} "):
        compared([result, result | change], [result])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_result_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_text(json.dumps(VLLM))
    (tmp_path / "b").write_text(json.dumps(VLLM | {"site": "Zürich"}, ensure_ascii=False), encoding, newline="\r\n")
    comparison = compare(tmp_path / "a", tmp_path / "b")
    assert comparison.differences == [Difference("site", None, "Zürich")]
    assert {c.metric: c.b for c in comparison.changes}["ttft_ms.mean"] == 80


def test_other_lengths_are_no_repeat(compared):
    with pytest.raises(InputError, match=r"mean input length \(100 to 1000 tokens\)"):
        compared([VLLM, VLLM | {"total_input_tokens": 200_000}], [VLLM])


@pytest.mark.parametrize(
    ("result", "change"),
    [
        (VLLM, {"date": "20250103-000000", "run_number": 1, "failed": 0, "a_later_figure": 0.37}),
        (VLLM, {"num_prompts": 200.0, "completed": "200", "p99.9_ttft_ms": "150", "spec_decode_num_drafts": 7}),
        (SGLANG, {"server_info": SERVER | {"random_seed": 2, "internal_states": []}, "concurrency": 3.9}),
    ],
)
def test_what_changes_between_repeats_is_no_difference(compared, result, change):
    repeat = result | change | {"mean_ttft_ms": 90.0}
    assert compared([result], [repeat]).differences == []
    assert {c.metric: c.a for c in compared([result, repeat], [result]).changes}["ttft_ms.mean"] == 85


def test_a_setting_that_changes_with_the_load_is_listed_per_load(compared):
    sweep = [VLLM | {"replicas": "1"}, VLLM | {"replicas": "2", "max_concurrency": 8}]
    assert compared(sweep, sweep).differences == []
    assert compared(sweep, sweep[:1]).differences == [Difference("replicas", {"c=4": "1", "c=8": "2"}, "1")]


def test_secrets_in_metadata_differ_without_being_shown(compared):
    a, b = (VLLM | {"api_key": key} for key in ("first-secret", "second-secret"))
    assert compared([a], [b]).differences == [Difference("api_key", "***", "***")]
    with pytest.raises(InputError, match="api_key") as refusal:
        compared([a, b], [a])
    assert "secret" not in str(refusal.value).partition("differ in")[2]


def test_sglang_has_its_own_latency_advice_and_definitions(compared):
    comparison = compared([VLLM | {"median_e2el_ms": 280.0}], [SGLANG])
    assert {change.metric: change.change for change in comparison.changes}["latency_ms.p50"] == 1
    assert comparison.differences[0] == Difference("tool", "vllm bench serve", "sglang bench_serving")
    assert all(any(words in note for note in comparison.notes) for words in ("--output-details", "SGLang's client"))
    with pytest.raises(InputError, match="several tools"):
        compared([VLLM, SGLANG], [VLLM])


def test_sglangs_details_give_intervals_and_failures(compared):
    def detailed(slowdown, failed):
        seconds = 0.08 * slowdown * slowness(np.random.default_rng(0), 200)
        errors = ["refused" if number % 4 == 0 and failed else "" for number in range(200)]
        details = {"ttfts": list(seconds), "itls": [[0.01]] * 200, "output_lens": [2] * 200, "errors": errors}
        return SGLANG | details | {"mean_ttft_ms": 80 * slowdown, "completed": errors.count("")}

    changes = compared([detailed(1, failed=False)], [detailed(1.5, failed=True)]).changes
    assert {change.metric for change in changes if change.verdict == "worse"} >= {"ttft_ms.mean", "success_rate"}


def test_sglangs_embedding_results_generate_no_text(compared):
    with pytest.raises(InputError, match="generates text"):
        compared([SGLANG], [SGLANG | {"backend": "sglang-embedding", "output_throughput": 0.0}])


def test_a_list_of_results_is_read_like_lines(compared):
    assert compared([[VLLM, VLLM]], [VLLM]).changes == compared([VLLM, VLLM], [VLLM]).changes


def test_the_export_of_an_invalid_run_stays_invalid(tmp_path):
    (tmp_path / "b.json").write_text(export("vllm", [write_run(tmp_path / "b", fail_every=2)]))
    regressions = compare(write_run(tmp_path / "a"), tmp_path / "b.json").regressions(1)
    assert {change.metric for change in regressions} == {"valid"}


def test_a_replayed_trace_is_another_load(compared):
    with pytest.raises(InputError, match="A: concurrency 4; B: the trace's own pace"):
        compared([SGLANG], [SGLANG | {"request_rate": "trace"}])
