"""Prepares the stored trials of a tune for its next attempt."""

from collections.abc import Sequence

from txi_backend.core.secrets import mask_tree
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.candidates import Candidates
from txi_backend.tuning.failures import ACCIDENTS


def reopen(trials: Sequence[TuneTrial], candidates: Candidates) -> None:
    """Put back the secrets that tune.json masks, and set aside the trials that deserve another try."""
    space, varied = candidates.space, candidates.varied
    given = [(key, value) for options in varied.values() for option in options for key, value in option.items()]
    for number, trial in enumerate(trials, 1):
        if not trial.number:  # Release 0.1 also sized the context for the tuned requests alone.
            trial.number = number
            trial.resolved.pop("server.max_total_tokens", None)
        for key, value in given:
            if key in trial.settings and {key: trial.settings[key]} == mask_tree({key: value}):
                trial.settings[key] = value
    # Release 0.1 let another precision be the reference, which proves nothing about it or those compared with it.
    unproven = any(trial.is_reference and space.needing_check(trial.settings) for trial in trials)
    for trial in trials:
        unfinished = trial.confirms and (trial.outcome == "pruned" or (trial.extends and not trial.shown))
        if trial.crash in ACCIDENTS or unfinished or (unproven and trial.outcome in ("measured", "rejected")):
            trial.retried, trial.is_reference = True, False
