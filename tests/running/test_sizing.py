"""Sizing a fleet for a target, and confirming it, in simulated time."""

from types import SimpleNamespace

import pytest

from benchmarks.simulated import SimulatedServer, SimulatedTestbed, stage_of
from tests.support.models import model_folder
from tests.support.scripted import Scripted
from txi_backend import InputError, LaunchError, benchmark, load_report
from txi_backend.config.run import LoadConfig
from txi_backend.core.deadline import Deadline
from txi_backend.core.types import Reporter
from txi_backend.measuring import search
from txi_backend.measuring.search import Search
from txi_backend.measuring.sizing import size_for, sizing_verdict
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.tune_result import TuneResult
from txi_backend.running.runner import run_trial
from txi_backend.running.sizing import size_fleet
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import expand


class Fleet(SimulatedServer):
    """A request takes a second at `capacity` requests/s."""

    def __init__(self, capacity):
        self.capacity = capacity

    def stage(self, run, step):
        rate = step.load.rate
        return stage_of(run, step.load, 300, rate, 64, 64, latency=200 + 800 * rate / self.capacity), 300


class Host(SimulatedTestbed):
    """One replica holds 12.2 requests/s, and each further one `share` of that."""

    def __init__(self, gpus, share=1.0):
        super().__init__(gpus)
        self.share, self.launches = share, []

    def launch(self, variant, launch):
        self.run = variant.run
        self.launches.append((launch.replicas, launch.gpu_count))
        return Fleet(12.2 * (1 + self.share * (launch.replicas - 1)))


@pytest.fixture
def sized(tmp_path):
    def size(host, target=40, workload=None, **server):
        load = {"search": True, "target_rate": target, "price_per_hour": 2}
        server = {"model": model_folder(tmp_path / "model"), "engine": "vllm", **server}
        trial = Trial(
            expand({"server": server, "load": load, "workload": workload or {}, "slo": "latency.p95<1s"})[0], None
        )
        with Servers(host) as servers:
            given = servers, Deadline(now=host.now), Reporter()
            run_trial(trial, Search(), *given)
            host.report = trial.report
            return size_fleet(trial, *given)

    return size


@pytest.mark.parametrize(("server", "gpus"), [({}, 1), ({"gpus": 1}, 1), ({"num_shard": 2}, 2)])
def test_the_fleet_is_run_where_the_host_has_the_gpus(sized, server, gpus):
    sizing = sized(host := Host("h100:8"), **server)
    assert host.launches == [(1, gpus), (4, 4 * gpus)]
    assert (sizing.replicas, sizing.gpus, sizing.cost_per_hour, sizing.confirmed) == (4, 4 * gpus, 8, True)
    assert sizing.headroom == pytest.approx(4 * 12.2 / 40 - 1, abs=0.1)


def test_a_fleet_that_misses_the_target_gets_another_replica(sized):
    sizing = sized(host := Host("h100:8", share=0.7))
    assert [replicas for replicas, _ in host.launches] == [1, 4, 5]
    assert (sizing.replicas, sizing.confirmed, sizing.headroom) == (5, True, 0)
    verdict = sizing_verdict(sizing)  # In truth, five hold 16% more than the target.
    assert verdict.headline.endswith("with under 25% headroom") and verdict.detail.startswith("4 replicas missed")


@pytest.mark.parametrize(
    ("gpus", "share", "count", "why"), [("h100:4", 0.7, 5, "this host has 4"), ("h100:8", 0.1, 7, "gave up after 3")]
)
def test_a_fleet_that_follows_a_miss_and_was_not_run_is_only_a_lower_bound(sized, gpus, share, count, why):
    verdict = sizing_verdict(sized(Host(gpus, share=share)))
    assert f"needs at least {count} replicas" in verdict.headline and "headroom" not in verdict.headline
    assert verdict.tone == "bad" and why in verdict.detail and "scaled" not in verdict.detail


@pytest.mark.parametrize(
    ("gpus", "share", "passed"),
    [("h100:8", 0.1, False), ("h100:4", 0.7, False), ("h100:8", 0.7, True), ("h100:2", 0.1, True)],
    ids=["all missed", "the only one that fits missed", "a larger one met it", "only scaled up"],
)
def test_a_search_or_a_tune_fails_if_every_fleet_that_ran_missed_the_target(sized, gpus, share, passed):
    sizing = sized(host := Host(gpus, share=share))
    tune = TuneResult(model="m", best=SimpleNamespace(shown=True), sizing=sizing)
    assert host.report.to_dict()["passed"] is tune.passed is passed


def test_a_search_fails_if_its_fleet_does_not_start(sized):
    class OnlyOne(Host):
        def launch(self, variant, launch):
            if launch.replicas > 1:
                raise LaunchError("out of main memory")
            return super().launch(variant, launch)

    sizing = sized(host := OnlyOne("h100:8"))
    assert "out of main memory" in sizing.unconfirmed_because and not host.report.passed


def test_a_search_that_found_no_limit_gives_an_upper_bound(sized, monkeypatch):
    monkeypatch.setitem(search.BOUNDS, "rate", (1, 4))
    headline = sizing_verdict(sized(Host("h100"))).headline
    assert "needs at most 10 replicas" in headline and "at least 0% headroom" in headline


def test_the_confirming_run_has_new_prompts_and_outlasts_a_small_dataset(sized, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}\n' * 20)
    assert sized(host := Host("h100:8"), workload={"dataset": str(rows), "seed": 7}).confirmed
    assert host.run.load.duration >= 10 and host.run.workload.seed != 7


@pytest.mark.parametrize(
    ("host", "server", "why"), [("h100:2", {}, "this host has 2"), ("h100:8", {"device_ids": "3"}, "txi was given 1")]
)
def test_without_the_gpus_the_figure_is_scaled_up_and_says_so(sized, host, server, why):
    sizing = sized(testbed := Host(host), **server)
    verdict = sizing_verdict(sizing)
    assert (sizing.replicas, sizing.confirmed, len(testbed.launches), verdict.tone) == (4, False, 1, "warn")
    assert "scaled up from 1 replica" in verdict.detail and why in verdict.detail


def test_a_target_that_the_measured_server_holds_needs_no_other_launch(sized):
    assert sized(host := Host("h100"), target=5).confirmed and len(host.launches) == 1


@pytest.mark.parametrize(
    ("load", "held", "measured", "sentence"),
    [
        (
            {"target_rate": 40, "price_per_hour": 2.5},
            (StageLoad(rate=12.2), 12.2),
            {"replicas": 1, "gpus": 1},
            "40 requests/s needs 4 replicas of 1 GPU, 5 with a spare, at $10 per hour ($12.50 with the spare), "
            "with 22% headroom",
        ),
        (
            {"target_users": 2000},
            (StageLoad(users=500), 9.0),
            {"replicas": 2, "gpus": 4},
            "2,000 users need 8 replicas of 2 GPUs, 9 with a spare, with 0% headroom",
        ),
    ],
)
def test_the_answer_is_one_sentence(load, held, measured, sentence):
    assert sizing_verdict(size_for(LoadConfig(search=True, **load), *held, **measured)).headline == sentence


@pytest.mark.parametrize(
    ("load", "said"),
    [
        ({"target_rate": 5}, "add --search"),
        ({"search": True, "target_rate": 5, "target_users": 5}, "one target"),
        ({"search": True, "target_users": 5, "rate": 1}, "search by users"),
    ],
)
def test_a_target_that_cannot_be_sized_is_refused(load, said):
    with pytest.raises(InputError, match=said):
        benchmark("acme/llm", slo="latency.p95<1s", **load)


def test_a_running_server_is_scaled_up_from_and_its_page_plots_the_traffic(tmp_path):
    with Scripted(api="tei", ttft_ms=100, max_concurrent_requests=1) as server:
        load = {"concurrency": 1, "duration": 0.2, "warmup": 0, "target_rate": 1000, "price_per_hour": 1}
        report = benchmark(server.url, input_tokens=4, search=True, slo="latency.p50<5s", out=tmp_path, **load)
    assert report.sizing == load_report(tmp_path).sizing and not report.sizing.confirmed
    assert report.sizing.replicas - 1 < 1000 / report.capacity_requests_per_s <= report.sizing.replicas
    page = (tmp_path / "report.html").read_text()
    assert "txi did not launch this server" in page and '"costs":[1.0,' in page
