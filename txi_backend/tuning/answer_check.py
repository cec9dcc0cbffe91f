"""Checks that a set-up gives the answers of the reference, which is the first set-up that ran."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from txi_backend.api.answers import concurrency_of, has_random_weights, judge_candidate, record_reference
from txi_backend.api.ready_server import ReadyServer
from txi_backend.api.trial import Trial
from txi_backend.client.quality.recording import Recording
from txi_backend.core.files import write_atomically
from txi_backend.core.types import Notice, Reporter
from txi_backend.core.verification import PROBES
from txi_backend.errors import InputError
from txi_backend.measuring.results import Report
from txi_backend.measuring.tune_result import TuneTrial
from txi_backend.tuning.progress import label
from txi_backend.tuning.space import Choice, Space

RECORDING = "reference.json"
_FEWEST_PROBES = 40
_TOKENS_PER_PROBE = 80
_UNCHECKED = Notice(
    "answers_not_checked",
    "With random weights txi cannot judge the answers, so set-ups were compared by speed alone. Before you deploy "
    "one, run `txi verify` with the real weights.",
)


class AnswerCheck:
    def __init__(self, space: Space, root: Path, reporter: Reporter, tolerance: float, *, exact: bool) -> None:
        self._space, self._root, self._reporter, self._tolerance, self._exact = space, root, reporter, tolerance, exact

    def check(
        self, entry: TuneTrial, trial: Trial, server: ReadyServer, earlier: Sequence[TuneTrial], seconds: float
    ) -> Notice | None:
        """Record the reference, or judge this trial against it and reject it if it differs. Returns any warning.

        `seconds` is about how long the recording should take.
        """
        affecting = self._space.affecting_answers
        run = trial.variant.run_for(server.target.job)
        reference = next((each for each in earlier if each.is_reference), None)
        if has_random_weights(server):
            return _UNCHECKED if affecting(entry.settings) else None
        if not reference:
            if self._has_doubtful_axes():
                recording = record_reference(server, run, self._reporter, probes=_affordable(trial.report, seconds))
                write_atomically(self._root / RECORDING, msgspec.json.encode(recording))
                entry.is_reference = True
            message = (
                f"The default did not run, so its answers are unknown. {label(entry.settings)} is the reference, and "
                "is itself unverified: check it with `txi verify` where the default can run."
            )
            return Notice("other_reference", message) if affecting(entry.settings) else None
        for twin in earlier:
            passed = twin.is_reference or (twin.answers and twin.outcome == "measured")
            if passed and affecting(twin.settings) == affecting(entry.settings):
                entry.answers, entry.agreement = twin.answers, twin.agreement
                return None
        at_once = max(concurrency_of(run), (entry.capacity and entry.capacity.concurrency) or 0)
        found = trial.report.verification = judge_candidate(
            self._recording(), server, self._reporter, tolerance=self._tolerance, concurrency=at_once, run=run
        )
        entry.answers, entry.agreement = found.verdict, found.agreement
        if not found.verdict:
            entry.outcome, entry.reason = "rejected", f"Its answers could not be judged. {found.reason}"
        elif not found.passed:
            entry.outcome, entry.reason = "rejected", f"Its answers are different. {found.reason}"
        elif self._exact and found.verdict != "same":
            entry.outcome, entry.reason = (
                "rejected",
                f"Its answers are only close, and --exact was given. {found.reason}",
            )
        return None

    def _has_doubtful_axes(self) -> bool:
        axes = (*self._space.shared, *(axis for own in self._space.engines.values() for axis in own))
        settings = {axis.key: 0 for axis in axes if not isinstance(axis, Choice) or axis.options}
        return bool(self._space.affecting_answers(settings))

    def _recording(self) -> Recording:
        try:
            return msgspec.json.decode((self._root / RECORDING).read_bytes(), type=Recording)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"cannot read {self._root / RECORDING} ({error}); tune again without --resume") from None


def _affordable(report: Report, seconds: float) -> int:
    """How many probes this server answers in the time. A slow one gets fewer, but always enough for a verdict."""
    paces = [
        (each.throughput.input_tokens_per_s or 0) + (each.throughput.output_tokens_per_s or 0) for each in report.stages
    ]
    return min(max(int(max(paces, default=0) * seconds / _TOKENS_PER_PROBE), _FEWEST_PROBES), PROBES)
