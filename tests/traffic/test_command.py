"""`txi import`, and the commands that take its folder."""

import json

import pytest

from tests.support import need, txi
from tests.support.browser import CHROMIUM, chromium
from tests.support.scripted import Scripted
from tests.traffic.production import call, conversations, write
from txi_backend import import_traffic
from txi_backend.config.loading import load_config
from txi_backend.running.variants import expand


def test_a_moved_folder_is_replayed_as_it_is(tmp_path):
    calls = conversations(count=6)
    done = txi("import", write(tmp_path / "log.jsonl", calls), "--out", tmp_path / "first", "--json")
    said = json.loads(done.stdout)
    assert (said["requests"], said["left_out"]) == (len(calls), 0) and said["rate"]["mean"] == said["rate"]["peak"]
    assert said["input_tokens"].keys() >= {"mean", "p50", "p95"} <= said["output_tokens"].keys()
    assert "Think time" in done.stderr and "txi tune -c" in done.stderr
    (tmp_path / "log.jsonl").unlink()
    (tmp_path / "first").rename(tmp_path / "moved")
    (tmp_path / "elsewhere").mkdir()
    with Scripted(api="openai", ttft_ms=0, itl_ms=0) as server:
        arguments = "-c", "../moved/config.yaml", "--url", server.url, "--replay", 2000, "--json"
        done = txi("bench", *arguments, cwd=tmp_path / "elsewhere")
    (stage,) = json.loads(done.stdout)["stages"]
    assert (stage["requests"]["ok"], stage["tokens"]["input"]) == (len(calls), sum(c["prompt_tokens"] for c in calls))
    assert stage["cache"]["ideal_share"] == pytest.approx(said["ideal_share"], abs=0.02)


def test_a_search_scales_the_rate_of_conversations_and_other_loads_replace_the_replay(tmp_path):
    bursts = [call(k // 20 * 7.3 + k % 20 / 100, 100 + k) for k in range(800)]
    traffic = import_traffic(write(tmp_path / "log.jsonl", bursts), tmp_path)

    def run(**flags):
        overrides = {name if name in ("slo", "preset") else f"load.{name}": value for name, value in flags.items()}
        (variant,) = expand(*load_config(tmp_path / "config.yaml", overrides))
        assert not variant.unused and not variant.notices
        return variant.run

    assert (run().load.replay, run().slo, run(rate=3).load.replay) == (1, [], None)
    searched = run(search=True)
    assert (searched.load.replay, searched.load.search_by, searched.load.arrival) == (None, "rate", "bursty")
    assert searched.load.target_rate == pytest.approx(traffic.rate.peak, rel=0.001)
    assert searched.slo and searched.workload.think_time is None
    assert run(search=True, slo="latency.p50<1s").slo == ["latency.p50<1s"]
    assert run(search=True, preset="agent").slo[0] == "ttft.p95<2s"
    assert run(search=True, search_by="users").load.rate is None
    assert run(search=True, target_users=50).load.target_rate is None


@pytest.mark.browser
def test_the_page_draws_its_plots(tmp_path):
    need(CHROMIUM, "Chromium is not installed")
    calls = [each | {"model": "<script>alert(1)</script>"} for each in conversations(seconds=900)]
    import_traffic(write(tmp_path / "log.jsonl", calls), tmp_path)
    with chromium() as browser:
        browser.open(tmp_path / "traffic.html")
        assert not browser.errors and len(browser.texts(".js-plotly-plot")) == 5
        assert browser.texts("h1") == ["Traffic to <script>alert(1)</script>"]
