import os
import shutil
import subprocess
import sys

import pytest

from tests.support import EMBEDDER, GENERATOR, need
from tests.support.scripted import Scripted, response
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.tokenizer import find_tokenizer

FIND = """
import sys
from txi_backend.measuring.workloads.tokenizer import find_tokenizer
for name in sys.argv[1:]:
    tokenizer, warnings = find_tokenizer(None, None, name)
    print(warnings[0].message if warnings else "found")
"""


def find(hub, home, *names):
    """In a process of its own, because the Hub client reads its settings on import."""
    env = {"PATH": os.environ["PATH"], "HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([sys.executable, "-c", FIND, *names], env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_cached_models_and_names_that_are_no_hub_id_are_never_looked_up(tmp_path, tokenizers):
    shutil.copytree(tokenizers()[1], tmp_path / "hub/models--acme--tiny/snapshots/abc")
    shutil.copytree(tokenizers()[1], tmp_path / "hub/models--ownerless/snapshots/abc")
    names = [
        "acme/tiny",
        "ownerless",
        "default",
        "/models/llm",
        "llama3:8b",
        "acme/tiny.gguf",
        "a/b/c",
        "a b/c",
        "x" * 5000,
        "~no/x",
    ]
    with Scripted() as hub:
        pinned, ownerless, *others = find(hub, tmp_path, *names)
    assert (pinned, ownerless, hub.connections) == ("found", "found", 0)
    assert ["counted in words" in line for line in others] == [True] * 8


def test_a_model_on_the_hub_is_downloaded_and_a_missing_or_silent_one_falls_back(tmp_path, tokenizers):
    body = (tokenizers()[1] / "tokenizer.json").read_bytes()

    def script(call):
        if "acme/tiny/resolve" in call.path:
            whole = response(body, headers={"ETag": '"abc"', "X-Repo-Commit": "0" * 40})
            return [whole.removesuffix(body) if call.method == "HEAD" else whole]
        return [600] if "silent" in call.path else [response(b"", 404)]

    with Scripted(script_get=script) as hub:
        found, missing, silent = find(hub, tmp_path, "acme/tiny", "acme/missing", "acme/silent")
    assert found == "found"
    assert "HF_TOKEN" in missing
    assert "counted in words" in silent


def test_the_users_own_choice_wins_and_must_exist(tmp_path, tokenizers):
    chosen, launched = (str(tokenizers(family)[1]) for family in ("bytes", "bpe"))
    assert find_tokenizer(chosen + "/tokenizer.json", launched, "served")[0].get_vocab_size() == 259
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        find_tokenizer(str(tmp_path), launched, "served")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="cannot be read as a tokenizer"):
        find_tokenizer(str(tmp_path), launched, "served")


def test_a_gguf_model_uses_the_tokenizer_beside_it_or_else_words(tmp_path, tokenizers):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    tokenizer, (warning,) = find_tokenizer(None, str(tmp_path / "model.gguf"), "served")
    assert (tokenizer, warning.code) == (None, "inexact_lengths")
    shutil.copy(tokenizers()[1] / "tokenizer.json", tmp_path)
    assert find_tokenizer(None, str(tmp_path / "model.gguf"), "served")[0].get_vocab_size() == 2000


@pytest.mark.model
@pytest.mark.parametrize("model", [GENERATOR, EMBEDDER, "google/flan-t5-small"])
def test_w2_lengths_are_exact_in_published_tokenizers(opened, model):
    workload = opened(family=None, server={"model": model}, input_tokens="3-400")
    need(not workload.warnings, f"the tokenizer of {model} cannot be downloaded")
    tokenizer, _ = find_tokenizer(model, None, model)
    prompts = list(workload.take(300))
    assert [len(tokenizer.encode(p.texts[0])) for p in prompts] == [p.input_tokens for p in prompts]
