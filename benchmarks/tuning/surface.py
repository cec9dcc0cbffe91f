"""Reads a table of what set-ups achieve, and turns one of its rows into a server's behaviour at any load.

The table gives a set-up's goodput and concurrency at its capacity. How a server gets there is constructed: see `Curve`.
"""

import csv
import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import log2
from pathlib import Path
from typing import NamedTuple

HOST_GPUS = 8
DEFAULT_STEP = 8192
_PACED = 0.9
_TGI_SLOWER = 1.3
"""The table has no rows for TGI, and its description takes it for vLLM divided by this."""


class Key(NamedTuple):
    engine: str
    tp: int
    attention_dp: int
    ep: int
    weights: str
    kv_cache: str

    @property
    def gpus(self) -> int:
        return self.tp * self.attention_dp


class Row(NamedTuple):
    default: float
    best: float
    """These two are output tokens per second and GPU within the limits."""
    concurrency: float
    step: int

    def goodput(self, step: int | None) -> float:
        """A step between the default and the best one gains its share of the way. Any other gains nothing."""
        if not step or not self.step or self.step == DEFAULT_STEP:
            return self.best if step and step == self.step else self.default
        way = log2(step / DEFAULT_STEP) / log2(self.step / DEFAULT_STEP)
        return self.default + (self.best - self.default) * (way if 0 <= way <= 1 else 0)


@dataclass
class Case:
    """One model with one workload, on a host of eight GPUs."""

    model: str
    gpu: str
    workload: str
    input_tokens: int
    output_tokens: int
    ttft_ms: float
    tpot_ms: float
    config: dict
    rows: dict[Key, Row] = field(default_factory=dict)

    @property
    def best(self) -> float:
        return max(row.best for row in self.rows.values())

    def row(self, key: Key) -> Row | None:
        if key.engine != "tgi" or key in self.rows:
            return self.rows.get(key)
        row = self.rows.get(key._replace(engine="vllm"))
        return row and Row(*(figure / _TGI_SLOWER for figure in row[:3]), row.step)

    def stored_weights(self, engine: str) -> str:
        """What the table calls the model's own weights. For a model that comes quantized, that is its usual format."""
        names = Counter(key.weights for key in self.rows if key.engine == engine)
        names = names or Counter(key.weights for key in self.rows)
        return "bf16" if any(key.weights == "bf16" for key in self.rows) else names.most_common(1)[0][0]


def read_cases(path: Path) -> list[Case]:
    cases: dict[tuple[str, ...], Case] = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        for line in csv.DictReader(file):
            name = line["model"], line["gpu"], line["workload"]
            if name not in cases:
                config = json.loads((path.parent / "models" / line["model"] / "config.json").read_text())
                lengths = int(line["input_tokens"]), int(line["output_tokens"])
                cases[name] = Case(*name, *lengths, float(line["ttft_ms"]), float(line["tpot_ms"]), config)
            layout = (int(line[column]) for column in ("tp", "attention_dp", "ep"))
            figures = ("default_goodput_per_gpu", "best_goodput_per_gpu", "best_concurrency", "best_step_tokens")
            *speeds, step = (float(line[column] or 0) for column in figures)
            cases[name].rows[Key(line["engine"], *layout, line["weights"], line["kv_cache"])] = Row(*speeds, int(step))
    return [case for case in cases.values() if case.best]


class Reading(NamedTuple):
    ttft_ms: float
    tpot_ms: float
    requests_per_s: float
    queued: str | None
    """The bottleneck, if requests wait for room."""


@dataclass(frozen=True)
class Curve:
    """A server under a closed loop. It keeps the limits up to `capacity` requests, and no further.

    The time per token rises in a straight line from `idle_share` of its value at the capacity. If that value is the
    limit, the line goes on. If it is lower, something else ended the batch, so further requests queue.
    """

    capacity: float
    latency_s: float
    """At the capacity."""
    output_tokens: int
    ttft_limit_ms: float
    tpot_limit_ms: float
    idle_share: float
    batch_limit: float

    def at(self, concurrency: float) -> Reading:
        ttft, tpot, capacity = self._at_capacity
        room = min(self.batch_limit, 2 * capacity if tpot > _PACED * self.tpot_limit_ms else capacity)
        running = min(concurrency, room)
        pace = self.idle_share + (1 - self.idle_share) * running / capacity
        service_ms = (ttft + (self.output_tokens - 1) * tpot) * pace
        waiting_ms = service_ms * (concurrency - running) / running
        cause = ("batch_limit" if room == self.batch_limit else "kv_cache") if waiting_ms else None
        return Reading(ttft * pace + waiting_ms, tpot * pace, 1000 * running / service_ms, cause)

    def goodput(self) -> float:
        """Output tokens per second at the capacity."""
        return self.at(min(self._at_capacity[2], self.batch_limit)).requests_per_s * self.output_tokens

    @cached_property
    def _at_capacity(self) -> tuple[float, float, float]:
        """TTFT, TPOT and the requests open. A TPOT near the limit is put at it, with the same throughput."""
        steps, latency_ms = max(self.output_tokens - 1, 1), 1000 * self.latency_s
        ttft = min(0.6 * self.ttft_limit_ms, 0.1 * latency_ms)
        tpot = (latency_ms - ttft) / steps
        tpot = self.tpot_limit_ms if tpot > _PACED * self.tpot_limit_ms else tpot
        return ttft, tpot, self.capacity * (ttft + steps * tpot) / latency_ms
