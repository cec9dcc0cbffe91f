"""Secrets are masked, other settings are saved as given, and the mask is never sent."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support import txi
from tests.support.scripted import Scripted
from txi_backend import InputError
from txi_backend.config.saving import config_yaml, fingerprint
from txi_backend.core.secrets import is_secret_name, log_masker
from txi_backend.running.variants import expand


def run_of(server=(), **workload):
    return expand({"server": {"model": "m", **dict(server)}, "workload": workload})[0].run


def tolerating(key):
    return {"runtime": "kubernetes", "kubernetes": {"tolerations": [{"key": key, "operator": "Exists"}]}}


def test_names_of_secrets():
    secret = """X-AccessKey Cf-Access-Jwt-Assertion accessKey DB_PASS OTEL_EXPORTER_OTLP_HEADERS MYSQL_PWD clientSecret
        APIKEY X-Amz-Signature SENTRY_DSN GITHUB_PAT AWS_SECRET_ACCESS_KEY --hf-token Ocp-Apim-Subscription-Key"""
    plain = "prompt_cache_key Idempotency-Key eos_token maxTokens tokenizer PWD bypass pass_config --ssl-keyfile"
    assert [name for name in secret.split() if not is_secret_name(name)] == []
    assert [name for name in plain.split() if is_secret_name(name)] == []


def test_a_saved_config_gives_the_same_run():
    schema = {"json_schema": {"schema": {"const": {"key": "a", "password": "b"}}}}
    body = {"prompt_cache_key": "team-a", "response_format": schema, "stop": ["***"], "suffix": "a *** b"}
    run = run_of(tolerating("nvidia.com/gpu"), extra_body=body)
    saved = yaml.safe_load(config_yaml(run))
    assert run_of(saved["server"], **saved["workload"]) == run


@pytest.mark.parametrize(
    ("server", "workload", "setting"),
    [
        ({}, {"headers": {"X-AccessKey": "hunter22"}}, "workload.headers.X-AccessKey"),
        ({}, {"extra_body": {"auth": {"accessKey": "hunter22"}}}, "workload.extra_body.auth.accessKey"),
        ({"engine_args": ["--hf-token", "hunter22"]}, {}, "server.engine_args"),
        ({"engine_args": {"api-key": ["hunter22"]}}, {}, "server.engine_args.api-key"),
        ({"engine_args": {"store": "redis://:hunter22@cache"}}, {}, "server.engine_args.store"),
    ],
)
def test_a_secret_is_not_saved_and_its_mask_is_refused(server, workload, setting):
    saved = config_yaml(run_of(server, **workload))
    assert b"hunter22" not in saved
    tree = yaml.safe_load(saved)
    with pytest.raises(InputError, match=f"{setting} holds"):
        run_of(tree["server"], **tree.get("workload", {}))


def test_fingerprints_tell_configs_apart():
    assert fingerprint(run_of(tolerating("a"))) != fingerprint(run_of(tolerating("b")))


def test_a_log_shows_no_inherited_secret(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "plain-looking")
    lines = {
        "calling with plain-looking": "calling with ***",
        "OTEL_EXPORTER_OTLP_HEADERS=a=b c": "OTEL_EXPORTER_OTLP_HEADERS=***",
        "environ({'DB_PASS': 'a b', 'HOME': '/h'})": "environ({'DB_PASS': '***', 'HOME': '/h'})",
        'env: A_TOKEN=x MAX_TOKENS=9 {"B_KEY":"y"}': 'env: A_TOKEN=*** MAX_TOKENS=9 {"B_KEY":"***"}',
    }
    assert list(map(log_masker(), lines)) == list(lines.values())


def test_a_run_with_a_secret_header_is_reported_and_repeated(tmp_path):
    header, run = ["--header", "X-AccessKey: hunter22"], tmp_path / "run"
    with Scripted() as server:
        first = txi("bench", "--url", server.url, "--requests", 2, "--concurrency", 1, *header, "--out", run)
        refused = txi("bench", "-c", run / "config.yaml", cwd=tmp_path)
        again = txi("bench", "-c", run / "config.yaml", *header, cwd=tmp_path)
    reported = txi("report", run, "--json")
    assert [done.returncode for done in (first, refused, again, reported)] == [0, 2, 0, 0]
    assert "--header" in refused.stderr
    assert json.loads(reported.stdout)["config"]["workload"]["headers"] == {"X-AccessKey": "***"}
    assert not [path for path in Path(run).iterdir() if b"hunter22" in path.read_bytes()]
