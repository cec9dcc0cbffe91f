"""A secret that is planted at any depth of a config is in nothing that txi prints, saves or exports."""

import json
import os
from unittest import mock

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.serving.engines.cases import host
from tests.support import txi
from tests.support.models import model_folder
from txi_backend.api.deployment import export_server
from txi_backend.config.saving import config_yaml, stored
from txi_backend.core import secrets
from txi_backend.core.secrets import log_masker, mask, mask_args, mask_tree
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.running.variants import expand
from txi_backend.serving.models.sources import inspect_model
from txi_backend.serving.plan import plan
from txi_backend.serving.plan.render import plan_json, plan_text

MARK = "Zq7x"
"""Both ends of every secret, so that a secret that is masked only in part is found too."""
NAMES = st.sampled_from(["password", "api_key", "clientSecret", "hf_token", "Authorization", "AWS_SECRET_ACCESS_KEY"])
PLAIN_NAMES = st.sampled_from(["store", "extra_config", "backend", "uri"])
WORDS = st.text("abcXYZ019-_", max_size=8).map(lambda middle: MARK + middle + MARK)
ANY_TEXT = st.text("ab1 ,;:=@&'\"\\é{", max_size=6).map(lambda middle: MARK + middle + MARK) | st.just(MARK)
URLS = st.builds(
    str.format,
    st.sampled_from(
        [
            "https://{}@index.example/simple",
            "https://{}:@index.example",
            "redis://:{}@cache:6379/0",
            "postgres://me:{0}@{0}@db/x",
            "s3://AKIA:{0}/{0}@bucket",
            "https://store.example/a?sv=1&sig={}",
            "https://store.example/a?X-Amz-Credential={0}&X-Amz-Signature={0}",
            "https://a.example,https://{}@b.example",
            "https://a.example/#access_token={}",
        ]
    ),
    WORDS,
)
PAIRS = st.builds(
    str.format, st.sampled_from(["a=1,{}={}", "--x 1 --{} {}", "{}: {}", "{{'{}': '{}'}}", "-D.{}={}"]), NAMES, WORDS
)
UNDER_A_NAME = st.builds(
    lambda name, secret, form: form(name, secret),
    NAMES,
    ANY_TEXT,
    st.sampled_from(
        [
            lambda name, secret: {name: secret},
            lambda name, secret: {name: ["other-one", secret]},
            lambda name, secret: {name: {"prod": secret}},
            lambda name, secret: {"name": name, "value": secret},
            lambda name, secret: [f"--{name}", secret],
            lambda name, secret: [f"{name}={secret}"],
        ]
    ),
)
VALUES = st.recursive(
    URLS | PAIRS | UNDER_A_NAME,
    lambda inner: (
        st.dictionaries(PLAIN_NAMES, inner, min_size=1, max_size=2)
        | inner.map(lambda value: [1, value])
        | inner.map(json.dumps)
    ),
    max_leaves=3,
)


def text(value):
    return value if isinstance(value, str) else json.dumps(value)


PLACES = [
    lambda value: {"server": {"engine_args": {"kv_transfer_config": value}}},
    lambda value: {"server": {"engine_args": ["--kv-transfer-config", text(value)]}},
    lambda value: {"server": {"engine_args": [f"--kv-transfer-config={text(value)}"]}},
    lambda value: {"server": {"model_kwargs": {"storage_options": value}}},
    lambda value: {"server": {"environment": [f"EXTRA={text(value)}"]}},
    lambda value: {"server": {"environment": {"EXTRA": text(value)}}},
    lambda value: {"server": {"slurm": {"options": [f"--comment={text(value)}"]}}},
    lambda value: {"workload": {"extra_body": {"metadata": value}}},
    lambda value: {"workload": {"headers": {"X-Extra": text(value)}}},
    lambda value: {"matrix": {"server.engine_args.kv_transfer_config": [None, value]}},
    lambda value: {"matrix": {"cases": [{"server.environment": [f"EXTRA={text(value)}"]}]}},
    lambda value: {"matrix": {"server.engine_args.x": [value], "server.max_batch_size": [-1]}},
    lambda value: {"server": {"engine_args": text(value)}},
]
PLACES_FOR_URLS = [
    lambda url: {"server": {"image": url}},
    lambda url: {"server": {"kubernetes": {"client_image": url}}},
    lambda url: {"server": {"kubernetes": {"tolerations": [{"key": "a", "value": url}]}}},
    lambda url: {"server": {"kubernetes": {"node_selector": {"a": url}}}},
]
PLANTED = st.builds(lambda place, value: place(value), st.sampled_from(PLACES), VALUES) | st.builds(
    lambda place, url: place(url), st.sampled_from(PLACES_FOR_URLS), URLS
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("models") / "llm")


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def outputs(tree):
    """All that txi makes of a config, refusals included."""
    try:
        variant = expand(tree)[-1]
    except InputError as error:
        return [str(error)]
    run = variant.run
    # A report holds the stored config and the variant's settings.
    made = [config_yaml(run).decode(), json.dumps([stored(run, defaults=True), variant.settings]), variant.label]
    launch = plan(run.server, host("9.0"), inspect_model(run.server, host().cache))
    made += [plan_text(launch), json.dumps(plan_json(launch))]
    reporter = Reporter(made.append, warn=lambda notice: made.append(notice.message))
    for form in ("docker", "compose", "kubernetes", "sbatch"):
        try:
            made.append(export_server(run, form, reporter, assume_gpu="h100"))
        except InputError as error:
            made.append(str(error))
    return made


@settings(
    max_examples=int(os.environ.get("TXI_TEST_EXAMPLES", "60")),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(tree=PLANTED)
def test_a_planted_secret_is_in_no_output(model, tree):
    tree = tree | {"server": {"model": str(model), "engine": "vllm", **tree.get("server", {})}}
    with mock.patch.object(secrets, "_known", set()):  # An earlier example must not mask this one's secret.
        assert [output for output in outputs(tree) if MARK in output] == []


def test_a_saved_config_whose_nested_secret_was_masked_is_refused():
    for section, setting in (("server", "engine_args"), ("workload", "extra_body")):
        for value in ('{"password": "hunter22"}', "https://hunter22@a.example", "https://a.example?sig=hunter22&a=1"):
            tree = {"server": {"model": "m"}}
            tree[section] = tree.get(section, {}) | {setting: {"store": value}}
            with pytest.raises(InputError, match=f"{setting}.store holds"):
                expand(saved(tree))


def saved(tree):
    found = yaml.safe_load(config_yaml(expand(tree)[0].run))
    del found["format"]
    return found


def test_what_only_looks_like_a_secret_is_kept():
    words = [
        "docker://ubuntu@sha256:0f",
        "docker://ghcr.io:443/a/b:v1@sha256:0f",
        "ssh://me@gpu-box",
        "--signal=B:TERM@150",
        "http://host:8080/models/a@main?api-version=2025-01-01",
        '{"max_tokens":  5, "image_token_index": 151655, "eos_token": "</s>"}',
        "{% set key = 'a' %}{% for key, value in x %}token: {{ value }}{% endfor %}",
        "tokenizer.ggml.add_bos_token=bool:false",
    ]
    assert mask_args(words) == words
    report = {"per_token": {"unit": "ms"}, "output": '{"key": "a"}', "kubernetes": {"pull_secrets": ["registry"]}}
    assert mask_tree(report) == report


def test_a_server_that_quotes_a_secret_does_not_give_it_away():
    line = "non-default args: {'kv_transfer_config': Config(extra={'password': 'a b'}, token='c'), 'port': 1}"
    assert log_masker()(line) == line.replace("a b", "***").replace("'c'", "'***'")
    expand({"server": {"model": "m", "engine_args": {"store": {"uri": "redis://me:hunter%2122@cache"}}}})
    assert mask("the password hunter!22 is wrong") == "the password *** is wrong"


@pytest.mark.slow
def test_no_file_of_a_real_matrix_holds_one(in_process, tmp_path):
    server = in_process.config(engine_args={"store": {"a": [{"password": f"{MARK}-arg"}]}})
    server["environment"] += [f"INDEX=https://{MARK}-env@a.example"]
    tree = {
        "server": server,
        "workload": {"input_tokens": 4, "output_tokens": 2},
        "load": {"requests": 2, "concurrency": 1, "warmup": 0},
        "matrix": {"workload.extra_body.user": [f"https://a.example?sig={MARK}-{number}" for number in (1, 2)]},
    }
    (tmp_path / "given.json").write_text(json.dumps(tree))
    done = txi("bench", "-c", "given.json", "--api", "completions", "--out", "run", "--json")
    assert done.returncode == 0 and MARK not in done.stdout + done.stderr, done.stderr
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(files) > 8
    assert [path for path in files if MARK in str(path) + path.read_text()] == []
