"""Turns a candidate's answers and the reference's recording into figures and a verdict. It sends nothing."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from txi_backend.client.quality.agreement import ProbeResult, compare
from txi_backend.client.quality.probes import Answer
from txi_backend.client.quality.recording import Recording
from txi_backend.core.secrets import mask
from txi_backend.core.verification import (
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
_FEWEST_LONG = 6
_LOWEST_FLOOR = 0.8
_SAME_KL = 0.02
_SAME_COSINE = 0.999
_COSINE_PER_TOLERANCE = 0.2
_LOST_TASKS = 4
_RANDOM_PROBABILITY = 0.02
"""A trained model gives its likeliest token far more than this, on average."""
_EXAMPLES = 3


def judge(recording: Recording, answers: Sequence[Answer | None], tolerance: float) -> Verification:
    """The verdict on these answers to the recording's first probes. None stands for a probe that was cut off."""
    compared = compare(recording.job, recording.probes, recording.answers, answers)
    noise = compare(recording.job, recording.probes, recording.answers, recording.repeats)
    errors = [answer.error for answer in answers if answer and answer.error]
    result = Verification(
        probes=len(compared), failed=len(errors), tolerance=tolerance, job=recording.job, notes=list(recording.notes)
    )
    if overall := _agreement(compared, noise):
        result.agreement, result.low, result.high = overall.agreement, overall.low, overall.high
        result.noise_floor = overall.noise_floor
    for name, long in (("short", False), ("long", True)):
        if part := _agreement(*([each for each in side if each.probe.long == long] for side in (compared, noise))):
            pairs = zip(recording.probes, recording.answers, strict=True)
            counts = [answer.input_tokens or 0 for probe, answer in pairs if probe.long == long]
            part.input_tokens = max(counts) or (recording.long_tokens if long else None)
            result.by_length[name] = part
    for name in dict.fromkeys(name for each in compared for name in each.figures):
        result.figures[name] = _estimate(name, [each.figures[name] for each in compared if name in each.figures])
    result.tasks = _task_scores(recording, answers)
    differing = [each for each in compared if each.misses or each.figures.get("cosine", 1) < _SAME_COSINE]
    for each in sorted(differing, key=lambda each: -each.severity)[:_EXAMPLES]:
        result.worst.append(Example(*(mask(getattr(each.example, name)) for name in Example.__struct_fields__)))
    if recording.job == "generate" and compared and "kl_divergence" not in result.figures:
        result.notes.append(
            "A side gave no log-probabilities, so only texts were compared, and a tie counts as a miss."
        )

    if problem := _unfit_reference(recording, result):
        result.reason = problem
    elif result.probes >= FEWEST_PROBES // 2 and (difference := next(_differences(result, compared, noise), None)):
        result.verdict, result.reason = "different", difference
    elif errors:
        result.reason = f"The candidate failed {len(errors)} of the probes that the reference answered ({errors[0]})."
    elif problem := recording.problem or _too_little(recording, result):
        result.reason = problem
    else:
        change = next(_changes(result), None)
        result.verdict = "close" if change else "same"
        result.reason = change or f"{_phrase(result)}."
    return result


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
        if probe.task and candidate and not candidate.error:
            score = scores.setdefault(probe.task, TaskScore())
            score.asked += 1
            score.reference += bool(re.search(probe.expected, reference.text))
            score.candidate += bool(re.search(probe.expected, candidate.text))
    return scores


def _unfit_reference(recording: Recording, result: Verification) -> str | None:
    """Why nothing can be learnt from a comparison with this reference."""
    if not recording.probes:
        return recording.problem or "The reference answered no probe in time."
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
            fmean([each.figures["cosine"] for each in side if each.probe.long == long] or [1])
            for side in (compared, noise)
        )
        if cosine < (least := floor - max(result.tolerance * _COSINE_PER_TOLERANCE, 1e-6)):
            yield f"The vectors{' of long inputs' * long} have a cosine of {cosine:.4f}, and the limit is {least:.4f}."
    ours, theirs = (sum(getattr(score, side) for score in result.tasks.values()) for side in ("reference", "candidate"))
    if ours - theirs >= max(_LOST_TASKS, result.tolerance * sum(score.asked for score in result.tasks.values())):
        yield f"The candidate solves {theirs} of the tasks with a known answer, and the reference {ours}."


def _too_little(recording: Recording, result: Verification) -> str | None:
    """Why the evidence is not enough for a pass."""
    advice = "Raise --probes, or allow more time."
    if result.probes < FEWEST_PROBES:
        return f"Both sides answered only {result.probes} probes, and a verdict needs {FEWEST_PROBES}. {advice}"
    long = result.by_length["long"].probes if "long" in result.by_length else 0
    if long < min(_FEWEST_LONG, sum(probe.long for probe in recording.probes)):
        return f"Both sides answered only {long} long probes. {advice}"
    if result.low is None:
        return "The answers are empty, so there is nothing to compare; see what `txi check` says."
    if len({(answer.text.strip()[:40], str(answer.results)) for answer in recording.answers}) == 1:
        return "The reference gives one answer to every probe, which proves nothing; see what `txi check` says."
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
    if (result.noise_floor or 1) - (result.low or 0) > _DOUBT:
        yield f"{_phrase(result)}, but so few probes allow for as little as {result.low:.1%}."
    figures = {name: figure.value for name, figure in result.figures.items()}
    if figures.get("kl_divergence", 0) > _SAME_KL:
        yield f"{_phrase(result)}, but the probabilities differ (KL divergence {figures['kl_divergence']:.3f})."
    if figures.get("cosine", 1) < _SAME_COSINE:
        yield f"The vectors have a cosine of {figures['cosine']:.4f}{within}"
    if abs(figures.get("length_ratio", 1) - 1) > 0.02:
        yield f"The vectors point the same way, but the candidate's are {figures['length_ratio']:.3g} times as long."
