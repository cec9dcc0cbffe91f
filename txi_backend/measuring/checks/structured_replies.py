"""Warns of replies that do not follow their JSON schema or call an offered tool."""

from collections.abc import Iterator, Sequence

from txi_backend.core.types import Notice
from txi_backend.measuring.figures.structured_replies import CheckTally
from txi_backend.measuring.store.results import Stage
from txi_backend.protocols.servers import wire_facts

_ADVICE = {
    "cut_off": "Raise --output-tokens, or the rows' own output length.",
    "no_call": 'To force a call, give the rows "tool_choice": "required".',
}


def check_replies(checks: CheckTally) -> Iterator[Notice]:
    if not (found := checks.figures()):
        return
    if found.invalid:
        worst = next(iter(found.invalid))
        causes = ", ".join(f"{count} {cause}" for cause, count in found.invalid.items())
        yield Notice(
            "invalid_replies",
            f"{found.checked - found.valid} of {found.checked} replies are not valid for their schema or tools "
            f"({causes}). The first {worst}: {checks.examples[worst]}. "
            + _ADVICE.get(worst, "--save-outputs keeps the replies."),
        )
    if found.unchecked:
        yield Notice(
            "unchecked_replies",
            f"{found.unchecked} replies could not be checked, and count as invalid for an SLO. The first: "
            f"{checks.examples['unchecked']}. Give each row a schema that is valid and whole.",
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
