"""The true steady-state figures of a closed loop, from running the engine in simulated time."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmarks.simulator.engine import Engine, Request
from benchmarks.simulator.settings import Settings

SKIPPED_PER_SLOT = 3
MEASURED_PER_SLOT = 6
MIN_MEASURED = 600


def _percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{percent}": 1e3 * ordered[len(ordered) * percent // 100] for percent in (50, 95, 99)}


def truth(
    concurrency: int, input_tokens: int | str = 128, output_tokens: int | str = 64, settings: Settings | None = None
) -> dict[str, Any]:
    """Returns `output_tokens_per_s`, and `ttft_ms` and `tpot_ms` at `p50`, `p95` and `p99`.

    A length is a number or a range such as "800-1200". The slots start out of phase, and the prefix cache is off.
    """
    settings = settings or Settings()
    if settings.data_parallel_size > 1:
        raise ValueError("the truth is for one data-parallel rank; ask for it with that rank's concurrency")
    engine = Engine(replace(settings, enable_prefix_caching=False))
    rng = random.Random(0)
    now = 0.0
    arriving: list[Request] = []
    finished: list[tuple[float, float, float, int]] = []

    def draw(length: int | str) -> int:
        low, _, high = str(length).partition("-")
        return rng.randint(int(low), int(high or low))

    def send(share_of_reply: float = 1.0) -> None:
        sent = first_token = now

        def on_token(request: Request, _: list[str]) -> None:
            nonlocal first_token
            if request.generated == 1:
                first_token = now
            if request.complete:
                tpot = (now - first_token) / max(request.generated - 1, 1)
                finished.append((now, first_token - sent, tpot, request.generated))
                send()

        prompt = ["a"] * draw(input_tokens)
        arriving.append(Request(prompt, max(1, round(share_of_reply * draw(output_tokens))), on_token))

    for slot in range(concurrency):
        send((slot + 1) / concurrency)
    skipped = SKIPPED_PER_SLOT * concurrency
    while len(finished) < skipped + max(MIN_MEASURED, MEASURED_PER_SLOT * concurrency):
        seconds, ready = (0.0, []) if engine.idle else engine.step()
        # These were sent as the last step ended, so they miss the step that has just begun.
        engine.waiting += arriving
        arriving.clear()
        now += seconds
        engine.finish(ready)
    ends, ttft, tpot, lengths = zip(*finished[skipped:], strict=True)
    return {
        "output_tokens_per_s": sum(lengths[1:]) / (ends[-1] - ends[0]),
        "ttft_ms": _percentiles_ms(ttft),
        "tpot_ms": _percentiles_ms(tpot),
    }
