"""What a tune says while it runs, and the sentence that each trial keeps as its reason."""

from collections.abc import Sequence

from txi_backend.core.display import number, setting
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import Reporter
from txi_backend.errors import TxiError
from txi_backend.measuring.checks.bottleneck import BOTTLENECKS
from txi_backend.measuring.store.results import Stage
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.measuring.wording import load_phrase
from txi_backend.tuning.candidates import Candidates
from txi_backend.tuning.proposals import leaders
from txi_backend.tuning.space import Choice, Settings


def minutes(seconds: float) -> str:
    whole = max(round(seconds), 0)
    return "".join(f"{count}{unit}" for count, unit in ((whole // 60, "m"), (whole % 60, "s")) if count) or "0s"


def label(settings: Settings) -> str:
    settings = mask_tree(settings)
    names = (key.removeprefix("server.").removeprefix("engine_args.") for key in settings)
    return (
        " ".join(f"{name}={setting(value)}" for name, value in zip(names, settings.values(), strict=True)) or "default"
    )


def announce(result: TuneResult, candidates: Candidates, reporter: Reporter) -> None:
    """Say what may change, and what may be downloaded or pulled, before any of it is."""
    place = f", into {result.folder}" if result.folder else ""
    verb = f"Going on after trial {len(result.trials)}, tuning" if result.trials else "Tuning"
    reporter.say(f"{verb} {result.model} for {result.objective} within {minutes(result.budget_s or 0)}{place}")
    for line in candidates.baseline.launch.notes:
        reporter.say(line)
    axes = (axis for axis in candidates.space.axes(None) if (axis.options if isinstance(axis, Choice) else axis.values))
    keys = ", ".join(dict.fromkeys(axis.key.removeprefix("server.") for axis in axes))
    reporter.say(f"It may change: {keys}." if keys else "Every setting is fixed, so only the default is measured.")
    fetched = candidates.to_fetch()
    reporter.say(
        f"It may download, within the budget: {'; '.join(fetched)}." if fetched else "Nothing needs to be downloaded."
    )


def sentence(error: TxiError) -> str:
    """An error as a trial's reason: without the log, which is in the trial's folder."""
    text = " ".join(str(error).partition("\n  End of the server log")[0].split())
    return text if text.endswith(".") else f"{text}."


def finding(trial: TuneTrial, stage: Stage | None, unit: str) -> str:
    """What a trial's measurement showed. `stage` is the one at its capacity, or else the nearest miss."""
    if not stage:
        return "No load was measured."
    limit = f", limited by {BOTTLENECKS[trial.limited_by]}" if trial.limited_by else ""
    dropped = " It cannot beat the best so far, so its search was ended." * trial.dropped
    if trial.capacity:
        return f"{number(trial.throughput)} {unit} at {load_phrase(trial.capacity)}{limit}.{dropped}"
    if missed := [check.objective for check in stage.slo if check.missed]:
        return f"It missed {' and '.join(missed)} at {load_phrase(stage.load)}{limit}.{dropped}"
    cause = stage.warnings[0].message if stage.warnings and not stage.valid else "Its queue kept growing."
    return f"It failed at {load_phrase(stage.load)}. {cause}{dropped}"


def outcome_lines(trial: TuneTrial, trials: Sequence[TuneTrial], unit: str) -> list[str]:
    """What to say when a trial has ended. One that was never launched has no heading yet."""
    lines = [] if trial.engine else [f"[{trial.number}] {label(trial.settings)}"]
    outcome = "" if trial.outcome == "measured" else f"{trial.outcome.capitalize()}: "
    judged = trial.outcome == "measured" and trial.answers and not trial.confirms
    answers = f" Its answers are {'close' if trial.answers == 'close' else 'the same'}." if judged else ""
    lines.append(f"    {outcome}{trial.reason}{answers}")
    if trial.engine and not trial.confirms and (line := _standing(trials, unit)):
        lines.append(f"    {line}")
    return lines


def _standing(trials: Sequence[TuneTrial], unit: str) -> str | None:
    """The line about the best set-up so far."""
    chain = [trial for trial in leaders(trials) if trial.score]
    if not chain:
        return None
    first, best = chain[0], chain[-1]
    gain = f" ({(best.score or 0) / (first.score or 1) - 1:+.0%})" if best.settings and not first.settings else ""
    return f"Best so far: {label(best.settings)}, {number(best.score)} {unit}{gain}"
