"""Applies the roofline to a tune's set-ups, and chooses the load at which each trial begins."""

from collections.abc import Sequence
from statistics import fmean

from txi_backend.config.run import RunConfig
from txi_backend.config.spreads import parse_lengths, parse_think_time
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.rows import first_rows
from txi_backend.measuring.workloads.survey import texts_of
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.facts import Placement
from txi_backend.serving.models.cards import find_card
from txi_backend.serving.models.fit import estimate
from txi_backend.tuning.candidates import Candidates
from txi_backend.tuning.options import CLIENT_BATCH, Picks, Space, settings_of
from txi_backend.tuning.roofline import Guess, Traffic, guess

_SIZING = ("quantize", "kv_cache_dtype", "dtype", "num_shard", "data_parallel", "expert_parallel", "pipeline_parallel")
_DOES_NOT_FIT = Guess(0, 0, 0)
_ROWS, _CHARACTERS_PER_TOKEN = 200, 4
_UNCALIBRATED, _CALIBRATED = 0.8, 0.97
"""The share of the expected capacity to begin at. A load that holds is of more use, and sooner measured."""


class Guesses:
    def __init__(self, candidates: Candidates, space: Space) -> None:
        self._candidates, self._space = candidates, space
        self._run, self.search_by = candidates.asked.run, candidates.asked.run.load.search_by
        longest = demand.total_tokens if (demand := candidates.baseline.variant.demand) else None
        self._gpu = candidates.pool.gpu if candidates.baseline.launch.model.job == "generate" else None
        self._traffic = _traffic_of(self._run, longest) if self._gpu else None
        self._found: dict[Picks, Guess | None] = {}

    def of(self, picks: Picks) -> Guess | None:
        if picks not in self._found:
            sizing = frozenset(option for option in picks if option.kind in ("engine", "given", "precision", "layout"))
            self._found[picks] = self._guess(picks) if sizing == picks else self.of(sizing)
        return self._found[picks]

    def gpus(self, picks: Picks) -> int:
        """About how many GPUs the set-up takes."""
        return max((option.gpus for option in picks if option.gpus), default=self._candidates.baseline.gpus)

    def score(self, picks: Picks) -> float | None:
        """0 if the set-up does not fit, and None if there is no guess."""
        found = self.of(picks)
        return found and found.tokens_per_s * self._candidates.pool.share_filled(self.gpus(picks))

    def usual_latency_s(self, picks: Picks) -> float | None:
        """How long a request should take at the capacity, if the GPU is a known card."""
        found = self.of(picks)
        return found.latency_s if found and self._gpu and find_card(self._gpu.name) else None

    def first_load(self, picks: Picks, trials: Sequence[TuneTrial]) -> float:
        """The roofline's load, corrected by the most similar set-up that has been measured."""
        by, picks_of, own = self._run.load.search_by, self._space.picks_of, self._load(picks)

        def distance(trial: TuneTrial) -> int:
            return sum(1 + (option.kind in ("engine", "layout")) for option in picks ^ picks_of(trial.settings))

        held = [trial for trial in reversed(trials) if trial.capacity and trial.outcome != "crashed"]
        if near := min(held, key=distance, default=None):
            other, load = picks_of(near.settings), float(getattr(near.capacity, by))
            if other == picks and (near.repeats or near.confirms):
                return load
            load *= (near.estimate / near.score if near.estimate and near.score else 1) * _CALIBRATED
            if own and (theirs := self._load(other)):
                return load * own / theirs
            batch = self._candidates.batch_size
            load *= near.settings.get(CLIENT_BATCH, batch) / settings_of(picks).get(CLIENT_BATCH, batch)
            return float(load * max(self.gpus(picks), 1) / max(near.gpus, 1))
        given: list[float] = getattr(self._run.load, by) or []
        if given and not (self._run.preset and own):
            return given[0]
        if own and self.usual_latency_s(picks):
            return own * _UNCALIBRATED
        cold = given[0] if given else 2 if by == "rate" or not self._candidates.baseline.gpus else 16
        # After a set-up that missed the SLO even when idle, the first question is whether this one does.
        return min(cold, 1) if any(trial.outcome == "measured" and not trial.cut_short for trial in trials) else cold

    def _load(self, picks: Picks) -> float | None:
        """The guessed capacity in the unit that the search uses."""
        if not (found := self.of(picks)) or not found.tokens_per_s:
            return None
        workload, open_requests = self._run.workload, found.concurrency * self._candidates.server.replicas
        if self._run.load.search_by == "rate":
            return open_requests / found.latency_s / (_mean(workload.turns) if type(workload.turns) is not bool else 1)
        think = parse_think_time(workload.think_time) if workload.think_time else None
        think_s = (think.mean or (think.low + think.high) / 2) if think and self._run.load.search_by == "users" else 0
        return open_requests * (1 + think_s / found.latency_s)

    def _guess(self, picks: Picks) -> Guess | None:
        if not (self._gpu and self._traffic):
            return None
        candidates, settings, engine = self._candidates, settings_of(picks), ENGINES[self._space.engine_of(picks)]
        gpus = max(self.gpus(picks) // candidates.server.replicas, 1)
        changed = {name: settings[key] for name in _SIZING if (key := f"server.{name}") in settings}
        config = candidates.server.model_copy(update={"engine": engine.name, **changed})
        model = next((option.model for option in picks if option.model), candidates.baseline.launch.model)
        fit = estimate(config, engine.memory, model, Placement(self._gpu.vendor, (self._gpu,) * gpus, gpus))
        if config.check_fit and fit.room_bytes is not None and fit.room_bytes <= 0 and model.weights != "gguf":
            return _DOES_NOT_FIT
        return guess(config, model, self._gpu, gpus, fit, self._traffic, self._run.objectives)


def _traffic_of(run: RunConfig, longest: int | None) -> Traffic:
    workload = run.workload
    inputs, outputs = _mean(workload.input_tokens or limits.INPUT_TOKENS), float(limits.OUTPUT_TOKENS)
    if rows := [row for row in first_rows(workload.dataset, _ROWS) if not row.skipped]:
        inputs = fmean(row.input_tokens or sum(map(len, texts_of(row, None))) / _CHARACTERS_PER_TOKEN for row in rows)
        outputs = fmean(row.output_tokens or len(row.answer or "") / _CHARACTERS_PER_TOKEN or outputs for row in rows)
    outputs = max(_mean(workload.output_tokens) if workload.output_tokens else outputs, 1)
    if workload.turns and longest:  # Earlier turns are in the cache, and a typical one comes somewhat past the middle.
        return Traffic(inputs, max(0.6 * longest - outputs, inputs), outputs)
    return Traffic(max(inputs - workload.shared_prefix_tokens, 1), inputs, outputs)


def _mean(lengths: int | str | None) -> float:
    if not str(lengths)[0].isdigit() and ":" not in str(lengths):
        return 1
    spread = parse_lengths(str(lengths))
    return spread.mean or (spread.low + spread.high) / 2
