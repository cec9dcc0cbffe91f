from functools import partial
from pathlib import Path

from txi_backend.measuring.store.folder import save_report
from txi_backend.running.folder import holds_only, latest_folder
from txi_backend.running.trial import Trial
from txi_backend.running.variants import expand


def test_a_case_is_named_by_the_value_that_it_runs_with():
    cases = [{"workload.output_tokens": 8}, {"workload.no_stream": True}]
    variants = expand({"server": {"model": "m"}, "workload": {"output_tokens": 64}, "matrix": {"cases": cases}})
    assert [variant.label for variant in variants] == [
        "workload.output_tokens=8 workload.no_stream=null",
        "workload.output_tokens=64 workload.no_stream=true",
    ]


def test_resume_passes_over_a_newer_matrix_that_only_shares_a_variant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, c = expand({"server": {"model": "m"}, "matrix": {"workload.seed": [1, 2, 3]}})
    for name, variant in {"1/a": a, "1/b": b, "2/a": a, "2/c": c}.items():
        Path("txi-runs", name).mkdir(parents=True)
        save_report(Path("txi-runs", name), Trial(variant, None).report)
    assert latest_folder(partial(holds_only, [a, b])) == Path("txi-runs/1")
