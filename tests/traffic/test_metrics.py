"""Importing from a saved page, a running engine and Prometheus."""

import json
import random
import shutil
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count
from math import inf
from pathlib import Path
from statistics import fmean
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from benchmarks.real_logs.record import prometheus
from tests.serving.replicas.test_router import routed
from tests.support import need, wait_for
from tests.support.scripted import Scripted, response
from tests.traffic.production import START, held, trace
from txi_backend import InputError, import_traffic
from txi_backend.traffic import from_metrics
from txi_backend.traffic.from_metrics import matched_lengths

CAPTURES = Path(__file__).parents[3] / "shared/reference/captures"
BOUNDS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, inf)


def series(requests, given=300, generated=40, model="acme/chat-8b", **labels):
    """vLLM's series after so many requests of these lengths, of which it had a quarter cached."""
    labels["model_name"] = model
    yield "vllm:request_success_total", labels | {"finished_reason": "stop"}, requests // 2
    yield "vllm:request_success_total", labels | {"finished_reason": "length"}, requests - requests // 2
    yield "vllm:prefix_cache_queries_total", labels, requests * given
    yield "vllm:prefix_cache_hits_total", labels, requests * given / 4
    for name, length in ("vllm:request_prompt_tokens", given), ("vllm:request_generation_tokens", generated):
        yield f"{name}_sum", labels, requests * length
        yield f"{name}_count", labels, requests
        for bound in BOUNDS:
            yield (
                f"{name}_bucket",
                labels | {"le": "+Inf" if bound == inf else f"{bound}.0"},
                requests * (length <= bound),
            )


def page(*all_series, started=START):
    lines = [f"process_start_time_seconds {started}"] if started else []
    for name, labels, value in (line for each in all_series for line in each):
        lines.append(name + "{" + ",".join(f'{label}="{given}"' for label, given in labels.items()) + f"}} {value}")
    return "\n".join(lines) + "\n"


@contextmanager
def engine(pages):
    """A server whose /metrics is each of these in turn. None is a failure."""

    def answer(call):
        if call.path != "/metrics":
            return [response(b"", 404)]
        return [response((text or "").encode(), 200 if text else 503)] if (text := next(pages)) != "" else None

    with Scripted(script_get=answer) as server:
        yield server
        assert not server.calls


@pytest.mark.parametrize(
    ("file", "requests", "given", "generated", "hit_share"),
    [
        ("vllm/metrics.txt", 3, 377 / 3, 3, 128 / 377),
        ("sglang/metrics.txt", 14, 816 / 14, 193 / 14, 539 / 816),
        ("tgi-metrics.txt", 82, 3318 / 82, 548 / 82, None),
        ("tei-metrics.txt", 43, 1423 / 103, None, None),
    ],
)
def test_the_pages_of_real_engines(tmp_path, file, requests, given, generated, hit_share):
    if not CAPTURES.is_dir():
        pytest.skip("the engines' captured pages are not here")
    traffic = import_traffic(CAPTURES / file, tmp_path)
    assert (traffic.requests, traffic.hit_share, traffic.rate.mean) == (requests, hit_share, None)
    rows = trace(tmp_path)
    assert fmean(row["input_length"] for row in rows) == pytest.approx(given, rel=0.01)
    assert not generated or fmean(row["output_length"] for row in rows) == pytest.approx(generated, rel=0.02)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_page_gives_lengths_hits_and_with_a_duration_a_rate(tmp_path, encoding):
    text = page(series(300, 210, engine="0"), series(300, 490, engine="1"), series(50, 9, model="small"))
    (tmp_path / "saved").write_text(text, encoding, newline="\r\n")
    traffic = import_traffic(tmp_path / "saved", tmp_path / "out", duration="5m")
    assert (traffic.requests, traffic.left_out, traffic.rate.mean, traffic.hit_share) == (600, 50, 2, 0.25)
    config = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    assert (config["load"], config["search"]["target_rate"]) == ({"rate": 2}, 2)
    assert any("no bursts, conversations" in note for note in traffic.notes)
    assert fmean(row["input_length"] for row in trace(tmp_path / "out")[:50]) == pytest.approx(350, rel=0.03)
    assert import_traffic(tmp_path / "saved", model="small").input_tokens.mean == pytest.approx(9, abs=0.1)


@pytest.mark.parametrize("dropped", ["_bucket", "request_success"])
def test_a_page_that_lacks_some_series_keeps_its_means(tmp_path, dropped):
    (tmp_path / "saved").write_text(page(line for line in series(300, 210) if dropped not in line[0]))
    traffic = import_traffic(tmp_path / "saved")
    assert (traffic.requests, traffic.input_tokens.mean) == (300, pytest.approx(210, abs=0.5))


def test_the_page_of_another_program_is_refused(tmp_path):
    (tmp_path / "saved").write_text("# HELP up Whether it runs\n# TYPE up gauge\nup 1\n")
    with pytest.raises(InputError, match="counts no request of vLLM, SGLang, TGI or TEI"):
        import_traffic(tmp_path / "saved")


def test_the_workload_gets_the_cache_hits_of_the_counters(tmp_path, monkeypatch):
    monkeypatch.setattr(from_metrics, "ROWS", 300)
    (tmp_path / "saved").write_text(page(series(300, 150, 2)))
    import_traffic(tmp_path / "saved", tmp_path)
    assert held(tmp_path, replayed=False)[0].share == pytest.approx(0.25, abs=0.02)
    assert {len(row["hash_ids"]) * row["block_size"] for row in trace(tmp_path)} == {0, 128}


@pytest.mark.parametrize(
    "lengths",
    [
        [101] * 9,
        [200] * 9,
        [1],
        [5, 30_000],
        [2001] * 5,
        [round(random.Random(k).lognormvariate(6, 1)) for k in range(999)],
    ],
)
def test_lengths_keep_their_buckets_and_their_mean(lengths):
    def bucket(length):
        return next((low + 1, high) for low, high in zip((0, *BOUNDS), BOUNDS, strict=False) if length <= high)

    drawn = matched_lengths(Counter(map(bucket, lengths)), fmean(lengths))
    assert fmean(drawn) == pytest.approx(fmean(lengths), rel=0.005)
    for bounds, requests in Counter(map(bucket, lengths)).items():
        assert fmean(bucket(length) == bounds for length in drawn) == pytest.approx(requests / len(lengths), abs=0.002)


def test_watching_counts_only_what_happens_meanwhile_and_survives_a_restart():
    before = [page(series(5000, 1500, engine="0"), series(10 * k, engine="1")) for k in range(5)]
    after = [page(series(10 * k, engine="1"), started=START + 60) for k in range(1, 6)]
    with engine(iter([*before, None, *after])) as server:
        traffic = import_traffic(f"{server.url}/v1", duration=0.1)
    assert (traffic.requests, traffic.input_tokens.mean) == (90, pytest.approx(300, abs=1))
    assert traffic.rate.mean == pytest.approx(90 / traffic.duration_s) and "restarted" in traffic.notes[0]


def test_watching_a_router_counts_all_its_replicas(tmp_path):
    def counting(step):
        pages = (page(series(step * k)) for k in count())
        return lambda call: [response(next(pages).encode())] if call.path == "/metrics" else None

    with routed(tmp_path) as rig:
        for server, step in zip(rig.servers, (10, 20, 40), strict=True):
            server.script_get = counting(step)
        traffic = import_traffic(rig.url, duration=0.1)
    assert traffic.requests == 700 and traffic.rate.mean == pytest.approx(700 / traffic.duration_s)


def test_the_rate_is_that_of_arrivals_when_a_queue_grows():
    def queue(k):
        yield "vllm:num_requests_waiting", {"model_name": "acme/chat-8b"}, 30 * k
        yield "vllm:num_requests_running", {"model_name": "acme/chat-8b"}, 8 - k % 2

    with engine(page(series(10 * k), queue(k)) for k in count()) as server:
        traffic = import_traffic(server.url, duration=0.05)
    assert traffic.requests == 100 and traffic.window.rate == pytest.approx(400 / traffic.duration_s)
    assert "overloaded" in traffic.notes[0]


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        (lambda k: page(series(7)), "finished no request in 0.05 s"),
        (lambda k: page(series(k + k % 2 * 1000), started=START + k % 2), "several replicas"),
        (lambda k: page(series(k + k % 2 * 1000), started=None), "several replicas"),
    ],
)
def test_watching_refuses_what_it_would_misread(pages, message):
    with engine(map(pages, count())) as server, pytest.raises(InputError, match=message):
        import_traffic(server.url, duration=0.05)


def test_a_server_without_such_metrics_is_refused():
    with (
        Scripted(script_get=lambda call: [response({}, 404)]) as server,
        pytest.raises(InputError, match="SGLang needs"),
    ):
        import_traffic(server.url)


def test_prometheus_sums_replicas_over_restarts_and_gaps():
    """Two replicas serve a request a second each, and one of them four for five minutes. Two jobs scrape each."""
    now = round(time.time())

    def values(instance, time_s):
        age = time_s - (now - 7200)
        if instance == "a":
            return series(10**6 + age + 3 * min(max(age - 3600, 0), 300), 300)
        return series(age % 3000, 100)  # It restarts twice.

    def answer(call):
        asked = {name: given[0] for name, given in parse_qs(urlsplit(call.path).query).items()}
        result = {}
        if "time" in asked:
            end, length = float(asked["time"]), int(asked["query"].rpartition("[")[2][:-3]) / 1000
            times = [t for t in range(now - 7200, now, 60) if end - length < t <= end and not 600 < now - t < 1800]
            for instance, job, time_s in ((i, job, t) for i in "ab" for job in "xy" for t in times):
                for name, labels, value in values(instance, time_s):
                    if "bucket" in asked["query"] or "success" in name:
                        metric = {"__name__": name.replace(":", "_"), "instance": instance, "job": job, **labels}
                        entry = result.setdefault(json.dumps(metric), {"metric": metric, "values": []})
                        entry["values"].append([time_s, str(value)])
        return [response({"data": {"resultType": "matrix", "result": list(result.values())}})]

    with Scripted(script_get=answer) as server:
        traffic = import_traffic(server.url)
    assert (traffic.rate.mean, traffic.rate.peak) == (pytest.approx(2.1, abs=0.1), 5)
    assert traffic.window.offset_s == 3600 and traffic.input_tokens.mean == pytest.approx(260, rel=0.01)


@pytest.mark.slow
def test_through_a_real_prometheus(tmp_path):
    need(shutil.which("prometheus"), "prometheus is not installed")
    began = time.monotonic()
    pages = (page(series(1000 + round(200 * (time.monotonic() - began)))) for _ in count())
    with engine(pages) as server, prometheus(server.url, tmp_path) as url:

        def imported():
            try:
                return (traffic := import_traffic(url, duration="10m")).duration_s > 8 and traffic
            except InputError:
                return time.sleep(1)

        traffic = wait_for(lambda: time.sleep(1) or imported(), 120)
    assert traffic.rate.mean == pytest.approx(200, rel=0.1) and traffic.hit_share == pytest.approx(0.25, abs=0.001)
    assert (traffic.input_tokens.mean, traffic.output_tokens.mean) == pytest.approx((300, 40), rel=0.01)
