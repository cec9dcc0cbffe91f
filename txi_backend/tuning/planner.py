"""Turns a set-up into a planned launch, for one config and the GPUs that its tune may use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from txi_backend.config.loading import LoadedConfig
from txi_backend.config.reading import Tree, overlaid
from txi_backend.config.server import ServerConfig
from txi_backend.core.display import flatten, value_at
from txi_backend.core.warning_table import Effect
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.workloads.limits import BATCH_SIZE
from txi_backend.running.testbed import Testbed
from txi_backend.running.variants import Variant, check_variants, expand, matrix_axes, speculation_warnings
from txi_backend.serving.devices.layout import layout_of
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.sources import pinned_draft
from txi_backend.serving.plan.tunable import overrides
from txi_backend.tuning.pool import NAMING_GPUS, Pool, pool_for
from txi_backend.tuning.space import CLIENT_BATCH, ENGINE, PRICE, Settings

MODEL = "server.model"
UNCHECKED: Settings = {"server.check_fit": False}
LARGEST_BATCH = 128
_LOSSY = frozenset({"server.quantize", "server.dtype", "server.kv_cache_dtype"})
_JOINED = ("server.environment.", "server.engine_args.")


class Planned(NamedTuple):
    variant: Variant
    launch: Launch

    @property
    def server(self) -> ServerConfig:
        return server_of(self.variant)

    @property
    def gpus(self) -> int:
        return self.launch.placement.count * self.launch.replicas if self.launch.placement.vendor else 0

    def resolved(self) -> Settings:
        """The settings with which `txi up` or an export, here or elsewhere, gives the server that was measured."""
        launch, server, placement = self.launch, self.server, self.launch.placement
        chosen: dict[str, Any] = {"engine": launch.engine, **launch.sized, **pinned_draft(server, launch.model)}
        if launch.model.source == "hub" and launch.model.revision and not server.revision:
            chosen["revision"] = launch.model.revision
        if server.runtime == "auto":
            chosen["runtime"] = launch.runtime
        if placement.vendor == "amd" and not server.devices:
            chosen["device"] = "rocm"
        if placement.vendor and not (server.gpus or server.device_ids is not None or server.devices):
            chosen["gpus"] = self.gpus
        return {f"server.{name}": value for name, value in chosen.items()}


class Planner:
    """Making one plans the default, and so refuses a config that cannot work at all."""

    def __init__(self, config: LoadedConfig, testbed: Testbed, *, exact: bool) -> None:
        self._config, self.testbed, self.exact = config, testbed, exact
        self.varied = _varied(config.tree)
        self.varied_keys = {key for options in self.varied.values() for option in options for key in option}
        tree = {name: section for name, section in config.tree.items() if name != "matrix"}
        self.tree = overlaid(tree, {"load.search": True} | _missing_from_baseline(tree, self.varied))
        self._check()
        self.asked = self.variant({})
        """The config as the user gave it, with all of the pool's GPUs."""
        varies_gpus = any(f"server.{name}" in self.varied_keys for name in (*NAMING_GPUS, "devices"))
        self.pool = Pool() if varies_gpus else pool_for(server_of(self.asked), testbed)
        if self.pool.ids:
            own = {name: value for name, value in self.tree["server"].items() if name not in NAMING_GPUS}
            self.tree = {**self.tree, "server": own}
        self.server = server_of(self.variant({}))
        """The settings that every trial starts from."""
        self.largest_batch: float | None = None
        try:
            self.baseline = self._plan({})
        except InputError as error:  # A model that does not fit as it is may fit with shards or quantized.
            try:
                self.baseline, self.asked = self._plan(UNCHECKED), _unchecked(self.asked)
            except TxiError:
                raise error from None
        self.batch_size = self.baseline.variant.run.workload.batch_size or BATCH_SIZE
        if self.baseline.launch.model.job != "generate":
            listed = (option.get(CLIENT_BATCH, 0) for options in self.varied.values() for option in options)
            is_free = CLIENT_BATCH not in self.varied_keys and not value_at(self.tree, CLIENT_BATCH)
            self.largest_batch = max(self.batch_size, LARGEST_BATCH * is_free, *listed)

    def variant(self, settings: Settings) -> Variant:
        """The config with these settings. Single flags and variables join those that it has."""
        joined = {key.removeprefix("server."): value for key, value in settings.items() if key.startswith(_JOINED)}
        tree = overlaid(self.tree, {key: value for key, value in settings.items() if not key.startswith(_JOINED)})
        if joined:
            tree = overlaid(tree, overrides(server_of(self._expanded(tree)), joined))
        return self._expanded(tree)

    def gpus_for(self, settings: Settings) -> int:
        """How many of the pool's GPUs a trial of this set-up takes."""
        if not self.pool.ids:
            return 0
        server = server_of(self.variant(settings))
        layout = layout_of(server)
        return len(self.pool.ids) if server.sharded and not layout.shards else layout.gpus * server.replicas

    def plan(self, settings: Settings, ids: Sequence[str] | None = None) -> Planned:
        """The set-up's launch on these GPUs. Raises `InputError` with the reason if it is not worth launching."""
        if self.exact and (lossy := sorted(settings.keys() & _LOSSY)):
            raise InputError(f"{lossy[0]} changes the precision, which --exact rules out")
        planned, known = self._plan(settings, ids), self.baseline.launch.warnings
        if speculation_warnings(planned.variant.run) and not speculation_warnings(self.baseline.variant.run):
            raise InputError("only real text can judge speculation; give a --dataset of your prompts")
        # The user's own values get their launch wherever the plan only doubts them.
        doubts = () if settings.keys() <= self.varied_keys else (Effect.MAY_FAIL, Effect.NO_CHANGE)
        for notice in planned.launch.warnings if settings else ():
            # A doubt that the baseline has too is no reason, but each ignored setting counts by itself.
            is_known = notice in known if notice.effect is Effect.NO_CHANGE else notice.code in {n.code for n in known}
            if notice.effect in (Effect.CANNOT_START, *doubts) and not is_known:
                raise InputError(notice.message)
        own, default = planned.launch.context_tokens, self.baseline.launch.context_tokens
        longest = planned.variant.demand and planned.variant.demand.total_tokens
        if own and longest and own < min(longest, default or longest) and settings:
            raise InputError(f"it takes {own:,} tokens, so it would cut or refuse the workload's {longest:,}")
        if price := self.price_of(settings, planned.gpus):
            load = planned.variant.run.load.model_copy(update={"price_per_hour": price[PRICE]})
            run = planned.variant.run.model_copy(update={"load": load})
            planned = planned._replace(variant=replace(planned.variant, run=run))
        return planned

    def price_of(self, settings: Settings, gpus: int) -> Settings:
        """The price of that many GPUs, as a setting. The user's is that of the GPUs given, or else of the default's."""
        price = self.asked.run.load.price_per_hour
        priced = len(self.pool.ids) if self.pool.asked else self.baseline.gpus
        return {PRICE: price * gpus / priced} if price and gpus and priced and PRICE not in settings else {}

    def _expanded(self, tree: Tree) -> Variant:
        [variant] = expand(tree, *self._config[1:])
        return variant

    def _plan(self, settings: Settings, ids: Sequence[str] | None = None) -> Planned:
        if ids is None:
            if (needed := self.gpus_for(settings)) > len(self.pool.ids):
                raise InputError(f"it needs {needed} GPUs, and the tune has {len(self.pool.ids)}; see --gpus")
            ids = self.pool.ids[:needed]
        settings = settings | self.pool.placed(ids)
        # With room for the largest batch of the client, one launch serves every batch size.
        roomy = [self.variant(settings | {CLIENT_BATCH: self.largest_batch})] if self.largest_batch else []
        group = self.testbed.plan([self.variant(settings), *roomy])[0]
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
        if server and not self._expanded(overlaid(self.tree, {"load.search": False})).run.slo:
            raise InputError("a tune needs a limit to keep; add one such as --slo 'latency.p95<2s', or a --preset")
        check_variants([self.variant({})])
        for key in sorted(self.varied_keys):
            if not key.startswith("server.") and key not in (CLIENT_BATCH, PRICE):
                raise InputError(
                    f"a tune keeps the workload and chooses the load, so it cannot vary {key}; give it one value. "
                    f"It can vary the server's settings and {CLIENT_BATCH}"
                )
        for options in self.varied.values():
            for option in options:
                self.variant(option)


def server_of(variant: Variant) -> ServerConfig:
    assert isinstance(variant.run.server, ServerConfig)
    return variant.run.server


def _unchecked(variant: Variant) -> Variant:
    server = server_of(variant).model_copy(update={"check_fit": False})
    return replace(variant, run=variant.run.model_copy(update={"server": server}))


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
    return {key: first[key] for key in (MODEL, ENGINE) if key in first and value_at(tree, key) in (None, "auto")}
