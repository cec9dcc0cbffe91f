"""The schema of stress.json, format 1. Times are seconds from the start of the stress test."""

from typing import Any

import msgspec
from msgspec import Struct, field

from txi_backend.core.types import Notice
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import FORMAT, ServerFacts

STRESS = "stress.json"


class Scenario(Struct):
    name: str
    passed: bool | None
    """None if it was skipped. The evidence then says why."""
    evidence: str
    advice: str | None = None
    """What would mend a failure, or let a skipped scenario be judged."""
    settings: dict[str, Any] = {}
    """The settings that would mend it, by dotted name, where txi can work them out."""
    start_s: float = 0.0
    seconds: float = 0.0

    @property
    def outcome(self) -> str:
        return {True: "passed", False: "failed", None: "skipped"}[self.passed]


class SentStage(Struct):
    """A stage of requests.jsonl, whose times count from `start_s`. Stages may overlap."""

    stage: int
    load: StageLoad
    start_s: float


class Slice(Struct, omit_defaults=True):
    """The requests that ended in a span of time, and the last readings in it."""

    start_s: float
    seconds: float
    ok: int = 0
    refused: int = 0
    failed: int = 0
    hung_up: int = 0
    mean_latency_ms: float | None = None
    max_latency_ms: float | None = None
    engine_requests: float | None = None
    """What the engine says that it runs and queues."""
    memory_bytes: float | None = None


class StressResult(Struct, kw_only=True):
    format: int = FORMAT
    passed: bool = False
    """Whether the test reached its end, no scenario failed, and at least one passed."""
    scenarios: list[Scenario] = []
    summary: str = ""
    load: StageLoad | None = None
    slo: list[str] = []
    server: ServerFacts = field(default_factory=ServerFacts)
    settings: dict[str, Any] = {}
    """The settings that a tune had to add for its winner to pass."""
    warnings: list[Notice] = []
    launches: int = 0
    error: str | None = None
    """Why the server did not start."""
    started_at: str | None = None
    folder: str | None = None
    stages: list[SentStage] = []
    timeline: list[Slice] = []

    @property
    def failed(self) -> list[Scenario]:
        return [scenario for scenario in self.scenarios if scenario.passed is False]

    def to_dict(self) -> dict[str, Any]:
        """The contents of stress.json."""
        return dict(msgspec.to_builtins(self))

    def __repr__(self) -> str:
        return f"<StressResult: {self.summary}>"
