import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import need, wait_for
from txi_backend.core.types import Target
from txi_backend.measuring.checks.busy_host import busy_host
from txi_backend.measuring.checks.prefix_cache import sample_warnings
from txi_backend.measuring.figures.resources import resources
from txi_backend.measuring.sampling import engine_probe, host_probe, sampling
from txi_backend.measuring.store.records import Sample, StageLoad
from txi_backend.measuring.store.results import Resources, Stage, Tokens

UNREAD = dict.fromkeys(("queue_size", "batch_size", "kv_cache_use", "prefix_cache_hits", "preemptions"))
STAGE = Stage(StageLoad(1), duration_s=2, tokens=Tokens(input=500, output=100))


@contextmanager
def metrics_server(page, status=200, tls=None, trickle=False):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("Content-Length", str(10**6 if trickle else len(server.page)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(server.page.encode())
                while trickle and not ended.wait(0.02):
                    self.wfile.write(b"\n")

        def log_message(self, *args):
            pass

    ended = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.page, server.asked = page, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            ended.set()
            server.shutdown()


def probe_of(url, timeout_s=30, **facts):
    return engine_probe(Target(url, "openai", "generate", "m", **facts), timeout_s=timeout_s)


def card(name="a", **readings):
    return {"id": name, **readings}


def test_the_shortest_stage_has_a_first_and_a_last_sample():
    with sampling({"server": lambda: {"memory_bytes": 5}, "gpus": lambda: [card()]}, stage=3, interval_s=60) as samples:
        pass
    assert [(sample.stage, sample.server, sample.gpus) for sample in samples] == [
        (3, {"memory_bytes": 5}, [card()])
    ] * 2


def test_a_stuck_or_broken_probe_holds_up_neither_the_stage_nor_the_others():
    release, calls = threading.Event(), []

    def counting():
        calls.append(time.monotonic())
        return {"memory_bytes": len(calls)}

    probes = {"server": lambda: release.wait(250), "engine": lambda: 1 / 0, "host": counting}
    began = time.monotonic()
    with sampling(probes, stage=0, interval_s=0.02) as samples:
        wait_for(lambda: len(calls) >= 5)
    release.set()
    assert time.monotonic() - began < 100
    assert calls[4] - began >= 0.08
    assert [sample.host["memory_bytes"] for sample in samples] == list(range(1, len(calls) + 1))
    assert [sample.time_s for sample in samples] == sorted(sample.time_s for sample in samples)
    assert not any(sample.server or sample.engine for sample in samples)


def test_an_interrupted_stage_keeps_its_samples_and_sampling_ends():
    with pytest.raises(KeyboardInterrupt), sampling({"host": lambda: {"memory_bytes": 1}}, stage=0) as samples:
        raise KeyboardInterrupt
    assert len(samples) >= 2
    wait_for(lambda: "txi-sample-host" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (
            "tgi_queue_size 3\n# TYPE tgi_batch_current_size gauge\ntgi_batch_current_size 0",
            {"queue_size": 3, "batch_size": 0},
        ),
        (
            'vllm:num_requests_waiting{engine="0",model_name="a} \\"b"} 2.0\n'
            'vllm:num_requests_waiting{engine="1"} 3.0\nvllm:num_requests_waiting_by_reason{reason="x"} 5.0\n'
            'vllm:kv_cache_usage_perc{engine="0"} 0.5\nvllm:kv_cache_usage_perc{engine="1"} 0.75\n'
            "vllm:prefix_cache_hits_total 1.6e+03\nvllm:gpu_prefix_cache_hits_total 1600\n",
            {"queue_size": 5, "kv_cache_use": 0.75, "prefix_cache_hits": 1600},
        ),
        ("sglang:num_running_reqs 4\r\nsglang:cached_tokens_total 9\r\n", {"batch_size": 4, "prefix_cache_hits": 9}),
        ("llamacpp:requests_deferred 1\nllamacpp:kv_cache_usage_ratio NaN\n", {"queue_size": 1}),
        ("tgi_batch_current_size {oops\ntgi_batch_current_size many\nte_queue_size 2\n", {"queue_size": 2}),
        ("<html>a login page</html>", {}),
    ],
)
def test_each_engines_metrics_are_read(page, expected):
    with metrics_server(page) as server:
        assert probe_of(server.url)() == UNREAD | expected


def test_teis_batch_size_is_the_mean_since_the_last_reading():
    with metrics_server("te_batch_next_size_sum 100\nte_batch_next_size_count 50\n") as server:
        probe = probe_of(server.url)
        assert probe()["batch_size"] is None
        server.page = "te_batch_next_size_sum 132\nte_batch_next_size_count 54\n"
        assert [probe()["batch_size"], probe()["batch_size"]] == [8, None]


def test_teis_empty_batches_are_left_out():
    def page(inputs, batches, empty):
        buckets = "".join(f'te_batch_next_tokens_bucket{{le="{le}"}} {n}\n' for le, n in ((1, empty), (16, batches)))
        return f"te_batch_next_size_sum {inputs}\nte_batch_next_size_count {batches}\n{buckets}"

    with metrics_server(page(10, 20, 10)) as server:
        probe, sizes = probe_of(server.url), []
        for server.page in (page(10, 20, 10), page(22, 26, 13), page(22, 27, 14)):
            sizes.append(probe()["batch_size"])
    assert sizes == [None, 4, None]


def test_a_gateways_query_goes_with_the_request_for_metrics():
    with metrics_server("tgi_queue_size 1\n") as server:
        probe_of(server.url, query="?tenant=a")()
    assert server.asked[0][0] == "/metrics?tenant=a"


def test_metrics_are_read_directly_over_https_with_the_key_and_the_path_prefix(tmp_path, monkeypatch):
    need(shutil.which("openssl"), "openssl makes the test's certificate")
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, timeout=60)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with metrics_server("trtllm_kv_cache_utilization 0.25\n", tls=tls) as server, metrics_server("") as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert probe_of(server.url, api_key="k")() == UNREAD
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert probe_of(f"{server.url}/llm", api_key="k", engine="trtllm")()["kv_cache_use"] == 0.25
    assert server.asked == [("/llm/prometheus/metrics", "Bearer k")]


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (401, 1), (503, 2)])
def test_a_server_without_metrics_is_asked_once_and_a_struggling_one_again(status, requests):
    with metrics_server("tgi_queue_size 1\n", status) as server:
        probe = probe_of(server.url)
        assert [probe(), probe()] == [UNREAD, UNREAD]
    assert len(server.asked) == requests


def test_a_trickling_silent_or_closed_server_reads_as_none():
    with metrics_server("tgi_queue_size 1\n", trickle=True) as server:
        assert probe_of(server.url, timeout_s=0.2)() == UNREAD
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        probe = probe_of(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.2)
        assert probe() == UNREAD
        silent.listen()
        assert probe() == UNREAD


def test_the_host_shows_work_that_was_done():
    probe, began = host_probe(), time.process_time()
    while time.process_time() - began < 0.1:
        pass
    reading = probe()
    assert 0 < reading["cpu_percent"] <= 100
    assert reading["memory_bytes"] > 2**20


@pytest.mark.parametrize(("role", "counted"), [("txi_backend.measuring.load.worker", True), ("server", False)])
def test_the_clients_cpu_includes_its_load_workers_but_not_a_server(role, counted):
    work = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"
    probe, began = host_probe(), time.monotonic()
    with subprocess.Popen([sys.executable, "-c", work, role], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        seconds = probe()["client_cpu_percent"] / 100 * (time.monotonic() - began)
        child.communicate(b"\n")
    assert (seconds > 0.2) == counted


def cpu_samples(count, host, server, client=10, cores=2):
    reading = {"cpu_percent": host, "cores": cores, "client_cpu_percent": client}
    return [Sample(0, n / 2, server={"cpu_percent": server}, host=reading) for n in range(count)]


def test_a_machine_that_others_filled_is_reported():
    notice = busy_host(cpu_samples(5, host=100, server=30) + cpu_samples(5, host=60, server=100))
    assert notice.code == "busy_host"
    assert "50% of the stage: other processes used 1.6 of its 2 cores, and the server used 0.3" in notice.message


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(cpu_samples(10, host=100, server=180), id="the server filled it"),
        pytest.param(cpu_samples(10, host=100, server=25, client=160), id="the load generator filled it"),
        pytest.param(cpu_samples(10, host=100, server=None), id="the server's use is unknown"),
        pytest.param(cpu_samples(10, host=50, server=100, cores=64), id="cores to spare"),
        pytest.param(cpu_samples(3, host=100, server=25) + cpu_samples(20, host=55, server=100), id="a short spike"),
        pytest.param([Sample(0, 0, server={"cpu_percent": 1}, host={"cpu_percent": 100})] * 9, id="an older run"),
        pytest.param([], id="no samples"),
    ],
)
def test_no_one_else_is_blamed_without_evidence(samples):
    assert busy_host(samples) is None


def test_energy_comes_from_a_counter_where_there_is_one_and_else_from_power():
    samples = [
        Sample(0, 0.0, [card(energy_j=1000, power_w=1, memory_bytes=9), card("b", power_w=100, memory_bytes=1)]),
        Sample(0, 0.5, [card(energy_j=None, memory_bytes=7), card("b", power_w=300, memory_bytes=6)]),
        Sample(0, 1.0, server={"memory_bytes": 42.0}),
        Sample(0, 2.0, [card(energy_j=1450, power_w=1, memory_bytes=1), card("b", power_w=300, memory_bytes=8)]),
    ]
    assert resources(samples, STAGE, price_per_hour=3.6) == Resources(13, 42, 1000, 10, pytest.approx(20))


@pytest.mark.parametrize("last", [1000, 3])
def test_a_counter_that_stood_still_or_restarted_gives_way_to_power(last):
    samples = [Sample(0, 0, [card(energy_j=1000, power_w=200)]), Sample(0, 0.05, [card(energy_j=last, power_w=200)])]
    assert resources(samples, STAGE, None).energy_j == pytest.approx(10)


def test_what_cannot_be_known_is_none_and_not_a_part_of_it():
    partly = [Sample(0, time_s, [card(power_w=100, memory_bytes=5), card("b")]) for time_s in (0, 1)]
    assert resources(partly, STAGE, None) == resources([], STAGE, None) == Resources()
    assert resources([], Stage(StageLoad(1), duration_s=2), 3.6) == Resources()


def test_without_output_the_cost_is_per_input_token():
    stage = Stage(StageLoad(1), duration_s=2, tokens=Tokens(input=500))
    assert resources([], stage, 3.6).cost_per_million_tokens == pytest.approx(4)
    assert resources([], stage, 0).cost_per_million_tokens == 0


def test_only_prefix_cache_hits_within_a_stage_warn():
    def read(hits, stage=0):
        return Sample(stage, 0, engine=UNREAD | {"queue_size": 0, "prefix_cache_hits": hits})

    failed = Sample(0, 0, engine=UNREAD)
    assert sample_warnings([failed, read(900), failed, read(900), read(950, stage=1), read(950, stage=1)]) == []
    for samples in ([read(900), failed, read(2900)], [read(None), read(2000)]):
        (warning,) = sample_warnings(samples)
        assert (warning.code, "2,000 prompt tokens" in warning.message) == ("prefix_cache", True)
