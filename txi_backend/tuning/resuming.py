"""Prepares the stored trials of a tune for a resume."""

from collections.abc import Sequence

from txi_backend.core.secrets import mask_tree
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.failures import ACCIDENTS
from txi_backend.tuning.planner import Planner
from txi_backend.tuning.space import SearchSpace, needs_check


def reopen(trials: Sequence[TuneTrial], planner: Planner, space: SearchSpace) -> None:
    """Put back the secrets that tune.json masks, and set aside the trials that deserve another try."""
    varied = planner.varied
    given = [(key, value) for options in varied.values() for option in options for key, value in option.items()]
    for trial in trials:
        for key, value in given:
            if key in trial.settings and {key: trial.settings[key]} == mask_tree({key: value}):
                trial.settings[key] = value
    # A reference whose own answers need a check proves nothing about itself, or about those compared with it.
    unproven = any(trial.is_reference and needs_check(space.candidate_of(trial.settings)) for trial in trials)
    for trial in trials:
        unfinished = trial.confirms and (trial.outcome == "pruned" or (trial.extends and not trial.shown))
        unchecked = unproven and trial.outcome in ("measured", "rejected")
        # The same settings may now stand for another number of GPUs.
        resized = planner.pool.ids and trial.gpus and trial.gpus != planner.gpus_for(trial.settings)
        if trial.crash in ACCIDENTS or unfinished or unchecked or resized:
            trial.retried, trial.is_reference = True, False
