"""`txi verify MODEL --save FILE`, and that file as the reference."""

import json
import shutil

import pytest

from tests.support import txi
from tests.support.answering import answering
from tests.support.scripted import Scripted, response
from txi_backend import InputError, verify

SHORT = {"input_tokens": 64, "output_tokens": 4, "probes": 48}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = tmp_path_factory.mktemp("answers") / "new" / "answers.json"
    with answering() as server:
        secrets = {"headers": {"X-Token": "hush-header"}, "extra_body": {"user": "hush-field"}, "api_key": "hush-key"}
        assert verify(server.url, save=file, **secrets, **SHORT).is_reference
    return file


def test_the_file_stands_as_the_reference_when_its_server_is_gone(saved, tmp_path):
    assert "hush" not in saved.read_text()
    resaved = tmp_path / "as an editor saves it"
    resaved.write_text(json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    with answering("tgi") as same, answering(damage=0.5) as damaged:
        assert verify(resaved, same.url).verdict == "same"
        assert txi("verify", saved, damaged.url).returncode == 1


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda text: text[: len(text) // 2], {}, "are damaged"),
        (lambda text: text.replace('"txi_answers":1', '"txi_answers":2'), {}, "format 2"),
        (lambda text: text.replace('"job":"generate"', '"job":"embed"'), {}, "there to embed"),
        (str, {"input_tokens": 900}, "with input_tokens 64, not with 900"),
        (str, {"api": "chat"}, "without api"),
        (str, {"probes": 96}, "already holds its probes"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(saved, tmp_path, change, settings, message):
    (file := tmp_path / "answers.json").write_text(change(saved.read_text()))
    with answering() as server, pytest.raises(InputError, match=message):
        verify(file, server.url, **settings)


def test_nothing_of_the_users_is_overwritten(saved, tmp_path):
    (own := tmp_path / "own.json").write_text('{"server": {}}')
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
    assert saved.read_bytes() == before and own.read_text() == '{"server": {}}'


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
        file.with_name("prompts.jsonl").rename(elsewhere := tmp_path / "elsewhere.jsonl")
        with pytest.raises(InputError, match="say where it is with --dataset"):
            verify(file, server.url)
        elsewhere.write_text(rows + rows)
        with pytest.raises(InputError, match="is not the dataset"):
            verify(file, server.url, dataset=elsewhere)
