"""Chooses the probes and records the reference's answers, so that a candidate can be judged when it is gone."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct, structs

from txi_backend.answers.answer import Answer, thought_and_answer
from txi_backend.answers.probes import TASK_TOKENS, Probe, Prober
from txi_backend.answers.texts import NEEDLES, OPENINGS, TASKS
from txi_backend.answers.writing import Writer, continued, fitted
from txi_backend.core.types import Target, TaskKind
from txi_backend.measuring.store.verification import FEWEST_PROBES

_UNSTATED_TOKENS = (512, 4096)
"""The length of long probes when no workload states one: on a slow server, and on a fast one."""
_FAST_S = 1.0
"""A fast server answers a probe of the shorter length within this time."""
_BARE_TOKENS = 16
"""Probes without a document are about this long already."""
_MARGIN_TOKENS = 16
"""Probes of one size differ by a few tokens, so they stay this far from a server's limit."""
_FEWEST_WHOLE = 8
_WHOLE_TOKENS_PER_PROBE = 128
"""Bounds what the whole replies cost together. The longer they are, the fewer are asked for."""
_THINKING_TOKENS = 1024
"""The room for a task's reply, if the model reasons before it answers."""


@dataclass(frozen=True)
class Traffic:
    """What the probes must cover of a workload. The lengths are its longest, as the server counts them."""

    input_tokens: int
    output_tokens: int = 0
    long_tokens: int | None = 0
    """The length of the long probes to write: 0 if the user's own reach it, and None to let txi choose."""
    own: Sequence[Probe] = ()
    """Probes from the user's dataset, each with the output length of its row."""
    turns: bool = False
    system: bool = False
    samples: bool = False
    seed: int = 0


class Recording(Struct):
    """The probes that the reference answered. Any first few of them are a fair sample of all."""

    job: TaskKind
    chat: bool = False
    concurrency: int = 1
    batch_size: int = 1
    probes: list[Probe] = []
    answers: list[Answer] = []
    repeats: list[Answer | None] = []
    """Its second answers to the first probes and to those for whole replies, which give the noise floor."""
    long_tokens: int | None = None
    """The length of the long probes that txi wrote."""
    notes: list[str] = []
    problem: str | None = None
    """Why no candidate can pass against this recording."""
    dataset: str | None = None
    """The file that some of the probes came from. Their text, and the answers to them, are the user's."""


def record(prober: Prober, count: int, traffic: Traffic) -> Recording:
    """Ask about `count` probes, half of them twice, and for generation a quarter as many whole replies."""
    job = prober.target.job
    recording = Recording(job, prober.chat, prober.concurrency, prober.batch_size)
    writer = Writer(job, prober.chat, prober.batch_size, traffic.seed)
    probes = _first_probes(writer, count, _long_size(prober, writer, traffic, recording), traffic.own)
    if job == "generate":
        probes += _whole_probes(prober, writer, count, traffic, recording)
    answered, errors = _ask_in_rounds(prober, [probes[index] for index in _fair_order(probes)], count)
    order = _fair_order([probe for probe, _ in answered])
    recording.probes, recording.answers = [answered[i][0] for i in order], [answered[i][1] for i in order]
    _ask_again(prober, recording)
    if errors:
        failure = f"The reference failed {len(errors)} of {len(errors) + len(answered)} probes ({errors[0]})."
        if len(errors) > (len(errors) + len(answered)) / 10:
            recording.problem = failure
        else:
            recording.notes.append(f"{failure} They are left out.")
    missing = {probe.part for probe in probes} - {probe.part for probe in recording.probes}
    for part, what in (("long", "long probe"), ("whole", "request for a whole reply")):
        if part in missing:
            recording.problem = recording.problem or f"The reference answered no {what} in time."
    return recording


def _ask_in_rounds(prober: Prober, waiting: list[Probe], count: int) -> tuple[list[tuple[Probe, Answer]], list[str]]:
    """The answered probes and the errors. Later rounds continue replies, until there are `count` short ones."""
    answered: list[tuple[Probe, Answer]] = []
    errors: list[str] = []
    while waiting:
        label = "Continuing the reference's replies" if answered else "Asking the reference"
        pairs = [pair for pair in zip(waiting, prober.ask_all(waiting, label), strict=True) if pair[1]]
        errors += [answer.error for _, answer in pairs if answer and answer.error]
        good = [(probe, answer) for probe, answer in pairs if answer and not answer.error]
        answered += good
        open_ended = [pair for pair in good if pair[1].content and pair[0].part == "short" and not pair[0].task]
        more = [continued(*pair, prober.chat) for pair in open_ended if prober.chat or not pair[1].ended]
        waiting = more[: max(0, count - sum(not probe.output_tokens for probe, _ in answered))]
        # A model that reasons has not begun its answer after a few tokens, so it gets the tasks again with room.
        room = min(_THINKING_TOKENS, (prober.target.max_total_tokens or 2**31) - 8 * _BARE_TOKENS)
        for probe, answer in good if room > TASK_TOKENS else ():
            thought, said = thought_and_answer(answer.text)
            if thought and not said and probe.task not in (None, "needle") and not probe.output_tokens:
                waiting.append(structs.replace(probe, output_tokens=room))
    return answered, errors


def _ask_again(prober: Prober, recording: Recording) -> None:
    """Get the second answers. Those to whole replies also show where the model was near a tie, and where it ends."""
    probes = recording.probes
    whole = sum(bool(probe.output_tokens) for probe in probes)
    half = max(len(probes) // 2, FEWEST_PROBES + whole)  # A reference that is saved is judged by these alone.
    again = [index for index, probe in enumerate(probes) if probe.output_tokens or index < half]
    again.reverse()  # Each probe then shares its batch with others than before.
    asked = replace(prober, always_logprobs=True).ask_all([probes[i] for i in again], "Asking the reference again")
    recording.repeats = [None] * len(probes)
    for index, second in zip(again, asked, strict=True):
        recording.repeats[index], answer = second, recording.answers[index]
        if second and probes[index].output_tokens:
            answer.positions, second.positions = second.positions, []
            second.streamed = answer.streamed  # It was asked for in one piece, which is no flaw.
            if answer.forced and answer.end is None and second.ended:
                answer.end = len(second.content)


def _room(target: Target, reply_tokens: int) -> float:
    """The longest input to write beside a reply of this length."""
    limit = min(target.max_input_tokens or math.inf, (target.max_total_tokens or math.inf) - reply_tokens)
    return limit * 0.99 - _MARGIN_TOKENS


def _long_size(prober: Prober, writer: Writer, traffic: Traffic, recording: Recording) -> int:
    """The size of the long probes, or 0 if none are needed."""
    wanted, write = traffic.long_tokens, partial(writer.probe, 0)
    room = _room(prober.target, TASK_TOKENS if writer.job == "generate" else 0)
    if wanted is None:
        wanted = traffic.input_tokens
        if writer.job == "generate":
            began = time.monotonic()
            prober.ask([write(int(min(_UNSTATED_TOKENS[0], room)))])
            wanted = _UNSTATED_TOKENS[time.monotonic() - began < _FAST_S]
        recording.notes.append("No workload gave a length. To probe at your own, give --input-tokens or --dataset.")
    elif wanted > (room + _MARGIN_TOKENS) / 0.9 + TASK_TOKENS:
        recording.notes.append(f"The reference takes about {room:,.0f} tokens, and the workload has {wanted:,}.")
    if (goal := int(min(wanted, room))) <= _BARE_TOKENS:
        return 0
    size, recording.long_tokens = fitted(prober, write, goal)
    if (recording.long_tokens or goal) < 0.9 * goal:
        recording.notes.append(f"The reference took only {recording.long_tokens:,} of the {goal:,} tokens wanted.")
    return size


def _first_probes(writer: Writer, count: int, size: int, own: Sequence[Probe]) -> list[Probe]:
    """The probes that need no answer of the reference. For generation, they leave room for those that do."""
    tasks = []
    if writer.job == "generate":
        tasks = [*(writer.task(task, 0) for task in TASKS), *(writer.task(task, size) for task in NEEDLES)]
    long = min(count // 3 - sum(task.long for task in tasks), len(OPENINGS)) if size else 0
    probes = [*(structs.replace(probe, output_tokens=None) for probe in own[: count - len(tasks) - long]), *tasks]
    probes += [writer.probe(index, size) for index in range(long)]
    left = count - len(probes)
    if writer.job == "generate":
        left = min(math.ceil(left * 0.6), len(OPENINGS))
    return probes + [writer.probe(index, 0) for index in range(left)]


def _whole_probes(prober: Prober, writer: Writer, count: int, traffic: Traffic, recording: Recording) -> list[Probe]:
    """Requests of the workload's full input and output length. The user's own go first, unless they fall short."""
    output, total = traffic.output_tokens, prober.target.max_total_tokens or 2**31
    if output > total - 4 * _BARE_TOKENS:
        output = total // 2
        recording.notes.append(f"The reference has room for {total:,} tokens, so replies were held to {output:,}.")
    wanted = max(min(count // 4, count * _WHOLE_TOKENS_PER_PROBE // output, len(OPENINGS)), _FEWEST_WHOLE)
    own = list(traffic.own[: wanted // 2 if traffic.long_tokens else wanted])
    if own and (wordiest := max(traffic.own, key=lambda probe: probe.output_tokens or 0)) not in own:
        own[-1] = wordiest
    write: Callable[[int, int], Probe] = writer.probe
    if traffic.turns:
        write = partial(writer.conversation, system=traffic.system)
    goal = int(min(traffic.input_tokens, _room(prober.target, output)))
    size = fitted(prober, partial(write, 0), goal)[0] if goal > _BARE_TOKENS and len(own) < wanted else 0
    # From the last request down, since the other probes start at the first.
    written = [write(len(OPENINGS) - 1 - index, size) for index in range(wanted - len(own))]
    probes = [*own, *(structs.replace(probe, output_tokens=output) for probe in written)]
    return [structs.replace(probe, sampled=traffic.samples and n % 4 == 3) for n, probe in enumerate(probes)]


def _fair_order(probes: list[Probe]) -> list[int]:
    """The probes' indices, with each kind spread evenly from the first to the last."""
    kinds: dict[tuple[str, str | None], list[int]] = {}
    for index, probe in enumerate(probes):
        kinds.setdefault((probe.part, probe.task), []).append(index)
    places = {index: (rank + 0.5) / len(kind) for kind in kinds.values() for rank, index in enumerate(kind)}
    return sorted(places, key=places.__getitem__)
