"""Two real servers behind the router."""

import json

import pytest

from tests.conformance.subjects import NAME, NAMED, Subject, for_each, subjects
from tests.support import txi
from tests.support.router import haproxy
from txi_backend import serve
from txi_backend.config.server import AttachConfig
from txi_backend.core.http import exchange, request_headers
from txi_backend.protocols.requests import Prompt, build_request
from txi_backend.serving.listing import find_endpoint

pytestmark = for_each(
    subjects(first_job=True) if NAMED else [Subject("llamacpp", "generate"), Subject("builtin", "embed")]
)


def test_both_replicas_serve_on_the_engines_own_route_and_want_the_key(subject):
    if NAMED and json.loads(subject.run("plan", "--json", replicas=2).stdout or "{}").get("replicas") != 2:
        pytest.skip("this machine has no room for two replicas")
    if subject.runtime == "process":
        haproxy()
    with subject.up(replicas=2), serve(AttachConfig(name=NAME)) as server:
        endpoint = find_endpoint(NAME)
        before = endpoint.routed_requests()
        request = build_request(server.target, Prompt(("Once upon a time",), output_tokens=4))
        replies = [server.send(request) for _ in range(4)]
        assert all(now > then for now, then in zip(endpoint.routed_requests(), before, strict=True))
        if subject.dialect == "tei":
            assert request.path == "/embed" and server.encode("a cat") == pytest.approx(server.encode("a cat"))
        else:
            assert len({reply.text for reply in replies}) == 1 and replies[0].text
        for url in (server.url, *(member.url for member in endpoint.members())) if subject.key else ():
            with exchange(url + request.path, request.body, request_headers(None), 60) as refusal:
                assert refusal.status == 401
        assert txi("check", "--name", NAME).returncode == 0
