"""The result of comparing two servers' answers, as `txi verify --json` and report.json hold it."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from txi_backend.config.given import TOLERANCE

PROBES = 96
FEWEST_PROBES = 24
"""Fewer probes than this never pass."""
RANDOM_WEIGHTS = "txi cannot judge a model with random weights, since its answers mean nothing."


class Agreement(Struct):
    """The agreement on one part of the probes, with its 95% interval."""

    probes: int
    positions: int
    """How many tokens, neighbours, pairs or labels were compared."""
    agreement: float
    low: float
    high: float
    noise_floor: float | None = None
    input_tokens: int | None = None
    """The length of the longest input, if the reference counted it."""
    output_tokens: int | None = None
    """For whole replies, the length of the longest."""


class Figure(Struct):
    """A mean over the probes, with its 95% interval."""

    value: float
    low: float
    high: float


class TaskScore(Struct):
    """How many of the tasks with a known answer each side got right."""

    asked: int = 0
    reference: int = 0
    candidate: int = 0


class Example(Struct):
    """A probe on which the sides differ. Both answers begin with `shared`."""

    prompt: str
    shared: str
    reference: str
    candidate: str


class Verification(Struct):
    verdict: Literal["same", "close", "different"] | None = None
    """None if txi cannot judge."""
    reason: str = ""
    agreement: float | None = None
    low: float | None = None
    high: float | None = None
    noise_floor: float | None = None
    """The agreement of the reference with itself."""
    probes: int = 0
    """How many probes both sides answered, apart from `whole_replies`."""
    failed: int = 0
    """How many probes the reference answered and the candidate failed."""
    tolerance: float = TOLERANCE
    job: str | None = None
    concurrency: int | None = None
    by_length: dict[str, Agreement] = {}
    figures: dict[str, Figure] = {}
    """Those that apply of `identical`, `kl_divergence`, `cosine`, `length_ratio` and `same_best`."""
    tasks: dict[str, TaskScore] = {}
    worst: list[Example] = []
    notes: list[str] = []
    is_reference: bool = False
    """Whether this is the variant of a matrix that the others were compared with."""
    whole_replies: Agreement | None = None
    """The agreement in replies that were asked for as the workload asks, at its full lengths."""
    ruined: int = 0
    """How many of the candidate's answers are ruined, if that is more than chance explains."""

    @property
    def passed(self) -> bool:
        """Whether `txi verify` would exit 0."""
        return self.verdict in ("same", "close")

    @property
    def summary(self) -> str:
        """The result in a few words, for a table."""
        if not self.verdict:
            return "not judged"
        if self.ruined and not self.is_reference:
            return f"{self.verdict}, {self.ruined} ruined"
        return "reference" if self.is_reference else f"{self.verdict}, {self.agreement or 0:.1%}"

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))
