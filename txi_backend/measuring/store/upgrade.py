"""Brings a report.json or a tune.json that an earlier release wrote up to date, once, as it is loaded.

Each step knows an old file by a key that it lacks, and changes the decoded JSON. No file is rewritten. A new field
whose default is right for old files needs no step. tests/stored holds what the releases wrote.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

Json = dict[str, Any]
_Stored = TypeVar("_Stored")


def upgraded(data: bytes, kind: type[_Stored], upgrade: Callable[[Json], Json]) -> _Stored:
    msgspec.json.decode(data, type=kind)  # The steps may then rely on the types.
    return msgspec.convert(upgrade(msgspec.json.decode(data)), kind)


def upgrade_report(report: Json) -> Json:
    load, sent = (report.get("config") or {}).get("load") or {}, 0
    for stage in report.get("stages", ()):
        sent += sum(stage.get("requests", {}).get(kind, 0) for kind in ("ok", "failed", "cancelled", "unmeasured"))
        # A resumed run goes on with the prompts after these. Each request took one, and so did the warm-up.
        stage.setdefault("client", {}).setdefault("prompts_used", sent + (load.get("warmup") or 1))
    for stage in [*report.get("stages", ()), *report.get("pooled", ())]:
        if load.get("replay"):
            stage["load"].setdefault("replay", load["replay"])
        stage.setdefault("waived", _unknown_checks(stage))
    return report


def _unknown_checks(stage: Json) -> list[str]:
    """The codes of the stricter checks that came after the stage was judged. It keeps the verdict that it had."""
    lacks = {
        "less_work": "representative" not in stage,
        "slo_not_shown": any("needed" not in check for check in stage.get("slo", ())),
    }
    return [code for code, is_unknown in lacks.items() if is_unknown]


def upgrade_tune(tune: Json) -> Json:
    for number, trial in enumerate(tune.get("trials", ()), 1):
        if "number" not in trial:
            trial["number"] = number
            # That length suited only the tuned requests, and must not reach a new best.yaml.
            trial.get("resolved", {}).pop("server.max_total_tokens", None)
        for setup in filter(None, (tune.get("best"), tune.get("baseline"))):
            if setup.get("folder") == trial.get("folder"):  # Only the trials had these fields.
                setup |= {
                    name: trial[name] for name in ("shown", "answers", "agreement") if name in trial.keys() - setup
                }
    return tune
