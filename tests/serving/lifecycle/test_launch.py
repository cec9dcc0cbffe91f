"""A launch on a real runtime: what goes wrong, what the user is told, and that nothing is left."""

import json
import signal
import socket
import time
from pathlib import Path

import pytest

from tests.support import txi, wait_for
from txi_backend import LaunchError, ServerConfig, benchmark, serve
from txi_backend.serving import readiness
from txi_backend.serving.runtimes import open_runtime

QUICK = ["--requests", 4, "--concurrency", 2, "--input-tokens", 16, "--output-tokens", 4]


def stages_saved(folder):
    path = Path(folder, "report.json")
    return len(json.loads(path.read_text())["stages"]) if path.exists() else 0


def test_bench_launches_measures_and_removes(stand):
    done = txi("bench", *stand.args(), *QUICK, "--json", "--out", "run")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report == json.loads(Path("run/report.json").read_text())
    assert (report["valid"], report["server"]["runtime"], report["server"]["image"]) == (
        True,
        stand.runtime,
        stand.image,
    )
    assert report["stages"][0]["tokens"]["output"] == 16
    assert report["startup_s"].keys() >= {"download", "pull", "start", "ready", "first_request"}
    assert {path.name for path in Path("run").iterdir()} == {
        *("report.json", "report.html", "requests.jsonl", "samples.jsonl", "server.log", "config.yaml")
    }
    assert stand.servers() == stand.processes() == []

    again = json.loads(txi("bench", "-c", "run/config.yaml", "--json").stdout)
    assert again["config"] == report["config"]
    assert again["valid"]


def test_l1_a_crash_while_loading_gives_code_cause_remedy_and_log(stand):
    done = txi("bench", *stand.args("crash"), "--startup-timeout", "10m", "--out", "run", timeout=60)
    assert done.returncode == 3
    for part in ("exited with code 1", "Likely cause:", "Next step:", "CUDA out of memory", "run/server.log"):
        assert part in done.stderr
    assert "OutOfMemoryError" in Path("run/server.log").read_text()
    assert stand.servers() == []


@pytest.mark.parametrize(("fault", "answer"), [("silent", "no answer"), ("unhealthy", "HTTP 503")])
def test_l2_l3_a_server_that_is_never_healthy_meets_the_deadline_whatever_it_logs(stand, fault, answer):
    for seconds in (2, 8, 30):  # A slow machine may need more than the first to start the server at all.
        config = ServerConfig(**stand.config(fault, connection_timeout=seconds))
        with pytest.raises(LaunchError, match=f"not healthy within {seconds} s") as raised, serve(config):
            pass
        assert stand.servers() == []
        if answer in (headline := str(raised.value).partition("\n")[0]):
            break
    assert answer in headline


def test_a_last_health_request_that_the_deadline_cut_short_does_not_hide_the_answer(in_process, monkeypatch):
    answers = iter(["HTTP 503"])
    monkeypatch.setattr(readiness, "health", lambda server, timeout_s: next(answers, readiness.TIMED_OUT))
    with pytest.raises(LaunchError, match="HTTP 503"), serve(ServerConfig(**in_process.config(connection_timeout=1))):
        pass


def test_l3_a_harmless_traceback_in_the_log_stops_nothing(stand):
    with serve(ServerConfig(**stand.config("noisy"))) as server:
        assert server.generate("Hello", max_new_tokens=2) == " the time"
        assert "Traceback" in server.logs()


def test_a_healthy_server_that_cannot_answer_is_not_ready(stand):
    config = ServerConfig(**stand.config(scripted="--ttft-ms 60000", first_request_timeout=0.3))
    with pytest.raises(LaunchError, match="first request failed"), serve(config):
        pass
    assert stand.servers() == []


def test_l4_an_exception_in_the_block_removes_the_server_and_its_workers(stand):
    with pytest.raises(ZeroDivisionError), serve(ServerConfig(**stand.config("workers"))):
        assert len(stand.servers()) == (1 if stand.runtime == "docker" else 2)
        raise ZeroDivisionError
    assert stand.servers() == stand.processes() == []


def test_l5_a_server_that_is_already_gone_closes_quietly(stand):
    with serve(ServerConfig(**stand.config())):
        [server] = [s for s in open_runtime(stand.runtime).instances() if s.lease.user == stand.user]
        server.remove()
        server.remove()
        assert stand.servers() == []


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_l4_an_interrupt_keeps_what_was_measured(stand, number, code):
    command = stand.spawn(
        "bench", *stand.args(), "--duration", "1s", "--concurrency", "1,2,3,4,5,6,7,8", "--out", "run"
    )
    wait_for(lambda: stages_saved("run"))
    command.send_signal(number)
    _, said = command.communicate(timeout=30)
    assert (command.returncode, "Traceback" in said) == (code, False)
    report = json.loads(Path("run/report.json").read_text())
    assert (report["valid"], report["complete"]) == (False, False)
    assert report["stages"][0]["requests"]["ok"] > 0
    assert Path("run/report.html").exists()
    assert stand.servers() == []


def test_death_in_mid_benchmark_keeps_what_was_measured(stand, tmp_path):
    (flags := tmp_path / "flags").mkdir()
    where = {"environment": [f"DIE={flags}/die"]} | ({"volumes": [f"{flags}:{flags}"]} if stand.image else {})
    loads = ["--duration", "1s", "--concurrency", "1,2,3,4,5,6,7,8"]
    command = stand.spawn("bench", *stand.args("mortal", **where), *loads, "--out", "run", "--json")
    wait_for(lambda: stages_saved("run"))
    (flags / "die").touch()
    printed, said = command.communicate(timeout=30)
    report = json.loads(printed)
    assert command.returncode == 3
    assert "exited with code 137 during the benchmark" in report["error"]
    assert "exited with code 137" in said
    assert not report["valid"] and len(report["stages"]) < 8
    first = report["stages"][0]
    assert first["valid"] or "client_lag" in [warning["code"] for warning in first["warnings"]], first["warnings"]
    assert len(Path("run/requests.jsonl").read_text().splitlines()) >= report["stages"][0]["requests"]["ok"] > 0
    assert stand.servers() == []


def test_a_busy_port_is_named(stand):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        config = ServerConfig(**stand.config(ports={"80/tcp": ["127.0.0.1", port]}))
        with pytest.raises(LaunchError, match=rf"(?s){port}.*Pick another"), serve(config):
            pass
    assert stand.servers() == []


@pytest.mark.slow
def test_l11_eight_launches_at_once_come_up_on_their_own_loopback_ports(stand):
    commands = [stand.spawn("up", *stand.args(), "--name", f"n{index}", "--json") for index in range(8)]
    results = [command.communicate(timeout=120) for command in commands]
    assert [command.returncode for command in commands] == [0] * 8, results
    urls = {json.loads(printed)["url"] for printed, _ in results}
    assert len(urls) == len(stand.servers()) == 8
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
    assert {port["IP"] for each in stand.containers() for port in each["Ports"]} <= {"127.0.0.1"}


def test_l11_no_secret_is_printed_or_saved(stand, monkeypatch):
    token, key = "not-shaped-like-a-token", "swordfish-swordfish"
    monkeypatch.setenv("HF_TOKEN", token)
    args = [*stand.args(environment=["HF_TOKEN"]), "--api-key", key]
    runs = [txi("bench", *args, *QUICK, "--out", "run"), txi("plan", *args), txi("plan", *args, "--json")]
    assert [done.returncode for done in runs] == [0, 0, 0]
    assert 'api_key: Some("***"), token: ***' in Path("run/server.log").read_text()
    for text in [done.stdout + done.stderr for done in runs] + [path.read_text() for path in Path("run").iterdir()]:
        assert token not in text and key not in text
    assert not list(Path("state").glob("keys/*"))


def test_the_python_api_keeps_results_in_memory(in_process):
    with serve(ServerConfig(**in_process.config())) as server:
        report = benchmark(server, concurrency=[1, 2], requests=5, output_tokens=3, slo="latency.p50<1h")
    assert [stage.tokens.output for stage in report.stages] == [15, 15]
    assert (report.passed, report.slo_met, report.folder, report.server.runtime) == (True, True, None, "process")
    assert not Path("txi-runs").exists()


def test_a_missing_program_is_named_before_any_start(in_process):
    began = time.time()
    with (
        pytest.raises(LaunchError, match="vllm is not on PATH"),
        serve(ServerConfig(**in_process.config(engine="vllm"))),
    ):
        pass
    assert not [p for p in in_process.processes() if p.create_time() >= began]


def test_a_call_to_a_server_that_has_died_gives_its_diagnosis(in_process, tmp_path):
    with serve(ServerConfig(**in_process.config("mortal", environment=[f"DIE={tmp_path}/die"]))) as server:
        (tmp_path / "die").touch()
        wait_for(lambda: not in_process.servers())
        with pytest.raises(LaunchError, match="exited with code 137 while it was in use"):
            server.generate("Hello")
