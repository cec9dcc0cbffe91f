"""Turns a candidate's answers and the reference's recording into figures and a verdict. It sends nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from txi_backend.answers.agreement import ProbeResult, compare, shortened
from txi_backend.answers.answer import Answer, thought_and_answer
from txi_backend.answers.damage import DECISIVE, SUSPECT, chance_of, findings
from txi_backend.answers.flaws import is_no_answer
from txi_backend.answers.recording import Recording
from txi_backend.core.secrets import mask
from txi_backend.measuring.store.verification import (
    FEWEST_PROBES,
    RANDOM_WEIGHTS,
    Agreement,
    Example,
    Figure,
    TaskScore,
    Verification,
)

_Z = 1.96
_SAME_LOSS = 0.015
"""The most agreement that a candidate loses and is still called the same."""
_DOUBT = 0.05
"""How far past its limit the interval of a loss may reach."""
_FEWEST_OF_PART = 6
_FEWEST_ANSWERS = 4
_LOWEST_FLOOR = 0.8
_SAME_KL = 0.02
_SAME_COSINE = 0.999
_SAME_LENGTH = 0.02
_COSINE_PER_TOLERANCE = 0.2
_LOST_TASKS = 4
_RANDOM_PROBABILITY = 0.02
"""A trained model gives its likeliest token far more than this, on average."""
_EXAMPLES = 3


def judge(recording: Recording, answers: Sequence[Answer | None], tolerance: float) -> Verification:
    """The verdict on these answers to the recording's first probes. None stands for a probe that was cut off."""
    everything = compare(recording.job, recording.probes, recording.answers, answers)
    all_noise = compare(recording.job, recording.probes, recording.answers, recording.repeats)
    # Whole replies are judged apart, since a few of them would outweigh all other probes.
    compared, noise = ([each for each in side if each.probe.part != "whole"] for side in (everything, all_noise))
    errors = [answer.error for answer in answers if answer and answer.error and not answer.broken]
    result = Verification(
        probes=len(compared), failed=len(errors), tolerance=tolerance, job=recording.job, notes=list(recording.notes)
    )
    _add_figures(result, recording, everything, all_noise)
    result.tasks = _task_scores(recording, answers)
    damage = [finding for finding in findings(everything, all_noise, tolerance) if finding.chance <= SUSPECT]
    flaws = {finding.flaw for finding in damage if finding.flaw}
    result.ruined = sum(bool(each.flaws & flaws) for each in everything)
    result.worst = _worst(everything, flaws)
    if recording.job == "generate" and compared and not _has_logprobs([*recording.answers, *answers]):
        result.notes.append("Neither side gave log-probabilities of any use, so a tie counts as a miss.")

    differences = [
        *(_differences(result, compared, noise) if result.probes >= FEWEST_PROBES // 2 else ()),
        *(finding.reason for finding in damage if finding.chance <= DECISIVE),
    ]
    if problem := _unfit_reference(recording, result):
        result.reason = problem
    elif differences:
        # What is wrong with the replies says more than a share does.
        ruin = next((finding.reason for finding in damage if finding.flaw and finding.chance <= DECISIVE), "")
        result.verdict, result.reason = "different", " ".join(dict.fromkeys(filter(None, (differences[0], ruin))))
    elif errors:
        result.reason = f"The candidate failed {len(errors)} of the probes that the reference answered ({errors[0]})."
    elif problem := recording.problem or _no_answers(recording, answers) or _too_little(recording, result, everything):
        result.reason = problem
    else:
        change = next(_changes(result), None) or next((finding.reason for finding in damage), None)
        result.verdict = "close" if change else "same"
        result.reason = change or f"{_phrase(result)}."
    return result


def _add_figures(
    result: Verification, recording: Recording, compared: list[ProbeResult], noise: list[ProbeResult]
) -> None:
    def agreement_of(*parts: str) -> Agreement | None:
        return _agreement(*([each for each in side if each.probe.part in parts] for side in (compared, noise)))

    if overall := agreement_of("short", "long"):
        result.agreement, result.low, result.high = overall.agreement, overall.low, overall.high
        result.noise_floor = overall.noise_floor
    for name in ("short", "long", "whole"):
        if not (part := agreement_of(name)):
            continue
        own = [pair for pair in zip(recording.probes, recording.answers, strict=True) if pair[0].part == name]
        counted = max(answer.input_tokens or 0 for _, answer in own)
        part.input_tokens = counted or (recording.long_tokens if name == "long" else None)
        if name == "whole":
            part.output_tokens = max(answer.output_tokens or probe.output_tokens or 0 for probe, answer in own)
            result.whole_replies = part
        else:
            result.by_length[name] = part
    for name in dict.fromkeys(name for each in compared for name in each.figures):
        result.figures[name] = _estimate(name, [each.figures[name] for each in compared if name in each.figures])


def _worst(compared: list[ProbeResult], flaws: set[str]) -> list[Example]:
    """Answers with one of these flaws come first."""

    def rank(each: ProbeResult) -> tuple[bool, float]:
        return bool(each.flaws & flaws), each.severity

    differing = [e for e in compared if e.misses or rank(e)[0] or e.figures.get("cosine", 1) < _SAME_COSINE]
    return [_shown(each.example) for each in sorted(differing, key=rank, reverse=True)[:_EXAMPLES]]


def _shown(example: Example) -> Example:
    """The example without secrets, and of a length for a table. Replies that part inside a secret are shown whole."""
    shared, rests = example.shared, (example.reference, example.candidate)
    if any(mask(shared + rest) != mask(shared) + mask(rest) for rest in rests):
        shared, rests = "", (shared + rests[0], shared + rests[1])
    return Example(example.prompt, *(shortened(mask(text)) for text in (shared, *rests)))


def _has_logprobs(answers: Sequence[Answer | None]) -> bool:
    return any(position.is_informative for answer in answers if answer for position in answer.positions)


def _agreement(compared: list[ProbeResult], noise: list[ProbeResult]) -> Agreement | None:
    if not (positions := sum(each.positions for each in compared)):
        return None
    share = 1 - sum(each.misses for each in compared) / positions
    # The positions of one probe are not independent. Where probes vary more than chance, fewer positions count.
    variance = sum((each.misses - (1 - share) * each.positions) ** 2 for each in compared) / positions**2
    count = min(positions, share * (1 - share) / variance) if variance else positions
    floor = _agreement(noise, [])
    return Agreement(len(compared), positions, share, *_wilson(share, count), floor.agreement if floor else None)


def _wilson(share: float, count: float) -> tuple[float, float]:
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))


def _estimate(name: str, values: list[float]) -> Figure:
    mean = fmean(values)
    if name in ("identical", "same_best"):
        return Figure(mean, *_wilson(mean, len(values)))
    reach = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    if name == "cosine":
        return Figure(mean, mean - reach, min(mean + reach, 1.0))
    return Figure(mean, max(mean - reach, 0.0), mean + reach)


def _task_scores(recording: Recording, answers: Sequence[Answer | None]) -> dict[str, TaskScore]:
    scores: dict[str, TaskScore] = {}
    for probe, reference, candidate in zip(recording.probes, recording.answers, answers, strict=False):
        thought, said = thought_and_answer(reference.text)
        if probe.task and candidate and not candidate.error and (said or not thought):
            score = scores.setdefault(probe.task, TaskScore())
            score.asked += 1
            score.reference += bool(re.search(probe.expected, said))
            score.candidate += bool(re.search(probe.expected, thought_and_answer(candidate.text)[1]))
    return scores


def _unfit_reference(recording: Recording, result: Verification) -> str | None:
    """Why nothing can be learnt from a comparison with this reference."""
    if not recording.probes:
        return recording.problem or "The reference answered no probe in time."
    for part in dict.fromkeys(probe.part for probe in recording.probes):
        own = [answer for probe, answer in zip(recording.probes, recording.answers, strict=True) if probe.part == part]
        if len(own) >= _FEWEST_OF_PART and (count := sum(map(is_no_answer, own))) > 0.75 * len(own):
            what = "whole replies" if part == "whole" else f"answers to {part} inputs"
            return (
                f"{count} of the reference's {len(own)} {what} are empty, an error message or one thing repeated, "
                "so there is nothing to compare; see what `txi check` says."
            )
    surest = [max(each.likeliest.values()) for a in recording.answers for each in a.positions if each.likeliest]
    if surest and fmean(map(math.exp, surest)) < _RANDOM_PROBABILITY:
        return f"The reference is sure of no token, as if it were untrained. {RANDOM_WEIGHTS}"
    if result.noise_floor is not None and result.noise_floor < _LOWEST_FLOOR:
        return (
            f"The reference agrees with itself on only {result.noise_floor:.1%}. "
            "It may sample despite a temperature of 0, or several models may share its address."
        )
    return None


def _loss(part: Agreement | Verification) -> float:
    """How far the agreement lies below the noise floor. Without a floor, no noise is allowed for."""
    return round((part.noise_floor or 1) - (part.agreement or 0), 9)


def _chance(part: Agreement | Verification, positions: int) -> float:
    """The loss that the reference's own noise may cause. Its floor was measured on half as many positions."""
    floor = part.noise_floor or 1
    return _Z * math.sqrt(floor * (1 - floor) * 3 / positions)


def _phrase(part: Agreement | Verification, name: str = "") -> str:
    tokens = f" (up to {part.input_tokens:,} tokens)" if isinstance(part, Agreement) and part.input_tokens else ""
    where = f" on {name} inputs{tokens}" if name else ""
    floor = "an unmeasured noise floor" if part.noise_floor is None else f"a noise floor of {part.noise_floor:.1%}"
    return f"Agreement{where} is {part.agreement:.1%}, against {floor}"


def _differences(result: Verification, compared: list[ProbeResult], noise: list[ProbeResult]) -> Iterator[str]:
    """The reasons to call the answers different."""
    beyond = f"; the tolerance is {result.tolerance * 100:g}%."
    # One or two misses do not condemn a part.
    failing = {
        name: part
        for name, part in result.by_length.items()
        if _loss(part) > max(result.tolerance, _chance(part, part.positions), 2.5 / part.positions)
    }
    positions = sum(part.positions for part in result.by_length.values())
    if 0 < len(failing) < len(result.by_length):
        yield from (_phrase(part, name) + beyond for name, part in failing.items())
    if failing or (positions and _loss(result) > max(result.tolerance, _chance(result, positions))):
        yield _phrase(result) + beyond
    for long in (False, True) if result.job == "embed" else ():
        cosine, floor = (
            fmean([each.figures["cosine"] for each in side if each.figures and each.probe.long == long] or [1])
            for side in (compared, noise)
        )
        if cosine < (least := floor - max(result.tolerance * _COSINE_PER_TOLERANCE, 1e-6)):
            yield f"The vectors{' of long inputs' * long} have a cosine of {cosine:.4f}, and the limit is {least:.4f}."
    if abs(_length_ratio(result) - 1) > max(result.tolerance, _SAME_LENGTH):  # It ruins an index by dot product.
        yield f"The candidate's vectors are {_length_ratio(result):.3g} times as long; check their normalization."
    ours, theirs = (sum(getattr(score, side) for score in result.tasks.values()) for side in ("reference", "candidate"))
    if ours - theirs >= max(_LOST_TASKS, result.tolerance * sum(score.asked for score in result.tasks.values())):
        yield f"The candidate solves {theirs} of the tasks with a known answer, and the reference {ours}."


def _length_ratio(result: Verification) -> float:
    return result.figures["length_ratio"].value if "length_ratio" in result.figures else 1.0


def _no_answers(recording: Recording, answers: Sequence[Answer | None]) -> str | None:
    """Why the replies, however alike, hold no answers."""
    seen = [ours for ours, theirs in zip(recording.answers, answers, strict=False) if theirs]
    parts = [thought_and_answer(answer.text) for answer in seen]
    if any(thought for thought, _ in parts) and sum(bool(said) for _, said in parts) < _FEWEST_ANSWERS:
        return (
            "The reference spent all its tokens on reasoning, so no answer was seen. "
            "Raise --output-tokens, or turn reasoning off with --extra-body."
        )
    count = len({(answer.content[:40], str(answer.results)) for answer in recording.answers})
    if count < (2 if any(answer.valid for answer in seen) else _FEWEST_ANSWERS):  # A schema may allow only two.
        what = "one answer" if count == 1 else f"one of {count} answers"
        return f"The reference gives {what} to every probe, which proves nothing; see what `txi check` says."
    return None


def _too_little(recording: Recording, result: Verification, compared: list[ProbeResult]) -> str | None:
    """Why the evidence is not enough for a pass."""
    advice = "Raise --probes, or allow more time."
    if result.probes < FEWEST_PROBES:
        return f"Both sides answered only {result.probes} probes, and a verdict needs {FEWEST_PROBES}. {advice}"
    for name, what in (("long", "long probes"), ("whole", "requests for whole replies")):
        count = sum(each.probe.part == name for each in compared)
        if count < min(_FEWEST_OF_PART, sum(probe.part == name for probe in recording.probes)):
            return f"Both sides answered only {count} {what}. {advice}"
    if (whole := result.whole_replies) and whole.noise_floor is not None and whole.noise_floor < _LOWEST_FLOOR:
        return (
            f"Asked as the workload asks, the reference gives only {whole.noise_floor:.1%} of the tokens that it gives "
            "otherwise. Its streams may be broken; see what `txi check` says."
        )
    if result.low is None:
        return "The answers are empty, so there is nothing to compare; see what `txi check` says."
    parts: dict[str, Agreement | Verification] = {"": result, **result.by_length}
    for name, part in parts.items():
        if _loss(part) > result.tolerance:
            return f"{_phrase(part, name)}, which is beyond the tolerance but may be chance. {advice}"
    if (result.noise_floor or 1) - result.low > result.tolerance + _DOUBT:
        return f"{_phrase(result)}, but it may be as low as {result.low:.1%}. {advice}"
    return None


def _changes(result: Verification) -> Iterator[str]:
    """The reasons not to call answers the same that are within the tolerance."""
    within = f", which is within the tolerance of {result.tolerance * 100:g}%."
    if _loss(result) > _SAME_LOSS:
        yield _phrase(result) + within
    yield from (_phrase(part, name) + "." for name, part in result.by_length.items() if _loss(part) > 2 * _SAME_LOSS)
    if whole := result.whole_replies:
        misses, allowed = round((1 - whole.agreement) * whole.positions), 1 - (whole.noise_floor or 1) + _SAME_LOSS
        if _loss(whole) > 2 * _SAME_LOSS and chance_of(misses, whole.positions, allowed) <= DECISIVE:
            yield f"Agreement in whole replies is {whole.agreement:.1%}."
    if (result.noise_floor or 1) - (result.low or 0) > _DOUBT:
        yield f"{_phrase(result)}, but so few probes allow for as little as {result.low:.1%}."
    figures = {name: figure.value for name, figure in result.figures.items()}
    if figures.get("kl_divergence", 0) > _SAME_KL:
        yield f"{_phrase(result)}, but the probabilities differ (KL divergence {figures['kl_divergence']:.3f})."
    if figures.get("cosine", 1) < _SAME_COSINE:
        yield f"The vectors have a cosine of {figures['cosine']:.4f}{within}"
    if abs(_length_ratio(result) - 1) > _SAME_LENGTH:
        yield f"The vectors point the same way, but the candidate's are {figures['length_ratio']:.3g} times as long."
