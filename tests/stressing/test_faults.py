"""Whole stress tests, with shorter waits. benchmarks/stress.py plants every fault, with the real ones."""

import gc
import json
import shutil
from xml.etree import ElementTree

import pytest

from benchmarks.simulator.rig import make_rig, path_with_simulator
from tests.support import need, txi
from tests.support.models import write_tokenizer
from tests.support.scripted import Scripted, response
from txi_backend import InputError, ServerConfig, load_reports, stress
from txi_backend.measuring.load.runner import Runner
from txi_backend.stressing import cancel, rig, run, soak, spike, stopping, usual
from txi_backend.stressing.findings import Finding
from txi_backend.stressing.flow import Flow
from txi_backend.stressing.usual import Usual

LOAD = {"concurrency": 3, "input_tokens": 16, "output_tokens": 8}


@pytest.fixture(autouse=True)
def shorter(monkeypatch):
    for module, values in {
        usual: {"LEAST_S": 0.5},
        spike: {"SPIKE_S": 1, "RECOVERY_S": 3, "HOLD_S": 0.5},
        cancel: {"GRACE_S": 2.5, "_QUOTA_S": 8},
        stopping: {"NOTICE_S": 1, "WATCH_S": 0.5},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    def config(profile, **settings):
        write_tokenizer(tmp_path)
        model, _, host, *_ = make_rig(tmp_path / "rig", tmp_path, gpus=2)
        monkeypatch.setenv("PATH", path_with_simulator())
        monkeypatch.setenv("SIMULATOR_PROFILE", json.dumps({"speed": 0.4, "startup_s": 0} | profile))
        return ServerConfig(model=model, host_root=host, engine="vllm", runtime="process", **settings)

    return config


def outcomes(result):
    return {each.name: each.passed for each in result.scenarios}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "faults", "evidence"),
    [
        ("context", {"crashes_on_long": 1}, "The server died"),
        ("spike", {"stays_slow": 6}, "still not back within twice the usual latency"),
        ("cancel", {"ignores_hang_ups": 1}, "still generated for 20 requests"),
        ("cancel", {"ignores_unstreamed": 1}, "replies that were not streamed"),
        ("cancel", {"ignores_queued": 1}, "still generated for"),
        ("cancel", {"gateway_leaks_slots": 16}, "Too many concurrent requests"),
        ("cancel", {"breaks_for_good": 40}, "The engine is dead"),
        ("soak", {"child_leaks_memory": 600_000}, "that is no cache"),
        ("drain", {"ends_early_at_stop": 1}, "ended early and with no error"),
        ("drain", {"drops_unstreamed_at_stop": 1}, "failed"),
        ("drain", {"drops_queued_at_stop": 1}, "failed"),
        ("failover", {"fails_with_peer": 1}, "Its peer is gone"),
    ],
)
def test_a_planted_fault_fails_its_scenario(scenario, faults, evidence, simulated):
    need(scenario not in ("drain", "failover") or shutil.which("haproxy"), "HAProxy is not installed")
    replicas = 1 + (scenario in ("drain", "failover"))  # A router must not hide a replica's fault.
    batch = (32 if scenario == "cancel" else 8) if any("queued" in name for name in faults) else None
    server = simulated({"faults": faults}, replicas=replicas, max_batch_size=batch)
    also = ["cancel"] * (scenario == "context")  # It gets a new server.
    result = stress(server, only=[scenario, *also], duration=27 if scenario == "soak" else None, **LOAD)
    assert outcomes(result) == {scenario: False} | dict.fromkeys(also, True), result.scenarios
    assert not result.passed and evidence in result.failed[0].evidence and result.failed[0].advice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "evidence"),
    [
        ({"caps_connections": 64}, "not be judged for 80 clients at once"),
        ({"caps_unstreamed": 100}, "not be judged for replies that were not streamed"),
        ({"caps_connections": 16}, "16 clients hung up"),
    ],
)
def test_clients_that_a_gateway_turns_away_before_the_hang_ups_fail_nothing(simulated, limits, evidence):
    [found] = stress(simulated({"faults": limits}), only="cancel", **LOAD).scenarios
    assert found.passed and evidence in found.evidence


@pytest.mark.slow
def test_a_quota_that_the_hang_ups_use_up_is_no_fault_of_the_engine(simulated, monkeypatch):
    monkeypatch.setattr(usual, "_ENOUGH", 3)
    monkeypatch.setattr(cancel, "_QUOTA_S", 64)
    [found] = stress(simulated({"faults": {"has_quota": 120}}), only="cancel", **LOAD | {"rate": 2}).scenarios
    assert found.passed is not False and ("could not be judged" in found.evidence or "rate limit" in found.evidence)


@pytest.mark.slow
def test_a_stop_gives_a_server_that_gains_nothing_from_batches_no_more_than_it_can_finish(simulated, monkeypatch):
    monkeypatch.setattr(usual, "_ENOUGH", 3)
    server = simulated({"speed": 1, "sequence_us": 10_000}, max_batch_size=12)
    asked = []
    start = rig.Rig.start_listed
    monkeypatch.setattr(rig.Rig, "start_listed", lambda *a, **k: asked.append(a[1][0].output_tokens) or start(*a, **k))
    assert stress(server, only="drain", concurrency=1, input_tokens=16, output_tokens=200).passed
    assert asked[-1] < 200


@pytest.mark.slow
def test_a_hang_behind_a_working_health_route_fails_once_and_the_rest_is_skipped(monkeypatch):
    for module in (rig, usual):
        monkeypatch.setattr(module, "PATIENCE_S", 1)
    monkeypatch.setattr(rig, "_LAST_CHANCE_S", 0.2)
    monkeypatch.setattr(usual, "_LONE_S", 2)
    hung = []

    def script(call):
        hung.extend([call] * (len(str(call.json)) > 12_000 and server.peak > 1))
        return [60] if hung else None

    with Scripted(script) as server:
        result = stress(server.url, only="context,spike,cancel", request_timeout=3, **LOAD)
    assert outcomes(result) == {"context": False, "spike": None, "cancel": None}
    assert "has not been itself since context" in result.scenarios[1].evidence


def test_an_encoder_at_a_url_is_told_the_load_first_and_is_never_signalled(tmp_path, caplog):
    out, junit = tmp_path / "out", tmp_path / "junit.xml"
    with Scripted(api="tei", max_input_tokens=256, ttft_ms=30) as server, caplog.at_level("INFO"):
        result = stress(
            server.url, only="context cancel drain failover", out=out, junit=junit, concurrency=3, api_key="hush-key"
        )
    assert result.passed and outcomes(result) == {"context": True, "cancel": None, "drain": None, "failover": None}
    assert "txi will send concurrency 3" in caplog.text and "up to 256 tokens" in caplog.text
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("*/skipped"))) == ("4", "0", 3)
    saved = {file.name: file.read_text() for file in out.iterdir()}
    assert json.loads(saved["stress.json"]) == json.loads(json.dumps(result.to_dict()))
    assert "It withstood the test" in saved["report.html"] and "hush-key" not in str(saved)
    assert sum(part.ok for part in result.timeline) == saved["requests.jsonl"].count('"error":null') > 20
    with pytest.raises(InputError, match="holds no run"):  # A history of benchmarks must not take it in.
        load_reports(tmp_path)
    with pytest.raises(InputError, match="already holds a stress test"):
        stress(server.url, out=out)


def test_a_server_that_fails_at_its_usual_load_does_not_pass(tmp_path):
    with Scripted(lambda call: [response({"error": "boom"}, 500)]) as server:
        done = txi("stress", "--url", server.url, "--json", "--out", tmp_path / "out")
    found = json.loads(done.stdout)
    assert done.returncode == 1 and not found["passed"] and "boom" in found["scenarios"][0]["evidence"]
    assert [each["passed"] for each in found["scenarios"]] == [False, None, None, None, None, None]


def test_refused_clients_wait_so_that_a_spike_stays_three_times_the_load():
    with Scripted(max_concurrent_requests=4, ttft_ms=100) as server:
        result = stress(server.url, only="spike", slo="ttft.p50<10s", **LOAD)
    refused = sum(part.refused for part in result.timeline)
    assert 0 < refused <= 9 * sum(each.seconds for each in result.scenarios) / 0.1


@pytest.mark.parametrize(
    ("status", "words"),
    [(500, "cannot do"), (400, "cannot do"), (503, "too busy, cannot do"), (503, "the queue is full, cannot do")],
)
def test_an_error_that_quotes_a_datasets_text_is_stored_without_it(tmp_path, status, words):
    (dataset := tmp_path / "prompts.txt").write_text("The patient Zebulon has a rare fever\nZebulon?\n" * 20)

    def script(call):
        return (
            "Zebulon" in str(call.json) and [response({"error": f"{words} {call.json['inputs']!r}"}, status)]
        ) or None

    with Scripted(script) as server:
        result = stress(server.url, dataset=dataset, out=tmp_path / "out", junit=tmp_path / "out.xml", concurrency=2)
    assert "cannot do" in result.failed[0].evidence
    assert not [file for file in (tmp_path / "out.xml", *(tmp_path / "out").iterdir()) if "Zeb" in file.read_text()]


@pytest.mark.parametrize("command", ["stress", "check"])
def test_junit_replaces_no_other_file(command, tmp_path):
    (own := tmp_path / "best.yaml").write_text("server: {}")
    with Scripted() as server:
        done = txi(command, "--url", server.url, "--junit", own)
    assert (done.returncode, own.read_text()) == (2, "server: {}") and "would be lost" in done.stderr


@pytest.mark.parametrize(("given_s", "passed"), [(70, False), (280, True)])
def test_a_soak_that_the_clock_made_too_short_to_judge_is_no_pass(monkeypatch, given_s, passed):
    monkeypatch.setattr(run, "TOTAL_S", given_s)
    monkeypatch.setattr(soak, "play", lambda *given: Finding(None, "Too few requests."))
    monkeypatch.setattr(spike, "play", lambda *given: Finding(True, ""))
    with Scripted() as server:
        assert stress(server.url, only="spike,soak", **LOAD).passed is passed


def test_a_soaks_earlier_stages_leave_nothing_in_memory(monkeypatch):
    def note(course):
        alive.append(sum(type(each) in (Flow, Runner) for each in gc.get_objects()))
        end_stage(course)

    alive, end_stage = [], soak.Course.end_stage
    monkeypatch.setattr(soak.Course, "end_stage", note)
    monkeypatch.setattr(soak, "_STAGE_S", 0.3)
    monkeypatch.setattr(Usual, "latency_s", 0.01)
    with Scripted() as server:
        stress(server.url, only="soak", duration=3, **LOAD)
    assert len(alive) >= 10 and alive[9] <= alive[1] + 2


def test_a_test_that_judged_nothing_does_not_pass(tmp_path):
    with Scripted() as server:
        result = stress(server.url, only="drain", junit=tmp_path / "junit.xml")
    assert not result.passed and ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"only": "spkie"}, "no scenario 'spkie'; choose from context"),
        ({"only": []}, "names no scenario"),
        ({"only": "spike", "duration": "1h"}, "add soak to --only"),
        ({"duration": 0}, "from 1s"),
        ({"concurrency": "unlimited", "requests": 5}, "a load that it can hold"),
    ],
)
def test_bad_input_is_refused_before_any_request(settings, message):
    with Scripted() as server, pytest.raises(InputError, match=message):
        stress(server.url, **settings)
    assert not server.calls
