"""`txi bench` launches the server, measures each route, and removes it."""

import json

import pytest

from tests.conformance.subjects import KEY, NAMED, for_each, subjects

# The endpoint tests have already measured the built-in server's other jobs, and it is slow to start.
pytestmark = for_each([each for each in subjects() if NAMED or each.engine != "builtin" or each.job == "generate"])

INPUT, OUTPUT, BATCH = 24, 6, 2


@pytest.fixture(scope="module")
def runs(subject, tmp_path_factory):
    """The folder and the report of each route's run."""
    folder = tmp_path_factory.mktemp("bench")
    config = {"workload": {"input_tokens": INPUT}, "load": {"concurrency": 2, "requests": 4, "warmup": 1}}
    if subject.job == "generate":
        config["workload"]["output_tokens"] = OUTPUT
        config["load"]["requests"] = 2
        apis = [*(["native"] if subject.dialect == "tgi" else []), "completions", "chat"]
        config["matrix"] = {"workload.api": apis, "workload.no_stream": [False, True]}
    else:
        config["workload"]["batch_size"] = BATCH
    (folder / "run.json").write_text(json.dumps(config))
    done = subject.run("bench", "-c", folder / "run.json", "--out", folder / "out", "--json")
    assert done.returncode == 0, done.stderr
    assert KEY not in done.stdout + done.stderr
    found = {path.parent: json.loads(path.read_text()) for path in (folder / "out").rglob("report.json")}
    assert len(found) == (2 * len(apis) if subject.job == "generate" else 1)
    return found


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_route_gives_a_valid_report(subject, runs):
    for report in runs.values():
        (stage,) = report["stages"]
        assert report["valid"] and stage["errors"] == {}
        assert (report["server"]["engine"], report["server"]["runtime"]) == (subject.engine, subject.runtime)
        streamed = subject.job == "generate" and not report["config"]["workload"]["no_stream"]
        assert (stage["ttft_ms"] is not None) == streamed


def test_the_server_counts_the_lengths_that_were_asked_for(subject, runs):
    for folder, report in runs.items():
        records = lines(folder / "requests.jsonl")
        counted = {record["input_tokens"] for record in records}
        if subject.job == "generate":
            assert {record["output_tokens"] for record in records} == {OUTPUT}, folder.name
        if report["config"]["workload"]["api"] == "chat":
            assert min(counted) >= INPUT
        else:
            assert counted == {INPUT if subject.job == "generate" else INPUT * BATCH}, folder.name


def test_the_engines_metrics_are_sampled(subject, runs):
    if subject.engine == "trtllm":
        pytest.skip("its Prometheus page is off by default")
    samples = [sample for folder in runs for sample in lines(folder / "samples.jsonl")]
    readings = [sample.get("engine") or {} for sample in samples]
    assert any(reading.get(name) is not None for reading in readings for name in ("queue_size", "kv_cache_use"))


def test_no_file_holds_the_key(runs):
    for folder in runs:
        assert (folder / "server.log").read_text()
        assert [path.name for path in folder.iterdir() if KEY.encode() in path.read_bytes()] == []


def test_nothing_is_left_running(subject, runs):
    assert subject.stand.servers() == []


def test_a_json_schema_needs_no_other_flag(subject, tmp_path):
    if subject.job != "generate" or subject.engine in ("builtin", "trtllm"):
        pytest.skip("it follows no schema, or only with a back end that is off by default")
    schema = {"type": "object", "properties": {"a": {"enum": ["x"]}}, "required": ["a"], "additionalProperties": False}
    body = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
    load = ("--concurrency", "1", "--requests", "2", "--warmup", "0", "--input-tokens", "8", "--output-tokens", "32")
    done = subject.run("bench", *load, "--extra-body", json.dumps(body), "--save-outputs", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert [json.loads(line["output"]) for line in lines(tmp_path / "out" / "outputs.jsonl")] == [{"a": "x"}] * 2


def test_speculation_reports_how_many_tokens_it_gained(subject, tmp_path):
    if subject.job != "generate" or subject.engine in ("builtin", "trtllm"):
        pytest.skip("it does not speculate")
    (tmp_path / "prompts.txt").write_text("The ferry leaves at nine and returns before the evening meal. " * 4 + "The")
    load = "--dataset", tmp_path / "prompts.txt", "--api", "completions", "--output-tokens", 16
    load += "--requests", 1, "--concurrency", 1
    done = subject.run("bench", *load, "--out", tmp_path / "out", "--json", speculation="ngram", speculate=4)
    assert done.returncode == 0, done.stderr
    (stage,) = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    assert 1.5 < stage["speculation"]["accepted_length"] <= 5
