"""An endpoint from `txi up` runs its model only for those with the key, and finishes its requests when it stops."""

import json
import re
import socket
import time
from urllib.parse import urlsplit

import pytest
import requests

from tests.conformance.subjects import NAME, for_each, subjects
from txi_backend.core.concurrency import in_thread
from txi_backend.core.http import request_headers
from txi_backend.serving.listing import find_endpoint

pytestmark = for_each(subjects(first_job=True))

HEALTH_AND_METRICS = {"/health", "/metrics"}
ALSO_OPEN = {
    "sglang": {"/health_generate", "/ready"},
    "tgi": {"/chat_tokenize", "/info", "/v1/models"},
}
"""The listed routes that an engine leaves open. None gives a caller's input to the model."""
MODEL_ROUTES = """/ /invocations /vertex /generate /generate_stream /completion /completions /chat/completions /infill
    /v1/completions /v1/chat/completions /v1/responses /v1/messages /api/chat /embed /embedding /embeddings
    /v1/embeddings /pooling /classify /predict /score /rerank /reranking /v1/rerank /lora-adapters /props /slots/0
    /health/../v1/completions //v1/completions /metrics/../invocations /healthy/generate""".split()  # noqa: SIM905
"""Routes of any engine, and disguises of them, since not every engine lists its own."""
TOKENS = 96


@pytest.fixture(scope="module")
def url(subject):
    with subject.up() as row:
        yield row["url"]


def status_without_key(url, method, path):
    request = requests.Request(method, url, json={"prompt": "a", "inputs": "a", "input": "a"}).prepare()
    request.url = url + path  # Otherwise the dots would be resolved before it is sent.
    with requests.Session() as session:
        return session.send(request, timeout=60, allow_redirects=False).status_code


def listed_routes(url, key):
    for page in ("/openapi.json", "/api-doc/openapi.json"):
        if (reply := requests.get(url + page, headers=request_headers(key), timeout=120)).ok:
            return [(method.upper(), path) for path, methods in reply.json()["paths"].items() for method in methods]
    return []


def test_only_health_and_metrics_answer_without_the_key(subject, url):
    if not subject.key:
        pytest.skip("this engine has no API key")
    listed = listed_routes(url, subject.key)
    assert listed or subject.engine in ("builtin", "llamacpp")
    public = HEALTH_AND_METRICS | ALSO_OPEN.get(subject.engine, set())
    statuses = {(method, path): status_without_key(url, method, re.sub("{.*?}", "x", path)) for method, path in listed}
    print(f"{sum(status == 401 for status in statuses.values())} of {len(listed)} listed routes gave 401")
    refusals = (401, 403) if subject.engine == "sglang" else (401,)  # Its routes for administrators give 403.
    assert {route: code for route, code in statuses.items() if code not in refusals and route[1] not in public} == {}
    statuses = {path: status_without_key(url, "POST", path) for path in MODEL_ROUTES}
    assert {path: code for path, code in statuses.items() if code not in (401, 404, 405)} == {}
    assert 401 in statuses.values()
    assert status_without_key(url, "GET", "/health") == 200


def test_a_request_that_is_open_at_sigterm_finishes(subject, url):
    server = find_endpoint(NAME)
    finish = finishes_a_stream if subject.job == "generate" else finishes_an_upload
    finish(url, subject.key, lambda: in_thread(server.drain)).result(server.lease.stop_s + 60)
    assert server.exit()


def finishes_a_stream(url, key, stop):
    headers = request_headers(key)
    model = requests.get(f"{url}/v1/models", headers=headers, timeout=60).json()["data"][0]["id"]
    body = {"model": model, "prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": TOKENS, "temperature": 0, "stream": True}
    with requests.post(f"{url}/v1/completions", json=body, headers=headers, stream=True, timeout=120) as reply:
        events = (line[5:].strip() for line in reply.iter_lines(chunk_size=None) if line.startswith(b"data:"))
        next(events)
        stopping = stop()
        *chunks, last = events
    reasons = [choice.get("finish_reason") for chunk in chunks for choice in json.loads(chunk)["choices"]]
    assert (last, reasons[-1]) == (b"[DONE]", "length")
    return stopping


def finishes_an_upload(url, key, stop):
    """An embedding takes no time, so the request stays open by holding its body back."""
    address, body = urlsplit(url), b'{"inputs": "a"}'
    head = "POST /embed HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nExpect: 100-continue\r\n"
    with socket.create_connection((address.hostname, address.port), 60) as connection:
        connection.sendall(f"{head}Authorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in connection.recv(1000)
        stopping = stop()
        time.sleep(2)
        connection.sendall(body)
        assert b" 200 " in connection.recv(1000)
    return stopping
