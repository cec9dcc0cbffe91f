"""Tells a server that had hung when its trial's time ran out from one that was only slow."""

from collections.abc import Callable
from dataclasses import replace

from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError
from txi_backend.measuring.levels import is_cut_short
from txi_backend.measuring.store.folder import RECORDS, read_records
from txi_backend.running.trial import Trial

_LEAST_SILENCE_S = 2.0
_PATIENCE_IN_A_STAGE, _PATIENCE_AFTER_THE_STAGES = 8, 32
"""As multiples of the longest request so far. A stage has at most four times the last one's load, and probes more."""


class Silence:
    """Knows when a trial last made progress."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._since = now, now()
        self._last: tuple[str, float] | None = None

    def watching(self, reporter: Reporter) -> Reporter:
        def progress(label: str, done: float, total: float | None) -> None:
            if self._last != (label, done):
                self._last, self._since = (label, done), self._now()
            reporter.progress(label, done, total)

        return replace(reporter, progress=progress)

    def check(self, trial: Trial) -> None:
        """Raise `LaunchError` if the server had been silent for far longer than a request takes."""
        stages, quiet_s, patience = trial.report.stages, self._now() - self._since, _PATIENCE_AFTER_THE_STAGES
        longest_s = max((stage.latency_ms.max / 1000 for stage in stages if stage.latency_ms), default=0)
        if not (longest_s and trial.folder):
            return
        if is_cut_short(stages[-1]):
            records = list(read_records(trial.folder / RECORDS, len(stages) - 1))
            heard_s = max((each.last_token_s or 0 if each.error else each.done_s for each in records), default=0)
            waits = [(r.sent_s, r.done_s) for r in records if r.sent_s is not None and r.done_s > heard_s]
            quiet_s = max(done for _, done in waits) - max(heard_s, min(waits)[0]) if waits else 0
            patience = _PATIENCE_IN_A_STAGE
        if quiet_s >= max(_LEAST_SILENCE_S, patience * longest_s):
            raise LaunchError(
                f"It hung: it had answered nothing for {quiet_s:.0f} s when its time ran out, and no request before "
                f"had taken more than {longest_s:.2g} s. See the server's log."
            )
