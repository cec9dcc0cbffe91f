"""Some probes go exactly as the workload sends its requests, and what ruins only those is found."""

import base64
import json
import struct

import pytest

from tests.support.answering import answering, chance, streamed
from tests.support.scripted import CLOSE, SSE_HEAD, Scripted, event, response
from txi_backend import serve, verify
from txi_backend.answers.checker import record_reference
from txi_backend.config.run import RunConfig
from txi_backend.core.types import Reporter
from txi_backend.measuring.load.request_queue import preparer
from txi_backend.protocols.requests import Prompt

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "required": ["at"]}}}]
FEW = {"probes": 24, "input_tokens": 40, "output_tokens": 8}


def compared(reference, candidate, **settings):
    with reference, candidate:
        return verify(reference.url, candidate.url, **settings)


@pytest.mark.parametrize(
    ("form", "workload"),
    [
        ("vllm", {}),
        ("tgi", {"temperature": 0.7}),
        ("vllm", {"api": "chat", "no_stream": True, "extra_body": {"tools": TOOLS, "min_p": 0.1}}),
        ("vllm", {"turns": 2, "system_tokens": 20}),
    ],
)
def test_whole_replies_are_asked_for_with_the_loads_own_bytes(form, workload):
    with answering(form) as reference, serve(reference.url) as server:
        load = {"users": 2} if "turns" in workload else {}
        workload = {"input_tokens": 100, "output_tokens": 30, **workload}
        run = RunConfig(server=server._ready.config, workload=workload, load=load)
        recording = record_reference(server._ready.subject, run, Reporter(), probes=24)
    prepare = preparer(server._ready.target, "chat" if recording.chat else None, run.workload)
    pairs = zip(recording.probes, recording.answers, strict=True)
    whole = [pair for pair in pairs if pair[0].output_tokens and pair[0].sampled == ("temperature" in workload)]
    assert len(whole) >= 2
    for probe, answer in whole:
        wire = prepare(Prompt(probe.texts, probe.messages, output_tokens=30), False).wire
        assert wire.partition(b"\r\n\r\n")[2] in {call.body for call in reference.calls}
        assert answer.input_tokens >= (250 if "turns" in workload else 85) and answer.output_tokens == 30
        assert bool(probe.messages) == ("turns" in workload)


@pytest.mark.parametrize(
    ("steps", "phrase"),
    [
        ([SSE_HEAD + event({"choices": [{"text": " a"}]}) + b"0\r\n\r\n"], "cannot be read"),
        (streamed([{"content": " kan"}], False, "length", 40, 1), "fewer tokens"),
        ([response({"choices": [{"text": " kan", "finish_reason": "length"}]})], "in one piece"),
        ([SSE_HEAD + event({"choices": [{"text": " a"}]}), CLOSE], "failed 1 of"),
    ],
)
def test_one_broken_stream_is_not_hidden_by_a_second_try(steps, phrase):
    once = iter([steps])
    candidate = answering(fault=lambda call: next(once, None) if call.json.get("stream") else None)
    result = compared(answering(), candidate, **FEW)
    assert not result.passed and phrase in result.reason


def test_a_candidate_whose_streams_lose_their_tool_calls_differs():
    def caller(parses):
        def fault(call):
            arguments = json.dumps({"at": chance(call.json.get("messages"))})
            parsed = {"tool_calls": [{"index": 0, "function": {"name": "look", "arguments": arguments}}]}
            delta = parsed if parses else {"content": f" look({arguments})"}
            return streamed([delta], True, "stop", 40, 8) if call.json.get("stream") else None

        return answering(fault=fault)

    result = compared(caller(True), caller(False), extra_body={"tools": TOOLS}, **FEW)
    assert result.verdict == "different" and "schema or tools" in result.reason


def test_a_reasoning_model_gets_room_to_answer_the_tasks():
    def thinker(offset):
        def script(call):
            if "messages" not in call.json:
                return None
            question = call.json["messages"][-1]["content"]
            message = {"reasoning_content": f"Hm, {chance(question)}"}
            if call.json["max_tokens"] > 100:
                is_sum = "Give only the number" in question
                message["content"] = str(eval(question[8:].partition("?")[0]) + offset) if is_sum else question[-30:]
            return [response({"choices": [{"message": message, "finish_reason": "length"}]})]

        return Scripted(script, api="openai")

    result = compared(thinker(0), thinker(1), api="chat", **FEW)
    assert (result.verdict, result.tasks["arithmetic"].reference, result.tasks["arithmetic"].candidate) == (
        "different",
        4,
        0,
    )


def embedder(reads=10**6, packed=False):
    def script(call):
        if "embeddings" not in call.path:
            return [response({"error": "no such route"}, 404)]
        texts = [call.json["input"]] if isinstance(call.json["input"], str) else call.json["input"]
        vectors = [[chance(text.split()[:reads], i) - 0.5 for i in range(8)] for text in texts]
        if packed and call.json.get("encoding_format"):
            vectors = [base64.b64encode(struct.pack("<8f", *vector)).decode() for vector in vectors]
        usage = {"prompt_tokens": sum(min(len(text.split()), reads) for text in texts)}
        return [response({"data": [{"embedding": vector} for vector in vectors], "usage": usage})]

    return Scripted(script, api="openai")


@pytest.mark.parametrize("tokens", [40, 100, 240, 700])
def test_probes_have_the_workloads_length_and_batch_size_whatever_they_are(tokens):
    candidate = embedder(reads=tokens * 4 // 5)
    assert compared(embedder(), candidate, probes=24, input_tokens=tokens, batch_size=12).verdict == "different"
    batches = [[len(text.split()) for text in call.json.get("input", ())] for call in candidate.calls]
    assert any(len(b) == 12 and max(b) == pytest.approx(tokens, rel=0.03, abs=6) for b in batches)


def test_vectors_in_base64_are_compared():
    extra = {"encoding_format": "base64"}
    assert compared(embedder(), embedder(packed=True), probes=24, input_tokens=40, extra_body=extra).verdict == "same"
