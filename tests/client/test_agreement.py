"""How two generated replies are aligned, where engines spell the same tokens differently."""

import pytest

from txi_backend.answers.agreement import compare
from txi_backend.answers.answer import generated
from txi_backend.answers.probes import Probe
from txi_backend.protocols.logprobs import Position, read_logprobs
from txi_backend.protocols.replies import Reply


def answer(tokens, text=None):
    positions = [Position(token, {token: -0.1}) for token in tokens]
    return generated(Reply("".join(tokens) if text is None else text, finish_reason="length"), positions)


@pytest.mark.parametrize(
    ("reference", "candidate", "positions", "misses"),
    [
        (answer([" a", " the", " b"]), answer([" a", " there", " b"]), 2, 1),
        (answer([" a", " b", " c"]), answer([], "a b c"), 3, 0),
        (answer([], " a b c"), answer([" a", " x", " c"]), 2, 1),
        (answer([" a", "<|im_end|>"], " a"), answer([" a", " b"]), 2, 1),
        (answer([" a", ""], " a"), answer([" a", "<|im_end|>", "\n", "user"], " a\nuser"), 2, 0),
        (answer(["长", "\ufffd", "城"], "长城"), answer(["长", "", "城", "\ufffd"], "长城\ufffd"), 3, 0),
        (answer([" a", " b"]), answer([], ""), 1, 1),
    ],
)
def test_tokens_count_up_to_the_first_that_differs(reference, candidate, positions, misses):
    [result] = compare("generate", [Probe(("p",))], [reference], [candidate])
    assert (result.positions, result.misses) == (positions, misses)


@pytest.mark.parametrize(
    "logprobs",
    [
        "null",
        "[]",
        '{"tokens": ["a"]}',
        '{"content": [{"token": 1, "logprob": 0}]}',
        '{"content": [{"token": "a", "logprob": "x"}]}',
    ],
)
def test_logprobs_in_an_unknown_form_are_left_out(logprobs):
    assert read_logprobs("completions", b'{"choices": [{"logprobs": %b}]}' % logprobs.encode()) == []
