"""The share of a stage's replies that follow their JSON schema or call an offered tool, and the warnings about it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from txi_backend.core.types import Notice
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import ReplyChecks, Stage
from txi_backend.protocols.servers import wire_facts

_ADVICE = {
    "cut_off": "Raise --output-tokens, or the rows' own output length.",
    "no_call": 'To force a call, give the rows "tool_choice": "required".',
}


class CheckTally:
    """Counts the verdicts on the measured requests that succeeded."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._with_calls = 0

    def add(self, records: Iterable[Record]) -> None:
        for r in records:
            if r.reply_check:
                self._counts[r.reply_check] += 1
                self._with_calls += bool(r.tool_calls)
                self._examples.setdefault(r.reply_check, r.message or "")

    def figures(self) -> ReplyChecks | None:
        invalid = dict(self._counts.most_common())
        valid, unchecked = invalid.pop("valid", 0), invalid.pop("unchecked", 0)
        checked = valid + sum(invalid.values())
        share = valid / checked if checked else None
        return ReplyChecks(checked, valid, share, invalid, unchecked, self._with_calls) if self._counts else None

    def least_share(self) -> float | None:
        """The valid share that is proven, since unchecked replies count as invalid. An SLO is judged by this."""
        return self._counts["valid"] / self._counts.total() if self._counts else None

    def warnings(self) -> Iterator[Notice]:
        if not (found := self.figures()):
            return
        if found.invalid:
            worst = next(iter(found.invalid))
            causes = ", ".join(f"{count} {cause}" for cause, count in found.invalid.items())
            yield Notice(
                "invalid_replies",
                f"{found.checked - found.valid} of {found.checked} replies are not valid for their schema or tools "
                f"({causes}). The first {worst}: {self._examples[worst]}. "
                + _ADVICE.get(worst, "--save-outputs keeps the replies."),
            )
        if found.unchecked:
            yield Notice(
                "unchecked_replies",
                f"{found.unchecked} replies could not be checked, and count as invalid for an SLO. The first: "
                f"{self._examples['unchecked']}. Give each row a schema that is valid and whole.",
            )


def missing_parser(stages: Sequence[Stage], engine: str | None) -> list[Notice]:
    """A warning that names the engine's flags for tools, if requests offered tools and no call came back."""
    checks = [stage.replies for stage in stages if stage.replies]
    called, missed = any(found.with_calls for found in checks), any("no_call" in found.invalid for found in checks)
    refused = any("invalid_request" in stage.errors or "server_error" in stage.errors for stage in stages)
    if called or not (missed or refused) or not (flags := wire_facts(engine).tool_flags):
        return []
    message = (
        f"Requests offered tools, and no reply called one. {engine} returns calls only if it was launched with "
        f"{flags}, and the model's chat template must know tools."
    )
    return [Notice("no_tool_calls", message)]
