"""The loop of a benchmark: runs its trials one after another, each as its config says."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from txi_backend.answers.checker import AnswerCheck
from txi_backend.core.deadline import NEVER
from txi_backend.core.types import Reporter
from txi_backend.measuring.search import Search
from txi_backend.measuring.steps import Sweep
from txi_backend.running.runner import run_trial
from txi_backend.running.sizing import size_fleet
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial


def run_in_turn(
    trials: Sequence[Trial],
    servers: Servers,
    reporter: Reporter,
    finished: Callable[[Trial], None],
    answers: Mapping[Path | None, AnswerCheck],
) -> None:
    """Run each trial, and show it to `finished`. `answers` are keyed by the trials' folders."""
    with servers:
        for trial in trials:
            try:
                if not trial.report.complete:
                    loads = Search() if trial.run.load.search else Sweep()
                    run_trial(trial, loads, servers, NEVER, reporter, answers.get(trial.folder))
                elif trial.variant.settings:
                    reporter.say(f"Already done: {trial.variant.label}")
                if not (trial.report.sizing and trial.report.sizing.confirmed):
                    # A matrix confirms only its winner's fleet, at the end.
                    size_fleet(trial, servers, NEVER, reporter, confirm=not trial.variant.settings)
            finally:
                if trial.has_result:
                    finished(trial)
