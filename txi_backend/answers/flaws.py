"""The signs that a reply is ruined, and how often a healthy server shows each by chance.

Two healthy servers part at a near tie, and then write different texts. So a sign looks at the kind of text, and is
weighed against how often the reference's own replies show it.
"""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from txi_backend.answers.answer import Answer, thought_and_answer
from txi_backend.answers.probes import Probe


class Flaw(NamedTuple):
    phrase: str
    """Completes "N of the candidate's replies ..."."""
    chance: float
    """At most this share of a healthy server's replies show it, among those that part from the reference's."""


FLAWS = {
    "broken": Flaw("cannot be read", 0),
    "not_streamed": Flaw("came in one piece, where a stream was asked for", 0),
    "cut": Flaw("have fewer tokens than were asked for", 0),
    "error_text": Flaw("hold an error message", 0.005),
    "empty": Flaw("are empty", 0.02),
    "stuck": Flaw("repeat the same few characters", 0.02),
    "junk": Flaw("hold junk", 0.01),
    "pieces": Flaw("have lost or doubled pieces of text", 0.02),
    "stops": Flaw("stop in the middle of a sentence", 0.02),
    "invalid": Flaw("break the request's schema or tools", 0.05),
    "looping": Flaw("end in a loop", 0.1),
    "unanswered": Flaw("never get from reasoning to an answer", 0.08),
    "short": Flaw("are less than half as long as the reference's", 0.08),
    "runs_on": Flaw("run on where the reference's end", 0.08),
    "unlikely": Flaw("take a token that the reference all but rules out", 0.05),
    "zero": Flaw("are vectors of zeros", 0),
    "unrelated": Flaw("are unrelated to the reference's", 0),
    "flat": Flaw("give every document the same score", 0),
    "upended": Flaw("put first a document that the reference ranks far down", 0.02),
}
"""By name, the plainest first: a reply that shows several is counted for the first."""

_ERROR = re.compile(
    r"\W*(\w*(error|exception)\b(?! [a-z])|traceback \(|(an? )?(\w+ ){0,2}error (has )?occurred"
    r"|internal (server )?error|service unavailable|bad gateway|gateway time-?out|upstream \w+ error"
    r"|rate limit exceeded|cuda (error|out of))",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[^\w\s,]\s*$")
_TAIL_WORDS = 32
_STUCK = 12, 48, 6
_LOOPING = 400, 120, 4
"""The longest period in characters, and the fewest characters and rounds that show it."""


def _words(text: str) -> list[str]:
    return [word.strip(string.punctuation).lower() or word for word in text.split()]


def vocabulary(probes: Sequence[Probe], answers: Sequence[Answer]) -> Counter[str]:
    """For each word, how many of the prompts and of the reference's replies hold it."""
    prompts = [" ".join([*probe.texts, *(str(m.get("content")) for m in probe.messages or ())]) for probe in probes]
    return Counter(word for text in (*prompts, *(answer.content for answer in answers)) for word in set(_words(text)))


def is_no_answer(answer: Answer) -> bool:
    """Whether an answer shows nothing of a model at work, whatever the other side gave."""
    if answer.results:
        return isinstance(vector := answer.results[0], list) and not any(vector)
    text = answer.content
    return not text or bool(_ERROR.match(text)) or _repeats(text[: _STUCK[1]], *_STUCK)


def signs(answer: Answer, other: Answer, at: int, whole: bool) -> Iterator[str]:
    """The flaws that a reply shows beside the other side's. Their contents are equal up to `at`."""
    text, others = answer.content, other.content
    natural, others_natural = text[: answer.end], others[: other.end]
    if other.streamed and not answer.streamed:
        yield "not_streamed"
    if answer.cut:
        yield "cut"
    if _ERROR.match(text) or _ERROR.match(text[at:]):
        yield "error_text"
    if not natural:
        yield "empty"
    if _repeats(text, *_STUCK):
        yield "stuck"
    stopped = answer.ended or answer.end is not None
    early = others_natural.startswith(natural) and len(others_natural[len(natural) :].split()) > 2
    if early and stopped and not _SENTENCE_END.search(natural):
        yield "stops"
    if answer.valid is False:
        yield "invalid"
    if not whole:
        return
    if _repeats(text, *_LOOPING):
        yield "looping"
    if all(thought_and_answer(other.text)) and not thought_and_answer(answer.text)[1]:
        yield "unanswered"
    # A reply that was forced on may not show where it would have ended.
    if 2 * len(natural) + 20 < len(others_natural) and (stopped or not answer.forced):
        yield "short"
    if 2 * len(others_natural) + 20 < len(natural) and not (answer.forced or answer.ended):
        yield "runs_on"


def is_junk(candidate: str, reference: str, at: int, known: Counter[str]) -> bool:
    """Whether the candidate goes on in characters or words that nothing else holds, and the reference does not."""
    if _garbled(candidate[at:]) > 1 and not _garbled(reference):
        return True
    own = set(_words(reference))
    theirs, ours = (_words(text[at:])[-_TAIL_WORDS:] for text in (candidate, reference))
    if not ours or (len(theirs) < 5 and max(map(len, theirs), default=0) < 32):
        return False
    new = [sum(known[word] <= (word in own) for word in words) / len(words) for words in (theirs, ours)]
    return new[0] >= 0.8 and new[1] <= 0.5


def has_other_pieces(candidate: Answer, reference: Answer, at: int) -> bool:
    """Whether replies of as many tokens differ only by text that one of them lacks, as when a stream loses events."""
    as_many = candidate.output_tokens == reference.output_tokens is not None
    if not as_many and (candidate.ended or reference.ended):
        return False
    shorter, longer = sorted((candidate.content[at:], reference.content[at:]), key=len)
    remaining = iter(longer)
    return len(longer) - len(shorter) >= 8 and len(longer) >= 24 and all(each in remaining for each in shorter)


def _garbled(text: str) -> int:
    return sum(each == "\ufffd" or (each < " " and not each.isspace()) for each in text)


def _repeats(text: str, longest_period: int, least: int, rounds: int) -> bool:
    """Whether the text ends in something that repeats."""
    for period in range(1, min(longest_period, len(text) // rounds) + 1):
        tail = text[-max(least, rounds * period) :]
        if len(tail) >= least and tail[period:] == tail[:-period]:
            return True
    return False
