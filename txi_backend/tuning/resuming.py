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
    for trial in trials:
        for key, value in given:
            if key in trial.settings and {key: trial.settings[key]} == mask_tree({key: value}):
                trial.settings[key] = value
    # A reference whose own answers need a check proves nothing about itself, or about those compared with it.
    unproven = any(trial.is_reference and space.needing_check(trial.settings) for trial in trials)
    for trial in trials:
        unfinished = trial.confirms and (trial.outcome == "pruned" or (trial.extends and not trial.shown))
        if trial.crash in ACCIDENTS or unfinished or (unproven and trial.outcome in ("measured", "rejected")):
            trial.retried, trial.is_reference = True, False
