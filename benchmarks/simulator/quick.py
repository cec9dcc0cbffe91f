"""A closed loop on the simulator's engine, with counts in place of words, for when thousands of loads must be run.

It schedules as `Engine` does without a prefix cache or speculation, but takes a run of steps that only decode as one.
A test holds its figures to those of `truth`.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from heapq import heappop, heappush

from benchmarks.simulator.engine import Engine, OutOfMemoryError
from benchmarks.simulator.settings import Settings

Range = tuple[int, int]
_READINGS = 12


@dataclass(slots=True, eq=False)
class _Request:
    prompt: int
    reply: int
    sent_s: float
    first_token_s: float = 0
    generated: int = 0
    since_step: int = 0
    """While it decodes, it has `generated` tokens at this step, and gains one per step."""


@dataclass
class Loop:
    """The measured part of a run."""

    tokens_per_s: float = 0
    seconds: float = 0
    ttft_ms: list[float] = field(default_factory=list)
    tpot_ms: list[float] = field(default_factory=list)
    latency_ms: list[float] = field(default_factory=list)
    readings: list[dict[str, float | None]] = field(default_factory=list)
    """What the engine's metrics showed, at even intervals of requests."""


def closed_loop(
    settings: Settings,
    concurrency: int,
    inputs: Range,
    outputs: Range,
    measured: int,
    seed: int = 0,
    skipped_waves: int = 2,
) -> Loop:
    """Start all slots at once with staggered replies, and measure `measured` requests once some waves have passed."""
    engine, rng, loop = Engine(settings), random.Random(seed), Loop()
    profile, room = engine.profile, engine.kv_tokens
    s_per_byte = 1 / (profile.bandwidth_gb_s * 1e9)
    weights_s, s_per_held = engine.weight_bytes * s_per_byte, engine.kv_bytes_per_token * s_per_byte
    most_tokens = engine.spare_bytes / (profile.activation_mb_per_token * 1e6)
    now = opened_s = 0.0
    step = held = done = generated = preemptions = uncomputed = 0
    skipped = skipped_waves * concurrency

    def draw(lengths: Range) -> int:
        return lengths[0] + int(rng.random() * (lengths[1] - lengths[0] + 1))

    waiting = deque(
        _Request(draw(inputs), max(1, draw(outputs) * (slot + 1) // concurrency), 0) for slot in range(concurrency)
    )
    arriving: list[_Request] = []
    decoding: dict[_Request, int] = {}  # In the order of admission, each with the step after which it ends.
    ends: list[tuple[int, int, _Request]] = []
    partial: _Request | None = None
    while done < skipped + measured:
        while held + len(decoding) + bool(partial) > room:
            newest, partial = partial or decoding.popitem()[0], None
            newest.generated += 0 if uncomputed else step - newest.since_step
            held, uncomputed, preemptions = held - newest.prompt - newest.generated, 0, preemptions + 1
            waiting.appendleft(newest)
        tokens = running = len(decoding)
        ready = []
        while tokens < engine.max_step_tokens:
            if not partial:
                length = waiting[0].prompt + waiting[0].generated if waiting else room
                if running >= engine.max_sequences or held + length + running >= room:
                    break
                partial, uncomputed, held = waiting.popleft(), length, held + length
            chunk = min(engine.max_step_tokens - tokens, uncomputed)
            tokens, uncomputed, running = tokens + chunk, uncomputed - chunk, running + 1
            if not uncomputed:
                ready.append(partial)
                partial = None
        if tokens > most_tokens:
            raise OutOfMemoryError
        if done >= skipped + len(loop.readings) * measured / _READINGS and not arriving:
            reading = {"queue_size": len(waiting), "batch_size": running, "kv_cache_use": held / room}
            loop.readings.append({**reading, "preemptions": preemptions})
        steps = 1
        if running and tokens == len(decoding) and not arriving:
            steps = max(1, min(ends[0][0] - step, (room - held) // running))
        fixed_s = (
            max(weights_s, tokens * engine.compute_s_per_token)
            + profile.step_ms / 1e3
            + running * profile.sequence_us / 1e6
        )
        now += bool(running) * steps * (fixed_s + (held + running * (steps - 1) / 2) * s_per_held) / profile.speed
        waiting += arriving  # They were sent as the last step ended, so they missed this one.
        arriving.clear()
        step, gained = step + steps, steps * len(decoding) + len(ready)
        held, generated = held + gained, generated + gained
        for request in ready:
            request.first_token_s = request.first_token_s or now
            request.generated, request.since_step = request.generated + 1, step
            decoding[request] = step + request.reply - request.generated
            heappush(ends, (decoding[request], rng.getrandbits(48), request))
        while ends and ends[0][0] <= step:
            last_step, _, request = heappop(ends)
            if decoding.get(request) != last_step:  # It was preempted since.
                continue
            del decoding[request]
            held, done = held - request.prompt - request.reply, done + 1
            arriving.append(_Request(draw(inputs), draw(outputs), now))
            if done <= skipped:
                opened_s, generated = now, 0
                continue
            loop.ttft_ms.append(1e3 * (request.first_token_s - request.sent_s))
            loop.tpot_ms.append(1e3 * (now - request.first_token_s) / max(request.reply - 1, 1))
            loop.latency_ms.append(1e3 * (now - request.sent_s))
    loop.tokens_per_s, loop.seconds = generated / (now - opened_s), now
    return loop
