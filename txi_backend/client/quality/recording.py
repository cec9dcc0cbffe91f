"""Chooses the probes and records the reference's answers, so that a candidate can be judged when it is gone."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from txi_backend.client.quality.probes import TASK_TOKENS, Answer, Probe, Prober
from txi_backend.client.quality.texts import NEEDLES, OPENINGS, TASKS, Task, document
from txi_backend.core.types import TaskKind

LONG_TOKENS = 256
"""Inputs from this length on count as long, and are judged apart from the short ones as well."""
_UNSTATED_TOKENS = (512, 4096)
"""The length of long probes when no workload states one: on a slow server, and on a fast one."""
_FAST_S = 1.0
"""A fast server answers a probe of the shorter length within this time."""
_TAIL_TOKENS = 64
"""Room for what follows a long probe's document."""
_DOCUMENTS_PER_QUERY = 6


class Recording(Struct):
    """The probes that the reference answered. Any first few of them are a fair sample of all."""

    job: TaskKind
    chat: bool = False
    concurrency: int = 1
    batch_size: int = 1
    probes: list[Probe] = []
    answers: list[Answer] = []
    repeats: list[Answer | None] = []
    """Its second answers to the first probes, which give the noise floor."""
    long_tokens: int | None = None
    """The length of the long probes that txi wrote."""
    notes: list[str] = []
    problem: str | None = None
    """Why no candidate can pass against this recording."""
    dataset: str | None = None
    """The file that some of the probes came from. Their text, and the answers to them, are the user's."""


def record(prober: Prober, count: int, context_tokens: int | None, own: Sequence[Probe] = ()) -> Recording:
    """Ask about `count` probes, and half of them twice. The user's `own` probes go before those that txi writes.

    `context_tokens` is the length of the long probes to write: 0 for none, and None to let txi choose.
    """
    now, job = time.monotonic(), prober.target.job
    first = replace(prober, deadline=now + (prober.deadline - now) * 0.7)
    recording = Recording(job, prober.chat, prober.concurrency, prober.batch_size)
    words = _document_words(first, context_tokens, recording)
    waiting = _mixed(_first_probes(prober, count, words, own))
    wants_long = any(probe.long for probe in waiting)
    answered: list[tuple[Probe, Answer]] = []
    errors: list[str] = []
    while waiting:
        label = "Continuing the reference's replies" if answered else "Asking the reference"
        pairs = [pair for pair in zip(waiting, first.ask_all(waiting, label), strict=True) if pair[1]]
        errors += [answer.error for _, answer in pairs if answer and answer.error]
        good = [(probe, answer) for probe, answer in pairs if answer and not answer.error]
        answered += good
        open_ended = [pair for pair in good if pair[1].text.strip() and not (pair[0].long or pair[0].task)]
        continued = [_continued(*pair, prober.chat) for pair in open_ended if prober.chat or not pair[1].ended]
        waiting = continued[: max(0, count - len(answered))]

    order = _fair_order([probe for probe, _ in answered])
    recording.probes, recording.answers = [answered[i][0] for i in order], [answered[i][1] for i in order]
    again = recording.probes[: max(len(order) // 2, 16)]
    # In reverse, so that each probe shares its batch with others than before.
    recording.repeats = prober.ask_all(again[::-1], "Asking the reference again")[::-1]
    if errors:
        failure = f"The reference failed {len(errors)} of {len(errors) + len(answered)} probes ({errors[0]})."
        if len(errors) > (len(errors) + len(answered)) / 10:
            recording.problem = failure
        else:
            recording.notes.append(f"{failure} They are left out.")
    if wants_long and not any(probe.long for probe in recording.probes):
        recording.problem = recording.problem or "The reference answered no long probe in time."
    return recording


def _document_words(prober: Prober, context_tokens: int | None, recording: Recording) -> int:
    """How many words give long probes the workload's length, as this server counts. 0 if it needs none."""
    target = prober.target
    reply = TASK_TOKENS if target.job == "generate" else 0
    limit = min(target.max_input_tokens or math.inf, (target.max_total_tokens or math.inf) - reply) * 0.98
    if context_tokens is None and target.job == "generate":
        began = time.monotonic()
        prober.ask([_written(prober, 0, _UNSTATED_TOKENS[0] * 3 // 4)])
        context_tokens = _UNSTATED_TOKENS[time.monotonic() - began < _FAST_S]
        recording.notes.append("No workload gave a length. To probe at your own, give --input-tokens or --dataset.")
    elif context_tokens and context_tokens > limit / 0.9 + reply:
        recording.notes.append(
            f"The reference takes about {limit:,.0f} tokens, and the workload has {context_tokens:,}."
        )
    goal = min(context_tokens or 0, limit - _TAIL_TOKENS / 2)
    if (context_tokens or 0) < LONG_TOKENS or goal < 2 * _TAIL_TOKENS:
        return 0
    words, fitting, counted = int(goal / 1.4), 0, 0
    for _ in range(6):
        answer = next(iter(prober.ask([_written(prober, 0, words)])), None)
        if not answer or answer.timed_out or (answer.error and fitting):
            break
        if answer.error:
            words = words * 2 // 3
            continue
        fitting, recording.long_tokens = words, answer.input_tokens
        # A count that does not grow shows that the server cuts its inputs short.
        if (
            not answer.input_tokens
            or answer.input_tokens == counted
            or abs(answer.input_tokens - goal) < 12 + goal / 100
        ):
            break
        counted = answer.input_tokens
        words = int(words * min(goal / counted, 2))
    if fitting and (recording.long_tokens or goal) < 0.9 * goal:
        recording.notes.append(f"The reference took only {recording.long_tokens:,} of the {goal:,.0f} tokens wanted.")
    return fitting or words


def _first_probes(prober: Prober, count: int, words: int, own: Sequence[Probe]) -> list[Probe]:
    """The probes that need no answer of the reference. For generation, they leave room for those that do."""
    tasks = []
    if prober.target.job == "generate":
        tasks = [*(_task(prober, task, 0) for task in TASKS), *(_task(prober, task, words) for task in NEEDLES)]
    long = min(count // 3 - len(NEEDLES) * bool(tasks), len(OPENINGS)) if words else 0
    probes = [*own[: count - len(tasks) - long], *tasks]
    probes += [_written(prober, index, words) for index in range(long)]
    left = count - len(probes)
    if prober.target.job == "generate":
        left = min(math.ceil(left * 0.6), len(OPENINGS))
    return probes + [_written(prober, index, 0) for index in range(left)]


def _written(prober: Prober, index: int, words: int) -> Probe:
    """The probe with this number. With `words`, it holds a document of that length."""
    lap, place = divmod(index, len(OPENINGS))
    request, opening = OPENINGS[place]
    if prober.target.job == "generate":
        return _generation(prober, request, opening, words)

    def text(start: str, seed: int) -> str:
        """Past the written texts, a part of a document makes each one new."""
        return f"{start} {document(words or 40, seed)}" if words or lap > 1 else start

    if prober.target.job != "rerank":
        return Probe((text(request if lap % 2 else opening, index),), long=bool(words))
    others = [(place + step * (lap * 2 + 1)) % len(OPENINGS) for step in range(_DOCUMENTS_PER_QUERY)]
    return Probe((request, *(text(OPENINGS[other][1], index + other) for other in others)), long=bool(words))


def _generation(prober: Prober, request: str, opening: str, words: int) -> Probe:
    """All long probes begin with the same document, so that a prefix cache makes them cheap."""
    text = f"{document(words)}\n\n{request}" if words else request
    return Probe((text if prober.chat else f"{text}\n\n{opening}",), long=bool(words))


def _task(prober: Prober, task: Task, words: int) -> Probe:
    probe = _generation(prober, task.request, task.opening, words or (60 if task in NEEDLES else 0))
    return Probe(probe.texts, long=bool(words), task=task.kind, expected=task.answer)


def _continued(probe: Probe, answer: Answer, chat: bool) -> Probe:
    """A probe that forces the reference's answer on both sides as a prefix, and so reaches the tokens after it."""
    if not (chat or probe.messages):
        return Probe((probe.texts[0] + answer.text,))
    earlier = probe.messages or [{"role": "user", "content": probe.texts[0]}]
    turns = [{"role": "assistant", "content": answer.text}, {"role": "user", "content": "Please go on."}]
    return Probe(messages=[*earlier, *turns])


def _mixed(probes: list[Probe]) -> list[Probe]:
    return [probes[index] for index in _fair_order(probes)]


def _fair_order(probes: list[Probe]) -> list[int]:
    """The probes' indices, with each kind spread evenly from the first to the last."""
    kinds: dict[tuple[bool, str | None], list[int]] = {}
    for index, probe in enumerate(probes):
        kinds.setdefault((probe.long, probe.task), []).append(index)
    places = {index: (rank + 0.5) / len(kind) for kind in kinds.values() for rank, index in enumerate(kind)}
    return sorted(places, key=places.__getitem__)
