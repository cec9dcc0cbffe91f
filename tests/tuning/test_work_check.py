"""How a tune holds its set-ups to the same work, and which of them need their answers checked."""

import pytest

from tests.measuring.compare.test_same_work import run
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.checks import check_work
from txi_backend.tuning.space import SearchSpace, needs_check

SPACE = SearchSpace("vllm")
WIDE, FP8 = {"server.max_batch_tokens": 16384}, {"server.quantize": "fp8"}


def outcomes(default_report, report, settings=WIDE, **fields):
    default, entry = TuneTrial({}, StageLoad(4), number=1), TuneTrial(settings, StageLoad(4), number=2, **fields)
    check_work(entry, [default], {1: default_report, 2: report}, SPACE)
    return default.outcome, entry.outcome


@pytest.mark.parametrize(
    "fault", [{"input_tokens": 12}, {"output_tokens": 3, "finish_reason": "stop"}, {"error": "aborted", "every": 400}]
)
def test_a_set_up_that_did_less_than_the_default_is_rejected(fault):
    assert outcomes(run("default"), run("other", **fault)) == ("measured", "rejected")


def test_a_failure_in_the_burst_counts():
    assert outcomes(run("default"), run("other"), burst_error="HTTP 500") == ("measured", "rejected")


@pytest.mark.parametrize(("settings", "fate"), [(WIDE, "rejected"), (FP8, "measured")])
def test_a_default_that_cut_inputs_gives_way_to_the_same_model_reading_them(settings, fate):
    assert outcomes(run("default", input_tokens=12), run("other"), settings) == (fate, "measured")


def test_only_another_model_precision_or_unknown_flag_needs_a_reference():
    same = WIDE | {"server.num_shard": 2, "server.engine": "sglang", "server.dtype": None}
    other = FP8 | {"server.model": "b", "server.kv_cache_dtype": "fp8", "server.engine_args.quantization": "awq"}
    assert not needs_check(SPACE.candidate_of(same))
    assert all(needs_check(SPACE.candidate_of(same | {key: value})) for key, value in other.items())
