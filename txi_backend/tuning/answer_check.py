"""Checks that a set-up gives the answers of the reference: the first set-up that ran the model as it is."""

from collections.abc import Sequence
from math import inf
from pathlib import Path

from txi_backend.answers.storage import load_recording, save_recording
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.folder import RECORDS, read_records
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.measuring.store.verification import PROBES
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.reference_answers import concurrency_of, has_random_weights, judge_candidate, record_reference
from txi_backend.running.trial import Trial
from txi_backend.tuning.space import STEP_TOKENS, Choice, Ladder, Space

RECORDING = "reference.json"
_FEWEST_PROBES = 40
_TOKENS_PER_PROBE = 80


class AnswerCheck:
    def __init__(self, space: Space, root: Path, reporter: Reporter, tolerance: float, *, exact: bool) -> None:
        self._space, self._root, self._reporter, self._tolerance, self._exact = space, root, reporter, tolerance, exact

    def check(
        self, entry: TuneTrial, trial: Trial, server: ReadyServer, earlier: Sequence[TuneTrial], seconds: float
    ) -> None:
        """Record the reference, or judge this trial against it. It is rejected if it differs, or lacks a needed check.

        `seconds` is about how long the recording should take.
        """
        run, random = trial.variant.run_for(server.target.job), has_random_weights(server)
        if random or not any(each.is_reference for each in earlier):
            if self._space.needing_check(entry.settings):
                why = "the weights are random" if random else "no set-up ran the model as it is"
                entry.outcome, entry.answers = "rejected", "unchecked"
                entry.reason = f"Its answers could not be checked, since {why}."
            elif not (random or entry.confirms) and self._has_doubtful_axes(_longest_input(trial)):
                recording = record_reference(server, run, self._reporter, probes=_affordable(trial.report, seconds))
                save_recording(self._root / RECORDING, recording)
                entry.is_reference = True
                for each in earlier:
                    each.retried = each.retried or each.answers == "unchecked"
            return
        if self._inherits(entry, earlier, _longest_input(trial)):
            return
        at_once = max(concurrency_of(run), (entry.capacity and entry.capacity.concurrency) or 0)
        recording = load_recording(self._root / RECORDING)
        found = trial.report.verification = judge_candidate(
            recording, server, self._reporter, tolerance=self._tolerance, concurrency=at_once, run=run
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

    def _inherits(self, entry: TuneTrial, earlier: Sequence[TuneTrial], longest: float) -> bool:
        """Whether an earlier check covers this set-up. If so, it gets that verdict.

        Some engines cut an input that one step cannot hold, and need not show that in their counts. So a set-up that
        may win is checked again if its step is shorter than the longest input, and than any that passed.
        """
        affecting = self._space.affecting_answers
        passed = (each for each in earlier if each.is_reference or (each.answers and each.outcome == "measured"))
        twins = [each for each in passed if affecting(each.settings) == affecting(entry.settings)]
        for twin in twins:
            if (entry.settings.get(STEP_TOKENS) or inf) >= min(twin.settings.get(STEP_TOKENS) or inf, longest):
                entry.answers, entry.agreement = twin.answers, twin.agreement
                return True
        return bool(twins) and (entry.dropped or not entry.score)

    def _has_doubtful_axes(self, longest: float) -> bool:
        axes = (*self._space.shared, *(axis for own in self._space.engines.values() for axis in own))
        settings = {axis.key: 0 for axis in axes if not isinstance(axis, Choice) or axis.options}
        steps = (rung for axis in axes if isinstance(axis, Ladder) and axis.key == STEP_TOKENS for rung in axis.rungs)
        return bool(self._space.affecting_answers(settings)) or min(steps, default=inf) < longest


def _longest_input(trial: Trial) -> float:
    records = read_records(trial.folder / RECORDS)
    return max(
        ((each.asked_input_tokens or each.input_tokens or 0) / (each.inputs or 1) for each in records), default=0
    )


def _affordable(report: Report, seconds: float) -> int:
    """How many probes this server answers in the time. A slow one gets fewer, but always enough for a verdict."""
    paces = [
        (each.throughput.input_tokens_per_s or 0) + (each.throughput.output_tokens_per_s or 0) for each in report.stages
    ]
    return min(max(int(max(paces, default=0) * seconds / _TOKENS_PER_PROBE), _FEWEST_PROBES), PROBES)
