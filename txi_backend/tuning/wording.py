"""The words for set-ups, times and findings, and the sentence that each trial keeps as its reason."""

from txi_backend.core.display import number, setting
from txi_backend.core.secrets import mask_tree
from txi_backend.errors import TxiError
from txi_backend.measuring.checks.bottleneck import BOTTLENECKS
from txi_backend.measuring.store.results import Stage
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial, telling
from txi_backend.measuring.wording import load_phrase
from txi_backend.tuning.space import Settings


def minutes(seconds: float) -> str:
    whole = max(round(seconds), 0)
    return "".join(f"{count}{unit}" for count, unit in ((whole // 60, "m"), (whole % 60, "s")) if count) or "0s"


def label(settings: Settings) -> str:
    shown = mask_tree(telling(settings)).items()
    names = (key.removeprefix("server.").removeprefix("engine_args.").removeprefix("environment.") for key, _ in shown)
    return " ".join(f"{name}={setting(value)}" for name, (_, value) in zip(names, shown, strict=True)) or "default"


def sentence(error: TxiError) -> str:
    """An error as a trial's reason: without the log, which is in the trial's folder."""
    text = " ".join(str(error).partition("\n  End of the server log")[0].split())
    return text if text.endswith(".") else f"{text}."


def finding(trial: TuneTrial, stage: Stage | None, result: TuneResult) -> str:
    """What a trial's measurement showed. `stage` is the one at its capacity, or else the nearest miss."""
    if not stage:
        return "No load was measured."
    limit = f", limited by {BOTTLENECKS[trial.limited_by]}" if trial.limited_by else ""
    dropped = " It is well behind the best so far, so it was measured no further." * trial.dropped
    if trial.capacity:
        gpus = f" on {trial.gpus} GPUs" if trial.gpus > 1 else ""
        pace = f"{number(trial.throughput)} {result.throughput_unit}{gpus}"
        return f"{pace} at {load_phrase(trial.capacity)}{limit}.{dropped}"
    if missed := [check.objective for check in stage.slo if check.missed]:
        return f"It missed {' and '.join(missed)} at {load_phrase(stage.load)}{limit}.{dropped}"
    cause = stage.warnings[0].message if stage.warnings and not stage.valid else "Its queue kept growing."
    return f"It failed at {load_phrase(stage.load)}. {cause}{dropped}"
