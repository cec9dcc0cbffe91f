"""One endpoint from `txi up` for each job that the engine has: its routes, counts, refusals and log."""

import json
import socket
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
from tokenizers import Tokenizer

from tests.conformance.subjects import CLASSIFIER, KEY, NAME, Subject, for_each, subjects
from tests.support import txi, wait_for
from txi_backend import benchmark, serve
from txi_backend.client.calls import Client
from txi_backend.config.server import AttachConfig
from txi_backend.core.http import get, request_headers
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.requests import Prompt, build_request
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.readiness import activity

pytestmark = for_each(subjects())

TEXT = "Once upon a time, in a small village by the sea, there lived"
QUERY = "Who lived there?"
SLOTS = 4


@pytest.fixture(scope="module")
def server(subject):
    limit = {} if subject.dialect == "openai" else {"max_concurrent_requests": SLOTS}
    idle = ("--idle-timeout", "1h") if ENGINES[subject.engine].counts_requests else ()
    with subject.up(*idle, **limit) as row, serve(AttachConfig(name=NAME)) as served:
        yield served
    address = urlsplit(row["url"])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port), 5)


def routes(subject):
    """Each `api`, and whether it streams."""
    if subject.job != "generate":
        return [
            (None, False),
            *([("completions", False)] if (subject.job, subject.dialect) == ("embed", "tei") else []),
        ]
    apis = ["completions", "chat", *(["native"] if subject.dialect == "tgi" else [])]
    return [(api, stream) for api in apis for stream in (False, True)]


def ask(server, text=TEXT, api=None, stream=False):
    job = server.target.job
    prompt = Prompt((QUERY, text) if job == "rerank" else (text,), None, None, 4 if job == "generate" else None)
    request = build_request(server.target, prompt, api=api, stream=stream)
    if not stream:
        return server.send(request)
    pieces = server.pieces(request)
    try:
        while True:
            next(pieces)
    except StopIteration as end:
        return end.value


def refusal(*args):
    with pytest.raises(ReplyError) as caught:
        ask(*args)
    return caught.value.cause


def test_it_is_healthy_and_says_what_it_is(subject, server):
    assert get(f"{server.url}/health", request_headers(subject.key), 60)[0] == 200
    found = serve(AttachConfig(url=server.url, api_key=subject.key))
    with found as by_url:
        assert (by_url.target.engine, by_url.target.job) == (subject.engine, subject.job)
        assert by_url.target.version
    if subject.dialect != "openai":
        assert server.target.max_concurrent_requests == SLOTS


def test_it_runs_offline_and_cannot_write_to_the_model(subject, server):
    if subject.runtime == "docker":
        (listing,) = subject.stand.containers()
        container = subject.stand.client.api.inspect_container(listing["Id"])
        assert {m["RW"] for m in container["Mounts"] if m["Destination"].startswith("/models/")} == {False}
        assert "HF_HUB_OFFLINE=1" in container["Config"]["Env"]
    else:
        environments = [process.environ() for process in subject.stand.processes()]
        assert {env.get("HF_HUB_OFFLINE") for env in environments if "TXI_SERVER_TOKEN" in env} == {"1"}


def test_txi_check_passes(server):
    done = txi("check", "--name", NAME)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_route_answers_alike_and_counts_tokens_as_the_tokenizer_does(subject, server):
    folder = Subject(subject.engine, "embed").folder if subject.model == CLASSIFIER else subject.folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    chat = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        f"<|im_start|>user\n{TEXT}<|im_end|>\n<|im_start|>assistant\n"
    )
    replies = {route: ask(server, TEXT, *route) for route in routes(subject)}
    for (api, stream), reply in replies.items():
        sent = (QUERY, TEXT) if subject.job == "rerank" else (chat if api == "chat" else TEXT,)
        assert reply.input_tokens == len(tokenizer.encode(*sent)), (api, stream)
        if subject.job == "generate":
            assert (reply.output_tokens, reply.finish_reason) == (4, "length"), (api, stream)
            assert reply.text.strip() == replies["chat" if api == "chat" else "completions", False].text.strip() != ""
        else:
            assert len(reply.results) == 1
            assert subject.job != "embed" or reply.results[0] == pytest.approx(
                replies[None, False].results[0], abs=1e-3
            )


def test_over_long_input_is_refused_or_cut_to_the_stated_limit(subject, server):
    long = "word " * 3000
    for route in routes(subject):
        if subject.dialect == "tei":
            assert ask(server, long, *route).input_tokens == server.target.max_input_tokens
        else:
            assert refusal(server, long, *route) == "invalid_request", route
    assert ask(server).input_tokens


def test_a_wrong_or_missing_key_is_refused(subject, server):
    if not subject.key:
        pytest.skip("this engine has no API key")
    for key in ("wrong-key-5678", None):
        stranger = Client(replace(server.target, api_key=key))
        assert {refusal(stranger, TEXT, *route) for route in routes(subject)} == {"unauthorized"}
    done = txi("check", "--url", server.url, "--api-key", "wrong-key-5678")
    assert (done.returncode, "refused the API key" in done.stderr) == (2, True), done.stdout + done.stderr


def test_overload_is_counted_as_such_or_queued(subject, server):
    lengths = {"input_tokens": 8, "output_tokens": 4} if subject.job == "generate" else {"input_tokens": 100}
    for api in ("native", "chat") if subject.dialect == "tgi" else (None,):
        report = benchmark(server, concurrency=12, requests=12, warmup=0, api=api, batch_size=1, **lengths)
        (stage,) = report.stages
        assert stage.requests.ok >= 1
        assert set(stage.errors) == (set() if subject.dialect == "openai" else {"overloaded"}), api


def test_the_idle_timer_sees_requests_but_not_health_checks(subject, server):
    if not ENGINES[subject.engine].counts_requests:
        pytest.skip("this engine has no request counters")

    def counters():
        seen, busy = activity(server.url, subject.key)
        return not busy and seen

    before = wait_for(counters)
    for _ in range(2):
        get(f"{server.url}/health", request_headers(subject.key), 60)
    assert subject.engine == "sglang" or wait_for(counters) == before  # SGLang's health check is a request.
    ask(server)
    wait_for(lambda: counters() not in (False, before), timeout=30)


def test_the_log_holds_no_key(server):
    done = txi("logs", NAME, "--json")
    assert [json.loads(line)["line"] for line in done.stdout.splitlines()]
    assert KEY not in done.stdout


def test_many_requests_in_a_row_all_succeed(subject, server):
    """Ninety requests show a fault of 1 in 20, such as a race on a kept connection, 99 times in 100."""
    lengths = {"input_tokens": 2, "output_tokens": 1} if subject.job == "generate" else {"input_tokens": 8}
    report = benchmark(server, concurrency=1, requests=90, warmup=0, batch_size=1, **lengths)
    (stage,) = report.stages
    assert (stage.errors, stage.requests.ok) == ({}, 90)
