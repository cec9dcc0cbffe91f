"""Saves the best so far: the verdict, and best.yaml with the replicas that fill the GPUs or meet the target."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from txi_backend.config.deployed import best_settings
from txi_backend.config.saving import config_yaml
from txi_backend.core.types import Reporter
from txi_backend.core.warning_table import Subject
from txi_backend.measuring.sizing import size_for
from txi_backend.measuring.store.best_file import TUNE_HEADING, replace_best, save_best
from txi_backend.measuring.store.results import Sizing
from txi_backend.measuring.store.stress_result import StressResult
from txi_backend.measuring.store.tune_result import BEST, Setup, TuneResult, TuneTrial, save_tune
from txi_backend.running.variants import Variant
from txi_backend.serving.runtimes import traits_for
from txi_backend.stressing.context import lacked_time
from txi_backend.tuning.planner import server_of
from txi_backend.tuning.ranking import counted, leader_of, ranking_of
from txi_backend.tuning.space import PRICE, Candidate, Settings, settings_of
from txi_backend.tuning.space_builder import SpaceBuilder
from txi_backend.tuning.winner import decide, doubts

_MOST_UNTRIED = 12
_REPLICAS = "server.replicas"


class ResultWriter:
    def __init__(self, builder: SpaceBuilder, root: Path, reporter: Reporter) -> None:
        self._planner, self._space, self._root, self._reporter = builder.planner, builder.space, root, reporter
        self._written: object = None
        self.tested_fleet: Sizing | None = None
        """The winner's sizing, once that fleet has been run."""

    def share_filled(self, gpus: int) -> float:
        """The share of the pool that best.yaml would use with servers of this size."""
        return self._planner.pool.share_filled(gpus) if self._fills_pool() else 1.0

    def conclude(self, result: TuneResult, waiting: Sequence[Candidate]) -> None:
        """Set the verdict from the trials so far. `waiting` are the set-ups that the search would still try."""
        leader = leader_of(ranking_of(counted(result.trials)))
        lead = self._space.candidate_of(leader.settings) if leader else frozenset()
        tried = {
            self._space.candidate_of(each.settings) for each in result.trials if not (each.retried or each.cut_short)
        }
        changes = dict.fromkeys(candidate - lead for candidate in waiting[:_MOST_UNTRIED] if candidate not in tried)
        result.untried = [settings_of(change) for change in changes if change]
        decide(result)
        result.warnings = [each for each in result.warnings if each.subject not in (Subject.WINNER, Subject.SEARCH)]
        result.sizing = None
        if not result.best or result.stressed != result.best.settings:
            result.stress = result.stressed = None
        if best := result.best:
            result.verdict += f" {_about_stress(result.stress)}"
            result.warnings += doubts(winning_trial(result))
            result.sizing = self.tested_fleet or self._sizing(best, winning_trial(result))
            if (replicas := self._replicas(best, result.sizing)) > 1 and self._fills_pool():
                result.verdict += f" {BEST} has {replicas} replicas of it, to fill {replicas * best.gpus} GPUs."

    def save(self, result: TuneResult) -> None:
        moved = None
        if best := result.best:
            replicas = self._replicas(best, result.sizing)
            mends = result.stress.settings if result.stress else {}
            if self._written != (state := (best.folder, replicas, mends)):
                self._written, moved = state, self._write(best, winning_trial(result), replicas, mends)
        elif result.trials:
            self._written, moved = None, replace_best(self._root, None)
        if moved:
            self._reporter.say(f"The earlier {BEST} may hold your own edits, so it is kept as {moved}.")
        save_tune(self._root, result)

    def as_deployed(self, best: Setup, trial: TuneTrial, gpus: Sequence[str]) -> Variant:
        """The measured server with what best.yaml adds to it, on these GPUs, and with its capacity as the load."""
        planner, by = self._planner, self._planner.asked.run.load.search_by
        flags = server_of(planner.variant(best.settings)).engine_args
        added = best_settings(self._chosen(trial, {}), flags, trial.in_flight)
        del added["server.no_weights"]
        load = {f"load.{by}": [getattr(best.capacity, by)]}
        return planner.variant(best.settings | added | planner.pool.placed(gpus) | load)

    def _chosen(self, trial: TuneTrial, mends: Settings) -> Settings:
        """What txi chose for the trial's launch. The pool decides the GPUs, whatever a stored trial says."""
        decided = {*mends, *(["server.gpus"] if self._planner.pool.ids else [])}
        return {key.removeprefix("server."): value for key, value in trial.resolved.items() if key not in decided}

    def _gpus_of_fleet(self, best: Setup, each: int, replicas: int) -> Settings:
        """The settings that give every replica the GPUs that one had when it was measured."""
        pool = self._planner.pool
        if pool.ids or not each or replicas == self._measured_replicas(best):
            return pool.deployed(each, replicas)
        server = server_of(self._planner.variant(best.settings))  # It names only the GPUs of the measured replicas.
        dropped: Settings = {"server.device_ids": None} if server.device_ids is not None else {}
        return dropped | {"server.gpus": each if traits_for(server).scheduled else each * replicas}

    def gpus_for_target(self, trial: TuneTrial) -> int:
        """The GPUs that the target would need with this set-up, or 0 if that is not known."""
        sizing = self._sizing(trial, trial)
        return sizing.gpus if sizing else 0

    def _replicas(self, best: Setup, sizing: Sizing | None) -> int:
        if sizing:
            return sizing.replicas
        if self._fills_pool() and best.gpus:
            return max(len(self._planner.pool.ids) // best.gpus, 1)
        return self._measured_replicas(best)

    def _measured_replicas(self, best: Setup) -> int:
        return int(best.settings.get(_REPLICAS) or self._planner.server.replicas)

    def _fills_pool(self) -> bool:
        """Replicas that the user set are part of each trial, and stay as they are."""
        planner, load = self._planner, self._planner.asked.run.load
        is_set = "replicas" in planner.server.model_fields_set or _REPLICAS in planner.varied_keys
        return not (is_set or load.target_rate or load.target_users)

    def _sizing(self, best: Setup, trial: TuneTrial) -> Sizing | None:
        load = self._planner.asked.run.load
        if not (best.capacity and trial.requests_per_s):
            return None
        if price := self._planner.price_of(best.settings, best.gpus).get(PRICE) or best.settings.get(PRICE):
            load = load.model_copy(update={"price_per_hour": price})
        measured = {"replicas": self._measured_replicas(best), "gpus": best.gpus}
        return size_for(load, best.capacity, trial.requests_per_s, **measured)

    def _write(self, best: Setup, trial: TuneTrial, replicas: int, mends: Settings) -> Path | None:
        """Write the winner's whole config. As a benchmark, it searches for the capacity again, from this one."""
        planner, load = self._planner, self._planner.asked.run.load
        scale, each = replicas / self._measured_replicas(best), best.gpus // self._measured_replicas(best)
        fleet: Settings = {_REPLICAS: replicas} if scale != 1 else {}
        fleet |= self._gpus_of_fleet(best, each, replicas)
        if price := planner.price_of(best.settings, best.gpus).get(PRICE) or best.settings.get(PRICE):
            fleet[PRICE] = price * scale
        elif load.price_per_hour:
            fleet[PRICE] = load.price_per_hour * scale
        value = getattr(best.capacity, load.search_by) * scale
        start = float(f"{value:.4g}") if load.search_by == "rate" else max(round(value), 1)
        variant = planner.variant(best.settings | mends | fleet | {f"load.{load.search_by}": [start]})
        chosen = self._chosen(trial, mends | fleet)
        return save_best(self._root, TUNE_HEADING, yaml.safe_load(config_yaml(variant.run)), chosen, trial.in_flight)


def _about_stress(stress: StressResult | None) -> str:
    if stress and (stress.passed or stress.failed):
        causes = (f" {each.evidence} {each.advice or ''}".rstrip() for each in stress.failed if not stress.error)
        return f"It {'failed' if stress.failed else 'passed'} a short stress test. {stress.summary}{''.join(causes)}"
    if stress and any(scenario.passed for scenario in stress.scenarios):
        slow = "".join(f" {each.evidence} {each.advice}" for each in stress.scenarios if lacked_time(each))
        return f"It has not passed a stress test; `txi stress -c {BEST}` runs a whole one. {stress.summary}{slow}"
    return f"It has not been through a stress test; `txi stress -c {BEST}` runs one."


def winning_trial(result: TuneResult) -> TuneTrial:
    return next(trial for trial in result.trials if result.best and trial.folder == result.best.folder)
