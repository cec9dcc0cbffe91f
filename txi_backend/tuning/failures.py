"""Tells how a trial's server failed: it did not start, it died, or it hung."""

from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.running.trial import Trial
from txi_backend.tuning import wording

ACCIDENTS = ("unknown", "busy_gpu")
"""The crashes that say nothing of a set-up, so that it gets another try."""


def note_failure(trial: TuneTrial, error: TxiError, *, was_ready: bool) -> None:
    trial.reason, trial.outcome = wording.sentence(error), "pruned"
    if isinstance(error, InputError):
        return
    cause = error.cause if isinstance(error, LaunchError) else "unknown"
    trial.crash = "load" if was_ready else "start" if cause == "setup" else cause
    if trial.crash != "busy_gpu":
        trial.outcome = "crashed"


def failure_of(trial: Trial) -> TxiError | None:
    """The trial's error. A server that stopped answering for good has crashed as much as one that exited."""
    hung = (LaunchError(notice.message) for notice in trial.report.warnings if notice.code == "run_stopped")
    return trial.error or next(hung, None)
