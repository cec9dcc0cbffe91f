"""`up`, `ps`, `logs`, `down`, `run`, `check` and the pytest plugin, as a user runs them."""

import json
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest
import requests

from tests.support import txi, wait_for
from txi_backend.serving.runtimes.process import free_port


def up(stand, *args, **settings):
    done = txi("up", *stand.args(**settings), "--json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def generate(url, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(f"{url}/generate", b'{"inputs":"a","parameters":{"max_new_tokens":1}}', headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


def test_an_endpoint_is_listed_used_and_removed_from_other_shells(stand):
    done = txi("up", *stand.args())
    url, example = done.stdout.strip(), done.stderr.splitlines()[-1]
    assert "generated_text" in subprocess.run(example, shell=True, capture_output=True, text=True, timeout=30).stdout
    row = json.loads(txi("ps", "--json").stdout)
    assert (row["name"], row["url"], row["engine"], row["state"]) == ("tiny", url, "tgi", "running")
    assert row["expires_at"] and url in txi("ps").stdout
    report = json.loads(txi("bench", "--name", "tiny", "--requests", 2, "--concurrency", 1, "--json").stdout)
    assert (report["valid"], report["server"]["runtime"]) == (True, stand.runtime)

    follower = stand.spawn("logs", "-f", "tiny")
    assert follower.stdout.readline().startswith("Args")
    assert txi("down", "tiny").returncode == 0
    assert stand.servers() == []
    follower.communicate(timeout=30)
    wait_for(lambda: not stand.processes())
    assert txi("down", "tiny").returncode == 2


@pytest.mark.slow
def test_up_again_returns_the_same_endpoint_and_another_config_needs_replace(stand):
    racing = [stand.spawn("up", *stand.args(), "--json") for _ in range(2)]
    first, second = (json.loads(command.communicate(timeout=60)[0]) for command in racing)
    assert first == second and len(stand.servers()) == 1
    refused = txi("up", *stand.args(dtype="float16"))
    assert (refused.returncode, "--replace" in refused.stderr) == (2, True)
    assert txi("up", *stand.args(pooling="cls"), "--replace").returncode == 2
    assert txi("up", stand.model, "--engine", "vllm", "--runtime", "process", "--replace").returncode == 3
    assert generate(first["url"]) == 200, "a config that cannot run must not cost the old endpoint"
    assert up(stand, "--replace", dtype="float16")["url"] != first["url"]
    assert len(stand.servers()) == 1


def test_down_touches_only_this_users_endpoints(stand):
    up(stand)
    stranger = {"TXI_USER": "someone-else"}
    assert txi("ps", "--json", env=stranger).stdout == ""
    assert txi("down", "--all", env=stranger).returncode == 0
    assert "belongs to" in txi("down", "tiny", env=stranger).stderr
    assert len(stand.servers()) == 1
    assert txi("down", "--all").returncode == 0
    assert stand.servers() == []


@pytest.mark.docker
def test_down_leaves_a_container_that_txi_did_not_make(in_docker):
    name = f"txi-{in_docker.user}"
    other = in_docker.client.containers.create(in_docker.image, name=name)
    try:
        assert (txi("down", name).returncode, txi("down", "--all").returncode) == (2, 0)
        assert in_docker.client.containers.get(name).id == other.id
    finally:
        other.remove(force=True)


@pytest.mark.slow
def test_the_ttl_ends_an_endpoint_with_no_command_running(stand):
    began = time.monotonic()
    command = stand.spawn("up", *stand.args(), "--ttl", "3s")
    wait_for(stand.servers)
    command.communicate(timeout=60)
    wait_for(lambda: not stand.servers() and not stand.processes())
    assert time.monotonic() - began >= 3


@pytest.mark.slow
def test_the_idle_timeout_waits_for_the_last_request(stand):
    for idle_s in (2, 8):  # On a machine that stalls, the first may rightly pass between two requests.
        last = time.monotonic()
        url, began = up(stand, "--idle-timeout", f"{idle_s}s", "--ttl", "none")["url"], time.monotonic()
        with suppress(requests.ConnectionError):
            while (now := time.monotonic()) - began < idle_s + 1.5:
                assert generate(url) == 200
                last = now
                time.sleep(0.2)
        wait_for(lambda: not stand.servers() and not stand.processes())
        assert time.monotonic() - last >= idle_s
        if was_kept := last - began > idle_s:
            break
    assert was_kept


def test_publishing_beyond_loopback_brings_a_private_key_that_is_shown_once(stand):
    row = up(stand, "--host", "0.0.0.0")
    key, file = row["api_key"], Path(row["api_key_file"])
    assert (generate(row["url"]), generate(row["url"], key)) == (401, 200)
    assert (file.read_text(), file.stat().st_mode & 0o777) == (key, 0o600)
    attached = txi("bench", "--name", "tiny", "--requests", 1, "--concurrency", 1, "--out", "run")
    assert attached.returncode == 0
    later = [attached, txi("logs", "tiny"), txi("ps", "--json"), txi("up", *stand.args(), "--host", "0.0.0.0")]
    texts = [done.stdout + done.stderr for done in later] + [path.read_text() for path in Path("run").iterdir()]
    assert not [text for text in [*texts, str(stand.containers())] if key in text]
    txi("down", "tiny")
    assert not file.exists()
    assert generate(up(stand, "--host", "0.0.0.0", "--no-api-key")["url"]) == 200


def test_run_sets_the_url_and_exits_as_the_command_does(stand):
    script = 'echo "$TXI_URL $OPENAI_BASE_URL $OPENAI_API_KEY" -- "$1"; sleep 600 >&- 2>&- & exit 7'
    done = txi("run", *stand.args(), "--", "sh", "-c", script, "sh", "--json", env={"OPENAI_API_KEY": "real"})
    url, base, key, _, word = done.stdout.split()
    assert (done.returncode, base, key, word) == (7, f"{url}/v1", "unused", "--json")
    assert stand.servers() == stand.processes() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_passes_signals_on(in_process, number):
    script = "trap 'exit 42' INT TERM; echo up; while :; do sleep 0.05; done"
    command = in_process.spawn("run", *in_process.args(), "--", "sh", "-c", script, start_new_session=True)
    assert command.stdout.readline() == "up\n"
    command.send_signal(number)
    command.communicate(timeout=30)
    assert (command.returncode, in_process.servers()) == (42, [])


def test_run_refuses_a_missing_command_before_it_launches(in_process):
    for command in ([], ["--", "no-such-command"]):
        done = txi("run", *in_process.args(), *command)
        assert (done.returncode, "Starting" in done.stderr) == (2, False)


@pytest.mark.parametrize(("fault", "code", "failures"), [("", 0, 0), ("crash", 3, 1)])
def test_check_exits_by_the_result_and_writes_junit(in_process, fault, code, failures):
    done = txi("check", *in_process.args(fault), "--junit", "out/check.xml", "--out", "out")
    assert done.returncode == code, done.stdout + done.stderr
    suite = ElementTree.parse("out/check.xml")
    assert suite.findall(".//testcase") and len(suite.findall(".//failure")) == failures
    assert "Args" in Path("out/server.log").read_text()


def test_the_pytest_plugin_gives_one_endpoint_to_a_whole_session(in_process):
    Path("test_theirs.py").write_text(
        "import pytest, txi_backend\n"
        "@pytest.fixture(scope='session')\n"
        f"def txi_config(): return txi_backend.ServerConfig(**{in_process.config()!r})\n"
        "@pytest.mark.parametrize('n', [1, 2])\n"
        "def test_it(txi_server, n): print('URL', txi_server.url); assert txi_server.generate('a', max_new_tokens=n)\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-qs", "test_theirs.py"], capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
    assert len({line.split()[-1] for line in done.stdout.splitlines() if "URL" in line}) == 1
    assert in_process.servers() == []


def test_a_forwarded_secret_is_masked_by_later_commands_and_is_part_of_the_config(in_process):
    secrets = ["HF_TOKEN=first-secret", "PGPASSWORD=other-secret"]
    row = up(in_process, "--api-key", "given-key", environment=secrets)
    assert Path(row["api_key_file"]).read_text() == "given-key" and "api_key" not in row
    assert "token: ***" in txi("logs", "tiny").stdout
    assert "-secret" not in txi("plan", *in_process.args(environment=secrets)).stdout
    respelt = up(in_process, "--api-key", "given-key", "--startup-timeout", 99, environment=secrets, model="./tiny/")
    assert respelt["url"] == row["url"]
    changed = in_process.args(environment=["HF_TOKEN=second-secret", secrets[1]])
    assert txi("up", *changed, "--api-key", "given-key").returncode == 2
    assert txi("check", "--name", "tiny", "--task", "embed").returncode == 2


def test_a_port_is_neither_given_nor_chosen_while_its_server_still_loads(in_process, monkeypatch):
    port = free_port()
    loading = in_process.spawn("up", *in_process.args("silent"), "--port", port)
    wait_for(in_process.servers)
    second = txi("up", *in_process.args(), "--name", "second", "--port", port)
    assert (second.returncode, f"has port {port}" in second.stderr) == (3, True)
    # After a minute the kernel may offer that port again. Here it does so at once.
    offers, create = [port], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda address: create((address[0], offers.pop() if offers else 0)))
    assert free_port() != port and not offers
    loading.terminate()
    loading.communicate(timeout=30)


def test_down_does_not_report_success_when_the_engine_cannot_be_asked(in_process, tmp_path):
    done = txi("down", "--all", env={"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"})
    assert (done.returncode, "does not answer" in done.stderr) == (3, True)
