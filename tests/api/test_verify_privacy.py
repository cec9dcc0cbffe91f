"""A results folder holds none of a dataset's text unless outputs are saved, and a resume works all the same."""

import json

import msgspec
import pytest

from tests.support.answering import answering
from tests.support.scripted import response
from txi_backend import InputError, benchmark_matrix
from txi_backend.answers.answer import Answer
from txi_backend.answers.probes import Probe
from txi_backend.answers.recording import Recording
from txi_backend.answers.storage import load_recording, save_recording

KEY = "hf_" + "a" * 30


@pytest.mark.parametrize("save_outputs", [False, True])
def test_a_matrix_stores_prompts_only_on_request_and_never_their_keys(tmp_path, save_outputs):
    def echoes(call):
        """Repeats the prompt in a reply, and in an error."""
        if "logprobs" not in call.json or "Patient" not in (prompt := call.json["prompt"]):
            return None
        echo = {"choices": [{"text": prompt, "finish_reason": "length"}]}
        return [response({"error": f"bad input: {prompt}"}, 400) if "7" in prompt else response(echo)]

    rows, out = tmp_path / "rows.jsonl", tmp_path / "out"
    rows.write_text("".join(json.dumps({"prompt": f"Patient asks about {KEY} {n}"}) + "\n" for n in range(40)))
    with answering() as first, answering(fault=echoes) as second:
        config = {
            "server": {"url": first.url},
            "workload": {"dataset": str(rows), "output_tokens": 2, "save_outputs": save_outputs},
            "load": {"requests": 2, "concurrency": 2},
            "matrix": {"server.url": [first.url, second.url]},
        }
        reports = benchmark_matrix(config, out=out, verify=True)
        assert [report.verification.verdict for report in reports] == ["same", "different"]
        assert bool(reports[1].verification.worst) == save_outputs
        stored = "".join(file.read_text() for file in out.rglob("*") if file.is_file())
        assert KEY[:12] not in stored and ("Patient" in stored) == save_outputs

        first.close()
        second.script = answering().script
        assert benchmark_matrix(config, out=out, verify=True, resume=True, tolerance=0.04)[1].verification.passed


def test_a_recording_opens_only_with_its_dataset(tmp_path):
    dataset, path = tmp_path / "rows.txt", tmp_path / "reference.json"
    dataset.write_text("a prompt")
    recording = Recording("generate", probes=[Probe(("a prompt",))], answers=[Answer("a reply")], dataset=str(dataset))
    save_recording(path, recording)
    assert load_recording(path) == recording
    dataset.write_text("another prompt")
    with pytest.raises(InputError, match=r"rows\.txt has changed"):
        load_recording(path)
    dataset.unlink()
    with pytest.raises(InputError, match="restore it"):
        load_recording(path)


def test_a_recording_of_an_earlier_release_opens(tmp_path):
    answers = [{"text": " b", "positions": [[" b", {" b": -0.1}]], "input_tokens": 1}]
    old = {"job": "generate", "probes": [{"texts": ["a"], "long": True}], "answers": answers, "repeats": [None]}
    (tmp_path / "answers.json").write_bytes(msgspec.json.encode(old | {"long_tokens": None, "problem": None}))
    recording = load_recording(tmp_path / "answers.json")
    assert (recording.probes[0].part, recording.answers[0].positions[0].token) == ("long", " b")
