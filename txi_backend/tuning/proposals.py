"""Chooses the next set-up from the trials so far. It is pure, so a tune can be resumed, and tested in simulated time.

The search changes one thing at a time in the best set-up so far, the leader. It makes the large choices first, then
does what the leader's bottleneck calls for, and then tries the other knobs. A value that lost is not tried again,
unless it made no difference then and the leader has changed much since.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from txi_backend.measuring.checks.bottleneck import BOTTLENECKS, REMEDIES
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.tuning.space import (
    ENGINE,
    KV_CACHE,
    LOSSY,
    MEMORY,
    SEQUENCES,
    SHARDS,
    STEP_TOKENS,
    Choice,
    Range,
    Settings,
    Space,
)

MARGIN = 1.02
"""A set-up must beat the leader by this factor to replace it, since less may be noise."""
_LEVEL = 0.95
"""A set-up with this share of the leader's score is about as good."""
_MUCH = 1.15
_STEP_FACTOR = 4
_MOST_FAILED_STARTS, _MOST_MEMORY_FAILURES = 4, 8
_REPAIRABLE = ("load", "memory", "kv_cache")
_TAKING_MEMORY = (STEP_TOKENS, MEMORY, SEQUENCES)
"""The limits that leave less memory for a step's activations when they are raised."""

_Standing = Literal["new", "stale", "known"]


class Proposal(NamedTuple):
    settings: Settings
    why: str
    pruned: str | None = None
    """Why it need not be launched, if an earlier crash shows that."""


def counted(trials: Sequence[TuneTrial]) -> list[TuneTrial]:
    """The trials that were not set aside. The default comes first, even if a resume had to try it again."""
    kept = (trial for trial in trials if not trial.retried)
    return sorted(kept, key=lambda trial: bool(trial.settings or trial.confirms))


def to_search_by(trials: Sequence[TuneTrial], earlier: int) -> list[TuneTrial]:
    """The counted trials. Of the first `earlier`, which other attempts made, one that was cut short is tried again."""
    return [trial for trial in counted(trials) if not (trial.cut_short and trial.number <= earlier)]


def leaders(trials: Sequence[TuneTrial]) -> list[TuneTrial]:
    """Each set-up that led in its time, so that the last is the best. None of them failed in any launch."""
    failed = [trial.settings for trial in trials if trial.outcome in ("crashed", "rejected")]
    found: list[TuneTrial] = []
    for trial in trials:
        sound = trial.outcome == "measured" and not (trial.confirms or trial.cut_short or trial.settings in failed)
        if sound and (not found or _beats(trial, found[-1])):
            found.append(trial)
    return found


def _beats(trial: TuneTrial, leader: TuneTrial) -> bool:
    if trial.score or leader.score:
        return (trial.score or 0) > (leader.score or 0) * MARGIN
    # Neither meets the SLO at any load, so the one that comes nearer leads.
    return bool(trial.slo_use and (not leader.slo_use or trial.slo_use * MARGIN < leader.slo_use))


def propose(space: Space, trials: Sequence[TuneTrial]) -> Proposal | None:
    """The next set-up to try, or None if nothing promising is left."""
    if all(trial.settings for trial in trials):
        return Proposal({}, "It is the default.")
    search = _Search(space, trials)
    tried = [trial.settings for trial in trials]
    found = next((move for move in search.moves() if move.settings not in tried), None)
    return found and found._replace(pruned=search.sure_to_crash(found.settings))


def untried(space: Space, trials: Sequence[TuneTrial]) -> list[Settings]:
    """The changes to the leader that the search would still try, the most promising first."""
    if not trials:
        return []
    search, tried, changes = _Search(space, trials), [trial.settings for trial in trials], []
    base = search.leaders[-1].settings if search.leaders else {}
    for move in search.moves():
        change = {key: value for key, value in move.settings.items() if base.get(key) != value}
        if change and change not in changes and move.settings not in tried and not search.sure_to_crash(move.settings):
            changes.append(change)
    return changes


class _Search:
    def __init__(self, space: Space, trials: Sequence[TuneTrial]) -> None:
        self.space, self.trials = space, [trial for trial in trials if not trial.confirms]
        self.launched = [trial for trial in self.trials if trial.outcome != "pruned"]
        self.leaders = leaders(trials)

    def moves(self) -> Iterator[Proposal]:
        """Every move worth making, the most promising first."""
        if not self.leaders:
            # Nothing can check another model or precision now, so one that runs is enough to tell the user of.
            told = any(trial.answers == "unchecked" for trial in self.trials)
            yield from (move for move in self._rescues() if not (told and self.space.needing_check(move.settings)))
            return
        leader, last = self.leaders[-1], self.launched[-1]
        if last.crash in _REPAIRABLE and self._differs(last, leader, but=STEP_TOKENS):
            yield from list(self._repairs(last))[:1]
        yield from self._large(leader, "new")
        # Lifting one limit gains nothing if another is right behind it, so a level set-up's signal counts too.
        level = last.outcome == "measured" and _score_or_ceiling(last) >= _LEVEL * _score_or_ceiling(leader)
        for trial in [last, leader] if level and last.limited_by != leader.limited_by else [leader]:
            yield from self._remedies(trial)
        yield from self._undoings(leader)
        yield from self._small(leader, "new")
        yield from self._large(leader, "stale")
        yield from self._fine(leader, "new")
        yield from self._second_chances(leader)
        yield from self._small(leader, "stale")
        yield from self._fine(leader, "stale")
        # The time between tokens may stay level over several smaller steps, and fall only at the smallest.
        for limit in self._ranges(leader, STEP_TOKENS) if _first_direction(leader) < 0 else ():
            for number in limit.beyond(leader.settings, -1)[-1:]:
                yield from self._step(
                    leader, limit, number, "The smallest step delays running requests least.", "stale"
                )
        for limit in self._ranges(leader):
            for number in limit.values if limit.given else ():
                yield from self._step(leader, limit, number, "It is one of the values to vary.", "new")

    def sure_to_crash(self, settings: Settings) -> str | None:
        """A reason if the set-up asks at least as much of the memory as one that ran out of it."""
        for crashed in (trial for trial in self.launched if trial.crash in ("load", "memory")):
            raised = {limit.key: limit for limit in self._ranges(crashed) if limit.role in _TAKING_MEMORY}
            changed = {key for key in {*settings, *crashed.settings} if settings.get(key) != crashed.settings.get(key)}
            # A default is only a guess, so it proves nothing about a value that is spelled out.
            comparable = changed <= raised.keys() & crashed.settings.keys() & settings.keys()
            if comparable and all(settings[key] > crashed.settings[key] for key in changed):
                return f"It would crash as trial {self._number(crashed)} did, whose limits were lower."
        return None

    def _rescues(self) -> Iterator[Proposal]:
        """Moves for when nothing has run yet. Those that keep the precision come first."""
        if sum(trial.crash in ("start", "unknown") for trial in self.launched) >= _MOST_FAILED_STARTS:
            return
        if self.launched and self.launched[-1].crash == "load":
            yield from self._repairs(self.launched[-1])
        elif len(self.launched) == 1 and self.launched[0].crash in _REPAIRABLE:
            yield from list(self._repairs(self.launched[0]))[:1]  # It may be the weights, so one try only.
        for trial in self.trials:
            moves = list(self._large(trial, "new"))
            if trial.crash == "kv_cache":
                moves += (move for move in self._repairs(trial) if KV_CACHE in move.settings.keys() - trial.settings)
            for limit in self._ranges(trial, SHARDS):
                for number in limit.beyond(trial.settings, 1):
                    moves += self._step(trial, limit, number, "More GPUs may hold the model.", "new")
            yield from sorted(moves, key=lambda move: len(self.space.needing_check(move.settings)))
        if sum(trial.crash in ("memory", "kv_cache") for trial in self.launched) < _MOST_MEMORY_FAILURES:
            for trial in reversed(self.launched):
                yield from self._repairs(trial) if trial.crash in _REPAIRABLE else ()
        for trial in self.trials[:1]:
            for limit in self._ranges(trial):
                for number in limit.values if limit.given else ():
                    yield from self._step(trial, limit, number, "It is one of the values to vary.", "new")

    def _repairs(self, crashed: TuneTrial) -> Iterator[Proposal]:
        """A step's activations get the memory that the KV cache leaves, so the two failures need opposite shares."""
        small_cache = crashed.crash == "kv_cache"
        room = "the KV cache" if small_cache else "each step"
        why = f"Trial {self._number(crashed)} crashed, and this leaves more memory for {room}."
        for role in (MEMORY, STEP_TOKENS, SEQUENCES) if small_cache else _TAKING_MEMORY:
            for limit in self._ranges(crashed, role):
                number = _long_step(limit, crashed, -1)
                if small_cache and role == MEMORY:  # The default share depends on the engine's version.
                    number = max(
                        (each for each in limit.values if each > crashed.settings.get(limit.key, 0)), default=None
                    )
                if number:
                    yield Proposal(self._with(crashed, limit, number), why)
        for axis in self.space.axes(crashed.engine) if small_cache else ():
            if isinstance(axis, Choice) and axis.key == KV_CACHE:
                yield from self._choose(crashed, axis, why, "new")

    def _large(self, base: TuneTrial, standing: _Standing) -> Iterator[Proposal]:
        why = "Engine, precision and shards usually matter most, so they come first."
        for axis in self.space.axes(base.engine):
            if isinstance(axis, Choice) and axis.large:
                yield from self._choose(base, axis, why, standing)
            elif isinstance(axis, Range) and axis.key == SHARDS:
                for number in (*axis.beyond(base.settings, -1)[:1], *axis.beyond(base.settings, 1)[:1]):
                    yield from self._step(base, axis, number, why, standing)

    def _remedies(self, base: TuneTrial) -> Iterator[Proposal]:
        if not base.limited_by:
            return
        why = f"Trial {self._number(base)} was limited by {BOTTLENECKS[base.limited_by]}."
        remedies = sorted(REMEDIES[base.limited_by], key=lambda each: each.direction == -_first_direction(base))
        for remedy in remedies if base.limited_by == "prefill" else REMEDIES[base.limited_by]:
            for axis in self.space.axes(base.engine):
                if isinstance(axis, Choice) and axis.key == remedy.setting:
                    yield from self._choose(base, axis, why, "stale")
                elif isinstance(axis, Range) and axis.role == remedy.setting and remedy.direction:
                    if axis.role == SEQUENCES:
                        yield from self._lift(base, axis, why)
                    elif number := _long_step(axis, base, remedy.direction):
                        yield from self._step(base, axis, number, why, "stale")

    def _lift(self, base: TuneTrial, limit: Range, why: str) -> Iterator[Proposal]:
        """Raise the batch limit well above the batch that was seen, since the default may be lower than declared."""
        above = [
            number
            for number in limit.values
            if number > base.settings.get(limit.key, min(base.in_flight, limit.default) - 1)
        ]
        ample = (number for number in above if number >= max(0.75 * _STEP_FACTOR * base.in_flight, limit.default))
        if above:
            yield from self._step(base, limit, next(ample, above[-1]), why, "stale")

    def _small(self, leader: TuneTrial, standing: _Standing) -> Iterator[Proposal]:
        """The knobs that no reading points to: a long step each way, and another where that lost nothing."""
        why, ranges = "It is one of the engine's other knobs.", self._ranges(leader)
        for axis in self.space.axes(leader.engine):
            yield from self._choose(leader, axis, why, standing) if isinstance(axis, Choice) else ()
        directions = (_first_direction(leader), -_first_direction(leader))
        for reach in (_STEP_FACTOR, _STEP_FACTOR**2):
            for limit in (each for each in ranges if each.blind and each.key != SHARDS):
                for direction in directions:
                    number = _long_step(limit, leader, direction, reach)
                    if number and not self._lost_at(leader, limit, direction):
                        yield from self._step(leader, limit, number, why, standing)

    def _fine(self, leader: TuneTrial, standing: _Standing) -> Iterator[Proposal]:
        """A short step each way, for the knobs that had an effect."""
        for limit in (each for each in self._ranges(leader) if each.blind and each.key != SHARDS):
            for direction in (_first_direction(leader), -_first_direction(leader)) if self._matters(limit) else ():
                for number in limit.beyond(leader.settings, direction)[:1]:
                    yield from self._step(leader, limit, number, "This setting had an effect.", standing)

    def _undoings(self, leader: TuneTrial) -> Iterator[Proposal]:
        """A lower precision that helped a small batch may slow a large one, so it has to earn its place again."""
        for key in sorted(leader.settings.keys() & LOSSY):
            first = next(trial for trial in self.leaders if key in trial.settings)
            if first.limited_by == "batch_limit" and _score_or_ceiling(leader) > _MUCH * _score_or_ceiling(first):
                kept = {name: value for name, value in leader.settings.items() if name != key}
                yield Proposal(kept, "The lower precision was chosen under a limit that is now gone.")

    def _second_chances(self, leader: TuneTrial) -> Iterator[Proposal]:
        for trial in self.launched:
            before = self._leader_before(trial)
            if trial.outcome == "rejected" and before and (earlier := before.settings.keys() & LOSSY):
                # Two losses of precision add up, and the second may be worth more than the first.
                if trial.engine == leader.engine and _score_or_ceiling(trial) > _score_or_ceiling(
                    before
                ) * self._gain_of(earlier):
                    added = {key: trial.settings[key] for key in trial.settings.keys() & LOSSY - earlier}
                    kept = {key: value for key, value in leader.settings.items() if key not in earlier}
                    yield from [Proposal(kept | added, "It may keep the answers on its own.")] if added else ()
            elif trial.outcome == "measured" and trial.engine != leader.engine and self._was_near(trial):
                known = {axis.key for axis in self.space.axes(trial.engine)} & {*LOSSY, SHARDS}
                ported = {key: value for key, value in leader.settings.items() if key in known}
                yield Proposal(trial.settings | ported, "This engine was close, and may gain more from the precision.")

    def _was_near(self, trial: TuneTrial) -> bool:
        """Whether this is an engine's first trial, and came near the best of the engines' first trials."""
        firsts = {each.engine: each for each in reversed(self.launched) if each.outcome == "measured"}
        return firsts[trial.engine] is trial and _score_or_ceiling(trial) * _MUCH >= max(
            map(_score_or_ceiling, firsts.values())
        )

    def _gain_of(self, keys: set[str]) -> float:
        """The factor by which the first leader with these settings beat the one before it."""
        for before, after in zip(self.leaders, self.leaders[1:], strict=False):
            if keys <= after.settings.keys() and before.score:
                return _score_or_ceiling(after) / before.score
        return float("inf")

    def _choose(self, base: TuneTrial, choice: Choice, why: str, standing: _Standing) -> Iterator[Proposal]:
        for option in choice.options:
            settings = choice.applied(base.settings, option)
            if choice.key == ENGINE:
                settings = self.space.on_engine(settings)
            if self._standing(base, option, settings, anywhere=choice in self.space.shared) in ("new", standing):
                yield Proposal(settings, why)

    def _step(self, base: TuneTrial, limit: Range, number: float, why: str, standing: _Standing) -> Iterator[Proposal]:
        settings = self._with(base, limit, number)
        if self._standing(base, {limit.key: number}, settings) in ("new", standing):
            yield Proposal(settings, why)

    def _with(self, base: TuneTrial, limit: Range, number: float) -> Settings:
        """The set-up with this number, and with any setting that must keep up with it."""
        settings = base.settings | {limit.key: number}
        for upper in self._ranges(base):
            if upper.at_least and upper.key in settings and settings[upper.key] < settings.get(upper.at_least, 0):
                settings[upper.at_least if upper is limit else upper.key] = number
        return settings

    def _standing(self, base: TuneTrial, change: Settings, settings: Settings, *, anywhere: bool = False) -> _Standing:
        """Whether a change is untried, was tried under conditions that no longer hold, or is known not to help."""
        stale = False
        for trial in self.trials:
            if any(trial.settings.get(key) != value for key, value in change.items()):
                continue
            if not (anywhere or trial.engine in (base.engine, None)):
                continue
            before, affecting = self._leader_before(trial), self.space.affecting_answers
            if trial.outcome == "pruned" or (trial.outcome == "crashed" and not before):
                if affecting(trial.settings) == affecting(settings):  # Other large choices may make it fit.
                    return "known"
            elif (
                trial.outcome == "measured"
                and before
                and _score_or_ceiling(trial) >= _LEVEL * _score_or_ceiling(before)
            ):
                if _score_or_ceiling(base) <= _MUCH * _score_or_ceiling(before) or anywhere:
                    return "known"
                stale = True
            else:
                return "known"
        return "stale" if stale else "new"

    def _lost_at(self, leader: TuneTrial, limit: Range, direction: int) -> bool:
        """Whether a value on that side of the leader's did clearly worse, so that going further is no use."""
        return any(
            (limit.value(trial.settings) - limit.value(leader.settings)) * direction > 0
            and (trial.outcome == "crashed" or _score_or_ceiling(trial) < _LEVEL * _score_or_ceiling(leader))
            for trial in self.launched
            if not self._differs(trial, leader, but=limit.key)
        )

    def _matters(self, limit: Range) -> bool:
        for trial in self.launched:
            before = self._leader_before(trial)
            if trial.outcome == "crashed" and limit.role in _TAKING_MEMORY:
                return True
            moved = before and trial.settings.get(limit.key) != before.settings.get(limit.key)
            if (
                before
                and moved
                and not _LEVEL * _score_or_ceiling(before)
                <= _score_or_ceiling(trial)
                <= _score_or_ceiling(before) / _LEVEL
            ):
                return True
        return False

    def _differs(self, trial: TuneTrial, other: TuneTrial, *, but: str) -> bool:
        """Whether two set-ups differ in more than the setting with this role."""
        skipped = {but, *(limit.key for limit in self._ranges(trial, but))}
        return any(
            trial.settings.get(key) != other.settings.get(key) for key in {*trial.settings, *other.settings} - skipped
        )

    def _number(self, trial: TuneTrial) -> int:
        return trial.number or self.trials.index(trial) + 1

    def _leader_before(self, trial: TuneTrial) -> TuneTrial | None:
        place = self.trials.index(trial)
        return next((each for each in reversed(self.leaders) if self.trials.index(each) < place), None)

    def _ranges(self, base: TuneTrial, role: str | None = None) -> list[Range]:
        ranges = (axis for axis in self.space.axes(base.engine) if isinstance(axis, Range))
        return [limit for limit in ranges if role in (None, limit.role)]


def _score_or_ceiling(trial: TuneTrial) -> float:
    """Its score or, if its search was dropped before any load met the SLO, the most that it could have had."""
    return trial.score or trial.ceiling or 0


def _first_direction(trial: TuneTrial) -> int:
    """Smaller steps shorten the time between tokens, and larger ones help everything else."""
    return -1 if trial.tightest_metric in ("tpot", "itl") else 1


def _long_step(limit: Range, base: TuneTrial, direction: int, reach: int = _STEP_FACTOR) -> float | None:
    """The furthest number within a factor of `reach`, or else the nearest. Shares and shards move by one number."""
    beyond, value = limit.beyond(base.settings, direction), limit.value(base.settings)
    near = [number for number in beyond if max(number, value) <= reach * min(number, value)]
    return near[-1] if near and limit.role not in (MEMORY, SHARDS) else next(iter(beyond), None)
