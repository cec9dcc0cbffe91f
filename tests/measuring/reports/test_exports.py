import csv
import io
import json

import pytest
from markdown_it import MarkdownIt

from tests.support.runs import HOSTILE, write_matrix, write_run
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.reports.exports import export
from txi_backend.measuring.store.folder import RECORDS, load_report

TWO_SPEEDS = [(1, [1, 3] * 10)]


def lines(format, *folders):
    return [json.loads(line) for line in export(format, folders).splitlines()]


def table(*folders):
    return list(csv.DictReader(io.StringIO(export("csv", folders))))


def test_markdown_of_a_matrix_opens_with_the_ranking(tmp_path):
    html = MarkdownIt().enable("table").render(export("markdown", write_matrix(tmp_path)))
    assert html.index("Best within the SLO: quantize=fp8") < html.index("CUDA out of memory") < html.index("<table>")
    assert html.count("<table>") == 1 + 3 * 4


@pytest.mark.parametrize("name", [HOSTILE, "# a", "1. a", "- a", "**a** _b_ ~~c~~ ![d](e) &lt; \\", "a\n\n# b\n```"])
def test_hostile_text_stays_text_in_markdown(tmp_path, name):
    def parsed(text, folder):
        runs = [
            write_run(folder / "a\n```\n<b>", model=text, warnings=[Notice("x", text)]),
            write_run(folder / "b", [], error=text),
        ]
        tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(export("markdown", runs))
        return [inner for token in tokens for inner in token.children or [token]]

    hostile, tame = parsed(name, tmp_path / "hostile"), parsed("tame", tmp_path / "tame")
    assert [token.type for token in hostile] == [token.type for token in tame]
    expected = " ".join(name.split()).replace("\x1b", "\\x1b").replace("@", "@\u200b")
    assert expected in [token.content for token in hostile]


def test_csv_has_a_row_a_stage_and_one_for_a_failed_run(tmp_path):
    folders = write_matrix(tmp_path)
    rows = table(*folders)
    assert [row["variant.server.quantize"] for row in rows] == ["awq"] * 3 + ["fp8"] * 3 + ["gptq"] + ["none"] * 3
    assert float(rows[4]["ttft_ms.p99"]) == load_report(folders[1]).stages[1].ttft_ms.p99
    assert (rows[4]["slo_met"], rows[4]["load.concurrency"], rows[4]["load.rate"]) == ("true", "8", "")
    assert "out of memory" in rows[6]["error"]


@pytest.mark.parametrize("name", [HOSTILE, "+1", "-1+1", "@SUM(1)", "\t=1", " \n=1"])
def test_csv_cells_are_never_formulas(tmp_path, name):
    (row,) = table(write_run(tmp_path, [], model=name, error=name, variant={"server.model": name}))
    assert [row[column][0] for column in ("model", "error", "variant.server.model")] == ["'"] * 3


def test_json_is_each_report_on_a_line(tmp_path):
    folders = write_matrix(tmp_path)
    assert lines("json", *folders) == [json.loads((folder / "report.json").read_text()) for folder in folders]


def test_vllm_layout(tmp_path):
    (result,) = lines("vllm", write_run(tmp_path, TWO_SPEEDS))
    expected = {"date": "20250102-030405", "model_id": "acme/llm", "request_rate": "inf", "max_concurrency": 1}
    assert expected.items() <= result.items()
    expected = {"completed": 20, "duration": 7.2, "output_throughput": 25, "total_token_throughput": 820 / 7.2}
    expected |= {"mean_ttft_ms": 200, "std_ttft_ms": 100, "p99_tpot_ms": 30, "std_itl_ms": 10, "mean_e2el_ms": 360}
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=0.005)


def test_optimum_layout(tmp_path):
    (result,) = lines("optimum", write_run(tmp_path, TWO_SPEEDS, load={"price_per_hour": 1}))
    assert list(result) == ["load_model", "first_generate", "generate", "prefill", "decode"]
    assert result["load_model"]["latency"]["values"] == [12.5]
    latency = result["prefill"]["latency"]
    assert [latency[key] for key in ("count", "total", "mean", "stdev", "stdev_")] == pytest.approx(
        [20, 4, 0.2, 0.1, 50]
    )
    assert result["decode"]["throughput"] == {"unit": "tokens/s", "value": pytest.approx(8 / 0.16)}
    assert result["generate"]["memory"]["max_global_vram"] == 2**34 / 1e6


def test_embedding_layouts_have_no_output_figures(tmp_path):
    folder = write_run(tmp_path, job="embed")
    assert not [key for key in lines("vllm", folder)[0] if "output" in key or "ttft" in key]
    assert lines("optimum", folder)[0]["forward"]["throughput"]["value"] == pytest.approx(4 / 0.18)


def test_layouts_hold_null_where_every_request_failed(tmp_path):
    folder = write_run(tmp_path, fail_every=1)
    assert [(result["mean_ttft_ms"], result["txi_valid"]) for result in lines("vllm", folder)] == [(None, False)] * 2
    assert lines("optimum", folder)[0]["decode"]["latency"] is None


def test_what_cannot_be_exported_is_explained(tmp_path):
    with pytest.raises(InputError, match="choose from markdown"):
        export("xml", [])
    with pytest.raises(InputError, match="no stage was measured"):
        export("vllm", [write_run(tmp_path / "a", [], error="no such image")])
    (write_run(tmp_path / "b") / RECORDS).unlink()
    with pytest.raises(InputError, match=r"has no requests\.jsonl"):
        export("optimum", [tmp_path / "b"])
