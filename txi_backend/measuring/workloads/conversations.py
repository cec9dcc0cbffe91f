"""The workload of conversations, synthetic or from a file.

Every conversation of a run has a number, and is a pure function of it and the seed. So workers need no shared state,
and nothing is tokenized while the clock runs.
"""

from __future__ import annotations

import random
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from txi_backend.config.run import WorkloadConfig
from txi_backend.config.spreads import Spread, parse_lengths, parse_think_time
from txi_backend.core.types import Notice, Reporter, Target
from txi_backend.errors import InputError
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.corpus import longest_history, open_corpus
from txi_backend.measuring.workloads.facts import dataset_facts
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.scripts import MESSAGE_TOKENS, Message, Script, Turn
from txi_backend.measuring.workloads.survey import Survey, check_times
from txi_backend.measuring.workloads.synthetic import TextWriter, fitted_lengths

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MOST_SIZED_TOKENS = 32_768
"""A launch makes room for a file's longest conversation up to this length, so that one outlier cannot fill memory."""
_OPENERS = 1024
_SAMPLE = 50
_SYSTEM_SERIAL = 2**41 - 1
_REGROWTH = 1.1
"""A reply that is tokenized again as history can be longer than it was."""


class Conversations:
    """Writes the script of any conversation. A file's are taken in its order, pass after pass."""

    def __init__(
        self,
        config: WorkloadConfig,
        target: Target,
        api: str,
        seed: int,
        tokenizer: Tokenizer | None,
        reporter: Reporter,
        surveyed: Survey | None = None,
        replayed: bool = False,
    ) -> None:
        self.api, self.seed, self.tokenizer, self.target = api, seed, tokenizer, target
        self.live = config.history != "recorded"
        self.warnings: list[Notice] = []
        self.survey: Survey | None = None
        self.last_reasoning = ""
        """The model's latest reasoning. With a live history it goes beside a file's call that has none of its own."""
        self._path, self._file = config.dataset, list[Script]()
        self._turns = None if config.turns == "all" else parse_lengths(config.turns or 1)
        self._think = None if config.think_time is None else parse_think_time(config.think_time)
        self._system = parse_lengths(config.system_tokens) if config.system_tokens else Spread(0, 0)
        self._prefix = config.shared_prefix_tokens
        self._writer = TextWriter(tokenizer, seed)
        self._writer.keep_openers(_OPENERS)
        # A shorter system prompt is the start of a longer one. Thousands of conversations hold the same string.
        self._system_text = lru_cache(maxsize=256)(partial(self._writer.text, _SYSTEM_SERIAL))
        self._outputs = parse_lengths(config.output_tokens) if config.output_tokens else None
        if config.dataset:
            replayed = surveyed.replayed if surveyed else replayed
            self._file, self.survey = open_corpus(
                config.dataset, config, target, api, tokenizer, reporter, surveyed, replayed
            )
            self.warnings += self.survey.warnings
        else:
            self._inputs, self._outputs = fitted_lengths(config, target, api, self._writer.exact)
            self._check_first_turn()
        self.verbatim = bool(self.survey and self.survey.imported) and api != "chat"
        """Whether a prompt is the last one, its reply and the new words, with nothing between them."""
        self.size = len(self._file) or None
        """How many conversations the file has."""
        most = max((len(script.turns) for script in self._file), default=2**31)
        self.single_turns = min(most, self._turns.high if self._turns else most) == 1
        sample = [turn.think_s + turn.gap_s for index in range(_SAMPLE) for turn in self.plan(index).turns]
        self.mean_think_s = sum(sample) / len(sample)
        self.exact = bool(tokenizer) and self._writer.exact

    def plan(self, index: int) -> Script:
        """The lengths and the waits of a conversation. Its synthetic text is written later, turn by turn."""
        rng = random.Random(hash((self.seed, index)))
        count = self._turns.draw(rng) if self._turns else None
        if self._file:
            script = self._file[index % len(self._file)]
            script = replace(script, turns=[replace(turn) for turn in script.turns[:count]])
        else:
            script = Script([Turn(tokens=self._inputs.draw(rng) - self._prefix) for _ in range(count or 1)])
        for turn in script.turns:
            if self._outputs:
                turn.output_tokens = self._outputs.draw(rng)
            if self._think:
                turn.think_s, turn.gap_s = self._think.draw(rng), 0.0
        if tokens := self._system.draw(rng) + self._prefix:
            shared = self._system_text(tokens)
            script.system = f"{shared}\n\n{script.system}" if script.system else shared
            script.system_tokens += tokens
            script.shared_tokens += tokens
        return script

    def opening(self, script: Script, place: int, number: int, index: int) -> list[Message]:
        """The messages of a turn that has no history.

        A file's conversation that was held before gets a marker at the first place that no other conversation shares.
        The server's cache then holds nothing of its last pass.
        """
        turn = script.turns[place]
        messages = turn.messages or [{"role": "user", "content": self._first_text(turn, number, place)}]
        marked = bool(self._file) and (number != index or not 0 <= number < len(self._file))
        text = script.system
        own = self._file[index % len(self._file)].system if script.owns_system else ""
        if turn.restarts and messages[0]["role"] == "system":
            text, messages = message_text(messages[0]), messages[1:]
            own = own and text
        if marked and own:
            text = f"{text.removesuffix(own)}[{number}] {own}"
        if marked and turn.messages and messages and not own:
            content, marker = messages[0]["content"] or "", f"[{number}] "
            content = marker + content if isinstance(content, str) else [{"type": "text", "text": marker}, *content]
            messages = [{**messages[0], "content": content}, *messages[1:]]
        return [{"role": "system", "content": text}, *messages] if text else messages

    def words(self, role: str, number: int, place: int, tokens: int) -> Message:
        """A synthetic message, for this place in this conversation."""
        write = self._writer.continuation if self.verbatim else self._writer.text
        return {"role": role, "content": write(hash((number, place)) % 2**40, tokens)}

    def by_start(self) -> list[tuple[float, int]]:
        """For a replay, the time at which each of the file's conversations starts, and its index."""
        assert self.survey and self._path
        check_times(self._path, self.survey)
        starts = sorted((script.start_s or 0.0, index) for index, script in enumerate(self._file))
        return [(start_s - starts[0][0], index) for start_s, index in starts]

    def _first_text(self, turn: Turn, number: int, place: int) -> str:
        """A trace's shared blocks, which are new in each pass over the file, and then text of its own."""
        text, start, size = "", turn.kept_tokens, self.survey.block_tokens if self.survey else 0
        lap = number // len(self._file) if self._file else 0
        serials = [hash((lap, block, 0)) % 2**40 for block in turn.blocks[: turn.common_blocks]]
        serials += [hash((number, block, 1)) % 2**40 for block in turn.blocks[turn.common_blocks :]]
        for at, serial in enumerate([*serials, hash((number, place)) % 2**40 if place else number]):
            end = min(turn.tokens, (at + 1) * size) if at < len(serials) else turn.tokens
            if end > start:
                text += (self._writer.continuation if start else self._writer.text)(serial, end - start)
                start = end
        return text

    def _check_first_turn(self) -> None:
        if self._inputs.low <= self._prefix:
            raise InputError(
                f"an input of {self._inputs.low} tokens leaves no room for text beside a shared prefix of "
                f"{self._prefix}; make --input-tokens at least {self._prefix + 1}"
            )
        output = self._outputs.high if self._outputs else 0
        if problem := limits.excess(self.target, self._system.high + self._inputs.high, output):
            remedy = "lower --system-tokens, --input-tokens or --output-tokens"
            limits.refuse_or_warn(self.target, f"in a conversation's first turn, {problem}", remedy)


def longest_conversation(config: WorkloadConfig) -> int:
    """The most tokens that the last turn of a conversation holds, with its reply."""
    tokens = limits.TEMPLATE_TOKENS + (parse_lengths(config.system_tokens).high if config.system_tokens else 0)
    if config.dataset:
        longest = longest_history(config.dataset, config)
        was_served = dataset_facts(config.dataset, config.column).imported
        return tokens + (longest if was_served else min(longest, MOST_SIZED_TOKENS))
    prefix = config.shared_prefix_tokens
    said = parse_lengths(config.input_tokens or limits.INPUT_TOKENS + prefix).high - prefix
    answered = round(_REGROWTH * parse_lengths(config.output_tokens or limits.OUTPUT_TOKENS).high)
    return tokens + prefix + parse_lengths(config.turns or 1).high * (said + answered + 2 * MESSAGE_TOKENS)
