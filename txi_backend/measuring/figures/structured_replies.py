"""The share of a stage's replies that follow their JSON schema or call an offered tool."""

from collections import Counter
from collections.abc import Iterable

from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import ReplyChecks


class CheckTally:
    """Counts the verdicts on the measured requests that succeeded."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self._with_calls = 0

    def add(self, records: Iterable[Record]) -> None:
        for r in records:
            if r.reply_check:
                self._counts[r.reply_check] += 1
                self._with_calls += bool(r.tool_calls)
                self.examples.setdefault(r.reply_check, r.message or "")

    def figures(self) -> ReplyChecks | None:
        invalid = dict(self._counts.most_common())
        valid, unchecked = invalid.pop("valid", 0), invalid.pop("unchecked", 0)
        checked = valid + sum(invalid.values())
        share = valid / checked if checked else None
        return ReplyChecks(checked, valid, share, invalid, unchecked, self._with_calls) if self._counts else None

    def least_share(self) -> float | None:
        """The valid share that is proven, since unchecked replies count as invalid. An SLO is judged by this."""
        return self._counts["valid"] / self._counts.total() if self._counts else None
