"""Builds the search space from the user's own values, the other engines, and what each engine declares."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from txi_backend.core.display import value_at
from txi_backend.core.types import Notice
from txi_backend.errors import TxiError
from txi_backend.measuring.workloads.facts import dataset_facts
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.knobs import Knob, doubling
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.plan.tunable import knobs_for
from txi_backend.tuning.planner import LARGEST_BATCH, MODEL, UNCHECKED, Planned, Planner
from txi_backend.tuning.space import CLIENT_BATCH, ENGINE, LIMITS, Choices, Kind, Option, SearchSpace, Settings
from txi_backend.tuning.wording import sentence

_KINDS: dict[str, Kind] = {ENGINE: "engine", "server.num_shard": "layout"}
_ONE_GPU = {"num_shard": 1, "pipeline_parallel": 1}


class SpaceBuilder:
    def __init__(self, planner: Planner) -> None:
        self.planner, launch = planner, planner.baseline.launch
        self.plans: dict[Option, Planned] = {}
        """For each option that may bring another image or model, a launch that has it."""
        self.notes: list[str] = []
        """What is left out, and why."""
        self.warnings: list[Notice] = [*planner.pool.warnings]
        shared = {key: tuple(self._given(key, options)) for key, options in planner.varied.items()}
        shared = {options[0].choice: options for options in shared.values() if options}
        if self._may_change_engine() and (engines := tuple(self._other_engines())):
            shared["engine"] = engines
        if planner.largest_batch and not self._is_set(CLIENT_BATCH):
            sizes = (size for size in doubling(1, LARGEST_BATCH) if size != planner.batch_size)
            name, usual = LIMITS[CLIENT_BATCH], planner.batch_size
            shared[name] = tuple(Option(name, "limits", {CLIENT_BATCH: size}, default=usual) for size in sizes)
        firsts: dict[str, tuple[Settings, Planned]] = {launch.engine: ({}, planner.baseline)}
        for option, planned in self.plans.items():
            firsts.setdefault(planned.launch.engine, (option.settings, planned))
        checkpoints = self._checkpoints()
        own = {name: self._own(*first, checkpoints, shared) for name, first in firsts.items()}
        self.space = SearchSpace(launch.engine, shared, own)
        self.downloads = self._downloads()
        """What the default, under None, and each option would have to download or pull beyond it, in words."""

    def _downloads(self) -> dict[Option | None, list[str]]:
        found: dict[Option | None, list[str]] = {}
        for option, planned in [(None, self.planner.baseline), *self.plans.items()]:
            model, image = self.planner.testbed.downloads(planned.server, planned.launch)
            own = [model] if option and option.kind == "precision" else [model, image]
            if words := [each for each in own if each and each not in found.get(None, ())]:
                found[option] = words
        return found

    def _is_set(self, key: str) -> bool:
        return key in self.planner.varied_keys or value_at(self.planner.tree, key) not in (None, "auto")

    def _may_change_engine(self) -> bool:
        server = self.planner.server  # An image and flags belong to one engine.
        return not (self._is_set(ENGINE) or server.image or server.engine_args)

    def _given(self, key: str, listed: list[Settings]) -> Iterator[Option]:
        """The values that the user listed, but for one that the default has anyway."""
        planner, baseline = self.planner, self.planner.baseline
        usual = planner.variant({}).run
        for settings in listed:
            said = {k: v for k, v in settings.items() if v not in (None, "auto") or value_at(planner.tree, k)}
            if planner.variant(said).run == usual:
                continue
            if key in LIMITS and type(settings[key]) in (int, float):
                yield Option(LIMITS[key], "limits", settings, given=True, default=self._usual(key))
                continue
            option = Option(LIMITS.get(key, key), _KINDS.get(key, "given"), settings, given=True)
            with suppress(TxiError):  # Its trial will say why.
                planned = planner.plan(settings | UNCHECKED)
                engine, model = planned.launch.engine, planned.launch.model
                option = replace(
                    option,
                    engine=engine if engine != baseline.launch.engine else None,
                    gpus=planned.gpus if planned.gpus != baseline.gpus else None,
                    model=model if MODEL in settings else None,
                )
                self.plans[option] = planned
            yield option

    def _usual(self, key: str) -> float | None:
        """The value that a limit has in the default."""
        planner = self.planner
        if type(given := value_at(planner.tree, key)) in (int, float):
            return float(given)
        knobs = (knob for knob in knobs_for(planner.server, planner.baseline.launch) if knob.kind == "limits")
        declared = {f"server.{knob.setting}": knob.default for knob in knobs}
        return {**declared, CLIENT_BATCH: planner.batch_size}.get(key)

    def _other_engines(self) -> Iterator[Option]:
        """The engines that read this model. The built-in server is only a fallback, and no rival."""
        planner, launch = self.planner, self.planner.baseline.launch
        fell_back = not launch.image and planner.server.runtime == "auto"
        able = (each for each in ENGINES.values() if launch.model.job in each.jobs and each.is_rival)
        others = (each for each in able if launch.model.weights in each.weights and each.name != launch.engine)
        for place, engine in enumerate(others):
            settings = {ENGINE: engine.name} | ({"server.runtime": launch.runtime} if fell_back else {})
            option = Option("engine", "engine", settings, place, engine=engine.name)
            try:
                self.plans[option] = planner.plan(settings | UNCHECKED)
            except TxiError as error:
                self.notes.append(f"It leaves out {engine.title}: {sentence(error)}")
            else:
                yield option

    def _checkpoints(self) -> tuple[ModelInfo, ...]:
        planner = self.planner
        if planner.exact or not planner.baseline.gpus or MODEL in planner.varied_keys:
            return ()
        found, warnings = planner.testbed.checkpoints(planner.baseline.launch.model)
        self.warnings += warnings
        return found

    def _own(self, base: Settings, planned: Planned, checkpoints: tuple[ModelInfo, ...], shared: Choices) -> Choices:
        """The choices of the engine that `base` leads to, without any that the user's own candidates cover."""
        planner, found = self.planner, {}
        most_gpus = max(len(planner.pool.ids) // planner.server.replicas, 1)
        has_layouts = any(option.kind == "layout" or option.gpus for options in shared.values() for option in options)
        for knob in knobs_for(planner.server, planned.launch, 1 if has_layouts else most_gpus, checkpoints):
            options = [each for each in self._options(knob) if planner.varied_keys.isdisjoint(each.settings)]
            if not (options and self._may_pay(knob)) or knob.name in shared:
                continue
            found[knob.name] = tuple(options)
            for option in (option for option in options if option.model and option not in self.plans):
                with suppress(TxiError):
                    self.plans[option] = planner.plan(base | option.settings | UNCHECKED)
        return found

    def _options(self, knob: Knob) -> Iterator[Option]:
        for place, each in enumerate(knob.candidates):
            if not each.settings.items() <= _ONE_GPU.items():  # That is the default, spelled out.
                settings = {f"server.{name}": value for name, value in each.settings.items()}
                gpus = each.gpus and each.gpus * self.planner.server.replicas
                yield Option(knob.name, knob.kind, settings, place, gpus=gpus, model=each.model, default=knob.default)

    def _may_pay(self, knob: Knob) -> bool:
        workload = self.planner.asked.run.workload
        if knob.needs == "real_text" and (not workload.dataset or dataset_facts(workload.dataset).only_lengths):
            note = "It leaves out speculation, which only real text can judge: give a --dataset of your prompts."
            self.notes += [note] * (note not in self.notes)
            return False
        if knob.needs == "overflowing_cache":
            return bool(workload.turns) or dataset_facts(workload.dataset).shares_blocks
        return not (self.planner.exact and knob.kind == "precision")
