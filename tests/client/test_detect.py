import itertools
import socket

import pytest

from tests.support.scripted import CLOSE, Scripted, response
from txi_backend.client.detect import detect
from txi_backend.config.run import WorkloadConfig
from txi_backend.core.types import Reporter, Target
from txi_backend.errors import InputError, LaunchError
from txi_backend.measuring.workloads.workload import open_workload


def serving(routes):
    """A server with only these routes. A value is a JSON body, or a status."""

    def script(call):
        answer = routes.get(call.path, 404)
        return [response(b"", answer) if isinstance(answer, int) else response(answer)]

    return Scripted(script, script)


def models(*names, **card):
    return {"/v1/models": {"object": "list", "data": [{"id": name, **card} for name in names]}}


def test_tgi_states_its_limits():
    with Scripted(api="tgi", max_input_tokens=1000, max_total_tokens=1024, max_concurrent_requests=128) as server:
        target = detect(server.url)
    assert target == Target(server.url, "tgi", "generate", "scripted", "tgi", "3.3.6-dev0", None, 1000, 1024, None, 128)


@pytest.mark.parametrize("job", ["embed", "rerank", "classify"])
def test_tei_states_its_job_and_limits(job):
    with Scripted(api="tei", job=job, max_input_tokens=512) as server:
        target = detect(server.url)
        with pytest.raises(InputError, match=f"there to {job}, not to generate"):
            detect(server.url, job="generate")
    assert target == Target(server.url, "tei", job, "scripted", "tei", "1.9.3", None, 512, None, 32, 4096)


def test_the_builtin_server_is_told_from_tgi():
    with serving({"/info": {"model_id": "m", "router": "r", "engine": "builtin"}}) as server:
        target = detect(server.url)
    assert (target.dialect, target.engine) == ("tgi", "builtin")


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        (models("m", owned_by="vllm", max_model_len=8192) | {"/version": {"version": "1"}}, ("vllm", "1", 8192)),
        (models("m", owned_by="sglang") | {"/server_info": {"version": "2", "context_length": 9}}, ("sglang", "2", 9)),
        (
            models("m", owned_by="llamacpp")
            | {"/props": {"build_info": "b3", "default_generation_settings": {"n_ctx": 512}}},
            ("llamacpp", "b3", 512),
        ),
        (models("m", owned_by="tensorrt_llm") | {"/version": {"version": "4"}}, ("trtllm", "4", None)),
        (models("m", owned_by=["odd"], max_model_len="many") | {"/info": {"name": "gateway"}}, (None, None, None)),
    ],
)
def test_w11_openai_style_engines_are_known_without_a_health_route(routes, expected):
    with serving(routes) as server:
        target = detect(server.url, job="generate")
    assert (target.dialect, target.model) == ("openai", "m")
    assert (target.engine, target.version, target.max_total_tokens) == expected
    assert server.calls == []


@pytest.mark.parametrize(
    ("routes", "job", "chat_only"),
    [
        ({"/v1/completions": {"choices": []}, "/v1/embeddings": {"data": []}}, "generate", False),
        ({"/v1/chat/completions": {"choices": []}}, "generate", True),
        ({"/v1/completions": 501, "/v1/embeddings": {"data": []}}, "embed", False),
        ({"/v1/completions": {"object": "error"}, "/v1/embeddings": {"data": []}}, "embed", False),
        ({"/v1/rerank": {"results": []}}, "rerank", False),
        ({"/classify": {"data": []}}, "classify", False),
        ({"/v1/completions": 500}, "generate", False),
    ],
)
def test_the_job_of_an_openai_style_server_is_found_by_trying(routes, job, chat_only):
    with serving(models("m") | routes) as server:
        target = detect(server.url)
    assert (target.job, target.chat_only) == (job, chat_only)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_w11_a_path_prefix_is_kept_and_v1_is_not_doubled(ending):
    with serving({"/team/llm/v1/models": models("m")["/v1/models"]}) as server:
        assert detect(f"{server.url}/team/llm{ending}", job="generate").url == f"{server.url}/team/llm"


def test_w11_a_wrong_or_missing_model_name_lists_the_served_ones():
    with serving(models("a", "b")) as server, Scripted(api="tgi") as tgi:
        assert detect(server.url, model="b", job="embed").model == "b"
        with pytest.raises(InputError, match="does not serve 'c'; it serves 'a', 'b'"):
            detect(server.url, model="c")
        with pytest.raises(InputError, match="name one of 'a', 'b'"):
            detect(server.url)
        with pytest.raises(InputError, match="it serves 'scripted'"):
            detect(tgi.url, model="c")


def test_a_launched_server_may_know_its_model_by_another_name():
    with serving(models("/models/llm")) as server:
        target = detect(server.url, model="./llm", job="generate", engine="vllm", dialect="openai")
    assert (target.model, target.engine) == ("/models/llm", "vllm")


def test_w11_a_server_that_lists_no_models_works_once_the_model_is_named():
    with serving({"/v1/completions": {"choices": []}}) as server:
        assert detect(server.url, model="m").job == "generate"
        with pytest.raises(InputError, match=r"not as TGI, TEI.*/info gave 404.*name the model"):
            detect(server.url)


@pytest.mark.parametrize("api", ["tgi", "tei", "openai"])
def test_a_missing_or_wrong_key_is_found_before_the_load(api):
    with Scripted(api=api, api_key="the-right-key") as server:
        assert detect(server.url, api_key="the-right-key").api_key == "the-right-key"
        assert detect(server.url, headers={"Authorization": "Bearer the-right-key"}).dialect == api
        with pytest.raises(InputError, match="needs an API key"):
            detect(server.url)
        with pytest.raises(InputError, match="refused the API key") as error:
            detect(server.url, api_key="the-wrong-key")
    assert "the-wrong-key" not in str(error.value)


def test_s9_proxy_variables_are_ignored(monkeypatch):
    with serving({}) as proxy, Scripted() as server:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert detect(server.url).engine == "tgi"
    assert proxy.connections == 0


def test_a_llama_stack_server_is_named():
    routes = {"/openapi.json": {"paths": {"/inference/chat_completion": {}}}}
    with serving(routes) as server, pytest.raises(InputError, match="is a llama-stack server"):
        detect(server.url)


@pytest.mark.parametrize(
    ("steps", "kind", "message"),
    [
        (lambda: [response(b"<html>Welcome</html>")], InputError, "not as TGI, TEI"),
        (lambda: [response(b"[" * 10**5)], InputError, "not as TGI, TEI"),
        (lambda: [response(b"", 301, {"Location": "/login?t=1"})], InputError, "redirects to '/login'"),
        (lambda: [response(b"", 503)], LaunchError, "not ready"),
        (lambda: [b"SSH-2.0-OpenSSH\r\n", CLOSE], LaunchError, "not HTTP"),
        (lambda: [response(b"x" * 99)[:-9], CLOSE], LaunchError, "middle of the reply"),
        (lambda: itertools.chain([b"HTTP/1.1 200 OK\r\n\r\n"], itertools.repeat(b"x" * 2**20)), LaunchError, "16 MiB"),
    ],
)
def test_something_else_on_the_port_is_explained(steps, kind, message):
    with Scripted(script_get=lambda call: steps()) as server, pytest.raises(kind, match=message):
        detect(server.url, timeout_s=60)


def test_a_trickling_server_meets_the_deadline():
    steps = itertools.chain([b"HTTP/1.1 200 OK\r\nX: "], itertools.cycle([b"a", 0.02]))
    with Scripted(script_get=lambda call: steps) as server, pytest.raises(LaunchError, match=r"within 0\.3 s"):
        detect(server.url, timeout_s=0.3)


def test_a_closed_port_is_a_launch_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(LaunchError, match="Connection refused; check the address"):
            detect(f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"max_input_tokens": 1023, "max_total_tokens": 1024}, {"input_tokens": 1000, "output_tokens": 100}, "1024"),
        ({"api": "tei"}, {"batch_size": 64}, "at most 32"),
    ],
)
def test_w5_w6_the_limits_that_a_server_states_stop_the_workload(server, settings, message):
    with Scripted(**server) as running, pytest.raises(InputError, match=message):
        open_workload(WorkloadConfig(**settings), detect(running.url), None, Reporter())
