"""Turns a config into the space that a tune searches, and a set-up into a planned launch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from txi_backend.config.loading import LoadedConfig
from txi_backend.config.reading import overlaid
from txi_backend.config.server import ServerConfig
from txi_backend.core.display import flatten, value_at
from txi_backend.core.warning_table import Effect
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.workloads.limits import BATCH_SIZE
from txi_backend.running.testbed import Testbed
from txi_backend.running.variants import Variant, check_variants, expand, matrix_axes
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.knobs import doubling
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.fit import can_shard
from txi_backend.serving.plan.tunable import knobs_for
from txi_backend.tuning.space import (
    CLIENT_BATCH,
    ENGINE,
    LOSSY,
    PRICE,
    SHARDS,
    Axis,
    Choice,
    Range,
    Settings,
    Space,
    axes_of,
)

_MODEL = "server.model"
_CLIENT_BATCHES = doubling(1, 128)
_NAMES_GPUS = ("server.gpus", "server.device_ids", "server.devices", "server.sharded", "server.pipeline_parallel")


class Planned(NamedTuple):
    variant: Variant
    launch: Launch

    @property
    def server(self) -> ServerConfig:
        assert isinstance(self.variant.run.server, ServerConfig)
        return self.variant.run.server

    @property
    def gpus(self) -> int:
        return self.launch.placement.count * self.launch.replicas if self.launch.placement.vendor else 0

    def resolved(self) -> Settings:
        """The settings with which `txi up` or an export, here or elsewhere, gives the server that was measured."""
        launch, server, placement = self.launch, self.server, self.launch.placement
        chosen: dict[str, Any] = {"engine": launch.engine, **launch.sized}
        if launch.model.source == "hub" and launch.model.revision and not server.revision:
            chosen["revision"] = launch.model.revision
        if server.runtime == "auto":
            chosen["runtime"] = launch.runtime
        if placement.vendor and not (server.gpus or server.device_ids is not None or server.devices):
            chosen |= {"gpus": placement.count} | ({"device": "rocm"} if placement.vendor == "amd" else {})
        return {f"server.{name}": value for name, value in chosen.items()}


class Candidates:
    """What may be tried for one config. Making one plans the baseline, and so refuses what cannot work at all."""

    def __init__(self, config: LoadedConfig, testbed: Testbed, *, exact: bool) -> None:
        self._config, self._testbed, self.exact = config, testbed, exact
        self.varied = _varied(config.tree)
        tree = {name: section for name, section in config.tree.items() if name != "matrix"}
        self.tree = overlaid(tree, {"load.search": True} | _missing_from_baseline(tree, self.varied))
        self._check()
        self._largest_batch: float | None = None
        try:
            self.baseline = self._plan({})
        except InputError as error:  # A model that does not fit as it is may fit with shards or quantized.
            try:
                self.baseline = self._plan({"server.check_fit": False})
            except TxiError:
                raise error from None
        self.batch_size = self.baseline.variant.run.workload.batch_size or BATCH_SIZE
        self._fixed = self._fixed_keys()
        self.large = [self.baseline]
        """The baseline, and the plan of each large choice."""
        self.space = self._space()

    def variant(self, settings: Settings) -> Variant:
        [variant] = expand(overlaid(self.tree, settings), *self._config[1:])
        return variant

    def plan(self, settings: Settings) -> Planned:
        """The set-up's launch. Raises `InputError` with the reason if it is not worth launching."""
        if self.exact and (lossy := sorted(settings.keys() & LOSSY)):
            raise InputError(f"{lossy[0]} changes the precision, which --exact rules out")
        planned, known = self._plan(settings), self.baseline.launch.warnings
        # The user's own values get their launch wherever the plan only doubts them.
        doubts = () if settings.keys() <= self._varied_keys() else (Effect.MAY_FAIL, Effect.NO_CHANGE)
        for notice in planned.launch.warnings if settings else ():
            # A doubt that the baseline has too is no reason, but each ignored setting counts by itself.
            is_known = notice in known if notice.effect is Effect.NO_CHANGE else notice.code in {n.code for n in known}
            if notice.effect in (Effect.CANNOT_START, *doubts) and not is_known:
                raise InputError(notice.message)
        own, default = planned.launch.context_tokens, self.baseline.launch.context_tokens
        longest = planned.variant.demand and planned.variant.demand.total_tokens
        if own and longest and own < min(longest, default or longest) and settings:
            raise InputError(f"it takes {own:,} tokens, so it would cut or refuse the workload's {longest:,}")
        return self.serving(planned, settings)

    def serving(self, planned: Planned, settings: Settings) -> Planned:
        """The planned server with a set-up's workload and price."""
        run = self.variant(settings | self.price_of(settings, planned.gpus)).run
        return planned._replace(variant=replace(planned.variant, run=run))

    def price_of(self, settings: Settings, gpus: int) -> Settings:
        """The price of a set-up on that many GPUs, as a setting. The user's price is that of the default's GPUs."""
        price, priced = self.baseline.variant.run.load.price_per_hour, self.baseline.gpus
        return {PRICE: price * gpus / priced} if price and gpus and priced and PRICE not in settings else {}

    def to_fetch(self) -> list[str]:
        """The models and images that the large choices would download or pull."""
        downloads = [self._testbed.downloads(planned.server, planned.launch) for planned in self.large]
        return list(
            dict.fromkeys(filter(None, [each.model for each in downloads] + [each.image for each in downloads]))
        )

    def _plan(self, settings: Settings) -> Planned:
        # With room for the largest batch of the client, one launch serves every batch size.
        roomy = [self.variant(settings | {CLIENT_BATCH: self._largest_batch})] if self._largest_batch else []
        group = self._testbed.plan([self.variant(settings), *roomy])[0]
        if not group.launch:
            raise group.error or InputError("a tune launches its own servers; name a model")
        return Planned(group.variants[0], group.launch)

    def _check(self) -> None:
        server = self.tree.get("server")
        if isinstance(server, dict) and server.keys() & {"url", "name"}:
            raise InputError(
                "a tune launches its own servers; name a model in place of --url or --name, or find the capacity of "
                "that server with `txi bench --search`"
            )
        if server and not self._has_slo():
            raise InputError("a tune needs a limit to keep; add one such as --slo 'latency.p95<2s', or a --preset")
        check_variants([self.variant({})])
        for key in sorted(self._varied_keys()):
            if not key.startswith("server.") and key not in (CLIENT_BATCH, PRICE):
                raise InputError(
                    f"a tune keeps the workload and chooses the load, so it cannot vary {key}; give it one value. "
                    f"It can vary the server's settings and {CLIENT_BATCH}"
                )
        for options in self.varied.values():
            for option in options:
                self.variant(option)

    def _has_slo(self) -> bool:
        unsearched = overlaid(self.tree, {"load.search": False})
        return bool(expand(unsearched, *self._config[1:])[0].run.slo)

    def _varied_keys(self) -> set[str]:
        return {key for options in self.varied.values() for option in options for key in option}

    def _fixed_keys(self) -> set[str]:
        """The settings that txi's own knobs must leave alone, since the user set them or listed their values."""
        server = self.baseline.server
        fixed = {f"server.{name}" for name in server.model_fields_set if name != "engine" or server.engine != "auto"}
        flags = server.engine_args
        fixed |= {f"server.engine_args.{flag.lstrip('-').partition('=')[0].replace('-', '_')}" for flag in flags}
        if server.image or flags:  # Both belong to one engine.
            fixed.add(ENGINE)
        if fixed & set(_NAMES_GPUS):
            fixed.add(SHARDS)
        if value_at(self.tree, CLIENT_BATCH):
            fixed.add(CLIENT_BATCH)
        return fixed | self._varied_keys()

    def _space(self) -> Space:
        launch = self.baseline.launch
        own = {axis.key: axis for axis in _own_axes(launch)}
        shared = [axis for key, options in self.varied.items() for axis in self._given(key, options, own.get(key))]
        if ENGINE not in self._fixed:
            shared.append(Choice(ENGINE, tuple(self._other_engines())))
        if launch.model.job != "generate":
            if CLIENT_BATCH not in self._fixed:
                shared.append(Range(CLIENT_BATCH, _CLIENT_BATCHES, self.batch_size))
            batches = [axis for axis in shared if isinstance(axis, Range) and axis.key == CLIENT_BATCH]
            self._largest_batch = max((*batches[0].values, batches[0].default)) if batches else None
        for option in (option for axis in shared if isinstance(axis, Choice) for option in axis.options):
            with suppress(TxiError):  # Its trial will say why.
                self.large.append(self.plan(option | {"server.check_fit": False}))
        if ENGINE not in self._fixed:  # A pull may take much of the budget, so such an engine waits for the limits.
            rivals = next(axis for axis in shared if isinstance(axis, Choice) and axis.key == ENGINE)
            pulled = {
                each.launch.engine for each in self.large if self._testbed.downloads(each.server, each.launch).image
            }
            late = tuple(option for option in rivals.options if option[ENGINE] in pulled)
            early = tuple(option for option in rivals.options if option not in late)
            shared[shared.index(rivals)] = replace(rivals, options=early)
            shared.append(Choice(ENGINE, late, large=False))
        launches = {planned.launch.engine: planned.launch for planned in reversed(self.large)}
        order = dict.fromkeys(planned.launch.engine for planned in self.large)
        return Space(tuple(shared), {name: tuple(self._engine_axes(launches[name])) for name in order})

    def _given(self, key: str, options: list[Settings], own: Axis | None) -> Iterator[Axis]:
        """The axes for the values that the user listed. A value that the baseline has anyway is left out."""
        run = self.baseline.variant.run
        options = [option for option in options if self.variant(_without_auto(option, self.tree)).run != run]
        numbers = [option[key] for option in options if type(option.get(key)) in (int, float)]
        if others := tuple(option for option in options if type(option.get(key)) not in (int, float)):
            yield Choice(key, others)
        if numbers:
            known = (
                own
                if isinstance(own, Range)
                else Range(key, (), {CLIENT_BATCH: self.batch_size, SHARDS: 1}.get(key, 0))
            )
            default = given if type(given := value_at(self.tree, key)) in (int, float) else known.default
            yield replace(known, values=tuple(sorted(set(numbers))), default=default, given=True)

    def _other_engines(self) -> Iterator[Settings]:
        """The engines that read this model. The built-in server is only a fallback, and no rival."""
        launch, model = self.baseline.launch, self.baseline.launch.model
        fell_back = not launch.image and self.baseline.server.runtime == "auto"
        for engine in ENGINES.values():
            able = model.job in engine.jobs and model.weights in engine.weights
            if able and engine.is_rival and engine.name != launch.engine:
                yield {ENGINE: engine.name} | ({"server.runtime": launch.runtime} if fell_back else {})

    def _engine_axes(self, launch: Launch) -> Iterator[Axis]:
        server = self.baseline.server
        if launch.placement.gpus and ENGINES[launch.engine].multi_gpu and SHARDS not in self._fixed:
            present = sum(gpu.vendor == launch.placement.vendor for gpu in self._testbed.gpus(server))
            counts = tuple(count for count in doubling(1, present) if can_shard(launch.model, count))
            if len(counts) > 1 and launch.model.job == "generate":
                yield Range(SHARDS, counts, 1)
        axes = _own_axes(launch)
        for axis in axes:
            is_flag = axis.key.startswith("server.engine_args.")
            if axis.key in self._fixed or (self.exact and axis.key in LOSSY):
                continue
            if is_flag and isinstance(server.engine_args, list):  # A list cannot take a flag by its name.
                continue
            if isinstance(axis, Range):
                uppers = (each.key for each in axes if isinstance(each, Range) and each.at_least == axis.key)
                least = float(value_at(self.tree, axis.at_least) or 0) if axis.at_least else 0
                most = min((float(value_at(self.tree, key) or "inf") for key in uppers), default=float("inf"))
                axis = replace(axis, values=tuple(number for number in axis.values if least <= number <= most))
            yield axis


def _own_axes(launch: Launch) -> tuple[Axis, ...]:
    return axes_of(knobs_for(ServerConfig(model=launch.model.name), launch))


def _varied(tree: dict[str, Any]) -> dict[str, list[Settings]]:
    """The options of each axis of the config's matrix, which --vary adds to."""
    axes = matrix_axes(tree.get("matrix") or {})
    cases = axes.pop("cases", [])
    if not all(isinstance(case, dict) for case in cases):
        raise InputError("matrix.cases lists settings that vary together, like `[{server.engine: vllm}]`")
    varied = {key: [{key: value} for value in values] for key, values in axes.items()}
    options = [{key: value for key, value in flatten(case) if key != "name"} for case in cases]
    return ({"cases": options} if options else {}) | varied


def _missing_from_baseline(tree: dict[str, Any], varied: dict[str, list[Settings]]) -> Settings:
    """If the model or the engine is only varied, the baseline takes the first one. Other settings have a default."""
    first = {key: value for options in varied.values() for key, value in options[0].items()}
    return {key: first[key] for key in (_MODEL, ENGINE) if key in first and value_at(tree, key) in (None, "auto")}


def _without_auto(option: Settings, tree: dict[str, Any]) -> Settings:
    """The option without a value that only spells out the default."""
    return {key: value for key, value in option.items() if value not in (None, "auto") or value_at(tree, key)}
