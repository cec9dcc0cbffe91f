"""Collects what a tune may change: the user's own candidates, the other engines, and what each engine declares."""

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
from txi_backend.tuning.candidates import LARGEST_BATCH, MODEL, UNCHECKED, Candidates, Planned
from txi_backend.tuning.options import CLIENT_BATCH, ENGINE, LIMITS, Choices, Kind, Option, Settings, Space
from txi_backend.tuning.progress import sentence

_KINDS: dict[str, Kind] = {ENGINE: "engine", "server.num_shard": "layout"}
_ONE_GPU = {"num_shard": 1, "pipeline_parallel": 1}


class Offers:
    def __init__(self, candidates: Candidates) -> None:
        self.candidates, launch = candidates, candidates.baseline.launch
        self.plans: dict[Option, Planned] = {}
        """For each option that may bring another image or model, a launch that has it."""
        self.notes: list[str] = []
        """What is left out, and why."""
        self.warnings: list[Notice] = [*candidates.pool.warnings]
        shared = {key: tuple(self._given(key, options)) for key, options in candidates.varied.items()}
        shared = {options[0].choice: options for options in shared.values() if options}
        if self._may_change_engine() and (engines := tuple(self._other_engines())):
            shared["engine"] = engines
        if candidates.largest_batch and not self._is_set(CLIENT_BATCH):
            sizes = (size for size in doubling(1, LARGEST_BATCH) if size != candidates.batch_size)
            name, usual = LIMITS[CLIENT_BATCH], candidates.batch_size
            shared[name] = tuple(Option(name, "limits", {CLIENT_BATCH: size}, default=usual) for size in sizes)
        firsts: dict[str, tuple[Settings, Planned]] = {launch.engine: ({}, candidates.baseline)}
        for option, planned in self.plans.items():
            firsts.setdefault(planned.launch.engine, (option.settings, planned))
        checkpoints = self._checkpoints()
        own = {name: self._own(*first, checkpoints, shared) for name, first in firsts.items()}
        self.space = Space(launch.engine, shared, own)
        self.downloads = self._downloads()
        """What the default, under None, and each option would have to download or pull beyond it, in words."""

    def _downloads(self) -> dict[Option | None, list[str]]:
        found: dict[Option | None, list[str]] = {}
        for option, planned in [(None, self.candidates.baseline), *self.plans.items()]:
            model, image = self.candidates.testbed.downloads(planned.server, planned.launch)
            own = [model] if option and option.kind == "precision" else [model, image]
            if words := [each for each in own if each and each not in found.get(None, ())]:
                found[option] = words
        return found

    def _is_set(self, key: str) -> bool:
        return key in self.candidates.varied_keys or value_at(self.candidates.tree, key) not in (None, "auto")

    def _may_change_engine(self) -> bool:
        server = self.candidates.server  # An image and flags belong to one engine.
        return not (self._is_set(ENGINE) or server.image or server.engine_args)

    def _given(self, key: str, listed: list[Settings]) -> Iterator[Option]:
        """The values that the user listed, but for one that the default has anyway."""
        candidates, baseline = self.candidates, self.candidates.baseline
        usual = candidates.variant({}).run
        for settings in listed:
            said = {k: v for k, v in settings.items() if v not in (None, "auto") or value_at(candidates.tree, k)}
            if candidates.variant(said).run == usual:
                continue
            if key in LIMITS and type(settings[key]) in (int, float):
                yield Option(LIMITS[key], "limits", settings, given=True, default=self._usual(key))
                continue
            option = Option(LIMITS.get(key, key), _KINDS.get(key, "given"), settings, given=True)
            with suppress(TxiError):  # Its trial will say why.
                planned = candidates.plan(settings | UNCHECKED)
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
        candidates = self.candidates
        if type(given := value_at(candidates.tree, key)) in (int, float):
            return float(given)
        knobs = (knob for knob in knobs_for(candidates.server, candidates.baseline.launch) if knob.kind == "limits")
        declared = {f"server.{knob.setting}": knob.default for knob in knobs}
        return {**declared, CLIENT_BATCH: candidates.batch_size}.get(key)

    def _other_engines(self) -> Iterator[Option]:
        """The engines that read this model. The built-in server is only a fallback, and no rival."""
        candidates, launch = self.candidates, self.candidates.baseline.launch
        fell_back = not launch.image and candidates.server.runtime == "auto"
        able = (each for each in ENGINES.values() if launch.model.job in each.jobs and each.is_rival)
        others = (each for each in able if launch.model.weights in each.weights and each.name != launch.engine)
        for place, engine in enumerate(others):
            settings = {ENGINE: engine.name} | ({"server.runtime": launch.runtime} if fell_back else {})
            option = Option("engine", "engine", settings, place, engine=engine.name)
            try:
                self.plans[option] = candidates.plan(settings | UNCHECKED)
            except TxiError as error:
                self.notes.append(f"It leaves out {engine.title}: {sentence(error)}")
            else:
                yield option

    def _checkpoints(self) -> tuple[ModelInfo, ...]:
        candidates = self.candidates
        if candidates.exact or not candidates.baseline.gpus or MODEL in candidates.varied_keys:
            return ()
        found, warnings = candidates.testbed.checkpoints(candidates.baseline.launch.model)
        self.warnings += warnings
        return found

    def _own(self, base: Settings, planned: Planned, checkpoints: tuple[ModelInfo, ...], shared: Choices) -> Choices:
        """The choices of the engine that `base` leads to, without any that the user's own candidates cover."""
        candidates, found = self.candidates, {}
        most_gpus = max(len(candidates.pool.ids) // candidates.server.replicas, 1)
        has_layouts = any(option.kind == "layout" or option.gpus for options in shared.values() for option in options)
        for knob in knobs_for(candidates.server, planned.launch, 1 if has_layouts else most_gpus, checkpoints):
            options = [each for each in self._options(knob) if candidates.varied_keys.isdisjoint(each.settings)]
            if not (options and self._may_pay(knob)) or knob.name in shared:
                continue
            found[knob.name] = tuple(options)
            for option in (option for option in options if option.model and option not in self.plans):
                with suppress(TxiError):
                    self.plans[option] = candidates.plan(base | option.settings | UNCHECKED)
        return found

    def _options(self, knob: Knob) -> Iterator[Option]:
        for place, each in enumerate(knob.candidates):
            if not each.settings.items() <= _ONE_GPU.items():  # That is the default, spelled out.
                settings = {f"server.{name}": value for name, value in each.settings.items()}
                gpus = each.gpus and each.gpus * self.candidates.server.replicas
                yield Option(knob.name, knob.kind, settings, place, gpus=gpus, model=each.model, default=knob.default)

    def _may_pay(self, knob: Knob) -> bool:
        workload = self.candidates.asked.run.workload
        if knob.needs == "real_text" and (not workload.dataset or dataset_facts(workload.dataset).only_lengths):
            note = "It leaves out speculation, which only real text can judge: give a --dataset of your prompts."
            self.notes += [note] * (note not in self.notes)
            return False
        if knob.needs == "overflowing_cache":
            return bool(workload.turns) or dataset_facts(workload.dataset).shares_blocks
        return not (self.candidates.exact and knob.kind == "precision")
