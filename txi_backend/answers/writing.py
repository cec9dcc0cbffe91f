"""Writes txi's own probes, and finds the size that gives them a wanted length as the server counts it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from txi_backend.answers.answer import Answer, thought_and_answer
from txi_backend.answers.probes import Probe, Prober
from txi_backend.answers.texts import NEEDLES, OPENINGS, PIECE, Task, document
from txi_backend.core.types import TaskKind

_DOCUMENTS_PER_QUERY = 6
_MOST_DOCUMENTS = 64
_NEEDLE_PIECES = 160
"""From this size on, a long probe's document holds every needle."""
_BARE_NEEDLE_PIECES = 64
_ATTEMPTS = 6


@dataclass(frozen=True)
class Writer:
    """A probe's `size` is its length in pieces, or 0 for a bare request. Each `index` gives another probe."""

    job: TaskKind
    chat: bool
    batch_size: int
    seed: int

    @cached_property
    def _openings(self) -> list[tuple[str, str]]:
        return random.Random(self.seed).sample(OPENINGS, len(OPENINGS)) if self.seed else list(OPENINGS)

    def probe(self, index: int, size: int) -> Probe:
        lap, place = divmod(index, len(OPENINGS))
        request, opening = self._openings[place]
        if self.job == "generate":
            return self._generation(request, opening, size)

        def text(start: str, number: int, beside: str = "") -> str:
            """Past the written texts, a part of a document makes each one new."""
            if not size and lap < 2:
                return start
            return f"{start} {_cut(document(size, self.seed + number), (size or 64) - _size(start + beside))}".strip()

        if self.job != "rerank":
            return Probe((text(request if lap % 2 else opening, index),), long=bool(size))
        count = min(max(self.batch_size, 2), _MOST_DOCUMENTS) if size else _DOCUMENTS_PER_QUERY
        others = [self._openings[(place + step * (lap * 2 + 1)) % len(OPENINGS)][1] for step in range(count)]
        return Probe((request, *(text(other, index + n, request) for n, other in enumerate(others))), long=bool(size))

    def task(self, task: Task, size: int) -> Probe:
        long = size >= _NEEDLE_PIECES
        text = self._generation(task.request, task.opening, size if long else 0).texts[0]
        if task in NEEDLES and not long:
            text = f"{document(_BARE_NEEDLE_PIECES, self.seed)}\n\n{text}"
        return Probe((text,), long=long, task=task.kind, expected=task.answer)

    def conversation(self, index: int, size: int, *, system: bool) -> Probe:
        """A conversation's third turn, whose earlier messages hold the document."""
        request = self._openings[index % len(OPENINGS)][0]
        roles = ["system"] * system + ["user", "assistant"] * 2
        words = _cut(document(size, self.seed), max(size - _size(request), 3 * len(roles))).split()
        starts = [len(words) * number // len(roles) for number in range(len(roles) + 1)]
        earlier = [
            {"role": role, "content": " ".join(words[starts[n] : starts[n + 1]])} for n, role in enumerate(roles)
        ]
        return Probe(messages=[*earlier, {"role": "user", "content": request}], long=True)

    def _generation(self, request: str, opening: str, size: int) -> Probe:
        """All probes of a size begin with the same document, so that a prefix cache makes them cheap."""
        tail = request if self.chat else f"{request}\n\n{opening}"
        head = _cut(document(size, self.seed), size - _size(tail) - 1).rstrip(",.")
        return Probe((f"{head}.\n\n{tail}" if head else tail,), long=bool(size))


def _size(text: str) -> int:
    """About how many tokens a short text has. Code and other languages have more of them than they have words."""
    return max(len(PIECE.findall(text)), len(text) // 4) + len(text.encode()) - len(text)


def _cut(text: str, pieces: int) -> str:
    return "".join(piece[0] for piece in islice(PIECE.finditer(text), max(pieces, 0)))


def fitted(prober: Prober, write: Callable[[int], Probe], tokens: int) -> tuple[int, int | None]:
    """The size at which `write` gives a probe of so many tokens, and the server's own count of it."""
    size, counts = tokens, dict[int, int]()
    for _ in range(_ATTEMPTS):
        answer = next(iter(prober.ask([write(size)])), None)
        if not answer or answer.timed_out or answer.broken or (answer.error and counts):
            break
        if answer.error:
            size = size * 3 // 4
            continue
        # A count that does not change shows that the server cuts its inputs short, or does not really count.
        if not (count := answer.input_tokens) or count in counts.values():
            return next((each for each in counts if counts[each] == count), size), count
        before, counted = next(reversed(counts.items()), (size - 1, count - 1))
        counts[size] = count
        if abs(count - tokens) <= 2 + tokens // 200 or size == before:
            break
        tokens_per_piece = max((count - counted) / (size - before), 0.5)
        size = max(round(size + (tokens - count) / tokens_per_piece), size // 4, 1)
    if not counts:
        return size, None
    return min(counts.items(), key=lambda pair: abs(pair[1] - tokens))


def continued(probe: Probe, answer: Answer, chat: bool) -> Probe:
    """A probe that forces the reference's answer on both sides as a prefix, and so reaches the tokens after it."""
    if not (chat or probe.messages):
        return Probe((probe.texts[0] + answer.text,))
    earlier = probe.messages or [{"role": "user", "content": probe.texts[0]}]
    thought, said = thought_and_answer(answer.text)
    turns = [{"role": "assistant", "content": said or thought}, {"role": "user", "content": "Please go on."}]
    return Probe(messages=[*earlier, *turns])
