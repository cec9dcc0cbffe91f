"""What a matrix says first, on its page, in the terminal and in Markdown."""

import html

import pytest
import yaml

from tests.support import txi
from tests.support.runs import write_matrix
from tests.support.scripted import Scripted
from txi_backend.measuring.store.naming import short_names


def test_every_form_names_the_choice_with_its_load_slo_and_cost(tmp_path):
    write_matrix(tmp_path)
    text = " ".join(txi("report", tmp_path).stdout.split())
    markdown = txi("report", tmp_path, "--format", "markdown").stdout.replace("\\", "")
    page = html.unescape((tmp_path / "report.html").read_text())
    for form in (text, markdown, page):
        assert "Best within the SLO: quantize=fp8" in form and "which holds 8 concurrent requests (" in form
        assert "with TTFT p99 under 250 ms" in form and "per million output tokens." in form
        assert "CUDA out of memory" in form
    assert page.index("Best within the SLO") < page.index("<caption>Ranking") < page.index("each user's speed")


@pytest.mark.parametrize(
    ("variants", "names"),
    [
        ([{"server.quantize": None}, {"server.quantize": "fp8"}], ["default", "quantize=fp8"]),
        ([{"name": "small", "server.dtype": "half"}, {"server.engine": "vllm"}], ["small", "vllm"]),
        (
            [{"server.model": f"/models/Llama-3.1-8B-Instruct-{kind}.gguf"} for kind in ("Q8_0", "Q4_K_M")],
            ["Q8_0", "Q4_K_M"],
        ),
        ([{"server.engine_args": ["--fast", "--depth", depth]} for depth in "12"], ["--depth=1", "--depth=2"]),
    ],
)
def test_variants_are_named_by_the_user_or_by_what_differs(variants, names):
    assert short_names(variants) == names


def test_a_launched_winner_gets_a_config_to_deploy(in_process):
    cases = [{"name": "one", "load.concurrency": 1}, {"name": "many", "load.concurrency": 8}]
    load = ["--requests", 32, "--output-tokens", 8, "--set", f"matrix.cases={cases}"]
    done = txi("bench", *in_process.args(), *load, "--out", "run")
    assert "Best: many" in done.stdout and "txi export -c run/best.yaml" in done.stdout, done.stderr
    assert yaml.safe_load((in_process.model.parent / "run/best.yaml").read_text())["load"]["concurrency"] == [8]


def test_a_server_that_already_ran_gets_none(tmp_path):
    with Scripted() as server:
        done = txi("bench", "--url", server.url, "--requests", 8, "--vary", "load.concurrency=1,4", "--out", tmp_path)
    assert "already running" in done.stdout and "txi export" not in done.stdout
    assert not (tmp_path / "best.yaml").exists()
