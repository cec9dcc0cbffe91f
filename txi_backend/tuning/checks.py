"""A set-up may win only if it did the same work as the others, and gave the answers of the reference.

The reference is the first set-up that ran the model as it is.
"""

from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path

from txi_backend.answers.checker import AnswerCheck
from txi_backend.measuring.compare.same_work import Work, shortfall, work_of
from txi_backend.measuring.store.results import Report
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.measuring.store.verification import PROBES, Verification
from txi_backend.tuning.space import SearchSpace, affecting_answers, needs_check
from txi_backend.tuning.wording import label

RECORDING = "reference.json"
_STEP = "server.max_batch_tokens"
_FEWEST_PROBES = 40
_TOKENS_PER_PROBE = 80


def check_work(
    trial: TuneTrial, earlier: Sequence[TuneTrial], reports: Mapping[int, Report], space: SearchSpace
) -> None:
    """Reject this trial if it did less than the first sound one, or else those that did less than it.

    `reports` are keyed by the trials' numbers.
    """
    if not reports[trial.number].stages:
        return
    sound = (each for each in earlier if each.outcome == "measured" and not (each.confirms or each.cut_short))
    own = _work(trial, reports[trial.number])
    peers = [(each, _work(each, reports[each.number])) for each in sound if each.number in reports]
    for reference, work in peers[:1] if peers and peers[0][0].settings != trial.settings else ():
        if why := shortfall(own, work, _name(reference), is_reference=True):
            trial.outcome, trial.reason = "rejected", why
            return
    for peer, work in () if trial.confirms or needs_check(space.candidate_of(trial.settings)) else peers:
        if why := shortfall(work, own, _name(trial), is_reference=False):
            peer.outcome, peer.reason, peer.is_reference = "rejected", why, False


def _work(trial: TuneTrial, report: Report) -> Work:
    """Its work at its capacity and in its burst. Without a capacity it was overloaded, so failures say nothing."""
    if not trial.capacity:
        return work_of(report, max(report.stages, key=lambda stage: stage.requests.ok).load)._replace(failed=0)
    return work_of(report, trial.capacity, also_failed=int(bool(trial.burst_error)))


def _name(trial: TuneTrial) -> str:
    return label(trial.settings) if trial.settings else "the default"


def needed_check(
    trial: TuneTrial,
    earlier: Sequence[TuneTrial],
    report: Report,
    space: SearchSpace,
    *,
    root: Path,
    tolerance: float,
    seconds: float,
) -> AnswerCheck | None:
    """The check that this trial's answers need, if any. One that needs a check and cannot get it is rejected.

    `seconds` is about how long a recording should take.
    """
    random = bool(report.config["server"].get("no_weights"))
    longest = _longest_input(report)
    if not random and any(each.is_reference for each in earlier):
        at_once = (trial.capacity and trial.capacity.concurrency) or 0
        if _inherits(trial, earlier, space, longest):
            return None
        if trial.dropped or not trial.score:  # It gets its check as a finalist, should it ever come to lead.
            trial.answers = "unchecked"
            return None
        return AnswerCheck(root / RECORDING, tolerance, concurrency=at_once)
    if needs_check(space.candidate_of(trial.settings)):
        why = "the weights are random" if random else "no set-up ran the model as it is"
        trial.outcome, trial.answers = "rejected", "unchecked"
        trial.reason = f"Its answers could not be checked, since {why}."
    elif not (random or trial.confirms) and _may_need_reference(space, longest):
        return AnswerCheck(root / RECORDING, tolerance, is_reference=True, probes=_affordable(report, seconds))
    return None


def note_answers(trial: TuneTrial, found: Verification, earlier: Sequence[TuneTrial], *, exact: bool) -> None:
    """Make the trial the reference, or reject it if its answers differ."""
    if found.is_reference:
        trial.is_reference = True
        for each in earlier:
            each.retried = each.retried or (each.answers == "unchecked" and each.outcome == "rejected")
        return
    trial.answers, trial.agreement = found.verdict, found.agreement
    if not found.passed or (exact and found.verdict != "same"):
        what = {None: "could not be judged", "close": "are only close, and --exact was given"}
        trial.outcome = "rejected"
        trial.reason = f"Its answers {what.get(found.verdict, 'are different')}. {found.reason}"


def _inherits(trial: TuneTrial, earlier: Sequence[TuneTrial], space: SearchSpace, longest: float) -> bool:
    """Whether an earlier check covers this set-up. If so, it gets that verdict.

    Some engines cut an input that one step cannot hold, and need not show that in their counts. So a set-up that
    may win is checked again if its step is shorter than the longest input, and than any that passed.
    """
    own = affecting_answers(space.candidate_of(trial.settings))
    passed = (t for t in earlier if t.is_reference or (t.answers in ("same", "close") and t.outcome == "measured"))
    for other in (each for each in passed if affecting_answers(space.candidate_of(each.settings)) == own):
        if (trial.settings.get(_STEP) or inf) >= min(other.settings.get(_STEP) or inf, longest):
            trial.answers, trial.agreement = other.answers, other.agreement
            return True
    return False


def _may_need_reference(space: SearchSpace, longest: float) -> bool:
    return any(each.kind != "limits" or each.settings.get(_STEP, inf) < longest for each in space.options())


def _longest_input(report: Report) -> float:
    """At least the tokens of the longest input. A request may hold several, and the server may have cut them."""
    asked = (stage.tokens.asked_input / stage.requests.ok for stage in report.stages if stage.tokens.asked_input)
    return max(report.workload.max_isl or 0, *asked, 0)


def _affordable(report: Report, seconds: float) -> int:
    """How many probes this server answers in the time. A slow one gets fewer, but always enough for a verdict."""
    paces = [
        (each.throughput.input_tokens_per_s or 0) + (each.throughput.output_tokens_per_s or 0) for each in report.stages
    ]
    return min(max(int(max(paces, default=0) * seconds / _TOKENS_PER_PROBE), _FEWEST_PROBES), PROBES)
