"""The figures of conversations: by turn, of the prefix cache, and of how conversations ended."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from txi_backend.core.metrics import PER_REQUEST
from txi_backend.measuring.figures.distributions import Values
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import CacheShares, Endings, Stage, TurnFigures


@dataclass
class _Turn:
    ttft: Values = field(default_factory=Values)
    latency: Values = field(default_factory=Values)
    input: int = 0
    cached: int = 0
    ideal: int = 0


class TurnTally:
    """Sums up conversations. Some engines leave out a count of 0 hits, so one count shows that they report them."""

    def __init__(self) -> None:
        self._turns: defaultdict[int, _Turn] = defaultdict(_Turn)
        self._endings: Counter[str] = Counter()
        self._reported = False

    def add(self, records: list[Record]) -> None:
        for r in records:
            if r.ending:
                self._endings[r.ending] += 1
            self._reported |= r.cached_tokens is not None
            if r.turn and r.measured and not r.error and r.sent_s is not None:
                turn = self._turns[r.turn]
                turn.ttft.add([PER_REQUEST["ttft"](r, r.sent_s)])
                turn.latency.add([PER_REQUEST["latency"](r, r.sent_s)])
                turn.input += r.input_tokens or 0
                turn.cached += r.cached_tokens or 0
                turn.ideal += r.ideal_cached_tokens or 0

    def fill(self, stage: Stage) -> None:
        stage.conversations, stage.cache = Endings(**self._endings), self._shares(*self._turns.values())
        for number, turn in sorted(self._turns.items()):
            shares, count = self._shares(turn), len(turn.latency)
            figures = turn.ttft.stats(), shares.hit_share, shares.ideal_share, turn.input / count, turn.latency.stats()
            stage.turns.append(TurnFigures(number, count, *figures))

    def _shares(self, *turns: _Turn) -> CacheShares:
        if not (tokens := sum(turn.input for turn in turns)):
            return CacheShares()
        hits = min(sum(turn.cached for turn in turns) / tokens, 1.0) if self._reported else None
        return CacheShares(hits, sum(turn.ideal for turn in turns) / tokens)
