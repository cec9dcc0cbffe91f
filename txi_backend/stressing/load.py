"""The one load that a stress test takes from a config, and what it says of that before it sends any."""

from collections.abc import Sequence

from txi_backend.config.run import LoadConfig, RunConfig
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import ServerFacts
from txi_backend.measuring.wording import load_order, load_phrase
from txi_backend.measuring.workloads.survey import check_times
from txi_backend.measuring.workloads.workload import Workload
from txi_backend.stressing import cancel, context, soak, spike
from txi_backend.stressing.findings import span

_KEPT = {"arrival", "burstiness", "request_timeout", "workers", "pods", "max_error_rate"}
_OF_A_BENCHMARK = {"requests", "duration", "stop_at", "until_stable", "burst", "warmup", "repeats"}


def with_one_load(run: RunConfig, reporter: Reporter) -> RunConfig:
    """The run at the highest of its loads, without what only shapes a benchmark's stages."""
    if unused := sorted(_OF_A_BENCHMARK & run.load.model_dump(exclude_defaults=True).keys()):
        names = ", ".join(f"load.{name}" for name in unused)
        reporter.warn(Notice("ignored_setting", f"A stress test times its own stages, so it does not use {names}."))
    return at_load(run, _highest(run))


def at_load(run: RunConfig, load: StageLoad) -> RunConfig:
    kept = {name: getattr(run.load, name) for name in _KEPT & run.load.model_fields_set}
    sizes = {name: [value] for name in ("concurrency", "rate", "users") if (value := getattr(load, name))}
    return run.model_copy(update={"load": LoadConfig(**kept, **sizes)})


def _highest(run: RunConfig) -> StageLoad:
    load = max(stage_loads(run.load, bool(run.workload.turns)), key=load_order)
    if not (load.concurrency or load.rate or load.users or load.replay):
        raise InputError("a stress test needs a load that it can hold; give --concurrency a number, or give --rate")
    if run.workload.turns and not (load.users or load.rate or load.replay):
        return StageLoad(users=load.concurrency)
    return load


def load_of(run: RunConfig, workload: Workload) -> StageLoad:
    """The load to hold. A trace cannot be tripled or held for an hour, so its mean rate stands for its replay."""
    load, survey = _highest(run), workload.survey
    if not (run.load.replay and survey and run.workload.dataset):
        return load
    check_times(run.workload.dataset, survey)
    if survey.end_s <= survey.start_s:
        raise InputError("the trace's requests all have one time, so it has no rate; give --rate in place of replay")
    count = (workload.size if run.workload.turns else survey.summary.requests) or 1
    rate = float(f"{run.load.replay * count / (survey.end_s - survey.start_s):.3g}")
    return StageLoad(load.concurrency, rate, load.users, bool(run.workload.turns) or load.conversations)


def announcement(load: StageLoad, server: ServerFacts, names: Sequence[str], soak_s: float | None) -> str:
    lines = {
        "context": server.context_tokens
        and f"prompts of up to {server.context_tokens:,} tokens, {context.MOST_AT_ONCE} at once, and a longer one",
        "spike": f"{spike.TIMES} times that load, for {span(spike.SPIKE_S)} or the time of two requests",
        "cancel": server.job == "generate"
        and f"up to {cancel.MOST_STREAMS} long replies at once, on which it hangs up",
        "soak": f"that load for {span(soak_s or soak.DEFAULT_S)}",
    }
    more = "".join(f"\n  {name}: {line}" for name, line in lines.items() if line and name in names)
    return f"txi will send {load_phrase(load)} to {server.url}{', and for' * bool(more)}{more}"
