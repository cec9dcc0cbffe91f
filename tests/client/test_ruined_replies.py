"""Verdicts on made-up recordings: ruined replies decide, and replies that only part at a near tie do not."""

import random

import pytest

from txi_backend.answers.answer import Answer, generated
from txi_backend.answers.probes import Probe
from txi_backend.answers.recording import Recording
from txi_backend.answers.verdict import judge
from txi_backend.protocols.logprobs import Position
from txi_backend.protocols.replies import Reply

WORDS = [f" {a}{b}" for a in ("ka", "mo", "ti", "ru", "se", "lu") for b in ("n", "la", "pi", "do", "m.")]
PROBES = [Probe((f"prompt {n}",), output_tokens=120 if n % 4 == 3 else None) for n in range(64)]


def tokens_of(probe, ties=0.0, flips=False, seed=0):
    """A greedy model. At a near tie, `flips` takes the other token, and all that follows is then another text."""
    rng, rows = random.Random(f"{seed} {probe.texts}"), []
    for _ in range(probe.output_tokens or 16):
        first, second, third = rng.sample(WORDS, 3)
        tied = rng.random() < ties
        if tied and flips:
            first, second, rng = second, first, random.Random(rng.random())
        rows.append(Position(first, {first: -0.8, second: -0.82 if tied else -2.0, third: -4.0}))
    return rows


def answer_of(rows, logprobs=False, **fields):
    text = "".join(row.token for row in rows)
    return Answer(text, rows if logprobs else [], output_tokens=len(rows), **fields)


def verdict(reference, candidate, probes=PROBES, job="generate"):
    answers = [reference(probe) for probe in probes]
    recording = Recording(job, probes=probes, answers=answers, repeats=list(answers))
    return judge(recording, [candidate(probe) for probe in probes], 0.05)


def sound(probe):
    return answer_of(tokens_of(probe))


def number(probe):
    return int(probe.texts[0].split()[1])


def words(probe, change):
    changed = change([row.token for row in tokens_of(probe)], random.Random(number(probe)))
    return Answer("".join(changed), ended=len(changed) < (probe.output_tokens or 16), output_tokens=len(changed))


def junk(count, rng):
    return [f" x{rng.randrange(10**6):x}" for _ in range(count)]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda t, rng: [], "are empty"),
        (lambda t, rng: junk(len(t), rng), "junk"),
        (lambda t, rng: ["!"] * len(t) * 4, "repeat the same"),
        (lambda t, rng: [" Error: the model is not loaded"], "error message"),
        (lambda t, rng: rng.choices(WORDS, k=len(t)), "first token"),
        (lambda t, rng: [*t[:5], "\ufffd\ufffd", *t[6:]], "junk"),
    ],
)
def test_a_small_share_of_ruined_replies_decides(change, phrase):
    result = verdict(sound, lambda probe: words(probe, change) if number(probe) % 7 == 0 else sound(probe))
    assert result.verdict == "different" and phrase in result.reason


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda t, rng: [*t[:24], " The end."], "less than half"),
        (lambda t, rng: t[:100], "middle of a sentence"),
        (lambda t, rng: t[:90] + junk(len(t) - 90, rng), "junk"),
        (lambda t, rng: t[:90] + [" wait"] * (len(t) - 90), "repeat the same"),
        (lambda t, rng: t[:40] + t[40:48] * 10, "loop"),
        (lambda t, rng: t[:90] + rng.choices(WORDS, k=len(t) - 90), "on, agreement in whole replies"),
        (lambda t, rng: [*t[:50], " Error: CUDA out of memory"], "error message"),
    ],
)
def test_damage_late_in_whole_replies_decides(change, phrase):
    def late(probe):
        return words(probe, change) if probe.output_tokens else sound(probe)

    result = verdict(sound, late)
    assert (result.verdict, result.agreement) == ("different", 1)
    assert phrase in result.reason


def test_a_stream_that_now_and_then_loses_a_piece_differs():
    def lossy(probe):
        rng, rows = random.Random(number(probe)), tokens_of(probe)
        kept = [row.token for row in rows if not probe.output_tokens or rng.random() > 0.025]
        return Answer("".join(kept), output_tokens=len(rows))

    assert "lost or doubled" in verdict(sound, lossy).reason


def test_late_junk_decides_among_replies_that_part_at_ties():
    def candidate(probe):
        tokens = [row.token for row in tokens_of(probe, 0.02, flips=True)]
        return Answer("".join(tokens[:80] + junk(len(tokens) - 80, random.Random(number(probe)))))

    result = verdict(lambda probe: answer_of(tokens_of(probe, 0.02)), candidate)
    assert result.verdict == "different" and result.ruined >= 12 and " x" in result.worst[0].candidate


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("logprobs", "ties"), [(False, 0.005), (True, 0.04)])
def test_healthy_servers_that_part_at_near_ties_are_the_same(logprobs, ties, seed):
    result = verdict(
        lambda probe: answer_of(tokens_of(probe, ties, seed=seed), logprobs),
        lambda probe: answer_of(tokens_of(probe, ties, flips=True, seed=seed)),
    )
    assert (result.verdict, result.ruined) == ("same", 0)


@pytest.mark.parametrize("placeholder", [lambda t: {t: 0.0}, lambda t: {t: 0.0, " a": 0.0}, lambda t: {}])
def test_placeholder_logprobs_are_not_trusted(placeholder):
    def drafted(probe):
        rows = tokens_of(probe, 0.04, flips=True)
        return answer_of([Position(row.token, placeholder(row.token)) for row in rows], logprobs=True)

    result = verdict(lambda probe: answer_of(tokens_of(probe, 0.04), logprobs=True), drafted)
    assert (result.verdict, result.agreement) == ("same", 1) and "kl_divergence" not in result.figures


def test_a_model_that_loops_by_itself_is_not_blamed_for_it():
    def looper(seed):
        def model(probe):
            rng, tokens = random.Random(f"{seed} {probe.texts}"), [row.token for row in tokens_of(probe)]
            if probe.output_tokens:
                start = rng.randrange(5, 60)
                tokens[start:] = rng.choices(WORDS, k=6) * 10 if rng.random() < 0.5 else rng.choices(WORDS, k=60)
            return Answer("".join(tokens))

        return model

    assert all(verdict(looper("a"), looper(seed)).passed for seed in "bcd")


@pytest.mark.parametrize("past_the_end", ["<|im_end|>\n<|im_start|>user\nkan mola", " kan mola tipi", None])
def test_engines_may_each_go_past_the_end_in_their_own_way(past_the_end):
    def engine(past):
        def model(probe):
            text = "".join(row.token for row in tokens_of(probe)[:40])
            if not probe.output_tokens:
                return Answer(text)
            reply = Reply(text + (past or ""), finish_reason="length" if past else "stop")
            return generated(reply, [], forced=bool(past))

        return model

    result = verdict(engine("<|im_end|> rudo sem sem"), engine(past_the_end))
    assert (result.verdict, result.whole_replies.agreement) == ("same", 1)


@pytest.mark.parametrize(
    "form",
    [
        "<think>\n{}\n</think>\n\n{}",
        "{}</think>{}",
        "[THINK]{}[/THINK]{}",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
        "analysis{}assistantfinal{}",
    ],
)
def test_reasoning_is_the_same_whether_or_not_a_server_parses_it(form):
    def halves(probe):
        tokens = [row.token for row in tokens_of(probe)]
        return "So" + "".join(tokens[:8]), "".join(tokens[8:]).strip()

    def parsed(probe):
        thought, said = halves(probe)
        return generated(Reply(said, answer=said, reasoning=thought), [])

    result = verdict(parsed, lambda probe: generated(Reply(form.format(*halves(probe))), []))
    assert (result.verdict, result.agreement, result.whole_replies.agreement) == ("same", 1, 1)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (lambda probe: f"Error: request {number(probe)} failed", "error message"),
        (lambda probe: "" if probe.output_tokens else sound(probe).text, "whole replies are empty"),
        (lambda probe: ("Please log in", "Your plan has run out")[number(probe) % 2], "one of 2 answers"),
        (lambda probe: f"<think>{sound(probe).text}", "no answer was seen"),
    ],
)
def test_there_is_no_verdict_without_answers(text, phrase):
    result = verdict(lambda probe: Answer(text(probe)), lambda probe: Answer(text(probe)))
    assert result.verdict is None and phrase in result.reason


def result_of(job, probe):
    rng = random.Random(number(probe))
    if job == "classify":
        return [[{"label": "yes", "score": (score := 0.9 + rng.random() / 10)}, {"label": "no", "score": 1 - score}]]
    return [[rng.gauss(0, 1) for _ in range(16)]] if job == "embed" else [rng.random() for _ in range(4)]


@pytest.mark.parametrize(
    ("job", "ruined"),
    [
        ("embed", Answer(results=[[0.0] * 16])),
        ("embed", Answer(results=[[1.0, -1.0] * 8])),
        ("embed", Answer(error="an embedding holds NaN", broken=True)),
        ("rerank", Answer(results=[0.5] * 4)),
        ("classify", Answer(results=[[{"label": "no", "score": 1.0}, {"label": "yes", "score": 0.0}]])),
    ],
)
def test_one_ruined_result_of_an_encoder_decides(job, ruined):
    def model(probe):
        return Answer(results=result_of(job, probe))

    probes = [Probe((f"text {n}", *"abcd")) for n in range(128)]
    result = verdict(model, lambda probe: model(probe) if number(probe) else ruined, probes, job)
    assert (result.verdict, result.ruined) == ("different", 1)


def test_two_sides_of_zero_vectors_get_no_verdict():
    def zeros(probe):
        return Answer(results=[[0.0] * 8])

    assert verdict(zeros, zeros, [Probe((f"text {n}",)) for n in range(32)], "embed").verdict is None
