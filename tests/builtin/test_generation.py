import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from urllib.parse import urlsplit

import pytest
import requests
from huggingface_hub import InferenceClient

from tests.builtin.servers import download, running
from tests.support import GENERATOR, wait_for

pytestmark = pytest.mark.model

KEY = "a-secret-for-tests"
PROMPTS = {
    "The capital of France is": 8,
    "def fibonacci(n):": 12,
    "Once upon a time, in a small village by the sea,": 5,
}
CHAT = [{"role": "user", "content": "hi"}]
LONG = {"inputs": "Count: 1, 2,", "parameters": {"max_new_tokens": 4000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    download(GENERATOR)
    flags = ["--max-concurrent-requests", 4, "--max-input-tokens", 64, "--max-total-tokens", 4096]
    flags += ["--payload-limit", 5000, "--served-model-name", "smol", "--cuda-graphs", 0, "--num-shard", 1]
    with running(tmp_path_factory.mktemp("generation"), "--model-id", GENERATOR, *flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def plain(server):
    """Greedy text from transformers alone."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(download(GENERATOR))
    model = AutoModelForCausalLM.from_pretrained(download(GENERATOR), dtype="float32")

    @cache
    def generate(prompt, count, chat=False):
        if chat:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return generate


def generate(server, prompt, **parameters):
    return server.post("/generate", {"inputs": prompt, "parameters": parameters}).json()


def events(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream")
    payloads = (line.removeprefix(b"data: ") for line in response.iter_lines(None) if line.startswith(b"data: "))
    return ("[DONE]" if payload == b"[DONE]" else json.loads(payload) for payload in payloads)


def wait_until_idle(server):
    wait_for(lambda: server.metric("tgi_batch_current_size") == 0)


def test_every_route_gives_the_logprobs_that_vllm_gave_for_this_model(server):
    prompt, expected = "The capital of France is", [{" Paris": -0.7565, " the": -1.3252}, {".": -0.6183, ",": -0.8688}]
    expected = [pytest.approx(position, abs=1e-3) for position in expected]

    def by_text(tokens, key="text"):
        return {token[key]: token["logprob"] for token in tokens}

    native = {"inputs": prompt, "parameters": {"max_new_tokens": 2, "top_n_tokens": 2, "details": True}}
    assert list(map(by_text, server.post("/generate", native).json()["details"]["top_tokens"])) == expected
    assert [by_text(event["top_tokens"]) for event in events(server.post("/generate_stream", native))] == expected

    body = {"prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 2}
    whole = server.post("/v1/completions", body).json()["choices"][0]["logprobs"]
    assert (whole["tokens"], whole["top_logprobs"]) == ([" Paris", "."], expected)
    *streamed, _ = events(server.post("/v1/completions", body | {"stream": True}))
    assert [top for event in streamed for top in event["choices"][0]["logprobs"]["top_logprobs"]] == expected

    chat = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1, "temperature": 0}
    reply = server.post("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 2}).json()
    [first] = reply["choices"][0]["logprobs"]["content"]
    assert by_text(first["top_logprobs"], "token") == pytest.approx({"Hello": -0.4587, "I": -3.1202}, abs=1e-3)
    assert server.post("/v1/chat/completions", chat).json()["choices"][0]["logprobs"] is None
    assert server.post("/v1/chat/completions", chat | {"top_logprobs": 2}).status_code == 422


def test_greedy_text_equals_transformers_alone(server, plain):
    for prompt, count in PROMPTS.items():
        assert generate(server, prompt, max_new_tokens=count) == {"generated_text": plain(prompt, count)}


def test_greedy_text_equals_transformers_when_requests_join_a_running_batch(server, plain):
    with server.post("/generate_stream", LONG, stream=True) as response, ThreadPoolExecutor() as pool:
        stream = events(response)
        next(stream)
        replies = pool.map(lambda item: generate(server, item[0], max_new_tokens=item[1]), PROMPTS.items())
        texts = [reply["generated_text"] for reply in replies]
        assert server.metric("tgi_batch_current_size") >= 1
    wait_until_idle(server)
    assert texts == [plain(prompt, count) for prompt, count in PROMPTS.items()]


def test_prompts_of_one_call_share_forward_passes(server, plain):
    decodes = 'tgi_batch_inference_count{method="decode"}'
    before = server.metric(decodes)
    reply = server.post("/v1/completions", {"prompt": list(PROMPTS), "max_tokens": 5, "temperature": 0}).json()
    assert [choice["text"] for choice in reply["choices"]] == [plain(prompt, 5) for prompt in PROMPTS]
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("smol", 15)
    assert 3 <= server.metric(decodes) - before < 8


def test_stream_has_an_event_a_token_and_details_in_the_last(server):
    body = {"inputs": "a😀 b😀 c😀 d😀 e😀 f", "parameters": {"max_new_tokens": 6, "details": True}}
    stream = list(events(server.post("/generate_stream", body)))
    whole = server.post("/generate", body)
    assert [event["index"] for event in stream] == [1, 2, 3, 4, 5, 6]
    assert all(event["generated_text"] is event["details"] is None for event in stream[:-1])
    text = "".join(event["token"]["text"] for event in stream)
    assert text == stream[-1]["generated_text"] == whole.json()["generated_text"]
    assert "😀" in text
    length = len(server.post("/tokenize", body).json())
    assert stream[-1]["details"] == {
        "finish_reason": "length",
        "generated_tokens": 6,
        "seed": None,
        "input_length": length,
    }
    assert (whole.headers["x-prompt-tokens"], whole.headers["x-generated-tokens"]) == (str(length), "6")


def test_inference_client_works(server, plain):
    client = InferenceClient(server.url, token=KEY)
    prompt, count = next(iter(PROMPTS.items()))
    # The client posts to `/`, which echoes the prompt unless told not to, as TGI's does.
    assert client.text_generation(prompt, max_new_tokens=count) == prompt + plain(prompt, count)
    assert client.text_generation(prompt, max_new_tokens=count, return_full_text=False) == plain(prompt, count)
    assert "".join(client.text_generation(prompt, max_new_tokens=count, stream=True)) == plain(prompt, count)
    reply = client.chat_completion(CHAT, max_tokens=8, temperature=0)
    assert reply.choices[0].message.content == plain("hi", 8, chat=True)
    chunks = list(
        client.chat_completion(CHAT, max_tokens=8, temperature=0, stream=True, stream_options={"include_usage": True})
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == plain("hi", 8, chat=True)
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], reply.usage.total_tokens)


def test_ignore_eos_forces_the_length(server):
    body = {"messages": [{"role": "user", "content": "Say only: yes"}], "max_tokens": 40, "temperature": 0}
    natural = server.post("/v1/chat/completions", body).json()
    assert natural["choices"][0]["finish_reason"] == "stop"
    count = natural["usage"]["completion_tokens"] + 2
    forced = server.post("/v1/chat/completions", body | {"max_tokens": count, "ignore_eos": True}).json()
    assert (forced["choices"][0]["finish_reason"], forced["usage"]["completion_tokens"]) == ("length", count)


def test_stop_sequence_ends_the_text_and_stays_in_it(server):
    reply = generate(server, "Count: 1, 2,", max_new_tokens=20, stop=["3, 4"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" 3, 4", "stop_sequence")


def test_a_seed_repeats_a_sample(server):
    one, same, other = (generate(server, "A word:", max_new_tokens=4, temperature=2, seed=seed) for seed in (0, 0, 1))
    assert one == same != other


def test_truncate_keeps_the_end_of_the_prompt(server, plain):
    reply = generate(server, "word " * 100 + "\nThe capital of France is", max_new_tokens=8, truncate=5)
    assert reply["generated_text"] == plain("The capital of France is", 8)


@pytest.mark.parametrize(
    ("prompt", "parameters", "fragment"),
    [
        ("", {}, "cannot be empty"),
        ("word " * 100, {}, "must have less than 64 tokens"),
        ("a", {"max_new_tokens": 4096}, "must be <= 4096. Given: 1 `inputs` tokens and 4096"),
        ("a", {"max_new_tokens": 0}, "strictly positive"),
        ("a", {"top_p": 1.0}, "`top_p` must be > 0.0 and < 1.0"),
        ("a", {"stop": list("abcde")}, "up to 4 stop sequences"),
        ("a", {"top_n_tokens": 21}, "<= 20. Given: 21"),
        ("a", {"grammar": {"type": "regex", "value": "a"}}, "not supported"),
    ],
)
def test_validation_is_a_422_or_an_event_inside_a_200(server, prompt, parameters, fragment):
    body = {"inputs": prompt, "parameters": parameters}
    reply = server.post("/generate", body)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert fragment in reply.json()["error"]
    assert list(events(server.post("/generate_stream", body))) == [reply.json()]


def test_a_request_that_fails_in_the_model_leaves_the_server_up(server):
    assert generate(server, "a", max_new_tokens=2, temperature=1e-60)["error_type"] == "generation"
    assert generate(server, "a", max_new_tokens=1)["generated_text"]


def test_overload_is_refused_and_leaving_frees_the_slots(server):
    body = {"prompt": ["a"] * 4, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.post("/v1/completions", body, stream=True) as response:
        stream = events(response)
        next(stream)
        overloaded = {"error": "Model is overloaded", "error_type": "overloaded"}
        refused = server.post("/generate", LONG)
        assert (refused.status_code, refused.json()) == (429, overloaded)
        assert list(events(server.post("/generate_stream", LONG))) == [overloaded]
        assert list(events(server.post("/v1/completions", body))) == [
            {"error": {"message": "Model is overloaded", "http_status_code": 422}},
            "[DONE]",
        ]
    wait_until_idle(server)
    assert server.post("/v1/completions", body | {"max_tokens": 1, "stream": False}).status_code == 200


def test_leaving_cancels_a_request_that_does_not_stream(server):
    wait_until_idle(server)
    done, body = server.metric("tgi_request_success"), json.dumps(LONG)
    head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
        client.sendall(f"POST /generate HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda: server.metric("tgi_batch_current_size") == 1)
    wait_until_idle(server)
    assert server.metric("tgi_request_success") == done


def test_details_seen_on_the_real_tgi(server):
    tokens = server.post("/tokenize", {"inputs": "Héllo"}).json()
    assert [(token["text"], token["stop"]) for token in tokens] == [("H", 1), ("é", 3), ("llo", 6)]
    assert server.post("/v1/completions", {"prompt": ["a"] * 5}).json()["error_type"] == "batch size exceeded"
    body = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0, "stream": True, "stop": ["Par"]}
    first, last, _ = events(server.post("/v1/completions", body))
    assert (first["choices"][0]["text"], first["choices"][0]["finish_reason"], "usage" in first) == (
        " Paris",
        "",
        False,
    )
    assert last["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    chat = server.post("/chat_tokenize", {"messages": CHAT}).json()
    assert chat["templated_text"].endswith("hi<|im_end|>\n<|im_start|>assistant\n")
    assert chat["tokenize_response"][0] == {"id": 1, "text": "<|im_start|>", "start": 0, "stop": 12}


def test_images_are_refused_by_name(server):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]})
    assert reply.status_code == 422
    assert "takes no images" in reply.json()["error"]


@pytest.mark.parametrize(
    ("content", "kind", "status"),
    [
        ("{", "application/json", 400),
        (" " * 5001, "application/json", 413),
        ("{}", "text/plain", 415),
        ('{"inputs": 1}', "application/json", 422),
    ],
    ids=["malformed", "too large", "not json", "wrong type"],
)
def test_unreadable_bodies_get_plain_text(server, content, kind, status):
    reply = requests.post(
        f"{server.url}/generate", content, headers=server.headers | {"content-type": kind}, timeout=60
    )
    assert reply.status_code == status
    assert reply.headers["content-type"].startswith("text/plain")


def test_the_key_guards_generation_only_and_is_never_logged(server):
    for headers in ({}, {"authorization": "Bearer wrong"}):
        reply = requests.post(f"{server.url}/generate", json=LONG, headers=headers, timeout=60)
        assert (reply.status_code, reply.content) == (401, b"")
    assert all(requests.get(server.url + path, timeout=60).ok for path in ("/health", "/info", "/metrics"))
    assert KEY not in server.log.read_text() + server.get("/info").text


def test_info_names_the_server_and_its_limits(server):
    expected = {"router": "txi-builtin", "engine": "builtin", "device": "cpu", "model_dtype": "float32"}
    expected |= {"model_sha": download(GENERATOR).name, "max_input_tokens": 64, "max_concurrent_requests": 4}
    assert server.get("/info").json().items() >= expected.items()
    assert server.get("/v1/models").json()["data"][0]["id"] == "smol"
    assert "Ignoring --cuda-graphs" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


def test_sigterm_lets_open_streams_finish(server):
    """Last in the module, since it ends the server that the others share."""
    body = LONG | {"parameters": {"max_new_tokens": 16, "ignore_eos": True}}
    with server.post("/generate_stream", body, stream=True) as response:
        stream = events(response)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1]["generated_text"]
    assert server.process.wait(timeout=30) == 0
