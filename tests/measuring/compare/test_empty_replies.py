"""Replies without a token, which other tools count as successes."""

import json

import pytest

from tests.measuring.compare.test_serving_results import SGLANG, VLLM
from txi_backend.measuring.compare.other_tools import read_other_tool


def read(tmp_path, result):
    (tmp_path / "result.json").write_text(json.dumps(result))
    return read_other_tool(tmp_path / "result.json")


def detailed(base, ttft_s, length, error=""):
    """150 replies of 50 tokens with a TTFT of 80 ms, after 50 others."""
    result = base | {"ttfts": [ttft_s] * 50 + [0.08] * 150, "output_lens": [length] * 50 + [50] * 150}
    result |= {"itls": [[]] * 50 + [[0.01] * 49] * 150, "errors": [error] * 50 + [""] * 150}
    return result | {"mean_ttft_ms": 60 + ttft_s * 250, "total_output_tokens": sum(result["output_lens"])}


@pytest.mark.parametrize(
    "result",
    [
        detailed(VLLM, 0.0, 0),
        detailed(VLLM, 0.004, 0),
        detailed(VLLM, 0.0, 1),
        detailed(VLLM, 0.0, 0, "Internal Server Error"),
        detailed(VLLM, 0.0, 0) | {"itls": None},
        detailed(SGLANG, 0.0, 50),
    ],
    ids=["no chunk", "only a role", "no tokenizer", "an error", "no gaps", "the length that was asked for"],
)
def test_empty_replies_are_failures_and_in_no_figure(tmp_path, result):
    side = read(tmp_path, result | {"output_throughput": result["total_output_tokens"] / 50})
    values = {name: figure.value for name, figure in side.stages[0].figures.items()}
    expected = {"ttft_ms.mean": 80, "success_rate": 0.75}
    expected |= {"throughput.requests_per_s": 3, "throughput.output_tokens_per_s": 150}
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    assert "50 requests with no token" in side.notes[-1]


def test_failures_that_the_tool_counted_leave_its_figures_alone(tmp_path):
    side = read(tmp_path, detailed(VLLM, 0.0, 0) | {"completed": 150, "failed": 50, "mean_ttft_ms": 81.0})
    assert (side.stages[0].figures["ttft_ms.mean"].value, side.notes) == (81, [])


@pytest.mark.parametrize(
    "result",
    [
        VLLM | {"median_ttft_ms": 0.0},
        VLLM | {"total_output_tokens": 90},
        SGLANG | {"total_output_tokens_retokenized": 0},
    ],
)
def test_empty_replies_that_cannot_be_taken_out_make_a_result_invalid(tmp_path, result):
    side = read(tmp_path, result)
    assert not side.stages[0].valid and "empty replies" in side.notes[-1]
