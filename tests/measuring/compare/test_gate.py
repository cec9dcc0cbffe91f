"""A candidate that did not do all that the baseline did is a regression, whatever its figures."""

import pytest
from typer.testing import CliRunner

from tests.support.runs import write_run
from txi_backend.cli.app import app
from txi_backend.errors import InputError
from txi_backend.measuring.compare.changes import compare_all
from txi_backend.measuring.reports.comparison import gate
from txi_backend.measuring.store.records import StageLoad

BOTH = [(1, [1] * 50), (2, [1] * 50)]
CRASHED = {"complete": False, "valid": False, "error": "out of memory"}
SEARCH = {"slo": ["ttft.p50<1s"], "load": {"search": True}}


def verdict(a, b):
    return gate(compare_all(a, b, gated=True), 0.05, strict=False)


@pytest.mark.parametrize(
    ("stages", "fault", "reason"),
    [
        ([], CRASHED, "measured nothing (out of memory)"),
        (BOTH, CRASHED, "did not finish: out of memory"),
        (BOTH, {"fail_every": 2}, "not valid"),
        (BOTH[:1], {}, "did not run concurrency 2"),
        ([(4, [1] * 50)], {}, "no load is in both"),
        (BOTH, {"job": "embed"}, "generates text"),
    ],
)
def test_a_run_that_did_less(tmp_path, stages, fault, reason):
    found = verdict(write_run(tmp_path / "a", BOTH), write_run(tmp_path / "b", stages, **fault))
    assert (found.tone, found.headline) == ("bad", "Regression") and reason in found.detail


@pytest.mark.parametrize("names", [["x"], ["x", "new"], ["other", "new"]])
def test_a_matrix_that_lacks_a_variant(tmp_path, names):
    for side, own in ("a", ["x", "y"]), ("b", names):
        for name in own:
            write_run(tmp_path / side / name, BOTH, variant={"name": name})
    assert verdict(tmp_path / "a", tmp_path / "b").headline == "Regression"


def test_searches_may_differ_in_their_loads_but_must_find_a_capacity(tmp_path):
    a = write_run(tmp_path / "a", BOTH, **SEARCH, capacity=StageLoad(2))
    b = write_run(tmp_path / "b", [BOTH[0], (3, [1] * 50)], **SEARCH, capacity=StageLoad(3))
    assert verdict(a, b).tone == "good"
    assert "at no load" in verdict(a, write_run(tmp_path / "c", BOTH, **SEARCH)).detail


def test_only_the_candidates_crash_is_a_regression(tmp_path):
    good, crashed = write_run(tmp_path / "a", BOTH), write_run(tmp_path / "b", [], **CRASHED)
    done = CliRunner().invoke(app, ["compare", str(good), str(crashed), "--fail-on-regression", "5%"])
    assert done.exit_code == 1 and "Regression" in done.output
    with pytest.raises(InputError, match="measured nothing"):
        verdict(crashed, good)
