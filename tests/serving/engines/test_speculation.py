"""`speculation` and `speculate` on each engine, and a draft model in a launch and an export."""

import json
from dataclasses import replace

import pytest

from tests.serving.engines.cases import EMBEDDER, EXPERTS, GGUF, LLAMA, LLM, MOE, host, model, planned, value
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand
from txi_backend.errors import InputError
from txi_backend.serving.plan import plan
from txi_backend.serving.runtimes.offhost.transfer import relocated
from txi_backend.serving.runtimes.slurm import script

HEAD = model(configs={"config.json": EXPERTS | {"num_nextn_predict_layers": 1}})


def drafted(**changes):
    return replace(LLM, draft_model=model(name="acme/small", revision="d0", configs={"config.json": LLAMA | changes}))


def drafted_gguf():
    small = model(name="acme/small", weights="gguf", files=("small-Q4_0.gguf",), configs={})
    return replace(GGUF, draft_model=replace(small, path=small.path / "small-Q4_0.gguf"))


@pytest.mark.parametrize(
    ("of", "settings", "expected"),
    [
        (LLM, {"speculation": "N-gram"}, {"method": "ngram", "num_speculative_tokens": 3}),
        (LLM, {"speculate": 5}, {"method": "ngram", "num_speculative_tokens": 5}),
        (HEAD, {"speculation": "mtp", "speculate": 2}, {"method": "mtp", "num_speculative_tokens": 2}),
        (LLM, {"speculation": "ngram", "speculate": 0}, None),
        (LLM, {"speculation": False}, None),
    ],
)
def test_vllm_gets_one_config(of, settings, expected):
    launch = planned(of=of, engine="vllm", **settings)
    assert json.loads(value(launch, "--speculative-config") or "null") == expected and not launch.warnings


@pytest.mark.parametrize(
    ("engine", "of", "settings", "flags"),
    [
        ("tgi", LLM, {"speculation": "ngram"}, {"--speculate": "3"}),
        ("sglang", LLM, {"speculate": 4}, {"--speculative-algorithm": "NGRAM", "--speculative-num-draft-tokens": "5"}),
        ("sglang", HEAD, {"speculation": "mtp"}, {"--speculative-algorithm": "NEXTN", "--speculative-num-steps": "3"}),
        ("sglang", drafted(), {"speculation": "acme/small"}, {"--speculative-algorithm": "STANDALONE"}),
        ("sglang", drafted(draft_vocab_size=9), {"speculation": "acme/small"}, {"--speculative-algorithm": "EAGLE3"}),
        ("llamacpp", GGUF, {"speculate": 4}, {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": "4"}),
        (
            "llamacpp",
            drafted_gguf(),
            {"speculation": "acme/small", "speculate": 4},
            {"--spec-draft-model": "/drafts/acme--small/small-Q4_0.gguf", "--spec-draft-n-max": "4"},
        ),
    ],
)
def test_the_other_engines_get_their_flags(engine, of, settings, flags):
    launch = planned(of=of, engine=engine, **settings)
    assert {flag: value(launch, flag) for flag in flags} == flags


def test_sglangs_lower_limit_for_speculation_does_not_hold_the_load_back():
    assert planned(engine="sglang", speculation="ngram", demand=Demand(100)).sized["max_batch_size"] == 100


def test_a_draft_model_is_mounted_sized_sent_and_exported_like_the_model():
    of, config = drafted(), ServerConfig(model=LLM.name, engine="vllm", speculation="acme/small")
    launch = plan(config, host("9.0"), of)
    path = json.loads(value(launch, "--speculative-config"))["model"]
    [mount] = (mount for mount in launch.mounts if path.startswith(mount.target))
    assert (mount.source, mount.read_only) == ("/hub/models--acme--small", True)
    assert any(note.startswith("Draft model: Weights") for note in launch.notes)
    assert [each.repo for each in relocated(of)[1]] == ["acme/llm", "acme/small"]

    exported = json.loads(value(plan(config, host("9.0"), of, portable=True), "--speculative-config"))
    assert (exported["model"], exported["revision"]) == ("acme/small", "d0")
    on_sglang = plan(config.model_copy(update={"engine": "sglang"}), host("9.0"), of, portable=True)
    assert value(on_sglang, "--speculative-draft-model-revision") == "d0"
    on_llamacpp = plan(config.model_copy(update={"engine": "llamacpp"}), host(), drafted_gguf(), portable=True)
    assert value(on_llamacpp, "--spec-draft-hf") == "acme/small:Q4_0"


@pytest.mark.parametrize(
    ("engine", "of", "settings", "message"),
    [
        ("vllm", LLM, {"speculation": "mtp"}, "no head for multi-token prediction"),
        ("vllm", drafted(vocab_size=32064), {"speculation": "acme/small"}, "vocabulary of 32,064"),
        ("vllm", drafted(num_hidden_layers=4000), {"speculation": "acme/small"}, "The weights of acme/llm need"),
        ("vllm", LLM, {"speculation": "ngram", "engine_args": ["-sc", "{}"]}, "txi sets that from speculation"),
        ("vllm", EMBEDDER, {"speculation": "ngram"}, "cannot honour"),
        ("sglang", MOE, {"speculation": "ngram", "data_parallel": 2}, "cannot combine"),
        ("tgi", HEAD, {"speculation": "mtp"}, "TGI's speculation is ngram"),
        ("trtllm", LLM, {"speculation": "ngram"}, "TensorRT-LLM cannot honour"),
    ],
)
def test_speculation_that_cannot_work_is_refused(engine, of, settings, message):
    with pytest.raises(InputError, match=message):
        planned(host("9.0", "9.0"), of, engine=engine, **settings)


@pytest.mark.parametrize("settings", [{"speculation": "mtp"}, {"expert_parallel": True}, {"data_parallel": 2}])
def test_the_automatic_engine_is_one_that_has_the_setting(settings):
    llama = model(configs={"config.json": HEAD.configs["config.json"] | {"model_type": "llama"}})
    assert planned(host("9.0", "9.0"), llama).engine == "tgi"
    launch = planned(host("9.0", "9.0"), llama, **settings)
    assert launch.engine == "vllm" and f"has no {next(iter(settings))}" in launch.notes[0]


def test_a_batch_script_looks_for_the_draft_before_it_starts():
    launch = replace(planned(of=drafted(), engine="vllm", speculation="acme/small"), image=None)
    assert any("acme/small is missing" in line for line in script._requirements(launch))
