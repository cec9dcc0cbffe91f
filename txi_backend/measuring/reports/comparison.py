"""Shows a comparison in a terminal or as Markdown, and puts its verdicts into words."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from txi_backend.core.display import DASH, number, printable, setting
from txi_backend.core.metrics import METRICS
from txi_backend.measuring.compare.changes import Change, Comparison
from txi_backend.measuring.compare.sides import RISK
from txi_backend.measuring.reports import markdown
from txi_backend.measuring.reports.tables import Table
from txi_backend.measuring.reports.terminal import print_labelled, print_table, print_verdict
from txi_backend.measuring.wording import Verdict, load_phrase


def metric_label(metric: str) -> str:
    group, _, part = metric.partition(".")
    if known := next((each for each in METRICS.values() if each.field == group), None):
        return f"{known.label} {part} ({known.unit})"
    return (part or group).replace("_per_s", "/s").replace("_", " ").capitalize()


def _percent(share: float | None) -> str:
    return DASH if share is None else f"{share:+z.1%}"


def _row(change: Change) -> list[str]:
    values = ["yes", "no"] if change.metric == "valid" else [number(change.a), number(change.b)]
    interval = DASH if change.low is None else f"{_percent(change.low)} to {_percent(change.high)}"
    return [metric_label(change.metric), *values, _percent(change.change), interval, change.verdict]


def _tables(comparison: Comparison) -> Iterator[Table]:
    if rows := [[found.setting, setting(found.a), setting(found.b)] for found in comparison.differences]:
        yield Table("What differs in the set-ups", ["Setting", "A", "B"], rows, text_columns=3)
    header = ["Figure", "A", "B", "Change", "Interval", "Verdict"]
    for load, changes in groupby(comparison.changes, lambda change: change.load):
        yield Table(f"At {load_phrase(load)}", header, [_row(change) for change in changes])


def _sameness(comparison: Comparison) -> str:
    if comparison.differences or all(change.metric == "valid" for change in comparison.changes):
        return ""
    return "No recorded setting differs." if comparison.other_tool else "The set-ups are the same."


def print_comparison(comparison: Comparison, console: Console) -> None:
    heading = f"\n{comparison.variant}\n" if comparison.variant else ""
    console.print(Text(printable(f"{heading}A: {comparison.a}\nB: {comparison.b}"), "bold"), soft_wrap=True)
    if same := _sameness(comparison):
        console.print(Text(f"\n{same}"))
    for table in _tables(comparison):
        print_table(table, console)
    console.print()
    print_labelled("note", comparison.notes, "yellow", console)
    if comparison.changes or comparison.failures:
        print_verdict(comparison_verdict(comparison), console)


def comparison_markdown(comparisons: Sequence[Comparison], gate: Verdict | None) -> str:
    """For a pull request, whose reader wants the verdict first."""
    blocks = ["## Benchmark comparison", markdown.verdict(gate) if gate else ""]
    for comparison in comparisons:
        blocks.append(f"### {markdown.text(comparison.variant)}" if comparison.variant else "")
        if comparison.changes or comparison.failures:
            blocks.append(markdown.verdict(comparison_verdict(comparison)))
        blocks.append(markdown.text(f"A is {comparison.a}, and B is {comparison.b}. {_sameness(comparison)}"))
        blocks += [*map(markdown.table, _tables(comparison)), markdown.bullets("Note: ", comparison.notes)]
    return markdown.joined(blocks)


def comparison_verdict(comparison: Comparison) -> Verdict:
    if comparison.failures:
        return Verdict("bad", "B is worse", " ".join(comparison.failures))
    verdicts = [change.verdict for change in comparison.changes]
    counts = ", ".join(f"{verdicts.count(name)} {name}" for name in ("worse", "better", "inconclusive"))
    detail = f"Figures: {counts}. The intervals hold together with {1 - RISK:.0%} confidence."
    if comparison.verdict == "worse":
        return Verdict("bad", "B is worse in part" if "better" in verdicts else "B is worse", detail)
    if comparison.verdict == "better":
        return Verdict("good", "B is better", detail)
    if all(change.low is None for change in comparison.changes):
        detail = "No figure has an interval: that takes valid stages with more requests, or repeats."
    return Verdict("warn", "Inconclusive", detail)


def gate(comparisons: Sequence[Comparison], threshold: float, *, strict: bool) -> Verdict:
    """The verdict of the worst variant. With `strict`, a regression that cannot be ruled out fails too."""
    verdicts = [(each.variant, gate_verdict(each, threshold)) for each in comparisons if each.in_baseline]
    if not verdicts:
        return Verdict("bad", "Nothing was judged", "A measured none of its variants.")
    worst = max((verdict for _, verdict in verdicts), key=lambda verdict: ("good", "warn", "bad").index(verdict.tone))
    details = [f"{name}: {v.detail}" if name else v.detail for name, v in verdicts if v.tone == worst.tone]
    if strict and worst.tone == "warn":
        return Verdict("bad", f"A regression over {threshold * 100:g}% cannot be ruled out", " ".join(details))
    return Verdict(worst.tone, worst.headline, " ".join(details))


def gate_verdict(comparison: Comparison, threshold: float) -> Verdict:
    """The verdict of --fail-on-regression, where `bad` fails. A comparison that could show no regression fails too."""
    limit = f"{threshold * 100:g}%"
    if comparison.failures:
        return Verdict("bad", "Regression", " ".join(comparison.failures))
    if worse := comparison.regressions(threshold):
        return Verdict("bad", "Regression", f"B is worse by more than {limit} in {len(worse)} of the figures.")
    judged = [change for change in comparison.changes if change.worst is not None]
    advice = "Run more requests, or add --repeats 3."
    if not judged:
        return Verdict("bad", "Nothing was judged", f"No figure has an interval, so the gate fails. {advice}")
    loads = [change.load for change in judged]
    doubts = [f"Nothing was judged at {load_phrase(c.load)}." for c in comparison.changes if c.load not in loads]
    if wide := sum((change.worst or 0) > threshold for change in judged):
        doubts.append(f"The interval of {wide} of the figures is too wide to rule one out.")
    if suspects := [change for change in comparison.changes if change.harm > threshold]:
        worst = max(suspects, key=lambda change: change.harm)
        where = f"{metric_label(worst.metric)} at {load_phrase(worst.load)}"
        doubts.append(f"{where} changed by {_percent(worst.change)}, which may be chance.")
    headline = f"No regression over {limit} was shown"
    if doubts:
        return Verdict("warn", headline, " ".join([*dict.fromkeys(doubts), advice]))
    return Verdict(
        "good", headline, f"Each interval rules one out; {len(judged)} of {len(comparison.changes)} figures have one."
    )
