"""The page of a stress test."""

from pathlib import Path

import msgspec

from txi_backend.core.secrets import mask, mask_tree
from txi_backend.measuring.reports.document import write_document
from txi_backend.measuring.store.stress_result import StressResult
from txi_backend.measuring.wording import load_phrase


def write_stress_page(result: StressResult, out: Path) -> None:
    server = result.server
    facts = [server.engine, result.load and load_phrase(result.load), ", ".join(result.slo) or "no SLO"]
    write_document(
        out,
        "stress.html",
        script="stress.js",
        data=mask_tree(msgspec.to_builtins({"scenarios": result.scenarios, "timeline": result.timeline})),
        title=mask(server.model or server.url or "a server"),
        started=result.started_at or "",
        result=result,
        facts="; ".join(fact for fact in facts if isinstance(fact, str)),
    )
