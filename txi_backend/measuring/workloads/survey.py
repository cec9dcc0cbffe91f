"""One pass over a dataset before the load: it counts tokens, settles each row's lengths and refuses what cannot run.

Only numbers are kept, so the load can read the file again without a tokenizer and without holding it in memory.
"""

from __future__ import annotations

import random
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from txi_backend.config.run import WorkloadConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.core.types import Notice, Reporter, Target
from txi_backend.errors import InputError
from txi_backend.measuring.store.results import WorkloadFacts
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.cells import sendable, shown
from txi_backend.measuring.workloads.entries import bad_row, encoding_warnings
from txi_backend.measuring.workloads.facts import dataset_facts
from txi_backend.measuring.workloads.messages import has_media, message_text
from txi_backend.measuring.workloads.rows import Row, main_model, read_rows

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BLOCK_TOKENS = 512
"""How many tokens one of a trace's `hash_ids` stands for, unless the rows have too many ids for that."""
_PIECE_CHARACTERS = 50_000
_PIECE = re.compile(rf".{{1,{_PIECE_CHARACTERS}}}(?= |\Z)|.{{{_PIECE_CHARACTERS}}}", re.DOTALL)
"""A piece of a long text. It ends before a space where there is one, since a token ends there anyway."""
_BATCH_CHARACTERS = 500_000


@dataclass
class Survey:
    """What the pass found. `outputs` and `lengths` are packed 32-bit integers, since a trace has millions of rows."""

    outputs: bytes = b""
    """For every row of the file: the tokens to ask for, 0 where none are generated, or -1 if it is left out."""
    lengths: bytes = b""
    """The length of each text of each row that is sent, without special tokens. A conversation is one text."""
    summary: WorkloadFacts = field(default_factory=WorkloadFacts)
    warnings: list[Notice] = field(default_factory=list)
    labels: str = ""
    """The names of the columns that only label a row, such as its id or category."""
    columns: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    """The model whose calls are taken from a log."""
    api: str = "chat"
    block_tokens: int = BLOCK_TOKENS
    unclear_time_line: int | None = None
    """The first row whose time could be in seconds or in milliseconds."""
    written: bool = False
    """Whether some rows give only a length, so that their text is synthetic."""
    imported: bool = False
    replayed: bool = False
    """Whether conversations are sent at the file's own times. An imported trace then has other rows to send."""
    untimed_line: int | None = None
    """The first row without a time."""
    in_order: bool = True
    start_s: float = float("inf")
    end_s: float = float("-inf")


def specials(tokenizer: Tokenizer | None, target: Target, chat: bool) -> int:
    """How many tokens the server adds to each input. On the chat route the template brings them."""
    return int(tokenizer.num_special_tokens_to_add(target.job == "rerank")) if tokenizer and not chat else 0


def sequences(lengths: list[int], target: Target, added: int) -> list[int]:
    """The length of each sequence that the model reads. A reranker reads the query with every text."""
    if target.job == "rerank" and len(lengths) > 1:
        return [lengths[0] + length + added for length in lengths[1:]]
    return [length + added for length in lengths]


def texts_of(row: Row, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    if row.messages:
        return ("\n\n".join(map(message_text, row.messages)),)
    if row.ids and tokenizer:
        return (tokenizer.decode(row.ids),)
    return row.texts


def survey(
    path: Path,
    config: WorkloadConfig,
    target: Target,
    api: str,
    tokenizer: Tokenizer | None,
    seed: int,
    reporter: Reporter,
) -> Survey:
    # The route decides how special tokens count, so it is chosen first, from the first rows.
    facts = dataset_facts(path, config.column)
    if target.job == "generate" and not config.api and (facts.prefers_chat or facts.offers_tools):
        api = "chat"
    found, chat = Survey(api=api), api == "chat"
    found.columns, found.model = config.column, main_model(path, config.column, target.model, target.job == "generate")
    omissions = Omissions(target, api)
    added = specials(tokenizer, target, chat)
    rng = random.Random(f"lengths {seed}")
    named = parse_lengths(config.output_tokens) if config.output_tokens else None
    wanted = parse_lengths(config.input_tokens or f"1-{2**31}")
    shortest = wanted.low if wanted.low < wanted.high else 1
    skipped: Counter[str] = Counter()
    repaired: Counter[str] = Counter()
    over = ""
    all_outputs, all_lengths = array("i"), array("i")
    count = over_count = inputs = outputs = max_input = max_output = max_sequence = max_characters = total = 0

    for row, lengths, answer_tokens in _counted(
        path, read_rows(path, found.columns, found.model), tokenizer, added, reporter
    ):
        read = sequences(lengths, target, added)
        longest, output = max(read, default=0), 0
        if target.job == "generate" and row.output_tokens == 0 and not named:
            row.skipped = row.skipped or "with 0 output tokens"
        if not shortest <= longest <= wanted.high or not all(lengths):
            row.skipped = row.skipped or ("outside --input-tokens" if all(lengths) else "with no input")
        if row.skipped:
            skipped[row.skipped] += 1
            all_outputs.append(-1)
            continue
        if not row.input_tokens and (problem := _unsendable(row, target, chat)):
            raise bad_row(path, row.line, problem)
        if row.input_tokens and row.input_tokens <= added:
            row.repaired = "had no room for text beside the special tokens, and got one token of it"
        if target.job == "generate":
            output = named.draw(rng) if named else row.output_tokens or answer_tokens or limits.OUTPUT_TOKENS
            room = (target.max_total_tokens or 2**31) - longest - limits.TEMPLATE_TOKENS * chat
            if not (named or row.output_tokens) and output > max(room, 1):
                output, row.repaired = max(room, 1), "got a shorter output length, to fit the server"
        if problem := limits.excess(target, longest, output):
            over_count += 1
            over = over or f"{path}, line {row.line}: {problem}"
        if row.repaired:
            repaired[row.repaired] += 1
        all_outputs.append(min(output, 2**31 - 1))
        all_lengths.extend(lengths)
        found.written = found.written or bool(row.input_tokens)
        _note_time(found, row)
        omissions.note(row)
        found.block_tokens = row.block_tokens or found.block_tokens
        while (
            row.blocks
            and not row.block_tokens
            and found.block_tokens > 1
            and (len(row.blocks) - 1) * found.block_tokens > longest
        ):
            found.block_tokens //= 2
        count, total, inputs, outputs = count + 1, total + len(read), inputs + sum(read), outputs + output
        if longest > max_input or output > max_output or longest + output > max_sequence:
            max_input, max_output = max(max_input, longest), max(max_output, output)
            max_sequence = max(max_sequence, longest + output)
        if row.texts:
            max_characters = max(max_characters, sum(map(len, row.texts)))

    if not count:
        raise no_rows(path, skipped)
    if over:
        problem = over + (f", as do those of {over_count - 1} more rows" if over_count > 1 else "")
        remedy = "leave out long inputs with --input-tokens MAX" + (", set --output-tokens" if outputs else "")
        found.warnings.append(limits.refuse_or_warn(target, problem, remedy))
    found.warnings += limits.payload_warnings(target, max_characters)
    found.warnings += omissions.warnings(path, skipped, repaired)
    found.outputs, found.lengths = all_outputs.tobytes(), all_lengths.tobytes()
    found.labels = _names(omissions.labels)
    found.summary = WorkloadFacts(
        requests=count,
        avg_isl=inputs / total,
        max_isl=max_input,
        avg_osl=outputs / count if outputs else None,
        max_osl=max_output or None,
        avg_sequence_length=(inputs + outputs) / total,
        max_sequence_length=max_sequence,
    )
    return found


def check_times(path: Path, found: Survey) -> None:
    """Refuse a replay of a file whose times are missing, or could be read two ways."""
    if found.untimed_line:
        problem = "replay needs a timestamp on every row, and this one has none that txi can read"
        advice = "name its column with --column time=FIELD and write times like 2024-05-31 23:59:59.123, or use --rate"
        raise bad_row(path, found.untimed_line, f"{problem}; {advice}")
    if found.unclear_time_line:
        problem = "its timestamp has a fraction, so it could be in seconds or in milliseconds"
        raise bad_row(path, found.unclear_time_line, f"{problem}; name the column timestamp_s or timestamp_ms")


def no_rows(path: Path, skipped: Counter[str]) -> InputError:
    why = f"every row was left out ({listed(skipped)})" if skipped else "it is empty"
    return InputError(f"{path} has no row to send: {why}; docs/workloads.md shows the formats")


def listed(counts: Counter[str]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in counts.items())


def _note_time(found: Survey, row: Row) -> None:
    if row.time_s is None:
        found.untimed_line = found.untimed_line or row.line
        return
    if row.unclear_time:
        found.unclear_time_line = found.unclear_time_line or row.line
    found.in_order &= row.time_s >= found.end_s
    found.start_s, found.end_s = min(found.start_s, row.time_s), max(found.end_s, row.time_s)


def _unsendable(row: Row, target: Target, chat: bool) -> str | None:
    if row.messages and not chat and has_media(row.messages):
        remedy = "use --api chat" if target.job == "generate" else "use a dataset of text"
        return f"the row holds an image or other media, which only the chat route carries; {remedy}"
    if target.job == "generate" and len(row.texts) > 1:
        return f"the row holds {len(row.texts)} texts, but a generation request takes one; give each its own row"
    inputs, limit = len(row.texts) - (target.job == "rerank"), limits.batch_limit(target)
    if limit and inputs > limit:
        return f"the row holds {inputs} inputs and the server takes {limit}; split it, or raise max_client_batch_size"
    return None


def _counted(
    path: Path, all_rows: Iterator[Row], tokenizer: Tokenizer | None, added: int, reporter: Reporter
) -> Iterator[tuple[Row, list[int], int]]:
    """Each row with the lengths of its texts and of its recorded answer."""
    size, done = tokenizer.get_vocab_size() if tokenizer else 0, 0
    for rows in _batches(all_rows):
        worded = [row for row in rows if not row.input_tokens]
        for row in worded:
            if row.ids and not tokenizer:
                raise bad_row(path, row.line, "token ids need their tokenizer to become text; give --tokenizer")
            if row.ids and max(row.ids) >= size:
                problem = f"the token id {max(row.ids)} is outside this tokenizer's {size}"
                raise bad_row(path, row.line, f"{problem}; give the --tokenizer that made the file")
        parts = [(texts_of(row, tokenizer), row.answer) for row in worded]
        texts = [text for own, answer in parts for text in (*own, *([answer] if answer else []))]
        counts, remaining = iter(count_tokens(tokenizer, texts)), iter(parts)
        for row in rows:
            if row.input_tokens:
                yield row, [max(1, row.input_tokens - added)], 0
                continue
            own, answer = next(remaining)
            lengths = [next(counts) for _ in own]
            if row.messages and has_media(row.messages):
                lengths = [max(1, lengths[0])]
            yield row, lengths, next(counts) if answer else 0
        done += len(rows)
        if done > 2000:
            reporter.progress("Reading the dataset", done, None)
    if done > 2000:
        reporter.progress("Reading the dataset", done, done)


def count_tokens(tokenizer: Tokenizer | None, texts: list[str]) -> list[int]:
    """The length of each text. Long ones are counted in pieces, since a tokenizer needs 150 bytes per character."""
    counts = [0] * len(texts)
    short = [(index, text) for index, text in enumerate(texts) if len(text) <= _PIECE_CHARACTERS]
    long = ((index, text) for index, text in enumerate(texts) if len(text) > _PIECE_CHARACTERS)
    cut = ((index, piece[0]) for index, text in long for piece in _PIECE.finditer(text))
    for batch in chain([short] if short else [], iter(lambda: list(islice(cut, 4)), [])):
        pieces = [piece for _, piece in batch]
        split: Iterable[Sized] = map(str.split, pieces)
        if tokenizer:
            split = tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
        for (index, _), tokens in zip(batch, split, strict=True):
            counts[index] += len(tokens)
    return counts


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Batches of rows, large enough to keep the tokenizer's threads busy and small enough to need little memory."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += 500
        if not row.input_tokens:
            size += sum(map(len, row.texts)) + 5 * len(row.ids or ())
            size += len(row.answer or "") + (len(str(row.messages)) if row.messages else 0)
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


_MOST_NAMES = 30
_LABEL = re.compile(
    r"(.*[\W_])?(id|uid|uuid|idx|index|hash|name|category|categories|subcategory|class|label|tags?|type|kind|topic"
    r"|subject|domain|task|source|dataset|subset|split|lang|language|level|difficulty|score|license|date|version)",
    re.IGNORECASE,
)
"""The name of a column that describes a row, and that nobody expects to be sent."""


class Omissions:
    """Collects what the rows hold that is not sent, so that it can be named once for the whole file."""

    def __init__(self, target: Target, api: str) -> None:
        self._target, self._api = target, api
        self.labels: set[str] = set()
        self._columns: set[str] = set()
        self._fields: set[str] = set()
        self._other_models = self._conversations = 0

    def note(self, row: Row) -> None:
        for name in row.unused:
            if name not in self.labels and name not in self._columns:
                is_label = _LABEL.fullmatch(name.strip()) or name.endswith(("Id", "ID"))
                if len(names := self.labels if is_label else self._columns) <= _MOST_NAMES:
                    names.add(name)
        self._conversations += bool(row.later_turns)
        if row.fields:
            self._fields |= row.fields.keys() - sendable(row.fields, self._target, self._api).keys() - {"model"}
            self._other_models += row.fields.get("model", self._target.model) != self._target.model

    def warnings(self, path: Path, skipped: Counter[str], repaired: Counter[str]) -> Iterator[Notice]:
        """Everything in the file that is not sent as it was written. The counts are of rows, by their reason."""
        if skipped:
            yield Notice("rows_skipped", f"Rows of {path.name} left out: {listed(skipped)}.")
        if repaired:
            yield Notice("rows_repaired", f"Rows of {path.name} changed: {listed(repaired)}.")
        parts = []
        if self._conversations:
            parts.append(
                f"the later turns of {self._conversations:,} of its conversations, since only the first is sent"
            )
        if self._fields:
            parts.append(f"{_names(self._fields)}, which this server's {self._api} route does not take")
        if self._other_models:
            parts.append(f"the 'model' of {self._other_models:,} of its rows, since all go to the served model")
        if self._columns:
            parts.append(f"{_names(self._columns)}, which txi does not use")
        if parts:
            yield Notice("parts_left_out", f"Parts of {path.name} left out: {'; '.join(parts)}.")
        yield from encoding_warnings(path)


def _names(names: set[str]) -> str:
    return ", ".join(map(shown, sorted(names)[:_MOST_NAMES])) + " and more" * (len(names) > _MOST_NAMES)
