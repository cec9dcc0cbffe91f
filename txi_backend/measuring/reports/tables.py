"""Builds the tables of a report as plain strings, which the terminal, the page and Markdown then draw."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from txi_backend.config.slo import Objective, parse_objective
from txi_backend.core.display import DASH, amount, number, show_bytes
from txi_backend.core.metrics import METRICS
from txi_backend.measuring import wording
from txi_backend.measuring.checks.bottleneck import BOTTLENECKS
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, SloCheck, Stage, Stats, grouped

_MOST_TURNS = 12


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    """A line break in a heading is where a narrow table should fold it."""
    rows: list[list[str]]
    text_columns: int = 1
    """How many leading columns hold words; the rest hold figures."""


def from_columns(title: str, columns: dict[str, list[str]], text_columns: int = 1) -> Table:
    return Table(title, list(columns), [list(row) for row in zip(*columns.values(), strict=True)], text_columns)


def share(value: float | None) -> str:
    return DASH if value is None else f"{number(100 * value)}%"


def filled(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: cells for name, cells in columns.items() if any(cell != DASH for cell in cells)}


def report_tables(report: Report) -> list[Table]:
    """The tables of throughput, latency, the SLO and resources. A table with nothing to show is left out."""
    stages = [*report.stages, *report.pooled]

    def column(path: str) -> list[str]:
        return [number(stage.figure(path)) for stage in stages]

    throughput = {
        "Time\ns": column("duration_s"),
        "OK": column("requests.ok"),
        "Failed": column("requests.failed"),
        **({"Cancelled": column("requests.cancelled")} if any(map(_cancelled_some, stages)) else {}),
        **filled({"Valid\nreplies": [share(stage.figure("replies.valid_share")) for stage in stages]}),
        "Requests\n/s": column("throughput.requests_per_s"),
    }
    if wording.job(report) == "generate":
        throughput["Input\ntokens/s"] = column("throughput.input_tokens_per_s")
        throughput["Output\ntokens/s"] = column("throughput.output_tokens_per_s")
        throughput |= filled({"Accepted\nlength": column("speculation.accepted_length")})
        shown = [(metric, statistic) for metric in METRICS.values() for statistic in ("p50", "p99")]
    else:
        throughput["Inputs\n/s"] = column("throughput.inputs_per_s")
        throughput["Input\ntokens/s"] = column("throughput.input_tokens_per_s")
        shown = [(m, statistic) for m in METRICS.values() if not m.streamed for statistic in Stats.__struct_fields__]
    by_unit: dict[str, dict[str, list[str]]] = {}
    for metric, statistic in shown:
        title = "Latency (ms)" if metric.unit == "ms" else f"Per request ({metric.unit})"
        by_unit.setdefault(title, {})[f"{metric.label}\n{statistic}"] = column(f"{metric.field}.{statistic}")
    resources = {
        "Peak GPU\nmemory": [show_bytes(stage.resources.peak_gpu_memory_bytes) for stage in stages],
        "Peak KV\ncache use": [share(stage.resources.peak_kv_cache_use) for stage in stages],
        "Peak server\nmemory": [show_bytes(stage.resources.peak_server_memory_bytes) for stage in stages],
        "Joules\n/token": column("resources.joules_per_token"),
        f"Cost per million\n{wording.priced_tokens(report)}": [
            wording.dollars(stage.resources.cost_per_million_tokens) for stage in stages
        ],
        "Limited\nby": [BOTTLENECKS[s.limited_by].removeprefix("the ") if s.limited_by else DASH for s in stages],
    }
    sections = {
        "Throughput": throughput,
        **by_unit,
        "From the due time (ms)": _due_columns(stages),
        "SLO": _slo_columns(stages),
        "Conversations" if any(stage.conversations for stage in stages) else "Prefix cache": _cache_columns(stages),
        "Resources": filled(resources),
    }
    names = [*wording.stage_labels(report), *(f"{wording.load_label(stage.load)} pooled" for stage in report.pooled)]
    labels = [name if stage.valid else f"{name} invalid" for name, stage in zip(names, stages, strict=True)]
    shown_sections = {title: columns for title, columns in sections.items() if columns and stages}
    by_stage = [from_columns(title, {"Load": labels, **columns}) for title, columns in shown_sections.items()]
    return by_stage + _turns_table(report) + _replicas_table(report)


def _due_columns(stages: Sequence[Stage]) -> dict[str, list[str]]:
    """Latencies from the due time. They are shown only if requests had a schedule or waited, as a user would have."""
    lagged = any((s.figure("send_lag_ms.p99") or 0) > 0.1 * (s.figure("latency_ms.p50") or inf) for s in stages)
    if not lagged and not any(stage.load.rate for stage in stages):
        return {}
    names = {"send_lag_ms": "Send lag"} | {m.due_field: m.label for m in METRICS.values() if m.from_start}
    paths = {f"{name}\n{stat}": f"{field}.{stat}" for field, name in names.items() for stat in ("p50", "p99")}
    return filled({heading: [number(stage.figure(path)) for stage in stages] for heading, path in paths.items()})


def _slo_columns(stages: Sequence[Stage]) -> dict[str, list[str]]:
    columns = {
        objective: [next((_check(c) for c in stage.slo if c.objective == objective), DASH) for stage in stages]
        for objective in dict.fromkeys(check.objective for stage in stages for check in stage.slo)
    }
    return columns and {
        **columns,
        "Goodput\nrequests/s": [number(stage.goodput_per_s) for stage in stages],
        "Result": [wording.stage_status(stage) for stage in stages],
    }


def _check(check: SloCheck) -> str:
    if check.value is None:
        return DASH
    metric = METRICS.get(parse_objective(check.objective).metric)
    return f"{number(check.value)} {metric.unit}" if metric else share(check.value)


def limited_value(stage: Stage, objective: Objective) -> float | None:
    """The figure that an objective limits: as an SLO check of the stage has it, or else from its statistics."""
    for check in stage.slo:
        checked = parse_objective(check.objective)
        if (checked.metric, checked.statistic) == (objective.metric, objective.statistic):
            return check.value
    metric = METRICS.get(objective.metric)
    return getattr(getattr(stage, metric.field), objective.statistic or "", None) if metric else None


def _cache_columns(stages: Sequence[Stage]) -> dict[str, list[str]]:
    """The prefix cache's hits beside the most that it could have had, and how conversations ended."""
    if not any(stage.conversations or stage.cache.ideal_share or stage.cache.hit_share for stage in stages):
        return {}
    return filled(
        {
            "Cached\ninput": [share(stage.cache.hit_share) for stage in stages],
            "With an\nideal cache": [share(stage.cache.ideal_share) for stage in stages],
            "Conversations\nfinished": [number(stage.figure("conversations.finished")) for stage in stages],
            "Outgrew\nthe context": [number(stage.figure("conversations.outgrew")) for stage in stages],
            "Failed": [number(stage.figure("conversations.failed")) for stage in stages],
        }
    )


def turn_stages(report: Report) -> dict[StageLoad, Stage]:
    """For each load from light to heavy, the stage that has its figures by turn: the pooled one, or else the last."""
    stages = {stage.load: stage for stage in [*report.stages, *report.pooled] if stage.turns}
    return {load: stages[load] for load in sorted(stages, key=wording.load_order)}


def _turns_table(report: Report) -> list[Table]:
    """The turns at the capacity, or else at the heaviest load. Of many turns, evenly spaced ones are shown."""
    if not (stages := turn_stages(report)):
        return []
    stage = stages[report.capacity] if report.capacity in stages and report.capacity else [*stages.values()][-1]
    count, shown = len(stage.turns), min(len(stage.turns), _MOST_TURNS)
    turns = [stage.turns[index * (count - 1) // max(shown - 1, 1)] for index in range(shown)]
    columns = {
        "Requests": [number(turn.requests) for turn in turns],
        "Mean input\ntokens": [number(turn.mean_input_tokens and round(turn.mean_input_tokens)) for turn in turns],
        "TTFT\np50 ms": [number(turn.ttft_ms.p50 if turn.ttft_ms else None) for turn in turns],
        "TTFT\np95 ms": [number(turn.ttft_ms.p95 if turn.ttft_ms else None) for turn in turns],
        "Latency\np50 ms": [number(turn.latency_ms.p50 if turn.latency_ms else None) for turn in turns],
        "Cached\ninput": [share(turn.cached_share) for turn in turns],
        "With an\nideal cache": [share(turn.ideal_share) for turn in turns],
    }
    title = f"By turn, at {wording.load_phrase(stage.load)}"
    return [from_columns(title, {"Turn": [str(turn.turn) for turn in turns], **filled(columns)})]


def _replicas_table(report: Report) -> list[Table]:
    """Each replica at the capacity, or else at the heaviest load."""
    stages = {load: judged[-1] for load, judged in report.judged().items() if judged[-1].replicas}
    if not stages:
        return []
    stage = stages[
        report.capacity if report.capacity and report.capacity in stages else max(stages, key=wording.load_order)
    ]
    columns = {
        "Requests": [number(each.requests) for each in stage.replicas],
        "Cached\ninput": [share(each.hit_share) for each in stage.replicas],
        "Mean\nbatch": [number(each.batch_size) for each in stage.replicas],
        "Mean\nqueue": [number(each.queue_size) for each in stage.replicas],
        "GPU use\n%": [number(each.gpu_percent) for each in stage.replicas],
        "CPU use\n%": [number(each.cpu_percent) for each in stage.replicas],
    }
    numbers = [str(place) for place in range(1, len(stage.replicas) + 1)]
    return [from_columns(f"By replica, at {wording.load_phrase(stage.load)}", {"Replica": numbers, **filled(columns)})]


def bottlenecks(stages: Iterable[Stage], *, at_loads: bool = True) -> list[str]:
    """A line for each thing that limited some of these stages, with the evidence from the heaviest of them."""
    ordered, lines = sorted(stages, key=lambda stage: wording.load_order(stage.load)), []
    for kind, limited in grouped((stage.limited_by, stage) for stage in ordered if stage.limited_by).items():
        loads = list(dict.fromkeys(wording.load_label(stage.load) for stage in limited))
        where = f" at {', '.join(loads)}" if at_loads else ""
        reading = f"At {loads[-1]}:" if loads[1:] and limited[-1].limit_evidence else None
        words = [f"Limited by {BOTTLENECKS[kind]}{where}.", reading, limited[-1].limit_evidence]
        lines.append(" ".join(filter(None, [*words, limited[-1].limit_advice])))
    return lines


def footnotes(report: Report) -> list[str]:
    """One line each about the workload, the errors, the bottlenecks, the bound on speed and the start-up."""
    lines, workload = [], report.workload
    lengths = [("input", workload.avg_isl, workload.max_isl), ("output", workload.avg_osl, workload.max_osl)]
    known = [
        f"{name} {amount(mean)}" + ("" if mean == most else f" on average (max {number(most)})")
        for name, mean, most in lengths
        if mean is not None
    ]
    if known:
        lines.append(f"Tokens per request: {', '.join(known)}")
    if unmeasured := sum(stage.requests.unmeasured for stage in report.stages):
        lines.append(
            f"Steady state: {unmeasured:,} more requests kept the server loaded before and after the measured ones"
        )
    for label, stage in zip(wording.stage_labels(report), report.stages, strict=True):
        if stage.errors:
            lines.append(f"Errors at {label}: {', '.join(f'{n:,} {cause}' for cause, n in stage.errors.items())}")
    lines += bottlenecks([*report.stages, *report.pooled])
    if (of_bound := report.share_of_bound) and (fastest := report.fastest_stream()):
        lines.append(
            f"Speed of one stream: {number(fastest[1])} tokens/s at {wording.load_phrase(fastest[0])}, "
            f"{of_bound:.0%} of the bound of {number(report.server.tokens_per_s_bound)} that memory bandwidth sets"
            + (" (speculative decoding can exceed it)" if of_bound > 1 else "")
        )
    if steps := startup_steps(report):
        lines.append(f"Start-up: {', '.join(f'{name} {seconds:,.2f} s' for name, seconds in steps.items())}")
    return lines


def startup_steps(report: Report) -> dict[str, float]:
    """The seconds of each start-up step. A step under 5 ms had nothing to do, and is left out."""
    steps = {name.replace("_", " "): getattr(report.startup_s, name) for name in report.startup_s.__struct_fields__}
    return {name: seconds for name, seconds in steps.items() if seconds is not None and seconds >= 0.005}


def _cancelled_some(stage: Stage) -> bool:
    """A search cancels the requests that only closed a stage, which is of no interest."""
    return bool(stage.requests.cancelled and (not stage.valid or stage.load.rate or stage.method == "burst"))
