"""Says up to which load speculation pays, from a set-up that was measured with it and without it."""

from collections.abc import Sequence

import numpy as np

from txi_backend.core.display import number
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.wording import label

_KEYS = ("server.speculation", "server.speculate")
_POINTS = 64
_LEAST_ACCEPTED = 1.1
_LOADS = {"concurrency": "concurrency {}", "users": "{} users", "rate": "{} requests/s"}


def bound_estimate(trial: TuneTrial, earlier: Sequence[TuneTrial]) -> None:
    """Speculation cannot multiply the speed by more than its accepted length, so any gain beyond that is noise."""
    rest = {key: value for key, value in trial.settings.items() if key not in _KEYS}
    plain = [each.estimate for each in earlier if each.settings == rest and each.estimate and not each.cut_short]
    if rest != trial.settings and plain and trial.estimate and trial.accepted_length:
        trial.estimate = min(trial.estimate, max(plain) * trial.accepted_length)


def about_speculation(trials: Sequence[TuneTrial], noise: float, by: str) -> str | None:
    """A sentence or two on the fastest set-up that speculated. `by` names the unit of the loads."""
    whole = [trial for trial in trials if trial.outcome == "measured" and trial.ms_per_token and not trial.confirms]
    for trial in sorted(whole, key=lambda each: (each.repeats, -(each.estimate or 0))):
        own = {key: value for key, value in trial.settings.items() if key in _KEYS}
        rest = {key: value for key, value in trial.settings.items() if key not in _KEYS}
        twin = next((each for each in whole if own and each.settings == rest), None)
        if twin and (gains := _gains(trial, twin)):
            accepted = f", which gave {number(trial.accepted_length)} tokens per step," if trial.accepted_length else ""
            method = label(own).removeprefix("speculation=")
            verdict = _verdict(gains, 1.5 * noise, _LOADS[by])
            if (trial.accepted_length or _LEAST_ACCEPTED) < _LEAST_ACCEPTED:
                verdict = "does not pay on this text: hardly any of its guesses were accepted."
            return f"Speculation ({method}){accepted} {verdict}"
    return None


def _gains(trial: TuneTrial, twin: TuneTrial) -> list[tuple[float, float]]:
    """By how much replies came faster across the loads that both measurements cover."""
    own, plain = np.array(trial.ms_per_token).T, np.array(twin.ms_per_token).T
    least, most = max(own[0, 0], plain[0, 0]), min(own[0, -1], plain[0, -1])
    loads = np.geomspace(least, most, _POINTS if least <= most else 0)
    gains = np.interp(loads, plain[0], plain[1]) / np.interp(loads, own[0], own[1]) - 1
    return list(zip(loads.tolist(), gains.tolist(), strict=True))


def _verdict(gains: list[tuple[float, float]], least: float, load: str) -> str:
    def at(value: float, gain: float) -> str:
        return f"{abs(gain):.0%} {'faster' if gain >= 0 else 'slower'} at {load.format(f'{value:.3g}')}"

    figures = "replies were " + " and ".join(dict.fromkeys((at(*gains[0]), at(*gains[-1]))))
    if all(gain <= least for _, gain in gains):
        return f"does not pay on this text: {figures}."
    if gains[-1][1] > least:
        return f"pays up to the highest load that was compared: {figures}."
    ends = max(value for value, gain in gains if gain > least)
    return f"pays up to about {load.format(f'{ends:.2g}' if ends < 1 else round(ends))}: {figures}."
