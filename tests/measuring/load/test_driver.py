import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean, stdev

import psutil
import pytest

from tests.measuring.load.bench import Words, measure, prepare, undisturbed
from tests.support import need, wait_for
from tests.support.scripted import CLOSE, Scripted, response
from txi_backend.config.run import LoadConfig
from txi_backend.core.concurrency import in_thread
from txi_backend.errors import TxiError
from txi_backend.measuring.load.schedule import StageSpec, arrivals, split
from txi_backend.measuring.load.stages import Reading, is_stable, stage_loads
from txi_backend.measuring.store.records import StageLoad


def unguarded_script(folder, url, before="", **load):
    (folder / "script.py").write_text(
        f"import pathlib, resource\nfrom tests.measuring.load.bench import *\n{before}\n"
        f"run = measure(*prepare({url!r}, **{load!r}), pathlib.Path({str(folder)!r}))\n"
        "print(run.stage.requests.ok, *run.notes)"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, folder / "script.py"], env=env, text=True, **pipes)


def test_stages_cross_concurrency_and_rate():
    assert stage_loads(LoadConfig()) == [StageLoad(1), StageLoad(8)]
    assert stage_loads(LoadConfig(rate="1,2", concurrency=4)) == [StageLoad(4, 1), StageLoad(4, 2)]


@pytest.mark.parametrize(("burstiness", "spread"), [(None, 0), (1, 1), (0.25, 2)])
def test_arrivals_have_their_rate_and_shape_however_many_workers_share_them(burstiness, spread):
    sizes = dict.fromkeys(("slots", "at_least", "at_most", "until_s", "timeout_s", "connections", "ahead"), 9)
    spec = StageSpec(url="", stage=0, rate=100, burstiness=burstiness, **sizes)
    times = list(islice(arrivals(spec), 9000))
    gaps = [100 * (b - a) for a, b in pairwise(times)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((1, spread), abs=0.1)
    assert sorted(due for part in split(spec, 3) for due in islice(arrivals(part), 3000)) == times


def test_m7_no_pool_caps_the_concurrency(bench):
    all_open = threading.Barrier(256, timeout=60)

    def script(call):
        all_open.wait()

    run = bench(script, concurrency=256, requests=256)
    assert run.stage.requests.ok == run.stage.client.peak_in_flight == 256


@pytest.mark.parametrize(("hard", "said"), [(2048, "512 "), (256, "ulimit -n")])
def test_m8_the_descriptor_limit_is_raised_or_refused_up_front(tmp_path, hard, said):
    with Scripted() as server:
        limit = f"resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))"
        output = unguarded_script(tmp_path, server.url, limit, concurrency=512, requests=512).communicate()[0]
    assert said in output and len(server.calls) == (512 if hard > 512 else 0)


def test_m9_a_blocked_client_makes_the_stage_invalid(tmp_path):
    with Scripted() as server:
        client = unguarded_script(tmp_path, server.url, rate=100, requests=100)
        wait_for(lambda: server.calls)
        client.send_signal(signal.SIGSTOP)
        time.sleep(0.6)
        client.send_signal(signal.SIGCONT)
        assert {"100", "client_lag", "load_not_reached"} <= set(client.communicate()[0].split())


def test_m10_the_wait_for_a_capped_slot_shows(bench):
    run = bench(
        server={"ttft_ms": 100}, rate=50, arrival="constant", concurrency=1, requests=8, slo=["latency.max<600ms"]
    )
    assert run.stage.latency_from_due_ms.max >= 660 and run.stage.send_lag_ms.max >= 560
    assert run.stage.latency_ms.p50 < run.stage.latency_from_due_ms.p50
    assert "cap of 1" in run.notes["load_not_reached"] and not run.stage.slo[0].met


def test_m11_the_window_leaves_out_warm_up_and_waiting(tmp_path):
    with Scripted() as server:
        driver, config = prepare(server.url, requests=10, concurrency=5, warmup=3)
        driver.warm_up()
        run = measure(driver, config, tmp_path)
    window = max(r.done_s for r in run.records) - min(r.sent_s for r in run.records)
    assert run.stage.throughput.requests_per_s == pytest.approx(10 / window)
    assert len({call.body for call in server.calls}) == 13


@pytest.mark.parametrize("load", [{"concurrency": 6}, {"concurrency": 6, "workers": 2}, {"rate": 40}], ids=str)
def test_a_timed_stage_keeps_the_load_on_around_the_measured_requests(bench, load):
    run = bench(server={"ttft_ms": 20, "itl_ms": 20}, words=Words(output=8), duration=0.4, **load)
    measured, others = ([r for r in run.records if r.measured == wanted] for wanted in (True, False))
    start_s, end_s = run.stage.client.window_s
    assert run.stage.method == "steady" and run.stage.requests.ok == len(measured)
    assert run.stage.requests.unmeasured == len(others) and len(run.server.calls) == len(run.records)
    assert any(r.done_s <= start_s for r in others) and all(r.sent_s >= start_s for r in measured)
    assert any(r.sent_s >= end_s for r in others) or "rate" in load
    assert run.stage.duration_s == pytest.approx(end_s - start_s, abs=1e-5)


def test_a_count_that_runs_out_inside_a_wave_does_not_shrink_the_window(bench):
    def in_batches(call):
        time.sleep(0.2 - time.monotonic() % 0.2)

    stage = bench(in_batches, workload={"no_stream": True}, concurrency=8, requests=3, duration=10).stage
    assert stage.requests.ok == 3 and stage.duration_s > 0.1


def test_workers_keep_the_rate_of_a_short_window(bench):
    stage = undisturbed(bench, rate=10, arrival="constant", duration=0.8, workers=2).stage
    assert stage.requests.ok / stage.duration_s == pytest.approx(10, rel=0.15)


def test_a_default_stage_measures_no_row_that_its_opening_has_sent(bench):
    stage = bench(requests=None, concurrency=4, words=Words(size=40)).stage
    assert stage.client.reused_prompts == 0 and 4 <= stage.requests.ok <= 36


def test_slots_come_up_in_step_with_the_first_reply(bench):
    run = bench(server={"ttft_ms": 0, "itl_ms": 30}, words=Words(output=16), concurrency=4, duration=0.01)
    chunks_s = [run.first.first_token_s + sum(run.first.gaps_us[:k]) / 1e6 for k in range(16)]
    assert all(run.records[slot].sent_s >= chunks_s[4 * slot - 1] for slot in (1, 2, 3))


@pytest.mark.parametrize("load", [{"requests": 12}, {"duration": 0.1, "warmup": 0}, {"duration": 0.1, "burst": True}])
def test_a_burst_counts_every_request(bench, load):
    run = bench(concurrency=4, **load)
    assert run.stage.method == "burst" and run.stage.requests.ok == len(run.server.calls) >= load.get("requests", 4)


def test_a_rate_is_refused_or_invalid_where_the_descriptor_limit_would_cap_it(tmp_path):
    outputs = []
    with Scripted(ttft_ms=400) as server:
        for hard in (102, 140):
            limit = f"resource.setrlimit(resource.RLIMIT_NOFILE, ({hard}, {hard}))"
            outputs += unguarded_script(tmp_path, server.url, limit, rate=2000, requests=60).communicate()[:1]
    assert "ulimit -n" in outputs[0] and "socket_limit" in outputs[1]


def test_a_duration_waits_for_what_is_open(bench):
    stage = bench(server={"ttft_ms": 300}, concurrency=4, duration=0.05).stage
    assert (stage.requests.ok, stage.requests.cancelled) == (4, 0)


def test_a_backlog_at_the_deadline_is_cancelled_not_failed(bench):
    run = bench(server={"ttft_ms": 300}, rate=100, arrival="constant", concurrency=1, duration=0.2, burst=True)
    assert (run.stage.requests.ok, run.stage.requests.cancelled, run.stage.valid) == (1, 19, True)
    assert "19 never left" in run.notes["load_not_reached"]


def test_requests_and_duration_stop_at_the_first_or_at_both(bench):
    assert bench(requests=3, duration=60).stage.requests.ok == 3
    assert bench(requests=5, duration=0.001, stop_at="both").stage.requests.ok == 5


def test_the_default_stage_ends_by_itself_and_goes_through_a_small_dataset_once(bench):
    assert bench(requests=None, concurrency=8).stage.requests.ok >= 8
    assert bench(requests=None, concurrency=4, words=Words(size=6)).stage.requests.ok == 6


def test_figures_settle_only_when_latency_stops_growing(bench):
    assert is_stable([Reading(t, 50 * t, 5.0 * t) for t in range(9)], 4)
    assert not is_stable([Reading(t, 50 * t, 5.0 * t * t) for t in range(9)], 4)
    assert "not_stable" in bench(until_stable=True, duration=0.1).notes


@pytest.mark.parametrize("workers", [1, 2])
def test_a_trace_is_replayed_at_its_own_times(bench, tmp_path, workers):
    words = Words(size=4, times=[0, 0.2, 0.2, 0.6])
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,prompt\n" + "".join(f"{due},hi\n" for due in words.times))
    run = bench(words=words, workload={"dataset": trace}, replay=2, workers=workers)
    assert [r.sent_s >= r.due_s for r in run.records] == [True] * 4
    assert [r.due_s - run.first.due_s for r in run.records] == pytest.approx([0, 0.1, 0.1, 0.3], abs=1e-5)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_dead_server_cancels_what_is_open_and_keeps_the_rest(tmp_path, workers):
    with Scripted(lambda call: [600] if call.number >= 5 else None) as server:
        load = {"concurrency": 2, "duration": 60, "burst": True, "workers": workers}
        driver, config = prepare(server.url, **load)
        in_thread(lambda: (wait_for(lambda: len(server.calls) >= 7), driver.stop()))
        requests = measure(driver, config, tmp_path).stage.requests
    assert (requests.ok, requests.failed, requests.cancelled) == (5, 0, 2)


def test_workers_share_a_stage_from_an_unguarded_script(tmp_path):
    with Scripted() as server:
        output = unguarded_script(tmp_path, server.url, concurrency=3, requests=31, workers=2).communicate()[0]
    assert output.startswith("31 ") and len({call.body for call in server.calls}) == 31 and server.peak <= 3


def test_workers_die_with_their_parent(tmp_path):
    with Scripted(lambda call: [600]) as server:
        parent = unguarded_script(tmp_path, server.url, concurrency=2, requests=2, workers=2)
        wait_for(lambda: len(server.calls) == 2)
        workers = psutil.Process(parent.pid).children()
        parent.kill()
        parent.communicate(timeout=60)  # The workers hold its standard error open for as long as they live.
    assert len(workers) == 2


def test_a_stage_runs_inside_an_event_loop(bench):
    async def notebook():
        return bench()

    assert asyncio.run(notebook()).stage.valid


def test_nobody_listening_ends_a_long_stage(tmp_path):
    with Scripted() as server:
        pass
    driver, config = prepare(server.url, duration=600)
    assert list(measure(driver, config, tmp_path).stage.errors) == ["connect"]
    driver.warm_up()
    assert [notice.code for notice in driver.warnings] == ["warmup_failed"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether sent bytes were acknowledged")
def test_a_request_that_never_reached_a_closed_connection_is_not_the_servers_failure(bench, monkeypatch):
    monkeypatch.setattr("txi_backend.measuring.load.runner.AHEAD_BYTES", 1)  # Only the first request is built ahead.

    class Slow(Words):
        def take(self, count):
            time.sleep(0.25)  # The server closes meanwhile, and the blocked client cannot notice.
            return super().take(count)

    reply = response({"generated_text": "a"})
    run = bench(
        [reply, CLOSE], words=Slow("native"), workload={"no_stream": True}, duration=0.01, requests=3, stop_at="both"
    )
    assert run.stage.requests.ok == len(run.server.calls) == 3


def test_an_unwritable_file_is_refused_before_any_load(tmp_path):
    with Scripted() as server, pytest.raises(TxiError, match="cannot write"):
        measure(*prepare(server.url, requests=1), tmp_path / "missing")
    assert not server.calls


def test_keys_headers_and_extra_fields_go_out_and_no_secret_comes_back(bench):
    workload = {"headers": {"X-Api-Key": "other-secret"}, "extra_body": {"user": "me"}}
    echo = [response(b"no: sesame-42 other-secret", 401)]
    run = bench(echo, key="sesame-42", workload=workload, workers=2, concurrency=2, requests=2)
    call = run.server.calls[0]
    assert (call.headers["authorization"], call.headers["x-api-key"]) == ("Bearer sesame-42", "other-secret")
    assert call.json["user"] == "me" and run.first.message == "HTTP 401: no: *** ***"


def test_outputs_are_saved_on_request(bench, tmp_path):
    bench(workload={"save_outputs": True})
    saved = json.loads((tmp_path / "outputs.jsonl").read_text())
    assert saved == {"stage": 0, "id": 0, "input": ["p1 w w w"], "output": " the time of day"}


def test_https_checks_the_certificate(bench, tmp_path, monkeypatch):
    need(shutil.which("openssl"), "openssl is not installed")
    pem = tmp_path / "server.pem"
    make = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    pem.write_bytes(subprocess.run(["openssl", *make.split(), "-keyout", "-"], check=True, capture_output=True).stdout)
    assert "CERTIFICATE_VERIFY_FAILED" in bench(server={"certificate": pem}).first.message
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    assert bench(server={"certificate": pem}, requests=6, concurrency=2).stage.requests.ok == 6


def test_the_first_wave_is_spread_out_and_still_reaches_its_concurrency(bench):
    all_open = threading.Barrier(100, timeout=60)

    def script(call):
        all_open.wait()

    run = bench(script, concurrency=100, requests=200)
    assert run.stage.client.peak_in_flight == 100
    assert run.records[99].sent_s >= 99 * 50e-6
