"""Tells how a trial's server failed: it did not start, it died, or it hung."""

from txi_backend.client.calls import first_request
from txi_backend.errors import InputError, LaunchError, RequestError, TxiError
from txi_backend.measuring.checks.validity import CUT_SHORT
from txi_backend.measuring.store.folder import RECORDS, read_records
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.trial import Trial
from txi_backend.tuning import progress

ACCIDENTS = ("unknown", "busy_gpu")
"""The crashes that say nothing of a set-up, so that it gets another try."""
_LEAST_SILENCE_S = 2.0
_PATIENCE_IN_A_STAGE, _PATIENCE_AFTER_THE_STAGES = 8, 32
"""As multiples of the longest request so far. A stage has at most four times the last one's load, and probes more."""


def note_failure(entry: TuneTrial, error: TxiError, *, was_ready: bool) -> None:
    entry.reason, entry.outcome = progress.sentence(error), "pruned"
    if isinstance(error, InputError):
        return
    cause = error.cause if isinstance(error, LaunchError) else "unknown"
    entry.crash = "load" if was_ready else "start" if cause == "setup" else cause
    if entry.crash != "busy_gpu":
        entry.outcome = "crashed"


def failure_of(trial: Trial) -> TxiError | None:
    """The trial's error. A server that stopped answering for good has crashed as much as one that exited."""
    hung = (LaunchError(notice.message) for notice in trial.report.warnings if notice.code == "run_stopped")
    return trial.error or next(hung, None)


def hang_of(trial: Trial, quiet_s: float) -> LaunchError | None:
    """An error if the server of a trial that was cut short had been silent for far longer than a request takes.

    `quiet_s` is the time since the last progress, which counts if the trial was not in a stage.
    """
    stages = trial.report.stages
    if not (longest_s := max((stage.latency_ms.max / 1000 for stage in stages if stage.latency_ms), default=0)):
        return None
    patience = _PATIENCE_AFTER_THE_STAGES
    if any(notice.code == CUT_SHORT.code for notice in stages[-1].warnings):
        records = list(read_records(trial.folder / RECORDS, len(stages) - 1))
        heard_s = max((each.last_token_s or 0 if each.error else each.done_s for each in records), default=0)
        waits = [(each.sent_s, each.done_s) for each in records if each.sent_s is not None and each.done_s > heard_s]
        quiet_s = max(done for _, done in waits) - max(heard_s, min(waits)[0]) if waits else 0
        patience = _PATIENCE_IN_A_STAGE
    if quiet_s < max(_LEAST_SILENCE_S, patience * longest_s):
        return None
    return LaunchError(
        f"It hung: it had answered nothing for {quiet_s:.0f} s when its time ran out, and no request before had taken "
        f"more than {longest_s:.2g} s. See the server's log."
    )


def check_responsive(server: ReadyServer, when: str, timeout_s: float) -> None:
    """Raise `LaunchError` unless the server still answers the smallest request."""
    try:
        first_request(server.target, timeout_s)
    except RequestError as error:
        server.check_alive(when)
        raise LaunchError(f"It stopped answering {when}: {error}") from None
