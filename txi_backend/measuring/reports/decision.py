"""What someone reads first about a matrix or a tune: the choice, the ranking, and how to deploy the winner.

The page, the terminal and Markdown all draw one `Decision`, so they say the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from txi_backend.config.slo import parse_objective
from txi_backend.core.display import DASH, counted, number, value_at
from txi_backend.core.metrics import METRICS
from txi_backend.measuring import wording
from txi_backend.measuring.compare.ranking import Group, RankedRun, Ranking, conclusion, pace_per_gpu
from txi_backend.measuring.reports import deploy, doubts, tables
from txi_backend.measuring.reports.doubts import Doubt
from txi_backend.measuring.store.naming import described, model_family
from txi_backend.measuring.store.results import Report, Sizing

_NO_RANKING = wording.Verdict("bad", "Nothing to rank", "No run finished with a valid stage.")


@dataclass(frozen=True)
class Recommendation:
    """The answer for the runs of one job."""

    verdict: wording.Verdict
    doubts: list[Doubt] = field(default_factory=list)
    """Those that may change the verdict."""
    ranking: tables.Table | None = None
    commands: dict[str, str] = field(default_factory=dict)
    """The commands that serve the winner, by their purpose."""
    remarks: list[str] = field(default_factory=list)
    """What else someone who deploys it must know."""
    sizing: Sizing | None = None


@dataclass(frozen=True)
class Decision:
    title: str
    choices: list[Recommendation]
    minor_doubts: list[Doubt]
    reasons: list[tables.Table] = field(default_factory=list)
    """What lies behind the choice, for a reader who goes on."""


def decide(reports: Sequence[Report], ranking: Ranking) -> Decision:
    """The decision among these runs, given their ranking."""
    general = [*map(Doubt, ranking.notes), *doubts.left_out(ranking.unranked)]
    choices: list[Recommendation] = []
    for group in ranking.groups:
        table = ranking_table(group, f"Ranking ({group.job})" if ranking.groups[1:] else "Ranking")
        config = deploy.config_of(group.best.folder) if group.best and group.best.folder else None
        choices.append(recommend(group, conclusion(group), table, config, [] if choices else general))
    choices = choices or [Recommendation(_NO_RANKING, general)]
    return decision_of(_title(reports), choices, reports, wording.run_labels(reports))


def recommend(
    group: Group,
    verdict: wording.Verdict,
    table: tables.Table,
    config: Path | None,
    other_doubts: Sequence[Doubt],
    settings: str | None = None,
    sizing: Sizing | None = None,
) -> Recommendation:
    """The verdict on a matrix's or a tune's runs, weakened by what their figures leave in doubt.

    `config` serves the winner, and `settings` describes it where its variant does not. `sizing` replaces its own.
    """
    unsure, best = list(doubts.about_the_figures(group)), group.best
    commands = deploy.commands(config, best.report) if best and config else {}
    lines = _remarks(best, settings) if best else []
    sizing = sizing or (best.report.sizing if best else None)
    return Recommendation(doubts.weakened(verdict, unsure), [*unsure, *other_doubts], table, commands, lines, sizing)


def decision_of(
    title: str,
    choices: list[Recommendation],
    reports: Sequence[Report],
    labels: Sequence[str],
    reasons: Sequence[tables.Table] = (),
) -> Decision:
    on_top = [doubt for choice in choices for doubt in choice.doubts]
    return Decision(title, choices, doubts.the_rest(reports, labels, on_top), list(reasons))


def _title(reports: Sequence[Report]) -> str:
    models = list(dict.fromkeys(map(wording.model_name, reports)))
    families = list({model_family(model).lower(): model_family(model) for model in models}.values())
    subject = wording.listed(families) if len(families) < 3 else f"{len(families)} models"
    formats = f", in {len(models)} formats" if len(families) == 1 < len(models) else ""
    return f"{counted(len(reports), 'set-up')} of {subject}{formats}"


def _remarks(best: RankedRun, settings: str | None) -> list[str]:
    """What the winner is, and what the sentence about it leaves out."""
    report, config = best.report, best.report.config
    settings = described(report.variant) if settings is None else settings
    engine = f" on {wording.engine_name(report)}" if report.server.engine else ""
    lines = [f"The winner is {wording.model_name(report)}{engine}" + (f", with {settings}." if settings else ".")]
    if not deploy.was_launched(report):
        lines.append("It was already running, so txi has no config to deploy it from.")
    if value_at(config, "server.no_weights"):
        lines.append("It was measured with random weights, and best.yaml serves the real ones.")
    if (asked := report.workload.avg_isl) is not None:
        replies = f" and {number(round(given))} output" if (given := report.workload.avg_osl) else ""
        lines.append(f"Requests had {number(round(asked))} input{replies} tokens on average.")
    if not report.capacity and best.load == max(report.by_load(), key=wording.load_order):
        lines.append("No higher load was tried, so it may hold more.")
    lines += tables.bottlenecks(best.stages, at_loads=False)
    if (price := value_at(config, "load.price_per_hour")) is None:
        lines.append("Give --price-per-hour to see the cost per million tokens.")
    else:
        lines.append(f"The cost assumes this load all the time, at {wording.dollars(float(price))} per hour.")
    return lines


def ranking_table(
    group: Group, title: str, more: dict[str, list[str]] | None = None, *, slo_column: bool = True
) -> tables.Table:
    """Each run at its best load, with the figures that its SLO limits. `more` columns follow the throughput."""
    entries, unit = group.entries, group.unit.capitalize().replace(" ", "\n")
    columns = {
        "#": [str(place) if entry.within_slo else DASH for place, entry in enumerate(entries, 1)],
        "Variant": [entry.label for entry in entries],
        **_load_column(entries),
        unit: [number(entry.pace) for entry in entries],
    }
    several_gpus = any(wording.gpu_count(entry.report) > 1 for entry in entries)
    optional = {
        f"{unit}\nper GPU": [number(pace_per_gpu(entry)) if several_gpus else DASH for entry in entries],
        "Answers": [check.summary if (check := entry.report.verification) else DASH for entry in entries],
        **(more or {}),
        "Valid\nshare": [tables.share(entry.figure("replies.valid_share")) for entry in entries],
        **_latency_columns(entries),
        f"Cost per million\n{wording.priced_tokens(entries[0].report)}": [wording.dollars(e.cost) for e in entries],
        "SLO": [wording.SLO_WORDS[entry.slo] if entry.stages[0].slo and slo_column else DASH for entry in entries],
    }
    return tables.from_columns(title, columns | tables.filled(optional), text_columns=2)


def _load_column(entries: Sequence[RankedRun]) -> dict[str, list[str]]:
    """The loads as bare numbers under their unit, if all have the same."""
    loads, talks = [entry.load for entry in entries], value_at(entries[0].report.config, "workload.turns")
    if all(load.rate for load in loads):
        return {f"{'Conversations' if talks else 'Requests'}\n/s": [f"{load.rate:,g}" for load in loads]}
    if all(load.users and not load.rate for load in loads):
        return {"Users": [number(load.users) for load in loads]}
    if all(load.concurrency and not (load.rate or load.users) for load in loads):
        return {"Concurrent\nrequests": [number(load.concurrency) for load in loads]}
    return {"Load": [wording.load_phrase(entry.load) for entry in entries]}


def _latency_columns(entries: Sequence[RankedRun]) -> dict[str, list[str]]:
    """The statistics that the SLOs name. Without a limit on a latency, the p99 of TTFT and of the whole request."""
    objectives = [parse_objective(check.objective) for entry in entries for check in entry.stages[0].slo]
    if not any(objective.statistic for objective in objectives):
        objectives += map(parse_objective, ["ttft.p99<1s", "latency.p99<1s"])
    columns = {}
    for objective in objectives:
        name, metric = wording.limited_figure(objective), METRICS.get(objective.metric)
        values = [tables.limited_value(entry.stages[0], objective) for entry in entries]
        cells = [DASH if v is None else f"{number(v)} {metric.unit}" if metric else tables.share(v) for v in values]
        columns[(name[0].upper() + name[1:]).replace(" ", "\n")] = cells
    return columns
