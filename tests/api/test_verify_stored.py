"""`txi verify MODEL --save FILE`, and that file as the reference."""

import json
import os
import re
import shutil
import threading
import time

import pytest

from benchmarks.simulator.rig import BIN, make_rig
from tests.support import txi
from tests.support.answering import answering
from tests.support.models import write_tokenizer
from tests.support.scripted import Scripted, response
from txi_backend import InputError, ServerConfig, verify

SHORT = {"input_tokens": 64, "output_tokens": 4, "probes": 48}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = tmp_path_factory.mktemp("answers") / "new" / "answers.json"
    with answering() as server:
        secrets = {"headers": {"X-Token": "hush-header"}, "extra_body": {"user": "hush-field"}, "api_key": "hush-key"}
        assert verify(server.url, save=file, **secrets, **SHORT).is_reference
    return file


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_stands_as_the_reference_when_its_server_is_gone(saved, tmp_path, encoding):
    assert "hush" not in saved.read_text()
    resaved = tmp_path / "as an editor saves it"
    resaved.write_text(json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True), encoding, newline="\r\n")
    with answering("tgi") as same, answering(damage=0.5) as damaged:
        assert verify(resaved, same.url).verdict == "same"
        assert txi("verify", saved, damaged.url).returncode == 1


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda text: text[: len(text) // 2], {}, "are damaged"),
        (lambda text: text.replace('"txi_answers":1', '"txi_answers":2'), {}, "format 2"),
        (lambda text: text.replace('"job":"generate"', '"job":"embed"'), {}, "are damaged"),
        (lambda text: text.replace('"batch_size":1', '"batch_size":0'), {}, "are damaged"),
        (lambda text: text.replace('"repeats":', '"lost":'), {}, "are damaged"),
        (lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}", {}, "are damaged"),
        (str, {"input_tokens": 900}, "with input_tokens 64, not with 900"),
        (str, {"api": "chat"}, "without api"),
        (str, {"probes": 96}, "already holds its probes"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(saved, tmp_path, change, settings, message):
    (file := tmp_path / "answers.json").write_text(change(saved.read_text()))
    with answering() as server, pytest.raises(InputError, match=message):
        verify(file, server.url, **settings)


def test_a_file_of_another_task_is_refused(saved):
    with Scripted(api="tei") as embedder, pytest.raises(InputError, match="and the candidate to embed"):
        verify(saved, embedder.url)


@pytest.mark.parametrize("probes", [24, 40])
def test_any_number_of_probes_that_is_accepted_can_be_saved(probes, tmp_path):
    with answering() as server:
        assert verify(server.url, save=tmp_path / "answers.json", **SHORT | {"probes": probes}).passed


@pytest.mark.parametrize(("status", "message"), [(429, "The server is overloaded."), (503, "Not now.")])
def test_a_queue_limit_below_the_probes_concurrency_changes_no_verdict(saved, status, message):
    def limit(call):
        if not room.acquire(blocking=False):
            refused.append(call)
            return [response({"error": {"message": message}}, status)]
        time.sleep(0.005)
        room.release()

    room, refused = threading.Semaphore(2), []
    with answering(fault=limit) as server:
        assert verify(saved, server.url, concurrency=32).verdict == "same" and refused


def test_a_given_concurrency_replaces_a_configs_search(saved, tmp_path):
    with answering() as server:
        config = {"server": {"url": server.url}, "load": {"search": True}, "slo": ["ttft.p50<1s"]}
        (best := tmp_path / "best.yaml").write_text(json.dumps(config))
        assert verify(saved, best, concurrency=2).concurrency == 2


def test_nothing_of_the_users_is_overwritten(saved, tmp_path):
    (own := tmp_path / "own.json").write_text(text := '{"server": {"txi_answers": 1}}')
    before = saved.read_bytes()
    with Scripted(lambda call: [response({}, 500)] if call.json.get("logprobs") else None, api="openai") as server:
        with pytest.raises(InputError, match="would be lost"):
            verify(server.url, save=own)
        with pytest.raises(InputError, match="put it first"):
            verify(server.url, saved)
        with pytest.raises(InputError, match="give a candidate"):
            verify(server.url)
    with answering(fault=lambda call: len(str(call.json)) > 150 and [response({}, 400)]) as broken:
        assert not verify(broken.url, save=saved, **SHORT).passed
    assert saved.read_bytes() == before and own.read_text() == text


def test_a_datasets_text_is_stored_only_encrypted_and_moves_with_its_folder(tmp_path):
    (first := tmp_path / "first").mkdir()
    rows = "".join(json.dumps({"prompt": f"patient Zebulon number {n} asks"}) + "\n" for n in range(40))
    (first / "prompts.jsonl").write_text(rows)
    with answering() as server:
        verify(server.url, save=first / "answers.json", dataset=first / "prompts.jsonl", output_tokens=4, probes=48)
        text = (first / "answers.json").read_text()
        assert "Zebulon" not in text and str(tmp_path) not in text
        file = shutil.move(first, tmp_path / "second") / "answers.json"
        assert verify(file, server.url).verdict == "same"
        config = {"server": {"url": server.url}, "workload": {"dataset": str(first / "prompts.jsonl")}}
        (best := file.with_name("best.yaml")).write_text(json.dumps(config))  # It names the path before the move.
        assert verify(file, best).verdict == "same"
        file.with_name("prompts.jsonl").rename(elsewhere := tmp_path / "elsewhere.jsonl")
        with pytest.raises(InputError, match="say where it is with --dataset"):
            verify(file, server.url)
        elsewhere.write_text(rows + rows)
        with pytest.raises(InputError, match="is not the dataset"):
            verify(file, server.url, dataset=elsewhere)


@pytest.mark.slow
def test_a_candidate_is_launched_as_the_reference_was_and_as_it_would_be_deployed(tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    model, _, host, *_ = make_rig(tmp_path / "rig", tmp_path)
    template = '<tool_call>{"name": "", "arguments": {}}</tool_call>{{ tools }}{{ messages }}'
    (tmp_path / "rig/model/chat_template.jinja").write_text(template)
    (program := tmp_path / "vllm").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/launches\nexec {BIN}/vllm "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SIMULATOR_PROFILE", json.dumps({"speed": 50, "startup_s": 0}))
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    rows = [{"messages": [{"role": "user", "content": f"Look up {n}"}], "tools": tools} for n in range(40)]
    (dataset := tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    server, file = ServerConfig(model=model, host_root=host, engine="vllm", runtime="process"), tmp_path / "a.json"
    own = verify(server, save=file, dataset=dataset, output_tokens=4, probes=48)
    assert own.passed, own.reason
    assert verify(file, server).verdict == "same"
    reference, candidate = re.sub(r"--port[ =]\d+", "", (tmp_path / "launches").read_text()).splitlines()
    assert candidate == reference and "--generation-config" not in candidate
    assert "--enable-auto-tool-choice" in candidate  # Only the dataset shows that it needs this.
