from pathlib import Path

import pytest

from tests.support.runs import HOSTILE, write_matrix, write_nights, write_run
from tests.support.scripted import Scripted
from txi_backend import InputError, benchmark, load_report, load_reports

SHORT = {"requests": 4, "concurrency": 1, "warmup": 0, "output_tokens": 2}


def test_reports_load_from_any_folders_oldest_first(tmp_path):
    nights = write_nights(tmp_path / "nights")
    write_matrix(tmp_path / "matrix")
    assert [report.label for report in load_reports(tmp_path / "nights")] == [f"night {n}" for n in range(1, 11)]
    assert len(load_reports(tmp_path)) == 14 and len(load_reports(nights[:2], str(nights[1]))) == 2
    with pytest.raises(InputError, match="does not exist"):
        load_reports(tmp_path / "absent")


def test_frames_hold_the_stages_and_the_requests_of_a_moved_run(tmp_path):
    report = load_report(
        write_run(tmp_path / "a", fail_every=10, variant={"server.dtype": "half"}).rename(tmp_path / "b")
    )
    stages, requests = report.to_frame(), report.to_frame("requests")
    assert list(stages["load.concurrency"]) == [1, 8] and list(stages["ttft_ms.p50"]) == pytest.approx([100, 200])
    assert len(requests) == 100 and set(requests["variant.server.dtype"]) == {"half"}
    assert list(requests.groupby("load.concurrency").ttft_ms.median()) == pytest.approx([100, 200])
    assert requests.ttft_ms.isna().sum() == requests.error.notna().sum() == 10
    with pytest.raises(InputError, match="'stages' or per 'requests'"):
        report.to_frame("turns")


def test_a_report_shows_itself_briefly_and_as_inert_html(tmp_path):
    assert repr(load_report(write_run(tmp_path / "a"))).startswith("<Report: acme/llm (tgi 3.3.6), 2 stages.")
    report = load_report(write_run(tmp_path / "b", model=HOSTILE))
    html = report._repr_html_()
    assert "<table>" in html and "<img" not in html and "\x1b" not in html + repr(report) and len(repr(report)) < 250


def test_a_list_is_a_dataset_and_is_kept_apart_from_its_run(tmp_path):
    rows = ["caf\u00e9\nsecond line", {"prompt": "a row"}, [{"role": "user", "content": "a chat"}], "123"]
    with Scripted(api="openai") as server:
        report = benchmark(server.url, dataset=rows, out=tmp_path, **SHORT)
        sent = {call.json["messages"][0]["content"] for call in server.calls[-4:]}
        in_memory = benchmark(server.url, dataset=["hello"], label=7, **SHORT)
    assert report.passed and sent == {rows[0], "a row", "a chat", "123"} and in_memory.label == "7"
    kept = Path(report.config["workload"]["dataset"])
    assert kept.stat().st_mode & 0o077 == 0 and not list(tmp_path.glob("dataset-*"))
    with pytest.raises(InputError, match="run it with `out`"):
        in_memory.to_frame("requests")


@pytest.mark.parametrize(
    ("rows", "message"), [([], "empty"), (["a", None], r"dataset\[1\]"), (["\ud800"], "surrogate")]
)
def test_a_list_that_is_no_dataset_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        benchmark("http://127.0.0.1:9", dataset=rows)
