"""Smoke tests of what a server really does, and their results as JUnit XML."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from txi_backend.client.calls import Client
from txi_backend.core.secrets import mask
from txi_backend.core.types import TaskKind
from txi_backend.errors import InputError, RequestError
from txi_backend.protocols.replies import Reply

_STORY = "Once upon a time, in a small village by the sea, there lived"
_TOKENS = 16
_PARAPHRASES = [
    ("A man is playing the guitar on a stage.", "On a stage, a man is playing his guitar."),
    ("Interest rates rose sharply last year.", "Last year interest rates went up sharply."),
]
_QUERY = "What is the capital of France?"
_ANSWER = "Paris is the capital of France."
_CANDIDATES = ["Bananas ripen faster in paper bags.", _ANSWER, "Most spiders have eight legs."]
_OPINIONS = ["I loved every minute of this wonderful film.", "This awful product broke on the first day."]


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool | None
    """None for a scenario of a stress test that was skipped."""
    detail: str
    """What the check saw, in words."""
    seconds: float


Verdict = tuple[bool, str]
Check = Callable[[Client], Verdict]


def run_checks(client: Client, semantic: bool = True) -> list[CheckResult]:
    """Every check of the server's task. `semantic=False` leaves out those that random weights cannot pass."""
    results = []
    for name, check, needs_training in _CHECKS[client.target.job]:
        if semantic or not needs_training:
            start = time.monotonic()
            try:
                passed, detail = check(client)
            except RequestError as error:
                passed, detail = False, str(error)
            results.append(CheckResult(name, passed, mask(detail), time.monotonic() - start))
    return results


def empty_junit(path: Path) -> None:
    """Do this before a launch, so that a bad path fails at once, and an old pass cannot outlive a crash."""
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(1024)).strip() and b"<testsuite" not in start:
                raise InputError(f"{path} is not a JUnit file, and would be lost; give --junit another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"")


def junit_xml(model: str, results: Sequence[CheckResult], command: str = "check") -> str:
    totals = {
        "tests": str(len(results)),
        "failures": str(sum(result.passed is False for result in results)),
        "skipped": str(sum(result.passed is None for result in results)),
        "errors": "0",
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=_xml_text(f"txi {command} {model}"))
    for result in results:
        names = {"classname": _xml_text(model), "name": _xml_text(result.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        detail = _xml_text(result.detail)
        tag = {True: "system-out", False: "failure", None: "skipped"}[result.passed]
        ElementTree.SubElement(case, tag, {} if result.passed else {"message": detail}).text = detail
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _xml_text(text: str) -> str:
    """The text without secrets or control characters, which XML 1.0 cannot hold even when escaped."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", mask(text))


def _generated(reply: Reply) -> int:
    """How many tokens the reply has at least. Each word is one or more, even if the server counts fewer."""
    return max(reply.output_tokens or 0, len(reply.text.split()))


def _ends_within_limit(client: Client) -> Verdict:
    reply = client.send(client.generation(_STORY, {"max_new_tokens": 4}))
    count = _generated(reply)
    return 1 <= count <= 4 and bool(reply.finish_reason), f"{count} of at most 4 tokens; ended by {reply.finish_reason}"


def _streams(client: Client) -> Verdict:
    stream, pieces = client.pieces(client.generation(_STORY, {"max_new_tokens": _TOKENS}, stream=True)), 0
    try:
        while pieces <= 4 * _TOKENS:
            next(stream)
            pieces += 1
    except StopIteration as end:
        reply: Reply = end.value
    else:
        stream.close()
        return False, f"still going after {pieces} pieces, with a limit of {_TOKENS} tokens"
    count = max(_generated(reply), pieces)
    # A reply of a few tokens may rightly come in one piece, and special tokens have no text.
    in_pieces = pieces > 1 or len(reply.text.split()) < 4
    return 1 <= count <= _TOKENS and in_pieces, f"{count} of at most {_TOKENS} tokens, in {pieces} pieces"


def _writes_words(client: Client) -> Verdict:
    """Catches overflowing logits, which give one token over and over, most often "!"."""
    text = client.generate(_STORY, max_new_tokens=_TOKENS)
    stuck = re.fullmatch(r"(.+?)\1{7,}", "".join(text.split())[:1000])
    return any(map(str.isalpha, text)) and not stuck, f"{_STORY!r} went on with {text[:200]!r}"


def _cosine(a: list[float], b: list[float]) -> float:
    if len(a) != len(b) or not (any(a) and any(b)):
        return math.nan
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def _vectors(client: Client) -> list[list[float]]:
    return client.encode([text for pair in _PARAPHRASES for text in pair])


def _vectors_are_sound(client: Client) -> Verdict:
    """The client itself refuses vectors that are not finite, or not of one size."""
    vectors = _vectors(client)
    if not all(map(any, vectors)):
        return False, "a vector is all zeros"
    return True, f"{len(vectors)} vectors of {len(vectors[0])} finite numbers"


def _batch_matches_single(client: Client) -> Verdict:
    """Catches a batch that comes back in another order, or whose padding leaks into the vectors."""
    alike = _cosine(_vectors(client)[2], client.encode(_PARAPHRASES[1][0]))
    return alike > 0.99, f"the cosine of a text's vector alone and in a batch is {alike:.4f}"


def _paraphrases_are_closer(client: Client) -> Verdict:
    a, a2, b, b2 = _vectors(client)
    near, far = [_cosine(a, a2), _cosine(b, b2)], [_cosine(x, y) for x in (a, a2) for y in (b, b2)]
    detail = f"cosine {min(near):.3f} or more for paraphrases, {max(far):.3f} or less for unrelated texts"
    return all(n > f + 1e-6 for n in near for f in far), detail


def _scores_are_finite(client: Client) -> Verdict:
    scores = client.rerank(_QUERY, _CANDIDATES)
    return all(map(math.isfinite, scores)), f"scores {_rounded(scores)}"


def _answer_comes_first(client: Client) -> Verdict:
    scores = client.rerank(_QUERY, _CANDIDATES)
    answer = scores.pop(_CANDIDATES.index(_ANSWER))
    return all(answer > score for score in scores), f"the answer scores {answer:.4g}, the others {_rounded(scores)}"


def _labels_are_sound(client: Client) -> Verdict:
    first, second = client.classify(_OPINIONS)
    sound = len(first) == len(second) and all(0 <= label["score"] <= 1 for label in first + second)
    return sound, f"{len(first)} and {len(second)} labels, with scores {_rounded([x['score'] for x in first + second])}"


def _labels_follow_the_text(client: Client) -> Verdict:
    """What the labels mean is unknown, but opposite texts should not score exactly alike."""
    first, second = client.classify(_OPINIONS)
    best = [f"{labels[0]['label']} {labels[0]['score']:.4f}" for labels in (first, second)]
    return first != second, f"praise is {best[0]}, a complaint {best[1]}"


def _rounded(scores: list[float]) -> str:
    return ", ".join(f"{score:.4g}" for score in scores[:8])


_CHECKS: dict[TaskKind, list[tuple[str, Check, bool]]] = {
    "generate": [
        ("generation ends within its limit", _ends_within_limit, False),
        ("generation streams", _streams, False),
        ("the reply is words", _writes_words, True),
    ],
    "embed": [
        ("vectors are finite and of one size", _vectors_are_sound, False),
        ("a batch gives the same vectors", _batch_matches_single, False),
        ("paraphrases are closer", _paraphrases_are_closer, True),
    ],
    "rerank": [
        ("every text gets a finite score", _scores_are_finite, False),
        ("the obvious answer comes first", _answer_comes_first, True),
    ],
    "classify": [
        ("every text gets labels with scores", _labels_are_sound, False),
        ("the scores depend on the text", _labels_follow_the_text, True),
    ],
}
