"""`txi verify` and `bench --verify`, on servers whose answers differ by a known amount."""

import json
import threading
import time
from pathlib import Path

import msgspec
import pytest

from tests.support import txi
from tests.support.answering import answering, chance
from tests.support.scripted import Scripted, response
from txi_backend import InputError, benchmark_matrix, serve, verify
from txi_backend.answers.checker import judge_candidate, record_reference
from txi_backend.answers.recording import Recording
from txi_backend.config.run import RunConfig
from txi_backend.core.types import Reporter

SHORT = {"input_tokens": 64, "output_tokens": 4}


def compared(reference, candidate, **settings):
    with reference, candidate:
        return verify(reference.url, candidate.url, **settings)


@pytest.mark.parametrize(
    ("reference", "candidate", "api"),
    [("vllm", "tgi", None), ("tgi", "llamacpp", None), ("llamacpp", "vllm", "chat"), ("none", "tgi", None)],
)
def test_one_model_is_the_same_in_every_engines_form(reference, candidate, api):
    result = compared(answering(reference), answering(candidate), api=api, **SHORT)
    assert (result.verdict, result.agreement, result.noise_floor, result.probes) == ("same", 1, 1, 96)
    assert ("kl_divergence" in result.figures) == (reference != "none")
    assert 0.99 < result.low < 1 and result.worst == []


@pytest.mark.parametrize("form", ["vllm", "none"])
@pytest.mark.parametrize(
    ("damage", "verdict"), [(0.005, "same"), (0.03, "close"), (0.09, "different"), (0.5, "different")]
)
def test_the_verdict_follows_the_share_of_changed_tokens(form, damage, verdict):
    result = compared(answering(), answering(form, damage), **SHORT)
    assert result.verdict == verdict and result.agreement == pytest.approx(1 - damage, abs=0.01 + damage / 5)
    worst = result.worst[0]
    assert worst.reference.split()[0] != worst.candidate.split()[0]


@pytest.mark.slow
def test_the_interval_nearly_always_holds_the_true_share():
    results = [compared(answering(), answering(damage=0.03, seed=seed), **SHORT) for seed in range(10)]
    assert sum(result.low <= 0.97 <= result.high for result in results) >= 8
    assert all(result.high - result.low < 0.03 for result in results)


def test_a_tie_is_no_miss_where_logprobs_show_it():
    assert compared(answering(gap=0.05), answering("tgi", 0.2, gap=0.05), **SHORT).agreement == 1
    assert compared(answering(gap=0.05), answering("none", 0.2, gap=0.05), **SHORT).agreement == 1
    assert compared(answering("none"), answering("none", 0.2, gap=0.05), **SHORT).verdict == "different"


def test_the_same_tokens_with_other_probabilities_are_only_close():
    result = compared(answering(), answering(top=-1.5), **SHORT)
    assert (result.verdict, result.agreement) == ("close", 1) and "KL" in result.reason


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        (SHORT, "same"),
        ({"input_tokens": 2048, "output_tokens": 4}, "different"),
        ({"input_tokens": 1950, "output_tokens": 100}, "different"),
    ],
)
@pytest.mark.slow
def test_a_fault_of_long_contexts_shows_at_the_workloads_length(settings, verdict):
    result = compared(answering(), answering(damage=0.15, damaged=lambda _, words: len(words) >= 2000), **settings)
    assert result.verdict == verdict and result.by_length["short"].agreement == 1
    assert ("on long inputs" in result.reason) == (verdict == "different")


@pytest.mark.parametrize(("concurrency", "verdict"), [(2, "same"), (128, "different")])
@pytest.mark.slow
def test_a_fault_under_load_shows_at_the_workloads_concurrency(concurrency, verdict):
    held, crowded = set(), threading.Event()

    def hold(call):
        """Keep a request open for as long as others still arrive. The fault begins when over 100 are open."""
        held.add(call.number)
        if len(held) > 100:
            crowded.set()
        seen = 0
        while concurrency > 100 and seen < (seen := len(held)):
            crowded.wait(2)
        held.remove(call.number)

    candidate = answering(damage=0.3, damaged=lambda call, words: crowded.is_set(), fault=hold)
    assert compared(answering(), candidate, concurrency=concurrency, probes=48, **SHORT).verdict == verdict


@pytest.mark.parametrize(("noise", "verdict"), [(0.03, ("same", "close")), (0.5, (None,))])
@pytest.mark.slow
def test_the_references_own_noise_is_allowed_for_up_to_a_point(noise, verdict):
    def noisy():
        return answering(damage=1, damaged=lambda call, words: chance(call.number, len(words)) < noise)

    result = compared(noisy(), noisy(), concurrency=1, probes=200, **SHORT)
    assert result.verdict in verdict and result.agreement < 0.96 and result.noise_floor < 0.96


def test_failed_probes_never_pass_and_a_refusal_of_logprobs_is_no_failure():
    def fails(call):
        return [response({"error": "boom"}, 500)] if b"lighthouse" in call.body else None

    result = compared(answering(), answering(fault=fails), **SHORT)
    assert (result.verdict, result.passed, result.failed) == (None, False, 3) and "boom" in result.reason

    result = compared(answering(), answering(max_input_tokens=500), input_tokens=1000, output_tokens=4)
    assert (result.verdict, result.failed) == (None, 32 + 24) and "too long" in result.reason

    def refuses(call):
        return [response({"error": "no logprobs"}, 400)] if b"logprobs" in call.body else None

    assert compared(answering(), answering(fault=refuses), **SHORT).verdict == "same"


def test_meaningless_answers_are_not_judged(in_process):
    assert "random weights" in compared(answering(top=-9), answering(top=-9), **SHORT).reason
    constant = compared(Scripted(ttft_ms=0, itl_ms=0), Scripted(ttft_ms=0, itl_ms=0), **SHORT)
    assert constant.verdict is None and "to every probe" in constant.reason
    model, *flags = in_process.args()
    done = txi("verify", model, model, *flags, "--no-weights")
    assert (done.returncode, "cannot judge" in done.stdout, "Starting" in done.stderr) == (1, True, False)


def test_a_candidate_that_loses_the_known_answers_differs():
    def solver(right):
        def script(call):
            if "Give only the number" not in call.json.get("prompt", ""):
                return None
            value = eval(call.json["prompt"].splitlines()[-1].rstrip("="))
            return [response({"choices": [{"text": f" {value + (not right)}", "finish_reason": "stop"}]})]

        return answering(fault=script)

    result = compared(solver(True), solver(False), **SHORT)
    assert (result.verdict, result.tasks["arithmetic"].reference, result.tasks["arithmetic"].candidate) == (
        "different",
        4,
        0,
    )
    assert compared(solver(False), solver(True), **SHORT).passed


def test_a_stored_recording_judges_later_and_too_few_probes_do_not_pass():
    with answering() as reference, serve(reference.url) as server:
        run = RunConfig(server=server._ready.config, workload={"input_tokens": 600, "output_tokens": 4})
        stored = msgspec.json.encode(record_reference(server._ready.subject, run, Reporter()))
    recording = msgspec.json.decode(stored, type=Recording)
    with answering() as candidate, serve(candidate.url) as server:
        whole = judge_candidate(recording, server._ready.subject, run, Reporter())
        short = record_reference(server._ready.subject, run, Reporter(), probes=10)
        few = judge_candidate(short, server._ready.subject, run, Reporter())
    assert whole.verdict == "same" and whole.by_length["long"].probes >= 8 and few.verdict is None


@pytest.mark.parametrize(("rows", "sent"), [(3, 3), (500, 84)])
def test_a_datasets_prompts_are_sent_with_its_longest(tmp_path, rows, sent):
    prompts = [f"own prompt {number}" for number in range(rows - 1)] + ["own long " * 300]
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    candidate = answering()
    result = compared(answering(), candidate, dataset=tmp_path / "p.jsonl", output_tokens=4)
    seen = {call.json.get("prompt") for call in candidate.calls} & set(prompts)
    assert result.verdict == "same" and prompts[-1] in seen and len(seen) >= sent * 0.6
    assert result.by_length["long"].probes >= 12


def encoder(job, change=lambda result, text: result):
    def script(call):
        texts = [text if isinstance(text, str) else text[0] for text in call.json.get("texts") or call.json["inputs"]]
        if job == "embed":
            return [response([change([chance(text, i) - 0.5 for i in range(16)], text) for text in texts])]
        scores = [change(chance(call.json.get("query"), text), text) for text in texts]
        if job == "rerank":
            return [response([{"index": index, "score": score} for index, score in enumerate(scores)])]
        return [response([[{"label": "yes", "score": s}, {"label": "no", "score": 1 - s}] for s in scores])]

    return Scripted(script, api="tei", job=job)


@pytest.mark.parametrize(
    ("job", "change", "verdict"),
    [
        ("embed", lambda vector, _: [round(x, 3) for x in vector], "same"),
        ("embed", lambda vector, _: [1.03 * x for x in vector], "close"),
        ("embed", lambda vector, _: [3 * x for x in vector], "different"),  # They are no longer normalized.
        ("embed", lambda vector, _: vector[::-1], "different"),  # The same neighbours, in another space.
        ("embed", lambda vector, _: vector[:8], "different"),
        ("embed", lambda vector, _: [0.0] * 16, "different"),
        ("embed", lambda vector, text: vector[::-1] if len(text) > 900 else vector, "different"),
        ("rerank", lambda score, _: 20 * score - 10, "same"),
        ("rerank", lambda score, text: score + chance(text) / 2, "different"),
        ("rerank", lambda score, _: 0.5, "different"),
        ("classify", lambda score, _: round(score, 2), "same"),
        ("classify", lambda score, text: 1 - score if chance(text) < 0.2 else score, "different"),
    ],
)
def test_encoders(job, change, verdict):
    result = compared(encoder(job), encoder(job, change), input_tokens=400)
    assert (result.verdict, result.job, result.probes) == (verdict, job, 96)
    assert bool(result.worst) == (verdict == "different" and "times as long" not in result.reason)


def test_the_command_takes_urls_and_configs_and_exits_by_the_tolerance(tmp_path):
    with answering(api_key="key-one-of-two") as reference, answering(damage=0.1) as candidate:
        config = tmp_path / "reference.yaml"
        config.write_text(
            f"server: {{url: '{reference.url}', api_key: key-one-of-two}}\n"
            "workload: {input_tokens: 300, output_tokens: 30}"
        )
        strict = txi("verify", config, candidate.url.removeprefix("http://"))
        lenient = txi("verify", config, candidate.url, "--tolerance", "20%", "--json")
    assert strict.returncode == 1 and "WORST PROBES" in strict.stdout
    assert strict.stdout.splitlines()[-1].startswith("Different: ")
    result = json.loads(lenient.stdout)
    assert (lenient.returncode, result["verdict"], result["noise_floor"], result["probes"]) == (0, "close", 1, 96)
    assert 0.85 < result["agreement"] < 0.95 and result["by_length"]["long"]["input_tokens"] >= 300
    assert not any("authorization" in call.headers for call in candidate.calls)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tolerance": "much"}, "not a share"),
        ({"probes": 3}, "from 24"),
        ({"temperature": 0.7}, "always greedy"),
        ({"dataset": "missing.jsonl"}, "missing.jsonl"),
        ({}, "there to generate and the candidate to embed"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        compared(answering(), encoder("embed"), **settings)


@pytest.mark.slow
def test_a_variant_whose_answers_differ_is_not_ranked_and_a_resume_needs_no_reference(tmp_path):
    def timed(seconds):
        """Slows the load, whose prompts have one line, and not the probes."""
        return lambda call: time.sleep(seconds) if b"logprobs" not in call.body and b"\\n" not in call.body else None

    with answering(fault=timed(0.1)) as first, answering(damage=0.3) as fast, answering(fault=timed(0.05)) as good:
        urls = ",".join(server.url for server in (first, fast, good))
        args = [
            "--vary",
            f"server.url={urls}",
            "--no-stream",
            "--output-tokens",
            4,
            "--requests",
            4,
            "--concurrency",
            2,
            "--verify",
        ]
        done = txi("bench", *args, "--out", tmp_path)
        reports = [json.loads(path.read_text()) for path in sorted(Path(tmp_path).glob("*/report.json"))]
        assert [report["verification"]["verdict"] for report in reports] == ["same", "different", "same"]
        assert done.returncode == 1 and "Its answers differ" in done.stdout
        assert str(fast.port) not in next(line for line in done.stdout.splitlines() if line.startswith("Best"))

        first.close()
        again = txi("bench", *args, "--out", tmp_path, "--resume", "--tolerance", "50%")
        assert again.returncode == 0 and "Its answers differ" not in again.stdout


def test_verify_needs_a_matrix_and_a_tolerance_needs_verify():
    with pytest.raises(InputError, match="add --vary"):
        benchmark_matrix({"server": {"model": "any"}}, verify=True)
    with pytest.raises(InputError, match="without --verify"):
        benchmark_matrix({"server": {"model": "any"}}, tolerance=0.1)
