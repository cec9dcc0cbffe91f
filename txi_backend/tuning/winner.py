"""Names the winner, and says in words what was shown of it and what was left open."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from txi_backend.core.display import number
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import Notice
from txi_backend.measuring.compare.ranking import its_limits
from txi_backend.measuring.store.naming import described
from txi_backend.measuring.store.tune_result import Contribution, Gain, Setup, TuneResult, TuneTrial, telling
from txi_backend.measuring.wording import load_order, load_phrase
from txi_backend.tuning.confirmation import FEWEST_PAIRS, MOST_PAIRS, Comparison, challenger, compare, winner_of
from txi_backend.tuning.ranking import Ranked, counted, is_oversized, leader_of, noise_of, ranking_of, steps_to
from txi_backend.tuning.space import Settings
from txi_backend.tuning.speculation import about_speculation

_MOST_NAMED = 4
_CROWDED = "It has run only beside other trials; --resume runs it alone."


def decide(result: TuneResult) -> None:
    """Set the result's winner, gain and verdict from its trials so far."""
    trials = counted(result.trials)
    default = _default(trials)
    # A default that was cut short is still the best so far, if it is all there is.
    stand_in = default if default and default.cut_short and default.outcome == "measured" and default.score else None
    winner, left_open = winner_of(trials) or stand_in, _left_open(result, trials)
    result.baseline = _setup([default]) if default else None
    result.best, result.gain, result.confirmed, result.contributions = None, Gain(), False, []
    if not winner:
        result.verdict = " ".join([_nothing_found(result, trials, is_open=bool(left_open)), *left_open])
        return
    launches, leader = [winner], challenger(trials) or winner
    if default and default.score and default.outcome != "rejected" and leader.settings:
        found = compare(trials, default, leader)
        result.baseline, launches = _setup(found.before), found.after if winner.settings else found.before
        opening = _compared(result, found, trials)
        if not winner.settings:
            opening = f"The default stays{' for now' * bool(left_open)}. {opening}"
    elif winner.settings:
        opening = f"The default {_fate(default)}, so there is no gain to state."
    elif left_open or not any(trial.settings and trial.outcome == "measured" for trial in trials):
        opening = "The default leads so far: no other set-up has been shown to do the same work faster."
    else:
        opening = "The default is as good as any other set-up that was measured and kept the answers."
    own = [each for each in trials if each.settings == winner.settings and each.shown and each.outcome == "measured"]
    # Figures from a launch that had the machine to itself come first.
    proven = [each for each in launches if each.shown and each.confirms] or sorted(own, key=lambda t: t.alone)[-1:]
    best = result.best = _setup(launches if proven and proven[0] in launches else proven or launches or [winner])
    fresh = [t for t in trials if t.confirms and t.settings == winner.settings and t.outcome == "measured"]
    lowered = []
    if fresh and _refutes(fresh[-1], best, trials) and best.capacity:
        lowered = [
            f"These figures are its last launch's, which did not hold an earlier one's {load_phrase(best.capacity)}."
        ]
        best, was_shown = _setup(fresh[-1:]), best.shown
        result.best, best.shown = best, best.shown or was_shown  # What proved a load proves a lighter one.
    # A launch that had no time to try a lighter load still has an estimate.
    contradicted = any(t.slo_use and not (t.score or t.estimate or t.cut_short) for t in fresh[-1:])
    best.shown = best.shown and not contradicted
    if not winner.settings:
        result.baseline, result.gain = best, Gain(0.0, 0.0, 0.0)
    ranked = ranking_of(trials)
    if winner.settings:
        steps: list[Ranked | None] = [*steps_to(next(s for s in ranked if s.settings == winner.settings), ranked)]
        steps = steps if steps[0] and not steps[0].settings else [None, *steps]
        result.contributions = [_contribution(before, after) for before, after in pairwise(steps) if after]
    load = best.capacity
    by = "rate" if load and load.rate else "users" if load and load.users else "concurrency"
    speculation = about_speculation(trials, noise_of(ranked), by)
    crowded = [_CROWDED] * (not any(each.alone for each in trials if each.folder == best.folder))
    about = _about(best, [*lowered, *left_open], contradicted=contradicted)
    result.verdict = " ".join([opening, *about, *crowded, *filter(None, [_too_large(winner, ranked), speculation])])


def _refutes(last: TuneTrial, best: Setup, trials: Sequence[TuneTrial]) -> bool:
    """Whether the winner's last launch missed the SLO at a load that only the search had shown it to hold."""
    if not (last.capacity and last.missed_at and best.capacity):
        return False
    is_from_search = any(trial.folder == best.folder and not trial.confirms for trial in trials)
    return is_from_search and load_order(last.missed_at) <= load_order(best.capacity)


def _too_large(winner: TuneTrial, ranked: Sequence[Ranked]) -> str | None:
    for each in ranked:
        if each.may_win and is_oversized(each.trial, winner) and (each.trial.score or 0) > (winner.score or 0):
            needs = f"{each.trial.target_gpus} GPUs for the target, and the winner {winner.target_gpus}"
            return f"{_name(each.settings)} does more per GPU, but would need {needs}."
    return None


def _default(trials: Sequence[TuneTrial]) -> TuneTrial | None:
    """The default's trial. A resume that learned nothing about it leaves an earlier one standing."""

    def told(trial: TuneTrial) -> int:
        if trial.cut_short:
            return 2 if trial.score else 0
        return 1 if trial.crash in ("unknown", "busy_gpu") else 3

    return max((trial for trial in reversed(trials) if not (trial.settings or trial.confirms)), key=told, default=None)


def _fate(default: TuneTrial | None) -> str:
    if not default or default.cut_short or default.crash == "busy_gpu":
        return "was not measured"
    fates = {"crashed": "crashed", "pruned": "cannot run", "rejected": "did not do the same work"}
    return fates.get(default.outcome, "missed the SLO even at the lowest load")


def _compared(result: TuneResult, found: Comparison, trials: Sequence[TuneTrial]) -> str:
    """Set the gain, and return the sentences about it."""
    gain, pairs = found.gain, found.pairs
    if gain.value is None:
        return "When its best rival was launched again, it missed the SLO at every load."
    result.gain, result.confirmed = gain, found.confirmed
    interval = "" if gain.low is None or gain.high is None else f" (95% interval {gain.low:+.0%} to {gain.high:+.0%})"
    launches = f"{pairs} fresh launch{'es' * (pairs > 1)} of each" if pairs else "one launch of each during the search"
    if found.confirmed:
        unit = result.score_unit.removeprefix("million ")
        return f"It gives {gain.value:.0%} more {unit} than the default{interval}, confirmed in {launches}."
    figures = f"{gain.value:+.0%}{interval}, in {launches}"
    if any(trial.estimate and not trial.confirms for trial in (*found.before, *found.after)):
        figures += ", with both capacities estimated at the SLO's limit"  # The ranking has the loads that were held.
    if not challenger(trials):
        failed = any(trial.outcome in ("crashed", "rejected") and not trial.settings for trial in trials)
        return f"The default {'failed' if failed else 'was cut short'}. Against its best load, this measured {figures}."
    if pairs < FEWEST_PAIRS:
        advice = "So few launches cannot tell a gain from noise; --resume launches both set-ups again."
    else:
        advice = "That may be noise; " + ("--resume adds launches." if pairs < MOST_PAIRS else "try a quieter machine.")
    if found.keeps_default:
        return f"Its best rival measured {figures}." + (f" {advice}" if gain.value > 0 else "")
    return f"The gain is not confirmed: it measured {figures}. {advice}"


def _about(best: Setup, left_open: list[str], *, contradicted: bool) -> Iterator[str]:
    if best.capacity:
        yield from its_limits(best.capacity, best.missed_at, best.context_tokens)
    if contradicted:
        yield "In its last launch it missed the SLO at every load, so do not rely on it; --resume launches it again."
    elif not best.shown:
        yield "It kept the limits, but did not run for long enough to prove the SLO; --resume runs it for longer."
    yield from left_open
    if best.answers == "close":
        yield f"The winner's answers are close to the reference's, not the same: {best.agreement or 0:.1%} agree."


def _left_open(result: TuneResult, trials: Sequence[TuneTrial]) -> list[str]:
    """Sentences on the set-ups that might have won, had they been measured to the end or been checked."""
    searched = [trial for trial in trials if trial.settings and not trial.confirms]
    settled = [trial.settings for trial in searched if not (trial.cut_short or trial.crash == "busy_gpu")]
    leader = leader_of(ranking_of(trials))
    top = leader.score / leader.trial.pool_share if leader else 0
    lines, waiting = [], list(result.untried)
    for trial in searched:
        ahead, reached = (trial.score or 0) > top, f"{number(trial.score)} {result.score_unit}"
        if trial.answers == "unchecked" and trial.outcome == "rejected" and ahead:
            lines.append(
                f"{_name(trial.settings)} reached {reached}, but cannot win, since its answers could not be checked. "
                "If you accept them as they are, set that yourself and tune again."
            )
        elif trial.settings not in settled and ahead:
            lines.append(f"{_name(trial.settings)} was ahead, with {reached}, when it was cut short.")
        elif trial.settings not in settled and trial.settings not in waiting:
            waiting.insert(0, trial.settings)
    if waiting:
        more = f"; and {len(waiting) - _MOST_NAMED} more" if len(waiting) > _MOST_NAMED else ""
        lines.append(f"Not measured yet: {'; '.join(map(_name, waiting[:_MOST_NAMED]))}{more}.")
    return lines


def _name(settings: Settings) -> str:
    return described(mask_tree(telling(settings)))


def _setup(launches: Sequence[TuneTrial]) -> Setup:
    """The mean figures of a set-up's launches, with the capacity and the folder of the middle one that was shown."""
    ranked = sorted([trial for trial in launches if trial.shown] or launches, key=lambda trial: trial.score or 0)
    middle = ranked[(len(ranked) - 1) // 2]
    setup = Setup(**{name: getattr(middle, name) for name in Setup.__struct_fields__})
    if middle.score:
        setup.score = fmean(trial.score or 0 for trial in launches)
        setup.throughput = fmean(trial.throughput or 0 for trial in launches)
    return setup


def _contribution(before: Ranked | None, after: Ranked) -> Contribution:
    added = {key: value for key, value in after.settings.items() if not before or key not in before.settings}
    return Contribution(added, after.score / before.score - 1 if before else None)


def _nothing_found(result: TuneResult, trials: Sequence[TuneTrial], *, is_open: bool) -> str:
    whole = [trial for trial in trials if not trial.cut_short]
    go_on = "Go on with --resume, or raise --budget or --max-launches."
    if any(trial.answers == "unchecked" and trial.outcome == "rejected" for trial in whole):
        default = _default(trials)
        return f"There is no winner: the default {_fate(default)}."
    if any(trial.outcome == "measured" and not trial.score for trial in whole):
        if is_open or result.ended_by != "search":
            return f"No set-up so far met the SLO at any load and kept the answers. {go_on}"
        return "No set-up met the SLO at any load and kept the answers. Loosen the SLO, or use faster hardware."
    if any(trial.outcome == "crashed" for trial in result.trials):
        return "No set-up ran without a crash. Each trial's reason gives the cause, and its folder has the log."
    if any(trial.crash == "busy_gpu" for trial in result.trials):
        return "The GPU was busy with something else. Go on with --resume once it is free."
    if whole and len(whole) == len(trials):
        return "No set-up can run here and do the work. Each trial's reason says why."
    return f"The tune ended before any load had met the SLO. {go_on}"


def doubts(winner: TuneTrial) -> Iterator[Notice]:
    if winner.limited_by == "client":
        advice = "Add --workers, or tune on a quieter machine."
        yield Notice("client_limited", f"The client limited the best set-up, so the server may do more. {advice}")
    if winner.burst_error:  # It wins only if the reference failed requests too, or the SLO allows it.
        yield Notice(
            "burst_failed",
            f"The best set-up failed a request when its whole capacity came at once: {winner.burst_error}",
        )
