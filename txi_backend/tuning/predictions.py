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
from txi_backend.tuning.planner import Planner
from txi_backend.tuning.roofline import Prediction, Traffic, predict
from txi_backend.tuning.space import CLIENT_BATCH, Candidate, SearchSpace, settings_of

_SIZING = ("quantize", "kv_cache_dtype", "dtype", "num_shard", "data_parallel", "expert_parallel", "pipeline_parallel")
_DOES_NOT_FIT = Prediction(0, 0, 0)
_ROWS, _CHARACTERS_PER_TOKEN = 200, 4
_UNCALIBRATED, _CALIBRATED = 0.8, 0.97
"""The share of the expected capacity to begin at. A load that holds is of more use, and sooner measured."""
_LARGEST_LEAP = 3
"""The most that the roofline may multiply a measured load by. Far too high a load takes minutes and shows nothing."""


class Predictions:
    def __init__(self, planner: Planner, space: SearchSpace) -> None:
        self._planner, self._space = planner, space
        self._run, self.search_by = planner.asked.run, planner.asked.run.load.search_by
        longest = demand.total_tokens if (demand := planner.baseline.variant.demand) else None
        self._gpu = planner.pool.gpu if planner.baseline.launch.model.job == "generate" else None
        self._traffic = _traffic_of(self._run, longest) if self._gpu else None
        self._found: dict[Candidate, Prediction | None] = {}

    def of(self, candidate: Candidate) -> Prediction | None:
        if candidate not in self._found:
            sizing = frozenset(
                option for option in candidate if option.kind in ("engine", "given", "precision", "layout")
            )
            self._found[candidate] = self._predict(candidate) if sizing == candidate else self.of(sizing)
        return self._found[candidate]

    def gpus(self, candidate: Candidate) -> int:
        """About how many GPUs the set-up takes."""
        return max((option.gpus for option in candidate if option.gpus), default=self._planner.baseline.gpus)

    def score(self, candidate: Candidate) -> float | None:
        """0 if the set-up does not fit, and None if there is no prediction."""
        found = self.of(candidate)
        return found and found.tokens_per_s * self._planner.pool.share_filled(self.gpus(candidate))

    def usual_latency_s(self, candidate: Candidate) -> float | None:
        """How long a request should take at the capacity, if the GPU is a known card."""
        found = self.of(candidate)
        return found.latency_s if found and self._gpu and find_card(self._gpu.name) else None

    def first_load(self, candidate: Candidate, trials: Sequence[TuneTrial]) -> float:
        """The roofline's load, corrected by the most similar set-up that has been measured."""
        by, candidate_of, own = self._run.load.search_by, self._space.candidate_of, self._load(candidate)

        def distance(trial: TuneTrial) -> int:
            return sum(1 + (option.kind in ("engine", "layout")) for option in candidate ^ candidate_of(trial.settings))

        held = [trial for trial in reversed(trials) if trial.capacity and trial.outcome != "crashed"]
        if near := min(held, key=distance, default=None):
            other, load = candidate_of(near.settings), float(getattr(near.capacity, by))
            if other == candidate and (near.repeats or near.confirms):
                return load
            load *= (near.estimate / near.score if near.estimate and near.score else 1) * _CALIBRATED
            more_gpus = max(self.gpus(candidate), 1) / max(near.gpus, 1)
            if own and (theirs := self._load(other)):
                return load * min(own / theirs, _LARGEST_LEAP * max(more_gpus, 1))
            batch = self._planner.batch_size
            load *= near.settings.get(CLIENT_BATCH, batch) / settings_of(candidate).get(CLIENT_BATCH, batch)
            return float(load * more_gpus)
        given: list[float] = getattr(self._run.load, by) or []
        if given and not (self._run.preset and own):
            return given[0]
        if own and self.usual_latency_s(candidate):
            return own * _UNCALIBRATED
        cold = given[0] if given else 2 if by == "rate" or not self._planner.baseline.gpus else 16
        # After a set-up that missed the SLO even when idle, the first question is whether this one does.
        return min(cold, 1) if any(trial.outcome == "measured" and not trial.cut_short for trial in trials) else cold

    def _load(self, candidate: Candidate) -> float | None:
        """The predicted capacity in the unit that the search uses."""
        if not (found := self.of(candidate)) or not found.tokens_per_s:
            return None
        workload, open_requests = self._run.workload, found.concurrency * self._planner.server.replicas
        if self._run.load.search_by == "rate":
            return open_requests / found.latency_s / (_mean(workload.turns) if type(workload.turns) is not bool else 1)
        think = parse_think_time(workload.think_time) if workload.think_time else None
        think_s = (think.mean or (think.low + think.high) / 2) if think and self._run.load.search_by == "users" else 0
        return open_requests * (1 + think_s / found.latency_s)

    def _predict(self, candidate: Candidate) -> Prediction | None:
        if not (self._gpu and self._traffic):
            return None
        planner, settings, engine = self._planner, settings_of(candidate), ENGINES[self._space.engine_of(candidate)]
        gpus = max(self.gpus(candidate) // planner.server.replicas, 1)
        changed = {name: settings[key] for name in _SIZING if (key := f"server.{name}") in settings}
        config = planner.server.model_copy(update={"engine": engine.name, **changed})
        model = next((option.model for option in candidate if option.model), planner.baseline.launch.model)
        fit = estimate(config, engine.memory, model, Placement(self._gpu.vendor, (self._gpu,) * gpus, gpus))
        if config.check_fit and fit.room_bytes is not None and fit.room_bytes <= 0 and model.weights != "gguf":
            return _DOES_NOT_FIT
        return predict(config, model, self._gpu, gpus, fit, self._traffic, self._run.objectives)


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
