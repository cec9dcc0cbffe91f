from pathlib import Path

from txi_backend.measuring.store.folder import save_report
from txi_backend.measuring.store.results import Report
from txi_backend.running.folder import latest_folder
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
    for name in ("1/a", "1/b", "2/a", "2/c"):
        Path("txi-runs", name).mkdir(parents=True)
        save_report(Path("txi-runs", name), Report(fingerprint=name[-1]))
    assert latest_folder({"a", "b"}, matrix=True) == Path("txi-runs/1")
