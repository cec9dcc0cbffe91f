"""Endpoints and exported scripts on a node of a real Slurm."""

import json
import re
from pathlib import Path

import psutil
import pytest
import requests

from tests.support import command_of, txi, wait_for
from tests.support.slurm import jobs, read_until, slurm
from txi_backend.core.http import request_headers

pytestmark = pytest.mark.slurm


def status(url, key=None):
    with requests.Session() as session:
        session.trust_env = False
        body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
        return session.post(f"{url}/generate", json=body, headers=request_headers(key), timeout=30).status_code


def command_lines():
    return " ".join(" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def test_an_endpoint_has_a_key_that_no_command_line_or_script_shows(on_slurm):
    done = txi("up", *on_slurm.args("workers"), "--json", "--ttl", "30m")
    assert done.returncode == 0, done.stderr
    row, [job] = json.loads(done.stdout), jobs()
    url, key = row["url"], row["api_key"]
    assert re.fullmatch(r"http://node[12]:\d+", url) and (status(url), status(url, key)) == (401, 200)
    shown = [slurm("scontrol", "show", "job", job), slurm("scontrol", "write", "batch_script", job, "-")]
    logged = txi("logs", "tiny").stdout
    assert 'Some("***")' in logged and key not in " ".join([*shown, command_lines(), logged])
    assert jobs("%l") == ["32:00"]

    elsewhere = {"TXI_USER": f"{on_slurm.user}@another-login-node"}
    listed = json.loads(txi("ps", "--json", env=elsewhere).stdout)
    assert (listed["state"], listed["url"], listed["runtime"]) == ("running", url, "slurm")
    assert json.loads(txi("up", *on_slurm.args("workers"), "--json").stdout)["url"] == url
    assert txi("down", "tiny", env=elsewhere).returncode == 0
    assert jobs() == on_slurm.servers() == []
    wait_for(lambda: not on_slurm.processes())
    assert not Path(row["api_key_file"]).exists()


def test_the_ttl_counts_from_the_jobs_start(on_slurm):
    command = on_slurm.spawn("up", *on_slurm.args(slurm={"options": ["--hold"]}), "--ttl", "20s", "--json")
    read_until(command.stderr, "JobHeldUser")
    assert json.loads(txi("ps", "--json").stdout)["expires_at"] is None
    slurm("scontrol", "release", *jobs())
    row = json.loads(command.communicate(timeout=60)[0])
    assert row["expires_at"] and status(row["url"], row["api_key"]) == 200
    wait_for(lambda: not jobs() and not on_slurm.processes())
    assert txi("ps", "--json").stdout == ""


def test_the_job_ends_an_idle_endpoint_with_nothing_running_on_the_login_node(on_slurm):
    assert txi("up", *on_slurm.args(), "--idle-timeout", "4s", "--ttl", "none").returncode == 0
    assert jobs("%l") == ["1:00:00"]
    [watchdog] = [p for p in on_slurm.processes() if '"slurm", "address": ""' in " ".join(command_of(p))]
    watchdog.kill()
    wait_for(lambda: not jobs() and not on_slurm.processes())


def test_run_gives_the_command_the_nodes_url_and_key(on_slurm):
    fetch = """curl -sf -H "Authorization: Bearer $TXI_API_KEY" "$TXI_URL/generate" --json '{"inputs":"a"}' && exit 7"""
    done = txi("run", *on_slurm.args(), "--", "sh", "-c", fetch, env={"no_proxy": "*"})
    assert (done.returncode, "generated_text" in done.stdout) == (7, True), done.stderr
    assert jobs() == on_slurm.processes() == []


def test_an_endpoint_that_fails_to_start_gives_its_diagnosis(on_slurm):
    done = txi("up", *on_slurm.args("silent", connection_timeout=2))
    assert (done.returncode, "not healthy within 2 s" in done.stderr) == (3, True), done.stderr
    assert jobs() == on_slurm.servers() == []


def test_an_exported_script_serves_without_txi_and_keeps_the_users_text(on_slurm):
    text = """a "b" 'c' \\ $(touch run) `touch run` # d"""
    model = on_slurm.model.rename("odd, $(touch run) 'name'")
    settings = {"model": str(model), "slurm": {"options": [f"--comment={text}"]}}
    settings["environment"] = [f"HF_TOKEN={text} too"]  # An option that holds the secret itself would be left out.
    args = [word for word in on_slurm.args(**settings) if "server.runtime" not in word]
    done = txi("export", *args, "--format", "sbatch", "--port", 8123, "--out", "serve.sh")
    assert done.returncode == 0, done.stderr
    job = slurm("env", "HF_TOKEN=a-secret-value", "sbatch", "--parsable", "serve.sh")
    try:
        log = Path(f"slurm-{job}.out")
        wait_for(lambda: (log.exists() and "listening" in log.read_text()) or not jobs())
        assert jobs("%k") == [text], log.read_text()
        url, key = re.search(r"http://node\S+", log.read_text())[0], Path(f"txi-{job}.key")
        assert (status(url), status(url, key.read_text()), key.stat().st_mode & 0o77) == (401, 200, 0)
        assert "token: a-secret-value" in log.read_text() and key.read_text() not in command_lines()
    finally:
        slurm("scancel", job)
    wait_for(lambda: not jobs() and not on_slurm.processes())
    assert not Path("run").exists()
