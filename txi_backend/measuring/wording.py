"""Puts loads, runs, verdicts and warnings into the words that the terminal, the page and Markdown share."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import PurePath
from typing import Literal

from txi_backend.config.slo import VALID_SHARE, Objective, parse_objective
from txi_backend.core.display import DASH, counted, number, setting
from txi_backend.core.metrics import METRICS
from txi_backend.core.warning_table import Effect
from txi_backend.measuring.store.naming import short_names, short_values
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report, Stage, grouped, slo_verdict

SLO_WORDS = {True: "met", False: "missed", None: "unproven"}
_VERDICTS = ("run_stopped", "capacity_not_shown")  # The verdict gives these warnings' text.


def load_label(load: StageLoad) -> str:
    """A load's short name for tables: `c=8`, `u=32` for users, `5/s`, `replay x2`, or `5/s c=8` with a cap."""
    pace = f"replay x{load.replay:g}" if load.replay else f"{load.rate:g}/s" if load.rate else ""
    parts = [pace, f"c={load.concurrency}" if load.concurrency else ""]
    return " ".join(filter(None, [*parts, f"u={load.users}" if load.users else ""])) or "open"


def load_phrase(load: StageLoad) -> str:
    cap = f" (at most {load.concurrency} open)" if load.concurrency else ""
    if load.replay:
        speed = "the trace's own pace" if load.replay == 1 else f"{load.replay:g} times the trace's pace"
        return speed + (f" with at most {counted(load.users, 'user')}" if load.users else "") + cap
    if not (load.rate or load.users):
        return f"concurrency {load.concurrency}" if load.concurrency else "unlimited concurrency"
    pace = (
        load.rate
        and counted(load.rate, "conversation" if load.users or load.conversations is True else "request") + "/s"
    )
    return " with at most ".join(part for part in (pace, load.users and counted(load.users, "user")) if part) + cap


def load_order(load: StageLoad) -> tuple[float, ...]:
    """A key that sorts loads from light to heavy."""
    return load.rate or load.replay or 0, load.users or inf, load.concurrency or inf


def stage_labels(report: Report) -> list[str]:
    """A label for each stage. A load that recurs, in repeats or in a search, is numbered from its second stage."""
    labels = [load_label(stage.load) for stage in report.stages]
    return [f"{label} #{n + 1}" if (n := labels[:i].count(label)) else label for i, label in enumerate(labels)]


def model_name(report: Report) -> str:
    server = report.config.get("server") or {}
    return setting(report.server.model or server.get("model") or server.get("url") or "unknown model")


def gpu_names(report: Report) -> str:
    gpus = [str(device.get("name") or "GPU") for device in report.server.devices]
    return ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus))


def engine_name(report: Report) -> str:
    return " ".join(filter(None, [report.server.engine, report.server.version]))


def title(report: Report) -> str:
    details = ", ".join(filter(None, [engine_name(report), gpu_names(report)]))
    return model_name(report) + (f" ({details})" if details else "")


def hardware(report: Report) -> str:
    """What the server ran on, to follow the word "on"."""
    server, host = report.server, report.host
    if server.devices:
        return gpu_names(report)
    if server.gpus:
        return f"{counted(server.gpus, 'GPU')} of another machine"
    if server.on_this_host:
        return f"{host.get('cores')} CPU cores" + (f" ({host['cpu']})" if host.get("cpu") else "")
    return "the CPU of another machine" if server.gpus == 0 else "hardware that txi could not see"


def gpu_count(report: Report) -> int:
    """The GPUs of all the server's replicas. It is 0 on the CPU, and where txi could not see them."""
    return len(report.server.devices) or report.server.gpus or 0


def limits_phrase(slo: Iterable[str]) -> str:
    """An SLO in words: `TTFT p95 under 500 ms and error rate under 1%`."""
    phrases = []
    for objective in map(parse_objective, slo):
        limit, metric = objective.limit, METRICS.get(objective.metric)
        value = f"{limit:,g} {metric.unit}" if metric else f"{100 * limit:g}%"
        bounds = ("over", "at least") if objective.metric == VALID_SHARE else ("under", "at most")
        phrases.append(f"{limited_figure(objective)} {bounds[objective.inclusive]} {value}")
    return listed(phrases)


def limited_figure(objective: Objective) -> str:
    """What an objective limits: `TTFT p95`, `latency p50` or `error rate`."""
    if not (metric := METRICS.get(objective.metric)):
        return objective.metric.replace("_", " ")
    return f"{metric.label if metric.label.isupper() else metric.label.lower()} {objective.statistic}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def dollars(value: float | None) -> str:
    return DASH if value is None else f"${number(value)}"


def priced_tokens(report: Report) -> str:
    """The tokens that cost and energy are divided by."""
    return "output tokens" if job(report) == "generate" else "input tokens"


def run_labels(reports: Sequence[Report], *, short: bool = True) -> list[str]:
    """A distinct name for each run: its variant or model, or its folder where those are not distinct.

    Short names keep only what differs. The others list every setting, and do not depend on the other runs.
    """
    models = list(map(model_name, reports))
    if short and len(reports) > 1:
        variants, models = short_names([report.variant for report in reports]), short_values(models)
    else:
        variants = [", ".join(f"{k.rpartition('.')[2]}={setting(v)}" for k, v in r.variant.items()) for r in reports]
    labels = [variant if r.variant else model for variant, model, r in zip(variants, models, reports, strict=True)]
    folders = [PurePath(report.folder or "").name for report in reports]
    if len(set(labels)) == len(labels):
        return labels
    if all(folders) and len(set(folders)) == len(folders):
        return folders
    return [f"{label} ({index + 1})" for index, label in enumerate(labels)]


def job(report: Report) -> str:
    return report.server.job or ("generate" if any(stage.tokens.output for stage in report.stages) else "embed")


def pace_unit(reports: Sequence[Report]) -> tuple[str, str]:
    """The field of `Throughput` by which runs of one job are judged, and its unit."""
    if job(reports[0]) != "generate":
        return "inputs_per_s", "inputs/s"
    has_counts = any(stage.throughput.output_tokens_per_s is not None for report in reports for stage in report.stages)
    return ("output_tokens_per_s", "output tokens/s") if has_counts else ("requests_per_s", "requests/s")


def stage_status(stage: Stage) -> str:
    if not stage.valid:
        return "invalid"
    return (
        SLO_WORDS[slo_verdict([stage])]
        if stage.slo
        else {True: "ok", False: "overloaded", None: "unproven"}[slo_verdict([stage])]
    )


def searched(report: Report) -> bool:
    return bool((report.config.get("load") or {}).get("search"))


@dataclass(frozen=True)
class Verdict:
    tone: Literal["good", "warn", "bad"]
    headline: str
    detail: str
    runs_on: bool = False
    """Whether the detail continues the headline's sentence, after a comma."""


def verdict(report: Report) -> Verdict:
    def where(status: str, stages: Iterable[Stage]) -> str:
        return ", ".join(dict.fromkeys(load_phrase(s.load) for s in stages if stage_status(s) == status))

    judged = [stage for stages in report.judged().values() for stage in stages]
    notices = {n.code: n.message for n in [*(n for s in report.stages for n in s.warnings), *report.warnings]}
    slo = " and ".join(report.config.get("slo") or [])
    if report.error:
        return Verdict("bad", "Failed", report.error)
    if not report.complete and "run_stopped" in notices:
        return Verdict("bad", "Invalid", notices["run_stopped"])
    if not report.complete:
        return Verdict("bad", "Incomplete", f"The run stopped early; stages measured: {len(report.stages)}.")
    if not report.valid:
        place = f" at {invalid}" if (invalid := where("invalid", report.stages)) else ""
        return Verdict("bad", "Invalid", f"The figures{place} cannot be trusted; the warnings say why.")
    unproven = notices.get("capacity_not_shown") or (not report.capacity and notices.get("speed_changed"))
    if unproven:
        return Verdict("bad", "Capacity unproven", unproven)
    if report.capacity:
        return _capacity(report, report.capacity, notices)
    if report.slo_met is False and searched(report):
        lowest = load_phrase(min(report.by_load(), key=load_order))
        return Verdict("bad", "SLO missed", f"No load tried met {slo}. The lowest was {lowest}.")
    if report.slo_met is False:
        partly = where("met", judged) or where("unproven", judged)
        return Verdict("bad", "SLO missed at some loads" if partly else "SLO missed", _misses(judged))
    if report.slo_met:
        return Verdict("good", "SLO met", f"Every load met {slo}.")
    if where("overloaded", judged):
        return Verdict("bad", "Overloaded", _misses(judged))
    if place := where("unproven", judged):
        kept = f"The measured values keep {slo}, but that is not proven at {place}." if slo else f"At {place}:"
        return Verdict("bad", "SLO unproven" if slo else "Not the workload's mix", f"{kept} {why_unproven(judged)}")
    ok, failed = sum(s.requests.ok for s in report.stages), sum(s.requests.failed for s in report.stages)
    succeeded = "The only request" if (ok, failed) == (1, 0) else f"{ok:,} of {ok + failed:,} requests"
    return Verdict("good", "Valid", f"{succeeded} succeeded.")


def _capacity(report: Report, capacity: StageLoad, codes: Container[str]) -> Verdict:
    """A capacity is stated as a range unless the search closed in on it."""
    above, pace = report.capacity_below, report.capacity_requests_per_s
    opening = f"That is {number(pace)} requests/s, and the" if pace and pace != capacity.rate else "The"
    met = f"{opening} highest load that met {' and '.join(report.config.get('slo') or [])}."
    headline = f"Capacity: {load_phrase(capacity)}"
    if "search_bound" in codes:
        return Verdict("good", f"Capacity: at least {load_phrase(capacity)}", f"{met} No higher load was tried.")
    if above and "search_unsettled" in codes:
        detail = f"{met} No load between these two was tried."
        return Verdict(
            "warn", f"Capacity: at least {load_phrase(capacity)}, and less than {load_phrase(above)}", detail
        )
    if above and "search_invalid_above" in codes:
        detail = f"{met} The next that was tried, {load_phrase(above)}, gave no valid figures."
        return Verdict("warn", f"Capacity: at least {load_phrase(capacity)}", detail)
    missed = f" The next that was tried, {load_phrase(above)}, did not." if above else ""
    return Verdict("warn" if "speed_changed" in codes else "good", headline, met + missed)


def why_unproven(stages: Sequence[Stage]) -> str:
    """Why these stages, which missed no limit, do not prove that the SLO is met, and what would. It may be empty."""
    reasons = [n.message for stage in stages for n in stage.warnings if n.effect is Effect.UNREPRESENTATIVE][:1]
    if lacking := [(check.needed, -s.requests.ok, check.objective) for s in stages for check in s.slo if check.needed]:
        needed, fewest, objective = max(lacking)
        reasons.append(
            f"It takes {needed:,} requests to prove {objective}, and there were only {-fewest:,}. Give --requests "
            f"{needed} or a longer --duration, or loosen that limit's percentile or share."
        )
    return " ".join(reasons)


def _misses(stages: list[Stage]) -> str:
    """One sentence per limit that was missed, and one if a queue grew, naming the loads."""
    found = [(f"{check.objective} does not hold", s.load) for s in stages for check in s.slo if check.missed]
    found += [("The queue keeps growing", stage.load) for stage in stages if stage.queue_growth]
    loads = grouped((what, load_phrase(load)) for what, load in found)
    return " ".join(f"{what} at {', '.join(dict.fromkeys(where))}." for what, where in loads.items())


def warnings(report: Report) -> list[str]:
    """The run's warnings, then each kind of stage warning once. The wording of an invalid stage is preferred."""
    stages = sorted(zip(stage_labels(report), report.stages, strict=True), key=lambda pair: pair[1].valid)
    kinds = grouped((notice.code, (label, notice.message)) for label, stage in stages for notice in stage.warnings)
    # The run's list may repeat a stage's warning behind a prefix.
    raised = tuple(text for found in kinds.values() for _, text in found)
    lines = [n.message for n in report.warnings if not n.message.endswith(raised) and n.code not in _VERDICTS]
    for found in kinds.values():
        by_stage = grouped(found)  # One stage may have several messages of a kind.
        shown = max(by_stage.values(), key=len)
        same = ", ".join(label for label, texts in by_stage.items() if texts == shown)
        others = ", ".join(label for label, texts in by_stage.items() if texts != shown)
        lines.append(f"{same}: {' '.join(shown)}" + (f" (Likewise at {others}.)" if others else ""))
    return list(dict.fromkeys(lines))
