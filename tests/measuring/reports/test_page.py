import json
import re
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest

from tests.support import need, txi
from tests.support.browser import CHROMIUM, chromium
from tests.support.runs import HOSTILE, TOKENS, slowness, write_matrix, write_nights, write_run
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.reports.html import write_page
from txi_backend.measuring.store.folder import LOG, PAGE, load_report, save_report


def page_of(*folders):
    write_page(folders, folders[0] / PAGE)
    return folders[0] / PAGE


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text(), re.DOTALL)[1])


@pytest.fixture(scope="module")
def browser():
    need(CHROMIUM, "Chromium is not installed")
    with chromium() as opened:
        yield opened


def test_binned_charts_agree_with_the_figures(tmp_path):
    folder = write_run(tmp_path, [(4, slowness(np.random.default_rng(0), 5000, spread=0.5))])
    stage, data = load_report(folder).stages[0], data_of(page_of(folder))
    for metric, values in data["distributions"][0]["values"].items():
        stats = getattr(stage, f"{metric}_ms")
        drawn = [values[data["percentiles"].index(percentile)] for percentile in (50, 99, 100)]
        assert drawn == pytest.approx([stats.p50, stats.p99, stats.max], rel=0.01)
    panels = data["timelines"][0]["panels"]
    assert np.mean(panels["Output tokens/s"]["throughput"][0]["y"]) * stage.duration_s == pytest.approx(
        5000 * TOKENS, 1e-3
    )
    assert np.median(panels["Requests"]["open"][0]["y"]) == pytest.approx(4)


def test_size_and_memory_do_not_grow_with_the_records(tmp_path):
    def cost(count):
        folder = write_run(tmp_path / str(count), [(8, np.linspace(1, 2, count))], job="embed")
        tracemalloc.start()
        size, peak = page_of(folder).stat().st_size, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size, peak

    (small_size, small_peak), (size, peak) = cost(4500), cost(18_000)
    assert size < small_size + 2000
    assert peak < small_peak * 1.1


def test_writing_a_page_imports_neither_plotly_nor_numpy(tmp_path):
    script = (
        "import sys, pathlib; from txi_backend.measuring.reports.html import write_page;"
        "p = pathlib.Path(sys.argv[1]); write_page([p], p / 'x.html'); "
        "sys.exit('plotly' in sys.modules or 'numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write_run(tmp_path)], check=True, timeout=120)


def test_a_page_that_cannot_be_written_says_where(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*missing"):
        write_page([write_run(tmp_path)], tmp_path / "missing" / PAGE)


def test_the_log_is_cut_to_its_end_and_masked(tmp_path):
    (write_run(tmp_path) / LOG).write_text("first line\n" + "filler\n" * 9000 + f"token hf_{'a' * 30}\n")
    text = page_of(tmp_path).read_text()
    assert "token ***" in text
    assert "first line" not in text


@pytest.mark.browser
def test_a_run_is_drawn_in_order_and_offline(browser, tmp_path):
    page = page_of(write_run(tmp_path, slo=["ttft.p99<150ms"], load={"price_per_hour": 2}))
    browser.open(page)
    assert not browser.errors
    assert [url for url in browser.requests if not url.startswith("data:")] == [page.as_uri()]
    sections = browser.evaluate("[...document.querySelectorAll('section')].map(section => section.id)")
    assert sections == ["verdict", "throughput", "latency", "time", "start", "setup"]
    assert browser.texts(".verdict strong") == ["SLO missed at some loads"]
    assert len(browser.texts("#curves .point")) == 2 * 3
    assert "SLO 150 ms" in browser.texts("#curves text")
    assert len(browser.texts("#distributions .js-line")) == 2 * 3
    assert all(name in browser.texts("#timeline")[0] for name in ("engine queue", "GPU power"))
    assert len(browser.texts("#startup .point")) == 4
    assert browser.texts(".command") == [f"txi bench -c {tmp_path}/config.yaml"]


@pytest.mark.browser
def test_a_variants_page_is_small_and_draws_with_the_shared_script(browser, tmp_path):
    folder = write_matrix(tmp_path)[0]
    write_page([folder], folder / PAGE, in_matrix=True)
    assert (folder / PAGE).stat().st_size < 500_000
    browser.open(folder / PAGE)
    assert browser.texts("#curves .point") and not browser.errors


@pytest.mark.browser
def test_a_matrix_names_its_winner_and_shows_each_timeline(browser, tmp_path):
    browser.open(page_of(*write_matrix(tmp_path)))
    assert browser.texts(".verdict strong") == ["Best within the SLO: quantize=fp8"]
    assert "CUDA out of memory" in browser.texts(".doubts.warn")[0]
    assert len(browser.texts("#curves .point")) == 3 * 3 * 3
    end = "document.getElementById('timeline').layout.xaxis.range[1]"
    before = browser.evaluate(end)
    browser.evaluate("s = document.querySelector('select'); s.selectedIndex = 0; s.dispatchEvent(new Event('change'))")
    assert browser.evaluate(end) != before
    assert not browser.errors


@pytest.mark.browser
def test_hostile_text_stays_text(browser, tmp_path):
    link = "<a href='x'>a</a>"
    fields = {"model": HOSTILE, "warnings": [Notice("x", HOSTILE)], "host": {HOSTILE: HOSTILE}}
    first = write_run(tmp_path / "a", variant={"a": link}, **fields)
    (first / LOG).write_text(HOSTILE)
    others = write_run(tmp_path / "b", job="embed", **fields), write_run(tmp_path / "c", [], error=HOSTILE)
    page = page_of(first, *others)
    browser.open(page)
    browser.evaluate("Plotly.Fx.hover(document.querySelector('.js-plotly-plot'), [{curveNumber: 0, pointNumber: 0}])")
    assert not browser.errors
    assert [url for url in browser.requests if not url.startswith("data:")] == [page.as_uri()]
    assert browser.evaluate("window.hit") is None
    assert not browser.texts("main img, main a, main script")
    assert browser.texts(".log") == [HOSTILE.replace("\x1b", "\\x1b")]
    assert f"a={link}" in browser.texts("#startup text")


@pytest.mark.browser
@pytest.mark.parametrize(
    ("settings", "headline"),
    [({"stages": [], "error": "out of memory"}, "Failed"), ({"fail_every": 1}, "Invalid")],
    ids=["never started", "every request failed"],
)
@pytest.mark.browser
def test_a_run_without_figures_still_has_a_page(browser, tmp_path, settings, headline):
    browser.open(page_of(write_run(tmp_path, **settings)))
    assert not browser.errors
    assert browser.texts(".verdict strong") == [headline]


@pytest.mark.browser
def test_a_history_rings_the_move_fits_a_phone_and_keeps_text_as_text(browser, tmp_path):
    for folder in write_nights(tmp_path):
        save_report(folder, msgspec.structs.replace(report := load_report(folder), label=report.label + HOSTILE))
    assert txi("history", tmp_path, "--out", tmp_path).returncode == 0
    browser.resize(390)
    browser.open(tmp_path / "history.html")
    assert browser.texts(".verdict strong")[0].startswith("Worse from night 7=1+1 <img")
    rings = browser.evaluate("[...document.querySelectorAll('.js-plotly-plot')].map(plot => plot.data[1].x)")
    assert rings == [[6]] * 3 and not browser.errors and not browser.evaluate("window.hit")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390
    browser.resize()
