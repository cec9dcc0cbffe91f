"""Servers behind other routes, a query or another length field, and servers that are still starting."""

import json
import socket
import threading

import pytest

from tests.support.scripted import Scripted, response
from txi_backend.api.serve import serve
from txi_backend.config.run import RunConfig, WorkloadConfig
from txi_backend.config.saving import config_yaml, stored
from txi_backend.config.server import AttachConfig
from txi_backend.core.secrets import mask
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.measuring.load.request_queue import preparer
from txi_backend.protocols.requests import Prompt
from txi_backend.running.ready_server import connected

MODELS = {"data": [{"id": "m"}]}
CHAT = {"choices": [{"index": 0, "message": {"content": "ok"}, "text": "ok", "finish_reason": "length"}]}
VECTORS = {"data": [{"index": 0, "embedding": [0.6, 0.8]}]}


def serving(routes):
    """A value is a JSON body, or a function from the call to a response."""

    def script(call):
        answer = routes.get(call.path)
        return [response(b"", 404) if answer is None else answer(call) if callable(answer) else response(answer)]

    return Scripted(script, script)


def load_request(target):
    return preparer(target, "chat", WorkloadConfig())(Prompt(("hi",), output_tokens=7), False).wire


@pytest.fixture(autouse=True)
def _poll_quickly(monkeypatch):
    monkeypatch.setattr("txi_backend.client.detect._POLL_S", 0.02)


@pytest.mark.parametrize("given", ["/api/v4", "/api/v4/", "/api/v4/chat/completions", "/api/v4/models"])
def test_routes_outside_v1(given):
    with (
        serving({"/api/v4/models": MODELS, "/api/v4/chat/completions": CHAT}) as mock,
        serve(mock.url + given) as server,
    ):
        assert server.generate("hi") == "ok"
    assert load_request(server.target).startswith(b"POST /api/v4/chat/completions HTTP")


@pytest.mark.parametrize(
    ("route", "given"),
    [("/embeddings", ""), ("/embeddings", "/embeddings"), ("/embeddings/v1/embeddings", "/embeddings")],
)
def test_an_embedder_that_lists_no_models(route, given):
    with serving({route: VECTORS}) as mock, serve(AttachConfig(url=mock.url + given, model="m")) as server:
        assert server.encode("hi") == [0.6, 0.8]


def test_a_list_of_models_outside_v1_does_not_move_the_routes():
    with serving({"/models": MODELS, "/v1/completions": CHAT}) as mock, serve(mock.url) as server:
        assert server.generate("hi") == "ok"


def test_a_query_goes_with_every_request_and_into_no_output():
    query = "?api-version=2025-01-01&code=s3cr3t%2Fvalue&k=q9"
    with serving({f"/v1/models{query}": MODELS, f"/v1/chat/completions{query}": CHAT}) as mock:
        run = RunConfig(server={"url": f"{mock.url}/v1{query}"})
        with serve(run.server) as server:
            assert server.chat("hi") == "ok"
    assert load_request(server.target).startswith(f"POST /v1/chat/completions{query} HTTP".encode())
    with pytest.raises(LaunchError) as error, serve(run.server):
        pass
    saved = stored(run, defaults=True)
    shown = f"{saved} {config_yaml(run)} {run} {server} {server.target} {error.value} {mask('no s3cr3t/value')}"
    assert "s3cr3t" not in shown and "k=q9" not in shown and "api-version=2025-01-01" in saved["server"]["url"]
    with pytest.raises(InputError, match="give the whole URL again"):
        RunConfig(server=saved["server"])


@pytest.mark.parametrize("others", [{}, {"/v1/completions": CHAT}])
def test_a_server_that_wants_max_completion_tokens_gets_it_on_that_route(others):
    def chat(call):
        refusal = {"error": {"message": "Use 'max_completion_tokens' instead."}}
        return response(refusal, 400) if "max_tokens" in call.json else response(CHAT)

    with serving({"/v1/models": MODELS, "/v1/chat/completions": chat, **others}) as mock, serve(mock.url) as server:
        assert server.chat("hi", max_new_tokens=5) == "ok"
        assert mock.calls[-1].json["max_completion_tokens"] == 5
        server.generate("hi", max_new_tokens=6)
        assert mock.calls[-1].json["max_tokens" if others else "max_completion_tokens"] == 6
    assert json.loads(load_request(server.target).partition(b"\r\n\r\n")[2])["max_completion_tokens"] == 7


def unavailable(times, message, then):
    answers = iter([response({"error": {"message": message}}, 503)] * times)
    return lambda call: next(answers, None) or response(then)


@pytest.mark.parametrize("route", ["/v1/models", "/v1/completions"])
def test_a_server_that_says_it_is_loading_is_waited_for(route):
    routes, said = {"/v1/models": MODELS, "/v1/completions": CHAT}, []
    with (
        serving(routes | {route: unavailable(3, "Loading model", routes[route])}) as mock,
        connected(AttachConfig(url=mock.url), Reporter(say=said.append)) as connection,
    ):
        assert connection.target.model == "m"
    assert len(said) == 1 and "still loading" in said[0]


@pytest.mark.parametrize("route", ["/v1/models", "/v1/completions"])
def test_any_other_503_is_waited_for_only_when_asked(route):
    routes = {"/v1/models": MODELS, "/v1/completions": CHAT}
    with serving(routes | {route: unavailable(3, "no upstream", routes[route])}) as mock:
        with pytest.raises(LaunchError, match="--startup-timeout"), serve(mock.url):
            pass
        with serve(AttachConfig(url=mock.url, connection_timeout=20)) as server:
            assert server.generate("hi") == "ok"


def test_a_closed_port_is_waited_for_only_when_asked_and_not_for_ever():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        with pytest.raises(LaunchError, match="check the address"), serve(url):
            pass
        with (
            pytest.raises(LaunchError, match=r"not ready after 0\.1 s"),
            serve(AttachConfig(url=url, connection_timeout=0.1)),
        ):
            pass
    started = []
    timer = threading.Timer(0.2, lambda: started.append(Scripted(port=port).__enter__()))
    timer.start()
    try:
        with serve(AttachConfig(url=url, connection_timeout=20)) as server:
            assert server.target.engine == "tgi"
    finally:
        timer.join()
        started[0].close()
