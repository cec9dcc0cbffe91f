"""Keys, draining and mounts: the scripts that txi puts around a server run here, with stand-ins for the engines."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import yaml

from tests.serving.engines.cases import GGUF, LLM, host, model, planned, value
from tests.serving.engines.test_exports import after
from tests.support import wait_for
from tests.support.models import gguf_file, model_folder
from txi_backend.api.deployment import export_server
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand, Reporter
from txi_backend.errors import InputError
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.vllm_gate import RequireKey
from txi_backend.serving.launch import DRAIN_S
from txi_backend.serving.models.sources import inspect_model
from txi_backend.serving.plan import plan
from txi_backend.serving.runtimes.process import free_port

KEY = "#s3same:'\"\\$(x)%s"
FORMS = ("docker", "compose", "kubernetes", "sbatch")
REPORTER = """
import importlib, json, os, sys
seen = {"args": sys.argv[1:]}
if "--config" in sys.argv:
    path = sys.argv[sys.argv.index("--config") + 1]
    seen |= {"config": open(path).read(), "mode": os.stat(path).st_mode & 0o777}
if "--middleware" in sys.argv:
    module, name = sys.argv[sys.argv.index("--middleware") + 1].rsplit(".", 1)
    seen["key"] = getattr(importlib.import_module(module), name)(None).key.decode()
print(json.dumps(seen))
"""
BUSY_SERVER = """
import http.server, pathlib, sys
class Metrics(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        asked, busy = pathlib.Path("asked"), pathlib.Path("busy").exists()
        with asked.open("a") as file:
            file.write(self.headers["Authorization"] + "\\n")
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nllamacpp:requests_processing 0\\n")
        self.wfile.write(b"llamacpp:requests_deferred %d\\n" % (10 * busy))
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Metrics)
pathlib.Path("asked").touch()
server.serve_forever()
"""


def exported(form, folder, engine, **settings):
    path = gguf_file(folder / "m.gguf") if engine == "llamacpp" else model_folder(folder / "m")
    slurm = {"slurm": {"container": "none"}} if form == "sbatch" else {}
    server = ServerConfig(**{"model": str(path), "engine": engine, "device": "cpu", **slurm, **settings})
    return export_server(RunConfig(server=server), form, Reporter())


def command_of(form, text):
    """The command that the export's container or job runs."""
    if form == "sbatch":
        return ["bash", "-c", text]
    if form == "docker":
        script = 'docker() { printf "%s\\0" "$@"; }\n' + text
        environ = dict.fromkeys(("API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"), "set")
        words = subprocess.check_output(["sh", "-c", script], env=environ, text=True).split("\0")[:-1]
        at = words.index("--entrypoint")
        return [words[at + 1], *words[at + 3 :]]
    document = next(yaml.safe_load_all(text))
    if form == "compose":
        [service] = document["services"].values()
        words = service["entrypoint"] + service["command"]
    else:
        [server] = document["spec"]["template"]["spec"]["containers"]
        words = server["command"] + server["args"]
    return [word.replace("$$", "$") for word in words]


def environment(folder, engine, source):
    program = folder / ENGINES[engine].program[0]
    program.write_text(f"#!{sys.executable} -S\n{source}")  # Without site, so nothing of txi can be imported.
    program.chmod(0o755)
    keys = dict.fromkeys(("API_KEY", ENGINES[engine].key_variable), KEY)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "TXI_SCRATCH": str(folder), "SLURM_JOB_ID": "1", **keys}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_key_reaches_the_engine_without_txi_and_in_no_argument(form, engine, tmp_path):
    command = command_of(form, exported(form, tmp_path, engine, api_key="any-other"))
    said = subprocess.check_output(command, env=environment(tmp_path, engine, REPORTER), text=True, timeout=60)
    seen = json.loads(said.splitlines()[-1])
    assert "s3same" not in " ".join(seen["args"])
    if engine == "vllm":
        assert (seen["key"], after(seen["args"], "--shutdown-timeout")) == (KEY, [str(DRAIN_S)])
    else:
        assert (yaml.safe_load(seen["config"]), seen["mode"]) == ({"api-key": KEY}, 0o600)


def test_sglang_does_not_start_with_an_empty_key(tmp_path):
    launch = planned(engine="sglang", api_key="sesame-5678")
    env = environment(tmp_path, "sglang", REPORTER) | {"API_KEY": ""}
    done = subprocess.run([*launch.wrapper, *launch.program], env=env, capture_output=True, timeout=60)
    assert done.returncode and not done.stdout


def answer(method, path, **headers):
    """The status of the gate's own answer, or None if the request passes."""
    sent = []

    async def app(scope, receive, send):
        sent.append({})

    async def send(message):
        sent.append(message)

    named = [(name.replace("_", "-").encode(), text.encode()) for name, text in headers.items()]
    scope = {"type": "http", "method": method} if method else {"type": "websocket"}
    asyncio.run(RequireKey(app)(scope | {"path": path, "headers": named}, None, send))
    return sent[0].get("status") or sent[0].get("code")


def test_the_gate_lets_only_health_metrics_and_preflights_pass_without_the_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    preflight = {"origin": "https://a.example", "access_control_request_method": "POST"}
    assert {answer("GET", "/health"), answer("GET", "/metrics"), answer("OPTIONS", "/score", **preflight)} == {None}
    assert {answer(method, "/score", authorization="bearer sesame") for method in ("POST", None)} == {None}
    paths = ("/invocations", "/health_generate", "/metrics/../score", "//health", "/openapi.json")
    assert {answer(method, path) for path in paths for method in ("GET", "POST", "OPTIONS")} == {401}
    wrong = ("Bearer sesam", "Bearer sesame ", "Basic sesame", "sesame", "Bearer ", "Bearer sésame")
    assert {answer("POST", "/score", authorization=each) for each in wrong} == {401}
    assert (answer("POST", "/health"), answer("POST", "/score", **preflight), answer(None, "/health")) == (
        401,
        401,
        1008,
    )
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert answer("POST", "/score", authorization="Bearer ") == 401


@pytest.mark.parametrize("engine_args", [{"middleware": "my.Own"}, ["--middleware=my.Own"], {"middleware": False}])
def test_engine_args_do_not_remove_the_gate(engine_args):
    launch = planned(engine="vllm", api_key="sesame-5678", engine_args=engine_args)
    assert after(launch.args, "--middleware")[0] == "txi_gate.RequireKey"


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("vllm", {"engine_args": {"grpc": True}}),
        ("vllm", {"environment": ["VLLM_USE_RUST_FRONTEND=1"]}),
        ("sglang", {"engine_args": {"config": "/mine.yaml"}}),
        ("sglang", {"engine_args": {"encoder_only": True}}),
    ],
)
def test_a_server_that_would_not_ask_for_its_key_is_refused(engine, settings):
    assert planned(engine=engine, **settings)
    with pytest.raises(InputError, match="api_key to false"):
        planned(engine=engine, api_key="sesame-5678", **settings)


@contextmanager
def running(command, **options):
    child = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL, **options)
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


@pytest.mark.parametrize("form", FORMS)
def test_llama_server_hears_sigterm_only_when_it_has_no_open_request(form, tmp_path):
    port = free_port()
    text = exported(form, tmp_path, "llamacpp", api_key="any-other", ports=port)
    command = [word.replace("8080", str(port)) for word in command_of(form, text)]
    asked, busy = tmp_path / "asked", tmp_path / "busy"
    busy.touch()
    with running(command, env=environment(tmp_path, "llamacpp", BUSY_SERVER), cwd=tmp_path) as child:
        wait_for(asked.exists)
        child.terminate()
        wait_for(lambda: asked.read_text().count("\n") > 2)
        assert child.poll() is None and asked.read_text().startswith(f"Bearer {KEY}\n")
        busy.unlink()
        child.wait(30)
        with pytest.raises(ProcessLookupError):
            os.killpg(child.pid, 0)


@pytest.mark.parametrize(("engine_args", "drain_s"), [({}, DRAIN_S), ({"shutdown_timeout": 600}, 600)])
def test_each_export_waits_longer_than_the_server_drains(engine_args, drain_s, tmp_path):
    text = {form: exported(form, tmp_path / form, "vllm", engine_args=engine_args) for form in FORMS}
    stop_s = drain_s + 30
    pod = next(yaml.safe_load_all(text["kubernetes"]))["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == stop_s + 5
    assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "5"]
    assert f"--stop-timeout {stop_s} " in text["docker"] and f"stop_grace_period: {stop_s}s" in text["compose"]
    assert f"#SBATCH --signal=B:TERM@{stop_s}\n" in text["sbatch"]


def test_a_benchmark_has_the_drain_flag_too_and_an_older_vllm_can_do_without():
    assert value(planned(engine="vllm", demand=Demand(4, 1, 100)), "--shutdown-timeout") == str(DRAIN_S)
    assert "--shutdown-timeout" not in planned(engine="vllm", engine_args={"shutdown_timeout": False}).args


def test_only_the_parts_of_a_gguf_model_are_mounted(tmp_path):
    names = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    first, second = gguf_file(tmp_path / "here" / names[0]), gguf_file(tmp_path / "elsewhere" / "blob")
    first.with_name(names[1]).symlink_to(second)
    config = ServerConfig(model=str(first))
    launch = plan(config, host(), inspect_model(config, tmp_path))
    folder = value(launch, "--model").removesuffix(names[0])
    mounts = {mount.source: mount.target for mount in launch.mounts if mount.read_only}
    assert mounts == {str(first): folder + names[0], str(second): folder + names[1]}
    assert [mount.source for mount in planned(of=GGUF).mounts if mount.read_only] == [str(GGUF.path)]


def test_sglang_is_not_exported_with_a_revision_that_it_cannot_pin():
    config = ServerConfig(model=LLM.name, engine="sglang", tokenizer="acme/words")
    with pytest.raises(InputError, match="one revision"):
        plan(config, host("9.0"), replace(LLM, tokenizer=model(name="acme/words", revision="beef")), portable=True)
