"""The router's configuration, on a real HAProxy in front of scripted servers.

The even spreads that are expected here need a version before 3.2; see `router.IMAGE`.
"""

import http.client
import json
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import pytest

from tests.support import wait_for
from tests.support.router import haproxy
from tests.support.scripted import CLOSE, END, SSE_HEAD, Scripted, event, response
from txi_backend.core.http import SESSION_HEADER, get
from txi_backend.serving import router
from txi_backend.serving.runtimes.process import free_port

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": 'Be brief. {"role": "assistant"} ] } \\ ' * 50}


@dataclass
class Rig:
    port: int
    servers: list
    process: subprocess.Popen
    release: threading.Event

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, body, path=CHAT, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, data, headers or {})
        return connection

    def ask(self, *args, **options):
        """The number of the replica that answered."""
        with closing(self.send(*args, **options)) as connection:
            return json.load(connection.getresponse())["replica"]

    def healthy(self):
        return [replica.is_healthy for replica in router.status(self.url) or ()]


@contextmanager
def routed(folder, routing="auto", admits=None):
    release = threading.Event()

    def script(number):
        def held():
            yield SSE_HEAD + event({"replica": number})
            release.wait(30)
            yield event({"last": True}) + END

        special = {"/broken": lambda: [CLOSE], "/busy": lambda: [response(b"", 503)]}
        special |= {"/held": held, f"/held{CHAT}": held}
        return lambda call: special.get(call.path, lambda: [response({"replica": number, "path": call.path})])()

    with ExitStack() as stack:
        servers = [stack.enter_context(Scripted(script(number), api="openai")) for number in (1, 2, 3)]
        port, pool = free_port(), router.Pool([f"127.0.0.1:{server.port}" for server in servers], admits=admits)
        command = [*router.wrapper(routing, f"127.0.0.1:{port}", pool, "/health", 30), haproxy()]
        process = stack.enter_context(subprocess.Popen(command, env={**os.environ, "TXI_SCRATCH": str(folder)}))
        stack.callback(process.terminate)
        stack.callback(release.set)
        rig = Rig(port, servers, process, release)
        wait_for(lambda: rig.healthy() == [True] * 3)
        yield rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with routed(tmp_path_factory.mktemp("router")) as rig:
        yield rig


def said(role, text):
    return {"role": role, "content": text}


def plain(messages):
    return json.dumps({"model": "m", "messages": messages}).encode()


def role_last(messages):
    messages = [dict(reversed(message.items())) for message in messages]
    return json.dumps({"messages": messages, "tools": [{"messages": []}]}, indent=2, ensure_ascii=False).encode()


def in_parts(messages):
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return json.dumps({"stream": True, "messages": parts}, separators=(",", ":")).encode()


EXAMPLES = [said("user", "2+2?"), said("assistant", "4")]


@pytest.mark.parametrize(
    ("encode", "start", "length"),
    [
        (plain, [], 1),
        (plain, [SYSTEM], 1),
        (plain, [SYSTEM, *EXAMPLES * 1000], 1),
        (role_last, [SYSTEM, *EXAMPLES], 1),
        (in_parts, [SYSTEM], 1),
        (plain, [SYSTEM], 10_000),
    ],
    ids=["bare", "system prompt", "examples", "role last", "parts", "outgrows the buffer"],
)
def test_conversations_spread_out_and_stay_without_any_header(rig, encode, start, length, request):
    talks = [[*start, said("user", f"{request.node.name} é {user}")] for user in range(6)]
    homes = [rig.ask(encode(talk)) for talk in talks]
    assert sorted(homes) == [1, 1, 2, 2, 3, 3]
    for _ in range(5):
        for user in (4, 1, 2, 0):  # In this order, taking turns would move them.
            talks[user] += [said("assistant", "Yes, that is the usual way. " * length), said("user", "Go on.")]
            assert rig.ask(encode(talks[user])) == homes[user]


def test_a_repeated_request_is_not_a_conversation(rig):
    for body in (plain([said("user", "hi")]), plain([*EXAMPLES, said("user", "hi")]), b"{not json", b""):
        assert {rig.ask(body) for _ in range(6)} == {1, 2, 3}


@pytest.mark.parametrize(
    "opening", [[said("user", "Hello")], [SYSTEM, said("user", "3+3?")]], ids=["greeting", "example"]
)
def test_an_opening_that_everybody_shares_does_not_draw_them_to_one_replica(rig, opening):
    rig.ask(plain(opening))
    talks = [[*opening, said("assistant", "Yes."), said("user", f"Question {user}")] for user in range(12)]
    homes = [rig.ask(plain(talk)) for talk in talks]
    assert sorted(homes[3:]) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    for user in (11, 4, 7, 0):
        assert rig.ask(plain([*talks[user], said("assistant", "No."), said("user", "Why?")])) == homes[user]


def test_large_requests_that_share_their_examples_spread_out(tmp_path):
    with routed(tmp_path) as rig, ExitStack() as stack:
        busy = []
        for number in range(6):
            body = plain([*EXAMPLES, said("user", f"{number}" * 2**20)])
            stream = stack.enter_context(closing(rig.send(body, f"/held{CHAT}"))).getresponse()
            busy.append(json.loads(stream.readline().removeprefix(b"data:"))["replica"])
        assert sorted(busy) == [1, 1, 2, 2, 3, 3]


def test_the_session_header_holds_on_any_route(rig):
    homes = {name: rig.ask({}, "/generate", {SESSION_HEADER: name}) for name in ("a, 1", "b, 1", "c, 1")}
    assert set(homes.values()) == {1, 2, 3}
    for name in ("c, 1", "c, 1", "a, 1", "b, 1", "a, 1"):
        assert rig.ask(plain([said("user", "new")]), CHAT, {SESSION_HEADER: name}) == homes[name]


def test_one_replica_can_be_asked_alone_and_only_routed_requests_count(rig):
    before = [replica.requests for replica in router.status(rig.url)]
    with closing(rig.send({}, "/txi/replicas/2/embed?x=1")) as connection:
        assert json.load(connection.getresponse()) == {"replica": 2, "path": "/embed?x=1"}
    with closing(http.client.HTTPConnection("127.0.0.1", rig.port)) as connection:
        connection.request("GET", "/metrics")
        assert connection.getresponse().status == 200
    before[rig.ask({}) - 1] += 1
    assert [replica.requests for replica in router.status(rig.url)] == before


@pytest.mark.parametrize(("path", "status"), [("/broken", 502), ("/busy", 503)])
def test_a_failed_request_is_never_sent_again(rig, path, status):
    with closing(rig.send({}, path)) as connection:
        assert connection.getresponse().status == status
    assert sum(call.path == path for server in rig.servers for call in server.calls) == 1


@pytest.mark.parametrize("begun", [b"", SSE_HEAD], ids=["while it waits", "while it streams"])
def test_a_client_that_leaves_cancels_its_request(tmp_path, begun):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        port, pool = free_port(), router.Pool([f"127.0.0.1:{listener.getsockname()[1]}"])
        command = [*router.wrapper("auto", f"127.0.0.1:{port}", pool, "/health", 1), haproxy()]
        process = stack.enter_context(subprocess.Popen(command, env={**os.environ, "TXI_SCRATCH": str(tmp_path)}))
        stack.callback(process.terminate)
        listener.settimeout(30)
        stack.enter_context(listener.accept()[0]).sendall(response(b""))  # The health check.
        client = Rig(port, [], process, None).send({})
        replica = stack.enter_context(listener.accept()[0])
        replica.settimeout(30)
        assert replica.recv(65536).startswith(b"POST")
        replica.sendall(begun)
        if begun:
            client.getresponse().close()
        client.close()
        try:
            while replica.recv(65536):
                pass
        except ConnectionResetError:
            pass  # Either way the replica has seen the end. Otherwise `recv` times out.


def test_a_queue_limit_counts_the_healthy_replicas_and_spares_health_checks(tmp_path):
    def status_of(connection):
        return stack.enter_context(closing(connection)).getresponse().status

    with routed(tmp_path, admits=2) as rig, ExitStack() as stack:
        assert [status_of(rig.send({}, "/held")) for _ in range(8)] == [200] * 6 + [429] * 2
        with closing(rig.send({"prompt": "long " * 100_000})) as connection:
            assert json.load(connection.getresponse())["error"]["type"] == "overloaded"
        assert get(f"{rig.url}/health", {}, 30, 1000)[0] == 200
        rig.release.set()
        wait_for(lambda: status_of(rig.send({})) == 200)
        rig.servers[0].close()
        wait_for(lambda: status_of(rig.send({})) and sum(rig.healthy()) == 2)
        rig.release.clear()
        assert [status_of(rig.send({}, "/held")) for _ in range(5)] == [200] * 4 + [429]


def test_it_streams_takes_the_least_busy_outlives_a_replica_and_drains(tmp_path):
    with routed(tmp_path, "least-busy") as rig, closing(rig.send({}, "/held")) as connection:
        stream = connection.getresponse()
        busy = json.loads(stream.readline().removeprefix(b"data:"))["replica"]  # The reply is still open.
        others = {1, 2, 3} - {busy}
        assert {rig.ask({}, headers={SESSION_HEADER: "same"}) for _ in range(6)} == others

        rig.servers[others.pop() - 1].close()
        assert {rig.ask({}) for _ in range(6)} == others
        wait_for(lambda: sum(rig.healthy()) == 2)

        rig.process.terminate()
        wait_for(lambda: router.status(rig.url) is None)
        assert rig.process.poll() is None
        rig.release.set()
        assert b"last" in stream.read()
        connection.close()
        assert rig.process.wait(30) == 0
